"""Which samples a language model's batches hold: caps on tokens, packing, and the rows that TRL drops or shuffles."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from language_models import FIRST_ROW, HF, PACKED, PAIRS, SETUPS, Setup, by_hand, flat, samples, watched

import fastai_dynsample as dyn
from fastai_dynsample.core.filling import filled

MANY = 48
LENGTHS = np.array([len(prompt + answer) for prompt, answer, _ in samples(MANY)])
ANSWERS = np.array([len(answer) for _, answer, _ in samples(MANY)])
WEIGHTS = np.random.default_rng(0).permutation(np.linspace(0, 2, MANY))
JOINED = ["Trainer, padding-free", "SFT, padding-free", "SFT, packing", "SFT, packing in one row"]


def trained(setup, policies, **options):
    updates = watched(trainer := setup.trainer(policies, options.pop("data", None) or setup.dataset(MANY), **options))
    trainer.train()
    return trainer, updates, [batch for update in updates for batch in update]


def without(rows):
    (policy := dyn.PruneSamples()).drop(list(rows))
    return policy


@given(st.lists(st.integers(1, 30), min_size=1, max_size=200), st.integers(30, 200), st.sampled_from([None, 30, 64]))
def test_filled_batches_hold_each_sample_once_and_keep_to_their_limits(lengths, tokens, row):
    plan = filled(np.arange(len(lengths)), lengths := np.array(lengths), tokens, row)
    assert sorted(plan.idx) == list(range(len(lengths)))
    for step in range(plan.steps):
        own, rows, left = lengths[plan.batch(step)[0]], 0, 0
        for length in own:
            rows, left = (rows + 1, (row or tokens) - length) if length > left else (rows, left - length)
        assert 0 < own.sum() <= tokens and rows <= -(-tokens // (row or tokens))


@pytest.mark.parametrize("row", [None, 1024])
def test_they_are_nearly_full(row):
    lengths = np.random.default_rng(0).lognormal(4.7, 0.9, 5000).clip(5, 1024).astype(int)
    assert filled(np.arange(5000), lengths, 4096, row).steps < 1.03 * lengths.sum() / 4096


@pytest.mark.parametrize("name", JOINED)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_cap_counts_the_real_tokens_of_joined_samples_and_each_token_counts_the_same(name, accumulate):
    policies = [dyn.BatchByLength(max_tokens=48), dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()]
    trainer, updates, batches = trained(SETUPS[name], policies, gradient_accumulation_steps=accumulate)
    tokens = [LENGTHS[idx].sum() for idx, _ in batches]
    assert sorted(i for idx, _ in batches for i in idx) == list(range(MANY))
    assert max(tokens) <= 48 and len(batches) <= LENGTHS.sum() // 48 + 2
    assert name != "SFT, packing" or max(inputs["input_ids"].shape[1] for _, inputs in batches) <= 24
    parameters, losses = by_hand(SETUPS[name], updates, WEIGHTS, accumulate * ANSWERS.sum() / len(batches))
    torch.testing.assert_close(flat(trainer.model), parameters, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=2e-3)


@pytest.mark.parametrize("setup", [SETUPS["SFT"], PAIRS], ids=["SFT", "DPO"])
def test_padded_batches_keep_to_the_cap_with_the_collators_rounding_and_both_sides_of_a_pair(setup):
    batches = trained(setup, dyn.BatchByLength(max_tokens=64), pad_to_multiple_of=8)[2]
    sizes = [inputs["input_ids"].numel() for _, inputs in batches]
    assert max(sizes) == 64 and sorted(i for idx, _ in batches for i in idx) == list(range(MANY))


def test_pairs_count_the_same_in_batches_of_any_size():
    trainer, updates, batches = trained(PAIRS, [dyn.BatchByLength(max_tokens=64), dyn.WeightSamples(WEIGHTS)])
    assert len({len(idx) for idx, _ in batches}) > 1
    expected = by_hand(PAIRS, updates, WEIGHTS, MANY / len(batches))[0]
    torch.testing.assert_close(flat(trainer.model), expected, rtol=1e-3, atol=1e-4)


def test_under_packing_the_samples_that_a_policy_draws_are_packed_anew():
    mix = dyn.BalanceClasses(labels="source", shares={"web": 0.5, "own": 0.5})
    trainer, _, batches = trained(SETUPS["SFT, packing"], mix)
    drawn = np.array([i for idx, _ in batches for i in idx])
    assert np.mean(drawn % 4 == 0) == 0.5 and np.array_equal(np.bincount(drawn, minlength=MANY), trainer.stats.seen)
    assert len(batches) <= LENGTHS[drawn].sum() // 48 + 2
    assert all(len(inputs["input_ids"]) <= 2 and inputs["input_ids"].shape[1] <= 24 for _, inputs in batches)


@pytest.mark.parametrize(
    "options", [{}, {"max_length": 8}, {"dataloader_num_workers": 1, "dataloader_drop_last": True}]
)
def test_but_tracking_keeps_trls_own_rows_and_its_steps(options):
    setup, options = SETUPS["SFT, packing"], options | {"logging_steps": 0.5}
    (stock, _, theirs), (tracked, _, ours) = (
        trained(setup, policy, **options) for policy in (None, dyn.TrackSamples())
    )
    assert len(ours) == len(theirs) and all(
        torch.equal(a["labels"], b["labels"]) for (_, a), (_, b) in zip(ours, theirs)
    )
    assert tracked.state.log_history[:-1] == stock.state.log_history[:-1]


@pytest.mark.parametrize(
    "strategy, most, works", [("wrapped", 24, False), ("bfd_split", 8, False), ("bfd_split", 24, True)]
)
def test_packing_that_cuts_a_sample_in_pieces_is_refused(strategy, most, works):
    setup = Setup(options=PACKED | {"packing_strategy": strategy, "max_length": most})
    if works:
        assert np.isfinite(trained(setup, dyn.TrackSamples())[0].stats.loss).all()
    else:
        with pytest.raises(ValueError, match=f"{strategy}.*cuts samples"):
            setup.trainer(dyn.TrackSamples())


@pytest.mark.parametrize(
    "setup, options",
    [(SETUPS["SFT, shuffled"], {}), (PAIRS, {}), (SETUPS["SFT"], {"train_sampling_strategy": "group_by_length"})],
)
@pytest.mark.parametrize("prunes", [False, True])
def test_a_sample_stays_the_users_row_though_trl_drops_and_shuffles_rows(setup, options, prunes):
    kept = np.array([len(prompt) < 5 for prompt, _, _ in samples(MANY)])
    pruned = [without(range(9))] * prunes
    trainer, _, batches = trained(setup, [dyn.TrackSamples("source"), *pruned], max_length=5, **options)
    kept[: 9 * prunes] = False
    assert 0 < kept.mean() < 1 and sorted(i for idx, _ in batches for i in idx) == np.flatnonzero(kept).tolist()
    assert np.array_equal(trainer.stats.seen, kept) and "row in the source" not in trainer.train_dataset.column_names


def test_a_dataset_that_the_user_puts_in_afterwards_is_taken_as_it_is():
    updates = watched(trainer := SETUPS["SFT, shuffled"].trainer(without(range(1, 5))))
    trainer.train_dataset = trainer.train_dataset.select(range(5))
    trainer.train()
    assert set(updates[0][0][0]) == {trainer.train_dataset[0]["input_ids"][0] - FIRST_ROW}


@pytest.mark.parametrize("setup", [SETUPS["SFT, shuffled"], SETUPS["DPO, stored reference"]], ids=["SFT", "DPO"])
def test_an_evaluation_set_may_be_called_train(setup):
    given = {"eval_dataset": {"train": setup.dataset(4), "valid": setup.dataset(3)}}
    trainer, updates, _ = trained(setup, dyn.WeightSamples(WEIGHTS), given=given, max_steps=4)
    torch.testing.assert_close(flat(trainer.model), by_hand(setup, updates, WEIGHTS)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, PACKED])
def test_a_formatting_function_gets_only_the_users_columns(options):
    given = {"formatting_func": lambda row: (lambda source, text: text)(**row)}
    stock, ours = (trained(Setup(form="text"), each, given=given, **options)[0] for each in (None, dyn.TrackSamples()))
    assert torch.equal(flat(stock.model), flat(ours.model))


def test_values_that_could_be_in_the_order_of_trls_shuffle_are_refused():
    setup = SETUPS["SFT, shuffled"]
    trainer = setup.trainer(dyn.WeightSamples(WEIGHTS), setup.dataset(MANY))
    trainer.train_dataset = trainer.train_dataset.map(lambda row: row)
    kept = np.ones(len(setup.trainer(max_length=5).train_dataset))
    for each in trainer, setup.trainer(dyn.WeightSamples(kept), max_length=5):
        with pytest.raises(ValueError, match="`shuffle_dataset` has made. Pass a column name"):
            each.train()


def test_packed_rows_that_each_hold_one_long_sample():
    trainer = trained(Setup(form="text", options=PACKED), dyn.TrackSamples(), max_length=4, padding_free=False)[0]
    assert (trainer.stats.seen == 1).all()


@pytest.mark.parametrize("kind", [dyn.BatchByBin, dyn.KeepTogether])
def test_a_policy_that_counts_samples_is_refused_under_packing(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} counts a batch in samples.*padding_free"):
        trained(SETUPS["SFT, packing"], kind("source"))


def test_a_collator_that_tokenizes_and_joins_is_followed_by_its_positions():
    def collator():
        return lambda rows: SETUPS["Trainer, padding-free"].collator()([HF.dataset(MANY)[row["row"]] for row in rows])

    setup, data = Setup(HF.kind, form="tokens", collator=collator), [{"row": i} for i in range(8)]
    policies = [dyn.WeightSamples(WEIGHTS[:8]), dyn.TrackSamples()]
    trainer, updates, _ = trained(setup, policies, data=data, remove_unused_columns=False)
    torch.testing.assert_close(flat(trainer.model), by_hand(setup, updates, WEIGHTS[:8])[0], rtol=1e-3, atol=1e-4)


def test_one_that_joins_in_another_order_is_refused():
    def collator():
        return lambda rows: SETUPS["Trainer, padding-free"].collator()(sorted(rows, key=lambda row: len(row["labels"])))

    with pytest.raises(ValueError, match="order"):
        trained(Setup(HF.kind, form="tokens", collator=collator), dyn.TrackSamples())


def test_joined_samples_have_the_doubts_of_padded_ones():
    padded, joined = (
        trained(SETUPS[name], dyn.TrackSamples())[0].stats for name in ("Trainer", "Trainer, padding-free")
    )
    padded, joined = (dyn.label_issues(stats).sort_index() for stats in (padded, joined))
    assert padded[["position", "label", "suggested"]].equals(joined[["position", "label", "suggested"]])
    np.testing.assert_allclose(padded.score, joined.score, rtol=1e-3)


def with_little_memory(setup, most, **options):
    def fails(model, args, inputs):
        if inputs["input_ids"].numel() > most:
            raise RuntimeError("CUDA out of memory.")

    policies = [dyn.BatchByLength(max_tokens=96), dyn.TrackSamples()]
    trainer = setup.trainer(policies, setup.dataset(MANY), auto_find_batch_size=True, **options)
    trainer.model.register_forward_pre_hook(fails, with_kwargs=True)
    return trainer


@pytest.mark.parametrize("name", ["Trainer", "SFT, padding-free"])
def test_the_cap_follows_auto_find_batch_size(name):
    (trainer := with_little_memory(SETUPS[name], 50)).train()
    assert (trainer.stats.seen == 1).all() and trainer.state.global_step < LENGTHS.sum() / 30
    with pytest.raises(RuntimeError, match="Lower `max_tokens`"):
        with_little_memory(SETUPS[name], 50, per_device_train_batch_size=1).train()
