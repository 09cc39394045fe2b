"""Deals a corpus's passages to the shards, so that each shard reads only its own text.

Each stretch of the corpus becomes one scratch file of TFRecords: a table of offsets, and then a
record with the passages of each shard.
"""

import hashlib
import heapq
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from bertlib.corpus import memory, reading
from bertlib.corpus.reading import Passage
from bertlib.io import tfrecords

GROUP_BYTES = 256 << 20  # of consecutive files, which one worker reads
STRETCH_SIZE = 32 << 20


class Dealt(TypedDict):
    """What became of a group of files."""

    paths: list[str]
    size: int
    documents: int
    digest: str


def group_files(paths: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    size = GROUP_BYTES
    for path in paths:
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(path)
        size += memory.text_bytes(path)
    return groups


def deal(
    paths: Sequence[str], group: int, encoding: str | None, num_shards: int, seed: int, prefix: str
) -> Dealt:
    """Reads one group of files, and writes scratch files whose names start with `prefix`."""
    dealt = Dealt(paths=[], size=0, documents=0, digest="")
    digest = hashlib.sha256()
    rng = random.Random(f"{seed} deal {group}")
    # Starting anywhere spreads the odd passages of many groups over all shards.
    first = rng.randrange(num_shards)
    loads = [(0, turn) for turn in range(num_shards)]  # a heap
    for stretch in reading.in_batches(reading.read_passages(paths, encoding), STRETCH_SIZE):
        dealt["documents"] = stretch[-1].number + 1
        rng.shuffle(stretch)
        hands: list[list[Passage]] = [[] for _ in range(num_shards)]
        while stretch:
            number, lines = passage = stretch.pop()
            load, turn = loads[0]
            heapq.heapreplace(loads, (load + passage.size, turn))
            hands[(first + turn) % num_shards].append(Passage(group << 40 | number, lines))
        records = [_serialize(hands.pop()) for _ in range(num_shards)][::-1]
        for record in records:
            digest.update(record)
        dealt["paths"].append(f"{prefix}-{len(dealt['paths'])}")
        _write_stretch(dealt["paths"][-1], records)
        records.clear()
    dealt["size"], dealt["digest"] = sum(load for load, _ in loads), digest.hexdigest()
    return dealt


def read_hands(paths: Sequence[str], shards: Sequence[int]) -> Iterator[Passage]:
    """The passages that were dealt to some shards."""
    for path in paths:
        with tfrecords.Reader(path) as reader:
            offsets = np.frombuffer(next(reader), "<i8") + reader.offset
            for shard in shards:
                reader.jump(int(offsets[shard]), shard + 1)
                for line in next(reader).splitlines():
                    yield Passage(*json.loads(line))


def _serialize(hand: list[Passage]) -> bytes:
    return b"".join(json.dumps(passage, ensure_ascii=False).encode() + b"\n" for passage in hand)


def _write_stretch(path: str, records: list[bytes]) -> None:
    framing = len(tfrecords.frame(b""))
    offsets = np.cumsum([0, *(len(record) + framing for record in records)]).astype("<i8")
    tfrecords.write(path, itertools.chain([offsets.tobytes()], records))
