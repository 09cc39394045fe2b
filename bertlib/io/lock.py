"""Keeps a second run away from an output. A dead run's lock does not block."""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Iterator

import filelock

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import files

LOCK_NAME = ".training.lock"
HEARTBEAT_SECONDS = 10.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


def training_lock(folder: str) -> contextlib.AbstractContextManager[None]:
    return held(
        os.path.join(folder, LOCK_NAME),
        f"Another run is training in {folder}. Stop it, or choose another --output_dir. "
        "Evaluating the folder without --do_train is allowed.",
    )


@contextlib.contextmanager
def held(path: str, refusal: str) -> Iterator[None]:
    """Holds the lock file at `path`, or refuses with this message."""
    files.make_dirs(os.path.dirname(path))
    files.remove_link(path)
    with contextlib.ExitStack() as stack:
        try:
            if files.is_remote(path):
                raise OSError(errno.ENOSYS, "An object store has no locks.")
            # filelock's own fallback would outlive a run that died on another machine.
            stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
        except filelock.Timeout as error:
            raise UserError(refusal) from error
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            stack.enter_context(_heartbeat(path, refusal))
        files.remove_leftovers(os.path.dirname(path))
        yield


@contextlib.contextmanager
def _heartbeat(path: str, refusal: str) -> Iterator[None]:
    """Without a lock that the system frees, a live run shows itself by rewriting a file."""
    if files.exists(path) and (last_beat := files.read_bytes(path)):
        console.say(f"Waiting {2.5 * HEARTBEAT_SECONDS:.0f} s, to see if {path} is still in use.")
        time.sleep(2.5 * HEARTBEAT_SECONDS)
        if files.exists(path) and files.read_bytes(path) != last_beat:
            raise UserError(refusal)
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
