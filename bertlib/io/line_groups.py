"""A file's lines in groups of bounded size, or those of standard input as soon as they arrive."""

import codecs
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from bertlib.errors import UserError
from bertlib.io import files, text_files

STANDARD_INPUT = ("-", "/dev/stdin")

_MOST_LINES = 1024
_MOST_CHARACTERS = 250_000
_BLOCK_SIZE = 1 << 16
_LONGEST_CHARACTER = 4  # bytes
_NOT_PLAIN = (b"\x1f\x8b", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def name_of(path: str) -> str:
    return "standard input" if path in STANDARD_INPUT else path


def is_keyboard() -> bool:
    return sys.stdin.isatty()


def require_input(path: str) -> None:
    """Finds a mistyped path before the model has been loaded. A pipe is left unopened."""
    if path not in STANDARD_INPUT and (files.is_dir(path) or not files.exists(path)):
        files.open_to_read(path).close()


def read(path: str, encoding: str | None) -> Iterator[list[str]]:
    """All lines, blank ones included."""
    if path not in STANDARD_INPUT:
        yield from _grouped(text_files.read_lines(path, encoding=encoding))
        return
    stream: Any = sys.stdin.buffer
    start = stream.read1(_BLOCK_SIZE)
    if _is_plain(start, encoding):
        has_mark = start.startswith(codecs.BOM_UTF8)
        for lines in _arriving(start, stream, "utf-8-sig" if has_mark else encoding or "utf-8"):
            yield from _grouped(lines)
        return
    # Such bytes come from a file, for which the general reader can wait.
    with tempfile.TemporaryDirectory() as folder:
        copy = _CopyOfInput(folder)
        with open(copy, "wb") as file:
            file.write(start)
            shutil.copyfileobj(stream, file)
        yield from _grouped(text_files.read_lines(copy, encoding=encoding))


class _CopyOfInput(os.PathLike[str]):
    """A temporary file that messages call by the name that the user knows."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __fspath__(self) -> str:
        return os.path.join(self._folder, "input")

    def __str__(self) -> str:
        return name_of("-")


def _is_plain(start: bytes, encoding: str | None) -> bool:
    """Whether the byte LF ends each line, as in whatever a keyboard or a program sends."""
    try:
        is_narrow = "\n".encode(encoding or "utf-8") == b"\n"
    except (LookupError, UnicodeError):
        return False  # for the general reader to refuse
    has_cr_ends = b"\n" not in start and b"\r" in start.rstrip(b"\r")
    return is_narrow and not (start.startswith(_NOT_PLAIN) or b"\0" in start or has_cr_ends)


def _arriving(block: bytes, stream: Any, encoding: str) -> Iterator[list[str]]:
    """The lines that each read completes."""
    unfinished, number = b"", 0
    while block or unfinished:
        *finished, unfinished = (unfinished + (block or b"\n")).split(b"\n")
        lines: list[str] = []
        for line in finished:
            number += 1
            try:
                lines.append(line.decode(encoding).rstrip("\r"))
            except UnicodeError as error:
                yield lines
                raise UserError(
                    f"standard input, line {number}: the bytes are not valid {encoding}. Send "
                    "UTF-8, or name the encoding, such as --encoding=cp1252."
                ) from error
        yield lines
        if len(unfinished) > _LONGEST_CHARACTER * text_files.MAX_LINE_LENGTH:
            raise UserError(
                f"standard input, line {number + 1}: the line is longer than the limit of "
                f"{text_files.MAX_LINE_LENGTH:,} characters. Split it."
            )
        block = block and stream.read1(_BLOCK_SIZE)


def _grouped(lines: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for line in lines:
        group.append(line)
        size += len(line)
        if len(group) == _MOST_LINES or size >= _MOST_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
