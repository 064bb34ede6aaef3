"""What tracking costs under Lightning and the Hugging Face Trainer, each in lockstep with its stock self."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from fastai_dynsample import PlanLoader, TrackSamples

from .data import fashion
from .overhead import Fit, Pairs, in_lockstep, summary
from .public_data import MINILM
from .runs import Result, Run
from .trainers import dataset
from .training import BS, LR, small_cnn

GPT2 = "distilbert/distilgpt2"
FORM = "none, but an empty callback and a loss for each row"  # What any sampler would need of Lightning


def images(quick: bool) -> tuple[Tensor, Tensor]:
    x, y = (part[: 256 if quick else 10_000] for part in fashion(quick).train)
    return x, y


def under_lightning(policy: str, quick: bool) -> Fit:
    import lightning as L

    from fastai_dynsample.lightning import Sampling

    tracks, has_the_form = policy == "TrackSamples", policy == FORM

    class Module(L.LightningModule):
        def training_step(self, batch: Any) -> Tensor:
            if has_the_form:
                return cross_entropy(self.net(batch[0]), batch[1], reduction="none").mean()
            if not tracks:
                return cross_entropy(self.net(batch[0]), batch[1])
            (idx, x, y), loader = batch, self.trainer.train_dataloader
            losses = cross_entropy(pred := self.net(x), y, reduction="none")
            loader.update(idx, losses, pred=pred, yb=y)
            return losses.mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), LR)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module, data = Module(), Pairs(*images(quick))
    module.net = small_cnn()
    off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[Sampling()] * tracks + [L.Callback()] * has_the_form, **off
    )

    def fit(give_way: Callable[[], None]) -> None:
        module.on_train_batch_end = lambda *_: give_way()
        stock: Any = partial(DataLoader, shuffle=True)
        trainer.fit(module, PlanLoader(data, BS, TrackSamples()) if tracks else stock(data, BS))

    return fit


class WithLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = small_cnn()

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": cross_entropy(logits := self.net(x), labels), "logits": logits}


def task(model: str, quick: bool) -> tuple[nn.Module, int, Any, Any]:
    """The model, its batch size, its collator and its rows."""
    import transformers as hf

    if model == "small CNN":
        return WithLoss(), BS, None, [{"x": x, "label": int(y)} for x, y in zip(*images(quick))]
    rows, tokenizer = dataset("train").shuffle(0).select(range(256)), hf.AutoTokenizer.from_pretrained(MINILM)
    if model == "MiniLM":
        net = hf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=77)
        return net, 32, hf.DataCollatorWithPadding(tokenizer), rows
    text = " ".join(tokenizer.batch_decode(list(rows["input_ids"]), skip_special_tokens=True))
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(GPT2)(text, verbose=False).input_ids[: 8 * 128])
    rows = [{"input_ids": row, "labels": row} for row in tokens.view(8, 128)]
    return hf.AutoModelForCausalLM.from_pretrained(GPT2), 4, None, rows


def under_the_trainer(kind: str, model: str, policy: str, quick: bool) -> Fit:
    import transformers as hf

    from fastai_dynsample.transformers import with_sampling

    (net, bs, collator, rows), tracks = task(model, quick), policy == "TrackSamples"
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": True}
    stock, config = hf.Trainer, hf.TrainingArguments
    if kind == "SFTTrainer":
        import trl
        from datasets import Dataset

        stock, config, rows = trl.SFTTrainer, partial(trl.SFTConfig, bf16=False), Dataset.from_list(rows)
    args = config(tempfile.gettempdir(), num_train_epochs=2, per_device_train_batch_size=bs, **quiet)
    trainer = (partial(with_sampling(stock), policies=TrackSamples()) if tracks else stock)(net, args, collator, rows)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.add_callback(turns := hf.TrainerCallback())

    def fit(give_way: Callable[[], None]) -> None:
        turns.on_step_end = lambda *_, **__: give_way()
        trainer.train()

    return fit


def overhead(trainer: str, model: str, policy: str, quick: bool) -> Result:
    """Whole two-epoch fits, set-up included. The two sides swap threads after each round."""
    make = under_lightning if trainer == "Lightning" else partial(under_the_trainer, trainer, model)
    times = []
    for i in range(2 if quick else 21 if model == "small CNN" else 7):
        order, fits = 1 if i % 2 else -1, [make("none", quick), make(policy, quick)]
        times.append(in_lockstep(fits[::order])[::order])
    return summary(np.array(times))


def runs(quick: bool) -> Iterator[Run]:
    cases = [
        (trainer, "small CNN", policy) for trainer in ("Lightning", "Trainer") for policy in ("TrackSamples", "none")
    ]
    cases += [("Lightning", "small CNN", FORM)]
    cases += [("Trainer", model, "TrackSamples") for model in ("MiniLM", "DistilGPT2")]
    cases += [("SFTTrainer", "DistilGPT2", "TrackSamples")]
    for case in [] if quick else cases:  # The tests run these where the trainers are already imported
        yield dict(zip(("trainer", "model", "policy"), case)), partial(overhead, *case, quick)
