"""A command's input in batches of lines: a file's, or standard input's as soon as they arrive."""

import itertools
import sys
from collections.abc import Iterable, Iterator

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import files, text_files

STANDARD_INPUT = ("-", "/dev/stdin")

_MOST_LINES, _MOST_CHARACTERS = 1024, 250_000


def require_input(path: str) -> None:
    """Finds a mistyped path before the model has been loaded. A pipe is left unopened."""
    if path in STANDARD_INPUT:
        if sys.stdin is None:
            raise UserError("Standard input is closed. Give --input_file.")
    elif files.is_dir(path) or not files.exists(path):
        files.open_to_read(path).close()


def read(path: str, encoding: str | None) -> Iterator[list[str]]:
    """All lines, blank ones included, up to the first bad one."""
    for batch in read_with_errors(path, encoding):
        yield (lines := list(itertools.takewhile(lambda line: isinstance(line, str), batch)))
        if len(lines) < len(batch):
            raise batch[len(lines)]


def read_with_errors(path: str, encoding: str | None) -> Iterator[list]:
    """A bad line of standard input comes as its UserError. One of a file raises it."""
    lines = text_files.arriving_lines(encoding)
    if path not in STANDARD_INPUT:
        lines = zip(text_files.read_lines(path, encoding=encoding), itertools.repeat(False))
    batch, size = [], 0
    for line, must_wait in lines:
        batch.append(line)
        size += len(str(line))
        if must_wait or len(batch) == _MOST_LINES or size >= _MOST_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class LineCounter:
    """Counts the lines that a warning is about, so that one message covers them all."""

    def __init__(self) -> None:
        self.lines = self.marked = self._first = 0

    def add(self, marks: Iterable[bool]) -> None:
        """Takes a mark for each further line."""
        for is_marked in marks:
            self.lines += 1
            self.marked += is_marked
            if is_marked and not self._first:
                self._first = self.lines

    def __str__(self) -> str:
        return f"{self.marked:,} of {self.lines:,} lines, first line {self._first}"

    def warn(self, finding: str, remedy: str) -> None:
        if self.marked:
            console.warn(f"{finding}: {self}. {remedy}")
