"""A checkpoint stands only for the experiment that wrote it, and destroys nothing."""

import os
import pickle
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import (
    ActivationStats,
    Callback,
    CancelFitException,
    CSVLogger,
    CutMix,
    GradientAccumulation,
    GradientClip,
    MixUp,
    ParamScheduler,
    ProgressCallback,
    TerminateOnNaNCallback,
)
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam, RAdam
from fastai.vision import all as fv
from support import assert_same_stats, make_dls, make_learner, parameters, quiet, stats_of
from torch import nn

import fastai_dynsample as dyn
from fastai_dynsample import Checkpoint

from .test_checkpoint import Cut, interrupted


class Scaled(nn.Module):
    """It has a setting, and a counter that is none."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.calls = scale, 0

    def forward(self, x):
        self.calls += 1
        return x * self.scale


class Noise(Callback):
    run_valid = False

    def __init__(self, size):
        self.size = size

    def before_batch(self):
        self.learn.xb = (self.x + self.size * torch.randn_like(self.x),)


class Decay(Callback):
    """It has a counter and no `state_dict`."""

    steps = 0

    def before_step(self):
        self.steps += 1
        for parameter in self.model.parameters():
            parameter.grad.mul_(1 / self.steps)


class Stated(Callback):
    changes_training = True


class Penalty(Callback):
    """Its attribute has another name than its argument."""

    def __init__(self, strength):
        self.lam = strength

    def after_loss(self):
        self.learn.loss_grad = self.learn.loss_grad * (1 + self.lam)


def smoothed(amount):
    return lambda pred, y: F.cross_entropy(pred, y, label_smoothing=amount)


def weighted(*weights):
    weight = torch.tensor(weights)
    return lambda pred, y: F.cross_entropy(pred, y, weight)


def pruning(limit):
    return dyn.PruneSamples(lambda stats: stats.loss < limit)


def script(*more, bs=8, layer=Scaled, cbs=list, lr=0.01, schedule=(), may_differ=(), **options):
    learn = make_learner(make_dls(bs=bs), **options)
    learn.model.layers.insert(2, layer())
    learn.fit_one_cycle(2, lr, cbs=[*cbs(), Checkpoint("run", 4, may_differ=may_differ), *more], **dict(schedule))
    return learn


CHANGES = [
    ({}, {"lr": 0.02}, "lr", "another `lr`"),
    ({}, {"schedule": {"div_final": 1}}, "lr", "another `lr`"),
    ({}, {"schedule": {"moms": (0.9, 0.8, 0.9)}}, "optimizer", "another `mom`"),
    ({}, {"wd": 0.3}, "wd", "another `wd`: 0.01, not 0.3"),
    ({}, {"opt_func": partial(Adam, eps=0.1)}, "optimizer", "eps`: 1e-05, not 0.1"),
    ({}, {"opt_func": partial(Adam, decouple_wd=False)}, "optimizer", "weight_decay.*l2_reg"),
    ({"opt_func": RAdam}, {"opt_func": partial(RAdam, beta=0.5)}, "optimizer", "beta"),
    ({}, {"bs": 12}, "bs", "batches of 8, not 12"),
    ({}, {"layer": lambda: Scaled(2.0)}, "model", r"`model.layers.2.scale`: 1.0, not 2.0"),
    ({"layer": nn.LeakyReLU}, {"layer": lambda: nn.LeakyReLU(0.3)}, "model", "negative_slope"),
    ({}, {"loss_func": CrossEntropyLossFlat(ignore_index=1)}, "loss", "ignore_index`: -100, not 1"),
    ({"loss_func": smoothed(0.1)}, {"loss_func": smoothed(0.2)}, "loss", "`loss.amount`: 0.1, not 0.2"),
    ({"loss_func": weighted(1.0, 2, 3)}, {"loss_func": weighted(1.0, 2, 4)}, "loss", "loss.weight"),
    ({"loss_func": smoothed(0.1)}, {"loss_func": weighted(1.0, 2, 4)}, "loss", "other code in `loss`"),
    (*({"loss_func": nn.CrossEntropyLoss(torch.tensor([1.0, 2, last]))} for last in (3, 4)), "loss", "loss.weight"),
    ({}, {"cbs": lambda: [GradientClip()]}, "callbacks", r"the callbacks \[\], not \['GradientClip'\]"),
    ({"cbs": lambda: [MixUp()]}, {}, "callbacks", r"\['MixUp'\], not \[\]"),
    ({"cbs": lambda: [MixUp()]}, {"cbs": lambda: [MixUp(0.9)]}, "callbacks", "MixUp.alpha"),
    (*({"cbs": lambda n=n: [GradientAccumulation(n)]} for n in (16, 32)), "callbacks", "n_acc`: 16, not 32"),
    ({"cbs": lambda: [Noise(0.1)]}, {"cbs": lambda: [Noise(0.2)]}, "callbacks", "Noise.size"),
    ({"cbs": lambda: [Noise(0.1)]}, {}, "callbacks", "Noise"),
    ({"cbs": lambda: [Penalty(0.1)]}, {"cbs": lambda: [Penalty(0.2)]}, "callbacks", "Penalty.lam"),
    ({}, {"cbs": lambda: [Decay()]}, "callbacks", "Decay"),
    ({}, {"cbs": lambda: [Stated()]}, "callbacks", "Stated"),
    ({"cbs": lambda: [pruning(0.01)]}, {"cbs": lambda: [pruning(0.02)]}, "policies", "when.limit`: 0.01, not 0.02"),
]
ONE_FOR_EACH_GROUP = {change[2]: change for change in CHANGES}.values()


@pytest.mark.parametrize(
    "first, second, group, message, is_finished",
    [(*change, False) for change in CHANGES] + [(*change, True) for change in ONE_FOR_EACH_GROUP],
)
def test_another_experiment_is_refused_by_name_unless_it_may_differ(first, second, group, message, is_finished):
    script(**first) if is_finished else interrupted(partial(script, **first), 13)
    if not is_finished and group == "bs":  # Only a file from an epoch's end suits another
        Path("run").unlink()
        interrupted(partial(script, **first), 15)
    file = Path("run").read_bytes()
    with pytest.raises(ValueError, match=rf"{message}.*may_differ=\['{group}'\]"):
        script(count := Cut(), **second)
    assert count.count == 0 and Path("run").read_bytes() == file
    script(count := Cut(), **second, may_differ=group)
    assert (count.count == 0) == is_finished


def test_a_setting_that_may_differ_is_the_scripts_own_from_then_on():
    def fit(last, *cbs, **options):
        return script(*cbs, loss_func=nn.CrossEntropyLoss(torch.tensor([1.0, 2, last])), **options)

    interrupted(partial(fit, 3), 13)
    assert fit(5, may_differ="loss").loss_func.weight.tolist() == [1, 2, 5]
    fit(5)
    with pytest.raises(ValueError, match="`may_differ` must be one of 'lr'"):
        Checkpoint("run", may_differ="rate")


def test_callbacks_that_only_look_may_come_and_go():
    want = parameters(script())
    Path("run").unlink()
    losses = []
    looking = [CSVLogger(), TerminateOnNaNCallback(), Callback(after_loss=lambda cb: losses.append(float(cb.loss)))]
    interrupted(partial(script, *looking), 13)
    assert torch.equal(parameters(script(ProgressCallback(), ActivationStats())), want)


def test_a_callbacks_counters_are_restored_and_are_no_settings():
    def fit(cut):
        learn, checkpoint, decay = make_learner(), Checkpoint("run", 4), Decay()
        learn.model.layers.insert(2, Scaled())
        learn.fit(1, cbs=[checkpoint, decay, cut])
        learn.fit(2, cbs=[checkpoint, decay, cut])
        return parameters(learn)

    want = fit(Cut())
    Path("run").unlink()
    interrupted(fit, 22)
    assert torch.equal(fit(Cut()), want)


class Anneal(Callback):
    """It writes to a tensor that it shares with the loss, counts in `before_train`, and knows when it started."""

    order = 100

    def __init__(self, weight):
        self.weight, self.scale = weight, 1.0

    def before_fit(self):
        self.started = time.perf_counter()

    def before_train(self):
        self.scale /= 2

    def after_step(self):
        self.weight.mul_(torch.tensor([1, 1, 1 + self.scale / 10]))


class Log(Callback):
    def __init__(self, run_name):
        self.run_name, self.step = run_name, 0

    def after_batch(self):
        self.step += 1
        self.data = {"step": self.step}


def reweigh(cb):
    if cb.epoch == 0:
        cb.learn.loss_func.weight.copy_(torch.tensor([0.2, 1, 5]))


@pytest.mark.parametrize("cbs", [
    lambda weight: [Anneal(weight)],
    lambda weight: [Anneal(weight), dyn.BalanceClasses()],
    lambda weight: [Callback(after_epoch=reweigh)],
    lambda weight: [Log(f"run {time.time()}")],
    lambda weight: [ParamScheduler({"lr": lambda pos: [0.1, 0.01][int(2 * pos)]})],
])  # fmt: skip
def test_an_unchanged_script_ends_as_if_unbroken(cbs):
    def fit(cut):
        began, learn = time.perf_counter(), make_learner(loss_func=nn.CrossEntropyLoss(weight := torch.ones(3)))
        learn.fit(3, cbs=[*(ours := cbs(weight)), Checkpoint("run", 4), cut])
        assert vars(ours[0]).get("started", began) >= began
        return parameters(learn)

    want = fit(Cut())
    Path("run").unlink()
    interrupted(fit, 18)
    assert torch.equal(fit(Cut()), want)


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, pred, y):
        self.history.append(len(self.history))
        return F.cross_entropy(pred, y)


@pytest.mark.parametrize("same_learner", [False, True])
def test_what_a_fit_leaves_behind_is_no_setting_of_the_next(same_learner):
    def cell(cut, learn=None):
        learn, checkpoint = learn or make_learner(loss_func=Logged()), Checkpoint("run", 4)
        learn.fit(1, cbs=[checkpoint, cut])
        learn.validate()
        learn.fit_one_cycle(2, cbs=[checkpoint, cut])
        return parameters(learn)

    want = cell(Cut())
    Path("run").unlink()
    interrupted(partial(cell, learn=(learn := make_learner(loss_func=Logged()))), 22)
    assert torch.equal(cell(Cut(), learn if same_learner else None), want)


def test_other_augmentation_is_another_experiment(files):
    def fit(size=12, **options):
        dls = fv.ImageDataLoaders.from_name_func(
            ".", files, lambda name: sum(name.encode()) % 2, seed=0, bs=8, num_workers=0, item_tfms=fv.Resize(size),
            batch_tfms=[*fv.aug_transforms(**options), fv.Normalize()],
        )  # fmt: skip
        model = nn.Sequential(nn.Conv2d(3, dls.c, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        quiet(fv.Learner(dls, model)).fit(1, cbs=[Checkpoint("run"), count := Cut(), CutMix()])
        return count.count

    assert fit() > 0 == fit() == fit()
    for change in {"size": 16}, {"max_rotate": 30}, {"max_lighting": 0.5}, {"do_flip": False}:
        with pytest.raises(ValueError, match="`transforms"):
            fit(**change)


def stages(*cbs, first=()):
    """What the code after each of three fits sees."""
    learn, checkpoint, seen = make_learner(norm=True), Checkpoint("run", 5), []
    for policy, more in (dyn.SkipEasy(), first), (dyn.TrackSamples(), ()), (dyn.TrackSamples(), ()):
        learn.fit_one_cycle(2, cbs=[policy, checkpoint, *cbs, *more])
        steps = [state["step"] for state in learn.opt.state.values()]
        seen.append((pickle.dumps([parameters(learn).tolist(), steps, torch.rand(1).item()]), stats_of(policy)))
    return seen


def cancel_in_epoch_1(cb):
    if cb.training and (cb.epoch, cb.iter) == (1, 2):
        raise CancelFitException


@pytest.mark.parametrize("first", [(), [Callback(after_batch=cancel_in_epoch_1)]])
@pytest.mark.parametrize("cuts", [[20], [50], [20, 30], []])
def test_code_between_fits_sees_what_it_saw_in_the_unbroken_script(cuts, first):
    want = stages(first=first)
    if cuts:
        Path("run").unlink()
    for batches in cuts:
        interrupted(partial(stages, first=first), batches)
    for (got, got_stats), (model, stats) in zip(stages(first=first), want, strict=True):
        assert got == model
        assert_same_stats(got_stats, stats)
    assert [path.name for path in Path().glob("*run*")] == ["run"]


class Spoil(Callback):
    changes_training = False

    def __init__(self, how):
        self.how = how

    def after_batch(self):
        if self.training and self.train_iter == 17:
            self.how(self.learn)


@pytest.mark.parametrize("how", [
    lambda learn: learn.model.layers[0].weight.data.fill_(np.nan),
    lambda learn: learn.model.layers[1].running_var.fill_(np.inf),
    lambda learn: learn.opt.state[learn.model.layers[0].weight]["sqr_avg"].fill_(np.inf),
])  # fmt: skip
def test_a_save_that_is_not_finite_replaces_none(how):
    def fit(*cbs):
        learn = make_learner(norm=True)
        learn.model.register_buffer("mask", torch.tensor([0, -np.inf]))
        learn.fit(3, cbs=[Checkpoint("run", 4), *cbs])
        return parameters(learn)

    want = fit()
    Path("run").unlink()
    with pytest.warns(UserWarning, match="Training has diverged") as told:
        fit(Spoil(how))
    assert len([warning for warning in told if "diverged" in str(warning.message)]) == 1
    assert torch.equal(fit(count := Cut()), want) and count.count == 20


@pytest.mark.parametrize("batches", [7, 17, 30])
def test_lazy_layers_resume_exactly(batches):
    def fit(cut):
        learn, checkpoint = make_learner(), Checkpoint("run", 2)
        learn.model.layers = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
        learn.fit(1, cbs=[checkpoint, cut]), learn.fit(2, cbs=[checkpoint, cut])
        return parameters(learn)

    want = fit(Cut())
    Path("run").unlink()
    interrupted(fit, batches)
    assert torch.equal(fit(Cut()), want)


def test_the_history_comes_back_and_takes_no_more_members_as_it_grows():
    def fit(epochs, *cbs):
        (learn := make_learner(metrics=fv.accuracy)).fit_one_cycle(epochs, cbs=[Checkpoint(f"run{epochs}", 5), *cbs])
        recorder = learn.recorder
        return (
            recorder.lrs,
            list(map(float, recorder.losses)),
            recorder.hps,
            len(zipfile.ZipFile(f"run{epochs}").filelist),
        )

    want = fit(6)
    Path("run6").unlink()
    interrupted(partial(fit, 6), 40)
    assert fit(6) == want and fit(1)[-1] == want[-1]


def test_a_file_that_is_held_open_for_a_moment_is_still_saved(monkeypatch):
    replace, refusals = os.replace, [3]

    def busy(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0:
            raise PermissionError
        replace(source, target)

    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    make_learner().fit(1, cbs=(policy := dyn.TrackSamples()))
    dyn.save_sampling(policy, "state")
    file, refusals[0] = Path("state").read_bytes(), 100
    with pytest.raises(PermissionError):
        dyn.save_sampling(policy, "state")
    assert Path("state").read_bytes() == file and os.listdir() == ["state"]


@pytest.mark.parametrize("order", [[0, 1], [1, 0], [1, 1], [0, 1, 0]])
def test_a_log_that_is_appended_to_keeps_its_columns(order):
    learn = make_learner(cbs=CSVLogger(append=True))
    for has_policy in order:
        learn.fit(1, cbs=[dyn.SkipEasy(0.5)] * has_policy)
    log = learn.csv_logger.read_log().query("epoch != 'epoch'")
    assert len(log) == len(order) and log.time.str.contains(":").all() and ("samples" in log) == bool(order[0])
    assert not order[0] or log.samples.fillna(0).astype(float).tolist() == [48 * has_policy for has_policy in order]
