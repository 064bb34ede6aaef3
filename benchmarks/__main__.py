"""Runs the suites. Each finished run is stored at once, so an interrupted command goes on where it stopped."""

import argparse
import json
import time
import warnings
from pathlib import Path

import torch

from . import (
    audit,
    audit_scale,
    faster,
    fine_tunes,
    groups,
    instructions,
    long_tail,
    noise,
    other_tasks,
    overhead,
    padding,
    people,
    rare,
    release,
    review,
    saving,
    scale,
    streams,
    trainer_overhead,
    trainers,
)
from .runs import RESULTS, Suite, hardware

SUITES: dict[str, Suite] = {
    "long_tail": long_tail.runs,
    "rare": rare.runs,
    "groups": groups.runs,
    "faster": faster.runs,
    "fine_tunes": fine_tunes.runs,
    "padding": padding.runs,
    "trainers": trainers.runs,
    "instructions": instructions.runs,
    "audit": audit.runs,
    "audit_scale": audit_scale.runs,
    "review": review.runs,
    "noise": noise.runs,
    "people": people.runs,
    "other_tasks": other_tasks.runs,
    "overhead": overhead.runs,
    "trainer_overhead": trainer_overhead.runs,
    "saving": saving.runs,
    "scale": scale.runs,
    "streams": streams.runs,
    "release": release.runs,
}


def run_suite(name: str, folder: Path, quick: bool, task: str | None) -> None:
    path = folder / f"{name}.jsonl"
    done = [json.loads(line)["run"] for line in path.read_text().splitlines()] if path.exists() else []
    todo = [(key, run) for key, run in SUITES[name](quick) if key not in done and task in (None, key.get("task"))]
    for i, (key, run) in enumerate(todo, 1):
        print(f"[{name} {i}/{len(todo)}] {key}", end=" ", flush=True)
        start, result = time.perf_counter(), {name: float(f"{value:.6g}") for name, value in run().items()}
        print(f"{result} ({time.perf_counter() - start:.0f} s)", flush=True)
        with path.open("a") as file:
            file.write(json.dumps({"run": key, **result}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--task", help="only the runs of this task")
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny data, with no download; needs --out")
    parser.add_argument("--out", type=Path, help="the folder for results; by default the one that the docs read")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    if args.quick and not args.out:
        parser.error("--quick needs --out, to keep its figures apart from the real ones")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="fastai")
    folder = args.out or RESULTS
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hardware.json").write_text(json.dumps(hardware(), indent=1) + "\n")
    for name in args.suites or SUITES:
        run_suite(name, folder, args.quick, args.task)


if __name__ == "__main__":
    main()
