import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from applications import classification, multi_label, table, texts
from fastai.losses import MSELossFlat
from fastai.vision.all import ImageDataLoaders, Learner
from pictures import animal, conv_net
from support import fit, make_dls, make_learner, quiet

import fastai_dynsample as dyn
from fastai_dynsample.digits import digit_labels, digits_learner

PLANTED = np.arange(1, 1797, 10)


@pytest.fixture(scope="module")
def tracked():
    labels, track = digit_labels(), dyn.TrackSamples()
    labels[PLANTED] = (labels[PLANTED] + np.random.default_rng(0).integers(1, 10, len(PLANTED))) % 10
    digits_learner(labels=labels).fit_one_cycle(6, cbs=track)
    return track


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_the_audit_finds_planted_labels(tracked):
    issues = dyn.label_issues(tracked.stats)
    assert list(issues.columns) == ["item", "label", "suggested", "score", "is_issue"] and issues.index.name == "idx"
    assert sorted(issues.index) == list(range(1437)) and issues.score.is_monotonic_decreasing
    planted = issues["item"].isin(PLANTED)
    assert 2 * (planted & issues.is_issue).sum() / (planted.sum() + issues.is_issue.sum()) > 0.9
    assert (issues.suggested == digit_labels()[issues["item"]])[planted].mean() > 0.9


def test_an_audit_can_drive_pruning(tracked):
    prune = dyn.PruneSamples(lambda stats: dyn.label_issues(stats).score > 2)
    labels = digit_labels()
    labels[PLANTED] = (labels[PLANTED] + 1) % 10
    digits_learner(labels=labels).fit(2, cbs=prune)
    issues = dyn.label_issues(prune.stats)
    assert prune.pruned.tolist() == sorted(issues.index[issues.score > 2]) != []


def test_an_audit_says_what_it_needs():
    track = dyn.TrackSamples()
    with pytest.raises(ValueError, match="First fit with"):
        dyn.label_issues(track.stats)
    make_learner(loss_func=MSELossFlat(), out=1).fit(1, cbs=track)
    with pytest.raises(ValueError, match="needs classification stats"):
        dyn.plot_data_map(track.stats)
    fit(balance := dyn.BalanceClasses(), 1)
    with pytest.raises(ValueError, match="cannot be audited.*TrackSamples"):
        dyn.label_issues(balance)


def test_the_data_map_marks_the_suspects(tracked):
    _, ax = plt.subplots()
    assert dyn.plot_data_map(tracked.stats, ax=ax) is ax
    suspects = np.flatnonzero(dyn.label_issues(tracked.stats).is_issue.sort_index())
    points = np.column_stack([tracked.stats.variability, tracked.stats.confidence])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), points)
    np.testing.assert_allclose(ax.collections[1].get_offsets(), points[suspects])


def heights(ax):
    return {bars.get_label(): [bar.get_height() for bar in bars] for bars in ax.containers}


def test_the_sampling_plot_has_each_epochs_classes():
    fit(balance := dyn.BalanceClasses("under", start=0.5))
    assert heights(dyn.plot_sampling(balance.stats)) == {"0": [48, 24], "1": [24, 24], "2": [24, 24]}
    assert heights(ax := dyn.plot_sampling(balance.stats, figsize=(3, 2), shares=True))["0"] == pytest.approx(
        [50, 100 / 3]
    )
    assert tuple(ax.figure.get_size_inches()) == (3, 2)


def test_the_batch_plot_is_the_epoch_that_will_train():
    policy, dls = dyn.CycleClasses(2, 4, seed=0), make_dls()
    shown = heights(dyn.plot_batches(dls, policy))
    assert policy.stats is None
    labels = dls.train_ds.tensors[1].numpy()
    trained = np.array([np.bincount(labels[batch], minlength=3) for batch in fit(policy, 1).epochs[0]])
    assert shown == {str(c): trained[:, c].tolist() for c in range(3)}
    assert sum(map(sum, heights(dyn.plot_batches(dls.train, labels=np.arange(96) % 30)).values())) == 96


def test_images_are_shown_with_label_and_suggestion(tracked):
    _, axes = plt.subplots(1, 3)
    dyn.show_samples(tracked.stats, "suspect", max_n=3, ax=axes)
    top = dyn.label_issues(tracked.stats).head(3)
    assert [ax.get_title().split(",")[0] for ax in axes] == [
        f"{r.label} → {r.suggested}?\n#{r.Index}" for r in top.itertuples()
    ]
    assert all(len(ax.images) == 1 for ax in axes)


@pytest.mark.parametrize("count, note", [(8, ""), (9, "Showing 8 of the 9 samples. Raise `max_n` to see more.\n")])
def test_it_says_if_it_leaves_out_samples_that_you_named(tracked, capsys, count, note):
    dyn.show_samples(tracked.stats, range(count))
    assert capsys.readouterr().out == note


@pytest.mark.parametrize("application", [classification, multi_label])
def test_pruned_image_files(application, files):
    prune = dyn.PruneSamples(lambda s: np.arange(s.n) % 20 == 3)
    quiet(application(files)[0]).fit(1, cbs=prune)
    dyn.show_samples(prune, "pruned")
    assert [ax.get_title().split("#")[1].split(",")[0] for ax in plt.gcf().axes] == ["3", "23"]
    dyn.plot_batches(application(files)[0].dls, dyn.BalanceClasses())
    prune.stats.to_df().drop(prune.pruned)["item"].to_csv("kept.csv")
    assert len(pd.read_csv("kept.csv")) == 38 and pd.read_csv("kept.csv")["item"].str.endswith(".png").all()


@pytest.mark.parametrize("application, column", [(table, "row"), (texts, "input_0")])
@pytest.mark.parametrize("which, pick", [("hardest", np.nanargmax), ("easiest", np.nanargmin)])
def test_text_and_rows_come_as_a_table(application, column, which, pick):
    learn, _, identities = application(None)
    quiet(learn).fit(1, cbs=(track := dyn.TrackSamples()))
    shown, idx = dyn.show_samples(track, which, max_n=3), pick(track.stats.loss)
    assert shown.index[0] == idx and shown.label.iloc[0] == ("no" if identities[idx] % 4 else "yes")
    assert str(shown[column].iloc[0]).lstrip("w").replace(".", " ").split()[0] == str(identities[idx])


def test_show_samples_takes_rows_of_the_issues_and_names_the_cure_after_a_load(files):
    dls = ImageDataLoaders.from_path_func(files[0].parent, files, animal, bs=5, seed=0, num_workers=0)
    quiet(Learner(dls, conv_net(3))).fit(1, cbs=(track := dyn.TrackSamples()))
    rows = dyn.label_issues(track).head(3)
    dyn.show_samples(track, rows)
    assert [axis.get_title().split("#")[1].split(",")[0] for axis in plt.gcf().axes] == list(map(str, rows.index))
    dyn.save_sampling(track, "state.npz")
    dyn.load_sampling(later := dyn.TrackSamples(), "state.npz")
    with pytest.raises(ValueError, match="Attach the policy to a Learner"):
        dyn.show_samples(later)
