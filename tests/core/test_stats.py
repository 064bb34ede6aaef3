import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, MixUp
from fastai.data.all import DataLoaders, TfmdDL
from fastai.losses import BCEWithLogitsLossFlat, MSELossFlat
from support import N, fit, make_datasets_dls, make_learner, tensors
from torch.utils.data import TensorDataset

from fastai_dynsample import BalanceClasses, PruneSamples, SampleByLoss, TrackSamples


class History(Callback):
    run_valid = False

    def __init__(self, as_logits=lambda pred: pred):
        self.visits, self.as_logits = {}, as_logits

    def after_loss(self):
        for i, row, y in zip(self.learn.sample_idx.tolist(), self.as_logits(self.pred.detach()), self.y):
            self.visits.setdefault(i, []).append((row.double(), int(y), self.epoch))


def assert_matches(stats, history):
    for i, visits in history.visits.items():
        rows, label = torch.stack([row for row, _, _ in visits]), visits[0][1]
        probs, right = rows.softmax(1)[:, label], (rows.argmax(1) == label).tolist()
        margins = rows[:, label] - rows[:, np.arange(rows.shape[1]) != label].amax(1)
        assert (stats.seen[i], stats.last_epoch[i]) == (len(visits), visits[-1][2])
        assert (stats.correct[i], stats.predicted[i]) == (right[-1], rows[-1].argmax())
        assert stats.forgotten[i] == sum(a and not b for a, b in zip(right, right[1:]))
        got = stats.loss[i], stats.margin[i], stats.confidence[i], stats.variability[i]
        np.testing.assert_allclose(
            got, [-probs[-1].log(), margins.mean(), probs.mean(), probs.std(correction=0)], atol=1e-4
        )


def test_fields_match_a_full_history_with_repeats():
    policy, history, learn = SampleByLoss(frac=2), History(), make_learner()
    learn.fit(5, lr=0.2, cbs=[policy, history])
    assert policy.stats.forgotten.max() > 0
    assert_matches(policy.stats, history)


def learner_with(targets, loss_func, out=1):
    dl = TfmdDL(TensorDataset(tensors()[0], targets), 8, shuffle=True, num_workers=0)
    return make_learner(DataLoaders(dl, dl), loss_func, out)


@pytest.mark.parametrize(
    "loss_func", [BCEWithLogitsLossFlat(), lambda p, y: F.binary_cross_entropy_with_logits(p[:, 0], y)]
)
def test_one_logit_binary(loss_func):
    policy, history = TrackSamples(), History(lambda pred: F.pad(pred, (1, 0)))
    learner_with((tensors()[1] == 0).float(), loss_func).fit(3, cbs=[policy, history])
    assert_matches(policy.stats, history)


@pytest.mark.parametrize("loss_func", [MSELossFlat(), lambda p, y: (p[:, 0] - y).square().mean()])
def test_regression_on_zeros_and_ones_is_not_classification(loss_func):
    learn, policy = learner_with((tensors()[1] == 0).float(), loss_func), TrackSamples()
    learn.fit(1, cbs=policy)
    assert np.isfinite(policy.stats.loss).all() and np.isnan(policy.stats.margin).all()
    assert "margin" not in policy.stats.to_df()
    with pytest.raises(ValueError, match="stats.correct.*single-label"):
        learn.fit(2, cbs=PruneSamples(lambda s: s.correct, start=0.5))
    assert learn.train_iter == 0


def test_ignored_targets_get_no_class_scores():
    y, policy = tensors()[1], TrackSamples()
    y[::5] = -100
    learner_with(y, torch.nn.CrossEntropyLoss(), 3).fit(1, cbs=policy)
    np.testing.assert_array_equal(np.isnan(policy.stats.margin), y == -100)


def test_mixup_records_the_blended_loss_of_each_row():
    class Blend(Callback):
        run_valid, expected = False, np.zeros(N)

        def after_loss(self):
            own, other = (F.cross_entropy(self.pred, y, reduction="none") for y in (self.y, self.mix_up.yb1[0]))
            self.expected[self.learn.sample_idx] = (self.mix_up.lam * own + (1 - self.mix_up.lam) * other).detach()

    policy = TrackSamples()
    make_learner().fit(1, cbs=[MixUp(), Blend(), policy])
    np.testing.assert_allclose(policy.stats.loss, Blend.expected, rtol=1e-5)


@pytest.mark.parametrize("policy", [TrackSamples, lambda: BalanceClasses("under")])
def test_to_df_has_every_label(policy):
    fit(policy := policy(), 1, learn=make_learner(make_datasets_dls()))
    df = policy.stats.to_df()
    assert df.index.name == "idx" and list(df.label) == tensors()[1].tolist() and list(df["item"]) == list(range(N))


def test_a_hook_cannot_write_to_the_stats():
    def scribble(stats):
        stats.loss[:] = 0

    with pytest.raises(ValueError, match="read-only"):
        fit(PruneSamples(scribble))
