"""Finding labels that were flipped on purpose, and training despite them. Test labels are left as they are."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from fastai_dynsample import SkipEasy, SkipNoisy, TrackSamples

from .auditing import audit_figures, by_cleanlab, by_label_issues, out_of_fold
from .data import Data, fashion, flights
from .runs import Result, Run
from .training import learner, train

NOISES = {"none": 0.0, "20% random": 0.2, "40% random": 0.4, "20% similar": 0.2}
# What each class is mistaken for. Fashion: top/shirt, trousers/dress, pullover/coat, the three shoes, bag as top.
# Carriers, in sorted order: the regional ones among themselves, and the large ones among themselves.
SIMILAR = {"fashion": [6, 3, 4, 1, 2, 7, 0, 9, 0, 5], "carrier": [4, 6, 3, 1, 5, 0, 7, 2]}


def corrupted(task: str, noise: str, seed: int, quick: bool) -> tuple[Data, Any]:
    """The data with some labels flipped, and a mask of those. One seed and rate always flip the same rows."""
    data = fashion(quick) if task == "fashion" else flights(task)
    rng, y, classes = np.random.default_rng(seed), data.y.numpy(), len(SIMILAR[task])
    flipped = rng.random(len(y)) < NOISES[noise]
    wrong = np.array(SIMILAR[task])[y] if "similar" in noise else (y + rng.integers(1, classes, len(y))) % classes
    return data.labelled(torch.tensor(np.where(flipped, wrong, y))), flipped


def run(task: str, noise: str, method: str, seed: int, quick: bool) -> Result:
    (data, flipped), epochs = corrupted(task, noise, seed, quick), 3 if quick else 12
    if method == "cleanlab":
        return audit_figures(flipped, *by_cleanlab(data.y, out_of_fold(data, seed, epochs)))
    if method == "flipped rows removed":
        return train(learner(data.rows(~flipped), seed), epochs)
    if method != "TrackSamples":
        noisy = SkipNoisy()
        result = train(learner(data, seed), epochs, [noisy, SkipEasy(0.5)] if "SkipEasy" in method else [noisy])
        return result | {"flagged": 100 * len(noisy.suspects) / len(flipped)}
    track = TrackSamples()  # This is plain training too, bit for bit
    result = train(learner(data, seed), epochs, [track])
    return result | audit_figures(flipped, *by_label_issues(track))


def runs(quick: bool) -> Iterator[Run]:
    for task in ("fashion",) if quick else ("carrier", "fashion"):
        for seed in range(1 if quick else 3):
            for noise in ("20% random",) if quick else NOISES:
                methods = ["TrackSamples", "SkipNoisy"]
                methods += ["flipped rows removed"] * ("random" in noise)  # The similar flips remove the same rows
                if noise == "20% random":
                    methods += ["SkipEasy(0.5), SkipNoisy"] + ["cleanlab"] * (not quick)
                for method in methods:
                    key = {"task": task, "noise": noise, "method": method, "seed": seed}
                    yield key, partial(run, task, noise, method, seed, quick)
