"""Seeded properties of shares, strata and whole groups, against slow and obvious oracles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastai_dynsample.core.arrange import Layout, spread_by_batch
from fastai_dynsample.core.draws import advance_turns, go_round
from fastai_dynsample.core.groups import Members, group_visits, line_up, pack_groups
from fastai_dynsample.core.labels import as_keys
from fastai_dynsample.core.quotas import balanced_sizes, counted_sizes, round_shares, shared_sizes

rngs = st.integers(0, 2**32).map(np.random.default_rng)
some_sizes = st.lists(st.integers(1, 30), min_size=1, max_size=12).map(np.array)
modes = st.sampled_from(["under", "over", "both"])


@given(some_sizes, st.integers(0, 200), st.booleans(), rngs)
def test_shares_are_rounded_up_or_down_to_the_total(shares, total, by_lot, rng):
    counts, exact = round_shares(shares, total, rng, by_lot), shares * total / shares.sum()
    assert counts.sum() == total and (abs(counts - exact) < 1).all()
    assert not by_lot or (abs(np.cumsum(counts - exact)) < 1).all()


def test_a_share_of_under_one_draw_comes_as_often_as_it_should():
    shares, rng = np.array([9.7, 0.25, 0.05]), np.random.default_rng(0)
    np.testing.assert_allclose(np.mean([round_shares(shares, 10, rng) for _ in range(4000)], 0), shares, atol=0.02)


@given(st.lists(some_sizes, min_size=1, max_size=4), modes, st.sampled_from([1, 1.5, 4]), rngs)
def test_a_stratum_gets_the_sizes_that_it_would_get_alone(parts, mode, ratio, rng):
    sizes, strata = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    shares = rng.uniform(0.1, 1, len(sizes))
    for rule in (
        lambda at: balanced_sizes(sizes[at], mode, ratio, strata[at]),
        lambda at: shared_sizes(sizes[at], shares[at], mode, strata[at]),
        lambda at: counted_sizes(sizes[at], None, mode, strata[at]),
    ):
        alone = np.concatenate([rule(strata == stratum) for stratum in range(len(parts))])
        np.testing.assert_allclose(rule(slice(None)), alone)


@given(some_sizes, modes, rngs)
def test_shared_sizes(sizes, mode, rng):
    shares = rng.uniform(0.1, 1, len(sizes))
    goal = shared_sizes(sizes, shares, mode, np.zeros(len(sizes), int))
    np.testing.assert_allclose(goal / goal.sum(), shares / shares.sum())
    limit = {"under": (goal / sizes).max(), "over": (goal / sizes).min(), "both": goal.sum() / sizes.sum()}
    assert limit[mode] == pytest.approx(1)


@given(some_sizes, st.integers(1, 16), st.integers(1, 3), rngs)
def test_every_full_batch_has_each_share(quotas, bs, world, rng):
    codes = np.repeat(np.arange(len(quotas)), quotas)
    drawn = spread_by_batch(np.arange(len(codes)), quotas, Layout(bs, world=world), rng)
    for c in range(len(quotas)):
        assert drawn[codes[drawn] == c].tolist() == np.flatnonzero(codes == c).tolist()
    for batch in drawn[: len(drawn) - len(drawn) % (bs * world)].reshape(-1, bs):
        assert (abs(np.bincount(codes[batch], minlength=len(quotas)) - bs * quotas / quotas.sum()) < 1 + 1e-9).all()


@given(st.integers(1, 30), st.booleans(), rngs)
def test_going_round_gives_all_a_turn_before_any_has_another(n, shuffle, rng):
    pool, turns, history = np.arange(n), np.zeros(n, np.uint8), []
    for total in rng.integers(1, 4 * n, 6):
        drawn = go_round(total, pool, turns, rng if shuffle else None)
        assert len(drawn) == total
        turns, history = advance_turns(turns, drawn, pool, None), history + drawn.tolist()
    rounds = [history[start : start + n] for start in range(0, len(history), n)]
    assert all(len(set(one)) == len(one) for one in rounds)


@given(some_sizes, rngs)
def test_each_class_of_groups_meets_its_quota_to_within_a_group(sizes, rng):
    hits, classes = rng.integers(0, 3 * sizes), rng.integers(0, 3, len(sizes))
    visits = group_visits(hits, sizes, classes, rng)
    assert (abs(visits - hits / sizes) < 1).all() and visits.any() == hits.any()
    for c in set(classes):
        assert abs((visits * sizes - hits)[classes == c].sum()) < sizes[classes == c].max()
    order = line_up(visits, classes, rng)
    assert np.bincount(order, minlength=len(sizes)).tolist() == visits.tolist() and (np.diff(classes[order]) >= 0).all()


def test_a_group_trains_about_as_often_as_its_samples_were_drawn():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 12, 60)
    hits, classes = rng.integers(0, 2 * sizes), np.arange(60) % 2
    visits = np.mean([group_visits(hits, sizes, classes, rng) for _ in range(3000)], 0)
    np.testing.assert_allclose(visits, hits / sizes, atol=0.05)


@given(some_sizes, st.integers(0, 40), rngs)
def test_packing_takes_groups_while_they_fit(sizes, spare, rng):
    codes, bs = rng.permutation(np.repeat(np.arange(len(sizes)), sizes)), sizes.max() + spare
    pool = np.arange(len(codes))
    groups, order, expected = as_keys("groups", codes, pool), rng.integers(0, len(sizes), 20), [[]]
    for group in order:
        members = np.flatnonzero(groups.codes == group).tolist()
        if len(expected[-1]) + len(members) > bs:
            expected.append([])
        expected[-1] += members
    plan = pack_groups(Members.of(groups, pool), order, bs)
    assert [plan.idx[start : start + count].tolist() for start, count in zip(plan.starts, plan.counts)] == expected
