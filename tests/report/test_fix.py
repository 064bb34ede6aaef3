import io
import shutil

import numpy as np
import pandas as pd
import pytest
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import BaseTokenizer, TextBlock
from fastai.vision import all as fv
from pictures import SPLIT, animal, conv_net
from support import make_learner, quiet
from torch import nn

from fastai_dynsample import TrackSamples, fix_labels, label_issues


def source(files):
    kinds = list(map(animal, files))
    columns = {
        "name": [file.name for file in files],
        "kind": kinds,
        "tags": [f"odd {kind}" if i % 2 else kind for i, kind in enumerate(kinds)],
        "code": [f"{i % 3:03}" for i in range(len(files))],
        "size": range(len(files)),
        "weight": np.linspace(0.1, 5, len(files)),
        "is_cat": [kind == "cat" for kind in kinds],
        "is_odd": np.arange(len(files)) % 2,
    }
    return pd.DataFrame(columns, [f"k{i}" for i in range(len(files))]).sample(frac=1, random_state=0)


def audit(dls, out, valid=False):
    learn = quiet(fv.Learner(dls, conv_net(out)))
    learn.fit(1, cbs=(track := TrackSamples()))
    return label_issues(learn if valid else track)


def images(df, files, **kwargs):
    kwargs = {"bs": 5, "seed": 0, "num_workers": 0} | kwargs
    return fv.ImageDataLoaders.from_df(df, files[0].parent, **kwargs)


def through_csv(issues, **kwargs):
    return pd.read_csv(io.StringIO(issues.to_csv()), **kwargs)


@pytest.fixture(scope="module")
def audited(files):
    df = source(files)
    return df, (dls := images(df, files)), audit(dls, 3).sort_index()


@pytest.mark.parametrize("valid", [False, True])
@pytest.mark.parametrize("column, dtype", [("kind", "str"), ("kind", "category"), ("code", object), ("is_cat", bool)])
@pytest.mark.parametrize("stored", [lambda issues: issues, through_csv, lambda issues: through_csv(issues, dtype=str)])
def test_classes_are_changed_and_rows_dropped_and_nothing_else(files, valid, column, dtype, stored):
    df = source(files).astype({column: dtype})
    dls = images(df, files, label_col=column, y_block=fv.CategoryBlock)
    issues = audit(dls, dls.c, valid)
    wrong = issues[issues.label != issues.suggested]
    accept, drop, want, before = wrong.iloc[:2], wrong.iloc[2:3], df.copy(), (df.copy(), issues.copy())
    want.loc[accept["item"], column] = accept.suggested.tolist()
    fixed = fix_labels(dls, stored(issues), accept=accept.index, drop=drop.index)
    assert len(drop) == 1
    pd.testing.assert_frame_equal(fixed, want.drop(drop["item"]))
    pd.testing.assert_frame_equal(df, before[0])
    pd.testing.assert_frame_equal(issues, before[1])
    assert images(fixed, files, label_col=column, y_block=fv.CategoryBlock).vocab == dls.vocab


@pytest.mark.parametrize("stored", [lambda issues: issues, through_csv])
@pytest.mark.parametrize("kwargs", [
    {"label_col": "tags", "label_delim": " "},
    {"label_col": ["is_cat", "is_odd"], "y_block": fv.MultiCategoryBlock(encoded=True, vocab=["is_cat", "is_odd"])},
])  # fmt: skip
def test_a_tag_is_added_or_removed(files, kwargs, stored):
    dls = images(df := source(files), files, **kwargs)
    issues = audit(dls, len(dls.vocab))
    fixed = fix_labels(dls, stored(issues), accept=issues.index)
    assert {"add", "remove"} & set(issues.change) and fixed.dtypes.equals(df.dtypes)
    again = images(fixed, files, valid_pct=0, **kwargs).train_ds
    again = {key: again.decode(item)[1] for key, item in zip(again.items.index, again)}
    for row in issues.itertuples():
        assert (
            set(again[row.item]) == set(row.suggested) == set(row.label) ^ ({row.tag} if pd.notna(row.tag) else set())
        )
    pd.testing.assert_frame_equal(fixed.drop(issues["item"]), df.drop(issues["item"]))


@pytest.mark.parametrize("columns", [["size"], ["weight"], ["size", "weight"]])
def test_a_value_is_replaced(files, columns):
    dls = images(df := source(files), files, label_col=columns, y_block=fv.RegressionBlock)
    issues = audit(dls, len(columns))
    want = df.astype(dict.fromkeys(columns, float))
    for row in issues.head(6).itertuples():
        want.loc[row.item, getattr(row, "target", columns[0])] = row.suggested
    fixed = fix_labels(dls, through_csv(issues), accept=issues.head(6))
    pd.testing.assert_frame_equal(fixed, want, check_dtype=False)


def test_a_getter_of_ones_own_is_matched_to_its_column(files):
    df = source(files)

    def loaders(df, get_y):
        block = fv.DataBlock(
            (fv.ImageBlock, fv.CategoryBlock),
            get_x=lambda row: files[0].parent / row["name"],
            get_y=get_y,
            splitter=SPLIT,
        )
        return block.dataloaders(df, bs=5, num_workers=0)

    issues = audit(dls := loaders(df, lambda row: row.kind), 3).assign(suggested="eel")
    assert set(fix_labels(dls, issues, accept=issues.index).kind[issues["item"]]) == {"eel"}
    assert issues.file.tolist() == [files[0].parent / name for name in df.name[issues["item"]]]
    for frame, get_y, message in [
        (df.assign(old=df.kind), lambda row: row.kind, "'kind', 'old'.*all hold"),
        (df, lambda row: row.kind.upper(), "No column holds"),
    ]:
        issues = audit(dls := loaders(frame, get_y), 3)
        with pytest.raises(ValueError, match=message):
            fix_labels(dls, issues, accept=[0])
        assert len(fix_labels(dls, issues, drop=[0])) == len(df) - 1


def test_files_become_a_table_that_from_df_loads(files):
    dls = fv.ImageDataLoaders.from_path_func(files[0].parent, files, animal, bs=5, seed=0, num_workers=0)
    issues = audit(dls, 3).sort_index().assign(suggested="eel")
    fixed = fix_labels(dls, issues, accept=[0, 1], drop=[2])
    first, second, third = issues["item"][:3]
    want = {file.name: "eel" if file in (first, second) else animal(file) for file in files if file != third}
    assert list(zip(fixed.file, fixed.label)) == list(want.items())
    again = fv.ImageDataLoaders.from_df(fixed, dls.path, valid_col="is_valid", bs=5, num_workers=0)
    assert set(again.valid_ds.items.file) == {file.name for file in dls.valid_ds.items}


def test_a_tensor_dataset_gives_its_row_numbers():
    learn = make_learner()
    issues = label_issues(learn).assign(suggested=2)
    fixed = fix_labels(learn.dls.valid, issues, accept=[0], drop=[1])
    assert fixed["item"].tolist() == [0, *range(2, 20)] and fixed.label.tolist()[:3] == [2, 2, 0]


def table(df):
    procs, names = (
        [Categorify, FillMissing, Normalize],
        {"cat_names": ["code"], "cont_names": ["weight"], "y_names": "kind"},
    )
    dls = TabularDataLoaders.from_df(df, procs=procs, valid_idx=list(range(0, len(df), 5)), bs=5, **names)
    return dls, label_issues(quiet(tabular_learner(dls, layers=[4]))).sort_index().assign(suggested="eel")


def test_a_processed_table_comes_back_as_it_was(files):
    df = source(files).reset_index(drop=True)
    df.loc[[3, 5], "weight"], df.loc[4, "code"] = np.nan, np.nan
    (dls, issues), want = table(df), df.drop(5)
    want.loc[[0, 10], "kind"] = "eel"
    pd.testing.assert_frame_equal(fix_labels(dls, issues, accept=[0, 2], drop=[1], df=df), want, check_exact=True)


def test_what_the_loaders_lost_is_named_and_df_keeps_it(files):
    df = source(files).astype({"code": int})
    df.loc[df.index[5], "code"] = 77  # Only in a validation row
    dls, issues = table(df)
    with pytest.raises(ValueError, match="processed copy.*`df=`"):
        fix_labels(dls, issues)
    pd.testing.assert_frame_equal(fix_labels(dls, issues, df=df), df)
    block = fv.DataBlock(
        (fv.ImageBlock, fv.CategoryBlock),
        getters=[fv.ColReader("name", files[0].parent), fv.ColReader("kind")],
        splitter=lambda rows: (list(range(10)), list(range(40, 50))),
    )
    issues = audit(dls := block.dataloaders(df, bs=5, num_workers=0), 3)
    with pytest.raises(ValueError, match="30 rows of your DataFrame.*`df=`"):
        fix_labels(dls, issues)
    pd.testing.assert_frame_equal(fix_labels(dls, issues, drop=[4], df=df), df.drop(df.index[4]))


def test_texts_come_back_untokenised():
    df = pd.DataFrame({"words": [f"Some Text, number {i}" for i in range(20)], "y": ["a", "b"] * 10})
    blocks = TextBlock.from_df("words", tok=BaseTokenizer(), n_workers=0), fv.CategoryBlock
    dls = fv.DataBlock(blocks, getters=[fv.ColReader("text"), fv.ColReader("y")], splitter=SPLIT).dataloaders(df, bs=4)
    rows = dls.train_ds.items.index[:1]
    issues = pd.DataFrame({"idx": [0], "item": rows, "label": df.y[rows].values, "suggested": df.y[rows ^ 1].values})
    assert fix_labels(dls, issues, accept=0).compare(df).shape == (1, 2)


def test_an_index_with_repeats_changes_one_row(files):
    df = source(files).set_axis(np.arange(50) // 2)
    issues = audit(dls := images(df, files), 3).sort_index().assign(suggested="eel")
    at = issues.index[issues.label != "eel"][0]
    fixed = fix_labels(dls, issues, accept=[at])
    assert fixed.name[fixed.kind != df.kind].tolist() == [issues.file[at]]


def blobs(df, get_y="kind", block=fv.CategoryBlock, splitter=SPLIT):
    block = fv.DataBlock(
        (fv.TransformBlock, block),
        get_x=lambda row: fv.tensor([row.weight]).float(),
        get_y=fv.ColReader(get_y),
        splitter=splitter,
    )
    return block.dataloaders(df, bs=5, num_workers=0)


def predicted(dls, out, ds_idx=1, loss_func=None):
    return label_issues(quiet(fv.Learner(dls, nn.Linear(1, out), loss_func)), ds_idx).sort_index()


def test_splits_from_two_tables_lose_no_row(files):
    df = source(files)
    dls = fv.DataLoaders(*(blobs(part, splitter=fv.IndexSplitter([])).train for part in (df[:30], df[30:])))
    pd.testing.assert_frame_equal(fix_labels(dls, predicted(dls, 3), drop=[4]), df.drop(df.index[34]))


def test_a_row_in_both_splits_comes_back_once(files):
    dls = blobs(df := source(files), splitter=lambda rows: (list(range(40)), list(range(35, 50))))
    pd.testing.assert_frame_equal(fix_labels(dls, predicted(dls, 3), drop=[1]), df.drop(df.index[36]))


@pytest.mark.parametrize("action", ["accept", "drop"])
def test_a_df_whose_index_was_reset_is_refused(files, action):
    dls = blobs(df := source(files).reset_index(drop=True), splitter=fv.IndexSplitter(range(20, 30)))
    fixed = fix_labels(dls, predicted(dls, 3, 0), drop=[0])
    issues, text = predicted(dls, 3).assign(suggested="eel"), fixed.to_csv()
    with pytest.raises(ValueError, match="in the column 'name'.*`reset_index`"):
        fix_labels(dls, issues, df=fixed.reset_index(drop=True), **{action: [3]})
    again = fix_labels(dls, issues, df=pd.read_csv(io.StringIO(text), index_col=0), drop=[3])
    assert set(df.name) - set(again.name) == {dls.train_ds.items.name.iloc[0], dls.valid_ds.items.name.iloc[3]}


def test_a_review_in_two_sittings_equals_one(audited):
    _, dls, issues = audited
    issues = issues.assign(suggested="eel")
    first = fix_labels(dls, issues, accept=range(10), drop=[10])
    second = fix_labels(dls, issues, accept=range(11, 20), drop=[20], df=first)
    pd.testing.assert_frame_equal(second, fix_labels(dls, issues, accept={*range(20)} - {10}, drop=[10, 20]))


def test_both_splits_of_a_folder_are_fixed_in_turn(files):
    dls = fv.ImageDataLoaders.from_path_func(files[0].parent, files, animal, bs=5, seed=0, num_workers=0)
    train, valid = (audit(dls, 3, valid).sort_index().assign(suggested="eel") for valid in (False, True))
    fixed = fix_labels(dls, valid, accept=[0], drop=[1], df=through_csv(fix_labels(dls, train, accept=[0], drop=[1])))
    changed, gone = ({issues["item"][i] for issues in (train, valid)} for i in (0, 1))
    want = {file.name: "eel" if file in changed else animal(file) for file in files if file not in gone}
    assert dict(zip(fixed.file, fixed.label)) == want


def test_classes_that_a_csv_file_confuses_are_not_guessed(files):
    dls = blobs(source(files).assign(kind=["1.1", "1.10"] * 25))
    issues = predicted(dls, 2).assign(suggested="1.10")
    with pytest.raises(ValueError, match="could be any of.*dtype=str"):
        fix_labels(dls, through_csv(issues), accept=issues)
    assert set(fix_labels(dls, through_csv(issues, dtype=str), accept=issues).kind[issues["item"]]) == {"1.10"}


@pytest.mark.parametrize("stored", [lambda issues: issues, through_csv])
@pytest.mark.parametrize("index", [
    pd.date_range("2020", periods=50),
    pd.date_range("2020", periods=50, freq="h", tz="UTC"),
    pd.timedelta_range(0, periods=50),
    pd.MultiIndex.from_product([range(25), ["left", "right"]]),
])  # fmt: skip
def test_any_kind_of_key(files, index, stored):
    dls = blobs(df := source(files).set_axis(index))
    fixed = fix_labels(dls, stored(predicted(dls, 3)), drop=[2])
    assert set(df.name) - set(fixed.name) == {dls.valid_ds.items.name.iloc[2]}


def test_tags_in_arrays_survive_a_csv_file(files):
    df = source(files).assign(tags=[np.array([i % 2, 7]) for i in range(50)])
    issues = predicted(dls := blobs(df, "tags", fv.MultiCategoryBlock), 3)
    fixed = fix_labels(dls, through_csv(issues), accept=issues)
    assert list(map(set, fixed.tags[issues["item"]])) == list(map(set, issues.suggested))


@pytest.mark.parametrize("stored", [lambda issues: issues, through_csv])
def test_columns_of_0_and_1_with_no_vocab_are_tags_with_their_names(files, stored):
    df, names = source(files).astype({"is_cat": int}), ["is_cat", "is_odd"]
    dls = TabularDataLoaders.from_df(df, cont_names=["weight"], y_names=names, valid_idx=range(10), bs=5)
    issues = label_issues(quiet(tabular_learner(dls, layers=[], loss_func=fv.BCEWithLogitsLossFlat())))
    want = df.copy()
    for row in issues.dropna(subset="tag").itertuples():
        want.loc[row.item, row.tag] = int(row.change == "add")
    assert not want.equals(df)
    pd.testing.assert_frame_equal(fix_labels(dls, stored(issues), accept=issues, df=df), want)


def test_a_soft_target_that_is_corrected_becomes_hard(files):
    df = source(files).assign(soft=[[0.8, 0.1, 0.1], [0.2, 0.2, 0.6]] * 25)
    issues = predicted(dls := blobs(df, "soft", fv.RegressionBlock), 3, loss_func=nn.CrossEntropyLoss())
    fixed = fix_labels(dls, issues.assign(suggested=1), accept=[0], drop=[1])
    assert fixed.soft[issues["item"][0]] == [0, 1, 0] and len(fixed) == 49
    assert fixed.soft.drop(issues["item"][0]).equals(df.soft.drop(issues["item"][:2]))


@pytest.mark.parametrize("form", [
    lambda issues: {3, 5},
    lambda issues: [5.0, "3", 3],
    lambda issues: issues.loc[[3, 5]],
    lambda issues: through_csv(issues).iloc[[3, 5]],
    lambda issues: through_csv(issues).reindex([3, -1, 5]),  # With an empty row
    lambda issues: issues[::-1].score.index.to_series().isin([3, 5]),
    lambda issues: fv.tensor([3, 5]),
])  # fmt: skip
def test_the_ways_to_choose_rows(audited, form):
    df, dls, issues = audited
    pd.testing.assert_frame_equal(fix_labels(dls, issues, drop=form(issues)), df.drop(issues["item"][[3, 5]]))


@pytest.mark.parametrize("change, kwargs, error, message", [
    (None, {"accept": [40]}, ValueError, "`accept` holds 40, which is not an `idx`"),
    (None, {"drop": [-1]}, ValueError, "`drop` holds -1"),
    (None, {"drop": ["k3"]}, ValueError, "'k3'.*not its `item`"),
    (through_csv, {"drop": pd.RangeIndex(3)}, ValueError, "an index that is not `idx`"),
    (None, {"drop": pd.Series([1], name="item")}, ValueError, "an `item` column"),
    (None, {"accept": [1, 2], "drop": [2]}, ValueError, "idx 2 is in both"),
    (None, {"drop": np.ones(40, bool)}, TypeError, "mask with no `idx`"),
    (lambda issues: issues.head(3), {"drop": [3]}, ValueError, "`drop` holds 3"),
    (lambda issues: issues.reset_index(drop=True), {}, ValueError, "no 'idx'"),
    (lambda issues: pd.concat([issues, issues]), {}, ValueError, "occurs once"),
    (lambda issues: issues.assign(suggested=" "), {"accept": [0]}, ValueError, "no suggestion"),
    (lambda issues: issues.assign(suggested=None), {"accept": [0]}, ValueError, "no suggestion"),
    (lambda issues: issues.assign(label="cta"), {}, ValueError, "idx 0 has the label 'cta', where the data has"),
    (lambda issues: through_csv(issues, sep=";"), {}, ValueError, "idx,item,file.*`sep`"),
    (lambda issues: issues.assign(position=0), {"accept": [0]}, ValueError, "only a ranking"),
    (None, {"df": pd.DataFrame({"kind": ["cat"]}), "drop": [0]}, ValueError, "`df` has no row"),
])  # fmt: skip
def test_bad_input(audited, change, kwargs, error, message):
    _, dls, issues = audited
    with pytest.raises(error, match=message):
        fix_labels(dls, change(issues) if change else issues, **kwargs)


def stored_with_index(issues):
    return through_csv(issues, index_col="idx")


@pytest.mark.parametrize("stored", [lambda issues: issues, stored_with_index])
@pytest.mark.parametrize("yes, no", [(1, 0), ("1", "0"), (1, None), (1.0, 0.0), (True, None), (True, False)])
def test_a_column_of_marks_chooses_the_marked_rows(audited, stored, yes, no):
    df, dls, issues = audited
    sheet = stored(issues.assign(bad=[yes if i in (7, 9, 30) else no for i in issues.index]).iloc[::-1])
    pd.testing.assert_frame_equal(fix_labels(dls, sheet, drop=sheet.bad), df.drop(issues["item"][[7, 9, 30]]))
    assert len(fix_labels(dls, sheet, drop=sheet.bad.loc[[7, 8]])) == len(df) - 1


@pytest.mark.parametrize("column, error, message", [
    (lambda sheet: through_csv(sheet).bad, TypeError, "mask with no `idx`.*index_col"),
    (lambda sheet: through_csv(sheet).idx > 30, TypeError, "mask with no `idx`"),
    (lambda sheet: sheet.bad.to_numpy(), TypeError, "mask with no `idx`"),
    (lambda sheet: sheet.bad.tolist(), TypeError, "mask with no `idx`"),
    (lambda sheet: sheet.bad + 1, ValueError, r"Pass the rows.*issues\['bad'\] == 1"),
    (lambda sheet: through_csv(sheet).bad + 1, ValueError, "Pass the rows"),
    (lambda sheet: sheet.bad.map({1: "x"}), ValueError, "== 'x'"),
])  # fmt: skip
def test_a_column_of_the_review_is_never_read_as_idx_values(audited, column, error, message):
    _, dls, issues = audited
    with pytest.raises(error, match=message):
        fix_labels(dls, issues, drop=column(issues.assign(bad=(issues.index > 30).astype(int))))


@pytest.mark.parametrize("form", [list, np.array, pd.Series, lambda idx: pd.Series(idx, name="idx")])
def test_the_first_two_samples_can_be_listed(audited, form):
    df, dls, issues = audited
    pd.testing.assert_frame_equal(fix_labels(dls, issues, drop=form([0, 1])), df.drop(issues["item"][[0, 1]]))


@pytest.mark.parametrize("stored", [lambda rows: rows, through_csv, lambda rows: through_csv(rows, dtype=str)])
def test_rows_must_agree_with_the_table(audited, stored):
    _, dls, issues = audited
    rows = issues.loc[[4]]
    pd.testing.assert_frame_equal(fix_labels(dls, issues, accept=stored(rows)), fix_labels(dls, issues, accept=[4]))
    for column in "suggested", "label":
        other = next(name for name in dls.vocab if name != rows[column][4])
        with pytest.raises(ValueError, match=f"`{column}` of idx 4 is '{other}' in `accept`"):
            fix_labels(dls, issues, accept=stored(rows.assign(**{column: other})))
    with pytest.raises(ValueError, match="`item` of idx"):
        fix_labels(dls, issues, drop=stored(audit(dls, 3, valid=True).head(2)))


def test_loaders_with_another_split_are_refused(audited, files):
    df, _, issues = audited
    with pytest.raises(ValueError, match="same split"):
        fix_labels(images(df, files, seed=1), issues, drop=[0])


def test_a_new_class_is_written_and_reported(audited, capsys):
    df, dls, issues = audited
    fixed = fix_labels(dls, issues.assign(suggested=["yak", "EEL ", *issues.suggested[2:]]), accept=[0, 1])
    assert fixed.kind[issues["item"][:2]].tolist() == ["yak", "eel"]
    assert capsys.readouterr().out == "These classes are new: 'yak'.\n"


@pytest.mark.parametrize("typed", ["odd cat", "odd;cat", "Odd, cat", "('odd', 'cat')"])
def test_tags_as_people_type_them(files, typed):
    dls = images(source(files), files, label_col="tags", label_delim=" ")
    issues = audit(dls, len(dls.vocab)).assign(suggested=typed)
    assert set(fix_labels(dls, issues, accept=[0]).tags[issues["item"][0]].split(" ")) == {"odd", "cat"}


def test_a_class_that_a_spreadsheet_may_have_rewritten_is_refused(files):
    dls = blobs(source(files).assign(kind=["1.1", "1.10"] * 25))
    issues = predicted(dls, 2).assign(suggested="1.1")
    assert set(fix_labels(dls, issues, accept=issues).kind[issues["item"]]) == {"1.1"}
    with pytest.raises(ValueError, match="could be any of"):
        fix_labels(dls, through_csv(issues.replace("1.10", "1.1"), dtype=str), accept=issues.index)


@pytest.mark.parametrize("options", [{}, {"keep_default_na": False}, {"dtype": str}])
def test_a_sheet_as_people_save_it(audited, options):
    _, dls, issues = audited
    issues = issues.assign(suggested="eel")
    words, marks = ["accept", "Accept", "drop ", "DROP", *[None] * 36], [None, None, True, True, *[None] * 36]
    text = issues.assign(decision=words, bad=marks).to_csv().replace("suggested", "Suggested ") + ",,,,,,,,\n"
    sheet, want = (
        pd.read_csv(io.StringIO(text), index_col="idx", **options),
        fix_labels(dls, issues, accept=[0, 1], drop=[2, 3]),
    )
    for drop in sheet.decision == "drop", sheet.bad, sheet.iloc[[2, 3, -1]]:
        pd.testing.assert_frame_equal(fix_labels(dls, sheet, accept=sheet.decision == "accept", drop=drop), want)


def test_a_folder_may_move_grow_and_be_split_again(files, tmp_path):
    def loaders(folder, seed):
        return fv.ImageDataLoaders.from_path_func(
            folder, sorted(folder.iterdir()), animal, bs=5, seed=seed, num_workers=0
        )

    issues, moved = audit(loaders(files[0].parent, 0), 3).assign(suggested="eel"), tmp_path / "moved"
    shutil.copytree(files[0].parent, moved)
    shutil.copy(files[0], added := moved / f"{files[0].stem}00{files[0].suffix}")
    fixed = fix_labels(loaders(moved, 1), issues, accept=issues.index[:20], drop=issues.index[20:])
    accepted, dropped = ({file.name for file in part} for part in (issues["item"][:20], issues["item"][20:]))
    want = {file.name: "eel" if file.name in accepted else animal(file) for file in moved.iterdir()}
    assert dict(zip(fixed.file, fixed.label)) == {name: label for name, label in want.items() if name not in dropped}
    shutil.copy(added if issues["item"].iloc[0] != files[0] else files[1], moved / issues["item"].iloc[0].name)
    with pytest.raises(ValueError, match="lack the file"):
        fix_labels(loaders(moved, 1), issues, drop=issues.index[:1])
