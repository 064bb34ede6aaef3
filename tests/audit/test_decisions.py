"""Deciding, and the audit's file."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audited import WRONG, audit, given, points, table
from support import ROOT

import fastai_dynsample as dyn


@pytest.fixture
def found():
    return audit(table())


@pytest.mark.parametrize("keys", [
    lambda t: WRONG,
    lambda t: np.array(WRONG, float),
    lambda t: set(WRONG),
    lambda t: tuple(WRONG),
    lambda t: t.wrong_label[::-1],
    lambda t: t[t.wrong_label],
    lambda t: t.index[t.wrong_label],
])  # fmt: skip
def test_each_way_to_name_rows(found, keys):
    found.decide(keys(found.table), " Drop")
    assert found.table.decision.dropna().to_dict() == dict.fromkeys(WRONG, "drop")


def test_a_decision_is_replaced_and_taken_back_even_after_a_load(found):
    before = found.table.copy()
    found.decide(7, "accept", label="a new class")
    found.decide([], "drop")
    assert found.table.loc[7, ["label", "suggested", "decision"]].tolist() == ["cat", "a new class", "accept"]
    found.save("audit.npz")
    (found := dyn.Audit.load("audit.npz")).decide(7, "accept")
    assert found.table.suggested[7] == "bee"
    found.decide(7, None)
    pd.testing.assert_frame_equal(found.table, before)


@pytest.mark.parametrize("args, error, message", [
    (([7, 999], "drop"), KeyError, "no row 999"),
    (("7", "drop"), KeyError, "such as 0"),
    ((np.arange(150) < 3, "drop"), TypeError, "mask"),
    ((7, "delete"), ValueError, "'keep', 'drop', 'accept'"),
    ((7, "drop", "ant"), ValueError, "goes with"),
    ((7, "accept", ["ant", "bee"]), ValueError, "one class"),
    ((7, "accept", " "), ValueError, "one class"),
    (([7, 0], "accept"), ValueError, "no suggestion to accept for 0"),
])  # fmt: skip
def test_a_bad_decision_changes_nothing(args, error, message):
    found = audit(table(), features=np.where(np.arange(150)[:, None], points(), np.nan))
    before = found.table.copy()
    with pytest.raises(error, match=message):
        found.decide(*args)
    pd.testing.assert_frame_equal(found.table, before)


LABELS = {  # The labels, a new one as a user may give it, and as it is then held
    "odd names": (pd.Series(given(150)).map({"ant": "=1+1", "bee": "007", "cat": "None"}), "1.10", "1.10"),
    "whole numbers": (np.arange(150) % 3 * 2.0, "4", 4),
    "flags": (np.arange(150) % 3 == 0, np.True_, True),
    "tags": ([["a", "é"][: i % 3] for i in range(150)], "z", ("z",)),
    "numbers": (points()[:, 0], 3, 3.0),
    "pairs": (list(points()[:, :2].round() + 0.5), [1, 2], (1.0, 2.0)),
}


@pytest.mark.parametrize("name", LABELS)
def test_a_file_and_a_pickle_hold_everything(name):
    labels, new, held = LABELS[name]
    df = pd.DataFrame({"label": pd.Series(list(labels), dtype=object), "is_valid": np.arange(150) > 99})
    df.loc[1, "label"] = None
    x = points()
    x[2], x[120] = np.nan, x[3]
    found = audit(df, features=x, split="is_valid")
    found.decide(5, "accept", new)
    found.save(Path("new folder/audit.npz"))
    for again in dyn.Audit.load("new folder/audit.npz"), pickle.loads(pickle.dumps(found)):
        pd.testing.assert_frame_equal(again.table, found.table)
        assert again.table.suggested[5] == held and again.problems.equals(found.problems) and str(again) == str(found)
    assert all(array.dtype != object for array in np.load("new folder/audit.npz", allow_pickle=False).values())


def test_a_failed_save_leaves_the_old_file(found, monkeypatch):
    found.save("audit.npz")
    found.table.loc[7, "decision"] = "bin"
    with pytest.raises(ValueError, match="decision for 7 is 'bin'"):
        found.save("audit.npz")
    found.decide(7, "drop")
    monkeypatch.setattr(np, "savez", lambda file, **_: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        found.save("audit.npz")
    assert dyn.Audit.load("audit.npz").table.decision.isna().all() and len(list(Path().iterdir())) == 1


def test_files_that_are_not_its_own(found):
    found.save("audit.npz")
    arrays = dict(np.load("audit.npz"))
    newer = np.frombuffer(json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 99}).encode(), np.uint8)
    np.savez("newer.npz", **arrays | {"header": newer})
    np.savez("short.npz", **{name: array for name, array in arrays.items() if name != "leak"})
    Path("cut.npz").write_bytes(Path("audit.npz").read_bytes()[:999])
    assert zipfile.is_zipfile("audit.npz")
    others = {"newer.npz": "Upgrade", "short.npz": "damaged", "cut.npz": "truncated"}
    for file, message in (others | {ROOT / "tests/fixtures/sampling_v2.npz": "not an audit"}).items():
        with pytest.raises(ValueError, match=message):
            dyn.Audit.load(file)


def test_the_table_may_be_sorted_and_a_suggestion_edited(found):
    found.table = found.table.sort_values("p_wrong")
    found.table.loc[7, "suggested"] = "ant"
    found.decide(38, "accept", "bee")
    found.decide(WRONG, "accept")
    assert found.table.suggested[WRONG].tolist() == ["ant", "cat", "ant"]


def test_keys_too_large_for_a_float():
    df = table().iloc[[*range(150), 3, 10]].assign(id=1234567890123456789 + np.arange(152))
    assert (audit(df, key="id").duplicates().index - 1234567890123456789).tolist() == [3, 150, 10, 151]
