"""A file's lines in groups of bounded size, or those of standard input as soon as they arrive."""

import itertools
import sys
from collections.abc import Iterator

from bertlib.errors import UserError
from bertlib.io import files, text_files

STANDARD_INPUT = ("-", "/dev/stdin")

_MOST_LINES = 1024
_MOST_CHARACTERS = 250_000


def name_of(path: str) -> str:
    return text_files.STANDARD_INPUT if path in STANDARD_INPUT else path


def is_keyboard() -> bool:
    return sys.stdin.isatty()


def require_input(path: str) -> None:
    """Finds a mistyped path before the model has been loaded. A pipe is left unopened."""
    if path not in STANDARD_INPUT and (files.is_dir(path) or not files.exists(path)):
        files.open_to_read(path).close()


def read(path: str, encoding: str | None) -> Iterator[list[str]]:
    """All lines, blank ones included."""
    lines = text_files.arriving_lines(encoding)
    if path not in STANDARD_INPUT:
        lines = zip(text_files.read_lines(path, encoding=encoding), itertools.repeat(False))
    group: list[str] = []
    size = 0
    for line, must_wait in lines:
        if isinstance(line, UserError):
            yield group
            raise line
        group.append(line)
        size += len(line)
        if must_wait or len(group) == _MOST_LINES or size >= _MOST_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
