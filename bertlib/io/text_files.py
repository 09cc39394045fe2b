"""The one reader of users' text: any Unicode encoding, any line ends, plain or gzip."""

import codecs
import contextlib
import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import files, text_encoding

MAX_LINE_LENGTH = 10_000_000  # characters
# Bytes, once unpacked, of the files that are held in memory whole.
MAX_CONFIG_SIZE = 16 << 20
MAX_TOKENIZER_SIZE = 64 << 20  # also for a vocabulary
MAX_DATA_SIZE = 2048 << 20
STANDARD_INPUT = "standard input"

_BLOCK_SIZE = 1 << 20  # bytes
_CHARACTERS_AT_ONCE = 1 << 16
_MAX_GZIP_RATIO, _HARMLESS_SIZE = 200, 32 << 20  # real text packs 3 to 30 times

# Decoding never yields a lone surrogate, so one can stand for a bad byte until its line is known.
_BAD_BYTE, _MARK_BAD_BYTES = "\udfff", "bertlib.mark_bad_bytes"
codecs.register_error(_MARK_BAD_BYTES, lambda e: (_BAD_BYTE * (e.end - e.start), e.end))  # type: ignore


def read_lines(
    path: files.Path,
    *,
    encoding: str | None = None,
    skip_bad_bytes: bool = False,
    is_table: bool = False,
    limit: int | None = None,
) -> Iterator[str]:
    """Streams a file's lines without their ends, blank ones included.

    A lone CR ends a line only in a file that does not use LF. With `is_table`, it also does
    where the first line ends in one: a spreadsheet that writes CR puts LF inside its cells.
    """
    bad_bytes = first_bad_line = lines_read = 0
    with _opened(path, encoding, limit, is_table) as text:
        while block := text.read(_CHARACTERS_AT_ONCE) + text.readline(MAX_LINE_LENGTH + 2):
            lines = block.removesuffix("\n").split("\n")
            lines = [line.rstrip("\r") for line in lines] if "\r" in block else lines
            if _BAD_BYTE in block or len(block) > MAX_LINE_LENGTH:
                for number, line in enumerate(lines, lines_read + 1):
                    if skip_bad_bytes and _BAD_BYTE in line and len(line) <= MAX_LINE_LENGTH:
                        bad_bytes += line.count(_BAD_BYTE)
                        first_bad_line = first_bad_line or number
                    elif error := _line_error(path, number, line, encoding):
                        raise error
                lines = [line.replace(_BAD_BYTE, "") for line in lines]
            lines_read += len(lines)
            yield from lines
    if bad_bytes:
        console.warn(
            f"{path}: dropped {bad_bytes:,} undecodable byte{'s' * (bad_bytes > 1)}, the first in "
            f"line {first_bad_line}. If the file has another encoding, name it with --encoding."
        )


def arriving_lines(encoding: str | None) -> Iterator[tuple[str | UserError, bool]]:
    """Each line of standard input or its error, and whether the next must be waited for."""
    with _opened(STANDARD_INPUT, encoding, None) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 2), ""), 1):
            error = _line_error(STANDARD_INPUT, number, line.rstrip("\r\n"), encoding)
            while error and line and not line.endswith("\n"):  # the rest of an overlong line
                line = text.readline(_CHARACTERS_AT_ONCE)
            yield error or line.rstrip("\r\n"), number == text.buffer.line_feeds


def read_text(path: files.Path, *, encoding: str | None = None, limit: int = MAX_DATA_SIZE) -> str:
    """A whole file, with LF for its line ends. Lines may have any length."""
    with _opened(path, encoding, limit) as stream:
        text = "".join(iter(lambda: stream.read(_CHARACTERS_AT_ONCE), ""))
    text = text.replace("\r\n", "\n") if "\r" in text else text
    if (end := text.find(_BAD_BYTE)) >= 0:
        line = text[max(end - 20, 0) : end + 1].rpartition("\n")[2]
        raise _undecodable(path, text.count("\n", 0, end) + 1, line, encoding)
    return text


def read_json(path: files.Path, *, encoding: str | None = None, limit: int = MAX_DATA_SIZE) -> Any:
    text = read_text(path, encoding=encoding, limit=limit)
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


def _line_error(path: files.Path, number: int, line: str, encoding: str | None) -> UserError | None:
    if len(line) > MAX_LINE_LENGTH:
        return UserError(
            f"{path}, line {number}: the line is longer than the limit of {MAX_LINE_LENGTH:,} "
            "characters. Check that this is the right file, and split the line."
        )
    return _undecodable(path, number, line, encoding) if _BAD_BYTE in line else None


class _PeekableStream(io.BufferedIOBase):
    """A stream whose first block can be looked at, though a pipe cannot be rewound."""

    def __init__(self, read: Callable[[int], bytes], check: Callable[[int], None]) -> None:
        self._read, self._check = read, check
        self.size = self.line_feeds = 0
        self.start = self._next_block().getvalue()

    def _next_block(self) -> io.BytesIO:
        block = self._read(_BLOCK_SIZE)
        self.size += len(block)
        self._check(self.size)
        self.line_feeds += block.count(b"\n")
        self._block = io.BytesIO(block)
        return self._block

    def tell(self) -> int:
        return self.size - len(self._block.getvalue()) + self._block.tell()

    def readable(self) -> bool:
        return True

    def read1(self, size: int | None = -1) -> bytes:
        return self._block.read(size) or self._next_block().read(size)

    read = read1


@contextlib.contextmanager
def _opened(
    path: files.Path, encoding: str | None, limit: int | None, is_table: bool = False
) -> Iterator[Any]:
    """A file or standard input, unpacked and decoded."""
    is_live = path is STANDARD_INPUT

    def check(size: int, packed: int = 0) -> None:
        if limit and size > limit:
            raise UserError(
                f"{path} {'unpacks to' if packed else 'holds'} more than {limit >> 20:,} MB, the "
                "limit for such a file. Check that it is the right one."
            )
        if limit and packed and size > max(_HARMLESS_SIZE, _MAX_GZIP_RATIO * packed):
            raise UserError(
                f"{path} unpacks to more than {_MAX_GZIP_RATIO} times its size, the limit for "
                "gzip. If it is the right file, unpack it first."
            )

    file: Any = None if is_live else files.open_to_read(path)
    try:
        if limit and not isinstance(path, files.MemoryFile):
            check(files.size_and_time(path)[0])
        raw: Any = _PeekableStream(file.read if file else sys.stdin.buffer.read1, check)  # type: ignore
        stream = raw
        if raw.start.startswith(b"\x1f\x8b"):
            unpack = gzip.GzipFile(fileobj=raw, mode="rb").read
            stream = _PeekableStream(unpack, lambda size: check(size, raw.tell()))
        encoding = text_encoding.detect(path, stream.start, encoding, is_live)
        start = stream.start.decode(encoding, "replace")
        first_line, lf, _ = start.partition("\n")
        has_cr_ends = is_table and "\r" in first_line.rstrip("\r") if lf else "\r" in start
        text = io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES, None if has_cr_ends else "\n")
        text.read(start.startswith(text_encoding.BOM))
        yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again."
        ) from error
    finally:
        if file:
            file.close()
