"""`label_issues` after the fits that people really run: short, weak, spoilt, or with a loss of their own."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.tabular.all import (
    Callback,
    DataLoaders,
    Learner,
    Normalize,
    TabularDataLoaders,
    TfmdDL,
    set_seed,
    tabular_learner,
)
from support import parameters, quiet
from torch import nn
from torch.utils import data as tud

import fastai_dynsample as dyn

PLANTED = list(range(7, 600, 40))
TRUTH = torch.arange(600) % 3
X = torch.randn(600, 8, generator=torch.Generator().manual_seed(0)) * 0.3 + 2 * F.one_hot(TRUTH, 8)
Y = torch.where(torch.arange(600) % 40 == 7, (TRUTH + 1) % 3, TRUTH)


def issues_after(data, loss_func, outputs, epochs=6, lr=0.05, cbs=(), bs=20, seed=0, vocab=None):
    set_seed(seed)
    dls = DataLoaders(TfmdDL(data, bs, shuffle=True, num_workers=0), TfmdDL([], num_workers=0), device="cpu")
    if vocab:
        dls.vocab = vocab
    learn = quiet(Learner(dls, nn.Linear(len(data[0][0]), outputs), loss_func))
    learn.fit_one_cycle(epochs, lr, cbs=[track := dyn.TrackSamples(), *cbs])
    return dyn.label_issues(track)


def flagged(issues):
    return sorted(issues.index[issues.is_issue])


def test_one_epoch_flags_classes_and_does_not_call_values_right():
    issues = issues_after(tud.TensorDataset(X, Y), nn.CrossEntropyLoss(), 3, 1, 0.3, bs=8)
    assert len(set(flagged(issues)) & set(PLANTED)) >= 10 and issues.is_issue.sum() <= 18
    issues = issues_after(tud.TensorDataset(X, X[:, :1]), nn.MSELoss(), 1, 1)
    assert issues.is_issue.isna().all() and issues.score.notna().all()


def test_a_weak_model_flags_few_clean_labels_and_says_so(capsys):
    x = torch.randn(3000, 8, generator=torch.Generator().manual_seed(0)) + 1.2 * F.one_hot(
        y := torch.arange(3000) % 4, 8
    )
    assert issues_after(tud.TensorDataset(x, y), nn.CrossEntropyLoss(), 4, 4, bs=100).is_issue.mean() < 0.05
    assert "model is weak" in capsys.readouterr().out
    issues_after(tud.TensorDataset(X, Y), nn.CrossEntropyLoss(), 3)
    assert not capsys.readouterr().out


def test_a_fit_that_turned_nan_is_refused():
    class Overflow(Callback):
        def before_batch(self):
            if self.train_iter == 62:
                self.learn.xb = (self.x * np.nan,)

    with pytest.raises(ValueError, match="losses were NaN"):
        issues_after(tud.TensorDataset(X, TRUTH), nn.CrossEntropyLoss(), 3, cbs=[Overflow()])


@pytest.mark.parametrize("seed", range(4))
def test_one_far_miss_in_fifty_steps_is_first_and_flagged(seed):
    x = torch.randn(150, 3, generator=torch.Generator().manual_seed(seed))
    y = x @ torch.tensor([[1.0], [-2], [0.5]]) + 0.03 * torch.sin(torch.arange(150))[:, None]
    y[11] += 1
    issues = issues_after(tud.TensorDataset(x, y), nn.MSELoss(), 1, 10, 0.3, bs=30, seed=seed)
    assert flagged(issues) == [11] == issues.index[:1].tolist()


@pytest.mark.parametrize("task", ["tags", "classes"])
def test_rare_labels_do_not_crowd_out_wrong_ones(task):
    y, rare = Y.clone(), torch.arange(1, 600, 10)
    y[rare] = 3 + torch.arange(30).repeat_interleave(torch.arange(30) % 3 + 1)
    tags = F.one_hot(y, 33).float().maximum(F.one_hot(Y, 33))
    data, loss_func = (tags, nn.BCEWithLogitsLoss()) if task == "tags" else (y, nn.CrossEntropyLoss())
    issues = issues_after(tud.TensorDataset(X, data), loss_func, 33, 8, 0.1)
    assert sorted(issues.index[:15]) == PLANTED and set(flagged(issues)) <= set(PLANTED) and len(flagged(issues)) > 10


def dice(pred, y):
    return 1 - (2 * (pred.sigmoid() * y).sum() + 1) / (pred.sigmoid().sum() + y.sum() + 1)


def pinball(pred, y):
    return torch.max(0.7 * (y - pred), 0.3 * (pred - y)).mean()


MISSES = 20 * (Y != TRUTH)[:, None]
COUNTS = torch.poisson((1 + TRUTH[:, None]).float(), torch.Generator().manual_seed(0)) + MISSES
LOSSES = {  # The targets, the loss, and the outputs
    "classes as floats": (Y.float(), lambda pred, y: F.cross_entropy(pred, y.long()), 3),
    "smoothed floats": (Y.float()[:, None], lambda p, y: F.cross_entropy(p, y.long()[:, 0], label_smoothing=0.1), 3),
    "pinball": (X[:, :1] + X[:, 7:].sin() + MISSES, pinball, 1),
    "pinball of two": (X[:, :2] + MISSES, pinball, 2),
    "Poisson": (COUNTS, nn.PoissonNLLLoss(), 1),
    "Poisson by hand": (COUNTS, lambda pred, y: (pred.exp() - y * pred).mean(), 1),
    "BCE and Dice": (F.one_hot(Y).float(), lambda p, y: F.binary_cross_entropy_with_logits(p, y) + dice(p, y), 3),
    "BCE and Dice of one": (
        (Y != TRUTH).logical_xor(TRUTH == 0).float()[:, None],
        lambda p, y: F.binary_cross_entropy_with_logits(p, y) + dice(p, y),
        1,
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_ordinary_losses(name):
    y, loss_func, outputs = LOSSES[name]
    issues = issues_after(tud.TensorDataset(X, y), loss_func, outputs, 8)
    assert sorted(issues.index[:15]) == PLANTED and set(PLANTED) <= set(flagged(issues)) and len(flagged(issues)) < 20
    if "Poisson" in name:  # The suggestion is a count, and not its logarithm
        assert issues.suggested.mean() == pytest.approx(float(y.mean()), rel=0.15)


@pytest.mark.parametrize("is_custom", [False, True])
def test_rows_that_a_tabular_loader_never_drew(is_custom):
    df = pd.DataFrame(X.numpy(), columns=list("abcdefgh")).assign(y=np.array(list("pqr"))[Y])

    class Changes(Callback):
        def after_pred(self):
            self.learn.pred = self.pred * 2

    def fitted(*policies):
        set_seed(0)
        dls = TabularDataLoaders.from_df(df, procs=[Normalize], y_names="y", valid_idx=[0, 1], bs=16)
        learn = quiet(tabular_learner(dls, layers=[8], cbs=[Changes()] * is_custom))
        learn.fit_one_cycle(3, 0.03, cbs=list(policies))
        return parameters(learn), torch.get_rng_state()

    assert all(map(torch.equal, fitted(track := dyn.TrackSamples()), fitted()))
    issues, unseen = dyn.label_issues(track).sort_index(), track.stats.seen == 0
    assert unseen.any() and issues.is_issue.isna().tolist() == (unseen & is_custom).tolist()
    assert is_custom or len(set(issues["item"][issues.is_issue]) ^ set(PLANTED)) <= 1


class Named(tud.TensorDataset):
    def __init__(self, **attributes):
        super().__init__(X, Y)
        vars(self).update(attributes)


NAMES = ["ant", "bee", "cat"]


@pytest.mark.parametrize("data, vocab, names", [
    (Named(classes=tuple(NAMES)), None, NAMES),
    (tud.Subset(Named(class_names=np.array(NAMES)), range(600)), None, NAMES),
    (Named(vocab=NAMES), None, NAMES),
    (Named(), NAMES, NAMES),
    (Named(vocab=list("the words of a text")), None, [0, 1, 2]),
])  # fmt: skip
def test_classes_have_the_names_that_their_source_has(data, vocab, names):
    issues = issues_after(data, nn.CrossEntropyLoss(), 3, vocab=vocab).sort_index()
    assert issues.label.tolist() == [names[code] for code in Y] and issues.suggested.tolist() == [
        names[c] for c in TRUTH
    ]
    fixed = dyn.fix_labels(dls_of(data, vocab), issues, accept=PLANTED)
    assert fixed.label.tolist() == TRUTH.tolist()


def dls_of(data, vocab):
    dls = DataLoaders(TfmdDL(data, num_workers=0))
    vars(dls).update({"vocab": vocab} if vocab else {})
    return dls


def test_those_of_a_hugging_face_dataset_in_a_plain_loop():
    data = datasets.Dataset.from_dict({"x": X, "label": np.array(NAMES)[Y]}).class_encode_column("label")
    loader = dyn.PlanLoader(data.with_format("torch"), 300, dyn.TrackSamples())
    for idx, batch in loader:
        loader.loss(
            idx,
            F.cross_entropy(batch["x"][:, :3], batch["label"], reduction="none"),
            pred=batch["x"][:, :3],
            yb=batch["label"],
        )
    assert dyn.label_issues(loader.stats).sort_index().suggested.tolist() == [NAMES[code] for code in TRUTH]
