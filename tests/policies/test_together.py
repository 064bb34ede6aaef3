import warnings

import numpy as np
import pandas as pd
import pytest
from adapters import ADAPTERS, train
from support import GROUPS, InfoBatch, N, assert_whole, fit, make_learner, tensors
from torch.utils.data import Subset, TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample import BalanceClasses, EpochSize, KeepTogether, PlanSampler, PruneSamples, SkipEasy

COMPANY = {
    "alone": list,
    "under": lambda: [BalanceClasses("under")],
    "over, within": lambda: [BalanceClasses("over", within=GROUPS % 2), dyn.AdjustLogits()],
    "prune": lambda: [PruneSamples(lambda stats: stats.loss < 0.03, recheck_every=2)],
    "easy": lambda: [SkipEasy(0.5)],
    "by loss, size": lambda: [dyn.SampleByLoss(), EpochSize(50)],
    "all": lambda: [BalanceClasses("under"), SkipEasy(0.7), dyn.SkipNoisy(), PruneSamples(lambda s: s.loss < 0.01)],
}


@pytest.mark.filterwarnings("ignore:Over half", "ignore:A group counts")
@pytest.mark.parametrize("name", COMPANY)
def test_no_batch_holds_part_of_a_group_under_any_adapter(name):
    fits = [train(adapter, [KeepTogether(GROUPS, seed=0), *COMPANY[name]()], drop_last=True) for adapter in ADAPTERS]
    assert fits[0].epochs == fits[1].epochs == fits[2].epochs and len(fits[0].epochs) == 4
    assert_whole(batch for epoch in fits[0].epochs for batch in epoch)
    assert all(set(fits[0].rows(e)) == set(range(N)) for e in range(4)) == (name in ("alone", "over, within"))


def test_batches_are_as_full_as_their_order_allows_and_change_each_epoch():
    spy, sizes = fit(KeepTogether(GROUPS)), np.bincount(GROUPS)
    for epoch in spy.epochs:
        assert all(len(set(batch)) + sizes[GROUPS[after[0]]] > 8 for batch, after in zip(epoch, epoch[1:]))
    assert spy.epochs[0] != spy.epochs[1]
    assert list(PlanSampler(7, 3, KeepTogether(list("abacbdd")), shuffle=False)) == [[0, 2], [1, 4, 3], [5, 6]]


def epochs_of(policies, n, count, bs=16, losses=None):
    """Each epoch's visits, and their sum of weights, by sample."""
    sampler, visits, weights = PlanSampler(n, bs, policies, n_epoch=count, seed=0), *np.zeros((2, count, n))
    for epoch in range(count):
        for idx in sampler:
            np.add.at(visits[epoch], idx, 1), np.add.at(weights[epoch], idx, sampler.weights(idx).numpy())
            sampler.update(idx, None if losses is None else losses[idx])
    return visits, weights


def test_a_group_counts_as_its_rarest_class_and_groups_take_turns():
    groups, labels = np.arange(200) // 4, np.arange(200) % 40 == 0  # One positive row in 5 of 50 groups
    balance = BalanceClasses("under", labels=labels, ratio=3)
    by_group = epochs_of([KeepTogether(groups), balance], 200, 6)[0][:, ::4]
    assert (by_group[:, ::10] == 1).all() and (by_group.sum(1) == 20).all()
    assert (np.delete(by_group[:3].sum(0), np.s_[::10]) == 1).all()
    np.testing.assert_allclose(balance.class_rates, [75 / 195, 1])


def test_a_group_counts_as_its_rarest_tag():
    tags = np.stack([np.ones(80), np.arange(80) == 0], 1)
    visits = epochs_of([KeepTogether(np.arange(80) // 4), BalanceClasses("over", labels=tags)], 80, 40)[0].mean(0)
    np.testing.assert_allclose(visits, np.where(np.arange(80) < 4, np.sqrt(80), 1), atol=0.15)


@pytest.mark.parametrize("labels, message", [
    (["ill", "well", "well"] * 20, "class 'ill' 33.3% of the samples, and not 50.0%"),
    (["well"] * 12 + ["well", "well", "ill"] * 16, "class 'ill' 16.7% of the samples, and not 50.0%"),
])  # fmt: skip
def test_groups_that_keep_a_class_from_its_share_warn(labels, message):
    with pytest.warns(UserWarning, match=message):
        epochs_of([KeepTogether(np.arange(60) // 3), BalanceClasses(labels=labels)], 60, 1)


@pytest.mark.parametrize("n", [2, 30, 250])
def test_an_epochs_size_is_met_to_within_a_group_and_groups_take_turns(n):
    visits = epochs_of([KeepTogether(GROUPS), EpochSize(n)], N, 12, bs=8)[0]
    assert visits.any(1).all() and (abs(visits.sum(1) - n) <= 6).all()
    visits[:, np.bincount(GROUPS)[GROUPS] == 1] = np.nan  # Alone in a batch, such a row is padded
    assert (np.nanmax(visits.cumsum(0), 1) - np.nanmin(visits.cumsum(0), 1) <= 1).all()


def test_a_pruned_sample_takes_its_group_along():
    prune = PruneSamples()
    prune.drop([0, 5])
    assert set(fit([KeepTogether(GROUPS), prune], 1).rows(0)) == set(np.flatnonzero(~np.isin(GROUPS, GROUPS[[0, 5]])))
    (prune := PruneSamples()).drop(range(0, N, 4))
    with pytest.warns(UserWarning, match="Over half"):
        fit([KeepTogether(GROUPS), prune], 1)


def test_a_suspect_stays_in_its_group_with_no_weight():
    x, y = tensors()
    x[:, 1:] += 3 * np.eye(4, dtype=np.float32)[y]
    y[::16] = 2
    data, noisy = TensorDataset(x, y), dyn.SkipNoisy()
    done = train("PlanLoader", [noisy, KeepTogether(GROUPS)], 8, data=data)
    assert len(noisy.suspects) and all(set(done.rows(epoch)) == set(range(N)) for epoch in range(8))
    loader = dyn.PlanLoader(data, 8, [noisy, KeepTogether(GROUPS)])
    assert all(not loader.weights(idx)[np.isin(idx, noisy.suspects)].any() for idx, *_ in loader)


HARD = np.isin(np.arange(160) % 16, (0, 1, 2, 4))  # Groups of 4 hold three hard rows, one or none


def test_skip_easy_spends_its_budget_on_hard_groups_and_weighs_each_group_alike():
    visits, weights = epochs_of([KeepTogether(np.arange(160) // 4), SkipEasy(0.5)], 160, 30, losses=HARD * 2 + 0.01)
    assert (visits.sum(1) == 80).all() and np.ptp(weights.reshape(30, 40, 4), axis=2).max() < 1e-6
    rates, totals = visits.mean(0)[[0, 4, 8]], weights.mean(0)[[0, 4, 8]]
    assert rates[0] > rates[1] > 3 * rates[2] > 0 and totals.max() < 2.5 * totals.min()


def test_weights_that_undo_a_samples_rate_still_do():
    visits, weights = epochs_of([KeepTogether(np.arange(160) // 4), InfoBatch(0.2, 1)], 160, 150, losses=HARD * 1.0)
    by_place = visits[1:].reshape(-1, 16).mean(0), weights[1:].reshape(-1, 16).mean(0)
    np.testing.assert_allclose(by_place[0], np.repeat([0.8, 0.4, 0.2, 0.2], 4), atol=0.04)
    np.testing.assert_allclose(by_place[1], 1, atol=0.15)


def test_groups_in_any_form_give_one_plan_and_only_the_split_counts():
    names = pd.Series([f"p{group}" for group in GROUPS])
    forms = GROUPS, GROUPS * 1.0, names, names.astype("category"), np.stack([GROUPS // 5, GROUPS % 5], 1)
    plans = [list(PlanSampler(N, 8, KeepTogether(form), seed=0)) for form in forms]
    assert all(plan == plans[0] for plan in plans)
    half = Subset(TensorDataset(*tensors()), range(0, N, 2))
    assert_whole(PlanSampler(half, 8, KeepTogether(GROUPS)), GROUPS[::2])


@pytest.mark.parametrize("groups, message", [
    (["ann"] * 9 + ["bob"] * 11 + list(map(str, range(76))), "Group 'bob' has 11 samples.*Raise `bs` to 11.*2 in all"),
    ([*GROUPS[:-1], None], "`groups` has missing values.*95"),
    ([*map(str, GROUPS[:-2]), "", " "], "`groups` has missing values.*94, 95"),
    (GROUPS[:-1], "`groups` has 95 values"),
])  # fmt: skip
def test_bad_groups_are_refused_by_the_first_batch(groups, message):
    learn = make_learner()
    with pytest.raises(ValueError, match=message):
        learn.fit(2, cbs=KeepTogether(groups, start=0.5))
    assert learn.train_iter == 0


@pytest.mark.parametrize("typed", ["Zoë ", "ZOË", "Zoe\u0308"])
@pytest.mark.parametrize("make", [
    KeepTogether, lambda names: KeepTogether(pd.DataFrame({"site": 1, "name": names})),
    lambda names: BalanceClasses(labels=[0, 1] * 3, within=names),
])  # fmt: skip
def test_a_name_typed_in_two_ways_is_pointed_out(make, typed):
    with pytest.warns(UserWarning, match=f"'Zoë'.* and .*'{typed}'.*1 such"):
        PlanSampler(6, 4, make(["Al", "Al", "Zoë", "Zoë", typed, typed]))


def test_names_that_single_precision_has_merged_are_refused():
    ids = 20240000.0 + np.arange(8)
    with pytest.raises(ValueError, match="20240000.*may have merged"):
        PlanSampler(8, 4, KeepTogether(ids.astype(np.float32)))
    with warnings.catch_warnings(action="error"):
        PlanSampler(8, 4, KeepTogether(ids))


def test_a_date_is_named_as_a_date():
    with pytest.raises(ValueError, match="Group Timestamp.'2024-01-05"):
        PlanSampler(8, 4, KeepTogether(np.full(8, "2024-01-05", "datetime64[ns]")))
