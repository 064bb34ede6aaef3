"""Turns the results into the tables and the plot of the docs. Run it as a module to redraw the plot."""

import json
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown

from .runs import RESULTS

PLOT = RESULTS.parents[1] / "nbs" / "images" / "accuracy_against_passes.png"


def load(suite: str, **only: Any) -> pd.DataFrame:
    """A suite's runs, a row each, keeping those whose fields have the values given."""
    rows = map(json.loads, (RESULTS / f"{suite}.jsonl").read_text().splitlines())
    df = pd.DataFrame([row.pop("run") | row for row in rows])
    for name, value in only.items():
        df = df[df[name].isin(value if isinstance(value, list) else [value])]
    return df


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Any:
    lines = [header, ["---"] * len(header), *rows]
    return Markdown("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))


def table(df: pd.DataFrame, by: Sequence[str], columns: dict[str, tuple[str, str]]) -> Any:
    """A row for each value of `by`. A column is a field and a format; a final ± adds the spread over seeds."""

    def cell(values: Any, form: str) -> str:
        if values.isna().all():
            return ""
        spread = f" ± {values.std():{form[:-1]}}" if form.endswith("±") else ""
        return f"{values.mean():{form.rstrip('±')}}{spread}"

    def key(value: Any) -> str:
        return f"{value:,.10g}" if isinstance(value, float | int) else str(value)

    df = df.sort_values(list(by), key=lambda column: pd.factorize(column)[0])  # Each in order of first appearance
    groups = df.groupby(list(by), sort=False)
    rows = [[*map(key, keys), *(cell(runs[field], form) for field, form in columns.values())] for keys, runs in groups]
    return markdown([*(name.capitalize() for name in by), *columns], rows)


def hardware() -> Any:
    return Markdown(
        ", ".join(f"{name}: {value}" for name, value in json.loads((RESULTS / "hardware.json").read_text()).items())
        + "."
    )


def draw_plot() -> None:
    runs, (figure, ax) = load("faster", task="fashion"), plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    runs["method"] = runs.method.replace(dict.fromkeys(["full", "fewer epochs"], "plain: 4, 6 and 12 epochs"))
    runs.loc[(runs.method == "SkipEasy") & (runs.budget == "auto"), "method"] = "SkipEasy('auto')"
    for (method, of_method), marker in zip(runs.groupby("method", sort=False), "os^Dv*", strict=True):
        points = of_method.groupby(of_method.budget.astype(str))
        mean = points[["passes", "accuracy"]].mean().assign(spread=points.accuracy.std()).sort_values("passes")
        ax.errorbar(mean.passes, mean.accuracy, mean.spread, marker=marker, capsize=3, label=str(method))
    ax.set(xlabel="passes over the training set", ylabel="test accuracy, %", title="Fashion-MNIST, 5 seeds")
    ax.set_xlim(left=0)
    ax.grid(alpha=0.3)
    ax.legend(loc="lower right")
    figure.savefig(PLOT, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw_plot()
