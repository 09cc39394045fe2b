"""TFRecord files and tf.train.Example records, without TensorFlow.

In a file, plain or gzip, a record is its length, that length's checksum, its data, and the data's
checksum. TensorFlow's reader can neither jump to a record nor say which one is damaged, and its
writer would cost every data worker the import of TensorFlow.
"""

import contextlib
import functools
import gzip
import io
import itertools
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np

from bertlib.data import files
from bertlib.errors import UserError

_HEADER = struct.Struct("<8sI")
_CHECKSUM = struct.Struct("<I")
_FLOAT_LIST, _INT64_LIST = 2, 3  # field numbers within a Feature


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    if len(header) != _HEADER.size:
        return False
    length, checksum = _HEADER.unpack(header)
    return _checksum(length) == checksum


def holds_records(path: files.Path) -> bool:
    """Whether a file begins with a sound record."""
    with Reader(path) as reader, contextlib.suppress(UserError):
        return next(reader, None) is not None
    return False


def frame(record: bytes) -> bytes:
    """A record as it stands in a file."""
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
    """Writes a file of records, which appears whole or not at all."""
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
            record = self._file.read(length)
            checksum = self._file.read(_CHECKSUM.size)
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


def encode_examples(features: Mapping[str, np.ndarray]) -> list[bytes]:
    """One record a row, from arrays of shape [rows] or [rows, n].

    Integers and booleans become an int64_list, and floats a float_list. An Example is a nest of
    protobuf fields, each after its length:

        Example{1: Features{1: entry{1: name, 2: Feature{2 or 3: list{1: packed values}}}, ...}}
    """
    columns = [_entries(name, np.asarray(values)) for name, values in features.items()]
    if len({len(column) for column in columns}) > 1:
        rows = {name: len(values) for name, values in features.items()}
        raise ValueError(f"The features differ in their number of rows: {rows}")
    bodies = map(b"".join, zip(*columns, strict=True))
    return [_field_header(1, len(body)) + body for body in bodies]


def _entries(name: str, values: np.ndarray) -> list[bytes]:
    """Each row's entry in the map of features."""
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"Feature {name} must be numbers of shape [rows] or [rows, n], "
            f"not {values.dtype} of shape {list(values.shape)}."
        )
    table = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind == "f":
        kind = _FLOAT_LIST
        packed = table.astype("<f4").tobytes()
        row_sizes = np.full(len(table), 4 * table.shape[1])
    else:
        kind = _INT64_LIST
        packed, row_sizes = _pack_varints(table)
    return [
        _entry_header(name, kind, end - start) + packed[start:end]
        for start, end in itertools.pairwise([0, *row_sizes.cumsum().tolist()])
    ]


def _pack_varints(table: np.ndarray) -> tuple[bytes, np.ndarray]:
    """All values as varints (7 bits a byte, the top bit for "more"), and the bytes in each row."""
    rest = table.astype(np.int64).view(np.uint64)  # a negative number takes all 64 bits
    largest = int(rest.max(initial=0))
    rest = rest.astype(np.min_scalar_type(largest))
    width = len(_varint(largest))
    digits = np.empty((*table.shape, width), np.uint8)
    is_used = np.ones(digits.shape, bool)
    for place in range(width - 1):
        has_more = rest > 0x7F
        digits[:, :, place] = rest.astype(np.uint8) | has_more.view(np.uint8) * np.uint8(0x80)
        is_used[:, :, place + 1] = has_more
        rest >>= 7
    digits[:, :, -1] = rest
    return digits[is_used].tobytes(), is_used.sum(axis=(1, 2))


@functools.lru_cache(maxsize=1 << 14)
def _entry_header(name: str, kind: int, size: int) -> bytes:
    """All that comes before an entry's `size` bytes of values, built from the inside out."""
    header = _field_header(1, size)
    header = _field_header(kind, len(header) + size) + header
    header = _field_header(2, len(header) + size) + header
    header = _field_header(1, len(name.encode())) + name.encode() + header
    return _field_header(1, len(header) + size) + header


@functools.lru_cache(maxsize=1 << 14)
def _field_header(number: int, size: int) -> bytes:
    return bytes([number << 3 | 2]) + _varint(size)


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
