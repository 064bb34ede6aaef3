"""The HTML file, driven in Chromium as a person would."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audited import WRONG, audit, picture, table, texts
from PIL import Image
from playwright.sync_api import expect
from reviewed import COPIES, ODD, WRONG_FILES, decided, of_numbers, of_odd_texts, of_pictures, of_tags, of_texts

import fastai_dynsample as dyn

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def shown(opened):
    def show(found):
        found.to_html("review.html")
        (tab := opened())(".review").wait_for()
        return tab

    return show


def read(found, tab):
    found.read_decisions(tab.download())
    return decided(found)


def test_each_view_has_its_findings_worst_first_with_the_data_gone(shown):
    of_pictures().save("audit.npz")
    shutil.rmtree("data")
    found = dyn.Audit.load("audit.npz")
    tab, worst = (
        shown(found),
        found.table[found.table.wrong_label].sort_values("p_wrong", ascending=False, kind="stable"),
    )
    assert tab(".tile strong").all_inner_texts()[:5] == [str(len(worst)), "3", "3", "1", "1"]
    assert tab.open("Wrong labels").shown() == worst.index.tolist() and set(WRONG_FILES) <= set(worst.index)
    card = tab.card(WRONG_FILES[0])
    assert card.locator(".labels b").all_inner_texts() == ["cat", "bee"]
    assert card.locator(".near b").all_inner_texts() == ["bee"] * 4
    stored = base64.b64decode(card.locator(".picture img").get_attribute("src").split(",")[1])
    assert np.array_equal(Image.open(io.BytesIO(stored)), picture(WRONG[0]))
    card.locator(".picture").click()
    assert tab("dialog .picture").bounding_box()["height"] > 2 * card.locator(".picture").bounding_box()["height"]
    tab.press("Escape")
    assert tab.open("Copies").shown() == COPIES == tab.open("Leaks").shown()
    assert (
        len({tab.card(key).bounding_box()["y"] for key in COPIES}) == 1 and "labels differ" in tab("main").inner_text()
    )
    assert tab.open("Outliers").shown() == ["train/ant/blank.png"]
    assert "not an image" in tab.open("Problems").card("train/ant/broken.png").inner_text()


def test_deciding_by_mouse(shown):
    tab = shown(found := of_pictures()).open("Wrong labels")
    for key, button in zip(WRONG_FILES, (".accept", ".keep", ".relabel")):
        tab.card(key).locator(button).click()
    tab(".choices button").filter(has_text="cat").click()
    tab.open("Copies").card(COPIES[2]).locator(".only").click()
    tab.open("Outliers")(".card .drop").click()
    tab(".badge").click()
    tab.open("Problems")(".card .drop").click()
    assert tab(".done").inner_text() == "7 of 8 decided"
    others = {**dict(zip(COPIES, ("drop", "drop", "keep"))), "train/ant/broken.png": "drop"}
    assert read(found, tab) == dict(zip(WRONG_FILES, ("bee", "keep", "cat"))) | others


def test_deciding_by_keys_and_undoing(shown):
    tab = shown(found := of_pictures())
    tab.press("2")
    keys = tab.shown()
    tab.press("k", "d", "l")
    tab.page.keyboard.type("a dark yak")  # Its letters are keys too
    tab.press("Enter", "ArrowLeft", "ArrowLeft", "Backspace")
    assert tab.marks() == {keys[0]: "keep", keys[2]: "accept"}
    tab.press("u", "Enter", "k", "Escape", "3", "ArrowRight", "o")
    assert tab.marks() == dict(zip(COPIES, ("drop", "keep", "drop")))
    tab.press("Control+z")
    assert read(found, tab) == dict(zip(keys, ("keep", "keep", "a dark yak")))
    tab.press(*"uuuuuu")
    assert tab(".undo").is_disabled() and tab(".done").inner_text() == "0 of 8 decided"


def test_selecting_many_and_filtering(shown):
    tab = shown(found := of_odd_texts()).open("Wrong labels")
    keys = tab.shown()
    tab.card(keys[1]).locator("input").click()
    tab.card(keys[4]).locator("input").click(modifiers=["Shift"])
    tab(".selection .drop").click()
    assert tab.marks() == dict.fromkeys(keys[1:5], "drop") and tab(".selection").is_hidden()
    tab("select[name=decision]").select_option("undecided")
    tab(".all").click()
    tab.press("k")
    assert tab.marks() == dict.fromkeys([keys[0], *keys[5:]], "keep")
    tab("select[name=decision]").select_option("")
    tab("select[name=class]").select_option("1.10")
    assert tab.shown() == ["+ve"]
    tab("select[name=class]").select_option("")
    tab("input[type=search]").fill("007 AND")
    assert tab.shown() == ["007"]
    assert read(found, tab) == dict.fromkeys(keys, "keep") | dict.fromkeys(keys[1:5], "drop")
    tab = shown(of_pictures()).open("Wrong labels")
    tab("select[name=split]").select_option("train")
    assert set(WRONG_FILES) <= set(tab.shown()) and not any(key.startswith("valid") for key in tab.shown())


def test_text_stays_text(shown):
    tab = shown(found := of_odd_texts()).open("Wrong labels")
    assert sorted(tab.shown()) == sorted(ODD) and tab("img").count() == 0
    for at, name in enumerate(ODD):
        assert tab.card(name).locator(".labels b").all_inner_texts() == [ODD[(at + 1) % 10], name]
        assert tab.card(name).locator(".text").inner_text() == f"{name} and some more words"
    tab.press("Control+a", "a")
    assert read(found, tab) == dict(zip(ODD, ODD))


def test_texts_and_tables_are_shown_in_full(shown):
    assert shown(of_texts()).open("Wrong labels").card("7").locator(".text").inner_text() == texts()[7]
    card = shown(audit(table())).open("Wrong labels").card("7")
    cells = dict(zip(card.locator("dt").all_inner_texts(), card.locator("dd").all_inner_texts()))
    assert cells == table().drop(columns="label").loc[7].map(str).to_dict()


def test_a_prompt_stands_above_its_answer_which_can_be_kept_or_dropped(shown):
    pytest.importorskip("trl")  # The oldest environment has none
    from language.test_audit import ROWS, SWAPPED, trainer_of

    tab = shown(found := audit(trainer_of(), features=False)).open("Wrong answers")
    assert sorted(map(int, tab.shown())) == SWAPPED and tab(".relabel, .labels").count() == 0
    assert tuple(tab.card("20").locator(".text").all_inner_texts()) == ROWS[20]
    tab.press("Control+a", "a")
    assert tab.marks() == {}
    tab.press("Control+a", "d")
    assert read(found, tab) == dict.fromkeys(SWAPPED, "drop")


def test_choosing_tags_and_numbers(shown):
    tab = shown(found := of_tags()).open("Wrong labels")
    tab.card("7").locator(".relabel").click()
    for typed in "gre", "dark blue", "a; b":
        tab.page.keyboard.type(typed)
        tab.press("Enter")
    tab.press("Enter")
    assert read(found, tab) == {7: ("dark blue", "a; b")}
    tab, own = shown(found := of_numbers()).open("Wrong labels"), found.table.suggested[38]
    tab.card("38").locator(".accept").click()
    tab.card("7").locator(".relabel").click()
    tab("dialog input").fill("")
    tab.press("Enter")
    tab("dialog input").fill("12.5")
    tab.press("Enter")
    assert read(found, tab) == {7: 12.5, 38: own}


def test_decisions_outlive_a_reload_and_are_shared_by_tabs_but_not_by_other_data(shown, opened):
    first, second = shown(found := audit(table())).open("Wrong labels"), opened().open("Wrong labels")
    first.card("7").locator(".drop").click()
    second.card("38").locator(".keep").click()
    expect(first.card("38")).to_have_attribute("data-decision", "keep")
    second.card("38").locator(".badge").click()
    second.card("81").locator(".keep").click()
    first.page.reload()
    assert first.open("Wrong labels").marks() == {"7": "drop", "81": "keep"}
    assert shown(audit(table().assign(a=lambda df: df.a + 0.1))).open("Wrong labels").marks() == {}
    found.decide(7, "accept")  # It is newer than the browser's
    assert shown(found).open("Wrong labels").marks() == {"7": "accept", "81": "keep"}


def test_a_decision_of_the_audit_can_be_taken_back(shown):
    (found := audit(table())).decide([7, 38], "accept", "ant")
    tab = shown(found).open("Wrong labels")
    tab.card("7").locator(".badge").click()
    assert read(found, tab) == {38: "ant"} and found.table.suggested[7] == "bee"


def test_loading_a_download(shown):
    tab = shown(audit(table())).open("Wrong labels")
    tab.press("a", "d")
    marks, stored = tab.marks(), json.loads(tab.download().read_text())
    tab.press("u", "u")
    first, second = stored["decisions"]
    bad = [second | change for change in ({"id": "other"}, {"label": ["yak"]}, {"decision": "accept"})]
    for text in "[", "null", *(json.dumps(stored | {"decisions": [first, entry]}) for entry in bad):
        Path("bad.json").write_text(text)
        tab("input[type=file]").set_input_files("bad.json")
        expect(tab("dialog")).to_contain_text("Nothing was loaded")
        tab.press("Escape")
        expect(tab("dialog")).to_have_count(0)
        assert tab.marks() == {}
    tab("input[type=file]").set_input_files("decisions.json")
    expect(tab(".message")).to_have_text("Loaded 2 decisions.")
    assert tab.marks() == marks


def test_a_browser_that_cannot_store_says_so(shown, opened):
    opened.context.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    tab = shown(found := audit(table())).open("Wrong labels")
    tab.press("d")
    assert "cannot keep" in tab(".status.unsafe").inner_text() and list(read(found, tab).values()) == ["drop"]
    tab.page.reload()
    assert tab.faults.pop() == "beforeunload"


def test_many_findings_are_drawn_as_they_are_needed_and_the_rest_is_counted(shown):
    truth = np.arange(20_000) % 4
    df = pd.DataFrame({"note": "four words of text", "label": (truth + (np.arange(20_000) < 5300)) % 4})
    found = audit(df, probs=0.01 + 0.96 * np.eye(4)[truth], checks="labels")
    tab = shown(found).open("Wrong labels")
    assert "leaves out 300 more rows" in tab(".note").inner_text() and (first := tab(".card").count()) < 100
    tab(".card").last.scroll_into_view_if_needed()
    expect(tab(".card")).not_to_have_count(first)
    tab.press("Control+a", "a")
    tab.page.reload()
    assert tab(".done").inner_text() == "5,000 of 5,000 decided"
    assert read(found, tab) == dict(enumerate(truth[:5000]))


def test_themes_and_a_narrow_window(shown):
    tab = shown(of_pictures())

    def brightness():
        return np.mean(Image.open(io.BytesIO(tab.page.screenshot())).convert("L"))

    light = brightness()
    tab.page.emulate_media(color_scheme="dark")
    assert brightness() < 70 and light > 200
    tab(".theme").click()
    assert brightness() > 200
    tab.page.set_viewport_size({"width": 340, "height": 640})
    for view in tab("nav button").all():
        view.click()
        assert tab("html, main").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")


def test_an_audit_with_nothing_to_show(shown):
    assert "nothing to review" in shown(audit(table().iloc[:5]))("main").inner_text()
    found = audit(table(), previews=0)
    assert "3 left out" in shown(found)("main").inner_text()
    found.save("audit.npz")
    assert str(table().a[7]).encode() not in Path("audit.npz").read_bytes() + Path("review.html").read_bytes()


def test_a_decision_that_changes_after_a_download_is_the_one_that_counts(shown):
    tab = shown(found := audit(table())).open("Wrong labels")
    first, second, _ = map(int, tab.shown())
    tab.press("d", "d")
    assert read(found, tab) == {first: "drop", second: "drop"}
    tab.press("u", "u", "k")
    assert shown(found).open("Wrong labels").marks() == {str(first): "keep"}
    assert read(found, tab) == {first: "keep"}


def test_the_enlarged_view_goes_from_row_to_row(shown):
    tab = shown(of_pictures()).open("Wrong labels")
    keys = tab.shown()
    tab.press("Enter", "d", "k", "ArrowRight")
    assert tab("dialog[open] h2").inner_text() == keys[3]
    tab.press("Escape", "d")
    assert tab.marks() == {keys[0]: "drop", keys[1]: "keep", keys[3]: "drop"}


def test_keep_all_leaves_a_new_label_and_a_filter_gives_the_keys_back(shown):
    tab = shown(found := of_pictures()).open("Copies")
    tab.press("l", *"Bee", "Tab", "Tab", "Enter")  # The new class, not the one that is spelled nearly alike
    tab(".group .plain").click()
    assert read(found, tab) == dict(zip(COPIES, ("Bee", "keep", "keep")))
    tab.open("Outliers")("select[name=decision]").focus()
    tab("select[name=decision]").select_option("undecided")
    tab.press("d")
    assert tab.marks() == {"train/ant/blank.png": "drop"}


def test_no_reload_of_many_loses_a_decision(shown):
    tab = shown(audit(table())).open("Wrong labels")
    tab.press("d")
    for _ in range(60):
        tab.page.reload()
        assert tab(".done").inner_text() == "1 of 3 decided"
