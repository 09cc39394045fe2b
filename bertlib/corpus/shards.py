"""Writes a corpus of any size as shuffled shards, in bounded memory.

There are two rounds of independent tasks, for local processes or for Beam. The first partitions the
corpus's text among the shards. The second makes each shard's records from its text, a window at a
time, and shuffles them. Every task seeds its own generator, so no draw depends on who runs it.
"""

import dataclasses
import functools
import hashlib
import heapq
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.corpus import memory, reading, records, workers
from bertlib.corpus.reading import Passage
from bertlib.corpus.shard_folder import ShardFolder
from bertlib.corpus.summary import Summary
from bertlib.corpus.word_cache import WordCache
from bertlib.io import files, text_files, tfrecords

GROUP_BYTES = 256 << 20  # of consecutive files, which one worker reads
BLOCK_SIZE = 32 << 20  # of the text that is partitioned at once, into one scratch file
# A random next sentence comes from the same window of a shard's text.
WINDOW_SIZE = 4 << 20
# Shards with less text than this pool theirs, or they would have too few documents to draw from.
POOL_SIZE = 1 << 20


class _QuickRandom(random.Random):
    """Shuffles with NumPy. Python's own shuffle would take a third of a shard's time."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        # Unlike NumPy's newer generators, this one draws the same in every release.
        self._numpy = np.random.RandomState([self.getrandbits(32) for _ in range(4)])

    def shuffle(self, items: Any) -> None:
        self._numpy.shuffle(items)


@dataclasses.dataclass(frozen=True)
class Job:
    """It is pickled for the workers, so it names its tokenizer and does not hold it."""

    folder: ShardFolder
    load_tokenizer: Callable[[], Any]
    make_records: Callable[..., Iterator[bytes]]  # from documents, tokenizer, rng, summary, share
    seed: int
    encoding: str | None
    split_sentences: bool
    compress: bool

    def run(self, inputs: list[str], settings: Mapping[str, Any], run: workers.Runner) -> Summary:
        """Writes the missing shards. `settings` and the corpus are all that decides them."""
        folder = self.folder
        with folder.in_use():
            folder.require_same(settings)
            paths = reading.in_batches(inputs, GROUP_BYTES, memory.text_bytes)
            tasks = [functools.partial(self._partition, *group) for group in enumerate(paths)]
            run(tasks, "Reading the corpus")
            groups = [text_files.read_json(folder.scratch(f"group-{n}")) for n in range(len(tasks))]
            if not (size := sum(group["size"] for group in groups)):
                raise reading.no_text_error(inputs)
            digest = hashlib.sha256("".join(group["hash"] for group in groups).encode())
            folder.begin({**settings, "corpus": digest.hexdigest()})

            if finished := folder.finished_shards():
                console.say(f"Keeping {len(finished):,} finished of {folder.num_shards:,} shards.")
            files.write_json(folder.scratch("blocks"), [b for g in groups for b in g["blocks"]])
            pools = min(folder.num_shards, max(1, size // POOL_SIZE))
            if missing := [index for index in range(folder.num_shards) if index not in finished]:
                run([functools.partial(self._write, i, pools) for i in missing], "Writing shards")
            summary = self._check_shards(inputs)
        folder.warn_of_lookalikes()
        return summary + Summary(documents=sum(group["documents"] for group in groups))

    def _partition(self, group: int, paths: list[str]) -> None:
        """Gives each passage of some files to the shard that has the least text so far."""
        num_shards, digest = self.folder.num_shards, hashlib.sha256()
        rng = random.Random(f"{self.seed} deal {group}")
        # Starting anywhere spreads the odd passages of many groups over all shards.
        first = rng.randrange(num_shards)
        loads = [(0, turn) for turn in range(num_shards)]  # a heap
        blocks: list[str] = []
        documents = 0
        for block in reading.in_batches(reading.read_passages(paths, self.encoding), BLOCK_SIZE):
            documents = block[-1].number + 1
            rng.shuffle(block)
            parts = [bytearray() for _ in range(num_shards)]  # in JSON Lines
            while block:
                passage, (load, turn) = block.pop(), loads[0]
                heapq.heapreplace(loads, (load + passage.size(), turn))
                line = json.dumps([group << 40 | passage.number, passage.lines], ensure_ascii=False)
                parts[(first + turn) % num_shards] += f"{line}\n".encode()
            for part in parts:
                digest.update(part)
            blocks.append(self.folder.scratch(f"text-{group}-{len(blocks)}"))
            _write_block(blocks[-1], parts)
            parts.clear()
        note = {"blocks": blocks, "size": sum(load for load, _ in loads), "documents": documents}
        files.write_json(self.folder.scratch(f"group-{group}"), note | {"hash": digest.hexdigest()})

    def _write(self, index: int, pools: int) -> None:
        summary = Summary()
        scratch, path = (self.folder.scratch(f"{name}-{index}") for name in ("shuffle", "shard"))
        rng = random.Random(f"{self.seed} shuffle {index}")
        shuffled = records.shuffled(self._records(index, pools, summary), rng, scratch)
        tfrecords.write(path, shuffled, self.compress)
        self.folder.publish(index, path, summary)

    def _records(self, index: int, pools: int, summary: Summary) -> Iterator[bytes]:
        # The shards of a pool all see the same windows, and take turns with their documents.
        pool = range(index % pools, self.folder.num_shards, pools)
        share = slice(pool.index(index), None, len(pool))
        blocks = text_files.read_json(self.folder.scratch("blocks"))
        random.Random(f"{self.seed} pool {pool.start}").shuffle(blocks)
        rng = _QuickRandom(f"{self.seed} records {index}")
        tokenizer = self.load_tokenizer()
        cache = WordCache(tokenizer)
        for window in _windows(_read_blocks(blocks, pool)):
            documents = list(reading.tokenize(window, cache.tokenize, self.split_sentences))
            yield from self.make_records(documents, tokenizer, rng, summary, share)
            documents.clear()  # or two windows' tokens would be held at once

    def _check_shards(self, inputs: Sequence[str]) -> Summary:
        finished = self.folder.finished_shards()
        summaries = [finished[index] for index in range(self.folder.num_shards)]
        empty = sum(not summary.instances for summary in summaries)
        if empty == len(summaries):
            for path in self.folder.existing_shards():
                files.remove(path)
            raise reading.no_text_error(inputs)
        if empty:
            console.warn(
                f"{empty} of the {len(summaries)} shards are empty, since the corpus is so small. "
                "A lower --num_shards avoids that."
            )
        return sum(summaries, Summary())


def _write_block(path: str, parts: list[bytearray]) -> None:
    """As TFRecords: a table of offsets, and then each shard's part."""
    framing = len(tfrecords.frame(b""))
    offsets = np.cumsum([0, *(len(part) + framing for part in parts)]).astype("<i8")
    tfrecords.write(path, itertools.chain([offsets.tobytes()], map(bytes, parts)))


def _read_blocks(paths: Sequence[str], shards: Sequence[int]) -> Iterator[Passage]:
    for path in paths:
        with tfrecords.Reader(path) as reader:
            offsets = np.frombuffer(next(reader), "<i8") + reader.offset
            for shard in shards:
                reader.jump(int(offsets[shard]), shard + 1)
                yield from (Passage(*json.loads(line)) for line in next(reader).splitlines())


def _windows(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """A short last window joins the one before, so that each has documents to draw from."""
    batches = reading.in_batches(passages, WINDOW_SIZE)
    window = next(batches, [])
    for batch in batches:
        if sum(map(Passage.size, batch)) < WINDOW_SIZE // 2:
            window += batch
        else:
            yield window
            window = batch
    yield window
