"""The widget in the real JupyterLab, on a port of the loopback address."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect
from reviewed import WRONG_FILES, Tab, chromium, decided, of_pictures

import fastai_dynsample as dyn

CELLS = [
    "from fastai_dynsample import Audit\naudit = Audit.load('audit.npz')\naudit.review()",
    "audit.decide('train/ant/blank.png', 'drop')",
]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    of_pictures(cache=False).save("audit.npz")
    cells, kernel = list(map(nbformat.v4.new_code_cell, CELLS)), {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), "review.ipynb")
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / f".{name}") for name in ("CONFIG", "DATA", "RUNTIME")}
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        *OFFLINE,
    ]
    with subprocess.Popen(command, env=os.environ | folders) as server:
        try:
            while not (pages := list(Path(".RUNTIME").glob("jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.2)
            running = json.loads(Path(str(pages[0]).replace("-open.html", ".json")).read_text())
            yield f"{running['url']}lab/tree/review.ipynb?token={running['token']}"
        finally:
            server.terminate()


def test_keys_decide_and_leave_the_notebook_alone(address):
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        tab = Tab(browser.new_context(viewport={"width": 1400, "height": 1100}), address)
        expect(tab("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
        tab(".jp-Cell .cm-content").first.click()
        tab.press("Shift+Enter")
        expect(tab(".review")).to_be_visible()
        tab(".review nav button").nth(1).click()
        tab.card(WRONG_FILES[0]).locator(".relabel").click()
        tab.page.keyboard.type("a dark yak\n")
        tab.card(tab.shown()[0]).locator(".key").click()
        tab.press("a", "d", "d", "u", "u", "u")  # In a notebook, those add a cell and delete one
        tab.card(WRONG_FILES[1]).locator(".key").click()
        tab.press("a")
        expect(tab(".review .status")).to_have_text("Saved in audit.npz.")
        assert decided(dyn.Audit.load("audit.npz")) == {WRONG_FILES[0]: "a dark yak", WRONG_FILES[1]: "cat"}
        assert tab(".jp-Cell").count() == len(CELLS)
        tab(".jp-Cell .cm-content").nth(1).click()
        tab.press("Control+Enter")
        expect(tab(".review .done")).to_have_text("3 of 8 decided")
        tab.press("Control+Shift+C")
        tab.page.keyboard.type("Use Theme: JupyterLab Dark")
        expect(tab(".lm-CommandPalette-item").first).to_contain_text("Use Theme: JupyterLab Dark")
        tab.press("Enter")
        expect(tab(".review")).to_have_css("color-scheme", "dark")
        expect(tab("#jupyterlab-splash")).to_have_count(0)
        tab.page.screenshot(path="jupyterlab.png")
