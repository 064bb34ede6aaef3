"""Where the input says nothing, the outputs are the prior, whatever else the loss does to the odds."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai import losses
from fastai.data.all import DataLoaders, TfmdDL
from fastai.learner import Learner
from support import quiet
from torch import nn
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

Y = torch.tensor(np.repeat([0, 1, 2], [80, 16, 4]))
TAGS = torch.stack([torch.arange(100) % step == 0 for step in (2, 5, 20)], 1).float()
WEIGHT, PRIOR = torch.tensor([1.0, 3, 9]), {0: 0.2, 1: 0.3, 2: 0.5}


class Blank(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = nn.Parameter(torch.as_tensor(logits).float())

    def forward(self, x):
        return self.logits.expand(len(x), -1) + 0


def gradient_at(logits, y, loss_func, *policies):
    """It is 0 at the logits that the model would learn."""
    data, model, grads = TensorDataset(torch.zeros(len(y)), y), Blank(logits), []
    model.logits.register_hook(grads.append)
    dls = DataLoaders(*(TfmdDL(data, 1000, num_workers=0) for _ in range(2)), device="cpu")
    quiet(Learner(dls, model, loss_func)).fit(1, 0, cbs=policies)
    return float(grads[0].abs().max())


def smoothed_by_hand(pred, y):
    return -((0.8 * F.one_hot(y, 3) + 0.2 / 3) * pred.log_softmax(1)).sum(1).mean()


SOFTMAX = {
    "weights": (losses.CrossEntropyLossFlat(weight=WEIGHT), 0),
    "own weights": (lambda pred, y: (F.cross_entropy(pred, y, reduction="none") * WEIGHT[y]).mean(), 0),
    "clamped": (lambda pred, y: F.nll_loss(pred.softmax(1).clamp(min=1e-7).log(), y, WEIGHT), 0),
    "wrapped": (dyn.UnreducedLoss(partial(F.cross_entropy, weight=WEIGHT)), 0),
    "smoothing": (losses.LabelSmoothingCrossEntropy(0.2), 0.2),
    "own smoothing": (smoothed_by_hand, 0.2),
}


@pytest.mark.parametrize("name", SOFTMAX)
@pytest.mark.parametrize("prior", ["even", "natural", PRIOR])
@pytest.mark.parametrize("others", [list, lambda: [dyn.BalanceClasses("over", ratio=4), dyn.WeightSamples(1 + Y)]])
def test_classes(name, prior, others):
    loss_func, smoothing = SOFTMAX[name]
    shares = np.array(list(PRIOR.values()) if prior is PRIOR else [1 / 3] * 3 if prior == "even" else [0.8, 0.16, 0.04])
    logits = np.log((1 - smoothing) * shares + smoothing / 3)
    assert gradient_at(logits, Y, loss_func, dyn.AdjustLogits(prior), *others()) < 1e-5
    assert gradient_at(logits + [0, 0, 0.3], Y, loss_func, dyn.AdjustLogits(prior), *others()) > 1e-3


@pytest.mark.parametrize("y", [Y, F.one_hot(Y).float()])
def test_class_weights_with_smoothing(y):
    assert gradient_at([0, 0, 0], y, nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2), dyn.AdjustLogits()) < 1e-5


def test_more_classes_than_are_tried_at_once():
    y, weight = torch.cat([torch.arange(300), torch.arange(600) % 40]), torch.linspace(1, 5, 300)
    assert gradient_at(np.zeros(300), y, lambda pred, y: F.cross_entropy(pred, y, weight), dyn.AdjustLogits()) < 1e-6


@pytest.mark.parametrize("loss_func", [
    losses.BCEWithLogitsLossFlat(pos_weight=WEIGHT),
    lambda pred, y: F.binary_cross_entropy_with_logits(pred, y, pos_weight=WEIGHT),
    lambda pred, y: F.binary_cross_entropy_with_logits(pred, 0.9 * y + 0.05),
])  # fmt: skip
def test_tags(loss_func):
    assert gradient_at([0, 0, 0], TAGS, loss_func, dyn.AdjustLogits(strength=1)) < 1e-5


def test_tags_go_half_way_by_default_but_all_the_way_to_a_prior_that_is_given():
    loss_func = losses.BCEWithLogitsLossFlat()
    assert gradient_at(TAGS.mean(0).logit() / 2, TAGS, loss_func, dyn.AdjustLogits()) < 1e-5
    assert gradient_at(torch.tensor([0.2, 0.3, 0.5]).logit(), TAGS, loss_func, dyn.AdjustLogits(PRIOR)) < 1e-5


def test_one_logit_with_a_pos_weight():
    loss_func = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([7.0]))
    assert gradient_at([0], TAGS[:, 2:], loss_func, dyn.AdjustLogits()) < 1e-5


def second_shift(each_loss, shown):
    loader, generator = (
        dyn.PlanLoader(TensorDataset(Y, Y), 50, dyn.AdjustLogits(), seed=0),
        torch.Generator().manual_seed(0),
    )
    for idx, _, y in loader:
        shifted = loader.adjust(pred := torch.randn(50, 3, generator=generator), each_loss if shown else None)
        loader.loss(idx, each_loss(shifted, y), pred=pred, yb=y)
    return (shifted - pred)[0].softmax(0)


@pytest.mark.parametrize("shown", [True, False])
def test_a_plain_loop_finds_its_label_smoothing(shown):
    shift = second_shift(partial(F.cross_entropy, reduction="none", label_smoothing=0.3), shown)
    torch.testing.assert_close(shift, 0.7 * torch.tensor([0.8, 0.16, 0.04]) + 0.1)


def test_a_plain_loop_with_class_weights_must_show_its_loss():
    each_loss = nn.CrossEntropyLoss(WEIGHT, reduction="none")
    with pytest.raises(ValueError, match=r"adjust\(pred, loss_func\)"):
        second_shift(each_loss, shown=False)
    torch.testing.assert_close(second_shift(each_loss, shown=True), torch.tensor([80, 48, 36]) / 164)


RARE = (torch.arange(500) < 10).long()


def rare_loop(each_loss, seed, reports_late=False, scale=1.0, **options):
    """The last shift of class 1. No call is given the targets, and most batches lack that class."""
    loader = dyn.PlanLoader(TensorDataset(RARE, RARE), 25, dyn.AdjustLogits(**options), n_epoch=2, seed=seed)
    for _ in range(2):
        for idx, _, y in loader:
            shifted = loader.adjust(pred := scale * torch.randn(25, 2, requires_grad=True))
            losses = each_loss(shifted, y)
            (losses.mean() if reports_late else loader.loss(idx, losses)).backward()
            if reports_late:
                loader.update(idx, losses)
    return float((shifted - pred).detach()[0].diff())


@pytest.mark.parametrize("seed, start", [(0, 0), (1, 0), (2, 0.5), (3, 0.5)])
def test_a_plain_loop_finds_the_class_weights_of_torchs_loss_or_refuses_those_that_it_cannot_read(seed, start):
    torchs = nn.CrossEntropyLoss(weight := torch.tensor([1.0, 49]), reduction="none")
    assert rare_loop(torchs, seed, start=start) == pytest.approx(0, abs=1e-4)
    for each_loss, late in (torchs, True), (lambda z, y: F.cross_entropy(z, y, reduction="none") * weight[y], False):
        with pytest.raises(ValueError, match="have class weights"):
            rare_loop(each_loss, seed, late, start=start)


def test_smoothing_is_not_taken_for_class_weights_when_all_logits_are_alike():
    shift = rare_loop(nn.CrossEntropyLoss(reduction="none", label_smoothing=0.2), 0, scale=0.0)
    assert shift == pytest.approx(np.log(0.116 / 0.884), abs=1e-3)
