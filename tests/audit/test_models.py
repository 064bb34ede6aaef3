"""The view of the user's own model: a Learner, an exported one, a Trainer, and the history of a fit."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from applications import ignored_pixels
from audited import (
    NAMES,
    WORDS,
    WRONG,
    audit,
    bert_config,
    classes,
    colours,
    counts,
    file_of,
    given,
    keys_of,
    points,
    table,
    texts,
    tokenizer,
    write_folder,
)
from fastai.tabular.all import Normalize, TabularDataLoaders, tabular_learner
from fastai.vision import all as fv
from hugging_face import TASKS
from pictures import conv_net
from support import parameters, quiet
from torch import nn
from torch.utils import data as tud
from trainers import arguments

import fastai_dynsample as dyn
from fastai_dynsample.transformers import SamplingTrainer

CODES = torch.tensor(np.searchsorted(NAMES, given(150)))
JUNK = np.random.default_rng(0).normal(size=(150, 8))


def learner(x, y, model, loss_func, cut=60):
    fv.set_seed(0)
    parts = [tud.TensorDataset(x[rows], y[rows]) for rows in (slice(cut), slice(cut, None))]
    loaders = (fv.TfmdDL(part, 10, shuffle=part is parts[0], num_workers=0) for part in parts)
    return quiet(fv.Learner(fv.DataLoaders(*loaders, device="cpu"), model(), loss_func))


KEYS = ["train/7", "train/38", "valid/21"]


def image_learner():
    fv.set_seed(0)
    dls = fv.ImageDataLoaders.from_folder(write_folder(), item_tfms=fv.RandomResizedCrop(16), bs=10, num_workers=0)
    learn = quiet(fv.Learner(dls, conv_net(3)))
    learn.fit_one_cycle(4, 0.05)
    return learn


def test_a_learner_judges_every_split_in_one_pass_and_is_left_as_it_was():
    learn = image_learner()
    (learn.path / file_of(1)).write_text("spoilt since")
    before, record, calls = parameters(learn), list(learn.recorder.values), []
    learn.model.register_forward_hook(lambda module, x, out: calls.append(len(out)) if not module.training else 1 / 0)
    found, again = (audit(learn, features=False) for _ in range(2))
    assert sorted(keys_of(found, "wrong_label")) == sorted(map(file_of, WRONG)) and found.table.equals(again.table)
    assert keys_of(found, "unreadable") == [file_of(1)] and 2 * 119 <= sum(calls) < 2 * 119 + 100
    assert torch.equal(before, parameters(learn)) and list(learn.recorder.values) == record
    assert learn.dls.train.after_item.split_idx == learn.dls.train_ds.split_idx == 0


def test_an_exported_learner_predicts_a_folder_and_a_table():
    image_learner().export()
    learn = quiet(fv.load_learner("data/export.pkl"))
    assert keys_of(audit("data", model=learn, features=False), "wrong_label") == sorted(map(file_of, WRONG))
    with pytest.raises(ValueError, match="model=learn"):
        audit(learn)
    fv.set_seed(0)
    dls = TabularDataLoaders.from_df(table(), procs=[Normalize], cont_names=list("abcd"), y_names="label", bs=16)
    quiet(learn := tabular_learner(dls, layers=[8])).fit_one_cycle(6, 0.03)
    learn.export()
    assert keys_of(audit(table(), model=quiet(fv.load_learner("export.pkl")), features=JUNK), "wrong_label") == WRONG


def test_a_good_model_makes_up_for_useless_features_and_an_untrained_one_does_no_harm():
    learn = learner(torch.tensor(points()).float(), CODES, lambda: nn.Linear(8, 3), nn.CrossEntropyLoss())
    assert keys_of(audit(learn), "wrong_label") == KEYS
    learn.fit_one_cycle(5, 0.05)
    assert keys_of(audit(learn, features=JUNK), "wrong_label") == KEYS


def test_a_model_that_has_the_wrong_labels_by_heart_does_not_hide_them():
    x = torch.cat([torch.tensor(points()).float(), 5 * torch.eye(150)], 1)
    learn = learner(x, CODES, lambda: nn.Linear(158, 3), nn.CrossEntropyLoss())
    learn.fit(30, 0.05)
    assert learn.model(x[:60]).argmax(1).equal(CODES[:60])
    assert keys_of(audit(learn, features=points()), "wrong_label") == KEYS


def test_the_history_of_a_fit_is_evidence():
    learn = learner(torch.tensor(points()).float(), CODES, lambda: nn.Linear(8, 3), nn.CrossEntropyLoss())
    learn.fit_one_cycle(5, 0.05, cbs=(track := dyn.TrackSamples()))
    assert not keys_of(audit(learn.dls, features=JUNK), "wrong_label")
    assert keys_of(audit(learn.dls, features=JUNK, history=track), "wrong_label") == KEYS[:2]
    alone = audit(learn.dls, features=False, history=track.stats).table.wrong_label
    assert alone[:60].tolist() == dyn.label_issues(track).sort_index().is_issue.tolist() and alone[60:].isna().all()


def other_task(name):
    x = torch.tensor(points()).float()
    if name == "tags":
        y = torch.cat([nn.functional.one_hot(CODES), torch.tensor(classes(150) > 0)[:, None]], 1).float()
        return x, y, lambda: nn.Linear(8, 4), nn.BCEWithLogitsLoss()
    if name == "numbers":
        y = x[:, :1] / 4 + torch.sin(torch.arange(150))[:, None] / 10
        y[WRONG] += 3
        return x, y, lambda: nn.Linear(8, 1), nn.L1Loss()
    x = torch.randn(150, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    x, y = x + x.sign(), (x[:, 0] > 0).long()
    y[WRONG, 1] = 1 - y[WRONG, 1]
    return x, y, lambda: nn.Conv2d(1, 2, 1), nn.CrossEntropyLoss()


@pytest.mark.parametrize("name", ["tags", "numbers", "masks"])
@pytest.mark.parametrize("features", [None, False])
def test_other_tasks_through_a_learner(name, features):
    learn = learner(*other_task(name))
    learn.fit_one_cycle(25, 0.1)
    found = audit(learn, features=features)
    flagged = keys_of(found, "wrong_label")  # By itself, a model may miss the training labels that it has half learned
    assert flagged == KEYS or (features is False and KEYS[2] in flagged and set(flagged) < set(KEYS))
    assert (found.table.label[flagged] != found.table.suggested[flagged]).all()
    if name == "masks":
        assert audit(learn.dls).table.wrong_label.isna().all()
        with pytest.raises(ValueError, match="masks and tokens"):
            found.decide(KEYS, "accept")


def test_a_trainer_is_audited_by_its_tokens_with_its_models_names():
    words = tokenizer()
    whole = datasets.Dataset.from_dict({"input_ids": words(texts()).input_ids, "label": CODES.tolist()})
    hf.set_seed(0)
    model = hf.BertForSequenceClassification(bert_config(id2label=dict(enumerate(NAMES.tolist()))))
    options = arguments(learning_rate=3e-3, num_train_epochs=4, per_device_train_batch_size=10)
    splits = {"train_dataset": whole.select(range(60)), "eval_dataset": whole.select(range(60, 150))}
    trainer = SamplingTrainer(model, options, **splits, processing_class=words, policies=dyn.TrackSamples())
    trainer.compute_metrics = lambda _: 1 / 0
    trainer.train()
    found, alone = audit(trainer, features=counts), audit(trainer, features=False)
    assert keys_of(found, "wrong_label") == KEYS and found.table.label.tolist() == given(150).tolist()
    assert alone.table.wrong_label[KEYS[2]] and alone.table.wrong_label.sum() < 10
    assert dyn.label_issues(trainer.stats).sort_index().label.tolist() == given(150)[:60].tolist() and model.training


@pytest.mark.parametrize("name", TASKS)
def test_each_task_of_a_trainer_is_ranked_as_its_own_outputs_say(name):
    task = TASKS[name]
    trainer = task.trainer(data=(data := task.dataset(40)))
    found, model = audit(trainer, features=False).table, trainer.model.eval()
    assert found.p_wrong.between(0, 1).all()
    if name in ("tokens", "causal"):
        doubts = []
        for row in data:
            logits, labels = model(torch.tensor([row["input_ids"]])).logits[0], row.get("labels", row["input_ids"])[1:]
            logits = logits[:-1] if name == "causal" else logits[1:]
            doubts.append((logits.amax(1) - logits[range(len(labels)), labels]).exp().mean().item())
        assert pd.Series(doubts).corr(found.p_wrong.reset_index(drop=True), "spearman") > 0.999


def test_the_default_embedder_is_not_loaded_where_predictions_are_all_that_is_needed(monkeypatch):
    monkeypatch.setattr("fastai_dynsample.audit.samples.contents.embedder_for", lambda *_: 1 / 0)
    probs = pd.DataFrame(np.eye(3)[classes(120)], map(file_of, range(120)), NAMES)
    assert keys_of(audit(write_folder(), probs=probs, checks="labels"), "wrong_label") == sorted(map(file_of, WRONG))
    with pytest.raises(ZeroDivisionError):
        audit("data", probs=probs, features=colours)


def test_fastais_own_segmentation_loaders(files):
    learn = quiet(ignored_pixels(files)[0])
    learn.fit(1, cbs=dyn.UseAudit(audit(learn.dls, features=colours)))
    found = audit(learn, features=colours).table
    assert len(found) == len(files) and found.p_wrong.notna().all() and set(found.label) <= {"on", "off"}


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_language_models_rows_are_shown_as_text_with_the_doubted_token_marked(side):
    words, rows = tokenizer(), [" ".join(WORDS[row % 3][: 5 + row % 4]) for row in range(60)]
    rows[5] = rows[5].replace("catc", "beej")
    words.padding_side = side
    hf.set_seed(0)
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(
            vocab_size=len(words), hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
    )
    data = datasets.Dataset.from_dict({"input_ids": words(rows, add_special_tokens=False).input_ids})
    options = arguments(learning_rate=1e-2, num_train_epochs=8, per_device_train_batch_size=10)
    collator = hf.DataCollatorForLanguageModeling(words, mlm=False)
    trainer = hf.Trainer(model, options, collator, data.select(range(6, 60)), data.select(range(6)), words)
    trainer.train()
    (found := audit(trainer, features=False, checks="labels")).to_excel("review.xlsx")
    row = pd.read_excel("review.xlsx").set_index("key").loc["valid/5"]
    assert (row.text, row.label, row.suggested) == ("cata catb« beej» catd cate catf", "beej", "catc")
    found.decide("valid/5", "drop")
    assert len(found.apply({"valid": data.select(range(6))})["valid"]) == 5
