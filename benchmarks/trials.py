"""Small audits whose wrong labels are known, for fitting the judge's curve. No benchmark reports their rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from fastai.losses import BCEWithLogitsLossFlat
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale
from torch import nn

from fastai_dynsample import SkipNoisy, TrackSamples
from fastai_dynsample.audit.finders.blending import blend_classes, blend_tags
from fastai_dynsample.audit.finders.graph import Graph, on_the_sphere
from fastai_dynsample.audit.finders.predictors import Predictors
from fastai_dynsample.audit.running import Running
from fastai_dynsample.core.stats import store_of
from fastai_dynsample.judging.history import class_margins
from fastai_dynsample.judging.margins import Margins, margins_of
from fastai_dynsample.judging.tags import unlearned, worst_tags

from .auditing import fitted
from .data import Data, fashion, flights, weather
from .planted import by_region, plant_tags
from .public_data import CIFAR_LABELS, banking, cifar_embedded, cifar_features, cifar_table, emotions
from .training import head

USUAL, LONG = [1, 2, 3, 4, 4, 6, 8, 8, 12, 20], [24, 30, 30, 45, 60]  # The epochs of a fit
Rng = np.random.Generator
Trial = tuple[str, Margins, Any]  # Its kind, a model's view, and a mask of the wrong labels


@cache
def _source(name: str) -> tuple[Any, Any]:
    if name in ("dinov2", "resnet18"):
        features = cifar_embedded("tuning") if name == "dinov2" else cifar_features("tuning", name)
        return features.numpy(), cifar_table("tuning").clean.to_numpy()
    if name == "small dinov2":  # Of smaller pictures, and so weaker
        return cifar_features("tuning").numpy(), cifar_table("tuning").clean.to_numpy()
    if name in ("digits", "cancer"):
        x, y = (load_digits if name == "digits" else load_breast_cancer)(return_X_y=True)
        return x / 4 if name == "digits" else scale(x), y
    load: dict[str, Callable[[], Data]] = {"banking": banking, "fashion": fashion, "weather": weather}
    *inputs, y = load.get(name, partial(flights, "carrier"))().test
    x = torch.cat([part[-10_000:].flatten(1).float() for part in inputs], 1).numpy()
    return scale(x.astype(float)) if len(inputs) > 1 else x, y[-10_000:].numpy()


def _blobs(n: int, rng: Rng) -> tuple[Any, Any]:
    classes, width = rng.choice([2, 2, 3, 4, 5, 10, 30]), rng.choice([2, 4, 8, 16, 64])
    y, centres = rng.integers(classes, size=n), rng.normal(size=(classes, width)) / np.sqrt(2 * width)
    return centres[y] * rng.choice([0, *np.geomspace(1, 20, 12)]) + rng.normal(size=(n, width)), y


def _plant(x: Any, truth: Any, rng: Rng) -> tuple[str, Any]:
    kind = rng.choice(["clean", "random", "pairs", "regions"], p=[0.3, 0.42, 0.14, 0.14])
    share, classes = rng.choice([0.003, 0.01, 0.02, 0.05, 0.1, 0.1, 0.2, 0.3, 0.4]), truth.max() + 1
    if kind == "regions" and len(truth) > 40 * classes:
        size = int(len(truth) / classes * rng.choice([0.03, 0.1, 0.25]))
        return kind, by_region(x, truth, np.clip(share, 0.05, 0.15), size, rng.choice([0.5, 0.7, 1]), rng)
    step = 1 if kind == "pairs" else rng.integers(1, classes, len(truth))
    share = 0 if kind == "clean" else min(share, 0.3) if kind == "pairs" or classes == 2 else share
    return kind, (truth + step * (rng.random(len(truth)) < share)) % classes


def _task(rng: Rng) -> tuple[str, Any, Any, Any]:
    """A kind, features, given labels and true labels."""
    others = ["banking", "fashion", "digits", "cancer", "weather", "flights"]
    name, n = (
        rng.choice([*["dinov2"] * 8, "resnet18", *["blobs"] * 4, *others]),
        int(rng.choice([150, 400, 1500, 4000])),
    )
    x, truth = _blobs(n, rng) if name == "blobs" else _source(name)
    rows = rng.permutation(len(x))
    if rng.random() < 0.2:  # Some classes are rare
        rows = rows[rng.random(len(rows)) < rng.permutation(np.geomspace(1, 0.03, truth.max() + 1))[truth[rows]]]
    rows = rows[:n]
    x, given = x[rows].astype(np.float32), truth[rows]
    if name == "dinov2" and rng.random() < 0.5:  # A weaker embedder
        x = x[:, rng.permutation(384)[: rng.choice([8, 16, 24, 48, 96, 200])]]
    merged = np.arange(truth.max() + 1)
    if truth.max() == 9 and rng.random() < 0.3:  # Fewer classes
        merged = rng.permutation(10) % rng.choice([2, 3, 5]) if rng.random() < 0.7 else rng.permutation(10) // 9
    if name in ("dinov2", "resnet18") and rng.random() < 0.65:
        kind = rng.choice(list(CIFAR_LABELS))
        is_theirs = rng.random(len(rows)) < rng.choice([0.5, 1, 1])
        given = merged[np.where(is_theirs, cifar_table("tuning")[kind].to_numpy()[rows], given)]
    else:
        kind, given = _plant(x, merged[given], rng)
    return f"{name}, {kind}", x, given, merged[truth[rows]]


def _by_features(x: Any, targets: Any, is_table: bool = False, are_tags: bool = False) -> Any:
    rows = np.arange(len(x))
    graph = Graph.of(on_the_sphere(x, rows), Running(quiet=True))
    predictors = Predictors(graph, rows, sparse.csr_matrix(targets), rows >= 0, x if is_table else None)
    return (blend_tags if are_tags else blend_classes)(predictors)(rows)


def _view(logits: Any, given: Any) -> Margins:
    margin, rival = margins_of(logits, given)
    return Margins(margin, given, rival)


def _fit(
    x: Any, y: Any, outputs: int, rng: Rng, lengths: list[int] = USUAL, policy: Any = TrackSamples, **options: Any
) -> tuple[Any, Any, int]:
    """The stats of a fit on the first four fifths, the logits of the rest, and where those start."""
    cut, width, x, y = len(x) * 4 // 5, x.shape[1], torch.tensor(x), torch.tensor(y)
    model = partial(head if rng.random() < 0.6 else nn.Linear, width, outputs)
    data, epochs = Data((x[:cut], y[:cut]), (x[cut:], y[cut:])), int(rng.choice(lengths))
    learn = fitted(data, 0, epochs, track := policy(), model=model, bs=64 if cut > 1000 else 16, **options)
    return track.stats, learn.model.eval()(x[cut:]).detach().numpy(), cut


def _large_task(rng: Rng) -> tuple[str, Any, Any, Any]:
    """As `_task`, with people's labels and many rows."""
    name, kind = rng.choice(["dinov2", "resnet18"], p=[0.85, 0.15]), rng.choice(list(CIFAR_LABELS))
    (x, truth), rows = _source(name), rng.permutation(10_000)[: rng.choice([2500, 6000, 10_000])]
    columns = rng.permutation(384)[: rng.choice([24, 48, 96, 128, 200, 384])]
    return f"{name}, {kind}", x[rows][:, columns], cifar_table("tuning")[kind].to_numpy()[rows], truth[rows]


def _rare_task(rng: Rng) -> tuple[str, Any, Any, Any]:
    """One rare class against the rest. Some of its rows may be hidden among those, and the reverse."""
    name, kind = (
        rng.choice(["dinov2", "dinov2", "resnet18", "fashion"]),
        rng.choice(["clean", "hidden", "hidden", "both"]),
    )
    x, classes = _source(name)
    truth, share = classes == rng.integers(10), rng.choice([0.01, 0.02, 0.05])
    rows = rng.permutation(np.flatnonzero(~truth | (rng.random(len(truth)) < 9 * share)))[: rng.choice([4000, 10_000])]
    chance = (kind != "clean") * rng.choice([0.1, 0.3]) * np.where(truth, 1, share * (kind == "both"))
    given = truth ^ (rng.random(len(truth)) < chance)
    return f"{name}, rare, {kind}", x[rows].astype(np.float32), given[rows].astype(int), truth[rows].astype(int)


def of_classes(rng: Rng, make: Callable[[Rng], tuple[str, Any, Any, Any]] = _task) -> Iterator[Trial]:
    (kind, x, given, truth), method = make(rng), rng.choice(["features", "fit", "logistic"], p=[0.55, 0.37, 0.08])
    wrong, classes = given != truth, max(given.max(), truth.max()) + 1
    if np.sort(np.bincount(given, minlength=2))[-2] < 3:
        return
    if method == "features":
        is_table = kind.split(",")[0] in ("cancer", "weather", "flights") or (x.shape[1] < 17 and rng.random() < 0.4)
        yield f"features, {kind}", _view(_by_features(x, np.eye(classes, dtype="f4")[given], is_table), given), wrong
    elif method == "fit":
        stats, logits, cut = _fit(x, given, classes, rng)
        yield f"fit, {kind}", class_margins(stats), wrong[:cut]
        yield f"pass, {kind}", _view(logits, given[cut:]), wrong[cut:]
    else:
        given, model = np.unique(given, return_inverse=True)[1], LogisticRegression(C=10 / x.shape[1], max_iter=50)
        shares = cross_val_predict(model, x, given, cv=KFold(4), method="predict_proba")
        yield f"logistic, {kind}", _view(np.log(shares + 1e-6), given), wrong


def of_a_long_fit(rng: Rng, lengths: list[int] = LONG, policy: Any = TrackSamples) -> Iterator[Trial]:
    """The model has had the time to learn many wrong labels by heart, unless the `policy` kept them from it."""
    kind, x, given, truth = (_task if rng.random() < 0.3 else _large_task)(rng)
    n = rng.choice([2500, 4000])
    x, given, truth = x[:n], given[:n], truth[:n]
    stats, logits, cut = _fit(x, given, max(given.max(), truth.max(), 1) + 1, rng, lengths, policy)
    yield f"long fit, {kind}", class_margins(stats), (given != truth)[:cut]
    yield f"pass, {kind}", _view(logits, given[cut:]), (given != truth)[cut:]


def of_a_large_fit(rng: Rng) -> Iterator[Trial]:
    """Planted errors, of which many go to the class that is most like the right one."""
    name, kind = (
        rng.choice(["fashion", "fashion", "flights", "dinov2"]),
        rng.choice(["clean", "random", "pairs", "pairs"]),
    )
    (x, truth), rows = _source(name), rng.permutation(10_000)[:5000]
    x, truth, classes = x[rows, :784].astype(np.float32), truth[rows], truth.max() + 1
    centres = np.array([x[truth == c].mean(0) for c in range(classes)])
    nearest = np.linalg.norm(centres - centres[:, None], axis=2).argsort(1)[:, rng.integers(1, 4)]
    other = nearest[truth] if kind == "pairs" else (truth + rng.integers(1, classes, len(x))) % classes
    given = np.where(rng.random(len(x)) < (kind != "clean") * rng.choice([0.05, 0.1, 0.2, 0.3]), other, truth)
    stats, logits, cut = _fit(x, given, classes, rng)
    yield f"fit, {name}, {kind}", class_margins(stats), (given != truth)[:cut]
    yield f"pass, {name}, {kind}", _view(logits, given[cut:]), (given != truth)[cut:]


def of_tags(rng: Rng) -> Iterator[Trial]:
    name, n = rng.choice(["emotions", "sums", "signs"], p=[0.2, 0.4, 0.4]), int(rng.choice([300, 1000, 3000]))
    if name == "emotions":
        x, truth = (part[-n:].numpy() for part in emotions().test)
    elif name == "sums":  # The features of two pictures are added, and their classes are the tags
        (x, y), pairs = _source("dinov2"), rng.permutation(10_000)[: 2 * n].reshape(2, n)
        x, truth = x[pairs].sum(0)[:, : rng.choice([48, 384])], np.eye(10, dtype="f4")[y[pairs]].max(0)
    else:
        tags = rng.choice([3, 5, 12])
        truth = (rng.random((n, tags)) < rng.uniform(0.05, 0.5, tags)).astype("f4")
        truth[truth.sum(1) == 0, 0], truth[truth.min(1) == 1, 1] = 1, 0
        x = (rng.uniform(2, 12) * truth + rng.normal(size=truth.shape)).astype("f4")
    changed = rng.random((n, 1)) < rng.choice([0, 0.2, 0.5, 1, 1])
    given = np.where(changed, plant_tags(torch.tensor(truth), rng).numpy(), truth)
    wrong, (rows, tags) = (given != truth).any(1), np.nonzero(given)
    if rng.random() < 0.6:
        logits = _by_features(x, given, are_tags=True)
        margin, _ = worst_tags(logits, given > 0, unlearned(logits[rows, tags], tags, given.shape[1]))
        yield f"features, tags, {name}", Margins(margin), wrong
    else:
        stats, _, cut = _fit(x, given, given.shape[1], rng, loss_func=BCEWithLogitsLossFlat())
        yield f"fit, tags, {name}", Margins(-store_of(stats).read("doubt"), trained_on=True), wrong[:cut]


def made_up(rng: Rng) -> Iterator[Trial]:
    """Logits with no model behind them, up to a perfect one's."""
    classes, n = rng.choice([2, 2, 3, 5, 10, 40]), int(rng.choice([30, 100, 400, 3000, 10_000]))
    truth, gap = rng.integers(classes, size=n), rng.choice([*np.linspace(1, 7, 13), 10, 30, 1000])
    share = rng.choice([0, 0, 0, 1 / n, 0.002, 0.01, 0.03, 0.1, 0.2, 0.3])
    given = (truth + rng.integers(1, classes, n) * (np.arange(n) < share * n)) % classes
    wrong, is_a_fit = given != truth, rng.random() < 0.5
    learned = wrong[:, None] * np.eye(classes)[given] * is_a_fit * rng.uniform(0, 0.7)  # Partly by heart
    logits = (rng.normal(size=(n, classes)) + gap * (np.eye(classes)[truth] + learned)) * rng.uniform(2, 8) / gap
    yield "made up", replace(_view(logits, given), trained_on=is_a_fit), wrong


def whole_tuning_set(_: Rng) -> Iterator[Trial]:
    """The default embedder on people's labels, at the sizes that the benchmarks have."""
    x, truth = _source("dinov2")
    for rows in slice(None), slice(5000), slice(5000, None):
        for name in CIFAR_LABELS:
            given = cifar_table("tuning")[name].to_numpy()[rows]
            logits = _by_features(x[rows], np.eye(10, dtype="f4")[given])
            yield f"whole, {name}", _view(logits, given), given != truth[rows]
    for weak, name in product((_source("resnet18")[0], x[:, :24], x[:, :64]), CIFAR_LABELS):
        given = cifar_table("tuning")[name].to_numpy()
        yield f"whole weak, {name}", _view(_by_features(weak, np.eye(10, dtype="f4")[given]), given), given != truth
    for size, chance in product((20, 100, 300), (0.5, 1)):
        given = by_region(x, truth, 0.1, size, chance, np.random.default_rng(size))
        yield "whole, regions", _view(_by_features(x, np.eye(10, dtype="f4")[given]), given), given != truth


def whole_fits(width: int, epochs: int, _: Rng, policy: Any = TrackSamples, source: str = "dinov2") -> Iterator[Trial]:
    """The benchmarks' head on people's labels. A short fit is made again with a fifth of the rows held out."""
    x, truth = _source(source)
    for name, cut in product(CIFAR_LABELS, [len(x), 8000][: 1 + (epochs <= 8 and policy is TrackSamples)]):
        given = cifar_table("tuning")[name].to_numpy()
        pair, wrong = (torch.tensor(x[:cut, :width]), torch.tensor(given[:cut])), given != truth
        learn = fitted(Data(pair, pair), 0, epochs, track := policy())
        if cut == len(x):
            yield f"whole fit, {name}", class_margins(track.stats), wrong
        else:
            logits = learn.model.eval()(torch.tensor(x[cut:, :width])).detach().numpy()
            yield f"whole pass, {name}", _view(logits, given[cut:]), wrong[cut:]


MAKERS: list[Callable[[Rng], Iterator[Trial]]] = [
    *[*[of_classes] * 7, of_tags, made_up, made_up] * 240,
    *[partial(of_classes, make=_large_task)] * 400,
    *[of_a_large_fit] * 300,
    *[of_a_long_fit] * 120,
    *[partial(of_classes, make=_rare_task)] * 120,
    *(partial(whole_fits, 384, epochs) for epochs in (2, 4, 8, 16, 30, 50)),
    partial(whole_fits, 96, 8),
    whole_tuning_set,
    *[partial(of_a_long_fit, lengths=[3, 4, 6, 8, 12], policy=SkipNoisy)] * 100,
    *(partial(whole_fits, 384, epochs, policy=SkipNoisy) for epochs in (4, 6, 8, 16)),
    *(partial(whole_fits, width, 30) for width in (96, 200)),
    *(partial(whole_fits, 384, epochs, source="small dinov2") for epochs in (24, 40)),
]


def numbered(number: int) -> list[Trial]:
    return list(MAKERS[number](np.random.default_rng(number)))
