"""Checkpoint in one process: what it refuses, what it restores, and how it gets on with other callbacks."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.all import (
    Callback,
    CancelFitException,
    CSVLogger,
    EarlyStoppingCallback,
    MixUp,
    ProgressCallback,
    ReduceLROnPlateau,
    SaveModelCallback,
)
from fastai.data.all import DataLoaders, TfmdDL
from fastai.learner import load_learner
from fastai.optimizer import SGD, OptimWrapper
from support import (
    ROOT,
    Net,
    assert_same_stats,
    make_datasets_dls,
    make_dls,
    make_learner,
    parameters,
    stats_of,
    tensors,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample import Checkpoint

FIXTURE = ROOT / "tests/fixtures/checkpoint_v1.npz"


class Cut(Callback):
    """Ctrl-C after so many batches."""

    run_valid = False

    def __init__(self, batches=-1):
        self.batches, self.count = batches, 0

    def before_batch(self):
        if self.count == self.batches:
            self.batches = -1
            raise KeyboardInterrupt
        self.count += 1


def script(*cbs, learn=None, policy=dyn.SkipEasy, epochs=3, **kwargs):
    learn = learn or make_learner(norm=True)
    learn.fit_one_cycle(epochs, cbs=[*([policy()] if policy else []), Checkpoint("run", 2), *cbs], **kwargs)
    return learn


def interrupted(run, batches):
    with pytest.raises(KeyboardInterrupt):
        run(Cut(batches))


def assert_resumes(run, *cuts):
    """`run(callback)` makes a Learner and fits it. Each of `cuts` is a number of batches to stop after."""
    want = run(Cut())
    for batches in cuts:
        Path("run").unlink()
        interrupted(run, batches)
        got = run(Cut())
        assert torch.equal(parameters(got), parameters(want)) and got.recorder.values == want.recorder.values


def test_it_does_not_change_a_fit():
    for policy in None, dyn.SkipEasy:
        (stock := make_learner(norm=True)).fit_one_cycle(3, cbs=policy and policy())
        assert torch.equal(parameters(script(policy=policy)), parameters(stock))
        Path("run").unlink()


def test_a_finished_run_is_loaded_and_says_so(capsys):
    made = [dyn.SkipEasy(), dyn.SkipEasy()]
    first, before = script(policy=lambda: made[0]), Path("run").read_bytes()
    second = script(count := Cut(), policy=lambda: made[1])
    assert count.count == 0 and "loaded and not repeated" in capsys.readouterr().out
    assert torch.equal(parameters(first), parameters(second)) and Path("run").read_bytes() == before
    assert_same_stats(*map(stats_of, made))


def test_the_file_goes_under_the_learners_path_and_holds_no_pickle(monkeypatch):
    script(learn=make_learner(path="project"))
    with np.load("project/run", allow_pickle=False) as file:
        assert all(file[name].dtype != object for name in file) and json.loads(file["header"].tobytes())["version"] == 2
    for name in "load", "loads", "Unpickler":
        monkeypatch.setattr(pickle, name, None)
    script(learn=make_learner(path="project"))


def test_the_version_1_fixture_goes_on():
    """It holds this script, stopped after 9 batches. Never write it again."""
    want = script(learn=make_learner())
    shutil.copy(FIXTURE, "run")
    got = script(count := Cut(), learn=make_learner())
    assert count.count == 10
    torch.testing.assert_close(parameters(got), parameters(want), atol=1e-4, rtol=0)


def rewrite(header=None, **members):
    arrays = dict(np.load("run")) | members
    arrays["header"] = np.frombuffer(json.dumps(json.loads(arrays["header"].tobytes()) | (header or {})).encode(), "u1")
    with open("run", "wb") as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def flip_a_bit():
    with zipfile.ZipFile("run") as archive:
        largest = max(archive.infolist()[1:], key=lambda info: info.file_size)
    data = bytearray(Path("run").read_bytes())
    data[largest.header_offset + largest.file_size] ^= 1
    Path("run").write_bytes(data)


def save_sampling_there():
    make_learner().fit(1, cbs=[dyn.SkipEasy(), dyn.SaveSampling("run")])


def wider():
    (learn := make_learner()).model = Net(4, norm=True)
    return learn


@pytest.mark.parametrize("spoil, change, message", [
    (lambda: Path("run").write_bytes(Path("run").read_bytes()[:-99]), {}, "truncated or damaged"),
    (lambda: Path("run").write_bytes(b""), {}, "truncated or damaged"),
    (flip_a_bit, {}, "truncated or damaged"),
    (lambda: rewrite(**{"packed/30": None}), {}, "damaged"),
    (lambda: rewrite(**{"stats/seen": None}), {}, "damaged"),
    (lambda: rewrite(**{"packed/0": np.array([print], object)}), {}, "not a checkpoint"),
    (lambda: torch.save({}, "run"), {}, "not a checkpoint"),
    (save_sampling_there, {}, "not a checkpoint"),
    (lambda: rewrite({"version": 3}), {}, "version 3"),
    (None, {"learn": lambda: make_learner(make_dls(seed=7), norm=True)}, "other data"),
    (None, {"learn": lambda: make_learner(make_dls(n=104), norm=True)}, "other data"),
    (None, {"learn": wider}, "another model"),
    (None, {"learn": lambda: make_learner(norm=True, opt_func=SGD)}, "another optimizer"),
    (None, {"learn": lambda: make_learner(make_dls(bs=4), norm=True)}, "batches of 8"),
    (None, {"policy": dyn.SampleByLoss}, "the policies.*SkipEasy.*not.*SampleByLoss"),
    (None, {"policy": lambda: dyn.SkipEasy(0.7)}, "budget=0.5.*budget=0.7"),
    (None, {"policy": None}, "the policies"),
    (None, {"epochs": 4}, "3 epochs, not 4"),
])  # fmt: skip
def test_a_file_that_does_not_suit_changes_nothing(spoil, change, message):
    interrupted(script, 9)
    if spoil:
        spoil()
    learn = change.get("learn", lambda: make_learner(norm=True))()
    file, model = Path("run").read_bytes(), {name: part.clone() for name, part in learn.model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        script(count := Cut(), **change | {"learn": learn})
    assert count.count == 0 and Path("run").read_bytes() == file
    assert not any(state.get("step") for state in learn.opt.state.values())
    torch.testing.assert_close(learn.model.state_dict(), model, rtol=0, atol=0)
    learn.fit(1)


@pytest.mark.parametrize("policy", [None, dyn.SkipEasy])
@pytest.mark.parametrize("fname", ["file/run", "folder"])
def test_a_place_that_cannot_be_written_is_refused_before_the_first_batch(policy, fname):
    Path("file").touch(), Path("folder").mkdir()
    with pytest.raises(OSError, match=f"Checkpoint cannot write {fname}"):
        make_learner().fit(1, cbs=[*([policy()] if policy else []), Checkpoint(fname), count := Cut()])
    assert count.count == 0


@pytest.mark.parametrize("every", [0, -1, 2.5, "a"])
def test_a_bad_every(every):
    with pytest.raises(ValueError, match="`every`"):
        Checkpoint("run", every)


def test_state_from_an_epochs_end_suits_another_batch_size():
    interrupted(lambda cut: make_learner().fit(2, cbs=[dyn.SkipEasy(), Checkpoint("run"), cut]), 8)
    make_learner(make_dls(bs=4)).fit(
        2, cbs=[policy := dyn.SkipEasy(), Checkpoint("run", may_differ="bs"), count := Cut()]
    )
    assert count.count == 12 and policy.stats.seen.sum() == 96


def test_other_rates_that_may_differ_apply_to_what_is_left():
    interrupted(lambda cut: make_learner().fit(2, 0.1, 0.1, cbs=[Checkpoint("run"), cut]), 15)
    (learn := make_learner()).fit(2, 0.001, 0.0, cbs=Checkpoint("run", may_differ=["lr", "wd"]))
    assert learn.recorder.lrs == [0.1] * 12 + [0.001] * 12 and learn.opt.hypers[0]["wd"] == 0


class Rows(IterableDataset):
    def __len__(self):
        return 96

    def __iter__(self):
        x, y = tensors()
        return ((x[i], y[i]) for i in torch.randperm(96))


def with_loader(train):
    return make_learner(DataLoaders(train, TfmdDL(TensorDataset(*tensors(20)), 8, num_workers=0), device="cpu"))


class Tempered(nn.Module):
    y_int, reduction = True, "mean"

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(()))

    def forward(self, pred, y):
        if pred.requires_grad:
            self.spread = 0.9 * self.spread + 0.1 * pred.detach().std()
        return nn.functional.cross_entropy(pred / self.spread, y, reduction=self.reduction)


class Cooling(Callback):
    heat = 1.0

    def after_loss(self):
        self.heat *= 0.9
        self.learn.loss_grad = self.loss_grad * self.heat if self.training else self.loss_grad

    def state_dict(self):
        return {"heat": self.heat}

    def load_state_dict(self, state):
        self.heat = state["heat"]


def torch_adam(parameters, lr):
    return OptimWrapper(parameters, torch.optim.Adam, lr=lr)


@pytest.mark.parametrize("learn, cbs", [
    (lambda: make_learner(loss_func=Tempered()), lambda: [MixUp()]),
    (lambda: make_learner(opt_func=torch_adam), list),
    (lambda: make_learner(make_dls(skip=(3, 4, 50))), list),
    (lambda: make_learner(make_dls(skip=(3, 4, 50))), lambda: [dyn.BalanceClasses()]),
    (lambda: make_learner(make_datasets_dls()), lambda: [dyn.PruneSamples(on_batch=lambda p, y: p[:, 0] > 1)]),
    (lambda: with_loader(DataLoader(Rows(), 8)), list),
    (lambda: with_loader(DataLoader(TensorDataset(*tensors()), 8, True, num_workers=1, persistent_workers=True)), list),
    (make_learner, lambda: [Cooling(), ProgressCallback()]),
    (make_learner, lambda: [ReduceLROnPlateau(min_delta=9)]),
    (make_learner, lambda: [SaveModelCallback(comp=np.greater)]),
    (make_learner, lambda: [EarlyStoppingCallback(min_delta=9, patience=2)]),
], )  # fmt: skip
def test_it_resumes_exactly_beside(learn, cbs):
    def run(cut):
        (made := learn()).fit(4, cbs=[*cbs(), Checkpoint("run", 2), cut])
        return made

    assert_resumes(run, 12, 17)


def test_a_fit_that_stopped_early_is_finished_and_one_that_ran_out_of_time_is_not():
    def out_of_time(cb):
        if cb.epoch == 1:
            raise CancelFitException

    for stopper, left in (EarlyStoppingCallback(min_delta=9), 0), (Callback(after_epoch=out_of_time), 6):
        script(stopper)
        script(count := Cut(), *[EarlyStoppingCallback(min_delta=9)] * (not left))
        assert count.count == left
        Path("run").unlink()


@pytest.mark.parametrize("append", [False, True])
def test_epochs_that_are_done_are_logged_once_and_not_ended_again(append):
    ended, begun = [], []
    note = {"after_epoch": lambda cb: ended.append(cb.epoch), "before_epoch": lambda cb: begun.append(cb.epoch)}
    interrupted(lambda cut: script(cut, CSVLogger(append=append), Callback(**note)), 15)
    script(CSVLogger(append=append), Callback(**note))
    log = pd.read_csv("history.csv", dtype=str).query("epoch != 'epoch'")
    assert list(log.epoch) == ["0", "1", "2"] and list(log.samples) == ["48"] * 3
    assert ended == [0, 1, 2] and begun == [0, 1, 2] * 2


def test_on_a_learner_it_ignores_all_but_training_and_exports_small():
    learn = make_learner(make_datasets_dls(), cbs=Checkpoint("run"))
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None), learn.validate(), learn.tta(n=1), learn.summary()
    assert not Path("run").exists()
    learn.fit(1)
    file = Path("run").read_bytes()
    learn.get_preds(), learn.export("model.pkl"), load_learner("model.pkl").predict(learn.dls.valid_ds.items[0])
    assert Path("run").read_bytes() == file


def run_cells(cells, batches=-1):
    """A notebook whose last cell is interrupted, and then run again."""
    Path("run").unlink(missing_ok=True)
    learn = make_learner(cbs=[dyn.SampleByLoss(), Checkpoint("run", 1)])
    for cell in cells[:-1]:
        cell(learn)
    learn.add_cb(count := Cut(batches))
    try:
        cells[-1](learn)
    except KeyboardInterrupt:
        cells[-1](learn)
    return parameters(learn).tolist(), count.count


@pytest.mark.parametrize("cells", [
    [lambda learn: learn.fit(3)],
    [lambda learn: learn.fine_tune(2)],
    [lambda learn: learn.fit(1), lambda learn: learn.fit(3)],
    [lambda learn: learn.fit(2), lambda learn: learn.fine_tune(2)],
    [lambda learn: (learn.fit_one_cycle(1, 1e-2), learn.fit_one_cycle(1, 1e-3))],
])  # fmt: skip
def test_a_cell_that_is_run_again_after_ctrl_c(cells):
    assert run_cells(cells, 17) == run_cells(cells)


def test_a_cell_that_could_be_either_of_two_fits_is_refused():
    with pytest.raises(ValueError, match="cannot tell which"):
        run_cells([lambda learn: learn.fit(2)] * 2, 17)
