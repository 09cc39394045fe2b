"""SearchIndex: builds an index with a sentence encoder, searches it, and scores the search."""

import dataclasses
import hashlib
import json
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
from bertlib.hardware import ENGINE_KEYS, AutoEngineSettings
from bertlib.inference import text_input
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result, require_positive
from bertlib.models import metadata, sentence_settings
from bertlib.models.sentence_settings import POOLINGS
from bertlib.settings import setting
from bertlib.tasks.search import documents, ranking, store
from bertlib.tokenizer.vocabulary import is_unreadable, require_known_text

RUN_NAME = "run.trec"
RESULTS_NAME = "eval_results.txt"

# These decide the vectors, and so are kept with the index.
_STORED = ("max_seq_length", "pooling", "dimensions", "query_prompt", "document_prompt")
_QUERIES_AT_ONCE = 512
_SAMPLED_DOCUMENTS = 300
_COSINE = "cosine"
_DOT = "dot"


class IndexSettings(AutoEngineSettings, FormSettings, ranking.RankingSettings):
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
            require_extra("--hybrid", "search", "bm25s", "Stemmer", "regex")
            ranking.require_language(own.language)
        if own.approximate:
            require_extra("--approximate", "search", "faiss")
        rows = None
        if corpus is not None:
            options = own.table_options(own.header)
            corpus_name = as_file(corpus, "corpus")
            rows = documents.read_corpus(corpus_name, options, own.text_columns, own.id_column)

        self._folder = folder
        self.predictor = self._load_encoder(model, manifest)
        self._embedder = self.predictor.handler("embed")
        if manifest and manifest.began_in_format_1:
            self._embedder = self._embedder.for_first_format()
        self._manifest = self._migrated(manifest) if manifest else self._new_manifest()
        self.reranker = None
        if own.reranker:
            cross_encoder = Predictor(own.reranker, **self._predictor_options())
            cross_encoder.warns_of_truncation = False
            self.reranker = ranking.Reranker(cross_encoder, own.relevant_label)
        if rows is not None:
            self._build(rows, corpus_name)
        self._store = stored = store.Store(folder)
        self._require_known_text(stored.documents, folder)
        if own.hybrid:
            self._bm25 = ranking.Bm25(stored, own.language)
        if own.approximate:
            self._clusters = stored.derived(
                store.CLUSTERS_NAME.format(count=len(self)),
                lambda: ranking.cluster(stored.vectors),
                ranking.write_clusters,
                ranking.read_clusters,
            )

    def __len__(self) -> int:
        return len(self._store.documents)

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
            if any(is_truncated) and self.predictor.warns_of_truncation:
                self.predictor.warns_of_truncation = False
                console.warn(
                    "A query is longer than the model reads. Its vector is its beginning's."
                )
            if settings.approximate:
                candidates = ranking.approximate(self._clusters, vectors, depth, settings.probes)
            else:
                candidates = retrieval.exact(self._store.vectors, vectors, depth)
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
        stored = self._store.documents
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
        answers = self.answers([texts[name] for name in judged], depth)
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
        """Groups of near copies. A `score` is the cosine with the first of its group."""
        self._require_known_text(self._store.documents, self._folder, needs_vectors=True)
        matrix = self._store.vectors
        if self._manifest.similarity == _DOT:
            matrix = retrieval.normalized(matrix)
        groups: list[np.ndarray] = []
        for rows in retrieval.near_copies(matrix, threshold):
            groups += [rows] if self._manifest.allows_unknown_text else self._true_copies(rows)
        return [self._hits(rows, matrix[rows] @ matrix[rows[0]]) for rows in groups]

    def _true_copies(self, rows: np.ndarray) -> list[np.ndarray]:
        """Texts that the model cannot read all look alike to it, so those must be equal too."""
        texts = [text for _, text in self._store.documents.at(rows)]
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

    def _new_manifest(self) -> store.Manifest:
        name = self.predictor.name
        is_local = os.path.exists(name) or os.path.exists(f"{name}.index")
        (sample,) = self._embeddings([""], "document", normalize=False)
        return store.Manifest(
            model=os.path.abspath(name) if is_local else name,
            width=len(sample["embedding"]),
            settings={key: getattr(self._settings, key) for key in _STORED},
            similarity=self._similarity(),
            allows_unknown_text=self._settings.allow_unknown_text,
            **_identity(self.predictor, self._settings.pooling),
        )

    def _migrated(self, manifest: store.Manifest) -> store.Manifest:
        """The stored manifest in the newest format. A model that did not make it is refused."""
        identity = _identity(self.predictor, self._settings.pooling)
        if manifest.fingerprint and self._made_first_format(manifest):
            manifest = dataclasses.replace(manifest, fingerprint=None, **identity)
        if manifest.tokenizer not in (None, identity["tokenizer"]):
            difference = "another tokenizer than that"
        elif manifest.digest != identity["digest"]:
            difference = "other weights or settings than those"
        else:
            allows = manifest.allows_unknown_text or self._settings.allow_unknown_text
            return dataclasses.replace(manifest, allows_unknown_text=allows)
        raise UserError(
            f"{self._folder} was built with {difference} of {self.predictor.name}. "
            f"Give {manifest.hub_name or manifest.model} as it was, or a new --index_dir."
        )

    def _made_first_format(self, manifest: store.Manifest) -> bool:
        """Whether the model made this index of format 1.

        Its fingerprint missed the tokenizer, and the weights of a SavedModel or a keras-hub task.
        So some stored vectors are compared too, with room for another precision.
        """
        if manifest.fingerprint != self.predictor.fingerprint():
            return False
        if not store.finished_count(self._folder, manifest):
            return True
        stored = store.Store(self._folder)
        rows, texts = stored.documents.sample(8)
        vectors = [result["embedding"] for result in self._embeddings(texts, "document", True)]
        return bool(np.median(np.sum(stored.vectors[rows] * vectors, axis=1)) > 0.95)

    def _similarity(self) -> str:
        """Among vectors of length 1, the dot product and Euclid's distance rank as the cosine."""
        if self._settings.pooling:
            return _COSINE
        own = self._embedder.settings
        if own.normalize and own.similarity in (_DOT, "euclidean"):
            return _COSINE
        if own.similarity not in (_COSINE, _DOT):
            raise UserError(
                f"The similarity_fn_name of {self.predictor.name} is {own.similarity}, but an "
                "index ranks by the cosine or the dot product. Give --pooling to use the cosine."
            )
        return own.similarity

    def _require_known_text(
        self, stored: store.Documents, source: str, needs_vectors: bool = False
    ) -> None:
        """A search by keywords alone does not depend on what the model can read."""
        settings = self._settings
        needs_vectors |= not (settings.hybrid and settings.keyword_weight == 1)
        if needs_vectors and not self._manifest.allows_unknown_text:
            _, texts = stored.sample(_SAMPLED_DOCUMENTS)
            require_known_text(texts, self.predictor.tokenizer, source)

    def _build(self, corpus: Iterator[documents.Document], corpus_name: str) -> None:
        cut_count = 0

        def embed(texts: list[str]) -> np.ndarray:
            nonlocal cut_count
            vectors, is_truncated = self._embed(texts, "document")
            cut_count += sum(is_truncated)
            return vectors

        def check(stored: store.Documents) -> None:
            self._require_known_text(stored, corpus_name)

        store.build(self._folder, self._manifest, corpus, embed, check)
        if cut_count:
            console.warn(
                f"{cut_count:,} documents are longer than the model reads, and only "
                "their beginnings have a vector. Split them, or search with --hybrid."
            )

    def _embed(self, texts: Sequence[str], role: str) -> tuple[np.ndarray, list[bool]]:
        """The vectors of a "query" or a "document", and which texts were truncated."""
        is_cosine = self._manifest.similarity == _COSINE
        results = self._embeddings(texts, role, normalize=is_cosine)
        vectors = np.array([result["embedding"] for result in results], np.float32)
        if is_cosine:
            vectors = retrieval.normalized(vectors)  # a model may cut its vectors afterwards
        return vectors, [result["truncated"] for result in results]

    def _embeddings(self, texts: Sequence[str], role: str, normalize: bool) -> list[Result]:
        settings = self._settings
        prompt = settings.query_prompt if role == "query" else settings.document_prompt
        self.predictor.handler("embed")  # which refuses to run TensorFlow after a fork
        return self._embedder(
            texts,
            pooling=settings.pooling,
            normalize=normalize,
            prompt_name=role if prompt is None else None,
            prompt=prompt,
            dimensions=settings.dimensions,
            role=role,
        )

    def _ranked(
        self, query: str, vector: np.ndarray, rows: np.ndarray, depth: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest `rows` and their scores, best first. A hybrid search adds BM25's best."""
        matrix = self._store.vectors
        if not self._settings.hybrid:
            return retrieval.best_first(rows, matrix[rows] @ vector)
        bm25_scores = self._bm25.scores(query)
        matches = retrieval.largest(bm25_scores, depth)
        rows = np.union1d(rows, matches[bm25_scores[matches] > 0])
        scores = matrix[rows] @ vector
        if len(rows):
            scores = ranking.blend(scores, bm25_scores[rows], self._settings.keyword_weight)
        return retrieval.best_first(rows, scores)

    def _hits(self, rows: np.ndarray, scores: np.ndarray) -> list[Result]:
        both = zip(self._store.documents.at(rows), scores.tolist(), strict=True)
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


def _identity(predictor: Predictor, pooling: str | None) -> dict[str, Any]:
    """The keys of a manifest by which it knows its model. A `pooling` sets dense modules aside."""
    digest = predictor.digest()
    if predictor.stored and not pooling:
        digest += sentence_settings.dense_digest(predictor.stored)
    tokenizer = predictor.tokenizer
    vocabulary = json.dumps([sorted(tokenizer.vocab.items()), bool(tokenizer.do_lower_case)])
    return {
        "digest": digest,
        "tokenizer": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "hub_name": predictor.stored.hub_name if predictor.stored else None,
    }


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
