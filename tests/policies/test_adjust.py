"""AdjustLogits against losses written by hand, whose shifts come from the batches that really trained."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from adapters import ADAPTERS, DATA, LR, new_model, train
from fastai import losses
from fastai.callback.all import Callback, MixUp, SchedLin
from fastai.data.all import DataLoaders, TfmdDL
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from fastai.tabular.all import CategoryBlock, TabularDataLoaders, tabular_learner
from sklearn.linear_model import LogisticRegression
from support import N, Net, fit, make_datasets_dls, make_learner, quiet, tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fastai_dynsample as dyn
from fastai_dynsample import AdjustLogits, BalanceClasses

LABELS = np.repeat([2, 0, 1], [12, 60, 24])  # The classes do not first appear in the order of the outputs
X, Y = tensors(labels=LABELS)
NATURAL = np.array([60, 24, 12]) / N
TAGS = torch.stack([torch.arange(N) % step == 0 for step in (2, 3, 12)], 1).float()


def dls_for(y, **kwargs):
    data = TensorDataset(X, y)
    return DataLoaders(*(TfmdDL(data, 8, shuffle=s, num_workers=0, **kwargs) for s in (True, False)), device="cpu")


def shift_of(*policies, y=Y, outputs=3, **kwargs):
    next(iter(loader := dyn.PlanLoader(TensorDataset(X, y), 8, policies, seed=0, n_epoch=1, **kwargs)))
    return loader.adjust(torch.zeros(1, outputs))[0].numpy()


def log_odds(share):
    return np.log(share) - np.log(1 - np.asarray(share))


class Compare(Callback):
    """Checks each training batch's loss and gradient against `by_hand(own output, targets)`."""

    order, run_valid, count = 100, False, 0

    def __init__(self, by_hand):
        self.by_hand = by_hand

    def before_step(self):
        twin = copy.deepcopy(self.model)
        twin.zero_grad()
        (loss := self.by_hand(pred := twin(self.x), self.y)).backward()
        torch.testing.assert_close(self.pred.as_subclass(torch.Tensor), pred)
        torch.testing.assert_close(self.loss.as_subclass(torch.Tensor), loss.as_subclass(torch.Tensor))
        for ours, theirs in zip(self.model.parameters(), twin.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad)
        self.count += 1


SOFT = F.one_hot(Y) * 0.7 + 0.1
SHIFT = torch.tensor(np.log(NATURAL * 3)).float()
RARE = (Y == 2).float()


@pytest.mark.parametrize("y, outputs, loss_func, shift", [
    (Y, 3, losses.CrossEntropyLossFlat(), SHIFT),
    (Y, 3, losses.LabelSmoothingCrossEntropy(), np.log(2.7 * NATURAL + 0.1)),
    (Y, 3, nn.CrossEntropyLoss(label_smoothing=0.1), np.log(2.7 * NATURAL + 0.1)),
    (Y, 3, losses.FocalLossFlat(), SHIFT),
    (Y, 3, dyn.UnreducedLoss(lambda pred, y: F.cross_entropy(pred, y)), SHIFT),
    (Y, 5, nn.CrossEntropyLoss(), F.pad(SHIFT, (0, 2))),
    (F.one_hot(Y).float(), 3, nn.CrossEntropyLoss(), SHIFT),
    (SOFT, 3, nn.CrossEntropyLoss(), (3 * SOFT.mean(0)).log()),
    (Y.masked_fill(torch.arange(N) >= 84, 7), 3, nn.CrossEntropyLoss(ignore_index=7), np.log([60 / 28, 3 / 7, 3 / 7])),
    (RARE, 1, losses.BCEWithLogitsLossFlat(), np.log(12 / 84)),
    (RARE[:, None], 1, nn.BCEWithLogitsLoss(), np.log(12 / 84)),
    (RARE * 0.8, 1, losses.BCEWithLogitsLossFlat(), np.log(1 / 9)),
    (RARE.long(), 2, nn.CrossEntropyLoss(), np.log([84 / 48, 12 / 48])),
    (TAGS, 3, losses.BCEWithLogitsLossFlat(), np.log([1, 1 / 2, 1 / 11]) / 2),
    (F.one_hot(Y).float(), 3, losses.BCEWithLogitsLossFlat(), log_odds(NATURAL) / 2),
])  # fmt: skip
def test_the_loss_and_the_gradient_are_those_written_by_hand(y, outputs, loss_func, shift):
    compare = Compare(lambda pred, y: loss_func(pred + torch.as_tensor(shift).float(), y))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        make_learner(dls_for(y), loss_func, outputs).fit(1, cbs=[AdjustLogits(), compare])
    assert compare.count == 12


def test_with_mixup():
    def by_hand(pred, y):
        own, other = (F.cross_entropy(pred + SHIFT, part, reduction="none") for part in (y, *mixup.yb1))
        return torch.lerp(other, own, mixup.lam).mean()

    make_learner(dls_for(Y)).fit(1, cbs=[AdjustLogits(), mixup := MixUp(), compare := Compare(by_hand)])
    assert compare.count == 12


def test_log_probabilities_are_normalised_again():
    learn = make_learner(dls_for(Y), nn.NLLLoss())
    learn.model = nn.Sequential(Net(), nn.LogSoftmax(1))
    learn.fit(1, cbs=[AdjustLogits(), compare := Compare(lambda pred, y: F.cross_entropy(pred + SHIFT, y))])
    assert compare.count == 12


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_follows_start_a_schedule_and_loss_weights(adapter):
    (x, y), weights, prior = DATA.tensors, torch.linspace(0.2, 3, N).double(), torch.tensor([0.2, 0.3, 0.5])
    adjust = AdjustLogits({0: 20, 1: 30, 2: 50}, start=0.25)
    done = train(adapter, [adjust, BalanceClasses("over", strength=SchedLin(0, 1)), dyn.WeightSamples(weights)])
    model = new_model()
    opt = torch.optim.SGD(model.parameters(), LR)
    for epoch, batches in enumerate(done.epochs):
        totals = torch.bincount(y[rows := done.rows(epoch)], weights[rows])
        shift = (totals / totals.sum() / prior).log() * (epoch > 0)
        for idx in batches:
            (F.cross_entropy(model(x[idx]) + shift, y[idx], reduction="none") * weights[idx]).mean().backward()
            opt.step(), opt.zero_grad()
    torch.testing.assert_close(done.parameters, nn.utils.parameters_to_vector(model.parameters()), rtol=0, atol=1e-5)


def test_priors_and_strength():
    np.testing.assert_allclose(shift_of(AdjustLogits("natural")), 0, atol=1e-6)
    np.testing.assert_allclose(shift_of(AdjustLogits(), BalanceClasses()), 0, atol=1e-6)
    np.testing.assert_allclose(shift_of(AdjustLogits("natural"), BalanceClasses("under")), -SHIFT, atol=1e-6)
    np.testing.assert_allclose(shift_of(AdjustLogits(strength=0.5)), SHIFT / 2, atol=1e-6)
    np.testing.assert_allclose(shift_of(AdjustLogits(pd.Series(LABELS).value_counts())), 0, atol=1e-6)
    tags = shift_of(AdjustLogits({0: 0.5, 1: 0.5, 2: 0.1}), y=TAGS)
    np.testing.assert_allclose(tags, np.log([1, 1 / 2, 9 / 11]), atol=1e-6)


def test_tags_follow_the_plan_in_any_form():
    lists = [np.flatnonzero(row).tolist() for row in TAGS]
    for labels in None, lists, pd.DataFrame(TAGS.numpy() > 0):
        loader = dyn.PlanLoader(
            TensorDataset(X, TAGS), 8, [AdjustLogits("natural", labels=labels), BalanceClasses("over")]
        )
        planned = torch.cat([y for *_, y in loader]).mean(0)
        torch.testing.assert_close(loader.adjust(torch.zeros(1, 3))[0], planned.logit() - TAGS.mean(0).logit())
        assert planned[2] > 1.2 * TAGS[:, 2].mean()


def table_learner(y, **kwargs):
    df = pd.DataFrame({"x": X[:, 1].numpy(), "y": y, "site": np.arange(N) % 2})
    dls = TabularDataLoaders.from_df(df, ".", [], [], ["x"], "y", valid_idx=[0, 12, 13], bs=8, device="cpu", **kwargs)
    return quiet(tabular_learner(dls, layers=[4]))


@pytest.mark.parametrize("names", [["a", "b", "c"], [1, 2, 5]])
@pytest.mark.parametrize("labels", [None, "y"])
def test_a_prior_and_labels_go_by_the_vocab(names, labels):
    preds, early, late = [], *(Callback(after_pred=lambda cb: preds.append(cb.pred.detach())) for _ in range(2))
    late.order = 99
    adjust = AdjustLogits(dict(zip(names[::-1], [0.5, 0.3, 0.2])), labels=labels)
    table_learner(np.array(names)[LABELS], y_block=CategoryBlock()).fit(1, cbs=[early, adjust, late])
    np.testing.assert_allclose(
        (preds[1] - preds[0])[0], np.log(np.array([58, 24, 11]) / 93 / [0.2, 0.3, 0.5]), atol=1e-5
    )


def test_all_but_the_training_loss_sees_the_models_own_outputs():
    def run(*cbs):
        learn = make_learner(make_datasets_dls(), metrics=accuracy, cbs=[track := dyn.TrackSamples(), *cbs])
        learn.recorder.train_metrics = True
        learn.fit(1, 0)
        learn.export("model.pkl")
        exported = load_learner("model.pkl").predict(learn.dls.valid_ds.items[0])[2]
        return (
            learn.recorder.values[0],
            learn.get_preds()[0],
            exported,
            dyn.label_issues(track),
            dyn.label_issues(learn),
        )

    plain, ours = run(), run(AdjustLogits({0: 1, 1: 1, 2: 1000}))
    assert load_learner("model.pkl").adjust_logits.prior[2] == 1000
    assert ours[0][1:] == plain[0][1:] and ours[0][0] > plain[0][0] + 0.5
    assert torch.equal(ours[1], plain[1]) and torch.equal(ours[2], plain[2])
    pd.testing.assert_frame_equal(ours[3], plain[3]), pd.testing.assert_frame_equal(ours[4], plain[4])


@pytest.mark.filterwarnings("ignore:Label smoothing")
@pytest.mark.parametrize("loss_func", [losses.CrossEntropyLossFlat(), losses.LabelSmoothingCrossEntropy()])
def test_an_absent_class_gives_a_finite_loss(loss_func):
    learn = make_learner(dls_for(Y), loss_func)
    learn.fit(2, cbs=[AdjustLogits(), BalanceClasses(shares={0: 1, 1: 1, 2: 0})])
    assert np.isfinite(learn.recorder.losses).all()


def test_what_is_absent_counts_as_half_a_visit_or_is_not_shifted():
    weights = dyn.WeightSamples(2.0 * (LABELS != 2))
    np.testing.assert_allclose(
        shift_of(AdjustLogits(), weights), np.log(3 * np.array([60 / 84, 24 / 84, 0.5 / N])), 1e-6
    )
    np.testing.assert_allclose(shift_of(AdjustLogits(), y=2 * RARE.long()), [np.log(84 / 48), 0, np.log(12 / 48)], 1e-6)
    always_and_never = torch.stack([torch.ones(N), RARE, torch.zeros(N)], 1)
    np.testing.assert_allclose(shift_of(AdjustLogits(), y=always_and_never), [0, np.log(12 / 84) / 2, 0], 1e-6)
    assert not shift_of(AdjustLogits(), dyn.WeightSamples(np.zeros(N))).any()


@pytest.mark.parametrize("outputs", [1, 2])
def test_under_sampling_gives_true_probabilities(outputs):
    """The oracle is a logistic regression on all rows. Without AdjustLogits the log odds would be 2.8 higher."""
    torch.manual_seed(0)
    y = (torch.arange(20_000) % 50 == 0).long()
    x = torch.randn(len(y), 1) + y[:, None]
    dl = TfmdDL(TensorDataset(x, y.float() if outputs == 1 else y), 200, shuffle=True, num_workers=0)
    learn = make_learner(DataLoaders(dl, dl.new(TensorDataset(*dl.dataset[:8])), device="cpu"))
    learn.model = nn.Linear(1, outputs)
    learn.loss_func = losses.BCEWithLogitsLossFlat() if outputs == 1 else losses.CrossEntropyLossFlat()
    learn.fit_one_cycle(20, 0.3, wd=0, cbs=[BalanceClasses("under", ratio=3), AdjustLogits("natural")])
    logits = learn.model(points := torch.tensor([[-1.0], [0], [2]])).detach()
    odds = logits if outputs == 1 else logits.diff()
    torch.testing.assert_close(
        odds, torch.tensor(LogisticRegression().fit(x, y).decision_function(points)).float()[:, None], atol=0.15, rtol=0
    )


def with_last_layer(layer, loss_func):
    learn = make_learner(dls_for(Y), loss_func)
    learn.model = nn.Sequential(Net(), layer)
    return learn


def weighted_learner():
    weighted = DataLoader(DATA, 8, sampler=WeightedRandomSampler(LABELS + 1.0, N))
    return make_learner(DataLoaders(weighted, DataLoader(DATA, 8), device="cpu"))


def own_mse(pred, y):
    return (pred.flatten() - y).square().mean()


@pytest.mark.parametrize("make, message", [
    (lambda: make_learner(dls_for(X[:, 1]), losses.MSELossFlat(), 1), "regression"),
    (lambda: make_learner(dls_for(X[:, 1]), own_mse, 1), "regression"),
    (lambda: make_learner(dls_for(X[:, 1].sigmoid()), own_mse, 1), "regression"),
    (lambda: make_learner(dls_for(Y.float()), own_mse, 1), "regression"),
    (lambda: make_learner(dls_for(X[:, 1:4]), lambda pred, y: F.l1_loss(pred, y)), "regression"),
    (lambda: table_learner(LABELS // 2), "regression's.*CategoryBlock"),
    (lambda: make_learner(dls_for(RARE), nn.BCELoss(), 1), "takes probabilities"),
    (lambda: with_last_layer(nn.Softmax(1), lambda pred, y: F.nll_loss(pred.log(), y)), "returns probabilities"),
    (lambda: with_last_layer(nn.Unflatten(1, (3, 1)), lambda pred, y: pred.mean()), "a row of logits"),
    (lambda: make_learner(dls_for(torch.stack([Y, Y], 1))), "token labels"),
    (lambda: make_learner(dls_for(Y * 0)), "two classes"),
    (lambda: make_learner(dls_for(SOFT), lambda pred, y: F.cross_entropy(pred, y)), "`multi_label=False`"),
    (weighted_learner, "AdjustLogits needs it"),
])  # fmt: skip
def test_what_cannot_be_right_is_refused_by_the_first_batch_though_it_starts_later(make, message):
    learn = make()
    with pytest.raises(ValueError, match=message):
        learn.fit(2, cbs=AdjustLogits(start=0.5))
    assert learn.train_iter == 0


def test_whole_numbers_for_one_output_are_a_regression():
    with pytest.raises(ValueError, match="regression"):
        shift_of(AdjustLogits(), outputs=1)


def test_a_plain_loop_asks_what_one_hot_rows_mean():
    with pytest.raises(ValueError, match="multi_label"):
        shift_of(AdjustLogits(), y=F.one_hot(Y))
    np.testing.assert_allclose(shift_of(AdjustLogits(multi_label=False), y=F.one_hot(Y)), SHIFT, 1e-6)
    np.testing.assert_allclose(
        shift_of(AdjustLogits(multi_label=True, strength=1), y=F.one_hot(Y)), log_odds(NATURAL), 1e-6
    )


@pytest.mark.parametrize("kwargs, message", [
    ({"prior": "uniform"}, "`prior` must be one of"),
    ({"prior": [0.2, 0.3, 0.5]}, "dict from class"),
    ({"prior": {0: 1, 1: 1, 2: -1}}, r"`prior\[2\]` must be a number above 0"),
    ({"prior": {0: 1, 1: 1, 2: 0}}, r"`prior\[2\]`"),
    ({"prior": {0: 1, 1: 1}}, "leaves out 2"),
    ({"prior": {0: 1, 1: 1, 2: 1, "3": 1}}, "names '3'"),
    ({"prior": {0: 1, 1: 1, 2: 1}, "multi_label": True}, "below 1"),
    ({"labels": np.array(list("abc"))[LABELS]}, "class numbers"),
    ({"labels": [None, *LABELS[1:]]}, "missing"),
    ({"strength": 2}, "`strength`"),
    ({"multi_label": "yes"}, "`multi_label`"),
])  # fmt: skip
def test_bad_arguments(kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(AdjustLogits(**kwargs), 1)


def test_a_loss_of_the_users_may_take_labels_from_1():
    def loss(pred, y):
        return F.cross_entropy(pred, y - 1)

    compare = Compare(lambda pred, y: loss(pred + SHIFT, y))
    make_learner(dls_for(Y + 1), loss).fit(1, cbs=[AdjustLogits(labels=Y), compare])
    assert compare.count == 12


@pytest.mark.parametrize("y, expected", [
    (RARE, [log_odds(1 / 8)]), (RARE[:, None], [log_odds(1 / 8)]), (RARE * 0.8, [log_odds(0.1)]),
    (TAGS * 0.9, log_odds(0.9 * TAGS.mean(0).numpy())),
])  # fmt: skip
def test_multi_label_says_that_each_output_has_a_sigmoid(y, expected):
    np.testing.assert_allclose(
        shift_of(AdjustLogits(multi_label=True, strength=1), y=y, outputs=len(expected)), expected, 1e-5
    )


def test_logits_of_tags_that_look_like_log_probabilities_are_only_shifted():
    next(iter(loader := dyn.PlanLoader(TensorDataset(X, TAGS), 8, AdjustLogits())))
    logits = torch.full((8, 3), 1 / 3).log()
    np.testing.assert_allclose((loader.adjust(logits) - logits)[0], np.log([1, 1 / 2, 1 / 11]) / 2, atol=1e-6)


class Renumbered(torch.utils.data.Dataset):
    targets = (Y - 1).tolist()

    def __len__(self):
        return N

    def __getitem__(self, i):
        return X[i], Y[i]


@pytest.mark.parametrize("data, labels, loss_func", [
    (TensorDataset(X, Y), 2 - Y, nn.CrossEntropyLoss()),
    (TensorDataset(X, F.one_hot(Y).float()), 2 - Y, nn.CrossEntropyLoss()),
    (TensorDataset(X, TAGS), TAGS.flip(1), nn.BCEWithLogitsLoss()),
    (Renumbered(), None, nn.CrossEntropyLoss()),
])  # fmt: skip
def test_labels_that_are_numbered_unlike_the_outputs_are_caught(data, labels, loss_func):
    dls = DataLoaders.from_dsets(data, data, bs=32, num_workers=0, device="cpu")
    learn = quiet(Learner(dls, nn.Linear(X.shape[1], 3), loss_func))
    with pytest.raises(ValueError, match="wrong outputs"):
        learn.fit(2, cbs=AdjustLogits(labels=labels, start=0.5))
    assert learn.train_iter == 0
    idx, _, y = next(iter(loader := dyn.PlanLoader(data, 32, AdjustLogits(labels=labels), seed=0)))
    with pytest.raises(ValueError, match="wrong outputs"):
        loader.update(idx, yb=y)


def test_true_probabilities_are_refused_where_one_shift_cannot_give_them():
    alike, unlike = np.arange(N) % 2, (np.arange(N) % 2 == 0) & (np.arange(N) % 72 < 40)
    for balance in (
        BalanceClasses(within=unlike),
        BalanceClasses(labels=unlike),
        BalanceClasses(labels=np.c_[unlike, Y]),
    ):
        with pytest.raises(ValueError, match="balanced by more than their class"):
            shift_of(balance, AdjustLogits("natural"))
    want = shift_of(BalanceClasses(), AdjustLogits("natural"))
    np.testing.assert_allclose(shift_of(BalanceClasses(within=alike), AdjustLogits("natural")), want, atol=1e-6)
    source = np.arange(N) % 4 == 0  # Each has the same class shares
    assert (
        abs(
            shift_of(BalanceClasses(labels=source), AdjustLogits("natural", labels=np.arange(N) // 48), outputs=2)
        ).max()
        < 0.1
    )


def test_a_row_in_a_small_batch_of_whole_groups_counts_as_any_other():
    groups = np.repeat(np.arange(13), [6] * 4 + [8] * 9)
    shift = shift_of(dyn.KeepTogether(groups), AdjustLogits(), y=torch.tensor(groups < 4).long(), outputs=2)
    np.testing.assert_allclose(shift, np.log([1.5, 0.5]), 1e-5)
