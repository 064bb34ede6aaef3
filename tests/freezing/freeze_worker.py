"""Runs on two ranks. test_freeze_trainer.py judges the results."""

from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from fastai.callback.all import GradientAccumulation
from fastai.distributed import DistributedDL
from hugging_face import weights_of
from launch import run_scenarios
from settling import RATES, encoder_trainer, settling_learner
from support import broadcast_on_cpu

import fastai_dynsample as dyn


def result(model, first, freeze, fit):
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(first.weight.detach().clone()))
    fit()
    return {
        "weights": weights_of(model),
        "frozen": freeze.frozen,
        "reused": freeze.state_dict()["reused"],
        "still": torch.equal(seen[len(seen) // 2], seen[-1]) and not torch.equal(seen[0], seen[-1]),
        "trains": all(parameter.requires_grad for parameter in model.parameters()),
    }


def under_a_learner(company, max_gb):
    learn, freeze = settling_learner(), dyn.FreezeSettled(max_gb)
    with learn.distrib_ctx(sync_bn=False):
        fit = partial(learn.fit, 16, RATES, cbs=[freeze, *company()])
        return result(learn.model, learn.model.first, freeze, fit)


def under_the_trainer(options, max_gb):
    trainer = encoder_trainer([freeze := dyn.FreezeSettled(max_gb)], rows=384, ddp_backend="gloo", **options)
    return result(trainer.model, trainer.model.bert.embeddings.word_embeddings, freeze, trainer.train)


SCENARIOS = {
    "Learner": partial(under_a_learner, list),
    "Learner, accumulating": partial(under_a_learner, lambda: [GradientAccumulation(16)]),
    "Learner, SkipEasy": partial(under_a_learner, lambda: [dyn.SkipEasy(0.7, seed=0)]),
    "Trainer": partial(under_the_trainer, {}),
    "Trainer, strict": partial(
        under_the_trainer, {"ddp_find_unused_parameters": False, "gradient_accumulation_steps": 2}
    ),
}

if __name__ == "__main__":
    DistributedDL._broadcast = broadcast_on_cpu
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(((name, gb), partial(fit, gb)) for name, fit in SCENARIOS.items() for gb in (2, 0))
