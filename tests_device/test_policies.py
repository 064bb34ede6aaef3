"""Every policy, under every adapter, trains on a second device as on the CPU, and does not wait for it."""

import numpy as np
import pytest
import torch
from device_fits import ADAPTERS, any_fit, assert_alike, learner_fit
from fastai.callback.all import Callback, GradientAccumulation, MixUp
from fastai.distributed import DistributedDL
from fastai.torch_core import TensorImage
from fasttransform import Transform
from support import POLICIES, tensors

import fastai_dynsample as dyn


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("name", POLICIES)
def test_as_on_the_cpu_with_no_wait(name, adapter, device, waits):
    here, there = ([*POLICIES[name](n=48, seed=0), dyn.TrackSamples()] for _ in range(2))
    on_cpu, on_device = any_fit(adapter, "cpu", here), any_fit(adapter, device, there, waits)
    assert_alike(on_device, on_cpu)
    for field in "loss", "margin", "seen":
        np.testing.assert_allclose(getattr(there[0].stats, field), getattr(here[0].stats, field), atol=1e-4)
    assert on_device.late_waits == []


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_weights_are_right_on_any_device(adapter, device):
    """It needs no count of waits, so it also runs on MPS, which reads the source of a copy late."""
    here, there = ([dyn.WeightSamples(np.arange(48) % 3), dyn.SkipEasy(seed=0), dyn.AdjustLogits()] for _ in range(2))
    assert_alike(any_fit(adapter, device, there), any_fit(adapter, "cpu", here))


@pytest.mark.parametrize("make", [MixUp, lambda: GradientAccumulation(16)])
def test_beside_fastais_callbacks(make, device, waits):
    cbs = [dyn.SkipEasy(seed=0), make()]
    assert learner_fit(device, cbs, waits).late_waits == [] and np.isfinite(cbs[0].stats.loss).sum() > 24


def test_batches_of_one(device, waits):
    here, there = dyn.TrackSamples(), dyn.TrackSamples()
    on_cpu, on_device = learner_fit("cpu", [here], bs=1), learner_fit(device, [there], waits, bs=1)
    assert_alike(on_device, on_cpu)
    np.testing.assert_allclose(there.stats.loss, here.stats.loss, atol=1e-4)
    assert on_device.late_waits == []


def test_a_dataset_that_lies_on_the_device(device, waits):
    data = [tensor.to(device) for tensor in tensors(48)]
    fit = learner_fit(device, [dyn.BalanceClasses(seed=0)], waits, data=data)
    assert_alike(fit, learner_fit("cpu", [dyn.BalanceClasses(seed=0)]))
    assert fit.late_waits == []


class Brighten(Transform):
    def encodes(self, x: TensorImage):
        return x + 1


def test_augment_if(device, waits):
    def fit(where, chosen, waits=()):
        x, y = tensors(48)
        augment = dyn.AugmentIf([Brighten()], lambda stats: np.arange(48) % 2 < chosen)
        return learner_fit(where, [dyn.TrackSamples()], waits, data=(TensorImage(x), y), after_batch=[augment])

    assert_alike(on_device := fit(device, 1, waits), fit("cpu", 1))
    assert on_device.late_waits == [] and not torch.allclose(on_device.parameters, fit("cpu", 0).parameters, atol=1e-3)


def test_a_checkpoint_moves_between_devices(device, capsys):
    trained = learner_fit(device, [dyn.SkipEasy(seed=0), dyn.Checkpoint("fit.npz")])
    loaded = learner_fit("cpu", [dyn.SkipEasy(seed=0), dyn.Checkpoint("fit.npz")])
    assert loaded.batches == [] and torch.equal(loaded.parameters, trained.parameters)


def test_batch_transforms_run_on_the_ranks_device_as_under_distrib_ctx(device):
    class OneRank(Callback):
        """As fastai's DistributedTrainer, over a loader that was made for the CPU."""

        order = 11

        def before_train(self):
            self.dl.device = torch.device("cpu")
            self.learn.dl = DistributedDL(self.dl, 0, 1, device=device)

    seen = []
    learner_fit(device, [OneRank(), dyn.SkipEasy()], after_batch=[lambda part: seen.append(part.device) or part])
    assert set(seen[-8:]) == {device}
