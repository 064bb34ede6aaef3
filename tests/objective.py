"""Random combinations of policies and losses, and the gradient that an epoch of each must add up to.

The formula knows only the samples of each batch. It calls neither the package nor a loss of torch's.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, CancelStepException, CancelValidException
from fastai.data.all import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from support import quiet
from torch import nn
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

K, BS = 3, 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, K, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return x @ self.weight


class Loaded:
    """A dataset that shows its labels only by loading them."""

    def __init__(self, x, y):
        self.items = list(zip(x, y))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        return self.items[i]


@dataclass
class Case:
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.n = n = int(rng.integers(50, 70))
        self.has_tokens, self.sums = rng.random() < 0.4, rng.random() < 0.15
        self.class_weights = torch.tensor(rng.uniform(0.2, 5, K)).float() if rng.random() < 0.6 else None
        self.smoothing, self.ignored = float(rng.choice([0, 0.2])), int(rng.choice([-100, -1, 255]))
        self.form = rng.choice(["flat", "partial", "function", "by hand"])
        self.arrangement = rng.choice(["bins", "padded bins", "length", "tokens", "groups", "cycle", "own", "none"])
        self.draw = rng.choice(["prune", "size", "balance"] if self.arrangement != "cycle" else ["prune", "size"])
        self.weights = (rng.random(n) > 0.2) * rng.uniform(0.5, 2, n) if rng.random() < 0.6 else None
        self.adjusts = not self.has_tokens and rng.random() < 0.4
        self.is_stored = not self.has_tokens or rng.random() < 0.5 or self.draw == "balance"
        self.classes = np.sort(np.r_[np.arange(3 * K) % K, rng.choice(K, n - 3 * K, p=[0.6, 0.3, 0.1])])
        self.lengths = np.minimum(1 + 2 * self.classes + rng.integers(0, 2, n), 5)
        self.groups = np.cumsum(rng.random(n) < 0.3) * n + np.arange(n) // 5
        self.x = torch.tensor(rng.normal(size=(n, 5, 4) if self.has_tokens else (n, 4))).float()
        self.y = torch.tensor(self.classes)
        if self.has_tokens:
            labels = np.where(rng.random((n, 5)) < 0.7, self.classes[:, None], rng.integers(K, size=(n, 5)))
            self.y = torch.tensor(np.where(np.arange(5) < self.lengths[:, None], labels, self.ignored))

    def loss_func(self):
        reduction = "sum" if self.sums else "mean"
        options = {"weight": self.class_weights, "ignore_index": self.ignored, "label_smoothing": self.smoothing}

        def function(pred, y):
            return F.cross_entropy(pred.flatten(0, -2), y.flatten(), reduction=reduction, **options)

        def by_hand(pred, y):
            total = F.cross_entropy(pred.flatten(0, -2), y.flatten(), reduction="none", **options).sum()
            labels = y[y != self.ignored]
            return total / (
                1 if self.sums else len(labels) if options["weight"] is None else options["weight"][labels].sum()
            )

        if self.form == "flat":
            return CrossEntropyLossFlat(reduction=reduction, **options)
        if self.form == "partial" and not self.has_tokens:
            return partial(F.cross_entropy, reduction=reduction, **options)
        return by_hand if self.form == "by hand" else function

    def policies(self):
        classes, n = self.classes, self.n

        class Own(dyn.SamplePolicy):
            uses_losses = False

            def arrange(self, idx, ctx):
                return np.split(idx := np.sort(idx), [at for at in np.cumsum([2, 5, 3] * n) if at < len(idx)])

        arranging = {
            "bins": lambda: [dyn.BatchByBin(classes)],
            "padded bins": lambda: [dyn.BatchByBin(classes, last="pad")],
            "length": lambda: [dyn.BatchByLength(self.lengths)],
            "tokens": lambda: [dyn.BatchByLength(self.lengths, max_tokens=14)],
            "groups": lambda: [dyn.KeepTogether(self.groups)],
            "cycle": lambda: [dyn.CycleClasses(2, 2, labels=classes)],
            "own": lambda: [Own()],
            "none": list,
        }
        (prune := dyn.PruneSamples()).drop(range(n - 49))  # That leaves one row for the last step
        under = dyn.BalanceClasses("under", ratio=3, labels=classes)
        drawing = {"prune": prune, "size": dyn.EpochSize(41), "balance": under}[self.draw]
        weighing = [] if self.weights is None else [dyn.WeightSamples(self.weights)]
        return [drawing, *arranging[self.arrangement](), *weighing, *[dyn.AdjustLogits()] * self.adjusts]

    def measured(self, on_ranks=False):
        """One epoch under a Learner that takes no step. Gives the summed gradient, the batches and the visits."""
        model, batches, grads = Net(), [], []

        class Watch(Callback):
            def before_step(self):
                batches.append(self.learn.sample_idx.tolist())
                grads.append(model.weight.grad.clone())
                model.zero_grad()
                raise CancelStepException

            def before_validate(self):
                raise CancelValidException

        data = (TensorDataset if self.is_stored else Loaded)(self.x, self.y)
        dls = DataLoaders(*(TfmdDL(data, BS, shuffle=s, num_workers=0) for s in (True, False)), device="cpu")
        learn, policies = quiet(Learner(dls, model, self.loss_func())), self.policies()
        policies[0].seed = self.seed
        with learn.distrib_ctx(sync_bn=False) if on_ranks else nullcontext():
            learn.fit(1, cbs=[*policies, Watch()])
        return {"gradient": sum(grads), "batches": batches, "seen": policies[0].stats.seen}

    def expected(self, of_ranks):
        model, seen = Net(), torch.tensor(of_ranks[0]["seen"])
        weights = torch.ones(self.n) if self.weights is None else torch.tensor(self.weights).float()
        by_class = torch.ones(K) if self.class_weights is None else self.class_weights
        logits, counted = model(self.x), self.y != self.ignored
        hot = F.one_hot(self.y * counted, K) * counted[..., None]
        if self.adjusts:
            shares = (seen * weights) @ hot.float() / (seen * weights).sum()
            taught = by_class * ((1 - self.smoothing) * shares + self.smoothing / K)
            logits = logits + (taught / taught.sum()).where(taught > 0, 0.5 / seen.sum()).log()
        targets = by_class * ((1 - self.smoothing) * hot + self.smoothing / K * counted[..., None])
        sums = -weights * (targets * logits.log_softmax(-1)).reshape(self.n, -1).sum(1)
        parts = (hot * by_class).reshape(self.n, -1).sum(1)
        steps = list(zip(*(rank["batches"] for rank in of_ranks)))
        if self.sums:
            total = seen.float() @ sums / len(of_ranks)
        elif self.arrangement != "none":  # Every step divides by what the average one holds
            typical = seen.float() @ parts / seen.sum() if self.is_stored else parts.mean()
            total = len(steps) * (seen.float() @ sums) / (seen.sum() * typical)
        else:  # As in plain training, each rank takes its own mean. These draws repeat a sample only as padding
            total, trained = 0, set()
            for step in steps:
                real = [list(set(batch) - trained) for batch in step]
                trained.update(*step)
                total += sum(len(rows) * sums[rows].sum() / parts[rows].sum() for rows in real if rows) / sum(
                    map(len, real)
                )
        return torch.autograd.grad(total, model.weight)[0]
