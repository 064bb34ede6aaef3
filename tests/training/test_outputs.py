"""Weights reach the gradient and losses are each row's own, whatever the model returns. Or else the fit is refused."""

import copy
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, CancelBatchException, GradientAccumulation
from fastai.callback.hook import hook_output
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastai.torch_core import TensorBase
from fastai.vision.gan import GANLearner
from support import quiet
from torch import nn
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The model returns a", "ignore:You are shadowing")

B, N, LR = 4, 12, 0.5  # There are as many rows in a batch as time steps, features and classes
X = torch.randn(N, B, B, generator=torch.Generator().manual_seed(0))
Y = torch.arange(N) % B
TOKENS = (torch.arange(N * B).view(N, B) * 7 // 5) % B
WEIGHTS = np.float32(np.arange(N) % 5 / 2)
Pair = namedtuple("Pair", "logits aux")


@dataclass
class Record:
    logits: torch.Tensor
    aux: torch.Tensor


def model_output(**parts):
    from transformers.modeling_outputs import SequenceClassifierOutput

    return SequenceClassifierOutput(**parts)


def ce(pred, y):
    return F.cross_entropy(pred, y, reduction="none")


def token_ce(pred, y):
    return ce(pred.movedim(-1, 1), y).mean(1)


class Model(nn.Module):
    """`pack(self, steps, logits, aux)` says what it returns."""

    def __init__(self, pack):
        super().__init__()
        set_seed(0)
        self.body, self.head, self.aux, self.pack = nn.Linear(B, B), nn.Linear(B, B), nn.Linear(B, B), pack

    def forward(self, x):
        steps = self.body(x).tanh().cumsum(1)
        return self.pack(self, steps, self.head(steps[:, -1]), self.aux(steps[:, 0]))


def learner(model, loss_func, y=Y, x=X, bs=B, cbs=(), **loader):
    train = TfmdDL(TensorDataset(x, y), bs, num_workers=0, **loader)
    return quiet(
        Learner(DataLoaders(train, TfmdDL([], num_workers=0), device="cpu"), model, loss_func, SGD, cbs=list(cbs))
    )


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def oracle(model, each_row, y=Y, extra=lambda model: 0):
    """One epoch of SGD on `(weights * losses).mean()`. Gives the parameters and each sample's loss."""
    losses = []
    for rows in torch.arange(N).split(B):
        losses.append(each_row(model(X[rows]), y[rows]))
        ((losses[-1] * torch.from_numpy(WEIGHTS)[rows]).mean() + extra(model)).backward()
        for parameter in (p for p in model.parameters() if p.grad is not None):
            parameter.data -= LR * parameter.grad
            parameter.grad = None
    return flat(model), torch.cat(losses).detach()


RIGHT = {  # What the model returns, each row's loss, and the targets
    "tensor": (lambda m, s, z, a: z, ce, Y),
    "fastai tensor, changed in place": (lambda m, s, z, a: TensorBase(z), lambda z, y: ce(z.clone().mul_(2), y), Y),
    "auxiliary head": (lambda m, s, z, a: (z, a), lambda p, y: ce(p[0], y) + 0.4 * ce(p[1], y), Y),
    "named tuple": (lambda m, s, z, a: Pair(z, a), lambda p, y: ce(p.logits, y) + ce(p.aux, y), Y),
    "dataclass": (lambda m, s, z, a: Record(z, a), lambda p, y: ce(p.logits, y) + ce(p.aux, y), Y),
    "nested dict": (lambda m, s, z, a: OrderedDict({0: z, "more": [a]}), lambda p, y: ce(p[0] + p["more"][0], y), Y),
    "an unused loss": (lambda m, s, z, a: {"loss": z.mean(), "logits": z}, lambda p, y: ce(p["logits"], y), Y),
    "ModelOutput": (lambda m, s, z, a: model_output(loss=z.mean(), logits=z), lambda p, y: ce(p.logits, y), Y),
    "each row's loss from the model": (lambda m, s, z, a: {"each": z.square().mean(1)}, lambda p, y: p["each"], Y),
    "classes first": (lambda m, s, z, a: z.T, lambda z, y: ce(z.T, y), Y),
    "time first": (lambda m, s, z, a: s.transpose(0, 1), lambda s, y: token_ce(s.transpose(0, 1), y), TOKENS),
    "time first, fewer steps": (lambda m, s, z, a: s.transpose(0, 1)[1:], lambda s, y: ce(s.sum(0), y), Y),
    "logits and a hidden state": (lambda m, s, z, a: (z, s.transpose(0, 1)), lambda p, y: ce(p[0] + p[1][1], y), Y),
    "an unused table": (lambda m, s, z, a: (z, m.aux.weight * 2), lambda p, y: ce(p[0], y), Y),
}


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("name", RIGHT)
def test_weights_and_losses_are_the_oracles(name, per_sample):
    def wrap(loss_func):
        return dyn.UnreducedLoss(loss_func, each_row) if per_sample else loss_func

    pack, each_row, y = RIGHT[name]
    learn, track = learner(Model(pack), wrap(lambda pred, y: each_row(pred, y).mean()), y), dyn.TrackSamples()
    learn.fit(1, LR, cbs=[track, dyn.WeightSamples(WEIGHTS)])
    parameters, losses = oracle(Model(pack), each_row, y)
    torch.testing.assert_close(flat(learn.model), parameters)
    np.testing.assert_allclose(track.stats.loss, losses, rtol=1e-4)


def test_a_loss_that_changes_a_fastai_tensor_in_place():
    learn = learner(Model(lambda m, s, z, a: TensorBase(z)), lambda z, y: ce(z.mul_(2), y).mean())
    learn.fit(1, LR, cbs=dyn.WeightSamples(WEIGHTS))
    torch.testing.assert_close(flat(learn.model), oracle(Model(lambda m, s, z, a: z), lambda z, y: ce(2 * z, y))[0])


class TimeFirst(Model):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))


def test_inputs_and_outputs_that_are_both_time_first():
    def collate(items):
        return torch.stack([x for x, _ in items], 1), torch.stack([y for _, y in items], 1)

    pack, each_row, y = RIGHT["time first"]
    learn = learner(TimeFirst(pack), lambda s, y: each_row(s, y.T).mean(), y, create_batch=collate)
    learn.fit(1, LR, cbs=[track := dyn.TrackSamples(), dyn.WeightSamples(WEIGHTS)])
    parameters, losses = oracle(Model(pack), each_row, y)
    torch.testing.assert_close(flat(learn.model), parameters)
    np.testing.assert_allclose(track.stats.loss, losses, rtol=1e-4)
    with pytest.raises(ValueError, match="batch on its first axis"):
        dyn.label_issues(track)


def test_a_callback_that_turns_the_output_batch_first():
    turn = Callback(after_pred=lambda cb: setattr(cb.learn, "pred", cb.pred.T))
    learn = learner(Model(lambda m, s, z, a: z.T), F.cross_entropy, cbs=[turn])
    learn.fit(1, LR, cbs=dyn.WeightSamples(WEIGHTS))
    torch.testing.assert_close(flat(learn.model), oracle(Model(lambda m, s, z, a: z), ce)[0])


def keeping(model, steps, logits, aux):
    model.kept = aux
    return logits


BYPASSES = {  # What the model returns, and a function of the model that gives the loss
    "dict": (lambda m, s, z, a: {"loss": z.square().mean(), "logits": z}, lambda m: lambda p, y: p["loss"]),
    "tuple": (lambda m, s, z, a: (z.square().mean(), z), lambda m: lambda p, y: p[0]),
    "ModelOutput": (lambda m, s, z, a: model_output(loss=z.square().mean(), logits=z), lambda m: lambda p, y: p.loss),
    "shape (1,)": (lambda m, s, z, a: (z.square().mean()[None], z), lambda m: lambda p, y: p[0].sum()),
    "in part": (lambda m, s, z, a: (z, a.square().mean()), lambda m: lambda p, y: ce(p[0], y).mean() + 1e-4 * p[1]),
    "worth 0 at first": (lambda m, s, z, a: (z, 0 * a.mean()), lambda m: lambda p, y: ce(p[0], y).mean() + p[1]),
    "an attribute": (keeping, lambda m: lambda z, y: ce(z, y).mean() + m.kept.square().mean()),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", BYPASSES)
@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: dyn.WeightSamples(np.zeros(N)), "Return the logits"),
        (lambda: dyn.WeightSamples(np.zeros(N), start=0.5), "Return the logits"),
        (dyn.SkipEasy, "Return the logits"),
        (dyn.SampleByLoss, "per_sample"),
    ],
)
def test_a_loss_from_inside_the_model_is_refused_before_the_first_step(make, message, name, frozen):
    pack, loss_for = BYPASSES[name]
    model = Model(pack)
    model.body.requires_grad_(not frozen)
    before = flat(model)
    with pytest.raises(ValueError, match=message):
        learner(model, loss_for(model)).fit(2, LR, cbs=make())
    assert torch.equal(flat(model), before)


def test_the_wrapper_alone_refuses_a_loss_from_inside_the_model():
    with pytest.raises(ValueError, match="per_sample"):
        dyn.UnreducedLoss(lambda out, y: out["loss"])({"loss": torch.tensor(1.5), "logits": X[:B, 0]}, Y[:B])


def test_per_sample_measures_such_a_loss_and_other_policies_leave_it_alone():
    pack, loss_for = BYPASSES["ModelOutput"]
    loss_func = dyn.UnreducedLoss(loss_for(None), per_sample=lambda p, y: p.logits.square().mean(1))
    learner(model := Model(pack), loss_func).fit(1, 0, cbs=(track := dyn.TrackSamples()))
    np.testing.assert_allclose(track.stats.loss, model(X).logits.detach().square().mean(1), rtol=1e-5)
    learner(model, loss_for(None)).fit(1, LR, cbs=dyn.BalanceClasses())
    with pytest.warns(UserWarning, match="rows that pad a batch"):
        learner(model, loss_for(None)).fit(1, LR, cbs=dyn.BatchByBin(sizes=[1, N - 1]))


@pytest.mark.parametrize(
    "pack, loss_func",
    [
        (lambda m, s, z, a: z.square().mean(), lambda loss, y: loss),
        (lambda m, s, z, a: s.flatten(0, 1), lambda steps, y: steps.square().mean()),
        (lambda m, s, z, a: (z, m.aux.weight * 2), lambda p, y: F.cross_entropy(p[0] @ p[1], y)),
        (lambda m, s, z, a: list(s), lambda rows, y: sum(row.square().mean() for row in rows)),
    ],
    ids=["only a loss", "rows and steps merged", "a table as long as the batch", "a tensor for each row"],
)
def test_an_output_with_no_axis_for_the_rows_is_refused(pack, loss_func):
    with pytest.raises(ValueError, match="no axis for the batch's 4 rows"):
        learner(Model(pack), loss_func).fit(1, cbs=dyn.WeightSamples(WEIGHTS))


def test_a_second_pass_inside_the_loss_is_refused():
    model = Model(lambda m, s, z, a: z)
    learn = learner(model, lambda z, y: ce(z, y).mean() + ce(model(learn.x.flip(1)), y).mean())
    with pytest.raises(ValueError, match="would not reach the gradient"):
        learn.fit(1, cbs=dyn.WeightSamples(WEIGHTS))


def test_a_loss_that_changes_in_a_later_epoch_is_refused_then():
    learn = learner(
        Model(lambda m, s, z, a: (z, a.mean())), lambda p, y: ce(p[0], y).mean() + (p[1] if learn.epoch else 0)
    )
    with pytest.raises(ValueError, match="would not reach the gradient"):
        learn.fit(2, cbs=dyn.WeightSamples(WEIGHTS))
    assert learn.epoch == 1


class OwnLoss(Callback):
    """Keeps a model's loss aside, and trains on it."""

    def __init__(self, order, adds):
        self.order, self.adds = order, adds

    def after_pred(self):
        self.own, self.learn.pred = self.pred

    def after_loss(self):
        self.learn.loss_grad = self.own + (self.loss_grad if self.adds else 0)


@pytest.mark.parametrize("order", [0, 70])
def test_a_callback_that_replaces_the_loss_or_adds_to_it_is_refused(order):
    def fit(adds):
        learn = learner(Model(BYPASSES["tuple"][0]), lambda p, y: F.cross_entropy(p, y), cbs=[OwnLoss(order, adds)])
        learn.fit(1, cbs=[track := dyn.TrackSamples(), dyn.WeightSamples(WEIGHTS)])
        return track

    with pytest.raises(ValueError, match="does not come from `learn.pred`"):
        fit(adds=False)
    with pytest.raises(ValueError, match="A callback adds a term"):
        fit(adds=True)


def decay(model):
    return 0.1 * sum((p @ p.T if p.ndim == 2 else p).square().sum() for p in model.parameters())


@pytest.mark.parametrize("where", ["loss", "output", "attribute", "other data", "callback"])
def test_a_term_that_does_not_depend_on_the_batch_is_left_as_it_is(where):
    def pack(model, steps, logits, aux):
        model.penalty = decay(model) if where in ("output", "attribute") else None
        return {"logits": logits, "penalty": model.penalty if where == "output" else None}

    def extra(model, out=None):
        if where == "other data":
            return model(X[-5:])["logits"].square().mean()
        return (
            decay(model)
            if out is None or where in ("loss", "callback")
            else model.penalty
            if where == "attribute"
            else out["penalty"]
        )

    def loss_func(out, y):
        return F.cross_entropy(out["logits"], y) + (0 if where == "callback" else extra(model, out))

    model = Model(pack)
    adds = Callback(after_loss=lambda cb: setattr(cb.learn, "loss_grad", cb.loss_grad + decay(model)))
    learner(model, loss_func, cbs=[adds] * (where == "callback")).fit(
        1, LR, cbs=[dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()]
    )
    torch.testing.assert_close(flat(model), oracle(Model(pack), lambda out, y: ce(out["logits"], y), extra=extra)[0])


class Restless(Model):
    """Each call changes its buffers, a parameter, its attributes and every generator."""

    def __init__(self):
        super().__init__(lambda m, s, z, a: (m.drop(m.norm(z)), m.spectral(a) * random.random() * np.random.rand()))
        self.norm, self.drop, self.spectral = nn.BatchNorm1d(B), nn.Dropout(), nn.utils.spectral_norm(nn.Linear(B, B))
        self.rnn, self.lazy = nn.LSTM(B, B, batch_first=True), nn.LazyLinear(B)
        self.teacher, self.calls, self.sizes = nn.Parameter(torch.ones(1), requires_grad=False), 0, []

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.teacher.data.mul_(0.9)
        return super().forward(self.lazy(self.rnn(x)[0]))


class RestlessLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.calls = nn.Sequential(nn.Dropout(0.1), nn.utils.spectral_norm(nn.Linear(B, 1))), 0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, pred, y):
        self.calls += 1
        self.level.lerp_(pred[0].detach().mean(), 0.1)
        return F.cross_entropy(pred[0] + pred[1], y) + 1e-3 * self.critic(pred[0]).mean()


@pytest.mark.parametrize("hidden", [False, True], ids=["a module", "inside a function"])
def test_the_check_and_the_measuring_leave_no_trace(hidden):
    def run(cbs):
        model, loss = Restless(), RestlessLoss()
        hook, seen = hook_output(model.head), []
        look = Callback(after_batch=lambda cb: seen.append(hook.stored))
        learner(model, (lambda p, y: loss(p, y)) if hidden else loss, cbs=[GradientAccumulation(8), look]).fit(
            2, 0.1, cbs=cbs
        )
        generators = torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()])
        return model.state_dict(), loss.state_dict(), generators, [model.calls, loss.calls, *model.sizes], seen

    torch.testing.assert_close(run([dyn.TrackSamples(), dyn.WeightSamples(np.ones(N))]), run([]), rtol=0, atol=0)


def test_a_model_that_runs_on_full_batches_only_is_refused_if_two_axes_could_be_the_batch():
    learn = learner(Model(lambda m, s, z, a: z + torch.zeros(B, B)), F.cross_entropy)
    with pytest.raises(ValueError, match="Use another batch size"):
        learn.fit(1, LR, cbs=dyn.WeightSamples(WEIGHTS))


def test_a_first_batch_of_one_row_does_not_decide_the_axis():
    pack, each_row, _ = RIGHT["classes first"]
    fits = [learner(Model(p), lambda z, y, f=f: f(z, y).mean()) for p, f in ((pack, each_row), RIGHT["tensor"][:2])]
    for learn in fits:
        learn.fit(1, LR, cbs=[dyn.WeightSamples(WEIGHTS), dyn.BatchByBin(sizes=[1, N - 1], min_bs=1, seed=0)])
    torch.testing.assert_close(*(flat(learn.model) for learn in fits))


@pytest.mark.parametrize("script", [torch.jit.script, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_scripted_or_compiled_model(script):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            set_seed(0)
            self.body, self.head = nn.Sequential(nn.Flatten(), nn.Linear(B * B, B)), nn.Linear(B, B)

        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden).T, hidden.square().mean()

    learn = learner(script(TwoHeads()), lambda p, y: F.cross_entropy(p[0].T, y))
    learn.fit(1, LR, cbs=dyn.WeightSamples(WEIGHTS))
    torch.testing.assert_close(flat(learn.model), oracle(TwoHeads(), lambda p, y: ce(p[0].T, y))[0])
    with pytest.raises(ValueError, match="would not reach the gradient"):
        learner(script(TwoHeads()), lambda p, y: p[0].mean() + p[1]).fit(1, cbs=dyn.WeightSamples(WEIGHTS))


UNEVEN = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3])


@pytest.mark.parametrize("name", ["an unused loss", "ModelOutput", "auxiliary head"])
def test_logits_inside_an_output_are_shifted_and_audited(name):
    pack, each_row, _ = RIGHT[name]
    shift = (torch.bincount(UNEVEN) / N * B).log()
    loss_func = dyn.UnreducedLoss(
        lambda p, y: each_row(p, y).mean(), logits=(lambda p: p[0]) if "head" in name else None
    )
    learn = learner(Model(pack), loss_func, UNEVEN)
    learn.fit(1, LR, cbs=[track := dyn.TrackSamples(), dyn.AdjustLogits()])
    stock = learner(Model(lambda m, s, z, a: pack(m, s, z + shift, a)), lambda p, y: each_row(p, y).mean(), UNEVEN)
    stock.fit(1, LR)
    torch.testing.assert_close(flat(learn.model), flat(stock.model))
    assert dyn.label_issues(track).label.sort_index().tolist() == UNEVEN.tolist()


@pytest.mark.parametrize("start", [0, 0.5])
@pytest.mark.parametrize(
    "pack, loss_func, message",
    [
        (BYPASSES["dict"][0], lambda p, y: p["loss"], "inside the model"),
        (BYPASSES["dict"][0], lambda p, y: p["loss"] + F.cross_entropy(p["logits"], y), "inside the model"),
        (lambda m, s, z, a: z.T, lambda z, y: F.cross_entropy(z.T, y), "first axis"),
        (lambda m, s, z, a: (z, a), lambda p, y: F.cross_entropy(p[0], y), "logits="),
    ],
)
def test_a_shift_that_would_miss_is_refused(pack, loss_func, message, start):
    learn = learner(Model(pack), loss_func, UNEVEN)
    with pytest.raises(ValueError, match=message):
        learn.fit(2, cbs=dyn.AdjustLogits(start=start))
    assert learn.train_iter == 0


@pytest.mark.parametrize(
    "soften", [lambda hot: 0.9 * hot + 0.025, lambda hot: torch.cat([hot[:-1], 0.6 * hot[-1:] + 0.1])]
)
@pytest.mark.parametrize("loss_func", [nn.CrossEntropyLoss(), lambda z, y: -(y * z.log_softmax(1)).sum(1).mean()])
def test_soft_targets_are_audited_by_their_largest_class(soften, loss_func):
    for order in torch.arange(N), torch.arange(N).flip(0):  # The soft row is in the last batch, or in the first
        y = soften(F.one_hot(Y).float())[order]
        learner(Model(lambda m, s, z, a: z), loss_func, y).fit(1, cbs=(track := dyn.TrackSamples()))
        assert track.stats.label.tolist() == Y[order].tolist()


@pytest.mark.parametrize("gen_first", [False, True])
def test_a_gan_trains_as_stock_or_is_refused(gen_first):
    def run(cbs):
        set_seed(0)
        generator, critic = (
            nn.Sequential(nn.Conv1d(B, 6, 1), nn.BatchNorm1d(6), nn.ReLU(), nn.Conv1d(6, out, 1)) for out in (B, 1)
        )
        dls = DataLoaders(*(TfmdDL(TensorDataset(X, X.flip(0)), B, num_workers=0) for _ in range(2)), device="cpu")
        learn = quiet(GANLearner.wgan(dls, generator, critic, gen_first=gen_first, show_img=False))
        learn.fit(3, 0.01, cbs=cbs)
        return learn.model.state_dict()

    stock = run([])
    torch.testing.assert_close(run([dyn.SamplePolicy()]), stock, rtol=0, atol=0)
    try:
        tracked = run([dyn.TrackSamples()])
    except ValueError as error:
        assert "per_sample" in str(error)
    else:
        torch.testing.assert_close(tracked, stock, rtol=0, atol=0)


class Autocast(Callback):
    """As fastai's MixedPrecision, which does nothing on a CPU."""

    order = 10

    def before_batch(self):
        self.region = torch.autocast("cpu")
        self.region.__enter__()

    def after_pred(self):
        self.learn.pred = self.pred.float()

    def after_loss(self):
        self.region.__exit__(None, None, None)


@pytest.mark.parametrize("wrap", [lambda loss: loss, dyn.UnreducedLoss], ids=["bare", "wrapped"])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_loss_that_holds_a_half_precision_network(autocast, wrap):
    features = nn.Linear(B, B).bfloat16().requires_grad_(False)

    def run(cbs):
        model = Model(lambda m, s, z, a: z if autocast else z.bfloat16())
        learner(model, wrap(lambda z, y: F.cross_entropy(features(z).float(), y)), cbs=[Autocast()] * autocast).fit(
            1, 0.001, cbs=cbs
        )
        return model

    stock, tracked = run([]), run([track := dyn.TrackSamples()])
    assert torch.equal(flat(stock), flat(tracked))
    want = ce(copy.deepcopy(features).float()(stock(X).float()), Y).detach()
    np.testing.assert_allclose(track.stats.loss, want, atol=0.05)


@pytest.mark.parametrize("event", ["after_pred", "after_loss"])
def test_a_batch_that_a_callback_cancels_while_it_is_examined(event):
    def cancel(cb):
        if cb.iter == 0:
            raise CancelBatchException

    (skip := Callback(**{event: cancel})).order = 60
    learn = learner(model := Model(lambda m, s, z, a: z), F.cross_entropy, cbs=[skip])
    learn.remove_cb(learn.recorder).fit(2, LR, cbs=dyn.WeightSamples(np.zeros(N)))
    assert torch.equal(flat(model), flat(Model(None)))


def test_a_trial_leaves_generators_nested_state_and_a_hooks_dict_alone():
    def run(cbs):
        def pack(model, steps, logits, aux):
            model.running["mean"][0].lerp_(aux.detach().mean(), 0.5)
            return (
                logits + torch.randn(logits.shape, generator=model.dice) * model.rng.random() + model.running["mean"][0]
            )

        model, features = Model(pack), {}
        model.dice, model.rng, model.running = (
            torch.Generator().manual_seed(0),
            np.random.default_rng(0),
            {"mean": [torch.zeros(())]},
        )
        model.body.register_forward_hook(lambda module, x, out: features.update(h=out))
        (
            penalty := Callback(
                after_loss=lambda cb: setattr(cb.learn, "loss_grad", cb.loss_grad + features["h"].mean())
            )
        ).order = 70
        learner(model, F.cross_entropy, cbs=[penalty]).fit(2, LR, cbs=cbs)
        return flat(model)

    assert torch.equal(run([dyn.TrackSamples()]), run([]))


def again(cb):
    return F.cross_entropy(cb.model(cb.x), cb.y)


@pytest.mark.parametrize(
    "events, message",
    [
        ({"after_loss": lambda cb: setattr(cb.learn, "loss_grad", cb.loss_grad + again(cb))}, "A callback adds a term"),
        ({"after_backward": lambda cb: again(cb).backward()}, "second backward pass"),
        ({"before_step": lambda cb: (cb.opt.zero_grad(), again(cb).backward())}, "second backward pass"),
    ],
)
def test_a_callbacks_second_pass_is_refused(events, message):
    learn = learner(Model(lambda m, s, z, a: z), F.cross_entropy, bs=3, cbs=[Callback(**events)])
    with pytest.raises(ValueError, match=message):
        learn.fit(1, cbs=dyn.WeightSamples(WEIGHTS))
    assert not any(parameter._post_accumulate_grad_hooks for parameter in learn.model.parameters())


def test_a_second_pass_through_a_scripted_model_is_refused():
    model = torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(B * B, B)))
    learn = learner(model, F.cross_entropy, bs=3, cbs=[Callback(after_backward=lambda cb: again(cb).backward())])
    with pytest.raises(ValueError, match="second backward pass"):
        learn.fit(1, cbs=dyn.WeightSamples(WEIGHTS))
    assert not model._forward_pre_hooks


def test_a_head_inside_the_loss_is_refused_and_a_temperature_only_beside_weights_of_0():
    model = Model(lambda m, s, z, a: z)
    with pytest.raises(ValueError, match="applies `aux.weight`"):
        learner(model, lambda z, y: F.cross_entropy(z @ F.normalize(model.aux.weight).T, y)).fit(1, cbs=dyn.SkipEasy())
    model.temperature = nn.Parameter(torch.ones(1))
    learner(model, lambda z, y: F.cross_entropy(z / model.temperature, y)).fit(1, cbs=dyn.SkipEasy())
    with pytest.raises(ValueError, match="applies `temperature`"):
        learner(model, lambda z, y: F.cross_entropy(z / model.temperature, y)).fit(
            1, cbs=dyn.WeightSamples(np.arange(N))
        )


@pytest.mark.parametrize("bs", [2, 3])
def test_a_loss_that_reads_the_batch_from_elsewhere_needs_per_sample(bs):
    learn = learner(Model(lambda m, s, z, a: z), lambda z, y: (z - learn.x[:, 0]).square().mean(), bs=bs)
    with pytest.raises(ValueError, match="per_sample"):
        learn.fit(1, cbs=dyn.TrackSamples())


@pytest.mark.parametrize(
    "pack, each_row, y",
    [
        (lambda m, s, z, a: z[:, 0].squeeze(), lambda z, y: (z.view(-1) - y).square(), Y.float()),
        (lambda m, s, z, a: z.squeeze(), lambda z, y: ce(z.view(-1, B), y), Y),
        (lambda m, s, z, a: (z.mean(), z), lambda p, y: ce(p[1], y), Y),
    ],
    ids=["a squeezed value", "squeezed logits", "a pair"],
)
@pytest.mark.parametrize("bs", [2, 10, 11])
def test_a_last_batch_of_one_or_two_rows(pack, each_row, y, bs):
    learn = learner(model := Model(pack), lambda pred, y: each_row(pred, y).mean(), y, bs=bs)
    learn.fit(1, LR, cbs=[track := dyn.TrackSamples(), dyn.WeightSamples(np.zeros(N))])
    assert torch.equal(flat(model), flat(Model(None)))
    np.testing.assert_allclose(track.stats.loss, each_row(model(X), y).detach(), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Several axes")
def test_terms_are_told_apart_by_their_shapes_if_the_model_runs_on_full_batches_only():
    def fit(term):
        model = Model(lambda m, s, z, a: (z + torch.zeros(3, B), term(m, a)[None]))
        learner(model, lambda p, y: F.cross_entropy(p[0], y) + p[1].sum(), bs=3).fit(1, cbs=dyn.WeightSamples(WEIGHTS))

    fit(lambda model, aux: decay(model))
    with pytest.raises(ValueError, match="would not reach the gradient"):
        fit(lambda model, aux: aux.mean())


def test_a_learners_audit_does_not_take_the_first_axis_on_trust():
    learn = learner(Model(lambda m, s, z, a: z.T), lambda z, y: F.cross_entropy(z.T, y))
    with pytest.raises(ValueError, match="batch on its first axis"):
        dyn.label_issues(learn, ds_idx=0)
