"""A pickle holds arguments and versioned state, and its copy goes on as the original does."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapters import DATA, PLAIN_LOOPS, new_model, plain_loop, take_step
from support import FEW, POLICIES, assert_same_stats, fit, make_datasets_dls, make_learner, stats_of, tensors

import fastai_dynsample as dyn
from fastai_dynsample.core import versions

BUILT_IN = sorted(POLICIES.keys() - {"infobatch", "bandit"})  # The manual's classes are made by `exec`


def our_classes(data):
    """The names from the package that the pickle `data` needs."""
    found = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            found.update([name] if module.startswith("fastai_dynsample") else [])
            return super().find_class(module, name)

    Noting(io.BytesIO(data)).load()
    return found


@pytest.mark.parametrize("name", BUILT_IN)
def test_trained_policies_name_only_public_classes_and_still_share_their_state(name):
    fit(policies := [*POLICIES[name](), dyn.TrackSamples()], 2)
    data = pickle.dumps(policies)
    assert {"SampleStats", "TrackSamples"} <= our_classes(data) <= set(dyn.__all__)
    dyn.save_sampling(copies := pickle.loads(data), "state")
    assert fit(copies, 2).epochs == fit(policies, 2).epochs
    assert_same_stats(stats_of(copies[0]), stats_of(policies[0]))


def test_all_else_names_only_public_classes():
    loss = dyn.UnreducedLoss(F.cross_entropy, partial(F.cross_entropy, reduction="none"), torch.clone)
    learn = make_learner(make_datasets_dls(), loss)
    learn.fit(1, cbs=(cbs := [dyn.SkipEasy(), dyn.Checkpoint("run", 2), dyn.SaveSampling("state")]))
    indexed, dataset = dyn.IndexedDL(torch.utils.data.DataLoader(DATA), [[3, 1], [2]]), dyn.IndexedDataset(DATA)
    list(indexed), dataset.__getitems__(list(range(9)))
    data = pickle.dumps([loss, cbs, indexed, dataset])
    assert len(our_classes(data)) == 7 and our_classes(data) <= set(dyn.__all__)
    loss, _, indexed, dataset = pickle.loads(data)
    assert [idx.tolist() for idx, *_ in indexed] == [[3, 1], [2]] and dataset.__getitems__([5] * 9)[0][0] == 5
    assert loss(torch.zeros(2, 3), torch.arange(2)) == pytest.approx(np.log(3)) and loss.losses.shape == (2,)


def steps(planner, loader, count=None):
    model, batches = new_model(), []
    for batch in loader:
        take_step(model, planner, *batch)
        batches.append(batch[0].tolist())
        if len(batches) == count:
            break
    return batches


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("taken", [None, 3])
@pytest.mark.parametrize("name", [None, *FEW])
@pytest.mark.parametrize("adapter", PLAIN_LOOPS)
def test_a_copy_of_a_loop_goes_on_as_the_loop_does(adapter, name, taken, clone):
    loop = plain_loop(adapter, POLICIES[name]() if name else [])
    steps(*loop), steps(*loop, taken)
    assert our_classes(pickle.dumps(loop)) <= set(dyn.__all__)
    twin = clone(loop)
    assert [steps(*twin), steps(*twin)] == [steps(*loop), steps(*loop)] and twin[0].epoch == 4
    assert_same_stats(stats_of(twin[0]), stats_of(loop[0]))


def test_a_copy_that_is_made_inside_the_loop_goes_on_at_the_next_batch():
    loader, model, batches = dyn.PlanLoader(DATA, 8, dyn.SampleByLoss()), new_model(), []
    for batch in loader:
        take_step(model, loader, *batch)
        batches.append(batch[0].tolist())
        if len(batches) == 3:
            data, shallow = pickle.dumps(loader), copy.copy(loader)
    assert steps(twin := pickle.loads(data), twin) == batches[3:] and shallow.epoch == twin.epoch == 1
    assert np.array_equal(twin.stats.seen, loader.stats.seen)


class Holdout(dyn.SamplePolicy):
    def prepare_plans(self, ctx):
        self.kept = ctx.rng.random(ctx.n) < 0.5

    def select(self, ctx):
        return self.kept


class Owner(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(*tensors())
        self.sampler = dyn.PlanSampler(self, 8, Holdout())


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_copy_is_not_set_up_afresh_or_compared_with_its_data(epochs):
    data = Owner()
    for _ in range(epochs):
        list(data.sampler)
    stats = data.sampler.stats
    data.tensors[0].normal_()
    twin, twins_stats = pickle.loads(pickle.dumps((data, stats)))
    assert twin.sampler.stats is twins_stats and twins_stats.epochs == epochs
    assert epochs or list(twin.sampler) == list(data.sampler)


def test_a_pickle_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(versions, "_PICKLE_VERSION", 2)
        data = pickle.dumps(dyn.SkipEasy())
    with pytest.raises(ValueError, match="version 2.*Upgrade"):
        pickle.loads(data)
