"""A small Learner for each fastai application. Each comes with a way to identify rows, and each sample's identity."""

import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    Numericalize,
    Pad_Chunk,
    SortedDL,
    awd_lstm_clas_config,
    text_classifier_learner,
)
from fastai.vision import all as fv
from pictures import SPLIT, animal, box_labels, boxes_of, conv_net, mask_of, number, numbers_in
from support import make_learner, tensors
from torch import nn
from torch.utils import data as tud

import fastai_dynsample as dyn


def image_dls(files, blocks, get_y, workers=0, **kwargs):
    return fv.DataBlock((fv.ImageBlock, *blocks), get_y=get_y, splitter=SPLIT, **{"n_inp": 1, **kwargs}).dataloaders(
        files, bs=8, num_workers=workers
    )


def on_images(learn):
    return learn, lambda xb: numbers_in(xb[0]), [number(path) for path in learn.dls.train_ds.items]


def classification(files):
    return on_images(fv.Learner(image_dls(files, [fv.CategoryBlock], animal), conv_net(3)))


def multi_label(files):
    return on_images(
        fv.Learner(
            image_dls(files, [fv.MultiCategoryBlock], lambda p: [animal(p), "odd"][: 1 + number(p) % 2]), conv_net(4)
        )
    )


def regression(files):
    return on_images(fv.Learner(image_dls(files, [fv.RegressionBlock], lambda p: (number(p) / 50) ** 3), conv_net(1)))


def ignored_pixels(files):
    dls = image_dls(
        files,
        [fv.MaskBlock(["off", "on"])],
        lambda p: np.where(np.arange(16) < number(p) % 8, 255, mask_of(p)).astype(np.uint8),
    )
    return on_images(fv.Learner(dls, nn.Conv2d(3, 2, 1), loss_func=fv.CrossEntropyLossFlat(axis=1, ignore_index=255)))


def dice(files):
    return on_images(
        fv.Learner(
            image_dls(files, [fv.MaskBlock(["off", "on"])], mask_of), nn.Conv2d(3, 2, 1), loss_func=fv.DiceLoss()
        )
    )


def boxes(files):
    def errors(pred, boxes, labels):
        return (pred[:, None] - boxes).abs().mean(2) * (labels > 0)

    def per_sample(pred, boxes, labels):
        return errors(pred, boxes, labels).sum(1) / (labels > 0).sum(1)

    loss_func = dyn.UnreducedLoss(
        lambda pred, boxes, labels: errors(pred, boxes, labels).sum() / (labels > 0).sum(), per_sample
    )
    return on_images(
        fv.Learner(
            image_dls(files, [fv.BBoxBlock, fv.BBoxLblBlock], [boxes_of, box_labels]), conv_net(4), loss_func=loss_func
        )
    )


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = conv_net(3)

    def forward(self, image, extra):
        return self.net(image) + extra[:, None] * 0


def several_inputs(files):
    dls = image_dls(files, [fv.RegressionBlock, fv.CategoryBlock], animal, n_inp=2, get_x=[fv.noop, number])
    return on_images(fv.Learner(dls, Both(), loss_func=fv.CrossEntropyLossFlat()))


def frame(n=60):
    rows = np.arange(n)
    words = [f"w{i} " + "la " * (i * 7 % 23) for i in rows]
    return pd.DataFrame(
        {
            "row": rows * 1.0,
            "user": rows,
            "item": rows % 7,
            "rating": rows % 5 + 1,
            "y": np.where(rows % 4, "no", "yes"),
            "text": words,
        }
    )


def table(files):
    dls = TabularDataLoaders.from_df(
        frame(), procs=[Categorify], cat_names=["item"], cont_names=["row"], y_names="y", bs=8
    )
    return tabular_learner(dls, layers=[8]), lambda xb: xb[1][:, 0].tolist(), dls.train_ds.items.index.tolist()


def ratings(files):
    dls = CollabDataLoaders.from_df(frame()[["user", "item", "rating"]], bs=8, seed=0)
    return (
        collab_learner(dls, n_factors=3),
        lambda xb: [dls.classes["user"][i] for i in xb[0][:, 0]],
        dls.train_ds.items.index.tolist(),
    )


def texts(files):
    tokens = [fv.ColReader("text"), str.split, Numericalize(min_freq=1)]
    datasets = fv.Datasets(
        frame(), [tokens, [fv.ColReader("y"), fv.Categorize()]], splits=SPLIT(range(60)), dl_type=SortedDL
    )
    dls = datasets.dataloaders(bs=8, before_batch=Pad_Chunk(), num_workers=0)
    config = awd_lstm_clas_config | {"emb_sz": 4, "n_hid": 4, "n_layers": 1}
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, lin_ftrs=[4])
    return learn, lambda xb: [int(dls.vocab[0][i][1:]) for i in xb[0][:, 0]], dls.train_ds.items.index.tolist()


def torch_subset(files):
    train, valid = tud.random_split(tud.TensorDataset(*tensors()), [70, 26], torch.Generator().manual_seed(0))
    learn = make_learner(fv.DataLoaders(tud.DataLoader(train, 8, shuffle=True), tud.DataLoader(valid, 8)))
    return learn, lambda xb: xb[0][:, 0].tolist(), train.indices
