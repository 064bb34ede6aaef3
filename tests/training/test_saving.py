import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FEW, ROOT, assert_same_stats, fit, make_dls, make_learner, run_python, stats_of
from torch.utils.data import TensorDataset
from training import resume_worker

import fastai_dynsample as dyn
from fastai_dynsample import SampleByLoss, SaveSampling, load_sampling, save_sampling
from fastai_dynsample.digits import digit_labels, digits_learner


def test_a_new_process_goes_on_as_an_unbroken_run():
    straight = {name: resume_worker.train(name) for name in FEW}
    for name in FEW:
        resume_worker.train(name, stop=2)
    run_python(resume_worker.__file__, 2)
    for name, (plans, stats, weights) in pickle.loads(Path("resumed.pkl").read_bytes()).items():
        assert plans == straight[name][0][2:], name
        assert_same_stats(stats, straight[name][1])
        assert torch.equal(weights, straight[name][2])


@pytest.fixture
def saved():
    fit(policy := SampleByLoss(), 1)
    save_sampling(policy, "folder/state")
    return Path("folder/state")


def test_it_writes_exactly_the_path_and_no_pickle(saved):
    assert list(saved.parent.iterdir()) == [saved]
    with np.load(saved, allow_pickle=False) as archive:
        assert json.loads(archive["header"].tobytes())["version"] == 3 and archive["0/priority"].shape == (96,)


def test_a_kill_during_a_save_leaves_the_previous_file(saved):
    before = saved.read_bytes()
    done = run_python("-c", """
import os, signal, numpy as np, fastai_dynsample as dyn
dyn.load_sampling(policy := dyn.SampleByLoss(), "folder/state")
def die(file, **arrays):
    file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
np.savez = die
dyn.save_sampling(policy, "folder/state")
""", check=False)  # fmt: skip
    assert done.returncode == -signal.SIGKILL and saved.read_bytes() == before


def rewrite(path, drop=None, **changes):
    arrays = dict(np.load(path))
    arrays["header"] = np.frombuffer(json.dumps(json.loads(arrays["header"].tobytes()) | changes).encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **{name: array for name, array in arrays.items() if name != drop})


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"stats/loss") + 300] ^= 1
    path.write_bytes(data)


def save_other(path, policy, **dls):
    fit(policy, 1, **dls)
    save_sampling(policy, path)


@pytest.mark.parametrize("spoil, message", [
    (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
    (lambda path: path.write_bytes(b""), "not saved sampling state"),
    (lambda path: torch.save({"a": 1}, path), "not saved sampling state"),
    (flip_a_bit, "damaged"),
    (lambda path: rewrite(path, format="other"), "not saved sampling state"),
    (lambda path: rewrite(path, version=4), "version 4.*Upgrade"),
    (lambda path: rewrite(path, drop="0/priority"), "damaged"),
    (lambda path: save_other(path, dyn.SkipEasy()), "SkipEasy.*not of.*SampleByLoss"),
    (lambda path: save_other(path, SampleByLoss(), seed=3), "another split"),
])  # fmt: skip
def test_a_bad_file_changes_nothing(saved, spoil, message):
    fit(policy := SampleByLoss(), 2)
    stats, priority = stats_of(policy), policy.priority.copy()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        load_sampling(policy, saved)
    assert_same_stats(stats, stats_of(policy))
    assert np.array_equal(priority, policy.priority)


def test_another_split_is_refused_as_soon_as_the_data_is_known(saved):
    learn = make_learner(make_dls(seed=3), cbs=(attached := SampleByLoss()))
    with pytest.raises(ValueError, match="another split"):
        load_sampling(learn.cbs, saved)
    assert attached.stats is None
    load_sampling(fresh := SampleByLoss(), saved)
    with pytest.raises(ValueError, match="another split"):
        fit(fresh, seed=3)


def test_other_labels_on_the_same_items_are_other_data():
    digits_learner(bs=512).fit(1, cbs=(policy := SampleByLoss()))
    digits_learner(bs=256).fit(1, cbs=policy)
    with pytest.raises(ValueError, match="other data"):
        digits_learner(labels=digit_labels() % 2).fit(1, cbs=policy)


def test_there_must_be_something_to_save():
    with pytest.raises(ValueError, match="not been through a fit"):
        save_sampling(SampleByLoss(), "state")
    with pytest.raises(ValueError, match="no sampling policy"):
        make_learner().fit(1, cbs=SaveSampling("state"))
    learn = make_learner(cbs=[SampleByLoss(), SaveSampling("state")])
    learn.lr_find(num_it=10, show_plot=False, suggest_funcs=None), learn.validate()
    assert not Path("state").exists()


def test_a_users_arrays_are_saved_by_default():
    class Counter(dyn.SamplePolicy):
        def select(self, ctx):
            self.asked = vars(self).get("asked", np.zeros(ctx.n)) + 1

    fit(policy := Counter(), 3)
    save_sampling(policy, "state")
    load_sampling(fresh := Counter(), "state")
    assert fresh.asked.tolist() == [3] * 96


FIXTURE, ROWS = ROOT / "tests" / "fixtures" / "sampling_v1.npz", torch.arange(60)


def fixture_sampler(load):
    """The run behind the fixture, which was saved after 4 epochs of `fixture_epoch`. Never write the fixture again."""
    policies = [
        dyn.TrackSamples(), dyn.WeightSamples(np.ones(60)), dyn.PruneSamples(lambda s: s.loss < 0.003), dyn.SkipNoisy(),
        dyn.CycleClasses(2, 3, end=0.25), dyn.SampleByLoss(end=0.25),
        dyn.BalanceClasses(start=0.25), dyn.SkipEasy(0.9, start=0.25), dyn.BatchByBin(ROWS % 2, start=0.25),
    ]  # fmt: skip
    if load:
        load_sampling(policies, FIXTURE)
    return policies, dyn.PlanSampler(TensorDataset(ROWS, ROWS % 3), 6, policies, n_epoch=8, seed=0)


def fixture_epoch(sampler):
    for idx in map(torch.tensor, sampler):
        pred = torch.nn.functional.one_hot(idx % 3, 3) * torch.where(idx % 10 == 0, -6, 4 + idx / 20)[:, None]
        sampler.loss(idx, torch.nn.functional.cross_entropy(pred, idx % 3, reduction="none"), pred=pred, yb=idx % 3)


def test_the_version_1_fixture_loads_whole():
    policies, sampler = fixture_sampler(load=True)
    with np.load(FIXTURE) as archive:
        state = sampler.state_dict()
        for key in set(archive) - {"header"}:
            name = key.replace("stats/_trend", "stats/recent_margin").replace("stats/_", "stats/")
            assert np.array_equal(state[name], archive[key], equal_nan=True), key
    assert sampler.stats.epochs == 4 and policies[3].suspects.tolist() == [0, 10, 20, 30, 40, 50]
    assert policies[2].pruned.tolist() == list(range(51, 60)) and sampler.stats.margin[5] == pytest.approx(4.25)
    fixture_epoch(sampler)
    assert sampler.stats.last_epoch[:51].max() == 4 > sampler.stats.last_epoch[51:].max()


def test_two_of_one_class_keep_their_own_state():
    def pair():
        return [dyn.PruneSamples(lambda s: s.seen > 0, patience=patience) for patience in (1, 5)]

    fit(saved := pair(), 1)
    save_sampling(saved, "state")
    load_sampling((loaded := pair())[::-1], "state")
    assert [len(policy.pruned) for policy in loaded] == [96, 0]
