"""Fails unless the rendered site has just the sidebar's pages, and every internal link, anchor and image works."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors = {""}
        self.has_error = False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: value or "" for name, value in attrs}
        self.anchors.add(values.get("id", ""))
        self.links += [values[name] for name in ("href", "src") if name in values]
        self.has_error |= "cell-output-error" in values.get("class", "")

    def handle_data(self, data: str) -> None:
        "nbdev links each name in backticks, and inside another link that comes out as raw Markdown."
        self.has_error |= re.search(r"\]\(\S*\.html", data) is not None


def problems(site: Path) -> list[str]:
    pages = {path: Page(path) for path in site.rglob("*.html")}
    listed = re.findall(r"([\w/]+)\.ipynb", (NOTEBOOKS / "sidebar.yml").read_text(encoding="utf-8"))
    wanted = {site / f"{name}.html" for name in listed}
    found = [f"{path.relative_to(site)} is missing" for path in wanted - pages.keys()]
    found += [f"{path.relative_to(site)} is not in the sidebar" for path in pages.keys() - wanted]
    for path, page in pages.items():
        found += [f"{path.relative_to(site)} shows an error or an unrendered link"] * page.has_error
        for link in page.links:
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            base = site if url.path.startswith("/") else path.parent
            target = (base / unquote(url.path).lstrip("/")).resolve() if url.path else path
            if not target.exists() or (target in pages and unquote(url.fragment) not in pages[target].anchors):
                found.append(f"{path.relative_to(site)} links to {link}")
    return found


if __name__ == "__main__":
    if broken := problems(Path(sys.argv[1]).resolve()):
        sys.exit("\n".join(["The site is broken:", *sorted(set(broken))]))
    print("Every page is rendered, and every internal link resolves.")
