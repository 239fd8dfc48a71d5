"""The examples in docstrings hold, and nothing that needs a docstring is without one."""

import ast
import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import tpurec

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(["tpurec", *path.relative_to(ROOT).with_suffix("").parts[folder == "tpurec" :]]): path
    for folder in ("tpurec", "embeddings", "planners")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


@pytest.mark.parametrize("name", [name for name in SOURCES if ">>>" in SOURCES[name].read_text()])
def test_a_module_s_examples_hold(name, tmp_path, monkeypatch, quick_xla):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name.removesuffix(".__init__"))
    runner, report = doctest.DocTestRunner(verbose=False), []
    for example in doctest.DocTestFinder().find(module):
        runner.run(example, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)


def test_each_public_name_has_an_example():
    without = [
        name for name in tpurec.__all__ if ">>>" not in inspect.getdoc(getattr(tpurec, name))
    ]
    assert without == ["train_on_ray"]  # test_ray.py runs its example, away from the network


def test_each_module_and_class_says_what_it_is():
    silent = [
        f"{name} {getattr(node, 'name', '')}"
        for name, path in SOURCES.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == []
