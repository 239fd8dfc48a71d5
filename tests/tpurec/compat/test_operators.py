"""The exceptions to the rule on private names, and that each part of `compat` has a contract."""

import tomllib
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]


def test_the_private_names_that_the_linter_allows_are_aten_operators():
    lint = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]
    names = lint["flake8-self"]["extend-ignore-names"]
    assert names and [name for name in names if not hasattr(torch.ops.aten, name)] == []


def test_each_module_has_a_contract_test():
    headings = "".join(
        path.read_text().split('"""')[1] for path in Path(__file__).parent.glob("*.py")
    )
    modules = [path.stem for path in ROOT.glob("tpurec/compat/[a-z]*.py")]
    assert modules and [name for name in modules if f"`compat.{name}`" not in headings] == []
