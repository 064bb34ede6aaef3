"""When a plain loop has run an epoch, and when it has only looked."""

import multiprocessing
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import PartialState, skip_first_batches
from adapters import DATA, PLAIN_LOOPS, plain_loop
from support import N
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastai_dynsample")
plain_loops = pytest.mark.parametrize("adapter", PLAIN_LOOPS)
any_prefetch = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 1, "prefetch_factor": 20}, {"num_workers": 2, "persistent_workers": True}],
    ids=["none", "whole epoch", "persistent"],
)


def indices(batches):
    return [batch[0].tolist() for batch in batches]


def balanced(adapter, **kwargs):
    return plain_loop(adapter, [dyn.BalanceClasses()], seed=0, **kwargs)


def unbroken(epochs=3):
    loader = balanced("PlanLoader")[1]
    return [indices(loader) for _ in range(epochs)]


@plain_loops
@any_prefetch
def test_a_look_spends_nothing_and_a_whole_pass_counts(adapter, workers):
    (planner, loader), epochs = balanced(adapter, **workers), []
    for epoch in range(3):
        next(iter(loader)), next(iter(loader))
        assert planner.stats.epochs == planner.epoch == epoch
        epochs.append(indices(loader))
    assert epochs == unbroken() and planner.stats.epochs == 3


@plain_loops
@any_prefetch
def test_taking_every_batch_without_asking_for_more_counts(adapter, workers):
    planner, loader = plain_loop(adapter, [dyn.BalanceClasses("under", labels=np.arange(N) < 8)], **workers)
    rows = {i for _ in range(10) for _, batch in zip(range(len(loader)), loader) for i in batch[0].tolist()}
    assert len(rows) == 88 and planner.stats.epochs == 10


@plain_loops
@any_prefetch
def test_len_and_stats_inside_the_loop_lose_no_update(adapter, workers):
    planner, loader = plain_loop(adapter, [dyn.TrackSamples()], **workers)
    for epoch in range(2):
        for idx, *_ in loader:
            assert len(loader) == 12 and planner.stats.epochs == epoch
            planner.update(idx, idx + epoch)
    assert planner.stats.loss.tolist() == list(range(1, N + 1))


@plain_loops
@any_prefetch
def test_a_break_counts_what_the_loop_took_and_not_what_was_prefetched(adapter, workers):
    planner, loader = balanced(adapter, **workers)
    taken = indices(islice(loader, 5))
    next(iter(loader))
    assert np.flatnonzero(planner.stats.seen).tolist() == np.unique(taken).tolist()


@plain_loops
@any_prefetch
@pytest.mark.parametrize("updates", [False, True])
def test_state_from_the_sixth_batch_goes_on_at_the_seventh(adapter, workers, updates):
    (planner, loader), (resumed, rest) = balanced(adapter, **workers), balanced(adapter, **workers)
    for step, (idx, *_) in enumerate(loader, 1):
        if updates:
            planner.update(idx)
        if step == 6:
            resumed.load_state_dict(planner.state_dict())
    assert len(rest) == 6 and [indices(rest), indices(rest)] == [unbroken()[0][6:], unbroken()[1]]


@plain_loops
def test_other_child_processes_change_nothing(adapter):
    children = [multiprocessing.Process(target=time.sleep, args=(60,), daemon=True) for _ in range(3)]
    for child in children:
        child.start()
    try:
        planner, loader = balanced(adapter)
        assert len({i for _ in range(3) for batch in indices(islice(loader, 3)) for i in batch}) == 72
    finally:
        for child in children:
            child.terminate(), child.join()


@plain_loops
def test_a_look_on_one_rank_does_not_split_the_plan(adapter):
    def share(rank):
        planner = getattr(dyn, adapter)(DATA, 8, seed=0, rank=rank, world_size=2)
        prefetching = {"batch_sampler": planner, "num_workers": 1, "prefetch_factor": 8}
        loader = planner if adapter == "PlanLoader" else DataLoader(dyn.IndexedDataset(DATA), **prefetching)
        if rank == 0:
            next(iter(loader))
        return indices(loader)

    assert sorted(np.ravel([share(0), share(1)])) == list(range(N))


@plain_loops
def test_set_epoch_names_the_plan(adapter):
    def plans(*numbers):
        planner, loader = plain_loop(adapter, [], seed=0)
        return [planner.set_epoch(number) or indices(loader) for number in numbers]

    first, second, third = plans(0, 1, 2)
    assert first != second != third and plans(2, 0, 0) == [third, first, first]


@plain_loops
def test_set_epoch_moves_the_windows_and_must_match_loaded_state(adapter):
    planner, loader = plain_loop(adapter, [dyn.BalanceClasses("under", start=0.5)])
    planner.set_epoch(2)
    assert len(indices(loader)) == 9
    planner.load_state_dict(planner.state_dict())
    with pytest.raises(ValueError, match="goes on in epoch 3, but `set_epoch` was given 1"):
        planner.set_epoch(1)


def through_a_thread(loader):
    """Reads the whole epoch ahead, as torch-xla's MpDeviceLoader does with a short one."""
    batches = queue.Queue()
    thread = threading.Thread(target=lambda: [batches.put(batch) for batch in loader])
    thread.start(), thread.join()
    return iter(batches.queue)


@plain_loops
@pytest.mark.parametrize("sign", ["update", "set_epoch"])
def test_a_look_through_a_thread_spends_nothing(adapter, sign):
    (planner, loader), epochs = balanced(adapter), []
    planner.set_epoch(0)
    for epoch in range(3):
        if sign == "set_epoch":
            planner.set_epoch(epoch)
        next(through_a_thread(loader))
        epochs.append([])
        for idx, *_ in through_a_thread(loader):
            epochs[-1].append(idx.tolist())
            if sign == "update":
                planner.update(idx)
    assert epochs == unbroken()


@plain_loops
def test_where_it_cannot_know_it_says_what_to_call(adapter):
    planner, loader = balanced(adapter)
    assert indices(through_a_thread(loader))
    with ThreadPoolExecutor() as thread, pytest.raises(RuntimeError, match=r"Call `set_epoch\(epoch\)`"):
        thread.submit(list, loader).result()


class ReadsLosses(dyn.SamplePolicy):
    def select(self, ctx):
        return ~(ctx.stats.loss < 0)


class Shift(dyn.SamplePolicy):
    def shift_logits(self, ctx):
        return [0, 1, 2]


@plain_loops
@pytest.mark.parametrize(
    "make, call", [(ReadsLosses, "update"), (Shift, "adjust"), (lambda: dyn.WeightSamples(np.arange(N)), "weights")]
)
def test_a_call_that_a_policy_needs_and_the_loop_never_makes_is_named(adapter, make, call):
    planner, loader = plain_loop(adapter, [make()])
    with pytest.warns(UserWarning, match=f"no `{call}`"):
        list(loader), list(loader)


def stateful(policy, workers):
    sampler = dyn.PlanSampler(DATA, 8, policy, seed=0)
    return sampler, StatefulDataLoader(dyn.IndexedDataset(DATA), batch_sampler=sampler, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [6, 12])
def test_torchdata_goes_on_at_the_next_batch(workers, taken):
    (_, first), (_, second) = (stateful(dyn.BalanceClasses(), workers) for _ in range(2))
    batches = indices(first) + indices(islice(first, taken))
    second.load_state_dict(first.state_dict())
    while len(batches) < 36:
        batches += indices(second)
    assert batches == [batch for epoch in unbroken() for batch in epoch]


def test_torchdata_keeps_the_losses_or_says_that_it_cannot():
    def resumed(workers):
        (sampler, first), (twin, second) = (stateful(dyn.TrackSamples(), workers) for _ in range(2))
        for idx, *_ in islice(first, 6):
            sampler.update(idx, idx)
        second.load_state_dict(first.state_dict())
        assert len([twin.update(idx, idx) for idx, *_ in second]) == 6
        return twin.stats.loss.tolist()

    assert resumed(0) == list(range(N))
    with pytest.raises(ValueError, match="the sampler's own `state_dict`"):
        resumed(2)


def test_skipping_batches_by_hand_names_the_cause():
    PartialState(cpu=True)  # Else Accelerate takes any device that it finds, and keeps it for the whole process
    sampler, loader = balanced("PlanSampler")
    with pytest.raises(ValueError, match="batch 6 of this epoch, but batch 0 was due.*skip_first_batches"):
        sampler.weights(next(iter(skip_first_batches(loader, 6)))[0])


def test_a_cap_on_a_batchs_cost_holds_across_ranks():
    lengths = np.where(np.arange(N) % 8, 8, 128)

    class Capped(dyn.SamplePolicy):
        def arrange(self, idx, ctx):
            short, long = idx[lengths[idx] == 8], idx[lengths[idx] == 128]
            batches = [*np.split(short, range(32, len(short), 32)), *long.reshape(-1, 2)]
            return [batches[i] for i in ctx.rng.permutation(len(batches))]

    ranks = [dyn.PlanLoader(DATA, 32, Capped(), seed=0, rank=rank, world_size=2) for rank in range(2)]
    steps = [[(idx, loader.weights(idx)) for idx, *_ in loader] for loader in ranks]
    assert all(len(a) == len(b) for (a, _), (b, _) in zip(*steps, strict=True))
    assert max(len(idx) * lengths[idx].max() for idx, _ in steps[0] + steps[1]) == 256
    assert sorted(torch.cat([idx[weights > 0] for idx, weights in steps[0] + steps[1]]).tolist()) == list(range(N))
