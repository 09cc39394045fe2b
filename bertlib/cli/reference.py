"""Writes the flag reference from the scripts' settings. Give it the scripts' files."""

import importlib
import os
import sys
from collections.abc import Sequence

from bertlib.cli.settings import BaseSettings, Declared

_TOP = """# Flags

Generated from the settings by `python -m bertlib.cli.reference *.py > docs/flags.md`.
In Python, a flag is a keyword of the same name. [formats.md](formats.md) has the syntax.
"""


def markdown(scripts: Sequence[str]) -> str:
    """A table for each set of scripts, with the flags that just those have."""
    owners: dict[str, list[str]] = {}
    for script in sorted(scripts):
        settings = getattr(importlib.import_module(script), "Settings", BaseSettings)
        for field in settings.declared():
            owners.setdefault(_row(field), []).append(script)
    sections = [_TOP]
    for group in sorted({tuple(own) for own in owners.values()}, key=lambda g: (-len(g), g)):
        rows = sorted(row for row, own in owners.items() if tuple(own) == group)
        sections.append(
            f"## {', '.join(group)}\n\n|Flag|Default|Meaning|\n|-|-|-|\n{''.join(rows)}"
        )
    return "\n".join(sections)


def _row(field: Declared) -> str:
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    default = str(default).lower() if field.kind is bool and default is not None else default
    choices = f" One of {', '.join(field.rules.choices)}." if field.rules.choices else ""
    meaning = (field.rules.help + choices).replace("|", "\\|").replace("*", "\\*")
    return f"|`--{field.name}`|{'' if default is None else default}|{meaning}|\n"


if __name__ == "__main__":
    print(markdown([os.path.basename(path).removesuffix(".py") for path in sys.argv[1:]]), end="")
