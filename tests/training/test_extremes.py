"""One huge loss or one diverged epoch takes over nothing, and an absurd epoch is refused before it takes memory."""

import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.torch_core import set_seed
from hypothesis import given
from hypothesis import strategies as st
from support import quiet, run_python

import fastai_dynsample as dyn
from fastai_dynsample.core.extremes import tamed
from fastai_dynsample.digits import digits_learner

N, EPOCHS = 600, 8
RNG = np.random.default_rng(0)
LABELS = torch.from_numpy(RNG.integers(4, size=N))
WRONG = np.arange(0, N, 20)
TRUTH = torch.where(torch.from_numpy(np.isin(np.arange(N), WRONG)), (LABELS + 1) % 4, LABELS)
EASE = torch.from_numpy(RNG.uniform(2, 6, N)).float()


def outputs(task, idx, epoch):
    """What a model that has learned the true labels gives, with the loss and the target."""
    noise = 0.3 * torch.randn(N, 4, generator=torch.Generator().manual_seed(epoch))[idx]
    hot, true = F.one_hot(LABELS[idx], 4).float(), F.one_hot(TRUTH[idx], 4).float()
    if task == "classes":
        return EASE[idx, None] * true + noise, lambda p: F.cross_entropy(p, LABELS[idx], reduction="none"), LABELS[idx]
    if task == "tags":
        tags, loss = torch.cat([hot, hot[:, :1]], 1), F.binary_cross_entropy_with_logits
        pred = EASE[idx, None] * (2 * true - 1) + noise
        return torch.cat([pred, pred[:, :1]], 1), lambda p: loss(p, tags, reduction="none").mean(1), tags
    values = LABELS[idx] * 3.0 + EASE[idx]
    return TRUTH[idx] * 3.0 + EASE[idx] + noise[:, 0], lambda p: (p - values).square(), values


def run(task, policies, spoil=lambda pred, idx, epoch: pred):
    """The visits of each epoch."""
    sampler, visits = dyn.PlanSampler(N, 100, policies, n_epoch=EPOCHS, seed=0), np.zeros((EPOCHS, N), int)
    for epoch in range(EPOCHS):
        for batch in sampler:
            pred, loss, y = outputs(task, idx := torch.tensor(batch), epoch)
            pred = spoil(pred, idx, epoch)
            sampler.weights(idx), sampler.update(idx, loss(pred), pred=pred, yb=y)
            np.add.at(visits[epoch], batch, 1)
    return visits


def flagged(policy):
    return set(dyn.label_issues(policy).query("is_issue").index)


def diverging(epochs, size):
    def spoil(pred, idx, epoch):
        return (
            size * torch.randn(pred.shape, generator=torch.Generator().manual_seed(int(idx[0])))
            if epoch in epochs
            else pred
        )

    return spoil


def one_spike(size):
    return lambda pred, idx, epoch: torch.where(
        (idx == 7).view(-1, *[1] * (pred.ndim - 1)) & (epoch == 0), -size * pred, pred
    )


@pytest.mark.filterwarnings("ignore:This epoch's losses")
@pytest.mark.parametrize("task", ["classes", "tags", "values"])
@pytest.mark.parametrize("size", [300, 1e6, 1e17])
@pytest.mark.parametrize("epochs", [(0,), (3,), (3, 4), (1, 5), (7,), "one sample"])
def test_the_audit_is_that_of_the_ordinary_epochs(task, size, epochs):
    run(task, clean := dyn.TrackSamples())
    run(task, track := dyn.TrackSamples(), one_spike(size) if epochs == "one sample" else diverging(epochs, size))
    assert set(WRONG) <= flagged(track) and len(flagged(track) - set(WRONG)) <= len(flagged(clean) - set(WRONG)) + 2
    assert task != "classes" or np.abs(track.stats.margin).max() < 10


def test_a_diverged_epoch_is_named_and_counts_as_visits():
    with pytest.warns(UserWarning, match="as when training diverges") as caught:
        run("classes", track := dyn.TrackSamples(), diverging((7,), 1e4))
    assert len(caught) == 1 and (track.stats.seen == 8).all() and (track.stats.scored == 7).all()
    assert track.stats.loss.max() < 10


MAKERS = [
    dyn.SkipEasy,
    lambda: dyn.SkipEasy("auto"),
    dyn.SampleByLoss,
    dyn.SkipNoisy,
    lambda: dyn.PruneSamples(lambda stats: stats.loss > 1.5),
    lambda: dyn.PruneSamples(on_batch=lambda pred, y: F.cross_entropy(pred, y, reduction="none") > 1.5),
]


@pytest.mark.filterwarnings("ignore:This epoch's losses")
@pytest.mark.parametrize("spoil", [one_spike(1e30), diverging((2,), 1e3), diverging((2,), 1e30)])
@pytest.mark.parametrize("make", MAKERS)
def test_the_plans_go_on_as_without_it(make, spoil):
    """The last epochs give the wrong, the hard and the easy samples as many visits as in a clean run."""
    kinds = np.where(np.isin(np.arange(N), WRONG), 0, 1 + (EASE.numpy() > 4))
    clean, spoilt = (np.bincount(kinds, run("classes", make(), *args)[4:].sum(0)) for args in ((), (spoil,)))
    np.testing.assert_allclose(spoilt, clean, rtol=0.1, atol=12)


@pytest.mark.parametrize("size", [3e38, -3e38])
@pytest.mark.parametrize("budget", [0.5, "auto"])
def test_a_loss_that_is_always_huge_leaves_the_others_in_their_order(budget, size):
    sampler, losses = dyn.PlanSampler(N, 100, dyn.SkipEasy(budget), n_epoch=EPOCHS, seed=0), torch.exp(2 - EASE * 2)
    losses[7] = size
    for _ in range(EPOCHS):
        for batch in sampler:
            sampler.weights(batch), sampler.update(batch, losses[batch])
    assert sampler.stats.seen[EASE < 3].mean() > 2 * sampler.stats.seen[EASE > 5].mean() and sampler.stats.loss[
        7
    ] == np.float32(size)


def test_a_loss_in_new_units_counts_from_its_second_epoch():
    sampler = dyn.PlanSampler(N, N, dyn.TrackSamples())
    with warnings.catch_warnings(action="ignore"):
        for scale in 1, 1000, 1000:
            for batch in sampler:
                sampler.update(batch, scale * EASE[batch])
    np.testing.assert_allclose(sampler.stats.loss, 1000 * EASE)


@given(st.integers(0, 10**6), st.integers(20, 500), st.floats(1e8, 1e38))
def test_taming_changes_only_the_extreme_value(seed, n, size):
    values = np.random.default_rng(seed).exponential(size=n).astype(np.float32)
    assert tamed(values) is values
    assert tamed(np.append(values, np.float32(size))).tolist() == [*values, values.max()]


@pytest.mark.filterwarnings("ignore:This epoch's losses")
@pytest.mark.parametrize("lr", [1, 30])
def test_a_real_divergence_that_is_undone(lr, tmp_path):
    set_seed(0)
    learn, track = quiet(digits_learner()), dyn.TrackSamples()
    learn.path = tmp_path
    learn.fit(2, 1e-2, cbs=track), learn.save("ok")
    learn.fit(1, lr, cbs=track), learn.load("ok")
    learn.fit(5, 1e-2, cbs=track)
    assert len(flagged(track)) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="It caps the address space.")
def test_an_absurd_epoch_is_refused_at_once_under_a_cap_on_memory():
    script = """
import resource, numpy as np, fastai_dynsample as dyn
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, resource.getrlimit(resource.RLIMIT_AS)[1]))

class Rate(dyn.SamplePolicy):
    def rate(self, ctx): return np.full(ctx.n, 1e12)

class Counts(dyn.SamplePolicy):
    def class_quotas(self, ctx): return dyn.Quotas(None, np.array([10**12]))

class Pad(dyn.SamplePolicy):
    def arrange_batches(self, idx, ctx): return dyn.Batches(idx, np.array([len(idx)]), pad_to=10**12)

y, tail = np.arange(1000) % 10, np.minimum(np.arange(1_001_000), 1000)
built_in = [
    (1000, lambda **kw: dyn.SampleByLoss(frac=1e9, **kw)),
    (1000, lambda **kw: dyn.CycleClasses(2, 10**9, labels=y, **kw)),
    (1000, lambda **kw: dyn.CycleClasses(2, 2, n_batches=10**12, labels=y, **kw)),
    (1000, lambda **kw: dyn.EpochSize(10**400, **kw)),
    (1000, lambda **kw: dyn.BalanceClasses(per_class=10**20, labels=y, **kw)),
    (len(tail), lambda **kw: dyn.BalanceClasses("over", labels=tail, **kw)),
]
cases = [(n, make(start=start)) for n, make in built_in for start in (0, 0.5)]
for n, policy in cases + [(1000, own()) for own in (Rate, Counts, Pad)]:
    try: print("accepted", len(dyn.PlanSampler(n, 64, policy, n_epoch=2)))
    except ValueError as error: print(type(policy).__name__ in str(error) and "limit is 500,000,000" in str(error))
print(len(dyn.PlanSampler(len(tail), 100, [dyn.BalanceClasses("over", labels=tail), dyn.EpochSize(2000)])))
"""
    assert run_python("-c", script).stdout.split() == ["True"] * 15 + ["20"]


@pytest.mark.parametrize("epochs", [(3,), (3, 4)])
def test_a_regressions_large_first_epoch_hides_no_later_divergence(epochs):
    def spoil(pred, idx, epoch):
        return pred - 20 if epoch == 0 else diverging(epochs, 10)(pred, idx, epoch)

    run("values", track := dyn.TrackSamples(), spoil)
    assert flagged(track) == set(WRONG)


def test_a_divergence_that_soon_reaches_nan():
    def spoil(pred, idx, epoch):
        return torch.where(idx[:, None] < 10, -1e9 * pred, torch.nan) if epoch == 3 else pred

    with pytest.warns(UserWarning, match="diverges"):
        run("classes", track := dyn.TrackSamples(), spoil)
    assert flagged(track) == set(WRONG)
