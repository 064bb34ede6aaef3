"""The models, and one timed fastai fit."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import fastai.callback.schedule  # noqa: F401  Gives Learner `fit_one_cycle` and `fine_tune`
import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.layers import LinBnDrop
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, MSELossFlat
from fastai.tabular.model import TabularModel
from fastai.torch_core import default_device, params, set_seed
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .data import Data
from .runs import Result

LR, BS = 5e-3, 128


class Gathering:
    """Reads a batch with one gather. Every method trains through it, so none gains time from faster loading."""

    dataset: TensorDataset

    def do_item(self, i: int | None) -> int:
        return i or 0

    def create_batch(self, idx: list[int]) -> tuple[Tensor, ...]:
        rows = torch.from_numpy(np.array(idx))
        return tuple(t.index_select(0, rows.to(t.device, non_blocking=t.is_cuda)) for t in self.dataset.tensors)

    def retain(self, batch: Any, items: Any) -> Any:
        return batch


def gathering(cls: type) -> type:
    return type(cls.__name__, (Gathering, cls), {})


class ShiftAndFlip(nn.Module):
    """In training: one shift of up to a pixel for the batch, and a coin's flip for each image."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        down, right = torch.randint(3, (2,)).tolist()
        x = nn.functional.pad(x, (1, 1, 1, 1), mode="replicate")[..., down : down + 28, right : right + 28]
        return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)


def small_cnn(classes: int = 10) -> nn.Module:
    def block(ins: int, outs: int, size: int) -> list[nn.Module]:
        return [nn.Conv2d(ins, outs, size, 2, size // 2, bias=False), nn.BatchNorm2d(outs), nn.ReLU(inplace=True)]

    model = nn.Sequential(
        ShiftAndFlip(), *block(1, 16, 5), *block(16, 32, 3), *block(32, 64, 3), nn.Flatten(), nn.Linear(1024, classes)
    )
    return model.to(memory_format=torch.channels_last)


class Enlarge(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(x, 64, mode="bilinear").expand(-1, 3, -1, -1)


def pretrained_resnet() -> nn.Module:
    import timm

    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    head = nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, 10))
    return nn.Sequential(nn.Sequential(ShiftAndFlip(), Enlarge(), body), head)


def head(ins: int, outs: int) -> nn.Module:
    """fastai's usual head, for the features of a frozen pretrained model."""
    return nn.Sequential(*LinBnDrop(ins, 512, p=0.25, act=nn.ReLU(inplace=True)), *LinBnDrop(512, outs, p=0.5))


def usual_model(data: Data) -> Any:
    """An MLP for tables, a head for features and the small CNN for images."""
    if len(data.train) > 2:
        return table_model(data)
    return head(data.train[0].shape[1], int(data.y.max()) + 1) if data.train[0].ndim == 2 else small_cnn()


def table_model(data: Data) -> Any:
    sizes = torch.cat([data.train[0], data.test[0]]).amax(0) + 1
    outputs = 1 if data.y.is_floating_point() else int(data.y.max()) + 1
    return TabularModel([(int(n), min(20, int(n))) for n in sizes], data.train[1].shape[1], outputs, [200, 100])


def learner(
    data: Data,
    seed: int,
    loader: type | None = None,
    pretrained: bool = False,
    model: Callable[[], nn.Module] | None = None,
    loss_func: Any = None,
    bs: int | None = None,
    **loader_kwargs: Any,
) -> Any:
    """Without a policy, each epoch is a true permutation."""
    set_seed(seed)
    bs = bs or (32 if pretrained else BS)
    train = (loader or gathering(TfmdDL))(
        TensorDataset(*data.train), bs=bs, shuffle=True, drop_last=True, num_workers=0, **loader_kwargs
    )
    dls = DataLoaders(train, gathering(TfmdDL)(TensorDataset(*data.test), bs=256, num_workers=0), device="cpu")
    loss_func = loss_func or (MSELossFlat() if data.y.is_floating_point() else CrossEntropyLossFlat())
    if pretrained:
        learn = Learner(dls, pretrained_resnet(), loss_func, splitter=lambda model: [params(part) for part in model])
    else:
        learn = Learner(dls, model() if model else usual_model(data), loss_func)
    return quiet(learn)


def stock_vision_learner(data: Data, seed: int) -> Any:
    """`vision_learner` with torchvision's ResNet-18, and with fastai's default head and batch size."""
    from fastai.vision.all import resnet18, vision_learner

    dls, loss_func = learner(data, seed, bs=64).dls, CrossEntropyLossFlat()
    return quiet(vision_learner(dls, resnet18, normalize=False, n_in=1, n_out=10, loss_func=loss_func))


def seeds_here(quick: bool) -> list[tuple[str, int]]:
    """For the fine-tunes, each with its device. A CPU takes hours over one, and gives the times. A GPU gives more."""
    device = default_device().type
    return [(device, seed) for seed in ([] if quick else [0] if device == "cpu" else range(1, 6))]


class CountRows(Callback):
    run_valid, rows = False, 0

    def before_batch(self) -> None:
        self.rows += len(self.learn.yb[0])


def quiet(learn: Any) -> Any:
    learn.logger = lambda row: None
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn


def train(
    learn: Any,
    epochs: int,
    cbs: Sequence[Any] = (),
    fine_tune: bool = False,
    score: Callable[[Tensor, Tensor], Result] | None = None,
    lr: float = LR,
    lr_mult: float = 10,
) -> Result:
    """Fit, validating after each epoch as a user would. The time is that of the whole call."""
    count, wall, cpu = CountRows(), time.perf_counter(), time.process_time()
    if fine_tune:
        learn.fine_tune(epochs, lr, lr_mult=lr_mult, cbs=[*cbs, count])
    else:
        learn.fit_one_cycle(epochs, lr, cbs=[*cbs, count])
    result = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    result |= {"passes": count.rows / len(learn.dls.train_ds), "test_loss": float(learn.final_record[1])}
    return result | (score or scores)(*learn.get_preds())


def scores(preds: Tensor, y: Tensor) -> Result:
    if y.is_floating_point():
        return {"rmse": float((preds.flatten() - y).square().mean().sqrt())}
    right = (preds.argmax(1) == y).numpy()
    recalls = 100 * np.bincount(y, right) / np.bincount(y)
    return {
        "accuracy": 100 * right.mean(),
        "balanced_accuracy": recalls.mean(),
        "last_3_recall": recalls[-3:].mean(),
    }
