"""`SamplingTrainer` with Hugging Face's own datasets, arguments and callbacks, and their models under a Learner."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from adapters import train
from fastai.data.all import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD
from hugging_face import LR, NAMES, TASKS, N, by_hand, texts, weights_of
from support import assert_same_stats, quiet, stats_of
from torch.utils.data import DataLoader, WeightedRandomSampler
from trainers import CHANGING, SKEWED, arguments, falling

import fastai_dynsample as dyn
from fastai_dynsample.transformers import SamplingTrainer

CLASSES = TASKS["classes"]
LEARNS = {"optim": "adamw_torch", "learning_rate": 0.02, "per_device_train_batch_size": 16}


def named(data):
    return data.cast_column("label", datasets.ClassLabel(names=NAMES))


def rows_seen(trainer):
    """Fills with each training batch's rows, which their words tell."""
    batches, rows = [], [list(ids) for ids in trainer.train_dataset["input_ids"]]

    def note(model, args, inputs):
        if model.training:
            batches.append([rows.index(row[row > 0].tolist()) for row in inputs["input_ids"]])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return batches


def spread(data, batches):
    return np.mean([np.ptp(np.array(data["length"])[batch]) for batch in batches])


class Bar(hf.ProgressCallback):
    def on_epoch_end(self, *args, **kwargs):
        self.shown.append((self.training_bar.n, self.training_bar.total))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", CHANGING)
def test_the_progress_bar_counts_the_real_steps(name, accumulate):
    (make, known), bar = CHANGING[name], Bar()
    bar.shown = []
    fit = train("Trainer", [make()], data=SKEWED, accumulate=accumulate, flags={"callbacks": [bar]})
    done = np.cumsum([-(-len(epoch) // accumulate) for epoch in fit.epochs]).tolist()
    assert [n for n, _ in bar.shown] == done and bar.shown[-1][1] == done[-1] and fit.seen.trainer.state.epoch == 4
    assert not known or {total for _, total in bar.shown} == {done[-1]}


def test_a_fraction_of_an_epoch_is_a_share_of_its_plan():
    fit = train("Trainer", [CHANGING["grows"][0]()], data=SKEWED, schedule=falling, flags={"num_train_epochs": 3.4})
    assert list(map(len, fit.epochs)) == [20, 20, 35, 14]
    assert fit.seen.trainer.lr_scheduler.get_last_lr() == [0] and min(fit.seen.rates) > 0


def test_the_best_epoch_is_saved_and_loaded_and_the_speed_counts_real_samples():
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    policy, given = dyn.EpochSize(8, start=0.5), {"eval_dataset": CLASSES.dataset()}
    result = (trainer := CLASSES.trainer(policy, num_train_epochs=4, given=given, **by_epoch)).train()
    losses = {log["step"]: log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log}
    assert list(losses) == [6, 12, 14, 16] and trainer.evaluate()["eval_loss"] == pytest.approx(min(losses.values()))
    speed, seconds = (result.metrics[f"train_{name}"] for name in ("samples_per_second", "runtime"))
    assert speed * seconds == pytest.approx(2 * N + 16, abs=0.1)
    dyn.load_sampling(loaded := dyn.EpochSize(8, start=0.5), "saved/checkpoint-16/sampling.npz")
    assert_same_stats(stats_of(loaded), stats_of(policy))


def test_a_finished_fit_that_resumes_in_no_time_has_a_speed_of_0(monkeypatch):
    CLASSES.trainer(dyn.TrackSamples(), save_strategy="epoch").train()
    timed = hf.trainer.speed_metrics
    monkeypatch.setattr(hf.trainer, "speed_metrics", lambda *a, **kw: timed(*a, **kw) | {"train_runtime": 0.0})
    result = CLASSES.trainer(dyn.TrackSamples()).train(resume_from_checkpoint=True)
    assert result.metrics["train_runtime"] == result.metrics["train_samples_per_second"] == 0


@pytest.mark.parametrize("policy", [dyn.TrackSamples, dyn.SkipEasy])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_fit_has_the_same_dropout_too(policy, workers):
    def fit(checkpoint, **options):
        for module in (model := CLASSES.model()).modules():
            module.p = 0.2
        trainer = CLASSES.trainer(policy(), model=model, num_train_epochs=3, dataloader_num_workers=workers, **options)
        trainer.train(checkpoint)
        return weights_of(model)

    straight = fit(None, save_strategy="steps", save_steps=2)
    assert all(torch.equal(straight, fit(f"saved/checkpoint-{step}")) for step in (4, 6))


def test_policies_read_the_label_and_other_columns_by_name():
    data = named(CLASSES.dataset(60)).filter(lambda row, i: row["label"] == 0 or i < 12, with_indices=True)
    data = data.map(lambda row: {"length": len(row["input_ids"])})
    policies = [dyn.BalanceClasses(shares={"card": 0.5, "loan": 0.25, "rate": 0.25}), dyn.BatchByLength("length")]
    batches = rows_seen(trainer := CLASSES.trainer(policies, data=data))
    trainer.train()
    assert np.bincount(np.array(data["label"])[sum(batches, [])]).tolist() == [14, 7, 7]
    assert spread(data, batches) < spread(data, np.arange(28).reshape(7, 4)) / 2


@pytest.mark.parametrize("form", ["torch format", "list of dicts", "shuffled part", "transform"])
def test_other_forms_of_the_dataset_give_the_same_fit(form):
    order = np.random.default_rng(0).permutation(N)[:17]
    plain = datasets.Dataset.from_list(list(CLASSES.dataset().select(order)))
    other = {
        "torch format": plain.with_format("torch"),
        "list of dicts": list(plain),
        "shuffled part": CLASSES.dataset().select(order),
        "transform": plain.with_transform(lambda rows: {name: rows[name] for name in ("input_ids", "label")}),
    }[form]
    trainers = [
        CLASSES.trainer([dyn.BalanceClasses("over"), dyn.SampleByLoss()], data=d, num_train_epochs=2)
        for d in (plain, other)
    ]
    for trainer in trainers:
        trainer.train()
    assert torch.equal(*(weights_of(trainer.model) for trainer in trainers))


def test_the_trainers_own_grouping_by_length_is_kept():
    data = CLASSES.dataset(64).map(lambda row: {"length": len(row["input_ids"])})
    batches = rows_seen(
        trainer := CLASSES.trainer(dyn.EpochSize(48), data=data, train_sampling_strategy="group_by_length")
    )
    trainer.train()
    assert len(batches) == 12 and spread(data, batches) < spread(data, np.arange(64).reshape(16, 4)) / 2


def test_label_issues_finds_planted_errors_and_names_their_classes():
    wrong = [5, 40, 77]
    data = CLASSES.dataset(120).map(lambda row, i: {"label": (row["label"] + (i in wrong)) % 3}, with_indices=True)
    (trainer := CLASSES.trainer(dyn.TrackSamples(), data=named(data), num_train_epochs=8, **LEARNS)).train()
    top = dyn.label_issues(trainer.stats).head(3).sort_index()
    assert top.index.tolist() == wrong and top.is_issue.all()
    assert top.suggested.tolist() == [NAMES[i % 3] for i in wrong] and top.label.tolist() == [
        NAMES[(i + 1) % 3] for i in wrong
    ]


@pytest.mark.parametrize("name", ["regression", "tags", "tokens", "causal"])
def test_label_issues_works_for_the_other_tasks(name):
    (trainer := TASKS[name].trainer(dyn.TrackSamples(), num_train_epochs=3, **LEARNS)).train()
    issues = dyn.label_issues(trainer.stats)
    assert len(issues) == N and issues.score.notna().all() and issues.score.nunique() > N // 2
    if "position" in issues:
        rows = TASKS[name].dataset()
        labels = [rows[i]["input_ids"][1:] if name == "causal" else rows[i]["labels"] for i in issues.index.tolist()]
        assert issues.label.tolist() == [row[at] for row, at in zip(labels, issues.position)]


def test_auto_find_batch_size_starts_again_with_smaller_batches():
    def fails(model, args, inputs):
        if len(inputs["input_ids"]) > 8:
            raise RuntimeError("CUDA out of memory.")

    trainer = CLASSES.trainer(
        dyn.SkipEasy(), auto_find_batch_size=True, num_train_epochs=2, per_device_train_batch_size=10
    )
    trainer.model.register_forward_pre_hook(fails, with_kwargs=True)
    trainer.train()
    assert trainer.stats.epochs == 2 and trainer.stats.seen.sum() == N


def test_it_combines_with_another_trainer_class():
    class Both(SamplingTrainer, hf.Seq2SeqTrainer):
        pass

    args = hf.Seq2SeqTrainingArguments("saved", use_cpu=True, num_train_epochs=2, save_strategy="no", report_to="none")
    (trainer := Both(CLASSES.model(), args, CLASSES.collator, CLASSES.dataset(), policies=dyn.EpochSize(9))).train()
    assert trainer.stats.seen.sum() == 18 and trainer.state.global_step == 4


def test_the_last_step_is_evaluated_and_saved_when_the_samples_run_out():
    flags = {"eval_strategy": "steps", "eval_steps": 10}
    fit = train("Trainer", [dyn.PruneSamples(lambda stats: stats.seen > 1)], 6, save_every=10, flags=flags)
    assert fit.seen.validated == [10, 20, 24] and Path("saved/checkpoint-24/sampling.npz").exists()


def test_a_second_model_from_model_init_does_not_inherit_the_firsts_stats():
    trainer = SamplingTrainer(
        None, arguments(), CLASSES.collator, CLASSES.dataset(), model_init=CLASSES.model, policies=dyn.SkipEasy()
    )
    trainer.train()
    with pytest.raises(ValueError, match="model_init"):
        trainer.train()


class OwnSampler(SamplingTrainer):
    def _get_train_sampler(self, *args):
        return WeightedRandomSampler(np.ones(N), N)


class OwnStep(SamplingTrainer):
    def training_step(self, *args):
        return hf.Trainer.training_step(self, *args)


@pytest.mark.parametrize(
    "message, options",
    [
        ("stream", {"data": CLASSES.dataset().to_iterable_dataset(), "max_steps": 3}),
        ("stream", {"data": CLASSES.dataset().to_iterable_dataset()}),
        ("WeightedRandomSampler", {"kind": OwnSampler}),
        ("dispatch_batches", {"accelerator_config": {"dispatch_batches": True}}),
        ("num_train_epochs", {"max_steps": 3}),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_step(message, options):
    model = CLASSES.model()
    with pytest.raises((TypeError, ValueError), match=message):
        CLASSES.trainer(dyn.SkipEasy(), model=model, **options).train()
    assert torch.equal(weights_of(model), weights_of(CLASSES.model()))


def test_other_mistakes_are_named():
    with pytest.raises(TypeError, match="instances of SamplePolicy"):
        CLASSES.trainer(dyn.SkipEasy)
    with pytest.raises(RuntimeError, match=r"super\(\).training_step"):
        CLASSES.trainer(dyn.SkipEasy(), OwnStep).train()
    with pytest.raises(ValueError, match="a label for each token"):
        TASKS["tokens"].trainer(dyn.BalanceClasses()).train()
    CLASSES.trainer(save_strategy="epoch").train()
    with pytest.raises(FileNotFoundError, match="no sampling state"):
        CLASSES.trainer(dyn.SkipEasy()).train(resume_from_checkpoint=True)


def test_a_hugging_face_model_and_dataset_work_under_a_learner():
    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, inputs):
            return self.model(**inputs).logits

    def collate(rows):
        inputs = CLASSES.collator(rows)
        return inputs, inputs.pop("labels")

    data, weights = named(CLASSES.dataset()).remove_columns("text"), np.linspace(0, 2, N)
    dls = DataLoaders(*(DataLoader(data, 4, collate_fn=collate) for _ in range(2)))
    learn = quiet(Learner(dls, Logits(CLASSES.model()), torch.nn.CrossEntropyLoss(), SGD))
    learn.fit(1, LR, cbs=[dyn.WeightSamples(weights), track := dyn.TrackSamples()])
    parameters, losses = by_hand(CLASSES, np.split(np.arange(N), range(4, N, 4)), weights)
    torch.testing.assert_close(weights_of(learn.model).cpu(), parameters, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(track.stats.loss, losses, rtol=2e-3)
    policies = [
        dyn.BalanceClasses("over", labels="label"),
        dyn.BatchByLength(list(map(len, texts()))),
        dyn.SkipEasy(),
        track,
    ]
    learn.fit(2, 0.1, cbs=policies)
    assert track.stats.epochs == 3
    for issues in dyn.label_issues(track), dyn.label_issues(learn):
        assert issues.sort_index().label.tolist() == [NAMES[label] for label in data["label"]]
