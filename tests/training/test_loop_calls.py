"""`loss`, and what a plain loop is told when a call is missing or half made."""

import contextlib
import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.data_loader import prepare_data_loader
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
        next(iter(loader))  # The reports may come after the loop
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


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)


@plain_loops
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reports", [False, True])
def test_nor_is_running_the_model(adapter, mode, reports):
    (planner, loader), model = plain_loop(adapter, [dyn.WeightSamples(np.arange(N))], bs=2), new_model()
    with pytest.warns(UserWarning, match="If the loop trains"):
        with mode():
            for idx, x, y in loader:
                losses = each_loss(model(Twice.apply(x)), y)
                if reports:
                    planner.update(idx, losses)
        run(planner, loader, model, 1)
    assert planner.stats.epochs == 2


def test_reports_may_come_in_groups():
    loader, model, waiting = dyn.PlanLoader(DATA, 2, dyn.TrackSamples()), new_model(), []
    for idx, x, y in loader:
        (losses := each_loss(model(x), y)).mean().backward()
        waiting.append((idx, losses.detach()))
    for report in waiting:
        loader.update(*report)
    assert loader.stats.has_loss.all()


def test_weights_in_ordinary_code():
    loader, idx = one_batch(dyn.WeightSamples([0, 0, 1, 3]))
    weights = loader.weights(idx)
    assert f"{(torch.ones(4) * weights).sum() / weights.sum():.1f} {weights.mean():.1f}" == "1.0 1.0"
    assert (torch.ones(4, 4) * loader.weights(idx))[0].tolist() == [0, 0, 1, 3]  # Square by chance, in a later batch
    for step in (lambda losses, w: losses * w), (lambda losses, w: w.double() * losses):
        compiled = torch.compile(step, backend="eager", fullgraph=True)
        assert compiled(torch.ones(4, 1), weights).tolist() == [[0], [0], [1], [3]]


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


@plain_loops
def test_a_trial_neither_reopens_an_epoch_nor_stands_for_the_loops_calls(adapter):
    (planner, loader), model = plain_loop(adapter, [dyn.WeightSamples(np.arange(N))]), new_model()
    with planner.trial():
        run(planner, loader, model, 1, 3)
    with pytest.raises(RuntimeError, match="no `weights`"):
        for _, x, y in loader:
            each_loss(model(x), y).mean().backward()
    run(planner, loader, model, 1, 7)
    with planner.trial():
        run(planner, loader, model, 1, 3)
    run(planner, loader, model, 1)
    assert (planner.epoch, planner.stats.seen.sum()) == (2, 7 * 8 + N)


def test_a_trial_does_not_move_accelerates_count_of_epochs():
    sampler = dyn.PlanSampler(DATA, 8, dyn.EpochSize(16, start=0.5), n_epoch=2, shard=False)
    loader = prepare_data_loader(torch.utils.data.DataLoader(dyn.IndexedDataset(DATA), batch_sampler=sampler))
    with sampler.trial():
        run(sampler, loader, new_model(), 2)
    run(sampler, loader, new_model(), 2)
    assert (sampler.epoch, sampler.stats.seen.sum()) == (2, N + 16)


def test_a_loop_that_always_names_its_epoch_makes_no_trial():
    loader = dyn.PlanLoader(DATA, 8, dyn.TrackSamples())
    for _ in range(4):
        loader.set_epoch(loader.epoch)
        run(loader, loader, new_model(), 1, 5)
    assert loader.stats.epochs == 3


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_loop_may_change_its_targets_but_a_dataset_may_not_belie_its_own(is_stale):
    data = TensorDataset(torch.zeros(N, 3), y := torch.arange(N) % 3)
    listed = type("Listed", (), {"__len__": lambda _: N, "__getitem__": lambda _, i: data[i]})()
    listed.targets = (y.sort()[0] if is_stale else y).tolist()
    loader = dyn.PlanLoader(listed, 32, dyn.BalanceClasses(), seed=0)
    idx, x, y = next(iter(loader))
    with pytest.raises(ValueError, match="not the classes") if is_stale else contextlib.nullcontext():
        loader.loss(idx, x[:, 0], pred=x, yb=y.flip(0))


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
