"""Training sets cut to a long tail, with even test sets."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.callback.data import WeightedDL
from fastai.losses import LabelSmoothingCrossEntropy
from torch import Tensor

from fastai_dynsample import AdjustLogits, BalanceClasses, SkipNoisy

from .data import Data, fashion, long_tail
from .people import fine_tuned
from .public_data import banking, cifar, cifar_table
from .runs import Result, Run
from .training import gathering, learner, scores, train

MILD = "BalanceClasses(strength=0.25), AdjustLogits()"  # The strength was chosen on a validation split of Fashion-MNIST
METHODS: dict[str, Callable[[], list[Any]]] = {
    "plain": list,
    "WeightedDL": list,
    "BalanceClasses()": lambda: [BalanceClasses()],
    "BalanceClasses(start=0.7)": lambda: [BalanceClasses(start=0.7)],
    "AdjustLogits()": lambda: [AdjustLogits()],
    MILD: lambda: [BalanceClasses(strength=0.25), AdjustLogits()],
    "BalanceClasses(), SkipNoisy()": lambda: [BalanceClasses(), SkipNoisy()],
    "AdjustLogits(), SkipNoisy()": lambda: [AdjustLogits(), SkipNoisy()],
}
ADJUSTED = ["plain", "AdjustLogits()", "AdjustLogits(), SkipNoisy()"]
FEW = ["plain", "BalanceClasses()", *ADJUSTED[1:], MILD]
MOST = [method for method in METHODS if method != "BalanceClasses(), SkipNoisy()"]
TASKS: dict[str, tuple[Callable[[], Data], int, list[str]]] = {  # The data, its ratio and the methods to try
    "Banking77": (banking, 50, MOST),
    "Banking77, smoothed": (banking, 50, ADJUSTED),
    "CIFAR-10, ResNet-18": (partial(cifar, "clean", model="resnet18"), 50, MOST),
    "CIFAR-10, ResNet-18, smoothed": (partial(cifar, "clean", model="resnet18"), 50, ADJUSTED),
    "CIFAR-10, DINOv2": (partial(cifar, "clean"), 50, MOST),
    "CIFAR-10, DINOv2, smoothed": (partial(cifar, "clean"), 50, ADJUSTED),
    "Fashion-MNIST": (fashion, 100, list(METHODS)),
    "Fashion-MNIST, smoothed": (fashion, 100, FEW),
}
FINE_TUNES = {"CIFAR-10, fine_tune": FEW, "CIFAR-10, fine_tune, smoothed": ADJUSTED}


def loss_of(task: str) -> Any:
    return LabelSmoothingCrossEntropy(0.1) if task.endswith("smoothed") else None


def scored(method: str, labels: Tensor, probabilities: Tensor, y: Tensor) -> Result:
    """A plain model is also scored with its logits shifted afterwards, by the shares of the training `labels`."""
    afterwards = scores(probabilities / labels.bincount(), y)["balanced_accuracy"]
    return scores(probabilities, y) | ({"shifted_afterwards": afterwards} if method == "plain" else {})


def run(task: str, method: str, seed: int, quick: bool) -> Result:
    whole, ratio, _ = TASKS[task]
    data = long_tail(fashion(quick) if quick else whole(), seed, ratio)
    options: dict[str, Any] = {"loss_func": loss_of(task)}
    if method == "WeightedDL":
        options |= {"loader": gathering(WeightedDL), "wgts": 1 / np.bincount(data.y)[data.y]}
    learn = learner(data, seed, **options)
    return train(learn, 4 if quick else 12, METHODS[method](), score=partial(scored, method, data.y))


def fine_tune(task: str, method: str, seed: int) -> Result:
    table = cifar_table("reported")
    rows, labels = long_tail(Data((torch.arange(len(table)), torch.tensor(table.clean.to_numpy())), ()), seed, 50).train
    return scored(
        method, labels, *fine_tuned(table.iloc[rows.numpy()], "clean", seed, METHODS[method](), loss_of(task))
    )


def runs(quick: bool) -> Iterator[Run]:
    for seed in range(1 if quick else 3):
        for task in ["Fashion-MNIST"] if quick else TASKS:
            for method in ["plain", "WeightedDL", MILD] if quick else TASKS[task][2]:
                yield {"task": task, "method": method, "seed": seed}, partial(run, task, method, seed, quick)
        for task, methods in FINE_TUNES.items():
            for method in [] if quick else methods:
                yield {"task": task, "method": method, "seed": seed}, partial(fine_tune, task, method, seed)
