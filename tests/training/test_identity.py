"""State belongs to its data: other data is refused, and the same data with corrected labels goes on."""

import pickle
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import Categorize, ColReader, Datasets, MultiCategorize, OneHotEncode
from fastai.tabular.all import Normalize, TabularPandas
from support import FEW, POLICIES, ROOT, Items, fit, make_dls, make_learner, tensors
from torch.utils.data import ConcatDataset, TensorDataset

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = 120
TARGETS = {
    "classes": lambda rng: rng.integers(3, size=N),
    "values": lambda rng: rng.normal(size=N).astype(np.float32),
    "tags": lambda rng: (rng.random((N, 4)) < 0.4).astype(np.float32),
    "masks": lambda rng: rng.integers(2, size=(N, 20, 20)),
}


class Opaque:
    """Nothing can be read from it but its items."""

    def __init__(self, x, y, change=lambda x: x):
        self.get = lambda i: (change(x[i]), y[i])

    def __len__(self):
        return N

    def __getitem__(self, i):
        return self.get(i)


def frame_of(x, y):
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "text": [f"row {v:.5f}" for v in x[:, 0]], "y": list(y)})


def target_tfms(y):
    return [Categorize()] if y.ndim == 1 and y.dtype.kind == "i" else []


HOLDERS = {
    "tensors": lambda x, y: TensorDataset(torch.tensor(x), torch.tensor(y)),
    "opaque": Opaque,
    "joined": lambda x, y: ConcatDataset([HOLDERS["tensors"](x[part], y[part]) for part in (slice(50), slice(50, N))]),
    "getters": lambda x, y: Datasets(range(N), [[x.__getitem__], [y.__getitem__, *target_tfms(y)]]),
    "frame": lambda x, y: Datasets(frame_of(x, y), [[ColReader("text")], [ColReader("y"), *target_tfms(y)]]),
    "Hugging Face": lambda x, y: datasets.Dataset.from_dict({"x": x, "y": y}),
    "table": lambda x, y: TabularPandas(frame_of(x, y), [Normalize], [], ["a", "b"], "y"),
}
KINDS = [(holder, kind) for holder in HOLDERS for kind in TARGETS if holder != "table" or kind in ("classes", "values")]


def data_for(holder, kind, x_seed=0, y_seed=0):
    x = np.random.default_rng(x_seed).normal(size=(N, 6)).astype(np.float32)
    return HOLDERS[holder](x, TARGETS[kind](np.random.default_rng(100 + y_seed)))


def an_epoch(data, policy):
    sampler = dyn.PlanSampler(data, 40, policy)
    for batch in sampler:
        sampler.update(batch, torch.tensor(batch) / N)
    return sampler


def by_file(policy):
    dyn.save_sampling(policy, "state.npz")
    dyn.load_sampling(loaded := dyn.TrackSamples(), "state.npz")
    return loaded


@pytest.mark.parametrize(
    "carry", [lambda p: p, by_file, lambda p: pickle.loads(pickle.dumps(p))], ids=["live", "file", "pickle"]
)
@pytest.mark.parametrize("holder, kind", KINDS)
def test_other_data_of_the_same_length_is_refused(holder, kind, carry):
    an_epoch(data_for(holder, kind), track := dyn.TrackSamples())
    track = carry(track)
    for seeds in (1, 1), (0, 1):
        with pytest.raises(ValueError, match="other data"):
            an_epoch(data_for(holder, kind, *seeds), track)
    assert an_epoch(data_for(holder, kind), track).stats.epochs == 2


@pytest.mark.parametrize("holder, kind", KINDS)
def test_other_inputs_with_the_same_labels_are_refused(holder, kind):
    an_epoch(data_for(holder, kind), track := dyn.TrackSamples())
    with pytest.raises(ValueError, match="other data"):
        an_epoch(data_for(holder, kind, x_seed=1), track)


@pytest.mark.parametrize(
    "change",
    [lambda x: 3 * x - 7, lambda x: x[:4], lambda x: np.random.permutation(x), lambda x: x + np.random.randn(6)],
)
def test_new_units_sizes_and_augmentation_are_the_same_data(change):
    x, y = np.random.default_rng(0).normal(size=(N, 6)), np.arange(N) % 7
    an_epoch(Opaque(x, y), track := dyn.TrackSamples())
    assert an_epoch(Opaque(x, y, change), by_file(track)).stats.epochs == 2


def test_files_may_move_and_change_format_but_not_order():
    def files(folder, suffix, names=range(N)):
        frame = pd.DataFrame({"file": [f"{folder}/{i}.{suffix}" for i in names], "y": np.arange(N) % 3})
        return Datasets(frame, [[ColReader("file")], [ColReader("y"), Categorize()]])

    an_epoch(files("/data/large", "png"), track := dyn.TrackSamples())
    assert an_epoch(files("small", "jpg"), track).stats.epochs == 2
    with pytest.raises(ValueError, match="other data"):
        an_epoch(files("small", "jpg", range(N, 0, -1)), track)


def test_a_table_may_gain_a_feature():
    frame = frame_of(np.random.default_rng(0).normal(size=(N, 2)), np.arange(N) % 3)
    an_epoch(TabularPandas(frame, [], [], ["a"], "y"), track := dyn.TrackSamples())
    assert an_epoch(TabularPandas(frame, [Normalize], [], ["a", "b"], "y"), track).stats.epochs == 2


def test_the_same_dataset_again_loads_nothing():
    data, track = Items(*tensors(N)), dyn.TrackSamples()
    an_epoch(data, track), an_epoch(data, track), an_epoch(data, by_file(track))
    assert data.reads == []


FIXED = [0, 17, 58, 119]


@pytest.mark.parametrize(
    "holder, kind",
    [(h, k) for h, k in KINDS if k != "masks" and h in ("tensors", "joined", "frame", "table")]
    + [("getters", "classes")],
)
def test_corrected_samples_start_afresh_and_the_rest_go_on(holder, kind):
    x, y = np.random.default_rng(0).normal(size=(N, 6)).astype(np.float32), TARGETS[kind](np.random.default_rng(0))
    sampler = an_epoch(HOLDERS[holder](x, y), dyn.PruneSamples(lambda stats: stats.loss >= 0))
    state, y = sampler.state_dict(), y.copy()
    y[FIXED] = (y[FIXED] + 1) % (3 if kind == "classes" else 2)
    sampler = dyn.PlanSampler(HOLDERS[holder](x, y), 40, prune := dyn.PruneSamples(lambda stats: stats.loss >= 0))
    sampler.load_state_dict(state)
    assert sorted(next(iter(sampler))) == FIXED and len(prune.pruned) == N - 4
    assert np.flatnonzero(~prune.stats.has_loss).tolist() == FIXED and (prune.stats.seen == 1).all()


def test_a_file_whose_label_comes_from_its_name_or_a_dict():
    labels, names = {f"{i}.png": ["a", "b"][: 1 + i % 2] for i in range(N)}, [Path(f"x/{i}.png") for i in range(N)]
    data = Datasets(names, [[], [lambda path: labels[path.name], MultiCategorize(), OneHotEncode()]])
    an_epoch(data, track := dyn.TrackSamples())
    labels["0.png"] = ["b"]  # In place, between two fits
    len(dyn.PlanSampler(data, 40, track))
    assert np.flatnonzero(~track.stats.has_loss).tolist() == [0]


@pytest.mark.filterwarnings("ignore:.*keeps what it learned")
@pytest.mark.parametrize("name", [*FEW, "noisy", "prune_when", "by_loss", "auto"])
def test_corrected_labels_are_no_longer_flagged_or_left_out(name):
    x, right = tensors(96)
    wrong, policies = right.clone(), [*POLICIES[name](seed=0), dyn.TrackSamples()]
    wrong[bad := np.arange(1, 96, 12)] = 2

    def train(labels, epochs):
        dls = make_dls()
        dls.train.dataset.tensors = torch.cat([x[:, :1], 3 * torch.eye(4)[right]], 1), labels
        return fit(policies, epochs, make_learner(dls))

    train(wrong, 6)
    assert dyn.label_issues(policies[0]).is_issue[bad].sum() >= 3
    train(right, 3)
    issues = dyn.label_issues(policies[0])
    assert not issues.is_issue[bad].any() and issues.label[bad].tolist() == right[bad].tolist()
    assert not set(bad) & {i for policy in policies for i in vars(policy).get("suspects", ())}


def test_a_policy_that_cannot_forget_is_named():
    class Remember(dyn.SamplePolicy):
        def update_state(self, ctx):
            self.worst = ctx.stats.loss.copy()

    class Forget(Remember):
        def forget_relabelled(self, idx):
            self.forgotten = idx.tolist()

    x, y = tensors(N)
    an_epoch(TensorDataset(x, y), policies := [Remember(), Forget()])
    with pytest.warns(UserWarning, match="1 samples have a new label, and Remember keeps"):
        an_epoch(TensorDataset(x, torch.where(torch.arange(N) == 5, 2, y)), policies)
    assert policies[1].forgotten == [5]


def test_a_finished_checkpoint_is_not_taken_for_a_fit_on_corrected_labels():
    make_learner(make_dls(n=200)).fit(1, cbs=dyn.Checkpoint("fit.npz"))
    (dls := make_dls(n=200)).train.dataset.tensors[1][1] = 0
    with pytest.raises(ValueError, match="other labels"):
        make_learner(dls).fit(1, cbs=dyn.Checkpoint("fit.npz"))


def known_data(y=None):
    x = torch.arange(N * 6.0).view(N, 6).square() % 11
    return TensorDataset(x, torch.arange(N) % 7 / 4 if y is None else y)


def test_the_fixture_that_knows_its_data():
    """It holds one epoch of `known_data()`. Never write it again."""
    y = known_data().tensors[1]
    y[0] = 9.5
    dyn.load_sampling(track := dyn.TrackSamples(), ROOT / "tests" / "fixtures" / "sampling_v2_with_data.npz")
    with pytest.raises(ValueError, match="other data"):
        dyn.PlanSampler(TensorDataset(known_data().tensors[0].flip(0), y), 40, track)
    len(dyn.PlanSampler(known_data(y), 40, track))
    assert np.flatnonzero(~track.stats.has_loss).tolist() == [0]


def rare(seed):
    return (np.random.default_rng(seed).random(N) < 0.08) * 1


def named(names, y, seed=0):
    """Files by their names, each of which loads as an image."""
    images = dict(
        zip(
            names,
            np.random.default_rng(seed).random((N, 6, 6, 3))
            ** np.random.default_rng(seed).uniform(0.2, 5, (N, 1, 1, 1)),
        )
    )
    return Datasets(
        list(map(Path, names)),
        [[lambda path: images[str(path)]], [lambda path: y[names.index(str(path))], Categorize()]],
    )


@pytest.mark.parametrize("same_labels", [False, True])
@pytest.mark.parametrize("in_a_frame", [False, True])
@pytest.mark.parametrize("pattern", ["patient{}/image.png", "scans/1.2.840.{}.png", "pets/cat.{}.jpg"])
def test_other_files_are_refused_whatever_tells_them_apart(pattern, in_a_frame, same_labels):
    def files(first, y):
        frame = pd.DataFrame({"file": [pattern.format(first + i) for i in range(N)], "y": y})
        return (
            Datasets(frame, [[ColReader("file")], [ColReader("y"), Categorize()]])
            if in_a_frame
            else named(list(frame.file), y)
        )

    an_epoch(files(0, rare(0)), track := dyn.TrackSamples())
    with pytest.raises(ValueError, match="other data"):
        an_epoch(files(1000, rare(0 if same_labels else 1)), track)


def test_other_images_under_the_same_names_are_refused():
    names = [f"images/{i}.png" for i in range(N)]
    an_epoch(named(names, rare(0)), track := dyn.TrackSamples())
    with pytest.raises(ValueError, match="other data"):
        an_epoch(named(names, rare(0), seed=1), by_file(track))


def test_sparse_columns_and_rare_labels_do_not_agree_by_chance():
    def table(seed):
        rng = np.random.default_rng(seed)
        frame = (
            pd.DataFrame(rng.random((N, 6)) < 0.05, columns=list("abcdef"))
            .astype(int)
            .assign(g=rng.random(N), y=rare(seed))
        )
        return TabularPandas(frame, [], [], list("abcdefg"), "y")

    for make in table, lambda seed: Items(np.zeros(N), rare(seed)):
        an_epoch(make(0), track := dyn.TrackSamples())
        with pytest.raises(ValueError, match="other data"):
            an_epoch(make(1), track)


@pytest.mark.parametrize("change", [lambda x: x.transpose(2, 0, 1), lambda x: x[..., ::-1], lambda x: x[::2, ::2]])
def test_the_same_images_in_another_layout_go_on(change):
    x, y = np.array([image for image, _ in named([f"{i}.png" for i in range(N)], rare(0))]), np.zeros(N)
    an_epoch(Opaque(x, y), track := dyn.TrackSamples())
    assert an_epoch(Opaque(x, y, change), track).stats.epochs == 2


def test_saving_leaves_a_datasets_generator_alone_and_opens_no_file_that_workers_would_share():
    data = Opaque(np.zeros((N, 2)), np.zeros(N), lambda x: x + vars(data).setdefault("file", 1) * data.rng.random())
    data.rng = np.random.default_rng(0)
    assert '"is_loaded": true' in an_epoch(data, dyn.TrackSamples()).state_dict()["header"]
    assert data.rng.random() == np.random.default_rng(0).random() and not hasattr(data, "file")


@pytest.mark.parametrize(
    "make",
    [
        lambda y: Datasets(range(N), [[lambda i: i / 7], [lambda i: float(y[i])]]),
        lambda y: datasets.Dataset.from_dict({"x": np.arange(N), "labels": y}),
        lambda y: Items(np.zeros(N), y),
    ],
    ids=["a function's numbers", "Hugging Face", ".targets"],
)
def test_one_corrected_label_is_found_from_a_file(make):
    y = TARGETS["classes"](np.random.default_rng(0))
    an_epoch(make(y), track := dyn.TrackSamples())
    len(dyn.PlanSampler(make(np.where(np.arange(N) == 0, y + 1, y)), 40, track := by_file(track)))
    assert np.flatnonzero(~track.stats.has_loss).tolist() == [0]


def test_a_correction_that_renumbers_the_classes_starts_everything_afresh():
    def pets(first):
        frame = pd.DataFrame({"text": np.arange(N).astype(str), "y": [first, *["cat", "dog"] * N][:N]})
        return Datasets(frame, [[ColReader("text")], [ColReader("y"), Categorize()]])

    an_epoch(pets("Dog"), prune := dyn.PruneSamples(lambda stats: stats.loss >= 0))
    assert len(dyn.PlanSampler(pets("dog"), 1, prune)) == N and not prune.stats.has_loss.any()


@pytest.mark.parametrize("targets", [[{"boxes": torch.zeros(1, 4)}] * N, [torch.zeros(1 + i % 2, 4) for i in range(N)]])
def test_targets_that_are_no_labels_do_not_stop_a_policy_that_needs_none(targets):
    for _ in range(2):
        assert an_epoch(Items(np.zeros(N), targets), dyn.TrackSamples()).stats.has_loss.all()


def test_the_user_may_say_that_other_inputs_are_the_same_samples():
    an_epoch(data_for("tensors", "classes"), track := dyn.TrackSamples())
    with pytest.raises(ValueError, match="other data.*same_samples = True"):
        an_epoch(data_for("tensors", "classes", x_seed=1), track)
    track.same_samples = True
    assert an_epoch(data_for("tensors", "classes", x_seed=1), track).stats.epochs == 2
    with pytest.raises(ValueError, match="120 samples, against 96"):
        an_epoch(TensorDataset(*tensors(96)), track)


def images(seed, change=lambda x: x):
    return Opaque(np.random.default_rng(seed).random((N, 3, 4, 4)), np.zeros(N), change)


def test_images_with_equal_labels_are_told_apart_and_may_be_standardised():
    an_epoch(images(0), track := dyn.TrackSamples())
    for seed in range(1, 101):
        with pytest.raises(ValueError, match="other data"):
            dyn.PlanSampler(images(seed), 40, track)
    assert an_epoch(images(0, lambda x: (x - x.mean()) / x.std()), track).stats.epochs == 2


@pytest.mark.parametrize("make", [
    lambda k: TensorDataset(torch.arange(N * (4 + k)).view(N, -1) % 7, torch.zeros(N)),
    lambda k: TensorDataset(torch.arange(N)[:, None] + 500.0 * k, torch.zeros(N)),
    lambda k: Datasets(range(k * N, k * N + N), [[lambda i: np.random.rand(3)], [lambda i: 0.0]]),
], ids=["another width", "a later window of a trend", "other numbered items"])  # fmt: skip
def test_other_samples_that_look_alike_are_refused(make):
    an_epoch(make(0), track := dyn.TrackSamples())
    with pytest.raises(ValueError, match="other data"):
        an_epoch(make(1), track)
