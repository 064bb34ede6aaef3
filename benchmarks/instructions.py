"""One epoch of a small pretrained model on Dolly under TRL's `SFTTrainer`, and the audit of swapped answers."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score

from fastai_dynsample import BatchByLength, audit_data

from .public_data import found
from .runs import Result, Run

MODEL = "distilbert/distilgpt2"
TRAINED, HELD_OUT, AUDITED = slice(240), slice(3850, 4000), slice(1000, 3000)  # The audit was tuned on rows from 4,000
ROWS_IN_A_BATCH = 8  # TRL's default
SWAPPED = 0.1
METHODS: dict[str, dict[str, Any]] = {
    "TRL's default": {},
    "TRL, grouped by length": {"train_sampling_strategy": "group_by_length"},
    "TRL, packing": {"packing": True, "per_device_train_batch_size": 1},  # With 8 rows the epoch would have 5 steps
    "BatchByLength": {},
    "BatchByLength, max_tokens": {},
}


def dolly(rows: slice) -> pd.DataFrame:
    table = pd.read_json(found("instructions/dolly.jsonl.gz"), lines=True)[rows]
    prompts = "Question: " + (table.instruction + "\n\n" + table.context).str.strip() + "\n\nAnswer:"
    return pd.DataFrame({"prompt": prompts, "completion": " " + table.response}).reset_index(drop=True)


def trainer_for(table: pd.DataFrame, folder: str, policies: Any, seed: int, **options: Any) -> Any:
    """With no `policies` it is the stock trainer. All is at TRL's defaults but bf16, which many CPUs lack."""
    import transformers as hf
    import trl
    from datasets import Dataset

    from fastai_dynsample.transformers import with_sampling

    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": True}
    options["bf16"] = False
    config, sft = trl.SFTConfig, trl.SFTTrainer
    make = sft if policies is None else partial(with_sampling(sft), policies=policies)
    trainer = make(
        MODEL, config(folder, num_train_epochs=1, seed=seed, **quiet, **options), None, Dataset.from_pandas(table)
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def held_out_loss(model: Any, folder: str) -> float:
    """The mean over the answers' tokens, with no padding."""
    import torch

    rows, total, count = trainer_for(dolly(HELD_OUT), folder, None, 0).train_dataset, 0.0, 0
    for row in rows:
        tokens, labels = (torch.tensor([row[key]]) for key in ("input_ids", "labels"))
        with torch.no_grad():
            total += float(model.eval()(input_ids=tokens, labels=labels, num_items_in_batch=1).loss)
        count += int((labels[0, 1:] != -100).sum())
    return total / count


def fit(method: str, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        policies = BatchByLength() if "BatchByLength" in method else None
        if "max_tokens" in method:  # As many as a batch has on average, so the steps stay about the same
            lengths = list(map(len, trainer_for(dolly(TRAINED), folder, None, 0).train_dataset["input_ids"]))
            policies = BatchByLength(max_tokens=ROWS_IN_A_BATCH * float(np.mean(lengths)))
        trainer, tokens = trainer_for(dolly(TRAINED), folder, policies, seed, **METHODS[method]), []
        hook = trainer.model.register_forward_pre_hook(
            lambda _, __, inputs: tokens.append(inputs["input_ids"].numel()), with_kwargs=True
        )
        start = time.process_time()
        steps = trainer.train().global_step
        result = {"cpu_seconds": time.process_time() - start, "steps": steps}
        hook.remove()
        result["tokens"] = sum(tokens) / sum(map(len, trainer.train_dataset["input_ids"]))
        return result | {"loss": held_out_loss(trainer.model, folder)}


def untrained() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return {"loss": held_out_loss(trainer_for(dolly(HELD_OUT), folder, None, 0).model, folder)}


def audited(epochs: int, embeds: bool, share: float, rows: int) -> Result:
    """The swapped rows pass their answers on in a ring, so each has another row's."""
    table = dolly(AUDITED)[:rows]
    ring = np.random.default_rng(0).permutation(rows)[: round(share * rows)]
    table.loc[ring, "completion"] = table.completion.to_numpy()[np.roll(ring, 1)]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(table, folder, BatchByLength(), 0)
        if epochs:
            trainer.train()
        start = time.process_time()
        found = audit_data(trainer, features=None if embeds else False, cache=False, quiet=True).table
    is_swapped = found.index.isin(ring)  # TRL drops the few rows whose prompts are too long
    flagged = found.wrong_label.to_numpy(bool, na_value=False)
    result = {"cpu_seconds": time.process_time() - start, "flagged": 100 * flagged.mean()}
    if not share:
        return result | {"repeated": found.duplicate_of.notna().sum()}
    precision = average_precision_score(is_swapped, found.p_wrong.fillna(0))
    return result | {"average_precision": precision, "f1": f1_score(is_swapped, flagged)}


def runs(quick: bool) -> Iterator[Run]:
    if quick:  # Quick runs download nothing
        return
    yield {"task": "fit", "method": "before the fit", "seed": 0}, untrained
    for method, seed in [*((method, 0) for method in METHODS), ("BatchByLength", 1)]:  # The last shows the noise
        yield {"task": "fit", "method": method, "seed": seed}, partial(fit, method, seed)
    names = "epochs", "embeds", "share", "rows"
    for case in (0, True, SWAPPED, 800), (0, True, 0.0, 300), (1, True, SWAPPED, 240), (0, False, SWAPPED, 300):
        yield {"task": "audit", **dict(zip(names, case))}, partial(audited, *case)
