"""Lightning and the Hugging Face Trainer on two real processes, over loopback. One launch runs trainers_worker.py."""

import numpy as np
import pytest
import torch
from adapters import LR, TRAINERS
from hugging_face import TASKS, by_hand
from launch import Launch
from support import FEW, assert_same_stats

pytestmark = pytest.mark.xdist_group("trainer ranks")
trainers = pytest.mark.parametrize("adapter", TRAINERS)
real_models = pytest.mark.parametrize("name", ["classes", "causal"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return Launch("training/trainers_worker.py", 2, tmp_path_factory.mktemp("ranks"))


@trainers
@pytest.mark.parametrize("name", FEW)
def test_a_policy_trains_its_whole_plan_once_as_a_plain_loop_does(ranks, adapter, name):
    results = ranks.in_step(f"{adapter} {name}")
    for ours, plain in zip(results, ranks[f"plain {adapter} {name}"]):
        assert ours["epochs"] == plain["epochs"] and np.array_equal(ours["stats"]["seen"], plain["stats"]["seen"])
        torch.testing.assert_close(ours["weights"], plain["weights"], rtol=0, atol=1e-6)
        np.testing.assert_allclose(ours["stats"]["loss"], plain["stats"]["loss"], atol=1e-5)
    assert results[0]["epochs"] != results[1]["epochs"]


@trainers
@pytest.mark.parametrize("name, lengths, samples", [("grows", [10, 10, 18, 18], 880), ("shrinks", [10, 10, 3, 3], 400)])
def test_changing_epochs_are_validated_scheduled_and_resumed(ranks, adapter, name, lengths, samples):
    for whole, rest in zip(ranks.in_step(f"{adapter} {name}"), ranks.in_step(f"{adapter} {name} resumed")):
        assert list(map(len, whole["epochs"])) == lengths and whole["stats"]["seen"].sum() == samples
        assert whole["validated"] == np.cumsum(lengths).tolist() and 0 < whole["rates"][-1] <= LR / 9
        assert sum(rest["epochs"], []) == sum(whole["epochs"], [])[22:] and rest["rates"] == whole["rates"][22:]
        torch.testing.assert_close(whole["weights"], rest["weights"], rtol=0, atol=1e-12)
        assert_same_stats(whole["stats"], rest["stats"])


@trainers
def test_both_ranks_end_when_no_sample_is_left_or_one_has_an_error(ranks, adapter):
    assert len(ranks.in_step(f"{adapter} nothing left")[0]["epochs"]) == 2
    assert all(kind is KeyError and "own mistake" in message for kind, message in ranks.errors(f"{adapter} error"))


@real_models
def test_tracking_ends_with_the_stock_trainers_parameters_and_records_no_padding(ranks, name):
    for stock, tracked in zip(ranks[f"stock {name}"], ranks[f"tracked {name}"]):
        assert torch.equal(stock["weights"], tracked["weights"]) and (tracked["stats"]["seen"] == 2).all()


@real_models
def test_weights_give_the_gradient_of_one_process(ranks, name):
    updates, task = np.arange(32).reshape(2, 16).tolist(), TASKS[name]
    parameters, losses = by_hand(task, updates, np.linspace(0, 2, 32), task.dataset(32))
    for rank in ranks[f"weighted {name}"]:
        torch.testing.assert_close(rank["weights"], parameters, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(rank["stats"]["loss"], losses, rtol=2e-3)
