"""Each row's loss and weight under `SamplingTrainer`, for real Hugging Face models, against rows run one at a time."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hugging_face import ANSWERS, LR, TASKS, TOKENIZER, N, Task, bert, by_hand, class_terms, texts, weights_of
from manual import listings

import fastai_dynsample as dyn
from fastai_dynsample.transformers import SamplingTrainer

WEIGHTS = np.random.default_rng(0).permutation(np.linspace(0, 2, N))
IN_ORDER = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
every_task = pytest.mark.parametrize("name", TASKS)


def in_steps(size, n=N):
    return [list(range(start, min(start + size, n))) for start in range(0, n, size)]


def assert_as_by_hand(task, size=4, data=None, oracle=(), **options):
    trainer = task.trainer([dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()], data=data, **IN_ORDER | options)
    trainer.train()
    parameters, losses = by_hand(task, in_steps(size), WEIGHTS, data, **dict(oracle))
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=2e-3, atol=1e-4)
    torch.testing.assert_close(weights_of(trainer.model), parameters, rtol=1e-3, atol=1e-4)
    assert (parameters - by_hand(task, in_steps(size), np.ones(N), data, **dict(oracle))[0]).abs().max() > 0.01
    return trainer


@every_task
def test_losses_and_weights_are_each_rows_own(name):
    assert_as_by_hand(TASKS[name])


def test_under_accumulation_a_causal_models_tokens_count_equally():
    assert_as_by_hand(TASKS["causal"], size=12, gradient_accumulation_steps=3)


@pytest.mark.parametrize("name", ["classes", "tokens", "causal"])
def test_label_smoothing_is_followed(name):
    assert_as_by_hand(TASKS[name], oracle={"label_smoothing": 0.2}, label_smoothing_factor=0.2)


@every_task
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 4, "dataloader_drop_last": True, "data_seed": 5}],
    ids=["defaults", "accumulating"],
)
def test_tracking_ends_with_the_stock_trainers_parameters_and_logs(name, options):
    usual = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1, "warmup_steps": 2, "logging_steps": 1}
    task, results = TASKS[name], []
    for policies in None, dyn.TrackSamples():
        for module in (model := task.model()).modules():
            module.p = 0.1  # Of any dropout, so that a stray use of the generator would show
        trainer = task.trainer(policies, model=model, num_train_epochs=2.5, **usual | options)
        trainer.train()
        results.append((weights_of(model), trainer.state.log_history[:-1]))
    assert torch.equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]


def test_a_loss_function_of_ones_own_gets_the_weights():
    def loss(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    assert_as_by_hand(TASKS["classes"], size=8, given={"compute_loss_func": loss}, gradient_accumulation_steps=2)


class Focal(SamplingTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return (F.cross_entropy(model(**inputs).logits, labels, reduction="none") ** 2).mean()


class FocalByRow(Focal):
    def sample_losses(self, outputs, inputs):
        return F.cross_entropy(outputs.logits, inputs["labels"], reduction="none") ** 2


def test_an_unknown_loss_is_weighed_but_its_rows_must_be_given():
    classes = TASKS["classes"]
    task = Task(classes.make_model, classes.labels, lambda out, row: class_terms(out, row) ** 2)
    expected = weights_of(assert_as_by_hand(task, kind=FocalByRow).model)
    (trainer := task.trainer(dyn.WeightSamples(WEIGHTS), Focal, **IN_ORDER)).train()
    assert torch.equal(weights_of(trainer.model), expected)
    with pytest.raises(ValueError, match="sample_losses"):
        (trainer := task.trainer(dyn.SkipEasy(), Focal)).train()
    assert trainer.state.global_step == 0


def test_question_answering_works_through_sample_losses_and_is_refused_without():
    """Its softmax is over the positions, padding included, so the rows here have one length."""
    data = ANSWERS.dataset().map(lambda row: {"input_ids": row["input_ids"][:3]})
    exec(*listings("transformers"), manual := {"SamplingTrainer": SamplingTrainer, "F": F})
    assert_as_by_hand(ANSWERS, data=data, kind=manual["AnswerTrainer"])
    for policy in dyn.WeightSamples(WEIGHTS), dyn.SkipEasy():
        with pytest.raises(ValueError, match="sample_losses"):
            ANSWERS.trainer(policy).train()
    (trainer := ANSWERS.trainer(dyn.EpochSize(8))).train()
    assert trainer.stats.seen.sum() == 8


@pytest.mark.parametrize("wrong", [lambda losses: losses.mean(), lambda losses: losses[1:], lambda losses: None])
def test_sample_losses_must_give_one_for_each_row(wrong):
    class Wrong(FocalByRow):
        def sample_losses(self, outputs, inputs):
            return wrong(super().sample_losses(outputs, inputs))

    with pytest.raises(ValueError, match="`sample_losses` (must give|gave 3)"):
        TASKS["classes"].trainer(dyn.TrackSamples(), Wrong).train()


def test_a_row_with_no_labelled_token_has_no_loss_and_a_whole_batch_of_them_decides_nothing():
    task = TASKS["tokens"]
    data = task.dataset().map(
        lambda row, i: {"labels": [-100] * len(row["labels"])} if i < 5 else {}, with_indices=True
    )
    (trainer := task.trainer(dyn.TrackSamples(), data=data, **IN_ORDER, learning_rate=0)).train()
    expected = [task.terms_of(task.model(), row).mean().item() for row in data.select(range(5, N))]
    np.testing.assert_allclose(trainer.stats.loss[4:], [0, *expected], rtol=1e-4)


def test_a_cap_on_tokens_gives_each_sample_one_part_in_the_gradient():
    task, batches = TASKS["classes"], []
    trainer = task.trainer(dyn.BatchByLength(list(map(len, texts())), max_tokens=24), lr_scheduler_type="constant")

    def note(model, args, inputs):
        assert inputs["input_ids"].numel() <= 24
        batches.append([texts().index(row[row > 0].tolist()) for row in inputs["input_ids"]])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    assert len(set(map(len, batches))) > 1 and sorted(sum(batches, [])) == list(range(N))
    expected = by_hand(task, batches, np.ones(N), divisor=N / len(batches))[0]
    torch.testing.assert_close(weights_of(trainer.model), expected, rtol=1e-3, atol=1e-4)


def test_adjusted_logits_train_the_model_and_leave_the_stats_alone():
    classes = TASKS["classes"]
    data = classes.dataset().map(lambda row, i: {"label": 0 if i > 8 else row["label"]}, with_indices=True)
    shift = torch.tensor(np.log(np.bincount(data["label"]) / N * 3)).float()
    task = Task(
        classes.make_model, classes.labels, lambda out, row: class_terms({"logits": out["logits"] + shift}, row)
    )
    (trainer := task.trainer([dyn.AdjustLogits(), dyn.TrackSamples()], data=data, **IN_ORDER)).train()
    expected = by_hand(task, in_steps(4), np.ones(N), data)[0]
    torch.testing.assert_close(weights_of(trainer.model), expected, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(trainer.stats.loss[:4], by_hand(classes, in_steps(4, 4), np.ones(N), data)[1], rtol=1e-4)


def test_a_model_with_a_loss_for_each_device_is_weighed():
    """`DataParallel` needs GPUs, so this model splits its batch and joins its outputs in the same way."""

    class Halves(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = TASKS["classes"].make_model()

        def forward(self, input_ids, attention_mask=None, labels=None):
            if labels is None:
                return self.inner(input_ids)
            parts = [
                self.inner(x, m, labels=y)
                for x, m, y in zip(*(t.chunk(2) for t in (input_ids, attention_mask, labels)))
            ]
            return {"loss": torch.stack([p.loss for p in parts]), "logits": torch.cat([p.logits for p in parts])}

    class Averages(SamplingTrainer):
        def _sampled_loss(self, *args, **kwargs):
            return super()._sampled_loss(*args, **kwargs).mean()

    assert_as_by_hand(Task(Halves, TASKS["classes"].labels, class_terms), kind=Averages)


@pytest.mark.parametrize("options", [{"bf16": True}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("name", ["classes", "causal"])
def test_half_precision_and_gradient_checkpointing(name, options):
    task = TASKS[name]
    policies = [dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()]
    (trainer := task.trainer(policies, per_device_train_batch_size=N, **IN_ORDER | options)).train()
    (parameters, losses), unweighted = (by_hand(task, in_steps(N), weights) for weights in (WEIGHTS, np.ones(N)))
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=0.05)
    assert (weights_of(trainer.model) - parameters).norm() < 0.2 * (unweighted[0] - parameters).norm()


@pytest.mark.parametrize("name", ["tokens", "causal"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_an_untrained_model_in_half_precision_keeps_its_shift_and_smoothing(name, smoothing):
    """Its logits are so flat that each recipe gives the first loss."""
    task, results = TASKS[name], []
    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.03,
        "num_train_epochs": 4,
        "label_smoothing_factor": smoothing,
    }
    for policies in None, [dyn.WeightSamples(np.ones(N)), dyn.TrackSamples()]:
        model = task.model().bfloat16()
        (model.lm_head if name == "causal" else model.classifier).weight.data.zero_()
        (trainer := task.trainer(policies, model=model, **options)).train()
        rows = [task.terms_of(model.float(), row, label_smoothing=smoothing).mean().item() for row in task.dataset()]
        results.append(np.mean(rows))
    assert results[1] == pytest.approx(results[0], rel=0.05)
    assert trainer.stats.loss.mean() == pytest.approx(results[1], abs=0.1)


CLASS_WEIGHTS = torch.tensor([1.0, 9.0, 3.0])
WEIGHTED_LOSSES = {
    "classes": partial(F.cross_entropy, weight=CLASS_WEIGHTS),
    "tags": partial(F.binary_cross_entropy_with_logits, pos_weight=CLASS_WEIGHTS),
}


class OwnLoss(torch.nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.model(input_ids, attention_mask).logits
        return {"logits": logits} if labels is None else {"loss": self.loss(logits, labels), "logits": logits}


def first_batch_of_class_0(task):
    return task.dataset().select([0, 3, 6, 9, *(i for i in range(N) if i > 9 or i % 3)])


@pytest.mark.parametrize("name", WEIGHTED_LOSSES)
@pytest.mark.parametrize("place", ["model", "compute_loss"])
def test_class_weights_are_followed_though_the_first_batch_hides_them(name, place):
    class Outside(SamplingTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return loss(model(**inputs)["logits"], labels)

    task, loss = TASKS[name], WEIGHTED_LOSSES[name]
    data, model, losses = first_batch_of_class_0(task), task.model(), []
    for idx in in_steps(4):
        inputs = task.collator([{key: row[key] for key in row if key != "text"} for row in data.select(idx)])
        labels = inputs.pop("labels")
        each = loss(model(**inputs).logits, labels, reduction="none").view(len(idx), -1).mean(1)
        divisor = CLASS_WEIGHTS[labels].sum() if name == "classes" else len(idx)
        ((each * torch.tensor(WEIGHTS[idx])).sum() / divisor).backward()
        torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad(), losses.extend(each.tolist())
    policies, kind = [dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()], SamplingTrainer if place == "model" else Outside
    (trainer := task.trainer(policies, kind, data, OwnLoss(task.model(), loss), **IN_ORDER)).train()
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=2e-3)
    torch.testing.assert_close(weights_of(trainer.model), weights_of(model), rtol=1e-3, atol=1e-4)


def seems_usual(logits, labels):
    return (F.cross_entropy(logits, labels, reduction="none") * CLASS_WEIGHTS[labels]).mean()


@pytest.mark.parametrize("make", [dyn.TrackSamples, lambda: [dyn.WeightSamples(WEIGHTS), dyn.AdjustLogits()]])
def test_a_loss_that_only_seemed_usual_ends_the_fit_and_is_not_recorded(make):
    task = TASKS["classes"]
    model = OwnLoss(task.model(), seems_usual)
    trainer = task.trainer(make(), data=first_batch_of_class_0(task), model=model, **IN_ORDER)
    with pytest.raises(ValueError, match="later ones did not"):
        trainer.train()
    assert trainer.stats.epochs == 0


def test_but_weights_alone_need_no_formula():
    task = TASKS["classes"]
    data, model = first_batch_of_class_0(task), OwnLoss(task.model(), seems_usual)
    task.trainer(dyn.WeightSamples(WEIGHTS), data=data, model=model, **IN_ORDER).train()
    expected = by_hand(task, in_steps(4), WEIGHTS * CLASS_WEIGHTS[list(data["label"])].numpy(), data)[0]
    torch.testing.assert_close(weights_of(model), expected, rtol=1e-3, atol=1e-4)


def test_a_model_that_returns_tuples_and_one_that_translates():
    classes = TASKS["classes"]

    class Tuples(Task):
        def terms_of(self, model, row):
            return class_terms({"logits": model(torch.tensor([row["input_ids"]]), return_dict=True).logits[0]}, row)

    class Translates(Task):
        def terms_of(self, model, row):
            labels = torch.tensor([row["labels"]])
            return F.cross_entropy(
                model(torch.tensor([row["input_ids"]]), labels=labels).logits[0], labels[0], reduction="none"
            )

    def t5():
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0}
        return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes))

    assert_as_by_hand(
        Tuples(bert(hf.BertForSequenceClassification, num_labels=3, return_dict=False), classes.labels, None)
    )
    assert_as_by_hand(Translates(t5, lambda ids: {"labels": ids[:0:-2]}, None, hf.DataCollatorForSeq2Seq(TOKENIZER)))
