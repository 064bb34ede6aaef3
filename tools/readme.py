"""Writes README.md from nbs/index.ipynb, with links that work in the repository, as the site is not hosted."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def as_markdown(cell: dict[str, Any]) -> str:
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        return re.sub(r"\]\((?!https?://|#)", "](nbs/", source)
    if "#| hide" in source:
        return ""
    return "```python\n" + source + "\n```"


def readme_text() -> str:
    cells = json.loads((ROOT / "nbs" / "index.ipynb").read_text(encoding="utf-8"))["cells"]
    note = "<!-- Generated from nbs/index.ipynb by `make readme`. -->"
    text = "\n\n".join([note, *filter(None, map(as_markdown, cells))]) + "\n"
    return text.replace("```\n\n```python\n", "\n")  # Imports have a cell of their own, but an example is one block


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme_text(), encoding="utf-8")
