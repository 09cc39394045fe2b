"""Pre-training instances as records in the original's format."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.io import files, tfrecords
from bertlib.io.example_encoding import encode_examples

_BATCH_SIZE = 256


def serialize(
    instances: Iterable[Any], vocab: Mapping[str, int], length: int, predictions: int
) -> Iterator[bytes]:
    """A record for each TrainingInstance, padded to `length` tokens and so many `predictions`."""
    instances = iter(instances)
    while batch := list(itertools.islice(instances, _BATCH_SIZE)):
        tokens = [instance.tokens for instance in batch]
        segments = [instance.segment_ids for instance in batch]
        positions = [instance.masked_lm_positions for instance in batch]
        labels = [instance.masked_lm_labels for instance in batch]
        is_token = _is_filled(tokens, length, "max_seq_length")
        is_prediction = _is_filled(positions, predictions, "max_predictions_per_seq")
        yield from encode_examples(
            {
                "input_ids": _padded(tokens, is_token, vocab),
                "input_mask": is_token,
                "segment_ids": _padded(segments, is_token),
                "masked_lm_positions": _padded(positions, is_prediction),
                "masked_lm_ids": _padded(labels, is_prediction, vocab),
                "masked_lm_weights": is_prediction.astype(np.float32),
                "next_sentence_labels": np.array([instance.is_random_next for instance in batch]),
            }
        )


def write_in_turn(records: Iterable[bytes], paths: Sequence[files.Path], compress: bool) -> None:
    """Deals the records to the files. These are opened first, so a bad path shows at once."""
    if isinstance(paths, str) or not paths:
        raise UserError(f"Expected a list of output files, but got {paths!r}.")
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tfrecords.writer(path, compress)) for path in paths]
        for record, writer in zip(records, itertools.cycle(writers)):
            writer.write(tfrecords.frame(record))


def _is_filled(rows: list[Sequence[Any]], width: int, limit_name: str) -> np.ndarray:
    lengths = np.array(list(map(len, rows)))
    if lengths.max() > width:
        raise UserError(f"An instance needs a {limit_name} of {lengths.max()}, but it is {width}.")
    return np.arange(width) < lengths[:, None]


def _padded(
    rows: list[Sequence[Any]], is_filled: np.ndarray, vocab: Mapping[str, int] | None = None
) -> np.ndarray:
    values = itertools.chain.from_iterable(rows)
    table = np.zeros(is_filled.shape, np.int32)
    table[is_filled] = np.fromiter(map(vocab.__getitem__, values) if vocab else values, np.int32)
    return table
