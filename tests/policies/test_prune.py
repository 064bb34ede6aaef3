import numpy as np
import pytest
import torch
from fastai.callback.all import Callback, ProgressCallback
from support import N, Spy, fit, make_dls, make_learner, parameters

import fastai_dynsample as dyn
from fastai_dynsample import PruneSamples, SamplePolicy


def test_a_hit_on_a_full_batch_is_never_loaded_again():
    judged, bars, learn = [], [], make_learner(make_dls(skip=()))

    def on_batch(pred, y):
        judged.append(len(pred))
        return y == 0

    policy = PruneSamples(on_batch=on_batch)
    watch = Callback(after_train=lambda cb: bars.append((cb.progress.pbar.total, cb.iter + 1)))
    learn.dls.train_ds.reads.clear()
    learn.fit_one_cycle(3, cbs=[policy, ProgressCallback(), watch])
    zeros = np.flatnonzero(learn.dls.train_ds.targets == 0)
    assert set(judged) == {8} and policy.pruned.tolist() == zeros.tolist()
    assert not set(learn.dls.train_ds.reads[N:]) & set(zeros)
    assert bars == [(12, 12), (6, 6), (6, 6)] and learn.pct_train == pytest.approx(1)
    assert np.isnan(policy.stats.loss).all()


def scripted(hits):
    """Sample `i` is a hit after the epochs in `hits[i]`."""
    return lambda s: np.array([s.epochs - 1 in hits.get(i, ()) for i in range(s.n)])


def absent(spy):
    return [sorted(set(range(N)) - set(spy.rows(e).tolist())) for e in range(len(spy.epochs))]


def test_patience_needs_hits_in_a_row():
    assert absent(fit(PruneSamples(scripted({1: (0, 1), 2: (0, 2, 3)}), patience=2), 5)) == [[], [], [1], [1], [1, 2]]


def test_patience_counts_only_epochs_that_visited():
    class Hide(SamplePolicy):
        def select(self, ctx):
            return (np.arange(ctx.n) != 1) | (ctx.epoch != 1)

    assert absent(fit([Hide(), PruneSamples(scripted({1: (0, 2)}), patience=2)], 4)) == [[], [1], [], [1]]


def test_recheck_brings_back_those_that_miss():
    policy = PruneSamples(scripted({1: range(9), 2: (0,)}), recheck_every=3)
    policy.drop([5])
    assert absent(fit(policy, 5)) == [[5], [1, 2, 5], [1, 2, 5], [5], [1, 5]]


def test_window():
    assert absent(fit(PruneSamples(scripted({1: (0,), 2: (1,)}), start=0.4, end=0.8), 5)) == [[], [], [2], [2], []]


def test_drop_and_restore():
    policy, learn = PruneSamples(scripted({1: (0,)})), make_learner()
    fit(policy, 1, learn=learn)
    policy.drop(torch.tensor([7, 3]))
    assert policy.pruned.tolist() == [1, 3, 7]
    policy.restore([1, 3])
    assert absent(fit(policy, 1, learn=learn)) == [[7]]
    for bad in [N], [-1], np.ones(N, bool):
        with pytest.raises((ValueError, TypeError), match="`idx`"):
            policy.drop(bad)


def test_one_sample_left_trains_and_none_ends_the_fit(capsys):
    learn, spy = make_learner(make_dls(drop_last=True), norm=True), Spy()
    after = Callback(after_epoch=lambda cb: kept.append(parameters(cb.learn)))
    kept = []
    learn.fit(5, cbs=[PruneSamples(lambda s: (np.arange(s.n) > 0) | (s.epochs > 1) & (s.seen > 0)), spy, after])
    assert [spy.sizes(e) for e in (1, 2)] == [[2], []] and len(learn.recorder.values) == 2
    assert "No samples are left" in capsys.readouterr().out and torch.equal(parameters(learn), kept[-1])


@pytest.mark.parametrize("kwargs", [
    {"when": lambda s: s.loss[1:] < 1}, {"when": lambda s: s.loss}, {"when": lambda s: True}, {"when": [1]},
    {"on_batch": lambda p, y: p > 0}, {"on_batch": lambda p, y: y}, {"on_batch": lambda p, y: (y > 0).any()},
    {"patience": 0}, {"recheck_every": 1.5},
])  # fmt: skip
def test_bad_arguments_fail_by_the_first_batch(kwargs):
    learn = make_learner()
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(kwargs))}`"):
        learn.fit(4, cbs=PruneSamples(**kwargs, start=0.5))
    assert getattr(learn, "train_iter", 0) == 0
    learn.fit(1)


@pytest.mark.parametrize(
    "others", [list, lambda: [dyn.BalanceClasses("under", seed=0)], lambda: [dyn.EpochSize(40, seed=0)]]
)
def test_a_condition_that_an_unmeasured_loss_would_silence_sees_the_measured_ones(others):
    def pruned(when):
        fit([prune := PruneSamples(when), *others()], 1, n=100, drop_last=True)
        return prune.pruned.tolist()

    assert pruned(lambda s: s.loss < np.median(s.loss)) == pruned(lambda s: s.loss < np.nanmedian(s.loss)) != []
    with pytest.raises(ValueError, match="picks nothing while any loss is NaN"):
        pruned(lambda s: (s.loss < np.median(s.loss)) & np.ones(100, bool))
