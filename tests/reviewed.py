"""Audits with each kind of finding, and a browser to review them in."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from audited import WRONG, audit, classes, colours, counts, file_of, points, table, texts, write_folder
from PIL import Image
from playwright.sync_api import sync_playwright

ODD = [
    "=1+1",
    "+ve",
    "1.10",
    "1.1",
    "1-5",
    "007",
    "None",
    "TRUE",
    "</script><img src=x onerror=alert(1)>",
    "t_x0041_y é",
]
COPIES = ["train/bee/001.png", "train/cat/copy.png", "valid/bee/leak.png"]  # One picture


def messy_folder(root="data"):
    root = write_folder(root)
    for name in COPIES[1:]:
        shutil.copy(root / COPIES[0], root / name)
    Image.new("RGB", (48, 48), "white").save(root / "train/ant/blank.png")
    (root / "train/ant/broken.png").write_bytes(b"no picture")
    (root / "notes.md").write_text("Not audited")
    return root


def of_pictures(root="data", **options):
    return audit(messy_folder(root), features=colours, **options)


WRONG_FILES = list(map(file_of, WRONG))


def odd_table():
    """A spreadsheet or a browser would change its keys, labels and texts. The first ten have the next class."""
    truth = np.arange(400) % 10
    labels = np.array(ODD, object)[(truth + (np.arange(400) < 10)) % 10]
    keys = [*ODD, *(f"row {number}" for number in range(10, 400))]
    features = np.random.default_rng(0).normal(size=(400, 10)) + 12 * np.eye(10)[truth]
    return pd.DataFrame(
        {"name": keys, "note": [f"{key} and some more words" for key in keys], "label": labels}
    ), features


def of_odd_texts(**options):
    df, features = odd_table()
    return audit(df, key="name", features=features, **options)


def of_texts():
    return audit(pd.DataFrame({"text": texts(), "label": table().label}), features=counts)


def tags_table():
    sets = [["red", "dark blue"], ["red"], ["green"]]
    return pd.DataFrame({"label": [sets[(code + (row in WRONG)) % 3] for row, code in enumerate(classes(150))]})


def of_tags():
    return audit(tags_table(), features=points())


def numbers_table():
    df = table().drop(columns="label").assign(price=lambda df: (3 * df.a + 0.1234).round(4))
    df.loc[WRONG, "price"] += 60
    return df


def of_numbers():
    return audit(numbers_table(), label="price")


def decided(found):
    """Each decision, with the label that it accepts."""
    rows = found.table.dropna(subset="decision")
    return {
        key: label if word == "accept" else word for key, word, label in zip(rows.index, rows.decision, rows.suggested)
    }


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "The page's tests need `chromium` on the PATH. See `make browser`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


class Tab:
    """A page in the browser. It notes each script error, alert and request."""

    def __init__(self, context, address):
        self.page, self.faults = context.new_page(), []
        self.page.set_default_timeout(30_000)
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", lambda line: line.type == "error" and self.faults.append(line.text))
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog.type), dialog.accept()))
        self.page.on("request", lambda sent: sent.url == address or self.faults.append(sent.url))
        self.page.goto(address)

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, view):
        self("nav button").filter(has_text=view).click()
        return self

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def card(self, key):
        return self(".card").nth(self.shown().index(key))

    def shown(self, selector=".card"):
        return self(selector).evaluate_all("cards => cards.map(card => card.dataset.key)")

    def marks(self):
        pairs = "cards => cards.map(card => [card.dataset.key, card.dataset.decision]).filter(pair => pair[1])"
        return dict(self(".card").evaluate_all(pairs))

    def download(self, file="decisions.json"):
        with self.page.expect_download() as started:
            self(".download").click()
        started.value.save_as(file)
        return Path(file)
