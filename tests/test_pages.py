"""The pages' links and the sidebar, as far as they can be checked without rendering the site."""

import re

import yaml
from manual import NBS, cells

import fastai_dynsample as dyn

PAGES = {
    path: "\n".join(cells(path.relative_to(NBS).with_suffix(""), "markdown"))
    for path in NBS.rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
}

SITE = [NBS / name for name in re.findall(r"[\w/]+\.ipynb", (NBS / "sidebar.yml").read_text())]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {"", *(re.sub(r"[^\w .-]", "", heading).lower().replace(" ", "-") for heading in headings)}


def test_every_link_has_its_file_and_heading():
    checked = 0
    for path, text in PAGES.items():
        for label, name, anchor in re.findall(r"\[([^][]*)\]\((?!http)([\w./]*)#?([\w-]*)\)", text):
            target, checked = (path.parent / name).resolve() if name else path, checked + 1
            assert target.exists() and anchor in anchors(PAGES.get(target, "")), (path, name, anchor)
            assert path not in SITE or target in SITE or target not in PAGES, f"{path} links to the internal {name}"
            assert not {*re.findall(r"`(\w+)`", label)} & {*dyn.__all__}, (
                f"{path}: nbdev would make a link inside the link {label}"
            )
    assert checked > 100


def test_the_site_is_the_sidebars_pages_and_has_every_public_name():
    patterns = yaml.safe_load((NBS / "_quarto.yml").read_text())["project"]["render"]
    rendered = {path for pattern in patterns if pattern[0] == "/" for path in NBS.glob(pattern[1:])}
    rendered -= {NBS / pattern[2:] for pattern in patterns if pattern[0] == "!"}
    assert sorted(SITE) == sorted(rendered)
    for name in set(dyn.__all__) - {"SamplingWarning"}:  # The reference page describes that
        module = getattr(dyn, name).__module__.split(".")[1:]
        assert NBS.joinpath(*module).with_suffix(".ipynb") in SITE, name


def test_no_notebook_holds_a_path_of_the_machine_that_ran_it():
    local = re.compile(r"site-packages|/tmp/|/home/|" + re.escape(f"{NBS.parent}/"))
    assert [path.name for path in PAGES if local.search(path.read_text(encoding="utf-8"))] == []
