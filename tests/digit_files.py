"""What the manual's examples would download: a few digits as image files, and an untrained ResNet."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torchvision.models import ResNet18_Weights, resnet18

DIGITS = load_digits()
PIXELS, LABELS = np.uint8(15 * DIGITS.images[:160]), np.uint8(DIGITS.target[:160])


def write_folder(name, count=80):
    for i in range(count):
        Path(name, str(LABELS[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[i]).save(f"{name}/{LABELS[i]}/{i}.png")


def write_resnet(home):
    """Gives the value for TORCH_HOME."""
    folder = home / "hub" / "checkpoints"
    folder.mkdir(parents=True)
    torch.save(resnet18().state_dict(), folder / Path(ResNet18_Weights.DEFAULT.url).name)
    return str(home)
