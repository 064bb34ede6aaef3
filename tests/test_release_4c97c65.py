"""What 4c97c65 stored still opens, whole, and goes on training."""

import json
import pickle
import shutil

import numpy as np
import pytest
import release
import release_4c97c65 as stored
import torch
from fastai.learner import load_learner
from release_4c97c65 import FOLDER, MID_EPOCH, SAVED_AFTER, SAVED_STEPS, SINGLE, file_of, policies_for, run_epoch

import fastai_dynsample as dyn

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_whole(policy, want, retrained=()):
    """A later release may measure other losses for the samples that it has `retrained`."""
    got, others = stored.summary(policy), np.setdiff1d(range(release.N), retrained).astype(int)
    assert (got["epochs"], got["seen"]) == (want["epochs"], want["seen"])
    for name in "loss", "margin":
        np.testing.assert_allclose(np.take(got[name], others), np.take(want[name], others), atol=1e-4, err_msg=name)


def pickled(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("run", dict.fromkeys([*SINGLE, *MID_EPOCH]))
def test_pickled_policies(run):
    policies = pickled("policies")[run]
    assert_whole(policies[0], EXPECTED["policies"][run])
    assert run_epoch(stored.loop_for(dyn.PlanSampler, policies)) and policies[0].stats.epochs == SAVED_AFTER + 1


def test_policies_pickled_before_and_after_a_fit():
    policies = pickled("policies")
    assert_whole(policies["fitted"][0], EXPECTED["policies"]["fitted"])
    release.learner().fit(1, cbs=policies["fitted"])
    assert policies["fitted"][-1].stats.epochs == SAVED_AFTER + 1
    for old, make in zip(policies["new"], SINGLE.values(), strict=True):
        assert run_epoch(stored.loop_for(dyn.PlanSampler, old)) == run_epoch(stored.loop_for(dyn.PlanSampler, make()))


@pytest.mark.parametrize("run", MID_EPOCH)
def test_pickled_samplers(run):
    between, within = (pickled("samplers")[run, steps] for steps in (0, SAVED_STEPS))
    want = EXPECTED[f"loader {run}"]
    assert run_epoch(between)[SAVED_STEPS:] == want["batches"]
    assert_whole(between, want)
    resumed = stored.loop_for(dyn.PlanSampler, policies_for(run))
    resumed.load_state_dict(within.state_dict())
    assert run_epoch(resumed) == want["batches"]
    assert run_epoch(within) and within.stats.epochs == SAVED_AFTER + 2


def test_an_exported_learner():
    learn = load_learner(FOLDER / "learner.pkl")
    preds = learn.get_preds(dl=learn.dls.test_dl(range(release.N, release.N + 14)))[0]
    torch.testing.assert_close(preds, torch.tensor(EXPECTED["preds"]))
    learn.dls = release.dls()
    learn.fit(2)
    assert learn.skip_easy.stats.epochs == 2 and (learn.path / "exported-run.npz").exists()


@pytest.mark.parametrize("run", MID_EPOCH)
def test_a_loaders_state_from_mid_epoch(run):
    loader = stored.loop_for(dyn.PlanLoader, policies_for(run))
    loader.load_state_dict(torch.load(file_of("loader", run, ".pt"), weights_only=True))
    assert run_epoch(loader) == EXPECTED[f"loader {run}"]["batches"]
    assert_whole(loader, EXPECTED[f"loader {run}"])


@pytest.mark.parametrize("run", MID_EPOCH)
@pytest.mark.parametrize("kind", ["checkpoint", "lightning", "trainer"])
def test_a_fit_goes_on_from_mid_epoch(kind, run):
    model, policies, want = stored.Net(), policies_for(run), EXPECTED[f"{kind} {run}"]
    if kind == "checkpoint":
        shutil.copy(file_of(kind, run, ".npz"), "run.npz")
        stored.with_checkpoint(model, policies)
    elif kind == "lightning":
        stored.with_lightning(model, policies, file_of(kind, run, ".ckpt"))
    else:
        # NumPy 2 wrote the Trainer's own random state, and the Trainer cannot read it under NumPy 1.
        shutil.copytree(file_of(kind, run, ""), "old", ignore=shutil.ignore_patterns("rng_state.pth"))
        stored.with_the_trainer(model, policies, "old")
    assert model.batches and model.batches == want["batches"][-len(model.batches) :]
    assert_whole(policies[0], want, retrained=[] if run == "auto" else np.concatenate(model.batches))


@pytest.mark.parametrize("run", MID_EPOCH)
def test_a_finished_checkpoint_is_loaded(run):
    shutil.copy(file_of("finished", run, ".npz"), "run.npz")
    stored.with_checkpoint(model := stored.Net(), policies := policies_for(run))
    assert not model.batches
    assert_whole(policies[0], EXPECTED[f"checkpoint {run}"])
