"""One fit, written once for each adapter. All take SGD steps in double precision, so they can be compared."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, CancelFitException
from fastai.data.all import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.optimizer import SGD
from support import Net, quiet, tensors
from torch.utils.data import DataLoader, TensorDataset

import fastai_dynsample as dyn

PLAIN_LOOPS, TRAINERS = ("PlanLoader", "PlanSampler"), ("Lightning", "Trainer")
ADAPTERS = ("Learner", *PLAIN_LOOPS, *TRAINERS)
DATA = TensorDataset(*tensors())
LR = 0.3


class DoubleNet(Net):
    def forward(self, x):
        return super().forward(x.double())


def new_model():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return DoubleNet().double()


def each_loss(pred, y):
    return F.cross_entropy(pred.float(), y, reduction="none")


def mean_loss(pred, y):
    return F.cross_entropy(pred, y).float()  # fastai's Recorder takes no double


@dataclass
class Fit:
    model: torch.nn.Module
    epochs: list = field(default_factory=list)  # Each one's batches
    lengths: list = field(default_factory=list)  # What `len` said at each batch of each epoch

    def note(self, idx, x, length, is_first):
        assert idx.tolist() == x[:, 0].long().tolist()
        if is_first:
            self.epochs.append([]), self.lengths.append(set())
        self.epochs[-1].append(idx.tolist()), self.lengths[-1].add(length)

    def rows(self, epoch):
        return np.concatenate(self.epochs[epoch])

    @property
    def parameters(self):
        return torch.cat([p.detach().flatten() for p in self.model.parameters()])


def plain_loop(adapter, policies, data=DATA, bs=8, n_epoch=4, seed=None, shuffle=True, drop_last=False, **loader):
    """The object that takes `update`, and the one to iterate."""
    options = {"n_epoch": n_epoch, "seed": seed, "shuffle": shuffle, "drop_last": drop_last}
    if adapter == "PlanLoader":
        return (dyn.PlanLoader(data, bs, policies, **options, **loader),) * 2
    sampler = dyn.PlanSampler(data, bs, policies, **options)
    return sampler, DataLoader(dyn.IndexedDataset(data), batch_sampler=sampler, **loader)


def take_step(model, planner, idx, x, y, measure=each_loss):
    pred = model(x)
    (F.cross_entropy(planner.adjust(pred), y, reduction="none") * planner.weights(idx)).mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LR * parameter.grad
            parameter.grad = None
    planner.update(idx, measure(pred, y), pred=pred, yb=y)


def train(adapter, policies, epochs=4, *, model=None, start=0, stop=None, measure=each_loss, each_step=None, **options):
    """Epochs `start` to `stop` of a fit of `epochs`. `each_step(epoch)` is called after each batch."""
    fit, each_step = Fit(model or new_model()), each_step or (lambda epoch: None)
    if adapter == "Learner":
        return _with_a_learner(fit, policies, epochs, start, stop, measure, each_step, **options)
    if adapter in TRAINERS:
        assert not start  # They go on only from their own checkpoints
        import trainers  # Here, since it takes seconds

        return trainers.FITS[adapter](fit, policies, epochs, stop, measure, each_step, **options)
    planner, loader = plain_loop(adapter, policies, n_epoch=epochs, **options)
    for epoch in range(start, stop or epochs):
        for step, (idx, x, y) in enumerate(loader):
            fit.note(idx, x, len(loader), step == 0)
            take_step(fit.model, planner, idx, x, y, measure)
            each_step(epoch)
    return fit


def _with_a_learner(fit, policies, epochs, start, stop, measure, each_step, data=DATA, bs=8, shuffle=True, **loader):
    class Watch(Callback):
        run_valid = False

        def before_epoch(self):
            if self.epoch == stop:
                raise CancelFitException

        def before_batch(self):
            fit.note(self.learn.sample_idx, self.x, len(self.learn.dl), self.iter == 0)

        def after_batch(self):
            each_step(self.epoch)

    train_dl = TfmdDL(data, bs, shuffle=shuffle, **{"num_workers": 0, **loader})
    dls = DataLoaders(train_dl, TfmdDL(TensorDataset(*tensors(4)), num_workers=0), device="cpu")
    learn = quiet(Learner(dls, fit.model, dyn.UnreducedLoss(mean_loss, measure), SGD))
    learn.fit(epochs, LR, start_epoch=start, cbs=[*policies, Watch()])
    return fit
