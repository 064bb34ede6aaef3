"""What a batch holds does not change the objective, and a weight of 0 teaches nothing."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, CutMix, GradientAccumulation, MixHandler, MixUp
from fastai.callback.rnn import rnn_cbs
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.optimizer import SGD
from launch import Launch
from objective import BS, Case, Net
from support import parameters, quiet
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("ignore:The groups mix", "ignore:Over half", "ignore:Only . classes")


def assert_near(got, want, name=""):
    assert (got - want).norm() < 2e-4 * want.norm(), (name, got, want)


@pytest.mark.parametrize("seed", range(120))
def test_an_epochs_gradient_is_the_formulas(seed):
    result = (case := Case(seed)).measured()
    assert_near(result["gradient"], case.expected([result]))


@pytest.mark.parametrize("world", [2, 3])
def test_so_it_is_on_several_ranks(world, tmp_path):
    ranks = Launch("training/objective_worker.py", world, tmp_path)
    assert len(ranks.results[0]) == 20
    for seed in ranks.results[0]:
        assert_near(ranks[seed][0]["gradient"], Case(seed).expected(ranks[seed]), seed)


@pytest.mark.parametrize("seed", range(200, 240))
def test_so_it_is_in_a_plain_loop(seed):
    """The loop's losses are one for each row, so a row's tokens and class weights do not move the divisor."""
    case, model, batches = Case(seed), Net(), []
    case.arrangement = "bins" if case.arrangement == "none" else case.arrangement
    options = {"weight": case.class_weights, "ignore_index": case.ignored, "label_smoothing": case.smoothing}

    def each_loss(pred, y):
        return F.cross_entropy(pred.movedim(-1, 1), y, reduction="none", **options).reshape(len(y), -1).sum(1)

    loader = dyn.PlanLoader(TensorDataset(case.x, case.y), BS, case.policies(), seed=seed)
    for idx, x, y in loader:
        loader.loss(idx, each_loss(loader.adjust(model(x), each_loss), y)).backward()
        batches.append(idx.tolist())
    case.sums, seen = True, loader.stats.seen
    assert_near(model.weight.grad, case.expected([{"seen": seen, "batches": batches}]) * len(batches) / seen.sum())


def learner(x, y, loss_func, model=None, bs=8, shuffle=True):
    set_seed(0)
    data = TensorDataset(x, y)
    dls = DataLoaders(*(TfmdDL(data, bs, shuffle=s, num_workers=0) for s in (shuffle, False)), device="cpu")
    return quiet(Learner(dls, model or nn.Linear(x.shape[1], 3), loss_func, opt_func=SGD))


X, Y = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)), torch.arange(48) // 20
CLASS_WEIGHTS = torch.tensor([1.0, 2, 6])


def summed_gradient(learn, *cbs):
    total = []
    note = Callback(before_step=lambda cb: total.append(torch.cat([p.grad.flatten() for p in cb.model.parameters()])))
    note.order = 100
    learn.fit(1, 0, cbs=[*cbs, note])
    return sum(total)


def test_accumulated_batches_of_one_class_keep_their_class_weights():
    loss_func = CrossEntropyLossFlat(weight=CLASS_WEIGHTS)
    got = summed_gradient(learner(X, Y, loss_func), dyn.BatchByBin(Y), GradientAccumulation(48))
    assert_near(got, summed_gradient(learner(X, Y, loss_func, bs=48)))


def test_a_loss_that_the_model_computes_gets_the_factor_for_sizes_too():
    class OwnLoss(nn.Linear):
        def forward(self, x):
            return F.cross_entropy(super().forward(x[:, :4]), x[:, 4].long())

    def make(bs):
        torch.manual_seed(0)
        return learner(torch.cat([X, Y[:, None]], 1), Y, lambda loss, y: loss, OwnLoss(4, 3), bs)

    assert_near(summed_gradient(make(8), dyn.BatchByBin(Y)) / 7, summed_gradient(make(48)))


def test_class_weights_that_a_callback_sets_later_are_followed():
    def reweigh(cb):
        cb.learn.loss_func = nn.CrossEntropyLoss(CLASS_WEIGHTS if cb.epoch else None)

    learn, grads = learner(X, Y, nn.CrossEntropyLoss()), []
    note = Callback(before_epoch=reweigh, before_step=lambda cb: grads.append(cb.model.weight.grad.clone()))
    learn.fit(2, 0, cbs=[dyn.BatchByBin(Y), note])
    assert_near(
        sum(grads[7:]) / 7,
        torch.autograd.grad(F.cross_entropy(learn.model(X), Y, CLASS_WEIGHTS), learn.model.weight)[0],
    )


def test_a_loss_whose_terms_divide_by_different_totals_is_refused():
    with pytest.raises(ValueError, match="class weights would cancel"):
        learner(X, Y, LabelSmoothingCrossEntropy(weight=CLASS_WEIGHTS)).fit(1, cbs=dyn.BatchByBin(Y))
    learner(X, Y, LabelSmoothingCrossEntropy()).fit(1, cbs=dyn.BatchByBin(Y))


def test_but_not_if_the_batches_mix_the_classes_as_random_ones_do():
    x, y, track = X.repeat(20, 1), Y.repeat(20), dyn.TrackSamples()
    lengths = np.random.default_rng(0).integers(1, 50, len(y))
    learner(x, y, LabelSmoothingCrossEntropy(weight=CLASS_WEIGHTS)).fit(1, cbs=[dyn.BatchByLength(lengths), track])
    assert track.stats.seen.all()


@pytest.mark.parametrize("seed", range(3))
def test_a_function_of_the_mean_is_not_taken_for_class_weights(seed):
    def fit(y):
        learn = learner(X, y, lambda pred, y: (pred[:, 0] - y).square().mean().sqrt(), nn.Linear(X.shape[1], 1))
        nn.init.constant_(learn.model.weight, 0.1 * seed), nn.init.constant_(learn.model.bias, 0.2)
        learn.fit(1, 0.1, cbs=dyn.BatchByBin(Y, seed=seed))
        return parameters(learn)

    assert torch.equal(fit(Y), fit(Y.float()))


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Linear(X.shape[1], 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.again(checkpoint(self.again, self.first(x), use_reentrant=torch.is_grad_enabled())))


def adding(term):
    return Callback(after_loss=lambda cb: setattr(cb.learn, "loss_grad", cb.learn.loss_grad + term(cb.learn)))


@pytest.mark.parametrize("term, is_refused", [
    (lambda learn: (learn.model.first.weight @ learn.model.first.weight.T - torch.eye(8)).square().sum(), False),
    (lambda learn: learn.model.last.weight.norm(dim=0).sum(), False),
    (lambda learn: learn.model.first(learn.x).square().mean(), True),
])  # fmt: skip
def test_a_layer_as_wide_as_the_batch_does_not_make_a_penalty_a_term_of_the_batch(term, is_refused):
    own_pass = Callback(after_backward=lambda cb: sum(p.abs().sum() for p in cb.model.parameters()).backward())
    learn, weights = learner(X, Y, nn.CrossEntropyLoss(), Shared()), dyn.WeightSamples(1 + Y)
    with pytest.raises(ValueError, match="A callback adds a term") if is_refused else contextlib.nullcontext():
        learn.fit(1, cbs=[weights, adding(term), own_pass])
    assert weights.stats.epochs == (not is_refused)


def test_a_loss_that_compares_rows_is_left_as_it_is_in_batches_of_one_size():
    def pairs(pred, y):
        distances, same = (pred[:, None] - pred).square().sum(2), y[:, None] == y
        return torch.where(same, distances, (4 - distances).relu()).mean()

    learn, batches = learner(X, Y, pairs), []
    got = summed_gradient(learn, dyn.CycleClasses(2, 4), Callback(before_step=lambda cb: batches.append(cb.sample_idx)))
    sum(pairs(learn.model(X[idx]), Y[idx]) for idx in batches).backward()
    assert_near(got, torch.cat([p.grad.flatten() for p in learn.model.parameters()]))


def test_a_policy_may_leave_each_batch_its_own_mean():
    class Plain(dyn.SamplePolicy):
        def arrange_batches(self, idx, ctx):
            return dyn.Batches(np.sort(idx), [40, 8], equal_weights=False)

    loader = dyn.PlanLoader(TensorDataset(X), 8, Plain())
    assert all((loader.weights(idx) == 1).all() for idx, _ in loader)


IMAGES = torch.randn(48, 1, 4, 4, generator=torch.Generator().manual_seed(0))
WEIGHTS = np.resize([0, 1, 3, 0, 0.5], 48)
TARGETS = {"classes": (Y, CrossEntropyLossFlat()), "tags": (F.one_hot(Y).float(), BCEWithLogitsLossFlat())}


def image_learner(y, loss_func):
    torch.manual_seed(0)
    return learner(IMAGES.clone(), y, loss_func, nn.Sequential(nn.Flatten(), nn.Linear(16, 3)))


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
@pytest.mark.parametrize("kind", TARGETS)
def test_under_mixup_each_label_has_its_own_samples_weight(mixer, kind, monkeypatch):
    (y, loss_func), orders, checked, randperm = TARGETS[kind], [], [], torch.randperm
    monkeypatch.setattr(
        torch, "randperm", lambda n, **kw: randperm(n, **kw) if kw else orders.append(randperm(n)) or orders[-1]
    )

    def check(cb):
        idx, pred, lam = cb.sample_idx, cb.model(cb.x), mix.lam
        each = F.cross_entropy if kind == "classes" else F.binary_cross_entropy_with_logits
        own, other = (
            torch.tensor(WEIGHTS)[rows] * each(pred, y[rows], reduction="none").reshape(8, -1).mean(1)
            for rows in (idx, idx[orders[-1]])
        )
        want = torch.autograd.grad((lam * own + (1 - lam) * other).mean(), cb.model[1].weight)[0]
        checked.append(assert_near(cb.model[1].weight.grad, want))

    image_learner(y, loss_func).fit(
        2, 0.1, cbs=[dyn.WeightSamples(WEIGHTS), mix := mixer(), Callback(before_step=check)]
    )
    assert len(checked) == 12 and "sample" not in vars(mix.distrib)


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
@pytest.mark.parametrize("kind", TARGETS)
def test_under_mixup_weights_of_1_change_nothing(mixer, kind):
    def fit(*policies):
        (learn := image_learner(*TARGETS[kind])).fit(2, 0.1, cbs=[*policies, mixer()])
        return parameters(learn)

    assert torch.equal(fit(), fit(dyn.WeightSamples(np.ones(48))))


def test_a_mixer_that_pairs_rows_in_its_own_way_is_refused():
    class Flips(MixHandler):
        def before_batch(self):
            self.lam, self.yb1 = self.distrib.sample((8,)), (self.y.flip(0),)

    with pytest.raises(ValueError, match="Flips does not pair the rows"):
        image_learner(*TARGETS["classes"]).fit(1, cbs=[dyn.WeightSamples(WEIGHTS), Flips()])
    bins = dyn.BatchByBin(np.arange(len(WEIGHTS)) % 2, last="pad")  # Padding alone gives no weights to follow
    image_learner(*TARGETS["classes"]).fit(1, cbs=[bins, Flips()])
    assert bins.stats.seen.all()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.GRU(1, 5, batch_first=True), nn.Linear(5, 3)

    def reset(self):
        pass

    def forward(self, x):
        out = self.rnn(x[..., None])[0]
        return self.head(out[:, -1]), out, out * 2


class Penalty(Callback):
    """It sees to the weights of its own term."""

    weighs_samples, run_valid = True, False

    def after_loss(self):
        self.learn.loss_grad += (self.model(self.x)[1].square().mean((1, 2)) * self.learn.sample_weight).mean()


@pytest.mark.parametrize("cbs", [lambda: rnn_cbs(alpha=2, beta=1), lambda: [*rnn_cbs(), Penalty()]])
def test_a_term_that_a_callback_adds_learns_nothing_from_a_weight_of_0(cbs):
    def fit(x, cbs):
        (learn := learner(x, Y, CrossEntropyLossFlat(), Recurrent())).fit(
            2, 0.1, cbs=[dyn.WeightSamples(WEIGHTS), *cbs]
        )
        return parameters(learn)

    other = torch.where(torch.tensor(WEIGHTS == 0)[:, None], 3 * X, X)
    assert torch.equal(fit(X, cbs()), fit(other, cbs())) and not torch.allclose(fit(X, cbs()), fit(X, rnn_cbs()))


def test_the_checks_do_without_torchs_private_counter(monkeypatch):
    def fit(loss_func=F.cross_entropy, model=None):
        (learn := learner(X, Y, loss_func, model)).fit(2, 0.1, cbs=[dyn.WeightSamples(WEIGHTS), dyn.SkipEasy(seed=0)])
        return parameters(learn)

    class Both(nn.Linear):
        def forward(self, x):
            return (logits := super().forward(x)), logits.square().mean()

    want = fit()
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    assert torch.equal(fit(), want)
    with pytest.raises(ValueError, match="weights would not reach"):
        fit(lambda pred, y: F.cross_entropy(pred[0], y) + pred[1], Both(4, 3))
