"""Tasks other than single-label classification, with errors planted in a tenth of the rows."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from torch import Tensor, nn

from .data import Data, fashion
from .public_data import cifar, emotions, found
from .training import head

SHARE, IGNORED = 0.1, -100


@dataclass(frozen=True)
class Planted:
    """Inputs and targets, the targets before errors were planted, and how to fit them."""

    x: Tensor
    y: Tensor
    truth: Tensor
    model: Callable[[], nn.Module]
    loss_func: Any
    epochs: int

    @property
    def data(self) -> Data:
        return Data((self.x, self.y), (self.x[:128], self.y[:128]))

    @property
    def wrong(self) -> Any:
        return (self.y != self.truth).reshape(len(self.y), -1).any(1).numpy()


def _chosen(n: int, rng: np.random.Generator) -> list[int]:
    return [int(i) for i in np.flatnonzero(rng.random(n) < SHARE)]


def by_region(x: Any, truth: Any, share: float, size: int, chance: float, rng: np.random.Generator) -> Any:
    """Systematic errors in about that `share` of the classes `truth`.

    A region is the `size` rows of one class that are nearest to one of them. Each gets the same other class, with that
    `chance`.
    """
    given, classes, points = truth.copy(), truth.max() + 1, x - x.mean(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    for centre in rng.integers(len(truth), size=max(1, round(share * len(truth) / (size * chance)))):
        own = np.flatnonzero(truth == truth[centre])
        region = own[np.argsort(-points[own] @ points[centre])[:size]]
        given[region[rng.random(len(region)) < chance]] = (truth[centre] + rng.integers(1, classes)) % classes
    return given


def plant_tags(truth: Tensor, rng: np.random.Generator) -> Tensor:
    """A tag is added, removed or replaced, each as often. New tags are drawn as often as the data has them."""
    y, frequency = truth.clone(), truth.mean(0).numpy().astype(float)
    for i in _chosen(len(y), rng):
        kind, absent = rng.choice(["add", "remove", "replace"]), frequency * (truth[i] == 0).numpy()
        if kind != "add":
            y[i, rng.choice(np.flatnonzero(truth[i]))] = 0
        if kind != "remove":
            y[i, rng.choice(len(absent), p=absent / absent.sum())] = 1
    return y


def tags(rng: np.random.Generator, rows: slice = slice(20_000)) -> Planted:
    """GoEmotions' first 20,000 comments."""
    x, truth = emotions().rows(rows).train
    return Planted(x, plant_tags(truth, rng), truth, partial(head, x.shape[1], 28), BCEWithLogitsLossFlat(), 8)


def plant_values(truth: Tensor, rng: np.random.Generator) -> Tensor:
    """A row gets the value of another row."""
    y, rows = truth.clone(), _chosen(len(truth), rng)
    y[rows] = truth[rng.integers(len(truth), size=len(rows))]
    return y


def values(rng: np.random.Generator) -> Planted:
    """Parkinsons Telemonitoring (Tsanas and Little, 2009): the total score, from the patient, the day and the voice."""
    df = pd.read_csv(found("parkinsons") / "parkinsons_updrs.data")
    numbers = df.drop(columns=["subject#", "motor_UPDRS"])
    numbers = (numbers - numbers.mean()) / numbers.std()
    truth = torch.tensor(numbers.pop("total_UPDRS").to_numpy()).float()
    x = torch.tensor(np.hstack([numbers, pd.get_dummies(df["subject#"])]).astype(np.float32))

    def model() -> nn.Module:
        return nn.Sequential(nn.Linear(x.shape[1], 200), nn.ReLU(), nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, 1))

    return Planted(x, plant_values(truth, rng), truth, model, MSELossFlat(), 20)


class Segmenter(nn.Module):
    """Tells objects from the background at full size, and their classes at a quarter of it."""

    def __init__(self) -> None:
        super().__init__()

        def block(ins: int, outs: int, stride: int, reach: int = 1) -> list[nn.Module]:
            return [nn.Conv2d(ins, outs, 3, stride, reach, reach, bias=False), nn.BatchNorm2d(outs), nn.ReLU()]

        self.coarse = nn.Sequential(
            *block(1, 16, 2), *block(16, 32, 2), *block(32, 32, 1), *block(32, 32, 1, 2), nn.Conv2d(32, 11, 1)
        )
        self.fine = nn.Conv2d(1, 11, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(self.coarse(x), scale_factor=4) + self.fine(x)  # type: ignore[no-any-return]


def masks(rng: np.random.Generator, rows: slice = slice(6_000), quick: bool = False) -> Planted:
    """Pairs of Fashion-MNIST items, side by side. One item's mask gets another class, is left out, or is shifted."""
    images, classes = fashion(quick).rows(rows).train
    truth = torch.where(images[:, 0] * 0.353 + 0.286 > 0.1, classes[:, None, None] + 1, 0)
    y = truth.clone()
    for pair in _chosen(len(y) // 2, rng):
        i, kind = 2 * pair + int(rng.integers(2)), rng.choice(["class", "left out", "shifted"])
        other = (int(classes[i]) + int(rng.integers(1, 10))) % 10 + 1 if kind == "class" else 0
        y[i] = truth[i].roll((3, 3), (0, 1)) if kind == "shifted" else (truth[i] > 0) * other

    def paired(t: Tensor) -> Tensor:
        return torch.cat([t[::2], t[1::2]], -1)

    return Planted(paired(images), paired(y), paired(truth), Segmenter, CrossEntropyLossFlat(axis=1), 8)


class Tagger(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, 32, padding_idx=0)
        self.convs = nn.Sequential(
            nn.Dropout(0.1), nn.Conv1d(32, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, 64, 5, padding=4, dilation=2)
        )
        self.out = nn.Sequential(nn.ReLU(), nn.Linear(64, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.convs(self.embed(x).mT).mT)  # type: ignore[no-any-return]


def tokens(rng: np.random.Generator, split: str = "train") -> Planted:
    """Banking77's words, each labelled with the mark that its writer put after it. One word gets another mark."""
    marks, width = ["", ",", ".", "?"], 32
    texts = pd.read_csv(found("banking77") / f"{split}.csv").text.str.lower()
    rows = [re.findall(r"([\w']+)([,.?]?)", text)[:width] for text in texts]
    counts = Counter(word for row in rows for word, _ in row)
    number = {word: i for i, word in enumerate((word for word, count in counts.items() if count > 2), 2)}
    x, truth = torch.zeros(len(rows), width, dtype=torch.long), torch.full((len(rows), width), IGNORED)
    for i, row in enumerate(rows):
        x[i, : len(row)] = torch.tensor([number.get(word, 1) for word, _ in row])
        truth[i, : len(row)] = torch.tensor([marks.index(mark) for _, mark in row])
    y = truth.clone()
    for i in _chosen(len(y), rng):
        at = int(rng.integers(len(rows[i])))
        y[i, at] = (y[i, at] + int(rng.integers(1, 4))) % 4
    return Planted(x, y, truth, partial(Tagger, len(number) + 2, 4), CrossEntropyLossFlat(), 8)


def soft_targets(rng: np.random.Generator) -> Planted:
    """CIFAR-10's right labels. A row gets a random class, and then each spreads up to 0.3 over all the classes."""
    x, classes = cifar("clean").train
    given, rows = classes.clone(), _chosen(len(classes), rng)
    given[rows] = (given[rows] + torch.tensor(rng.integers(1, 10, len(rows)))) % 10
    spread = torch.tensor(rng.uniform(0, 0.3, (len(x), 1))).float()
    y, truth = (nn.functional.one_hot(labels) * (1 - spread) + spread / 10 for labels in (given, classes))
    return Planted(x, y, truth, partial(head, x.shape[1], 10), nn.CrossEntropyLoss(), 8)
