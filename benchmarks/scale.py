"""Planning time and memory on millions of samples, beside the peers."""

import ctypes
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastai.callback.data import WeightedDL
from torch.utils.data import DataLoader, WeightedRandomSampler

import fastai_dynsample as dyn

from .runs import Result, Run

BS, CLASSES = 1024, 1000

POLICIES: dict[str, Callable[[Any], Any]] = {
    "TrackSamples": lambda labels: dyn.TrackSamples(),
    "SampleByLoss": lambda labels: dyn.SampleByLoss(),
    "WeightSamples": lambda labels: dyn.WeightSamples(labels.astype(np.float32)),
    "PruneSamples": lambda labels: dyn.PruneSamples(lambda stats: stats.loss < 0.02),
    "CycleClasses": lambda labels: dyn.CycleClasses(8, BS // 8, labels=labels),
    "BatchByBin": lambda labels: dyn.BatchByBin(labels % 16),
    "BalanceClasses": lambda labels: dyn.BalanceClasses(labels=labels),
    "SkipEasy": lambda labels: dyn.SkipEasy(),
    "SkipNoisy": lambda labels: dyn.SkipNoisy(),
}
IMBALANCE: dict[str, Callable[[Any], Any]] = {  # A group has ten samples, scattered over the dataset
    "AdjustLogits": lambda labels: dyn.AdjustLogits(labels=labels),
    "EpochSize(n)": lambda labels: dyn.EpochSize(len(labels)),
    "KeepTogether": lambda labels: dyn.KeepTogether(groups(labels)),
    "BalanceClasses(shares=)": lambda labels: dyn.BalanceClasses(labels=labels % 2, shares={0: 0.7, 1: 0.3}),
    "BalanceClasses(per_class=)": lambda labels: dyn.BalanceClasses(labels=labels, per_class=len(labels) // CLASSES),
    "BalanceClasses(within=)": lambda labels: dyn.BalanceClasses(labels=labels % 3 == 0, within=groups(labels)),
    "KeepTogether, BalanceClasses": lambda labels: [
        dyn.KeepTogether(groups(labels)),
        dyn.BalanceClasses(labels=labels),
    ],
}
FASTER: dict[str, Callable[[Any], Any]] = {
    "SkipEasy('auto')": lambda labels: dyn.SkipEasy("auto"),
    "BatchByLength": lambda labels: dyn.BatchByLength(lengths(labels)),
    "BatchByLength(max_tokens=)": lambda labels: dyn.BatchByLength(lengths(labels), max_tokens=64 * BS),
}
MEMORY_CASES = [  # Each policy, and whether it is given classification results as well as losses
    *((policy, False) for policy in POLICIES if policy != "SkipNoisy"),
    *((policy, True) for policy in ("SampleByLoss", "SkipEasy", "SkipNoisy")),
]


def skewed_labels(n: int) -> Any:
    shares = 100 ** -np.linspace(0, 1, CLASSES)
    return np.random.default_rng(0).choice(CLASSES, n, p=shares / shares.sum())


def groups(labels: Any) -> Any:
    return np.random.default_rng(1).permutation(len(labels)) // 10


def lengths(labels: Any) -> Any:
    return np.random.default_rng(2).lognormal(4, 0.7, len(labels)).clip(1, 512).astype(int)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_epoch(sampler: dyn.PlanSampler, classify: bool = False, lasting: bool = False) -> float:
    """Report made-up results for an epoch. Gives the time of the last update, which is the one that ends it.

    With `lasting`, a tenth of the samples are always the hard ones. 'auto' skips nothing if losses are pure chance.
    """
    last = 0.0
    for batch in sampler:
        idx, extra = torch.from_numpy(np.array(batch)), {}
        if classify:  # A tenth of the labels are wrong
            pred = torch.randn(len(idx), 2) + 4 * torch.nn.functional.one_hot((idx + (idx % 20 < 2)) % 2, 2)
            extra = {"pred": pred, "yb": idx % 2}
        sampler.weights(idx)
        sampler.adjust(torch.zeros(1, CLASSES))
        losses = -torch.rand(len(idx)).log() * (1 + 30 * (idx % 10 == 0) if lasting else 1)
        last = timed(partial(sampler.update, idx, losses, **extra))
    return last


def planning(policy: str, n: int) -> Result:
    """The median time to make an epoch's plan, once losses are known, and that of a permutation just before it."""
    sampler, rng = (
        dyn.PlanSampler(n, BS, (POLICIES | IMBALANCE | FASTER)[policy](skewed_labels(n)), n_epoch=8, seed=0),
        np.random.default_rng(0),
    )
    times = []
    for _ in range(7 if n <= 10**6 else 4):
        end = run_epoch(sampler, policy == "SkipNoisy", lasting="auto" in policy)
        times.append((timed(lambda: rng.permutation(n)), timed(lambda: len(sampler)), end))
    permutation, plan, end = np.median(times[1:], axis=0)
    result = {"permutation": permutation, "plan": plan, "ratio": plan / permutation, "end_of_epoch": end}
    if "Length" in policy:
        result["over_sort"] = plan / np.median([timed(lengths(range(n)).argsort) for _ in range(3)])
    return result


def judging(n: int) -> Result:
    """SkipNoisy's own work at an epoch's end, and the whole of that end, which also records the stats."""
    spent, rng = [], np.random.default_rng(0)

    class Timed(dyn.SkipNoisy):
        def update_state(self, ctx: Any) -> None:
            spent.append(timed(partial(super().update_state, ctx)))

    sampler = dyn.PlanSampler(n, BS, Timed(), n_epoch=8, seed=0)
    times = [(run_epoch(sampler, classify=True), spent[-1], timed(lambda: rng.permutation(n))) for _ in range(5)]
    whole, own, permutation = np.median(times[2:], axis=0)
    return {
        "permutation": permutation,
        "own": own,
        "ratio": own / permutation,
        "whole": whole,
        "whole_ratio": whole / permutation,
    }


def process_bytes(field: str, file: str = "status") -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def memory(policy: str, classify: bool, n: int) -> Result:
    """The growth of a fresh process's resident memory, in bytes a sample: between epochs, and at its peak."""
    warm_up = dyn.PlanSampler(50_000, BS, POLICIES[policy](skewed_labels(50_000)), n_epoch=1)
    run_epoch(warm_up, classify)  # Loads the code
    made, before, held = POLICIES[policy](skewed_labels(n)), process_bytes("VmRSS"), []
    sampler = dyn.PlanSampler(n, BS, made, n_epoch=6, seed=0)
    for _ in range(6):
        run_epoch(sampler, classify)
        ctypes.CDLL(None).malloc_trim(0)  # Hand back what is free
        held.append((process_bytes("VmRSS") - before) / n)
    return {"held": max(held), "peak": (process_bytes("VmHWM") - before) / n, "growth": held[-1] - held[-3]}


class PrivateMemory:
    """A dataset whose items are the bytes that the process reading them does not share."""

    def __getitem__(self, i: int) -> int:
        return process_bytes("Private_Dirty", "smaps_rollup")

    def __getitems__(self, idx: list[int]) -> list[int]:
        return [self[0]]


def in_workers(n: int) -> Result:
    """How much more one of two workers holds alone with a plan of `n` samples than with a tiny one."""

    def private(size: int) -> int:
        sampler, dataset = dyn.PlanSampler(size, BS, dyn.SampleByLoss(), seed=0), PrivateMemory()
        run_epoch(sampler)
        len(sampler)
        loader: Any = DataLoader(dataset, batch_sampler=sampler, num_workers=2)  # type: ignore[arg-type]
        return int([item for item, _ in zip(loader, range(50))][-1])

    return {"bytes_a_sample": (private(n) - private(50 * BS)) / n}


def against_peer(peer: str, n: int) -> Result:
    """Set-up, and then a later epoch's indices as Python ints, for a peer and for its counterpart here."""
    labels = skewed_labels(n)

    def theirs() -> Callable[[], object]:
        if peer == "MPerClassSampler":
            from pytorch_metric_learning.samplers import MPerClassSampler

            return partial(list, MPerClassSampler(labels, 4, batch_size=128, length_before_new_iter=n))
        weights = 1 / np.bincount(labels)[labels]
        if peer == "WeightedDL":
            return partial(WeightedDL(range(n), BS, wgts=weights, shuffle=True, num_workers=0).get_idxs)
        return partial(list, WeightedRandomSampler(weights, n))

    def ours() -> Callable[[], object]:
        policy = (
            dyn.CycleClasses(32, 4, labels=labels) if peer == "MPerClassSampler" else dyn.BalanceClasses(labels=labels)
        )
        sampler = dyn.PlanSampler(n, 128, policy, seed=0)
        return lambda: list(chain.from_iterable(sampler))

    def measure(make: Callable[[], Callable[[], object]]) -> tuple[float, float]:
        start, epoch = time.perf_counter(), make()
        epoch()
        return time.perf_counter() - start, timed(epoch)

    (a, b), (c, d) = np.median([(measure(theirs), measure(ours)) for _ in range(3)], axis=0)
    return {"peer_with_setup": a, "peer_epoch": b, "ours_with_setup": c, "ours_epoch": d}


def huge(n: int) -> Result:
    sampler = dyn.PlanSampler(n, 16 * BS, dyn.SampleByLoss(), seed=0)
    run_epoch(sampler)
    plan, epoch = timed(lambda: len(sampler)), timed(lambda: run_epoch(sampler))
    return {
        "plan": plan,
        "iterate_and_update": epoch,
        "peak_gib": process_bytes("VmHWM") / 2**30,
    }


def in_new_process(work: Callable[[int], Result], n: int) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, n).result()


def runs(quick: bool) -> Iterator[Run]:
    small, large = (20_000, 20_000) if quick else (10**6, 10**7)
    for policy in POLICIES | IMBALANCE | FASTER:
        for n in sorted({small, large}):
            yield {"task": "plan", "policy": policy, "n": n}, partial(planning, policy, n)
    yield {"task": "judge", "n": large}, partial(judging, large)
    peers = [("WeightedRandomSampler", small), ("WeightedDL", large)]
    for peer, n in peers if quick else [*peers, ("WeightedRandomSampler", large), ("MPerClassSampler", small)]:
        yield {"task": "peer", "peer": peer, "n": n}, partial(against_peer, peer, n)
    if not quick:  # These read Linux's /proc
        for policy, classify in MEMORY_CASES:
            key = {"task": "memory", "policy": policy, "stats": "classes" if classify else "losses", "n": large // 2}
            yield key, partial(in_new_process, partial(memory, policy, classify), large // 2)
        yield {"task": "workers", "n": large}, partial(in_workers, large)
        yield {"task": "huge", "n": 10**8}, partial(in_new_process, huge, 10**8)
