"""A program written against a release keeps working: its names, signatures and flags stay."""

import importlib
import json
from pathlib import Path

import pytest
import surface

RELEASED = json.loads((Path(__file__).parent / "v1" / "api.json").read_text())
# These took a private object, which no program could make.
EXEMPT = {("run_pretraining", "evaluate"), ("run_translation", "evaluate")}


def assert_accepts(function, released, place):
    """The released parameters come first and keep their defaults. Further ones are optional."""
    now = surface.parameters(function)
    named = [parameter for parameter in released if parameter[1] != "VAR_KEYWORD"]
    assert [own[: len(old)] for own, old in zip(now, named, strict=False)] == named, place
    assert all(len(own) == 3 or own[1].startswith("VAR_") for own in now[len(named) :]), place
    assert named == released or now[-1][1] == "VAR_KEYWORD", place


def assert_holds(value, released, place):
    """A table of choices may grow."""
    if isinstance(released, dict):
        assert released.items() <= value.items(), place
    elif isinstance(released, list):
        assert [item for item in value if item in released] == released, place
    else:
        assert value == released, place


@pytest.mark.parametrize("module_name", RELEASED)
def test_names_and_signatures(module_name):
    module = importlib.import_module(module_name)
    for name, released in RELEASED[module_name]["names"].items():
        if (module_name, name) in EXEMPT:
            continue
        value = getattr(module, name)
        if "value" in released:
            assert_holds(surface.plain(value), released["value"], name)
        if "parameters" in released:
            assert_accepts(value, released["parameters"], name)
        for member, parameters in released.get("members", {}).items():
            assert hasattr(value, member), f"{name}.{member}"
            if parameters is not None:
                assert_accepts(getattr(value, member), parameters, f"{name}.{member}")


@pytest.mark.parametrize("module_name", [name for name in RELEASED if RELEASED[name]["flags"]])
def test_flags(module_name):
    now = surface.flags(importlib.import_module(module_name))
    for name, released in RELEASED[module_name]["flags"].items():
        flag = now[name]
        assert (flag["type"], flag["default"]) == (released["type"], released["default"]), name
        assert set(released["choices"]) <= set(flag["choices"]), name
        assert flag["ignores_case"] >= released["ignores_case"], name
