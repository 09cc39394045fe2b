"""The one reader of users' text: any Unicode encoding, any line ends, plain or gzip."""

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import files

MAX_LINE_LENGTH = 10_000_000  # characters

_BLOCK_SIZE = 1 << 20
_BOM = "\ufeff"
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet's workbook",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    **{b"BZh%d1AY&SY" % level: "a bzip2 archive" for level in range(1, 10)},
}

# Decoding never yields a lone surrogate, so one can stand for a bad byte until its line is known.
_BAD_BYTE = "\udfff"
_MARK_BAD_BYTES = "bertlib.mark_bad_bytes"


def _mark_bad_bytes(error: Any) -> tuple[str, int]:
    return _BAD_BYTE * (error.end - error.start), error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)


def read_lines(
    path: files.Path,
    *,
    encoding: str | None = None,
    skip_bad_bytes: bool = False,
    is_table: bool = False,
) -> Iterator[str]:
    """Streams a file's lines without their ends, blank ones included.

    A lone CR ends a line only in a file that does not use LF. With `is_table`, it also does
    where the first line ends in one: a spreadsheet that writes CR puts LF inside its cells.
    """
    blocks = _decoded_blocks(path, encoding)
    bad_bytes = first_bad_line = lines_read = 0
    for lines, has_bad_bytes in _split_lines(blocks, path, is_table):
        for index, line in enumerate(lines if has_bad_bytes else ()):
            if _BAD_BYTE in line:
                first_bad_line = first_bad_line or lines_read + index + 1
                if not skip_bad_bytes:
                    raise _undecodable(path, first_bad_line, line, encoding)
                bad_bytes += line.count(_BAD_BYTE)
                lines[index] = line.replace(_BAD_BYTE, "")
        lines_read += len(lines)
        yield from lines
    if bad_bytes:
        console.warn(
            f"{path}: dropped {bad_bytes:,} undecodable byte{'s' * (bad_bytes > 1)}, the first in "
            f"line {first_bad_line}. If the file has another encoding, name it with --encoding."
        )


def read_text(path: files.Path, *, encoding: str | None = None) -> str:
    """A whole file, with LF for its line ends. Lines may have any length."""
    text = "".join(_decoded_blocks(path, encoding))
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    if (position := text.find(_BAD_BYTE)) >= 0:
        line_start = text.rfind("\n", 0, position) + 1
        number = text.count("\n", 0, position) + 1
        raise _undecodable(path, number, text[line_start : position + 1], encoding)
    return text


def read_json(path: files.Path, *, encoding: str | None = None) -> Any:
    text = read_text(path, encoding=encoding)
    if not text.strip():
        raise UserError(f"{path} is empty, but should hold JSON. Write or copy it again.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg}). Mend the file there, or copy it again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: this JSON cannot be read ({error}). Check the file.") from error


def _undecodable(path: files.Path, number: int, line: str, encoding: str | None) -> UserError:
    before = line.partition(_BAD_BYTE)[0][-20:]
    where = f"after {before!r}" if before else "at its start"
    return UserError(
        f"{path}, line {number}: the bytes {where} are not valid {encoding or 'UTF-8 or UTF-16'}. "
        "Save the file as UTF-8, or name its encoding, such as --encoding=cp1252 for Western "
        "European Windows."
    )


def _split_lines(
    blocks: Iterator[str], path: files.Path, is_table: bool
) -> Iterator[tuple[list[str], bool]]:
    """Batches of lines, each with whether it may hold bad bytes."""
    cr_ends_lines: bool | None = None
    unfinished, lines_read = "", 0
    # None marks the end of the file, which finishes the last line.
    for block in itertools.chain(blocks, [None]):
        text = unfinished + (block or "")
        # A CR at the end of a block may be the first half of a CRLF.
        whole = text.rstrip("\r") if block is not None else text
        held_back = text[len(whole) :]
        if cr_ends_lines is None and ("\n" in whole or "\r" in whole):
            first_line, lf, _ = whole.partition("\n")
            cr_ends_lines = not lf or (is_table and "\r" in first_line.rstrip("\r"))
        if "\r" in whole:
            whole = whole.replace("\r\n", "\n")
            whole = whole.replace("\r", "\n") if cr_ends_lines else whole
        lines = whole.split("\n")
        lines[-1] += held_back
        if len(text) > MAX_LINE_LENGTH:
            _check_lengths(lines, path, lines_read)
        unfinished = lines.pop()
        if block is None and unfinished:
            lines.append(unfinished)
        if "\r" in whole:
            lines = [line.rstrip("\r") for line in lines]
        lines_read += len(lines)
        yield lines, _BAD_BYTE in whole


def _check_lengths(lines: list[str], path: files.Path, lines_before: int) -> None:
    for number, line in enumerate(lines, lines_before + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise UserError(
                f"{path}, line {number}: the line is longer than the limit of "
                f"{MAX_LINE_LENGTH:,} characters. Check that this is the right file, "
                "and split the line."
            )


def _decoded_blocks(path: files.Path, encoding: str | None) -> Iterator[str]:
    blocks = _byte_blocks(path)
    start = next(blocks, b"")
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}, not text. Unpack it, or save it as text or CSV.")
    decoder = codecs.getincrementaldecoder(_choose_encoding(path, start, encoding))
    decode = decoder(_MARK_BAD_BYTES).decode
    yield decode(start).removeprefix(_BOM)
    yield from map(decode, blocks)
    yield decode(b"", True)


def _choose_encoding(path: files.Path, start: bytes, requested: str | None) -> str:
    """What the file shows itself to be wins, since one --encoding serves several files."""
    if requested:
        try:
            "a".encode(requested).decode(requested, _MARK_BAD_BYTES)
        except (LookupError, UnicodeError) as error:
            raise UserError(
                f"--encoding={requested} is not a known text encoding. "
                "Examples: utf-8, cp1252, latin-1, gbk, shift_jis."
            ) from error
        requested = codecs.lookup(requested).name
    for encoding in ("utf-8", *_WIDE_ENCODINGS):
        if start.startswith(_BOM.encode(encoding)):
            return encoding
    if requested in ("utf-8", *_WIDE_ENCODINGS):
        return requested
    if wide := _unmarked_wide_encoding(start[:65536]):
        return wide
    if requested and not start.isascii() and _decode_start(start, "utf-8"):
        if requested != "utf-8-sig":
            console.warn(f"{path} is valid UTF-8, and is read as that in spite of --encoding.")
        return "utf-8"
    if requested in ("utf-16", "utf-32"):
        return f"{requested}-le" if b"\0" in start or not start.isascii() else "utf-8"
    return requested or "utf-8"


def _decode_start(start: bytes, encoding: str) -> str:
    """The text, less a character that was cut in two; empty if the encoding does not fit."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(start)
    except UnicodeError:
        return ""


def _unmarked_wide_encoding(start: bytes) -> str | None:
    """UTF-16 and UTF-32 show in the zero bytes of their line ends and other ASCII characters."""
    if b"\0" not in start:
        return None
    best, most_ascii = None, 1
    for encoding in _WIDE_ENCODINGS:
        text = _decode_start(start, encoding)
        ascii_count = len(text.encode("ascii", "ignore"))
        # In UTF-8 with stray zero bytes, hardly any line end is next to one.
        line_ends = text.count("\n") + text.count("\r")
        has_wide_ends = 4 * line_ends > start.count(b"\n") + start.count(b"\r")
        fits = has_wide_ends or 2 * ascii_count > len(text)
        if fits and "\0" not in text and ascii_count > most_ascii:
            best, most_ascii = encoding, ascii_count
    return best


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, start: bytes, rest: io.BufferedReader) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto(buffer)


def _byte_blocks(path: files.Path) -> Iterator[bytes]:
    with files.open_to_read(path) as file:
        block = file.read(_BLOCK_SIZE)
        source: io.BufferedIOBase = file
        try:
            if block.startswith(b"\x1f\x8b"):
                source = gzip.GzipFile(fileobj=_Rejoined(block, file), mode="rb")
                block = source.read(_BLOCK_SIZE)
            while block:
                yield block
                block = source.read(_BLOCK_SIZE)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again."
            ) from error
