"""What a suite is, and where its results go."""

import os
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"

Result = dict[str, float]
Run = tuple[dict[str, Any], Callable[[], Result]]  # What names a run, and what makes it
Suite = Callable[[bool], Iterator[Run]]  # Given whether to be quick


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    versions = {name: version(name) for name in ("torch", "fastai", "numpy")}
    return {"cpu": cpu, "cores": os.cpu_count(), "threads used": 1, "python": platform.python_version(), **versions}
