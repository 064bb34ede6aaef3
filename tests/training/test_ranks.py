"""Real processes on gloo, over loopback. One launch for each number of ranks runs all of ranks_worker.py."""

from contextlib import nullcontext
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.optimizer import SGD
from launch import Launch
from support import (
    FEW,
    LENGTHS,
    ON_THREE_RANKS,
    POLICIES,
    ROOT,
    assert_same_stats,
    assert_whole,
    fit,
    make_dls,
    make_learner,
    parameters,
    run_ranks,
    sgd_on_sums,
    tensors,
)

import fastai_dynsample as dyn
from fastai_dynsample.engine.ranks import _own_device

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @cache
    def launched(world):
        fit(policies := POLICIES["composed"](), 2)
        dyn.save_sampling(policies, (folder := tmp_path_factory.mktemp("ranks")) / "single.state")
        return Launch("training/ranks_worker.py", world, folder, forked=world == 3)

    return launched


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, launch):
    return launch(request.param)


@pytest.fixture(scope="module")
def two(launch):
    return launch(2)


@pytest.mark.parametrize(
    "how, name", [*product(["fastai", "ddp loader"], POLICIES), *product(["accumulate", "ddp"], FEW)]
)
def test_every_policy_is_the_same_everywhere(two, how, name):
    assert_the_same_everywhere(two, how, name)


@pytest.mark.parametrize("name", ON_THREE_RANKS)
@pytest.mark.parametrize("how", ["fastai", "ddp loader"])
def test_also_on_three_ranks(launch, how, name):
    assert_the_same_everywhere(launch(3), how, name)


def assert_the_same_everywhere(ranks, how, name):
    results = ranks.in_step(f"{how} {name}")
    loaded = {i for rank in results for epoch in rank["epochs"] for batch in epoch for i in batch}
    assert loaded == set(np.flatnonzero(results[0]["stats"]["seen"])) and results[0]["epochs"] != results[1]["epochs"]
    if how == "fastai":
        assert (
            results[0]["lengths"] == list(map(len, results[0]["epochs"]))
            and results[0]["epochs"][0] != results[0]["epochs"][1]
        )


@pytest.mark.parametrize("name", FEW)
def test_the_loader_and_the_sampler_agree(two, name):
    assert [rank["epochs"] for rank in two[f"ddp loader {name}"]] == [rank["epochs"] for rank in two[f"ddp {name}"]]


def test_every_rank_gets_the_whole_audit_and_one_may_ask_alone(ranks):
    first = ranks["audited"][0]
    assert first["outside"].score.notna().all() and first["train"].score.notna().all()
    for rank in ranks["audited"]:
        pd.testing.assert_frame_equal(rank["train"], first["train"])
        for table in rank["inside"]:
            pd.testing.assert_frame_equal(table, first["outside"])


def test_one_ranks_state_from_mid_epoch_serves_for_all(ranks):
    for rank in ranks["ddp resumed"]:
        assert rank["resumed"][0] == rank["unbroken"][0]
        assert_same_stats(rank["resumed"][1], rank["unbroken"][1])


def test_a_look_on_one_rank_leaves_them_on_one_plan(ranks):
    for shares in zip(*ranks["ddp look"]):
        assert sorted(np.concatenate(shares)) == list(range(96))


def test_tracking_is_bit_identical_to_stock_and_records_no_padding(ranks):
    assert torch.equal(ranks["stock"][0]["weights"], ranks["fastai track"][0]["weights"])
    assert (ranks["fastai track"][0]["stats"]["seen"] == 3).all()


def test_padding_gives_the_gradient_of_the_real_rows(ranks):
    learn = make_learner(make_dls(10, bs=10), opt_func=SGD)
    learn.fit_one_cycle(1)
    torch.testing.assert_close(ranks.in_step("gradient")[0]["weights"], parameters(learn))


@pytest.mark.parametrize("name, n_acc", [("capped", None), ("capped, accumulating", 8)])
def test_under_a_cap_on_tokens_each_sample_has_one_part_in_the_gradient(ranks, name, n_acc):
    steps, updates, waiting, rows, oracle = ranks.steps(name), [], set(), 0, make_learner()
    assert max(len(batch) * LENGTHS[batch].max() for step in steps for batch in step) <= 50
    assert sum(np.size(step) for step in steps) > 95  # No number of ranks here divides it, so some rows are padding
    for step in steps:
        waiting, rows = waiting | set(np.ravel(step)), rows + len(step[0])
        if rows >= (n_acc or 1):
            updates, waiting, rows = [*updates, sorted(waiting)], set(), 0
    sgd_on_sums(oracle.model, tensors(95), updates, 0.3 / (n_acc * ranks.world if n_acc else 95 / len(steps)))
    torch.testing.assert_close(ranks[name][0]["weights"], parameters(oracle))


def test_totals_are_those_of_one_process(ranks):
    assert np.bincount(np.arange(100) // 90, ranks.in_step("over")[0]["stats"]["seen"]).tolist() == [270, 270]
    assert ranks["fastai easy"][0]["stats"]["seen"].sum() == round(1.5 * 101)


@pytest.mark.parametrize(
    "name, sizes", [("even bins", [8, 8, 8]), ("uneven bins", [9, 5, 2]), ("prepared bins", [10, 20, 30])]
)
def test_a_step_has_one_bin_and_no_sample_is_lost(ranks, name, sizes):
    bins = np.repeat([0, 1, 2], sizes)
    order = [set(bins[np.ravel(step)]) for step in ranks.steps(name)]
    assert all(len(found) == 1 for found in order) and list(map(min, order)) == sorted(map(min, order))
    assert (ranks[name][0]["stats"]["seen"] == 3).all()


@pytest.mark.parametrize("name", ["alone", "thinned"])
def test_no_rank_gets_part_of_a_group_even_as_padding(ranks, name):
    results = ranks.in_step(f"groups {name}")
    assert_whole(batch for rank in results for epoch in rank["epochs"] for batch in epoch)
    assert (results[0]["stats"]["seen"] == 3).all() == (name == "alone")


def test_every_ranks_batches_have_the_shares(ranks):
    batches = [batch for rank in ranks.in_step("mixed") for epoch in rank["epochs"] for batch in epoch]
    assert [sum(i % 4 == 0 for i in batch) for batch in batches] == [6] * 18


def test_the_shift_is_that_of_all_ranks_samples(ranks):
    learn = make_learner(make_dls(6), opt_func=SGD)
    learn.fit_one_cycle(1, cbs=dyn.AdjustLogits())
    torch.testing.assert_close(ranks.in_step("adjusted")[0]["weights"], parameters(learn))


def test_planned_boundaries_survive(ranks):
    batches = [sorted(set(batch)) for step in ranks.steps("uneven batches") for batch in step]
    assert batches[:5] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [11, 12], [13]]
    assert (ranks["uneven batches"][0]["stats"]["seen"] == 3).all()


def test_pruning_to_nothing_ends_every_rank(ranks):
    assert [len(rank["values"]) for rank in ranks.in_step("nothing left")] == [2] * ranks.world


def test_a_drop_on_one_rank_applies_to_all(ranks):
    seen = ranks.in_step("by hand")[0]["stats"]["seen"]
    assert all(seen[10 * rank : 10 * rank + 4].tolist() == [1, 2, 3, 3] for rank in range(ranks.world))


def test_state_moves_between_numbers_of_ranks(ranks):
    stats = ranks.in_step("resumed")[0]["stats"]
    dyn.load_sampling(policies := POLICIES["composed"](), ranks.folder / "ranks.state")
    assert policies[0].stats.epochs == 4 and np.array_equal(policies[0].stats.seen, stats["seen"])
    assert pd.read_csv(ranks.folder / "log0.csv").samples.tolist() == [48, 48]
    assert fit(policies, 1).lengths


@pytest.mark.parametrize("name", ["subset track", "subset easy"])
def test_no_validation_row_is_trained_on(ranks, name):
    seen = ranks.in_step(name)[0]["stats"]["seen"]
    assert seen[::2].all() and not seen[1::2].any()


def test_validation_metrics_are_untouched(ranks):
    assert ranks["metrics stock"][0]["values"][0][1:] == ranks["metrics policy"][0]["values"][0][1:]


def test_collectives_do_not_grow_with_the_batches(ranks):
    few, many = ranks["collectives"][0]
    assert 0 < few == many


@pytest.mark.parametrize("name", ["when 0", "when 2", "on_batch 0", "on_batch 2", "in loop"])
def test_an_error_on_one_rank_ends_all_with_that_error(ranks, name):
    assert all(kind is KeyError and "own mistake" in message for kind, message in ranks.errors(f"error {name}"))


@pytest.mark.parametrize(
    "name, message",
    [
        ("ddp other plans", "ctx.rng"),
        ("ddp other plans, no calls", "ctx.rng"),
        ("other plans", "ctx.rng"),
        ("other data", "different training data"),
        ("no shard", "shard=False"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(ranks, name, message):
    assert all(message in text for _, text in ranks.errors(name))


@pytest.mark.parametrize("name", ["gather", "prepared easy", "accelerate loader"])
def test_other_ways_to_share(ranks, name):
    assert ranks.in_step(name)[0]["stats"]["seen"].sum() == 144


@pytest.mark.parametrize("name", ["ddp by hand", "ddp by hand, compiled"])
def test_a_model_that_is_wrapped_by_hand_is_refused(ranks, name):
    assert all(kind is RuntimeError and "distrib_ctx" in message for kind, message in ranks.errors(name))


def test_an_output_is_examined_on_every_rank(ranks):
    assert np.isfinite(ranks.in_step("classes first")[0]["stats"]["loss"]).all()


@pytest.mark.parametrize(
    "rank, current, used, bound, want",
    [
        (0, 0, 0, None, "cuda"),
        (1, 1, 0, None, "cuda"),
        (1, 0, 512, None, "cuda"),
        (1, 0, 0, "cuda:1", "cuda:1"),
        (1, 0, 0, None, None),
    ],
)
def test_nccl_gets_the_ranks_own_gpu(monkeypatch, rank, current, used, bound, want):
    """With torch's answers about two GPUs made up."""
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "group", SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound)))
    for name, value in ("current_device", current), ("memory_allocated", used), ("device_count", 2):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with nullcontext() if want else pytest.raises(RuntimeError, match=r"torch.cuda.set_device\(1\)"):
        assert _own_device("cuda") == torch.device(want)


def test_the_script_of_the_nccl_test_passes_on_gloo():
    assert run_ranks(2, ROOT / "tests_device/ranks_worker.py", "gloo", forked=True).stdout.count("agreed") == 2
