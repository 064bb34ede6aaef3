"""What the machinery costs on CUDA or MPS, by the clock. It prints its figures, and fails if there is no device."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

from .overhead import laps_in_lockstep, summary, two_epochs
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

    def images(n: int) -> TensorDataset:
        return TensorDataset(torch.randn(n, 3, pixels, pixels, device=device), torch.randint(10, (n,), device=device))

    def learner() -> Any:
        dls = DataLoaders(*(gathering(TfmdDL)(part, bs, shuffle=True, num_workers=0) for part in data), device=device)
        half = [MixedPrecision()] if device == "cuda" else []
        return quiet(Learner(dls, resnet18(num_classes=10), CrossEntropyLossFlat(), cbs=half))

    def clock() -> float:
        torch.get_device_module(device).synchronize()  # fastai's Recorder waits at each batch too
        return time.perf_counter()

    data = images(steps * bs), images(max(steps // 5, 1) * bs)
    learners, whole, first = [learner(), learner()], np.zeros((rounds + 1, 2)), np.zeros((rounds + 1, 2))
    with ThreadPoolExecutor(2) as pool:  # One for all rounds, since a new thread must choose its cuDNN kernels again
        for i in range(rounds + 1):
            order = 1 if i % 2 else -1  # The two sides swap Learners and turns
            sides = zip(learners, [[], POLICIES[policy](steps * bs)][::order])
            laps = laps_in_lockstep([partial(two_epochs, *side) for side in sides], clock, pool)[::order]
            whole[i], first[i] = [sum(side) for side in laps], [side[0] for side in laps]
    set_up = np.median(first[1:, 1] - first[1:, 0])  # Our extra seconds until the end of the first batch
    return {**summary(whole), "set_up": set_up, "ratio_after_it": summary(whole - first)["ratio"]}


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
