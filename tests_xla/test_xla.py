"""Real runs on torch-xla's CPU backend. `make test-xla` makes the environment."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_xla
from fastai.callback.all import Callback
from fastai.data.all import DataLoaders, TfmdDL
from fastai.optimizer import SGD
from manual import listings, shown_cells
from support import Net, make_learner, tensors
from torch.utils.data import DataLoader, TensorDataset
from torch_xla.debug import metrics

import fastai_dynsample as dyn

DATA = TensorDataset(*tensors(labels=(np.arange(2000) % 9 == 0) * 1))
EPOCHS = 6


def compiles():
    return (metrics.metric_data("CompileTime") or (0,))[0]


def shrinking():
    return dyn.PruneSamples(lambda stats: np.arange(stats.n) < 37 * stats.epochs)


def plain_loop(policies, **kwargs):
    """The number of compiles by the end of each epoch."""
    device = torch_xla.device()
    sampler = dyn.PlanSampler(DATA, 16, policies, n_epoch=EPOCHS, seed=0, **kwargs)
    model, counts = Net(2).to(device), []
    opt, before = torch.optim.SGD(model.parameters(), 0.2), F.cross_entropy(Net(2)(DATA.tensors[0]), DATA.tensors[1])
    for _ in range(EPOCHS):
        for idx, x, y in DataLoader(dyn.IndexedDataset(DATA), batch_sampler=sampler):
            pred, y = model(x.to(device)), y.to(device)
            losses = F.cross_entropy(pred, y, reduction="none")
            (losses * sampler.weights(idx).to(device)).mean().backward()
            opt.step(), opt.zero_grad(), sampler.update(idx, losses, pred=pred, yb=y)
            torch_xla.sync()
        counts.append(compiles())
    assert F.cross_entropy(model.cpu()(DATA.tensors[0]), DATA.tensors[1]) < before
    return counts


@pytest.mark.parametrize("rank", [0, 7])
def test_one_of_eight_cores(rank):
    counts = plain_loop([dyn.BalanceClasses("under")], rank=rank, world_size=8, fixed_shape=True)
    assert counts[1] == counts[-1] > 0


def test_compiles_stop_only_with_a_fixed_shape():
    fixed, free = (
        plain_loop([dyn.BalanceClasses("under"), dyn.SkipEasy(), shrinking()], fixed_shape=f) for f in (True, False)
    )
    assert fixed[1] == fixed[-1] and free[1] < free[-1]


class Sync(Callback):
    order = 100

    def __init__(self):
        self.counts = []

    def after_batch(self):
        torch_xla.sync()

    def after_epoch(self):
        self.counts.append(compiles())


def xla_learner(train):
    dls = DataLoaders(train, TfmdDL(TensorDataset(*DATA[:32]), 16, num_workers=0))
    dls._device = torch_xla.device()
    learn = make_learner(dls, torch.nn.CrossEntropyLoss(), out=2, opt_func=SGD)
    learn.model.to(dls.device)  # Before the optimizer is made, since on XLA a move replaces the parameters
    return learn


def test_a_sampler_under_a_learner():
    sampler = dyn.PlanSampler(DATA, 16, [dyn.BalanceClasses("under")], rank=3, world_size=8, seed=0, fixed_shape=True)
    learn = xla_learner(DataLoader(DATA, batch_sampler=sampler))
    learn.fit(EPOCHS, 0.2, cbs=(sync := Sync()))
    assert next(learn.model.parameters()).is_xla and sync.counts[1] == sync.counts[-1]
    assert sampler.stats.epochs == EPOCHS and learn.recorder.values[-1][0] < learn.recorder.values[0][0]


def test_callbacks_under_a_learner():
    learn = xla_learner(TfmdDL(DATA, 16, shuffle=True, drop_last=True, num_workers=0))
    learn.fit(EPOCHS, 0.2, cbs=[dyn.BalanceClasses("under"), easy := dyn.SkipEasy(), shrinking(), sync := Sync()])
    assert next(learn.model.parameters()).is_xla and sync.counts[1] == sync.counts[-1]
    assert learn.recorder.values[-1][1] < 0.5
    assert np.isfinite(easy.stats.margin[easy.stats.seen > 0]).all()


def test_the_manuals_recipe_trains_on_all_the_data_of_one_chip():
    (recipe,) = listings("adapters/loop/plan_loader")
    exec(recipe, scope := {"PlanLoader": dyn.PlanLoader, "ds": DATA, "policies": [dyn.TrackSamples()]})
    loader = scope["loader"]
    for idx, x, _ in loader:
        loader.update(idx.to(x.device), x[:, 0] * loader.weights(idx).sign())
        torch_xla.sync()
    assert loader.stats.loss.tolist() == list(range(len(DATA)))


def test_the_how_tos_loop_learns():
    exec("\n".join([*shown_cells("howto/several_devices"), listings("howto/several_devices")[1]]), scope := {})
    model, (x, y) = scope["model"].cpu(), scope["train"].tensors
    assert (model(x).argmax(1) == y).float().mean() > 0.8
