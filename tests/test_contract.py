"""The promises that every policy keeps under a Learner. test_contract_adapters.py has them for every adapter."""

import copy
import random
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import support
import torch
from fastai.callback.all import Callback, CancelValidException, CSVLogger, MixUp, ProgressCallback
from fastai.interpret import ClassificationInterpretation
from fastai.learner import load_learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from support import (
    FEW,
    KEEP_THE_EPOCH,
    POLICIES,
    Spy,
    SyncCounter,
    assert_same_stats,
    parameters,
    spoiled,
    stats_of,
)

import fastai_dynsample as dyn

N = 48  # Half the usual, since most tests run for every policy
few = pytest.mark.parametrize("name", FEW)
make_dls, fit = partial(support.make_dls, n=N), partial(support.fit, n=N)


def make_datasets_dls(n=N, bs=8):
    return support.make_datasets_dls(n, bs)


def make_learner(dls=None, **kwargs):
    return support.make_learner(make_dls() if dls is None else dls, **kwargs)


@pytest.fixture(params=POLICIES)
def name(request):
    return request.param


@pytest.fixture
def make(name):
    return partial(POLICIES[name], n=N)


@pytest.fixture(scope="module")
def stock():
    """What fits that no policy changes give."""
    (learn := make_learner()).fit(1)
    return SimpleNamespace(
        members=set(vars(learn)),
        generators=generators_after([]),
        epochs=fit(dyn.TrackSamples(), 4).epochs,
        syncs=syncs_in_each_batch([]),
    )


@few
def test_one_line_on_the_learner_or_on_fit(make):
    attached, passed = make_learner(cbs=make(seed=0), metrics=accuracy), make_learner(metrics=accuracy)
    attached.fit_one_cycle(4)
    passed.fit_one_cycle(4, cbs=make(seed=0))
    assert torch.equal(parameters(attached), parameters(passed))
    assert passed.recorder.values[-1][1] < passed.recorder.values[0][1]


def sort_in_a_copy(items):
    return sorted(items, key=lambda item: float(item[0][1]))


def test_indices_match_the_rows(name, make):
    policies, loader = make(), {"num_workers": 2 * (name in FEW), "skip": (3, 4, 30), "before_batch": sort_in_a_copy}
    spy = fit(policies, **loader)  # The spy checks each batch
    visited = np.unique(np.concatenate([spy.rows(0), spy.rows(1)]))
    assert not set(visited) & set(loader["skip"])
    np.testing.assert_array_equal(np.flatnonzero(policies[0].stats.seen), visited)


@pytest.mark.parametrize("drop_last", [False, True])
def test_length_is_exact_and_the_schedule_finishes(make, drop_last):
    learn, spy = make_learner(make_dls(n=52, drop_last=drop_last)), Spy()
    learn.fit_one_cycle(3, 0.02, cbs=[*make(n=52), spy])
    assert spy.lengths == [len(epoch) for epoch in spy.epochs]
    assert learn.pct_train == pytest.approx(1)
    assert max(max(spy.sizes(e)) for e in range(3)) == 8


def test_data_under_one_batch_still_trains(make):
    spy = fit(make(n=12), epochs=1, n=12, bs=32, drop_last=True)
    assert len(spy.rows(0)) > 0


@few
def test_only_training_is_touched(make):
    policies = make()
    learn = make_learner(make_datasets_dls(), cbs=policies)
    learn.fit(2)
    before, twin = stats_of(policies[0]), copy.deepcopy(learn)
    assert len(learn.get_preds()[0]) == 20 and len(learn.get_preds(ds_idx=0)[0]) == N
    assert len(learn.validate()) == 1 and len(learn.tta(n=2)[0]) == 20
    learn.predict(learn.dls.valid_ds.items[0])
    learn.summary()
    assert len(ClassificationInterpretation.from_learner(learn).losses) == 20
    learn.lr_find(num_it=40, stop_div=False, show_plot=False, suggest_funcs=None)
    assert len(learn.recorder.lrs) == 40
    assert_same_stats(before, stats_of(policies[0]))
    learn.dls.train.rng = copy.deepcopy(twin.dls.train.rng)
    assert fit([], learn=learn).epochs == fit([], learn=twin).epochs


def test_lr_find_leaves_a_fresh_policy_fresh(make):
    policies, spy = make(), Spy()
    make_learner(cbs=[*policies, spy]).lr_find(num_it=30, stop_div=False, show_plot=False, suggest_funcs=None)
    assert sum(map(len, spy.epochs)) == 30
    assert policies[0].stats is None


class Fail(Callback):
    def __init__(self, error, event):
        self.error, self.event = error, event

    def __call__(self, event):
        if event == self.event and self.epoch == 1:
            raise self.error


@few
@pytest.mark.parametrize(
    "error, event", [(None, None), (KeyboardInterrupt, "after_loss"), (ZeroDivisionError, "before_validate")]
)
def test_no_trace_on_the_learner(make, stock, error, event):
    learn, policies = make_learner(), make()
    was = learn.dls.train, learn.loss_func, list(learn.cbs)
    if error:
        with pytest.raises(error):
            learn.fit(3, cbs=[*policies, Fail(error, event)])
    else:
        learn.fit(2, cbs=policies)
    assert (learn.dls.train, learn.loss_func, list(learn.cbs)) == was
    assert set(vars(learn)) <= stock.members
    learn.fit(1)
    assert learn.train_iter == len(learn.dls.train)
    assert fit(policies, learn=learn).rows(1).size


def generators_after(policies):
    make_learner().fit(2, cbs=policies)
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_global_generators_are_used_as_in_a_stock_fit(make, stock):
    assert generators_after(make(seed=3)) == generators_after(make()) == stock.generators


def test_an_export_holds_no_per_sample_data(make, tmp_path):
    def size(n):
        policies = make(n=n)
        learn = make_learner(make_datasets_dls(n, bs=64), cbs=policies)
        learn.fit(1)
        learn.export("with.pkl")
        assert policies[0].stats.epochs == 1
        item = learn.dls.valid_ds.items[0]
        expected = learn.predict(item)[2]
        assert torch.equal(load_learner("with.pkl", cpu=False).predict(item)[2], expected)
        torch.testing.assert_close(load_learner("with.pkl").predict(item)[2], expected)  # On the CPU, after any device
        learn.remove_cbs(policies).export("without.pkl")
        return (tmp_path / "with.pkl").stat().st_size - (tmp_path / "without.pkl").stat().st_size

    assert size(1500) < size(100) + 200


@few
def test_an_export_after_fit_does_not_name_the_package(make, tmp_path):
    learn = make_learner(make_datasets_dls())
    learn.fit(1, cbs=make())
    learn.export("model.pkl")
    assert b"fastai_dynsample" not in (tmp_path / "model.pkl").read_bytes()


def test_repeatable(name, make):
    first = fit(make(seed=5), 3).epochs
    workers = {"num_workers": 2, "persistent_workers": True} if name == "composed" else {}
    assert first == fit(make(seed=5)[::-1], 3, **workers).epochs
    assert first[0] != first[1]
    assert (first == fit(make(seed=6), 3).epochs) == (name in KEEP_THE_EPOCH)

    def unseeded(seed):
        learn = make_learner()
        set_seed(seed)
        return fit(make(), learn=learn).epochs

    assert (once := unseeded(1)) == unseeded(1)
    assert (once == unseeded(2)) == (name in KEEP_THE_EPOCH)


def test_state_carries_over_and_is_shared(make):
    policies, learn, spy = make(), make_learner(), Spy()
    learn.fine_tune(2, cbs=[*policies, spy])
    assert all(policy.stats is policies[0].stats for policy in policies)
    assert policies[0].stats.last_epoch.max() == 2
    assert policies[0].stats.seen.sum() == sum(len(spy.rows(e)) for e in range(3))


def test_it_acts_only_in_its_window(name, make, stock):
    spy = fit(make(start=0.5, end=0.75), 4)
    assert [spy.epochs[e] == stock.epochs[e] for e in range(3)] == [True, True, name in KEEP_THE_EPOCH]
    assert sorted(spy.rows(3)) == list(range(N)) and spy.sizes(3) == [8] * 6
    with pytest.warns(UserWarning, match="acts in no epoch"):
        fit(make(start=0.6), 2)


@pytest.mark.parametrize("kwargs", [{"start": -1}, {"end": 2}, {"start": 0.5, "end": 0.5}, {"seed": "a"}])
def test_bad_common_arguments(make, kwargs):
    with pytest.raises(ValueError, match=f"`{next(iter(kwargs))}`"):
        make(**kwargs)


@few
@pytest.mark.parametrize("other", [{"n": N + 4}, {"seed": 7}])
def test_other_data_is_refused_and_nothing_is_lost(make, other):
    policies = make()
    fit(policies, 1)
    before, learn = stats_of(policies[0]), make_learner(make_dls(**other), cbs=MixUp())
    loss_func = learn.loss_func
    with pytest.raises(ValueError, match="other data"):
        learn.fit(1, cbs=policies)
    assert learn.train_iter == 0 and learn.loss_func is loss_func
    learn.fit(1)
    assert_same_stats(before, stats_of(policies[0]))


def test_a_bad_loss_poisons_nothing(make):
    def per_sample(pred, y):
        losses = torch.nn.functional.cross_entropy(pred, y, reduction="none")
        return spoiled(losses, y == 1) if learn.epoch > 1 else losses

    def note(cb):
        losses.append(policies[0].stats.loss.copy())

    policies, losses = make(), []
    learn = make_learner(loss_func=dyn.UnreducedLoss(torch.nn.CrossEntropyLoss(), per_sample))
    spy = fit([*policies, dyn.TrackSamples(), Callback(after_epoch=note)], 6, learn=learn)
    spoilt = (learn.dls.train_ds.tensors[1] == 1).numpy()
    assert np.isfinite(losses[1][spoilt]).any() and spoilt[spy.rows(5)].any()
    np.testing.assert_array_equal(losses[-1][spoilt], losses[1][spoilt])
    assert parameters(learn).isfinite().all()


def syncs_in_each_batch(cbs):
    counter, marks = SyncCounter(), []
    mark = Callback(after_batch=lambda cb: marks.append((cb.epoch, counter.count)) if cb.training else None)
    with counter:
        make_learner().fit(2, cbs=[*cbs, mark])
    return {after - before for (e0, before), (e1, after) in zip(marks, marks[1:]) if e0 == e1}


def test_no_sync_after_the_first_batch(make, stock):
    assert syncs_in_each_batch(make()) == stock.syncs


def test_a_sync_would_be_counted(stock):
    assert syncs_in_each_batch([Callback(after_loss=lambda cb: cb.loss.item())]) != stock.syncs


def test_the_samples_column(name, make):
    learn, spy = make_learner(metrics=accuracy), Spy()
    learn.fit(3, cbs=[*make(), spy, ProgressCallback(), CSVLogger("log.csv")])
    log = pd.read_csv("log.csv")
    extra = [] if name in KEEP_THE_EPOCH else ["samples"]
    assert list(log.columns) == ["epoch", "train_loss", "valid_loss", "accuracy", *extra, "time"]
    if extra:
        assert list(log.samples) == [len(spy.rows(e)) for e in range(3)]
    np.testing.assert_allclose(np.array(learn.recorder.values), log[["train_loss", "valid_loss", "accuracy"]])
    assert list(learn.final_record) == list(learn.recorder.values[-1])


@few
def test_a_cancelled_validation_keeps_the_table_and_values_straight(make):
    def cancel(cb):
        raise CancelValidException

    learn, rows = make_learner(cbs=Callback(before_validate=cancel)), []
    learn.logger = rows.append
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learn.fit(1, cbs=make())
    assert len(learn.final_record) == 1 and len(rows[0]) in (3, 5)
