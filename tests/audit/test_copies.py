"""Copies, leaks and outliers."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from audited import audit, colours, counts, keys_of, picture, points, table, texts
from PIL import Image, ImageEnhance
from sklearn.datasets import load_iris


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=50)
    return Image.open(file)


CHANGES = {
    "resized": lambda image: image.resize((100, 70)),
    "compressed": as_jpeg,
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.02),
    "with alpha": lambda image: image.convert("RGBA"),
}


def test_changed_images_are_one_group_with_their_original():
    images = [*map(picture, range(90)), *(change(picture(4)) for change in CHANGES.values()), picture(5)]
    found = audit(pd.DataFrame({"image": images}), features=colours)
    assert found.table.duplicate_of.dropna().to_dict() == {90: 4, 91: 4, 92: 4, 93: 4, 94: 5}
    assert found.duplicates().group.to_dict() == {4: 0, 90: 0, 91: 0, 92: 0, 93: 0, 5: 1, 94: 1}


def test_a_crowd_of_near_copies_is_one_group():
    rng = np.random.default_rng(0)
    frames = [Image.fromarray(np.asarray(picture(4)) + rng.integers(0, 6, (48, 48, 3), np.uint8)) for _ in range(50)]
    found = audit(pd.DataFrame({"image": [*map(picture, range(120)), *frames]}), features=colours)
    assert found.table.duplicate_of.dropna().to_dict() == dict.fromkeys(range(120, 170), 4)


def test_images_of_16_bits_and_drawings_on_nothing_are_told_apart():
    deep = [Image.fromarray(np.asarray(picture(i).convert("L")).astype(np.uint16) * 200 + 300) for i in range(30)]
    drawn = [Image.merge("LA", [Image.new("L", (48, 48)), picture(i).convert("L")]) for i in range(30, 60)]
    assert not keys_of(audit(pd.DataFrame({"image": deep + drawn}), features=colours), "duplicate_of")


def test_texts_that_differ_a_little():
    long = " ".join(texts(30)[::3])
    others = [texts()[0].upper() + "!", "  " + texts()[1].replace(" ", "\n"), long, long + " anta"]
    others += [f"{texts()[2]} {number}" for number in ("1.5", "15")]
    found = audit(pd.DataFrame({"text": texts() + others}), features=counts)
    assert found.table.duplicate_of.dropna().to_dict() == {150: 0, 151: 1, 153: 152}


def test_texts_from_one_template_are_not_copies():
    template = "Dear customer, we are writing to tell you that your order of {0} has left our warehouse today. " * 2
    found = audit(
        pd.DataFrame({"text": [template.format(text[:9]) for text in dict.fromkeys(t[:9] for t in texts(60))]}),
        features=counts,
    )
    assert not keys_of(found, "duplicate_of")


FEW_COLUMNS = {
    "categories": lambda rng: pd.DataFrame(rng.choice(list("abc"), (600, 3))),
    "ratings": lambda rng: pd.DataFrame(rng.integers(1, 6, (600, 5))),
    "age and sex": lambda rng: pd.DataFrame({"age": rng.integers(18, 90, 600), "sex": rng.choice(["f", "m"], 600)}),
    "dependent": lambda rng: pd.DataFrame(
        (rng.normal(size=(600, 1)) + 0.3 * rng.normal(size=(600, 10)) > 0).astype(int)
    ),
    "iris": lambda rng: load_iris(as_frame=True).data,
}


@pytest.mark.parametrize("name", FEW_COLUMNS)
def test_repeated_rows_of_few_columns_are_no_issue(name):
    df = FEW_COLUMNS[name](np.random.default_rng(0))
    found = audit(df.assign(is_valid=df.index % 3 == 0), split="is_valid")
    assert df.duplicated().any() and not keys_of(found, "duplicate_of") and not keys_of(found, "leak")
    assert found.table.outlier.sum() <= 0.01 * len(df)


def test_a_tables_copies_conflicts_first_and_its_outliers():
    df = table().assign(id=range(150), day=pd.date_range("2020-01-01", periods=150))
    df.loc[5, "b"] = np.nan
    df.loc[60, "a"] = 9999
    rounded = df.loc[[9]].assign(a=df.a[9] + 1e-6)
    df = pd.concat([df, df.loc[[3, 3]], df.loc[[5]].assign(label="ant"), rounded], ignore_index=True).assign(
        id=range(154)
    )
    found = audit(df)
    groups = found.duplicates()
    assert (
        groups.index.tolist() == [5, 152, 3, 150, 151, 9, 153] and groups.conflict.tolist() == [True] * 2 + [False] * 5
    )
    assert keys_of(found, "outlier") == [60] and found.table.outlier_score.median() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("width, seed", itertools.product([1, 2, 3, 8, 64, 400], range(2)))
def test_chance_makes_no_copies_and_few_outliers(width, seed):
    found = audit(pd.DataFrame(index=range(1500)), features=points(1500, width, 4, seed)).table
    assert found.duplicate_of.isna().all() and found.outlier.mean() < 0.015 and found.p_wrong.isna().all()


@pytest.mark.parametrize("width", [2, 8, 200])
def test_copies_of_an_outlier_do_not_hide_it(width):
    x = points(300, width)
    x[:12], x[20] = 40, -1e9
    assert set(keys_of(audit(pd.DataFrame(index=range(300)), features=x), "outlier")) == {*range(12), 20}


def test_a_copy_within_one_split_is_no_leak():
    x = points()[[*range(150), 0, 100, 101]]
    split = ["train"] * 100 + ["valid"] * 50 + ["test", "test", "valid"]
    found = audit(pd.DataFrame(index=range(153)), features=x, split=split)
    assert keys_of(found, "leak") == [150] and keys_of(found, "duplicate_of") == [150, 151, 152]


@pytest.mark.parametrize("check, column", [
    ("labels", "wrong_label"), ("duplicates", "duplicate_of"), ("leaks", "leak"), ("outliers", "outlier"),
])  # fmt: skip
def test_what_was_not_checked_is_na(check, column):
    df = table().iloc[[*range(150), 0]].reset_index(drop=True)
    found = audit(df, split=df.index == 150, checks=[check]).table
    assert [name for name in ("wrong_label", "duplicate_of", "leak", "outlier") if found[name].notna().any()] == [
        column
    ]
