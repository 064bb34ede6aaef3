"""Turns the results into the tables of the docs."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
from IPython.display import Markdown

from .runs import RESULTS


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


def against_full(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each task and method, beside that task's plain fit. The time is that of the runs on a CPU."""
    runs = runs.assign(seconds=runs.seconds.where(runs.device == "cpu") if "device" in runs else runs.cpu_seconds)
    groups = runs.groupby(["task", "method"], sort=False)
    found = groups[["accuracy", "test_loss", "passes", "seconds"]].mean().assign(seeds=groups.size())
    found = found.assign(error=groups.accuracy.sem(), loss_error=groups.test_loss.sem()).reset_index()
    base = found[found.method == "full"].set_index("task").reindex(found.task).reset_index()
    return found.assign(
        usual=base.accuracy,
        gain=found.accuracy - base.accuracy,
        gain_error=(found.error**2 + base.error**2) ** 0.5,
        loss_rise=100 * (found.test_loss / base.test_loss - 1),
        share=100 * found.passes / base.passes,
        time=100 * found.seconds / base.seconds,
        faster=base.seconds / found.seconds,
    )


def of_faster() -> pd.DataFrame:
    runs = load("faster")
    named = runs.method.where(runs.budget == 1, runs.method + " " + runs.budget.astype(str))
    tuned = runs.task == "fashion_tuned"
    return against_full(runs.assign(task=runs.task.mask(tuned, "fashion"), method=named.mask(tuned, named + ", tuned")))


def of_fine_tunes() -> pd.DataFrame:
    text = (
        load("padding", task="fit").assign(task="MiniLM on Banking77").replace({"method": {"random batches": "full"}})
    )
    return against_full(pd.concat([load("fine_tunes"), text], ignore_index=True))
