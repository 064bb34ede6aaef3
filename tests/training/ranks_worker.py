"""Runs on every rank. test_ranks.py judges the results."""

import os
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from fastai.callback.all import Callback, CancelValidException, CSVLogger, GradientAccumulation
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.distributed import DistributedDL
from fastai.metrics import accuracy
from fastai.optimizer import SGD
from launch import run_scenarios
from support import (
    FEW,
    GROUPS,
    LENGTHS,
    ON_THREE_RANKS,
    POLICIES,
    N,
    Net,
    Spy,
    broadcast_on_cpu,
    make_dls,
    make_learner,
    parameters,
    stats_of,
    tensors,
)
from torch.utils import data as tud

import fastai_dynsample as dyn

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DATA = tud.TensorDataset(*tensors())


def train(policies, epochs=3, learn=None, cbs=(), **dls):
    learn, spy = learn or make_learner(make_dls(**dls)), Spy() if policies else Callback()
    set_seed(100 + RANK)
    with learn.distrib_ctx(sync_bn=False):
        learn.fit_one_cycle(epochs, cbs=[*policies, *cbs, spy])
    result = {"weights": parameters(learn), "values": [list(row) for row in learn.recorder.values]}
    return (
        result | {"epochs": spy.epochs, "lengths": spy.lengths, "stats": stats_of(policies[0])} if policies else result
    )


def loop(policies, data=DATA, epochs=3, accelerator=None, cls=dyn.PlanSampler, **kwargs):
    set_seed(RANK)
    sampler, model, plans = cls(data, 8, policies, n_epoch=epochs, **kwargs), Net(), []
    loader = sampler if cls is dyn.PlanLoader else tud.DataLoader(dyn.IndexedDataset(data), batch_sampler=sampler)
    model, loader = (
        accelerator.prepare(model, loader)
        if accelerator
        else (torch.nn.parallel.DistributedDataParallel(model), loader)
    )
    opt = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(epochs):
        if RANK == 0:
            len(loader), next(iter(loader))
        dist.barrier()
        plans.append([])
        for idx, x, y in loader:
            weights, pred = sampler.weights(idx), model(x)
            losses = F.cross_entropy(sampler.adjust(pred), y, reduction="none")
            (losses * weights).mean().backward()
            opt.step(), opt.zero_grad(), sampler.update(idx, losses, pred=pred, yb=y)
            plans[-1].append(idx.tolist())
    return {
        "weights": torch.cat([p.detach().flatten() for p in model.parameters()]),
        "epochs": plans,
        "stats": stats_of(sampler),
    }


def only_on_last_rank(condition, after):
    calls = []

    def failing(*args):
        calls.append(None)
        if RANK == WORLD - 1 and len(calls) > after:
            raise KeyError("the user's own mistake")
        return condition(*args)

    return failing


def count_collectives(n):
    calls, original = [], dist.all_gather
    dist.all_gather = lambda parts, tensor: (calls.append(tensor.dtype), original(parts, tensor))
    try:
        train(POLICIES["composed"](n), n=n)
    finally:
        dist.all_gather = original
    return calls.count(torch.int32)


def dropped_by_hand():
    prune = dyn.PruneSamples()
    result = train([prune], cbs=[Callback(after_epoch=lambda cb: prune.drop([10 * RANK + cb.epoch]))])
    return result | {"pruned": prune.pruned}


def resumed():
    dyn.load_sampling(policies := POLICIES["composed"](), "single.state")
    return train(policies, 2, cbs=[dyn.SaveSampling("ranks.state"), CSVLogger(f"log{RANK}.csv")])


def subset_sampler(name):
    loader = tud.DataLoader(DATA, 8, sampler=tud.SubsetRandomSampler(range(0, N, 2)))
    return train(POLICIES[name](), learn=make_learner(DataLoaders(loader, TfmdDL(DATA, num_workers=0), device="cpu")))


def with_five_to_validate(policies):
    learn = make_learner(metrics=accuracy)
    learn.dls.valid, learn.lr = TfmdDL(tud.TensorDataset(*tensors(5)), 8, num_workers=0), 1e-30
    return train(policies, 1, learn)


class Uneven(dyn.SamplePolicy):
    def arrange(self, idx, ctx):
        return np.split(np.arange(14), [4, 8, 11, 13])


class OwnDice(dyn.SamplePolicy):
    def select(self, ctx):
        return np.random.rand(ctx.n) < 0.5


def resumed_in_mid_epoch():
    """Every rank goes on from the state that rank 0 got."""

    def finish(loader):
        for idx, *_ in loader:
            loader.update(idx, idx % 7)
            yield idx.tolist()

    first, second = (dyn.PlanLoader(DATA, 8, dyn.SampleByLoss(), seed=0) for _ in range(2))
    next(batches := finish(first)), next(batches)
    dist.broadcast_object_list(state := [first.state_dict()])
    rest = [*batches, *finish(first)]
    second.load_state_dict(state[0])
    return {"unbroken": (rest, stats_of(first)), "resumed": ([*finish(second), *finish(second)], stats_of(second))}


def look_on_rank_0():
    sampler = dyn.PlanSampler(DATA, 8, dyn.BalanceClasses(strength=0))
    loader = tud.DataLoader(dyn.IndexedDataset(DATA), batch_sampler=sampler, num_workers=1, prefetch_factor=8)
    if RANK == 0:
        next(iter(loader))
    return [[i for idx, *_ in loader for i in idx.tolist()] for _ in range(2)]


def audited():
    """The audit of the validation set by each rank, by rank 0 alone, and after the ranks have parted."""
    learn = make_learner()
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1, cbs=(track := dyn.TrackSamples()))
        tables = [dyn.label_issues(learn) for _ in range(1 + (RANK == 0))]
        learn.fit(1, 0.0, cbs=track)
    return {"inside": tables, "outside": dyn.label_issues(learn), "train": dyn.label_issues(track)}


GROUP_COMPANY = {
    "alone": list,
    "thinned": lambda: [dyn.BalanceClasses("under"), dyn.SkipEasy(0.7), dyn.PruneSamples(lambda s: s.loss < 0.2)],
}


def capped(*cbs):
    learn, spy = make_learner(make_dls(95), opt_func=SGD), Spy()
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1, 0.3, cbs=[policy := dyn.BatchByLength(LENGTHS[:95], max_tokens=50), spy, *cbs])
    return {"weights": parameters(learn), "epochs": spy.epochs, "stats": stats_of(policy)}


def wrapped_by_hand(wrap):
    learn = make_learner()
    learn.model = wrap(torch.nn.parallel.DistributedDataParallel(learn.model))
    learn.fit(1, cbs=dyn.TrackSamples())


def classes_first():
    """Its output is tried on a few rows, which must not disturb DDP or the other ranks."""
    learn = make_learner(make_dls(bs=3), lambda out, y: F.cross_entropy(out.T, y), norm=True)
    learn.model.register_forward_hook(lambda model, x, out: out.T)
    return train([dyn.WeightSamples(np.arange(N) % 3), dyn.TrackSamples()], 1, learn, cbs=[SkipValidation()])


class SkipValidation(Callback):
    def before_validate(self):
        raise CancelValidException


def scenarios():
    yield "ddp by hand", lambda: wrapped_by_hand(lambda model: model)
    yield "ddp by hand, compiled", lambda: wrapped_by_hand(lambda model: torch.compile(model, backend="eager"))
    yield "classes first", classes_first
    yield "capped", capped
    yield "capped, accumulating", lambda: capped(GradientAccumulation(8))
    for name in POLICIES if WORLD == 2 else ON_THREE_RANKS:
        make = POLICIES[name]
        yield f"fastai {name}", lambda make=make: train(make(101), n=101)
        yield f"ddp loader {name}", lambda make=make: loop(make(), cls=dyn.PlanLoader)
    for name in FEW if WORLD == 2 else ():
        make = POLICIES[name]
        yield (
            f"accumulate {name}",
            lambda make=make: train(make(), cbs=[GradientAccumulation(16)], skip=range(3, 40), shuffle=False),
        )
        yield f"ddp {name}", lambda make=make: loop(make())
    yield "ddp resumed", resumed_in_mid_epoch
    yield "ddp other plans", lambda: loop([OwnDice()], cls=dyn.PlanLoader)
    yield "ddp other plans, no calls", lambda: (set_seed(RANK), list(dyn.PlanLoader(DATA, 8, OwnDice())))
    yield "ddp look", look_on_rank_0
    yield "accelerate loader", lambda: loop(POLICIES["easy"](), accelerator=Accelerator(), cls=dyn.PlanLoader)
    yield "stock", lambda: train([], n=101)
    yield (
        "gradient",
        lambda: train([dyn.BatchByBin(sizes=[10])], 1, make_learner(make_dls(10, shuffle=False), opt_func=SGD)),
    )
    yield "over", lambda: train([dyn.BalanceClasses("over")], labels=np.arange(100) // 90)
    yield "even bins", lambda: train([dyn.BatchByBin(sizes=[8, 8, 8])], n=24, bs=4)
    yield (
        "uneven bins",
        lambda: train([dyn.BatchByBin(sizes=[9, 5, 2]), dyn.TrackSamples()], n=16, bs=4, cbs=[GradientAccumulation(8)]),
    )
    for name, company in GROUP_COMPANY.items():
        yield f"groups {name}", lambda company=company: train([dyn.KeepTogether(GROUPS), *company()])
    mix = dyn.BalanceClasses(labels=np.arange(N) % 4 == 0, shares={True: 0.75, False: 0.25})
    yield "mixed", lambda: train([mix, dyn.EpochSize(48)])
    yield "adjusted", lambda: train([dyn.AdjustLogits()], 1, make_learner(make_dls(6), opt_func=SGD))
    yield "uneven batches", lambda: train([Uneven()], n=14)
    yield "nothing left", lambda: train([dyn.PruneSamples(lambda s: s.seen > 1)], 5)
    yield "by hand", dropped_by_hand
    yield "resumed", resumed
    yield "audited", audited
    yield "subset track", lambda: subset_sampler("track")
    yield "subset easy", lambda: subset_sampler("easy")
    yield "metrics stock", lambda: with_five_to_validate([])
    yield "metrics policy", lambda: with_five_to_validate([dyn.SkipEasy()])
    yield "collectives", lambda: [count_collectives(n) for n in (96, 300)]
    for after in 0, 2:
        yield (
            f"error when {after}",
            lambda after=after: train([dyn.PruneSamples(only_on_last_rank(lambda s: s.loss < 0, after))]),
        )
        yield (
            f"error on_batch {after}",
            lambda after=after: train([dyn.PruneSamples(on_batch=only_on_last_rank(lambda p, y: y < 0, after))]),
        )
    yield "error in loop", lambda: loop([dyn.PruneSamples(only_on_last_rank(lambda s: s.loss < 0, 2))])
    yield "other plans", lambda: train([OwnDice()])
    yield "other data", lambda: train([dyn.SkipEasy()], seed=RANK)
    yield (
        "gather",
        lambda: loop(POLICIES["easy"](), rank=RANK, world_size=WORLD, seed=0, gather=Accelerator().gather, shard=True),
    )
    yield "no shard", lambda: loop([])
    bins = tud.TensorDataset(*tensors(60))
    yield (
        "prepared bins",
        lambda: loop([dyn.BatchByBin(sizes=[10, 20, 30])], bins, accelerator=Accelerator(), shard=False),
    )
    yield "prepared easy", lambda: loop(POLICIES["easy"](), accelerator=Accelerator(), shard=False)


if __name__ == "__main__":
    DistributedDL._broadcast = broadcast_on_cpu
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    # Plain DDP goes first: once an Accelerator exists, a sampler must be told who shards.
    run_scenarios(sorted(scenarios(), key=lambda pair: not pair[0].startswith(("ddp", "error in loop"))))
