"""Policies that need no history plan each window, and nothing is lost at its edge."""

import numpy as np
import pytest
import torch
from streamed import Plain, X, Y, epoch_of, flat, hugging_face, loader_of, new_model, number, steps_of, trained

import fastai_dynsample as dyn
from fastai_dynsample import Stream

N = 603
SKEWED = (torch.arange(len(Y)) % 10 == 0).long() + 2 * (torch.arange(len(Y)) % 10 == 5)  # 80%, 10% and 10%


def length_of(item):
    return 1 + number(item) * 37 % 100


def test_bins_carry_over_what_fills_no_batch():
    batches = epoch_of(loader_of(Stream(Plain(0, N), window=100), dyn.BatchByBin(lambda item: number(item) % 3)))
    assert sorted(flat(batches)) == list(range(N)) and all(len({i % 3 for i in batch}) == 1 for batch in batches)
    assert len(batches) == 3 * 26 and all(len(batch) == 8 for batch in batches[:-9])


def test_bins_that_drop_their_last_batch_drop_it_only_at_the_end():
    policy = dyn.BatchByBin(lambda item: number(item) % 3, last="drop")
    assert list(map(len, epoch_of(loader_of(Stream(Plain(0, N), window=100), policy)))) == [8] * 75


def test_a_rare_bin_does_not_wait_for_ever():
    batches = epoch_of(loader_of(Stream(Plain(0, N), window=24), dyn.BatchByBin(lambda item: number(item) == 0)))
    assert sorted(flat(batches)) == list(range(N)) and batches.index([0]) < len(batches) / 2


def test_each_source_can_have_batches_of_its_own():
    stream = Stream({"a": Plain(0, 100), "b": Plain(100, 200)}, window=50)
    batches = epoch_of(loader_of(stream, dyn.BatchByBin("source", shuffle_bins=True)))
    assert sorted(flat(batches)) == list(range(200)) and all(np.ptp(np.array(batch) // 100) == 0 for batch in batches)


@pytest.mark.parametrize("max_tokens", [None, 400])
def test_batches_by_length_have_little_padding(max_tokens):
    batches = epoch_of(loader_of(Stream(Plain(0, N), window=250), dyn.BatchByLength(length_of, max_tokens=max_tokens)))
    lengths = [1 + np.array(batch) * 37 % 100 for batch in batches]
    padded = [len(own) * own.max() for own in lengths]
    assert sorted(flat(batches)) == list(range(N)) and sum(padded) < 1.15 * sum(map(sum, lengths))
    assert max(padded) <= max_tokens if max_tokens else sum(len(batch) < 8 for batch in batches) == 1


def test_classes_are_balanced_in_each_window():
    numbers = flat(epoch_of(loader_of(Stream(Plain(0, 600, SKEWED), window=120), dyn.BalanceClasses("over"))))
    assert set(numbers) == set(range(600))
    assert [np.bincount(part).tolist() for part in SKEWED[numbers].view(5, -1)] == [[96] * 3] * 5


def test_a_class_may_be_missing_from_a_later_window():
    policy = dyn.BalanceClasses(shares={0: 2, 1: 1, 2: 1})
    batches = epoch_of(loader_of(Stream(Plain(0, 244, SKEWED), window=120), policy))
    assert [SKEWED[batch].bincount().tolist() for batch in batches[:30]] == [[4, 2, 2]] * 30 and len(batches) == 31


def test_classes_are_cycled():
    batches = epoch_of(loader_of(Stream(Plain(0, 600, SKEWED), window=120), dyn.CycleClasses(2, 3)))
    assert len(batches) == 100 and all(sorted(SKEWED[b].bincount(minlength=3).tolist()) == [0, 3, 3] for b in batches)


@pytest.mark.parametrize("source, policy", [
    (lambda: hugging_face(0, 100).map(lambda row: {"w": row["id"] / 50}), lambda: dyn.WeightSamples("w")),
    (lambda: Plain(0, 100), lambda: dyn.WeightSamples(lambda item: number(item) / 50, of_item=True)),
])  # fmt: skip
def test_each_sample_has_its_weight(source, policy):
    loader = loader_of(Stream(source(), window=30), policy())
    found = [(loader.weights(idx), x[:, 0] / 50) for idx, x, _ in loader]
    assert len(found) == 13 and all(torch.allclose(*pair) for pair in found)


def test_logits_are_shifted_by_the_classes_shares_even_in_a_short_last_window():
    loader, zeros = loader_of(Stream(Plain(0, 404, SKEWED), window=200), dyn.AdjustLogits()), torch.zeros(1, 3)
    odds = torch.cat([loader.adjust(zeros).softmax(1) for _ in loader])
    assert len(odds) == 51 and torch.allclose(odds, torch.tensor([0.8, 0.1, 0.1]), atol=0.01)


def test_logits_undo_the_balancing():
    policies = [dyn.BalanceClasses(), dyn.AdjustLogits("natural")]
    loader = loader_of(Stream(Plain(0, 480, SKEWED), window=120), policies)
    odds = torch.cat([loader.adjust(torch.tensor([[0.8, 0.1, 0.1]]).log()).softmax(1) for _ in loader])
    assert torch.allclose(odds, torch.tensor(1 / 3), atol=1e-4)


def test_start_and_end_follow_the_steps_of_one_epoch():
    policy = dyn.WeightSamples(lambda item: 2, of_item=True, start=0.25, end=0.6)
    loader = loader_of(Stream(Plain(0, 800), length=800), policy, n_epoch=1)
    seen = [(loader.position, loader.weights(idx)[0].item()) for idx, *_ in loader]
    assert seen == [(step / 100, 2 if 25 <= step < 60 else 1) for step in range(100)]


def test_a_policy_of_your_own_plans_each_window_and_learns_once_an_epoch():
    class Odd(dyn.SamplePolicy):
        updates = 0

        def select(self, ctx):
            return ctx.values(number) % 2 == self.updates

        def update_state(self, ctx):
            self.updates += 1

    epochs = trained(loader_of(Stream(Plain(0, 100), window=16), policy := Odd()), 2)
    assert list(map(sorted, epochs)) == [list(range(0, 100, 2)), list(range(1, 100, 2))] and policy.updates == 2


def test_groups_losses_need_no_key():
    loader = loader_of(Stream(Plain(0, 100), window=16), dyn.TrackSamples(by=lambda item: number(item) // 60))
    losses = {x[0]: loss for *_, xs, _, own in steps_of(loader, new_model(), 1) for x, loss in zip(xs, own)}
    assert loader.stats.by_epoch()["loss/1"].item() == pytest.approx(np.mean([losses[i] for i in range(60, 100)]), 1e-5)


@pytest.mark.parametrize("policy, message", [
    (lambda: dyn.EpochSize(10), "`length` sets"),
    (lambda: dyn.KeepTogether(number), "would cut groups"),
    (lambda: dyn.WeightSamples(np.ones(40)), "a column name or a function"),
    (lambda: dyn.BatchByBin(sizes=[20, 20]), "pass `bins`"),
    (lambda: dyn.BalanceClasses(per_class=5), "`shares` or `ratio`"),
    (lambda: dyn.CycleClasses(2, 2, n_batches=3), "Leave out `n_batches`"),
    (lambda: dyn.BalanceClasses(labels=lambda item: number(item) // 50), "first window. Raise `window`"),
    (lambda: dyn.BatchByLength(), "needs `lengths`"),
    (lambda: dyn.BalanceClasses(start=0.5), "Give the Stream a `length`"),
])  # fmt: skip
def test_what_a_stream_cannot_do_is_refused_by_the_first_batch(policy, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(loader_of(Stream(list(zip(X[:99], Y)), window=40), policy(), n_epoch=1)))
