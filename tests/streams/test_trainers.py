"""A Stream under Lightning and Hugging Face's trainers."""

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hugging_face import TASKS, weights_of
from lightning.pytorch.callbacks import ModelCheckpoint
from streamed import Plain, Stateful, easy, flat, loader_of, new_model, number
from support import assert_same_stats
from trainers import Model, arguments, as_inputs, lightning_trainer

import fastai_dynsample as dyn
from fastai_dynsample import Stream
from fastai_dynsample.lightning import Sampling
from fastai_dynsample.transformers import SamplingTrainer


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batches, self.weights, self.validated = new_model(), [], [], []

    def training_step(self, batch, batch_idx):
        (idx, x, y), loader = batch, self.trainer.train_dataloader
        self.batches.append(x[:, 0].long().tolist())
        self.weights.append(loader.weights(idx)[0].item())
        pred = self.net(x)
        return loader.loss(idx, F.cross_entropy(pred, y, reduction="none"), pred=pred, yb=y)

    def validation_step(self, batch, batch_idx):
        self.validated.append(len(self.batches))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def under_lightning(stream, policies=(), epochs=2, every=None, resume=None, **flags):
    options = {"every_n_train_steps": every, "save_top_k": -1, "auto_insert_metric_name": False}
    saving = [ModelCheckpoint("saved", "checkpoint-{step}", **options)] if every else []
    trainer = lightning_trainer([Sampling(), *saving], max_epochs=epochs, **flags)
    loader, module = loader_of(stream, policies, n_epoch=epochs), Module()
    trainer.fit(
        module, loader, torch.utils.data.DataLoader(range(1)), ckpt_path=resume and f"saved/checkpoint-{resume}.ckpt"
    )
    module.stats, module.logged = loader.stats, trainer.callback_metrics
    return module


class Watched(SamplingTrainer):
    def training_step(self, model, inputs, *args):
        self.batches.append(inputs["x"][:, 0].long().tolist())
        self.rates.append(self.optimizer.param_groups[0]["lr"])
        return super().training_step(model, inputs, *args)


def under_the_trainer(stream, policies=(), epochs=2, every=None, resume=None, **flags):
    usual = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 8, "num_train_epochs": epochs or 1}
    usual |= {"save_strategy": "steps", "save_steps": every} if every else {}
    trainer = Watched(Model(new_model()), arguments(**usual | flags), as_inputs, stream, policies=policies)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.batches, trainer.rates, trainer.net = [], [], trainer.model.net
    trainer.train(resume and f"saved/checkpoint-{resume}")
    return trainer


ACCUMULATING = [(under_lightning, "accumulate_grad_batches"), (under_the_trainer, "gradient_accumulation_steps")]


def mix(**options):
    return Stream({"a": Stateful(0, 20), "b": Plain(100, 150)}, **{"window": 24} | options)


@pytest.mark.parametrize("length", [None, 50])
def test_lightning_trains_on_each_sample_once_an_epoch_and_validates_after_it(length):
    module = under_lightning(Stream(Plain(0, 50), length=length, window=16), accumulate_grad_batches=2)
    assert sorted(flat(module.batches[:7])) == sorted(flat(module.batches[7:])) == list(range(50))
    assert module.validated == [7, 14] and module.trainer.global_step == 8 and module.stats.epochs == 2


def test_lightnings_short_epochs_go_on_through_the_stream():
    module = under_lightning(Stream(Plain(0, 48), window=32), epochs=3, limit_train_batches=2)
    assert sorted(flat(module.batches)) == list(range(48))


def test_lightning_logs_each_source():
    module = under_lightning(mix(), epochs=1, log_every_n_steps=1000)
    assert {name: value.item() for name, value in module.logged.items()} == pytest.approx(
        dict(module.stats.by_epoch().iloc[0])
    )
    assert module.logged["restarts/a"] == 2 and module.logged["samples"] == 100


@pytest.mark.parametrize("fit, epochs", [(under_lightning, None), (under_the_trainer, None)])
def test_shares_follow_max_steps(fit, epochs):
    sources = {"a": Plain(0, 1000), "b": Plain(1000, 2000)}
    stream = Stream(sources, shares=lambda p: {"a": int(p < 0.75), "b": int(p >= 0.75)})
    batches = fit(stream, epochs=epochs, max_steps=60).batches
    assert (np.array(batches) // 1000).tolist() == [[0] * 8] * 45 + [[1] * 8] * 15


@pytest.mark.parametrize("fit, accumulate", ACCUMULATING)
def test_progress_counts_each_epochs_short_last_update(fit, accumulate):
    sources = {"a": Plain(0, 1000), "b": Plain(1000, 2000)}
    stream = Stream(sources, shares=lambda p: {"a": int(p < 0.8), "b": int(p >= 0.8)}, length=40)
    batches = fit(stream, epochs=None, max_steps=10, **{accumulate: 4}).batches
    assert [batch[0] // 1000 for batch in batches] == [0] * 20 + [1] * 5


def test_the_trainer_refuses_to_evaluate_on_a_stream():
    with pytest.raises(TypeError, match="Evaluate on its source"):
        SamplingTrainer(Model(new_model()), arguments(max_steps=1), as_inputs, mix(), mix())


@pytest.mark.parametrize("fit, accumulate", ACCUMULATING)
@pytest.mark.parametrize("changes", [True, False])
def test_a_resume_is_exact(fit, accumulate, changes):
    def run(**options):
        policies = [dyn.PruneSamples(easy), dyn.BatchByBin("source")] if changes else [dyn.TrackSamples()]
        return fit(mix(key=number, length=60), policies, **{accumulate: 2}, **options)

    whole = run(every=1)
    for step in 1, 2, 4, 6:
        again = run(resume=step)
        assert 0 < len(again.batches) < len(whole.batches) and again.batches == whole.batches[-len(again.batches) :]
        assert torch.equal(weights_of(again.net), weights_of(whole.net))
        assert_same_stats(again.stats.to_df(), whole.stats.to_df())


def test_the_trainer_with_max_steps_starts_the_stream_again_and_logs_it():
    trainer = under_the_trainer(mix(), max_steps=20, logging_steps=5)
    assert len(trainer.batches) == 20 and sorted(i for i in flat(trainer.batches[:13]) if i >= 100) == list(
        range(100, 150)
    )
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert [log["samples"] for log in logs] == [40, 80, 116, 156] and logs[-1]["restarts/a"] == 3
    assert (logs[0]["loss/a"] + logs[0]["loss/b"]) / 2 == pytest.approx(logs[0]["loss"], 1e-4)


@pytest.mark.parametrize("epochs", [2, 1.5])
def test_the_trainers_schedule_runs_its_course_when_an_epoch_shrinks(epochs):
    trainer = under_the_trainer(
        Stream(Plain(0, 400), key=number, length=400, window=80),
        dyn.PruneSamples(on_batch=lambda pred, y: y == 1),
        epochs,
    )
    later = len(trainer.batches) - 50
    assert later == pytest.approx(37.5 * (epochs - 1), abs=2) and trainer.state.global_step == trainer.state.max_steps
    done = np.array([*np.arange(50) / 50, *(1 + np.arange(later) / later * (epochs - 1))]) / epochs
    assert trainer.rates == pytest.approx(0.1 * (1 - done), abs=0.004) and trainer.lr_scheduler.get_last_lr()[0] == 0


@pytest.mark.parametrize("name", ["classes", "causal"])
def test_a_hugging_face_model_trains_as_on_the_dataset(name):
    task = TASKS[name]
    data = task.dataset().add_column("w", np.linspace(0, 2, 22))
    stream = Stream(data.to_iterable_dataset(), key="text", length=22, window=8, shuffle=False)
    fits = [
        task.trainer([dyn.WeightSamples("w"), dyn.TrackSamples()], data=each, train_sampling_strategy="sequential")
        for each in (data, stream)
    ]
    for trainer in fits:
        trainer.train()
    assert torch.allclose(weights_of(fits[0].model), weights_of(fits[1].model), atol=1e-6)
    assert np.allclose(fits[0].stats.loss, fits[1].stats.loss, atol=1e-5)


@pytest.mark.parametrize("name", ["SFT", "SFT, padding-free", "DPO"])
def test_trl_prepares_each_source(name):
    pytest.importorskip("trl")
    from language_models import SETUPS

    setup = SETUPS[name]
    data = setup.dataset().add_column("id", range(16))
    parts = {"a": data.select(range(8)).to_iterable_dataset(), "b": data.select(range(8, 16)).to_iterable_dataset()}
    stream = Stream(parts, key="id", length=16)
    plain, streamed = (
        setup.trainer([dyn.TrackSamples(), dyn.BatchByLength(max_tokens=60)], each, learning_rate=0)
        for each in (data, stream)
    )
    plain.train(), streamed.train()
    numbers = [key for _, key in streamed.stats.to_df().item]
    assert sorted(numbers) == list(range(16)) and np.allclose(streamed.stats.loss, plain.stats.loss[numbers], atol=1e-5)
    with pytest.raises(TypeError, match="TRL prepares only"):
        setup.trainer([], Stream(lambda: iter(data), length=16))
