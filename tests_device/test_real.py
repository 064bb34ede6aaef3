"""What only real hardware can show: half precision, pinned memory and NCCL. These run with `--real-device`."""

import numpy as np
import pytest
import torch
from device_fits import assert_alike, learner_fit, loop_fit
from fastai.callback.fp16 import MixedPrecision
from support import POLICIES, ROOT, run_ranks

import fastai_dynsample as dyn

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="Only CUDA has this.")


@pytest.fixture(params=POLICIES)
def make(request):
    return lambda: [*POLICIES[request.param](n=48, seed=0), dyn.TrackSamples()]


@needs_cuda
def test_fp16_trains_and_measures_nearly_as_single_precision(make, device):
    full, half = make(), make()
    single = learner_fit(device, full, epochs=1)
    assert_alike(learner_fit(device, [*half, MixedPrecision(init_scale=256)], epochs=1), single, atol=5e-3)
    np.testing.assert_allclose(half[0].stats.loss, full[0].stats.loss, atol=0.03)


@needs_cuda
def test_pinned_memory(make, device, waits):
    pinned = loop_fit("PlanLoader", device, make(), waits, pin_memory=True)
    assert_alike(pinned, loop_fit("PlanLoader", "cpu", make()))
    assert_alike(learner_fit(device, make(), pin_memory=True), learner_fit("cpu", make()))
    assert pinned.late_waits == []


@needs_cuda
def test_nccl():
    """On two GPUs if there are two. With one, the collectives still go through NCCL."""
    ranks = min(torch.cuda.device_count(), 2)
    done = run_ranks(ranks, ROOT / "tests_device/ranks_worker.py", "nccl", env={"NCCL_SOCKET_IFNAME": "lo"})
    assert done.stdout.count("agreed") == ranks
