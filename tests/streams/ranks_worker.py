"""Each rank's side of test_ranks.py."""

import copy
import os
from datetime import timedelta

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from fastai.distributed import DistributedDL
from launch import run_scenarios
from streamed import (
    ByWorker,
    Plain,
    Stateful,
    Unrepeatable,
    X,
    Y,
    easy,
    epoch_of,
    hugging_face,
    learner_of,
    loader_of,
    new_model,
    number,
    steps_of,
    web_dataset,
)
from support import broadcast_on_cpu, parameters
from torch.nn.parallel import DistributedDataParallel
from trainers import Model, arguments, as_inputs, lightning_trainer

import fastai_dynsample as dyn
from fastai_dynsample import Stream
from fastai_dynsample.lightning import Sampling
from fastai_dynsample.transformers import SamplingTrainer

RANK, N = int(os.environ["RANK"]), 203
EDGES = [0, 150, N, N]  # The last rank has nothing


def uneven(kind=Plain):
    return kind(EDGES[RANK], EDGES[RANK + 1])


def epochs(source, policies=(), workers=0, **options):
    loader = loader_of(Stream(source, **{"window": 32} | options), policies, num_workers=workers)
    return [epoch_of(loader), epoch_of(loader)]


def own_shards():
    os.makedirs(f"rank {RANK}"), os.chdir(f"rank {RANK}")
    return web_dataset(0, 10, 50, 120, N, nodesplitter=wds.split_by_node).shuffle(20)


def shuffled_by_rank():
    return ((X[i], Y[i]) for i in np.random.default_rng(RANK).permutation(N))


def augmented_by_rank():
    noise = torch.Generator().manual_seed(RANK)
    return ((X[i] + torch.rand(5, generator=noise), i * i % 31) for i in range(N))


def fails_on_rank_1():
    yield from Plain(1000 * RANK, 1000 * RANK + 100)
    assert RANK != 1, "the disk is gone"
    yield from Plain(1000 * RANK + 100, 1000 * RANK + 200)


def ddp():
    loader = loader_of(Stream(uneven(), key=number, window=32), dyn.TrackSamples())
    model = DistributedDataParallel(new_model())
    steps = list(steps_of(loader, model, 1))
    return {"steps": steps, "parameters": [p.detach() for p in model.parameters()], "stats": loader.stats.to_df()}


def resumed():
    def make():
        stream = Stream({"a": uneven(Stateful), "b": Plain(1000, 1040)}, key=number, length=150, window=16)
        return loader_of(stream, [dyn.PruneSamples(easy), dyn.BatchByBin(lambda item: number(item) % 2)], n_epoch=3)

    loader, model, steps, saved = make(), new_model(), [], {}
    for step in steps_of(loader, model, 3):
        steps.append(step)
        if len(steps) % 4 == 0:
            dist.broadcast_object_list(state := [loader.state_dict()])
            saved[len(steps)] = state[0], copy.deepcopy(model)
    found = []
    for done, (state, model) in saved.items():
        (again := make()).load_state_dict(state)
        found.append(
            list(steps_of(again, model, 3)) == steps[done:] and again.stats.to_df().equals(loader.stats.to_df())
        )
    return found


def saved_at_the_end():
    epoch_of(loader := loader_of(Stream(Plain(0, N))))
    at_the_end = loader.state_dict()
    epoch_of(loader := loader_of(Stream(Plain(0, N), length=100)))
    return [at_the_end, loader.state_dict()]


def under_a_learner():
    learn, policy = learner_of(Stream(uneven(), key=number, length=N, window=32)), dyn.TrackSamples()
    with learn.distrib_ctx(sync_bn=False):
        learn.fit_one_cycle(2, cbs=policy)
    return {"parameters": [parameters(learn)], "stats": policy.stats.to_df()}


def under_the_trainer():
    args = arguments(per_device_train_batch_size=8, num_train_epochs=2, gradient_accumulation_steps=2, logging_steps=3)
    stream = Stream({"all": uneven()}, key=number, length=N, window=32)
    trainer = SamplingTrainer(Model(new_model()), args, as_inputs, stream, policies=dyn.TrackSamples())
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return {"parameters": [p.detach() for p in trainer.model.parameters()], "stats": trainer.stats.to_df()}


def under_lightning():
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_model()

        def training_step(self, batch):
            idx, x, y = batch
            return loader.loss(idx, F.cross_entropy(self.net(x), y, reduction="none"))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = loader_of(Stream({"all": uneven()}, key=number, window=32), dyn.TrackSamples())
    lightning_trainer([Sampling()], strategy="ddp", devices=3, max_epochs=2, log_every_n_steps=3).fit(
        module := Module(), loader
    )
    return {"parameters": [p.detach() for p in module.parameters()], "stats": loader.stats.to_df()}


SCENARIOS = {
    "the same on all": lambda: epochs(Plain(0, N)),
    "the same, split by worker": lambda: epochs(ByWorker(0, N), workers=2),
    "uneven": lambda: epochs(uneven()),
    "uneven, with a length": lambda: epochs(uneven(), length=N),
    "uneven, by length": lambda: epochs(uneven(), dyn.BatchByLength(lambda item: 1 + number(item) % 9, max_tokens=30)),
    "uneven, in bins": lambda: epochs(uneven(), dyn.BatchByBin(lambda item: number(item) % 3)),
    "uneven and unrepeatable": lambda: epochs(uneven(Unrepeatable), key=number),
    "Hugging Face": lambda: epochs(hugging_face(0, N)),
    "Hugging Face, split": lambda: epochs(split_dataset_by_node(hugging_face(0, N, 6), RANK, 3)),
    "WebDataset": lambda: epochs(own_shards()),
    "mixed": lambda: epochs({"a": uneven(), "b": Plain(1000, 1020)}, shares={"a": 3, "b": 1}, length=240),
    "shuffled by rank": lambda: epochs(shuffled_by_rank),
    "augmented by rank": lambda: epochs(augmented_by_rank),
    "unrepeatable": lambda: epochs(Unrepeatable(0, N)),
    "fails": lambda: epochs({"web": fails_on_rank_1}),
    "empty": lambda: epochs([]),
    "ddp": ddp,
    "resumed": resumed,
    "saved": saved_at_the_end,
    "Learner": under_a_learner,
    "Lightning": under_lightning,
    "Trainer": under_the_trainer,
}

if __name__ == "__main__":
    DistributedDL._broadcast = broadcast_on_cpu
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(SCENARIOS.items())
