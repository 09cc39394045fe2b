"""SearchIndex: builds an index with a sentence encoder, searches it, and scores the search."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.data.python_data import Data, as_file
from bertlib.data.table_files import FormSettings
from bertlib.errors import UserError, require_extra
from bertlib.evaluation import retrieval
from bertlib.hardware import ENGINE_KEYS, EngineSettings
from bertlib.inference import text_input
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result, require_positive
from bertlib.models import metadata
from bertlib.models.sentence_settings import POOLINGS
from bertlib.settings import setting
from bertlib.tasks.search import documents, nearest, ranking, store

RUN_NAME = "run.trec"
RESULTS_NAME = "eval_results.txt"

# These decide the vectors, and so are kept with the index.
_STORED = ("max_seq_length", "pooling", "dimensions", "query_prompt", "document_prompt")
_QUERIES_AT_ONCE = 512


class IndexSettings(EngineSettings, FormSettings, ranking.RankingSettings):
    text_columns: list[str] | None = setting(
        None, "The corpus's columns to join into a text. By default usual ones: title and text."
    )
    id_column: str | None = setting(None, "By default 'id' or the like; none numbers the rows.")
    header: bool | None = setting(None, "Whether the corpus has a header, if it does not show it.")
    max_seq_length: int | None = setting(
        None, "Tokens read of a text. By default the model's own length.", least=3
    )
    pooling: str | None = setting(
        None, "Sets aside the model's own pooling and length.", choices=POOLINGS
    )
    dimensions: int | None = setting(None, "Keep only so many of each vector's first values.")
    query_prompt: str | None = setting(None, "Put before each query. By default the model's.")
    document_prompt: str | None = setting(None, "Put before each document. By default the model's.")
    batch_size: int = setting(8, "Full-length texts computed at once.")


class SearchIndex:
    """An index in a folder. Given a `corpus`, it is built first, or completed.

    `model` is anything that --init_checkpoint takes, or a Predictor; by default the index's own.
    `corpus` is a path, a list of texts or of dicts, a DataFrame or a Dataset. The other settings
    are the flags of run_search.py.
    """

    def __init__(
        self,
        index_dir: files.Path,
        model: files.Path | Predictor | None = None,
        corpus: Data | Sequence[str] | None = None,
        **settings: Any,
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
            require_extra("--hybrid", "search", "bm25s", "Stemmer")
        if own.approximate:
            require_extra("--approximate", "search", "faiss")
        rows = None
        if corpus is not None:
            options = own.table_options(own.header)
            path = as_file(corpus, "corpus")
            rows = documents.read_corpus(path, options, own.text_columns, own.id_column)

        self.predictor = self._load(model or manifest.model, own.max_seq_length)  # type: ignore
        if manifest and manifest.fingerprint != self.predictor.fingerprint():
            raise UserError(
                f"{folder} was built with other weights or settings than those of "
                f"{self.predictor.name}. Give {manifest.model} as it was, or a new --index_dir."
            )
        self.reranker = ranking.Reranker(self._load(own.reranker)) if own.reranker else None
        manifest = manifest or self._new_manifest()
        if rows is not None:
            self._build(folder, manifest, rows)
        self._store = store.Store(folder, manifest.width)
        # What follows from the documents is named by their number, since a corpus may grow.
        if own.hybrid:
            path = os.path.join(folder, f"keywords-{own.language}-{len(self)}")
            self._bm25 = ranking.Bm25(self._store.texts(), path, own.language)
        if own.approximate:
            path = os.path.join(folder, f"clusters-{len(self)}.faiss")
            self._clusters = nearest.Clusters(self._store.vectors, path)

    def __len__(self) -> int:
        return len(self._store.vectors)

    def search(self, queries: text_input.Texts, top_k: int = 10) -> list[list[Result]]:
        """For each query, the `id`, `score` and `text` of its best documents, best first."""
        require_positive(top_k=top_k)
        return [answer["results"] for answer in self.answers(text_input.as_texts(queries), top_k)]

    def answers(self, queries: Sequence[str], top_k: int = 10) -> Iterator[Result]:
        """For each query in turn, its `results` as `search` has them, and if it was `truncated`."""
        settings = self._settings
        needed = max(top_k, settings.rerank_depth) if self.reranker else top_k
        depth = max(needed, retrieval.DEPTH)  # so that a blend's scale does not follow top_k
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            texts = queries[start : start + _QUERIES_AT_ONCE]
            vectors, is_truncated = self._embed(texts, "query")
            if settings.approximate:
                candidates = self._clusters.search(vectors, depth, settings.probes)
            else:
                candidates = nearest.exact(self._store.vectors, vectors, depth)
            for at, rows in enumerate(candidates):
                rows, scores = self._ranked(texts[at], vectors[at], rows, depth)
                hits = self._reranked(texts[at], self._hits(rows[:needed], scores[:needed]))
                yield {"results": hits[:top_k], "truncated": is_truncated[at]}

    def evaluate(
        self, queries: Data, qrels: Data, output_dir: files.Path | None = None
    ) -> dict[str, float]:
        """Searches for the judged queries, and gives their nDCG@10, recall@100 and MRR@10.

        `queries` and `qrels` are paths or rows. `output_dir` gets run.trec and eval_results.txt.
        """
        encoding = self._settings.encoding
        texts = documents.read_queries(as_file(queries, "queries"), encoding)
        judged = documents.read_judgements(as_file(qrels, "qrels"), encoding, texts, self._store)
        answers = self.answers([texts[name] for name in judged], retrieval.DEPTH)
        run = {
            name: {hit["id"]: hit["score"] for hit in answer["results"]}
            for name, answer in zip(judged, answers, strict=True)
        }
        figures = retrieval.evaluate(run, judged)
        if output_dir is not None:
            run_path, results_path = result_paths(output_dir)
            files.write_text(run_path, "".join(retrieval.trec_lines(run)))
            lines = [f"{key} = {value}\n" for key, value in sorted(figures.items())]
            files.write_text(results_path, "".join(lines))
        return figures

    def duplicates(self, threshold: float = 0.9) -> list[list[Result]]:
        """Groups of near copies. A `score` is the cosine with the first of its group."""
        matrix = self._store.vectors
        groups = nearest.near_copies(matrix, threshold)
        return [self._hits(rows, matrix[rows] @ matrix[rows[0]]) for rows in groups]

    def _load(self, model: files.Path | Predictor, length: int | None = None) -> Predictor:
        if isinstance(model, Predictor):
            if length != model.given_length:
                raise UserError(f"The index needs a Predictor with max_seq_length={length}.")
            return model
        options = {key: getattr(self._settings, key) for key in (*ENGINE_KEYS, "batch_size")}
        predictor = Predictor(model, max_seq_length=length, **options)
        predictor.warns_of_truncation = False
        return predictor

    def _new_manifest(self) -> store.Manifest:
        name = self.predictor.name
        is_local = os.path.exists(name) or os.path.exists(f"{name}.index")
        vectors, _ = self._embed([""], "document")
        return store.Manifest(
            model=os.path.abspath(name) if is_local else name,
            fingerprint=self.predictor.fingerprint(),
            width=vectors.shape[1],
            settings={key: getattr(self._settings, key) for key in _STORED},
        )

    def _build(
        self, folder: str, manifest: store.Manifest, corpus: Iterator[documents.Document]
    ) -> None:
        cut_count = 0

        def embed(texts: list[str]) -> np.ndarray:
            nonlocal cut_count
            vectors, is_truncated = self._embed(texts, "document")
            cut_count += sum(is_truncated)
            return vectors

        store.build(folder, manifest, corpus, embed)
        if cut_count:
            console.warn(
                f"{cut_count:,} documents are longer than the model reads, and only "
                "their beginnings have a vector. Split them, or search with --hybrid."
            )

    def _embed(self, texts: Sequence[str], role: str) -> tuple[np.ndarray, list[bool]]:
        """Vectors of length 1 for a "query" or a "document", and which texts were truncated."""
        settings = self._settings
        prompt = settings.query_prompt if role == "query" else settings.document_prompt
        results = self.predictor.embed(
            texts,
            pooling=settings.pooling,
            normalize=True,
            prompt_name=role if prompt is None else None,
            prompt=prompt,
            dimensions=settings.dimensions,
        )
        vectors = np.array([result["embedding"] for result in results], np.float32)
        return nearest.normalized(vectors), [result["truncated"] for result in results]

    def _ranked(
        self, query: str, vector: np.ndarray, rows: np.ndarray, depth: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest `rows` and their scores, best first. A hybrid search adds BM25's best."""
        matrix = self._store.vectors
        if not self._settings.hybrid:
            return nearest.best_first(rows, matrix[rows] @ vector)
        bm25_scores = self._bm25.scores(query)
        matches = nearest.largest(bm25_scores, depth)
        rows = np.union1d(rows, matches[bm25_scores[matches] > 0])
        scores = matrix[rows] @ vector
        if len(rows):
            scores = ranking.blend(scores, bm25_scores[rows], self._settings.keyword_weight)
        return nearest.best_first(rows, scores)

    def _hits(self, rows: np.ndarray, scores: np.ndarray) -> list[Result]:
        both = zip(self._store.documents(rows), scores.tolist(), strict=True)
        return [{"id": name, "score": score, "text": text} for (name, text), score in both]

    def _reranked(self, query: str, hits: list[Result]) -> list[Result]:
        """Hits beyond the reranker's depth keep their order, each 1 below the last."""
        if not (self.reranker and hits):
            return hits
        texts = [hit["text"] for hit in hits[: self._settings.rerank_depth]]
        scores = self.reranker.scores(query, texts)
        lowest = min(scores)
        scores += [lowest - step for step in range(1, len(hits) - len(texts) + 1)]
        hits = [hit | {"score": score} for hit, score in zip(hits, scores, strict=True)]
        return sorted(hits, key=lambda hit: -hit["score"])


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
