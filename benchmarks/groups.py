"""Groups: patients that must stay whole, and the worst group under the manual's Group DRO."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.tabular.all import CategoryBlock, Normalize, TabularDataLoaders, tabular_learner
from fastai.torch_core import set_seed
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

from .data import Data, fashion, flights
from .public_data import found
from .runs import RESULTS, Result, Run
from .training import LR, learner, quiet, train

BS, EPOCHS = 512, 12
COMPANY: dict[str, Callable[[], list[Any]]] = {
    "nothing": list,
    "BalanceClasses('under')": lambda: [dyn.BalanceClasses("under")],
    "PruneSamples": lambda: [dyn.PruneSamples(lambda stats: stats.loss < 0.02, recheck_every=3)],
    "SkipEasy(0.5)": lambda: [dyn.SkipEasy(0.5)],
    "all three": lambda: [policy for make in list(COMPANY.values())[1:4] for policy in make()],
}


def recordings() -> tuple[pd.DataFrame, list[str]]:
    """Parkinsons, labelled by whether the total score is over 45, and the names of its measurements of the voice."""
    df = pd.read_csv(found("parkinsons") / "parkinsons_updrs.data").rename(columns={"subject#": "patient"})
    return df.assign(severe=(df.total_UPDRS > 45).astype(int)), list(df.columns[6:])


def wholeness(batches: list[list[int]], patients: Any) -> Result:
    sizes = np.bincount(patients)
    held = [np.bincount(patients[np.unique(batch)], minlength=len(sizes)) for batch in batches]
    split = sum(bool(((count > 0) & (count < sizes)).any()) for count in held)
    return {"batches": len(batches), "split_batches": split, "widest": max(map(len, batches))}


def with_a_learner(company: str, together: bool, seed: int) -> Result:
    set_seed(seed)
    df, voice = recordings()
    valid = np.flatnonzero(df.patient % 7 == 0).tolist()
    dls = TabularDataLoaders.from_df(df, ".", [Normalize], [], voice, "severe", CategoryBlock(), valid, bs=BS)
    batches: list[list[int]] = []
    note = Callback(before_backward=lambda cb: batches.append(cb.learn.sample_idx.tolist()))
    policies: list[Any] = [*COMPANY[company](), dyn.KeepTogether("patient") if together else dyn.TrackSamples()]
    quiet(tabular_learner(dls)).fit_one_cycle(EPOCHS, LR, cbs=[*policies, note])
    passes = policies[-1].stats.seen.sum() / len(dls.train_ds)
    return wholeness(batches, dls.train_ds.items.patient.to_numpy()) | {"passes": passes}


def one_rank(rank: int, company: str, seed: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    set_seed(seed)
    df, voice = recordings()
    x = torch.tensor(((df[voice] - df[voice].mean()) / df[voice].std()).to_numpy()).float()
    data, policies = TensorDataset(x, torch.tensor(df.severe)), [*COMPANY[company](), dyn.KeepTogether(df.patient)]
    loader, batches = dyn.PlanLoader(data, BS, policies, n_epoch=EPOCHS), []
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(len(voice), 64), nn.ReLU(), nn.Linear(64, 2)))
    opt = torch.optim.Adam(model.parameters(), LR)
    for _ in range(EPOCHS):
        for idx, xb, yb in loader:
            losses: Any = nn.functional.cross_entropy(model(xb), yb, reduction="none")
            torch.autograd.backward(loader.loss(idx, losses))
            opt.step()
            opt.zero_grad()
            batches.append(idx.tolist())
    Path(folder, f"{rank}.json").write_text(json.dumps([batches, loader.stats.seen.mean()]))
    dist.destroy_process_group()


def on_two_ranks(company: str, seed: int) -> Result:
    with TemporaryDirectory() as folder:
        spawn(one_rank, (company, seed, folder), 2)  # type: ignore[no-untyped-call]
        (first, passes), (second, _) = (json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2))
    return wholeness(first + second, recordings()[0].patient.to_numpy()) | {"passes": passes}


def group_dro(groups: Any, **kwargs: Any) -> Any:
    """The policy as the manual prints it."""
    cells = json.loads((RESULTS.parents[1] / "nbs/howto/worst_group.ipynb").read_text(encoding="utf-8"))["cells"]
    (source,) = (text for cell in cells if (text := "".join(cell["source"])).startswith("class GroupDRO"))
    exec(source, scope := dict[str, Any](np=np, SamplePolicy=dyn.SamplePolicy))
    return scope["GroupDRO"](groups, **kwargs)


ROBUST: dict[str, Callable[[Any], list[Any]]] = {
    "plain": lambda groups: [],
    "BalanceClasses()": lambda groups: [dyn.BalanceClasses()],
    "BalanceClasses(labels=groups)": lambda groups: [dyn.BalanceClasses(labels=groups)],
    "GroupDRO(groups)": lambda groups: [group_dro(groups)],
}


def groups_of(task: str, split: tuple[Tensor, ...]) -> Any:
    """For flights: late or not, and leaving before or after the mean time. Later flights are late more often."""
    return (split[-1] if task == "fashion" else 2 * split[-1] + (split[1][:, 1] > 0)).numpy()


def worst_group(task: str, data: Data, make: Callable[[Any], list[Any]], seed: int) -> Result:
    def score(probabilities: Tensor, y: Tensor) -> Result:
        right = pd.Series(100.0 * (probabilities.argmax(1) == y).numpy())
        return {"accuracy": right.mean(), "worst_group": right.groupby(groups_of(task, data.test)).mean().min()}

    return train(learner(data, seed), EPOCHS, make(groups_of(task, data.train)), score=score)


def robust(task: str, method: str, seed: int) -> Result:
    return worst_group(task, fashion() if task == "fashion" else flights(task), ROBUST[method], seed)


def runs(quick: bool) -> Iterator[Run]:
    for seed in range(0 if quick else 3):  # Quick runs download nothing
        patients = {"task": "patients", "seed": seed}
        yield patients | {"with": "no KeepTogether", "ranks": 1}, partial(with_a_learner, "nothing", False, seed)
        for company in COMPANY:
            yield patients | {"with": company, "ranks": 1}, partial(with_a_learner, company, True, seed)
            yield patients | {"with": company, "ranks": 2}, partial(on_two_ranks, company, seed)
        for task, methods in ("late", list(ROBUST)), ("fashion", ["plain", "GroupDRO(groups)"]):
            for method in methods:
                yield {"task": task, "method": method, "seed": seed}, partial(robust, task, method, seed)
