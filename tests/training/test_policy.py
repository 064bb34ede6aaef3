"""A user's own policy, and its life inside a Learner."""

import copy
import pickle

import numpy as np
import pytest
import torch
from fastai.callback.all import (
    Callback,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelTrainException,
)
from fastai.data.core import DataLoaders
from fastai.learner import load_learner
from support import N, Spy, fit, make_datasets_dls, make_dls, make_learner, tensors
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from fastai_dynsample import BatchByBin, SampleByLoss, SamplePolicy, SkipEasy, TrackSamples, WeightSamples


def test_each_hook_is_asked_once_an_epoch():
    asked = []

    class Curious(SamplePolicy):
        def select(self, ctx):
            asked.append((ctx.epoch, ctx.n_epoch, ctx.progress, ctx.n, ctx.bs, int(ctx.stats.seen.sum())))
            assert ctx.labels.tolist() == tensors()[1].tolist()

        def rate(self, ctx):
            asked.append("rate")

        def arrange(self, idx, ctx):
            asked.append("arrange")

        def loss_weight(self, ctx):
            asked.append("weight")

        def after_epoch(self):
            asked.append(self.stats.epochs)

    fit(Curious())
    assert asked == [
        (0, 2, 0, N, 8, 0),
        "rate",
        "arrange",
        "weight",
        1,
        (1, 2, 0.5, N, 8, N),
        "rate",
        "arrange",
        "weight",
        2,
    ]


def test_epochs_of_varying_length():
    class Dip(SamplePolicy):
        def select(self, ctx):
            return np.arange(ctx.n) < (100, 60, 100)[ctx.epoch]

    learn, stock, spy = make_learner(make_dls(100, bs=10)), make_learner(make_dls(100, bs=10)), Spy()
    learn.fit_one_cycle(3, cbs=[Dip(), spy])
    stock.fit_one_cycle(3)
    assert spy.lengths == [10, 6, 10] and len(learn.recorder.values) == 3
    assert learn.recorder.lrs[-1] == pytest.approx(stock.recorder.lrs[-1])


@pytest.mark.parametrize("hook, result", [
    ("select", np.ones(N)), ("select", np.ones(3, bool)), ("rate", -np.ones(N)), ("rate", 1.0),
    ("loss_weight", np.full(N, np.nan)), ("arrange", [[N]]), ("arrange", np.arange(N)),
])  # fmt: skip
def test_a_bad_result_names_the_hook(hook, result):
    with pytest.raises((ValueError, TypeError), match=f"`Mine.{hook}`"):
        fit(type("Mine", (SamplePolicy,), {hook: lambda self, *args: result})())


def test_arrange_may_not_bring_back_what_was_left_out():
    hooks = {"select": lambda self, ctx: np.arange(N) > 0, "arrange": lambda self, idx, ctx: [[0, 1]]}
    with pytest.raises(ValueError, match="idx 0, which may not train"):
        fit(type("Mine", (SamplePolicy,), hooks)())


@pytest.mark.parametrize(
    "cancel, seen",
    [(CancelBatchException, 88), (CancelTrainException, 24), (CancelEpochException, 24), (CancelFitException, 24)],
)
def test_a_cancelled_epoch_is_recorded_as_far_as_it_went(cancel, seen):
    def stop(cb):
        if cb.training and cb.iter == 3:
            raise cancel

    policy = SampleByLoss()
    make_learner().fit(1, cbs=[policy, Callback(before_batch=stop)])
    assert policy.stats.seen.sum() == np.isfinite(policy.stats.loss).sum() == seen


def test_a_callback_may_predict_between_epochs():
    policy = SampleByLoss(frac=0.5)
    spy = fit([policy, Callback(after_epoch=lambda cb: cb.learn.lock.locked() or cb.learn.get_preds())], 3)
    assert spy.lengths == [6] * 3 and policy.stats.seen.sum() == 3 * 48


def test_a_callback_that_drops_rows_is_refused():
    def halve(cb):
        cb.learn.xb, cb.learn.yb = (cb.x[:4],), (cb.y[:4],)

    with pytest.raises(ValueError, match="loaded with 8 rows"):
        make_learner().fit(1, cbs=[TrackSamples(), Callback(before_batch=halve)])


def test_one_instance_twice_or_on_two_learners_is_refused():
    policy = SampleByLoss(frac=0.5)
    learn = make_learner(cbs=policy)
    with pytest.raises(ValueError, match="attached twice"):
        learn.fit(1, cbs=policy)
    assert fit([], 1, learn=learn).lengths == [6]
    make_learner(cbs=policy)
    with pytest.raises(RuntimeError, match="another Learner"):
        learn.fit(1)


def test_a_policy_pickled_alone_keeps_everything():
    policy = WeightSamples(np.arange(N))
    fit(policy, 1)
    fit(twin := pickle.loads(pickle.dumps(policy)), 1)
    assert twin.stats.epochs == 2


def test_an_exported_policy_says_what_it_lost():
    make_learner(make_datasets_dls(), cbs=WeightSamples(np.ones(N))).export("model.pkl")
    learn = load_learner("model.pkl")
    learn.dls = make_datasets_dls()
    with pytest.raises(ValueError, match="export, which leaves out `weights`"):
        learn.fit(1)


def test_a_callback_that_reorders_rows_is_refused():
    def flip(cb):
        cb.learn.xb, cb.learn.yb = (cb.x.flip(0),), (cb.y.flip(0),)

    with pytest.raises(ValueError, match="reordered the batch"):
        make_learner().fit(1, cbs=[TrackSamples(), Callback(before_batch=flip)])


@pytest.mark.parametrize("base, hook", [(SkipEasy, "rate"), (BatchByBin, "arrange")])
def test_an_override_that_would_be_ignored_is_refused(base, hook):
    with pytest.raises(TypeError, match=f"cannot override `{hook}`"):
        type("Mine", (base,), {hook: lambda self, *args: None})


def test_lr_find_leaves_a_users_tensors_alone():
    policy = type("Mine", (SamplePolicy,), {"rate": lambda self, ctx: self.visits.add_(1)})()
    policy.visits = torch.zeros(N)
    make_learner(cbs=policy).lr_find(num_it=10, show_plot=False, suggest_funcs=None)
    assert not policy.visits.any()


def test_items_survive_a_copy_and_are_never_made_up():
    fit(policy := TrackSamples(), 1)
    assert copy.deepcopy(policy).stats.to_df().equals(policy.stats.to_df())
    with pytest.warns(UserWarning, match="without their data"):
        assert pickle.loads(pickle.dumps(policy)).stats.to_df()["item"].isna().all()


def test_a_batch_size_that_changes_between_epochs_is_followed():
    def grow(cb):
        cb.dls.train.bs *= 2

    assert fit([SampleByLoss(), Callback(after_epoch=grow)], 3).lengths == [12, 6, 3]


def test_an_epoch_far_longer_than_the_dataset_is_recorded_whole():
    data = TensorDataset(*tensors())
    dl = DataLoader(data, 2, sampler=RandomSampler(data, num_samples=12 * N))
    learn, track, spy = make_learner(DataLoaders(dl, make_dls().valid, device="cpu")), TrackSamples(), Spy()
    learn.fit(1, lr=0, cbs=[track, spy])
    losses = torch.nn.functional.cross_entropy(learn.model.cpu()(data.tensors[0]), data.tensors[1], reduction="none")
    assert track.stats.seen.tolist() == np.bincount(spy.rows(0)).tolist() == [12] * N
    assert np.allclose(track.stats.loss, losses.detach().numpy(), atol=1e-6)
