"""An index's folder: what made it, its documents in SQLite, and their vectors in one flat file.

No file is changed in place. An update writes a new generation of all files under names that carry
the generation, and then replaces the manifest, which makes them the index. Only then do they get
their plain names. So a reader, or a kill at any moment, finds the old index or the new one.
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
from bertlib.tasks.search.passages import TRUNCATE, Span

MANIFEST_NAME = "search_index.json"
DOCUMENTS_NAME = "documents.sqlite"
VECTORS_NAME = "vectors.f32"
FORMAT_VERSION = 2

# Only a document of several passages has rows in the second table, which format 1 lacks.
TABLES = """
CREATE TABLE documents (row INTEGER PRIMARY KEY, id TEXT UNIQUE, text TEXT);
CREATE TABLE passages (
    document INTEGER, start INTEGER, stop INTEGER, PRIMARY KEY (document, start)
) WITHOUT ROWID;
"""

BM25_NAME = "keywords-v2-{language}-{generation}"
CLUSTERS_NAME = "clusters-{generation}.faiss"
CACHE = re.compile(
    r"(?:keywords-v2-(?P<language>[a-z_]+)|(?P<clusters>clusters))"
    r"-(?P<generation>[0-9a-f]{16}|\d+)(?(clusters)\.faiss)"
)
_PENDING = re.compile(r"(?P<generation>[0-9a-f]{16})-(?:documents\.sqlite|vectors\.f32)")
_FIRST_BM25 = re.compile(r"keywords-[a-z_]+-\d+")  # of format 1, whose words were cut otherwise
_TEMPORARY = re.compile(
    re.escape(files.TEMPORARY_PREFIX) + r"[^-]+-(|search_index.*|keywords.*|clusters.*)"
)

_COMMON_KEYS = {"model": str, "width": int, "settings": dict}
_KEYS = {
    1: _COMMON_KEYS | {"fingerprint": str},
    2: _COMMON_KEYS | {"digest": str, "tokenizer": str, "similarity": str},
}
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)

Cache = TypeVar("Cache")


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
    began_in_format_1: bool = False  # then texts are still embedded as that format did it
    generation: str | None = None  # 16 random hexadecimal digits, from the last update
    fingerprint: str | None = None  # format 1 alone knows its model by this

    def embeds_like(self, other: "Manifest") -> bool:
        """Whether the two give a text the same vectors."""
        keys = ("digest", "tokenizer", "settings", "began_in_format_1")
        return all(getattr(self, key) == getattr(other, key) for key in keys)


def read_manifest(folder: str) -> Manifest | None:
    """The manifest in a folder, of any format so far, or None if the folder holds no index."""
    if not os.path.exists(path := os.path.join(folder, MANIFEST_NAME)):
        return None
    keys = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    version = keys.get("format_version") if isinstance(keys, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Install a newer release.")
    kinds = _KEYS.get(version) if isinstance(version, int) else None
    is_whole = kinds and all(isinstance(keys.get(key), kind) for key, kind in kinds.items())
    if not is_whole or not re.fullmatch("[0-9a-f]*", str(keys.get("generation", ""))):
        raise UserError(f"{path} is damaged. Restore it, or build the index in a new folder.")
    keys["settings"].setdefault("long_texts", TRUNCATE)
    if version == 1:
        keys |= {"allows_unknown_text": True, "began_in_format_1": True}
    names = {field.name for field in dataclasses.fields(Manifest)}
    return Manifest(**{key: value for key, value in keys.items() if key in names})


def write_manifest(folder: str, manifest: Manifest) -> None:
    keys = {key: value for key, value in vars(manifest).items() if value is not None}
    files.write_json(os.path.join(folder, MANIFEST_NAME), keys | {"format_version": FORMAT_VERSION})


def lock(folder: str) -> contextlib.AbstractContextManager[None]:
    """Whoever writes to the folder holds this. A second writer is refused."""
    refusal = f"Another run is building {folder}. Wait."
    return files.held(os.path.join(folder, ".index.lock"), refusal)


@contextlib.contextmanager
def database_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(
            f"{path} cannot be used ({error}). Check the disk's free space and the permissions, "
            "or build the index in a new folder."
        ) from error


class Documents:
    """The documents in a database, and their passages. A missing database has none.

    Passages are numbered in the documents' order, as the vectors are. Those of the document in a
    row have the numbers from `firsts[row]` up to `firsts[row + 1]`. Threads may share it.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        # Where it may write, SQLite rolls back what a kill left of a change to format 1.
        address = f"{pathlib.Path(path).resolve().as_uri()}?mode=rw"
        with database_errors(path):
            self._database = sqlite3.connect(
                address if os.path.exists(path) else ":memory:", uri=True, check_same_thread=False
            )
        tables = {name for (name,) in self._select("name FROM sqlite_master")}
        count = 0
        if "documents" in tables:
            ((count,),) = self._select("coalesce(max(row) + 1, 0) FROM documents")
        sizes = np.ones(count, np.int64)
        if "passages" in tables:
            for row, size in self._select("document, count(*) FROM passages GROUP BY document"):
                sizes[row] = size
        self.firsts = np.concatenate([[0], np.cumsum(sizes)])
        self.passage_count = int(self.firsts[-1])

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __contains__(self, name: object) -> bool:
        return self.text_of(str(name)) is not None

    def text_of(self, name: str) -> str | None:
        """The text of the document with this id, if there is one."""
        found = list(self._select("text FROM documents WHERE id = ?", name))
        return found[0][0] if found else None

    def at(self, row: int) -> tuple[str, str]:
        """The id and the text in this row."""
        ((name, text),) = self._select("id, text FROM documents WHERE row = ?", int(row))
        return name, text

    def items(self) -> Iterator[tuple[str, str]]:
        """Each document's id and text, in order."""
        if len(self):
            yield from self._select("id, text FROM documents ORDER BY row")

    def sample(self, size: int) -> tuple[np.ndarray, list[str]]:
        """At most so many rows, evenly spread, and their texts."""
        rows = np.arange(0, len(self), math.ceil(len(self) / size))
        return rows, [self.at(row)[1] for row in rows.tolist()]

    def spans(self, row: int, text: str) -> list[Span]:
        """Where the passages lie in the `text` of this row."""
        if self.firsts[row + 1] - self.firsts[row] == 1:
            return [(0, len(text))]
        query = "start, stop FROM passages WHERE document = ? ORDER BY start"
        return list(self._select(query, int(row)))

    def passages(self) -> Iterator[str]:
        """Each passage's text, in order."""
        for row, (_, text) in enumerate(self.items()):
            for start, stop in self.spans(row, text):
                yield text[start:stop]

    def rows_of(self, passages: np.ndarray) -> np.ndarray:
        """For each of these passages, its document's row."""
        return np.searchsorted(self.firsts, passages, side="right") - 1

    def passages_of(self, rows: Iterable[int]) -> np.ndarray:
        """The numbers of all passages of the documents in these rows."""
        runs = (range(self.firsts[row], self.firsts[row + 1]) for row in rows)
        return np.fromiter(itertools.chain.from_iterable(runs), np.int64)

    def _select(self, query: str, *values: object) -> Iterator[Any]:
        with database_errors(self._path):
            yield from self._database.execute(f"SELECT {query}", values)


def mapped(path: str, kind: np.dtype) -> np.ndarray:
    """The whole records in a file, mapped into memory. A missing file has none."""
    count = os.path.getsize(path) // kind.itemsize if os.path.exists(path) else 0
    return np.asarray(np.memmap(path, kind, "r", shape=count)) if count else np.empty(0, kind)


def pending_path(folder: str, generation: str | None, name: str) -> str:
    """Where a generation's file lies until it gets its plain `name`."""
    return os.path.join(folder, f"{generation}-{name}")


def _paths(folder: str, manifest: Manifest) -> list[str]:
    """Where the documents and the vectors of the manifest's generation lie just now."""
    paths = []
    for name in (DOCUMENTS_NAME, VECTORS_NAME):
        pending = pending_path(folder, manifest.generation, name)
        paths.append(pending if os.path.exists(pending) else os.path.join(folder, name))
    return paths


class Store:
    """One generation's `documents`, and the `vectors` of their passages. It never changes.

    `open_store` opens the one that is the index. An unfinished one lacks vectors or documents.
    """

    def __init__(self, folder: str, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        documents_path, vectors_path = _paths(folder, manifest)
        self.documents = Documents(documents_path)
        vectors = mapped(vectors_path, np.dtype(("<f4", (manifest.width,))))
        self.vectors = vectors[: self.documents.passage_count]
        self.is_finished = 0 < len(self.vectors) == self.documents.passage_count
        # Format 1 named its caches by the number of documents.
        self.generation = manifest.generation or str(len(self.documents))

    def cached(
        self,
        name: str,
        make: Callable[[], Cache],
        write: Callable[[Cache, str], None],
        read: Callable[[str], Cache],
    ) -> Cache:
        """Reads the cache with this name, or makes and writes it if it is missing or damaged.

        Where it cannot be written, it serves from memory.
        """
        path = os.path.join(self.folder, name)
        with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError):
            return read(path)
        console.say(f"Making {path}.")
        made = make()
        try:
            self._keep(made, write, path)
        except UserError:
            console.say(f"Another run is writing to {self.folder}, so {name} is not kept.")
        except OSError as error:
            if error.errno not in _NOT_WRITABLE:
                code = error.errno or errno.ENOSPC  # numpy gives no cause for a short write
                raise OSError(code, os.strerror(code), path) from error
            console.say(f"{self.folder} is read-only, so {name} is made at each start.")
        return made

    def _keep(self, cache: Cache, write: Callable[[Cache, str], None], path: str) -> None:
        with lock(self.folder):
            newest = read_manifest(self.folder)
            # After an update, the cache would bring deleted documents' words back.
            if newest and newest.generation == self.manifest.generation:
                self.tidy()
                _remove(path)
                write(cache, path)

    def tidy(self) -> None:
        """Gives this generation's files their plain names, and deletes those of all others.

        It must be the manifest's generation, and the caller must hold the lock.
        """
        # A journal left by format 1 holds old texts, and would damage the new database.
        files.remove(os.path.join(self.folder, f"{DOCUMENTS_NAME}-journal"))
        for name in (DOCUMENTS_NAME, VECTORS_NAME):
            pending = pending_path(self.folder, self.manifest.generation, name)
            if os.path.exists(pending):
                os.replace(pending, os.path.join(self.folder, name))
        for name in os.listdir(self.folder):
            path = os.path.join(self.folder, name)
            if match := CACHE.fullmatch(name) or _PENDING.fullmatch(name):
                is_outdated = match["generation"] != self.generation
            elif _FIRST_BM25.fullmatch(name):  # a user's own file may have such a name
                is_outdated = os.path.exists(os.path.join(path, "params.index.json"))
            else:
                is_outdated = bool(_TEMPORARY.fullmatch(name))
            if is_outdated:
                _remove(path)


class Draft(Store):
    """A generation that an update is still writing. That update holds the lock already."""

    def _keep(self, cache: Cache, write: Callable[[Cache, str], None], path: str) -> None:
        write(cache, path)


def open_store(folder: str) -> Store | None:
    """Opens the index as it is now, or gives None if the folder holds none.

    Where an update replaces the files meanwhile, it begins again.
    """
    while manifest := read_manifest(folder):
        paths = _paths(folder, manifest)
        try:
            stored = Store(folder, manifest)
        except (UserError, OSError, ValueError):
            if _is_still(folder, manifest, paths):
                raise
        else:
            if _is_still(folder, manifest, paths):
                return stored
    return None


def _is_still(folder: str, manifest: Manifest, paths: list[str]) -> bool:
    """Whether no update has replaced the manifest or renamed the files since these were read."""
    return _paths(folder, manifest) == paths and read_manifest(folder) == manifest


def _remove(path: str) -> None:
    """A folder is renamed first, so that what a kill leaves of it is known as a leftover."""
    if os.path.isdir(path) and not os.path.islink(path):
        folder, name = os.path.split(path)
        if not _TEMPORARY.fullmatch(name):
            doomed = files.temporary_name(os.path.join(folder, "keywords"))
            os.replace(path, doomed)
            path = doomed
        shutil.rmtree(path)
    else:
        files.remove(path)
