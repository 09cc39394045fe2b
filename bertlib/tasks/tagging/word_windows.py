"""Sentences as BERT's input, each word read at exactly one token, and the tags that follow."""

import bisect
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bertlib.evaluation.entities import Scheme
from bertlib.inference import batching
from bertlib.tokenizer import interface, sequences
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences

Value = TypeVar("Value")

NO_LABEL = -1

_BARRED = -1e9


class Chain:
    """Finds the best valid tags of a sentence under a CRF. N = words, C = tags."""

    def __init__(self, transitions: np.ndarray, labels: Sequence[str]) -> None:
        may_follow = Scheme(labels).may_follow
        edges = [None, *labels]  # None stands before and after a sentence
        is_valid = [[may_follow(before, after) for after in edges] for before in edges]
        penalties = np.where(is_valid, 0.0, _BARRED)
        self._steps = penalties[1:, 1:]
        self._first = penalties[0, 1:]
        self._last = penalties[1:, 0]
        self._transitions = transitions.astype(np.float64)

    def best(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Viterbi's tags [N] for `logits` [N, C], and their probabilities among valid taggings."""
        steps = self._transitions + self._steps
        scores = logits.astype(np.float64)
        scores[0] += self._first
        scores[-1] += self._last
        ahead = _paths(scores, steps, np.maximum)
        tags = [ahead[-1].argmax()]
        for paths in ahead[-2::-1]:
            tags.append((paths + steps[:, tags[-1]]).argmax())
        tags.reverse()

        # The forward-backward algorithm. Both directions count a word's own score.
        forward = _paths(scores, steps, np.logaddexp)
        backward = _paths(scores[::-1], steps.T, np.logaddexp)[::-1]
        through = (forward + backward - scores)[np.arange(len(tags)), tags]
        return np.array(tags), np.exp(through - np.logaddexp.reduce(forward[-1]))

    def loss(self, logits: np.ndarray, tags: np.ndarray) -> float:
        """-log p of these tags among all taggings, as in training."""
        own = logits[np.arange(len(tags)), tags].sum()
        own += self._transitions[tags[:-1], tags[1:]].sum()
        return np.logaddexp.reduce(_paths(logits, self._transitions, np.logaddexp)[-1]) - own


def _paths(scores: np.ndarray, steps: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """[N, C]: the scores of all paths that end in each tag at each word, combined."""
    paths = scores.astype(np.float64)
    for word in range(1, len(paths)):
        paths[word] += combine.reduce(paths[word - 1, :, None] + steps, axis=0)
    return paths


class Row(NamedTuple):
    words: np.ndarray  # those that this window answers for, numbered through all sentences
    positions: np.ndarray  # of their first pieces in the sequence


class WordWindows:
    """A row for each sentence, or several half-overlapping rows for one that is too long.

    `label_ids` has an entry for each word, end to end.
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[str]],
        tokenizer: Tokenizer,
        max_seq_length: int = 128,
        label_ids: Sequence[int] = (),
    ) -> None:
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(sentences)))
        pieces_of = dict(zip(distinct, tokenizer.encode_words(distinct), strict=True))
        self.label_ids = np.array(label_ids, np.int32)
        self.sentence_starts = [0, *itertools.accumulate(map(len, sentences))]
        self.rows: list[Row] = []
        self.long_sentences = 0
        size = max_seq_length - tokenizer.special_count()

        def id_rows() -> Iterator[interface.Row]:
            for first_word, words in zip(self.sentence_starts, sentences, strict=False):
                ids = [piece for word in words for piece in pieces_of[word]]
                firsts = [0, *itertools.accumulate(len(pieces_of[word]) for word in words)]
                self.long_sentences += len(ids) > size
                for window in sequences.slide(len(ids), size, max(size // 2, 1)):
                    low = bisect.bisect_left(firsts, window.start)  # the words that begin in it
                    high = bisect.bisect_left(firsts, window.end)
                    places = np.array(firsts[low:high], int) - window.start
                    owned = np.flatnonzero(window.owns[places])
                    if len(owned):  # not so in the middle of a very long word
                        self.rows.append(Row(first_word + low + owned, places[owned] + 1))
                        yield tokenizer.frame(ids[window.start : window.end], [], max_seq_length)

        self.sequences = Sequences(id_rows(), max_seq_length)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def word_count(self) -> int:
        return self.sentence_starts[-1]

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        label_ids = np.full((len(rows), self.sequences.max_length), NO_LABEL, np.int32)
        for index, number in enumerate(rows):
            row = self.rows[number]
            label_ids[index, row.positions] = self.label_ids[row.words]
        return self.sequences.batch(rows) | {"label_ids": label_ids}

    def summary(self) -> str:
        """Tells one file from another, in the record of a run."""
        checksum = zlib.crc32(self.label_ids.tobytes(), self.sequences.checksum())
        return f"{self.word_count} words in {len(self)} windows (checksum {checksum:08x})"

    def by_sentence(self, values: Sequence[Value]) -> list[Sequence[Value]]:
        """Cuts a value for each word into those of each sentence."""
        return [values[start:end] for start, end in itertools.pairwise(self.sentence_starts)]


class Tagging(NamedTuple):
    """Each [words], through all sentences."""

    label_ids: np.ndarray
    probabilities: np.ndarray  # of those labels
    losses: np.ndarray  # against the given labels; NaN where there is none


def probe(forward: batching.Model, tokenizer: Tokenizer) -> batching.Arrays:
    """The outputs for one word, which show the number of tags and any CRF's transitions."""
    row = WordWindows([["a"]], tokenizer, 3).sequences
    return forward(row.batch([0], int(row.lengths[0])))


def tag_words(
    forward: batching.Model, sentences: WordWindows, chain: Chain | None = None
) -> Tagging:
    """The likeliest label of each word, or with a CRF, of all. `forward` gives `logits`."""
    count = sentences.word_count
    kept: dict[int, np.ndarray] = {}  # for the CRF, each word's log probabilities
    result = Tagging(np.zeros(count, int), np.zeros(count), np.full(count, np.nan))
    for number, outputs in batching.token_outputs(forward, sentences.sequences):
        words, positions = sentences.rows[number]
        log_probabilities = sequences.log_softmax(outputs["logits"][positions])
        if chain:
            kept.update(zip(words.tolist(), log_probabilities, strict=True))
            continue
        result.label_ids[words] = log_probabilities.argmax(axis=1)
        result.probabilities[words] = np.exp(log_probabilities.max(axis=1))
        if len(sentences.label_ids):
            wanted = sentences.label_ids[words]
            losses = -log_probabilities[np.arange(len(words)), wanted]
            result.losses[words] = np.where(wanted == NO_LABEL, np.nan, losses)
    if chain:
        for words in filter(len, np.split(np.arange(count), sentences.sentence_starts)):
            logits = np.array([kept.pop(word) for word in words.tolist()])
            result.label_ids[words], result.probabilities[words] = chain.best(logits)
            if len(sentences.label_ids) and NO_LABEL not in (wanted := sentences.label_ids[words]):
                result.losses[words] = chain.loss(logits, wanted) / len(words)
    return result
