"""Shuffles more records than memory holds, through one scratch file."""

import itertools
import random
from collections.abc import Iterable, Iterator

from bertlib.io import files, tfrecords

BUFFER_BYTES = 32 << 20


def shuffled(records: Iterable[bytes], rng: random.Random, scratch: str) -> Iterator[bytes]:
    """Shuffles each bufferful into a pile on disk, then mixes equal shares of all piles."""
    buffers = _shuffled_buffers(records, rng)
    buffer, is_last = next(buffers)
    if is_last:
        yield from buffer
        return
    offsets, counts = [], []
    try:
        with tfrecords.writer(scratch) as file:
            offset = 0
            while buffer:
                offsets.append(offset)
                counts.append(len(buffer))
                offset += sum(file.write(tfrecords.frame(record)) for record in buffer)
                buffer.clear()
                buffer, _ = next(buffers, ([], True))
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
    finally:
        files.remove(scratch)


def _shuffled_buffers(
    records: Iterable[bytes], rng: random.Random
) -> Iterator[tuple[list[bytes], bool]]:
    """Each bufferful, and whether it is the last."""
    buffer: list[bytes] = []
    size = 0
    for record in records:
        if size >= BUFFER_BYTES:
            rng.shuffle(buffer)
            yield buffer, False
            buffer, size = [], 0
        buffer.append(record)
        size += len(record)
    rng.shuffle(buffer)
    yield buffer, True
