"""Fine-tuning all of MiniLM on Banking77's text, in random batches and in batches of like length."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import OptimWrapper
from fastai.torch_core import default_device, params, set_seed
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastai_dynsample import BatchByLength, EpochSize, FreezeSettled, PlanSampler

from .faster import InfoBatch
from .public_data import MINILM, found
from .runs import Result, Run
from .training import quiet, scores, seeds_here

EPOCHS, BS, LRS = 4, 32, (2e-4, 1e-2)  # The learning rates of the body and the head
MAX_TOKENS = 512  # About as many rows in the mean batch as `BS`

Text = tuple[Tensor, int]

BATCHINGS: dict[str, Callable[[Any], list[Any]]] = {
    "random batches": lambda lengths: [],
    "BatchByLength": lambda lengths: [BatchByLength(lengths)],
    "BatchByLength, max_tokens": lambda lengths: [BatchByLength(lengths, max_tokens=MAX_TOKENS)],
}
# Each of these is added to BatchByLength
EXTRAS: dict[str, Callable[[], list[Any]]] = {
    "3 epochs": list,
    "2 epochs": list,
    "random halves": lambda: [EpochSize(5000)],
    "InfoBatch": lambda: [InfoBatch()],
    "freeze_to(1)": list,
    "FreezeSettled": lambda: [FreezeSettled()],
}


@cache
def texts(split: str) -> list[Text]:
    from transformers import AutoTokenizer

    df = pd.read_csv(found("banking77") / f"{split}.csv")
    tokens = AutoTokenizer.from_pretrained(MINILM)(list(df.text)).input_ids
    return list(zip(map(torch.tensor, tokens), pd.factorize(df.category, sort=True)[0].tolist()))


def padded(items: list[Text]) -> tuple[Tensor, Tensor]:
    return pad_sequence([tokens for tokens, _ in items], batch_first=True), torch.tensor([y for _, y in items])


class Classifier(nn.Module):
    """A linear layer on the mean of the real tokens' outputs."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        self.head = nn.Linear(self.body.config.hidden_size, 77)

    def forward(self, tokens: Tensor) -> Any:
        real = tokens != 0
        outputs = self.body(tokens, attention_mask=real).last_hidden_state
        return self.head((outputs * real[..., None]).sum(1) / real.sum(1, keepdim=True))


class CountTokens(Callback):
    run_valid, rows, tokens = False, 0, 0

    def before_batch(self) -> None:
        self.rows, self.tokens = self.rows + len(self.learn.x), self.tokens + self.learn.x.numel()


def fit(train: list[Text], test: list[Text], method: str, seed: int, lrs: tuple[float, float] = LRS) -> Result:
    """Every method validates on sorted rows, and takes torch's fused AdamW, which is the fastest for all of them."""
    set_seed(seed)
    by_length = sorted(test, key=lambda item: len(item[0]))
    loaders: list[Any] = [
        DataLoader(part, bs, shuffle=part is train, collate_fn=padded)  # type: ignore[arg-type]
        for part, bs in ((train, BS), (by_length, 2 * BS))
    ]
    learn = Learner(
        DataLoaders(*loaders),
        Classifier().to(default_device()),
        CrossEntropyLossFlat(),
        partial(OptimWrapper, opt=partial(torch.optim.AdamW, fused=True)),
        splitter=lambda model: [params(model.body), params(model.head)],
    )
    if method == "freeze_to(1)":  # The embeddings, and three of the six layers
        nn.ModuleList([learn.model.body.embeddings, *learn.model.body.encoder.layer[:3]]).requires_grad_(False)
    lengths, count = [len(tokens) for tokens, _ in train], CountTokens()
    cbs = BATCHINGS[method](lengths) if method in BATCHINGS else [BatchByLength(lengths), *EXTRAS[method]()]
    start = time.process_time()
    quiet(learn).fit_one_cycle(int(method[0]) if "epochs" in method else EPOCHS, lrs, cbs=[*cbs, count])
    result = {"seconds": time.process_time() - start, "test_loss": float(learn.final_record[1])}
    accuracy = scores(*learn.get_preds(dl=learn.dls.valid))["accuracy"]
    return result | {"passes": count.rows / len(train), "tokens": count.tokens / sum(lengths), "accuracy": accuracy}


def reported_fit(method: str, seed: int) -> Result:
    return fit(texts("train"), texts("test"), method, seed)


def padding(method: str, seed: int) -> Result:
    """An epoch's tokens with their padding, over its real ones."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    set_seed(seed)
    lengths = np.array([len(tokens) for tokens, _ in texts("train")])
    if method == "LengthGroupedSampler":
        batches: Any = np.split(list(LengthGroupedSampler(BS, lengths=lengths.tolist())), range(BS, len(lengths), BS))
    else:
        batches = list(PlanSampler(len(lengths), BS, BATCHINGS[method](lengths)))
    return {"tokens": sum(len(idx) * lengths[idx].max() for idx in batches) / lengths.sum(), "steps": len(batches)}


def runs(quick: bool) -> Iterator[Run]:
    for seed in range(0 if quick else 3):  # Quick runs download nothing
        for method in "random batches", "LengthGroupedSampler", "BatchByLength", "BatchByLength, max_tokens":
            yield {"task": "padding", "method": method, "seed": seed}, partial(padding, method, seed)
    for device, seed in seeds_here(quick):
        for method in *BATCHINGS, *EXTRAS:
            yield {"task": "fit", "method": method, "device": device, "seed": seed}, partial(reported_fit, method, seed)
