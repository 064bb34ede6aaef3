"""The two label audits that are compared, and how an audit is scored."""

from typing import Any

import torch
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.model_selection import KFold, StratifiedKFold
from torch import Tensor

from fastai_dynsample import label_issues

from .data import Data
from .runs import Result
from .training import LR, learner

FOLDS = 4
Audit = tuple[Any, Any]  # Each row's score, higher for the more suspect, and a mask of those that are flagged


def audit_figures(wrong: Any, score: Any, is_issue: Any) -> Result:
    figures = {"flagged": 100 * is_issue.mean()}
    if wrong.any():
        figures |= {"auroc": roc_auc_score(wrong, score), "average_precision": average_precision_score(wrong, score)}
        figures |= {"f1": f1_score(wrong, is_issue), "precision": 100 * wrong[is_issue].sum() / max(is_issue.sum(), 1)}
    return figures


def by_label_issues(source: Any) -> Audit:
    issues = label_issues(source).sort_index()
    return issues.score.to_numpy(), issues.is_issue.to_numpy(bool, na_value=False)


def fitted(data: Data, seed: int, epochs: int, cbs: Any = None, **learner_kwargs: Any) -> Any:
    """A Learner after a fit that spends no time on validation. `get_preds` predicts the test rows."""
    learn = learner(data, seed, **learner_kwargs)
    valid, learn.dls.valid = learn.dls.valid, learn.dls.valid.new(n=0)
    learn.fit_one_cycle(epochs, LR, cbs=cbs)
    learn.dls.valid = valid
    return learn


def out_of_fold(data: Data, seed: int, epochs: int, **learner_kwargs: Any) -> Tensor:
    """Each training row's prediction by a model that was fitted without it, as cleanlab needs."""
    splitter = StratifiedKFold if data.y.ndim == 1 and not data.y.is_floating_point() else KFold
    parts, rows = [], []
    for inside, outside in splitter(FOLDS, shuffle=True, random_state=seed).split(data.y, data.y):
        fold = Data(data.rows(inside).train, data.rows(outside).train)
        parts.append(fitted(fold, seed, epochs, **learner_kwargs).get_preds()[0])
        rows.append(torch.tensor(outside))
    return torch.cat(parts)[torch.cat(rows).argsort()].as_subclass(Tensor)


def by_cleanlab(y: Tensor, probabilities: Tensor) -> Audit:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    given = y.numpy(), probabilities.double().numpy()
    return -get_label_quality_scores(*given), find_label_issues(*given, n_jobs=1)
