"""Each kind of data that `audit_data` takes gives the planted faults, under the keys that the manual says."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from audited import (
    NAMES,
    WRONG,
    audit,
    classes,
    colours,
    counts,
    file_of,
    given,
    keys_of,
    picture,
    points,
    table,
    texts,
    write_folder,
)
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders
from fastai.text.all import TextDataLoaders
from fastai.vision import all as fv
from torch.utils import data as tud
from torchvision.datasets import ImageFolder

import fastai_dynsample as dyn

datasets.disable_progress_bars()
FILES = sorted(map(file_of, WRONG))
COLUMNS = "split label suggested p_wrong wrong_label duplicate_of leak outlier_score outlier unreadable decision"


def assert_found(found, keys=WRONG):
    assert sorted(keys_of(found, "wrong_label")) == sorted(keys)
    assert sorted(found.table.suggested[keys]) == sorted(NAMES[classes(150)[WRONG]])
    assert list(found.table.columns) == COLUMNS.split() and not keys_of(found, "duplicate_of")


def test_a_folder_with_every_fault(capsys):
    root = write_folder()
    shutil.copy(root / file_of(1), root / "train/cat/copy.png")
    picture(2).resize((90, 90)).save(root / "valid/cat/leak.jpg", quality=70)
    fv.Image.new("RGB", (48, 48)).save(root / "train/ant/black.png")
    (root / "train/ant/cut.png").write_bytes((root / file_of(3)).read_bytes()[:200])
    (root / "train/ant/notes.pdf").write_text("")
    (root / "train/ant/._junk.png").write_text("")
    before = {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}
    found = dyn.audit_data(root, features=colours)
    assert set(keys_of(found, "wrong_label")) - {"train/ant/black.png"} == {*FILES, "train/cat/copy.png"}
    copies = found.table.duplicate_of.dropna().to_dict()
    assert copies == {"train/cat/copy.png": file_of(1), "valid/cat/leak.jpg": file_of(2)}
    assert found.duplicates().conflict.tolist() == [True, True, False, False]
    assert keys_of(found, "leak") == ["valid/cat/leak.jpg"] and keys_of(found, "outlier") == ["train/ant/black.png"]
    assert keys_of(found, "unreadable") == found.problems.index.tolist() == ["train/ant/cut.png"]
    assert found.table.loc["train/ant/cut.png", ["p_wrong", "wrong_label", "leak", "outlier"]].isna().all()
    assert found.counts().loc["valid", ["rows", "leaks"]].tolist() == [31, 1]
    assert found.counts("label").rows.to_dict() == found.table.label.value_counts().to_dict()
    printed = capsys.readouterr().out
    assert str(found) in printed and all(word in printed for word in ("cut.png", ".pdf", "UseAudit", "bee", "valid"))
    assert before == {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def augmented(make, *args, **options):
    return make(*args, item_tfms=fv.RandomResizedCrop(16), bs=8, num_workers=0, **options)


def image_block(**options):
    blocks = fv.ImageBlock, fv.CategoryBlock
    return fv.DataBlock(blocks, get_items=fv.get_image_files, get_y=fv.parent_label, **options)


OF_A_FOLDER = {
    "text": str,
    "another path": lambda root: root.resolve() / ".." / root.name,
    "from_folder": lambda root: augmented(fv.ImageDataLoaders.from_folder, root),
    "DataBlock": lambda root: image_block(splitter=fv.GrandparentSplitter()).dataloaders(root, num_workers=0),
    "Datasets": lambda root: image_block(splitter=fv.GrandparentSplitter()).datasets(root),
}


@pytest.mark.parametrize("name", OF_A_FOLDER)
def test_files_are_known_by_their_path_under_the_root(name):
    root = write_folder()
    found, expected = audit(OF_A_FOLDER[name](root), features=colours), audit(root, features=colours)
    assert_found(found, FILES)
    assert found.table.split.sort_index().equals(expected.table.split)
    np.testing.assert_allclose(found.table.p_wrong.sort_index(), expected.table.p_wrong, atol=0.02)


def test_a_folder_of_classes_and_one_of_texts():
    found = audit(ImageFolder(write_folder() / "train"), features=colours)
    assert keys_of(found, "wrong_label") == [key.removeprefix("train/") for key in FILES]
    assert set(found.table.split) == {"train"} and found.table.leak.isna().all()
    for number, (text, label) in enumerate(zip(texts(), given(150))):
        Path("texts", label).mkdir(parents=True, exist_ok=True)
        Path("texts", label, f"{number}.txt").write_text(text, encoding="utf-8-sig" if number % 2 else "utf-8")
    assert_found(audit("texts", features=counts), [f"{given(150)[row]}/{row}.txt" for row in WRONG])


def frame_of_files():
    write_folder()
    return pd.DataFrame({"file": map(file_of, range(120)), "label": given(120), "is_valid": np.arange(120) % 4 == 0})


def hugging_face(**columns):
    return datasets.Dataset.from_dict(columns).class_encode_column("label")


class Pairs(tud.Dataset):
    def __init__(self, x, y, **attributes):
        vars(self).update(attributes, x=x, y=y)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


CODES, VALID = np.searchsorted(NAMES, given(150)), list(range(0, 150, 5))
COLUMN_NAMES = {"cont_names": list("abcd"), "cat_names": ["shop"], "y_names": "label"}
PICTURES = list(map(picture, range(150)))
SOURCES = {  # Each gives its data and its options
    "table": lambda: (table(), {}),
    "table with a counter": lambda: (table().assign(id=np.arange(1000, 1150), name=[f"n{i}" for i in range(150)]), {}),
    "named columns": lambda: (table().rename(columns={"label": 0}), {"label": 0, "inputs": ["a", "b", "c"]}),
    "features": lambda: (pd.DataFrame({"label": given(150)}), {"features": torch.tensor(points())}),
    "an array": lambda: (points(), {"label": given(150)}),
    "arrays in cells": lambda: (pd.DataFrame({"x": list(points()), "label": given(150)}), {}),
    "text": lambda: (pd.DataFrame({"id": range(150), "text": texts(), "label": given(150)}), {"features": counts}),
    "two texts": lambda: (
        pd.DataFrame({"q": texts(), "a": texts()[3:] + texts(3), "label": given(150)}),
        {"features": counts},
    ),
    "files": lambda: (frame_of_files(), {"split": "is_valid", "path": "data", "features": colours}),
    "HF text": lambda: (hugging_face(text=texts(), label=given(150)), {"features": counts}),
    "HF images": lambda: (hugging_face(image=PICTURES, label=given(150)), {"features": colours}),
    "HF table": lambda: (datasets.Dataset.from_pandas(table()), {}),
    "dicts": lambda: (
        [{"text": text, "label": label} for text, label in zip(texts(), given(150))],
        {"features": counts},
    ),
    "pairs": lambda: (list(zip(PICTURES, given(150))), {"features": colours}),
    "tensors with names": lambda: (Pairs(torch.tensor(points()), torch.tensor(CODES), class_names=tuple(NAMES)), {}),
    "image tensors": lambda: (
        Pairs([fv.image2tensor(image) / 64 - 2 for image in PICTURES], CODES, classes=list(NAMES)),
        {"features": lambda x: torch.nn.functional.adaptive_avg_pool2d(x, 3)},
    ),
    "a loader": lambda: (tud.DataLoader(Pairs(points(), given(150)), 7, shuffle=True, drop_last=True), {}),
    "image loaders": lambda: (
        augmented(fv.ImageDataLoaders.from_df, frame_of_files(), "data", valid_col="is_valid"),
        {"features": colours},
    ),
    "text loaders": lambda: (
        TextDataLoaders.from_df(pd.DataFrame({"text": texts(), "y": given(150)}), seed=0, bs=8, tok_tfm=words()),
        {"features": counts},
    ),
    "tabular loaders": lambda: (
        TabularDataLoaders.from_df(
            table(), procs=[Categorify, FillMissing, Normalize], **COLUMN_NAMES, valid_idx=VALID
        ),
        {},
    ),
}


def words():
    from fastai.text.all import BaseTokenizer

    return BaseTokenizer()


@pytest.mark.parametrize("name", SOURCES)
def test_rows_are_known_by_their_index(name, monkeypatch):
    monkeypatch.setattr("fastai.text.core.defaults.cpus", 1)
    data, options = SOURCES[name]()
    state = torch.get_rng_state()
    found = audit(data, **options)
    assert_found(found)
    assert torch.equal(state, torch.get_rng_state()) and found.table.index.name == "key"
    assert found.table.label.sort_index().tolist() == given(len(found.table)).tolist()


def test_splits_that_number_their_own_rows():
    whole = hugging_face(text=texts(), label=given(150))
    test = whole.select([1, 2]).map(lambda _: {"label": -1})
    splits = datasets.DatasetDict(train=whole.select(range(50)), validation=whole.select(range(50, 150)), test=test)
    found = audit(splits, features=counts)
    assert keys_of(found, "wrong_label") == ["train/7", "train/38", "validation/31"]
    assert keys_of(found, "leak") == ["test/0", "test/1"] and found.problems.empty
    assert found.table.suggested["test/0"] == "bee" and found.table.wrong_label.isna().sum() == 2


def test_five_folds_in_one_call():
    df = table().assign(fold=np.arange(150) % 5, name=[f"r{i}" for i in range(150)])
    df.loc[11, list("abcd") + ["shop"]] = df.loc[2, list("abcd") + ["shop"]]
    found = audit(df, key="name", split="fold")
    assert keys_of(found, "wrong_label") == ["r7", "r38", "r81"] and keys_of(found, "leak") == ["r2", "r11"]
    assert found.counts().rows.to_dict() == dict.fromkeys(range(5), 30)


@pytest.mark.parametrize("column, marks, names", [
    ("is_valid", (True, False), ("valid", "train")),
    ("is_valid", (1, 0), ("valid", "train")),
    ("is_valid", ("TRUE", "FALSE"), ("valid", "train")),
    ("is_val", ("Yes", "No"), ("valid", "train")),
    ("is_test", (1.0, 0.0), ("test", "train")),
    ("is_train", (False, True), ("valid", "train")),
    ("part", ("Holdout", "Train "), ("Holdout", "Train")),
])  # fmt: skip
def test_the_column_of_splits(column, marks, names):
    df = table().assign(**{column: np.where(np.arange(150) % 5 == 0, *marks)})
    df.iloc[0, :5] = df.iloc[3, :5]
    found = audit(df, split=column)
    assert tuple(found.table.split[:2]) == names and keys_of(found, "leak") == [0]
    assert found.table.duplicate_of.dropna().to_dict() == {0: 3}


AS_PEOPLE_HOLD_IT = {
    "numbers as text": lambda df: df.astype({"a": str, "b": object}),
    "categories": lambda df: df.astype({"label": "category", "shop": "category"}),
    "nullable": lambda df: df.convert_dtypes(),
    "arrow": lambda df: df.convert_dtypes(dtype_backend="pyarrow"),
    "stray spaces": lambda df: df.assign(label=df.label.mask(df.index % 4 == 0, df.label + " "), shop=" " + df.shop),
    "an empty column": lambda df: df.assign(notes=np.nan),
    "a saved index": lambda df: df.assign(**{"Unnamed: 0": range(150)}),
    "thousands": lambda df: df.assign(a=(df.a * 1024).map("{:,.4f}".format)),
    "decimal commas": lambda df: df.assign(a=df.a.map("{:.7f}".format).str.replace(".", ",")),
    "a header as typed": lambda df: df.rename(columns={"label": " Label"}),
    "other units": lambda df: df.assign(a=df.a * 1024 + 2**20),
}


@pytest.mark.parametrize("form", AS_PEOPLE_HOLD_IT)
def test_a_table_in_any_form_gives_the_same_audit(form):
    df = AS_PEOPLE_HOLD_IT[form](table())
    before = df.copy()
    pd.testing.assert_frame_equal(audit(df).table, audit(table()).table, atol=1e-3)
    pd.testing.assert_frame_equal(df, before)


@pytest.mark.parametrize("index", [
    pd.Index(np.arange(150)[::-1] * 3),
    pd.Index([f"={i}" for i in range(150)]),
    pd.date_range("2020-01-01", periods=150),
    pd.MultiIndex.from_product([range(15), list("abcdefghij")]),
])  # fmt: skip
def test_any_index_names_the_rows_through_a_file(index):
    found = audit(table().set_axis(index))
    found.decide(index[WRONG[0]], "drop")
    found.decide(index[WRONG[1:]], "accept")
    found.save("audit")
    loaded = dyn.Audit.load("audit").table
    pd.testing.assert_frame_equal(loaded, found.table)
    assert np.flatnonzero(loaded.wrong_label).tolist() == np.flatnonzero(loaded.decision.notna()).tolist() == WRONG


def test_given_arrays_line_up_by_key_or_by_split_and_never_by_a_guess():
    dls = TabularDataLoaders.from_df(table(), procs=[Categorify], **COLUMN_NAMES, valid_idx=VALID)
    assert_found(audit(dls, features=pd.DataFrame(points())[::-1]))
    assert_found(audit(dls, features={"train": points()[dls.train_ds.items.index], "valid": points()[VALID]}))
    with pytest.raises(ValueError, match="could be in the order of your source"):
        audit(dls, features=points())


def test_labels_and_predictions_that_could_be_in_two_orders_are_refused():
    dls = TabularDataLoaders.from_df(table(), procs=[Categorify], **COLUMN_NAMES, valid_idx=VALID)
    assert_found(audit(dls, label=table().label))
    parts = {"train": np.setdiff1d(range(150), VALID), "valid": VALID}
    samplers = {
        name: tud.DataLoader(Pairs(points(), CODES), sampler=tud.SubsetRandomSampler(rows))
        for name, rows in parts.items()
    }
    for data, options in [
        (dls, {"label": given(150)}),
        (samplers, {"features": points()}),
        (table()[::-1], {"probs": pd.DataFrame(np.eye(3)[classes(150)])}),
    ]:
        with pytest.raises(ValueError, match="could be"):
            audit(data, **options)


@pytest.mark.parametrize("folders, splits, labels", [
    ("bus car train", "train train train", "bus car train"),
    ("seg_test/a seg_train/a seg_train/b", "seg_test seg_train seg_train", "a a b"),
    ("test/test train/a train/b", "test train train", "None a b"),
    ("train val", "train val", "None None"),
])  # fmt: skip
def test_layouts_of_folders(folders, splits, labels):
    for number, folder in enumerate(folders.split()):
        Path("data", folder).mkdir(parents=True)
        picture(number).save(f"data/{folder}/0.png")
    found = audit("data", features=colours).table
    assert found.split.tolist() == splits.split() and list(map(str, found.label)) == labels.split()


def test_folders_whose_files_have_the_same_names():
    found = audit({"train": write_folder("one") / "train", "valid": write_folder("two") / "train"}, features=colours)
    assert found.table.duplicate_of["valid/bee/001.png"] == "train/bee/001.png" and found.table.leak.sum() == 90


def test_splits_with_no_labels():
    dls = TabularDataLoaders.from_df(table(), procs=[Categorify], **COLUMN_NAMES, valid_idx=VALID)
    found = audit({"train": dls.train, "test": dls.test_dl(table().drop(columns="label")[:3])})
    assert keys_of(found, "leak") == ["test/1", "test/2"] and found.table.label["test/1"] is None
    train = datasets.Dataset.from_dict({"text": texts(), "label": CODES})
    found = audit({"train": train, "test": train.select([0]).map(lambda _: {"label": -1})}, features=counts)
    assert keys_of(found, "wrong_label") == [f"train/{row}" for row in WRONG] and found.table.label["test/0"] is None
