"""`Stream` beside `datasets.interleave_datasets` and torchdata's nodes; its memory, its resume and its padding."""

import ctypes
import io
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils import data as tud

from fastai_dynsample import BatchByLength, PlanLoader, Stream

from .instructions import MODEL, dolly
from .public_data import found
from .runs import Result, Run
from .scale import in_new_process, process_bytes

BS, WINDOW, SHARDS, REPEATS = 32, 10_000, 4, 3
SHARES = {"dolly": 0.7, "gsm8k": 0.3}
MOST_TOKENS = 1024  # The model's


@cache
def tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@cache
def texts(name: str) -> list[str]:
    if name == "dolly":
        return list((table := dolly(slice(None))).prompt + table.completion)
    table = pd.read_json(found("instructions/gsm8k.jsonl.gz"), lines=True)
    return list(table.question + "\n\n" + table.answer)


def tokenized(row: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": tokenizer()(row["text"], truncation=True, max_length=MOST_TOKENS)["input_ids"]}


def padded(rows: list[dict[str, Any]]) -> torch.Tensor:
    batch = np.zeros((len(rows), max(len(row["input_ids"]) for row in rows)), np.int64)
    for line, row in zip(batch, rows):
        line[: len(row["input_ids"])] = row["input_ids"]
    return torch.from_numpy(batch)


def decoded(row: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    return {"image": torch.from_numpy(np.array(Image.open(io.BytesIO(row["jpeg"]))))}


def stacked(rows: list[dict[str, Any]]) -> torch.Tensor:
    images: torch.Tensor = tud.default_collate([row["image"] for row in rows])
    return images


def jpegs(name: str) -> list[dict[str, Any]]:
    """Made-up pictures of 96 by 96 pixels."""
    from PIL import Image

    def jpeg(pixels: Any) -> bytes:
        Image.fromarray(pixels).resize((96, 96)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    return [
        {"jpeg": jpeg(each)} for each in np.random.default_rng(len(name)).integers(0, 256, (500, 12, 12, 3), np.uint8)
    ]


def streamed(rows: list[dict[str, Any]], folder: Path, kind: str, size: int) -> Any:
    """`rows`, repeated up to `size` and written to shards, as a Hugging Face streaming dataset."""
    import datasets

    datasets.disable_progress_bars()
    folder.mkdir()
    files, repeated = [str(folder / f"{shard}.{kind}") for shard in range(SHARDS)], cycle(rows)
    for file in files:
        own = list(islice(repeated, size // SHARDS))
        Path(file).write_text("\n".join(map(json.dumps, own))) if kind == "json" else pd.DataFrame(own).to_parquet(file)
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True)


DATA: dict[str, tuple[Any, ...]] = {  # A source's rows, their files, the work on each, the collation, the samples read
    "stored tokens": (
        lambda name: [tokenized({"text": text}) for text in texts(name)],
        "parquet",
        None,
        padded,
        200_000,
    ),
    "text, tokenized": (lambda name: [{"text": text} for text in texts(name)], "json", tokenized, padded, 60_000),
    "JPEGs, decoded": (jpegs, "parquet", decoded, stacked, 100_000),
}


def work_on_batch(work: Any, collate: Any, rows: list[dict[str, Any]]) -> Any:
    return collate(rows if work is None else list(map(work, rows)))


def shuffled(samples: Iterable[Any]) -> Iterator[Any]:
    """The usual shuffle buffer, which torchdata's nodes lack."""
    rest, rng = iter(samples), random.Random(0)
    buffer = list(islice(rest, WINDOW))
    for sample in rest:
        yield buffer[at := int(rng.random() * WINDOW)]
        buffer[at] = sample


def loaders(sources: dict[str, Any], make_batch: Any, workers: int) -> dict[str, Callable[[], Iterable[Any]]]:
    """All do the work on the samples with the same function of a batch."""
    import datasets
    from torchdata import nodes

    def interleaved() -> Any:
        mix = datasets.interleave_datasets([*sources.values()], [*SHARES.values()], 0, None, None, "all_exhausted")
        return tud.DataLoader(mix.shuffle(0, buffer_size=WINDOW), BS, collate_fn=make_batch, num_workers=workers)

    def of_nodes(method: str, shuffles: bool) -> Any:
        parts = {name: nodes.IterableWrapper(source) for name, source in sources.items()}
        mix = nodes.MultiNodeWeightedSampler(parts, SHARES, seed=0)
        batches = nodes.Batcher(nodes.IterableWrapper(shuffled(nodes.Loader(mix))) if shuffles else mix, BS)
        return nodes.Loader(nodes.ParallelMapper(batches, make_batch, workers, method=method))

    def ours() -> Any:
        return PlanLoader(Stream(sources, shares=SHARES, window=WINDOW), BS, collate_fn=make_batch, num_workers=workers)

    makers = {"ours": ours, "interleave": interleaved}
    for method in ("process", "thread") if workers else ("thread",):
        makers |= {f"{name} {method}": partial(of_nodes, method, name == "nodes") for name in ("nodes", "unshuffled")}
    return makers


def speed(data: str, workers: int) -> Result:
    """Samples a second from a cold start, in turns. Each figure is the median of its turns."""
    make_rows, kind, work, collate, size = DATA[data]
    with tempfile.TemporaryDirectory() as folder:
        sources = {name: streamed(make_rows(name), Path(folder, name), kind, size) for name in SHARES}
        makers = loaders(sources, partial(work_on_batch, work, collate), workers)
        rates: dict[str, list[float]] = {name: [] for name in makers}
        for name in [*makers] * REPEATS:
            start, batches = time.perf_counter(), iter(makers[name]())
            assert sum(1 for _ in islice(batches, size // BS)) == size // BS
            rates[name].append(size / (time.perf_counter() - start))
            del batches
    found = {name: float(np.median(each)) for name, each in rates.items()}
    peers = {"interleave": found["interleave"], "nodes": found["nodes process" if workers else "nodes thread"]}
    peers |= {"threads": found["nodes thread"]} if workers else {}
    peers["unshuffled"] = max(rate for name, rate in found.items() if name.startswith("unshuffled"))
    return {"ours": found["ours"], **peers, **{f"over_{name}": found["ours"] / rate for name, rate in peers.items()}}


class Numbers(tud.IterableDataset[Any]):
    """Endless, and it knows where it is."""

    def __init__(self) -> None:
        self.done = 0

    def __iter__(self) -> Iterator[dict[str, int]]:
        for self.done in count(self.done + 1):  # noqa: B020
            yield {"number": self.done, "length": 1 + self.done * 37 % 500}

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def numbers_in(shards: list[int]) -> Iterator[dict[str, int]]:
    return ({"number": i, "length": 1 + i * 37 % 500} for shard in shards for i in range(shard, shard + 10_000))


def hugging_faces_numbers() -> Any:
    import datasets

    return datasets.IterableDataset.from_generator(numbers_in, gen_kwargs={"shards": list(range(0, 10**7, 10_000))})


SOURCES: dict[str, Callable[[], Any]] = {
    "with a state_dict": Numbers,
    "Hugging Face": hugging_faces_numbers,
    "a generator, with none": lambda: lambda: iter(Numbers()),
}


def long_loader(make_source: Callable[[], Any]) -> PlanLoader:
    stream = Stream({name: make_source() for name in SHARES}, shares=SHARES, window=WINDOW)
    return PlanLoader(stream, 250, BatchByLength("length"), seed=0, collate_fn=len)


def reached(loader: PlanLoader) -> Iterator[int]:
    """The samples so far, after each batch. It reports made-up losses."""
    done = 0
    for idx, size in loader:
        loader.loss(idx, torch.ones(size))
        yield (done := done + size)


def memory(most: int) -> Result:
    """A fresh process's resident memory, at a tenth of the samples and at all."""
    held = []
    for done in reached(long_loader(Numbers)):
        if done in (most // 10, most):
            ctypes.CDLL(None).malloc_trim(0)  # Hand back what is free
            held += [process_bytes("VmRSS") / 2**20, process_bytes("VmHWM") / 2**20]
        if done == most:
            break
    return dict(zip(("early", "early_peak", "late", "late_peak"), held)) | {"ratio": held[2] / held[0]}


def resume(source: str, early: int = 105_000, late: int = 10_005_000) -> Result:
    """From making the loader to its first batch, in the middle of a window."""
    make_source = SOURCES[source]
    loader, states = long_loader(make_source), []
    for done in reached(loader):
        states += [loader.state_dict()] if done in (early, late) else []
        if done == late:
            break

    def seconds(state: dict[str, Any]) -> float:
        start = time.perf_counter()
        (again := long_loader(make_source)).load_state_dict(state)
        next(iter(again))
        return time.perf_counter() - start

    first, second = np.median([[seconds(state) for state in states] for _ in range(REPEATS)], 0)
    return {"early": first, "late": second, "ratio": second / first}


def lengths_of(rows: list[dict[str, Any]]) -> torch.Tensor:
    return torch.tensor([len(row["input_ids"]) for row in rows])


def padding(method: str) -> Result:
    """The tokens of the padded batches over the real ones, for an epoch of 8,000 samples."""
    policies = {"mixed": [], "BatchByLength": [BatchByLength(lambda row: len(row["input_ids"]))]}
    policies["BatchByLength, max_tokens"] = [BatchByLength(lambda row: len(row["input_ids"]), max_tokens=4096)]
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: [{"text": text} for text in texts(name)] for name in SHARES}
        sources = {
            name: streamed(own, Path(folder, name), "json", len(own)).map(tokenized) for name, own in rows.items()
        }
        result: Result = {}
        for window in 1000, WINDOW:
            stream = Stream(sources, shares={name: len(own) for name, own in rows.items()}, length=8000, window=window)
            loader = PlanLoader(stream, BS, policies[method], seed=0, collate_fn=lengths_of)
            batches = [(loader.weights(idx) > 0, lengths) for idx, lengths in loader]
            real = sum(int(lengths[is_real].sum()) for is_real, lengths in batches)
            result[f"window_{window}"] = sum(len(lengths) * int(lengths.max()) for _, lengths in batches) / real
    return result


def runs(quick: bool) -> Iterator[Run]:
    if quick:  # Quick runs download nothing
        return
    for method in "mixed", "BatchByLength", "BatchByLength, max_tokens":
        yield {"task": "padding", "method": method}, partial(padding, method)
    yield {"task": "memory", "samples": 10**7}, partial(in_new_process, memory, 10**7)
    for source in SOURCES:
        yield {"task": "resume", "source": source}, partial(resume, source)
    for data in DATA:
        for workers in 0, 2:
            yield {"task": "speed", "data": data, "workers": workers}, partial(speed, data, workers)
