"""The pages' links and the sidebar, as far as they can be checked without rendering the site."""

import re

from manual import NBS, cells

import fastai_dynsample as dyn

PAGES = {
    path: "\n".join(cells(path.relative_to(NBS).with_suffix(""), "markdown"))
    for path in NBS.rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
}


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {"", *(re.sub(r"[^\w .-]", "", heading).lower().replace(" ", "-") for heading in headings)}


def test_every_link_has_its_file_and_heading():
    checked = 0
    for path, text in PAGES.items():
        for label, name, anchor in re.findall(r"\[([^][]*)\]\((?!http)([\w./]*)#?([\w-]*)\)", text):
            target, checked = (path.parent / name).resolve() if name else path, checked + 1
            assert target.exists() and anchor in anchors(PAGES.get(target, "")), (path, name, anchor)
            assert not {*re.findall(r"`(\w+)`", label)} & {*dyn.__all__}, (
                f"{path}: nbdev would make a link inside the link {label}"
            )
    assert checked > 100


def test_each_page_is_in_the_sidebar_once_or_is_marked_as_internal():
    listed = [NBS / name for name in re.findall(r"[\w/]+\.ipynb", (NBS / "sidebar.yml").read_text())]
    assert sorted(listed) == sorted(path for path, text in PAGES.items() if "- search: false" not in text)
    for name in dyn.__all__:
        module = getattr(dyn, name).__module__.split(".")[1:]
        assert NBS.joinpath(*module).with_suffix(".ipynb") in listed, name
