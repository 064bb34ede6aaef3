"""Small data whose rows name themselves, and the policies that the shared suites run over."""

import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.all import Callback, ProgressCallback
from fastai.data.all import Categorize, DataLoaders, Datasets, SkipItemException, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from manual import shown_cells
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

ROOT = Path(__file__).parents[1]
N = 96
torch.cuda.is_available = cache(torch.cuda.is_available)  # fastai asks at each batch, and it looks for the driver


def tensors(n=N, classes=3, seed=0, labels=None):
    """Column 0 of x is the row's index. Class 0 is the largest."""
    gen = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % (classes + 1) % classes if labels is None else torch.as_tensor(labels)
    x = torch.randn(len(y), 5, generator=gen)
    x[:, 1:] += 1.5 * nn.functional.one_hot(y.long() % 4, 4)
    x[:, 0] = torch.arange(len(y))
    return x, y


class Items:
    """A dataset that is read item by item, logs its reads, and can skip some."""

    def __init__(self, x, y, skip=()):
        self.x, self.targets, self.skip, self.reads = x, y, set(skip), []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        self.reads.append(i)
        if i in self.skip:
            raise SkipItemException
        return self.x[i], self.targets[i]


def make_dls(n=N, bs=8, labels=None, skip=None, shuffle=True, drop_last=False, num_workers=0, seed=0, **kwargs):
    set_seed(0)
    data = tensors(n, labels=labels, seed=seed)
    train = TensorDataset(*data) if skip is None else Items(*data, skip)
    train_dl = TfmdDL(train, bs, shuffle=shuffle, drop_last=drop_last, num_workers=num_workers, **kwargs)
    return DataLoaders(train_dl, TfmdDL(TensorDataset(*tensors(20, seed=1)), bs, num_workers=0), device="cpu")


class Row:
    def __init__(self, values):
        self.values = values

    def __call__(self, i):
        return self.values[i]


def make_datasets_dls(n=N, bs=8):
    """The same data through fastai's `Datasets`, which `export`, `predict` and `tta` need."""
    set_seed(0)
    x, y = tensors(n + 20)
    splits = [list(range(n)), list(range(n, n + 20))]
    items = [np.append(row.numpy(), label).astype(np.float32) for row, label in zip(x, y)]
    pipelines = [[lambda item: torch.as_tensor(item[:5])], [lambda item: int(item[5]), Categorize()]]
    return Datasets(items, pipelines, splits=splits).dataloaders(bs=bs, num_workers=0, drop_last=False)


class Net(nn.Module):
    def __init__(self, out=3, norm=False):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 12), nn.BatchNorm1d(12) if norm else nn.Identity(), nn.ReLU(), nn.Linear(12, out)
        )

    def forward(self, x):
        return self.layers(x[:, 1:])


def quiet(learn):
    learn.remove_cb(ProgressCallback)
    learn.logger = lambda row: None
    return learn


def make_learner(dls=None, loss_func=None, out=3, norm=False, **kwargs):
    dls = make_dls() if dls is None else dls
    set_seed(1)
    return quiet(Learner(dls, Net(out, norm), loss_func=loss_func or CrossEntropyLossFlat(), lr=2e-2, **kwargs))


class Spy(Callback):
    """Records each training epoch's batches, and checks `sample_idx` against the rows."""

    order, run_valid = -5, False

    def __init__(self, check=True):
        self.epochs, self.lengths, self.check = [], [], check

    def before_train(self):
        self.epochs.append([])

    def before_batch(self):
        idx = self.learn.sample_idx
        assert idx.dtype == torch.int64 and idx.device.type == "cpu"
        if self.check:
            assert len(self.xb) == 1 and idx.tolist() == self.x[:, 0].long().tolist()
        if self.iter == 0:
            self.lengths.append(len(self.learn.dl))
        self.epochs[-1].append(idx.tolist())

    def rows(self, epoch):
        return np.array([i for batch in self.epochs[epoch] for i in batch], int)

    def sizes(self, epoch):
        return [len(batch) for batch in self.epochs[epoch]]


def fit(policies, epochs=2, learn=None, **dls_kwargs):
    spy = Spy()
    (learn or make_learner(make_dls(**dls_kwargs))).fit(epochs, cbs=[*as_list(policies), spy])
    return spy


def spoiled(losses, where):
    """With NaN and infinity in turn."""
    return torch.where(where, torch.tensor([np.nan, np.inf])[torch.arange(len(losses)) % 2], losses)


def as_list(policies):
    return list(policies) if isinstance(policies, list | tuple) else [policies]


def parameters(learn):
    return torch.cat([p.detach().flatten() for p in learn.model.parameters()])


FIELDS = ("seen", "last_epoch", "loss", "correct", "predicted", "margin", "confidence", "variability", "forgotten")


def stats_of(policy):
    return {name: np.array(getattr(policy.stats, name)) for name in FIELDS}


def assert_same_stats(a, b):
    for name in FIELDS:
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)


class Alternate(dyn.SamplePolicy):
    """A user's policy, with every hook and state of its own."""

    state_attrs, turn = ("turn",), 0

    def select(self, ctx):
        self.turn += 1
        return np.arange(ctx.n) % 4 != self.turn % 4

    def rate(self, ctx):
        return np.where(ctx.stats.loss < 0.5, 0.5, 1.25)

    def loss_weight(self, ctx):
        return ctx.rng.uniform(0.5, 1.5, ctx.n)

    def arrange(self, idx, ctx):
        return np.array_split(idx, -(-len(idx) // ctx.bs))


def manual_source(name):
    """The class `name`, as the manual's page on writing a policy has it."""
    (source,) = (cell for cell in shown_cells("howto/own_policy") if cell.startswith(f"class {name}("))
    return source.split("\n\n\n")[0]


def from_manual(name):
    exec(manual_source(name), scope := {"np": np, "SamplePolicy": dyn.SamplePolicy, "__name__": __name__})
    return scope[name]


InfoBatch, Bandit = from_manual("InfoBatch"), from_manual("Bandit")


GROUPS = np.random.default_rng(0).permutation(np.repeat(np.arange(30), [1, 2, 2, 3, 5, 6] * 4 + [3, 3, 3, 3, 4, 4]))


LENGTHS = np.random.default_rng(0).integers(2, 21, N)


def sgd_on_sums(model, data, steps, lr):
    """The oracle for equal weights: each step descends the sum of its samples' losses."""
    for idx in steps:
        loss = nn.functional.cross_entropy(model(data[0][idx]), data[1][idx], reduction="sum")
        for parameter, grad in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
            parameter.data -= lr * grad


def assert_whole(batches, groups=GROUPS, bs=8):
    """Each batch holds all of the groups that it touches."""
    for batch in batches:
        assert set(batch) == set(np.flatnonzero(np.isin(groups, groups[batch]))) and len(batch) <= bs


def low_loss(stats):
    return (stats.loss < 0.4) & (np.arange(stats.n) % 3 > 0)


def confident(pred, y):
    return (pred.softmax(1)[:, 0] > 0.6) & (y == 0)


def audit_of(n):
    """Of `n` rows with no labels, so that it suits any data. Every ninth is a copy, and every seventh is dropped."""
    features = np.random.default_rng(0).normal(size=(n, 8))
    features[8::9] = features[:-8:9]
    audit = dyn.audit_data(pd.DataFrame(index=range(n)), features=features, quiet=True)
    audit.decide(range(0, n, 7), "drop")
    return audit


POLICIES = {
    "track": lambda n=N, **kw: [dyn.TrackSamples(**kw)],
    "by_loss": lambda n=N, **kw: [dyn.SampleByLoss(**kw)],
    "weight": lambda n=N, **kw: [dyn.WeightSamples(np.linspace(0.5, 2, n), **kw)],
    "prune_when": lambda n=N, **kw: [dyn.PruneSamples(low_loss, recheck_every=3, **kw)],
    "prune_batch": lambda n=N, **kw: [dyn.PruneSamples(on_batch=confident, **kw)],
    "cycle": lambda n=N, **kw: [dyn.CycleClasses(2, 4, **kw)],
    "bins": lambda n=N, **kw: [dyn.BatchByBin(np.arange(n) % 7 // 3, **kw)],
    "length": lambda n=N, **kw: [dyn.BatchByLength(1 + np.arange(n) * 7 % 11, **kw)],
    "tokens": lambda n=N, **kw: [dyn.BatchByLength(np.array([4, 8, 4, 5, 4])[np.arange(n) % 5], max_tokens=32, **kw)],
    "balance": lambda n=N, **kw: [dyn.BalanceClasses("under", **kw)],
    "easy": lambda n=N, **kw: [dyn.SkipEasy(0.5, **kw)],
    "auto": lambda n=N, **kw: [dyn.SkipEasy("auto", **kw)],
    "noisy": lambda n=N, **kw: [dyn.SkipNoisy(**kw)],
    "audit": lambda n=N, **kw: [dyn.UseAudit(audit_of(n), **kw)],
    "adjust": lambda n=N, **kw: [dyn.AdjustLogits(**kw)],
    "size": lambda n=N, **kw: [dyn.EpochSize(n * 2 // 3, **kw)],
    "together": lambda n=N, **kw: [dyn.KeepTogether(np.arange(n) * 2 // 5, **kw)],
    "imbalance": lambda n=N, **kw: [
        dyn.BalanceClasses(within=np.arange(n) * 2 // n, shares={0: 2, 1: 1, 2: 1}, strength=0.9, **kw),
        dyn.AdjustLogits(strength=0.5, **kw),
        dyn.EpochSize(n - 8, **kw),
    ],
    "custom": lambda n=N, **kw: [Alternate(**kw)],
    "infobatch": lambda n=N, **kw: [InfoBatch(**kw)],
    "bandit": lambda n=N, **kw: [Bandit(np.arange(n) % 5, **kw)],
    "composed": lambda n=N, **kw: [
        dyn.BalanceClasses(**kw),
        dyn.SkipEasy(**kw),
        dyn.SkipNoisy(**kw),
        dyn.BatchByBin(np.arange(n) % 2, **kw),
    ],
}
ARRANGE = ("cycle", "bins", "length", "tokens", "together", "custom", "composed")
KEEP_THE_EPOCH = ("track", "weight", "adjust")
# For what does not depend on the policy. Together these use every kind of hook
FEW = ("track", "imbalance", "custom", "composed")
ON_THREE_RANKS = ("tokens", "together", "cycle", "easy", *FEW)  # Each way to deal batches to the ranks


class SyncCounter(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    WAITS = {
        "item",
        "cpu",
        "numpy",
        "tolist",
        "nonzero",
        "unique",
        "allclose",
        "equal",
        "masked_select",
        "__bool__",
        "__float__",
        "__int__",
        "__index__",
        "__array__",
    }
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.count += name in self.WAITS or masked
        return func(*args, **(kwargs or {}))


def broadcast_on_cpu(self, values, rank):
    """For `DistributedDL._broadcast`, which needs CUDA."""
    values = torch.LongTensor(values)
    torch.distributed.broadcast(values, rank)
    return values.tolist()


LOOPBACK = {
    "ACCELERATE_USE_CPU": "true",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "USE_TORCH_XLA": "0",
}


def run_python(*args, env=None, timeout=300, check=True):
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    done = subprocess.run([sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=timeout)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_ranks(world, *args, env=LOOPBACK, forked=False):
    """`forked` ranks start seconds sooner, but share the seed of Python's hashes."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    if forked:
        return run_python(ROOT / "tests/fork_ranks.py", world, port, *args, env=env)
    options = ["--nnodes=1", f"--nproc_per_node={world}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return run_python("-m", "torch.distributed.run", *options, *args, env=env)
