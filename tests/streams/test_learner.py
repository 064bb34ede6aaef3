"""A Stream in a Learner's loaders."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.schedule import ParamScheduler  # noqa: F401 (it adds `fit_one_cycle` and `lr_find`)
from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import load_learner
from streamed import ByWorker, Plain, Stateful, X, Y, flat, learner_of, number
from support import assert_same_stats, make_datasets_dls, make_dls, make_learner, parameters
from torch.utils import data as tud

import fastai_dynsample as dyn
from fastai_dynsample import Stream

N = 96


class Seen(Callback):
    order, run_valid, changes_training = 70, False, False

    def __init__(self, fails_at=None):
        self.epochs, self.progress, self.fails_at = [], [], fails_at

    def before_train(self):
        self.epochs.append([])

    def before_batch(self):
        if self.train_iter == self.fails_at:
            raise KeyboardInterrupt
        self.epochs[-1].append(self.x[:, 0].long().tolist())
        self.progress.append(self.pct_train)


@pytest.mark.parametrize("kind", [TfmdDL, DataLoader, tud.DataLoader])
def test_a_fit_is_that_on_the_same_rows_as_a_dataset(kind):
    weights = np.linspace(0, 2, N)
    (plain := make_learner(make_dls(labels=Y[:N], shuffle=False))).dls.train.dataset.tensors[0][:] = X[:N]
    plain.fit_one_cycle(2, cbs=[tracked := dyn.TrackSamples(), dyn.WeightSamples(weights)])
    learn = learner_of(Stream(Plain(0, N), key=number, length=N, window=40, shuffle=False), kind)
    policies = [dyn.TrackSamples(), dyn.WeightSamples(lambda item: weights[number(item)], of_item=True)]
    learn.fit_one_cycle(2, cbs=policies)
    assert torch.allclose(parameters(learn), parameters(plain), atol=1e-6)
    assert np.allclose(policies[0].stats.margin, tracked.stats.margin, atol=1e-5)


def test_workers_give_each_sample_once_and_the_loaders_transforms_run():
    def skip_some(item):
        if number(item) % 10 == 0:
            raise SkipItemException
        return item

    learn = learner_of(Stream(ByWorker(0, N), length=N, window=40), DataLoader, num_workers=2, after_item=skip_some)
    learn.fit(2, cbs=[dyn.SamplePolicy(), seen := Seen()])
    assert [sorted(flat(epoch)) for epoch in seen.epochs] == [[i for i in range(N) if i % 10]] * 2


def test_with_no_policy_it_is_a_plain_dataset():
    learner_of(Stream(Plain(0, 2 * N), length=N), DataLoader).fit(2, cbs=(seen := Seen()))
    assert [sorted(flat(epoch)) for epoch in seen.epochs] == [list(range(N)), list(range(N, 2 * N))]


def test_the_schedule_runs_its_course_when_epochs_shrink_and_grow():
    learn = learner_of(Stream(Plain(0, 400), key=number, length=400, window=80))
    learn.add_cb(ProgressCallback())
    learn.fit_one_cycle(
        2, cbs=[dyn.PruneSamples(on_batch=lambda pred, y: y == 1), dyn.BalanceClasses("over", end=0.5), seen := Seen()]
    )
    first, second = map(len, seen.epochs)
    assert first > 70 and second < 40
    assert seen.progress == pytest.approx(
        [*np.arange(first) / first / 2, *(0.5 + np.arange(second) / second / 2)], abs=0.04
    )
    assert (np.diff(seen.progress) > 0).all()


def test_the_table_has_each_sources_loss_and_restarts():
    learn = learner_of(Stream({"a": Plain(0, 20), "b": Plain(20, 200)}, length=N))
    learn.fit(2, cbs=[policy := dyn.SamplePolicy(), CSVLogger()])
    log, own = pd.read_csv("history.csv"), policy.stats.by_epoch()
    assert log["restarts/a"].tolist() == [2, 4] and log["restarts/b"].tolist() == [0, 0]
    assert np.allclose(log["loss/a"], own["loss/a"]) and log[["loss/a", "loss/b"]].iloc[0].mean() == pytest.approx(
        log.train_loss[0], 0.05
    )


def test_lr_find_a_second_fit_and_saved_state():
    learn = learner_of(Stream(Plain(0, N), key=number, length=N))
    learn.add_cb(policy := dyn.SkipEasy())
    learn.lr_find(num_it=30, show_plot=False)
    assert policy.stats is None
    learn.fit(1)
    learn.fit(2)
    assert policy.stats.by_epoch().samples.tolist() == [N, N // 2, N // 2]
    dyn.save_sampling(policy, "state")
    dyn.load_sampling(other := dyn.SkipEasy(), "state")
    assert other.stats.to_df().equals(policy.stats.to_df())


def test_an_export_holds_no_stream():
    learn = learner_of(Stream(lambda: Plain(0, N), length=N))
    learn.dls.loaders[1] = make_datasets_dls().valid
    learn.fit(1, cbs=dyn.SamplePolicy())
    learn.export()
    assert torch.equal(parameters(again := load_learner("export.pkl")), parameters(learn)) and not again.dls.train_ds


@pytest.mark.parametrize("fails_at", [3, 5, 12, 14])
def test_a_checkpoint_resumes_exactly(fails_at):
    def fit(name, seen):
        stream = Stream({"a": Stateful(0, 30), "b": Plain(30, 200)}, key=number, length=N, window=40)
        learn, policy = learner_of(stream), dyn.SkipEasy(0.6)
        learn.fit_one_cycle(3, cbs=[policy, dyn.AdjustLogits(), dyn.Checkpoint(name, every=1), seen])
        return learn, policy.stats.to_df()

    whole, stats = fit("whole", all_of_it := Seen())
    with pytest.raises(KeyboardInterrupt):
        fit("broken", head := Seen(fails_at))
    learn, again = fit("broken", rest := Seen())
    assert flat(head.epochs + rest.epochs) == flat(all_of_it.epochs)
    assert torch.equal(parameters(learn), parameters(whole))
    assert_same_stats(again, stats)


@pytest.mark.parametrize("learner, cbs, message", [
    (lambda: learner_of(Stream(Plain(0, N))), dyn.SamplePolicy, "Give the Stream a `length`"),
    (lambda: learner_of(Stream(Plain(0, N), length=N)), lambda: dyn.Checkpoint("file"), "needs a policy"),
    (lambda: learner_of(Plain(0, N), partial(DataLoader, n=N)), dyn.TrackSamples, "wrap it in `Stream`"),
    (lambda: learner_of(Stream([1], length=N), after_batch=[dyn.SampleTransform()]), dyn.SamplePolicy, "on a Stream"),
])  # fmt: skip
def test_refusals(learner, cbs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learner().fit(1, cbs=cbs())
