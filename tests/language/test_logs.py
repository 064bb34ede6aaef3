"""What reaches the log of the Trainer, of a Learner and of Lightning."""

import pickle

import numpy as np
import pandas as pd
import pytest
import transformers as hf
from adapters import DATA, train
from fastai.callback.progress import CSVLogger
from language_models import SETUPS, N, samples, watched
from lightning.pytorch import loggers
from support import make_dls, make_learner

import fastai_dynsample as dyn

SOURCES = np.where(np.arange(N) % 4, "web", "own")


def means_of(losses, groups, idx):
    means = pd.Series(losses[idx], dtype=float).groupby(groups[idx]).mean()
    return {f"loss/{name}": pytest.approx(mean, rel=1e-5) for name, mean in means.items()}


def ours_in(log):
    return {name: value for name, value in log.items() if name.startswith("loss/") and not pd.isna(value)}


@pytest.mark.parametrize("name", ["Trainer", "SFT", "SFT, packing in one row", "DPO"])
def test_the_trainer_logs_the_samples_and_each_groups_loss_since_its_last_log(name):
    class Board(hf.TrainerCallback):  # As those of TensorBoard and W&B
        def on_log(self, args, state, control, logs, **kwargs):
            heard.extend([dict(logs)] * ("loss" in logs))

    options = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1 + ("pack" not in name),
    }
    heard, trainer = [], SETUPS[name].trainer(dyn.TrackSamples(by="source"), given={"callbacks": [Board()]}, **options)
    updates, done = watched(trainer), 0
    trainer.train()
    every = options["logging_steps"]
    assert len(heard) == len(updates) // every > 1
    for at, log in enumerate(heard):
        idx = [i for update in updates[at * every : (at + 1) * every] for batch, _ in update for i in batch]
        assert ours_in(log) == means_of(trainer.stats.loss, SOURCES, idx) and log["samples"] == (
            done := done + len(idx)
        )
    assert ours_in(trainer.stats.by_epoch().iloc[0]) == means_of(trainer.stats.loss, SOURCES, np.arange(N))


def test_the_samples_add_up_over_epochs_and_a_resume_and_start_again_in_a_new_fit():
    def logged(trainer, checkpoint=None):
        trainer.train(checkpoint)
        return [log["samples"] for log in trainer.state.log_history if "loss" in log]

    def make(**options):
        return SETUPS["SFT"].trainer(dyn.EpochSize(10), num_train_epochs=3, logging_steps=1, **options)

    expected, trainer = [4, 8, 10, 14, 18, 20, 24, 28, 30], make(save_strategy="steps", save_steps=1)
    assert logged(trainer) == logged(make(), "saved/checkpoint-4") == logged(make(), "saved/checkpoint-6") == expected
    assert logged(trainer) == expected


def test_an_evaluation_that_is_called_train_keeps_its_own_speed():
    (trainer := SETUPS["Trainer"].trainer(dyn.EpochSize(8), num_train_epochs=4)).train()
    found = trainer.evaluate(trainer.train_dataset, metric_key_prefix="train")
    assert found["train_samples_per_second"] * found["train_runtime"] == pytest.approx(N, rel=0.1)


def test_a_learner_gets_a_column_for_each_group_whose_title_is_safe_in_html_and_csv():
    groups, learn = np.array(["a,b", "a;b", "<i>"] * 10), make_learner(make_dls(30))
    policies = [
        track := dyn.TrackSamples(by=groups),
        dyn.PruneSamples(lambda stats: (stats.seen > 0) & (groups == "<i>")),
    ]
    learn.fit(2, cbs=[*policies, CSVLogger("log.csv")])
    log = pd.read_csv(learn.path / "log.csv")
    assert list(log.columns[3:-1]) == ["samples", "loss/_i_", "loss/a_b", "loss/a_b (2)"]
    assert log["loss/_i_"].isna().tolist() == [False, True] and len(learn.recorder.values[-1]) == 2
    assert log["loss/a_b (2)"][1] == pytest.approx(track.stats.loss[groups == "a;b"].mean())
    assert not any(name.startswith("loss/") for name in learn.recorder.metric_names)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning_logs_at_its_own_steps_and_at_the_epochs_end(accumulate):
    groups, logger = np.array(["a", "b", "c"])[np.arange(len(DATA)) % 3], loggers.CSVLogger(".")
    flags = {"logger": logger, "log_every_n_steps": 2}
    fit = train("Lightning", [track := dyn.TrackSamples(by=groups)], 1, accumulate=accumulate, flags=flags)
    log, (batches,), size = pd.read_csv(f"{logger.log_dir}/metrics.csv"), fit.epochs, 2 * accumulate
    parts = [sum(batches[start : start + size], []) for start in range(0, len(batches), size)]
    assert [ours_in(row) for _, row in log.iterrows()] == [means_of(track.stats.loss, groups, idx) for idx in parts]
    assert log.samples.tolist() == np.cumsum(list(map(len, parts))).tolist() and log.step[0] == 1
    assert "loss/a" in fit.seen.trainer.callback_metrics


def test_several_columns_and_several_policies():
    data = SETUPS["Trainer"].dataset().add_column("half", np.arange(N) // 8)
    policies = [dyn.TrackSamples(["source", "half"]), dyn.TrackSamples(lambda row: row["half"])]
    (trainer := SETUPS["Trainer"].trainer(policies, data)).train()
    assert list(trainer.stats.by_epoch())[1:] == [f"loss/{name}" for name in ("own/0", "own/1", "web/0", "web/1", 0, 1)]
    assert pickle.loads(pickle.dumps(policies[0])).by == ["source", "half"]


def test_a_class_label_gives_its_names_and_a_sample_with_no_labelled_token_does_not_count():
    data = SETUPS["SFT"].dataset().class_encode_column("source")
    (trainer := SETUPS["SFT, packing"].trainer(dyn.TrackSamples("source"), data, max_length=4)).train()
    labelled = np.flatnonzero([len(prompt) < 4 for prompt, _, _ in samples()])
    assert 0 < len(labelled) < N
    assert ours_in(trainer.stats.by_epoch().iloc[0]) == means_of(trainer.stats.loss, SOURCES, labelled)


def test_a_wrong_column_or_too_many_groups_are_refused_at_once():
    with pytest.raises(ValueError, match="`by` names the column 'sauce'"):
        SETUPS["SFT"].trainer(dyn.TrackSamples("sauce")).train()
    with pytest.raises(ValueError, match="1,001 groups"):
        make_learner(make_dls(1001)).fit(1, cbs=dyn.TrackSamples(np.arange(1001)))
