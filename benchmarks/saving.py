"""What one save of a Checkpoint costs early in a fit, and late in it."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from fastai.callback.core import Callback

from fastai_dynsample import Checkpoint

from .data import Data
from .overhead import in_lockstep, summary
from .runs import Result, Run
from .training import LR, head, learner

BS, EVERY, ROUNDS = 4, 5, 30


class TimeSaves(Callback):
    """Times the gap between two batches in which a save falls, from step `first` on. It gives way after each."""

    order, run_valid = Checkpoint.order + 1, False

    def __init__(self, first: int, seconds: list[float], give_way: Callable[[], None]) -> None:
        self.first, self.seconds, self.give_way, self.began = first, seconds, give_way, 0.0

    def after_batch(self) -> None:
        self.began = time.perf_counter()

    def before_batch(self) -> None:
        if self.learn.train_iter >= self.first and self.learn.train_iter % EVERY == 0:
            self.seconds.append(time.perf_counter() - self.began)
            self.give_way()


def fit(first: int, path: Path, seconds: list[float], give_way: Callable[[], None]) -> None:
    rows = BS * (first + EVERY * ROUNDS + 1)
    data = (torch.randn(rows, 64), torch.arange(rows) % 10)
    learn = learner(Data(data, (data[0][:BS], data[1][:BS])), 0, model=partial(head, 64, 10), bs=BS)
    learn.fit_one_cycle(1, LR, cbs=[Checkpoint(path, every=EVERY), TimeSaves(first, seconds, give_way)])


def writing(path: Path, size: int) -> float:
    """The seconds that it takes to put so many bytes on the disk, in an archive."""
    contents, start = np.ones(size, np.uint8), time.perf_counter()
    with path.with_suffix(".tmp").open("wb") as file:
        np.savez(file, contents)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".tmp").replace(path)
    return time.perf_counter() - start


def saves(early: int, late: int) -> Result:
    """The two fits take turns at each save. Then their files' bytes are written plainly, to show what those cost."""
    seconds: list[list[float]] = [[], []]
    with TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("early.npz", "late.npz")]
        in_lockstep([partial(fit, *side) for side in zip((early, late), paths, seconds)])
        sizes = [path.stat().st_size for path in paths]
        plain = np.array([list(map(writing, paths, sizes)) for _ in seconds[0]])
    times, extra = np.transpose(seconds), float(np.median(plain[:, 1] - plain[:, 0]))
    whole, less = summary(times), summary(times - [0, extra])
    return {
        "early_ms": 1000 * whole["stock"],
        "late_ms": 1000 * whole["ours"],
        "history_mb": (sizes[1] - sizes[0]) / 1e6,
        "history_ms": 1000 * extra,
        **{name: less[name] for name in ("ratio", "low", "high")},
    }


def runs(quick: bool) -> Iterator[Run]:
    early, late = (EVERY, 2 * EVERY) if quick else (300, 30_000)
    yield {"early": early, "late": late}, partial(saves, early, late)
