"""The widget's own code in Chromium, with its Python side. This file stands in for the notebook between them."""

import json
from pathlib import Path

import pytest
from audited import audit, table
from reviewed import decided

import fastai_dynsample as dyn

pytestmark = pytest.mark.xdist_group("browser")

NOTEBOOK = """
window.outbox = []; window.handlers = {};
const model = {get: name => state[name], send: sent => outbox.push(sent), on: (name, call) => handlers[name] = call};
render({model, el: document.body});
"""


class Notebook:
    """It passes messages on only when told to, as a busy kernel does."""

    def __init__(self, opened, found):
        self.widget, self.answers = found.review(), []
        self.widget.send = self.answers.append
        Path("widget.js").write_text(f"window.state = {json.dumps(self.state())};{self.widget._esm}{NOTEBOOK}")
        Path("notebook.html").write_text('<meta charset="utf-8"><body style="color: #eee">')
        self.tab = opened("notebook.html")
        self.tab.page.add_script_tag(path="widget.js", type="module")
        self.tab.open("Wrong labels")

    def state(self):
        return self.widget.get_state(["data", "styles", "file", "known"])

    def run(self):
        for message in self.tab.page.evaluate("outbox.splice(0)"):
            self.widget._handle_custom_msg(message, [])
        update = (
            "([now, answers]) => { state = now; handlers['change:known'](); answers.forEach(handlers['msg:custom']) }"
        )
        self.tab.page.evaluate(update, [self.state(), self.answers])
        self.answers.clear()

    @property
    def status(self):
        return self.tab(".status").inner_text()


def test_decisions_reach_the_audit_and_its_file_and_come_from_it(opened):
    notebook = Notebook(opened, found := audit(table()))
    notebook.tab.card("7").locator(".accept").click()
    notebook.run()
    assert decided(found) == {7: "bee"} and "audit.save" in notebook.status
    found.save("audit.npz")
    found.decide(81, "keep")
    notebook.tab.card("38").locator(".drop").click()
    notebook.run()
    assert decided(dyn.Audit.load("audit.npz")) == {7: "bee", 38: "drop", 81: "keep"}
    assert (
        notebook.tab.marks() == {"7": "accept", "38": "drop", "81": "keep"} and notebook.status == "Saved in audit.npz."
    )
    assert notebook.tab(".review").evaluate("root => getComputedStyle(root).colorScheme") == "dark"


def test_edits_wait_for_a_busy_kernel_in_their_order(opened):
    notebook = Notebook(opened, found := audit(table()))
    first, second, third = map(int, notebook.tab.shown())
    notebook.tab.press("d", "u", "k", "d", "d", "u")
    assert "Waiting for the kernel" in notebook.status and decided(found) == {}
    notebook.run(), notebook.run()
    assert decided(found) == {first: "keep", second: "drop"} and "Waiting" not in notebook.status
    found.decide(first, None)
    notebook.run()
    assert notebook.tab.marks() == {str(second): "drop"}


def test_edits_that_a_dead_kernel_never_took_reach_the_next(opened):
    Notebook(opened, audit(table())).tab.card("7").locator(".drop").click()
    Notebook(opened, found := audit(table())).run()
    assert decided(found) == {7: "drop"}


def test_a_failed_save_is_shown_and_tried_again(opened):
    opened.context.clock.install()
    (found := audit(table())).save("folder/audit.npz")
    Path("folder").rename("away"), Path("folder").touch()
    notebook = Notebook(opened, found)
    notebook.tab.card("7").locator(".drop").click()
    notebook.run()
    assert notebook.status.startswith("Not saved") and decided(found) == {7: "drop"}
    Path("folder").unlink()
    opened.context.clock.fast_forward(11_000)
    notebook.run()
    assert decided(dyn.Audit.load("folder/audit.npz")) == {7: "drop"} and notebook.status.startswith("Saved")


def test_the_focus_stays_in_the_widget(opened):
    notebook = Notebook(opened, audit(table()))
    notebook.tab.page.evaluate("addEventListener('keydown', (event) => window.escaped = event.key)")
    notebook.tab.press("d", "1")
    notebook.tab(".tile").first.focus()
    notebook.run()
    notebook.tab.press("d")
    notebook.tab(".undo").click()
    notebook.tab.press("d")
    assert notebook.tab.page.evaluate("window.escaped") is None
