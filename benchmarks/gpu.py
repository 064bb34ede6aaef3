"""What the machinery costs on CUDA or MPS, by the clock. It prints its figures, and fails if there is no device."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from fastai_dynsample import TrackSamples, WeightSamples

from .overhead import compare
from .runs import Result
from .training import gathering, quiet

TARGET = 1.02
POLICIES: dict[str, Callable[[int], list[Any]]] = {
    "control: no policy": lambda n: [],
    "TrackSamples": lambda n: [TrackSamples()],
    "TrackSamples, WeightSamples": lambda n: [TrackSamples(), WeightSamples(np.linspace(0.5, 2, n))],
}


def overhead(policy: str, device: str, pixels: int = 224, bs: int = 64, steps: int = 50, rounds: int = 10) -> Result:
    """Two epochs of ResNet-18, in fp16 on CUDA. Its random images lie on the device, so loading hides nothing."""

    def loader(n: int) -> Any:
        data = TensorDataset(torch.randn(n, 3, pixels, pixels, device=device), torch.randint(10, (n,), device=device))
        return gathering(TfmdDL)(data, bs, shuffle=True, num_workers=0)

    dls = DataLoaders(loader(steps * bs), loader(max(steps // 5, 1) * bs), device=device)
    half = [MixedPrecision()] if device == "cuda" else []
    learn = quiet(Learner(dls, resnet18(num_classes=10), CrossEntropyLossFlat(), cbs=half))

    def fit(policy: str) -> None:
        learn.fit_one_cycle(2, cbs=POLICIES[policy](steps * bs))
        torch.get_device_module(device).synchronize()

    return compare(partial(fit, "control: no policy"), partial(fit, policy), rounds)


def main() -> None:
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        sys.exit("There is no CUDA or MPS device here, so nothing was measured.")
    device = "cuda" if torch.cuda.is_available() else "mps"
    print(torch.cuda.get_device_name() if device == "cuda" else "MPS", f"torch {torch.__version__}, target {TARGET}")
    for policy in POLICIES:
        result = {name: round(float(value), 4) for name, value in overhead(policy, device).items()}
        print(policy, json.dumps(result), "met" if result["ratio"] <= TARGET else "MISSED", flush=True)


if __name__ == "__main__":
    main()
