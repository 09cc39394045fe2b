"""The lists of modules in setup.cfg are whole, and the library stays below the scripts."""

import configparser
import re

from helpers import ROOT

import bert

MODULES = sorted(path.stem for path in ROOT.glob("*.py"))


def test_every_module_is_installed_and_has_its_place_in_the_order_of_imports():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert setup["options"]["py_modules"].split() == MODULES == bert.__all__
    assert setup["importlinter"]["root_packages"].split() == ["bertlib", *MODULES]
    rooms = [path.stem for path in (ROOT / "bertlib").iterdir() if path.name[0] != "_"]
    placed = setup["importlinter:contract:layers"]["layers"].replace("|", " ").split()
    assert sorted(placed) == sorted([*MODULES, *(f"bertlib.{room}" for room in rooms)])


def test_the_library_imports_no_script_even_for_an_annotation():
    """import-linter passes over what is imported under TYPE_CHECKING."""
    scripts = [name for name in MODULES if "__main__" in (ROOT / f"{name}.py").read_text("utf-8")]
    statement = re.compile(rf"^ *(?:from|import) (?:{'|'.join(scripts)})\b", re.MULTILINE)
    assert "run_classifier" in scripts
    for path in (ROOT / "bertlib").rglob("*.py"):
        assert not statement.search(path.read_text("utf-8")), path
