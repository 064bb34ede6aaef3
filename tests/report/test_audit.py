"""The audit of each kind of task, through real fits. The oracles work from the outputs that a callback saw."""

import operator
import warnings
from collections import OrderedDict, namedtuple
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from applications import boxes, dice, ignored_pixels, texts
from fastai.callback.core import Callback
from fastai.data.all import DataLoaders, TfmdDL, set_seed
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, L1LossFlat, MSELossFlat
from fastai.vision import all as fv
from hypothesis import given
from hypothesis import strategies as st
from pictures import animal, conv_net, number
from support import ROOT, SyncCounter, make_dls, make_learner, parameters, quiet
from torch import nn
from torch.utils import data as tud

import fastai_dynsample as dyn
from fastai_dynsample.core.stats import SampleStats, Visits, record_visits, store_of

ROWS = 400
PLANTED = np.arange(7, ROWS, 20)
X = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(0))
X[:, :4] += X[:, :4].sign()  # No row is near a boundary
CLASSES = (X[:, 0] > 0).long() + 2 * (X[:, 1] > 0)
TOKENS = torch.randint(5, (ROWS, 9), generator=torch.Generator().manual_seed(0))


def learner(x, y, model, loss_func, bs=20):
    set_seed(0)
    loaders = (TfmdDL(tud.TensorDataset(x, y), bs, shuffle=shuffle, num_workers=0) for shuffle in (True, False))
    return quiet(Learner(DataLoaders(*loaders, device="cpu"), model(), loss_func))


def audited(learn, epochs=8, cbs=()):
    learn.fit_one_cycle(epochs, 0.05, cbs=[track := dyn.TrackSamples(), *cbs])
    return dyn.label_issues(track.stats)


def flagged(issues):
    return sorted(issues.index[issues.is_issue])


class Outputs(Callback):
    """Each epoch's outputs, by idx."""

    run_valid = False

    def __init__(self):
        self.seen = []

    def after_pred(self):
        if self.iter == 0:
            self.seen.append(torch.zeros(ROWS, *self.pred.shape[1:]))
        self.seen[-1][self.learn.sample_idx] = self.pred.detach()

    def averaged(self, measure):
        return np.average([measure(pred).numpy() for pred in self.seen], 0, np.arange(1, len(self.seen) + 1))


def tag_data():
    y = (X[:, :4] > 0).float()
    y[PLANTED, PLANTED % 3] = 1 - y[PLANTED, PLANTED % 3]
    return X, y, lambda: nn.Linear(6, 4)


def value_data():
    y = 50 + X @ torch.arange(6.0) / 4 + torch.sin(torch.arange(ROWS)) / 10
    y[PLANTED] += 4
    return X, y - 50, lambda: nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))


def token_data():
    y = torch.where(torch.arange(9) < 4 + torch.arange(ROWS)[:, None] % 6, TOKENS % 3, -100)
    y[PLANTED, 2] = (y[PLANTED, 2] + 1) % 3
    return TOKENS, y, lambda: nn.Embedding(5, 3)


def soft_data():
    classes = CLASSES.clone()
    classes[PLANTED] = 3 - classes[PLANTED]
    smoothing = (torch.arange(ROWS) % 50 == 49)[:, None] * 0.3  # Only 2% of the rows are soft
    return X, F.one_hot(classes) * (1 - smoothing) + smoothing / 4, lambda: nn.Linear(6, 4)


TASKS = {
    "tags": (tag_data, BCEWithLogitsLossFlat()),
    "values": (value_data, MSELossFlat()),
    "tokens": (token_data, CrossEntropyLossFlat()),
    "soft": (soft_data, nn.CrossEntropyLoss()),
}


def task_learner(name):
    data, loss_func = TASKS[name]
    return learner(*data(), loss_func)


def test_tags_name_the_doubted_one():
    (_, y, _), outputs = tag_data(), Outputs()
    issues = audited(task_learner("tags"), cbs=[outputs]).sort_index()
    np.testing.assert_allclose(issues.score, outputs.averaged(lambda p: (p * (1 - 2 * y)).amax(1)), atol=1e-4)
    assert flagged(issues) == PLANTED.tolist() and issues.tag[PLANTED].tolist() == (PLANTED % 3).tolist()
    assert issues.change[PLANTED].tolist() == ["remove" if y[i, i % 3] else "add" for i in PLANTED]
    assert [set(tags) for tags in issues.suggested] == [set(np.flatnonzero(row > 0)) for row in X[:, :4]]
    assert issues.tag.drop(PLANTED).isna().all()


def test_a_tag_that_is_not_learned_is_not_flagged_wholesale():
    x, y, _ = tag_data()
    rare = torch.arange(ROWS) % 40 == 0  # Nothing in the inputs tells these rows apart
    issues = audited(learner(x, torch.cat([y, rare[:, None]], 1), lambda: nn.Linear(6, 5), BCEWithLogitsLossFlat()), 12)
    assert (issues.sort_index().score[rare.numpy()] > 1).all() and issues.is_issue[np.flatnonzero(rare)].sum() <= 3


def test_values_get_a_suggestion():
    (_, y, _), outputs = value_data(), Outputs()
    issues = audited(task_learner("values"), cbs=[outputs]).sort_index()
    assert flagged(issues) == PLANTED.tolist() and np.array_equal(issues.label, y)
    np.testing.assert_allclose(issues.suggested[PLANTED], y[PLANTED] - 4, atol=0.8)
    correction, latest = issues.suggested - outputs.averaged(lambda pred: pred), outputs.seen[-1].numpy()
    np.testing.assert_allclose(correction, np.polyfit(latest, correction, 1)[0] * (latest - latest.mean()), atol=1e-4)


@pytest.mark.parametrize("typo", [0, 1e6])
def test_extreme_values_are_not_blamed_for_a_slow_start(typo):
    x, y, model = value_data()
    y = 3 * y
    y[PLANTED] -= 10  # These are off by 2, and the targets' deviation is 7
    y[PLANTED[0]] += typo
    issues = audited(learner(x, y, model, L1LossFlat()), 14).sort_index()
    assert flagged(issues) == PLANTED.tolist()
    np.testing.assert_allclose(issues.suggested[PLANTED[1:]], y[PLANTED[1:]] - 2, atol=0.7)


def test_a_row_with_two_wrong_values_is_flagged():
    y = X[:, :2] + torch.sin(torch.arange(2 * ROWS)).view(-1, 2) / 10
    y[PLANTED] += 6
    assert flagged(audited(learner(X, y, lambda: nn.Linear(6, 2), L1LossFlat()), 12)) == PLANTED.tolist()


@pytest.mark.parametrize("task", ["classes", "tokens", "masks"])
def test_a_class_that_a_function_ignores_is_left_out_as_with_the_stock_loss(task):
    if task == "classes":
        x, y, _ = soft_data()
        data = x, torch.where(torch.arange(ROWS) % 10 == 0, 0, y.argmax(1) + 1), lambda: nn.Linear(6, 5)
    else:
        x, y, _ = token_data()
        x, y = F.one_hot(x).float().transpose(1, 2), (y + 1).clamp(min=0)
        data = x, y, lambda: nn.Conv1d(5, 4, 1)
        if task == "masks":
            data = x.unflatten(2, (3, 3)), y.view(-1, 3, 3), lambda: nn.Conv2d(5, 4, 1)
    losses = nn.CrossEntropyLoss(ignore_index=0), lambda pred, y: F.cross_entropy(pred, y, ignore_index=0)
    stock, issues = (audited(learner(*data, loss_func)).sort_index() for loss_func in losses)
    assert flagged(issues) == PLANTED.tolist()
    np.testing.assert_allclose(issues.score, stock.score, atol=1e-4)


def test_soft_targets_under_the_kl_divergence():
    x, y, model = soft_data()
    loss_func = nn.KLDivLoss(reduction="batchmean")
    issues = audited(learner(x, 0.8 * y + 0.05, lambda: nn.Sequential(model(), nn.LogSoftmax(1)), loss_func))
    assert flagged(issues) == PLANTED.tolist()


def test_each_of_several_outputs_is_judged_on_its_own_scale():
    noise = torch.sin(torch.arange(ROWS)[:, None] * torch.tensor([1, 1.7])) * torch.tensor([2, 0.02])
    y = X[:, :2] * torch.tensor([3, 0.3]) + noise
    y[PLANTED, 1] += 0.8  # Less than the first output's noise
    issues = audited(learner(X, y, lambda: nn.Linear(6, 2), L1LossFlat()), 12)
    assert flagged(issues) == PLANTED.tolist() and set(issues.target[PLANTED]) == {1}
    np.testing.assert_allclose(issues.suggested[PLANTED], y[PLANTED, 1] - 0.8, atol=0.15)


def test_tokens_are_ranked_and_padding_is_ignored():
    (_, y, _), outputs = token_data(), Outputs()
    issues = audited(task_learner("tokens"), cbs=[outputs]).sort_index()

    def soft_maximum(pred):
        gaps = [p[t >= 0].amax(1) - p[t >= 0][range((t >= 0).sum()), t[t >= 0]] for p, t in zip(pred, y)]
        return torch.stack([gap.exp().mean().log() for gap in gaps])

    np.testing.assert_allclose(issues.score, outputs.averaged(soft_maximum), atol=1e-4)
    found = issues.loc[PLANTED]
    assert flagged(issues) == PLANTED.tolist() and set(found.position) == {2}
    assert (
        found.label.tolist() == y[PLANTED, 2].tolist() and found.suggested.tolist() == (TOKENS[PLANTED, 2] % 3).tolist()
    )


@pytest.mark.parametrize("binary", [False, True])
def test_masks_are_ranked_even_with_as_many_classes_as_columns(binary):
    x = torch.randn(ROWS, 1, 2, 2, generator=torch.Generator().manual_seed(0)).sign()
    y = (x > 0).float() if binary else (x[:, 0] > 0).long()
    y[PLANTED, ..., 1, 0] = 1 - y[PLANTED, ..., 1, 0]
    loss_func = nn.BCEWithLogitsLoss() if binary else CrossEntropyLossFlat(axis=1)
    issues = audited(learner(x, y, lambda: nn.Conv2d(1, 2 - binary, 1), loss_func))
    assert flagged(issues) == PLANTED.tolist() and set(issues.position[PLANTED]) == {2}


@pytest.mark.parametrize("application", [ignored_pixels, dice])
def test_a_masks_classes_have_their_names(application, files):
    learn = quiet(application(files)[0])
    for issues in audited(learn, 2), dyn.label_issues(learn):
        assert set(issues.label) | set(issues.suggested) <= {"off", "on"} and issues.score.notna().all()
        assert set(issues["item"]) < set(files)


def test_soft_targets_count_as_their_largest_class():
    issues = audited(task_learner("soft")).sort_index()
    assert flagged(issues) == PLANTED.tolist() and issues.suggested[PLANTED].tolist() == CLASSES[PLANTED].tolist()
    assert issues.label.tolist() == soft_data()[1].argmax(1).tolist()


def test_a_smoothed_binary_target_and_one_that_leans_no_way():
    y = torch.where(X[:, 0] > 0, 0.9, 0.1)
    y[PLANTED], y[0] = 1 - y[PLANTED], 0.5
    issues = audited(learner(X, y, lambda: nn.Linear(6, 1), BCEWithLogitsLossFlat()))
    assert flagged(issues) == PLANTED.tolist() and issues.index[-1] == 0 and np.isnan(issues.score[0])


UNNAMED = {
    "tags": lambda p, y: F.binary_cross_entropy_with_logits(p, y, reduction="none").mean(1),
    "values": lambda p, y: (p - y).cosh().log(),
    "tokens": lambda p, y: F.cross_entropy(p.mT, y, reduction="none").sum(1) / (y >= 0).sum(1),
    "soft": lambda p, y: -(y * p.log_softmax(1)).sum(1),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_plain_loop_is_audited_by_the_values_of_its_loss(name):
    set_seed(0)
    x, y, model = TASKS[name][0]()
    loader = dyn.PlanLoader(tud.TensorDataset(x, y), 20, dyn.TrackSamples(), seed=0)
    optimiser = torch.optim.Adam((model := model()).parameters(), 0.05)
    for _ in range(6):
        for idx, xb, yb in loader:
            losses = UNNAMED[name](pred := model(xb), yb)
            optimiser.zero_grad()
            losses.mean().backward()
            optimiser.step()
            loader.update(idx, losses, pred=pred, yb=yb)
    issues = dyn.label_issues(loader.stats)
    assert set(issues.index[: len(PLANTED)]) == set(PLANTED)
    assert list(issues.columns) == list(audited(task_learner(name), 1).columns)


@pytest.mark.parametrize("name", TASKS)
def test_tracking_changes_nothing_and_reads_nothing_in_mid_epoch(name):
    class Count(Callback):
        order = -10

        def before_batch(self):
            counts.append(counter.count) if self.training and self.iter else None

    plain, learn, waits = task_learner(name), task_learner(name), []
    for fitted, policies in (plain, []), (learn, [dyn.TrackSamples()]):
        counts = []
        set_seed(0)
        with SyncCounter() as counter:
            fitted.fit(1, cbs=[*policies, Count()])
        waits.append(counts[-1] - counts[0])
    assert waits[1] <= waits[0] and torch.equal(parameters(plain), parameters(learn))
    assert sum(array.nbytes for array in store_of(policies[0].stats).arrays.values()) <= 48 * ROWS


@pytest.mark.parametrize("name", TASKS)
def test_saved_stats_give_the_same_audit(name):
    learn = task_learner(name)
    learn.fit(3, 0.05, cbs=(track := dyn.TrackSamples()))
    dyn.save_sampling(track, "state")
    dyn.load_sampling(loaded := dyn.TrackSamples(), "state")
    with pytest.warns(UserWarning, match="without their data"):
        issues = dyn.label_issues(loaded)
    columns = issues.columns.difference(["item", *["label", "suggested"] * (name == "tags")])
    pd.testing.assert_frame_equal(issues[columns], dyn.label_issues(track)[columns])


@pytest.mark.parametrize("name", TASKS)
def test_two_ranks_and_a_resume_in_mid_epoch_measure_the_same(name):
    """`gather` stands for a second rank that measured the same rows."""
    set_seed(0)
    x, y, model = TASKS[name][0]()
    pred = model()(x).detach()

    def sampler():
        return dyn.PlanSampler(ROWS, 20, dyn.TrackSamples(), seed=0, rank=0, world_size=2, gather=lambda t: [t, t])

    def run(sampler, steps=None):
        for idx in islice(sampler, steps):
            sampler.update(idx, UNNAMED[name](pred[idx], y[idx]), pred=pred[idx], yb=y[idx])
        return sampler

    (resumed := sampler()).load_state_dict(run(sampler(), 4).state_dict())
    issues = dyn.label_issues(run(sampler()).stats)
    pd.testing.assert_frame_equal(dyn.label_issues(run(resumed).stats), issues)
    assert issues.score.notna().sum() == ROWS // 2


def test_the_version_2_fixture_is_audited():
    """It holds three epochs of the 'tags' task. Never write it again."""
    task_learner("tags").add_cb(track := dyn.TrackSamples())
    dyn.load_sampling(track, ROOT / "tests" / "fixtures" / "sampling_v2.npz")
    issues = dyn.label_issues(track).head(len(PLANTED)).sort_index()
    assert issues.index.tolist() == PLANTED.tolist() and issues.tag.tolist() == (PLANTED % 3).tolist()


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9), st.integers(0, 1)), max_size=12), max_size=4))
def test_a_doubt_is_averaged_since_the_label_last_changed(epochs):
    stats, runs = SampleStats(4), [[] for _ in range(4)]
    for visits in epochs:
        idx, doubt, mark = np.array(visits, int).reshape(-1, 3).T
        record_visits(stats, Visits(idx, task="tags", doubts=np.float32([doubt, idx, mark, mark, mark])))
        for i, *visit in visits:
            runs[i] = [*runs[i], visit] if runs[i] and runs[i][-1][1] == visit[1] else [visit]
    want = [np.average([d for d, _ in run], weights=range(1, len(run) + 1)) if run else np.nan for run in runs]
    np.testing.assert_allclose(store_of(stats).read("doubt"), want, atol=1e-4)
    assert store_of(stats).read("doubted").tolist() == list(map(len, runs))


class Wrapped(nn.Linear):
    def __init__(self, wrap):
        super().__init__(6, 4)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x), -super().forward(x))


Named = namedtuple("Named", "aux logits")
OUTPUTS = {  # How the scores are returned, and how to get them back
    "tuple": (lambda scores, aux: (aux, scores), operator.itemgetter(1)),
    "dict": (lambda scores, aux: {"aux": aux, "out": scores}, operator.itemgetter("out")),
    "key": (lambda scores, aux: OrderedDict(aux=aux, logits=scores), operator.itemgetter("logits")),
    "field": (lambda scores, aux: Named(aux, scores), operator.attrgetter("logits")),
}


def wrapped_learner(form, said, **options):
    (wrap, pick), (x, y, _) = OUTPUTS[form], soft_data()
    loss_func = dyn.UnreducedLoss(
        lambda out, y: F.cross_entropy(pick(out), y, **options), logits=pick if said else None
    )
    return learner(x, y.argmax(1), lambda: Wrapped(wrap), loss_func)


@pytest.mark.parametrize("form, said", [*((form, False) for form in OUTPUTS), ("tuple", True), ("dict", True)])
def test_a_structured_output_is_audited_as_its_scores_alone_are(form, said):
    x, y, model = soft_data()
    plain, learn = learner(x, y.argmax(1), model, nn.CrossEntropyLoss()), wrapped_learner(form, said)
    for each in plain, learn:
        each.dls.train.rng.seed(0)
        each.fit(3, 0.05, cbs=(policy := dyn.SkipNoisy(seed=0)))
        each.issues = dyn.label_issues(policy), dyn.label_issues(each)
        assert set(policy.suspects) <= set(PLANTED) and len(policy.suspects) > 10
    for got, want in zip(learn.issues, plain.issues):
        pd.testing.assert_frame_equal(got.sort_index(), want.sort_index(), atol=1e-4)


def test_an_attribute_named_logits_is_found_in_a_plain_loop():
    sampler, y = dyn.PlanSampler(4, 4, dyn.TrackSamples()), torch.tensor([0, 1, 1, 0])
    for idx in sampler:
        sampler.update(idx, torch.ones(4), pred=SimpleNamespace(logits=torch.eye(2)[y[idx]] * 3), yb=y[idx])
    assert sampler.stats.margin.tolist() == [3] * 4


def test_a_tuple_whose_loss_does_not_show_its_logits_says_what_to_pass():
    with pytest.warns(UserWarning, match="returns a tuple.*logits="), pytest.raises(ValueError, match="logits="):
        audited(wrapped_learner("tuple", False, label_smoothing=0.5), 1)
    with pytest.raises(ValueError, match="SkipNoisy.*logits="):
        (learn := wrapped_learner("dict", False, label_smoothing=0.5)).fit(1, cbs=dyn.SkipNoisy())
    assert learn.train_iter == 0
    with pytest.raises(TypeError, match="`logits`"):
        dyn.UnreducedLoss(F.cross_entropy, logits=0)


def shifted_tokens(files):
    return learner(TOKENS, TOKENS, lambda: nn.Embedding(5, 5), lambda p, y: F.cross_entropy(p[:, :-1].mT, y[:, 1:]))


def hinge(files):
    return learner(X, X[:, :1].sign(), lambda: nn.Linear(6, 1), lambda p, y: (1 - p * y / 9).relu().mean())


@pytest.mark.parametrize("make, why", [
    (hinge, "not known to be"),
    (lambda files: quiet(boxes(files)[0]), "a batch has 2 targets"),
    (shifted_tokens, r"shape \(20, 9, 5\).*not known to be"),
])  # fmt: skip
def test_a_task_that_cannot_be_audited_says_why(make, why, files):
    with pytest.raises(ValueError, match=f"cannot be audited: .*{why}"):
        audited(learn := make(files), 1)
    with pytest.raises(ValueError, match=f"cannot be audited: .*{why}"):
        dyn.label_issues(learn)


@pytest.mark.parametrize("name", TASKS)
def test_the_validation_set_of_each_task(name):
    learn = task_learner(name)
    learn.fit_one_cycle(8, 0.05)
    before, last, issues = parameters(learn), learn.final_record, dyn.label_issues(learn, ds_idx=1)
    assert len(learn.recorder.values) == 8 and learn.final_record == last
    assert set(issues.index[: len(PLANTED)]) == set(PLANTED) >= set(flagged(issues)) != set()
    assert torch.equal(before, parameters(learn))


@pytest.mark.parametrize("loader", [
    lambda data: TfmdDL(data, 7, shuffle=True, drop_last=True, num_workers=0),
    lambda data: tud.DataLoader(data, 7, shuffle=True, drop_last=True),
    lambda data: dyn.IndexedDL(TfmdDL(data, 7, num_workers=0)),
])  # fmt: skip
def test_any_loader_is_predicted_once_a_sample_in_eval_mode(loader):
    learn = make_learner(norm=True, cbs=dyn.SkipEasy(), metrics=lambda pred, y: 1 / 0)
    x, y = (data := make_dls(seed=3).train_ds).tensors
    issues, pred = dyn.label_issues(learn, dl=loader(data)).sort_index(), learn.model.eval()(x).detach()
    own, best = pred[range(len(y)), y], pred.scatter(1, y[:, None], -torch.inf).amax(1)
    np.testing.assert_allclose(issues.score, best - own, atol=1e-5)
    assert issues.label.tolist() == y.tolist() and learn.skip_easy.stats is None


def test_a_sorted_text_loader_keeps_its_rows_apart():
    learn = quiet(texts(None)[0])
    probabilities, y = learn.get_preds()
    issues = dyn.label_issues(learn).sort_index()
    assert issues["item"].tolist() == learn.dls.valid_ds.items.index.tolist()
    assert issues.label.tolist() == learn.dls.valid_ds.items.y.tolist()
    np.testing.assert_allclose(issues.score, -probabilities[range(len(y)), y].logit(), atol=1e-4)


def test_rows_of_a_dataframe_show_their_key_and_their_file(files):
    df = pd.DataFrame({"name": [f.stem for f in files], "kind": map(animal, files)}, [f"k{number(f)}" for f in files])
    dls = fv.ImageDataLoaders.from_df(df, files[0].parent, suff=".png", bs=8, seed=0, num_workers=0)
    learn = quiet(Learner(dls, conv_net(3)))
    for issues in (
        audited(learn, 1),
        dyn.label_issues(learn),
        dyn.label_issues(learn, dl=dls.test_dl(df, with_labels=True)),
    ):
        assert list(issues.columns[:3]) == ["item", "file", "label"]
        assert issues[["file", "label"]].values.tolist() == df.loc[issues["item"]].values.tolist()
    assert len(issues) == len(df)
    with warnings.catch_warnings(action="ignore"):
        dyn.show_samples(learn, [3])
    assert fv.plt.gca().get_title().endswith("\n" + dls.valid_ds.items.name.iloc[3])
    fv.plt.close()
    with pytest.raises(ValueError, match="with_labels=True"):
        dyn.label_issues(learn, dl=dls.test_dl(df))


@pytest.mark.parametrize("call, error, message", [
    (lambda learn: dyn.label_issues(learn, 2), ValueError, "`ds_idx` is 2"),
    (lambda learn: dyn.label_issues(learn, 1, dl=learn.dls.valid), ValueError, "not both"),
    (lambda learn: dyn.label_issues(learn, dl=learn.dls.valid_ds), TypeError, "Expected a fastai or torch DataLoader"),
    (lambda learn: dyn.label_issues(learn, dl=TfmdDL([], 2)), ValueError, "no samples"),
    (lambda learn: dyn.label_issues(dyn.TrackSamples(), 1), TypeError, "pass the Learner first"),
])  # fmt: skip
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(make_learner())


def test_of_two_heads_the_one_that_counts_most_is_audited():
    x, y, _ = soft_data()
    y, heads = y.argmax(1), lambda: Wrapped(lambda main, aux: (aux.roll(1, 1), main))
    learn = learner(x, y, heads, lambda out, y: 0.4 * F.cross_entropy(out[0], y) + F.cross_entropy(out[1], y) + 1)
    learn.fit(1, 0, cbs=(track := dyn.TrackSamples()))
    assert track.stats.predicted.tolist() == learn.model(x)[1].argmax(1).tolist()
