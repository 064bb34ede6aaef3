"""SkipEasy against full training, and against the baselines that cost the same."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from fastai.callback.data import PartialDL

from fastai_dynsample import SampleByLoss, SamplePolicy, SkipEasy

from .data import Data, fashion, flights
from .runs import Result, Run
from .training import gathering, learner, train


class InfoBatch(SamplePolicy):
    """The rule of Qin et al. (2024): keep half of the samples under the mean loss, at twice the weight."""

    def rate(self, ctx: Any) -> Any:
        if ctx.epoch and ctx.progress < 0.875:
            return np.where(ctx.stats.loss < np.nanmean(ctx.stats.loss), 0.5, 1)

    def loss_weight(self, ctx: Any) -> Any:
        if (rate := self.rate(ctx)) is not None:
            return 1 / rate


def task_data(task: str, seed: int, quick: bool) -> tuple[Data, int]:
    """A task's data, and the epochs of full training."""
    if task == "fashion":
        return fashion(quick), 3 if quick else 12
    if task == "fine_tune":
        data = fashion().rows(np.random.default_rng(seed).permutation(60_000)[:1500])
        return Data(data.train, tuple(t[:2000] for t in data.test)), 4
    return flights(task.removesuffix("_short")), 4 if task.endswith("_short") else 12


def run(task: str, method: str, budget: float, seed: int, quick: bool) -> Result:
    data, epochs = task_data(task, seed, quick)
    options: dict[str, Any] = {"pretrained": task == "fine_tune"}
    if method == "random subsets":
        options |= {"loader": gathering(PartialDL), "partial_n": round(budget * len(data.y))}
    cbs = {"SkipEasy": [SkipEasy(budget)], "SampleByLoss": [SampleByLoss(frac=budget)], "InfoBatch": [InfoBatch()]}
    epochs = round(epochs * budget) if method == "fewer epochs" else epochs
    return train(learner(data, seed, **options), epochs, cbs.get(method, []), fine_tune=task == "fine_tune")


def runs(quick: bool) -> Iterator[Run]:
    equal = ["SkipEasy", "fewer epochs", "random subsets"]
    basic = [("full", 1.0), *((method, 0.5) for method in equal)]
    every = [*basic, ("SampleByLoss", 0.5), ("InfoBatch", 1.0)]
    tasks = {"fashion": [*every, *((method, 1 / 3) for method in equal)]}
    if not quick:
        tasks |= {"late": every, "air_time": every, "late_short": basic, "fine_tune": basic}
    for task, methods in tasks.items():
        for seed in range(1 if quick else 5 if task == "fashion" else 3):
            for method, budget in methods:
                key = {"task": task, "method": method, "budget": round(budget, 2), "seed": seed}
                yield key, partial(run, task, method, budget, seed, quick)
