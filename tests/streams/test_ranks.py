"""Three real processes on gloo, over loopback. With uneven shards they have 150 samples, 53 and none."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import Launch
from streamed import Plain, X, Y, epoch_of, flat, loader_of, new_model

from fastai_dynsample import Stream

pytestmark = pytest.mark.xdist_group("stream ranks")
N = 203


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("streams/ranks_worker.py", 3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [
    "the same on all", "the same, split by worker", "uneven", "uneven, with a length", "uneven, by length",
    "uneven, in bins", "uneven and unrepeatable", "Hugging Face", "Hugging Face, split", "WebDataset",
])  # fmt: skip
def test_each_sample_trains_once_and_the_ranks_take_equal_steps(launch, name):
    for ranks in zip(*launch[name]):
        assert sorted(flat(flat(ranks))) == list(range(N)) and len(set(map(len, ranks))) == 1
        assert len(ranks[0]) == 9 if name.startswith(("the same", "Hugging")) else len(ranks[0]) < 40


def test_shares_hold_over_all_ranks(launch):
    ranks = [epochs[0] for epochs in launch["mixed"]]
    numbers = np.array(flat(flat(ranks)))
    assert (
        len(set(numbers[numbers < 1000])) == 180 and np.bincount(numbers[numbers >= 1000] - 1000).tolist() == [3] * 20
    )


@pytest.mark.parametrize("name, message", [
    ("shuffled by rank", "same samples in other orders"), ("unrepeatable", "pass `split=True`"),
    ("augmented by rank", "partly alike"),
    ("fails", "'web' failed with AssertionError: the disk is gone"), ("empty", "is empty"),
])  # fmt: skip
def test_an_error_reaches_every_rank(launch, name, message):
    assert all(message in text for _, text in launch.errors(name))


def test_each_step_is_the_mean_over_its_real_samples(launch):
    ranks, model = launch["ddp"], new_model()
    for step in zip(*(rank["steps"] for rank in ranks)):
        rows = [int(x[0]) for _, _, xs, weights, _ in step for x, weight in zip(xs, weights) if weight]
        model.zero_grad()
        F.cross_entropy(model(X[rows]), Y[rows]).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(model.parameters(), ranks[2]["parameters"]))


@pytest.mark.parametrize("name, epochs", [("ddp", 1), ("Learner", 2), ("Lightning", 2), ("Trainer", 2)])
def test_the_ranks_end_with_one_model_and_all_the_stats(launch, name, epochs):
    first, *others = launch[name]
    assert len(first["stats"]) == N and (first["stats"].seen == epochs).all() and first["stats"].loss.notna().all()
    for other in others:
        assert other["stats"].equals(first["stats"]) and all(map(torch.equal, first["parameters"], other["parameters"]))


def test_every_rank_resumes_exactly_from_rank_0s_state(launch):
    assert all(len(found) > 3 and all(found) for found in launch["resumed"])


def test_other_ranks_can_go_on_only_where_the_sources_have_run_out(launch):
    at_the_end, in_the_middle = launch["saved"][0]
    (loader := loader_of(Stream(Plain(0, N)))).load_state_dict(at_the_end)
    assert sorted(flat(epoch_of(loader))) == list(range(N)) and loader.stats.by_epoch().restarts.tolist() == [0, 1]
    with pytest.raises(ValueError, match="same number of ranks"):
        (loader := loader_of(Stream(Plain(0, N), length=100))).load_state_dict(in_the_middle)
        epoch_of(loader)
