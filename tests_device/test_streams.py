"""A stream trains on a second device as on the CPU, and waits for it only at a window's edge."""

import numpy as np
import torch
import torch.nn.functional as F
from device_fits import Fit, assert_alike, new_model
from support import tensors

import fastai_dynsample as dyn


def fit_on(device, waits=()):
    rows, fit = list(zip(*tensors())), Fit(new_model(device), waits)
    stream = dyn.Stream({"a": rows[:48], "b": rows[48:]}, key=lambda row: int(row[0][0]), window=48)
    loader = dyn.PlanLoader(stream, 8, [dyn.SkipEasy(), dyn.AdjustLogits()], n_epoch=2, seed=0, device=device)
    opt = torch.optim.SGD(fit.model.parameters(), 0.1, foreach=False)
    for epoch in range(2):
        for step, (idx, x, y) in enumerate(loader):
            pred = fit.model(x)
            loader.loss(idx, F.cross_entropy(loader.adjust(pred), y, reduction="none"), pred=pred, yb=y).backward()
            opt.step(), opt.zero_grad()
            fit.note(0 if not epoch and step < 6 else 1 + len(fit.marks), idx)  # The first window
    return fit, loader.stats


def test_as_on_the_cpu(device, waits):
    (here, stats), (there, on_device) = fit_on("cpu"), fit_on(device, waits)
    assert_alike(there, here)
    np.testing.assert_allclose(on_device.loss, stats.loss, atol=1e-4)
    assert there.late_waits == []
