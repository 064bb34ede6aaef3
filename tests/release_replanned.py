"""The runs behind `fixtures/4c97c65/replanned`, which that commit wrote with `write`. Never call it again.

Each is from the middle of an epoch that later releases plan otherwise.
"""

import json
import shutil
from contextlib import chdir, suppress
from tempfile import TemporaryDirectory

import release_4c97c65 as stored
import torch
from release_4c97c65 import ROWS, SAVED_AFTER, SAVED_STEPS, Net, Stop, loop_for, run_epoch

import fastai_dynsample as dyn

FOLDER = stored.FOLDER / "replanned"
GROUPS, BINS = ROWS * 2 // 5, (8 + ROWS % 4).astype(str)  # As text, 10 and 11 sort before 8 and 9
RUNS = {
    "bins": lambda: [dyn.BatchByBin(BINS, shuffle_bins=True)],
    "balance": lambda: [dyn.BalanceClasses(), dyn.TrackSamples()],
    "together": lambda: [dyn.BalanceClasses(), dyn.KeepTogether(GROUPS)],
}


def write():
    FOLDER.mkdir()
    reached = {}
    with TemporaryDirectory() as folder, chdir(folder):
        for run, policies in RUNS.items():
            loader = loop_for(dyn.PlanLoader, policies())
            for _ in range(SAVED_AFTER):
                run_epoch(loader)
            reached[f"loader {run}"] = run_epoch(loader, SAVED_STEPS)
            torch.save(loader.state_dict(), FOLDER / f"loader-{run}.pt")
        with suppress(KeyboardInterrupt):
            stored.with_checkpoint(model := Net(), RUNS["bins"](), Stop())
        shutil.move("run.npz", FOLDER / "checkpoint-bins.npz")
        reached["checkpoint bins"] = model.batches[-SAVED_STEPS:]
    (FOLDER / "reached.json").write_text(json.dumps(reached) + "\n")
