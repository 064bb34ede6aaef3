import numpy as np
import pytest
from adapters import ADAPTERS, train
from support import N, fit, make_learner

from fastai_dynsample import (
    BalanceClasses,
    CycleClasses,
    EpochSize,
    PlanSampler,
    PruneSamples,
    SampleByLoss,
    SamplePolicy,
    SkipEasy,
)

SOURCE = np.where(np.arange(N) % 4 == 1, "web", "lab")  # 24 and 72


def assert_goes_round(stream, members):
    for start in range(0, len(stream), len(members)):
        turn = list(stream[start : start + len(members)])
        assert len(set(turn)) == len(turn) and set(turn) <= set(members)


@pytest.mark.parametrize("n, drop_last, size", [(40, False, 40), (45, True, 40), (5, True, 5), (230, False, 230)])
def test_every_sample_has_a_turn_before_any_repeats_and_over_fits(n, drop_last, size):
    policy, stream = EpochSize(n), []
    for _ in range(2):
        spy = fit(policy, 3, drop_last=drop_last)
        assert [len(spy.rows(e)) for e in range(3)] == [size] * 3
        stream += [i for e in range(3) for i in spy.rows(e)]
    assert_goes_round(stream, range(N))
    assert stream[:N] != stream[N : 2 * N]


def test_without_shuffling_it_goes_round_in_order():
    sampler = PlanSampler(10, 4, EpochSize(12), shuffle=False)
    assert [i for _ in range(4) for batch in sampler for i in batch] == list(np.arange(48) % 10)


def test_a_sample_that_comes_back_does_not_take_over_the_epoch():
    learn, policies = make_learner(), [EpochSize(40), prune := PruneSamples()]
    prune.drop(range(10))
    spy = fit(policies, 6, learn)
    assert_goes_round([i for e in range(6) for i in spy.rows(e)], range(10, N))
    prune.restore(range(10))
    assert len(set(fit(policies, 1, learn).rows(0))) == 40


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("n", [50, 1000])
def test_two_sources_mix_70_to_30_in_every_batch_and_each_goes_round(adapter, n):
    done = train(adapter, [BalanceClasses(labels=SOURCE, shares={"web": 0.7, "lab": 0.3}), EpochSize(n)], 3, bs=10)
    assert [[(SOURCE[batch] == "web").sum() for batch in epoch] for epoch in done.epochs] == [[7] * (n // 10)] * 3
    stream = np.concatenate([done.rows(e) for e in range(3)])
    for name in "web", "lab":
        assert_goes_round(stream[SOURCE[stream] == name], np.flatnonzero(name == SOURCE))


@pytest.mark.parametrize("others, counts", [
    (lambda: [BalanceClasses()], [400, 400, 400]),
    (lambda: [BalanceClasses(), SkipEasy(0.5)], [200, 200, 200]),
    (lambda: [BalanceClasses(shares={0: 1, 1: 2, 2: 3}), SampleByLoss(frac=0.25)], [50, 100, 150]),
    (lambda: [CycleClasses(3, 2)], [400, 400, 400]),
])  # fmt: skip
def test_shares_and_budgets_are_of_its_size(others, counts):
    labels = np.repeat([0, 1, 2], [60, 30, 10])
    spy = fit([EpochSize(1200), *others()], labels=labels, bs=100)
    assert [np.bincount(labels[spy.rows(e)]).tolist() for e in range(2)] == [counts] * 2


def test_a_class_too_small_for_one_draw_still_gets_its_share():
    labels = np.repeat([0, 1], [98, 2])
    sampler = PlanSampler(100, 10, [EpochSize(10), BalanceClasses(labels=labels, strength=0)], seed=0)
    assert 25 <= sum(labels[batch].sum() for _ in range(200) for batch in sampler) <= 55


@pytest.mark.parametrize("n", [0, -3, 0.5, "100", None])
def test_bad_sizes(n):
    with pytest.raises(ValueError, match="`n` must be a whole number"):
        EpochSize(n)


def test_a_size_without_turns_does_not_train_on_the_same_samples_each_epoch():
    class Half(SamplePolicy):
        def resize_epoch(self, size, ctx):
            return size // 2

    sampler = PlanSampler(12, 6, Half(), shuffle=False, seed=0)
    assert [i for _ in range(4) for batch in sampler for i in batch] == 2 * list(range(12))
