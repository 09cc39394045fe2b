"""Why a text got its answer: how much weaker the answer is without each of its words.

This is occlusion. It takes only forward passes, and so it works on every engine. A word's tokens
are taken out of the rows that the model has read, after the text was cut. No unread word moves up
in their place, and of a text in windows, only the windows with that word run again.
"""

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL
from bertlib.inference import batching
from bertlib.inference.text_input import Result
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.tasks.classification.long_texts import EncodedTexts
from bertlib.tokenizer.interface import Row, Tokenizer
from bertlib.tokenizer.sequences import Pair, Sequences

MOST_CHARACTERS = 1_000_000  # of a text or a pair
# What a round of passes may cost. It is enough for each word of a row of 512 tokens.
ROUND_TOKENS = 512 * 512

_NO_WORD = -1
# Thai, Lao, Tibetan, Burmese, Khmer, kana and ideographs.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)
_WORD = re.compile(r"a[am]*('a[am]*)*|.m*")  # in the letters of `_kind`

Encode = Callable[[Iterable[Pair], Tokenizer], EncodedTexts]


class Word(NamedTuple):
    part: int  # 0 in a single text or a pair's first, and 1 in its second
    start: int
    end: int


class Effort(NamedTuple):
    """How many tokens the model may read for an explanation."""

    round_tokens: int  # in each of at most two rounds
    step_tokens: int | None = None  # between two pauses; None for a whole round


class Explainer:
    """Weighs the words of texts. `encode` cuts a text as the classifier does."""

    def __init__(
        self,
        forward: batching.Model,
        tokenizer: Tokenizer,
        encode: Encode,
        settings: SentenceSettings,
        problem_type: str,
    ) -> None:
        self._forward = forward
        self._tokenizer = tokenizer
        self._encode = encode
        self._settings = settings
        self._problem_type = problem_type

    def __call__(self, pair: Pair, outputs: dict[str, int]) -> list[Result]:
        """Each word with its weight, for each of these labels. They come with their positions.

        A weight is the fall in the label's log-odds, or in the score, when the word is taken out.
        """
        *_, explanation = self.steps(pair, outputs, Effort(ROUND_TOKENS))
        assert explanation is not None
        return explanation

    def steps(
        self, pair: Pair, outputs: dict[str, int], effort: Effort
    ) -> Iterator[list[Result] | None]:
        """Yields None at each pause in the work, and then what a call gives."""
        if sum(map(len, pair)) > MOST_CHARACTERS:
            raise UserError(
                f"A text of over {MOST_CHARACTERS:,} characters cannot be explained. Split it."
            )
        words, owners = self._words(pair)
        if not words or not outputs:
            yield []
            return
        encoded = self._encode([self._settings.prepare(pair)], self._tokenizer)
        numbered = self._encode([pair], _WordNumbers(self._tokenizer, owners))
        strength = functools.partial(self._strength, encoded, list(outputs.values()))
        weights = np.zeros((len(words), len(outputs)))
        yield from _Occlusion(self._forward, encoded, numbered, strength, effort).weigh(weights)
        explanation = []
        for label, own_weights in zip(outputs, weights.T.tolist(), strict=True):
            for (part, start, end), weight in zip(words, own_weights, strict=True):
                entry = {"word": pair[part][start:end], "part": part, "start": start, "end": end}
                if self._problem_type == MULTI_LABEL:
                    entry["label"] = label
                explanation.append(entry | {"weight": weight})
        yield explanation

    def _strength(self, text: EncodedTexts, outputs: list[int], by_row: np.ndarray) -> np.ndarray:
        """These outputs' log-odds, which do not level off as probabilities do; or the score."""
        logits = text.pooled(by_row, self._problem_type)[0].astype(np.float64)
        if self._problem_type == CLASSIFICATION and len(logits) > 1:
            return logits[outputs] - np.logaddexp.reduce(np.delete(logits, outputs))
        return logits[outputs]

    def _words(self, pair: Pair) -> tuple[list[Word], list[list[int]]]:
        """The words of both texts, and for each text's tokens, the numbers of their words."""
        words: list[Word] = []
        owners: list[list[int]] = [[], []]
        for part, (text, prepared) in enumerate(
            zip(pair, self._settings.prepare(pair), strict=True)
        ):
            # The model may put a prompt first, and lower-casing can make two letters of one.
            widths = [len(char.lower()) if self._settings.lower_case else 1 for char in text]
            origins = np.arange(len(text)).repeat(widths).tolist()
            prompt = len(prepared) - len(origins)
            word_at = _word_numbers(text)
            _, starts, ends = self._tokenizer.tokenize_with_offsets(prepared)
            for first, after in zip(starts, ends, strict=True):
                if after <= max(first, prompt):  # white space, or a token of the prompt
                    owners[part].append(_NO_WORD)
                    continue
                start = origins[max(first - prompt, 0)]
                end = origins[after - prompt - 1] + 1
                last = words[-1] if words and words[-1].part == part else None
                if last and word_at[start] <= word_at[last.end - 1]:
                    words[-1] = last._replace(end=max(end, last.end))
                else:
                    words.append(Word(part, start, end))
                owners[part].append(len(words) - 1)
        return words, owners


def _word_numbers(text: str) -> list[int]:
    """For each character, a number that those of one word share.

    In a script without spaces each character has its own, so that the tokens are the words.
    """
    matches = _WORD.finditer("".join(map(_kind, text)))
    return [match.start() for match in matches for _ in match[0]]


@functools.lru_cache(maxsize=1 << 16)
def _kind(char: str) -> str:
    """`a` for a letter or digit, `m` for what clings to the one before, or `'`, or else `.`."""
    if unicodedata.category(char)[0] == "M" or char in "\u00ad\u200c\u200d":
        return "m"
    if char in "'’":
        return "'"
    return "a" if char.isalnum() and not _UNSPACED.match(char) else "."


class _WordNumbers(Tokenizer):
    """Gives each token of one pair the number of its word, plus 1, as its id. Others get 0.

    When these ids are cut and framed as the real ones are, they show where each word has gone.
    """

    def __init__(self, tokenizer: Tokenizer, owners: list[list[int]]) -> None:
        self.style = tokenizer.style
        self._owners = owners

    def tokenize(self, text: str) -> list[str]:
        raise NotImplementedError

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[list[int]]:
        return [[owner + 1 for owner in owners] for owners in self._owners]

    def special_id(self, role: str) -> int:
        return _NO_WORD + 1


class _Occlusion:
    """The rows of one text, which it runs with words left out."""

    def __init__(
        self,
        forward: batching.Model,
        encoded: EncodedTexts,
        numbered: EncodedTexts,
        strength: Callable[[np.ndarray], np.ndarray],
        effort: Effort,
    ) -> None:
        self._forward = forward
        self._effort = effort
        self._strength = strength
        self._sequences = encoded.sequences
        self._logits = batching.outputs_in_order(forward, self._sequences)["logits"]  # [rows, C]
        self._whole = strength(self._logits)
        # The word of each token of each row, and the rows of each word that was read.
        self._owners = [np.array(numbered.sequences[row]) - 1 for row in range(len(self._logits))]
        self._rows_of: dict[int, list[int]] = {}
        for row, owners in enumerate(self._owners):
            for word in set(owners.tolist()) - {_NO_WORD}:
                self._rows_of.setdefault(word, []).append(row)

    def weigh(self, weights: np.ndarray) -> Iterator[None]:
        """Fills in `weights` [words, outputs], with pauses. Those of unread words stay 0.

        Where a pass for each word would cost more than a round may, neighbours go out together
        and share their weight. A second round then weighs the words of the heaviest runs singly.
        """
        budget = self._effort.round_tokens
        costs = {word: self._cost([word]) for word in self._rows_of}
        read = sorted(costs)
        if not read:
            return
        size = math.ceil(sum(costs.values()) / budget)
        runs = [read[first : first + size] for first in range(0, len(read), size)]
        yield from self._round(runs, weights)
        if size > 1:
            ranked = sorted(read, key=lambda word: -np.abs(weights[word]).max())
            spent = np.cumsum([costs[word] for word in ranked])
            if chosen := list(itertools.compress(ranked, spent <= budget)):
                yield from self._round([[word] for word in chosen], weights)

    def _round(self, runs: list[list[int]], weights: np.ndarray) -> Iterator[None]:
        at_once = len(runs)
        if step_tokens := self._effort.step_tokens:
            at_once = max(step_tokens // max(map(self._cost, runs)), 1)
        for first in range(0, len(runs), at_once):
            yield
            step = runs[first : first + at_once]
            for run, fall in zip(step, self._falls(step), strict=True):
                weights[run] = fall / len(run)

    def _rows_with(self, run: list[int]) -> list[int]:
        return sorted({row for word in run for row in self._rows_of[word]})

    def _cost(self, run: list[int]) -> int:
        """The tokens that are read again when these words are left out."""
        return int(self._sequences.lengths[self._rows_with(run)].sum())

    def _falls(self, runs: Sequence[list[int]]) -> list[np.ndarray]:
        """How much weaker the outputs are without each of these runs of words."""
        touched = list(map(self._rows_with, runs))
        shortened = (
            self._without(run, row) for run, rows in zip(runs, touched, strict=True) for row in rows
        )
        sequences = Sequences(shortened, self._sequences.max_length)
        new_logits = iter(batching.outputs_in_order(self._forward, sequences)["logits"])
        falls = []
        for rows in touched:
            logits = self._logits.copy()
            logits[rows] = list(itertools.islice(new_logits, len(rows)))
            falls.append(self._whole - self._strength(logits))
        return falls

    def _without(self, words: list[int], number: int) -> Row:
        row = self._sequences.row(number)
        stays = ~np.isin(self._owners[number], words)
        ids = np.array(row.ids)[stays].tolist()
        return row._replace(ids=ids, first_length=int(stays[: row.first_length].sum()))
