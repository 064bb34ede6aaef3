"""The package's folders, and what each may import."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fastai_dynsample"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if not path.name.startswith("_")
}
BELOW_THE_ADAPTERS = [
    "core",
    "judging",
    "tensors",
    "data",
    "loading",
    "measure",
    "engine",
    "streams",
    "freezing",
]  # Each imports those before it
MAY_IMPORT = {folder: BELOW_THE_ADAPTERS[:place] for place, folder in enumerate(BELOW_THE_ADAPTERS)}
ALSO = {
    "adapters.learner": [],
    "adapters.loop": [],
    "adapters.trainer": [],
    "lightning": ["adapters.loop"],
    "transformers": ["adapters.trainer"],
    "policies": ["adapters.learner.policy"],
    "transforms": ["adapters.learner"],
    "audit": ["adapters.learner", "adapters.trainer", "policies"],
    "migrations": [],
}
MAY_IMPORT |= {part: [*BELOW_THE_ADAPTERS, *also] for part, also in ALSO.items()}
EXAMPLES = ["digits", "demo", "demo_tasks"]  # They use the package as a user does


def is_in(name, part):
    return f"{name}.".startswith(f"{part}.")


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden_imports(module, source):
    (part,) = (part for part in MAY_IMPORT if is_in(module, part))
    ours = [name.partition(".")[2] for name in imports(source) if is_in(name, "fastai_dynsample")]
    return [name for name in ours if not any(is_in(name, allowed) for allowed in (part, *MAY_IMPORT[part]))]


def test_imports_follow_the_order_of_the_folders():
    found = {name: forbidden_imports(name, MODULES[name].read_text()) for name in MODULES.keys() - EXAMPLES}
    assert len(found) > 100 and {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("module, imported", [
    ("data.catalog", "loading.feed"), ("adapters.loop.calls", "adapters.learner.policy"), ("engine.run", "migrations"),
])  # fmt: skip
def test_an_import_against_the_order_would_be_found(module, imported):
    assert forbidden_imports(module, f"from fastai_dynsample.{imported} import name") == [f"{imported}.name"]


def test_each_library_stays_in_its_place():
    for module, path in MODULES.items():
        libraries = {name.partition(".")[0] for name in imports(path.read_text())}
        assert libraries & {"lightning", "transformers"} <= {module}, module
        assert not (module.startswith(("core.", "judging.")) and libraries & {"torch", "fastai", "fastcore"}), module


def test_no_folder_has_over_18_modules():
    sizes = Counter(path.parent.name for path in PACKAGE.rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 18} == {}
