"""A resume gives the batches, weights and stats of an unbroken run."""

import copy
import io
import os
import pickle
import time
from itertools import islice

import pytest
import torch
from streamed import (
    ByWorker,
    Plain,
    Stateful,
    Unrepeatable,
    easy,
    epoch_of,
    flat,
    hugging_face,
    loader_of,
    new_model,
    number,
    pairs,
    steps_of,
    web_dataset,
)
from support import assert_same_stats

import fastai_dynsample as dyn
from fastai_dynsample import Stream


def mix(**options):
    sources = {"a": Stateful(0, 23), "b": ByWorker(100, 150)}
    return Stream(sources, shares=lambda p: {"a": 1 + (p > 0.4), "b": 2}, length=60, window=24, **options)


RUNS = {
    "no policy": lambda: (Stream(Plain(0, 50), window=16), []),
    "mixed bins": lambda: (mix(), [dyn.BatchByBin(lambda item: number(item) % 3)]),
    "balanced": lambda: (mix(tokens=lambda item: 1 + number(item) % 5), [dyn.BalanceClasses(), dyn.AdjustLogits()]),
    "keys": lambda: (mix(key=number), [dyn.SkipEasy(0.7), dyn.PruneSamples(easy, patience=2)]),
    "Hugging Face": lambda: (Stream(hugging_face(0, 50), window=16), []),
    "a shuffle buffer": lambda: (Stream(hugging_face(0, 50).shuffle(seed=0, buffer_size=9), window=16), []),
    "WebDataset": lambda: (Stream(web_dataset(0, 20, 50), window=16), []),
}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resumes(name, every, workers=(0, 0)):
    def make(workers):
        stream, policies = RUNS[name]()
        return loader_of(stream, policies, n_epoch=3, num_workers=workers)

    loader, model, steps, saved = make(workers[0]), new_model(), [], {}
    for step in steps_of(loader, model, 3):
        steps.append(step)
        if len(steps) % every == 0:
            saved[len(steps)] = through_a_file(loader.state_dict()), copy.deepcopy(model)
    assert len(saved) > 1
    for done, (state, model) in saved.items():
        (again := make(workers[1])).load_state_dict(state)
        assert list(steps_of(again, model, 3)) == steps[done:]
        assert again.stats.by_epoch().round(5).equals(loader.stats.by_epoch().round(5))
        if len(loader.stats):
            assert_same_stats(again.stats.to_df(), loader.stats.to_df())


@pytest.mark.parametrize("name, every", list(zip(RUNS, (1, 1, 2, 1, 3, 3, 3))))
def test_a_resume_is_exact_at_any_batch(name, every):
    check_resumes(name, every)


@pytest.mark.parametrize("name, workers", [("keys", (2, 2)), ("Hugging Face", (2, 0))])
def test_a_resume_is_exact_with_any_number_of_workers(name, workers):
    check_resumes(name, 5, workers)


def test_a_source_with_a_state_is_not_read_from_its_start():
    first = loader_of(Stream(Stateful(0, 2000), window=64))
    epoch_of_first = iter(first)
    head = [x[:, 0].long().tolist() for _, x, _ in islice(epoch_of_first, 203)]
    (again := loader_of(Stream(source := Stateful(0, 2000), window=64))).load_state_dict(first.state_dict())
    assert sorted(flat(head + epoch_of(again))) == list(range(2000)) and min(source.reads) > 1550


def test_a_copy_of_a_loader_goes_on_from_its_batch():
    loader, model = loader_of(Stream(Plain(0, 50), key=number, window=16), dyn.SkipEasy(), n_epoch=3), new_model()
    steps = steps_of(loader, model, 3)
    list(islice(steps, 9))
    twin = pickle.loads(pickle.dumps((loader, model)))
    assert list(steps_of(*twin, 3)) == list(steps)


@pytest.mark.parametrize("first, second, message", [
    (lambda: Stream(Unrepeatable(0, 99)), lambda: Stream(Unrepeatable(0, 99)), "gives other samples"),
    (lambda: Stream(Plain(0, 99)), lambda: Stream(Plain(1, 99)), "gives other samples"),
    (lambda: Stream(Plain(0, 99)), lambda: Stream(Plain(0, 99), window=16), "`window` 10000, not 16"),
    (lambda: Stream({"a": Plain(0, 99)}), lambda: Stream({"b": Plain(0, 99)}), r"of \['a'\] .* against .* \['b'\]"),
])  # fmt: skip
def test_a_resume_that_could_not_be_exact_is_refused(first, second, message):
    batches = iter(loader := loader_of(first()))
    list(islice(batches, 3))
    with pytest.raises(ValueError, match=message):
        (again := loader_of(second())).load_state_dict(loader.state_dict())
        next(iter(again))


def test_an_unrepeatable_source_resumes_at_its_end():
    epoch_of(loader := loader_of(Stream(Unrepeatable(0, 99), length=99)))
    (again := loader_of(Stream(Unrepeatable(0, 99), length=99))).load_state_dict(loader.state_dict())
    assert again.epoch == 1 and sorted(flat(epoch_of(again))) == list(range(99))


def test_the_state_can_be_saved_after_a_source_has_failed():
    def flaky():
        yield from Plain(0, 60)
        raise OSError

    loader, head = loader_of(Stream(flaky, window=16)), []
    with pytest.raises(RuntimeError, match="OSError"):
        for idx, x, _ in loader:
            head += x[:, 0].long().tolist()
            loader.update(idx)
    (again := loader_of(Stream(Plain(0, 99), window=16))).load_state_dict(loader.state_dict())
    assert len(head) > 30 and sorted(head + flat(epoch_of(again))) == list(range(99))


def test_a_load_that_fails_changes_nothing():
    def make(window):
        return loader_of(Stream(Plain(0, 90), key=number, window=window), dyn.SkipEasy(), n_epoch=2)

    list(islice(steps_of(other := make(32), new_model(), 2), 14))
    whole, steps = list(steps_of(make(16), new_model(), 2)), steps_of(loader := make(16), new_model(), 2)
    head = list(islice(steps, 7))
    with pytest.raises(ValueError, match="`window` 32"):
        loader.load_state_dict(other.state_dict())
    assert head + list(steps) == whole and loader.stats.by_epoch().samples.tolist() == [90, 45]


def test_webdatasets_own_shuffle_resumes_and_differs_from_lap_to_lap():
    def make():
        source = web_dataset(*range(0, 61, 5), shardshuffle=12, detshuffle=True, seed=1)
        return loader_of(Stream(source, window=16, shuffle=False), num_workers=2)

    first, steps = epoch_of(loader := make()), steps_of(loader, new_model(), 2)
    head = [int(x[0]) for step in islice(steps, 2) for x in step[2]]
    (again := make()).load_state_dict(loader.state_dict())
    rest = [int(x[0]) for step in steps for x in step[2]]
    assert flat(epoch_of(again)) == rest and head + rest != flat(first)


def test_workers_augment_a_batch_alike_after_a_resume():
    def augment(items):
        time.sleep(0.002)
        return *pairs(items), torch.rand(1).expand(len(items)), torch.full((len(items),), os.getpid())

    def make():
        return loader_of(Stream(Plain(0, 150)), collate_fn=augment, num_workers=1)

    batches = iter(loader := make())
    list(islice(batches, 9))
    (again := make()).load_state_dict(loader.state_dict())
    rest, resumed = list(batches), list(again)
    assert [batch[3][0].item() for batch in rest] == [batch[3][0].item() for batch in resumed]
    assert len({batch[3][0].item() for batch in rest}) == 10 and rest[0][4][0] != os.getpid()
