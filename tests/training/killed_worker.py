"""Runs one script unbroken, and then killed again and again until it ends. test_killed.py judges the folders.

Each run is a forked process, which saves the time of the imports.
"""

import gc
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from fastai.callback.all import Callback, GradientAccumulation
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.distributed import DistributedDL
from fastai.learner import Learner
from fastai.torch_core import params
from support import POLICIES, Items, broadcast_on_cpu, quiet, stats_of, tensors
from torch import nn
from torch.utils.data import DataLoader

import fastai_dynsample as dyn

EVERY, KILLS = 3, 4
SCENARIOS = {
    "no policy": {},
    "no policy, workers": {"workers": 2, "fine_tune": True},
    "own order": {"policies": "track", "accumulate": True},
    "torch loader": {"policies": "bandit", "workers": 2, "loader": DataLoader},
    "composed": {"policies": "composed", "fine_tune": True, "accumulate": True},
    "composed, workers": {"policies": "composed", "workers": 2},
    "counts while planning": {"policies": "custom"},
    "ranks": {"policies": "easy", "world": 2, "fine_tune": True, "accumulate": True},
    "ranks, no policy": {"world": 2},
}


def append(name, value):
    with open(name, "a") as file:
        file.write(json.dumps(value) + "\n")


class Augmented(Items):
    """Logs its reads, also from workers, and adds noise from every global generator."""

    def __getitem__(self, i):
        append(self.log, int(i))
        noise = torch.rand(5) + random.random() + np.random.rand() if self.is_noisy else torch.zeros(5)
        return self.x[i] + 0.1 * noise * (torch.arange(5) > 0), self.targets[i]


class Body(nn.Sequential):
    def forward(self, x):
        return super().forward(x[:, 1:])


class Witness(Callback):
    """Logs each batch. After `steps` of them it kills the process, at once or in the middle of the next save."""

    run_valid = False

    def __init__(self, log, steps, in_save):
        self.log, self.steps, self.in_save = log, steps, in_save

    def before_batch(self):
        append(self.log, [self.n_epoch, self.epoch, self.iter, self.x[:, 0].long().tolist()])

    def after_backward(self):
        self.steps -= 1
        if self.steps == 0 and self.in_save:
            np.savez = self.die_in_save
        elif self.steps == 0:
            os.killpg(0, signal.SIGKILL)

    @staticmethod
    def die_in_save(file, **arrays):
        file.write(b"half"), file.flush(), os.killpg(0, signal.SIGKILL)


def script(run, rank, kill, policies=None, workers=0, loader=TfmdDL, world=1, fine_tune=False, accumulate=False):
    os.setsid()  # So that the kill takes this run's workers too, and nothing else
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1")
        DistributedDL._broadcast, store = broadcast_on_cpu, f"file://{Path.cwd()}/store{run}"
        dist.init_process_group("gloo", store, timedelta(seconds=60), world, rank)
    set_seed(0)
    data = Augmented(*tensors(92))
    data.log, data.is_noisy = f"reads.{run}.{rank}", loader is TfmdDL  # A torch worker's generators are not restored
    train = loader(data, 8, shuffle=True, num_workers=workers)
    dls = DataLoaders(train, TfmdDL(Items(*tensors(16, seed=1)), 8, num_workers=0), device="cpu")
    body = Body(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3))
    model, loss_func = nn.Sequential(body, nn.Linear(12, 3)), nn.CrossEntropyLoss()
    learn = quiet(Learner(dls, model, loss_func, splitter=lambda model: [params(part) for part in model]))
    policies = POLICIES[policies](92) if policies else []
    witness = Witness(f"batches.{run}.{rank}", *kill)
    witness.order = -5
    cbs = [*policies, dyn.Checkpoint("run.npz", EVERY), witness, *[GradientAccumulation(32)] * accumulate]
    set_seed(rank + 1)
    with learn.distrib_ctx(sync_bn=False) if world > 1 else nullcontext():
        learn.fine_tune(3, 0.02, cbs=cbs) if fine_tune else learn.fit_one_cycle(4, 0.02, cbs=cbs)
    result = {
        "model": {name: value.cpu().numpy() for name, value in model.state_dict().items()},
        "stats": stats_of(policies[0]) if policies else None,
        "values": [list(row) for row in learn.recorder.values],
        "lrs": learn.recorder.lrs,
    }
    Path(f"result.{rank}").write_bytes(pickle.dumps(result))


def launch(run, options, kill=(-1, False), victim=0):
    """Run the script on every rank, and give the victim's exit code."""
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=script, args=(run, rank, kill if rank == victim else (-1, False)), kwargs=options
        )
        for rank in range(options.get("world", 1))
    ]
    for process in ranks:
        process.start()
    ranks[victim].join()
    for process in ranks:
        if ranks[victim].exitcode and process.is_alive():
            process.kill()
        process.join()
    return ranks[victim].exitcode


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports much of torch
    gc.freeze()
    root, dice = Path(sys.argv[1]), np.random.default_rng(0)
    for name, options in SCENARIOS.items():
        for kind in "unbroken", "killed":
            (root / name / kind).mkdir(parents=True)
            os.chdir(root / name / kind)
            steps = len((root / name / "unbroken/batches.0.0").read_text().splitlines()) if kind == "killed" else 0
            for run in range(KILLS if steps else 0):
                in_save = run % 2 == 1
                victim = 0 if in_save else run // 2 % options.get("world", 1)  # Rank 0 writes
                append("exits", launch(run, options, (int(dice.integers(2, steps // KILLS + 2)), in_save), victim))
            append("exits", launch(KILLS if steps else 0, options))
