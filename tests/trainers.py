"""The fit of adapters.py under Lightning and the Hugging Face Trainer. Other options go to the trainer."""

import logging
from dataclasses import dataclass, field

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from adapters import DATA, LR, each_loss, plain_loop
from lightning.pytorch.callbacks import ModelCheckpoint
from support import low_loss, tensors
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample.lightning import Sampling
from fastai_dynsample.transformers import SamplingTrainer

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)

SKEWED = TensorDataset(*tensors(labels=np.arange(160) // 140))  # 20 batches, or 35 when it is balanced
CHANGING = {
    "grows": (lambda: dyn.BalanceClasses("over", start=0.5, seed=0), [20, 20, 35, 35]),
    "shrinks": (lambda: dyn.SkipEasy(0.25, start=0.5, seed=0), [20, 20, 5, 5]),
    "begins long": (lambda: dyn.BalanceClasses("over", end=0.5, seed=0), [35, 35, 20, 20]),
    "begins short": (lambda: dyn.EpochSize(24, end=0.5, seed=0), [3, 3, 20, 20]),
    "pruned": (lambda: dyn.PruneSamples(low_loss, seed=0), None),
    "auto": (lambda: dyn.SkipEasy("auto", seed=0), None),
}


@dataclass
class Seen:
    """What a trainer did, beside the batches in `Fit`."""

    rates: list = field(default_factory=list)  # The learning rate at each batch
    validated: list = field(default_factory=list)  # After how many batches each validation ran
    trainer: object = None


def nothing(epoch):
    pass


def falling(optimizer, steps):
    """From the full rate to none."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


class Module(L.LightningModule):
    def __init__(self, fit, measure=each_loss, each_step=nothing, schedule=None, stop=None):
        super().__init__()
        self.net, self.fit, self.measure, self.each_step = fit.model, fit, measure, each_step
        self.schedule, self.stop, self.latest = schedule, stop, None
        fit.seen = Seen()

    def training_step(self, batch, batch_idx):
        (idx, x, y), loader = batch, self.trainer.train_dataloader
        self.fit.note(idx, x, self.trainer.num_training_batches, self.latest != self.current_epoch)
        self.fit.seen.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        pred, self.latest = self.net(x), self.current_epoch
        loss = (F.cross_entropy(loader.adjust(pred), y, reduction="none") * loader.weights(idx)).mean()
        loader.update(idx, self.measure(pred, y), pred=pred, yb=y)
        return loss

    def on_train_batch_end(self, *args):
        self.each_step(self.current_epoch)

    def on_train_epoch_end(self):
        self.trainer.should_stop |= self.current_epoch + 1 == self.stop

    def validation_step(self, batch, batch_idx):
        self.fit.seen.validated.append(len(self.fit.seen.rates))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), LR)
        if self.schedule is None:
            return optimizer
        scheduler = self.schedule(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [scheduler if isinstance(scheduler, dict) else {"scheduler": scheduler, "interval": "step"}]


def lightning_trainer(callbacks=(), **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return L.Trainer(accelerator="cpu", callbacks=[*callbacks], enable_checkpointing=saves, **quiet | flags)


def with_lightning(
    fit,
    policies,
    epochs,
    stop,
    measure,
    each_step,
    *,
    accumulate=1,
    schedule=None,
    validate=False,
    save_every=None,
    resume=None,
    flags=(),
    **loader,
):
    flags, loader = dict(flags), plain_loop("PlanLoader", policies, n_epoch=epochs, **loader)[0]
    callbacks = [*flags.pop("callbacks", ()), Sampling()]
    if save_every:
        options = {"every_n_train_steps": save_every, "save_top_k": -1, "auto_insert_metric_name": False}
        callbacks.append(ModelCheckpoint("saved", "checkpoint-{step}", **options))
    trainer = lightning_trainer(callbacks, **{"max_epochs": epochs, "accumulate_grad_batches": accumulate} | flags)
    module = Module(fit, measure, each_step, schedule, stop)
    fit.seen.trainer, valid = trainer, torch.utils.data.DataLoader(range(1)) if validate else None
    trainer.fit(module, loader, valid, ckpt_path=resume and f"saved/checkpoint-{resume}.ckpt")
    module.zero_grad()
    return fit


class Model(torch.nn.Module):
    """It works out its own loss, as Hugging Face's models do."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(logits := self.net(x), labels), "logits": logits}


def as_inputs(items):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(items)))


def arguments(**options):
    usual = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": "none", "max_grad_norm": 0}
    return hf.TrainingArguments("saved", **{"dataloader_pin_memory": False, **usual, **options})


def with_the_trainer(
    fit,
    policies,
    epochs,
    stop,
    measure,
    each_step,
    *,
    accumulate=1,
    schedule=None,
    validate=False,
    save_every=None,
    resume=None,
    flags=(),
    data=DATA,
    bs=8,
    shuffle=True,
    drop_last=False,
    seed=None,
    **loader,
):
    class Watched(SamplingTrainer):
        latest = None

        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                rows, number = self._fit.batches.handed[0], self._fit.run.number
                fit.note(rows.idx, inputs["x"], self._fit.length, self.latest != number)
                fit.seen.rates.append(self.optimizer.param_groups[0]["lr"])
                self.latest = number
            return super().compute_loss(model, inputs, *args, **kwargs)

        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = (schedule or falling)(self.optimizer, num_training_steps if schedule else float("inf"))

        if measure is not each_loss:

            def sample_losses(self, outputs, inputs):
                return measure(outputs["logits"], inputs["labels"])

    class Events(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            each_step(trainer.latest)

        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_training_stop |= state.epoch == stop

        def on_evaluate(self, args, state, control, **kwargs):
            fit.seen.validated.append(len(fit.seen.rates))

    flags, model = dict(flags), Model(fit.model)
    options = {
        "num_train_epochs": epochs,
        "per_device_train_batch_size": bs,
        "gradient_accumulation_steps": accumulate,
        "train_sampling_strategy": "random" if shuffle else "sequential",
        "data_seed": seed,
        "eval_strategy": "epoch" if validate else "no",
        **({"save_strategy": "steps", "save_steps": save_every} if save_every else {}),
        **{f"dataloader_{name}": value for name, value in (loader | {"drop_last": drop_last}).items()},
    }
    callbacks, optimizers = [Events(), *flags.pop("callbacks", ())], (torch.optim.SGD(model.parameters(), LR), None)
    args = arguments(**options | flags)
    trainer = Watched(
        model, args, as_inputs, data, [data[0]], callbacks=callbacks, optimizers=optimizers, policies=policies
    )
    trainer.remove_callback(hf.PrinterCallback)
    fit.seen = Seen(trainer=trainer)
    trainer.train(resume and f"saved/checkpoint-{resume}")
    return fit


FITS = {"Lightning": with_lightning, "Trainer": with_the_trainer}
