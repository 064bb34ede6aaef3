import numpy as np
import pytest
from fastai.callback.schedule import SchedLin
from support import fit

from fastai_dynsample import BalanceClasses, PlanSampler

LABELS = np.repeat([0, 1, 2], [80, 30, 10])


def class_counts(spy, labels=LABELS):
    return [np.bincount(labels[spy.rows(e)]).tolist() for e in range(len(spy.epochs))]


@pytest.mark.parametrize(
    "kwargs, quotas",
    [
        ({"mode": "under"}, [10, 10, 10]),
        ({"mode": "over"}, [80, 80, 80]),
        ({}, [40, 40, 40]),
        ({"mode": "under", "ratio": 4}, [40, 30, 10]),
        ({"mode": "over", "ratio": 4}, [80, 30, 20]),
        ({"ratio": 4}, [72, 30, 18]),
        ({"strength": 0.5}, [60, 35, 25]),
        ({"strength": 0}, [80, 30, 10]),
        ({"ratio": 20}, [80, 30, 10]),
    ],
)
def test_quotas_are_exact(kwargs, quotas):
    policy = BalanceClasses(**kwargs)
    assert class_counts(fit(policy, labels=LABELS)) == [quotas] * 2
    assert all(np.ptp(policy.stats.seen[c == LABELS]) <= 1 for c in range(3))
    np.testing.assert_allclose(policy.class_rates, np.array(quotas) / [80, 30, 10])


def test_a_schedule_and_deferred_balancing():
    assert class_counts(fit(BalanceClasses(strength=SchedLin(0, 1)), 2, labels=LABELS)) == [[80, 30, 10], [60, 35, 25]]
    assert class_counts(fit(BalanceClasses(start=0.7), 10, labels=LABELS)) == [[80, 30, 10]] * 7 + [[40, 40, 40]] * 3


@pytest.mark.parametrize("bs, drop_last", [(16, False), (32, False), (32, True)])
def test_two_percent_positives(bs, drop_last):
    labels = (np.random.default_rng(0).permutation(1000) < 20) * 1
    spy = fit(BalanceClasses("under", ratio=3), 24, labels=labels, bs=bs, drop_last=drop_last)
    for e, epoch in enumerate(spy.epochs):
        rows = spy.rows(e)
        assert sorted(rows[labels[rows] == 1]) == np.flatnonzero(labels).tolist() and len(rows) == (
            64 if drop_last else 80
        )
        assert all(abs(labels[batch].sum() - len(batch) * 20 / len(rows)) <= 1 for batch in epoch)
    negatives = [i for e in range(24) for i in spy.rows(e) if not labels[i]]
    assert len(set(negatives[:980])) == 980


def test_multi_label_repeat_factors():
    hot = np.zeros((400, 3), int)
    hot[:360, 0], hot[300:390, 1], hot[:10, 2] = 1, 1, 1
    factors = np.sqrt(360 / hot.sum(0))
    expected = np.maximum((hot * factors).max(1), 1)
    for mode, unit in ("over", 1), ("under", 6), ("both", expected.mean()):
        sampler = PlanSampler(400, 10, policy := BalanceClasses(mode, labels=hot), seed=0)
        visits = np.mean([np.bincount(np.concatenate(list(sampler)), minlength=400) for _ in range(30)], 0)
        np.testing.assert_allclose(visits, expected / unit, atol=0.06)
        assert policy.class_rates[2] == pytest.approx(6 / unit, abs=0.06)


@pytest.mark.parametrize(
    "kwargs", [{"mode": "up"}, {"ratio": 0.5}, {"strength": 2}, {"strength": lambda p: 3 * p}, {"labels": [0] * 96}]
)
def test_bad_arguments(kwargs):
    with pytest.raises(ValueError, match=f"`{next(iter(kwargs))}"):
        fit(BalanceClasses(**kwargs), 2)
