"""Runs on two ranks. test_trainer_ranks.py judges the results."""

import shutil
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from adapters import LR, TRAINERS, Fit, each_loss, new_model, train
from hugging_face import TASKS, weights_of
from launch import run_scenarios
from support import ARRANGE, FEW, KEEP_THE_EPOCH, POLICIES, stats_of, tensors
from torch.utils.data import TensorDataset
from trainers import CHANGING, SKEWED, falling

import fastai_dynsample as dyn

DATA = TensorDataset(*tensors(91))  # Six steps, the last with a padding row
FLAGS = {"Lightning": {"devices": 2, "strategy": "ddp"}, "Trainer": {"ddp_backend": "gloo"}}


def tracked(policies, n):
    return [*policies(n, seed=3), dyn.TrackSamples()]


def result(fit, policies):
    return {"weights": fit.parameters, "epochs": fit.epochs, "stats": stats_of(policies[0])}


def trained(adapter, make, epochs=4, **options):
    fit = train(adapter, policies := make(), epochs, flags=FLAGS[adapter], **options)
    return result(fit, policies) | {"rates": fit.seen.rates, "validated": fit.seen.validated}


def plain(make, data, shuffle, accumulate, evens_out):
    """The oracle: a loop that averages the ranks' gradients by hand."""
    fit, loader = Fit(new_model()), dyn.PlanLoader(data, 8, policies := make(), n_epoch=3, shuffle=shuffle)
    for _ in range(3):
        length = len(loader)
        for step, (idx, x, y) in enumerate(loader):
            fit.note(idx, x, length, step == 0)
            losses = F.cross_entropy(loader.adjust(pred := fit.model(x)), y, reduction="none")
            group = min(accumulate, length - step // accumulate * accumulate) if evens_out else accumulate
            ((losses * loader.weights(idx)).mean() / group / 2).backward()
            loader.update(idx, each_loss(pred, y), pred=pred, yb=y)
            for parameter in fit.model.parameters() if (step + 1) % accumulate == 0 or step + 1 == length else ():
                torch.distributed.all_reduce(parameter.grad)
                parameter.data, parameter.grad = parameter.data - LR * parameter.grad, None
    return result(fit, policies)


def real_model(name, policies, n, averages=False, **options):
    trainer = TASKS[name].trainer(policies, data=TASKS[name].dataset(n), **FLAGS["Trainer"] | options)
    if averages and name == "classes":  # BERT ignores the count of labels, so the stock Trainer sums the batches' means
        trainer.model_accepts_loss_kwargs = False
    trainer.train()
    return {"weights": weights_of(trainer.model), "stats": policies and stats_of(trainer)}


def fails_on_rank_1(stats):
    if torch.distributed.get_rank() == 1 and stats.epochs > 1:
        raise KeyError("the user's own mistake")
    return stats.loss < 0


def scenarios():
    """The first makes its PlanLoader before Lightning has made the process group, as a user's script does."""
    for adapter in TRAINERS:
        for name in FEW:
            keeps = name in KEEP_THE_EPOCH  # The stock Trainer's order trains on its padding, so these have none
            data = TensorDataset(*tensors(80)) if keeps else DATA
            make = partial(tracked, POLICIES[name], len(data))
            options = {"data": data, "shuffle": not keeps, "accumulate": 2}
            yield f"{adapter} {name}", partial(trained, adapter, make, 3, **options)
            evens_out = adapter == "Trainer" and name not in ARRANGE
            yield f"plain {adapter} {name}", partial(plain, make, evens_out=evens_out, **options)
        for name in "grows", "shrinks":
            fit = partial(trained, adapter, lambda name=name: [CHANGING[name][0]()], data=SKEWED, schedule=falling)
            yield f"{adapter} {name}", partial(fit, validate=True, save_every=22)
            yield f"{adapter} {name} resumed", partial(fit, validate=True, resume=22)
            yield "", torch.distributed.barrier
            yield "", lambda: torch.distributed.get_rank() or shutil.rmtree("saved")
        yield f"{adapter} nothing left", partial(trained, adapter, lambda: [dyn.PruneSamples(lambda s: s.seen > 1)])
        yield f"{adapter} error", partial(trained, adapter, lambda: [dyn.PruneSamples(fails_on_rank_1)])
    for name in "classes", "causal":
        options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
        yield f"stock {name}", partial(real_model, name, None, 21, **options)
        yield f"tracked {name}", partial(real_model, name, dyn.TrackSamples(), 21, **options)
        policies = [dyn.WeightSamples(np.linspace(0, 2, 32)), dyn.TrackSamples()]
        options = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
        yield (
            f"weighted {name}",
            partial(real_model, name, policies, 32, True, gradient_accumulation_steps=2, **options),
        )


if __name__ == "__main__":
    run_scenarios(scenarios())
