import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import CutMix, GradientAccumulation, MixUp
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat
from fastai.optimizer import SGD
from support import N, Net, fit, make_dls, make_learner, parameters, quiet
from torch import nn
from torch.utils import data as tud

from fastai_dynsample import BatchByBin, TrackSamples, UnreducedLoss, WeightSamples

LOSSES = {
    "plain": CrossEntropyLossFlat,
    "class_weights": lambda: CrossEntropyLossFlat(weight=torch.tensor([1.0, 3.0, 0.5])),
    "bce": BCEWithLogitsLossFlat,
}


def train_images(loss, extra, policies, wrap=lambda f: f, loader=TfmdDL):
    set_seed(0)
    y = torch.arange(44) % 3
    data = tud.TensorDataset(torch.randn(44, 1, 6, 6), F.one_hot(y).float() if loss == "bce" else y)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 3)
    )
    dls = DataLoaders(loader(data, 8, shuffle=True, num_workers=0), loader(data, 8, num_workers=0))
    learn = quiet(Learner(dls, model, loss_func=wrap(LOSSES[loss]())))
    learn.fit_one_cycle(3, cbs=[*extra(), *policies])
    return parameters(learn)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("extra", [list, lambda: [MixUp()], lambda: [CutMix()], lambda: [GradientAccumulation(24)]])
def test_bit_identical_to_stock(loss, extra):
    stock = train_images(loss, extra, [])
    assert torch.equal(stock, train_images(loss, extra, [TrackSamples()]))
    assert torch.equal(stock, train_images(loss, extra, [WeightSamples(np.ones(44))]))
    assert torch.equal(stock, train_images(loss, extra, [TrackSamples()], wrap=UnreducedLoss))
    assert not torch.equal(stock, train_images(loss, extra, [WeightSamples(np.linspace(0, 2, 44))]))


def test_bit_identical_on_a_torch_loader():
    assert torch.equal(*(train_images("plain", list, p, loader=tud.DataLoader) for p in ([], [TrackSamples()])))


@pytest.mark.parametrize("extra", [list, lambda: [GradientAccumulation(16)]])
def test_weights_multiply_and_match_an_explicitly_weighted_loss(extra):
    a, b = np.random.default_rng(0).uniform(0, 2, (2, N))
    ours = make_learner(opt_func=SGD)
    ours.fit(2, cbs=[WeightSamples(a), WeightSamples(lambda stats: b), *extra()])

    def explicit(pred, y):
        return (F.cross_entropy(pred, y, reduction="none") * torch.tensor(a * b).float()[oracle.x[:, 0].long()]).mean()

    oracle = make_learner(loss_func=explicit, opt_func=SGD)
    oracle.fit(2, cbs=extra())
    torch.testing.assert_close(parameters(ours), parameters(oracle))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_padding_neither_trains_nor_dilutes(reduction):
    def run(last):
        learn, policy = (
            make_learner(make_dls(30, shuffle=False), nn.CrossEntropyLoss(reduction=reduction), opt_func=SGD),
            BatchByBin(sizes=[11, 19], last=last),
        )
        spy = fit(policy, learn=learn)
        assert (policy.stats.seen == 2).all()
        return parameters(learn), spy.sizes(0)

    (padded, sizes), (kept, _) = run("pad"), run("keep")
    assert sizes == [8] * 5
    torch.testing.assert_close(padded, kept)


class TwoHeads(Net):
    def __init__(self, time_first=False):
        super().__init__()
        self.time_first = time_first

    def forward(self, x):
        out = super().forward(x)
        return {"main": out, "aux": (out.T if self.time_first else out * 2,)}


def test_every_output_is_weighted_on_its_own_axis():
    learn = make_learner(loss_func=lambda out, y: F.cross_entropy(out["main"], y) + out["aux"][0].mul_(2).mean(), wd=0)
    learn.model = TwoHeads()
    before = parameters(learn)
    learn.fit(1, cbs=WeightSamples(np.zeros(N)))
    assert torch.equal(before, parameters(learn))
    learn.model.time_first = True
    learn.fit(1, cbs=WeightSamples(np.zeros(N)))
    assert torch.equal(before, parameters(learn))


def test_a_function_of_the_loss_gives_unmeasured_samples_weight_one():
    a, b = make_learner(), make_learner()
    a.fit(1, cbs=WeightSamples(lambda s: s.loss))
    b.fit(1)
    assert torch.equal(parameters(a), parameters(b))


@pytest.mark.parametrize(
    "weights",
    [
        np.full(N, np.nan),
        -np.ones(N),
        np.full(N, np.inf),
        np.ones(N - 1),
        np.ones((N, 2)),
        ["a"] * N,
        2.0,
        lambda s: -s.loss,
        lambda s: s.loss[1:],
        lambda s: s.loss * np.nan,
    ],
)
def test_bad_weights_fail_by_the_first_batch(weights):
    learn = make_learner()
    with pytest.raises((ValueError, TypeError), match="`weights`"):
        learn.fit(2, cbs=WeightSamples(weights, start=0.5))
    assert learn.train_iter == 0
