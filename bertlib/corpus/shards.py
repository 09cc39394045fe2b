"""Writes a corpus of any size as shuffled shards, in bounded memory.

A first round of tasks deals the text to the shards, in scratch files. In a second round each shard
makes its own records. The tasks run in local processes or on Apache Beam.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import heapq
import importlib
import itertools
import json
import logging
import multiprocessing.connection
import os
import random
import re
import shlex
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from bertlib import console
from bertlib.corpus import reading, records
from bertlib.corpus.reading import Document, Passage
from bertlib.corpus.records import Summary
from bertlib.data import files, text_files, tfrecords
from bertlib.errors import UserError, require_extra
from bertlib.tokenizer.interface import PLAIN, Tokenizer
from bertlib.tokenizer.stored import StoredTokenizer

Task = Callable[[], None]  # can be pickled, and leaves its result in a file
Runner = Callable[[Sequence[Task], str], None]  # takes tasks and their description

# Raise this whenever the same settings would give other shards.
FORMAT_VERSION = 1
_DECIDING_FLAGS = (
    "max_seq_length", "max_predictions_per_seq", "masked_lm_prob", "short_seq_prob", "dupe_factor",
    "do_whole_word_mask", "split_sentences", "random_seed", "num_shards", "do_lower_case",
    "gzip_output",
)  # fmt: skip

GROUP_BYTES = 256 << 20  # of consecutive files, which one worker reads
BLOCK_SIZE = 32 << 20  # of the text that is partitioned at once, into one scratch file
# A random next sentence comes from the same window of a shard's text.
WINDOW_SIZE = 4 << 20
# Shards with less text than this pool theirs, or they would have too few documents to draw from.
POOL_SIZE = 1 << 20

_MEMORY_PER_WORKER = 1_500_000_000
# Beam's own default, DirectRunner, first tries to download a program to run the pipeline with.
_LOCAL_BEAM_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def describe(flags: Mapping[str, object], tokenizer: StoredTokenizer) -> dict[str, object]:
    """All that decides the shards but for the corpus, as the manifest records it."""
    rules = "\n".join(tokenizer.tokens)
    if tokenizer.style != PLAIN:
        # Manifests of the first format know a style without that field.
        rules += repr((tokenizer.style, tokenizer.pipeline)).replace(", words=None", "", 1)
    deciding = {f"--{name}": flags[name] for name in _DECIDING_FLAGS}
    deciding["--word_splitter"] = tokenizer.word_splitter
    return deciding | {"vocabulary": hashlib.sha256(rules.encode()).hexdigest()}


class ShardFolder:
    """The files of one sharded output, in which old shards never mix with different new ones.

    Beside OUTPUT-00000-of-0000N lies a hidden manifest, .OUTPUT.json, of what they were made from.
    """

    def __init__(self, output: str, num_shards: int) -> None:
        self.output = output
        self.num_shards = num_shards
        self.pattern = f"{output}-*-of-{num_shards:05d}"
        self._folder, self._name = os.path.split(output)
        if not self._name or self._name.startswith(".") or files.is_dir(output):
            example = os.path.join(output, "train.tfrecord")
            raise UserError(
                f"--output_file={output} is a folder or a hidden name. Give the start of the "
                f"shards' names, such as {example}."
            )
        self._manifest = os.path.join(self._folder, f".{self._name}.json")
        self._tag = hashlib.sha256(os.fsencode(self._name)).hexdigest()[:12]

    def shard(self, index: int) -> str:
        return f"{self.output}-{index:05d}-of-{self.num_shards:05d}"

    def scratch(self, name: str) -> str:
        return os.path.join(self._folder, f"{files.TEMPORARY_PREFIX}{self._tag}-{name}")

    def existing_shards(self) -> list[str]:
        """The paths of this output's shards, for any number of shards."""
        names = filter(self._is_shard_name, files.list_dir(self._folder))
        return [os.path.join(self._folder, name) for name in names]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps a second run out, and leaves no scratch files behind."""
        refusal = (
            f"Another run is writing the shards of {self.output}. Wait for it, or choose another "
            "--output_file."
        )
        with files.held(os.path.join(self._folder, f".{self._name}.lock"), refusal):
            self._tidy()
            try:
                yield
            finally:
                self._tidy()

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """Refuses to go on if there are shards that these settings would not have made."""
        if not self.existing_shards():
            return
        remedy = f"Delete {self.output}-*-of-*, or choose another --output_file."
        if not files.exists(self._manifest):
            raise UserError(
                f"{self.existing_shards()[0]} exists, but not {self._manifest}, which would "
                f"tell what it was made from. {remedy}"
            )
        before = self._read_manifest()["settings"]
        changes = [
            f"{name} was {before.get(name)} and is now {value}"
            if name.startswith("--")
            else f"the {name} differs"
            for name, value in {"format": FORMAT_VERSION, **settings}.items()
            if before.get(name) != value
        ]
        if changes:
            raise UserError(
                f"The shards of {self.output} were made in another way: {'; '.join(changes)}. "
                + remedy
            )

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Starts the manifest, unless there are shards of the same settings to go on from."""
        self.require_same(settings)
        if not self.existing_shards():
            manifest = {"settings": {"format": FORMAT_VERSION, **settings}, "shards": {}}
            files.write_json(self._manifest, manifest)

    def publish(self, index: int, path: str, summary: Summary) -> None:
        """Names a finished shard. Only the launcher writes the manifest, so it gets a note."""
        note = {"bytes": files.size_and_time(path)[0], "summary": dataclasses.asdict(summary)}
        files.write_json(self.scratch(f"note-{index}"), note)
        files.publish(path, self.shard(index))

    def finished_shards(self) -> dict[int, Summary]:
        """Moves the workers' notes into the manifest. A shard of another size is not finished."""
        existing = set(self.existing_shards())
        if not existing or not files.exists(self._manifest):
            return {}
        manifest = self._read_manifest()
        notes = self._notes()
        for path in notes:
            manifest["shards"][path.rpartition("-")[2]] = text_files.read_json(path)
        if notes:
            files.write_json(self._manifest, manifest)
        return {
            int(index): Summary(**note["summary"])
            for index, note in manifest["shards"].items()
            if (path := self.shard(int(index))) in existing
            and files.size_and_time(path)[0] == note["bytes"]
        }

    def warn_of_lookalikes(self) -> None:
        for name in files.list_dir(self._folder):
            if name.startswith(self._name) and not self._is_shard_name(name):
                console.warn(
                    f"{os.path.join(self._folder, name)} is not a shard, but matches "
                    f"{self.output}*. Train on '{self.pattern}'."
                )
                return

    def _tidy(self) -> None:
        """Removes all scratch files, also those of a killed run."""
        notes = self._notes()
        for path in set(self._scratch_files()).difference(notes):
            files.remove(path)
        self.finished_shards()  # only now, in case the disk was full
        for path in notes:
            files.remove(path)

    def _scratch_files(self) -> list[str]:
        return [
            os.path.join(self._folder, name)
            for name in files.list_dir(self._folder)
            if name.startswith(files.TEMPORARY_PREFIX) and self._tag in name
        ]

    def _notes(self) -> list[str]:
        return [path for path in self._scratch_files() if path.startswith(self.scratch("note-"))]

    def _is_shard_name(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self._name)}-\d{{5,}}-of-\d{{5,}}", name))

    def _read_manifest(self) -> dict[str, Any]:
        manifest = text_files.read_json(self._manifest)
        if not isinstance(manifest, dict) or not {"settings", "shards"} <= manifest.keys():
            raise UserError(
                f"{self._manifest} is no manifest of shards. Choose another --output_file."
            )
        return manifest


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
    """The making of one output's shards. It is pickled for the workers, who load the tokenizer."""

    folder: ShardFolder
    load_tokenizer: Callable[[], Tokenizer]
    make_records: Callable[
        [list[Document], Tokenizer, random.Random, Summary, slice], Iterator[bytes]
    ]
    seed: int
    encoding: str | None
    split_sentences: bool
    compress: bool

    def run(self, inputs: list[str], settings: Mapping[str, Any], run: Runner) -> Summary:
        """Writes the missing shards. `settings` and the corpus are all that decides them."""
        folder = self.folder
        with folder.in_use():
            folder.require_same(settings)
            batches = reading.in_batches(inputs, GROUP_BYTES, records.text_bytes)
            tasks = [
                functools.partial(self._partition, n, paths) for n, paths in enumerate(batches)
            ]
            run(tasks, "Reading the corpus")
            groups = [text_files.read_json(folder.scratch(f"group-{n}")) for n in range(len(tasks))]
            if not (size := sum(group["size"] for group in groups)):
                raise reading.no_text_error(inputs)
            digest = hashlib.sha256("".join(group["hash"] for group in groups).encode())
            folder.begin({**settings, "corpus": digest.hexdigest()})

            if finished := folder.finished_shards():
                console.say(f"Keeping {len(finished):,} finished of {folder.num_shards:,} shards.")
            blocks = [path for group in groups for path in group["blocks"]]
            files.write_json(folder.scratch("blocks"), blocks)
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
                passage = block.pop()
                load, turn = loads[0]
                heapq.heapreplace(loads, (load + passage.size(), turn))
                number = group << 40 | passage.number  # each group counts its documents from 0
                line = json.dumps([number, passage.lines], ensure_ascii=False)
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
        scratch = self.folder.scratch(f"shuffle-{index}")
        path = self.folder.scratch(f"shard-{index}")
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
        tokenize_lines = reading.line_tokenizer(tokenizer)
        for window in _windows(_read_blocks(blocks, pool)):
            documents = list(reading.tokenize(window, tokenize_lines, self.split_sentences))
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


def local_runner(num_workers: int | None) -> Runner:
    """Runs tasks on this machine: by default with one worker a core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = num_workers or min(cores or 1, records.usable_memory() // _MEMORY_PER_WORKER)

    def run(tasks: Sequence[Task], description: str) -> None:
        count = min(most, len(tasks))
        results = _in_processes(tasks, count) if count > 1 else (task() for task in tasks)
        bar = tqdm(results, description, len(tasks), disable=None, leave=False, unit="")
        with contextlib.closing(results):
            for done, _ in enumerate(bar, 1):
                if bar.disable and len(tasks) >= 50 and done % (len(tasks) // 10) == 0:
                    console.say(f"{description}: {done:,} of {len(tasks):,}")

    return run


def _in_processes(tasks: Sequence[Task], num_workers: int) -> Generator[None]:
    context = multiprocessing.get_context("spawn")  # a fork of TensorFlow's threads can hang
    lifeline, parent_end = context.Pipe(duplex=False)
    pool = concurrent.futures.ProcessPoolExecutor(num_workers, context, _end_with, (lifeline,))
    try:
        for future in concurrent.futures.as_completed(map(pool.submit, tasks)):
            yield future.result()
        pool.shutdown()
    except concurrent.futures.BrokenExecutor as error:
        raise UserError(
            "A worker process was killed, perhaps for lack of memory. Finished shards are kept: "
            "run the command again, with a lower --num_workers if it happens again."
        ) from error
    finally:
        parent_end.close()
        pool.shutdown(cancel_futures=True)
        lifeline.close()


def _end_with(lifeline: multiprocessing.connection.Connection) -> None:
    """Ends this worker once the parent closes the pipe, which even `kill -9` makes it do."""

    def wait() -> None:
        try:
            lifeline.poll(None)
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=wait, daemon=True).start()


def beam_runner(options: str, num_workers: int | None) -> Runner:
    """Runs tasks on Apache Beam: on its local runner, unless `options` name another."""
    require_extra("--use_beam", "beam", "apache_beam")
    import apache_beam as beam

    logging.getLogger("apache_beam").setLevel(logging.WARNING)
    if re.search(r"--runner\W+\S*dataflow", options, re.IGNORECASE):
        try:  # Beam would find this out only on running the pipeline
            importlib.import_module("apache_beam.runners.dataflow.internal.apiclient")
        except ImportError as error:
            raise UserError(
                'Dataflow needs Beam\'s Google Cloud clients. Run: pip install "apache-beam[gcp]"'
            ) from error
    # Of two values for an option Beam takes the later, so the user's come last.
    defaults = f"--runner={_LOCAL_BEAM_RUNNER}"
    if (num_workers or 1) > 1:
        defaults += f" --direct_num_workers={num_workers} --direct_running_mode=multi_processing"

    def run(tasks: Sequence[Task], description: str) -> None:
        try:
            pipeline = beam.Pipeline(argv=shlex.split(f"{defaults} {options}"))
        except ValueError as error:
            raise UserError(f"--beam_options cannot be used: {error}") from error
        with pipeline:
            # The tasks travel inside the function, whose pickler can carry a script's classes.
            numbers = pipeline | beam.Create(range(len(tasks)), reshuffle=True)
            numbers | description >> beam.Map(lambda number: tasks[number]())

    return run
