import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.losses import MSELossFlat
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from support import Spy, make_learner
from torch.utils.data import TensorDataset

from fastai_dynsample import BalanceClasses, PlanSampler, SampleByLoss, SkipEasy, SkipNoisy, TrackSamples, label_issues
from fastai_dynsample.digits import digit_labels, digits_learner


def test_it_finds_planted_labels_and_beats_plain_training():
    truth, rng = digit_labels(), np.random.default_rng(0)
    flipped = (rng.random(len(truth)) < 0.3) & (np.arange(len(truth)) % 5 > 0)
    labels = np.where(flipped, (truth + rng.integers(1, 10, len(truth))) % 10, truth)
    plain, learn, policy, spy = (
        digits_learner(labels=labels),
        digits_learner(labels=labels),
        SkipNoisy(seed=0),
        Spy(False),
    )
    plain.fit_one_cycle(10, 0.01)
    learn.fit_one_cycle(10, 0.01, cbs=[policy, spy])
    found = flipped[policy.stats.to_df()["item"][policy.suspects]]
    assert found.mean() > 0.9 and found.sum() > 0.8 * flipped.sum()
    assert learn.final_record[-1] > plain.final_record[-1]
    assert spy.lengths[-1] / spy.lengths[0] == pytest.approx(1 - 0.7 * len(found) / policy.stats.n, abs=0.04)


def simulate(policies, margins, labels, epochs):
    sampler, trained, loaded = PlanSampler(len(labels), 50, policies, n_epoch=epochs, seed=0), [], []
    for epoch in range(epochs):
        trained.append([])
        loaded.append([])
        for idx in sampler:
            y = torch.tensor(labels[idx])
            pred = torch.nn.functional.one_hot(y, 3) * torch.tensor(margins(epoch)[idx])[:, None]
            trained[-1] += np.array(idx)[sampler.weights(idx) > 0].tolist()
            loaded[-1] += idx
            sampler.update(idx, torch.nn.functional.cross_entropy(pred, y, reduction="none"), pred=pred, yb=y)
    return trained, loaded


LABELS = np.repeat([0, 1, 2], [500, 470, 30])
JITTER = np.random.default_rng(0).normal(size=1000)
WRONG = (np.arange(1000) % 5 == 0) & (LABELS < 2)


def test_suspects_are_rescored_without_training_and_can_come_back():
    def margins(epoch):
        return np.where(WRONG & ((np.arange(1000) > 0) | (epoch < 4)), -8, 8) + JITTER

    trained, loaded = simulate(policy := SkipNoisy(), margins, LABELS, 12)
    worst = np.where(WRONG, JITTER, 0).argmin()
    assert [worst in rows for rows in trained] == [True] * 2 + [False] * 10
    assert sum(worst in rows for rows in loaded[2:]) == 3
    assert [0 in rows for rows in trained][:5] == [True] * 2 + [False] * 3 and 0 in trained[-1]
    assert policy.suspects.tolist() == np.flatnonzero(WRONG)[1:].tolist()


def test_doubts_that_do_not_repeat_change_nothing():
    def margins(epoch):
        return np.random.default_rng(epoch).normal(min(epoch - 1.5, 1), 3, 1000)

    trained, _ = simulate(policy := SkipNoisy(), margins, LABELS, 6)
    assert list(map(len, trained)) == [1000] * 6 and set(policy.trust_labels(None)) == {1}


def test_a_rare_hard_class_is_kept():
    policy = SkipNoisy()
    trained, _ = simulate(
        [policy, BalanceClasses(labels=LABELS)], lambda e: np.where(WRONG | (LABELS == 2), -5, 5) + JITTER, LABELS, 8
    )
    assert len(policy.suspects) > 150 and set(trained[-1]) >= set(np.flatnonzero(LABELS == 2))


def test_a_model_that_disputes_most_labels_is_not_believed_and_clean_data_loses_none():
    simulate(policy := SkipNoisy(), lambda e: np.where(np.arange(1000) % 5 > 0, -5, 5) + JITTER, LABELS, 4)
    assert not len(policy.suspects)
    simulate(policy := SkipNoisy(), lambda e: 3 + 1.5 * JITTER, LABELS, 4)
    assert not len(policy.suspects) and set(policy.trust_labels(None)) == {1}


def test_no_class_loses_more_than_three_quarters(monkeypatch):
    monkeypatch.setattr("fastai_dynsample.judging.trust.trust_in", lambda p_wrong, _: np.zeros_like(p_wrong))
    simulate(policy := SkipNoisy(), lambda e: np.where(np.arange(1000) % 5 > 0, -5, 5) + JITTER, LABELS, 4)
    assert np.bincount(LABELS[policy.suspects]).tolist() == [375, 352, 22]


def test_the_same_doubt_counts_for_more_where_many_labels_are_wrong():
    def trust_in_the_last(wrong):
        margins = np.append((np.where(wrong, -5, 5) + 1.5 * JITTER)[:-1], -1.5)
        simulate(policy := SkipNoisy(), lambda e: margins, np.arange(1000) % 3, 3)
        return policy.trust_labels(None)[-1]

    assert trust_in_the_last(np.zeros(1000, bool)) > 0.9 > 0.6 > trust_in_the_last(np.arange(1000) % 4 == 0)


def test_the_same_doubt_counts_only_where_classes_are_really_confused():
    """A fifth of class 1 is labelled 0, and none of class 2. So 1-in-9 odds count against a 0 that looks like a 1."""
    real, labels = np.repeat([0, 1, 1, 2, 1, 2], [400, 80, 320, 400, 1, 1]), np.repeat([0, 1, 2, 0], [480, 320, 400, 2])
    pred = 8 * torch.nn.functional.one_hot(torch.tensor(real), 3).float()
    pred[-2:, 0] = 8 - np.log(9)
    y, policy = torch.tensor(labels), SkipNoisy()
    sampler, weights = PlanSampler(len(y), 100, policy, n_epoch=3, seed=0), torch.zeros(len(y))
    for _ in range(3):
        for idx in sampler:
            weights[idx] = sampler.weights(idx)
            sampler.update(idx, torch.zeros(len(idx)), pred=pred[idx], yb=y[idx])
    assert policy.suspects.tolist() == list(range(400, 480)) and set(weights[:400].tolist()) == {1}
    bayes = [1 / 9 / (1 / 9 + 1.8 * odds) for odds in (80.5 / 320.5, 0.5 / 400.5)]
    np.testing.assert_allclose(weights[-2:], bayes, atol=0.021)


def test_it_has_the_same_judge_as_label_issues():
    simulate(policy := SkipNoisy(), lambda e: np.where(WRONG, -3, 3) + 1.5 * JITTER, LABELS, 3)
    issues, trust = label_issues(policy).sort_index(), policy.trust_labels(None)
    assert len(policy.suspects) > 100 and issues.is_issue[policy.suspects].all()
    assert trust[~issues.is_issue.to_numpy(bool)].mean() > 0.95


def test_a_repeated_sample_may_first_favour_a_class_that_has_no_labels():
    y, policy = torch.tensor(LABELS), SkipNoisy()
    sampler = PlanSampler(len(y), 100, [policy, SampleByLoss(lambda loss: loss * 0 + 1, frac=2)], n_epoch=1, seed=0)
    seen = np.zeros(len(y), bool)
    for idx in sampler:
        pred = torch.nn.functional.one_hot(y[idx], 9) * torch.tensor(np.where(WRONG, -5, 5) + JITTER)[idx, None]
        for row, i in enumerate(idx):
            pred[row, 8], seen[i] = -9 if seen[i] else 0.1, True
        sampler.update(idx, torch.zeros(len(idx)), pred=pred, yb=y[idx])
    assert policy.suspects.tolist() == np.flatnonzero(WRONG).tolist()


def test_skip_easy_does_not_spend_its_budget_on_suspects():
    _, loaded = simulate([SkipNoisy(), SkipEasy()], lambda e: np.where(WRONG, -5, 5) + JITTER, LABELS, 12)
    assert WRONG[np.concatenate(loaded[6:])].mean() < 0.2


@pytest.mark.parametrize("rater", [SkipEasy, SampleByLoss])
def test_doubted_samples_are_not_taken_for_hard_ones(rater):
    """Their margins are too mild for them to be left out, and their losses are the highest."""

    def share_of_doubted(policies):
        _, loaded = simulate(policies, lambda e: np.where(WRONG, -1.8, 2.5) + JITTER / 10, LABELS, 12)
        return WRONG[np.concatenate(loaded[6:])].mean()

    alone, together = share_of_doubted([rater()]), share_of_doubted([rater(), noisy := SkipNoisy()])
    assert not len(noisy.suspects) and together - WRONG.mean() < 0.7 * (alone - WRONG.mean())


def test_errors_that_fall_on_hard_samples_are_found():
    """As with people's errors, the margins form no two groups: the samples nearest to another class get its label."""
    digits, truth = load_digits().data, digit_labels()
    centres = np.stack([digits[truth == c].mean(0) for c in range(10)])
    distances = np.linalg.norm(digits[:, None] - centres, axis=2) + np.random.default_rng(0).gumbel(
        0, 4, (len(truth), 10)
    )
    labels = np.where(np.arange(len(truth)) % 5 > 0, distances.argmin(1), truth)
    for policy in TrackSamples(), SkipNoisy():
        digits_learner(labels=labels).fit_one_cycle(8, 0.01, cbs=policy)
        issues = label_issues(policy)
        wrong = (labels != truth)[issues.sort_index()["item"]]
        assert f1_score(wrong, issues.sort_index().is_issue) > 0.5
    assert len(policy.suspects) > 30 and wrong[policy.suspects].mean() > 0.9


@pytest.mark.parametrize("signal, least_found", [(5, 0.8), (0, 0)])
def test_two_percent_positives(signal, least_found):
    """A quarter of the positives are labelled negative. With no signal, the model disputes every positive label."""
    positive, hidden = np.arange(4000) % 50 == 0, np.arange(4000) % 200 == 0
    x = torch.randn(4000, 5, generator=torch.Generator().manual_seed(0)) + signal * torch.tensor(positive)[:, None] / 2
    train = TfmdDL(TensorDataset(x, torch.tensor(positive & ~hidden).long()), 64, shuffle=True, num_workers=0)
    for policy in TrackSamples(), SkipNoisy():
        make_learner(DataLoaders(train, train.new(n=0)), out=2).fit_one_cycle(6, cbs=policy)
        flagged = label_issues(policy).sort_index().is_issue
        assert flagged[hidden].mean() >= least_found and flagged[positive & ~hidden].mean() < 0.1
        assert flagged[~positive].mean() < 0.02
    assert positive[policy.suspects].sum() == hidden[policy.suspects].sum()


def test_it_needs_classification():
    learn = make_learner(loss_func=MSELossFlat(), out=1)
    with pytest.raises(ValueError, match="SkipNoisy.*single-label classification"):
        learn.fit(4, cbs=SkipNoisy(start=0.5))
    assert learn.train_iter == 0
