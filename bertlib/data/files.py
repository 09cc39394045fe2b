"""Paths, outputs that appear whole or not at all, archives, and locks.

A path with a scheme (gs://...) goes through tf.io.gfile. A local path does not, which spares the
tokenizer the import of TensorFlow.
"""

import contextlib
import errno
import glob
import io
import json
import os
import re
import secrets
import shutil
import tarfile
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Self, cast

import filelock

from bertlib import console
from bertlib.errors import UserError

Path = str | os.PathLike[str]

# Hidden, so that neither OUTPUT* nor FOLDER/* matches an unfinished file.
TEMPORARY_PREFIX = ".unfinished-"
_TEMPORARY_NAME = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}\w{{8}}[.-]")
_ABANDONED_SECONDS = 24 * 3600

MAX_ARCHIVE_BYTES = 16 << 30
MAX_ARCHIVE_MEMBERS = 10_000

LOCK_NAME = ".training.lock"
HEARTBEAT_SECONDS = 10.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class MemoryFile(str):
    """Content that stands where a path would, so that data from Python takes a file's route."""

    content: bytes
    index_name: str | None = None  # of the column that was a DataFrame's index

    @classmethod
    def holding(cls, content: bytes, name: str) -> Self:
        file = cls(name)
        file.content = content
        return file


def is_remote(path: Path) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", os.fspath(path)))


def _gfile(function: str | Callable, *arguments: Any) -> Any:
    """Calls tf.io.gfile's function of this name, or a GFile's method, with local files' errors."""
    from bertlib.frameworks import tf

    try:
        return (function if callable(function) else getattr(tf.io.gfile, function))(*arguments)
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.UnimplementedError as error:
        schemes = [f"{name}://" for name in sorted(tf.io.gfile.get_registered_schemes()) if name]
        raise UserError(
            f"{error.message}. This build of TensorFlow knows only {', '.join(schemes)}. "
            "Mount the store as a folder, or copy the files to a local one."
        ) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


class _RemoteFile(io.RawIOBase):
    """A GFile as a standard stream, which gzip and the text decoders need."""

    def __init__(self, path: Path, mode: str) -> None:
        self.name = os.fspath(path)
        self._mode = mode
        self._file = _gfile("GFile", path, mode)
        if self.writable():
            self.write(b"")  # a GFile creates nothing until it is written to

    def readable(self) -> bool:
        return self._mode == "rb"

    seekable = readable

    def writable(self) -> bool:
        return not self.readable()

    def readinto(self, buffer: Any) -> int:
        data = _gfile(self._file.read, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        _gfile(self._file.write, bytes(data))
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        _gfile(self._file.seek, offset, whence)
        return _gfile(self._file.tell)

    def close(self) -> None:
        super().close()
        _gfile(self._file.close)


def _open_to_write(path: Path, mode: str) -> io.BufferedWriter:
    raw = _RemoteFile(path, mode) if is_remote(path) else io.FileIO(path, mode)
    return io.BufferedWriter(raw, 1 << 20)


def open_to_read(path: Path) -> io.BufferedReader:
    if isinstance(path, MemoryFile):
        return io.BufferedReader(io.BytesIO(path.content))
    if is_dir(path):
        raise UserError(f"{path} is a folder. Give the path of a file.")
    if not exists(path):
        raise UserError(f"{path} does not exist. Check the path.")
    if is_remote(path):
        return io.BufferedReader(_RemoteFile(path, "rb"), 1 << 20)
    return open(path, "rb")


def open_to_append(path: Path) -> io.BufferedWriter:
    remove_link(path)
    return _open_to_write(path, "ab")


def read_bytes(path: Path) -> bytes:
    with open_to_read(path) as file:
        return file.read()


def exists(path: Path) -> bool:
    is_there = _gfile("exists", path) if is_remote(path) else os.path.exists(path)
    return is_there or isinstance(path, MemoryFile)


def is_dir(path: Path) -> bool:
    return _gfile("isdir", path) if is_remote(path) else os.path.isdir(path)


def size_and_time(path: Path) -> tuple[int, int]:
    """A file's size in bytes, and when it last changed, in nanoseconds."""
    if is_remote(path):
        status = _gfile("stat", path)
        return status.length, status.mtime_nsec
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def list_dir(path: Path) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    path = path or "."
    if not is_dir(path):
        return []
    names = _gfile("listdir", path) if is_remote(path) else os.listdir(path)
    return sorted(name.rstrip("/") for name in names)


def make_dirs(path: Path) -> None:
    if exists(path) and not is_dir(path):
        raise UserError(f"{path} is a file, but a folder is needed there. Choose another path.")
    if is_remote(path):
        _gfile("makedirs", path)
    else:
        os.makedirs(path or ".", exist_ok=True)


def remove(path: Path) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            _gfile("remove", path)
        else:
            os.remove(path)


def remove_link(path: Path) -> None:
    """Clears a name that we chose inside a folder, so that writing there stays in the folder."""
    if os.path.islink(path):
        remove(path)


def publish(temporary: Path, path: Path) -> None:
    """Gives a finished file its real name, in one step."""
    if is_remote(path):
        return _gfile("rename", temporary, path, True)
    _wait_for_disk(temporary)
    os.replace(temporary, path)


def _wait_for_disk(path: Path) -> None:
    """Without this, a power cut could leave a file's new name without its content."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def temporary_name(path: Path) -> str:
    """A new hidden name beside `path`. Unlike tempfile's, it may be in an object store."""
    folder, name = os.path.split(path)
    remove_leftovers(folder)
    return os.path.join(folder, f"{TEMPORARY_PREFIX}{secrets.token_hex(4)}-{name[:48]}")


def remove_leftovers(folder: str) -> None:
    """Deletes the unfinished files and folders that a killed command left a day ago or more."""
    if is_remote(folder):  # where a listing is slow
        return
    # A folder may allow writing alone, and another process may be quicker or own the file.
    with contextlib.suppress(OSError):
        for name in filter(_TEMPORARY_NAME.match, list_dir(folder)):
            path = os.path.join(folder, name)
            if time.time() - os.path.getmtime(path) < _ABANDONED_SECONDS:
                continue
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.remove(path)


@contextlib.contextmanager
def atomic_write(path: Path, *, follow_link: bool = False) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once the block has ended well.

    A link is itself replaced. `follow_link` is for a path that the user named: the content goes
    where the link leads, and a pipe or a device, such as /dev/stdout, stays one.
    """
    if is_dir(path) and (follow_link or not os.path.islink(path)):
        raise UserError(f"{path} is a folder. Give the path of a file to write.")
    if follow_link and os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    if follow_link and os.path.islink(path):
        path = os.path.realpath(path)
    make_dirs(os.path.dirname(path))
    temporary = temporary_name(path)
    try:
        with _open_to_write(temporary, "wb") as file:
            yield file
        publish(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, temporary):
            error.filename = os.fspath(path)
        raise
    finally:
        remove(temporary)


@contextlib.contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[str]:
    """An empty local folder that takes the place of `path` only once the block has ended well.

    If a folder with files stands at `path` by then, as when another process was quicker, that one
    stays and the new one is dropped. With `replace`, the earlier one is deleted instead.
    """
    path = os.path.abspath(path)
    parent = os.path.dirname(path)
    make_dirs(parent)
    remove_leftovers(parent)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, suffix="-", dir=parent) as scratch:
        draft = os.path.join(scratch, "draft")  # since tempfile's own folder is private to its user
        earlier = os.path.join(scratch, "earlier")
        os.mkdir(draft)
        yield draft
        for folder, _, names in os.walk(draft):
            for name in names:
                _wait_for_disk(os.path.join(folder, name))
        try:
            if replace and os.path.lexists(path):
                os.rename(path, earlier)
            os.rename(draft, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        finally:
            if os.path.lexists(earlier) and not os.path.lexists(path):
                os.rename(earlier, path)


def unpack(path: str, folder: str) -> None:
    """Writes the plain files of a zip or tar archive into a local folder, and nowhere else."""

    def require_small(members: int, size: int) -> None:
        if members > MAX_ARCHIVE_MEMBERS or size > MAX_ARCHIVE_BYTES:
            raise UserError(
                f"{path} holds more than {MAX_ARCHIVE_BYTES >> 30} GiB or "
                f"{MAX_ARCHIVE_MEMBERS:,} files. Unpack it yourself, and give the folder."
            )

    with open_to_read(path) as file:
        try:
            if path.lower().endswith(".zip"):
                with zipfile.ZipFile(file) as zipped:
                    sizes = [entry.file_size for entry in zipped.infolist()]
                    require_small(len(sizes), sum(sizes))
                    zipped.extractall(folder)  # which drops ".." and a leading "/" from names
                return
            with tarfile.open(fileobj=file, mode="r|*") as tarred:
                size = 0
                for count, member in enumerate(tarred, 1):
                    size += member.size
                    require_small(count, size)
                    if member.isfile():
                        _extract(tarred, member, folder)
        except UserError:
            raise
        except Exception as error:  # each kind of compression has errors of its own
            raise UserError(
                f"{path} could not be unpacked into {folder} ({error!s:.200}). "
                "Fetch it again, or unpack it yourself and give the folder."
            ) from error


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: str) -> None:
    """tarfile's own filter came with Python 3.11.4, and Debian 12 has 3.11.2."""
    inside = os.path.join(os.path.abspath(folder), "")
    path = os.path.abspath(os.path.join(inside, member.name.lstrip("/")))
    if not path.startswith(inside):
        raise ValueError(f"{member.name} would lie outside the destination")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        shutil.copyfileobj(cast(BinaryIO, archive.extractfile(member)), file)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")


def _is_hidden(match: str, pattern: str) -> bool:
    """As in a shell, only a pattern that begins with a dot matches a name that does."""
    parts = zip(reversed(match.split("/")), reversed(pattern.split("/")), strict=False)
    return any(name.startswith(".") and not wanted.startswith(".") for name, wanted in parts)


def _matches(pattern: str) -> list[str]:
    if exists(pattern):
        matches = [pattern]
    elif is_remote(pattern):
        matches = [m for m in _gfile("glob", pattern) if not _is_hidden(m, pattern)]
    else:
        matches = glob.glob(os.path.expanduser(pattern))
    matches = [m for m in matches if not os.path.basename(m).startswith(TEMPORARY_PREFIX)]
    return sorted(match for match in matches if not is_dir(match))


def _required_matches(pattern: str, flag: str) -> list[str]:
    if matches := _matches(pattern):
        return matches
    if is_dir(pattern):
        inside = os.path.join(pattern, "*")
        raise UserError(f"--{flag}: {pattern} is a folder. For its files, give '{inside}'.")
    raise UserError(f"--{flag}: no file matches {pattern}. Check the path.")


def expand_globs(patterns: str, flag: str) -> list[str]:
    """The files that comma-separated globs match, each glob's in sorted order."""
    paths = []
    for pattern in filter(None, patterns.split(",")):
        paths += _required_matches(pattern, flag)
    if not paths:
        raise UserError(f"--{flag} is empty. Give a file, or globs with commas between them.")
    return paths


def training_files(train_file: str, eval_file: str | None, predict_file: str | None) -> list[str]:
    """The files that --train_file names, each once: one, or paths and globs between commas."""
    if exists(train_file) or not re.search(r"[,*?\[]", train_file):
        return [train_file]
    flags = {"eval_file": eval_file, "predict_file": predict_file}
    others = {os.path.realpath(path): flag for flag, path in flags.items() if path}
    paths: dict[str, str] = {}
    pieces = train_file.split(",")
    while pieces:
        # A name may have commas of its own, so the longest one that fits is taken.
        names = (",".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        name = next(filter(_matches, names), pieces[0])
        del pieces[: name.count(",") + 1]
        if not _matches(name):
            name = name.strip()
        for path in _required_matches(name, "train_file") if name else ():
            real_path = os.path.realpath(path)
            if real_path in others and not exists(os.path.expanduser(name)):
                raise UserError(
                    f"--train_file: {name} also matches the --{others[real_path]}, {path}. "
                    "Narrow the pattern, or name the training files with commas between them."
                )
            paths.setdefault(real_path, path)
    if not paths:
        raise UserError("--train_file is empty. Give a file, or several with commas between them.")
    return list(paths.values())


def described(paths: Sequence[str]) -> str:
    """One file or several, as the subject of a message."""
    return paths[0] if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1:,} more)"


def training_lock(folder: str) -> contextlib.AbstractContextManager[None]:
    """Keeps a second run from training in a folder."""
    return held(
        os.path.join(folder, LOCK_NAME),
        f"Another run is training in {folder}. Stop it, or choose another --output_dir. "
        "Evaluating the folder without --do_train is allowed.",
    )


@contextlib.contextmanager
def held(path: str, refusal: str) -> Iterator[None]:
    """Holds the lock file at `path`, or refuses with this message. A dead run's lock is free."""
    make_dirs(os.path.dirname(path))
    remove_link(path)
    with contextlib.ExitStack() as stack:
        try:
            if is_remote(path):
                raise OSError(errno.ENOSYS, "An object store has no locks.")
            # filelock's own fallback would outlive a run that died on another machine.
            stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
        except filelock.Timeout as error:
            raise UserError(refusal) from error
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            stack.enter_context(_heartbeat(path, refusal))
        remove_leftovers(os.path.dirname(path))
        yield


@contextlib.contextmanager
def _heartbeat(path: str, refusal: str) -> Iterator[None]:
    """Without a lock that the system frees, a live run shows itself by rewriting a file."""
    if exists(path) and (last_beat := read_bytes(path)):
        console.say(f"Waiting {2.5 * HEARTBEAT_SECONDS:.0f} s, to see if {path} is still in use.")
        time.sleep(2.5 * HEARTBEAT_SECONDS)
        if exists(path) and read_bytes(path) != last_beat:
            raise UserError(refusal)
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # the next beat may get through
                write_text(path, secrets.token_hex())

    write_text(path, secrets.token_hex())
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        remove(path)
