"""Runs on two ranks. test_two_ranks.py judges the results."""

from functools import partial
from pathlib import Path

import numpy as np
from accelerate import PartialState
from datasets import load_from_disk
from language_models import SETUPS, flat, watched
from launch import run_scenarios
from support import stats_of

import fastai_dynsample as dyn

MANY = 32
WEIGHTS = np.random.default_rng(0).permutation(np.linspace(0, 2, MANY))
CAPPED = "Trainer, padding-free", "SFT", "SFT, packing", "DPO"


def dataset(name, n):
    if "stored reference" not in name:
        return SETUPS[name].dataset(n)
    with PartialState().main_process_first():  # TRL's ranks share the reference's outputs in the dataset's folder
        if not Path(folder := f"pairs {n}").exists():
            SETUPS[name].dataset(n).save_to_disk(folder)
    return load_from_disk(folder)


def fit(name, weights, more=(), checkpoint=None, n=MANY, **options):
    policies = None if weights is None else [dyn.WeightSamples(weights), dyn.TrackSamples("source"), *more]
    options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2} | options
    updates = watched(trainer := SETUPS[name].trainer(policies, dataset(name, n), logging_steps=1, **options))
    trainer.train(checkpoint)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {"weights": flat(trainer.model), "updates": updates, "stats": policies and stats_of(trainer), "logs": logs}


def scenarios():
    for name in SETUPS:
        yield f"stock {name}", partial(fit, name, None, n=13)  # The last step is padded
        yield f"ones {name}", partial(fit, name, np.ones(13), n=13)
        yield f"weighted {name}", partial(fit, name, WEIGHTS, ddp_find_unused_parameters=True)
    for name in CAPPED:
        capped = partial(fit, name, WEIGHTS, gradient_accumulation_steps=1)
        saving = {"save_strategy": "steps", "save_steps": 2}
        yield f"capped {name}", partial(capped, [dyn.BatchByLength(max_tokens=40)], **saving)
        yield f"resumed {name}", partial(capped, [dyn.BatchByLength(max_tokens=40)], "saved/checkpoint-2")


if __name__ == "__main__":
    run_scenarios(scenarios())
