"""The workbook, through the real LibreOffice."""

import subprocess
from pathlib import Path

import openpyxl
import pytest
from reviewed import ODD, decided, of_odd_texts, of_pictures


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_as(file, form, folder="saved"):
    profile = f"-env:UserInstallation={Path('profile').absolute().as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", form, "--outdir", folder, file], check=True)
    return next(Path(folder).iterdir())


def reviewed_workbook():
    (found := of_odd_texts(cache=False)).decide(ODD, "accept")
    found.decide("None", "accept", "1.10"), found.decide("TRUE", "drop")
    found.to_excel("review.xlsx")
    return decided(found)


@pytest.mark.parametrize("form", ["xlsx", "csv:Text - txt - csv (StarCalc):59,34,76"])
def test_text_stays_text_there_and_back(form):
    want, found = reviewed_workbook(), of_odd_texts(cache=False)
    found.read_decisions(saved_as("review.xlsx", form))
    assert decided(found) == want


def test_a_csv_file_that_it_has_opened_and_rewritten_is_refused():
    reviewed_workbook()
    again = saved_as(saved_as("review.xlsx", "csv"), "xlsx", "again")
    with pytest.raises(ValueError, match="Row .*(could be any of|a spreadsheet may have)"):
        of_odd_texts(cache=False).read_decisions(again)


def test_the_pictures_stay_in_their_rows():
    of_pictures(cache=False).to_excel("review.xlsx")
    sheets = (openpyxl.load_workbook(file).active for file in ("review.xlsx", saved_as("review.xlsx", "xlsx")))
    before, after = ([image.anchor._from.row for image in sheet._images] for sheet in sheets)
    assert before == after and len(before) > 5
