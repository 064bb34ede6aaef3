"""SkipEasy against full training, and against the baselines that cost the same."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from fastai.callback.data import PartialDL

from fastai_dynsample import FreezeSettled, SampleByLoss, SamplePolicy, SkipEasy
from fastai_dynsample.digits import digits_learner

from .data import Data, fashion, flights, weather
from .public_data import banking, cifar, voices
from .runs import Result, Run
from .training import LR, gathering, learner, quiet, stock_vision_learner, train

HEADS: dict[str, Callable[[], Data]] = {
    "Banking77": banking,
    "CIFAR-10, ResNet-18": partial(cifar, "clean", model="resnet18"),
    "CIFAR-10, DINOv2": partial(cifar, "clean"),
}
NEW_TABLES = {"weather": weather, "voices": voices}  # No default was chosen on these
FINE_TUNES = {"fine_tune": (1500, 2000), "vision_learner": (8000, 4000)}  # Their training and test rows
TUNED = 64, 1.5  # The batch size and factor on the learning rate that both SkipEasy and fewer epochs did best with


class InfoBatch(SamplePolicy):
    """The rule of Qin et al. (2024): keep half of the samples under the mean loss, at twice the weight."""

    def rate(self, ctx: Any) -> Any:
        if ctx.epoch and ctx.progress < 0.875:
            return np.where(ctx.stats.loss < np.nanmean(ctx.stats.loss), 0.5, 1)

    def loss_weight(self, ctx: Any) -> Any:
        if (rate := self.rate(ctx)) is not None:
            return 1 / rate


POLICIES: dict[str, Callable[[Any], Any]] = {
    "SkipEasy": SkipEasy,
    "SampleByLoss": lambda budget: SampleByLoss(frac=budget),
    "InfoBatch": lambda budget: InfoBatch(),
    "FreezeSettled": lambda budget: FreezeSettled(),
}


def task_data(task: str, seed: int, quick: bool) -> tuple[Data, int]:
    """A task's data, and the epochs of full training."""
    if task in HEADS:
        return HEADS[task](), 5
    if task in NEW_TABLES:
        return NEW_TABLES[task](), 12
    if task in FINE_TUNES:
        train_rows, test_rows = FINE_TUNES[task]
        data = fashion().rows(np.random.default_rng(seed).permutation(60_000)[:train_rows])
        return Data(data.train, tuple(t[:test_rows] for t in data.test)), 4
    name = task.removesuffix("_short").removesuffix("_tuned")
    epochs = 3 if quick else 4 if task.endswith("_short") else 12
    return fashion(quick) if name == "fashion" else flights(name), epochs


def run(task: str, method: str, budget: Any, seed: int, quick: bool) -> Result:
    cbs = [POLICIES[method](budget)] if method in POLICIES else []
    if task == "digits":  # The manual's own example
        return train(quiet(digits_learner(seed)), 10, cbs, lr=3e-3)
    data, epochs = task_data(task, seed, quick)
    bs, factor = TUNED if task.endswith("_tuned") else (None, 1)
    options: dict[str, Any] = {"pretrained": task == "fine_tune", "bs": bs}
    if method == "random subsets":
        options |= {"loader": gathering(PartialDL), "partial_n": round(budget * len(data.y))}
    epochs = round(epochs * budget) if method == "fewer epochs" else epochs
    if task == "vision_learner":  # With the default rates of `fine_tune`
        return train(stock_vision_learner(data, seed), epochs, cbs, fine_tune=True, lr=2e-3, lr_mult=100)
    return train(learner(data, seed, **options), epochs, cbs, task == "fine_tune", lr=factor * LR)


def runs(quick: bool) -> Iterator[Run]:
    auto: list[tuple[str, Any]] = [("full", 1.0), ("SkipEasy", "auto")]
    usual = [*auto, ("InfoBatch", 1.0), *((method, 0.5) for method in ("SkipEasy", "fewer epochs", "random subsets"))]
    thirds = [(method, 1 / 3) for method in ("SkipEasy", "fewer epochs")]
    long = [*usual, ("fewer epochs", 0.67)]
    tasks = {"fashion": ([*long, *thirds, ("SampleByLoss", 0.5)], 1 if quick else 8)}  # The methods, and the seeds
    if not quick:
        tasks |= {"fashion_tuned": (thirds, 8), "fashion_short": (auto, 8), "late_short": (auto, 5)}
        tasks |= dict.fromkeys(["late", "air_time"], (long, 5)) | dict.fromkeys(["carrier", *NEW_TABLES], (long, 12))
        tasks |= {"Banking77": (usual, 12)} | dict.fromkeys([*list(HEADS)[1:], "digits"], (auto, 12))
        tasks |= dict.fromkeys(FINE_TUNES, ([*auto, ("FreezeSettled", 1.0)], 3))
    for task, (methods, seeds) in tasks.items():
        for seed in range(seeds):
            for method, budget in methods:
                shown = budget if budget == "auto" else round(budget, 2)
                key = {"task": task, "method": method, "budget": shown, "seed": seed}
                yield key, partial(run, task, method, budget, seed, quick)
