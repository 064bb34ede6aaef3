"""What only CUDA can show: half precision, its generator, cuDNN, pinned memory and NCCL. Run with `--real-device`."""

import numpy as np
import pytest
import torch
from device_fits import assert_alike, learner_fit, loop_fit
from digit_files import write_resnet, write_script_for_ranks
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from support import POLICIES, ROOT, Net, assert_same_stats, run_ranks, stats_of
from torch import nn

import fastai_dynsample as dyn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Only CUDA has this.")
RANKS, NCCL = min(torch.cuda.device_count(), 2), {"NCCL_SOCKET_IFNAME": "lo"}  # One rank still goes through NCCL


@pytest.fixture(params=POLICIES)
def make(request):
    return lambda: [*POLICIES[request.param](n=48, seed=0), dyn.TrackSamples()]


def test_fp16_trains_and_measures_nearly_as_single_precision(make, device):
    full, half = make(), make()
    single = learner_fit(device, full, epochs=1)
    assert_alike(learner_fit(device, [*half, MixedPrecision(init_scale=256)], epochs=1), single, atol=5e-3)
    np.testing.assert_allclose(half[0].stats.loss, full[0].stats.loss, atol=0.03)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["classes", "causal"])
def test_the_trainer_in_half_precision(name, precision):
    from hugging_face import TASKS, N, weights_of

    def change(weights, **options):
        trainer = TASKS[name].trainer(dyn.WeightSamples(weights), use_cpu=False, learning_rate=1e-3, **options)
        before = weights_of(trainer.model)
        trainer.train()
        return weights_of(trainer.model) - before

    weights = np.arange(N) % 3 / 16  # Small, so that the scaler skips no step
    single, half = change(weights), change(weights, **{precision: True})
    assert (half - single).norm() < 0.2 * (change(np.full(N, 1 / 16)) - single).norm()


def with_dropout():
    net = Net(norm=True)
    net.layers.insert(3, nn.Dropout(0.5))
    return net


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x[:, 1:, None])[0][:, -1])


@pytest.mark.parametrize("model", [with_dropout, Recurrent])
@pytest.mark.parametrize("scale", [None, 2.0**8, 2.0**22], ids=["fp32", "fp16", "fp16 that overflows at first"])
def test_a_fit_that_is_only_watched_ends_as_a_stock_fit(model, scale, device):
    def fit(*policies):
        half = [MixedPrecision(init_scale=scale)] if scale else []
        return learner_fit(device, [*policies, *half], make=model, epochs=3).parameters

    track = dyn.TrackSamples()
    assert torch.equal(fit(track, dyn.WeightSamples(lambda stats: np.ones(stats.n))), fit())
    assert np.isfinite(track.stats.loss).all() and (track.stats.seen == 3).all()


@pytest.mark.parametrize("scale", [2.0**8, 2.0**22])
def test_a_resumed_fit_in_fp16_with_dropout_ends_as_an_unbroken_one(scale, device):
    def stop(cb):
        if (cb.epoch, cb.iter) == (1, 3):
            raise KeyboardInterrupt

    def fit(path, *cbs):
        policy = dyn.SkipEasy(0.8, seed=0)
        cbs = [policy, MixedPrecision(init_scale=scale), dyn.Checkpoint(path, 1), *cbs]
        return learner_fit(device, cbs, make=with_dropout, epochs=3), stats_of(policy)

    unbroken, stats = fit("unbroken.npz")
    with pytest.raises(KeyboardInterrupt):
        fit("broken.npz", Callback(before_batch=stop))
    rest, resumed = fit("broken.npz")
    assert 0 < len(rest.batches) < len(unbroken.batches) and torch.equal(rest.parameters, unbroken.parameters)
    assert_same_stats(resumed, stats)


def test_a_compiled_model_is_weighed(device):
    def fit(wrap):
        return learner_fit(device, [dyn.WeightSamples(np.arange(48) % 3)], make=lambda: wrap(Net()))

    assert_alike(fit(torch.compile), fit(lambda net: net))


def test_pinned_memory(make, device, waits):
    pinned = loop_fit("PlanLoader", device, make(), waits, pin_memory=True)
    assert_alike(pinned, loop_fit("PlanLoader", "cpu", make()))
    assert_alike(learner_fit(device, make(), pin_memory=True), learner_fit("cpu", make()))
    assert pinned.late_waits == []


def test_nccl():
    done = run_ranks(RANKS, ROOT / "tests_device/ranks_worker.py", "nccl", env=NCCL)
    assert done.stdout.count("agreed") == RANKS


SHARING_ONE_GPU = """
import os, torch
os.environ["LOCAL_RANK"] = "0"
torch.distributed.init_process_group("gloo")
"""


def test_the_manuals_script_for_several_gpus_runs_as_printed(tmp_path):
    """fastai's `distrib_ctx` needs two ranks, and NCCL a GPU for each."""
    write_script_for_ranks(SHARING_ONE_GPU if RANKS == 1 else "")
    done = run_ranks(2, "train.py", env={**NCCL, "GLOO_SOCKET_IFNAME": "lo", "TORCH_HOME": write_resnet(tmp_path)})
    assert done.stdout.count("trained True 2.") == 2  # One process takes 4 steps
