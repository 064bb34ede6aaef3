"""Tiny Hugging Face models with no download, datasets of rows of unlike lengths, and each task's loss by hand."""

from collections.abc import Callable
from dataclasses import dataclass, field

import datasets
import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from trainers import arguments

from fastai_dynsample.transformers import SamplingTrainer

datasets.disable_progress_bars()
hf.logging.disable_progress_bar()

N, WORDS, LR, NAMES = 22, 12, 0.1, ["card", "loan", "rate"]
TOKENIZER = hf.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "1")),
    pad_token="0",
)


def texts(n=N):
    """A row's first word tells its class."""
    rng = np.random.default_rng(0)
    return [[2 + i % 3, *rng.integers(5, WORDS, rng.integers(2, 9)).tolist()] for i in range(n)]


def bert(kind, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.4}
    return lambda: kind(hf.BertConfig(vocab_size=WORDS, max_position_embeddings=16, **sizes, **steady | options))


def llama():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, initializer_range=0.4, pad_token_id=0, **sizes))


@dataclass
class Task:
    make_model: Callable
    labels: Callable  # Of a row's words, as its columns
    terms: Callable  # The losses of one row's output, with no padding and no batch
    collator: Callable = field(default_factory=lambda: hf.DataCollatorWithPadding(TOKENIZER))

    def model(self):
        torch.manual_seed(0)
        return self.make_model()

    def dataset(self, n=N):
        rows = [{"input_ids": ids, "text": f"row {i}", **self.labels(ids)} for i, ids in enumerate(texts(n))]
        return datasets.Dataset.from_list(rows)

    def terms_of(self, model, row, **options):
        output = model(input_ids=torch.tensor([row["input_ids"]]))
        return self.terms({name: part[0] for name, part in output.items() if "logits" in name}, row, **options)

    def trainer(self, policies=None, kind=SamplingTrainer, data=None, model=None, given=(), **options):
        """With no `policies` it is the stock Trainer."""
        usual = {"optim": "sgd", "learning_rate": LR, "per_device_train_batch_size": 4, "num_train_epochs": 1}
        kind, given = (hf.Trainer, dict(given)) if policies is None else (kind, dict(given, policies=policies))
        data = self.dataset() if data is None else data
        trainer = kind(model or self.model(), arguments(**usual | options), self.collator, data, **given)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer


def class_terms(out, row, **options):
    return F.cross_entropy(out["logits"], torch.tensor(row["label"]), **options)[None]


def token_terms(logits, labels, **options):
    labels = torch.tensor(labels)
    return F.cross_entropy(logits, labels, reduction="none", **options)[labels != -100]


def answer_terms(out, row):
    return sum(F.cross_entropy(out[f"{end}_logits"], torch.tensor(row[f"{end}_positions"])) for end in ENDS)[None] / 2


ENDS = "start", "end"
TASKS = {
    "classes": Task(
        bert(hf.BertForSequenceClassification, num_labels=3), lambda ids: {"label": ids[0] - 2}, class_terms
    ),
    "regression": Task(
        bert(hf.BertForSequenceClassification, num_labels=1),
        lambda ids: {"label": ids[1] / 10},
        lambda out, row: (out["logits"] - row["label"]) ** 2,
    ),
    "tags": Task(
        bert(hf.BertForSequenceClassification, num_labels=3),
        lambda ids: {"labels": [float(word in ids) for word in (2, 5, 6)]},
        lambda out, row: F.binary_cross_entropy_with_logits(out["logits"], torch.tensor(row["labels"]))[None],
    ),
    "tokens": Task(
        bert(hf.BertForTokenClassification, num_labels=3),
        lambda ids: {"labels": [-100, *(word % 3 for word in ids[1:])]},
        lambda out, row, **options: token_terms(out["logits"], row["labels"], **options),
        hf.DataCollatorForTokenClassification(TOKENIZER),
    ),
    "causal": Task(
        llama,
        lambda ids: {},
        lambda out, row, **options: token_terms(out["logits"][:-1], row["input_ids"][1:], **options),
        hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
    ),
}
ANSWERS = Task(
    bert(hf.BertForQuestionAnswering),
    lambda ids: {"start_positions": ids[0] % 2, "end_positions": 2},
    answer_terms,
)


def weights_of(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def by_hand(task, updates, weights, data=None, divisor=None, **options):
    """SGD on `updates`, which are lists of rows, one row at a time. Gives the parameters and each row's loss."""
    model, data, losses = task.model(), task.dataset() if data is None else data, {}
    for idx in updates:
        terms = {i: task.terms_of(model, data[int(i)], **options) for i in idx}
        total = sum(weights[i] * row.sum() for i, row in terms.items())
        (total / (divisor or sum(map(len, terms.values())))).backward()
        torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad()
        losses |= {i: row.mean().item() for i, row in terms.items()}
    return weights_of(model), np.array([losses[i] for i in sorted(losses)])
