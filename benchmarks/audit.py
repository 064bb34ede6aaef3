"""`audit_data` with its defaults, beside Datalab on the same features; and a fine-tune that follows an audit."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve

from fastai_dynsample import Audit, UseAudit, audit_data

from . import planted
from .auditing import audit_figures, fitted
from .datalab import datalab, issues_of, logistic_probabilities
from .people import SameBatches, fine_tuned
from .public_data import (
    CIFAR_LABELS,
    cifair_folder,
    cifar,
    cifar_embedded,
    cifar_features,
    cifar_folder,
    cifar_table,
    default_features,
    emotions,
    found,
)
from .runs import Result, Run
from .training import scores

PEERS = "Datalab", "Datalab, logistic"
REGIONS = {"all of 100": (100, 1.0), "half of 100": (100, 0.5), "60% of 300": (300, 0.6), "all of 20": (20, 1.0)}
EMBEDDERS: dict[str, Callable[[], Any]] = {
    "default": lambda: cifar_embedded("reported").numpy(),
    "ResNet-18 at 96 pixels": lambda: cifar_features("reported", "resnet18").numpy(),
    "24 features": lambda: cifar_features("reported")[:, :24].numpy(),
}


def figures(wrong: Any, score: Any, is_issue: Any) -> Result:
    result = audit_figures(wrong, score, is_issue)
    if wrong.any():
        precision, recall, _ = precision_recall_curve(wrong, score)
        best = np.max(2 * precision * recall / (precision + recall + 1e-12))
        result |= {"best_f1": best, "recall": 100 * is_issue[wrong].mean()}
    return result


def of_labels(audit: Audit, wrong: Any) -> Result:
    """The calibration error is the mean gap between `p_wrong` and the share that is wrong, in ten steps of it."""
    chance, flagged = audit.table.p_wrong.to_numpy(), audit.table.wrong_label.to_numpy(bool)
    gaps = np.bincount(np.minimum(10 * chance, 9).astype(int), chance - wrong)
    calibration = {"expected": 100 * chance.mean(), "calibration_error": 100 * np.abs(gaps).sum() / len(wrong)}
    return figures(wrong, chance, flagged) | calibration | {"wrong": 100 * wrong.mean()}


def by_peer(method: str, features: Any, given: Any, wrong: Any) -> Result:
    probabilities = logistic_probabilities(features, given) if "logistic" in method else None
    return figures(wrong, *issues_of(datalab(features, given, probabilities, ("label",)), "label"))


def people(labels: str, embedder: str, method: str) -> Result:
    table, features = cifar_table("reported"), EMBEDDERS[embedder]()
    wrong = (table[labels] != table.clean).to_numpy()
    if method in PEERS:
        return by_peer(method, features, table[labels].to_numpy(), wrong)
    given: dict[str, Any] = (
        {"inputs": "file", "path": cifar_folder()} if embedder == "default" else {"features": features}
    )
    audit = audit_data(table, label=labels, quiet=True, **given)
    others = {"duplicates": audit.table.duplicate_of.count(), "outliers": audit.table.outlier.sum()}
    return of_labels(audit, wrong) | others


def systematic(region: str, method: str, seed: int) -> Result:
    """A tenth of CIFAR-10's right labels are changed, by regions of the features that both audits get."""
    features, truth = EMBEDDERS["default"](), cifar_table("reported").clean.to_numpy()
    given = planted.by_region(features, truth, 0.1, *REGIONS[region], np.random.default_rng(seed))
    if method in PEERS:
        return by_peer(method, features, given, given != truth)
    return of_labels(audit_data(pd.DataFrame({"label": given}), features=features, quiet=True), given != truth)


def leaks(method: str, rows: str) -> Result:
    """ciFAIR's test images that people judged to be near copies of training images. The even ones chose the cut."""
    table = audit_data(cifair_folder(), quiet=True).table
    flagged = table.leak.to_numpy(bool)
    if method == "Datalab":
        lab = datalab(
            default_features([cifair_folder() / key for key in table.index]).numpy(), kinds=("near_duplicate",)
        )
        trains = (table.split == "train").to_numpy()
        flagged = np.array([trains[list(near)].any() for near in lab.get_issues("near_duplicate").near_duplicate_sets])
    chosen = (table.split == "test").to_numpy() & ((table.index.str[-5].astype(int) % 2 == 1) | (rows == "all"))
    wrong = table.index.isin(pd.read_csv(found("cifair") / "pairs.csv").test)[chosen]
    result = figures(wrong, flagged[chosen], flagged[chosen])
    return {name: result[name] for name in ("f1", "precision", "recall")}


def off_topic(method: str, rows: str) -> Result:
    """CLINC's queries that fit no intent, as 2% of the rows. The even ones, among other queries, chose the cut."""
    others = pd.read_csv(found("clinc") / "off_topic.csv").text[slice(None) if rows == "all" else slice(1, None, 2)]
    queries = pd.read_csv(found("clinc") / "queries.csv").sample(frac=1, random_state=0).text[: 49 * len(others)]
    texts = [*queries, *others]
    wrong = np.arange(len(texts)) >= len(queries)
    if method == "Datalab":
        return figures(wrong, *issues_of(datalab(default_features(texts).numpy(), kinds=("outlier",)), "outlier"))
    table = audit_data(pd.DataFrame({"text": texts}), quiet=True).table
    return figures(wrong, table.outlier_score, table.outlier.to_numpy(bool))


def other_labels(labels: str, seed: int) -> Result:
    """The planted errors of the `other_tasks` suite, and Banking77 with a tenth of its intents changed at random."""
    rng = np.random.default_rng(seed)
    if labels == "tags":
        task = planted.tags(rng)
        df = pd.DataFrame(task.y.numpy())
        return of_labels(
            audit_data(df, label=list(df), features=emotions().train[0][: len(df)], quiet=True), task.wrong
        )
    if labels == "values":
        task, df = planted.values(rng), pd.read_csv(found("parkinsons") / "parkinsons_updrs.data")
        df = df.drop(columns="motor_UPDRS").assign(total_UPDRS=task.y.numpy())
        return of_labels(audit_data(df, label="total_UPDRS", quiet=True), task.wrong)
    df = pd.read_csv(found("banking77") / "train.csv")
    given = df.category.mask(rng.random(len(df)) < 0.1, rng.choice(df.category.unique(), len(df)))
    return of_labels(audit_data(df[["text"]].assign(label=given), quiet=True), (given != df.category).to_numpy())


def fine_tune(labels: str, method: str, seed: int) -> Result:
    """The first 5,000 rows. Each method has the same batches for a seed, unless it removes rows."""
    rows, policy = cifar_table("reported")[:5000], SameBatches()
    if method == "UseAudit":
        policy = UseAudit(audit_data(rows, label=labels, inputs="file", path=cifar_folder(), quiet=True))
    return scores(
        *fine_tuned(rows[rows[labels] == rows.clean] if "removed" in method else rows, labels, seed, [policy])
    )


def head(method: str, seed: int) -> Result:
    """On clean labels and frozen features. Two such fits differ far less by chance than two fine-tunes do."""
    data, policy = cifar("clean"), SameBatches()
    if method == "UseAudit":
        policy = UseAudit(_clean_audit())
    return scores(*fitted(data, seed, 4, [policy]).get_preds())


@cache
def _clean_audit() -> Any:
    rows = cifar_table("reported").reset_index(drop=True)
    return audit_data(rows, label="clean", inputs="file", path=cifar_folder(), previews=0, quiet=True)


def runs(quick: bool) -> Iterator[Run]:
    def named(task: str, work: Callable[..., Result], **key: Any) -> Run:
        return {"task": task, **key}, partial(work, **key)

    if quick:  # Quick runs download nothing
        return
    for embedder in EMBEDDERS:
        for labels in CIFAR_LABELS:
            for method in "audit_data", *PEERS:
                yield named("people", people, embedder=embedder, labels=labels, method=method)
    for method in "audit_data", "Datalab":
        for rows in "all", "odd":
            yield named("leaks", leaks, rows=rows, method=method)
            yield named("off topic", off_topic, rows=rows, method=method)
    for seed in range(3):
        for region in REGIONS:
            for method in "audit_data", *PEERS:
                yield named("systematic", systematic, region=region, method=method, seed=seed)
        for labels in "intents", "tags", "values":
            yield named("other labels", other_labels, labels=labels, seed=seed)
    for seed in range(20):
        for method in "plain", "UseAudit":
            yield named("head", head, method=method, seed=seed)
    for seed in range(5):
        for labels in ("worst", "clean") if seed < 3 else ("clean",):
            for method in "plain", "UseAudit", *["wrong rows removed"] * (labels != "clean"):
                yield named("fine_tune", fine_tune, labels=labels, method=method, seed=seed)
