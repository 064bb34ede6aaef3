import numpy as np
import pandas as pd
import pytest
from fastai.callback.schedule import SchedLin
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from support import fit, make_learner, quiet

from fastai_dynsample import BalanceClasses, EpochSize, PlanSampler, SampleByLoss, SamplePolicy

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


SHARES = {0: 0.5, 1: 0.25, 2: 0.25}


@pytest.mark.parametrize("kwargs, quotas", [
    ({"shares": SHARES}, [60, 30, 30]),
    ({"shares": pd.Series({2: 25, 1: 25, 0: 50})}, [60, 30, 30]),
    ({"shares": SHARES, "mode": "under"}, [20, 10, 10]),
    ({"shares": SHARES, "mode": "over"}, [80, 40, 40]),
    ({"shares": SHARES, "strength": 0.5}, [70, 30, 20]),
    ({"shares": {0: 0, 1: 1, 2: 1}, "mode": "over"}, [0, 30, 30]),
    ({"per_class": 20}, [20, 20, 20]),
    ({"per_class": 20, "mode": "under"}, [20, 20, 10]),
    ({"per_class": 20, "mode": "over"}, [80, 30, 20]),
    ({"per_class": "median"}, [30, 30, 30]),
    ({"per_class": {0: 5, 1: 0, 2: 25}}, [5, 0, 25]),
])  # fmt: skip
def test_shares_and_counts(kwargs, quotas):
    policy = BalanceClasses(**kwargs)
    assert class_counts(fit(policy, labels=LABELS)) == [quotas] * 2
    assert all(np.ptp(policy.stats.seen[c == LABELS]) <= 1 for c in range(3))
    np.testing.assert_allclose(policy.class_rates, np.array(quotas) / [80, 30, 10])


@pytest.mark.parametrize("drop_last", [False, True])
def test_shares_hold_in_every_batch_beside_a_rate_and_drop_last(drop_last):
    shares = np.array([0.45, 0.35, 0.2])
    policies = [BalanceClasses("under", shares=dict(enumerate(shares))), SampleByLoss(frac=2)]
    batches = [b for epoch in fit(policies, 4, labels=LABELS, bs=16, drop_last=drop_last).epochs for b in epoch]
    assert len(batches) >= 24 and all(
        (abs(np.bincount(LABELS[b], None, 3) - len(b) * shares) < 1).all() for b in batches
    )


SITES = np.array(list("ab"))[(np.arange(120) % 5 == 0) | (np.arange(120) > 113) * 1]


@pytest.mark.parametrize("kwargs", [
    {}, {"mode": "under"}, {"mode": "over", "ratio": 2}, {"ratio": 1.5}, {"strength": 0.3}, {"shares": SHARES},
    {"shares": SHARES, "mode": "under"}, {"per_class": "median"}, {"per_class": 5, "mode": "under"},
])  # fmt: skip
@pytest.mark.parametrize("tags", [False, True])
def test_each_stratum_is_balanced_as_it_would_be_alone(kwargs, tags):
    def visits(rows, **within):
        sampler = PlanSampler(rows.sum(), 8, BalanceClasses(labels=labels[rows], **kwargs, **within), seed=0)
        return np.array([np.bincount(np.concatenate(list(sampler)), minlength=rows.sum()) for _ in range(3)])

    labels = np.stack([LABELS < 2, LABELS > 0, np.arange(120) % 9 == 0], 1) if tags else LABELS
    if tags and kwargs.keys() & {"shares", "per_class"}:
        with pytest.raises(ValueError, match="one class a sample"):
            visits(LABELS >= 0)
        return
    together, kinds = visits(LABELS >= 0, within=SITES), np.unique(labels, axis=0, return_inverse=True)[1]
    assert "mode" in kwargs or "per_class" in kwargs or (together.sum(1) == 120).all()
    for rows in SITES == "a", SITES == "b":
        alone, ours = visits(rows), together[:, rows]
        if tags:  # Samples whose rarest tags are the same share a quota
            kinds = np.where(labels, labels[rows].sum(0), 1000).min(1)
        assert all(abs(np.bincount(kinds[rows], a - b)).max() <= 1 for a, b in zip(ours, alone))
        assert (ours != 1).any()


def test_within_a_column_of_a_table():
    df = pd.DataFrame({"x": np.arange(120.0), "site": SITES, "y": np.array(list("pqr"))[LABELS]})
    dls = TabularDataLoaders.from_df(df, ".", [Categorify], ["site"], ["x"], "y", valid_idx=[1, 2], bs=3, device="cpu")
    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=(balance := BalanceClasses("under", within="site")))
    rows = df.loc[dls.train_ds.items.index]
    seen = rows.assign(seen=balance.stats.seen).groupby(["site", "y"]).seen.sum().unstack()
    assert seen.eq(pd.crosstab(rows.site, rows.y).min(axis=1), axis=0).all(axis=None) and seen.p.nunique() == 2


def test_a_stratum_that_lacks_a_class_is_named_and_balanced_without_it():
    sites = np.where(np.arange(120) < 20, "north", np.where(LABELS == 2, "south", np.array(["east", "south"] * 60)))
    with pytest.warns(UserWarning, match="'north' has no 1, 2; 'east' has no 2.$"):
        rows = fit(BalanceClasses("under", within=sites), 1, labels=LABELS).rows(0)
    assert pd.crosstab(sites[rows], LABELS[rows]).to_numpy().tolist() == [[15, 15, 0], [20, 0, 0], [10, 10, 10]]
    with pytest.warns(UserWarning, match="; 115 more lack a class"):
        fit(BalanceClasses(within=np.arange(120)), 1, labels=LABELS)


@pytest.mark.parametrize("kwargs, message", [
    ({"shares": {0: 1, 1: 1, 2: -0.1}}, r"`shares\[2\]` must be a number of at least 0"),
    ({"shares": {0: 1, 1: 1, 2: np.nan}}, r"`shares\[2\]`"),
    ({"shares": {0: 1, 1: 1, "2": 1}}, "`shares` names '2', but the classes .* 0, 1, 2"),
    ({"shares": {0: 1, 1: 1}}, "`shares` leaves out 2"),
    ({"shares": {0: 0, 1: 0, 2: 0}}, "more than 0"),
    ({"shares": pd.Series([1, 1, 1, 1], [0, 1, 2, 2])}, "names a class twice"),
    ({"shares": [0.5, 0.3, 0.2]}, "dict from class"),
    ({"shares": SHARES, "ratio": 2}, "only one"),
    ({"shares": SHARES, "per_class": 2}, "only one"),
    ({"per_class": 0}, "`per_class`"),
    ({"per_class": 0.5}, "`per_class`"),
    ({"per_class": "mean"}, "`per_class`"),
    ({"per_class": {0: 5}}, "`per_class` leaves out 1, 2"),
    ({"within": [None] + ["a"] * 95}, "`within` has missing values"),
    ({"within": "site"}, "names a column"),
])  # fmt: skip
def test_bad_shares_counts_and_strata_are_refused_by_the_first_batch(kwargs, message):
    learn = make_learner()
    with pytest.raises((TypeError, ValueError), match=message):
        learn.fit(2, cbs=BalanceClasses(**kwargs, start=0.5))
    assert not getattr(learn, "train_iter", 0)


@pytest.mark.parametrize("sites, rows, size", [(32, 20, 640), (16, 100, 1600), (64, 50, 320), (200, 10, 64)])
@pytest.mark.parametrize("shares", [None, {0: 3, 1: 1}])
def test_equal_strata_do_not_fall_in_step_with_the_batches_or_the_draws(sites, rows, size, shares):
    labels = (np.arange(sites * rows) % 5 == 0).astype(int)
    balance = BalanceClasses(labels=labels, within=np.arange(sites * rows) // rows, shares=shares)
    positives = np.array([labels[b].sum() for b in PlanSampler(len(labels), 32, [balance, EpochSize(size)], seed=0)])
    assert (positives == 8).all() if shares else positives.sum() == size // 2


def test_drop_last_keeps_the_rare_class_of_each_stratum_whole():
    labels = np.repeat([0, 1], [900, 100])
    balance = BalanceClasses("under", ratio=4, labels=labels, within=np.arange(1000) % 2)
    (batch,) = PlanSampler(1000, 256, balance, drop_last=True)
    assert np.bincount(2 * labels[batch] + np.array(batch) % 2).tolist() == [78, 78, 50, 50]


def test_under_sampling_keeps_its_shares_of_what_a_selection_leaves():
    class Early(SamplePolicy):
        def select(self, ctx):
            return np.arange(1000) < 930

    labels = np.repeat([0, 1], [900, 100])
    sampler = PlanSampler(1000, 20, [BalanceClasses("under", labels=labels, shares={0: 0.7, 1: 0.3}), Early()])
    assert np.bincount(labels[np.concatenate(list(sampler))]).tolist() == [70, 30]


@pytest.mark.parametrize("labels", [
    pd.Series(pd.Categorical(list("aab") * 16, list("cba"))), pd.Series(np.arange(48) % 12 * 1.0),
    pd.Series((np.arange(48) % 3).astype("datetime64[D]")).astype("datetime64[ns]"),
])  # fmt: skip
def test_a_columns_own_counts_serve_as_shares(labels):
    sampler = PlanSampler(48, 12, BalanceClasses(labels=labels, shares=labels.value_counts()))
    assert sorted(np.concatenate(list(sampler))) == list(range(48))


def test_a_seed_gives_the_odd_draws_to_the_classes_that_the_first_release_did():
    labels = np.repeat(np.arange(10), [75, 45, 35, 17, 11, 7, 5, 3, 2, 3])
    drawn = np.concatenate(list(PlanSampler(203, 16, BalanceClasses(labels=labels), seed=0)))
    assert np.flatnonzero(np.bincount(labels[drawn]) == 21).tolist() == [0, 1, 6]
