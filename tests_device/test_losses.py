"""Every way of measuring a loss, and every kind of output, on a second device."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from device_fits import assert_alike, learner_fit
from fastai.losses import (
    BCEWithLogitsLossFlat,
    CrossEntropyLossFlat,
    FocalLossFlat,
    LabelSmoothingCrossEntropy,
    MSELossFlat,
)
from fasttransform import ItemTransform
from support import Net, tensors
from torch import nn

import fastai_dynsample as dyn

X, Y = tensors(48)
HOT = F.one_hot(Y).float()


class Reshaped(Net):
    def __init__(self, change, out=3):
        super().__init__(out)
        self.change = change

    def forward(self, x):
        return self.change(super().forward(x))


def masked(pred, y):
    """Nothing to learn from a row of class 0."""
    kept = (y > 0).float()
    return (
        (F.cross_entropy(pred, y, reduction="none") * kept).sum() / len(y)
        if len(y) > 1 or y.item()
        else torch.tensor(0.0)
    )


def listed(pred, y):
    losses = F.cross_entropy(pred, y, reduction="none")
    return [0.0, *losses[1:]]


def penalised(pred, y):
    return F.cross_entropy(pred[0], y) + 0.3 * F.cross_entropy(pred[1], y)


CASES = {  # The loss, the targets and the model
    "direct": (CrossEntropyLossFlat, Y, Net),
    "class weights": (lambda: CrossEntropyLossFlat(weight=torch.tensor([1.0, 2, 3])), Y, Net),
    "ignored": (lambda: nn.CrossEntropyLoss(ignore_index=2), Y, Net),
    "smoothed": (LabelSmoothingCrossEntropy, Y, Net),
    "focal": (FocalLossFlat, Y, Net),
    "soft": (nn.CrossEntropyLoss, 0.9 * HOT + 0.1 / 3, Net),
    "binary": (BCEWithLogitsLossFlat, (Y > 0).float(), lambda: Net(1)),
    "tags": (BCEWithLogitsLossFlat, (X[:, 1:4] > 0.5).float(), Net),
    "values": (MSELossFlat, X[:, 1] * 2, lambda: Net(1)),
    "positions": (
        lambda: CrossEntropyLossFlat(axis=1),
        Y.repeat(4, 1).T,
        lambda: Reshaped(lambda z: z.view(-1, 3, 4), 12),
    ),
    "by rows": (lambda: lambda pred, y: F.cross_entropy(pred, y), Y, Net),
    "per_sample with a number": (lambda: dyn.UnreducedLoss(nn.CrossEntropyLoss(), listed), Y, Net),
    "auxiliary head": (
        lambda: dyn.UnreducedLoss(penalised, logits=lambda p: p[0]),
        Y,
        lambda: Reshaped(lambda z: z.split(3, 1), 6),
    ),
    "batch last": (lambda: lambda pred, y: F.cross_entropy(pred.T, y), Y, lambda: Reshaped(torch.t, 8)),
    "masked": (lambda: masked, Y, Net),
}


@pytest.mark.parametrize("name", CASES)
def test_as_on_the_cpu_with_no_wait(name, device, waits):
    make_loss, y, make = CASES[name]
    here, there = ([dyn.TrackSamples(), dyn.WeightSamples(np.linspace(0, 2, 48))] for _ in range(2))
    on_cpu = learner_fit("cpu", here, data=(X, y), make=make, loss_func=make_loss())
    on_device = learner_fit(device, there, waits, data=(X, y), make=make, loss_func=make_loss())
    assert_alike(on_device, on_cpu)
    np.testing.assert_allclose(there[0].stats.loss, here[0].stats.loss, atol=1e-4)
    assert np.isfinite(there[0].stats.loss).all()
    assert on_device.late_waits == [] or name == "masked"  # That loss reads its target back itself


def in_batch(pred, y):
    """A contrastive loss whose targets number the rows."""
    return F.cross_entropy(pred @ pred.T, y)


def by_gathering(pred, y):
    return -(pred @ pred.T).log_softmax(1).gather(1, y[:, None]).mean()


def by_indexing(pred, y):
    return -(pred @ pred.T).log_softmax(1)[y, y].mean()


@pytest.mark.parametrize("loss_func", [in_batch, by_gathering, by_indexing])
def test_no_trial_indexes_out_of_range(loss_func, device):
    """The fixture in conftest.py fails if one does. On a real device, nothing more would run."""

    def numbered(batch):
        return batch[0], torch.arange(len(batch[0]), device=device)

    options = {"loss_func": loss_func, "after_batch": [ItemTransform(numbered)]}
    with pytest.raises(ValueError, match="per_sample"):
        learner_fit(device, [dyn.TrackSamples()], **options)
    weigh = dyn.WeightSamples(lambda stats: np.ones(stats.n))
    assert learner_fit(device, [weigh], **options).parameters.isfinite().all() and weigh.stats.seen.min() == 2
