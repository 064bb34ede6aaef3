"""Class balance on Fashion-MNIST cut to a 100-to-1 long tail. The last three classes are the rarest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from fastai.callback.data import WeightedDL

from fastai_dynsample import BalanceClasses, SkipNoisy

from .data import fashion, long_tail
from .runs import Result, Run
from .training import gathering, learner, train

METHODS: dict[str, Callable[[], list[Any]]] = {
    "plain": list,
    "WeightedDL": list,
    "BalanceClasses()": lambda: [BalanceClasses()],
    "BalanceClasses(start=0.7)": lambda: [BalanceClasses(start=0.7)],
    "BalanceClasses(), SkipNoisy()": lambda: [BalanceClasses(), SkipNoisy()],
}


def run(method: str, seed: int, quick: bool) -> Result:
    data = long_tail(fashion(quick), seed)
    weighted: dict[str, Any] = {"loader": gathering(WeightedDL), "wgts": 1 / np.bincount(data.y)[data.y]}
    return train(
        learner(data, seed, **(weighted if method == "WeightedDL" else {})), 4 if quick else 12, METHODS[method]()
    )


def runs(quick: bool) -> Iterator[Run]:
    for seed in range(1 if quick else 3):
        for method in METHODS:
            yield {"method": method, "seed": seed}, partial(run, method, seed, quick)
