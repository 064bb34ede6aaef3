"""cleanlab's Datalab, as the peer of `audit_data`."""

import contextlib
import io
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

KINDS = ("label", "near_duplicate", "outlier")  # Those that `audit_data` looks for too


def logistic_probabilities(features: Any, labels: Any) -> Any:
    """Out of five folds, as Datalab's tutorials make them. The penalty did best on CIFAR-10N's tuning rows."""
    model = LogisticRegression(C=0.3, max_iter=300)
    return cross_val_predict(model, normalize(features - features.mean(0)), labels, method="predict_proba")


def datalab(features: Any, labels: Any = None, probabilities: Any = None, kinds: tuple[str, ...] = KINDS) -> Any:
    from cleanlab import Datalab

    data = pd.DataFrame({"label": np.zeros(len(features), int) if labels is None else labels})
    lab = Datalab(data, label_name=None if labels is None else "label")
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(features=features, pred_probs=probabilities, issue_types={kind: {} for kind in kinds})
    return lab


def issues_of(lab: Any, kind: str) -> tuple[Any, Any]:
    """Each row's score, higher for the more suspect, and a mask of those that are flagged."""
    issues = lab.get_issues(kind)
    return -issues[f"{kind}_score"].to_numpy(), issues[f"is_{kind}_issue"].to_numpy()
