"""Other people's datasets and loaders."""

from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from fastai.data.all import CategoryMap, DataLoaders, Datasets, TfmdDL, Transform
from PIL import Image
from support import Items, fit, make_learner, tensors
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = tensors(100, labels=np.arange(100) % 10 // 9)


def drawn(data, policy):
    return np.concatenate(list(dyn.PlanSampler(data, 10, policy, seed=0)))


def test_detection_targets_ask_for_labels():
    items = [
        (x, {"boxes": torch.zeros(1 + i % 2, 4), "labels": y.repeat(1 + i % 2) + 5})
        for i, (x, y) in enumerate(zip(X, Y))
    ]
    with pytest.raises(ValueError, match=r"\['boxes', 'labels'\].*`labels=`"):
        drawn(items, dyn.BalanceClasses())
    rows = drawn(items, dyn.BalanceClasses(labels=lambda item: item[1]["labels"]))
    assert Y[rows].bincount().tolist() == [50, 50]


def test_items_with_several_parts_that_could_be_the_label():
    site = torch.arange(100) % 4
    for data in TensorDataset(X, Y, site), list(zip(X, Y.tolist(), site.tolist())):
        with pytest.raises(ValueError, match="several parts that could be its label"):
            drawn(data, dyn.BalanceClasses())
        assert Y[drawn(data, dyn.BalanceClasses(labels=lambda item: item[1]))].sum() == 50
    assert Y[drawn(TensorDataset(X, X, Y), dyn.BalanceClasses())].sum() == 50


def test_an_index_after_the_target_is_not_taken_for_the_label():
    for target in Y, Y.float(), torch.stack([Y, 1 - Y], 1).float():
        with pytest.raises(ValueError, match="several parts that could be its label"):
            drawn(TensorDataset(X, target, torch.arange(100)), dyn.BalanceClasses())


def test_a_plain_loop_checks_targets_against_its_first_batch():
    class Renumbered(Items):
        def __getitem__(self, i):
            return self.x[i], i % 3

    loader = dyn.PlanLoader(Renumbered(X, Y), 32, dyn.BalanceClasses())
    idx, x, y = next(iter(loader))
    with pytest.raises(ValueError, match="`.targets` are not the classes"):
        loader.update(idx, yb=y)


@pytest.fixture
def table():
    return datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist(), "site": ["a", "b", "b", "b"] * 25})


def test_a_hugging_face_column_by_name(table):
    def refuse(batch):
        raise AssertionError("An item was loaded.")

    order = np.random.default_rng(0).permutation(100)[:80]
    for data, rows in (table, slice(None)), (table.select(order), order), (Subset(table, order.tolist()), order):
        assert (
            drawn(data, dyn.BalanceClasses(labels="label")).tolist()
            == drawn(len(Y[rows]), dyn.BalanceClasses(labels=Y[rows])).tolist()
        )
    rows = drawn(table.with_transform(refuse), dyn.BalanceClasses(labels=["site", "label"]))
    assert sorted(Counter(zip(rows % 4 > 0, Y[rows].tolist())).values()) == [33, 33, 34]
    with pytest.raises(ValueError, match=r"the columns are \['x', 'label', 'site'\]"):
        drawn(table, dyn.BalanceClasses(labels="labels"))
    with pytest.raises(ValueError, match=r"`labels=`, as one of the keys \['x', 'label', 'site'\]"):
        drawn(table, dyn.BalanceClasses())


def test_a_key_of_items_that_are_dicts(table):
    assert Y[drawn(list(table), dyn.BalanceClasses(labels="label"))].sum() == 50


def test_a_hugging_face_dataset_is_read_in_batches(table):
    reads = []
    data = table.with_transform(lambda batch: reads.append(len(batch["x"])) or {"x": torch.tensor(batch["x"])})
    for idx, batch in DataLoader(dyn.IndexedDataset(data), batch_sampler=dyn.PlanSampler(data, 20)):
        assert idx.tolist() == batch["x"][:, 0].tolist()
    assert reads == [20] * 5


@pytest.mark.parametrize("arrange, batched", [(list, True), (sorted, False)])
def test_another_getitems_is_used_only_if_it_keeps_the_order(arrange, batched):
    class Batched(Items):
        def __getitems__(self, idx):
            return [(self.x[i], self.targets[i]) for i in arrange(idx)]

    data = Batched(X, Y)
    for idx, x, _ in DataLoader(dyn.IndexedDataset(data), batch_sampler=dyn.PlanSampler(data, 20)):
        assert idx.tolist() == x[:, 0].tolist()
    assert (len(data.reads) == 1) == batched


def test_joined_image_folders_after_a_random_split(tmp_path):
    decoded = []
    for part, name, count in ("a", "cat", 20), ("a", "dog", 4), ("b", "cat", 12), ("b", "dog", 4):
        (tmp_path / part / name).mkdir(parents=True)
        for i in range(count):
            Image.new("L", (2, 2)).save(tmp_path / part / name / f"{part}{i}.png")
    folders = [
        ImageFolder(tmp_path / part, loader=lambda path: decoded.append(path) or torch.zeros(2)) for part in "ab"
    ]
    data, _ = random_split(ConcatDataset(folders), [30, 10], torch.Generator().manual_seed(0))
    loader = dyn.PlanLoader(data, 10, [dyn.BalanceClasses(shares={"cat": 1, "dog": 1}), dyn.TrackSamples()])
    assert len(loader) == 3 and decoded == []
    for idx, x, y in loader:
        assert y.sum() == 5
        loader.update(idx, x[:, 0], pred=x, yb=y)
    issues, files = (
        dyn.label_issues(loader.stats).sort_index(),
        [path for folder in folders for path, _ in folder.samples],
    )
    assert issues["item"].tolist() == [files[i] for i in data.indices]
    assert all(f"/{label}/" in item for item, label in zip(issues["item"], issues["label"]))


class Numbered(Transform):
    """A categoriser that is not fastai's."""

    vocab = CategoryMap(["common", "rare"])

    def encodes(self, name):
        return self.vocab.o2i[name]


class ArrayDatasets(Datasets):
    """As tsai's: it is indexed by a whole batch, and `splits` lists the rows of this split."""

    splits = property(lambda self: np.arange(len(self)))

    def __getitem__(self, idx):
        return X[idx], Y[idx]


class ArrayLoader(TfmdDL):
    """As tsai's: its items are indices, and unless it shuffles it loads a slice."""

    sampler = weights = partial_n = None
    sort = False

    def do_item(self, i):
        return i or 0

    def retain(self, batch, items):
        return batch

    def get_idxs(self):
        return self.shuffle_fn(np.arange(self.n)) if self.shuffle else np.arange(self.n)

    def shuffle_fn(self, idxs):
        return np.random.permutation(idxs)

    def create_batch(self, idx):
        if self.sort:
            idx.sort()
        return self.dataset[idx if self.shuffle else slice(idx[0], idx[0] + self.bs)]

    get_idxs.__module__ = shuffle_fn.__module__ = "tsai.data.core"


def array_learner(shuffle=True, **options):
    data = ArrayDatasets(range(100), [[], [lambda i: Numbered.vocab[int(Y[i])], Numbered()]], split_idx=0)
    loaders = ArrayLoader(data, 10, shuffle, num_workers=0), ArrayLoader(data, 10, num_workers=0)
    vars(loaders[0]).update(options)
    return make_learner(DataLoaders(*loaders, device="cpu"), out=2)


@pytest.mark.parametrize("sort", [False, True])
def test_a_loader_like_tsais(sort):
    spy = fit([dyn.BalanceClasses(), track := dyn.TrackSamples()], 1, array_learner(sort=sort))
    assert Y[spy.rows(0)].bincount().tolist() == [50, 50]
    assert dyn.label_issues(track).label.value_counts().to_dict() == {"common": 90, "rare": 10}


def test_a_loader_like_tsais_is_refused_where_a_plan_would_not_hold():
    assert fit(dyn.TrackSamples(), 1, array_learner(shuffle=False)).rows(0).tolist() == list(range(100))
    with pytest.raises(ValueError, match="does not load the indices that it is given"):
        fit(dyn.BalanceClasses(), 1, array_learner(shuffle=False))
    with pytest.raises(ValueError, match="tsai's `weights`"):
        fit(dyn.BalanceClasses(), 1, array_learner(weights=np.ones(100)))
