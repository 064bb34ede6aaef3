"""What the machinery costs, timed turn and turn about with stock fastai."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Semaphore
from typing import Any

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import Datasets, TfmdDL
from fastai.data.transforms import Categorize
from fastai.losses import CrossEntropyLossFlat
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastai_dynsample import IndexedDL, PlanLoader, TrackSamples

from .data import Data, fashion
from .runs import Result, Run
from .training import LR, learner


def compare(stock: Callable[[], object], ours: Callable[[], object], rounds: int) -> Result:
    """Time the two in turn."""
    times = np.zeros((rounds + 1, 2))
    for i, row in enumerate(times):
        for side in (0, 1) if i % 2 else (1, 0):
            start = time.perf_counter()
            (stock, ours)[side]()
            row[side] = time.perf_counter() - start
    return summary(times)


def summary(times: Any) -> Result:
    """From rounds of stock's seconds and ours: the median of each, and the median and quartiles of their ratio."""
    times = times[1:]  # The first round warms up
    low, ratio, high = np.quantile(times[:, 1] / times[:, 0], [0.25, 0.5, 0.75])
    return {"stock": np.median(times[:, 0]), "ours": np.median(times[:, 1]), "ratio": ratio, "low": low, "high": high}


Fit = Callable[[Callable[[], None]], object]  # Trains, and calls its argument after each batch


def laps_in_lockstep(fits: list[Fit], clock: Callable[[], float], pool: ThreadPoolExecutor) -> list[list[float]]:
    """The seconds of each turn of two fits that take turns at each batch, so that the machine's drift hits both."""
    turns = Semaphore(1), Semaphore(0)

    def laps(side: int) -> list[float]:
        mine, theirs = turns[side], turns[1 - side]
        found: list[float] = []
        start = 0.0

        def give_way() -> None:
            nonlocal start
            found.append(clock() - start)
            theirs.release()
            mine.acquire()
            start = clock()

        mine.acquire()
        try:
            start = clock()
            fits[side](give_way)
            return [*found, clock() - start]
        finally:
            theirs.release(10**6)  # It never waits again

    return list(pool.map(laps, (0, 1)))


def in_lockstep(fits: list[Fit]) -> list[float]:
    """The CPU seconds of each of the two."""
    with ThreadPoolExecutor(2) as pool:
        return [sum(laps) for laps in laps_in_lockstep(fits, time.thread_time, pool)]


def two_epochs(learn: Any, cbs: list[Callback], give_way: Callable[[], None]) -> None:
    learn.fit_one_cycle(2, LR, cbs=[*cbs, Callback(after_batch=lambda cb: give_way())])


def segmenter() -> nn.Module:
    def block(ins: int, outs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs), nn.ReLU(inplace=True)]

    encoder = [*block(1, 16), *block(16, 32, 2), *block(32, 32)]
    return nn.Sequential(*encoder, nn.Upsample(scale_factor=2), *block(32, 16), nn.Conv2d(16, 11, 1))


def fit(case: str, quick: bool, rival: Callable[[], Callback] | None = None) -> Result:
    """A whole two-epoch fit, set-up included, with TrackSamples and with the `rival` policy or none."""
    full, n = fashion(quick), 256 if quick else 1024 if case == "segmentation" else 10_000
    seen, unseen = (tuple(t[:size] for t in part) for part, size in ((full.train, n), (full.test, n // 6)))
    if case == "segmentation":  # Each garment's pixels have its class, and the rest are background
        seen, unseen = ((x, (x[:, 0] > -0.5) * (y + 1).view(-1, 1, 1)) for x, y in (seen, unseen))
    learners = [learner(Data(seen, unseen), 0, loader=TfmdDL if "stock" in case else None) for _ in range(2)]
    for learn in learners if case == "segmentation" else ():
        learn.model, learn.loss_func = segmenter(), CrossEntropyLossFlat(axis=1)
    times = []
    for i in range(2 if quick else 31):
        order = 1 if i % 2 else -1  # The two sides swap Learners and threads
        cbs: list[list[Callback]] = [[rival()] if rival else [], [] if "control" in case else [TrackSamples()]]
        times.append(in_lockstep([partial(two_epochs, *side) for side in zip(learners, cbs[::order])])[::order])
    return summary(np.array(times))


class Pairs:
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[i], self.y[i]


def load(case: str, quick: bool) -> Result:
    """One shuffled pass through a loader, and through IndexedDL around it."""
    x, y = (t[: 6000 if "Datasets" in case else None] for t in fashion(quick).train)
    dataset: Any = TensorDataset(x, y) if "TensorDataset" in case else Pairs(x, y)
    if "Datasets" in case:
        dataset = Datasets(range(len(x)), [[lambda i: x[i]], [lambda i: int(y[i]), Categorize()]])
    dl = (DataLoader if "torch" in case else TfmdDL)(dataset, 128, shuffle=True, num_workers=0)
    return compare(lambda: sum(1 for _ in dl), lambda: sum(1 for _ in IndexedDL(dl)), 1 if quick else 40)


def plan_loader(case: str, quick: bool) -> Result:
    """One shuffled pass through a stock torch loader, and through a PlanLoader with the same settings."""
    x, y = fashion(quick).train
    dataset: Any = TensorDataset(x, y) if "TensorDataset" in case else Pairs(x, y)
    bs, workers = 32 if "of 32" in case else 128, int("worker" in case)
    stock = DataLoader(dataset, bs, shuffle=True, num_workers=workers)
    ours = PlanLoader(dataset, bs, seed=0, num_workers=workers)
    return compare(lambda: sum(1 for _ in stock), lambda: sum(1 for _ in ours), 1 if quick else 60)


def runs(quick: bool) -> Iterator[Run]:
    for case in ("small CNN, stock loader", "small CNN, gathering loader", "segmentation", "control: no policy"):
        yield {"task": "fit", "case": case}, partial(fit, case, quick)
    for case in ("TensorDataset, fastai", "TensorDataset, torch", "map-style, fastai", "map-style, torch", "Datasets"):
        yield {"task": "load", "case": case}, partial(load, case, quick)
    for case in ("TensorDataset", "map-style", "map-style, batches of 32", "map-style, 1 worker"):
        yield {"task": "plan_loader", "case": case}, partial(plan_loader, case, quick)
