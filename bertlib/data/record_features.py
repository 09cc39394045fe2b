"""Parsing TFRecords into features, with errors that name the record."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from bertlib.data import files, tfrecords
from bertlib.errors import UserError
from bertlib.frameworks import tf

Features = Mapping[str, tf.io.FixedLenFeature]
Paths = files.Path | Sequence[files.Path]
PlacedRecord = tuple[bytes, str, int]  # with its file, and its number there from 0


def ints(*shape: int) -> tf.io.FixedLenFeature:
    return tf.io.FixedLenFeature(shape, tf.int64)


def floats(*shape: int) -> tf.io.FixedLenFeature:
    return tf.io.FixedLenFeature(shape, tf.float32)


def token_features(max_seq_length: int) -> dict[str, tf.io.FixedLenFeature]:
    return dict.fromkeys(("input_ids", "input_mask", "segment_ids"), ints(max_seq_length))


def dataset(input_files: Paths, features: Features) -> tf.data.Dataset:
    """The records of plain or gzip files, in order, with their integers as int32."""
    if isinstance(input_files, str | os.PathLike):
        paths = files.expand_globs(os.fspath(input_files), "input_file")
    else:
        paths = [os.fspath(path) for path in input_files]
    compressions = []
    for path in paths:
        with tfrecords.Reader(path) as reader:
            compressions.append("GZIP" if reader.is_gzip else "")
            if (first := next(reader, None)) is not None:
                check_shapes((first, path, 0), features)

    def parse_one(record: tf.Tensor) -> dict[str, tf.Tensor]:
        return {
            name: tf.cast(values, tf.int32) if values.dtype == tf.int64 else values
            for name, values in tf.io.parse_single_example(record, features).items()
        }

    sources = tf.data.Dataset.from_tensor_slices((paths, compressions))
    return sources.flat_map(lambda path, kind: tf.data.TFRecordDataset(path, kind)).map(parse_one)


def place_of(record: PlacedRecord) -> str:
    _, path, index = record
    return f"{path}, record {index + 1}"


def parse(records: Sequence[PlacedRecord], features: Features) -> dict[str, np.ndarray]:
    """Each feature of these records as one array, with a row for each record."""
    try:
        parsed = tf.io.parse_example([record[0] for record in records], features)
    except tf.errors.InvalidArgumentError:
        for record in records:
            check_shapes(record, features)
        raise
    return {name: values.numpy() for name, values in parsed.items()}


def check_shapes(record: PlacedRecord, features: Features) -> None:
    """Refuses a record that lacks a feature, or has it in another length."""
    from google.protobuf.message import DecodeError

    place = place_of(record)
    try:
        found = tf.train.Example.FromString(record[0]).features.feature
    except DecodeError as error:
        raise UserError(f"{place} is not a tf.train.Example. Write the file again.") from error
    for name, feature in features.items():
        kind = "int64_list" if feature.dtype == tf.int64 else "float_list"
        if name not in found or found[name].WhichOneof("kind") != kind:
            raise UserError(
                f"{place} has no {kind} named {name}. Give records that were made for this script."
            )
        length = len(getattr(found[name], kind).value)
        wanted = int(np.prod(feature.shape))
        if length != wanted:
            flag = "max_predictions_per_seq" if name.startswith("masked") else "max_seq_length"
            if "label" in name:
                raise UserError(f"{place} has {length} {name}, not {wanted}. Write the file again.")
            raise UserError(
                f"{place} has {length} {name}, but --{flag} is {wanted}. "
                f"Give --{flag}={length}, or make the records again."
            )


def check_range(
    records: Sequence[PlacedRecord], name: str, values: np.ndarray, limit: int, meaning: str
) -> None:
    """XLA and GPUs would read an id that is out of range without complaint."""
    is_outside = ~((values >= 0) & (values < limit))
    if is_outside.any():
        where = tuple(np.argwhere(is_outside)[0])
        raise UserError(
            f"{place_of(records[where[0]])}: {name} holds {values[where]}, but must be from 0 to "
            f"{limit - 1} ({meaning}). Make the records again, for this model and its vocabulary."
        )
