"""`loss`, and what a plain loop is told when a call is missing or half made."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapters import DATA, LR, PLAIN_LOOPS, Fit, each_loss, new_model, plain_loop, train
from fastai.callback.schedule import LRFinder
from support import GROUPS, LENGTHS, POLICIES, N, assert_same_stats, fit, make_learner, stats_of
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

plain_loops = pytest.mark.parametrize("adapter", PLAIN_LOOPS)


def run(planner, loader, model, epochs, steps=None):
    for _ in range(epochs):
        for step, (idx, x, y) in enumerate(loader):
            if step == steps:
                break
            losses = F.cross_entropy(planner.adjust(pred := model(x)), y, reduction="none")
            planner.loss(idx, losses, pred=pred, yb=y).backward()
            torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad()
    return Fit(model).parameters


@plain_loops
@pytest.mark.parametrize("name", ["track", "weight", "auto", "tokens", "together", "composed"])
def test_loss_is_weights_and_update_in_one(adapter, name):
    want = train(adapter, theirs := POLICIES[name](seed=0), 3)
    got = run(*plain_loop(adapter, ours := POLICIES[name](seed=0), n_epoch=3), new_model(), 3)
    torch.testing.assert_close(got, want.parameters)
    assert np.array_equal(ours[0].stats.seen, theirs[0].stats.seen)
    np.testing.assert_allclose(ours[0].stats.loss, theirs[0].stats.loss, atol=1e-5)


def one_batch(*policies):
    loader = dyn.PlanLoader(TensorDataset(torch.zeros(4), torch.arange(4) % 2), 4, policies, shuffle=False)
    return loader, next(iter(loader))[0]


@pytest.mark.parametrize("train_on", [
    lambda loader, idx, losses: loader.loss(idx, losses),
    lambda loader, idx, losses: (losses * loader.weights(idx)).mean(),
    lambda loader, idx, losses: (loader.weights(idx).float() * losses).mean(),
    lambda loader, idx, losses: torch.mul(losses, loader.weights(idx)).mean(),
    lambda loader, idx, losses: (losses * loader.weights(idx)[:, None]).mean(),
    lambda loader, idx, losses: losses.clone().mul_(loader.weights(idx)).mean(),
])  # fmt: skip
def test_a_column_of_losses_is_weighed_row_by_row(train_on):
    losses = torch.ones(4, 1, requires_grad=True)
    train_on(*one_batch(dyn.WeightSamples([0, 0, 1, 3])), losses).backward()
    assert losses.grad.flatten().tolist() == [0, 0, 0.25, 0.75]


def test_losses_of_another_shape_are_refused_and_the_batch_is_still_due():
    loader, idx = one_batch(dyn.WeightSamples([0, 0, 1, 3]))
    with pytest.raises(ValueError, match="either axis could be the batch"):
        torch.ones(4, 4) * loader.weights(idx)
    for losses in torch.ones(()), torch.ones(4, 2):
        with pytest.raises(ValueError, match=r"must have shape \(4,\)"):
            loader.loss(idx, losses)
    with pytest.raises(TypeError, match="must be a tensor"):
        loader.loss(idx, np.ones(4))
    assert loader.loss(idx, torch.ones(4)) == 1


def test_loss_without_adjust_is_refused_at_once():
    loader, idx = one_batch(dyn.AdjustLogits())
    with pytest.raises(RuntimeError, match=r"adjust\(pred\)"):
        loader.loss(idx, torch.ones(4))


NEEDS = [
    (lambda: dyn.WeightSamples(np.arange(N)), "weights"),
    (lambda: dyn.SkipEasy("auto"), "weights"),
    (lambda: dyn.KeepTogether(GROUPS), "weights"),
    (lambda: dyn.BatchByLength(LENGTHS, max_tokens=60), "weights"),
    (lambda: dyn.AdjustLogits(start=0.5), "adjust"),
    (dyn.TrackSamples, "update"),
]


@plain_loops
@pytest.mark.parametrize("reports", [False, True])
@pytest.mark.parametrize("make, call", NEEDS)
def test_a_loop_that_trains_without_a_call_is_refused_in_its_first_epoch(adapter, make, call, reports):
    (planner, loader), model = plain_loop(adapter, [make()]), new_model()
    with pytest.raises(RuntimeError, match=f"no `{call}`"):
        for idx, x, y in loader:
            (losses := each_loss(model(x), y)).mean().backward()
            if reports and call != "update":
                planner.update(idx, losses)
    assert planner.stats.epochs == 0


@plain_loops
@pytest.mark.parametrize("make", [lambda: dyn.BatchByLength(LENGTHS), dyn.BalanceClasses, lambda: dyn.EpochSize(50)])
def test_a_loop_may_call_nothing_if_its_batches_are_as_even_as_plain_ones(adapter, make):
    (planner, loader), model = plain_loop(adapter, [make()], bs=7), new_model()
    with warnings.catch_warnings(action="error"):
        for _, x, y in [*loader, *loader]:
            each_loss(model(x), y).mean().backward()
        for _, x, y in loader:
            each_loss(model(x), y).mean().backward()
    assert planner.stats.epochs == 3


@plain_loops
def test_listing_the_batches_is_not_training(adapter):
    planner, loader = plain_loop(adapter, [dyn.KeepTogether(GROUPS)])
    with warnings.catch_warnings(action="error"):
        list(loader)
        run(planner, loader, new_model(), 1)
    assert planner.stats.epochs == 2


@plain_loops
@pytest.mark.parametrize("epochs, steps, told", [(1, 5, "trial"), (3, None, "trial"), (1, 5, "set_epoch")])
def test_a_trial_run_leaves_no_trace(adapter, epochs, steps, told):
    want = run(*plain_loop(adapter, theirs := POLICIES["composed"](seed=0)), new_model(), 4)
    planner, loader = plain_loop(adapter, ours := POLICIES["composed"](seed=0))
    if told == "trial":
        with planner.trial():
            run(planner, loader, new_model(), epochs, steps)
    else:
        run(planner, loader, new_model(), epochs, steps)
        planner.set_epoch(0)
    assert torch.equal(run(planner, loader, new_model(), 4), want)
    assert_same_stats(stats_of(ours[0]), stats_of(theirs[0]))


def test_a_rate_finder_of_the_users_own_is_a_trial_too():
    class Finder(LRFinder):
        pass

    (learn := make_learner(cbs=(track := dyn.TrackSamples()))).fit(3, cbs=Finder(num_it=20, stop_div=False))
    learn.fit(1)
    assert track.stats.seen.tolist() == [1] * N


def test_fine_tune_does_not_warn_of_a_policy_that_starts_in_its_second_fit():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*acts in no epoch")
        make_learner().fine_tune(2, cbs=dyn.SkipEasy(start=0.5))
    with pytest.warns(UserWarning, match="acts in no epoch"):
        make_learner().fit(1, cbs=dyn.SkipEasy(start=0.5))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
@pytest.mark.parametrize("name", ["auto", "together", "imbalance", "composed"])
def test_a_copy_of_a_sampler_from_mid_epoch_goes_on_as_the_original(name, twin_of):
    sampler, loader = plain_loop("PlanSampler", POLICIES[name](seed=0))
    run(sampler, loader, model := new_model(), 2), run(sampler, loader, model, 1, 2)
    twin, results = twin_of(sampler), []
    for each in sampler, twin:
        loader = torch.utils.data.DataLoader(dyn.IndexedDataset(DATA), batch_sampler=each)
        results.append(run(each, loader, new_model(), 1))
    assert torch.equal(*results)
    assert_same_stats(stats_of(sampler), stats_of(twin))


@pytest.mark.parametrize("make, message", [
    (lambda: dyn.KeepTogether(np.maximum(np.arange(N), 19)), "does not fit in a batch"),
    (lambda: dyn.BatchByLength(np.where(np.arange(N) < 20, 99, 4), max_tokens=32), "has length 99"),
])  # fmt: skip
def test_what_does_not_fit_in_a_batch_is_refused_only_if_it_would_train(make, message):
    (prune := dyn.PruneSamples()).drop(range(20))
    assert set(fit([prune, make()], 1).rows(0)) == set(range(20, N))
    with pytest.raises(ValueError, match=message):
        fit([dyn.PruneSamples(), make()], 1)


def test_bins_that_are_dropped_whole_are_judged_by_the_epochs_draw():
    bins = (np.arange(N) < 5).astype(int)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*last='drop'")
        fit([dyn.BatchByBin(bins, last="drop"), dyn.BalanceClasses(labels=bins)], 1)
    with pytest.warns(UserWarning, match="1 bins do not train"):
        fit([dyn.BatchByBin(np.arange(N) < 10, last="drop"), dyn.EpochSize(30, seed=0)], 1)
