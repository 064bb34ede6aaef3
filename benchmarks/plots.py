"""Accuracy against time for each method. Run it as a module to redraw the docs' two plots."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from .report import of_faster, of_fine_tunes
from .runs import RESULTS

IMAGES = RESULTS.parents[1] / "nbs" / "images"
PLAIN = "plain, and with fewer epochs"
LOOKS = {  # For each line of the legend: what the names of its methods match, its colour and its marker
    PLAIN: (r"full|\d epochs?|fewer epochs [\d.]+|BatchByLength", "0.25", "o"),
    "random subsets": (r"random .*", "0.6", "X"),
    "InfoBatch": ("InfoBatch", "tab:brown", "v"),
    "freeze_to(1)": (r"freeze_to\(1\)", "tab:purple", "P"),
    "SampleByLoss": ("SampleByLoss.*", "tab:olive", "^"),
    "SkipEasy, fixed budgets": (r"SkipEasy [\d.]+", "tab:cyan", "s"),
    "SkipEasy, smaller batches": (r"SkipEasy .*tuned", "tab:green", "d"),
    "fewer epochs, smaller batches": (r"fewer epochs .*tuned", "0.45", "d"),
    "SkipEasy('auto')": ("SkipEasy auto", "tab:blue", "D"),
    "FreezeSettled": ("FreezeSettled", "tab:red", "*"),
}


def _panel(ax: Any, methods: pd.DataFrame) -> None:
    """A regression has no accuracy, so its loss stands in, with the lowest on top."""
    has_accuracy = methods.accuracy.notna().any()
    value, error = ("accuracy", "error") if has_accuracy else ("test_loss", "loss_error")
    for label, (pattern, colour, marker) in LOOKS.items():
        points = methods[methods.method.str.fullmatch(pattern)].dropna(subset="time").sort_values("time")
        if len(points):
            size = 11 if marker == "*" else 6
            ax.errorbar(points.time, points[value], points[error], c=colour, marker=marker, ms=size, lw=1, label=label)
    ax.set(
        xlim=(0, 120), xlabel="% of the plain fit's time", ylabel="test accuracy, %" if has_accuracy else "test loss"
    )
    ax.yaxis.set_inverted(not has_accuracy)
    ax.grid(alpha=0.3)


def draw(methods: pd.DataFrame, name: str) -> None:
    """A panel for each task on which the baselines ran, and a last one for the legend."""
    tasks = methods.task[methods.method == "InfoBatch"]
    rows = -(-(len(tasks) + 1) // 3)
    figure, axes = plt.subplots(rows, 3, figsize=(10, 3 * rows), layout="constrained", squeeze=False)
    handles: dict[str, Any] = {}
    for ax, task in zip(axes.flat, tasks):
        _panel(ax, methods[methods.task == task])
        ax.set_title(task)
        handles |= dict(zip(*reversed(ax.get_legend_handles_labels())))
    for ax in axes.flat[len(tasks) :]:
        ax.axis("off")
    labels = [label for label in LOOKS if label in handles]
    axes.flat[len(tasks)].legend([handles[label] for label in labels], labels, loc="center", frameon=False)
    figure.savefig(IMAGES / f"{name}.png", dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    draw(of_fine_tunes(), "fine_tunes")
    draw(of_faster(), "long_fits")
