import ast
import json
import runpy
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python

import fastai_dynsample

PACKAGE = ROOT / "fastai_dynsample"
EXTRAS = {"lightning": "Sampling", "transformers": "SamplingTrainer"}  # Each has a module of its name


def test_modules_export_only_public_names():
    exported = set()
    for path in set(PACKAGE.rglob("[a-z]*.py")) - {PACKAGE / "digits.py"}:
        (value,) = (
            n.value
            for n in ast.parse(path.read_text()).body
            if isinstance(n, ast.Assign) and getattr(n.targets[0], "id", "") == "__all__"
        )
        exported |= set(ast.literal_eval(value))
    assert exported == {*fastai_dynsample.__all__, *EXTRAS.values(), "with_sampling"}


def test_importing_patches_nothing_shadows_nothing_and_loads_no_extra():
    script = """
import json, random, sys, numpy, torch, fastai.basics as fb

def state():
    classes = fb.Learner, fb.DataLoader, fb.TfmdDL, fb.Callback, fb.Recorder, torch.Tensor, torch.utils.data.DataLoader
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return [{k: id(v) for k, v in vars(c).items()} for c in classes], generators, list(fb.defaults.callbacks)

before = state()
import fastai_dynsample
same, theirs = state() == before and not {"lightning", "transformers"} & {*sys.modules}, {}
for name in "vision.all", "text.all", "tabular.all", "collab", "distributed":
    exec(f"from fastai.{name} import *", theirs)
print(json.dumps([same, sorted(set(theirs) & set(fastai_dynsample.__all__))]))
"""
    assert json.loads(run_python("-c", script).stdout) == [True, []]


def test_importing_warns_of_nothing_and_hides_no_later_warning():
    done = run_python("-c", "import fastai_dynsample, warnings; print('jit.script' in str(warnings.filters))")
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_named(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "fastai_dynsample\[{extra}\]"'):
        runpy.run_path(PACKAGE / f"{extra}.py")


def test_the_benchmarks_run_and_resume(monkeypatch, capsys):
    from benchmarks.__main__ import main

    def output():
        main()
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["benchmarks", "--quick", "--out", "results"])
    assert "SkipEasy" in output()
    results = {path: path.read_text() for path in Path("results").glob("*.jsonl")}
    assert len(results) == 7 and output() == ""
    assert results == {path: path.read_text() for path in results}


def test_the_demo_trains_with_only_its_own_imports():
    """fastai adds methods to Learner on import, and `nbdev_test` runs many notebooks in one process."""
    code = "from fastai_dynsample import demo; task = demo.moved_digits(640, 0, 32, 0.02)"
    assert float(run_python("-c", f"{code}; print(task.accuracy(task.fit(0, 2)))").stdout) > 50


def test_the_gpu_benchmark_runs_in_small_on_the_cpu():
    from benchmarks.gpu import overhead

    result = overhead("TrackSamples, WeightSamples", "cpu", pixels=16, bs=2, steps=2, rounds=1)
    assert result["ratio"] == pytest.approx(result["ours"] / result["stock"]) and result["set_up"] < result["ours"]


def test_what_is_imported_is_declared():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    declared = {Requirement(line).name for line in settings["DEFAULT"]["requirements"].split()}
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
    ]
    imported = {module.split(".")[0] for module in modules} - {*sys.stdlib_module_names, "fastai_dynsample"}
    declared |= {*EXTRAS, "accelerate", "datasets"}  # The Trainer needs the first, and TRL the second
    assert {{"PIL": "pillow", "sklearn": "scikit-learn"}.get(name, name) for name in imported} == declared
