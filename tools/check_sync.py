"""Fails unless the package and the README are what the notebooks generate, and the notebooks are clean.

It works on a copy, from which the generated modules are first removed, since an export leaves orphans in place.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from readme import ROOT, readme_text

FOLDERS = ("nbs", "fastai_dynsample")


def contents(root: Path) -> dict[Path, bytes]:
    files = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.suffix in (".py", ".ipynb"))
    return {path.relative_to(root): path.read_bytes() for path in files if ".ipynb_checkpoints" not in path.parts}


def regenerated() -> dict[Path, bytes]:
    with TemporaryDirectory() as name:
        copy = Path(name)
        shutil.copy(ROOT / "pyproject.toml", copy)
        shutil.copytree(ROOT / "nbs", copy / "nbs")
        (copy / "fastai_dynsample").mkdir()
        shutil.copy(ROOT / "fastai_dynsample" / "__init__.py", copy / "fastai_dynsample")
        for command in ("nbdev-clean", "nbdev-export"):
            subprocess.run([command], cwd=copy, check=True)
        return contents(copy)


def main() -> None:
    have, want = contents(ROOT), regenerated()
    stale = sorted(str(path) for path in have.keys() | want.keys() if have.get(path) != want.get(path))
    if (ROOT / "README.md").read_text(encoding="utf-8") != readme_text():
        stale.append("README.md")
    if stale:
        sys.exit(f"Out of sync with the notebooks: {', '.join(stale)}\nRun `make export readme`, and delete orphans.")
    print(f"{len(have)} notebooks and modules are in sync.")


if __name__ == "__main__":
    main()
