"""With a key, policies follow each sample from epoch to epoch."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from streamed import Plain, Unrepeatable, X, Y, easy, epoch_of, flat, loader_of, new_model, number, steps_of, trained
from support import audit_of

import fastai_dynsample as dyn
from fastai_dynsample import Stream

N = 120


def name_of(item):
    return f"doc-{number(item)}"


def keyed(source=None, **options):
    return Stream(source or Unrepeatable(0, N), key=name_of, **{"window": 32} | options)


def numbers_by_idx(stats):
    return stats.to_df().item.str.removeprefix("doc-").astype(int).to_numpy(copy=True)


def test_the_stats_follow_each_sample_in_any_order():
    loader = loader_of(keyed(), dyn.TrackSamples())
    steps = list(steps_of(loader, new_model(), 3))
    numbers, stats = numbers_by_idx(loader.stats), loader.stats
    assert all(numbers[idx].tolist() == [x[0] for x in xs] for _, idx, xs, *_ in steps)
    latest = {i: loss for _, idx, _, _, losses in steps for i, loss in zip(idx, losses)}
    assert stats.loss.tolist() == [latest[i] for i in range(N)] and (stats.seen == 3).all()
    assert stats.label.tolist() == Y[numbers].tolist()
    assert pickle.loads(pickle.dumps(stats)).to_df().item.equals(stats.to_df().item)


def test_two_sources_may_use_the_same_keys():
    stream = Stream({"a": Plain(0, 10), "b": Plain(10, 20)}, key=lambda item: number(item) % 10)
    trained(loader := loader_of(stream, dyn.TrackSamples()), 1)
    assert sorted(loader.stats.to_df().item) == [(name, i) for name in "ab" for i in range(10)]


def test_pruned_samples_do_not_train_again_and_new_ones_do():
    policy = dyn.PruneSamples(on_batch=lambda pred, y: y == 1)
    epochs = trained(loader_of(keyed(Plain(0, N), length=80), policy), 3)
    kept = [i for i in range(N) if Y[i] != 1]
    assert sorted(epochs[1]) == [i for i in kept if i < 40] + list(range(80, N))
    assert sorted(epochs[2]) == [i for i in kept if i >= 40]
    assert sorted(numbers_by_idx(policy.stats)[policy.pruned]) == [i for i in range(N) if Y[i] == 1]


def test_pruning_by_the_stats_and_by_hand():
    loader = loader_of(keyed(), policy := dyn.PruneSamples(easy))
    trained(loader, 1)
    table = loader.stats.to_df()
    policy.drop(table.index[table.item.isin(["doc-3", "doc-4"])])
    out = {*numbers_by_idx(loader.stats)[easy(loader.stats)], 3, 4}
    assert len(out) > 10 and sorted(flat(epoch_of(loader))) == sorted(set(range(N)) - out)


@pytest.mark.parametrize("length", [None, 90])
def test_skip_easy_draws_the_hard_samples_and_weighs_them_down(length):
    loader, seen, pull = loader_of(keyed(length=length), dyn.SkipEasy(0.5), n_epoch=8), Counter(), Counter()
    for epoch in range(8):
        for idx, x, _ in loader:
            is_hard, weights = x[:, 0] % 4 == 0, loader.weights(idx)
            loader.update(idx, torch.where(is_hard, 2.0, 0.01))
            for hard, weight in zip(is_hard.tolist(), weights.tolist()) if epoch > 2 else ():
                seen[hard], pull[hard] = seen[hard] + 1, pull[hard] + weight
    assert sum(seen.values()) == pytest.approx(5 * (length or N) / 2, 0.15)
    assert seen[True] / 30 > 3 * seen[False] / 90 and pull[True] / seen[True] < pull[False] / seen[False] / 2


@pytest.mark.parametrize("make", [dyn.SkipNoisy, dyn.SampleByLoss, lambda: dyn.SkipEasy("auto")])
def test_the_state_of_other_policies_grows_with_the_keys(make):
    epochs = trained(loader := loader_of(keyed(Plain(0, 300), length=100), make(), n_epoch=5), 5)
    assert set(flat(epochs[:3])) == set(range(300)) and len(loader.stats) == 300 and loader.stats.epochs == 5


def test_weights_may_come_from_the_stats():
    loader = loader_of(keyed(), dyn.WeightSamples(lambda stats: stats.loss))
    steps = list(steps_of(loader, new_model(), 2))
    first = {i: loss for epoch, idx, _, _, losses in steps if not epoch for i, loss in zip(idx, losses)}
    assert all(weights == [first[i] if epoch else 1 for i in idx] for epoch, idx, _, weights, _ in steps)


def test_an_audit_drops_relabels_and_weighs_by_key_from_the_first_epoch():
    features = np.random.default_rng(0).normal(size=(N, 8))
    features[N - 1] = features[2]
    table = pd.DataFrame({"name": [f"doc-{i}" for i in range(N)], "label": Y[:N]})
    audit = dyn.audit_data(table, key="name", features=features, checks="duplicates", quiet=True)
    audit.decide(["doc-7", "doc-90"], "drop")
    audit.decide("doc-8", "accept", 2)
    loader = loader_of(keyed(Plain(0, N)), dyn.UseAudit(audit))
    found = {int(i): (int(y), float(w)) for idx, x, ys in loader for i, y, w in zip(x[:, 0], ys, loader.weights(idx))}
    assert found == {
        i: (2 if i == 8 else int(Y[i]), 0.5 if i in (2, N - 1) else 1) for i in range(N) if i not in (7, 90)
    }


def test_label_issues_names_the_keys():
    labels = Y.clone()
    labels[:6] = (labels[:6] + 1) % 3
    source = [(X[i] + 3 * F.one_hot(Y[i] + 1, 5), labels[i]) for i in range(N)]
    trained(loader_of(keyed(source), policy := dyn.TrackSamples()), 8)
    assert set(dyn.label_issues(policy).item[:6]) == {f"doc-{i}" for i in range(6)}


class ReadsVisits(dyn.SamplePolicy):
    def update_state(self, ctx):
        self.count = len(ctx.visits.idx)


@pytest.mark.parametrize("make", [
    dyn.TrackSamples, dyn.PruneSamples, dyn.SkipEasy, lambda: dyn.UseAudit(audit_of(30)), ReadsVisits,
    lambda: dyn.WeightSamples(lambda stats: stats.loss),
])  # fmt: skip
def test_without_a_key_they_say_what_they_need(make):
    with pytest.raises(ValueError, match="Give the Stream a `key`"):
        trained(loader_of(Stream(Plain(0, 30)), make(), n_epoch=2), 1)


def test_state_from_a_dataset_is_refused():
    trained(loader_of(list(Plain(0, N)), policy := dyn.TrackSamples()), 1)
    with pytest.raises(ValueError, match="a dataset, against a Stream with a key here"):
        loader_of(keyed(), policy)


def test_the_shift_of_the_logits_allows_for_what_is_pruned_and_weighed_by_key():
    class Halve(dyn.SamplePolicy):
        on_streams = "keys"

        def loss_weight(self, ctx):
            return np.where(ctx.stats.label == 1, 0.5, 1)

    labels = torch.tensor([0, 0, 0, 1] * N)
    policies = [dyn.AdjustLogits("natural"), Halve(), prune := dyn.PruneSamples()]
    trained(loader_of(keyed(Plain(0, N, labels), window=40), policies), 1)
    prune.drop(np.flatnonzero(numbers_by_idx(prune.stats) % 4 == 0))
    loader = loader_of(keyed(Plain(0, N, labels), window=N), policies)  # A second fit, as in `fine_tune`
    odds = torch.cat([loader.adjust(torch.tensor([[0.75, 0.25]]).log()).softmax(1) for _ in loader])
    assert torch.allclose(odds, torch.tensor([2, 0.5]) / 2.5, atol=1e-4)
