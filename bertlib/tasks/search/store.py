"""An index's folder: what made it, its documents in SQLite, and their vectors in one flat file."""

import contextlib
import dataclasses
import os
import pathlib
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tasks.search import documents
from bertlib.tasks.search.documents import Document

MANIFEST_NAME = "search_index.json"
DOCUMENTS_NAME = "documents.sqlite"
VECTORS_NAME = "vectors.f32"
FORMAT_VERSION = 1

_CHUNK_ROWS = 1024  # sorted by length together, and the most that a stop loses
_DERIVED = re.compile(r"keywords-[a-z_]+-\d+|clusters-\d+\.faiss")
_KEYS = {"model": str, "fingerprint": str, "width": int, "settings": dict}
_TABLE = "CREATE TABLE IF NOT EXISTS documents (row INTEGER PRIMARY KEY, id TEXT UNIQUE, text TEXT)"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What made an index. The fields are the keys of its search_index.json."""

    model: str
    fingerprint: str  # of the model's weights and sentence settings
    width: int
    settings: dict[str, Any]


def read_manifest(folder: str) -> Manifest | None:
    """The manifest in a folder, or None if it holds no index."""
    if not os.path.exists(path := os.path.join(folder, MANIFEST_NAME)):
        return None
    keys = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    version = keys.get("format_version") if isinstance(keys, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Install a newer release.")
    if not version or not all(isinstance(keys.get(key), kind) for key, kind in _KEYS.items()):
        raise UserError(f"{path} is damaged. Restore it, or build the index in a new folder.")
    return Manifest(**{key: keys[key] for key in _KEYS})


@contextlib.contextmanager
def _database_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UserError(
            f"{path} cannot be used ({error}). Check the disk's free space and the permissions, "
            "or build the index in a new folder."
        ) from error


def build(
    folder: str,
    manifest: Manifest,
    corpus: Iterable[Document],
    embed: Callable[[list[str]], np.ndarray],
) -> None:
    """Stores all documents first, so that a bad row shows early. Then adds the missing vectors."""
    path, refusal = os.path.join(folder, DOCUMENTS_NAME), f"Another run is building {folder}. Wait."
    with files.held(os.path.join(folder, ".index.lock"), refusal), _database_errors(path):
        earlier = read_manifest(folder)
        if earlier and dataclasses.replace(earlier, model=manifest.model) != manifest:
            raise UserError(f"Another run has built {folder} meanwhile. Choose a new --index_dir.")
        if not earlier and (taken := {DOCUMENTS_NAME, VECTORS_NAME} & set(os.listdir(folder))):
            raise UserError(
                f"{folder} has {min(taken)}, but no {MANIFEST_NAME}. Choose a new --index_dir."
            )
        keys = vars(manifest) | {"format_version": FORMAT_VERSION}
        files.write_json(os.path.join(folder, MANIFEST_NAME), keys)
        with contextlib.closing(sqlite3.connect(path)) as database:
            try:
                with database:  # all rows or none
                    _drop_stale_vectors(database, folder)
                    count = _add_documents(database, corpus, folder)
            except UserError:
                if not earlier:  # leaves the folder free for other settings
                    database.close()
                    for name in (DOCUMENTS_NAME, MANIFEST_NAME):
                        files.remove(os.path.join(folder, name))
                raise
            _add_vectors(database, folder, count, manifest.width, embed)


def _drop_stale_vectors(database: sqlite3.Connection, folder: str) -> None:
    """The documents may have been deleted, to make way for others."""
    database.execute(_TABLE)
    if not database.execute("SELECT 1 FROM documents").fetchone():
        files.remove(os.path.join(folder, VECTORS_NAME))
        for name in filter(_DERIVED.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


def _add_documents(database: sqlite3.Connection, corpus: Iterable[Document], folder: str) -> int:
    """A corpus may have grown at its end. Any other change is refused."""
    (stored,), count = database.execute("SELECT count(*) FROM documents").fetchone(), 0
    remedy = "Give the corpus as it was, with any new rows at its end, or a new --index_dir."
    for document in corpus:
        if count < stored:
            own = database.execute("SELECT id, text FROM documents WHERE row = ?", [count])
            if own.fetchone() != document[:2]:
                raise UserError(f"{document.place}: {folder} has another document here. {remedy}")
        else:
            try:
                database.execute("INSERT INTO documents VALUES (?, ?, ?)", (count, *document[:2]))
            except sqlite3.IntegrityError as error:
                raise documents.repeated_id(document) from error
        count += 1
    if count < stored:
        raise UserError(f"{folder} has {stored:,} documents, but the corpus {count:,}. {remedy}")
    return count


def _add_vectors(
    database: sqlite3.Connection, folder: str, count: int, width: int, embed: Callable
) -> None:
    with open(os.path.join(folder, VECTORS_NAME), "ab") as file:
        done = min(file.tell() // (4 * width), count)
        if done == count:
            return
        file.truncate(done * 4 * width)  # a kill may have left part of a vector
        console.say(f"Indexing {count - done:,} of {count:,} documents.")
        rows = database.execute("SELECT text FROM documents WHERE row >= ? ORDER BY row", [done])
        with console.progress(count - done, "documents") as bar:
            while chunk := rows.fetchmany(_CHUNK_ROWS):
                file.write(embed([text for (text,) in chunk]).astype("<f4").tobytes())
                file.flush()
                os.fsync(file.fileno())
                bar.update(len(chunk))


class Store:
    """A finished index, which is only read. Threads may share it."""

    def __init__(self, folder: str, width: int) -> None:
        self._path, vectors = (os.path.join(folder, n) for n in (DOCUMENTS_NAME, VECTORS_NAME))
        count = 0
        if os.path.exists(vectors):
            address = f"{pathlib.Path(self._path).resolve().as_uri()}?mode=ro"
            with _database_errors(self._path):
                self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
            count = self._select("coalesce(max(row) + 1, 0)")[0][0]
        if not count or os.path.getsize(vectors) < count * 4 * width:
            raise UserError(f"{folder} is not finished. Give its --corpus_file again, to go on.")
        self.vectors = np.asarray(np.memmap(vectors, "<f4", "r", shape=(count, width)))

    def _select(self, columns: str, condition: str = "1", *values: Any) -> list[Any]:
        with _database_errors(self._path):
            query = f"SELECT {columns} FROM documents WHERE {condition}"
            return self._database.execute(query, values).fetchall()

    def __contains__(self, name: object) -> bool:
        return bool(self._select("1", "id = ? AND row < ?", name, len(self.vectors)))

    def documents(self, rows: Sequence[int] | np.ndarray) -> list[tuple[str, str]]:
        """Each one's id and text."""
        return [self._select("id, text", "row = ?", int(row))[0] for row in rows]

    def texts(self) -> Iterator[str]:
        count = len(self.vectors)
        for start in range(0, count, _CHUNK_ROWS):
            end = min(start + _CHUNK_ROWS, count)
            chunk = self._select("text", "row >= ? AND row < ? ORDER BY row", start, end)
            yield from (text for (text,) in chunk)
