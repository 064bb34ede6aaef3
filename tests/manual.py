"""The code that the manual's pages show, for the tests that run it as printed."""

import json
import re
from pathlib import Path

NBS = Path(__file__).resolve().parents[1] / "nbs"


def cells(page, kind):
    notebook = json.loads((NBS / f"{page}.ipynb").read_bytes())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind]


def shown_cells(page):
    return [cell for cell in cells(page, "code") if "#| hide" not in cell]


def listings(page):
    """The Python that stands in the page's text, which `nbdev_test` does not run."""
    return re.findall(r"```python\n(.*?)```", "\n".join(cells(page, "markdown")), re.DOTALL)
