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
from typing import Any, cast

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

MAX_LINE_LENGTH = 10_000_000  # characters
# Bytes, once unpacked, of the files that are held in memory whole.
MAX_CONFIG_SIZE = 16 << 20
MAX_TOKENIZER_SIZE = 64 << 20  # also for a vocabulary
MAX_DATA_SIZE = 2048 << 20

STANDARD_INPUT = "standard input"
STANDARD_INPUT_PATHS = ("-", "/dev/stdin")

_BLOCK_SIZE = 1 << 20  # bytes
_CHARACTERS_AT_ONCE = 1 << 16
_BATCH_LINES = 1024
_BATCH_CHARACTERS = 250_000
_MAX_GZIP_RATIO = 200  # real text packs 3 to 30 times
_HARMLESS_SIZE = 32 << 20
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BYTE_ORDER_MARKS = tuple("\ufeff".encode(name) for name in ("utf-8", *_WIDE_ENCODINGS))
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
    `skip_bad_bytes` drops what does not decode, as the original does, up to a tenth of the text.
    """
    bad_bytes = first_bad_line = lines_read = characters = 0
    first_error = None
    with _opened(path, encoding, limit, is_table) as text:
        while block := text.read(_CHARACTERS_AT_ONCE) + text.readline(MAX_LINE_LENGTH + 2):
            lines = block.removesuffix("\n").split("\n")
            if "\r" in block:
                lines = [line.rstrip("\r") for line in lines]
            characters += len(block)
            if _BAD_BYTE in block or len(block) > MAX_LINE_LENGTH:
                for number, line in enumerate(lines, lines_read + 1):
                    if skip_bad_bytes and _BAD_BYTE in line and len(line) <= MAX_LINE_LENGTH:
                        bad_bytes += line.count(_BAD_BYTE)
                        first_bad_line = first_bad_line or number
                        first_error = first_error or _undecodable(path, number, line, encoding)
                    elif error := _line_error(path, number, line, encoding):
                        raise error
                if first_error and bad_bytes > max(100, characters / 10):
                    raise first_error  # these are no stray bytes, but another encoding's letters
                lines = [line.replace(_BAD_BYTE, "") for line in lines]
            lines_read += len(lines)
            yield from lines
    if bad_bytes:
        unit = "byte" if bad_bytes == 1 else "bytes"
        console.warn(
            f"{path}: dropped {bad_bytes:,} undecodable {unit}, the first in line "
            f"{first_bad_line}. If the file has another encoding, name it with --encoding."
        )


def read_text(path: files.Path, *, encoding: str | None = None, limit: int = MAX_DATA_SIZE) -> str:
    """A whole file, with LF for its line ends. Lines may have any length."""
    with _opened(path, encoding, limit) as stream:
        text = stream.read().replace("\r\n", "\n")
    if (end := text.find(_BAD_BYTE)) >= 0:
        line = text[max(end - 20, 0) : end + 1].rpartition("\n")[2]
        raise _undecodable(path, text.count("\n", 0, end) + 1, line, encoding)
    return text


def read_json(path: files.Path, *, encoding: str | None = None, limit: int = MAX_DATA_SIZE) -> Any:
    """The value in a JSON file. An error names the line and column."""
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
        "Save the file as UTF-8, or give --encoding the name of the encoding that it was saved in."
    )


def _line_error(path: files.Path, number: int, line: str, encoding: str | None) -> UserError | None:
    if len(line) > MAX_LINE_LENGTH:
        return UserError(
            f"{path}, line {number}: the line is longer than the limit of {MAX_LINE_LENGTH:,} "
            "characters. Check that this is the right file, and split the line."
        )
    return _undecodable(path, number, line, encoding) if _BAD_BYTE in line else None


class _CountedBytes(io.RawIOBase):
    """Passes on what `read` gives, and tells `check` how many bytes that has been."""

    def __init__(self, read: Callable[[int], bytes], check: Callable[[int], None]) -> None:
        self._read = read
        self._check = check
        self.size = self.line_feeds = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._read(len(buffer))
        self.size += len(block)
        self.line_feeds += block.count(b"\n")
        self._check(self.size)
        buffer[: len(block)] = block
        return len(block)


@contextlib.contextmanager
def _opened(
    path: files.Path, encoding: str | None, limit: int | None, is_table: bool = False
) -> Iterator[io.TextIOWrapper]:
    """A file or standard input, unpacked and decoded."""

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

    with contextlib.ExitStack() as stack:
        if path is STANDARD_INPUT:
            read_bytes = sys.stdin.buffer.read1  # type: ignore[union-attr]
        else:
            read_bytes = stack.enter_context(files.open_to_read(path)).read
            if limit and not isinstance(path, files.MemoryFile):
                check(files.size_and_time(path)[0])
        try:
            stream = io.BufferedReader(_CountedBytes(read_bytes, check), _BLOCK_SIZE)
            if stream.peek().startswith(b"\x1f\x8b"):
                packed = _CountedBytes(stream.read, check)
                unpack = gzip.GzipFile(fileobj=packed, mode="rb").read
                unpacked = _CountedBytes(unpack, lambda size: check(size, packed.size))
                stream = io.BufferedReader(unpacked, _BLOCK_SIZE)
            encoding = _encoding_of(path, stream.peek(), encoding)
            start = stream.peek().decode(encoding, "replace")
            first_line, line_feed, _ = start.partition("\n")
            if line_feed:
                has_cr_ends = is_table and "\r" in first_line.rstrip("\r")
            else:
                has_cr_ends = "\r" in start
            yield io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES, None if has_cr_ends else "\n")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again."
            ) from error


def _encoding_of(path: files.Path, start: bytes, named: str | None) -> str:
    """The encoding that a file's first bytes name, or else the one that --encoding does."""
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}, not text. Unpack it, or save it as text or CSV.")
    try:
        b"a".decode(named or "utf-8", "ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"--encoding={named} is not a known text encoding. "
            "Examples: utf-8, cp1252, latin-1, gbk, shift_jis."
        ) from error
    if start.startswith(_BYTE_ORDER_MARKS):
        return json.detect_encoding(start)
    named = codecs.lookup(named or "utf-8").name
    if named in _WIDE_ENCODINGS:
        return named
    if b"\0" in start and (wide := _wide_encoding(start[:_CHARACTERS_AT_ONCE])):
        return wide
    # One --encoding serves all files of a command, and must not garble those in UTF-8.
    if not (named.startswith("utf-8") or start.isascii() or path is STANDARD_INPUT):
        with contextlib.suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(start)
            console.warn(f"{path} is valid UTF-8, and is read as that in spite of --encoding.")
            return "utf-8"
    if named in ("utf-16", "utf-32"):  # which Python reads only after a mark
        return "utf-8" if start.isascii() and b"\0" not in start else f"{named}-le"
    return named


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if that reading has the line ends of these bytes, or is mostly ASCII."""
    texts = {encoding: start.decode(encoding, "replace") for encoding in _WIDE_ENCODINGS}
    in_ascii = {name: len(text.encode("ascii", "ignore")) for name, text in texts.items()}
    best = max(texts, key=lambda name: 0 if "\0" in texts[name] else in_ascii[name])
    text = texts[best]
    has_line_ends = 4 * sum(map(text.count, "\r\n")) > sum(map(start.count, b"\r\n"))
    fits = has_line_ends or 2 * in_ascii[best] > len(text)
    return best if fits and in_ascii[best] > 1 else None


def require_input(path: str) -> None:
    """Finds a mistyped path before the model has been loaded. A pipe is left unopened."""
    if path in STANDARD_INPUT_PATHS:
        if sys.stdin is None:
            raise UserError("Standard input is closed. Give --input_file.")
    elif files.is_dir(path) or not files.exists(path):
        files.open_to_read(path).close()


def read(path: str, encoding: str | None) -> Iterator[list[str]]:
    """A command's input in batches of lines, blank ones included, up to the first bad one."""
    for batch in read_with_errors(path, encoding):
        lines = list(itertools.takewhile(lambda line: isinstance(line, str), batch))
        yield lines
        if len(lines) < len(batch):
            raise batch[len(lines)]


def read_with_errors(path: str, encoding: str | None) -> Iterator[list]:
    """Batches of a file's lines, or of standard input's as soon as they arrive.

    A bad line of standard input comes as its UserError. One of a file raises it.
    """
    if path in STANDARD_INPUT_PATHS:
        lines = _arriving_lines(encoding)
    else:
        lines = ((line, False) for line in read_lines(path, encoding=encoding))
    batch, size = [], 0
    for line, must_wait in lines:
        batch.append(line)
        size += len(str(line))
        if must_wait or len(batch) == _BATCH_LINES or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _arriving_lines(encoding: str | None) -> Iterator[tuple[str | UserError, bool]]:
    """Each line of standard input or its error, and whether the next must be waited for."""
    with _opened(STANDARD_INPUT, encoding, None) as text:
        arrived = cast(_CountedBytes, cast(io.BufferedReader, text.buffer).raw)
        number = 0
        while line := text.readline(MAX_LINE_LENGTH + 2):
            number += 1
            error = _line_error(STANDARD_INPUT, number, line.rstrip("\r\n"), encoding)
            while error and line and not line.endswith("\n"):  # the rest of an overlong line
                line = text.readline(_CHARACTERS_AT_ONCE)
            yield error or line.rstrip("\r\n"), number == arrived.line_feeds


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
