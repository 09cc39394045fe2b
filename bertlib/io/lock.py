"""Keeps a second training run out of an output folder. A dead run's lock does not block."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator

import filelock

from bertlib.errors import UserError
from bertlib.io import files

LOCK_NAME = ".training.lock"
HEARTBEAT_SECONDS = 10.0


def _in_use(folder: str) -> UserError:
    return UserError(
        f"Another run is training in {folder}. Stop it, or choose another --output_dir. "
        "Evaluating the folder without --do_train is allowed."
    )


@contextlib.contextmanager
def training_lock(folder: str) -> Iterator[None]:
    files.make_dirs(folder)
    path = os.path.join(folder, LOCK_NAME)
    if files.is_remote(folder):
        with _heartbeat(path, folder):
            yield
        return
    lock = filelock.FileLock(path, blocking=False)  # the system frees it when its process dies
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise _in_use(folder) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _heartbeat(path: str, folder: str) -> Iterator[None]:
    """Object stores have no locks, so a live run shows itself by rewriting a file."""
    if files.exists(path):
        last_beat = files.read_bytes(path)
        time.sleep(2.5 * HEARTBEAT_SECONDS)
        if files.exists(path) and files.read_bytes(path) != last_beat:
            raise _in_use(folder)
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # the next beat may get through
                files.write_text(path, secrets.token_hex())

    files.write_text(path, secrets.token_hex())
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        files.remove(path)
