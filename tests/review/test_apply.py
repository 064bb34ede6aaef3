"""`apply`, against the same edits made by hand on rows that carry their number."""

import io
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from audited import NAMES, audit, colours, counts, file_of, given, picture, points, table, texts
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders
from fastai.vision.all import ImageDataLoaders, get_image_files
from reviewed import COPIES, WRONG_FILES, messy_folder, numbers_table, of_pictures
from torchvision.datasets import ImageFolder

import fastai_dynsample as dyn


def numbered():
    """Row 21 is a copy of row 20."""
    df = table().assign(is_valid=np.arange(150) % 5 == 0)
    df.iloc[21, :-1] = df.iloc[20, :-1]
    return df.assign(number=range(150))


def decide(found):
    (
        found.decide(7, "accept"),
        found.decide(38, "accept", "yak"),
        found.decide([20, 81], "drop"),
        found.decide(3, "keep"),
    )
    found.save("audit.npz")
    return dyn.Audit.load("audit.npz")


def by_hand(df):
    df = df[~df.number.isin([20, 81])].copy()
    df.loc[(df.number == 7).to_numpy(), "label"], df.loc[(df.number == 38).to_numpy(), "label"] = "bee", "yak"
    return df


def more(df):
    return df.head(30).assign(a=df.a + 1, number=range(200, 230))


CHANGES = {
    "none": lambda df: df,
    "shuffled": lambda df: df.sample(frac=1, random_state=0),
    "numbered anew": lambda df: df.sample(frac=1, random_state=0).reset_index(drop=True),
    "split again": lambda df: df.assign(is_valid=df.number % 3 == 0)[::-1].reset_index(drop=True),
    "added to": lambda df: pd.concat([more(df), df]),
    "added to and numbered anew": lambda df: pd.concat([more(df), df], ignore_index=True),
    "one split": lambda df: df[df.is_valid].reset_index(drop=True),
    "a new column": lambda df: df.assign(note="x").iloc[:, ::-1],
    "through a file": lambda df: pd.read_csv(io.StringIO(df.astype({"a": "float32"})[::-1].to_csv(index=False))),
    "applied before": lambda df: by_hand(df).reset_index(drop=True),
}


def tabular(df):
    columns = {"cat_names": ["shop"], "cont_names": list("abcd"), "y_names": "label"}
    procs = [Categorify, FillMissing, Normalize]
    return TabularDataLoaders.from_df(df, procs=procs, valid_idx=np.flatnonzero(df.is_valid).tolist(), **columns)


AUDITS = {
    "by index": lambda df: audit(df, split="is_valid"),
    "by key": lambda df: audit(df, split="is_valid", key="number"),
    "with features": lambda df: audit(df, features=df[list("abcd")].to_numpy()),
    "of loaders": lambda df: audit(tabular(df.copy())),
}


@pytest.mark.parametrize("how", AUDITS)
def test_a_dataframe_after_each_change(how):
    found = decide(AUDITS[how](numbered()))
    for name, change in CHANGES.items():
        df = change(numbered())
        pd.testing.assert_frame_equal(found.apply(df), by_hand(df), check_exact=True, obj=name)
        pd.testing.assert_frame_equal(df, change(numbered()))


@pytest.mark.parametrize("how", AUDITS)
def test_a_row_that_has_changed_is_named_and_left(how, capsys):
    found, df = decide(AUDITS[how](numbered())), numbered().drop(20)
    df.loc[7, "b"] += 0.01
    df.loc[81, "label"] = "ant"
    want = df.copy()
    want.loc[38, "label"] = "yak"
    pd.testing.assert_frame_equal(found.apply(df), want)
    assert found.applied.to_dict() == {7: "changed", 20: "not found", 38: "relabelled", 81: "changed"}
    said = capsys.readouterr().out
    assert "1 got a new label and 0 were dropped" in said and "new: 'yak'" in said and "as they are: 7, 81." in said


def test_repeated_rows_are_told_apart_by_their_other_columns_or_left():
    df = pd.DataFrame({"shop": ["north", "south"] * 30, "label": ["a", "b"] * 30, "who": [f"p{n}" for n in range(60)]})
    (found := audit(df, inputs=["shop"])).decide([4, 9], "drop")
    shuffled = df.sample(frac=1, random_state=0, ignore_index=True)
    assert set(df.who) - set(found.apply(shuffled).who) == {"p4", "p9"}
    with pytest.raises(ValueError, match="None of these rows"):
        found.apply(shuffled.drop(columns="who"))


def test_with_only_keys_and_labels():
    found = decide(audit(numbered()))
    scaled = numbered().assign(a=lambda df: 2 * df.a + 1)
    for df, message in (
        (scaled, "None of these rows.*check=False"),
        (scaled.drop(columns="a"), "lacks.*'a'.*check=False"),
    ):
        with pytest.raises(ValueError, match=message):
            found.apply(df)
        pd.testing.assert_frame_equal(found.apply(df, check=False), by_hand(df))
    with pytest.raises(ValueError, match="have another label now"):
        found.apply(CHANGES["numbered anew"](scaled), check=False)


CODES = pd.Series(given(150)).map({"ant": 0, "bee": 1, "cat": 2})
HOT = np.eye(3, dtype=int)[CODES]
LABELS = {  # The columns, the arguments, the label that row 7 gets, and its cells then
    "category": ({"y": pd.Categorical(given(150))}, {}, "yak", ["yak"]),
    "spaces": ({"y": [f" {name}" for name in given(150)]}, {}, "ant", [" ant"]),
    "small numbers": ({"y": CODES.astype("int8")}, {}, 0, [0]),
    "whole floats": ({"y": CODES.astype(float)}, {}, 5, [5.0]),
    "with a blank": ({"y": CODES.astype("Int64").mask(CODES.index == 7)}, {}, 1, [1]),
    "numbers as text": ({"y": CODES.map("{:03}".format)}, {}, "001", ["001"]),
    "flags": ({"y": CODES == 2}, {}, False, [False]),
    "a column a class": (dict(zip("xyz", HOT.T.astype(float))), {}, "x", [1.0, 0.0, 0.0]),
    "soft": ({"y": (0.1 + 0.7 * HOT).tolist()}, {}, 0, [[1.0, 0.0, 0.0]]),
    "a column a tag": (dict(zip("xyz", HOT.T == 0)), {}, ["z"], [False, False, True]),
    "lists of tags": ({"y": [[name, "any"] for name in given(150)]}, {}, ["new", "any"], [["any", "new"]]),
    "text of tags": ({"y": [f"{name}|any" for name in given(150)]}, {"label_delim": "|"}, ["a b", "any"], ["any|a b"]),
    "a number": ({"y": points()[:, 0].astype("float32")}, {}, 1.5, [1.5]),
    "two numbers": ({"x": points()[:, 0], "y": points()[:, 1]}, {}, [points()[7, 0], 2], [points()[7, 0], 2.0]),
}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize("kind", [lambda df: df, datasets.Dataset.from_pandas])
def test_a_label_is_written_in_the_form_of_the_others(name, kind):
    columns, options, label, cells = LABELS[name]
    df = table().drop(columns="label").assign(**columns)
    data = kind(df.astype({"y": str}) if name == "category" and kind(df) is not df else df)
    (found := audit(data, label=list(columns), **options)).decide(7, "accept", label)
    new = found.apply(data)
    if data is df:
        assert list(map(str, new.dtypes)) == list(map(str, df.dtypes))
    else:
        assert new.features == data.features
        new, df = (pd.DataFrame(each.to_dict()) for each in (new, data))
    assert new.loc[7, list(columns)].tolist() == cells and new.drop(7).to_dict() == df.drop(7).to_dict()


def test_whole_numbers_become_floats_only_for_a_fraction():
    df = numbers_table().assign(price=lambda df: (100 * df.price).astype("int16"))
    found = audit(df, label="price", task="numbers")
    for label, kind in (12, "i"), (70_000, "i"), (12.5, "f"):
        found.decide(7, "accept", label)
        assert (new := found.apply(df).price)[7] == label and new.dtype.kind == kind


@pytest.mark.parametrize("name, label, message", [
    ("small numbers", "yak", "cannot take 'yak'"), ("flags", 3, "cannot take 3"),
    ("a column a tag", ["w"], "'w' is new"), ("text of tags", ["a|b"], "separates tags"),
])  # fmt: skip
def test_a_label_that_the_table_cannot_hold(name, label, message):
    columns, options, *_ = LABELS[name]
    df = table().drop(columns="label").assign(**columns)
    (found := audit(df, label=list(columns), **options)).decide(7, "accept", label)
    with pytest.raises(ValueError, match=message):
        found.apply(df)


def files_in(root):
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in Path(root).rglob("*") if file.is_file()}


def test_hugging_face_splits_keep_their_features_format_and_folder():
    whole = datasets.Dataset.from_dict({"label": CODES, "text": texts(), "number": range(150)})
    whole = whole.cast_column("label", datasets.ClassLabel(names=NAMES.tolist()))
    datasets.DatasetDict(train=whole.select(range(60)), test=whole.select([*range(60, 150), 5])).save_to_disk("saved")
    data, before = datasets.load_from_disk("saved"), files_in("saved")
    found = audit(data, features=counts)
    found.decide("train/7", "accept"), found.decide("test/21", "accept", "yak"), found.decide(found.table.leak, "drop")
    shuffled = data.shuffle(seed=0, keep_in_memory=True).with_format("torch", ["label", "number"])
    new = found.apply(shuffled)
    assert type(new) is datasets.DatasetDict and new["test"].format == shuffled["test"].format
    labels = {
        row["number"].item(): part.features["label"].int2str(row["label"].item())
        for part in new.values()
        for row in part
    }
    assert labels == dict(enumerate(given(150))) | {7: "bee", 81: "yak"} and new.num_rows == {"train": 60, "test": 90}
    assert new["train"].features == new["test"].features and new["train"].column_names == whole.column_names
    assert 5 not in found.apply(data["test"])["number"] and 5 in found.apply(data["train"])["number"]
    assert files_in("saved") == before and datasets.is_caching_enabled()


def test_hugging_face_images_are_known_by_their_content():
    data = datasets.Dataset.from_dict({"image": list(map(picture, range(90))), "label": given(90), "number": range(90)})
    (found := audit(data, features=colours)).decide([7, 38], "drop")
    assert set(range(90)) - set(found.apply(data.shuffle(seed=0))["number"]) == {7, 38}


@pytest.mark.parametrize("of_loaders", [False, True])
def test_a_table_of_files_that_move_or_change(of_loaders):
    root, df = (
        messy_folder(),
        pd.DataFrame({"file": map(file_of, range(120)), "label": given(120), "number": range(120)}),
    )
    data = ImageDataLoaders.from_df(df, root, seed=0) if of_loaders else df
    found = decide(audit(data, features=colours, **{} if of_loaders else {"path": root}))
    root.rename("moved")
    absolute = df.assign(file="/somewhere/else/" + df.file)[::-1].reset_index(drop=True)
    pd.testing.assert_frame_equal(found.apply(absolute), by_hand(absolute))
    picture(999).save(Path("moved", file_of(81)))
    assert 81 in found.apply(df, path="moved").number and found.applied[81] == "changed"


def decided_folder(found):
    found.decide(WRONG_FILES[0], "accept"), found.decide(WRONG_FILES[1], "accept", "yak")
    found.decide([*COPIES[1:], "train/ant/broken.png"], "drop")
    return found


@pytest.mark.parametrize("of_loaders", [False, True])
def test_a_new_folder_after_the_old_was_moved_split_again_and_added_to(of_loaders):
    data = ImageDataLoaders.from_folder(messy_folder(), bs=4) if of_loaders else messy_folder()
    found, root = decided_folder(audit(data, features=colours)), Path("data").rename("moved")
    (root / WRONG_FILES[1]).rename(root / "valid/ant/038.png")
    picture(500).save(root / "train/bee/007.png")  # The name that a relabelled file would get
    before = files_in(root)
    assert found.apply(root, to="new/clean") == Path("new/clean")
    want = {name: content for name, content in before.items() if name not in (*COPIES[1:], "train/ant/broken.png")}
    want["train/bee/007-2.png"], want["valid/yak/038.png"] = want.pop(WRONG_FILES[0]), want.pop("valid/ant/038.png")
    assert files_in("new/clean") == want and files_in(root) == before and len(list(Path("new").iterdir())) == 1
    found.apply("new/clean", to="again")
    assert files_in("again") == want


def test_a_folder_as_a_table_for_from_df(capsys):
    found = decided_folder(of_pictures())
    picture(500).save("data/valid/cat/new.png"), picture(501).save("data/valid/loose.png")
    picture(502).save(Path("data", WRONG_FILES[1]))
    df = found.apply("data")
    want = dict(zip(map(file_of, range(120)), given(120))) | {WRONG_FILES[0]: "bee", "valid/cat/new.png": "cat"}
    assert dict(zip(df.file, df.label)) == want | {"train/ant/blank.png": "ant"}
    dls, said = ImageDataLoaders.from_df(df, "data", valid_col="is_valid", bs=4), capsys.readouterr().out
    assert len(dls.valid_ds) == 31 and f"as they are: '{WRONG_FILES[1]}'" in said and "leaves out 1 files" in said


def test_labels_from_the_files_names():
    Path("flat").mkdir()
    for number, name in enumerate(given(90)):
        picture(number).save(f"flat/{name}_{number}.png")
    dls = ImageDataLoaders.from_name_func("flat", get_image_files("flat"), lambda name: name[:3], seed=0, bs=4)
    (found := audit(dls, features=colours)).decide("cat_7.png", "accept")
    df = found.apply("flat").set_index("file")
    assert df.label.to_dict() == {name: name[:3] for name in df.index} | {"cat_7.png": "bee"} and len(df) == 90
    assert set(df.index[df.is_valid]) == {file.name for file in dls.valid_ds.items}
    with pytest.raises(ValueError, match="not the names of folders"):
        found.apply("flat", to="clean")


def test_nothing_is_written_where_it_must_not_be(monkeypatch):
    found = decided_folder(of_pictures())
    Path("full").mkdir(), Path("full/.hidden").touch(), Path("empty").mkdir(), Path("link").symlink_to("data")
    before = files_in(".")
    for to, error in (
        ("full", FileExistsError),
        ("data", FileExistsError),
        ("data/notes.md", FileExistsError),
        ("link/clean", ValueError),
    ):
        with pytest.raises(error):
            found.apply("data", to=to)
    for name in "../out", "a/b", "Ant", ".hidden":
        found.decide(WRONG_FILES[2], "accept", name)
        with pytest.raises(ValueError, match="cannot be a folder"):
            found.apply("data", to="empty")
    found.decide(WRONG_FILES[2], None)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "copy2", lambda _, to, **__: Path(to).write_text("half") / 0)
        found.apply("data", to="empty")
    assert files_in(".") == before
    assert len(files_in(found.apply("data", to="empty"))) == len(files_in("data")) - 3


def test_other_data_is_refused():
    found, df = decide(audit(numbered(), key="number")), numbered()
    for data, options, error, message in [
        (tabular(df.copy()), {}, TypeError, "UseAudit"),
        (messy_folder(), {}, TypeError, "pass their table"),
        (df, {"to": "clean"}, ValueError, "`to` is for a folder"),
        (df.drop(columns="number"), {}, ValueError, "knows its rows by"),
        (df.drop(columns="label"), {}, ValueError, "`label=`"),
        (df, {"label": "shop"}, ValueError, "other labels than were audited"),
    ]:
        with pytest.raises(error, match=message):
            found.apply(data, **options)
    renamed = df.rename(columns={"label": "kind"})
    assert found.apply(renamed, label="kind").kind.equals(by_hand(df).label)


def few_columns():
    return pd.DataFrame({"shop": ["north", "south"] * 30, "label": ["a", "b"] * 30, "number": range(60)}).sort_values(
        "shop"
    )


@pytest.mark.parametrize("make, inputs", [(numbered, None), (few_columns, ["shop"])])
@pytest.mark.parametrize("gap", [5, 57])
def test_an_index_with_gaps_that_is_reset(make, inputs, gap):
    df = make().drop(gap)
    (found := audit(df, inputs=inputs)).decide([20, 58], "drop")
    assert set(df.number) - set(found.apply(df.reset_index(drop=True)).number) == {20, 58}


def test_a_second_apply_leaves_the_copy_that_was_kept():
    df = table().iloc[[*range(150), 149]].reset_index(drop=True)
    (found := audit(df)).decide(149, "drop")
    assert len(found.apply(found.apply(df).reset_index(drop=True))) == 150


def test_only_the_audited_label_column_is_written():
    df = table().assign(labels=lambda df: df.label)
    (found := audit(df, label="labels", inputs=list("abcd"))).decide(7, "accept")
    assert found.apply(df).loc[7, ["label", "labels"]].tolist() == ["cat", "bee"]


@pytest.mark.parametrize("form", [float, str])
@pytest.mark.parametrize("offset, scale", [(40.7, 1e-3), (0, 1e-8), (23456789, 100)])
def test_a_small_correction_of_a_number_is_made_in_full(form, offset, scale):
    df = table().assign(label=[form(offset + scale * value) for value in points()[:, 0].tolist()])
    (found := audit(df, task="numbers")).decide(7, "accept", new := float(df.label[7]) + scale)
    assert found.apply(df).label[7] == form(new)


@pytest.mark.parametrize("name", ["seconds", 450.5, pd.Timestamp("2020")])
def test_a_small_change_of_a_large_input_is_seen_under_any_name(name):
    df = pd.DataFrame({name: 1_700_000_000 + 3600 * np.arange(150), "label": given(150), "x": 1.0})
    (found := audit(df, inputs=[name])).decide([7, 8], "drop")
    df.loc[7, name] += 1
    assert len(found.apply(df)) == 149 and found.applied[7] == "changed"


@pytest.mark.parametrize("cells, options, label, want", [
    (given(150), {"task": "tags"}, ["ant"], "ant"),
    ([[code] for code in CODES], {}, 0, [0]),
    (pd.arrays.SparseArray(CODES), {}, 7, 7),
    (pd.array(np.arange(150), "Int64") * 3, {"task": "numbers"}, 0.5, 0.5),
])  # fmt: skip
def test_other_forms_of_cells(cells, options, label, want):
    df = table().assign(label=cells)
    (found := audit(df, **options)).decide(7, "accept", label)
    new = found.apply(df).label
    assert new[7] == want and str(new.dtype) == str(df.label.dtype).replace("Int64", "Float64")


def test_a_split_with_no_labels_can_get_one():
    splits = {"train": table()[:100], "test": table()[100:].assign(label=np.nan)}
    (found := audit(splits)).decide(102, "accept")
    assert found.apply(splits)["test"].label.dropna().to_dict() == {102: "ant"}


@pytest.mark.parametrize("kind", [lambda df: df, lambda df: datasets.Dataset.from_pandas(df.drop(columns="mixed"))])
@pytest.mark.parametrize("options", [{"inputs": "text", "features": counts}, {"features": points()}])
def test_odd_columns_that_are_no_inputs_stay(kind, options):
    odd = {"ragged": [[["a", "b"], ["c"]]] * 150, "dicts": [{"a": 1}] * 150, "mixed": ["\ud800", *"a" * 148, {"a": 1}]}
    df = pd.DataFrame(
        {"text": texts(), "label": given(150)} | {name: pd.Series(cells, dtype=object) for name, cells in odd.items()}
    )
    (found := audit(data := kind(df), **options)).decide(7, "drop")
    assert list(found.apply(data)["ragged"]) == odd["ragged"][1:]


def test_classes_with_folders_inside_them():
    for number, name in enumerate(given(90)):
        (file := Path("data", name, str(2020 + number % 2), f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(file)
    (found := audit(ImageFolder("data"), features=colours)).decide("cat/2021/7.png", "accept")
    assert set(found.apply("data").label) == set(NAMES) and (found.apply("data", to="new") / "bee/2021/7.png").exists()


def test_a_test_set_does_not_become_validation():
    shutil.copytree(messy_folder() / "valid", "data/test")
    assert set(audit("data", features=colours).apply("data").split) == {"train", "valid"}
