"""Indexes a corpus with a sentence encoder, searches it, and scores the search.

python run_search.py --init_checkpoint=sentence-transformers/all-MiniLM-L6-v2 \\
    --corpus_file=notes.txt --index_dir=index
python run_search.py --index_dir=index --query="When is the rent due?"

It writes a line of JSON for each query. In Python, use the class SearchIndex.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bertlib import command, console
from bertlib.data import files, output_files, text_files
from bertlib.data.python_data import Data, as_file
from bertlib.data.table_files import FormSettings
from bertlib.errors import UserError, require_extra
from bertlib.evaluation import retrieval
from bertlib.hardware import ENGINE_KEYS, EngineSettings
from bertlib.inference import text_input
from bertlib.inference.serving import Result, require_positive
from bertlib.models import metadata
from bertlib.settings import require, require_effect, setting
from bertlib.tasks.embedding.sentence_settings import POOLINGS
from bertlib.tasks.search import documents, keywords, nearest, store
from bertlib.tasks.search.settings import RANKING_NEEDS, RankingSettings
from run_inference import Predictor

__all__ = ["SearchIndex", "Settings", "main"]

# These decide the vectors, and so are kept with the index.
_STORED = ("max_seq_length", "pooling", "dimensions", "query_prompt", "document_prompt")
_RESULT_NAMES = ("run.trec", "eval_results.txt")
_QUERIES_AT_ONCE = 512


class _IndexSettings(EngineSettings, FormSettings, RankingSettings):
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
    are the script's flags.
    """

    def __init__(
        self,
        index_dir: files.Path,
        model: files.Path | Predictor | None = None,
        corpus: Data | Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        self._folder = folder = os.path.expanduser(index_dir)
        if files.is_remote(folder):
            raise UserError(f"An index is mapped into memory, so {folder} must be a local folder.")
        manifest = store.read_manifest(folder)
        if manifest is None and (corpus is None or model is None):
            raise UserError(
                f"{folder} holds no index. To build one, give --init_checkpoint and --corpus_file."
            )
        if isinstance(model, Predictor):
            settings.setdefault("max_seq_length", model.given_length)
        self._settings = own = _following(_IndexSettings.of(settings), manifest, folder)
        if own.hybrid:
            require_extra("--hybrid", "search", "bm25s", "Stemmer")
        if own.approximate:
            require_extra("--approximate", "search", "faiss")
        rows = None
        if corpus is not None:
            path, options = as_file(corpus, "corpus"), own.table_options(own.header)
            rows = documents.read_corpus(path, options, own.text_columns, own.id_column)

        self.predictor = self._load(model or (manifest or {})["model"], own.max_seq_length)
        if manifest and manifest["fingerprint"] != self.predictor.fingerprint():
            raise UserError(
                f"{folder} was built with other weights or settings than those of "
                f"{self.predictor.name}. Give {manifest['model']} as it was, or a new --index_dir."
            )
        self._reranker = self._load(own.reranker) if own.reranker else None
        if self._reranker:
            self._reranker.require("classify")
            self._rerank("", [""])  # refuses an unfit one before the long work
        self.cut_count = 0  # documents and queries
        if rows is not None:
            manifest = manifest or self._new_manifest()
            store.build(folder, manifest, rows, functools.partial(self._embed, role="document"))
            if self.cut_count:
                console.warn(
                    f"{self.cut_count:,} documents are longer than the model reads, and only "
                    "their beginnings have a vector. Split them, or search with --hybrid."
                )
        self._store = store.Store(folder, (manifest or {})["width"])
        # What follows from the documents is named by their number, since a corpus may grow.
        if own.hybrid:
            path = os.path.join(folder, f"keywords-{own.language}-{len(self)}")
            self._keywords = keywords.Keywords(self._store.texts(), path, own.language)
        if own.approximate:
            path = os.path.join(folder, f"clusters-{len(self)}.faiss")
            self._clusters = nearest.Clusters(self._store.vectors, path)

    def _load(self, model: files.Path | Predictor, length: int | None = None) -> Predictor:
        if isinstance(model, Predictor):
            if length != model.given_length:
                raise UserError(f"The index needs a Predictor with max_seq_length={length}.")
            return model
        options = {key: getattr(self._settings, key) for key in (*ENGINE_KEYS, "batch_size")}
        predictor = Predictor(model, max_seq_length=length, **options)
        predictor.warns_of_truncation = False
        return predictor

    def _new_manifest(self) -> dict[str, Any]:
        name = self.predictor.name
        is_local = os.path.exists(name) or os.path.exists(f"{name}.index")
        return {
            "model": os.path.abspath(name) if is_local else name,
            "fingerprint": self.predictor.fingerprint(),
            "width": self._embed([""], "document").shape[1],
            "settings": {key: getattr(self._settings, key) for key in _STORED},
        }

    def __len__(self) -> int:
        return len(self._store.vectors)

    def _embed(self, texts: list[str], role: str) -> np.ndarray:
        own = self._settings
        prompt = getattr(own, f"{role}_prompt")
        name = role if prompt is None else None
        results = self.predictor.embed(texts, own.pooling, True, name, prompt, own.dimensions)
        self.cut_count += sum(result["truncated"] for result in results)
        return nearest.normalized(np.array([result["embedding"] for result in results], np.float32))

    def search(self, queries: text_input.Texts, top_k: int = 10) -> list[list[Result]]:
        """For each query, the `id`, `score` and `text` of its best documents, best first."""
        require_positive(top_k=top_k)
        return list(self._search(text_input.as_texts(queries), top_k))

    def _search(self, queries: list[str], count: int) -> Iterator[list[Result]]:
        own, matrix = self._settings, self._store.vectors
        needed = max(count, own.rerank_depth if self._reranker else 0)
        depth = max(needed, retrieval.DEPTH)  # so that a blend's scale does not follow top_k
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            texts = queries[start : start + _QUERIES_AT_ONCE]
            vectors = self._embed(texts, "query")
            found = nearest.exact(matrix, vectors, depth)
            if own.approximate:
                found = self._clusters.search(vectors, depth, own.probes)
            for query, vector, rows in zip(texts, vectors, found, strict=True):
                if own.hybrid:
                    by_words = self._keywords.scores(query)
                    matches = nearest.largest(by_words, depth)
                    rows = np.union1d(rows, matches[by_words[matches] > 0])
                scores = matrix[rows] @ vector
                if own.hybrid and len(rows):
                    scores = keywords.blend(scores, by_words[rows], own.keyword_weight)
                rows, scores = nearest.best_first(rows, scores)
                hits = self._hits(rows[:needed], scores[:needed])
                yield (self._reranked(query, hits) if self._reranker and hits else hits)[:count]

    def _hits(self, rows: np.ndarray, scores: np.ndarray) -> list[Result]:
        both = zip(self._store.documents(rows), scores.tolist(), strict=True)
        return [{"id": name, "score": score, "text": text} for (name, text), score in both]

    def _rerank(self, query: str, texts: list[str]) -> list[float]:
        assert self._reranker
        results = self._reranker.classify([(query, text) for text in texts])
        if len(results[0].get("probabilities", ())) > 2:
            raise UserError(
                f"{self._reranker.name} has more than two classes. Give a --reranker with one "
                "score, or with two classes of which the second means relevant."
            )
        return [r["score"] if "score" in r else [*r["probabilities"].values()][-1] for r in results]

    def _reranked(self, query: str, hits: list[Result]) -> list[Result]:
        """Those beyond the depth keep their order, each 1 below the last."""
        scores = self._rerank(query, [hit["text"] for hit in hits[: self._settings.rerank_depth]])
        rest = itertools.count(min(scores) - 1, -1)
        both = zip(hits, itertools.chain(scores, rest), strict=False)
        return sorted((hit | {"score": s} for hit, s in both), key=lambda hit: -hit["score"])

    def evaluate(
        self, queries: Data, qrels: Data, output_dir: files.Path | None = None
    ) -> dict[str, float]:
        """Scores the judged queries. `output_dir` gets run.trec and eval_results.txt."""
        encoding = self._settings.encoding
        texts = documents.read_queries(as_file(queries, "queries"), encoding)
        judged = documents.read_judgements(as_file(qrels, "qrels"), encoding, texts, self._store)
        found = self._search([texts[name] for name in judged], retrieval.DEPTH)
        ranking = {
            name: {hit["id"]: hit["score"] for hit in hits}
            for name, hits in zip(judged, found, strict=True)
        }
        figures = retrieval.evaluate(ranking, judged)
        if output_dir is not None:
            lines = (f"{key} = {value}\n" for key, value in sorted(figures.items()))
            contents = retrieval.trec_lines(ranking), lines
            for path, content in zip(_result_paths(output_dir), contents, strict=True):
                files.write_text(path, "".join(content))
        return figures

    def duplicates(self, threshold: float = 0.9) -> list[list[Result]]:
        """Groups of near copies. A `score` is the cosine with the first of its group."""
        matrix = self._store.vectors
        groups = nearest.near_copies(matrix, threshold)
        return [self._hits(rows, matrix[rows] @ matrix[rows[0]]) for rows in groups]


def _following(given: _IndexSettings, manifest: dict | None, folder: str) -> _IndexSettings:
    stored = manifest["settings"] if manifest else {}
    for name in sorted(given.given.intersection(stored)):
        if stored[name] != getattr(given, name):
            was = f"without --{name}" if stored[name] is None else f"with --{name}={stored[name]!r}"
            raise UserError(f"{folder} was built {was}. Leave it out, or give a new --index_dir.")
    return _IndexSettings.of(given.values() | stored)


def _result_paths(folder: files.Path) -> list[str]:
    if files.exists(os.path.join(folder, metadata.FILE_NAME)):
        raise UserError(f"{folder} holds a model and its results. Choose another --output_dir.")
    return [os.path.join(folder, name) for name in _RESULT_NAMES]


class Settings(_IndexSettings):
    init_checkpoint: str | None = setting(None, "The sentence encoder. By default the index's.")
    index_dir: str | None = setting(None, "The index's folder. Building goes on after a stop.")
    corpus_file: str | None = setting(None, "What to index: a table, JSON Lines or a text a line.")
    query: list[str] | None = setting(None, "What to search for. May be repeated.", repeats=True)
    queries_file: str | None = setting(None, "A query a line, or a table with ids and texts.")
    top_k: int = setting(10, "Documents for each query.")
    output_file: str = setting("-", "For the results, as JSON Lines; - for standard output.")
    qrels_file: str | None = setting(None, "Judgements, as BEIR or TREC has them, to score with.")
    output_dir: str | None = setting(None, "With --qrels_file, for run.trec and eval_results.txt.")
    duplicates: bool = setting(False, "Write the groups of near copies in the corpus.")
    duplicate_threshold: float = setting(0.9, "The least cosine of a near copy.", most=1)


_NEEDS = RANKING_NEEDS | {"duplicate_threshold": "duplicates", "output_dir": "qrels_file"}


def _check(settings: Settings) -> None:
    """Finds what it can before the index is built, which may take long."""
    require(settings, "index_dir", "output_file")
    asked = [name for name in ("query", "queries_file", "duplicates") if getattr(settings, name)]
    if len(asked) > 1:
        raise UserError(f"Give --{asked[0]} or --{asked[1]}, but not both.")
    if not (asked or settings.corpus_file):
        raise UserError("Give --corpus_file, --query, --queries_file or --duplicates.")
    require_effect(settings, _NEEDS)
    inputs = [settings.corpus_file, settings.queries_file, settings.qrels_file]
    for path in filter(None, inputs):
        text_files.require_input(path)
    own = (store.MANIFEST_NAME, store.DOCUMENTS_NAME, store.VECTORS_NAME)
    inputs += [os.path.join(settings.index_dir or "", name) for name in own]
    output_files.require_apart([settings.output_file], inputs, "output_file")
    if settings.qrels_file:
        if unused := settings.given & {"top_k", "output_file"}:
            raise UserError(f"--qrels_file writes the best 100 to run.trec. Drop --{min(unused)}.")
        _, folder = require(settings, "queries_file", "output_dir")
        output_files.require_apart(_result_paths(folder), inputs, "output_dir")


def _run(settings: Settings) -> None:
    _check(settings)
    queries = {str(number): text for number, text in enumerate(settings.query or (), 1)}
    if settings.queries_file:
        queries = documents.read_queries(settings.queries_file, settings.encoding)
    own = {field.name for field in _IndexSettings.declared()} & settings.given
    index = SearchIndex(
        *(settings.index_dir or "", settings.init_checkpoint, settings.corpus_file),
        **{name: getattr(settings, name) for name in own},
    )
    if settings.corpus_file:
        console.say(f"{settings.index_dir} holds {len(index):,} documents.")
    if settings.qrels_file:
        rows = [{"id": name, "text": text} for name, text in queries.items()]
        figures = index.evaluate(rows, settings.qrels_file, settings.output_dir)
        shown = ", ".join(f"{key} = {value:.4f}" for key, value in figures.items())
        console.say(f"Wrote {' and '.join(_RESULT_NAMES)} to {settings.output_dir}: {shown}")
    elif queries or settings.duplicates:
        output_files.require_apart(
            [settings.output_file], index.predictor.text_files, "output_file"
        )
        found = zip(queries, index._search(list(queries.values()), settings.top_k), strict=True)
        lines: Any = ({"id": n, "query": queries[n], "results": hits} for n, hits in found)
        if settings.duplicates:
            lines = [{"group": group} for group in index.duplicates(settings.duplicate_threshold)]
            console.say(f"Found {len(lines):,} groups of near copies.")
        with output_files.open_output(settings.output_file) as file:
            output_files.write_json_lines(file, lines, ascii_only=False)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
