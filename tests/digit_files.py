"""The files that the manual's examples need: a few digits as image files, and an untrained ResNet."""

from pathlib import Path

import numpy as np
import torch
from manual import listings
from PIL import Image
from sklearn.datasets import load_digits
from torchvision.models import ResNet18_Weights, resnet18

DIGITS = load_digits()
PIXELS, LABELS = np.uint8(15 * DIGITS.images[:160]), np.uint8(DIGITS.target[:160])


def write_folder(name, count=80):
    for i in range(count):
        Path(name, str(LABELS[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[i]).save(f"{name}/{LABELS[i]}/{i}.png")


def write_script_for_ranks(preamble):
    """The manual's script and its images. Each rank prints that it has trained, and for how many steps."""
    write_folder("images", 160)
    # One string, so that the ranks' words cannot interleave
    report = "\nprint(f'trained {learn.recorder.values[-1][0] > 0} {len(learn.recorder.losses)}.', end='')"
    Path("train.py").write_text(preamble + listings("howto/several_devices")[0] + report)


def write_resnet(home):
    """Gives the value for TORCH_HOME."""
    folder = home / "hub" / "checkpoints"
    folder.mkdir(parents=True)
    torch.save(resnet18().state_dict(), folder / Path(ResNet18_Weights.DEFAULT.url).name)
    return str(home)
