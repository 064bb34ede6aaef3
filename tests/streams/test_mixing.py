"""Shares hold in every few batches, and the log shows each source."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streamed import Plain, epoch_of, flat, loader_of, new_model, number, steps_of

from fastai_dynsample import Stream


def sources(*sizes):
    """A sample's source is its number over 1000."""
    return {name: Plain(1000 * at, 1000 * at + size) for at, (name, size) in enumerate(zip("abcd", sizes))}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 20)), min_size=2, max_size=4), st.integers(8, 150))
def test_every_stretch_has_its_shares_and_no_source_repeats_before_it_has_run_out(parts, window):
    sizes, shares = np.array(parts).T
    stream = Stream(sources(*sizes), shares=dict(zip("abcd", shares.tolist())), length=300, window=window)
    numbers = np.array(flat(epoch_of(loader := loader_of(stream))))
    assert len(numbers) == 300
    for at, (size, share) in enumerate(zip(sizes, shares / shares.sum())):
        ahead = np.cumsum(numbers // 1000 == at) - share * np.arange(1, 301)
        assert np.abs(ahead).max() < 3
        own = numbers[numbers // 1000 == at]
        assert all(len(set(lap)) == len(lap) for lap in np.split(own, range(size, len(own), size)))
        assert loader.stats.by_epoch()[f"restarts/{'abcd'[at]}"].item() == max(len(own) - 1, 0) // size


def test_with_no_length_an_epoch_ends_when_every_source_has_run_out():
    loader = loader_of(Stream(sources(30, 100), window=48))
    for restarts in [3, 0], [6, 1]:
        numbers = np.array(flat(epoch_of(loader)))
        assert sorted(numbers[numbers >= 1000]) == list(range(1000, 1100)) and len(numbers) == 200
        assert loader.stats.by_epoch()[["restarts/a", "restarts/b"]].iloc[-1].tolist() == restarts


def tokens(item):
    return [0] * (1 + number(item) % 7) * (1 if number(item) < 1000 else 6)


def test_shares_may_count_tokens():
    stream = Stream(sources(900, 900), shares={"a": 0.4, "b": 0.6}, tokens=tokens, length=800, window=200)
    numbers = np.array(flat(epoch_of(loader_of(stream))))
    counts = (1 + numbers % 7) * np.where(numbers < 1000, 1, 6)
    assert len(numbers) == 800 and np.abs(np.cumsum(counts * ((numbers >= 1000) - 0.6))).max() < 42


def test_good_data_can_be_saved_for_the_end():
    stream = Stream(sources(900, 900), shares=lambda p: {"a": int(p < 0.8), "b": int(p >= 0.8)}, length=400)
    loader = loader_of(stream, n_epoch=2)
    assert (np.array(flat(epoch_of(loader) + epoch_of(loader))) // 1000).tolist() == [0] * 640 + [1] * 160


def test_shares_follow_a_ramp_inside_one_window():
    stream = Stream(sources(900, 900), shares=lambda p: {"a": 1 - p, "b": p}, length=1600)
    is_b = np.array(flat(epoch_of(loader_of(stream, n_epoch=1)))) >= 1000
    assert is_b.reshape(10, -1).mean(1) == pytest.approx(np.arange(0.05, 1, 0.1), abs=0.02)


def test_each_sources_loss_is_logged():
    loader = loader_of(Stream(sources(50, 200), length=150, window=40))
    steps = list(steps_of(loader, new_model(), 2))
    for epoch, (at, name) in [(0, (0, "a")), (1, (0, "a")), (1, (1, "b"))]:
        own = [loss for e, _, xs, _, losses in steps if e == epoch for x, loss in zip(xs, losses) if x[0] // 1000 == at]
        assert loader.stats.by_epoch()[f"loss/{name}"][epoch] == pytest.approx(np.mean(own), 1e-5)
