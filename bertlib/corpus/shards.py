"""Writes a corpus of any size as shuffled shards, in bounded memory.

There are two rounds of independent tasks, for local processes or for Beam. The first deals the
corpus's text to the shards. The second makes each shard's records from its text, a window at a
time, and shuffles them. Every task seeds its own generator, so no draw depends on who runs it.
"""

import dataclasses
import functools
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from bertlib import console
from bertlib.corpus import disk_shuffle, partitioning, reading
from bertlib.corpus.reading import Document, Passage
from bertlib.corpus.shard_folder import ShardFolder
from bertlib.corpus.summary import Summary
from bertlib.corpus.word_cache import Tokenizer, WordCache
from bertlib.corpus.workers import Task
from bertlib.io import files, text_files, tfrecords

# A random next sentence comes from the same window of a shard's text.
WINDOW_SIZE = 4 << 20
# Shards with less text than this pool theirs, or they would have too few documents to draw from.
POOL_SIZE = 1 << 20


class RecordMaker(Protocol):
    """The script's part: from text to records. It is pickled for the workers."""

    @property
    def split_sentences(self) -> bool: ...

    def load_tokenizer(self) -> Tokenizer: ...

    def make_records(
        self,
        documents: list[Document],
        vocab: dict[str, int],
        rng: random.Random,
        summary: Summary,
        share: slice,
    ) -> Iterator[bytes]: ...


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
    folder: ShardFolder
    maker: RecordMaker
    seed: int
    encoding: str | None
    compress: bool

    def run(
        self,
        input_files: Sequence[str],
        settings: Mapping[str, Any],
        run_tasks: Callable[[Sequence[Task], str], None],
    ) -> Summary:
        """Writes the missing shards. Returns the summary of all.

        `settings` holds all that decides the records, other than the corpus.
        """
        folder = self.folder
        with folder.in_use():
            folder.require_same(settings)
            groups = partitioning.group_files(input_files)
            run_tasks(
                [functools.partial(self._deal, *group) for group in enumerate(groups)],
                "Reading the corpus",
            )
            dealt = [text_files.read_json(folder.scratch(f"dealt-{n}")) for n in range(len(groups))]
            size = sum(group["size"] for group in dealt)
            if not size:
                raise reading.no_text_error(input_files)
            digest = hashlib.sha256("".join(group["digest"] for group in dealt).encode())
            folder.begin({**settings, "corpus": digest.hexdigest()})

            finished = folder.finished_shards()
            if finished:
                console.say(f"Keeping {len(finished):,} finished of {folder.num_shards:,} shards.")
            stretches = [path for group in dealt for path in group["paths"]]
            files.write_json(folder.scratch("stretches"), stretches)
            pools = min(folder.num_shards, max(1, size // POOL_SIZE))
            missing = [index for index in range(folder.num_shards) if index not in finished]
            run_tasks(
                [functools.partial(self._write_shard, index, pools) for index in missing],
                "Writing shards",
            )
            summary = self._check_shards(input_files)
        folder.warn_of_lookalikes()
        return summary + Summary(documents=sum(group["documents"] for group in dealt))

    def _deal(self, group: int, paths: list[str]) -> None:
        prefix = self.folder.scratch(f"text-{group}")
        dealt = partitioning.deal(
            paths, group, self.encoding, self.folder.num_shards, self.seed, prefix
        )
        files.write_json(self.folder.scratch(f"dealt-{group}"), dealt)

    def _write_shard(self, index: int, pools: int) -> None:
        summary = Summary()
        scratch, path = (self.folder.scratch(f"{name}-{index}") for name in ("shuffle", "shard"))
        rng = random.Random(f"{self.seed} shuffle {index}")
        records = disk_shuffle.shuffled(self._records(index, pools, summary), rng, scratch)
        tfrecords.write(path, records, self.compress)
        self.folder.publish(index, path, summary)

    def _records(self, index: int, pools: int, summary: Summary) -> Iterator[bytes]:
        # The shards of a pool all see the same windows, and take turns with their documents.
        pool = range(index % pools, self.folder.num_shards, pools)
        share = slice(pool.index(index), None, len(pool))
        stretches = text_files.read_json(self.folder.scratch("stretches"))
        random.Random(f"{self.seed} pool {pool.start}").shuffle(stretches)
        rng = _QuickRandom(f"{self.seed} records {index}")
        tokenizer = self.maker.load_tokenizer()
        cache = WordCache(tokenizer)
        for window in _windows(partitioning.read_hands(stretches, pool)):
            documents = list(reading.tokenize(window, cache.tokenize, self.maker.split_sentences))
            yield from self.maker.make_records(documents, tokenizer.vocab, rng, summary, share)
            documents.clear()  # or two windows' tokens would be held at once

    def _check_shards(self, input_files: Sequence[str]) -> Summary:
        finished = self.folder.finished_shards()
        summaries = [finished[index] for index in range(self.folder.num_shards)]
        empty = sum(not summary.instances for summary in summaries)
        if empty == len(summaries):
            for path in self.folder.existing_shards():
                files.remove(path)
            raise reading.no_text_error(input_files)
        if empty:
            console.warn(
                f"{empty} of the {len(summaries)} shards are empty, since the corpus is so small. "
                "A lower --num_shards avoids that."
            )
        return sum(summaries, Summary())


def _windows(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """A short last window joins the one before, so that each has documents to draw from."""
    batches = reading.in_batches(passages, WINDOW_SIZE)
    window = next(batches, [])
    for batch in batches:
        if sum(passage.size for passage in batch) < WINDOW_SIZE // 2:
            window += batch
        else:
            yield window
            window = batch
    yield window
