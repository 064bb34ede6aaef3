"""What 084d162 stored still loads and goes on training, and what it planned is still planned."""

import json
import pickle
import re

import numpy as np
import pytest
import release
import torch
from fastai.learner import load_learner
from release import EPOCHS, FOLDER, LAYOUTS, PAIRED, SAVED_AFTER, SINGLE, policies_for, sampler_for, train

import fastai_dynsample as dyn
from fastai_dynsample.engine.record import record_of

PLANS = json.loads((FOLDER / "plans.json").read_text())
SAVED = [*SINGLE, PAIRED[-1]]


def assert_same_plans(got, want, name=""):
    """The weights of batches that a policy makes have gained a factor for the batch's size."""
    assert [epoch["batches"] for epoch in got] == [epoch["batches"] for epoch in want], name
    for ours, theirs in zip(got, want) if not re.search("bins|rota|cycle: rank", name) else ():
        np.testing.assert_allclose(ours["weights"], theirs["weights"], atol=2e-3, err_msg=name)


def assert_goes_on(sampler, run):
    assert sampler.stats.epochs == SAVED_AFTER
    assert_same_plans(train(sampler, range(SAVED_AFTER, EPOCHS)), PLANS["sampler"][f"{run}: plain"][SAVED_AFTER:], run)


def test_a_samplers_plans_are_unchanged():
    plans = release.seeded_plans()
    assert plans.keys() == PLANS["sampler"].keys() and len(plans) > len(release.RUNS) * len(LAYOUTS)
    for name, want in PLANS["sampler"].items():
        if "noisy" not in name:  # Its rule has changed. The tests below hold it to what it planned from saved state
            assert_same_plans(plans[name], want, name)


def test_a_learners_plans_are_unchanged():
    assert release.learner_plans() == PLANS["learner"]


@pytest.mark.parametrize("run", SAVED)
def test_a_state_file(run):
    dyn.load_sampling(policies := policies_for(run), FOLDER / f"{run.replace(' ', '+')}.npz")
    assert_goes_on(sampler_for(policies), run)


@pytest.mark.filterwarnings("ignore:These stats were loaded without their data")
def test_saved_stats_are_audited():
    dyn.load_sampling(track := dyn.TrackSamples(), FOLDER / "track.npz")
    assert dyn.label_issues(track).query("is_issue").index.sort_values().tolist() == list(range(0, release.N, 10))


def test_a_state_dict():
    sampler = sampler_for(policies_for(PAIRED[-1]))
    sampler.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    assert_goes_on(sampler, PAIRED[-1])


@pytest.mark.parametrize("run", SAVED)
def test_pickled_policies(run):
    """A new sampler counts from epoch 0, so the oracle is a second sampler on policies that were never pickled."""
    pickled, live = pickle.loads((FOLDER / "policies.pkl").read_bytes())[run], policies_for(run)
    if "noisy" in run:  # Its rule has changed, so only the release can give its state
        dyn.load_sampling(live, FOLDER / f"{run.replace(' ', '+')}.npz")
        record_of(live[0]).shared.loaded = False
    else:
        train(sampler_for(live), range(SAVED_AFTER))
    assert_same_plans(*(train(sampler_for(policies), range(3)) for policies in (pickled, live)))
    assert pickled[0].stats.epochs == SAVED_AFTER + 3 and np.array_equal(pickled[0].stats.seen, live[0].stats.seen)


def test_policies_pickled_after_a_fit():
    policies = pickle.loads((FOLDER / "policies.pkl").read_bytes())["fitted"]
    assert np.isfinite(policies[0].stats.margin).any()
    release.learner().fit(2, cbs=policies)
    assert policies[-1].stats.epochs == 4 and len(dyn.label_issues(policies[0].stats)) == release.N


def test_pickled_samplers():
    samplers = pickle.loads((FOLDER / "samplers.pkl").read_bytes())
    for run in "rota", PAIRED[-1]:
        want = PLANS["sampler"][f"{run}: in order"][SAVED_AFTER:]
        assert_same_plans(train(samplers[run], range(SAVED_AFTER, EPOCHS)), want, run)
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
