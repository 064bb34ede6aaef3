"""FreezeSettled with the model on a device, and the kept outputs on the host."""

import pytest
import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.optimizer import SGD
from settling import Deep, as_without_the_cache, encoder_trainer, fitted
from support import make_dls

import fastai_dynsample as dyn


def on(device):
    return lambda: make_dls().to(device)


def test_it_trains_as_on_the_host(device):
    options = {"make": lambda: Deep(norm=False), "opt_func": SGD, "cbs": lambda: [dyn.EpochSize(88, seed=0)]}
    ours, host = fitted(dls=on(device), **options), fitted(**options)
    assert next(ours.learn.model.parameters()).device == device
    assert ours.freeze.frozen == host.freeze.frozen and ours.reused == host.reused > 100
    torch.testing.assert_close(ours.weights, host.weights, rtol=0, atol=1e-4)


def needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("Only CUDA has this.")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_learner_in_mixed_precision(device, precision):
    needs_cuda(device)
    ours = as_without_the_cache(dls=on(device), cbs=lambda: [MixedPrecision(precision)], epochs=8, atol=2e-2)
    assert ours.reused > 200 and ours.learn.final_record[1] < 0.8


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_trainer_in_mixed_precision(device, precision):
    needs_cuda(device)
    from hugging_face import weights_of

    callbacks = [dyn.FreezeSettled(max_gb) for max_gb in (2, 0)]
    trainers = [encoder_trainer(cb, use_cpu=False, dropout=0, **{precision: True}) for cb in callbacks]
    for trainer in trainers:
        trainer.train()
    assert callbacks[0].frozen == callbacks[1].frozen and callbacks[0].state_dict()["reused"] > 30
    torch.testing.assert_close(*(weights_of(trainer.model) for trainer in trainers), rtol=0, atol=5e-3)
