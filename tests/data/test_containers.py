"""Whatever holds a per-sample value, the plan is that of its clean form. What is ambiguous gets a message."""

import io
from decimal import Decimal
from enum import Enum

import datasets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from fastai.losses import LabelSmoothingCrossEntropy, MSELossFlat
from fastai.tabular.all import Categorify, CategoryBlock, FillMissing, Normalize, TabularPandas
from support import fit, make_dls, make_learner
from torch.utils.data import Subset, TensorDataset

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(2, 32), [12, 3, 3] * 10))  # Too many to pass for bins
N = len(IDS)
SIZES = ["small", "medium", "large"]


def planned(policy, data=N):
    sampler = dyn.PlanSampler(data, 16, policy, seed=0)
    return [(batch, sampler.weights(batch).tolist()) for batch in sampler]


def hugging_face(values, **options):
    return datasets.Dataset.from_dict({"v": values}, **options)["v"]


HOLDERS = {  # Each is given a list, in which None is a missing value
    "list": list,
    "list with NaN": lambda v: [np.nan if cell is None else cell for cell in v],
    "objects": lambda v: np.array(v, object),
    "masked": lambda v: np.ma.masked_equal([-1 if cell is None else cell for cell in v], -1),
    "masked column": lambda v: HOLDERS["masked"](v)[:, None],
    "nullable": lambda v: pd.Series(v, dtype="Int64"),
    "nullable array": lambda v: pd.array(v, dtype="UInt8"),
    "nullable frame": lambda v: pd.DataFrame({"v": pd.array(v, dtype="Int32")}),
    "categorical": lambda v: pd.Series(v, dtype="Int64").astype("category"),
    "pandas on Arrow": lambda v: pd.Series(v, dtype="int64[pyarrow]"),
    "Arrow": pa.array,
    "Arrow chunks": lambda v: pa.chunked_array([v[:50], v[50:]]),
    "Arrow table": lambda v: pa.table({"v": v}),
    "Arrow scalars": lambda v: list(pa.array(v)),
    "Hugging Face": hugging_face,
}
USES = {
    "labels": lambda v: dyn.BalanceClasses(labels=v),
    "cycled": lambda v: dyn.CycleClasses(4, 4, labels=v, shuffle=False),
    "bins": dyn.BatchByBin,
    "groups": dyn.KeepTogether,
    "weights": dyn.WeightSamples,
    "lengths": dyn.BatchByLength,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_integers_stay_integers_and_a_gap_is_a_gap(holder, use):
    hold, make, values = HOLDERS[holder], USES[use], IDS.tolist()
    assert planned(make(hold(values))) == planned(make(IDS))
    with pytest.raises(ValueError, match="idx 7"):
        planned(make(hold([*values[:7], None, *values[8:]])))
    training = Subset(TensorDataset(torch.zeros(N + 1)), range(N))  # The gap is in another split
    assert planned(make(hold([*values, None])), training) == planned(make(IDS))


def test_one_element_tensors_and_other_numbers():
    for values in [torch.tensor([i]) for i in IDS], [Decimal(int(i)) for i in IDS], IDS.astype(str).tolist():
        for make in dyn.WeightSamples, dyn.BatchByLength:
            assert planned(make(values)) == planned(make(IDS))


def test_tags_in_any_holder():
    hot = np.random.default_rng(0).random((N, 4)) < [0.6, 0.3, 0.1, 0.05]
    lists = [np.flatnonzero(row).tolist() for row in hot]
    for values in (
        lists,
        pa.array(lists),
        hugging_face(lists),
        scipy.sparse.csr_array(hot),
        pd.DataFrame(hot).convert_dtypes(),
    ):
        assert planned(dyn.BalanceClasses(labels=values)) == planned(dyn.BalanceClasses(labels=hot))


ORDERED = pd.Categorical.from_codes(IDS % 3, SIZES, ordered=True)


@pytest.mark.parametrize(
    "values",
    [
        ORDERED,
        pd.Series(ORDERED),
        pd.CategoricalIndex(ORDERED),
        pd.DataFrame({"size": ORDERED}),
        pd.DataFrame({"size": ORDERED, "shop": "a"}),
        pa.array(ORDERED),
        pa.chunked_array([pa.array(ORDERED)]),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED))),
    ],
)
def test_a_declared_order_stays(values):
    assert planned(dyn.BatchByBin(values)) == planned(dyn.BatchByBin(IDS % 3))


@pytest.mark.parametrize(
    "column, use", [("id", "labels"), ("id", "groups"), ("code", "labels"), ("code", "weights"), ("size", "bins")]
)
def test_a_column_that_fastai_has_processed(column, use):
    frame = pd.DataFrame({"id": IDS, "code": IDS, "size": ORDERED, "y": IDS % 2})
    table = TabularPandas(frame, [Categorify, FillMissing, Normalize], ["code", "size"], ["id"], "y", CategoryBlock())
    assert planned(USES[use](column), table) == planned(USES[use](IDS % 3 if column == "size" else IDS))


def test_a_column_of_zeros_and_ones_beside_the_target_is_no_tag():
    frame = pd.DataFrame({"site": IDS % 5 // 4, "y": IDS % 4 // 3})
    table = TabularPandas(frame, [], [], ["site"], "y", CategoryBlock())
    assert planned(dyn.BalanceClasses(labels=["site", "y"]), table) == planned(
        dyn.BalanceClasses(labels=frame.site * 2 + frame.y)
    )


def test_whole_floats_are_classes_under_a_cross_entropy_and_else_named():
    column = pd.read_csv(io.StringIO("y,k\n" + "".join(f"{i},1\n" for i in [*IDS, ""]))).dropna().y
    for options in {}, {"per_class": 5}:
        with pytest.raises(ValueError, match=r"30 whole numbers as floats.*astype\(int\)"):
            planned(dyn.BalanceClasses(labels=column, **options))
    learn = make_learner(make_dls(labels=IDS.astype(np.float32)), LabelSmoothingCrossEntropy(), out=32)
    assert set(np.bincount(IDS[fit(dyn.BalanceClasses(), 1, learn).rows(0)])[2:]) == {6}
    learn = make_learner(make_dls(labels=IDS.astype(np.float32)), MSELossFlat(), out=1)
    fit(balance := dyn.BalanceClasses(), 1, learn)
    assert len(balance.class_rates) == 10


@pytest.mark.parametrize(
    "make",
    [
        USES["labels"],
        lambda v: dyn.BalanceClasses("under", labels=v),
        lambda v: dyn.CycleClasses(2, 4, labels=v),
        dyn.BatchByBin,
    ],
)
@pytest.mark.parametrize("cell", ["", " ", "cat ", "Cat", "\ufeffcat", "cat\xa0", "ｃａｔ"])
def test_a_dirty_cell_is_named(cell, make):
    with pytest.warns(UserWarning) as caught:
        planned(make(["cat"] * 600 + ["dog"] * 399 + [cell]), 1000)
    assert repr(cell) in str(caught[0].message)


@pytest.mark.parametrize(
    "mode, message", [("both", "draws 333 times"), ("over", "draws 600 times"), ("under", "keeps 3 of 1000")]
)
@pytest.mark.parametrize("labels", [["cat"] * 600 + ["dog"] * 399 + ["dgo"], [0] * 600 + [1] * 399 + [11]])
def test_a_class_of_one_that_would_rule_the_epoch_is_named(labels, mode, message):
    with pytest.warns(UserWarning, match=f"{labels[-1]!r} has only 1 .*{message}"):
        planned(dyn.BalanceClasses(mode, labels=labels), 1000)


def test_a_rare_cell_of_two_columns_is_named_but_a_rare_class_is_not():
    frame = pd.DataFrame({"site": ["a"] * 600 + ["b"] * 324, "y": ["no", "yes"] * 300 + ["no"] * 322 + ["yes"] * 2})
    with pytest.warns(UserWarning, match=r"\('b', 'yes'\) has only 2.*20 of 924.*`within=`"):
        planned(dyn.BalanceClasses("under", ratio=3, labels=frame), 924)
    assert len(planned(dyn.BalanceClasses("under", labels=np.arange(1000) < 16), 1000)) == 2


def test_bins_that_are_numbers_as_text_go_by_their_size():
    assert planned(dyn.BatchByBin(IDS.astype(str))) == planned(dyn.BatchByBin(IDS))


def test_a_shuffled_index_is_refused_unless_both_readings_agree():
    shuffled = pd.Series(IDS).sample(frac=1, random_state=0)
    for values in shuffled, shuffled.to_frame():
        with pytest.raises(ValueError, match="to_numpy.*sort_index"):
            planned(dyn.WeightSamples(values))
    assert planned(dyn.WeightSamples(shuffled * 0 + 2)) == planned(dyn.WeightSamples(np.full(len(IDS), 2)))


@pytest.mark.parametrize(
    "values, message",
    [
        (["1", "2", "0,5"], "idx 2.*'0,5'"),
        (pd.Series([1, "n/a", 3]), "idx 1.*'n/a'"),
        (pd.Series(pd.to_timedelta([1, 2, 3], "D")), "total_seconds"),
        (pd.Series(pd.date_range("2020-01-01", periods=3)), "plain numbers"),
        (pd.Series(pd.date_range("2020-01-01", periods=3, tz="UTC")), "plain numbers"),
        (list(pd.to_timedelta([1, 2, 3], "D").to_pytimedelta()), "plain numbers"),
        (np.array([1, 2, 3j]), "plain numbers"),
    ],
)
def test_what_is_no_number_is_named(values, message):
    with pytest.raises(TypeError, match=message):
        planned(dyn.WeightSamples(values), 3)


@pytest.mark.parametrize("mode", ["under", "both", "over"])
def test_class_rates_are_what_trained(mode):
    labels, balance = np.repeat([0, 1], [320, 25]), dyn.BalanceClasses(mode)
    rows = fit(balance, 1, labels=labels, bs=32, drop_last=True).rows(0)
    np.testing.assert_allclose(balance.class_rates, np.bincount(labels[rows]) / [320, 25])


@pytest.mark.parametrize("names", [["$0_$50", "b"], ["$", "$$"], ["_background_", "cat"], ["\\frac{", "$\\x$"]])
def test_class_names_in_plots_are_text(names):
    sampler = dyn.PlanSampler(16, 8, dyn.BalanceClasses(labels=names * 8))
    list(sampler)
    for ax in dyn.plot_sampling(sampler.stats), dyn.plot_batches(make_dls(16), labels=names * 8):
        ax.figure.canvas.draw()
        assert [text.get_text() for text in ax.get_legend().get_texts()] == sorted(names, reverse=True)
    plt.close("all")


def test_forms_that_declare_no_order_or_kind():
    names = np.array(["b", "c", "a"])[IDS % 3]
    assert planned(dyn.BatchByBin(pa.array(names).dictionary_encode())) == planned(dyn.BatchByBin(names))
    pairs, Size = pd.DataFrame({"site": names, "y": IDS % 2}), Enum("Size", SIZES)
    for values, clean in [
        (pd.MultiIndex.from_frame(pairs), pairs),
        ((IDS / 7).astype(object)[:, None], IDS / 7),
        ([Decimal(int(i)) for i in IDS], IDS),
        ([Size(1 + i % 3) for i in IDS], IDS % 3),
    ]:
        assert planned(dyn.BalanceClasses(labels=values)) == planned(dyn.BalanceClasses(labels=clean))
