"""Each trainer and loss of a language model on two real processes, over loopback. One launch runs ranks_worker.py."""

import numpy as np
import pytest
import torch
from language.ranks_worker import CAPPED, MANY, WEIGHTS
from language_models import SETUPS, by_hand, samples
from launch import Launch
from support import assert_same_stats

pytestmark = pytest.mark.xdist_group("language ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return Launch("language/ranks_worker.py", 2, tmp_path_factory.mktemp("ranks"))


def as_one(results):
    return [first + second for first, second in zip(*(result["updates"] for result in results))]


@pytest.mark.parametrize("name", SETUPS)
def test_weights_of_1_give_the_stock_trainers_model_and_padding_is_not_recorded(ranks, name):
    for stock, ours in zip(ranks[f"stock {name}"], ranks[f"ones {name}"]):
        assert torch.equal(stock["weights"], ours["weights"]) and (ours["stats"]["seen"] == 1).all()
        assert ours["logs"][-1]["samples"] == 13


@pytest.mark.parametrize("name", SETUPS)
def test_other_weights_give_the_formulas_model_and_the_log_has_both_ranks_losses(ranks, name):
    results = ranks[f"weighted {name}"]
    updates = as_one(results)
    parameters, losses = by_hand(SETUPS[name], updates, WEIGHTS)
    web = [i for idx, _ in updates[0] for i in idx if i % 4]
    for result in results:
        torch.testing.assert_close(result["weights"], parameters, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(result["stats"]["loss"], losses, rtol=2e-3, atol=1e-4)
        assert result["logs"][0]["loss/web"] == pytest.approx(losses[web].mean(), rel=2e-3)


@pytest.mark.parametrize("name", CAPPED)
def test_under_a_cap_each_token_counts_the_same_and_a_resume_is_exact(ranks, name):
    results, seen, updates = ranks[f"capped {name}"], set(), []
    lengths = np.array([len(prompt + answer) for prompt, answer, _ in samples(MANY)])
    for update in as_one(results):
        assert all(lengths[idx].sum() <= 40 for idx, _ in update)
        updates.append([([i for i in idx if i not in seen and not seen.add(i)], inputs) for idx, inputs in update])
    terms = MANY if name == "DPO" else sum(len(answer) for _, answer, _ in samples(MANY))
    real = [[batch for batch in update if batch[0]] for update in updates]  # A repeat is only padding
    expected = by_hand(SETUPS[name], real, WEIGHTS, terms / len(updates))[0]
    for whole, resumed in zip(results, ranks[f"resumed {name}"]):
        torch.testing.assert_close(whole["weights"], expected, rtol=1e-3, atol=1e-4)
        assert torch.equal(whole["weights"], resumed["weights"])
        for first, second in zip(whole["logs"], resumed["logs"], strict=True):
            assert first | {"num_tokens": 0} == second | {"num_tokens": 0}  # TRL's own count starts again
        assert_same_stats(whole["stats"], resumed["stats"])
