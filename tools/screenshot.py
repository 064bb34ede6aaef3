"""Takes the manual's picture of the review page, from the file that the tutorial wrote."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from readme import ROOT

PAGE = Path.home() / ".cache" / "fastai_dynsample" / "review.html"

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 640}, device_scale_factor=1.5)
        page.goto(PAGE.as_uri())
        page.wait_for_selector(".review")
        page.keyboard.type("2aa")  # It opens the wrong labels, and accepts two suggestions
        page.screenshot(path=ROOT / "nbs" / "images" / "review.png")
