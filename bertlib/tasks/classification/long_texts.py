"""The rows that stand for a text which is longer than the model, and their common verdict."""

import array
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.tokenizer.interface import Tokenizer, adapt, fit_pair
from bertlib.tokenizer.sequences import Sequences

WAYS = TRUNCATE, HEAD_TAIL, WINDOWS = "truncate", "head_tail", "windows"
MAX_WINDOWS = 32
# A text's logit lies between its windows' mean and their largest. The largest lets one window
# decide, however many there are. The mean lets rival classes be weighed over the whole text.
SHARE_OF_LARGEST = {MULTI_LABEL: 1.0, CLASSIFICATION: 0.5, REGRESSION: 0.0}

Ids = Sequence[int]


class EncodedTexts:
    """`sequences` has a row for each text, or with windows, a run of rows."""

    def __init__(
        self,
        pairs: Iterable[tuple[str, str | None]],
        tokenizer: Tokenizer,
        length: int,
        long_texts: str = TRUNCATE,
        max_windows: int = MAX_WINDOWS,
    ) -> None:
        tokenizer = adapt(tokenizer)
        facts = array.array("q")  # for each text: its rows, its tokens, and whether any is lost

        def cut(a: Ids, b: Ids) -> list[tuple[Ids, Ids]]:
            room = length - tokenizer.special_count(bool(b))
            parts = [(a, b)]
            is_cut = len(a) + len(b) > room
            if is_cut and room > 1 and long_texts == HEAD_TAIL:
                kept_a, kept_b = fit_pair(len(a), len(b), room)
                parts = [(_head_and_tail(a, kept_a), _head_and_tail(b, kept_b))]
            elif is_cut and room > 0 and long_texts == WINDOWS:
                long, short = (a, b) if len(a) >= len(b) else (b, a)
                beside = short[: room // 2]
                size = room - len(beside)
                windows = list(_windows(long, size, max_windows))
                parts = [(w, beside) if long is a else (beside, w) for w in windows]
                is_cut = len(beside) < len(short) or len(windows) * size < len(long)
            facts.extend((len(parts), len(a) + len(b), is_cut))
            return parts

        self.sequences = Sequences.from_texts(pairs, tokenizer, length, cut)
        self.counts, self.token_counts, is_cut = np.array(facts, np.int64).reshape(-1, 3).T
        self.is_truncated = is_cut.astype(bool)
        self.firsts = np.cumsum(self.counts) - self.counts

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def has_windows(self) -> bool:
        return len(self.sequences) > len(self)

    def window_batch(self, texts: np.ndarray) -> dict[str, np.ndarray]:
        """Each feature as [B, windows, L]. Where a text has no further window, all are zero."""
        numbers = np.arange(self.counts.max())
        exists = numbers < self.counts[texts, None]
        rows = self.sequences.batch((self.firsts[texts, None] + numbers * exists).ravel())
        return {
            f"window_{name}": values.reshape(*exists.shape, -1) * exists[:, :, None]
            for name, values in rows.items()
        }

    def pooled(self, logits: np.ndarray, problem_type: str) -> np.ndarray:
        """From [rows, C] to [texts, C]."""
        mean = np.add.reduceat(logits, self.firsts) / self.counts[:, None].astype(np.float32)
        largest = np.maximum.reduceat(logits, self.firsts)
        return mean + SHARE_OF_LARGEST[problem_type] * (largest - mean)


def _head_and_tail(ids: Ids, count: int) -> Ids:
    """A quarter from the start, and the rest from the end (Sun et al. 2019)."""
    return [*ids[: count // 4], *ids[len(ids) - (count - count // 4) :]]


def _windows(ids: Ids, size: int, most: int) -> Iterator[Ids]:
    """Evenly spread from the start to the end. They overlap by a quarter, if `most` allows."""
    last = max(len(ids) - size, 0)
    stride = size - size // 4
    count = min(math.ceil(last / stride) + 1, most)
    for start in np.linspace(0, last, count).round().astype(int):
        yield ids[start : start + size]
