"""The workbook, and reading decisions as people save them."""

import csv
import datetime
import io
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from audited import audit, colours, table
from reviewed import COPIES, ODD, decided, messy_folder, of_numbers, of_odd_texts, of_pictures, of_tags

import fastai_dynsample as dyn


def lines_of(found, changes=None):
    """The workbook's rows, after `changes`, which are by key and column."""
    found.to_excel("review.xlsx", overwrite=True)
    sheet = pd.read_excel("review.xlsx", dtype=object, keep_default_na=False)
    sheet = sheet.replace("_x005F_", "_", regex=True).set_index("key", drop=False)
    for key, cells in (changes or {}).items():
        sheet.loc[str(key), list(cells)] = list(cells.values())
    return [list(sheet.columns), *sheet.to_numpy().tolist()]


def as_workbook(lines):
    book = openpyxl.Workbook()
    for row, line in enumerate(lines, 1):
        for column, value in enumerate(line, 1):
            cell = book.active.cell(row, column, value)
            cell.data_type = "s" if isinstance(value, str) else cell.data_type
    book.create_sheet("My notes", 0).append(["Nothing here"])
    book.save("saved.xlsx")
    return "saved.xlsx"


def as_csv(lines, separator=",", encoding="utf-8", above="", ending="\r\n"):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(lines)
    Path("saved.csv").write_bytes((above + text.getvalue()).encode(encoding))
    return "saved.csv"


@pytest.fixture(scope="module")
def odd():
    return of_odd_texts().__getstate__()


@pytest.fixture
def found(odd):
    (found := object.__new__(dyn.Audit)).__setstate__(odd)
    return found


def test_it_has_a_picture_for_each_finding_of_any_split_and_a_list_of_decisions():
    (found := of_pictures()).to_excel("review.xlsx")
    sheet, rows = openpyxl.load_workbook("review.xlsx").active, pd.read_excel("review.xlsx").set_index("key")
    assert set(rows.index) == {*found.table.query("wrong_label or outlier or unreadable").index, *COPIES}
    assert rows.index[rows.group == 1].tolist() == COPIES and rows.finding[COPIES[2]] == "leak, copy"
    pictured = [sheet.cell(image.anchor._from.row + 1, 1).value for image in sheet._images]
    assert pictured == rows.index.drop("train/ant/broken.png").tolist()
    rule = sheet.data_validations.dataValidation[0]
    assert rule.formula1 == '"keep,drop,accept,undecided"' and sheet[f"{str(rule.sqref)[0]}1"].value == "decision"


def test_each_value_of_the_users_is_a_text_cell(found):
    found.to_excel("review.xlsx")
    book = openpyxl.load_workbook("review.xlsx")
    cells = [cell for sheet in book for column in sheet.columns if column[0].value != "p_wrong" for cell in column]
    assert {cell.number_format for cell in cells} == {"@"} and {cell.data_type for cell in cells if cell.value} == {"s"}
    assert sorted(line[0] for line in lines_of(found)[1:]) == sorted(ODD)


def test_columns_with_the_names_of_ours_and_characters_that_no_file_holds():
    df = table().rename(columns={"a": "Decision", "b": "id"}).set_axis([f"row\x01{n}" for n in range(150)])
    found = audit(df)
    found.read_decisions(as_workbook(lines_of(found, {r"row\x017": {"decision": "drop"}})))
    assert decided(found) == {"row\x017": "drop"}


def without(lines, *names):
    return [[cell for cell, name in zip(line, lines[0]) if name not in names] for line in lines]


FORMS = {
    "as written": as_workbook,
    "sorted": lambda lines: as_workbook([lines[0], *sorted(lines[1:], reverse=True)]),
    "columns reversed": lambda lines: as_workbook([line[::-1] for line in lines]),
    "title and empty rows": lambda lines: as_workbook([["My decision"], [], *lines[:3], [], [""] * 9, *lines[3:]]),
    "capitals": lambda lines: as_workbook([[name.upper().replace("_", " ") + " " for name in lines[0]], *lines[1:]]),
    "pasted twice": lambda lines: as_workbook(lines + lines),
    "no id": lambda lines: as_workbook(without(lines, "id")),
    "only what is needed": lambda lines: as_workbook(without(lines, "key", "label", "suggested", "text")),
    "commas": as_csv,
    "semicolons": lambda lines: as_csv(lines, ";", "utf-8-sig", "sep=;\nA review, by me\n\n"),
    "tabs": lambda lines: as_csv(lines, "\t", "utf-16"),
    "old line ends": lambda lines: as_csv(lines, ending="\r"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_decisions(found, form, capsys):
    changes = {name: {"decision": "Accept "} for name in ODD[:6]}
    changes |= {"None": {"decision": "DROP"}, "TRUE": {"decision": "keep"}, ODD[9]: {"new_label": "a yak"}}
    changes["007"] = {"decision": "accept", "new_label": "none"}
    found.read_decisions(FORMS[form](lines_of(found, changes)))
    assert decided(found) == dict(zip(ODD[:5], ODD)) | {"007": "None", "None": "drop", "TRUE": "keep", ODD[9]: "a yak"}
    assert capsys.readouterr().out == "Read 9 decisions: 1 keep, 1 drop, 7 accept.\nThese classes are new: 'a yak'.\n"


def test_hidden_rows_count_and_deleted_or_blank_ones_change_nothing(found, capsys):
    found.decide(["+ve", "007", "None", "TRUE"], "keep")
    changes = {"+ve": {"decision": ""}, "None": {"decision": "undecided"}, "TRUE": {"decision": "drop"}}
    book = openpyxl.load_workbook(as_workbook([line for line in lines_of(found, changes) if line[0] != "007"]))
    book.worksheets[1].row_dimensions.group(2, 12, hidden=True)
    book.save("saved.xlsx")
    found.read_decisions("saved.xlsx")
    assert decided(found) == {"+ve": "keep", "007": "keep", "TRUE": "drop"} and "2 replace" in capsys.readouterr().out


@pytest.mark.parametrize("save", [as_workbook, as_csv])
@pytest.mark.parametrize("key, cells, want", [
    ("007", {"key": 7, "suggested": 7, "decision": "accept"}, "007"),
    ("007", {"key": 7, "id": "", "decision": "drop"}, "drop"),
    ("1.10", {"key": 1.1, "label": 1.1, "decision": "drop"}, "drop"),
    ("TRUE", {"key": True, "suggested": True, "decision": "accept"}, "TRUE"),
    ("1.1", {"label": datetime.datetime(2027, 1, 5), "decision": "keep"}, "keep"),
    ("None", {"suggested": "+ve", "decision": "accept"}, "+ve"),
])  # fmt: skip
def test_what_a_spreadsheet_rewrote_is_read_if_it_has_one_meaning(found, save, key, cells, want):
    found.read_decisions(save(lines_of(found, {key: cells})))
    assert decided(found) == {key: want}


@pytest.mark.parametrize("save", [as_workbook, as_csv])
@pytest.mark.parametrize("key, cells, message", [
    ("None", {"decision": "delete"}, "'delete' is no decision"),
    ("None", {"decision": "drop", "new_label": "+ve"}, "goes with 'accept'"),
    ("None", {"decision": "keep", "label": "+ve"}, "goes in `new_label`"),
    ("None", {"decision": "keep", "key": "other", "id": ""}, "has no row 'other'.*skip_unknown"),
    ("None", {"decision": "keep", "key": "", "id": ""}, "no key"),
    ("None", {"decision": "keep", "key": "row 17"}, "only some columns sorted"),
    ("None", {"decision": "keep", "key": "=1+1", "id": "", "label": ""}, "otherwise than Row"),
    ("None", {"new_label": 1.1}, "could be any of"),
    ("1.10", {"decision": "accept", "suggested": 1.1}, "could be any of"),
    ("1.10", {"decision": "drop", "key": 1.1, "id": ""}, "could be any of"),
    ("1-5", {"decision": "accept", "suggested": datetime.datetime(2027, 1, 5)}, "a spreadsheet may have made it"),
    ("1-5", {"decision": "accept", "suggested": 46392}, "a spreadsheet may have made it"),
])  # fmt: skip
def test_an_error_names_its_row_and_reads_nothing(found, save, key, cells, message):
    keys = [line[0] for line in lines_of(found)]
    row = 1 + max(keys.index(name) for name in (key, *["=1+1"] * ("otherwise" in message)))
    with pytest.raises(ValueError, match=f"Row {row} of saved.*{message}"):
        found.read_decisions(save(lines_of(found, {key: cells, "=1+1": {"decision": "drop"}})))
    assert decided(found) == {}


def test_an_edit_with_no_decision_and_unknown_rows_are_named(found, capsys):
    changes = {"None": {"suggested": "+ve"}, "TRUE": {"key": "gone", "id": "", "decision": "drop"}}
    found.read_decisions(as_workbook(lines_of(found, changes)), skip_unknown=True)
    said = capsys.readouterr().out
    assert decided(found) == {} and "were not read: 'None'" in said and "passed over: 'gone'" in said


@pytest.mark.parametrize("typed, want", [
    ("red green", ("red", "green")),
    ("red;dark blue", ("red", "dark blue")),
    ("Dark Blue red", ("dark blue", "red")),
    ("green, light pink", ("green", "light pink")),
    ("['green']", ("green",)),
    ("(no tags)", ()),
])  # fmt: skip
def test_typed_tags(typed, want):
    (found := of_tags()).read_decisions(as_csv([["key", "decision", "new label"], [7, "", typed]]))
    assert decided(found) == {7: want}


def test_typed_numbers_and_suggestions_keep_their_digits():
    own = (found := of_numbers()).table.suggested[81]
    changes = {7: {"new_label": "12,5"}, 38: {"new_label": 3}, 81: {"decision": "accept"}}
    found.read_decisions(as_csv(lines_of(found, changes), ";"))
    assert decided(found) == {7: 12.5, 38: 3, 81: own}
    for typed, message in (
        ("1,250", "thousands or decimals"),
        ("many", "must be a number"),
        ("(0.25)", "must be a number"),
    ):
        with pytest.raises(ValueError, match=message):
            found.read_decisions(as_csv([["key", "decision", "new_label"], [7, "accept", typed]]))


def test_the_audits_own_table_and_workbook_come_back_whole():
    first, second, third = (audit(table()) for _ in range(3))
    first.decide(7, "accept", "yak"), first.decide(38, "accept"), first.decide(81, "drop")
    first.table.to_csv("table.csv"), first.to_excel("review.xlsx")
    second.read_decisions("table.csv"), third.read_decisions("review.xlsx")
    assert decided(first) == decided(second) == decided(third)


def test_a_sheet_applies_to_a_later_audit_of_more_rows():
    lines, later = lines_of(audit(table()), {7: {"decision": "accept"}}), audit(table(180))
    later.read_decisions(as_workbook(lines))
    assert decided(later) == {7: "bee"}


def test_a_workbook_with_unread_decisions_is_not_replaced(found):
    file = as_workbook(lines_of(found, {"None": {"decision": "drop"}}))
    with pytest.raises(FileExistsError, match="read_decisions"):
        found.to_excel(file)
    found.read_decisions(file)
    found.to_excel(file)
    assert pd.read_excel(file).decision.dropna().tolist() == ["drop"]


def test_files_that_cannot_be_read(found):
    lines = lines_of(found, {"None": {"new_label": "café"}})
    zipfile.ZipFile("other.zip", "w").writestr("a", "b"), Path("other.json").write_text("{}"), Path("empty.csv").touch()
    Path("quote.csv").write_text('key,decision,note\nNone,keep,"open\nTRUE,drop,\n')
    files = {"other.zip": "not an .xlsx", "other.json": "not a file of decisions", "empty.csv": "no header"}
    for file, message in (files | {"quote.csv": "quotes", as_csv(lines, encoding="cp1252"): "`encoding`"}).items():
        with pytest.raises(ValueError, match=message):
            found.read_decisions(file)
    found.read_decisions("saved.csv", encoding="cp1252")
    assert decided(found) == {"None": "café"}


def test_a_new_audit_or_a_stale_one_does_not_save_over_a_review():
    (first := audit(table())).save("audit.npz")
    stale = dyn.Audit.load("audit.npz")
    first.decide(7, "accept", "yak"), first.decide([38, 81], "drop"), first.save("audit.npz")
    first.decide(81, None), first.save("audit.npz")
    for other in audit(table(180)), stale:
        with pytest.raises(FileExistsError, match="2 decisions that this audit lacks"):
            other.save("audit.npz")
        other.read_decisions("audit.npz")
        other.save("audit.npz")
        assert decided(dyn.Audit.load("audit.npz")) == {7: "yak", 38: "drop"}
    audit(table()).save("audit.npz", overwrite=True)
    assert decided(dyn.Audit.load("audit.npz")) == {}


@pytest.mark.parametrize("file", ["audit.npz", "review.xlsx"])
def test_a_later_audit_finds_rows_that_have_other_numbers_and_not_those_that_changed(file):
    df = table().sort_values("label", ignore_index=True)
    rows = (first := audit(df)).table.index[first.table.wrong_label]
    first.decide(rows, "drop"), first.save("audit.npz"), first.to_excel("review.xlsx")
    (later := audit(pd.concat([df[:3].assign(a=0.5), df], ignore_index=True))).read_decisions(file)
    assert decided(later) == dict.fromkeys(rows + 3, "drop")
    with pytest.raises(ValueError, match="other content now.*check=False"):
        (scaled := audit(df.assign(a=2 * df.a))).read_decisions(file)
    scaled.read_decisions(file, check=False)
    assert decided(scaled) == decided(first)


def test_a_copied_row_with_another_number_for_its_key_is_refused():
    with pytest.raises(ValueError, match="its key is 101, but its id is that of 7"):
        (found := audit(table())).read_decisions(as_workbook(lines_of(found, {7: {"key": 101, "decision": "drop"}})))


def test_a_save_replaces_neither_a_newer_decision_nor_another_kind_of_file():
    (first := audit(table())).decide(7, "keep")
    first.save("audit.npz")
    (second := dyn.Audit.load("audit.npz")).decide(7, "accept")
    second.save("audit.npz")
    for file in "audit.npz", as_csv([["key", "decision"], [7, "drop"]]):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            first.save(file)


@pytest.mark.parametrize("of_files", [False, True])
def test_a_dropped_copy_is_not_found_in_the_one_that_was_kept(of_files):
    data = messy_folder() if of_files else table().iloc[[*range(21), *range(20, 150)]].reset_index(drop=True)
    options = {"features": colours} if of_files else {}
    (first := audit(data, **options)).decide(COPIES[2] if of_files else 20, "drop")
    first.save("audit.npz")
    later = audit(first.apply(data, to="clean") if of_files else first.apply(data).reset_index(drop=True), **options)
    later.read_decisions("audit.npz", skip_unknown=True)
    assert decided(later) == {}
