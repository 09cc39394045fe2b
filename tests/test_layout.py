"""The top-level modules, which import-linter cannot see, since they form no package."""

import ast
import configparser

import pytest
from helpers import ROOT

MODULES = sorted(path.stem for path in ROOT.glob("*.py"))
LIBRARY = {name for name in MODULES if name.startswith("modeling")} | {
    "optimization",
    "tokenization",
}
USERS_OF_MODELS = {"run_inference", "extract_features", "export_model", "visualize_model"}
USERS_OF_MODELS |= {"run_search", "run_server"}


def layer_of(name):
    return 0 if name in LIBRARY else 2 if name in USERS_OF_MODELS else 1


@pytest.mark.parametrize("name", MODULES)
def test_imports_run_one_way(name):
    tree = ast.parse((ROOT / f"{name}.py").read_text("utf-8"))
    imported = {
        target
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for target in [getattr(node, "module", None), *(alias.name for alias in node.names)]
    }
    assert all(layer_of(other) <= layer_of(name) for other in imported.intersection(MODULES))


def test_every_module_is_installed_and_kept_out_of_bertlib():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert setup["options"]["py_modules"].split() == MODULES
    assert set(MODULES) <= set(setup["importlinter:contract:private"]["forbidden_modules"].split())
