"""The exceptions that users meet, and how a message shows their text."""

import importlib.util
from collections.abc import Sequence


class UserError(ValueError):
    """Bad input. The message gives the file, place, cause and remedy; scripts show it alone."""


class ModelFailure(UserError):
    """The fault lies with the model or the machine, and not with the texts."""


class Stopped(KeyboardInterrupt):
    """A signal ended training, after its step was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Training was stopped and saved. The same call goes on from there.")
        self.signal_number = signal_number


def require_extra(feature: str, extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f'{feature} needs {module}. In a checkout, run: pip install ".[{extra}]"'
            )


def quoted(cell: str) -> str:
    """A cell, short enough for a message."""
    return repr(cell if len(cell) <= 40 else f"{cell[:37]}...")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(map(quoted, names[:20])) + more
