"""The TFRecord container, plain or gzip: a length, its checksum, the data, its checksum.

TensorFlow's reader can neither jump to a record nor say which one is damaged, and its writer
would cost every data worker the import of TensorFlow.
"""

import contextlib
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c

from bertlib.errors import UserError
from bertlib.io import files

_HEADER = struct.Struct("<8sI")
_CHECKSUM = struct.Struct("<I")


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    if len(header) != _HEADER.size:
        return False
    length, checksum = _HEADER.unpack(header)
    return _checksum(length) == checksum


def holds_records(path: files.Path) -> bool:
    with Reader(path) as reader, contextlib.suppress(UserError):
        return next(reader, None) is not None
    return False


def frame(record: bytes) -> bytes:
    length = len(record).to_bytes(8, "little")
    return _HEADER.pack(length, _checksum(length)) + record + _CHECKSUM.pack(_checksum(record))


@contextlib.contextmanager
def writer(path: files.Path, compress: bool = False, follow_link: bool = False) -> Iterator[Any]:
    """A stream for framed records. The file appears once the block has ended well."""
    with files.atomic_write(path, follow_link=follow_link) as file:
        if not compress:
            yield file
            return
        # With no name or time in the header, equal records give equal bytes.
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
            yield compressed


def write(
    path: files.Path, records: Iterable[bytes], compress: bool = False, follow_link: bool = False
) -> None:
    with writer(path, compress, follow_link) as file:
        for record in records:
            file.write(frame(record))


class Reader(contextlib.AbstractContextManager):
    """Iterates over a file's records, and checks each."""

    def __init__(self, path: files.Path, copy: io.BufferedRandom | None = None) -> None:
        self.path = os.fspath(path)
        self._raw: Any = copy or files.open_to_read(path)
        start = self._raw.peek(_HEADER.size)[: _HEADER.size]
        self.is_gzip = start.startswith(b"\x1f\x8b") and not _is_header(start)
        self._file = gzip.GzipFile(fileobj=self._raw) if self.is_gzip else self._raw
        self.offset = 0  # of the next record, in uncompressed bytes
        self.count = 0  # of the records before it

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._raw.close()

    def jump(self, offset: int, count: int) -> None:
        """Goes to an earlier `offset` and `count`. In a gzip file, going back is slow."""
        self._file.seek(offset)
        self.offset, self.count = offset, count

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> bytes:
        try:
            header = self._file.read(_HEADER.size)
            if not header:
                raise StopIteration
            if not self.count and bytes(4) not in header:  # a length's upper bytes are zeros
                raise UserError(
                    f"{self.path} is not a TFRecord file. If it holds raw text, first make "
                    "records of it with create_pretraining_data.py."
                )
            if not _is_header(header):
                raise self._damaged()
            length = int.from_bytes(header[:8], "little")
            record, checksum = self._file.read(length), self._file.read(_CHECKSUM.size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._damaged() from error
        if checksum != _CHECKSUM.pack(_checksum(record)):
            raise self._damaged()
        self.offset += _HEADER.size + length + _CHECKSUM.size
        self.count += 1
        return record

    def _damaged(self) -> UserError:
        other_cause = "" if self.count else ", or this is not a TFRecord file"
        return UserError(
            f"{self.path}, record {self.count + 1}: the record is damaged or cut short"
            f"{other_cause}. Write or copy the file again."
        )
