"""Writes README.md from nbs/index.ipynb, with links that work in the repository, as the site is not hosted.

It also writes the picture that both show, which is the tutorial's first.
"""

import base64
import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PICTURE = ROOT / "nbs" / "images" / "wrong_labels.png"


def cells_of(page: str) -> list[dict[str, Any]]:
    return list(json.loads((ROOT / "nbs" / f"{page}.ipynb").read_bytes())["cells"])


def readme_text() -> str:
    note = "<!-- Generated from nbs/index.ipynb by `make readme`. -->"
    text = "\n\n".join([note, *("".join(cell["source"]) for cell in cells_of("index"))]) + "\n"
    return re.sub(r"\]\((?!https?://|#)", "](nbs/", text)


def picture() -> bytes:
    outputs = (output.get("data", {}) for cell in cells_of("tutorial") for output in cell.get("outputs", []))
    return base64.b64decode("".join(next(data["image/png"] for data in outputs if "image/png" in data)))


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme_text(), encoding="utf-8")
    PICTURE.write_bytes(picture())
