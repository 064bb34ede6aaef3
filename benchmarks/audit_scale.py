"""The time and the memory of an audit of many rows of given features. The features are made up."""

import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import f1_score

from fastai_dynsample import audit_data

from .datalab import datalab, issues_of
from .runs import Result, Run

WIDTH, CLASSES, COPIES = 384, 10, 100


def made_up(n: int) -> tuple[Any, Any, Any]:
    """Features that vary in 32 directions, with a little noise in all; labels; and which tenth of those is wrong.

    The last rows are near copies of the first.
    """
    rng = np.random.default_rng(0)
    truth, axes = rng.integers(CLASSES, size=n), rng.standard_normal((32, WIDTH), np.float32)
    centres, features = 0.7 * rng.standard_normal((CLASSES, 32), np.float32), np.empty((n, WIDTH), np.float32)
    for rows in np.array_split(np.arange(n), 1 + n // 10_000):
        latent = centres[truth[rows]] + rng.standard_normal((len(rows), 32), np.float32)
        features[rows] = latent @ axes + rng.standard_normal((len(rows), WIDTH), np.float32)
    features[-COPIES:], truth[-COPIES:] = features[:COPIES] + 0.1, truth[:COPIES]
    wrong = rng.random(n) < 0.1
    return features, (truth + wrong * rng.integers(1, CLASSES, n)) % CLASSES, wrong


def ours(features: Any, given: Any, wrong: Any) -> Result:
    start = time.perf_counter()
    table = audit_data(pd.DataFrame({"label": given}), features=features, quiet=True).table
    seconds, copies = time.perf_counter() - start, table.duplicate_of.notna()
    found = {"copies_found": copies[-COPIES:].sum(), "false_copies": copies[:-COPIES].sum()}
    return {"seconds": seconds, "f1": f1_score(wrong, table.wrong_label.to_numpy(bool)), **found}


def beside_datalab(n: int) -> Result:
    features, given, wrong = made_up(n)
    datalab(features[:500], given[:500])  # It imports much
    result, start = ours(features, given, wrong), time.perf_counter()
    lab = datalab(features, given)
    theirs = {"datalab_seconds": time.perf_counter() - start, "datalab_f1": f1_score(wrong, issues_of(lab, "label")[1])}
    return result | theirs | {"times_as_fast": theirs["datalab_seconds"] / result["seconds"]}


def _peak(n: int) -> Result:
    torch.set_num_threads(1)
    result, unit = ours(*made_up(n)), 1 if sys.platform == "darwin" else 1024
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def memory(n: int) -> Result:
    """Of a whole new process, with the libraries and the features themselves."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_peak, n).result()


def runs(quick: bool) -> Iterator[Run]:
    if not quick:
        yield {"task": "time", "n": 100_000}, partial(beside_datalab, 100_000)
        yield {"task": "memory", "n": 1_000_000}, partial(memory, 1_000_000)
