"""Fits the weights of the judge's curve on the trials, and writes them into the package."""

import pickle
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastai_dynsample.judging.curve import PIVOT, describe, weights_file
from fastai_dynsample.judging.judge import CUT
from fastai_dynsample.judging.margins import MODELS, standing_of

from .data import CACHE
from .trials import MAKERS, Trial, numbered

NETWORKS, HIDDEN, STEPS, BATCH = 5, 16, 14_000, 256
BLUR = 0.01  # Noise on the network's inputs, so that it leans on no fine difference
CENTRES = torch.arange(-4, 3, 0.04)  # Of the bins that the standings are counted in
# By the share of clean labels that a model disputes: the share of them that may be flagged at no cost
DISPUTED, ALLOWED = (0.02, 0.1, 0.17, 0.3), (0.003, 0.014, 0.035, 0.045)
MOST_ALLOWED = 0.08  # Past this the cost is trebled


def trials() -> list[Trial]:
    """They take about half an hour to make, so they are kept. Delete the file after a change to the predictors."""
    path = CACHE / "trials.pkl"
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            path.write_bytes(pickle.dumps([trial for number in range(len(MAKERS)) for trial in numbered(number)]))
    found: list[Trial] = pickle.loads(path.read_bytes())
    return found


def summed_up(trial: Trial) -> dict[str, Any]:
    """Its rows, as shares in each bin. Rows of classes that are not told apart hardly count, as in the judge."""
    kind, margins, wrong = trial
    standing = standing_of(margins)
    value, counts, wrong = (array[standing.known] for array in (standing.value, standing.apart, wrong))
    bins = np.clip(np.searchsorted(CENTRES, value - 0.02), 0, len(CENTRES) - 1)
    rows, wrongs = (np.bincount(bins, part, len(CENTRES)) / len(value) for part in (counts, counts * wrong))
    best = np.max(2 * wrongs.cumsum() / (rows.cumsum() + wrongs.sum() + 1e-12))
    is_peoples = kind.endswith(("aggregate", "random 1", "worst"))
    weight = 30 if kind.startswith("whole,") else 10 if kind.startswith("whole") else 1
    weight *= (1 + is_peoples) * min(1, (len(value) / 2000) ** 0.25)
    weight *= 4 if margins.trained_on and ", rare, " in kind else 1  # They are few, and look like no others
    allowed = np.interp(np.mean(margins.margin < 0), DISPUTED, ALLOWED)
    allowed = ALLOWED[0] if margins.by_heart else allowed  # Its margins were lowered, so its disputes say little
    found = {"described": describe(standing, np.flatnonzero(standing.known)), "rows": rows, "wrongs": wrongs}
    return found | {"best": best, "weight": weight, "allowed": allowed}


def log_odds(weights: Tensor, described: Tensor) -> Tensor:
    """As `fit_curve`, for each trial and bin."""
    height, slope = (torch.tanh(described @ weights[:, :-2].T) @ weights[:, -2:]).T[..., None]
    odds: Tensor = height - 1 - (slope + 1).exp() * (CENTRES - PIVOT)
    return odds


def flags(data: dict[str, Tensor], flagged: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each trial's rows that is flagged, and the F1."""
    share = (flagged * data["rows"]).sum(1)
    return share, 2 * (flagged * data["wrongs"]).sum(1) / (share + data["wrongs"].sum(1) + 1e-9)


def losses(weights: Tensor, data: dict[str, Tensor]) -> Tensor:
    """The log loss; and the F1 that the cut loses where it could be good, or the false flags on clean labels."""
    odds, wrong = log_odds(weights, data["described"]), data["wrongs"].sum(1)
    log_loss = -(data["wrongs"] * logsigmoid(odds) + (data["rows"] - data["wrongs"]) * logsigmoid(-odds)).sum(1)
    share, f1 = flags(data, torch.sigmoid(4 * (odds - np.log(CUT / (1 - CUT)))))
    of_noisy = (data["best"] - f1) * (data["best"] > 0.45) + 0.6 * log_loss / (wrong + 0.01).sqrt()
    too_many = 10 * (share - data["allowed"]).relu() + 20 * (share - MOST_ALLOWED).relu()
    return torch.where(wrong > 0, of_noisy, 0.6 * log_loss + too_many)


def fitted(data: dict[str, Tensor], used: Tensor, seed: int) -> Tensor:
    torch.manual_seed(seed)
    weights = 0.3 * torch.randn(HIDDEN, data["described"].shape[1] + 2)
    optimiser = torch.optim.Adam([weights.requires_grad_()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=STEPS)
    for _ in range(STEPS):
        drawn = torch.multinomial(data["weight"] * used, BATCH, replacement=True)
        batch = {name: values[drawn] for name, values in data.items()}
        batch["described"] += BLUR * torch.randn_like(batch["described"])
        optimiser.zero_grad()
        (losses(weights, batch).mean() + 2e-5 * weights.square().sum()).backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        schedule.step()
    return weights.detach()


def averaged(data: dict[str, Tensor], used: Tensor) -> Tensor:
    """Several networks as one. Each alone has quirks where the trials are few."""
    weights = torch.cat([fitted(data, used, seed) for seed in range(NETWORKS)])
    weights[:, -2:] /= NETWORKS
    return weights.round(decimals=3)


def results(weights: Tensor, data: dict[str, Tensor], kinds: list[str]) -> pd.DataFrame:
    chance, wrong = log_odds(weights, data["described"]).sigmoid(), data["wrongs"].sum(1)
    share, f1 = flags(data, (chance > CUT).float())
    columns = {
        "wrong": wrong,
        "expected": (chance * data["rows"]).sum(1),
        "flagged": share,
        "f1": f1,
        "best": data["best"],
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()}, index=kinds)


def calibrate(model: str) -> None:
    found = [trial for trial in trials() if standing_of(trial[1]).model == model]
    each, kinds = list(map(summed_up, found)), [kind for kind, _, _ in found]
    data = {name: torch.tensor(np.array([trial[name] for trial in each])).float() for name in each[0]}
    used = torch.tensor([kind.startswith("whole") or at % 5 > 0 for at, kind in enumerate(kinds)])
    weights = averaged(data, used)
    table = results(weights, data, kinds).assign(held_out=~used.numpy())
    print(table.groupby([table.wrong > 0, table.held_out]).mean().drop(columns="held_out", errors="ignore").round(3))
    np.savetxt(weights_file(model), weights.numpy(), "%.3f")


if __name__ == "__main__":
    for model in MODELS:
        calibrate(model)
