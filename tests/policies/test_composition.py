import itertools

import numpy as np
import pytest
from support import N, fit, make_learner

from fastai_dynsample import (
    AdjustLogits,
    BalanceClasses,
    BatchByBin,
    CycleClasses,
    EpochSize,
    KeepTogether,
    PlanSampler,
    PruneSamples,
    SampleByLoss,
    SamplePolicy,
    SkipEasy,
)

LABELS = np.repeat([0, 1, 2], [80, 30, 10])


class Keep(SamplePolicy):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def select(self, ctx):
        return self.mask


def test_selections_intersect():
    assert sorted(fit([Keep(np.arange(N) % 2 == 0), Keep(np.arange(N) % 3 == 0)]).rows(0)) == list(range(0, N, 6))


@pytest.mark.parametrize("mode, quotas", [("both", [40, 40, 40]), ("under", [10, 10, 2])])
def test_quotas_come_from_before_the_selection(mode, quotas):
    rows = fit([BalanceClasses(mode), Keep(np.arange(120) < 112)], labels=LABELS).rows(1)
    assert np.bincount(LABELS[rows]).tolist() == quotas and rows.max() < 112


def run(policies, losses, epochs, bs=10):
    sampler, result = PlanSampler(len(losses), bs, policies, n_epoch=epochs, seed=0), []
    for _ in range(epochs):
        result.append([])
        for idx in sampler:
            result[-1].append((np.array(idx), sampler.weights(idx).numpy()))
            sampler.update(idx, losses[idx])
    return result


HARD = np.arange(120) % 5 == 0


@pytest.mark.parametrize("rate", [lambda: SampleByLoss("exp", frac=0.5), lambda: SkipEasy(0.5)])
@pytest.mark.parametrize("sharer", [lambda: BalanceClasses(labels=LABELS), lambda: CycleClasses(3, 4, labels=LABELS)])
def test_the_class_policy_fixes_shares_and_the_rate_chooses_inside(sharer, rate):
    policies = [sharer(), rate()]
    epochs = run(policies, np.where(HARD, 3, 0.01) * (1 + LABELS), 12)
    for epoch in epochs:
        idx, weights = map(np.concatenate, zip(*epoch))
        assert np.ptp(np.bincount(LABELS[idx])) <= 1
        assert all(len(set(batch)) == 12 for batch, _ in epoch) or isinstance(policies[0], BalanceClasses)
    idx, weights = map(np.concatenate, zip(*itertools.chain(*epochs)))
    assert abs(len(idx) - 720) <= 12 * 10
    np.testing.assert_allclose(np.bincount(LABELS[idx], weights) / np.bincount(LABELS[idx]), 1, atol=1e-4)
    seen = policies[0].stats.seen
    assert all(seen[HARD & (c == LABELS)].mean() > 1.3 * seen[~HARD & (c == LABELS)].mean() for c in range(3))


def test_bins_arrange_what_was_drawn():
    bins = np.arange(120) % 4
    spy = fit([BatchByBin(bins, min_bs=1), BalanceClasses("over")], labels=LABELS, drop_last=True, bs=7)
    assert np.bincount(LABELS[spy.rows(0)]).tolist() == [80] * 3 and (np.diff(bins[spy.rows(0)]) >= 0).all()
    assert all(len(set(bins[batch])) == 1 for batch in spy.epochs[0])


def test_the_order_of_the_list_changes_nothing():
    makers = [lambda: BalanceClasses(seed=1), lambda: SkipEasy(seed=2), lambda: PruneSamples(lambda s: s.loss < 0.1)]
    plans = [fit([make() for make in order], 3).epochs for order in itertools.permutations(makers)]
    assert all(plan == plans[0] for plan in plans)


@pytest.mark.parametrize("first, second", [
    (lambda **k: CycleClasses(2, 2, **k), lambda **k: BatchByBin(sizes=[N], **k)),
    (lambda **k: CycleClasses(2, 2, **k), BalanceClasses), (SampleByLoss, SkipEasy), (BalanceClasses, BalanceClasses),
    (lambda **k: KeepTogether(np.arange(N) // 2, **k), lambda **k: BatchByBin(sizes=[N], **k)),
    (lambda **k: KeepTogether(np.arange(N) // 2, **k), lambda **k: CycleClasses(2, 2, **k)),
    (lambda **k: KeepTogether(np.arange(N) // 2, **k),) * 2, (lambda **k: EpochSize(9, **k),) * 2,
    (AdjustLogits, lambda **k: AdjustLogits("natural", **k)),
])  # fmt: skip
def test_pairs_with_no_meaning_are_refused_unless_apart(first, second):
    learn, pair = make_learner(), [first(end=0.8), second(start=0.5)]
    with pytest.raises(ValueError, match=f"{type(pair[0]).__name__} and {type(pair[1]).__name__}"):
        learn.fit(2, cbs=pair)
    assert learn.train_iter == 0
    assert len(fit([first(end=0.5), second(start=0.5)], learn=learn).epochs) == 2
