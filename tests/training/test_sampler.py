import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import FEW, POLICIES, N, Net, assert_same_stats, stats_of, tensors
from torch.utils.data import DataLoader, TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample import IndexedDataset, PlanSampler

DATA = TensorDataset(*tensors())


def report(sampler, idx, x, y):
    """Report results that depend on the sample alone."""
    sampler.adjust(x[:, 1:4])
    sampler.update(idx, F.cross_entropy(x[:, 1:4], y, reduction="none"), pred=x[:, 1:4], yb=y)


def run(sampler, epochs, between=lambda loader: None, **kwargs):
    loader, plans = DataLoader(IndexedDataset(DATA), batch_sampler=sampler, **kwargs), []
    for _ in range(epochs):
        between(loader)
        length, plans = len(loader), [*plans, []]
        for idx, x, y in loader:
            assert torch.equal(idx, x[:, 0].long()) and len(loader) == length
            plans[-1].append((idx.tolist(), sampler.weights(idx).tolist()))
            report(sampler, idx, x, y)
        assert len(plans[-1]) == length
    return plans


def sampler_for(name, **kwargs):
    return PlanSampler(DATA, 8, POLICIES[name](), **{"n_epoch": 4, "seed": 0, **kwargs})


@pytest.mark.parametrize("name", FEW)
def test_workers_prefetch_and_peeking_change_nothing(name):
    def peek(loader):
        len(loader), next(iter(loader)), next(iter(loader))

    plain, busy = sampler_for(name), sampler_for(name)
    plans = run(plain, 4)
    assert (
        plans == run(busy, 4, peek, num_workers=2, persistent_workers=True, prefetch_factor=4) and plans[0] != plans[1]
    )
    assert_same_stats(stats_of(plain), stats_of(busy))


def test_a_loop_trains():
    torch.manual_seed(0)
    model, sampler = Net(), sampler_for("easy", n_epoch=10)
    opt = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(10):
        for idx, x, y in DataLoader(IndexedDataset(DATA), batch_sampler=sampler):
            losses = F.cross_entropy(model(x), y, reduction="none")
            (losses * sampler.weights(idx)).mean().backward()
            opt.step(), opt.zero_grad(), sampler.update(idx, losses)
    assert sampler.stats.seen.sum() == 5 * N and np.nanmean(sampler.stats.loss) < 0.7


def test_a_break_counts_what_was_reported():
    sampler = sampler_for("by_loss")
    for step, batch in enumerate(DataLoader(IndexedDataset(DATA), batch_sampler=sampler, num_workers=1)):
        report(sampler, *batch)
        if step == 2:
            break
    run(sampler, 1)
    assert sampler.stats.epochs == 2 and sampler.stats.seen.sum() == 24 + N


@pytest.mark.parametrize("workers", [0, 2])
def test_policies_without_losses_need_no_calls(workers):
    sampler = PlanSampler(DATA, 8, dyn.BalanceClasses("under", start=0.5), n_epoch=4, seed=0)
    loader, lengths = DataLoader(DATA, batch_sampler=sampler, num_workers=workers), []
    for _ in range(5):
        next(iter(loader))
        lengths.append((len(loader), sum(1 for _ in loader)))
    assert lengths == [(12, 12)] * 2 + [(9, 9)] * 3 and sampler.stats.seen.sum() == 2 * N + 3 * 72


def test_forgetting_to_update_warns():
    sampler = sampler_for("by_loss")
    with pytest.warns(UserWarning, match="no `update`"):
        list(sampler), list(sampler)
    with pytest.warns(UserWarning, match="started 4 times"):
        [next(iter(sampler)) for _ in range(5)]


def test_a_drop_after_len_is_obeyed():
    sampler = PlanSampler(N, 8, prune := dyn.PruneSamples())
    assert len(sampler) == 12
    prune.drop(range(16))
    assert len(sampler) == 10 and min(map(min, sampler)) == 16


def test_a_collate_function_may_sort():
    sampler = PlanSampler(N, 8, [dyn.WeightSamples(np.arange(N)), dyn.TrackSamples()])
    for idx in map(sorted, sampler):
        assert sampler.weights(idx).tolist() == idx
        sampler.update(idx, idx)
    assert sampler.stats.loss.tolist() == list(range(N))


def test_eight_cores_get_disjoint_equal_shares_of_one_balanced_epoch():
    data = TensorDataset(*tensors(labels=np.arange(5000) % 50 == 0))
    samplers = [
        PlanSampler(data, 8, [dyn.BalanceClasses("under")], rank=r, world_size=8, seed=0, fixed_shape=True)
        for r in range(8)
    ]
    negatives = set()
    for _ in range(3):
        shares = []
        for sampler in samplers:
            batches = [(np.array(idx), sampler.weights(idx).numpy()) for idx in sampler]
            assert [len(idx) for idx, _ in batches] == [8] * 4
            shares.append(np.concatenate([idx[weights > 0] for idx, weights in batches]))
            assert {i for idx, _ in batches for i in idx} == set(shares[-1])
        rows = np.concatenate(shares)
        assert list(map(len, shares)) == [25] * 8 and len(set(rows)) == 200 and (rows % 50 == 0).sum() == 100
        negatives |= set(rows[rows % 50 > 0])
    assert len(negatives) == 300


def test_fixed_shape():
    class Shrink(dyn.SamplePolicy):
        def select(self, ctx):
            return np.arange(100) < (100, 73, 41)[ctx.epoch]

    sampler = PlanSampler(100, 8, Shrink(), fixed_shape=True)
    for size in 100, 73, 41:
        weights = torch.stack([sampler.weights(idx) for idx in sampler])
        assert weights.shape[1] == 8 and (weights > 0).sum() == size
        torch.testing.assert_close(weights.mean(1), torch.ones(len(weights)))


def test_indices_never_pass_through_float32():
    class Last(dyn.SamplePolicy):
        def rate(self, ctx):
            rate = np.zeros(ctx.n, np.float32)
            rate[-1] = 6
            return rate

    assert list(sampler := PlanSampler(2**24 + 1, 3, Last())) == [[2**24] * 3] * 2
    assert sampler.stats.seen[-2:].tolist() == [0, 6]


@pytest.mark.parametrize("name", FEW)
def test_state_dict(name):
    straight, first, second = sampler_for(name), sampler_for(name), sampler_for(name)
    plans = run(straight, 4)
    run(first, 2)
    torch.save(first.state_dict(), file := io.BytesIO())
    len(second)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert run(second, 2) == plans[2:]
    assert_same_stats(stats_of(straight), stats_of(second))
    with pytest.raises(ValueError, match="other data"):
        PlanSampler(TensorDataset(*tensors(seed=5)), 8, POLICIES[name](), n_epoch=4).load_state_dict(first.state_dict())


@pytest.mark.parametrize("make, message", [
    (lambda: PlanSampler(N, 8, dyn.SkipEasy()), "`n_epoch`"),
    (lambda: PlanSampler(N, 8, dyn.SampleByLoss(start=0.5)), "`n_epoch`"),
    (lambda: PlanSampler(DATA, 8, dyn.BalanceClasses(strength=abs)), "`n_epoch`"),
    (lambda: PlanSampler(N, 8, dyn.BalanceClasses()), "`labels=`"),
    (lambda: PlanSampler(N, 8, rank=0, world_size=2), "`seed`"),
    (lambda: PlanSampler(N, 8, dyn.SampleByLoss(), rank=0, world_size=2, seed=0), "`gather`"),
    (lambda: PlanSampler(N, 8, rank=0, world_size=2, seed=0, gather=lambda t: t), "`gather` must return"),
    (lambda: PlanSampler(N, 8, rank=2, world_size=2, seed=0), "`rank`"),
    (lambda: PlanSampler(N, 8, rank=1), "both"),
    (lambda: PlanSampler(N, 0), "`bs`"),
    (lambda: PlanSampler(iter(DATA), 8), "map-style"),
    (lambda: PlanSampler(N, 8, [dyn.SkipEasy]), "`policies`"),
])  # fmt: skip
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("name, call, message", [
    ("by_loss", lambda s, idx: s.update(idx), "use losses"),
    ("by_loss", lambda s, idx: s.update(idx, torch.tensor(1.0)), r"shape \(8,\)"),
    ("by_loss", lambda s, idx: s.update([i ^ 1 for i in idx], torch.ones(8)), "other indices"),
    ("prune_batch", lambda s, idx: s.update(idx), "pred="),
    ("noisy", lambda s, idx: s.update(idx, torch.ones(8)), "`pred` and `yb`"),
])  # fmt: skip
def test_bad_updates(name, call, message):
    sampler = sampler_for(name)
    with pytest.raises(ValueError, match=message):
        call(sampler, next(iter(sampler)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert run(sampler, 1) == run(sampler_for(name), 1)


def test_leaving_each_epoch_early_without_updates_moves_on():
    sampler = PlanSampler(DATA, 8, dyn.BalanceClasses("under"), seed=0)
    first, second = ([batch for batch, _ in zip(sampler, range(4))] for _ in range(2))
    assert first != second and sampler.stats.epochs == 1
