import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import fit, make_dls, make_learner

from fastai_dynsample import CycleClasses, PlanSampler, PruneSamples


def counts(batch, labels):
    return np.bincount(labels[batch], minlength=labels.max() + 1).tolist()


def test_six_classes_of_five():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(6), 5))
    learn = make_learner(make_dls(labels=labels, bs=4), out=6)
    for epoch in fit(CycleClasses(3, 5, shuffle=False), learn=learn).epochs:
        assert [counts(batch, labels) for batch in epoch] == [[5, 5, 5, 0, 0, 0], [0, 0, 0, 5, 5, 5]]


def batch_hard(emb, y):
    distance, same = torch.cdist(emb, emb), y[:, None] == y
    return F.softplus((distance * same).amax(1) - (distance + 1e3 * same).amin(1)).mean()


def test_a_triplet_loss_trains_when_the_classes_do_not_divide():
    labels = np.repeat(np.arange(4), [30, 25, 17, 9])
    learn = make_learner(make_dls(labels=labels), batch_hard)
    x, y = learn.dls.train_ds.tensors
    before = batch_hard(learn.model(x), y)
    spy = fit(CycleClasses(3, 4, seed=0), 20, learn=learn)
    assert spy.lengths == [7] * 20 and all(sorted(counts(b, labels)) == [0, 4, 4, 4] for e in spy.epochs for b in e)
    assert np.ptp(np.bincount(labels[np.concatenate([spy.rows(e) for e in range(20)])])) <= 4
    assert batch_hard(learn.model(x), y) < 0.8 * before


@pytest.mark.parametrize("shuffle", [True, False])
def test_coverage_runs_on_across_epochs(shuffle):
    labels, policy = np.repeat(np.arange(3), [12, 4, 2]), CycleClasses(2, 3, n_batches=2, shuffle=shuffle)
    spy = fit(policy, 3, labels=labels)
    assert np.bincount(labels, policy.stats.seen).tolist() == [12, 12, 12]
    assert all(np.ptp(policy.stats.seen[labels == c]) == 0 for c in range(3))
    assert all(batch.count(i) == 1 for e in spy.epochs for batch in e for i in batch if labels[i] < 2)


def test_classes_meet_new_partners_within_an_epoch():
    labels = np.arange(1200) % 6
    assert len({frozenset(labels[b]) for b in PlanSampler(1200, 4, CycleClasses(2, 2, labels=labels), seed=0)}) == 15


def test_pruned_classes_leave_smaller_batches():
    labels = np.arange(24) % 3
    with pytest.warns(UserWarning, match="Only 2 classes"):
        spy = fit([CycleClasses(3, 2), PruneSamples(on_batch=lambda p, y: y == 0)], labels=labels)
    assert [counts(b, labels) for b in spy.epochs[1]] == [[0, 2, 2]] * 4


def test_more_classes_than_exist():
    learn = make_learner()
    with pytest.raises(ValueError, match="`classes_per_batch` is 4.* only 3 classes"):
        learn.fit(2, cbs=CycleClasses(4, 2, start=0.5))
    assert learn.train_iter == 0
