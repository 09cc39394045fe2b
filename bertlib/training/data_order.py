"""Which examples or records make up batch s. It follows from the seed and s alone."""

import collections
import contextlib
import io
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from bertlib import console
from bertlib.data import files, text_files, tfrecords
from bertlib.data.record_features import PlacedRecord
from bertlib.errors import UserError


def generator(*seed: int) -> np.random.RandomState:
    # RandomState, unlike NumPy's newer generators, draws the same in every release.
    words = [word for number in seed for word in divmod(number % 2**64, 2**32)]
    return np.random.RandomState(words)


def permutation(count: int, *seed: int) -> np.ndarray:
    return generator(*seed).permutation(count)


def shuffled_rows(count: int, batch_size: int, seed: int, first_step: int) -> Iterator[np.ndarray]:
    """The row numbers of each batch from `first_step` on. Batches run across the epochs' ends."""
    first_epoch, skipped = divmod(first_step * batch_size, count)
    waiting = permutation(count, seed, first_epoch)[skipped:]
    for epoch in itertools.count(first_epoch + 1):
        while len(waiting) >= batch_size:
            yield waiting[:batch_size]
            waiting = waiting[batch_size:]
        waiting = np.concatenate([waiting, permutation(count, seed, epoch)])


# A shuffled, endless order over TFRecord files that can be entered at any point.
#
# Each epoch shuffles the files and takes them a group at a time. A group is cut into blocks, whose
# order is shuffled too. A window of blocks is read into memory and shuffled record by record.
# Every draw follows from the seed, so finding a position takes only each file's record count.


COUNTS_NAME = "record_counts.json"
FILES_IN_GROUP = 16
RECORDS_IN_BLOCK = 256
BLOCKS_IN_WINDOW = 512


class RecordFile(NamedTuple):
    path: str
    records: int
    is_gzip: bool


def warn_of_missing_shards(paths: Sequence[str]) -> None:
    found = collections.defaultdict(set)
    for path in paths:
        if match := re.fullmatch(r"(.*)-(\d{5,})-of-(\d{5,})(\.\w+)?", path):
            found[match[1], int(match[3])].add(int(match[2]))
    for (stem, total), numbers in found.items():
        if missing := [str(number) for number in range(total) if number not in numbers]:
            console.warn(
                f"The set of shards {stem} is incomplete: {len(missing)} of {total} are missing "
                f"({', '.join(missing[:10])}). Running create_pretraining_data.py again adds them."
            )


class RecordCounts:
    """Counts and checks each file once. The output folder keeps the counts for a resumed run."""

    def __init__(self, folder: str, settings: str) -> None:
        self._path = os.path.join(folder, COUNTS_NAME)
        self._settings = settings
        self._known: dict[str, list] = {}
        with contextlib.suppress(UserError):  # then the files are counted again
            self._known = text_files.read_json(self._path).get(settings, {})

    def count(
        self, paths: Sequence[str], check: Callable[[list[PlacedRecord]], object]
    ) -> list[RecordFile]:
        """`check` is shown the first block of each file that is not yet known."""
        for path in tqdm(paths, "Counting records", disable=None, delay=3, leave=False):
            stamp = list(files.size_and_time(path))
            if self._known.get(path, [])[:2] == stamp:
                continue
            with tfrecords.Reader(path) as reader:
                if block := _read_block(reader):
                    check(block)
                collections.deque(reader, maxlen=0)
                self._known[path] = [*stamp, reader.count, reader.is_gzip]
        return [RecordFile(path, *self._known[path][2:]) for path in paths]

    def save(self) -> None:
        files.write_json(self._path, {self._settings: self._known})


def in_file_order(paths: Sequence[str]) -> Iterator[PlacedRecord]:
    """All records, starting over at the end."""
    while True:
        total = 0
        for path in paths:
            with tfrecords.Reader(path) as reader:
                yield from ((record, path, number) for number, record in enumerate(reader))
                total += reader.count
        if not total:
            raise no_records(paths)


def no_records(paths: Sequence[str]) -> UserError:
    return UserError(
        f"{', '.join(paths[:3])}: no records. Make them with create_pretraining_data.py."
    )


def shuffled(sources: Sequence[RecordFile], seed: int, position: int) -> Iterator[PlacedRecord]:
    """The endless order, from its record number `position` on."""
    sources = [source for source in sources if source.records]
    first_epoch, skipped = divmod(position, sum(source.records for source in sources))
    for epoch in itertools.count(first_epoch):
        groups = _even_parts(permutation(len(sources), seed, epoch), FILES_IN_GROUP)
        for number, members in enumerate(groups):
            group = [sources[index] for index in members]
            size = sum(source.records for source in group)
            if skipped < size:
                yield from _shuffled_group(group, (seed, epoch, number), skipped)
            skipped = max(skipped - size, 0)


def _even_parts(values: np.ndarray, most: int) -> list[np.ndarray]:
    return np.array_split(values, -(-len(values) // most))


def _shuffled_group(
    group: list[RecordFile], seed: tuple[int, ...], skipped: int
) -> Iterator[PlacedRecord]:
    counts = [-(-source.records // RECORDS_IN_BLOCK) for source in group]
    blocks = np.array([(file, block) for file, n in enumerate(counts) for block in range(n)])
    blocks = blocks[permutation(len(blocks), *seed)]
    for file, source in enumerate(group):
        if source.is_gzip:  # which can only be read from front to back
            blocks[blocks[:, 0] == file, 1] = np.arange(counts[file])
    with contextlib.ExitStack() as stack:
        # A single window reads each file from front to back.
        copies = _local_copies(group if len(blocks) > BLOCKS_IN_WINDOW else [], stack)
        readers = [
            _BlockReader(source, stack.enter_context(tfrecords.Reader(source.path, copies.get(n))))
            for n, source in enumerate(group)
        ]
        for number, window in enumerate(_even_parts(blocks, BLOCKS_IN_WINDOW)):
            wanted = sorted(window.tolist())
            size = sum(readers[file].size_of(block) for file, block in wanted)
            if skipped < size:
                records = [r for file, block in wanted for r in readers[file].read(block)]
                for index in permutation(size, *seed, number)[skipped:].tolist():
                    yield records[index]
                del records
            skipped = max(skipped - size, 0)


def _local_copies(
    group: list[RecordFile], stack: contextlib.ExitStack
) -> dict[int, io.BufferedRandom]:
    """An object store fetches megabytes for each jump, and so a whole file for each window."""
    paths = {n: s.path for n, s in enumerate(group) if files.is_remote(s.path) and not s.is_gzip}
    size = sum(files.size_and_time(path)[0] for path in paths.values())
    if paths and 2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
        console.warn(
            f"{tempfile.gettempdir()} has too little room for a copy of {size >> 20:,} MB of "
            "records, so they are fetched many times over. Set TMPDIR to a larger disk, or write "
            "more shards, or compressed ones."
        )
        return {}
    copies = {}
    for number, path in paths.items():
        copy = copies[number] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with files.open_to_read(path) as remote:
            shutil.copyfileobj(remote, copy)
        copy.seek(0)
    return copies


def _read_block(reader: tfrecords.Reader) -> list[PlacedRecord]:
    numbered = enumerate(itertools.islice(reader, RECORDS_IN_BLOCK), reader.count)
    return [(record, reader.path, number) for number, record in numbered]


class _BlockReader:
    def __init__(self, source: RecordFile, reader: tfrecords.Reader) -> None:
        self._source = source
        self._reader = reader
        self._offsets = [0]  # of the blocks that have been reached so far

    def size_of(self, block: int) -> int:
        return min(RECORDS_IN_BLOCK, self._source.records - block * RECORDS_IN_BLOCK)

    def read(self, block: int) -> list[PlacedRecord]:
        start = min(block, len(self._offsets) - 1)
        self._reader.jump(self._offsets[start], start * RECORDS_IN_BLOCK)
        for current in range(start, block + 1):
            records = _read_block(self._reader)
            if current + 1 == len(self._offsets):
                self._offsets.append(self._reader.offset)
        if len(records) != self.size_of(block):
            raise UserError(f"{self._source.path} changed during the run. Run the command again.")
        return records
