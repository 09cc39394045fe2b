"""The lists of modules in setup.cfg are whole."""

import configparser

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
