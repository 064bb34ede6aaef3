"""Per-sample values as users hold them."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.all import (
    CategoryBlock,
    ColReader,
    DataBlock,
    DataLoader,
    DataLoaders,
    Datasets,
    RandomSplitter,
    TransformBlock,
)
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularPandas
from support import Items, fit, make_learner, tensors
from torch.utils.data import Subset, TensorDataset

from fastai_dynsample import BalanceClasses, BatchByBin, CycleClasses, PlanSampler, WeightSamples

n = 60
Y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [40, 14, 6]))
NAMES, RARE = np.array(["pear", "fig", "apple"])[Y], Y == 2
HOT = np.stack([Y == 0, np.arange(n) % 5 == 0, RARE], 1)


def plans(data, policy):
    sampler = PlanSampler(data, 8, policy, seed=0)
    return [list(sampler) for _ in range(2)]


@pytest.mark.parametrize("form, clean", [
    (Y.tolist(), Y), (torch.tensor(Y), Y), (list(torch.tensor(Y)), Y), (NAMES, Y), (NAMES.tolist(), Y), (Y * 7 - 3, Y),
    (Y[:, None], Y), (np.eye(3)[Y], Y), (np.eye(5, dtype=int)[Y].tolist(), Y), ([[name] for name in NAMES], Y),
    (pd.Categorical(NAMES, ["kiwi", "pear", "lime", "apple", "fig"]), Y), (pd.Series(NAMES, dtype="category"), Y),
    (pd.Series(NAMES, index=np.arange(n)[::-1] * 3), Y), (pd.Series(Y, dtype="Int64"), Y), (Y.astype(float), Y),
    (RARE, RARE * 1), (RARE.astype(np.float32), RARE * 1), (torch.tensor(RARE)[:, None].half(), RARE * 1),
    (HOT.astype(float), HOT), (pd.DataFrame(HOT), HOT), ([["abc"[j] for j in np.flatnonzero(row)] for row in HOT], HOT),
    ([set(np.flatnonzero(row).tolist()) for row in HOT], HOT),
])  # fmt: skip
def test_each_form_gives_the_plan_of_its_clean_form(form, clean):
    assert plans(n, BalanceClasses(labels=form)) == plans(n, BalanceClasses(labels=clean))


def frame():
    df = pd.DataFrame(
        {"row": np.arange(n) * 1.0, "name": NAMES, "w": np.arange(n) % 4 * 0.25, "a": Y == 0, "b": Y == 1, "c": RARE}
    )
    return df.assign(half=np.where(Y > 0, "x", "y"), gaps=np.where(np.arange(n) % 9, 1.0, np.nan))


def block_dataset(df, valid_pct=0.25):
    block = DataBlock(
        (TransformBlock, CategoryBlock),
        get_x=ColReader("row"),
        get_y=ColReader("name"),
        splitter=RandomSplitter(valid_pct, seed=0),
    )
    return block.datasets(df).train


def table_dataset(df, valid_pct=0.25):
    splits = RandomSplitter(valid_pct, seed=0)(df)
    return TabularPandas(df, [Categorify, FillMissing, Normalize], ["half"], ["w", "gaps"], "name", splits=splits).train


@pytest.mark.parametrize("make", [block_dataset, table_dataset])
@pytest.mark.parametrize("index", [np.arange(n), np.arange(n)[::-1] * 2, [f"id{i}" for i in range(n)]])
def test_values_line_up_with_a_shuffled_split(make, index):
    df = frame().set_axis(index)
    dataset = make(df)
    rows = dataset.items["row"].to_numpy().astype(int)
    expected = plans(dataset, BalanceClasses(labels=Y[rows]))
    for labels in (
        None,
        "name",
        ["a", "b", "c"],
        ["name", "half"],
        df.name,
        df.name.sample(frac=1, random_state=0),
        lambda row: row["name"],
    ):
        assert plans(dataset, BalanceClasses(labels=labels)) == expected
    sampler = PlanSampler(dataset, 45, WeightSamples("w"), shuffle=False)
    assert sampler.weights(next(iter(sampler))).tolist() == pytest.approx(df.w.iloc[rows].tolist(), rel=1e-6)
    with pytest.raises(ValueError, match="`labels` has missing values"):
        plans(dataset, BalanceClasses(labels="gaps"))
    with pytest.raises(ValueError, match="names the column 'nope'"):
        plans(dataset, BatchByBin("nope"))
    with pytest.raises(ValueError, match="lacks"):
        plans(dataset, BatchByBin(df.name.iloc[:20]))
    with pytest.raises(ValueError, match="split is shuffled"):
        plans(dataset, BatchByBin(sizes=[40, 5]))


def test_an_array_of_the_whole_source_is_mapped_through_the_split():
    subset = Subset(TensorDataset(torch.zeros(n), torch.tensor(Y)), np.random.default_rng(0).permutation(n)[:45])
    for dataset in block_dataset(frame()), subset:
        assert plans(dataset, BalanceClasses(labels=NAMES)) == plans(dataset, BalanceClasses())


def test_a_shuffled_table_takes_a_whole_source_array_only_if_a_column_confirms_it():
    df, splits = frame(), RandomSplitter(0.25, seed=0)(range(n))
    dls = TabularPandas(df, [], [], ["row", "w"], "name", splits=splits).dataloaders(8)
    learn = make_learner(dls)
    learn.model = type("Model", (torch.nn.Linear,), {"forward": lambda self, _, x: torch.nn.Linear.forward(self, x)})(
        2, 3
    )
    other = np.random.default_rng(0).random(n)
    with pytest.raises(ValueError, match=r"pd.Series\(values, index=df.index\)"):
        learn.fit(1, cbs=WeightSamples(other))
    for weights in pd.Series(other, index=df.index), df.w.to_numpy(), np.ones(n), np.where(df.name == NAMES[0], 2.0, 1):
        learn.fit(1, cbs=WeightSamples(weights))
    learn.fit(1, cbs=(balance := BalanceClasses(labels=NAMES)))
    counts = balance.stats.to_df().groupby("label").seen.sum()
    assert np.ptp(counts) <= 1 and len(counts) == 3


def test_an_array_that_could_be_read_either_way_is_refused():
    with pytest.raises(ValueError, match="either order"):
        plans(block_dataset(frame(), valid_pct=0), BalanceClasses(labels=Y))


@pytest.mark.parametrize("length", [2, 9])
def test_wrong_lengths(length):
    with pytest.raises(ValueError, match=rf"`weights` has {length} values.* 8 \(the training split\) or 10 "):
        plans(block_dataset(frame().iloc[:10], 0.2), WeightSamples(np.ones(length)))


@pytest.mark.parametrize(
    "form",
    [
        list,
        pd.Series,
        pd.Categorical,
        lambda v: [None if x is None else [x] for x in v],
        lambda v: np.array([np.nan if x is None else len(x) for x in v]),
    ],
)
@pytest.mark.parametrize("policy", [BalanceClasses, lambda labels: CycleClasses(2, 2, labels=labels)])
def test_missing_labels_are_counted_and_placed(form, policy):
    names = [None if i in (4, 17) else name for i, name in enumerate(NAMES)]
    with pytest.raises(ValueError, match=r"missing values: 2 \(at idx 4, 17\)"):
        plans(n, policy(labels=form(names)))


def test_labels_are_found_without_loading_inputs():
    dataset = Items(*tensors(labels=Y))
    assert plans(Subset(dataset, range(n)), BalanceClasses()) == plans(n, BalanceClasses(labels=Y))
    assert not dataset.reads


class Opaque:
    def __init__(self, skip):
        self._items = Items(*tensors(labels=Y), skip)

    def __len__(self):
        return n

    def __getitem__(self, i):
        return self._items[i]


def test_labels_are_read_in_one_pass_as_a_last_resort():
    dl = DataLoader(Opaque(skip=np.flatnonzero(RARE)[:2]), 4)
    spy = fit(BalanceClasses("under"), learn=make_learner(DataLoaders(dl, dl)))
    assert np.bincount(Y[spy.rows(1)]).tolist() == [4, 4, 4]


def test_a_float_target_is_binned():
    values = np.random.default_rng(0).exponential(size=2000)
    drawn = values[np.concatenate(plans(2000, BalanceClasses(labels=values))[0])]
    low, high = np.quantile(values, [0.01, 0.99])
    assert np.histogram(drawn.clip(low, high), 10, (low, high))[0].tolist() == [200] * 10
    with pytest.raises(ValueError, match="real numbers"):
        plans(2000, CycleClasses(2, 2, labels=values))


def test_datasets_with_no_split():
    dataset = Datasets(range(n), [[lambda i: float(i)], [lambda i: int(Y[i])]]).train
    assert plans(dataset, BalanceClasses()) == plans(n, BalanceClasses(labels=Y))


def test_normalized_columns_keep_their_digits():
    df = frame().assign(day=20240101 + np.arange(n) // 6, w=np.where(np.arange(n) == 0, 1e3, np.arange(n) / 1e3))
    dataset = TabularPandas(df, [Normalize], [], ["day", "w"], "name").train
    assert list(map(len, plans(dataset, BatchByBin("day"))[0])) == [6] * 10
    sampler = PlanSampler(dataset, n, WeightSamples("w"), shuffle=False)
    np.testing.assert_allclose(sampler.weights(next(iter(sampler))), df.w, atol=1e-4)


def test_an_index_that_is_named_idx_still_aligns():
    df = frame().rename_axis("idx")
    dataset = block_dataset(df)
    for labels in dataset.items.name, df.name.sample(frac=1, random_state=0), df[["a", "b", "c"]]:
        assert plans(dataset, BalanceClasses(labels=labels)) == plans(dataset, BalanceClasses())


def test_targets_that_the_items_do_not_follow_are_refused():
    class OneAgainstRest(Items):
        def __getitem__(self, i):
            return self.x[i], (self.targets[i] == 2).long()

    dl = DataLoader(OneAgainstRest(*tensors(labels=Y)), 8)
    with pytest.raises(ValueError, match="`.targets` are not the classes"):
        fit(BalanceClasses(), learn=make_learner(DataLoaders(dl, dl)))
    assert RARE[fit(BalanceClasses(labels=RARE), learn=make_learner(DataLoaders(dl, dl))).rows(0)].sum() == 30
