"""Runs a script's scenarios on several ranks at once. Each one's result, or its error, is pickled for the tests."""

import gc
import os
import pickle
import sys
import traceback
from contextlib import chdir
from pathlib import Path

import torch
from support import ROOT, assert_same_stats, run_ranks


def run_scenarios(scenarios):
    """The script's side."""
    results = {}
    gc.set_threshold(100_000)
    gc.freeze()
    for name, scenario in scenarios:
        gc.collect()
        gc.freeze()  # As in conftest.py
        try:
            results[name] = scenario()
        except Exception as error:
            results[name] = (type(error), str(error), traceback.format_exc())
    Path(sys.argv[1], f"{os.environ['RANK']}.pkl").write_bytes(pickle.dumps(results))
    torch.distributed.destroy_process_group()


class Launch:
    def __init__(self, script, world, folder, forked=True):
        self.world, self.folder = world, folder
        with chdir(folder):
            run_ranks(world, ROOT / "tests" / script, folder, forked=forked)
        self.results = [pickle.loads((folder / f"{rank}.pkl").read_bytes()) for rank in range(world)]

    def __getitem__(self, name):
        results = [rank[name] for rank in self.results]
        assert not any(isinstance(result, tuple) for result in results), results[0][-1]
        return results

    def errors(self, name):
        return [rank[name][:2] for rank in self.results]

    def in_step(self, name):
        """The results, after checking that the ranks took equal steps and ended equal."""
        first, *others = results = self[name]
        for other in others:
            assert [list(map(len, epoch)) for epoch in other["epochs"]] == [
                list(map(len, epoch)) for epoch in first["epochs"]
            ]
            assert torch.equal(first["weights"], other["weights"]) and first["weights"].isfinite().all()
            assert_same_stats(first["stats"], other["stats"])
        return results

    def steps(self, name, epoch=0):
        return list(zip(*(rank["epochs"][epoch] for rank in self.in_step(name))))
