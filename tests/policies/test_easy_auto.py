import numpy as np
import pandas as pd
import pytest
import torch
from adapters import DATA, new_model, take_step
from fastai.callback.all import Callback, CSVLogger, ProgressCallback
from fastai.losses import L1LossFlat, MSELossFlat
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression
from support import Spy, assert_whole, make_dls, make_learner, quiet
from torch import nn

from fastai_dynsample import (
    BalanceClasses,
    BatchByLength,
    CycleClasses,
    EpochSize,
    KeepTogether,
    PlanLoader,
    PlanSampler,
    PruneSamples,
    SamplePolicy,
    SkipEasy,
    TrackSamples,
    WeightSamples,
    load_sampling,
    save_sampling,
)
from fastai_dynsample.core.budget import calibration, cross_entropy_squares
from fastai_dynsample.digits import digits_learner

N = 2000
LOSSES = np.random.default_rng(0).exponential(size=N) ** 2


def simulate(losses, epochs=4, company=(), auto=None, **options):
    """Each epoch's rows and their weights. `losses(epoch, step, idx)` stands for the model."""
    sampler, result = PlanSampler(N, 50, [auto or SkipEasy("auto"), *company], seed=0, **options), []
    for epoch in range(epochs):
        rows, weights = [], []
        for step, idx in enumerate(sampler):
            rows += idx
            weights += sampler.weights(idx).tolist()
            sampler.update(idx, losses(epoch, step, idx))
        result.append((np.array(rows), np.array(weights)))
    return result


def fixed(losses):
    return lambda epoch, step, idx: losses[idx]


def sizes(epochs):
    return [len(rows) for rows, _ in epochs]


def noise(rows, weights, losses):
    """The second moment of the epoch's mean gradient, if a gradient's square is its loss."""
    return np.mean(weights**2 * losses[rows]) / len(rows)


@settings(max_examples=12)
@given(st.floats(0.8, 3), st.integers(0, 99), st.booleans())
def test_a_short_epoch_has_the_mean_and_the_noise_of_a_full_one(power, seed, drop_last):
    losses = np.random.default_rng(seed).exponential(size=N) ** power
    _, full, *short = simulate(fixed(losses), 7, auto=(auto := SkipEasy("auto")), drop_last=drop_last)
    assert sorted(full[0]) == list(range(N)) and (full[1] == 1).all() and max(sizes(short)) < 0.95 * N
    had = [noise(*epoch, losses) / noise(*full, losses) for epoch in short]
    assert min(had) > 0.6 and max(had) < 1
    np.testing.assert_allclose(auto.stats.by_epoch().variance, [1, 1, *had], rtol=0.1)
    for values in losses, losses < np.median(losses):
        assert np.mean([np.mean(w * values[rows]) for rows, w in short]) == pytest.approx(values.mean(), rel=0.04)


def test_the_more_is_learned_the_more_it_skips():
    for hard in 10, 7, 4, 1:
        losses = 1.0 * (np.arange(N) % 10 < hard)
        q = np.sqrt(losses / losses.mean() + 0.15)
        want = (q.mean() ** 2 / np.mean(q**2)) ** 0.75
        assert sizes(simulate(fixed(losses), 3))[-1] / N == pytest.approx(want, rel=0.02)


@pytest.mark.parametrize(
    "losses",
    [
        lambda epoch, step, idx: np.zeros(len(idx)),
        lambda epoch, step, idx: 2.3 + 0.1 * np.sin(idx),
        lambda epoch, step, idx: np.full(len(idx), np.nan),
        lambda epoch, step, idx: np.full(len(idx), 0.9 ** (40 * epoch + step)),
    ],
    ids=["all learned", "all alike", "none finite", "all falling together"],
)
def test_where_nothing_can_be_skipped_each_sample_trains_once(losses):
    for rows, weights in simulate(losses, auto=(auto := SkipEasy("auto"))):
        assert sorted(rows) == list(range(N)) and (weights == 1).all()
    assert auto.share_saved == 0


@pytest.mark.parametrize("seed", range(4))
def test_losses_that_foretell_nothing_skip_nothing(seed):
    rng = np.random.default_rng(seed)
    assert sizes(simulate(lambda epoch, step, idx: rng.exponential(size=len(idx)) ** 2, 6)) == [N] * 6


def test_a_fixed_budget_draws_evenly_if_losses_foretell_nothing():
    rng, half = np.random.default_rng(0), SkipEasy(0.5)
    simulate(lambda epoch, step, idx: rng.exponential(size=len(idx)), 10, auto=half, n_epoch=10)
    variance = half.stats.by_epoch().variance
    assert variance[:4].max() > 2.05 and np.median(variance[4:]) == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("chance", [0.5, 1, 1.5])
def test_the_part_of_a_loss_that_is_chance_is_no_ground_for_skipping(chance):
    rng = np.random.default_rng(0)
    _, full, *short = simulate(lambda epoch, step, idx: LOSSES[idx] * rng.lognormal(0, chance, len(idx)), 7)
    assert max(noise(*epoch, LOSSES) for epoch in short) < noise(*full, LOSSES) and sizes(short)[-1] < 0.85 * N


@pytest.mark.parametrize("epochs, skips", [(3, False), (4, False), (5, True), (12, True)])
def test_it_does_not_start_for_a_small_saving_or_late_in_a_fit(epochs, skips):
    assert (min(sizes(simulate(fixed(LOSSES), epochs, n_epoch=epochs))) < N) == skips


def test_an_epoch_that_was_noisier_than_foretold_makes_the_next_longer():
    def drifting(epoch, step, idx):  # The hard samples change at every second epoch
        return np.roll(LOSSES, epoch // 2)[idx]

    epochs = sizes(simulate(drifting, 4, auto=(auto := SkipEasy("auto"))))
    assert auto.stats.by_epoch().variance[2] > 1.5 and epochs[2] < 0.8 * N and epochs[3] == N


def test_once_it_skips_it_does_not_jump_back_to_full_epochs():
    def evening_out(epoch, step, idx):
        return LOSSES[idx] + 0.5 * max(epoch - 2, 0) ** 2

    shares = np.array(sizes(simulate(evening_out, 12))) / N
    assert shares[2] < 0.8 and shares[-1] == 1 and shares[shares < 1].max() > 0.95


class TrueVariance(Callback):
    """From the gradient that autograd gives at the logits."""

    order, run_valid = 70, False

    def before_fit(self):
        self.epochs = []

    def before_train(self):
        self.epochs.append([])

    def after_loss(self):
        logits = self.pred.detach().requires_grad_()
        (grad,) = torch.autograd.grad(nn.functional.cross_entropy(logits, self.y, reduction="sum"), logits)
        self.epochs[-1] += zip(grad.square().sum(1).tolist(), self.learn.sample_weight.tolist())

    weighs_samples = True


def test_the_variance_in_the_stats_is_that_of_the_true_gradients():
    learn, auto, true = quiet(digits_learner()), SkipEasy("auto"), TrueVariance()
    learn.fit_one_cycle(8, cbs=[auto, true])
    table = auto.stats.by_epoch()
    found = [np.transpose(visits) for visits in true.epochs]
    want = [(g * w**2).sum() / (g * w).sum() * table.samples[0] / len(g) for g, w in found]
    np.testing.assert_allclose(table.variance, want, rtol=0.05)
    assert table.samples.iloc[-1] < 0.7 * table.samples[0] and table.variance[2:].mean() < 1
    save_sampling(auto, "state")
    load_sampling(loaded := SkipEasy("auto"), "state")
    pd.testing.assert_frame_equal(loaded.stats.by_epoch(), table)


@given(st.integers(0, 99), st.sampled_from([2, 3, 10, 100]), st.floats(0.5, 8))
def test_squared_gradients_from_the_scores(seed, classes, scale):
    logits = scale * torch.randn(200, classes, generator=torch.Generator().manual_seed(seed))
    y, probabilities = torch.zeros(200, dtype=torch.int64), logits.softmax(1)
    scores = (logits[:, 0] - logits[:, 1:].amax(1)).numpy(), probabilities[:, 0].numpy()
    got = cross_entropy_squares(nn.functional.cross_entropy(logits, y, reduction="none").numpy(), *scores)
    np.testing.assert_allclose(got, (probabilities - torch.eye(classes)[0]).square().sum(1), rtol=0.1, atol=1e-8)
    assert cross_entropy_squares(2 * nn.functional.cross_entropy(logits, y, reduction="none").numpy(), *scores) is None


@given(st.integers(0, 999))
def test_the_curve_is_the_isotonic_regression_of_the_bins(seed):
    rng = np.random.default_rng(seed)
    before, weights = np.repeat(np.arange(12.0), 20), rng.uniform(0.5, 2, 240)
    squares = rng.exponential(size=240) * (1 + before / 6)
    want = IsotonicRegression().fit(before, squares, weights).predict(range(12))
    np.testing.assert_allclose(calibration(before, squares, weights), [range(12), want], rtol=1e-5)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_scale_of_the_loss_is_irrelevant(scale):
    assert all(np.array_equal(a[0], b[0]) for a, b in zip(simulate(fixed(LOSSES)), simulate(fixed(scale * LOSSES))))


def test_negative_losses_are_measured_from_the_lowest():
    np.testing.assert_allclose(sizes(simulate(fixed(LOSSES - 5))), sizes(simulate(fixed(LOSSES))), rtol=0.01)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("huge", [1e6, 3e38])
def test_one_huge_loss_does_not_shrink_the_epoch(huge):
    epochs = simulate(fixed(np.where(np.arange(N) == 7, huge, LOSSES)))
    assert all(ours > 0.9 * usual for ours, usual in zip(sizes(epochs), sizes(simulate(fixed(LOSSES)))))
    assert all(np.sum(rows == 7) <= 3 for rows, _ in epochs)


def test_one_diverged_epoch_is_left_out():
    rng = np.random.default_rng(1)
    with pytest.warns(UserWarning, match="diverges"):
        epochs = simulate(lambda epoch, step, idx: 1e20 * rng.random(len(idx)) if epoch == 1 else LOSSES[idx], 7)
    assert sizes(epochs)[2] == sizes(epochs)[1] and sizes(epochs)[-1] == pytest.approx(
        sizes(simulate(fixed(LOSSES)))[-1], rel=0.1
    )


RARE = np.arange(N) % 10 == 0


@pytest.mark.parametrize("policy", [lambda: BalanceClasses(labels=RARE), lambda: CycleClasses(2, 25, labels=RARE)])
def test_an_easy_class_does_not_thin_a_hard_one_whose_share_is_fixed(policy):
    first, partly_seen, *later = sizes(simulate(fixed(1.0 * RARE), company=[policy()]))
    assert [first, *later] == [N] * 3 and partly_seen > 0.95 * N
    rows, weights = simulate(fixed(LOSSES), company=[policy()])[-1]
    assert len(rows) < 0.75 * N and RARE[rows].mean() == pytest.approx(0.5, abs=0.001)
    assert weights[RARE[rows]].mean() == pytest.approx(1)


def test_a_policy_can_ask_for_the_quotas_before_it_resizes():
    class Smallest(SamplePolicy):
        def resize_epoch(self, size, ctx):
            return size if ctx.natural_quotas is None else int(ctx.natural_quotas.counts.min())

    assert len(PlanSampler(N, 1, Smallest())) == N
    assert len(PlanSampler(N, 1, [Smallest(), BalanceClasses("under", labels=RARE)])) == RARE.sum()


def test_it_judges_what_selection_leaves():
    hard = np.arange(N) % 4 == 0
    prune = PruneSamples(lambda stats: stats.loss < 0.5)
    assert sizes(simulate(fixed(1.0 * hard), company=[prune])) == [N, *[hard.sum()] * 3]


def test_it_takes_a_share_of_an_epoch_size_and_reaches_every_sample():
    epochs = simulate(fixed(LOSSES), 12, [EpochSize(500)])
    assert sizes(epochs)[0] == 500 and sizes(epochs)[-1] < 350
    assert len(np.unique(np.concatenate([rows for rows, _ in epochs]))) == N


def test_whole_groups_are_skipped_without_bias():
    groups = np.argsort(np.argsort(LOSSES)) // 5
    _, _, *short = simulate(fixed(LOSSES), 9, [KeepTogether(groups)])
    assert_whole([rows for rows, _ in short], groups, N)
    assert max(sizes(short)) < 0.8 * N
    assert np.mean([np.mean(w * LOSSES[rows]) for rows, w in short]) == pytest.approx(LOSSES.mean(), rel=0.06)


def test_with_a_cap_on_tokens_the_weighted_steps_have_the_full_mean():
    lengths = 2 + 30 * (LOSSES > 1)
    policies, means = [SkipEasy("auto"), BatchByLength(lengths, max_tokens=128)], []
    sampler = PlanSampler(N, 50, policies, seed=0)
    for _ in range(5):
        means.append([])
        for idx in sampler:
            means[-1].append(np.mean(sampler.weights(idx).numpy() * LOSSES[idx]))
            sampler.update(idx, LOSSES[idx])
    np.testing.assert_allclose([np.mean(steps) for steps in means], LOSSES.mean(), rtol=0.08)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", [{"budget": "auto"}, {"budget": "auto", "start": 0.5}, {"budget": 0.4}])
def test_the_column_the_saving_and_the_schedule_follow_what_trained(options, drop_last):
    learn, easy, spy = make_learner(make_dls(300, drop_last=drop_last)), SkipEasy(**options), Spy()
    assert easy.share_saved == 0
    learn.fit_one_cycle(6, 0.02, cbs=[easy, spy, ProgressCallback(), CSVLogger("log.csv")])
    trained = [len(spy.rows(e)) for e in range(6)]
    assert pd.read_csv("log.csv").samples.tolist() == trained and trained[-1] < 260
    assert easy.share_saved == pytest.approx(1 - sum(trained) / 6 / (296 if drop_last else 300))
    assert max(learn.recorder.lrs) == pytest.approx(0.02, rel=0.01) and learn.recorder.lrs[-1] < 2e-5
    save_sampling(easy, "state")
    load_sampling(loaded := SkipEasy(**options), "state")
    assert loaded.share_saved == easy.share_saved


def test_what_one_fit_learned_shortens_the_first_epoch_of_the_next():
    learn, spy = make_learner(make_dls(300)), Spy()
    learn.fine_tune(6, 0.05, freeze_epochs=3, cbs=[SkipEasy("auto"), spy])
    assert len(spy.rows(0)) == 300 > len(spy.rows(3))


def test_a_plain_loops_position_runs_evenly_through_epochs_of_any_size():
    loader, model, positions = PlanLoader(DATA, 8, SkipEasy("auto"), seed=0), new_model(), []
    for _ in range(4):
        positions.append([])
        for batch in loader:
            positions[-1].append(loader.position)
            take_step(model, loader, *batch)
    assert len(positions[-1]) < len(positions[0]) and loader.position == 4
    for epoch, found in enumerate(positions):
        torch.testing.assert_close(found, [epoch + step / len(found) for step in range(len(found))])


def test_wrong_labels_pull_no_harder_than_in_plain_training():
    wrong = np.arange(N) % 5 == 0
    _, *short = simulate(fixed(np.where(wrong, 6, 0.1 * LOSSES)), 6)
    assert np.mean([weights[wrong[rows]].sum() / weights.sum() for rows, weights in short]) < 0.21


def test_another_policys_weights_count_in_the_size_of_a_gradient():
    weights = np.sqrt(LOSSES + 0.05)
    weighted = simulate(fixed(np.ones(N)), company=[WeightSamples(weights)])
    np.testing.assert_allclose(sizes(weighted), sizes(simulate(fixed(weights**2))), rtol=0.02)
    assert sizes(simulate(fixed(weights**2), company=[WeightSamples(1 / weights)])) == [N] * 4


@pytest.mark.parametrize(
    "loss_func, skips",
    [
        (MSELossFlat(), True),
        (nn.HuberLoss(delta=100), True),
        (L1LossFlat(), False),
        (nn.functional.l1_loss, False),
        (nn.HuberLoss(delta=1e-3), False),
        (nn.SmoothL1Loss(beta=1e-3), False),
    ],
)
def test_where_all_gradients_have_one_size_it_skips_nothing(loss_func, skips):
    learn = make_learner(
        make_dls(labels=3 * torch.randn(200, generator=torch.Generator().manual_seed(0))), loss_func, 1
    )
    learn.model.register_forward_hook(lambda module, x, out: out[:, 0])
    learn.fit(6, cbs=(auto := SkipEasy("auto")))
    assert (auto.share_saved > 0.1) if skips else auto.share_saved == 0


def test_asking_for_the_quotas_leaves_no_trace_on_a_users_balancer():
    class Counting(SamplePolicy):
        state_attrs, asked = ("asked",), 0

        def class_quotas(self, ctx):
            self.asked += 1

    simulate(fixed(LOSSES), company=[beside := Counting()])
    simulate(fixed(LOSSES), company=[alone := Counting()], auto=TrackSamples())
    assert beside.asked == alone.asked > 0


@pytest.mark.parametrize("budget", [0.5, 0.7])
def test_a_fixed_budget_reports_the_noise_that_it_had(budget):
    epochs = simulate(fixed(LOSSES), 8, auto=(easy := SkipEasy(budget)), n_epoch=8)
    full = noise(np.arange(N), 1, LOSSES)
    had = [noise(*epoch, LOSSES) / full for epoch in epochs]
    np.testing.assert_allclose(easy.stats.by_epoch().variance[3:], had[3:], rtol=0.2)


def test_a_figure_is_reported_once_an_epoch_and_only_after_it():
    class Reports(SamplePolicy):
        def update_state(self, ctx):
            ctx.report("variance", 3)

    class TooEarly(SamplePolicy):
        def select(self, ctx):
            ctx.report("size", 3)

    with pytest.raises(ValueError, match="reported twice"):
        simulate(fixed(LOSSES), company=[auto := Reports()])
    assert len(auto.stats.by_epoch()) == 0
    with pytest.raises(ValueError, match="in `update_state`"):
        simulate(fixed(LOSSES), company=[TooEarly()])


def test_a_misspelt_budget_names_auto():
    with pytest.raises(ValueError, match="`budget` must be 'auto'"):
        SkipEasy("Auto")
