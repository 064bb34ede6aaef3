"""Rare positives: true probabilities after under-sampling, and rare tags."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.losses import BCEWithLogitsLossFlat
from sklearn.metrics import average_precision_score, f1_score, log_loss
from torch import Tensor

from fastai_dynsample import AdjustLogits, BalanceClasses

from .data import Data, fashion, flights
from .public_data import emotions
from .runs import Result, Run
from .training import head, learner, small_cnn, train

RATE, SHIRT = 0.02, 6
UNDER = "BalanceClasses('under', ratio=3)"
POSITIVES: dict[str, Callable[[], list[Any]]] = {
    "all rows": list,
    "all rows, 1 epoch": list,  # About as many samples as the under-sampled fits
    UNDER: lambda: [BalanceClasses("under", ratio=3)],
    f"{UNDER}, corrected afterwards": lambda: [BalanceClasses("under", ratio=3)],
    f"{UNDER}, AdjustLogits('natural')": lambda: [BalanceClasses("under", ratio=3), AdjustLogits("natural")],
}


def shirts(seed: int) -> tuple[Data, Any]:
    """Shirts against the rest of Fashion-MNIST, cut to 2%. The test set is whole, with weights that make them 2%."""
    whole = fashion()
    (x, y), (test_x, test_y) = ((x, (y == SHIRT).long()) for x, y in (whole.train, whole.test))
    positives = np.random.default_rng(seed).permutation(np.flatnonzero(y))
    kept = round(RATE / (1 - RATE) * (len(y) - len(positives)))
    data = Data((x, y), (test_x, test_y)).rows(np.setdiff1d(np.arange(len(y)), positives[kept:]))
    return data, (np.array([1 - RATE, RATE]) / np.bincount(test_y))[test_y]


def calibration(weights: Any, probabilities: Tensor, y: Tensor) -> Result:
    predicted, rate = probabilities[:, 1].double().numpy(), np.average(y, weights=weights)
    return {
        "true_rate": 100 * rate,
        "predicted_rate": 100 * np.average(predicted, weights=weights),
        "log_loss": log_loss(y, predicted, sample_weight=weights),
        "constant_log_loss": log_loss(y, np.full(len(y), rate), sample_weight=weights),
        "average_precision": average_precision_score(y, predicted, sample_weight=weights),
    }


def positives(task: str, method: str, seed: int) -> Result:
    data, weights = shirts(seed) if task == "shirts" else (flights("very_late"), None)
    learn, policies = (
        learner(data, seed, model=partial(small_cnn, 2) if task == "shirts" else None),
        POSITIVES[method](),
    )
    learn.dls.valid, test = (
        learn.dls.valid.new(torch.utils.data.TensorDataset(*(t[:256] for t in data.test))),
        learn.dls.valid,
    )
    cost = train(learn, 1 if method.endswith("1 epoch") else 12, policies, score=lambda *_: {})
    probabilities, y = learn.get_preds(dl=test)
    if method.endswith("afterwards"):
        probabilities = probabilities / torch.tensor(policies[0].class_rates.to_numpy())
        probabilities = probabilities / probabilities.sum(1, keepdim=True)
    return {name: cost[name] for name in ("cpu_seconds", "passes")} | calibration(weights, probabilities, y)


class SmoothedBCE(BCEWithLogitsLossFlat):
    """Label smoothing of 0.1: the targets are 0.05 and 0.95."""

    def __call__(self, pred: Tensor, y: Tensor) -> Any:
        return super().__call__(pred, 0.9 * y + 0.05)


TAGGING: dict[str, Callable[[], list[Any]]] = {
    "plain": list,
    "BalanceClasses()": lambda: [BalanceClasses()],
    "AdjustLogits()": lambda: [AdjustLogits()],
    "AdjustLogits(strength=1)": lambda: [AdjustLogits(strength=1)],
}
PEERS = {
    "pos_weight": 1.0,
    "pos_weight, its square root": 0.5,
    "shifted afterwards": 1.0,
    "shifted afterwards, by half": 0.5,
}


def tags(task: str, method: str, seed: int) -> Result:
    """Each peer gets the whole correction, and half of it. Half was chosen on the last 8,000 training rows."""
    data = emotions()
    shift = PEERS.get(method, 0) * data.y.mean(0).logit()
    loss = SmoothedBCE if task.endswith("smoothed") else BCEWithLogitsLossFlat
    loss_func = loss(pos_weight=(-shift).exp() if method.startswith("pos_weight") else None)
    learn = learner(data, seed, model=partial(head, data.train[0].shape[1], len(shift)), loss_func=loss_func)

    def score(probabilities: Tensor, y: Tensor) -> Result:
        logits = probabilities.logit(1e-7) - shift * method.startswith("shifted afterwards")
        return {
            "macro_f1": 100 * f1_score(y, logits > 0, average="macro", zero_division=0),
            "average_precision": 100 * average_precision_score(y, logits),
        }

    return train(learn, 8, TAGGING.get(method, list)(), score=score)


def runs(quick: bool) -> Iterator[Run]:
    for seed in range(0 if quick else 3):  # Quick runs download nothing
        for task in "flights", "shirts":
            for method in POSITIVES:
                yield {"task": task, "method": method, "seed": seed}, partial(positives, task, method, seed)
        for task, methods in (
            ("tags", [*TAGGING, *PEERS]),
            ("tags, smoothed", ["plain", "AdjustLogits()", "pos_weight, its square root"]),
        ):
            for method in methods:
                yield {"task": task, "method": method, "seed": seed}, partial(tags, task, method, seed)
