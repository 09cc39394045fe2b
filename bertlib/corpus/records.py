"""Pre-training instances as records in the original's format: made, shuffled and written."""

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib.corpus import reading
from bertlib.errors import UserError
from bertlib.io import files, tfrecords
from bertlib.io.example_encoding import encode_examples

SHUFFLE_BUFFER_BYTES = 32 << 20
_BATCH_SIZE = 256


def serialize(
    instances: Iterable[Any],
    vocab: Mapping[str, int],
    length: int,
    predictions: int,
    pad_id: int = 0,
) -> Iterator[bytes]:
    """A record for each TrainingInstance, padded to `length` tokens and so many `predictions`."""
    instances = iter(instances)
    while batch := list(itertools.islice(instances, _BATCH_SIZE)):
        is_token = _padding_mask(batch, "tokens", length, "max_seq_length")
        is_masked = _padding_mask(batch, "masked_lm_labels", predictions, "max_predictions_per_seq")
        yield from encode_examples(
            {
                "input_ids": _padded(batch, "tokens", is_token, vocab) + ~is_token * pad_id,
                "input_mask": is_token,
                "segment_ids": _padded(batch, "segment_ids", is_token),
                "masked_lm_positions": _padded(batch, "masked_lm_positions", is_masked),
                "masked_lm_ids": _padded(batch, "masked_lm_labels", is_masked, vocab),
                "masked_lm_weights": is_masked.astype(np.float32),
                "next_sentence_labels": np.array([instance.is_random_next for instance in batch]),
            }
        )


def _padding_mask(batch: list[Any], field: str, width: int, limit_name: str) -> np.ndarray:
    lengths = np.array([len(getattr(instance, field)) for instance in batch])
    if lengths.max() > width:
        raise UserError(f"An instance needs a {limit_name} of {lengths.max()}, but it is {width}.")
    return np.arange(width) < lengths[:, None]


def _padded(
    batch: list[Any], field: str, mask: np.ndarray, vocab: Mapping[str, int] | None = None
) -> np.ndarray:
    values = itertools.chain.from_iterable(getattr(instance, field) for instance in batch)
    table = np.zeros(mask.shape, np.int32)
    table[mask] = np.fromiter(map(vocab.__getitem__, values) if vocab else values, np.int32)
    return table


def shuffled(records: Iterator[bytes], rng: random.Random, scratch: str) -> Iterator[bytes]:
    """Shuffles each bufferful into a pile on disk, then mixes equal shares of all piles."""
    buffer = next(reading.in_batches(records, SHUFFLE_BUFFER_BYTES, len), [])
    rng.shuffle(buffer)
    if (following := next(records, None)) is None:
        yield from buffer
        return
    buffers = reading.in_batches(itertools.chain([following], records), SHUFFLE_BUFFER_BYTES, len)
    offsets, counts = [0], []
    with tfrecords.writer(scratch) as file:
        while buffer:
            counts.append(len(buffer))
            offsets.append(offsets[-1] + sum(map(file.write, map(tfrecords.frame, buffer))))
            buffer.clear()
            rng.shuffle(buffer := next(buffers, []))
    with tfrecords.Reader(scratch) as reader:
        for rounds_left in range(len(counts), 0, -1):
            for pile, count in enumerate(counts):
                share = (count + rng.randrange(rounds_left)) // rounds_left
                reader.jump(offsets[pile], 0)
                buffer += itertools.islice(reader, share)
                offsets[pile], counts[pile] = reader.offset, count - share
            rng.shuffle(buffer)
            yield from buffer
            buffer.clear()
    files.remove(scratch)


def write_round_robin(
    records: Iterable[bytes], paths: Sequence[files.Path], compress: bool
) -> None:
    """The files are opened first, so a bad path shows at once."""
    if isinstance(paths, str) or not paths:
        raise UserError(f"Expected a list of output files, but got {paths!r}.")
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(tfrecords.writer(path, compress, follow_link=True))
            for path in paths
        ]
        for record, writer in zip(records, itertools.cycle(writers)):
            writer.write(tfrecords.frame(record))
