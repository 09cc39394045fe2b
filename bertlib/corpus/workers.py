"""Runs independent tasks in local processes or on Apache Beam, within the memory."""

import concurrent.futures
import contextlib
import importlib
import logging
import multiprocessing.connection
import os
import pathlib
import re
import shlex
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Generator, Sequence

from tqdm import tqdm

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError

# Tells from the files' sizes, before any long work, whether a corpus's records fit in memory.


BYTES_PER_TOKEN = 5  # English; most other languages give more tokens
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SAMPLE_SIZE = 1 << 16


def usable_memory() -> int:
    """Bytes: the least of the machine's memory, a container's limit and `ulimit -v`."""
    if sys.platform == "win32":
        return 16 << 30  # a guess, since the standard library cannot ask
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def text_bytes(path: str) -> int:
    """A file's size. For gzip, its size unpacked, judged by how its start unpacks."""
    size, _ = files.size_and_time(path)
    if not size:  # perhaps a pipe, which must not be read twice
        return 0
    with files.open_to_read(path) as file:
        packed = file.read(_SAMPLE_SIZE)
    if packed.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):  # the reader of the text names the damage
            unpacker = zlib.decompressobj(wbits=31)
            unpacked = unpacker.decompress(packed)
            return size * len(unpacked) // (len(packed) - len(unpacker.unused_data))
    return size


def estimate_tokens(paths: Sequence[str]) -> int:
    return sum(map(text_bytes, paths)) // BYTES_PER_TOKEN


def require_room(tokens: int, documents: int, max_seq_length: int, dupe_factor: int) -> None:
    """Refuses a corpus whose tokens and serialized records cannot all be held at once."""
    instances = dupe_factor * max(1.15 * tokens / max_seq_length, documents)
    needed = 12 * tokens + instances * (5 * max_seq_length + 300)
    if needed > 0.8 * (memory := usable_memory()):
        shards = max(8, round(needed / 200e6))
        raise UserError(
            f"This corpus is too large for memory: its records would take about "
            f"{needed / 1e9:,.1f} GB with --dupe_factor={dupe_factor}, of {memory / 1e9:,.1f} GB "
            f"in all. Add --num_shards={shards}, which streams a corpus of any size."
        )


Task = Callable[[], None]  # can be pickled, and leaves its result in a file
Runner = Callable[[Sequence[Task], str], None]  # takes tasks and their description

_MEMORY_PER_WORKER = 1_500_000_000
# Beam's own default, DirectRunner, first tries to download a program to run the pipeline with.
_LOCAL_BEAM_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def local_runner(num_workers: int | None) -> Runner:
    """By default with one worker a core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = num_workers or min(cores or 1, usable_memory() // _MEMORY_PER_WORKER)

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
    try:
        import apache_beam as beam
    except ImportError as error:
        raise UserError(
            '--use_beam needs Apache Beam. In a checkout, run: pip install ".[beam]"'
        ) from error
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
