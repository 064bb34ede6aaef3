"""What 084d162 stored still loads and goes on training."""

import json
import pickle
import re

import numpy as np
import pytest
import release
import torch
from fastai.learner import load_learner
from release import EPOCHS, FOLDER, PAIRED, SAVED_AFTER, SINGLE, policies_for, sampler_for, train

import fastai_dynsample as dyn
from fastai_dynsample.engine.record import record_of

PLANS = json.loads((FOLDER / "plans.json").read_text())["sampler"]
SAVED = [*SINGLE, PAIRED[-1]]


def is_planned_otherwise(run):
    """BalanceClasses now takes other random numbers."""
    return re.search("balance|under|over_late|even_only", run)


def assert_as_released(got, run):
    """The weights of batches that a policy makes have gained a factor for the batch's size."""
    for ours, theirs in zip(got, PLANS[f"{run}: plain"][SAVED_AFTER:], strict=True):
        if is_planned_otherwise(run):
            ours, theirs = (np.bincount(release.LABELS[sum(epoch["batches"], [])]) for epoch in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, atol=1, err_msg=run)
        else:
            assert ours["batches"] == theirs["batches"], run
            if not re.search("bins|rota", run):
                np.testing.assert_allclose(ours["weights"], theirs["weights"], atol=2e-3, err_msg=run)


def from_its_file(run):
    dyn.load_sampling(policies := policies_for(run), FOLDER / f"{run.replace(' ', '+')}.npz")
    return policies


def last_epochs(sampler):
    assert sampler.stats.epochs == SAVED_AFTER
    return train(sampler, range(SAVED_AFTER, EPOCHS))


@pytest.mark.parametrize("run", SAVED)
def test_a_state_file(run):
    assert_as_released(last_epochs(sampler_for(from_its_file(run))), run)


@pytest.mark.filterwarnings("ignore:These stats were loaded without their data")
def test_saved_stats_are_audited():
    dyn.load_sampling(track := dyn.TrackSamples(), FOLDER / "track.npz")
    assert dyn.label_issues(track).query("is_issue").index.sort_values().tolist() == list(range(0, release.N, 10))


def test_a_state_dict():
    sampler = sampler_for(policies_for(PAIRED[-1]))
    sampler.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    assert last_epochs(sampler) == last_epochs(sampler_for(from_its_file(PAIRED[-1])))


@pytest.mark.parametrize("run", SAVED)
def test_pickled_policies(run):
    """The oracle is the same state from a file. Unlike that, a pickle lets a new sampler count from epoch 0."""
    pickled, loaded = pickle.loads((FOLDER / "policies.pkl").read_bytes())[run], from_its_file(run)
    record_of(loaded[0]).shared.loaded = False
    assert train(sampler_for(pickled), range(3)) == train(sampler_for(loaded), range(3))
    assert pickled[0].stats.epochs == SAVED_AFTER + 3 and np.array_equal(pickled[0].stats.seen, loaded[0].stats.seen)


def test_policies_pickled_after_a_fit():
    policies = pickle.loads((FOLDER / "policies.pkl").read_bytes())["fitted"]
    assert np.isfinite(policies[0].stats.margin).any()
    release.learner().fit(2, cbs=policies)
    assert policies[-1].stats.epochs == 4 and len(dyn.label_issues(policies[0].stats)) == release.N


def test_pickled_samplers():
    samplers = pickle.loads((FOLDER / "samplers.pkl").read_bytes())
    rota, paired = (last_epochs(samplers[run]) for run in ("rota", PAIRED[-1]))
    assert [epoch["batches"] for epoch in rota] == [epoch["batches"] for epoch in PLANS["rota: in order"][SAVED_AFTER:]]
    assert {len(batch) for epoch in paired for batch in epoch["batches"]} == {8} and samplers[
        PAIRED[-1]
    ].epoch == EPOCHS
    live = dyn.PlanSampler(release.N, 8, seed=0)
    assert [list(live) for _ in range(3)] == [*samplers["plans"], list(samplers["none"])]


def test_a_pickled_loader():
    assert [idx.tolist() for idx, *_ in pickle.loads((FOLDER / "indexed_dl.pkl").read_bytes())] == [[3, 1], [2]]


def test_an_exported_learner():
    learn = load_learner(FOLDER / "learner.pkl")
    preds = learn.get_preds(dl=learn.dls.test_dl(range(release.N, release.N + 14)))[0]
    torch.testing.assert_close(preds, torch.load(FOLDER / "learner_preds.pt"))
    assert isinstance(learn.dls.train.after_batch.augment_if, dyn.AugmentIf)
    learn.dls = release.dls()
    learn.fit(2)
    assert learn.skip_easy.stats.epochs == 2 and learn.loss_func.losses.shape == (6,)
    dyn.load_sampling(policies_for("under easy noisy track"), "exported.npz")
