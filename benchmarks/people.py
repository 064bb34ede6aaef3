"""Finding the labels that crowd workers got wrong in CIFAR-10N, and training despite them. Test labels are right."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.torch_core import set_seed

from fastai_dynsample import SamplePolicy, SkipEasy, SkipNoisy, TrackSamples

from .auditing import audit_figures, by_cleanlab, by_label_issues, fitted, out_of_fold
from .data import Data
from .public_data import CIFAR_CLASSES, CIFAR_LABELS, cifar, cifar_folder, cifar_table
from .runs import Result, Run
from .training import quiet, scores

EPOCHS = 8


class SameBatches(SamplePolicy):
    """Plain training, shuffled as it is under SkipNoisy with the same seed."""

    def select(self, ctx: Any) -> Any:
        return np.ones(ctx.n, bool)


POLICIES: dict[str, Callable[[], list[Any]]] = {
    "TrackSamples": lambda: [TrackSamples()],  # This is plain training too, bit for bit
    "SkipNoisy": lambda: [SkipNoisy()],
    "plain, same batches": lambda: [SameBatches()],
    "SkipEasy(0.5)": lambda: [SkipEasy(0.5)],
    "SkipEasy(0.5), SkipNoisy": lambda: [SkipEasy(0.5), SkipNoisy()],
    "SkipEasy('auto')": lambda: [SkipEasy("auto")],
    "SkipEasy('auto'), SkipNoisy": lambda: [SkipEasy("auto"), SkipNoisy()],
}
FITS = {"2 epochs": (2, 384), "30 epochs": (30, 384), "96 of the features": (8, 96), "24 of the features": (8, 24)}


def wrong_in(labels: str) -> Any:
    return (cifar_table("reported")[labels] != cifar_table("reported").clean).to_numpy()


def on_head(data: Data, wrong: Any, method: str, seed: int, epochs: int = EPOCHS) -> Result:
    if method == "cleanlab":
        return audit_figures(wrong, *by_cleanlab(data.y, out_of_fold(data, seed, epochs)))
    if method == "wrong rows removed":
        return scores(*fitted(data.rows(~wrong), seed, epochs).get_preds())
    learn = fitted(data, seed, epochs, policies := POLICIES[method]())
    left_out = {"left_out": 100 * len(policies[-1].suspects) / len(wrong)} if "SkipNoisy" in method else {}
    return scores(*learn.get_preds()) | audit_figures(wrong, *by_label_issues(policies[0])) | left_out


def usual_fit(labels: str, method: str, seed: int) -> Result:
    return on_head(cifar(labels), wrong_in(labels), method, seed)


def other_fit(labels: str, fit: str, method: str, seed: int) -> Result:
    """A short or a long fit, or a model that is weakened by hiding features from it."""
    (epochs, width), data = FITS[fit], cifar(labels)
    data = Data((data.train[0][:, :width], data.y), (data.test[0][:, :width], data.test[1]))
    return on_head(data, wrong_in(labels), method, seed, epochs)


def validation(labels: str, method: str, seed: int) -> Result:
    """The last 2,000 rows are held out and audited. cleanlab gets the same predictions."""
    data = cifar(labels)
    learn = fitted(Data(data.rows(slice(8000)).train, data.rows(slice(8000, None)).train), seed, EPOCHS)
    audit = by_cleanlab(data.y[8000:], learn.get_preds()[0]) if method == "cleanlab" else by_label_issues(learn)
    return audit_figures(wrong_in(labels)[8000:], *audit)


def cpu_time(seed: int) -> Result:
    """Each whole audit, with its fits, twice in turn, after a start that imports cleanlab."""
    data = cifar("random 1")

    def ours() -> None:
        fitted(data, seed, EPOCHS, track := TrackSamples())
        by_label_issues(track)

    def timed(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    by_cleanlab(data.y, torch.rand(len(data.y), 10).softmax(1))
    pairs = [(timed(ours), timed(lambda: by_cleanlab(data.y, out_of_fold(data, seed, EPOCHS)))) for _ in range(2)]
    mine, theirs = np.mean(pairs, axis=0)
    return {"cpu_seconds": mine, "cleanlab_cpu_seconds": theirs, "ratio": mine / theirs}


def rare(positive: str, method: str, seed: int) -> Result:
    """One class, cut to 2% of the rows, against the rest. Three in ten of its rows are then labelled negative."""
    rng, clean, c = np.random.default_rng(seed), cifar("clean"), CIFAR_CLASSES.index(positive)
    is_positive = (clean.y == c).numpy()
    keep = ~is_positive | (rng.random(len(is_positive)) < (~is_positive).sum() / 49 / is_positive.sum())
    is_positive = is_positive[keep]
    hidden = is_positive & (rng.random(len(is_positive)) < 0.3)
    y = torch.tensor(is_positive & ~hidden).long()
    data = Data((clean.train[0][keep], y), (clean.test[0], (clean.test[1] == c).long()))
    if method == "cleanlab":
        result, (score, is_issue) = {}, by_cleanlab(y, out_of_fold(data, seed, EPOCHS))
    else:
        result = scores(*fitted(data, seed, EPOCHS, policies := POLICIES[method]()).get_preds())
        score, is_issue = by_label_issues(policies[0])
    shares = {"hidden_found": 100 * is_issue[hidden].mean(), "positives_flagged": 100 * is_issue[y == 1].mean()}
    return result | audit_figures(hidden, score, is_issue) | shares


def fine_tuned(rows: pd.DataFrame, labels: str, seed: int, policies: list[Any], loss_func: Any = None) -> Any:
    """The test predictions and targets of ResNet-18 at 64 pixels. The learning rates were chosen on the tuning rows."""
    from fastai.vision.all import ImageDataLoaders, Resize, vision_learner

    set_seed(seed)
    test = cifar_table("test")
    df = pd.concat([rows.assign(is_valid=False), test[::50].assign(is_valid=True)])
    dls = ImageDataLoaders.from_df(
        df, cifar_folder(), fn_col="file", label_col=labels, valid_col="is_valid", item_tfms=Resize(64), num_workers=0
    )
    learn = quiet(vision_learner(dls, "resnet18.a1_in1k", loss_func=loss_func))
    learn.model.to(memory_format=torch.channels_last)
    learn.fine_tune(3, 1e-2, lr_mult=2, cbs=policies)
    return learn.get_preds(dl=dls.test_dl(test, with_labels=True))


def fine_tune(labels: str, method: str, seed: int) -> Result:
    policies = POLICIES[method]()
    result = scores(*fine_tuned(cifar_table("reported")[:5000], labels, seed, policies))
    if method != "TrackSamples":
        return result
    return result | audit_figures(wrong_in(labels)[:5000], *by_label_issues(policies[0]))


def runs(quick: bool) -> Iterator[Run]:
    def named(task: str, work: Callable[..., Result], **key: Any) -> Run:
        return {"task": task, **key}, partial(work, **key)

    audits = "TrackSamples", "cleanlab"
    for seed in range(0 if quick else 3):  # Quick runs download nothing
        for labels in CIFAR_LABELS:
            methods = [*audits, "SkipNoisy", *["wrong rows removed"] * (labels != "clean")]
            methods += ["SkipEasy('auto')", "SkipEasy('auto'), SkipNoisy"]
            for method in methods + ["SkipEasy(0.5)", "SkipEasy(0.5), SkipNoisy"] * (labels == "worst"):
                yield named("head", usual_fit, labels=labels, method=method, seed=seed)
            for method in "label_issues", "cleanlab":
                yield named("validation", validation, labels=labels, method=method, seed=seed)
        for fit in FITS:
            for labels, methods in (
                ("clean", ["TrackSamples", "SkipNoisy"]),
                ("aggregate", [*audits][: 1 + (FITS[fit][0] <= EPOCHS)]),
            ):
                for method in methods:
                    yield named("other fits", other_fit, fit=fit, labels=labels, method=method, seed=seed)
        for positive in "truck", "bird":
            for method in (*audits, "SkipNoisy"):
                yield named("rare", rare, positive=positive, method=method, seed=seed)
        for method in "TrackSamples", "plain, same batches", "SkipNoisy":
            yield named("fine_tune", fine_tune, labels="random 1", method=method, seed=seed)
        yield named("time", cpu_time, seed=seed)
