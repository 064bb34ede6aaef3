"""Image files whose pixels say which file they are."""

import numpy as np
from fastai.vision.all import RandomSplitter, nn
from PIL import Image

COUNT, SIZE = 50, 16
SPLIT = RandomSplitter(0.2, seed=0)


def write_images(folder):
    """The red channel is 4 times the file's number, all over. Green has a square at the top left."""
    for i in range(COUNT):
        pixels = np.zeros((SIZE, SIZE, 3), np.uint8)
        pixels[..., 0], pixels[2:8, 1:6, 1] = 4 * i, 255
        Image.fromarray(pixels).save(folder / f"{i}.png")
    return [folder / f"{i}.png" for i in range(COUNT)]


def number(path):
    return int(path.stem)


def numbers_in(x):
    return (x[:, 0, SIZE // 2, SIZE // 2] * 255 / 4).round().long().tolist()


def animal(path):
    return ("cat", "cat", "cat", "dog", "eel")[number(path) % 5]


def mask_of(path):
    mask = np.zeros((SIZE, SIZE), np.uint8)
    mask[2:8, 1:6] = 1
    return mask


def boxes_of(path):
    return [[1, 2, 6, 8]] * (1 + number(path) % 3)


def box_labels(path):
    return [animal(path)] * (1 + number(path) % 3)


def conv_net(out):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, out)
    )
