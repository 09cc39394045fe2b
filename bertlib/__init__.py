"""Private machinery behind the top-level modules. Any release may change it."""

import sys
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]


def _folder_of(module: str) -> Path | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path).resolve().parent if path else None


def _explain_shadowing(*exception: Any) -> None:
    """`python -m` looks in the working folder first, and may find another modeling.py there."""
    for path in sorted(_ROOT.glob("*.py")):
        if (folder := _folder_of(path.stem)) not in (None, _ROOT):
            sys.exit(
                f"Error: The {path.name} in {folder} hides this package's own. Rename it, or start "
                "the script with python -P -m, or as its bert-... command."
            )
    sys.__excepthook__(*exception)


if _folder_of("__main__") == _ROOT:
    sys.excepthook = _explain_shadowing
