"""An index's folder: what made it, its documents in SQLite, and their vectors in one flat file.

The manifest says how many documents the index has, and is replaced last. Readers ignore the rows
and vectors beyond that number. The database is never changed in place. So after a kill at any
moment, an index answers as before the command or as after it.
"""

import contextlib
import dataclasses
import errno
import itertools
import math
import os
import pathlib
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tasks.search import documents
from bertlib.tasks.search.documents import Document

MANIFEST_NAME = "search_index.json"
DOCUMENTS_NAME = "documents.sqlite"
VECTORS_NAME = "vectors.f32"
FORMAT_VERSION = 2

# What follows from the documents is named by their number, since a corpus may grow.
BM25_NAME = "keywords-v2-{language}-{count}"
CLUSTERS_NAME = "clusters-{count}.faiss"
_DERIVED = re.compile(r"(?:keywords-v2-[a-z_]+|clusters)-(\d+)(?:\.faiss)?")
_FIRST_BM25 = re.compile(r"keywords-[a-z_]+-\d+")  # of format 1, whose words were cut otherwise
_DRAFT = re.compile(
    re.escape(files.TEMPORARY_PREFIX) + r"[^-]+-(|documents.*|search_index.*|keywords.*|clusters.*)"
)

_CHUNK_ROWS = 1024  # sorted by length together, and the most that a stop loses
_TABLE = "CREATE TABLE IF NOT EXISTS documents (row INTEGER PRIMARY KEY, id TEXT UNIQUE, text TEXT)"
_COMMON_KEYS = {"model": str, "width": int, "settings": dict}
_KEYS = {
    1: _COMMON_KEYS | {"fingerprint": str},
    2: _COMMON_KEYS | {"digest": str, "tokenizer": str, "count": int, "similarity": str},
}
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)

Derived = TypeVar("Derived")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What made an index. The fields are the keys of its search_index.json."""

    model: str
    width: int
    settings: dict[str, Any]
    hub_name: str | None = None  # NAME@COMMIT, for a model from the hub
    digest: str | None = None  # of all the model's files
    tokenizer: str | None = None  # a digest of the one in use, which a flag may have replaced
    similarity: str = "cosine"
    allows_unknown_text: bool = False
    began_in_format_1: bool = False  # whose way to read the model's settings made its vectors
    count: int | None = 0  # of the finished documents; format 1 does not say
    fingerprint: str | None = None  # format 1 alone knows its model by this


def read_manifest(folder: str) -> Manifest | None:
    """The manifest in a folder, of any format so far, or None if the folder holds no index."""
    if not os.path.exists(path := os.path.join(folder, MANIFEST_NAME)):
        return None
    keys = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    version = keys.get("format_version") if isinstance(keys, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Install a newer release.")
    kinds = _KEYS.get(version) if isinstance(version, int) else None
    if not kinds or not all(isinstance(keys.get(key), kind) for key, kind in kinds.items()):
        raise UserError(f"{path} is damaged. Restore it, or build the index in a new folder.")
    if version == 1:
        keys |= {"count": None, "allows_unknown_text": True, "began_in_format_1": True}
    names = {field.name for field in dataclasses.fields(Manifest)}
    return Manifest(**{key: value for key, value in keys.items() if key in names})


def _write_manifest(folder: str, manifest: Manifest, count: int) -> None:
    keys = {key: value for key, value in vars(manifest).items() if value is not None}
    keys |= {"count": count, "format_version": FORMAT_VERSION}
    files.write_json(os.path.join(folder, MANIFEST_NAME), keys)


class Documents:
    """The first `count` rows of a database, or all of them. Threads may share it."""

    def __init__(self, path: str, count: int | None = None) -> None:
        self._path = path
        # Where it may write, SQLite rolls back what a kill left of a change to format 1.
        address = f"{pathlib.Path(path).resolve().as_uri()}?mode=rw"
        with _database_errors(path):
            self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
        stored = self._select("coalesce(max(row) + 1, 0)")[0][0]
        self._count = stored if count is None else min(count, stored)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, name: object) -> bool:
        return self.text_of(str(name)) is not None

    def text_of(self, name: str) -> str | None:
        """The text of the document with this id, if there is one."""
        found = self._select("text", "id = ? AND row < ?", name, self._count)
        return found[0][0] if found else None

    def at(self, rows: Iterable[int]) -> list[tuple[str, str]]:
        """The id and the text in each of these rows."""
        return [self._select("id, text", "row = ?", int(row))[0] for row in rows]

    def texts(self, first: int = 0) -> Iterator[list[str]]:
        """The texts from a row on, a chunk at a time."""
        for start in range(first, self._count, _CHUNK_ROWS):
            end = min(start + _CHUNK_ROWS, self._count)
            chunk = self._select("text", "row >= ? AND row < ? ORDER BY row", start, end)
            yield [text for (text,) in chunk]

    def sample(self, size: int) -> tuple[np.ndarray, list[str]]:
        """At most so many rows, evenly spread, and their texts."""
        rows = np.arange(0, self._count, math.ceil(self._count / size))
        return rows, [text for _, text in self.at(rows)]

    def close(self) -> None:
        self._database.close()

    def _select(self, columns: str, condition: str = "1", *values: object) -> list[Any]:
        with _database_errors(self._path):
            query = f"SELECT {columns} FROM documents WHERE {condition}"
            return self._database.execute(query, values).fetchall()


@contextlib.contextmanager
def _database_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(
            f"{path} cannot be used ({error}). Check the disk's free space and the permissions, "
            "or build the index in a new folder."
        ) from error


class Store:
    """The `documents` and `vectors` of a finished index, as they were when it was opened."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        manifest = read_manifest(folder)
        count = finished_count(folder, manifest)
        if not (manifest and count):
            raise UserError(f"{folder} is not finished. Give its --corpus_file again, to go on.")
        self.documents = Documents(os.path.join(folder, DOCUMENTS_NAME), count)
        path = os.path.join(folder, VECTORS_NAME)
        self.vectors = np.asarray(np.memmap(path, "<f4", "r", shape=(count, manifest.width)))

    def derived(
        self,
        name: str,
        make: Callable[[], Derived],
        write: Callable[[Derived, str], None],
        read: Callable[[str], Derived],
    ) -> Derived:
        """Reads what follows from the documents, or makes it and keeps it under this name.

        One that is damaged is made again. Where it cannot be kept, it serves from memory.
        """
        path = os.path.join(self._folder, name)
        with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError):
            return read(path)
        console.say(f"Making {path}.")
        made = make()
        try:
            with _lock(self._folder):
                _remove(path)
                _remove_outdated(self._folder, len(self.documents))
                write(made, path)
        except UserError:
            console.say(f"Another run is writing to {self._folder}, so {name} is not kept.")
        except OSError as error:
            if error.errno not in _NOT_WRITABLE:
                code = error.errno or errno.ENOSPC  # numpy gives no cause for a short write
                raise OSError(code, os.strerror(code), path) from error
            console.say(f"{self._folder} is read-only, so {name} is made at each start.")
        return made


def _stored_count(folder: str) -> int:
    if not os.path.exists(path := os.path.join(folder, DOCUMENTS_NAME)):
        return 0
    with contextlib.closing(Documents(path)) as stored:
        return len(stored)


def _vector_count(folder: str, width: int) -> int:
    path = os.path.join(folder, VECTORS_NAME)
    return os.path.getsize(path) // (4 * width) if os.path.exists(path) else 0


def finished_count(folder: str, manifest: Manifest | None) -> int:
    """How many documents can be searched: as many as the manifest says, or none."""
    if manifest is None:
        return 0
    stored = _stored_count(folder)
    count = stored if manifest.count is None else manifest.count
    return count if count <= min(stored, _vector_count(folder, manifest.width)) else 0


def _lock(folder: str) -> contextlib.AbstractContextManager[None]:
    refusal = f"Another run is building {folder}. Wait."
    return files.held(os.path.join(folder, ".index.lock"), refusal)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        files.remove(path)


def _remove_outdated(folder: str, count: float) -> None:
    """Deletes killed commands' drafts, and what was derived from fewer documents or in format 1.

    It needs the lock.
    """
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if derived := _DERIVED.fullmatch(name):
            is_outdated = int(derived[1]) < count
        elif _FIRST_BM25.fullmatch(name):  # a user's own file may have such a name
            is_outdated = os.path.exists(os.path.join(path, "params.index.json"))
        else:
            is_outdated = bool(_DRAFT.fullmatch(name))
        if is_outdated:
            _remove(path)


def build(
    folder: str,
    manifest: Manifest,
    corpus: Iterable[Document],
    embed: Callable[[list[str]], np.ndarray],
    check: Callable[[Documents], None] = lambda _: None,
) -> None:
    """Makes the index hold this corpus, which may have grown at its end, in the newest format.

    All documents are read first, so that a bad row shows early, and `check` may refuse them.
    Then `embed` gives the vectors that are missing.
    """
    is_read_only = os.path.exists(folder) and not os.access(folder, os.W_OK)
    with contextlib.nullcontext() if is_read_only else _lock(folder):
        finished = finished_count(folder, _require_own_folder(folder, manifest))
        count, added = _compare(folder, corpus, finished)
        if is_read_only:
            if added or count != finished:
                raise UserError(f"{folder} is read-only, so no documents can be added to it.")
            return
        _remove_outdated(folder, finished or math.inf)
        if added:
            with _draft(folder, count, added) as draft:
                with contextlib.closing(Documents(draft)) as drafted:
                    check(drafted)
                    _write_manifest(folder, manifest, finished)
                    _truncate_vectors(folder, count, manifest.width)
                    count = len(drafted)
                files.publish(draft, os.path.join(folder, DOCUMENTS_NAME))
        _add_vectors(folder, count, manifest.width, embed)
        _write_manifest(folder, manifest, count)
        _remove_outdated(folder, count)


def _require_own_folder(folder: str, manifest: Manifest) -> Manifest | None:
    """Gives the manifest that is there by now. Another model's, or foreign files, are refused."""
    earlier = read_manifest(folder)
    if earlier is None:
        if taken := {DOCUMENTS_NAME, VECTORS_NAME}.intersection(os.listdir(folder)):
            raise UserError(
                f"{folder} has {min(taken)}, but no {MANIFEST_NAME}. Choose a new --index_dir."
            )
    elif earlier.digest and any(
        getattr(earlier, key) != getattr(manifest, key)
        for key in ("digest", "tokenizer", "settings")
    ):
        raise UserError(f"Another run has built {folder} meanwhile. Choose a new --index_dir.")
    return earlier


def _compare(
    folder: str, corpus: Iterable[Document], finished: int
) -> tuple[int, Iterator[Document] | None]:
    """How many stored documents the corpus begins with, and the rest of it, if there is any.

    Only the rows of an unfinished addition may give way to others.
    """
    remedy = "Give the corpus as it was, with any new rows at its end, or a new --index_dir."
    stored_count = _stored_count(folder)
    fixed = finished or stored_count
    count = 0
    rest = iter(corpus)
    with contextlib.ExitStack() as stack:
        if stored_count:
            stored = Documents(os.path.join(folder, DOCUMENTS_NAME))
            stack.callback(stored.close)
        for document in rest:
            if count < stored_count and stored.at([count]) == [(document.id, document.text)]:
                count += 1
            elif count < fixed:
                raise UserError(f"{document.place}: {folder} has another document here. {remedy}")
            else:
                return count, itertools.chain([document], rest)
    if count < fixed:
        raise UserError(f"{folder} has {fixed:,} documents, but the corpus {count:,}. {remedy}")
    return count, None


@contextlib.contextmanager
def _draft(folder: str, kept: int, added: Iterable[Document]) -> Iterator[str]:
    """The path of a new database, with the first `kept` stored documents and then the `added`."""
    path = os.path.join(folder, DOCUMENTS_NAME)
    draft = files.temporary_name(path)
    try:
        if kept:
            shutil.copy(path, draft)
        else:
            files.remove(f"{path}-journal")  # of a deleted database, which would damage this one
        with _database_errors(path), contextlib.closing(sqlite3.connect(draft)) as database:
            database.execute("PRAGMA journal_mode = OFF")  # a draft that fails is dropped whole
            database.execute(_TABLE)
            database.execute("DELETE FROM documents WHERE row >= ?", [kept])
            for row, document in enumerate(added, kept):
                values = (row, document.id, document.text)
                try:
                    database.execute("INSERT INTO documents VALUES (?, ?, ?)", values)
                except sqlite3.IntegrityError as error:
                    raise documents.repeated_id(document) from error
            database.commit()
        yield draft
    finally:
        files.remove(draft)


def _truncate_vectors(folder: str, count: int, width: int) -> int:
    """Keeps at most so many, and no part of a vector that a kill has left. Gives their number."""
    count = min(count, _vector_count(folder, width))
    with open(os.path.join(folder, VECTORS_NAME), "ab") as file:
        file.truncate(count * 4 * width)
        os.fsync(file.fileno())
    return count


def _add_vectors(
    folder: str, count: int, width: int, embed: Callable[[list[str]], np.ndarray]
) -> None:
    if _vector_count(folder, width) >= count:
        return
    done = _truncate_vectors(folder, count, width)
    console.say(f"Indexing {count - done:,} of {count:,} documents.")
    with (
        contextlib.closing(Documents(os.path.join(folder, DOCUMENTS_NAME), count)) as stored,
        open(os.path.join(folder, VECTORS_NAME), "ab") as file,
        console.progress(count - done, "documents") as bar,
    ):
        for texts in stored.texts(done):
            file.write(embed(texts).astype("<f4").tobytes())
            file.flush()
            os.fsync(file.fileno())
            bar.update(len(texts))
