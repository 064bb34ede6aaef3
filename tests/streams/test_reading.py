"""Each sample comes once, from any source, and a source that fails is named."""

import multiprocessing
import pickle
import random
import weakref
from itertools import count, islice

import numpy as np
import pandas as pd
import pytest
import torch
from streamed import (
    ByWorker,
    Plain,
    SeededByWorker,
    ShufflesThenSlices,
    Stateful,
    Unrepeatable,
    X,
    Y,
    epoch_of,
    flat,
    hugging_face,
    loader_of,
    number,
    rows,
    web_dataset,
)
from torch.utils import data as tud

import fastai_dynsample as dyn
from fastai_dynsample import Stream

N = 203
SOURCES = {
    "plain": lambda: Plain(0, N),
    "by worker": lambda: ByWorker(0, N),
    "seeded by worker": lambda: SeededByWorker(0, N),
    "shuffles, then slices": lambda: ShufflesThenSlices(0, N),
    "unrepeatable": lambda: Unrepeatable(0, N),
    "stateful": lambda: Stateful(0, N),
    "function": lambda: lambda: iter(rows(0, N)),
    "list": lambda: rows(0, N),
    "generator": lambda: iter(rows(0, N)),
    "Hugging Face": lambda: hugging_face(0, N, 3).shuffle(seed=0, buffer_size=20),
    "Hugging Face, one shard": lambda: hugging_face(0, N, 1),
    "WebDataset": lambda: web_dataset(0, 10, 150, N).shuffle(30),
    "WebDataset, one shard": lambda: web_dataset(0, N),
}


@pytest.mark.parametrize("name", SOURCES)
def test_workers_give_each_sample_once_in_each_epoch(name):
    loader = loader_of(Stream(SOURCES[name](), window=50), num_workers=2)
    first, second = epoch_of(loader), epoch_of(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(N)) and first != second
    assert list(map(len, first)) == [8] * 25 + [3]
    assert loader.stats.by_epoch().to_dict("list") == {"samples": [N, N], "restarts": [0, 1]}


def test_a_source_that_splits_itself_is_read_by_all_workers():
    def source():
        return ((*item, multiprocessing.current_process().pid) for item in ByWorker(0, N))

    readers = {int(pid) for _, _, _, pids in loader_of(Stream(source), num_workers=2) for pid in pids}
    assert len(readers) == 2 and multiprocessing.current_process().pid not in readers


def test_a_worker_init_fn_that_splits_the_dataset_loses_nothing():
    def split(worker):
        info = tud.get_worker_info()
        info.dataset.numbers = info.dataset.numbers[worker :: info.num_workers]

    assert sorted(flat(epoch_of(loader_of(Stream(Plain(0, N)), num_workers=2, worker_init_fn=split)))) == list(range(N))


@pytest.mark.parametrize("where", ["stream", "loader"])
def test_with_no_shuffle_the_order_is_the_sources(where):
    stream = Stream(Plain(0, N), window=20, shuffle=where != "stream")
    assert flat(epoch_of(loader_of(stream, shuffle=where != "loader"))) == list(range(N))


def test_epochs_with_a_length_go_on_through_the_source():
    loader = loader_of(Stream(Plain(0, N), length=70, window=32), n_epoch=3)
    assert len(loader) == 9
    epochs = [sorted(flat(epoch_of(loader))) for _ in range(3)]
    assert epochs == [list(range(70)), list(range(70, 140)), [*range(7), *range(140, N)]]


@pytest.mark.parametrize("fixed_shape", [False, True])
def test_drop_last_drops_only_at_the_epochs_end(fixed_shape):
    loader = loader_of(Stream(Plain(0, 67), length=67, window=32), drop_last=True, fixed_shape=fixed_shape)
    assert len(loader) == 8 and list(map(len, epoch_of(loader))) == [8] * 8


@pytest.mark.parametrize("length, policies", [(None, []), (N, [dyn.BalanceClasses()])])
def test_a_length_that_is_not_known_is_not_given(length, policies):
    with pytest.raises(TypeError, match="known only with a `length`"):
        len(loader_of(Stream(Plain(0, N), length=length), policies))
    with pytest.raises(TypeError, match="no length"):
        len(Stream(Plain(0, N)))


def test_a_look_costs_nothing_and_an_epoch_that_is_left_early_loses_nothing():
    whole = epoch_of(loader_of(Stream(Plain(0, N), window=64)))
    loader = loader_of(Stream(iter(rows(0, N)), window=64))
    next(iter(loader))
    head = epoch_of(loader, 11)
    rest = epoch_of(loader)
    assert head == whole[:11] and sorted(flat(head + rest)) == list(range(N))
    assert loader.stats.by_epoch().samples.tolist() == [88, N - 88]


def test_reading_leaves_the_global_generators_alone_and_does_not_depend_on_them():
    def batches(draws):
        for _, x, _ in loader_of(Stream(Stateful(0, 40), window=16)):
            yield x.tolist(), torch.rand(draws)

    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    (first, drawn), second = zip(*batches(1)), [x for x, _ in batches(3)]
    assert list(first) == second and random.random() == random.Random(0).random()
    assert torch.equal(torch.cat(drawn), torch.rand(5, generator=torch.Generator().manual_seed(0)))


def test_without_a_key_old_samples_are_let_go():
    alive = weakref.WeakSet()

    def source():
        for i in count():
            alive.add(x := X[i % 100].clone())
            yield x, Y[i % 100]

    loader = loader_of(Stream({"a": source, "b": source}, window=64), dyn.BalanceClasses("over"))
    most = 0
    for idx, x, _ in islice(loader, 300):
        loader.update(idx, x[:, 1])
        most = max(most, len(alive))
    assert 64 <= most <= 3 * 64 and len(loader._run._live) <= 2 and len(loader._run._folded) == 1
    assert all(len(marks) < 20 for tap in loader._run._rounds.mixer.taps for marks in tap.marks)


def test_a_plain_pass_mixes_and_goes_on_from_epoch_to_epoch():
    stream = Stream({"a": Plain(0, 100), "b": Plain(100, 400)}, shares={"a": 1, "b": 3}, length=200)
    next(iter(stream))
    first, second = (sorted(map(number, islice(stream, 200))) for _ in range(2))
    assert first == [*range(50), *range(100, 250)] and second == [*range(50, 100), *range(250, 400)]
    assert sorted(map(number, pickle.loads(pickle.dumps(stream)))) == first
    with pytest.raises(RuntimeError, match="would read the whole Stream"):
        next(iter(tud.DataLoader(stream, num_workers=1)))


def raises_later():
    yield from rows(0, 100)
    raise OSError("the disk is gone")


def one_generator():
    generator = iter(rows(0, 30))
    return lambda: generator


@pytest.mark.parametrize("source, workers, message", [
    (lambda: raises_later, 0, "'web' failed with OSError: the disk is gone"),
    (lambda: raises_later, 2, "(?s)'web' failed with OSError: the disk is gone.*raises_later"),
    (list, 0, "'web' is empty"),
    (one_generator, 0, "'web' ran out, and gave nothing when it started again"),
    (lambda: iter(rows(0, 1500)), 0, "'web' failed .* cannot start again"),
    (lambda: lambda: None, 0, "'web' failed with TypeError"),
])  # fmt: skip
def test_a_source_that_fails_is_named(source, workers, message):
    loader = loader_of(Stream({"books": Plain(0, 2000), "web": source()}, window=64), bs=32, num_workers=workers)
    with pytest.raises((RuntimeError, ValueError), match=message):
        list(loader)


def test_a_source_that_is_kept_for_the_end_fails_at_the_start():
    stream = Stream({"a": Plain(0, N), "b": []}, length=N, shares=lambda p: {"a": 1, "b": int(p > 0.9)})
    with pytest.raises(ValueError, match="'b' is empty"):
        next(iter(loader_of(stream, n_epoch=9)))


def test_a_window_too_large_for_memory_is_refused_after_a_few_samples():
    made = []

    def source():
        while True:
            made.append(1)
            yield torch.empty(1 << 20), 0

    with pytest.raises(MemoryError, match="Give Stream a `window` of at most"):
        next(iter(loader_of(Stream(source, window=10**8))))
    assert len(made) <= 8


@pytest.mark.parametrize("make, message", [
    (lambda: Stream("data.jsonl"), "iterable of samples"),
    (lambda: Stream(pd.DataFrame({"a": [1]})), "DataFrame"),
    (lambda: Stream({}), "at least one"),
    (lambda: Stream([1], shares={"a": 1}), "as a dict"),
    (lambda: Stream({"a": [1], "b": [1]}, shares={"a": 1}), "each of the sources 'a', 'b'"),
    (lambda: Stream({"a": [1]}, shares={"a": 0}), "more than 0"),
    (lambda: Stream({"a": [1]}, shares=lambda p: {"a": 0.5 - p}), r"shares\(0.5\)"),
    (lambda: Stream([1], length=0), "`length`"),
    (lambda: Stream([1], key=0), "`key`"),
    (lambda: loader_of(Stream([1], window=4)), "does not hold a batch"),
    (lambda: loader_of(Stream([1]), rank=0, world_size=2), "`gather`"),
    (lambda: dyn.PlanSampler(Stream([1], length=1), 8), "A Stream trains under"),
    (lambda: dyn.PlanLoader(Plain(0, 9), 8), "wrap it in `Stream`"),
    (lambda: list(loader_of(Stream(hugging_face(0, 9), key="uid"))), "the columns .'id', 'x', 'y'."),
    (lambda: list(loader_of(Stream(Plain(0, 9), key=lambda item: None))), "`key` must give"),
    (lambda: list(loader_of(Stream({"a": [1]}, shares=lambda p: {"a": 1}))), "`shares` follows the fit's progress"),
    (lambda: list(loader_of(Stream({"a": [{"text": "hi"}]}, tokens="text"))), "`tokens` must give"),
])  # fmt: skip
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make()


class Wrapper(tud.IterableDataset):
    def __init__(self):
        self.inner = Stateful(0, N)

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_reading_leaves_the_users_source_at_its_start():
    next(iter(loader_of(Stream(source := Wrapper(), window=32))))
    assert sorted(flat(epoch_of(loader_of(Stream(source))))) == list(range(N))


def test_a_plain_pass_without_gradients_is_the_same_each_time():
    stream = Stream(Plain(0, N), length=20)
    with torch.no_grad():
        assert sorted(map(number, stream)) == sorted(map(number, stream)) == list(range(20))
