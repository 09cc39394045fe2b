"""The public names, signatures and flags of the top-level modules, as plain data.

To record a release, run this in its checkout: python tests/releases/surface.py > api.json
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

from absl import flags as absl_flags

ROOT = Path(__file__).parents[2]
MODULES = sorted(path.stem for path in ROOT.glob("*.py"))
_CONSTANT = str | int | float | list | tuple | dict


def parameters(function):
    """Each parameter's name, kind and default. A required one has no third item."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [plain(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def plain(value):
    """A value as JSON would give it back. Anything else goes by its name."""
    return json.loads(json.dumps(value, default=lambda v: getattr(v, "__name__", type(v).__name__)))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] in (*MODULES, "bertlib")


def members(cls):
    """The methods and attributes that this project gives a class, inherited ones included."""
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    return {
        name: parameters(value) if inspect.isroutine(value := getattr(cls, name)) else None
        for name in sorted(names)
        if name in ("__init__", "__call__", "_read_tsv") or not name.startswith("_")
    }


def flags(module):
    values = absl_flags.FlagValues()
    module.define_flags(values)
    return {
        name: {
            "type": values[name].flag_type(),
            "default": values[name].default,
            "choices": list(getattr(values[name].parser, "enum_values", [])),
            "ignores_case": not getattr(values[name].parser, "case_sensitive", True),
        }
        for name in sorted(values)
    }


def describe(module):
    names = {}
    for name, value in sorted(vars(module).items()):
        is_defined_here = getattr(value, "__module__", None) == module.__name__
        if name.startswith("_"):
            continue
        if is_defined_here or name in ("SquadExample", "read_squad_examples"):
            if inspect.isclass(value):
                names[name] = {"members": members(value)}
            elif inspect.isroutine(value):
                names[name] = {"parameters": parameters(value)}
        elif name.isupper() and isinstance(value, _CONSTANT):
            names[name] = {"value": plain(value)}
    return {"names": names, "flags": flags(module) if hasattr(module, "define_flags") else {}}


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    lines = (f'"{name}": {json.dumps(describe(importlib.import_module(name)))}' for name in MODULES)
    print("{\n" + ",\n".join(lines) + "\n}")
