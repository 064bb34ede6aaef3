"""fastai's default `fine_tune(4)` of ResNet-18 on image files, and the ways to make it faster."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.callback.data import PartialDL
from fastai.torch_core import set_seed

from fastai_dynsample import FreezeSettled

from .faster import InfoBatch
from .public_data import cifar_folder, cifar_table, imagenette_folder
from .runs import Result, Run
from .training import CountRows, quiet, scores, seeds_here

EPOCHS = 4
TASKS = "Imagenette, augmented", "Imagenette", "CIFAR-10, augmented", "CIFAR-10"
METHODS = "full", "3 epochs", "2 epochs", "1 epoch", "random halves", "InfoBatch", "freeze_to(1)", "FreezeSettled"


class FirstGroupFrozen(Callback):
    """`freeze_to(1)` in both of the fits. It takes in the group's BatchNorm layers, or it would save little."""

    def before_fit(self) -> None:
        for parameter in self.learn.opt.param_lists[0]:
            parameter.requires_grad_(False)


def callbacks(method: str) -> list[Any]:
    made: dict[str, list[Any]] = {
        "InfoBatch": [InfoBatch()],
        "freeze_to(1)": [FirstGroupFrozen()],
        "FreezeSettled": [FreezeSettled()],
    }
    return made.get(method, [])


def files(task: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training rows and the test rows."""
    if "CIFAR" in task:
        train, test = (
            pd.DataFrame({"file": [str(cifar_folder() / file) for file in rows.file], "label": list(rows.clean)})
            for rows in (cifar_table("reported")[:5000], cifar_table("test"))
        )
        return train, test
    paths = (sorted(imagenette_folder().glob(f"{split}/*/*.jpg")) for split in ("train", "valid"))
    train, test = (
        pd.DataFrame({"file": map(str, part), "label": [path.parent.name for path in part]}) for part in paths
    )
    return train, test


def fit(task: str, method: str, seed: int) -> Result:
    """Each epoch validates on a quarter as many rows as it has, as under fastai's default split. That is timed too."""
    from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, resnet18, vision_learner

    set_seed(seed)
    train, test = files(task)
    valid = test.iloc[np.linspace(0, len(test) - 1, len(train) // 4).astype(int)]
    dls = ImageDataLoaders.from_df(
        pd.concat([train.assign(is_valid=False), valid.assign(is_valid=True)], ignore_index=True),
        "/",
        valid_col="is_valid",
        item_tfms=Resize(64 if "CIFAR" in task else 128),
        batch_tfms=aug_transforms() if "augmented" in task else None,
        num_workers=0,
    )
    learn, count, cbs = quiet(vision_learner(dls, resnet18)), CountRows(), callbacks(method)
    if method == "random halves":
        stock = dls.train
        stages = {name: getattr(stock, name) for name in ("after_item", "before_batch", "after_batch", "device")}
        options = {"bs": stock.bs, "shuffle": True, "drop_last": True, "num_workers": 0}
        dls.loaders[0] = PartialDL(stock.dataset, partial_n=len(train) // 2, **options, **stages)
    start = time.process_time()
    learn.fine_tune(int(method[0]) if "epoch" in method else EPOCHS, cbs=[*cbs, count])
    result = {"seconds": time.process_time() - start, "passes": count.rows / len(train)}
    preds, y = learn.get_preds(dl=dls.test_dl(test, with_labels=True))
    loss = torch.nn.functional.nll_loss(preds.log(), y.as_subclass(torch.Tensor))
    return result | {"accuracy": scores(preds, y)["accuracy"], "test_loss": float(loss)}


def runs(quick: bool) -> Iterator[Run]:
    for device, seed in seeds_here(quick):
        for task in TASKS:
            for method in METHODS:
                yield {"task": task, "method": method, "device": device, "seed": seed}, partial(fit, task, method, seed)
