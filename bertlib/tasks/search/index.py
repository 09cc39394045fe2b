"""SearchIndex: keeps an index of a corpus, searches it, and scores the search."""

import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.data.python_data import Data, as_file
from bertlib.data.table import counted
from bertlib.data.table_files import FormSettings
from bertlib.errors import UserError, require_extra
from bertlib.evaluation import retrieval
from bertlib.hardware import ENGINE_KEYS, AutoEngineSettings
from bertlib.inference import text_input
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result, require_positive
from bertlib.models import metadata
from bertlib.settings import setting
from bertlib.tasks.search import documents, ranking, store, updating
from bertlib.tasks.search.encoder import DOT, Encoder, EncoderSettings
from bertlib.tokenizer.vocabulary import is_unreadable

RUN_NAME = "run.trec"
RESULTS_NAME = "eval_results.txt"

_QUERIES_AT_ONCE = 512


class IndexSettings(AutoEngineSettings, FormSettings, EncoderSettings):
    text_columns: list[str] | None = setting(
        None, "The corpus's columns to join into a text. By default usual ones: title and text."
    )
    id_column: str | None = setting(None, "By default 'id' or the like; none numbers the rows.")
    header: bool | None = setting(None, "Whether the corpus has a header, if it does not show it.")
    overwrite: bool = setting(False, "Follow the corpus though over half of the index would go.")
    batch_size: int = setting(8, "Full-length texts computed at once.")


class SearchIndex:
    """An index in a folder. Given a `corpus`, it is built first, or brought up to date.

    `model` is anything that --init_checkpoint takes, or a Predictor; by default the index's own.
    `corpus` is a path, a list of texts or of dicts, a DataFrame or a Dataset. The other settings
    are the flags of run_search.py.

    `changes` has the numbers of documents that the corpus `added`, `changed` and `removed`.
    Each call answers from the index as it is then, also after another process has updated it.
    """

    def __init__(
        self,
        index_dir: files.Path,
        model: files.Path | Predictor | None = None,
        corpus: Data | Sequence[str] | None = None,
        **settings: object,
    ) -> None:
        folder = os.path.expanduser(index_dir)
        if files.is_remote(folder):
            raise UserError(f"An index is mapped into memory, so {folder} must be a local folder.")
        manifest = store.read_manifest(folder)
        if manifest is None and (corpus is None or model is None):
            raise UserError(
                f"{folder} holds no index. To build one, give --init_checkpoint and --corpus_file."
            )
        if isinstance(model, Predictor):
            settings.setdefault("max_seq_length", model.given_length)
        self._settings = own = _with_stored(IndexSettings.of(settings), manifest, folder)
        if own.hybrid:
            require_extra("--hybrid", "search", "bm25s", "Stemmer", "regex")
            ranking.require_language(own.language)
        if own.approximate:
            require_extra("--approximate", "search", "faiss")
        rows = None
        if corpus is not None:
            options = own.table_options(own.header)
            path = as_file(corpus, "corpus")
            rows = documents.read_corpus(path, options, own.text_columns, own.id_column)

        self._folder = os.path.abspath(folder)  # the program may change its directory
        self.predictor = self._load_encoder(model, manifest)
        self._encoder = Encoder(self.predictor, own, folder, manifest)
        self.reranker = None
        if own.reranker:
            cross_encoder = Predictor(own.reranker, **self._predictor_options())
            cross_encoder.warns_of_truncation = False
            self.reranker = ranking.Reranker(cross_encoder, own.relevant_label)
        self.changes = updating.Changes()
        if rows is not None:
            self.changes = updating.update(folder, rows, self._encoder, own.overwrite)
            _report(folder, self.changes)
        stored = store.open_store(self._folder)
        if not (stored and stored.is_finished):
            raise UserError(f"{folder} is not finished. Give its --corpus_file again, to go on.")
        self._encoder.require_known_text(stored.documents, folder)
        self._ranker = ranking.Ranker(stored, own)
        self._seen_generation = stored.manifest.generation
        self._reopening = threading.Lock()

    def __len__(self) -> int:
        return len(self._current().stored.documents)

    def search(self, queries: text_input.Texts, top_k: int = 10) -> list[list[Result]]:
        """For each query, the `id`, `score` and `text` of its best documents, best first.

        Each also has the `passage` of its text that matched best, unless the index truncates.
        """
        require_positive(top_k=top_k)
        return [answer["results"] for answer in self.answers(text_input.as_texts(queries), top_k)]

    def answers(self, queries: Sequence[str], top_k: int = 10) -> Iterator[Result]:
        """For each query in turn, its `results` as `search` has them, and if it was `truncated`."""
        return self._answers(self._current(), queries, top_k)

    def evaluate(
        self, queries: Data, qrels: Data, output_dir: files.Path | None = None
    ) -> dict[str, float]:
        """Searches for the judged queries, and gives their nDCG@10, recall@100 and MRR@10.

        `queries` and `qrels` are paths or rows. `output_dir` gets run.trec and eval_results.txt.
        """
        encoding = self._settings.encoding
        texts = documents.read_queries(as_file(queries, "queries"), encoding)
        ranker = self._current()
        stored = ranker.stored.documents
        judged = documents.read_judgements(as_file(qrels, "qrels"), encoding, texts, stored)
        own_documents = {
            name
            for name, grades in judged.items()
            if retrieval.is_own_document(name, texts[name], stored.text_of(name) or "", grades)
        }
        depth = retrieval.DEPTH
        if own_documents:
            console.say(f"{len(own_documents):,} queries are documents too, and skip themselves.")
            depth += 1
        run = {}
        answers = self._answers(ranker, [texts[name] for name in judged], depth)
        for name, answer in zip(judged, answers, strict=True):
            skipped = name if name in own_documents else None
            hits = [hit for hit in answer["results"] if hit["id"] != skipped]
            run[name] = {hit["id"]: hit["score"] for hit in hits[: retrieval.DEPTH]}
        figures = retrieval.evaluate(run, judged)
        if output_dir is not None:
            run_path, results_path = result_paths(output_dir)
            files.write_text(run_path, "".join(retrieval.trec_lines(run)))
            lines = [f"{key} = {value}\n" for key, value in sorted(figures.items())]
            files.write_text(results_path, "".join(lines))
        return figures

    def duplicates(self, threshold: float = 0.9) -> list[list[Result]]:
        """Groups of near copies. A `score` is the cosine with the first of its group.

        Long documents must be near both in their first passages and in the mean of all.
        """
        stored = self._current().stored
        self._encoder.require_known_text(stored.documents, self._folder, needs_vectors=True)
        beginnings = stored.vectors
        if len(beginnings) > len(stored.documents):
            beginnings = beginnings[stored.documents.firsts[:-1]]
        if stored.manifest.similarity == DOT:
            beginnings = retrieval.normalized(beginnings)
        groups: list[np.ndarray] = []
        for rows in retrieval.near_copies(beginnings, threshold):
            for near in retrieval.near_copies(_mean_vectors(stored, rows), threshold):
                groups += self._true_copies(stored.documents, rows[near])
        return [_group(stored, rows) for rows in groups]

    def _true_copies(self, stored: store.Documents, rows: np.ndarray) -> list[np.ndarray]:
        """Texts that the model cannot read all look alike to it, so those must be equal too."""
        if self._encoder.manifest.allows_unknown_text:
            return [rows]
        texts = [stored.at(row)[1] for row in rows]
        unreadable = {text for text in set(texts) if is_unreadable(text, self.predictor.tokenizer)}
        groups: dict[str | None, list[int]] = {}
        for row, text in zip(rows, texts, strict=True):
            must_be_equal = text in unreadable or texts[0] in unreadable
            groups.setdefault(text if must_be_equal else None, []).append(row)
        return [np.array(group) for group in groups.values() if len(group) > 1]

    def _predictor_options(self) -> dict[str, Any]:
        return {key: getattr(self._settings, key) for key in (*ENGINE_KEYS, "batch_size")}

    def _load_encoder(
        self, model: files.Path | Predictor | None, manifest: store.Manifest | None
    ) -> Predictor:
        length = self._settings.max_seq_length
        if isinstance(model, Predictor):
            if length != model.given_length:
                raise UserError(f"The index needs a Predictor with max_seq_length={length}.")
            return model
        options = self._predictor_options() | {"max_seq_length": length}
        return load_encoder(model, self._folder, manifest, **options)

    def _current(self) -> ranking.Ranker:
        """The ranker of the newest generation that is whole and was made by this model."""
        with self._reopening:
            manifest = store.read_manifest(self._folder)
            if manifest and manifest.generation not in (None, self._seen_generation):
                self._reopen()
            return self._ranker

    def _reopen(self) -> None:
        stored = store.open_store(self._folder)
        if not (stored and stored.is_finished):  # as while the folder is being deleted
            return
        if stored.manifest.embeds_like(self._encoder.manifest):
            self._ranker = ranking.Ranker(stored, self._settings)
        else:
            console.warn(
                f"{self._folder} was built anew, with another model or other settings. "
                "The earlier index answers until you open it again or restart the server."
            )
        self._seen_generation = stored.manifest.generation

    def _answers(
        self, ranker: ranking.Ranker, queries: Sequence[str], top_k: int
    ) -> Iterator[Result]:
        needed = max(top_k, self._settings.rerank_depth) if self.reranker else top_k
        depth = max(needed, retrieval.DEPTH)  # so that a blend's scale does not follow top_k
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            texts = queries[start : start + _QUERIES_AT_ONCE]
            vectors, is_truncated = self._encoder.embed(texts, "query")
            if any(is_truncated) and self.predictor.warns_of_truncation:
                self.predictor.warns_of_truncation = False
                console.warn(
                    "A query is longer than the model reads. Its vector is its beginning's."
                )
            for at, (passages, scores) in enumerate(ranker.best(texts, vectors, depth)):
                hits = self._hits(ranker.stored.documents, passages[:needed], scores[:needed])
                hits = self._reranked(texts[at], hits)
                yield {"results": hits[:top_k], "truncated": is_truncated[at]}

    def _hits(
        self, stored: store.Documents, passages: np.ndarray, scores: np.ndarray
    ) -> list[Result]:
        hits = []
        for number, row, score in zip(passages, stored.rows_of(passages), scores, strict=True):
            name, text = stored.at(row)
            hit = {"id": name, "score": float(score), "text": text}
            if self._encoder.reads_passages:
                start, stop = stored.spans(row, text)[number - stored.firsts[row]]
                hit["passage"] = text[start:stop]
            hits.append(hit)
        return hits

    def _reranked(self, query: str, hits: list[Result]) -> list[Result]:
        """Hits beyond the reranker's depth keep their order, each 1 below the last."""
        if not (self.reranker and hits):
            return hits
        key = "passage" if self._encoder.reads_passages else "text"
        texts = [hit[key] for hit in hits[: self._settings.rerank_depth]]
        scores = self.reranker.scores(query, texts)
        lowest = min(scores)
        scores += [lowest - step for step in range(1, len(hits) - len(texts) + 1)]
        hits = [hit | {"score": score} for hit, score in zip(hits, scores, strict=True)]
        return sorted(hits, key=lambda hit: -hit["score"])


def _report(folder: str, changes: updating.Changes) -> None:
    console.say(
        f"Documents in {folder}: {changes.added:,} added, {changes.changed:,} changed, "
        f"{changes.removed:,} removed."
    )
    if changes.renumbered:
        console.say(
            f"Ids are the rows' numbers, so {counted(changes.renumbered, 'document')} got another. "
            "For lasting ids, give the corpus a column 'id'."
        )


def _mean_vectors(stored: store.Store, rows: np.ndarray) -> np.ndarray:
    """For the document in each row, the mean of its passages' vectors, at length 1."""
    firsts = stored.documents.firsts
    means = [stored.vectors[firsts[row] : firsts[row + 1]].mean(axis=0) for row in rows]
    return retrieval.normalized(np.array(means))


def _group(stored: store.Store, rows: np.ndarray) -> list[Result]:
    vectors = _mean_vectors(stored, rows)
    members = zip(map(stored.documents.at, rows), (vectors @ vectors[0]).tolist(), strict=True)
    return [{"id": name, "score": score, "text": text} for (name, text), score in members]


def load_encoder(
    name: files.Path | None, folder: str, manifest: store.Manifest | None, **options: Any
) -> Predictor:
    """Loads the model that is named, or else the index's. One from the hub keeps its commit."""
    if manifest is None or name not in (None, "", manifest.model):
        return Predictor(name or "", **options)
    own = manifest.hub_name or manifest.model
    try:
        return Predictor(own, **options)
    except UserError as error:
        raise UserError(
            f"{error} The index {folder} names {own} as its model. If that has moved, give its "
            "new place as --init_checkpoint."
        ) from error


def _with_stored(
    given: IndexSettings, manifest: store.Manifest | None, folder: str
) -> IndexSettings:
    stored = manifest.settings if manifest else {}
    for name in sorted(given.given.intersection(stored)):
        if stored[name] != getattr(given, name):
            was = f"without --{name}" if stored[name] is None else f"with --{name}={stored[name]!r}"
            raise UserError(f"{folder} was built {was}. Leave it out, or give a new --index_dir.")
    return IndexSettings.of(given.values() | stored)


def result_paths(folder: files.Path) -> list[str]:
    """Where the run and its scores go. A model's folder has scores of its own, and is refused."""
    if files.exists(os.path.join(folder, metadata.FILE_NAME)):
        raise UserError(f"{folder} holds a model and its results. Choose another --output_dir.")
    return [os.path.join(folder, name) for name in (RUN_NAME, RESULTS_NAME)]
