import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai import losses as fl
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from support import fit, make_datasets_dls, make_learner, quiet
from torch import nn
from torch.utils.data import TensorDataset

from fastai_dynsample import PruneSamples, SamplePolicy, TrackSamples, UnreducedLoss

B, W = 6, torch.tensor([1.0, 3.0, 0.5, 2.0])


def batch(kind, seed):
    torch.manual_seed(seed)
    classes, mask = torch.randint(4, (B,)), torch.randint(4, (B, 5, 3))
    return {
        "class": (torch.randn(B, 4), classes),
        "soft": (torch.randn(B, 4), torch.rand(B, 4).softmax(1)),
        "mask": (torch.randn(B, 4, 5, 3), mask),
        "void": (torch.randn(B, 4, 5, 3), torch.where(torch.rand(B, 5, 3) < 0.4 * seed, 255, mask)),
        "tokens": (torch.randn(B, 5, 4), torch.where(torch.rand(B, 5) < 0.2 * seed, -100, mask[..., 0])),
        "multi": (torch.randn(B, 4), torch.randint(2, (B, 4)).float()),
        "prob": (torch.rand(B, 4), torch.randint(2, (B, 4)).float()),
        "value": (torch.randn(B, 1), torch.randn(B)),
        "values": (torch.randn(B, 3), torch.randn(B, 3)),
    }[kind]


class Combined:
    def __call__(self, pred, target):
        return fl.FocalLossFlat(axis=1)(pred, target) + fl.DiceLoss()(pred, target)


CASES = [
    ("class", fl.CrossEntropyLossFlat()),
    ("class", fl.CrossEntropyLossFlat(weight=W)),
    ("class", fl.CrossEntropyLossFlat(reduction="sum", weight=W)),
    ("class", fl.CrossEntropyLossFlat(label_smoothing=0.1, weight=W)),
    ("mask", fl.CrossEntropyLossFlat(axis=1)),
    ("void", fl.CrossEntropyLossFlat(axis=1, ignore_index=255)),
    ("void", fl.CrossEntropyLossFlat(axis=1, ignore_index=255, weight=W)),
    ("tokens", fl.CrossEntropyLossFlat()),
    ("class", fl.FocalLoss()),
    ("class", fl.FocalLossFlat(weight=W)),
    ("mask", fl.FocalLossFlat(axis=1)),
    ("multi", fl.BCEWithLogitsLossFlat()),
    ("multi", fl.BCEWithLogitsLossFlat(pos_weight=W)),
    ("prob", fl.BCELossFlat()),
    ("value", fl.MSELossFlat()),
    ("values", fl.L1LossFlat()),
    ("values", fl.BaseLoss(nn.HuberLoss, is_2d=False)),
    ("class", fl.LabelSmoothingCrossEntropy()),
    ("class", fl.LabelSmoothingCrossEntropy(weight=W)),
    ("class", fl.LabelSmoothingCrossEntropy(reduction="sum")),
    ("mask", fl.LabelSmoothingCrossEntropyFlat(axis=1)),
    ("mask", fl.DiceLoss()),
    ("mask", fl.DiceLoss(reduction="mean")),
    ("mask", Combined()),
    ("class", nn.CrossEntropyLoss(W)),
    ("soft", nn.CrossEntropyLoss(W)),
    ("void", nn.CrossEntropyLoss(ignore_index=255)),
    ("class", nn.NLLLoss(W)),
    ("class", nn.MultiMarginLoss()),
    ("multi", nn.BCEWithLogitsLoss()),
    ("prob", nn.BCELoss()),
    ("multi", nn.MultiLabelSoftMarginLoss()),
    ("values", nn.MSELoss(reduction="sum")),
    ("values", nn.SmoothL1Loss()),
    ("soft", nn.KLDivLoss(reduction="batchmean")),
    ("class", F.cross_entropy),
    ("values", F.mse_loss),
    ("values", F.l1_loss),
    ("void", partial(F.cross_entropy, ignore_index=255, weight=W)),
    ("multi", F.binary_cross_entropy_with_logits),
    ("class", lambda p, y: F.cross_entropy(p, y)),
    ("class", lambda p, y, **k: F.cross_entropy(p, y, W)),
    ("values", lambda p, y: (p - y).square().mean().sqrt()),
]


@pytest.mark.parametrize("kind, loss_func", CASES)
def test_equals_the_wrapped_loss_and_a_row_by_row_oracle(kind, loss_func):
    wrapped, reduction = UnreducedLoss(loss_func), getattr(loss_func, "reduction", None)
    for seed in range(2):  # The first batch chooses the route and has nothing ignored; the second takes the route
        pred, target = batch(kind, seed)
        got, want = (f(pred.requires_grad_(), target) for f in (wrapped, loss_func))
        assert torch.equal(got, want) and torch.equal(*(torch.autograd.grad(v, pred)[0] for v in (got, want)))
        oracle = torch.tensor([loss_func(pred[i : i + 1], target[i : i + 1]).item() for i in range(B)])
        assert type(wrapped.losses) is torch.Tensor and not wrapped.losses.requires_grad
        torch.testing.assert_close(wrapped.losses, oracle)
    assert getattr(loss_func, "reduction", None) == reduction


def test_class_weights_do_not_inflate_the_loss():
    loss_func = UnreducedLoss(nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])))
    assert loss_func(torch.zeros(2, 2), torch.tensor([0, 1])).item() == pytest.approx(math.log(2))


def test_an_unreducible_loss_costs_one_more_call_a_batch():
    class Counted(nn.MSELoss):
        def forward(self, pred, target):
            calls.append(None)
            return super().forward(pred, target)

    loss_func, calls = UnreducedLoss(Counted()), []
    loss_func(*batch("values", 0))
    calls.clear()
    loss_func(*batch("values", 1))
    assert len(calls) == 2


def test_it_forwards_and_pickles():
    inner = fl.CrossEntropyLossFlat(weight=W.clone())
    loss_func, (pred, target) = UnreducedLoss(inner), batch("class", 0)
    assert loss_func.y_int and torch.equal(loss_func.decodes(pred), pred.argmax(1))
    assert torch.equal(pickle.loads(pickle.dumps(loss_func))(pred, target), loss_func(pred, target))
    assert pickle.loads(pickle.dumps(loss_func)).losses is None
    loss_func.reduction = "sum"
    assert (
        inner.reduction == "sum"
        and loss_func.to(torch.float64) is loss_func
        and inner.func.weight.dtype == torch.float64
    )
    assert not hasattr(UnreducedLoss(F.mse_loss), "reduction") and not hasattr(UnreducedLoss(F.mse_loss), "activation")


def test_get_preds_with_loss_equals_the_unwrapped_run():
    a, b = (
        make_learner(make_datasets_dls(), f).get_preds(with_loss=True)
        for f in (fl.FocalLossFlat(), UnreducedLoss(fl.FocalLossFlat()))
    )
    assert all(torch.equal(u, v) for u, v in zip(a, b))


def triplet(emb, y):
    distance, same = torch.cdist(emb, emb), y[:, None] == y
    return F.relu((distance * same).amax(1) - (distance + 1e3 * same).amin(1) + 1).mean()


def pairs(emb, y, reduction="mean"):
    values = (torch.cdist(emb, emb) * (y[:, None] == y)).flatten()
    return values.mean() if reduction == "mean" else values


@pytest.mark.parametrize(
    "loss_func",
    [triplet, pairs, lambda p, y: p.std(0).mean(), lambda p, y: F.cross_entropy(p @ p.T, torch.arange(len(p)))],
)
def test_a_loss_with_no_per_sample_value_fails_at_the_first_batch(loss_func):
    learn = make_learner(loss_func=loss_func)
    with pytest.raises(ValueError, match="per_sample"):
        learn.fit(4, cbs=PruneSamples(lambda s: s.loss < 0.1, start=0.5))
    assert learn.train_iter == 0
    learn.fit(1)


def test_a_users_policy_needs_losses_only_if_it_reads_them():
    class Blind(SamplePolicy):
        def select(self, ctx):
            return ctx.labels > 0

    class Reads(SamplePolicy):
        def select(self, ctx):
            return ~(ctx.stats.loss < 0.1)

    assert len(fit(Blind(), learn=make_learner(loss_func=triplet)).rows(1)) == 48
    with pytest.raises(ValueError, match="per_sample"):
        fit(Reads(), 1, learn=make_learner(loss_func=triplet))


def test_per_sample():
    policy = TrackSamples()
    learn = make_learner(loss_func=UnreducedLoss(triplet, per_sample=lambda emb, y: y + 0.5))
    learn.fit(1, cbs=policy)
    assert policy.stats.loss.tolist() == (learn.dls.train_ds.tensors[1] + 0.5).tolist()
    with pytest.raises(ValueError, match=r"`per_sample` must give one loss a sample, shape \(6,\), got shape \(\)"):
        UnreducedLoss(F.mse_loss, per_sample=F.mse_loss)(*batch("values", 0))


def test_half_precision():
    policy = TrackSamples()
    with torch.autocast("cpu"):
        make_learner().fit(1, cbs=policy)
    assert policy.stats.loss.min() > 0 and policy.stats.confidence.max() < 1


def test_settings_are_set_on_the_wrapped_loss():
    loss_func = UnreducedLoss(fl.BCEWithLogitsLossFlat())
    loss_func.thresh = 0.9
    assert loss_func.decodes(torch.tensor([0.8, 0.95])).tolist() == [False, True]


def test_measuring_a_random_loss_does_not_change_the_run():
    def final_loss(cbs):
        learn = make_learner(loss_func=lambda p, y: F.cross_entropy(p + 0.01 * torch.randn_like(p), y))
        learn.fit(2, cbs=cbs)
        return learn.final_record[0]

    assert final_loss([TrackSamples()]) == final_loss([])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", ["one logit", "column of labels"])
def test_a_loss_that_squeezes_has_a_value_for_each_sample(kind, reduction):
    pred, y = torch.randn(6, 1 if kind == "one logit" else 3), torch.arange(6) % 2

    def each(pred, y, reduction="none"):
        if kind == "one logit":
            return F.binary_cross_entropy_with_logits(pred.squeeze(), y.float(), reduction=reduction)
        return F.cross_entropy(pred, y.squeeze(), reduction=reduction)

    y = y if kind == "one logit" else y[:, None]
    wrapper = UnreducedLoss(lambda pred, y: each(pred, y, reduction))
    for rows in slice(6), slice(2, 5):
        wrapper(pred[rows], y[rows])
        torch.testing.assert_close(wrapper.losses, each(pred, y)[rows])


@pytest.mark.parametrize("ignored", [-100, 1])
@pytest.mark.parametrize("shape, axis", [((), -1), ((5,), -1), ((5,), 1), ((64, 70), 1)])
def test_losses_that_come_with_the_scores_are_those_of_each_row_alone(shape, axis, ignored):
    """After the first batch, a plain cross-entropy is worked out along with the scores."""
    torch.manual_seed(0)
    logits, y = 5 * torch.randn(24, 4, *shape), torch.randint(4, (24, *shape))
    y[torch.rand(y.shape) < 0.2], y[3] = ignored, ignored
    model = nn.Linear(1, 1)
    model.forward = lambda x: x + 0 * model.bias
    loader = TfmdDL(TensorDataset(logits.movedim(1, axis), y), 8, num_workers=0)
    loss_func = fl.CrossEntropyLossFlat(axis=axis, ignore_index=ignored)
    quiet(Learner(DataLoaders(loader, loader, device="cpu"), model, loss_func)).fit(2, 0, cbs=(track := TrackSamples()))
    want = [F.cross_entropy(a[None], b[None], ignore_index=ignored).nan_to_num() for a, b in zip(logits, y)]
    torch.testing.assert_close(torch.tensor(track.stats.loss), torch.stack(want))
