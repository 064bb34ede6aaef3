"""Seeded properties of the maths, against slow and obvious oracles."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, rankdata

from fastai_dynsample.core.arrange import Layout, cut, cut_bins, spread
from fastai_dynsample.core.draws import advance_turns, cycle_classes, draw_by_claim, draw_by_rate, fill, take_turns
from fastai_dynsample.core.order import rank_share, sort_by
from fastai_dynsample.core.plan import deal
from fastai_dynsample.core.quotas import apportion, balanced_sizes

rngs = st.integers(0, 2**32).map(np.random.default_rng)
class_sizes = st.lists(st.integers(1, 30), min_size=1, max_size=7).map(np.array)


def shuffled_codes(sizes, rng):
    return rng.permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))


@given(st.lists(st.tuples(st.integers(0, 2**50), st.integers(0, 2**30)), max_size=30), st.integers(0, 50), rngs)
def test_sort_by(pairs, shift, rng):
    pairs = [(key >> shift, value) for key, value in pairs]
    keys, values = np.array(pairs, np.int64).reshape(-1, 2).T
    assert sort_by(keys, values).tolist() == [value for _, value in sorted(pairs)]
    assert sorted(zip(np.sort(keys).tolist(), sort_by(keys, values, rng).tolist())) == sorted(pairs)


def test_shuffles_are_uniform():
    rng = np.random.default_rng(0)
    counts = Counter(tuple(sort_by(None, np.arange(4), rng)) for _ in range(4800))
    assert len(counts) == 24 and chisquare(list(counts.values())).pvalue > 0.001


@given(st.lists(st.floats(-10, 10, width=32) | st.sampled_from([0.0, -0.0, 1.0]), min_size=1))
def test_rank_share(values):
    np.testing.assert_allclose(rank_share(np.array(values)), rankdata(values, "max") / len(values), rtol=1e-6)


@given(st.lists(st.floats(0, 5) | st.sampled_from([0.0, 1.0, 2.0]), min_size=1).map(np.array), rngs)
def test_a_draw_is_the_floor_or_ceiling_of_its_rate(rate, rng):
    counts = np.bincount(draw_by_rate(rate, np.arange(len(rate)), None, rng), minlength=len(rate))
    assert (np.floor(rate) <= counts).all() and (counts <= np.ceil(rate)).all()
    assert abs(counts.sum() - rate.sum()) < 1


def test_draws_are_unbiased_and_blind_to_dataset_order():
    rate, rng = np.array([0.5, 0.5, 0.5, 0.5, 0.05, 1.95]), np.random.default_rng(0)
    counts = np.array([np.bincount(draw_by_rate(rate, np.arange(6), None, rng), minlength=6) for _ in range(4000)])
    np.testing.assert_allclose(counts.mean(0), rate, atol=0.03)
    assert (counts[:, 0] & counts[:, 1]).mean() == pytest.approx((counts[:, 0] & counts[:, 2]).mean(), abs=0.03)


@given(class_sizes, rngs)
def test_capped_rates_meet_each_quota_exactly(sizes, rng):
    codes, caps = shuffled_codes(sizes, rng), rng.integers(1, 4, len(sizes))
    quotas, scores, pool = (
        rng.integers(0, sizes * caps + 1),
        np.exp(rng.normal(0, 4, sizes.sum())),
        np.arange(sizes.sum()),
    )
    rate = fill(scores, quotas, codes, caps)
    for c in range(len(sizes)):
        ratio = (rate / scores)[(codes == c) & (rate < caps[c])]
        np.testing.assert_allclose(ratio, ratio[:1].repeat(len(ratio)))
    for drawn in (
        draw_by_rate(rate, pool, codes, rng),
        draw_by_claim(rate, rng.normal(size=len(pool)), pool, codes, quotas, rng),
    ):
        np.testing.assert_array_equal(np.bincount(codes[drawn], minlength=len(sizes)), quotas)
        assert (np.bincount(drawn, minlength=len(pool)) <= caps[codes]).all()
        assert (np.diff(codes[drawn]) >= 0).all()


def assert_rounds(sequence, size):
    for start in range(0, len(sequence), size):
        assert len(set(sequence[start : start + size])) == len(sequence[start : start + size])


@given(class_sizes, rngs, st.booleans())
def test_every_sample_has_a_turn_before_any_has_another(sizes, rng, shuffle):
    codes, pool, turns, history = (
        shuffled_codes(sizes, rng),
        np.arange(sizes.sum()),
        np.zeros(sizes.sum(), np.uint8),
        [],
    )
    for _ in range(6):
        quotas = rng.integers(0, 3 * sizes)
        drawn = take_turns(quotas, pool, codes, sizes, turns, rng if shuffle else None)
        np.testing.assert_array_equal(codes[drawn], np.repeat(np.arange(len(sizes)), quotas))
        turns = advance_turns(turns, drawn, pool, codes)
        history += drawn.tolist()
    for c, size in enumerate(sizes):
        assert_rounds([i for i in history if codes[i] == c], size)


@given(st.integers(1, 12), st.data(), rngs, st.booleans())
def test_class_cycles(n, data, rng, shuffle):
    width, done = data.draw(st.integers(1, n)), data.draw(st.integers(0, n - 1))
    batches = cycle_classes(np.arange(n) < done, width, data.draw(st.integers(1, 40)), rng if shuffle else None)
    assert all(len(set(batch)) == width for batch in batches)
    assert_rounds([*range(done), *batches.ravel()], n)


@given(class_sizes, st.floats(1, 8), st.sampled_from(["under", "over", "both"]), rngs)
def test_balanced_sizes(sizes, ratio, mode, rng):
    goal = balanced_sizes(sizes, mode, ratio)
    assert goal.max() <= ratio * goal.min() + 1e-6
    assert {
        "under": (goal <= sizes).all(),
        "over": (goal >= sizes).all(),
        "both": abs(goal.sum() - sizes.sum()) < 1e-6,
    }[mode]
    if sizes.max() <= ratio * sizes.min():
        np.testing.assert_allclose(goal, sizes)
    quotas = apportion(goal, round(goal.sum()), rng)
    assert quotas.sum() == round(goal.sum()) and (abs(quotas - goal) < 1).all()


@given(st.integers(1, 50), st.integers(1, 400), rngs)
def test_a_rare_class_is_spread_evenly(rare, common, rng):
    order = spread(np.arange(rare + common), np.array([rare, common]), 8, rng)
    assert order[order < rare].tolist() == list(range(rare))
    assert (abs(np.cumsum(order < rare) - np.arange(1, len(order) + 1) * rare / len(order)) <= 1).all()


@given(class_sizes, st.integers(2, 9), st.sampled_from(["keep", "drop", "pad"]), st.integers(1, 4), st.data())
def test_bins_across_ranks(sizes, bs, last, world, data):
    bins, min_bs = np.repeat(np.arange(len(sizes)), sizes), data.draw(st.integers(1, bs))
    plan = deal(cut_bins(np.arange(len(bins)), sizes, bs, last, min_bs), world)
    real, order = [], []
    for step in range(plan.steps):
        batches = [plan.batch(step, rank) for rank in range(world)]
        (width,), (step_bin,) = {len(rows) for rows, _ in batches}, {b for rows, _ in batches for b in bins[rows]}
        assert (min_bs if last != "pad" else bs) <= width <= bs
        assert plan.stretch(step) * sum(count for _, count in batches) == pytest.approx(width * world)
        real += [i for rows, count in batches for i in rows[:count]]
        order.append(step_bin)
    assert order == sorted(order) and real == sorted(set(real)) == plan.real_rows().tolist()
    assert len(real) == ((sizes // bs * bs).sum() if last == "drop" and sizes.max() >= bs else sizes.sum())


@given(st.integers(1, 200), st.integers(2, 9), st.booleans(), st.integers(1, 8))
def test_ranks_get_equal_shares(n, bs, drop_last, world):
    plan = deal(cut(np.arange(n), Layout(bs, drop_last=drop_last, world=world)), world)
    shares = plan.counts.reshape(-1, world).sum(0)
    assert np.ptp(shares) <= 1 and plan.widths.min() >= 2 and plan.widths.max() <= bs
    assert plan.real_rows().tolist() == list(
        range(n // (bs * world) * bs * world if drop_last and n >= bs * world else n)
    )
