"""Runs independent tasks in local processes."""

import concurrent.futures
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Sequence

from tqdm import tqdm

from bertlib import console
from bertlib.corpus import memory as corpus_size
from bertlib.errors import UserError

Task = Callable[[], None]  # can be pickled, and leaves its result in a file

_MEMORY_PER_WORKER = 1_500_000_000


def _default_count() -> int:
    """One worker a core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, corpus_size.usable_memory() // _MEMORY_PER_WORKER))


def run(tasks: Sequence[Task], description: str, num_workers: int | None) -> None:
    num_workers = min(num_workers or _default_count(), len(tasks))
    with tqdm(desc=description, total=len(tasks), disable=None, leave=False, unit="") as bar:

        def advance(done: int) -> None:
            bar.update()
            is_long_run = len(tasks) >= 50
            if bar.disable and is_long_run and done % (len(tasks) // 10) == 0:
                console.say(f"{description}: {done:,} of {len(tasks):,}")

        if num_workers > 1:
            _run_in_processes(tasks, num_workers, advance)
            return
        for done, task in enumerate(tasks, 1):
            task()
            advance(done)


def _run_in_processes(
    tasks: Sequence[Task], num_workers: int, advance: Callable[[int], None]
) -> None:
    context = multiprocessing.get_context("spawn")  # a fork of TensorFlow's threads can hang
    lifeline, parent_end = context.Pipe(duplex=False)
    pool = concurrent.futures.ProcessPoolExecutor(num_workers, context, _end_with, (lifeline,))
    try:
        futures = [pool.submit(task) for task in tasks]
        for done, future in enumerate(concurrent.futures.as_completed(futures), 1):
            future.result()
            advance(done)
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
