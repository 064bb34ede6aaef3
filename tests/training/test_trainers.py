"""What Lightning and the Hugging Face Trainer both owe to epochs that change in length."""

import shutil

import numpy as np
import pytest
import torch
from adapters import LR, TRAINERS, train
from support import ROOT, assert_same_stats, low_loss, stats_of, tensors
from torch.utils.data import TensorDataset
from trainers import CHANGING, SKEWED, falling

import fastai_dynsample as dyn
from benchmarks.trainer_overhead import overhead

pytestmark = pytest.mark.parametrize("adapter", TRAINERS)


def final_rate(fit):
    trainer = fit.seen.trainer
    return (getattr(trainer, "optimizer", None) or trainer.optimizers[0]).param_groups[0]["lr"]


def batches_of(fit):
    return [batch for epoch in fit.epochs for batch in epoch]


class Pause(dyn.SamplePolicy):
    def select(self, ctx):
        return np.full(ctx.n, ctx.epoch != 1)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", CHANGING)
def test_every_batch_trains_validation_follows_and_the_schedule_ends(adapter, name, accumulate):
    make, expected = CHANGING[name]
    fit = train(adapter, [policy := make()], data=SKEWED, validate=True, schedule=falling, accumulate=accumulate)
    lengths = list(map(len, fit.epochs))
    assert lengths == expected if expected else len(set(lengths)) > 1
    assert fit.lengths == [{length} for length in lengths] and fit.seen.validated == np.cumsum(lengths).tolist()
    assert policy.stats.epochs == 4 and policy.stats.seen.sum() == sum(map(len, batches_of(fit)))
    updates = [-(-length // accumulate) for length in lengths]
    done = [(epoch + step // accumulate / updates[epoch]) / 4 for epoch in range(4) for step in range(lengths[epoch])]
    usual = updates[0] if adapter == "Lightning" else -(-20 // accumulate)  # The schedule moves in whole steps of this
    np.testing.assert_allclose(1 - np.array(fit.seen.rates) / LR, done, atol=1.01 / (4 * usual))
    assert final_rate(fit) == pytest.approx(0) and min(fit.seen.rates) > 0


@pytest.mark.parametrize("name", ["grows", "shrinks", "begins short"])
@pytest.mark.parametrize("where", ["in the first", "at the end of the second", "late in the third", "in the last"])
def test_a_checkpoint_from_any_epoch_goes_on_at_the_next_batch(adapter, name, where):
    make, lengths = CHANGING[name]
    ends = np.cumsum(lengths)
    step = int({"first": 2, "second": ends[1], "third": ends[2] - 1, "last": ends[2] + 1}[where.split()[-1]])
    options = {"data": SKEWED, "schedule": falling, "validate": True}
    straight = train(adapter, [unbroken := make()], save_every=step, **options)
    rest = train(adapter, [resumed := make()], resume=step, **options)
    assert batches_of(rest) == batches_of(straight)[step:] and rest.seen.rates == straight.seen.rates[step:]
    assert [done for done in rest.seen.validated if done] == [end - step for end in ends if end > step]
    assert torch.equal(straight.parameters, rest.parameters)
    assert_same_stats(stats_of(unbroken), stats_of(resumed))


def test_the_checkpoint_of_a_finished_fit_gives_its_stats_and_trains_no_more(adapter):
    straight = train(adapter, [unbroken := CHANGING["shrinks"][0]()], data=SKEWED, save_every=50)
    rest = train(adapter, [resumed := CHANGING["shrinks"][0]()], data=SKEWED, resume=50)
    assert not rest.epochs and torch.equal(straight.parameters, rest.parameters)
    assert_same_stats(stats_of(unbroken), stats_of(resumed))


def test_our_part_of_a_stored_checkpoint_still_loads(adapter):
    """The fixtures are from step 42 of the first fit. Here one replaces our part of a checkpoint with another seed."""

    def fit(seed, **options):
        policies = [dyn.BalanceClasses("over", start=0.5, seed=seed), dyn.TrackSamples()]
        return batches_of(train(adapter, policies, data=SKEWED, **options)), policies[0].stats.seen.tolist()

    (straight, seen), _ = fit(0), fit(1, save_every=42)
    if adapter == "Trainer":
        shutil.copy(ROOT / "tests/fixtures/trainer_v1.npz", "saved/checkpoint-42/sampling.npz")
    else:
        checkpoint = torch.load("saved/checkpoint-42.ckpt")
        checkpoint["callbacks"]["Sampling"] = torch.load(ROOT / "tests/fixtures/lightning_v1.pt")
        torch.save(checkpoint, "saved/checkpoint-42.ckpt")
    with pytest.warns(dyn.SamplingWarning, match="samples that it had not reached"):  # BalanceClasses has changed
        rest, seen_by_the_end = fit(0, resume=42)
    assert list(map(len, rest)) == list(map(len, straight[42:])) and sum(seen_by_the_end) == sum(seen)
    assert min(seen_by_the_end) == min(seen) == 4  # 'over' trains every sample in every epoch


def test_a_checkpoint_of_other_data_is_refused(adapter):
    train(adapter, [dyn.SkipEasy()], 2, save_every=3)
    with pytest.raises(ValueError, match="other data|labels"):
        train(adapter, [dyn.SkipEasy()], 2, resume=3, data=TensorDataset(*tensors(seed=7)))


def test_max_steps_sets_the_length_and_the_schedule_and_a_longer_fit_goes_on(adapter):
    def fit(steps, **options):
        policies = [dyn.PruneSamples(low_loss, seed=0)]
        return train(adapter, policies, 50, data=SKEWED, flags={"max_steps": steps}, **options), policies[0]

    scheduled, _ = fit(45, schedule=falling)
    np.testing.assert_allclose(scheduled.seen.rates, LR * (1 - np.arange(45) / 45))
    (straight, unbroken), _, (rest, resumed) = fit(45), fit(23, save_every=23), fit(45, resume=23)
    assert len(straight.epochs) > 3 and batches_of(rest) == batches_of(straight)[23:]
    assert unbroken.stats.seen.sum() == sum(map(len, batches_of(straight)))
    assert_same_stats(stats_of(unbroken), stats_of(resumed))


def test_an_empty_epoch_is_passed_and_the_schedule_keeps_up(adapter, capsys):
    fit = train(adapter, [Pause()], schedule=falling, validate=True)
    assert list(map(len, fit.epochs)) == [12] * 3 and "Epoch 1 has no samples" in capsys.readouterr().out
    assert fit.seen.rates[12] == pytest.approx(LR / 2) and final_rate(fit) == pytest.approx(0)
    assert sorted(set(fit.seen.validated)) == [12, 24, 36]


def test_the_fit_ends_when_no_sample_is_left(adapter, capsys):
    fit = train(adapter, [prune := dyn.PruneSamples(lambda stats: stats.seen > 1)], 6)
    assert len(fit.epochs) == 2 and len(prune.pruned) == 96
    assert capsys.readouterr().out.count("No samples are left to train on in epoch 2") == 1


def test_a_second_fit_starts_from_what_the_first_has_learnt(adapter):
    fits = {}
    for name in adapter, "PlanLoader":
        first = train(name, policies := [dyn.SampleByLoss(seed=1)], 2)
        fits[name] = train(name, policies, 2, model=first.model)
        assert policies[0].stats.epochs == 4
    assert fits[adapter].epochs[1] == fits["PlanLoader"].epochs[1] != first.epochs[1]


def test_the_overhead_benchmark_runs_in_small(adapter):
    result = overhead(adapter, "small CNN", "TrackSamples", quick=True)
    assert result["ratio"] == pytest.approx(result["ours"] / result["stock"])
