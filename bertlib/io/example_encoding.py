"""Serializes tf.train.Example records from arrays, many rows at a time, without TensorFlow.

An Example is a nest of length-prefixed protobuf fields:

    Example{1: Features{1: entry{1: name, 2: Feature{2 or 3: list{1: packed values}}}, ...}}
"""

import functools
import itertools
from collections.abc import Mapping

import numpy as np

_FLOAT_LIST, _INT64_LIST = 2, 3  # field numbers within a Feature


def encode_examples(features: Mapping[str, np.ndarray]) -> list[bytes]:
    """One record a row, from arrays of shape [rows] or [rows, n].

    Integers and booleans become an int64_list, and floats a float_list.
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
        kind, packed = _FLOAT_LIST, table.astype("<f4").tobytes()
        row_sizes = np.full(len(table), 4 * table.shape[1])
    else:
        kind, (packed, row_sizes) = _INT64_LIST, _pack_varints(table)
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
