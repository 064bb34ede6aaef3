"""Bad input is reported by its row, or refused at once."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audited import WRONG, audit, colours, counts, file_of, given, keys_of, points, table, texts, write_folder
from PIL import Image
from torch.utils import data as tud


def test_files_that_cannot_be_read(monkeypatch):
    root = write_folder()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    (root / "empty.png").touch()
    (root / "page.jpg").write_text("<html>")
    Image.new("L", (120, 120)).save(root / "large.png")
    Image.new("L", (999, 999)).save(root / "huge.png")
    files = [*map(file_of, range(120)), "empty.png", "page.jpg", "large.png", "huge.png", "gone.png", None]
    found = audit(pd.DataFrame({"file": files, "label": given(126)}), path=root, features=colours)
    assert keys_of(found, "unreadable") == list(range(120, 126)) and keys_of(found, "wrong_label") == WRONG
    reasons = ["empty", "not an image", "pixels", "pixels", "no such file", "no image"]
    assert all(reason in problem for reason, problem in zip(reasons, found.problems))


def test_empty_texts_and_missing_labels():
    df = pd.DataFrame({"text": texts(), "label": given(150)}, dtype=object)
    df.loc[[0, 1, 2], "text"], df.loc[[3, 4, 5], "label"] = ["", " \n", None], [None, np.nan, " "]
    found = audit(df, features=counts)
    assert found.problems.tolist() == ["its text is empty"] * 3 + ["it has no label"] * 3
    assert keys_of(found, "unreadable") == [0, 1, 2] and keys_of(found, "wrong_label") == WRONG
    assert found.table.wrong_label[:6].isna().all() and found.table.suggested[3:6].tolist() == ["ant", "bee", "cat"]
    assert not keys_of(found, "duplicate_of")


def test_features_that_are_not_finite():
    x = points()
    x[[0, 1], 2] = np.nan, np.inf
    found = audit(table(), features=x)
    assert (
        keys_of(found, "unreadable") == [0, 1] and "NaN" in found.problems[0] and keys_of(found, "wrong_label") == WRONG
    )


def test_an_item_that_raises():
    class Items(tud.Dataset):
        def __len__(self):
            return 150

        def __getitem__(self, i):
            return points()[i] if i else {}["x"], given(150)[i]

    found = audit(Items())
    assert found.problems.to_dict() == {0: "KeyError: 'x'"} and keys_of(found, "wrong_label") == WRONG


@pytest.mark.parametrize("df, why", [
    (table().assign(label="ant"), "all the same"),
    (table()[:5], "takes 10 different rows"),
    (table()[:1], "all the same"),
    (table().drop(columns="label"), "`label=`"),
    (table().assign(label=None), "none were found"),
])  # fmt: skip
def test_labels_that_cannot_be_judged_are_na_and_the_summary_says_why(df, why):
    found = audit(df)
    assert found.table.wrong_label.isna().all() and why in " ".join(str(found).split())
    assert found.table.outlier.isna().all() == (len(df) <= 5)


@pytest.mark.parametrize("n", range(2, 34, 3))
@pytest.mark.parametrize("labels", ["classes", "numbers", "tags"])
def test_any_small_size_runs(n, labels):
    column = {
        "classes": given(99),
        "numbers": points()[:, 0],
        "tags": [[tag, "x"][: i % 3] for i, tag in enumerate(given(99))],
    }
    found = audit(table()[:n].assign(label=pd.Series(list(column[labels][:n])))).table
    assert found.p_wrong.between(0, 1).all() if n >= 10 else found.p_wrong.isna().all()


def test_rows_that_are_all_alike():
    found = audit(pd.DataFrame({"label": given(100)}), features=np.ones((100, 4))).table
    assert not found.wrong_label.any() and not found.outlier.any()


def test_a_name_typed_two_ways_is_named_and_a_terminal_code_is_not_obeyed():
    df = table().replace({"label": {"bee": "\x1b[2Jbee"}})
    df.loc[0, "label"] = "Ant"
    summary = str(audit(df))
    assert "'Ant', 'ant'" in summary and "\x1b" not in summary


class Stream(tud.IterableDataset):
    def __iter__(self):
        yield from ()


@pytest.mark.parametrize("data, options, error, message", [
    (table().set_axis([0, *range(149)]), {}, ValueError, "repeated: 0"),
    (table(), {"key": "shop"}, ValueError, "repeated: '"),
    (table().assign(id=[None, *map(str, range(149))]), {"key": "id"}, ValueError, "key is missing"),
    (table(), {"label": "kind"}, ValueError, "'kind', but the columns are 'a'"),
    (table(), {"label": [0, 1] * 20}, ValueError, "40 values.*150 rows"),
    (table(), {"inputs": ["a", "label"]}, ValueError, "must not include the label"),
    (table().assign(part=[None] + ["train"] * 149), {"split": "part"}, ValueError, "blank in 1 rows"),
    (table().assign(text=texts()), {}, ValueError, "inputs='text'"),
    (table().assign(label=np.arange(150) % 30 * 10), {}, ValueError, "task='classes'"),
    (table().assign(label=["1,5", *points()[1:, 0]]), {}, ValueError, "the row 0 has '1,5'"),
    (table().set_axis(list("aacd") + ["shop", "label"], axis=1), {}, ValueError, "several columns called 'a'"),
    (table().assign(train_test=np.arange(150) % 2), {"split": "train_test"}, ValueError, "which value is training"),
    (table().assign(label=[f"250.{i % 30}1" for i in range(150)]), {}, ValueError, "task='classes'"),
    (list(zip(points(), given(150) == "ant", range(150))), {}, ValueError, "only count the rows"),
    (pd.DataFrame({"file": ["a", "b"]}), {"path": "data"}, ValueError, "Add their suffix"),
    (table()[:0], {}, ValueError, "no rows"),
    (table(), {"features": points(9)}, ValueError, r"\(9, 8\).*150 rows"),
    (table(), {"features": table()}, ValueError, "must be numbers"),
    (table(), {"features": 3}, TypeError, "`features`"),
    (table(), {"features": "some/model"}, ValueError, "inputs are a table"),
    (table(), {"features": lambda batch: batch[:1][["a"]]}, ValueError, "a row of numbers for each"),
    (table(), {"probs": points()[:, :3]}, ValueError, "softmax"),
    (table(), {"probs": np.full((150, 4), 0.25)}, ValueError, "4 columns.*3 classes"),
    (table(), {"probs": pd.DataFrame(np.eye(3)[[0] * 150], columns=list("xyz"))}, ValueError, "no column for 'ant'"),
    (table(), {"checks": ["label"]}, ValueError, "'labels', 'duplicates'"),
    (table(), {"checks": []}, ValueError, "`checks`"),
    (table(), {"task": "regression"}, ValueError, "'numbers'"),
    (pd.DataFrame({"file": ["a.png", "b.png"]}), {"features": colours}, ValueError, "No row could be read.*`path=`"),
    ("nowhere", {}, FileNotFoundError, "nowhere"),
    (".", {}, ValueError, "no images"),
    (__file__, {}, ValueError, "is a file"),
    (3, {}, TypeError, "got a int"),
    (Stream(), {}, TypeError, "stream"),
    (list(zip(points(), given(150))), {"label": "y"}, ValueError, "Leave it out"),
    ([(np.ones(size), 0) for size in (3, 4)], {}, ValueError, "one size"),
])  # fmt: skip
def test_it_is_refused(data, options, error, message):
    with pytest.raises(error, match=message):
        audit(data, **options)


@pytest.mark.parametrize("module", ["transformers", "usearch.index"])
def test_a_missing_extra_is_named(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("fastai_dynsample.audit.finders.graph.MOST_EXACT", 10)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "fastai_dynsample\[audit\]"'):
        audit(pd.DataFrame({"text": texts()}), features=None if module == "transformers" else counts)


def test_a_cache_that_cannot_be_used_says_what_to_do():
    Path("taken").touch()
    with pytest.raises(OSError, match="`cache=`"):
        audit(pd.DataFrame({"text": texts()}), features=counts, cache="taken")


def test_labels_that_are_numbers_with_commas_are_not_taken_for_classes():
    df = table()
    with pytest.raises(ValueError, match="read as numbers, but the row 0 has .5,008"):
        audit(df.assign(label=(df.a + 5000).map("{:,.2f}".format)))


@pytest.mark.parametrize("last, is_clear", [("12", False), ("1,234.5", True), ("1,5", True)])
def test_commas_that_could_mark_thousands_or_decimals_are_named(last, is_clear):
    found = audit(table().assign(a=[f"{row + 1},250" for row in range(149)] + [last]))
    assert ("commas in the column 'a'" in str(found)) != is_clear
