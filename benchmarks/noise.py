"""Finding labels that were flipped on purpose, and training despite them. Test labels are left as they are."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from fastai_dynsample import SkipEasy, SkipNoisy, TrackSamples, label_issues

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


def audit_figures(flipped: Any, score: Any, is_issue: Any) -> Result:
    figures = {"flagged": 100 * is_issue.mean()}
    if flipped.any():
        figures |= {
            "auroc": roc_auc_score(flipped, score),
            "average_precision": average_precision_score(flipped, score),
        }
        figures["f1"] = f1_score(flipped, is_issue)
    return figures


def with_cleanlab(data: Data, flipped: Any, seed: int, epochs: int) -> Result:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    y, probs = data.y.numpy(), np.zeros((len(data.y), int(data.y.max()) + 1))
    wall, cpu = time.perf_counter(), time.process_time()
    for inside, outside in StratifiedKFold(4, shuffle=True, random_state=seed).split(y, y):
        learn = learner(data.rows(inside), seed)
        train(learn, epochs)
        held_out = learner(Data(data.train, data.rows(outside).train), seed).dls.valid
        probs[outside] = learn.get_preds(dl=held_out)[0].numpy()
    score, is_issue = -get_label_quality_scores(y, probs), find_label_issues(y, probs, n_jobs=1)
    times = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    return times | audit_figures(flipped, score, is_issue)


def run(task: str, noise: str, method: str, seed: int, quick: bool) -> Result:
    (data, flipped), epochs = corrupted(task, noise, seed, quick), 3 if quick else 12
    if method == "cleanlab":
        return with_cleanlab(data, flipped, seed, epochs)
    if method == "flipped rows removed":
        return train(learner(data.rows(~flipped), seed), epochs)
    if method != "TrackSamples":
        noisy = SkipNoisy()
        result = train(learner(data, seed), epochs, [noisy, SkipEasy(0.5)] if "SkipEasy" in method else [noisy])
        return result | {"flagged": 100 * len(noisy.suspects) / len(flipped)}
    track = TrackSamples()  # This is plain training too, bit for bit
    result = train(learner(data, seed), epochs, [track])
    assert track.stats is not None
    wall, cpu, issues = time.perf_counter(), time.process_time(), label_issues(track.stats).sort_index()
    result["seconds"] += time.perf_counter() - wall
    result["cpu_seconds"] += time.process_time() - cpu
    return result | audit_figures(flipped, issues.score, issues.is_issue)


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
