"""Overhead, planning time and memory beside the last release, whose code comes from git."""

import ctypes
import io
import json
import pkgutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import patch

import numpy as np

from . import overhead, scale
from .runs import Result, Run

RELEASE, ROOT = "4c97c65", Path(__file__).parents[1]
LOADS = [(task, case) for task in ("load", "plan_loader") for case in ("TensorDataset", "map-style")]
M_MMAP_THRESHOLD = -3  # glibc maps fresh pages for each allocation over this setting
MEMORY_SCRIPT = """
import json, sys
sys.path[:0] = sys.argv[1:]
import fastai_dynsample, torch
assert fastai_dynsample.__file__.startswith(sys.argv[1])
from benchmarks import scale
torch.set_num_threads(1)
print(json.dumps(scale.memory({policy!r}, {classify}, 5 * 10**6)))
"""


@contextmanager
def release_folder() -> Iterator[str]:
    archive = subprocess.check_output(["git", "archive", RELEASE, "fastai_dynsample"], cwd=ROOT)
    with TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        yield folder


def on_release(suite: str) -> ModuleType:
    """A second copy of a suite's module in this process, which uses the release's package."""
    with release_folder() as folder, patch.dict(sys.modules), patch.object(sys, "path", [folder, *sys.path]):
        for name in [name for name in sys.modules if name.startswith(("fastai_dynsample", "benchmarks"))]:
            del sys.modules[name]
        module: ModuleType = pkgutil.resolve_name(f"benchmarks.{suite}")
        assert str(sys.modules["fastai_dynsample"].__file__).startswith(folder)
        return module


def tracking(case: str) -> Result:
    """A fit with TrackSamples. The release's takes the place of the stock fit."""
    return overhead.fit(case, False, on_release("overhead").TrackSamples)


def loading(task: str, case: str) -> Result:
    """Each side's time over the stock loader's."""
    then, now = (getattr(side, task)(case, False)["ratio"] for side in (on_release("overhead"), overhead))
    return {"then": then, "now": now, "ratio": now / then}


def planning(policy: str, n: int, epochs: int = 60) -> Result:
    """The two take turns at each epoch. Gives each one's median time, and the median ratio within an epoch."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # Else luck decides which side reuses the other's pages
    sides, labels = (on_release("scale"), scale), scale.skewed_labels(n)
    samplers = [side.dyn.PlanSampler(n, side.BS, side.POLICIES[policy](labels), n_epoch=8, seed=0) for side in sides]
    times = {"plan": np.zeros((epochs, 2)), "end_of_epoch": np.zeros((epochs, 2))}
    for epoch in range(epochs):
        for side in (0, 1) if epoch % 2 else (1, 0):
            times["end_of_epoch"][epoch, side] = scale.run_epoch(samplers[side], policy == "SkipNoisy")
            times["plan"][epoch, side] = scale.timed(partial(len, samplers[side]))
    result: Result = {}
    for field, seconds in times.items():
        (then, now), ratio = np.median(1000 * seconds, axis=0), np.median(seconds[:, 1] / seconds[:, 0])
        result |= {f"{field}_then_ms": then, f"{field}_now_ms": now, f"{field}_ratio": ratio}
    return result


def memory(policy: str, classify: bool) -> Result:
    """Each is measured in a fresh process."""
    command = [sys.executable, "-W", "ignore", "-c", MEMORY_SCRIPT.format(policy=policy, classify=classify)]
    with release_folder() as folder:
        then, now = (json.loads(subprocess.check_output([*command, code, str(ROOT)])) for code in (folder, str(ROOT)))
    result: Result = {}
    for field in ("held", "peak"):
        result |= {f"{field}_then": then[field], f"{field}_now": now[field], f"{field}_ratio": now[field] / then[field]}
    return result


def runs(quick: bool) -> Iterator[Run]:
    """There is no quick form: a source archive has no git history."""
    for case in () if quick else ("small CNN, gathering loader", "segmentation"):
        yield {"task": "fit", "case": case}, partial(tracking, case)
    for task, case in () if quick else LOADS:
        yield {"task": task, "case": case}, partial(loading, task, case)
    for policy in () if quick else scale.POLICIES:
        yield {"task": "plan", "policy": policy}, partial(scale.in_new_process, partial(planning, policy), 10**6)
    for policy, classify in () if quick else scale.MEMORY_CASES:
        key = {"task": "memory", "policy": policy, "stats": "classes" if classify else "losses"}
        yield key, partial(memory, policy, classify)
