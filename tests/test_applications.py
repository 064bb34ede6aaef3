"""Every policy that makes sense, in a real fit of each fastai application, with `idx` checked against the rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from applications import (
    boxes,
    classification,
    dice,
    ignored_pixels,
    image_dls,
    multi_label,
    ratings,
    regression,
    several_inputs,
    table,
    texts,
    torch_subset,
)
from fastai.text.all import (
    SortedDL,
    TensorText,
    pad_input,
)
from fastai.vision import all as fv
from pictures import animal, number, numbers_in
from support import POLICIES, Spy, quiet
from torch import nn

import fastai_dynsample as dyn

ANY_TARGET = ["track", "by_loss", "weight", "prune_when", "bins", "tokens", "easy", "auto", "custom"]
ONE_CLASS = [*ANY_TARGET, "balance", "cycle", "noisy", "composed"]
APPLICATIONS = {
    **dict.fromkeys([classification, several_inputs, table, texts, torch_subset], ONE_CLASS),
    **dict.fromkeys([multi_label, regression, boxes, ratings], [*ANY_TARGET, "balance"]),
    **dict.fromkeys([ignored_pixels, dice], ANY_TARGET),
}


@pytest.mark.parametrize(
    "application, name", [(a, name) for a, names in APPLICATIONS.items() for name in [*names, "on_batch"]]
)
def test_a_real_fit(application, name, files):
    fv.set_seed(0)
    learn, identify, identities = application(files)
    n, checked = len(identities), []
    policies = (
        [dyn.PruneSamples(on_batch=lambda pred, *yb: torch.arange(len(pred)) == 0)]
        if name == "on_batch"
        else POLICIES[name](n)
    )

    def check(cb):
        if cb.training:
            assert identify(cb.xb) == [identities[i] for i in cb.learn.sample_idx]
            checked.extend(cb.learn.sample_idx.tolist())

    quiet(learn).fit(2, 1e-3, cbs=[*policies, fv.Callback(before_batch=check)])
    stats = policies[0].stats
    assert np.isfinite(np.array(learn.recorder.values)).all() and len(stats.to_df()) == n
    assert set(np.flatnonzero(stats.seen)) == set(checked) != set()
    if any(policy.uses_losses for policy in policies):
        assert np.isfinite(stats.loss[stats.seen > 0]).all()
        assert np.isfinite(stats.margin[stats.seen > 0]).all() == ("cycle" in APPLICATIONS[application])


@pytest.mark.parametrize("workers", [0, 2])
def test_indexed_images_with_augmentation_and_normalize(files, workers):
    normalize = fv.Normalize.from_stats([0.5] * 3, [0.25] * 3, cuda=False)
    dls = image_dls(
        files, [fv.CategoryBlock], animal, workers, batch_tfms=[*fv.aug_transforms(max_lighting=0), normalize]
    )
    dl, items = dyn.IndexedDL(dls.train), dls.train_ds.items
    for idx, x, y in dl:
        assert (type(x), type(y)) == (fv.TensorImage, fv.TensorCategory)
        assert numbers_in(x * 0.25 + 0.5) == [number(items[i]) for i in idx]
        assert [dls.vocab[c] for c in y] == [animal(items[i]) for i in idx]
        assert len(x[:, 1].flatten(1).unique(dim=0)) > 1
    idx, x, y = dl.decode(dl.one_batch())
    assert numbers_in((x + 0.5) / 255) == [number(items[i]) for i in idx]
    assert len(dl.new(bs=4)) == 2 * len(dl) and len(dl.show_batch(show=False)[2]) == 8


def test_masks_are_no_labels(files):
    learn = quiet(dice(files)[0])
    with pytest.raises(ValueError, match="is not a label. Pass `labels=`"):
        learn.fit(1, cbs=dyn.BalanceClasses())
    learn.fit(1, cbs=(balance := dyn.BalanceClasses(labels=animal)))
    assert list(balance.class_rates.index) == ["cat", "dog", "eel"]


def test_a_table_is_planned_as_a_permutation_and_its_weights_are_not_overridden():
    learn, spy = quiet(table(None)[0]), Spy(False)
    learn.fit(1, cbs=[dyn.SampleByLoss(), spy])
    assert len(set(spy.rows(0))) == 48
    learn.dls.train.wgts = np.linspace(0, 1, 48) / 24
    with pytest.raises(ValueError, match="weights of a TabWeightedDL"):
        learn.fit(1, cbs=dyn.SampleByLoss())


@pytest.mark.parametrize("name", ["track", "by_loss", "easy", "balance", "prune_when", "bins"])
def test_sorted_text_keeps_its_padding(name):
    lengths = np.random.default_rng(0).integers(5, 200, 1200)
    items = [(TensorText(torch.ones(n).long() * 2), torch.tensor(i % 4 // 3)) for i, n in enumerate(lengths)]
    dl = SortedDL(items, res=lengths, bs=16, shuffle=True, drop_last=True, before_batch=pad_input, num_workers=0)
    stock = sum(x.numel() for x, _ in dl) / lengths.sum()
    model, spy = nn.Sequential(fv.Lambda(lambda x: x[:, :4].float()), nn.Linear(4, 2)), Spy(False)
    quiet(fv.Learner(fv.DataLoaders(dl, dl.new(items[:4])), model, loss_func=F.cross_entropy)).fit(
        2, cbs=[*POLICIES[name](1200), spy]
    )
    assert sum(lengths[batch].max() * len(batch) for batch in spy.epochs[1]) / lengths[spy.rows(1)].sum() < 1.1 * stock
