"""The ways to rank: by vectors, exactly or in FAISS's clusters, by BM25, and by a cross-encoder."""

import contextlib
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation import retrieval
from bertlib.inference.predictor import Predictor
from bertlib.settings import BaseSettings, setting
from bertlib.tasks.search import store

if TYPE_CHECKING:
    import bm25s
    import faiss

NO_LANGUAGE = "none"
RANKING_NEEDS = {
    "keyword_weight": "hybrid",
    "language": "hybrid",
    "rerank_depth": "reranker",
    "probes": "approximate",
}

_ROWS_PER_CLUSTER = 40  # to learn its centre from

# A single digit or letter is a word too, since it may be all that tells two texts apart.
_ASCII_WORD = re.compile(r"\w+")
# Korean has spaces, but its particles cling to the word. Line_Break=SA is Thai and its like.
_UNSPACED = (
    r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Bopomofo}\p{Yi}"
    r"\p{Javanese}\p{Balinese}\p{Line_Break=SA}"
)
_LETTER = r"[\p{L}\p{N}_]"
_RUN_OR_WORD = (
    rf"(?V1)((?:[{_LETTER}&&[{_UNSPACED}]]\p{{M}}*)+)|((?:[{_LETTER}--[{_UNSPACED}]]\p{{M}}*)+)"
)
# A space of no width, signs that would become letters, and the gap before a Persian ending.
_SEPARATING = r"[\u200b™℠№]|(?<=\p{Arabic})\u200c"
_IGNORED = r"[\p{Default_Ignorable_Code_Point}\u0640]"  # soft hyphens, joiners, Arabic's tatweel
# Hebrew and Arabic may write their vowels or leave them out, so a word counts in both forms.
_OPTIONAL_MARKS = dict.fromkeys([*range(0x591, 0x5C8), *range(0x64B, 0x653), 0x670])

# What a pair classifier's classes are usually called, in lower case and without punctuation.
_ALIKE = (
    "(?:is)?(?:match(?:es|ed|ing)?|relevant|related|similar|same|duplicates?|paraphrases?"
    "|equivalent|entail(?:s|ed|ment)|correct)"
)
_RELEVANT = re.compile(rf"(?:label)?1|true|yes|y|{_ALIKE}|(?P<mood>pos|positive)")
_IRRELEVANT = re.compile(
    rf"(?:label)?0|-1|false|no|n|different|contradiction|neg|negative"
    rf"|(?:no|not|non|un|ir|in|dis|mis){_ALIKE}"
)
_SCORE = "score"  # what a model's one number is called


class RankingSettings(BaseSettings):
    hybrid: bool = setting(False, "Blend the cosine with BM25's score.")
    keyword_weight: float = setting(0.5, "With --hybrid, BM25's share of the score.", most=1)
    language: str = setting("english", "With --hybrid, whose word endings to drop; or none.")
    reranker: str | None = setting(None, "A cross-encoder, to order the best documents anew.")
    relevant_label: str | None = setting(
        None, "The class of a reranking classifier that means relevant, unless its name tells."
    )
    rerank_depth: int = setting(20, "How many documents --reranker reads for each query.")
    approximate: bool = setting(False, "Search only the clusters near the query, with FAISS.")
    probes: int = setting(32, "With --approximate, how many clusters to search.", most=10**6)
    allow_unknown_text: bool = setting(
        False, "Go on though the model's vocabulary lacks most of the corpus."
    )


class Ranker:
    """Finds the best documents in one generation of an index. Each counts as its best passage."""

    def __init__(self, stored: store.Store, settings: RankingSettings) -> None:
        self.stored = stored
        self._settings = settings
        self._bm25 = Bm25(stored, settings.language) if settings.hybrid else None
        self._clusters = _cached_clusters(stored) if settings.approximate else None

    def best(
        self, queries: Sequence[str], vectors: np.ndarray, depth: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each query, the best passages of its `depth` best documents, and their scores.

        The best comes first. A hybrid search may give up to twice as many.
        """
        stored = self.stored
        if self._clusters is None:
            nearest = retrieval.exact(stored.vectors, vectors, depth, stored.documents.firsts)
        else:
            nearest = self._approximate(self._clusters, vectors, depth)
        for query, vector, rows in zip(queries, vectors, nearest, strict=True):
            passages, scores = retrieval.best_first(*self._scored(query, vector, rows, depth))
            _, places = np.unique(stored.documents.rows_of(passages), return_index=True)
            places.sort()
            yield passages[places], scores[places]

    def _approximate(
        self, clusters: "faiss.Index", vectors: np.ndarray, depth: int
    ) -> Iterator[np.ndarray]:
        """Each query's nearest rows. Where long documents crowd others out, it looks further."""
        documents = self.stored.documents
        has_long_documents = documents.passage_count > len(documents)
        wanted = min(depth, len(documents)) if has_long_documents else 0
        count = 4 * depth if has_long_documents else depth
        probes = self._settings.probes
        found = approximate(clusters, vectors, count, probes)
        for vector, passages in zip(vectors, found, strict=True):
            factor = 1
            while len(rows := np.unique(documents.rows_of(passages))) < wanted:
                factor *= 4
                (passages,) = approximate(clusters, vector[None], factor * count, factor * probes)
            yield rows

    def _scored(
        self, query: str, vector: np.ndarray, rows: np.ndarray, depth: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """All passages of these documents, with scores. A hybrid search adds BM25's best ones."""
        documents = self.stored.documents
        if self._bm25 is None:
            passages = documents.passages_of(rows)
            return passages, self.stored.vectors[passages] @ vector
        bm25_scores = self._bm25.scores(query)
        by_document = retrieval.best_of_runs(bm25_scores, documents.firsts)
        matches = retrieval.largest(by_document, depth)
        passages = documents.passages_of(np.union1d(rows, matches[by_document[matches] > 0]))
        scores = self.stored.vectors[passages] @ vector
        if len(passages):
            scores = blend(scores, bm25_scores[passages], self._settings.keyword_weight)
        return passages, scores


def renew_caches(draft: store.Draft) -> None:
    """Makes the caches that the folder has for its next generation, so that no server waits."""
    for cache in filter(None, map(store.CACHE.fullmatch, os.listdir(draft.folder))):
        with contextlib.suppress(ImportError):  # another installation made it, and can again
            if cache["language"]:
                Bm25(draft, cache["language"])
            else:
                _cached_clusters(draft)


class Bm25:
    """Scores an index's passages by their words. They are counted once, and the counts kept."""

    def __init__(self, stored: store.Store, language: str) -> None:
        import Stemmer
        from bm25s.stopwords import STOPWORDS_EN

        require_language(language)
        self._stemmer = None if language == NO_LANGUAGE else Stemmer.Stemmer(language)
        self._stopwords = frozenset(STOPWORDS_EN if language == "english" else ())
        self._documents = stored.documents
        name = store.BM25_NAME.format(language=language, generation=stored.generation)
        self._counts = stored.cached(name, self._count, _write_counts, _read_counts)

    def scores(self, query: str) -> np.ndarray:
        """Gives a score for each passage."""
        ids = self._counts.get_tokens_ids(self._terms(query, is_query=True))
        return self._counts.get_scores_from_ids(ids)

    def _count(self) -> "bm25s.BM25":
        import bm25s

        vocab = {"": 0}  # a corpus may have no word at all
        ids = [
            [vocab.setdefault(term, len(vocab)) for term in self._terms(text, is_query=False)]
            for text in self._documents.passages()
        ]
        counts = bm25s.BM25()
        counts.index(bm25s.tokenization.Tokenized(ids, vocab), show_progress=False)
        return counts

    def _terms(self, text: str, is_query: bool) -> list[str]:
        terms = [word for word in words(text, is_query) if word not in self._stopwords]
        return list(filter(None, self._stemmer.stemWords(terms))) if self._stemmer else terms


def require_language(language: str) -> None:
    import Stemmer

    if language not in (known := [*Stemmer.algorithms(), NO_LANGUAGE]):
        raise UserError(f"--language is {language!r}. Choose one of {', '.join(known)}.")


def _write_counts(counts: "bm25s.BM25", folder: str) -> None:
    with files.atomic_folder(folder) as draft:
        counts.save(draft, show_progress=False)


def _read_counts(folder: str) -> "bm25s.BM25":
    import bm25s

    return bm25s.BM25.load(folder, mmap=True, show_progress=False)


def words(text: str, is_query: bool) -> list[str]:
    """Cuts a text of any script into BM25's words, whichever Unicode form and case it has.

    A word keeps its combining marks. A script without spaces gives overlapping pairs of
    characters. A document also gives those one by one, for a query of a single character.
    """
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    import regex

    text = regex.sub(_SEPARATING, " ", text)
    text = unicodedata.normalize("NFKC", regex.sub(_IGNORED, "", text))
    text = unicodedata.normalize("NFKC", text.casefold()).replace("i\u0307", "i")  # Turkish İ
    found: list[str] = []
    for run, word in regex.findall(_RUN_OR_WORD, text):
        if word:
            found.append(word)
            if (bare := word.translate(_OPTIONAL_MARKS)) != word:
                found.append(bare)
            continue
        characters = regex.findall(r"\P{M}\p{M}*", run)
        found += [first + second for first, second in itertools.pairwise(characters)]
        if len(characters) == 1 or not is_query:
            found += characters
    return found


def blend(cosines: np.ndarray, bm25_scores: np.ndarray, weight: float) -> np.ndarray:
    """A weighted mean of the two, each scaled from 0 to 1 over these candidates."""
    first, second = ((x - x.min()) / (np.ptp(x) or 1) for x in (cosines, bm25_scores))
    return (1 - weight) * first + weight * second


def _cached_clusters(stored: store.Store) -> "faiss.Index":
    name = store.CLUSTERS_NAME.format(generation=stored.generation)
    return stored.cached(name, lambda: cluster(stored.vectors), write_clusters, read_clusters)


def cluster(matrix: np.ndarray) -> "faiss.Index":
    """FAISS's inverted file over 8-bit copies of the rows, in about √N clusters."""
    import faiss

    count = max(min(math.isqrt(len(matrix)), len(matrix) // _ROWS_PER_CLUSTER), 1)
    index: Any = faiss.index_factory(matrix.shape[1], f"IVF{count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1  # or it warns of a small corpus
    sample = np.random.RandomState(0).permutation(len(matrix))[: _ROWS_PER_CLUSTER * count]
    index.train(matrix[np.sort(sample)])
    for start in range(0, len(matrix), retrieval.BLOCK_ROWS):
        index.add(matrix[start : start + retrieval.BLOCK_ROWS])
    return index


def write_clusters(clusters: "faiss.Index", path: str) -> None:
    import faiss

    with files.atomic_write(path) as file:
        file.write(faiss.serialize_index(clusters).data)  # its own writers hide an error's cause


def read_clusters(path: str) -> "faiss.Index":
    import faiss

    return faiss.read_index(path)


def approximate(
    clusters: "faiss.Index", queries: np.ndarray, count: int, probes: int
) -> Iterator[np.ndarray]:
    """For each query, at most `count` nearest rows from its `probes` nearest clusters."""
    import faiss

    parameters = faiss.SearchParametersIVF()
    parameters.nprobe = probes
    _, found = clusters.search(queries, min(count, clusters.ntotal), params=parameters)
    return (rows[rows >= 0] for rows in found)


class Reranker:
    """A cross-encoder, with the knowledge of which of its outputs means relevant.

    That is its one score, or the class with a usual name such as `match` or `1`, or else the
    `relevant_label`. Where the model does not tell and none is given, it raises a UserError.
    """

    def __init__(self, predictor: Predictor, relevant_label: str | None = None) -> None:
        self._predictor = predictor
        (sample,) = predictor.classify([("a", "b")])
        labels = list(sample.get("probabilities", [_SCORE]))
        self._is_softmax = "label" in sample
        self._label = relevant_label or _relevant_label(predictor, labels)
        if self._label not in labels:
            raise UserError(
                f"--relevant_label is {quoted(self._label)}, but {predictor.name} has no such "
                f"class. Choose from {listed(labels)}."
            )
        self._position = labels.index(self._label)
        # Of a model whose training is unknown, a class named 1 or yes may as well mean cheerful.
        has_telling_name = len(labels) == 1 or re.fullmatch(_ALIKE, _label_key(self._label))
        self.is_guess = not (relevant_label or has_telling_name or reads_pairs(predictor))

    def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        """For each text, the model's score or the probability of the relevant class."""
        results = self._predictor.classify([(query, text) for text in texts])
        return [result.get("probabilities", result)[self._label] for result in results]

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        """From `logits` [pairs, outputs], the values whose sigmoid says how relevant a pair is."""
        own = logits[:, self._position]
        if not self._is_softmax:
            return own
        return own - np.logaddexp.reduce(np.delete(logits, self._position, axis=1), axis=1)


def _relevant_label(predictor: Predictor, labels: list[str]) -> str:
    is_for_pairs = reads_pairs(predictor)
    remedy = f"Give --relevant_label the one of {listed(labels)} that means relevant"
    if is_for_pairs is False:
        raise UserError(
            f"{predictor.name} was trained on single texts, and reranking gives it pairs. "
            f"{remedy}, or better, choose a cross-encoder."
        )
    keys = {label: _label_key(label) for label in labels}
    others = [label for label in labels if not _IRRELEVANT.fullmatch(keys[label])]
    if len(labels) == 1 and others:
        return labels[0]
    match = _RELEVANT.fullmatch(keys[others[0]]) if len(others) == 1 else None
    # A model of unknown training that says "positive" may well judge moods.
    if not match or (match["mood"] and not is_for_pairs):
        raise UserError(f"The classes of {predictor.name} do not tell how to rerank. {remedy}.")
    return others[0]


def _label_key(label: str) -> str:
    label = label.casefold().removesuffix(".0")
    return label if label == "-1" else re.sub(r"[\W_]", "", label)


def reads_pairs(predictor: Predictor) -> bool | None:
    """Whether a classifier was trained on pairs of texts. None if its folder does not tell."""
    return predictor.stored.metadata.trained_on_pairs() if predictor.stored else None
