"""The runs behind `fixtures/4c97c65`, which that commit wrote with `write`. Never call it again.

The pickles name this module's classes and functions, and the checkpoints hold its settings. So neither may change.
"""

import json
import pickle
import shutil
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, ProgressCallback
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import params
from release import DATA, LABELS, N, Rota, by_loss, learned, learner, outputs, ramp, sure
from torch import nn
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

FOLDER = Path(__file__).parent / "fixtures" / "4c97c65"
BS, EPOCHS, SAVED_AFTER, SAVED_STEPS = 8, 4, 3, 2  # Files from mid-epoch are from after so many epochs and steps
ROWS = np.arange(N)
INPUTS = torch.stack([torch.tensor(ROWS), LABELS == 0, LABELS == 1, torch.tensor(ROWS % 5 / 4)], 1).float()
TABLE = TensorDataset(INPUTS, torch.where(INPUTS[:, 0] % 10 == 0, (LABELS + 1) % 3, LABELS))

SINGLE = {
    "track": dyn.TrackSamples,
    "by_loss": lambda: dyn.SampleByLoss("exp", frac=0.8),
    "easy": dyn.SkipEasy,
    "auto": lambda: dyn.SkipEasy("auto"),
    "noisy": dyn.SkipNoisy,
    "weight": lambda: dyn.WeightSamples(np.linspace(0.5, 2, N)),
    "weight_by_loss": lambda: dyn.WeightSamples(by_loss),
    "prune": lambda: dyn.PruneSamples(learned, recheck_every=3),
    "prune_batch": lambda: dyn.PruneSamples(on_batch=sure, patience=2),
    "balance": lambda: dyn.BalanceClasses(strength=ramp, within=ROWS % 2),
    "shares": lambda: dyn.BalanceClasses(shares={0: 2, 1: 1, 2: 1}),
    "adjust": dyn.AdjustLogits,
    "prior": lambda: dyn.AdjustLogits({0: 0.2, 1: 0.3, 2: 0.5}, strength=0.5),
    "together": lambda: dyn.KeepTogether(ROWS * 2 // 5),
    "size": lambda: dyn.EpochSize(50),
    "cycle": lambda: dyn.CycleClasses(2, 3),
    "bins": lambda: dyn.BatchByBin(ROWS % 4, shuffle_bins=True),
    "length": lambda: dyn.BatchByLength(1 + ROWS * 7 % 11),
    "tokens": lambda: dyn.BatchByLength(1 + ROWS * 7 % 11, max_tokens=40),
    "rota": Rota,
}
MID_EPOCH = ["auto", "auto adjust noisy tokens", "auto shares together"]


def policies_for(run):
    return [SINGLE[name]() for name in run.split()]


def file_of(kind, run, suffix):
    return FOLDER / f"{kind}-{run.replace(' ', '+')}{suffix}"


def loop_for(kind, policies):
    return kind(DATA, BS, policies, n_epoch=EPOCHS, seed=0)


def run_epoch(loop, steps=None):
    """The batches of the rest of an epoch, or of so many `steps`."""
    batches, epoch = [], loop.epoch
    for batch in loop:
        idx = torch.tensor(batch) if isinstance(batch, list) else batch[0]
        pred, y = outputs(idx, epoch), LABELS[idx]
        loop.weights(idx), loop.adjust(pred)
        loop.update(idx, F.cross_entropy(pred, y, reduction="none"), pred=pred, yb=y)
        batches.append(idx.tolist())
        if len(batches) == steps:
            break
    return batches


def trained_loop(kind, run, steps=0):
    loop = loop_for(kind, policies := policies_for(run))
    for _ in range(SAVED_AFTER):
        run_epoch(loop)
    if steps:
        run_epoch(loop, steps)
    return loop, policies


class Net(nn.Module):
    """It notes the rows of each training batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.batches = nn.Linear(3, 6), nn.Linear(6, 3), []

    def forward(self, x, labels=None):
        if self.training:
            self.batches.append(x[:, 0].long().tolist())
        logits = self.head(self.body(x[:, 1:]).tanh())
        return logits if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def two_groups(model):
    return [params(model.body), params(model.head)]


class Stop(Callback):
    def before_batch(self):
        if self.training and (self.epoch, self.iter) == (SAVED_AFTER, SAVED_STEPS):
            raise KeyboardInterrupt


def with_checkpoint(model, policies, *cbs):
    """`fine_tune` is two fits."""
    set_seed(0)
    dls = DataLoaders(*(TfmdDL(TABLE, BS, shuffle=shuffle, num_workers=0) for shuffle in (True, False)), device="cpu")
    learn = Learner(dls, model, CrossEntropyLossFlat(), splitter=two_groups).remove_cb(ProgressCallback)
    with learn.no_logging():
        learn.fine_tune(EPOCHS, 0.2, lr_mult=2, cbs=[*policies, dyn.Checkpoint("run.npz", every=1), *cbs])
    return learn


def with_lightning(model, policies, resume=None):
    """It leaves one checkpoint, `saved.ckpt`."""
    import lightning as L
    from lightning.pytorch.callbacks import Callback

    from fastai_dynsample.lightning import Sampling

    class Module(L.LightningModule):
        def training_step(self, batch):
            (idx, x, y), loader = batch, self.trainer.train_dataloader
            losses = F.cross_entropy(loader.adjust(pred := self.net(x)), y, reduction="none")
            loss = (losses * loader.weights(idx)).mean()
            loader.update(idx, losses, pred=pred, yb=y)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    class Save(Callback):  # ModelCheckpoint would store the folder's whole path
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx + 1) == (SAVED_AFTER, SAVED_STEPS):
                trainer.save_checkpoint("saved.ckpt")

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    (module := Module()).net = model
    trainer = L.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=[Sampling(), Save()], **quiet)
    trainer.fit(module, dyn.PlanLoader(TABLE, BS, policies, n_epoch=EPOCHS, seed=0), ckpt_path=resume)


def with_the_trainer(model, policies, resume=None):
    """It leaves one checkpoint in `saved`."""
    import transformers as hf

    from fastai_dynsample.transformers import SamplingTrainer

    class Save(hf.TrainerCallback):
        steps = 0

        def on_step_end(self, args, state, control, **kwargs):
            self.steps += SAVED_AFTER < state.epoch < SAVED_AFTER + 1
            control.should_save = self.steps == SAVED_STEPS and not resume

    args = hf.TrainingArguments(
        "saved", num_train_epochs=EPOCHS, per_device_train_batch_size=BS, learning_rate=0.1, use_cpu=True,
        lr_scheduler_type="constant", save_strategy="no", report_to="none", disable_tqdm=True,
        dataloader_pin_memory=False,
    )  # fmt: skip
    rows = [{"x": x, "labels": y} for x, y in TABLE]
    trainer = SamplingTrainer(model, args, train_dataset=rows, policies=policies, callbacks=[Save()])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train(resume)


def summary(policy):
    """What must come back whole."""
    stats = policy.stats
    fields = {name: np.nan_to_num(getattr(stats, name), nan=-1).tolist() for name in ("seen", "loss", "margin")}
    return fields | {"epochs": stats.epochs}


def write_pickles(expected):
    policies = {run: trained_loop(dyn.PlanSampler, run)[1] for run in [*SINGLE, *MID_EPOCH]}
    policies["fitted"] = policies_for("auto adjust noisy together prune_batch")
    learner().fit(SAVED_AFTER, cbs=policies["fitted"])
    expected["policies"] = {run: summary(of_run[0]) for run, of_run in policies.items()}
    policies["new"] = [make() for make in SINGLE.values()]
    (FOLDER / "policies.pkl").write_bytes(pickle.dumps(policies))

    samplers = {(run, n): trained_loop(dyn.PlanSampler, run, n)[0] for run in MID_EPOCH for n in (0, SAVED_STEPS)}
    (FOLDER / "samplers.pkl").write_bytes(pickle.dumps(samplers))

    savers = [dyn.SaveSampling("exported.npz"), dyn.Checkpoint("exported-run.npz", every=4)]
    learn = learner([*policies_for("auto adjust noisy track size"), dyn.BalanceClasses(), *savers])
    learn.fit(2)
    learn.export(FOLDER / "learner.pkl")
    expected["preds"] = learn.get_preds()[0].tolist()


def write_mid_epoch(run, expected):
    loader = trained_loop(dyn.PlanLoader, run, SAVED_STEPS)[0]
    torch.save(loader.state_dict(), file_of("loader", run, ".pt"))
    loader, policies = trained_loop(dyn.PlanLoader, run)
    expected[f"loader {run}"] = {"batches": run_epoch(loader)[SAVED_STEPS:], **summary(policies[0])}

    for kind, fit in ("checkpoint", with_checkpoint), ("lightning", with_lightning), ("trainer", with_the_trainer):
        fit(model := Net(), policies := policies_for(run))
        assert policies[0].share_saved > 0, (kind, run)
        expected[f"{kind} {run}"] = {"batches": model.batches, **summary(policies[0])}
    shutil.move("run.npz", file_of("finished", run, ".npz"))
    with suppress(KeyboardInterrupt):
        with_checkpoint(Net(), policies_for(run), Stop())
    shutil.move("run.npz", file_of("checkpoint", run, ".npz"))
    shutil.move("saved.ckpt", file_of("lightning", run, ".ckpt"))
    (folder,) = Path("saved").glob("checkpoint-*")
    (folder / "training_args.bin").unlink()  # A resume does not read it
    shutil.move(folder, file_of("trainer", run, ""))


def write():
    FOLDER.mkdir()
    expected = {}
    with TemporaryDirectory() as folder, chdir(folder):
        write_pickles(expected)
        for run in MID_EPOCH:
            write_mid_epoch(run, expected)
    (FOLDER / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
