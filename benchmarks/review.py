"""How quick the review page stays with 5,000 findings, beside one with 100. The pictures are Imagenette's."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from fastai.vision.all import get_image_files

from fastai_dynsample import audit_data

from .public_data import imagenette_folder
from .runs import Result, Run

FEW, MANY, ROUNDS, KEYS = 100, 5000, 5, 40
DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_page(findings: int, file: Path) -> None:
    """The files repeat. The predictions dispute the labels of the first rows."""
    files, truth = sorted(map(str, get_image_files(imagenette_folder()))), np.arange(4 * MANY) % 10
    df = pd.DataFrame(
        {"file": np.resize(files, len(truth)), "label": (truth + (np.arange(len(truth)) < findings)) % 10}
    )
    audit_data(df, probs=0.001 + 0.99 * np.eye(10)[truth], checks="labels", quiet=True).to_html(file)


def timed(browser: Any, file: Path) -> tuple[float, float]:
    """The seconds until the first cards are drawn, and then those of a decision by key."""
    page, start = browser.new_page(), time.perf_counter()
    page.goto(file.as_uri())
    page.wait_for_selector(".review")
    page.keyboard.press("2")
    page.evaluate(DRAWN)
    opened = time.perf_counter()
    for _ in range(KEYS):
        page.keyboard.press("a")
        page.evaluate(DRAWN)
    times = opened - start, (time.perf_counter() - opened) / KEYS
    assert page.locator(".done").inner_text().startswith(f"{KEYS} of")
    page.close()
    return times


def in_turns() -> Result:
    from playwright.sync_api import sync_playwright

    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        few, many = Path(folder, "few.html"), Path(folder, "many.html")
        write_page(FEW, few)
        write_page(MANY, many)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        times = np.median([[timed(browser, file) for file in (few, many)] for _ in range(ROUNDS)], axis=0)
        (open_few, key_few), (open_many, key_many) = times
        sizes = {"megabytes": many.stat().st_size / 1e6}
    opening = {"open_seconds": open_many, "open_ratio": open_many / open_few}
    return sizes | opening | {"key_ms": 1000 * key_many, "key_ratio": key_many / key_few}


def runs(quick: bool) -> Iterator[Run]:
    if not quick:
        yield {"task": "page", "findings": MANY}, in_turns
