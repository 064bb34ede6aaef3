"""The audit of tags, values, masks, token labels and soft targets, on planted errors, beside cleanlab's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastai_dynsample import TrackSamples, label_issues

from . import planted
from .auditing import Audit, audit_figures, by_cleanlab, by_label_issues, fitted, out_of_fold
from .planted import Planted
from .runs import Result, Run


def cleanlab_tags(task: Planted, probabilities: Tensor) -> Audit:
    from cleanlab.multilabel_classification.filter import find_label_issues
    from cleanlab.multilabel_classification.rank import get_label_quality_scores

    given = [row.nonzero().flatten().tolist() for row in task.y], probabilities.numpy()
    return -get_label_quality_scores(*given), find_label_issues(*given, n_jobs=1)


def cleanlab_values(task: Planted, predictions: Tensor) -> Audit:
    """Its better score of two, by the truth. It has no cut-off short of dozens more fits."""
    from cleanlab.regression.rank import get_label_quality_scores

    given = task.y.numpy(), predictions.flatten().numpy()
    both = [-get_label_quality_scores(*given, method=method) for method in ("outre", "residual")]
    return max(both, key=lambda score: audit_figures(task.wrong, score, task.wrong)["average_precision"]), None


def cleanlab_masks(task: Planted, probabilities: Tensor) -> Audit:
    """It flags pixels, and nearly every image has some, so only its ranking is compared."""
    from cleanlab.segmentation.rank import get_label_quality_scores

    return -get_label_quality_scores(task.y.numpy(), probabilities.numpy(), verbose=False)[0], None


def cleanlab_tokens(task: Planted, probabilities: Tensor) -> Audit:
    from cleanlab.token_classification.filter import find_label_issues
    from cleanlab.token_classification.rank import get_label_quality_scores

    real = task.y != planted.IGNORED
    given = [y[at].tolist() for y, at in zip(task.y, real)], [p[at].numpy() for p, at in zip(probabilities, real)]
    flagged = [row for row, _ in find_label_issues(*given, n_jobs=1)]
    return -get_label_quality_scores(*given)[0], np.isin(np.arange(len(real)), flagged)


def cleanlab_soft(task: Planted, logits: Tensor) -> Audit:
    return by_cleanlab(task.y.argmax(1), logits.softmax(1))


TASKS: dict[str, tuple[Callable[..., Planted], Callable[[Planted, Tensor], Audit]]] = {
    "tags": (planted.tags, cleanlab_tags),
    "values": (planted.values, cleanlab_values),
    "masks": (planted.masks, cleanlab_masks),
    "tokens": (planted.tokens, cleanlab_tokens),
    "soft targets": (planted.soft_targets, cleanlab_soft),
}


def suggestions(name: str, task: Planted, issues: pd.DataFrame) -> Result:
    """How good the suggestions are, on the planted errors that were flagged."""
    found = issues[issues.is_issue & task.wrong]
    y, truth = task.y[found.index.tolist()], task.truth[found.index.tolist()]
    if name == "values":
        suggested = torch.tensor(found.suggested.to_numpy())
        return {"error_left": float(100 * (suggested - truth).abs().mean() / (y - truth).abs().mean())}
    if name == "soft targets":
        return {"right_part": 100 * (found.suggested == truth.argmax(1).numpy()).mean()}
    part = found["tag" if name == "tags" else "position"].tolist()
    return {"right_part": float(100 * (y != truth).flatten(1)[range(len(y)), part].float().mean())}


def run(name: str, method: str, seed: int, quick: bool) -> Result:
    make, peer = TASKS[name]
    task = make(np.random.default_rng(seed), **({"quick": True} if quick else {}))
    fit: dict[str, Any] = {"model": task.model, "loss_func": task.loss_func}
    if method == "cleanlab":
        score, is_issue = peer(task, out_of_fold(task.data, seed, task.epochs, **fit))
        figures = audit_figures(task.wrong, score, task.wrong if is_issue is None else is_issue)
        return figures if is_issue is not None else {key: figures[key] for key in ("auroc", "average_precision")}
    fitted(task.data, seed, task.epochs, track := TrackSamples(), **fit)
    issues = label_issues(track).sort_index()
    return audit_figures(task.wrong, *by_label_issues(track)) | suggestions(name, task, issues)


def runs(quick: bool) -> Iterator[Run]:
    for name in ("masks",) if quick else TASKS:
        for seed in range(1 if quick else 3):
            for method in ("label_issues",) if quick else ("label_issues", "cleanlab"):
                yield {"task": name, "method": method, "seed": seed}, partial(run, name, method, seed, quick)
