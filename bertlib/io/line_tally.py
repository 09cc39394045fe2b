"""Counts the input lines that a warning is about, so that one message covers them all."""

from collections.abc import Iterable

from bertlib import console


class LineTally:
    def __init__(self) -> None:
        self.lines = self._marked = self._first = 0

    def add(self, marks: Iterable[bool]) -> None:
        """Takes a mark for each further line."""
        for is_marked in marks:
            self.lines += 1
            self._marked += is_marked
            if is_marked and not self._first:
                self._first = self.lines

    def warn(self, finding: str, remedy: str) -> None:
        if self._marked:
            console.warn(
                f"{finding}: {self._marked:,} of {self.lines:,} lines, first line {self._first}. "
                + remedy
            )
