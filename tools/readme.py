"""Writes README.md from nbs/index.ipynb, with links that work in the repository, as the site is not hosted."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def cells_of(page: str) -> list[dict[str, Any]]:
    return list(json.loads((ROOT / "nbs" / f"{page}.ipynb").read_bytes())["cells"])


def readme_text() -> str:
    note = "<!-- Generated from nbs/index.ipynb by `make readme`. -->"
    text = "\n\n".join([note, *("".join(cell["source"]) for cell in cells_of("index"))]) + "\n"
    return re.sub(r"\]\((?!https?://|#)", "](nbs/", text)


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme_text(), encoding="utf-8")
