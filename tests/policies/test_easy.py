import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fit

from fastai_dynsample import PlanSampler, PruneSamples, SkipEasy


@pytest.mark.parametrize("epochs", [1, 2, 30])
@pytest.mark.parametrize("budget", [0.5, 1 / 3, 0.9])
@pytest.mark.parametrize("drop_last", [False, True])
def test_budget_and_longest_wait_in_a_real_fit(epochs, budget, drop_last):
    spy = fit(SkipEasy(budget), epochs, n=100, bs=16, drop_last=drop_last)
    rows = [spy.rows(e) for e in range(epochs)]
    assert abs(sum(map(len, rows)) - budget * epochs * (96 if drop_last else 100)) <= (8 if drop_last else 1)
    assert longest_wait(rows, 100) <= math.ceil(8 / budget)


def longest_wait(epochs, n):
    last, longest = np.full(n, -1), 0
    for e, rows in enumerate(epochs):
        longest = max(longest, (e - last).max())
        last[rows] = e
    return longest


def simulate(policies, losses, epochs, n=200, **kwargs):
    sampler, result = PlanSampler(n, 10, policies, n_epoch=epochs, seed=0, **kwargs), []
    for epoch in range(epochs):
        rows, weights, loss = [], [], losses(epoch)
        for idx in sampler:
            rows += idx
            weights += sampler.weights(idx).tolist()
            sampler.update(idx, loss[idx])
        result.append((np.array(rows), np.array(weights)))
    return result


@settings(max_examples=25)
@given(st.floats(0.15, 1), st.floats(0, 0.9), st.integers(0, 99), st.booleans(), st.booleans())
def test_the_wait_is_bounded_whatever_the_losses(budget, hard, seed, drifting, drop_last):
    def losses(epoch):
        rng = np.random.default_rng([seed, epoch * drifting])
        return np.where(rng.random(200) < hard, rng.exponential(100, 200), 0)

    limit = math.ceil(8 / budget)
    epochs = simulate(SkipEasy(budget), losses, 3 * limit, drop_last=drop_last)
    assert longest_wait([rows for rows, _ in epochs], 200) <= limit


LOSSES = np.where(np.arange(200) < 40, 2.0, 0.01)


def test_it_favours_the_hard_and_partly_corrects_for_it():
    rows, weights = map(np.concatenate, zip(*simulate(SkipEasy(), lambda e: LOSSES, 20)[4:]))
    assert 0.2 < weights[rows < 40].sum() / weights.sum() < 0.5 < (rows < 40).mean()
    assert weights.mean() == pytest.approx(1) and weights.max() < 6


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**10])
def test_the_scale_of_the_loss_is_irrelevant(scale):
    losses = np.random.default_rng(0).exponential(size=200)
    a, b = (simulate(SkipEasy(), lambda e, s=s: s * losses, 5) for s in (1, scale))
    assert all(np.array_equal(x[0], y[0]) for x, y in zip(a, b))


def test_negative_losses_are_ranked_too():
    rows = simulate(SkipEasy(), lambda e: LOSSES - 5, 6)[-1][0]
    assert (rows < 40).mean() > 0.5


def test_the_budget_is_of_its_window_and_of_what_selection_leaves():
    prune = PruneSamples()
    prune.drop(range(80))
    assert [len(rows) for rows, _ in simulate([SkipEasy(0.25, start=0.5), prune], lambda e: LOSSES, 4)] == [
        120,
        120,
        30,
        30,
    ]


@pytest.mark.parametrize("budget", [0, 1.5, "half", float("nan")])
def test_bad_budgets(budget):
    with pytest.raises(ValueError, match="`budget`"):
        SkipEasy(budget)
