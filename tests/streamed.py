"""Sources of each kind, and loops that show what a stream gave. A sample is `(x, y)`, and `x[0]` is its number."""

from itertools import islice

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import webdataset as wds
from fastai.data.core import DataLoaders, TfmdDL
from support import Net, make_learner, tensors
from torch.utils import data as tud

import fastai_dynsample as dyn

X, Y = tensors(4000)


def rows(first, last, labels=Y):
    return [(X[i], labels[i]) for i in range(first, last)]


def number(item):
    return int(item[0][0])


class Plain(tud.IterableDataset):
    """It knows nothing of workers or ranks."""

    def __init__(self, first, last, labels=Y):
        self.numbers, self.labels = range(first, last), labels

    def order(self):
        return self.numbers

    def __iter__(self):
        return ((X[i], self.labels[i]) for i in self.order())


class ByWorker(Plain):
    def order(self):
        info = tud.get_worker_info()
        return self.numbers if info is None else self.numbers[info.id :: info.num_workers]


class SeededByWorker(Plain):
    """Each worker would give all samples, in an order of its own."""

    def order(self):
        return np.random.default_rng(tud.get_worker_info().id).permutation(self.numbers)


class ShufflesThenSlices(Plain):
    def order(self):
        info = tud.get_worker_info()
        return np.random.permutation(self.numbers)[info.id :: info.num_workers]


class Unrepeatable(Plain):
    def order(self):
        return np.random.default_rng().permutation(self.numbers)


class Stateful(Plain):
    """`reads` holds every sample that it or a copy has given."""

    def __init__(self, *args):
        super().__init__(*args)
        self.done, self.reads = 0, []

    def __iter__(self):
        for i in self.numbers[self.done :]:
            self.done += 1
            self.reads.append(i)
            yield X[i] + F.pad(torch.rand(4), (1, 0)), self.labels[i]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def as_pair(row):
    return torch.as_tensor(row["x"]), row["y"]


def pairs(items):
    return tud.default_collate([as_pair(item) if isinstance(item, dict) else item for item in items])


def hugging_face(first, last, shards=4):
    columns = {"id": range(first, last), "x": X[first:last].tolist(), "y": Y[first:last].tolist()}
    return datasets.Dataset.from_dict(columns).to_iterable_dataset(shards)


def web_dataset(*edges, **options):
    """A shard for the samples between each two `edges`."""
    for first, last in zip(edges, edges[1:]):
        with wds.TarWriter(f"shard-{first}.tar") as shard:
            for i in range(first, last):
                shard.write({"__key__": str(i), "x.npy": X[i].numpy(), "y.cls": int(Y[i])})
    files = [f"shard-{first}.tar" for first in edges[:-1]]
    source = wds.WebDataset(files, **{"shardshuffle": False} | options).decode().to_tuple("x.npy", "y.cls")
    return source.map_tuple(torch.tensor, int)


def loader_of(stream, policies=(), bs=8, **options):
    return dyn.PlanLoader(stream, bs, policies, **{"seed": 0, "collate_fn": pairs} | options)


def epoch_of(loader, most=None):
    """The numbers in each batch, without padding."""
    return [x[loader.weights(idx) > 0, 0].long().tolist() for idx, x, _ in islice(loader, most)]


def flat(batches):
    return [i for batch in batches for i in batch]


def new_model():
    torch.manual_seed(0)
    return Net()


def steps_of(loader, model, epochs):
    """Trains, and gives each batch's epoch, `idx`, inputs, weights and losses when it is done."""
    for epoch in range(loader.epoch, epochs):
        for idx, x, y in loader:
            pred = model(x)
            losses, weights = F.cross_entropy(loader.adjust(pred), y, reduction="none"), loader.weights(idx)
            (losses * weights).mean().backward()
            loader.update(idx, losses, pred=pred, yb=y)
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None
            yield epoch, idx.tolist(), x.tolist(), weights.tolist(), losses.tolist()


def trained(loader, epochs):
    """For each epoch, the numbers of its samples."""
    steps = list(steps_of(loader, new_model(), epochs))
    return [[int(x[0]) for at, _, xs, ws, _ in steps if at == e for x, w in zip(xs, ws) if w] for e in range(epochs)]


def learner_of(stream, kind=TfmdDL, **options):
    valid = TfmdDL(tud.TensorDataset(*tensors(20, seed=1)), 8, num_workers=0)
    return make_learner(DataLoaders(kind(stream, 8, **{"num_workers": 0} | options), valid, device="cpu"))


def easy(stats):
    return stats.loss < np.nanquantile(stats.loss, 0.3)
