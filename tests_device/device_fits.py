"""Fits on a given device, under each adapter, that note the waits in each step."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from support import Net, quiet, tensors
from torch.utils.data import DataLoader, TensorDataset

import fastai_dynsample as dyn

ADAPTERS = ("Learner", "PlanLoader", "PlanSampler", "PlanSampler, idx on the device")
LR = 0.1


@dataclass
class Fit:
    model: torch.nn.Module
    waits: list
    batches: list = field(default_factory=list)
    marks: list = field(default_factory=list)  # Each step's epoch, and the count of waits when its loss was known

    def note(self, epoch, idx):
        self.batches.append(idx.tolist()), self.marks.append((epoch, len(self.waits)))

    @property
    def late_waits(self):
        """Those from one step of an epoch to the next, after the fit's first step."""
        pairs = list(zip(self.marks, self.marks[1:]))
        assert any(a == b for (a, _), (b, _) in pairs)
        return [wait for (a, start), (b, end) in pairs if a == b for wait in self.waits[start:end]]

    @property
    def parameters(self):
        return torch.cat([p.detach().cpu().flatten() for p in self.model.parameters()])


def new_model(device, make=Net):
    set_seed(1)
    return make().to(device)


def learner_fit(device, cbs, waits=(), *, data=None, make=Net, loss_func=None, bs=8, epochs=2, **loader):
    fit = Fit(new_model(device, make), waits)
    data = TensorDataset(*(data or tensors(48)))
    dls = DataLoaders(TfmdDL(data, bs, shuffle=True, num_workers=0, **loader), TfmdDL([], num_workers=0), device=device)
    learn = quiet(Learner(dls, fit.model, loss_func or CrossEntropyLossFlat(), SGD))
    note = Callback(after_batch=lambda cb: fit.note(cb.epoch, cb.learn.sample_idx))
    is_stock = not any(isinstance(cb, dyn.SamplePolicy) for cb in cbs)
    learn.fit(epochs, LR, cbs=cbs if is_stock else [*cbs, note])
    return fit


def loop_fit(adapter, device, policies, waits=(), *, epochs=2, **loader):
    fit, data = Fit(new_model(device), waits), TensorDataset(*tensors(48))
    if adapter == "PlanLoader":
        batches = planner = dyn.PlanLoader(data, 8, policies, n_epoch=epochs, seed=0, device=device, **loader)
    else:
        planner = dyn.PlanSampler(data, 8, policies, n_epoch=epochs, seed=0)
        batches = DataLoader(dyn.IndexedDataset(data), batch_sampler=planner, **loader)
    opt = torch.optim.SGD(fit.model.parameters(), LR, foreach=False)
    for epoch in range(epochs):
        for step, (on_host, x, y) in enumerate(batches, 1):
            idx, x, y, steps = (
                on_host.to(device if "idx" in adapter else "cpu"),
                x.to(device),
                y.to(device),
                len(batches),
            )
            pred = fit.model(x)
            (F.cross_entropy(planner.adjust(pred), y, reduction="none") * planner.weights(idx)).mean().backward()
            opt.step(), opt.zero_grad()
            planner.update(idx, F.cross_entropy(pred, y, reduction="none"), pred=pred, yb=y)
            fit.note(epoch if step < steps else -1 - epoch, on_host)  # The last `update` ends the epoch
    return fit


def any_fit(adapter, device, policies, waits=()):
    return learner_fit(device, policies, waits) if adapter == "Learner" else loop_fit(adapter, device, policies, waits)


def assert_alike(fit, other, atol=1e-4):
    assert fit.batches == other.batches
    torch.testing.assert_close(fit.parameters, other.parameters, rtol=0, atol=atol)
