"""Runs on every rank. test_objective.py judges the results."""

from datetime import timedelta
from functools import partial

import torch.distributed as dist
from fastai.distributed import DistributedDL
from launch import run_scenarios
from objective import Case
from support import broadcast_on_cpu

SEEDS = range(1000, 1020)

if __name__ == "__main__":
    DistributedDL._broadcast = broadcast_on_cpu
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios((seed, partial(Case(seed).measured, on_ranks=True)) for seed in SEEDS)
