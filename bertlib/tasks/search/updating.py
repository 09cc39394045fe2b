"""Builds an index, or brings it up to date with its corpus. No text is embedded twice."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation.retrieval import BLOCK_ROWS
from bertlib.tasks.search import ranking, store
from bertlib.tasks.search.documents import Corpus, repeated_id
from bertlib.tasks.search.encoder import Encoder
from bertlib.tasks.search.store import Documents, Manifest, Store

# The new vectors of an update that has not ended, each with the digest of its text.
PROGRESS_NAME = "new-vectors.part"

_CHUNK_PASSAGES = 1024  # sorted by length together, and the most that a stop loses
_DIGEST_BYTES = 16
_WORD_OR_CLAUSE = re.compile(r"[^\s、。\uff0c]+")  # Chinese and Japanese have commas, but no spaces

Digests = dict[str, bytes]  # of the documents' texts, by their ids and in their order


class Changes(NamedTuple):
    """How many documents an update added, changed and removed."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    renumbered: int = 0  # unchanged ones whose id is their row's number, and that have moved


def update(folder: str, corpus: Corpus, encoder: Encoder, overwrite: bool = False) -> Changes:
    """Makes the index hold this corpus, in the newest format.

    All documents are read and checked before any is embedded. Without `overwrite`, a corpus is
    refused if over half of the index's documents would go.
    """
    if os.path.exists(folder) and not os.access(folder, os.W_OK):
        _require_unchanged(folder, corpus)
        return Changes()
    with store.lock(folder):
        old = _open_own(folder, encoder.manifest)
        old.tidy()
        try:
            changes = _write_generation(old, corpus, encoder, overwrite)
        finally:  # of the two generations, the one that the manifest does not name goes
            (store.open_store(folder) or old).tidy()
        files.remove(os.path.join(folder, PROGRESS_NAME))
    return changes


def _require_unchanged(folder: str, corpus: Corpus) -> None:
    old = store.open_store(folder)
    given = ((document.id, document.text) for document in corpus)
    stored = old.documents.items() if old else []
    if any(first != second for first, second in itertools.zip_longest(stored, given)):
        raise UserError(f"{folder} is read-only, so it cannot follow {corpus.name}.")


def _open_own(folder: str, manifest: Manifest) -> Store:
    """Opens the folder's index, or an empty one. Refuses another model's, and a user's files."""
    if old := store.open_store(folder):
        if old.manifest.digest and not old.manifest.embeds_like(manifest):
            raise UserError(f"Another run has built {folder} meanwhile. Choose a new --index_dir.")
        return old
    for name in sorted(os.listdir(folder)):
        if name in (store.DOCUMENTS_NAME, store.VECTORS_NAME) or store.CACHE.fullmatch(name):
            raise UserError(
                f"{folder} has {name}, but no {store.MANIFEST_NAME}. Choose a new --index_dir."
            )
    files.remove(os.path.join(folder, PROGRESS_NAME))  # nothing tells which model made it
    return Store(folder, manifest)


def _write_generation(old: Store, corpus: Corpus, encoder: Encoder, overwrite: bool) -> Changes:
    """Writes the corpus beside the `old` index and, if the two differ, makes it the index."""
    folder = old.folder
    generation = secrets.token_hex(8)
    documents_path = store.pending_path(folder, generation, store.DOCUMENTS_NAME)
    _create_like(os.path.join(folder, store.DOCUMENTS_NAME), documents_path)
    _write_documents(documents_path, corpus)
    new = Documents(documents_path)
    before = {name: _digest(text) for name, text in old.documents.items()}
    after = {name: _digest(text) for name, text in new.items()}
    changes = _changes_by_id(before, after) if corpus.has_ids else _changes_by_text(before, after)
    going = 0 if overwrite else _count_going(old.documents, new, before, after, corpus.has_ids)
    if going > len(before) / 2:
        raise UserError(
            f"With {corpus.name}, {going:,} of the {len(before):,} documents in {folder} would go "
            "or lose their ids. Check that it is the right file, with the same --id_column and "
            "--text_columns. To update all the same, give --overwrite (in Python, overwrite=True)."
        )
    encoder.require_known_text(new, corpus.name)

    manifest = dataclasses.replace(encoder.manifest, generation=old.manifest.generation)
    if old.is_finished and list(before.items()) == list(after.items()):
        if manifest != old.manifest:  # it has format 1, or now allows unknown text
            store.write_manifest(folder, manifest)
        return changes
    if store.read_manifest(folder) is None:  # a first build that is stopped must know its model
        store.write_manifest(folder, manifest)

    if encoder.reads_passages:
        old_rows = {digest: row for row, digest in enumerate(before.values())}
        _write_passages(documents_path, new, old.documents, old_rows, encoder)
    vectors_path = store.pending_path(folder, generation, store.VECTORS_NAME)
    _create_like(os.path.join(folder, store.VECTORS_NAME), vectors_path)
    _write_vectors(vectors_path, Documents(documents_path), old, encoder)
    manifest = dataclasses.replace(manifest, generation=generation)
    ranking.renew_caches(store.Draft(folder, manifest))
    store.write_manifest(folder, manifest)
    return changes


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_DIGEST_BYTES]


def _changes_by_id(before: Digests, after: Digests) -> Changes:
    kept = before.keys() & after.keys()
    changed = sum(before[name] != after[name] for name in kept)
    return Changes(len(after) - len(kept), changed, len(before) - len(kept))


def _changes_by_text(before: Digests, after: Digests) -> Changes:
    """Matches documents by their texts, since ids that are the rows' numbers shift.

    A new text that stands where an old one has gone counts as a changed document.
    """
    lost, _ = _unmatched(before, after)
    gained, moved = _unmatched(after, before)
    changed = (lost & gained).total()
    return Changes(gained.total() - changed, changed, lost.total() - changed, moved)


def _unmatched(own: Digests, other: Digests) -> tuple[collections.Counter[bytes], int]:
    """Counts the texts that `other` lacks, by place, and those that it has under another id.

    A text's place is the digest of the last text before it that both have.
    """
    spare = collections.Counter(text for name, text in other.items() if own.get(name) != text)
    lacking: collections.Counter[bytes] = collections.Counter()
    moved = 0
    place = b""
    for name, text in own.items():
        if other.get(name) == text:
            place = text
        elif spare[text]:
            spare[text] -= 1
            moved += 1
            place = text
        else:
            lacking[place] += 1
    return lacking, moved


def _count_going(
    old: Documents, new: Documents, before: Digests, after: Digests, has_ids: bool
) -> int:
    """How many old documents lose their text, or how many lose their id if those are more.

    Another file may have the same ids, so a text that is replaced by an unlike one is lost too.
    """
    # Ids that count the rows shift when a row is inserted, but still start with the same one.
    may_shift = next(iter(before), None) == next(iter(after))
    shifted = set(after.values()) if may_shift else set()
    lost_texts = 0
    for name, digest in before.items():
        if after.get(name) == digest or digest in shifted:
            continue
        if not (has_ids and _is_edit(old.text_of(name), new.text_of(name))):
            lost_texts += 1
    return max(lost_texts, len(before.keys() - after.keys()))


def _is_edit(text: str | None, successor: str | None) -> bool:
    """Whether both texts exist and share over half of their words, by Dice's coefficient."""
    if text is None or successor is None:
        return False
    first = set(_WORD_OR_CLAUSE.findall(text.casefold()))
    second = set(_WORD_OR_CLAUSE.findall(successor.casefold()))
    return 2 * len(first & second) > (len(first) + len(second)) / 2


def _create_like(earlier: str, path: str) -> None:
    """Creates a file that no more users can read than the `earlier` one, if that exists."""
    with open(path, "xb"), contextlib.suppress(FileNotFoundError):
        shutil.copymode(earlier, path)
        os.chmod(path, os.stat(path).st_mode | 0o600)


@contextlib.contextmanager
def _writing(path: str) -> Iterator[sqlite3.Connection]:
    with store.database_errors(path), contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = OFF")  # a draft that fails is dropped whole
        yield database
        database.commit()


def _write_documents(path: str, corpus: Corpus) -> None:
    with _writing(path) as database:
        database.executescript(f"BEGIN; {store.TABLES}")
        for row, document in enumerate(corpus):
            values = (row, document.id, document.text)
            try:
                database.execute("INSERT INTO documents VALUES (?, ?, ?)", values)
            except sqlite3.IntegrityError as error:
                raise repeated_id(document) from error


def _write_passages(
    path: str, new: Documents, old: Documents, old_rows: dict[bytes, int], encoder: Encoder
) -> None:
    """Cuts the documents. A text that has a row in `old_rows`, by its digest, is cut as there."""
    values = []
    with console.progress(len(new), "documents") as bar:
        for row, (_, text) in enumerate(new.items()):
            old_row = old_rows.get(_digest(text))
            spans = encoder.cut(text) if old_row is None else old.spans(old_row, text)
            if len(spans) > 1:
                values += [(row, start, stop) for start, stop in spans]
            bar.update()
    with _writing(path) as database:
        database.executemany("INSERT INTO passages VALUES (?, ?, ?)", values)


def _write_vectors(path: str, new: Documents, old: Store, encoder: Encoder) -> None:
    """Writes each passage's vector: the old index's, a stopped update's, or else a new one."""
    width = old.manifest.width
    record = np.dtype([("vector", "<f4", (width,)), ("digest", f"V{_DIGEST_BYTES}")])
    progress_path = os.path.join(old.folder, PROGRESS_NAME)

    # A source is a row among the old vectors, with those in the file of progress below them.
    old_count = len(old.vectors)
    digests = list(map(_digest, itertools.islice(old.documents.passages(), old_count)))
    digests += store.mapped(progress_path, record)["digest"].tolist()
    source_of = {digest: source for source, digest in enumerate(digests)}
    sources = np.empty(new.passage_count, np.int64)
    is_missing = np.zeros(new.passage_count, bool)
    for number, digest in enumerate(map(_digest, new.passages())):
        if digest not in source_of:
            source_of[digest] = len(digests)
            digests.append(digest)
            is_missing[number] = True
        sources[number] = source_of[digest]
    if count := np.count_nonzero(is_missing):
        console.say(f"Embedding {count:,} of {new.passage_count:,} passages.")
        missing = itertools.compress(new.passages(), is_missing)
        _embed(missing, int(count), encoder, progress_path, record)

    embedded = store.mapped(progress_path, record)["vector"]
    with open(path, "wb") as file:
        for start in range(0, len(sources), BLOCK_ROWS):
            rows = sources[start : start + BLOCK_ROWS]
            is_old = rows < old_count
            block = np.empty((len(rows), width), "<f4")
            block[is_old] = old.vectors[rows[is_old]]
            block[~is_old] = embedded[rows[~is_old] - old_count]
            file.write(block.data)
        file.flush()
        os.fsync(file.fileno())


def _embed(texts: Iterator[str], count: int, encoder: Encoder, path: str, record: np.dtype) -> None:
    """Adds a record for each of the `count` texts to the file of progress."""
    truncated_count = 0
    with open(path, "ab") as file, console.progress(count, "passages") as bar:
        file.truncate(file.tell() - file.tell() % record.itemsize)  # a kill may have cut the last
        while chunk := list(itertools.islice(texts, _CHUNK_PASSAGES)):
            vectors, is_truncated = encoder.embed(chunk, "document")
            records = np.empty(len(chunk), record)
            records["vector"] = vectors
            records["digest"] = list(map(_digest, chunk))
            file.write(records.tobytes())
            file.flush()
            os.fsync(file.fileno())
            truncated_count += sum(is_truncated)
            bar.update(len(chunk))
    if truncated_count and not encoder.reads_passages:
        console.warn(
            f"{truncated_count:,} documents are longer than the model reads, and only their "
            "beginnings have a vector. A new index without --long_texts=truncate reads them whole."
        )
