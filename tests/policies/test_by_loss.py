import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import N, fit, make_dls, make_learner

from fastai_dynsample import SampleByLoss, UnreducedLoss


def test_exp_priorities_and_the_draws_that_follow():
    policy, learn = SampleByLoss("exp", seed=0), make_learner()
    assert sorted(fit(policy, 1, learn=learn).rows(0)) == list(range(N))
    stale = 0
    for _ in range(5):
        before = policy.priority.copy()
        counts = np.bincount(fit(policy, 1, learn=learn).rows(0), minlength=N)
        assert counts.sum() == N and (abs(counts - N * before / before.sum()) < 1).all()
        expected = np.where(counts > 0, 1 - np.exp(-policy.stats.loss), np.minimum(before + 0.2, 1))
        np.testing.assert_allclose(policy.priority, expected, atol=1e-6)
        stale += (counts == 0).sum()
    assert stale > 50


def scaled(factor):
    return UnreducedLoss(F.cross_entropy, lambda pred, y: factor * F.cross_entropy(pred, y, reduction="none"))


@pytest.mark.parametrize("factor", [0.001, 1000])
def test_the_default_ignores_the_scale_of_the_loss(factor):
    plans = [fit(SampleByLoss(seed=0), 4, learn=make_learner(loss_func=scaled(f))).epochs for f in (1, factor)]
    assert plans[0] == plans[1]


def test_nine_times_the_score_is_drawn_nine_times_as_often():
    labels = torch.zeros(10, dtype=torch.long).index_fill(0, torch.tensor(3), 1)
    loss_func = UnreducedLoss(F.cross_entropy, lambda pred, y: 0.1 + 0.8 * y)
    learn = make_learner(make_dls(labels=labels, bs=6, num_workers=2), loss_func)
    assert (
        np.bincount(fit(SampleByLoss(lambda losses: losses, frac=1.8), learn=learn).rows(1)).tolist()
        == [1, 1, 1, 9] + [1] * 6
    )


def test_zero_losses_give_a_uniform_epoch():
    assert sorted(fit(SampleByLoss("exp"), learn=make_learner(loss_func=scaled(0))).rows(1)) == list(range(N))


@pytest.mark.parametrize(
    "kwargs", [{"score": "linear"}, {"frac": 0}, {"stale_boost": -1}, {"score": lambda x: -x}, {"score": np.mean}]
)
def test_bad_arguments(kwargs):
    learn = make_learner()
    with pytest.raises(ValueError, match=f"`{next(iter(kwargs))}`"):
        learn.fit(1, cbs=SampleByLoss(**kwargs))
    assert getattr(learn, "train_iter", 0) == 0
