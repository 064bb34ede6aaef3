"""What FreezeSettled freezes, and that it leaves the model as the user had it."""

import copy
import pickle

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation, GradientClip, SaveModelCallback
from fastai.learner import load_learner
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from settling import EPOCHS, RATES, Deep, fitted, flops, settling_learner
from support import make_datasets_dls, make_dls, parameters, quiet, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample.digits import digits_learner
from fastai_dynsample.freezing.stages import looks_random

BODY = ["first", "second.0", "second.1"]


class ByHand(Callback):
    """The oracle: it freezes these layers after these steps, for good."""

    order = 100

    def __init__(self, frozen):
        self.frozen, self.steps = frozen, 0

    def after_step(self):
        self.steps += 1
        for name in [name for name, step in self.frozen.items() if step == self.steps]:
            for parameter in self.learn.model.get_submodule(name).parameters():
                parameter.requires_grad, parameter.grad = False, None


@pytest.mark.parametrize("company", [list, lambda: [GradientAccumulation(16), GradientClip(0.1)]])
@pytest.mark.parametrize("options", [{}, {"opt_func": SGD}])
def test_it_trains_as_if_those_layers_were_frozen_by_hand(company, options, capsys):
    ours = fitted(lambda: Deep(norm=False), company, epochs=8, **options)
    assert list(ours.freeze.frozen)[:3] == BODY and "froze the layers up to `second.1`" in capsys.readouterr().out
    learn = settling_learner(lambda: Deep(norm=False), **options)
    learn.fit_one_cycle(8, RATES, cbs=[ByHand(ours.freeze.frozen), *company()])
    torch.testing.assert_close(ours.weights, parameters(learn), rtol=0, atol=2e-6)


def test_frozen_layers_get_no_backward_pass_and_no_decay():
    seen = []
    note = Callback(before_step=lambda cb: seen.append(copy.deepcopy(cb.learn.model.second.state_dict())))
    plain = flops(lambda: settling_learner().fit_one_cycle(EPOCHS, RATES))
    assert flops(lambda: fitted(max_gb=0)) < 0.8 * plain
    step = fitted(cbs=lambda: [note], wd=1e3).freeze.frozen["second.1"]
    torch.testing.assert_close(seen[step], seen[-1], rtol=0, atol=0)
    assert not torch.equal(seen[0]["0.weight"], seen[step]["0.weight"])


def test_a_frozen_norm_has_the_statistics_of_the_new_data_alone():
    def make():
        model = Deep()
        model.second[1].running_mean.fill_(50), model.second[1].running_var.fill_(900)
        return model

    model = fitted(make).learn.model
    inputs = model.second[0](model.first(tensors()[0][:, 1:]).relu())
    torch.testing.assert_close(model.second[1].running_mean, inputs.mean(0), rtol=0, atol=0.15)
    torch.testing.assert_close(model.second[1].running_var, inputs.var(0), rtol=0.6, atol=0)


def twins(prepare, fit):
    learners = [quiet(digits_learner()) for _ in range(2)]
    for learn, cbs in zip(learners, ([], [freeze := dyn.FreezeSettled()])):
        prepare(learn)
        fit(learn, cbs)
    return learners, freeze


def deep_from_scratch(learn):
    set_seed(0)
    blocks = [layer for _ in range(12) for layer in (nn.Linear(96, 96), nn.BatchNorm1d(96), nn.ReLU())]
    learn.model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.Linear(2, 96), *blocks, nn.Linear(96, 10))


def with_a_norm_first(learn):
    set_seed(0)
    learn.model.insert(0, nn.BatchNorm2d(1))


@pytest.mark.parametrize("prepare", [lambda learn: set_seed(0), deep_from_scratch, with_a_norm_first])
def test_a_model_from_scratch_trains_exactly_as_without_it(prepare, capsys):
    (plain, ours), freeze = twins(prepare, lambda learn, cbs: learn.fit_one_cycle(3, 3e-3, cbs=cbs))
    assert freeze.frozen == {} and "froze nothing" in capsys.readouterr().out
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_a_fit_of_a_few_steps_is_left_alone(capsys):
    assert fitted(epochs=2).freeze.frozen == {} and "since the fit was too short" in capsys.readouterr().out


def test_first_layers_that_do_the_work_are_not_frozen():
    learn, freeze = settling_learner(), dyn.FreezeSettled()
    learn.fit(10, 1e-2)
    learn.fit_one_cycle(EPOCHS, [1e-2, 1e-4], cbs=freeze)
    assert min(freeze.frozen.values(), default=60) > 30


def test_behind_a_head_of_zeros_it_waits_for_the_gradients_to_grow():
    def make():
        model = Deep()
        for layer in model.first, model.second[0], model.head[1]:  # Rows that are alike, as after training
            layer.weight.data += layer.weight.data[0].clone()
        nn.init.zeros_(model.head[3].weight)
        return model

    learn, freeze = settling_learner(make, opt_func=SGD), dyn.FreezeSettled()
    learn.fit(3, 1e-3, cbs=freeze)
    assert freeze.frozen == {}


@pytest.mark.parametrize("shape", [(16, 1, 3, 3), (64, 3, 7, 7), (512, 512), (30000, 16), (8, 8)])
@pytest.mark.parametrize("init", [nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, nn.init.orthogonal_])
def test_a_new_layer_is_known_for_one(shape, init):
    set_seed(0)
    assert all(looks_random([init(torch.empty(shape))]) for _ in range(10))
    weights = init(torch.empty(shape))
    assert not looks_random([weights + 2 * weights[0] - 3 * weights.mean()])


def test_the_more_the_loss_has_fallen_the_more_it_freezes():
    def frozen(spread):
        def dls():
            result = make_dls()
            x, y = tensors()
            x[:, 1:] += spread * nn.functional.one_hot(y, 4)
            result.train.dataset = TensorDataset(x, y)
            return result

        def make():
            model = Deep(norm=False)
            model.head[1].weight.data += model.head[1].weight.data[0].clone()
            return model

        return fitted(make, dls=dls, epochs=24).freeze.frozen.get("head.1", 1000)

    assert frozen(6) < frozen(-1.5)


@pytest.mark.parametrize("how", ["unfreeze", "raise the rate"])
def test_layers_that_the_user_lets_train_in_mid_fit_do(how):
    def let_train(cb):
        if cb.epoch == 2:
            assert freeze.frozen
            cb.learn.unfreeze() if how == "unfreeze" else cb.opt.set_hyper("lr", 1e-2)

    learn, freeze = settling_learner(), dyn.FreezeSettled()
    before = learn.model.first.weight.detach().clone()
    learn.freeze() if how == "unfreeze" else None
    learn.fit(EPOCHS, 1e-2 if how == "unfreeze" else [0, 1e-2], cbs=[freeze, Callback(before_epoch=let_train)])
    assert freeze.frozen == {} and (learn.model.first.weight - before).abs().max() > 0.05


def test_a_model_may_take_the_gradient_of_its_input():
    class Forces(Deep):
        def forward(self, x):
            with torch.enable_grad():
                x = x.clone().requires_grad_()
                return torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)[0][:, 1:4]

    ours = fitted(lambda: Forces(norm=False))
    learn = settling_learner(lambda: Forces(norm=False))
    learn.fit_one_cycle(EPOCHS, RATES, cbs=ByHand(ours.freeze.frozen))
    assert ours.freeze.frozen
    torch.testing.assert_close(ours.weights, parameters(learn), rtol=0, atol=2e-5)


class Stop(Callback):
    order = 2000

    def __init__(self, event, error):
        setattr(self, event, lambda: self.stop(error))

    def stop(self, error):
        if self.learn.train_iter == 30:
            assert not self.learn.model.first.weight.requires_grad and not self.learn.model.second[1].training
            raise error("stopped")


@pytest.mark.parametrize("event", ["before_batch", "after_pred", "before_backward"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("company", [list, lambda: [dyn.SkipEasy(0.9), dyn.Checkpoint("run.npz", every=7)]])
def test_after_an_error_the_model_is_as_the_user_had_it(event, error, company):
    learn = settling_learner(cbs=[dyn.FreezeSettled(), *company()])
    learn.model.first.bias.requires_grad_(False)
    before = {name: set(vars(part)) - {"rows"} for name, part in learn.model.named_modules()}
    with pytest.raises(error, match="stopped") as held:  # noqa: F841  As a notebook holds the last error
        learn.fit(EPOCHS, RATES, cbs=Stop(event, error))
    assert [name for name, part in learn.model.named_parameters() if not part.requires_grad] == ["first.bias"]
    assert all(part.training and not part._forward_hooks for part in learn.model.modules())
    assert {name: set(vars(part)) - {"rows"} for name, part in learn.model.named_modules()} == before


def test_a_learner_that_holds_it_predicts_finds_a_rate_exports_and_trains_again(capsys):
    learn = settling_learner(dls=make_datasets_dls(), cbs=(freeze := dyn.FreezeSettled(0.5)))
    learn.fit(EPOCHS, RATES, cbs=SaveModelCallback())
    frozen, preds = freeze.frozen, learn.get_preds()[0]
    learn.tta()
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert freeze.frozen == frozen != {} and capsys.readouterr().out.count("FreezeSettled") == 1
    assert pickle.loads(pickle.dumps(dyn.FreezeSettled(0.5))).max_gb == 0.5
    learn.export("learner.pkl")
    loaded = load_learner("learner.pkl")
    loaded.dls = make_datasets_dls()
    torch.testing.assert_close(loaded.get_preds()[0], preds)
    loaded.fit(EPOCHS, RATES)
    assert list(loaded.freeze_settled.frozen)[:3] == BODY and loaded.freeze_settled.max_gb == 0.5


@pytest.mark.parametrize("stop", [3, 12, 17, 36, 41, 48, 70])
@pytest.mark.parametrize("company", [list, lambda: [dyn.SkipEasy("auto", seed=0)]])
def test_a_checkpoint_goes_on_in_either_fit_of_a_fine_tune(stop, company):
    def script(name, stop=None):
        def count(cb):
            steps.append(0)
            if len(steps) == stop:
                raise KeyboardInterrupt

        steps, learn, freeze = [], settling_learner(), dyn.FreezeSettled()
        cbs = [freeze, *company(), dyn.Checkpoint(name, every=5), Callback(before_backward=count)]
        learn.fine_tune(5, 1e-2, freeze_epochs=3, lr_mult=1e5, cbs=cbs)
        return learn, freeze

    whole, freeze = script("whole.npz")
    with pytest.raises(KeyboardInterrupt):
        script("run.npz", stop)
    for _ in "resumed", "finished":
        learn, again = script("run.npz")
        assert again.frozen == freeze.frozen != {}
        torch.testing.assert_close(learn.model.state_dict(), whole.model.state_dict(), rtol=0, atol=2e-5)


def test_a_checkpoint_without_it_is_of_another_experiment():
    settling_learner().fit(1, cbs=dyn.Checkpoint("run.npz"))
    with pytest.raises(ValueError, match="FreezeSettled"):
        settling_learner().fit(1, cbs=[dyn.Checkpoint("run.npz"), dyn.FreezeSettled()])


class Checkpointed(Deep):
    reentrant = False

    def forward(self, x):
        hidden = self.first(x[:, 1:])
        return checkpoint(lambda x: self.head(self.second(x)), hidden, use_reentrant=self.reentrant)


def test_gradient_checkpointing_across_the_frozen_layers_changes_nothing():
    class Plain(Deep):
        def forward(self, x):
            return self.head(self.second(self.first(x[:, 1:])))

    ours, plain = (fitted(lambda kind=kind: kind(norm=False)) for kind in (Checkpointed, Plain))
    assert list(ours.freeze.frozen)[:3] == BODY
    torch.testing.assert_close(ours.weights, plain.weights, rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_would_lose_gradients_so_nothing_is_frozen(capsys):
    assert fitted(type("Reentrant", (Checkpointed,), {"reentrant": True})).freeze.frozen == {}
    assert "use_reentrant=False" in capsys.readouterr().out


def test_a_parameter_that_belongs_to_no_layer_is_frozen_with_the_layer_that_it_leads_to():
    class Positioned(Deep):
        def __init__(self):
            super().__init__()
            self.position = nn.Parameter(torch.ones(16))

        def forward(self, x):
            return self.head(self.second(self.first(x[:, 1:]) + self.position))

    assert fitted(Positioned).reused > 200


def test_a_compiled_model_is_frozen_once_and_not_cached(capsys):
    def make():
        model = Deep(norm=False)
        model.first = nn.Linear(4, 16)
        if compiles:
            model.compile(backend="eager")
        return model

    compiles = True
    ours = fitted(make)
    assert "since the model is compiled" in capsys.readouterr().out and list(ours.freeze.frozen) == BODY
    compiles = False
    torch.testing.assert_close(ours.weights, fitted(make, max_gb=0).weights, rtol=0, atol=2e-6)


def test_a_scripted_model_trains_as_it_is(capsys):
    def make():
        model = Deep()
        model.first, model.second = torch.jit.script(nn.Linear(4, 16)), torch.jit.script(nn.Linear(16, 16))
        return model

    ours, learn = fitted(make), settling_learner(make)
    learn.fit_one_cycle(EPOCHS, RATES)
    assert torch.equal(ours.weights, parameters(learn)) and "froze nothing" in capsys.readouterr().out


def test_what_it_cannot_do_is_refused():
    for bad in -1, "2GB", None:
        with pytest.raises(ValueError, match="`max_gb`"):
            dyn.FreezeSettled(bad)
    with pytest.raises(ValueError, match="FreezeSettled twice"):
        fitted(cbs=lambda: [dyn.FreezeSettled()])
    with pytest.raises(TypeError, match="use a Learner or a SamplingTrainer"):
        dyn.PlanSampler(8, 2, [dyn.FreezeSettled()])
    with pytest.raises(ValueError, match="Upgrade fastai_dynsample"):
        dyn.FreezeSettled().load_state_dict({"version": 2})
