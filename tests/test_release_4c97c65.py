"""What 4c97c65 stored still opens, whole, and goes on training."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import release
import release_4c97c65 as stored
import release_replanned as replanned
import torch
from fastai.learner import load_learner
from release_4c97c65 import FOLDER, MID_EPOCH, SAVED_AFTER, SAVED_STEPS, SINGLE, file_of, policies_for, run_epoch
from support import assert_whole as assert_whole_groups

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
    seen, batches = between.stats.seen.copy(), run_epoch(between)  # It plans this epoch by today's rule
    assert np.array_equal(between.stats.seen - seen, np.bincount(sum(batches, []), minlength=release.N))
    assert between.epoch == SAVED_AFTER + 1 and np.array_equal(seen, within.stats.seen)
    resumed = stored.loop_for(dyn.PlanSampler, policies_for(run))
    resumed.load_state_dict(within.state_dict())
    assert run_epoch(resumed) == want["batches"]
    assert run_epoch(within) and within.stats.epochs == SAVED_AFTER + 2


def test_an_automatic_budget_goes_on_skipping():
    (auto,) = pickled("policies")["auto"]
    assert "_foresight" not in vars(auto)
    assert sum(map(len, run_epoch(stored.loop_for(dyn.PlanSampler, [auto])))) < 0.9 * release.N
    assert auto.stats.by_epoch().variance.notna().tolist() == [False] * SAVED_AFTER + [True]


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


REACHED = json.loads((replanned.FOLDER / "reached.json").read_text())
warns_of_another_plan = partial(pytest.warns, dyn.SamplingWarning, match="with the samples that it had not reached")


def assert_each_sample_once_in_its_bin(batches):
    assert sorted(sum(batches, [])) == list(range(release.N))
    assert all(len(set(replanned.BINS[batch])) == 1 for batch in batches)


@pytest.mark.parametrize("run", replanned.RUNS)
def test_an_epoch_that_is_now_planned_otherwise_goes_on_with_what_it_had_not_reached(run):
    loader, reached = stored.loop_for(dyn.PlanLoader, replanned.RUNS[run]()), REACHED[f"loader {run}"]
    with warns_of_another_plan():
        loader.load_state_dict(torch.load(replanned.FOLDER / f"loader-{run}.pt", weights_only=True))
    seen, first = loader.stats.seen.copy(), run_epoch(loader, 1)
    (again := stored.loop_for(dyn.PlanLoader, replanned.RUNS[run]())).load_state_dict(loader.state_dict())
    batches = reached + first + run_epoch(again)
    visits = np.bincount(sum(batches, []), minlength=release.N)
    assert again.epoch == SAVED_AFTER + 1 and np.array_equal(again.stats.seen - seen, visits)
    if run == "bins":
        assert_each_sample_once_in_its_bin(batches)
    elif run == "balance":  # The largest class has 30 samples for its 23 draws, so none of them comes twice
        assert visits.sum() == release.N and visits[release.LABELS == 0].max() == 1
    else:
        assert_whole_groups(batches, replanned.GROUPS)
        assert abs(visits.sum() - release.N) <= 6


def test_so_does_a_checkpoint():
    shutil.copy(replanned.FOLDER / "checkpoint-bins.npz", "run.npz")
    with warns_of_another_plan():
        stored.with_checkpoint(model := stored.Net(), policies := replanned.RUNS["bins"]())
    assert_each_sample_once_in_its_bin(REACHED["checkpoint bins"] + model.batches)
    assert (policies[0].stats.seen == 1 + stored.EPOCHS).all()
