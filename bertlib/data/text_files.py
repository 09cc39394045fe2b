"""The one reader of users' text: files and standard input, in any encoding, plain or gzip."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

# Which encoding a file has, judged by its first bytes and by --encoding.


BOM = "\ufeff"
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_UNICODE = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet's workbook",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    **{b"BZh%d1AY&SY" % level: "a bzip2 archive" for level in range(1, 10)},
}


def detect(path: object, start: bytes, requested: str | None, is_live: bool) -> str:
    """What the file shows itself to be wins, since one --encoding serves several files."""
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}, not text. Unpack it, or save it as text or CSV.")
    try:
        b"a".decode(requested or "utf-8", "ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"--encoding={requested} is not a known text encoding. "
            "Examples: utf-8, cp1252, latin-1, gbk, shift_jis."
        ) from error
    named = codecs.lookup(requested).name if requested else ""
    marked = [encoding for encoding in _UNICODE if start.startswith(BOM.encode(encoding))]
    if is_live and start.endswith(b"\n") and b"\0" not in start:
        marked = [encoding for encoding in marked if encoding == "utf-8"]  # only a bad first line
    if marked or named in _UNICODE:
        return [*marked, named][0]
    if b"\0" in start and (wide := _unmarked_wide_encoding(start[:65536])):
        return wide
    # A live stream's first line may be too short to tell.
    if named and not is_live and not start.isascii() and _decode_start(start, "utf-8"):
        if named != "utf-8-sig":
            console.warn(f"{path} is valid UTF-8, and is read as that in spite of --encoding.")
        return "utf-8"
    if named in ("utf-16", "utf-32"):
        return f"{named}-le" if b"\0" in start or not start.isascii() else "utf-8"
    return named.removesuffix("-sig") or "utf-8"


def _decode_start(start: bytes, encoding: str) -> str:
    """The text, less a character that was cut in two; empty if the encoding does not fit."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(start)
    except UnicodeError:
        return ""


def _unmarked_wide_encoding(start: bytes) -> str | None:
    """UTF-16 and UTF-32 show in the zero bytes of their line ends and other ASCII characters."""
    texts = {encoding: _decode_start(start, encoding) for encoding in _UNICODE[1:]}
    in_ascii = {e: len(t.encode("ascii", "ignore")) * ("\0" not in t) for e, t in texts.items()}
    text = texts[best := max(texts, key=in_ascii.__getitem__)]
    # In UTF-8 with stray zero bytes, hardly any line end is next to one.
    has_wide_ends = 4 * sum(map(text.count, "\r\n")) > sum(map(start.count, b"\r\n"))
    fits = has_wide_ends or 2 * in_ascii[best] > len(text)
    return best if fits and in_ascii[best] > 1 else None


# The one reader of users' text: any Unicode encoding, any line ends, plain or gzip.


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
        encoding = detect(path, stream.start, encoding, is_live)
        start = stream.start.decode(encoding, "replace")
        first_line, lf, _ = start.partition("\n")
        has_cr_ends = is_table and "\r" in first_line.rstrip("\r") if lf else "\r" in start
        text = io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES, None if has_cr_ends else "\n")
        text.read(start.startswith(BOM))
        yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again."
        ) from error
    finally:
        if file:
            file.close()


# A command's input in batches of lines: a file's, or standard input's as soon as they arrive.


STANDARD_INPUT_PATHS = ("-", "/dev/stdin")

_MOST_LINES, _MOST_CHARACTERS = 1024, 250_000


def require_input(path: str) -> None:
    """Finds a mistyped path before the model has been loaded. A pipe is left unopened."""
    if path in STANDARD_INPUT_PATHS:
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
    lines = arriving_lines(encoding)
    if path not in STANDARD_INPUT_PATHS:
        lines = zip(read_lines(path, encoding=encoding), itertools.repeat(False))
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
