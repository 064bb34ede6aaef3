from pathlib import Path

import pytest
from reviewed import Tab, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser):
    """A function that opens a file in a new tab. The tabs of a test share their storage."""
    context, tabs = browser.new_context(viewport={"width": 1200, "height": 800}), []

    def open_file(file="review.html"):
        tabs.append(Tab(context, Path(file).absolute().as_uri()))
        return tabs[-1]

    open_file.context = context
    yield open_file
    context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
