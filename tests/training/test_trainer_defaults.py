"""Under Lightning and the Hugging Face Trainer: the objective, half precision, and checkpoints inside an update."""

import contextlib

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from adapters import DATA, LR, Fit, new_model, train
from hugging_face import TASKS, N, texts, weights_of
from lightning.pytorch.callbacks import StochasticWeightAveraging
from support import assert_same_stats, stats_of
from torch.utils.data import DataLoader
from trainers import CHANGING, SKEWED, Module, arguments, falling, lightning_trainer

import fastai_dynsample as dyn
from fastai_dynsample.lightning import Sampling
from fastai_dynsample.transformers import SamplingTrainer

LENGTHS, CLASSES, CLASS_WEIGHTS = list(map(len, texts())), np.arange(N) % 3, torch.tensor([1.0, 2, 7])
ARRANGING = {
    "length": lambda: dyn.BatchByLength(LENGTHS),
    "tokens": lambda: dyn.BatchByLength(LENGTHS, max_tokens=20),
    "padded bins": lambda: dyn.BatchByBin(CLASSES, last="pad"),
    "groups": lambda: dyn.KeepTogether(np.arange(N) // 9 * 3 + CLASSES),
}


def mean_gradient(trainer):
    """Of the epoch's batches, with a model that stays as it is."""
    total, batches = [], []

    class Note(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            total.append(torch.cat([p.grad.flatten() for p in model.parameters()]))

    trainer.add_callback(Note())
    trainer.model.register_forward_pre_hook(lambda *_: batches.append(1))
    trainer.train()
    return sum(total) * trainer.args.gradient_accumulation_steps / len(batches)


def gradient_by_hand(task, divisor=None, weights=np.ones(N), **options):  # noqa: B008
    model = task.model()
    terms = [task.terms_of(model, row, **options) for row in task.dataset()]
    loss = sum(weight * row.sum() for weight, row in zip(weights, terms)) / (divisor or sum(map(len, terms)))
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("arrangement", ARRANGING)
@pytest.mark.parametrize("name, accumulate", [("causal", 1), ("causal", 2), ("tokens", 1), ("classes", 1)])
def test_tokens_count_equally_in_any_arrangement(name, accumulate, arrangement):
    weights = np.linspace(0, 2, N) if arrangement == "tokens" else np.ones(N)
    policies = [ARRANGING[arrangement](), *[dyn.WeightSamples(weights)] * (arrangement == "tokens")]
    trainer = TASKS[name].trainer(policies, learning_rate=0.0, gradient_accumulation_steps=accumulate)
    torch.testing.assert_close(
        mean_gradient(trainer), gradient_by_hand(TASKS[name], None, weights), rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("arrangement", ["padded bins", "groups"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_class_weights_do_not_cancel_and_a_sum_stays_a_sum(arrangement, reduction):
    def loss(outputs, labels, num_items_in_batch=None):
        return F.cross_entropy(outputs["logits"], labels, CLASS_WEIGHTS, reduction=reduction)

    task = TASKS["classes"]
    trainer = task.trainer(ARRANGING[arrangement](), given={"compute_loss_func": loss}, learning_rate=0.0)
    got = mean_gradient(trainer)
    divisor = CLASS_WEIGHTS[CLASSES].sum() if reduction == "mean" else trainer.state.global_step
    want = gradient_by_hand(task, divisor, weight=CLASS_WEIGHTS, reduction="sum")
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


class Blank(torch.nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        self.logits, self.loss, self.config = torch.nn.Parameter(torch.zeros(3)), loss, hf.PretrainedConfig()

    def forward(self, x, labels=None):
        logits = self.logits.expand(len(x), -1) + 0
        return {"logits": logits} | ({"loss": self.loss(logits, labels)} if self.loss else {})


def adjusted(model, kind=SamplingTrainer, smoothing=0.0, **given):
    rows = [{"x": 0.0, "labels": int(label)} for label in np.repeat([0, 1, 2], [40, 8, 2])]
    args = arguments(
        per_device_train_batch_size=50, optim="sgd", learning_rate=1.0, num_train_epochs=25,
        lr_scheduler_type="constant", label_smoothing_factor=smoothing,
    )  # fmt: skip
    kind(model, args, train_dataset=rows, policies=dyn.AdjustLogits(), **given).train()
    return model.logits.softmax(0)


def subclass(loss):
    class Own(SamplingTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model(inputs["x"])["logits"], inputs["labels"])

    return Own


BOTH = torch.nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.2)


def over_the_items(outputs, y, num_items_in_batch):
    return F.cross_entropy(outputs["logits"], y, CLASS_WEIGHTS, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("fit", [
    lambda: adjusted(Blank(BOTH)),
    lambda: adjusted(Blank(), subclass(BOTH)),
    lambda: adjusted(Blank(), compute_loss_func=lambda out, y, num_items_in_batch: BOTH(out["logits"], y)),
    lambda: adjusted(Blank(), compute_loss_func=over_the_items),
    lambda: adjusted(Blank(), smoothing=0.2),
])  # fmt: skip
def test_adjusted_outputs_suit_the_prior_whatever_the_loss(fit):
    torch.testing.assert_close(fit(), torch.full((3,), 1 / 3), rtol=0, atol=0.01)


def test_class_weights_in_a_loss_that_cannot_be_tried_are_refused():
    with pytest.raises(ValueError, match="Pass it as `compute_loss_func`"):
        adjusted(Blank(), subclass(lambda logits, y: 5 * F.cross_entropy(logits, y, CLASS_WEIGHTS)))


def test_tokens_count_equally_in_a_loss_that_matches_no_formula():
    def loss(outputs, labels, num_items_in_batch=None):
        return 1.5 * F.cross_entropy(outputs["logits"][:, :-1].transpose(1, 2), labels[:, 1:])

    trainer = TASKS["causal"].trainer(ARRANGING["length"](), given={"compute_loss_func": loss}, learning_rate=0.0)
    torch.testing.assert_close(mean_gradient(trainer), 1.5 * gradient_by_hand(TASKS["causal"]), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("accumulate, stop_at", [(1, 2), (2, 1), (4, 0)])
def test_a_trainers_checkpoint_from_inside_an_update_goes_on_at_its_start(accumulate, stop_at):
    class Save(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == stop_at:
                first._save_checkpoint(first.model, None)

    def make(*callbacks):
        options = {"gradient_accumulation_steps": accumulate, "num_train_epochs": 2}
        return TASKS["causal"].trainer(dyn.SampleByLoss(), given={"callbacks": list(callbacks)}, **options)

    (first := make(Save())).train()
    (second := make()).train(f"saved/checkpoint-{stop_at}")
    assert torch.equal(weights_of(first.model), weights_of(second.model))
    assert_same_stats(stats_of(first), stats_of(second))


class SaveAt(L.Callback):
    def __init__(self, event, batches):
        self.batches = batches
        setattr(self, event, self.save)

    def save(self, trainer, module, *args):
        if len(module.fit.seen.rates) == self.batches:
            trainer.save_checkpoint("saved/checkpoint-1.ckpt")


@pytest.mark.parametrize("event, batches", [
    ("on_train_batch_end", 2), ("on_train_batch_end", 25), ("on_validation_end", 10), ("on_validation_end", 42),
    ("on_before_backward", 6), ("on_before_backward", 20),
])  # fmt: skip
def test_a_lightning_checkpoint_from_inside_an_update_goes_on_at_its_start(event, batches):
    def fit(callbacks=(), **options):
        flags = {"callbacks": callbacks, "val_check_interval": 0.5}
        options |= {"data": SKEWED, "schedule": falling, "validate": True, "accumulate": 3, "flags": flags}
        return train("Lightning", [policy := CHANGING["shrinks"][0]()], **options).parameters, stats_of(policy)

    (want, stats), (got, our_stats) = fit([SaveAt(event, batches)]), fit(resume=1)
    assert torch.equal(got, want)
    assert_same_stats(our_stats, stats)


@pytest.mark.parametrize("as_sampler", [False, True])
@pytest.mark.parametrize("make, is_refused", [
    (lambda: dyn.EpochSize(24, end=0.5), True), (lambda: dyn.SkipEasy("auto"), True), (dyn.PruneSamples, True),
    (dyn.BalanceClasses, False), (dyn.TrackSamples, False),
])  # fmt: skip
def test_lightning_without_the_callback_is_refused_if_epochs_may_change_in_length(make, is_refused, as_sampler):
    class Plain(Module):
        def training_step(self, batch):
            steps.append(self.current_epoch)
            return planner.loss(batch[0], F.cross_entropy(self.net(batch[1]), batch[2], reduction="none"))

    steps, planner = [], (dyn.PlanSampler if as_sampler else dyn.PlanLoader)(DATA, 8, make(), n_epoch=2)
    loader = DataLoader(dyn.IndexedDataset(DATA), batch_sampler=planner) if as_sampler else planner
    valid = dyn.PlanLoader(DATA, 8, dyn.PruneSamples())
    with pytest.raises(RuntimeError, match=r"Sampling\(\)") if is_refused else contextlib.nullcontext():
        lightning_trainer(max_epochs=2).fit(Plain(Fit(new_model())), loader, valid)
    assert steps == ([] if is_refused else [0] * 12 + [1] * 12)


@pytest.mark.parametrize("make, flags, lengths", [
    (lambda: dyn.EpochSize(24, start=0.5), {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, [12, 3]),
    (lambda: dyn.SkipEasy(0.5), {"max_epochs": 2}, [6, 6]),
    (dyn.PruneSamples, {"max_epochs": 1}, [12]),
])  # fmt: skip
def test_but_not_if_it_gets_the_lengths_right(make, flags, lengths):
    class Plain(Module):
        def train_dataloader(self):
            return loader

        def training_step(self, batch):
            steps.append(self.current_epoch)
            return loader.loss(batch[0], F.cross_entropy(self.net(batch[1]), batch[2], reduction="none"))

    steps, loader = [], dyn.PlanLoader(DATA, 8, make(), n_epoch=len(lengths))
    lightning_trainer(**flags).fit(Plain(Fit(new_model())))
    assert np.bincount(steps).tolist() == lengths


def test_a_training_step_that_never_weighs_is_refused_at_its_first_batch():
    class Unweighted(Module):
        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[1]), batch[2])

    trainer = lightning_trainer([Sampling()], max_epochs=1)
    with pytest.raises(RuntimeError, match="no `weights`"):
        trainer.fit(Unweighted(Fit(new_model())), dyn.PlanLoader(DATA, 8, dyn.WeightSamples(np.arange(96))))
    assert trainer.global_step == 1


class Small(L.LightningModule):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(5, 3), *[torch.nn.BatchNorm1d(3)] * norm)

    def training_step(self, batch):
        (idx, x, y), loader = batch, self.trainer.train_dataloader
        losses = F.cross_entropy(loader.adjust(pred := self.net(x / 50)), y, reduction="none")
        return loader.loss(idx, losses, pred=pred, yb=y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def small_fit(module, *callbacks, **flags):
    loader = dyn.PlanLoader(DATA, 32, [dyn.SkipEasy("auto"), dyn.AdjustLogits()], n_epoch=2, seed=0)
    lightning_trainer([Sampling(), *callbacks], max_epochs=2, **flags).fit(module, loader)
    return loader.stats


def test_a_compiled_module_trains_as_a_plain_one():
    graphs, plain, compiled = [], Small(), Small()
    want = small_fit(plain)
    got = small_fit(torch.compile(compiled, backend=lambda graph, inputs: graphs.append(graph) or graph.forward))
    torch.testing.assert_close(compiled.net[0].weight, plain.net[0].weight)
    assert np.allclose(got.loss, want.loss) and 0 < len(graphs) <= 6


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_true_precision(precision):
    assert np.isfinite(small_fit(Small(), precision=precision).loss).all()


def test_the_batchnorm_pass_of_weight_averaging_is_no_epoch():
    assert small_fit(Small(norm=True), StochasticWeightAveraging(0.01, swa_epoch_start=1)).epochs == 2


def test_epochs_that_a_callback_adds_are_recorded():
    class More(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.fit_loop.max_epochs = 4

    assert small_fit(Small(), More()).epochs == 4
