"""Fine-tuning all of MiniLM on Banking77's text with the Hugging Face Trainer."""

import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

from fastai_dynsample import BatchByLength, FreezeSettled

from .padding import BS, EPOCHS, LRS, texts
from .public_data import MINILM
from .runs import Result, Run

METHODS = "Trainer", "Trainer, grouped by length", "BatchByLength, FreezeSettled"


@cache
def dataset(split: str) -> Any:
    from datasets import Dataset

    rows = texts(split)
    rows = rows if split == "train" else sorted(rows, key=lambda row: len(row[0]))
    return Dataset.from_list([{"input_ids": ids.tolist(), "label": label, "length": len(ids)} for ids, label in rows])


def fit(method: str, seed: int) -> Result:
    """The three methods share everything but the trainer's class and its grouping."""
    import transformers as hf

    hf.set_seed(seed)
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=77)
    groups = [{"params": part.parameters(), "lr": lr} for part, lr in zip((model.bert, model.classifier), LRS)]
    seen = {"rows": 0, "tokens": 0}

    def count(module: Any, args: Any, inputs: dict[str, Any]) -> None:
        seen["rows"] += len(inputs["input_ids"]) * module.training
        seen["tokens"] += inputs["input_ids"].numel() * module.training

    model.register_forward_pre_hook(count, with_kwargs=True)
    make = hf.Trainer
    if "Trainer" not in method:
        from fastai_dynsample.transformers import SamplingTrainer

        make = partial(SamplingTrainer, policies=[BatchByLength("length"), FreezeSettled()])
    with tempfile.TemporaryDirectory() as folder:
        args = hf.TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BS,
            per_device_eval_batch_size=2 * BS,
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length" if "grouped" in method else "random",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            use_cpu=True,
            seed=seed,
        )
        trainer = make(
            model,
            args,
            train_dataset=(train := dataset("train")),
            processing_class=hf.AutoTokenizer.from_pretrained(MINILM),
            optimizers=(torch.optim.AdamW(groups, weight_decay=0, fused=True), None),
        )
        trainer.remove_callback(hf.PrinterCallback)
        start = time.process_time()
        trainer.train()
        result = {"cpu_seconds": time.process_time() - start}
        logits, labels, _ = trainer.predict(dataset("test"))
    work = {"passes": seen["rows"] / len(train), "tokens": seen["tokens"] / sum(train["length"])}
    return result | work | {"accuracy": 100 * (logits.argmax(1) == labels).mean()}


def runs(quick: bool) -> Iterator[Run]:
    for method in () if quick else METHODS:  # Quick runs download nothing
        yield {"task": "fit", "method": method, "seed": 0}, partial(fit, method, 0)
