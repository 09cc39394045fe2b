"""A corpus as one file of token ids, in which each document is followed by [SEP] [CLS]."""

import collections
import concurrent.futures
import os
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from bertlib import console
from bertlib.corpus import reading
from bertlib.io import files
from bertlib.tokenizer.interface import Tokenizer

_BATCH_SIZE = 1 << 20  # characters
_MOST_THREADS = 16
_MANY_UNKNOWN = 0.05

_Text = tuple[str, bool]  # and whether it ends its document


def read(path: str, tokenizer: Tokenizer) -> np.ndarray:
    """The ids, which stay on disk."""
    return np.memmap(path, _id_type(tokenizer), "r")


def write(path: str, corpus: Sequence[str], tokenizer: Tokenizer, encoding: str | None) -> None:
    """In threads, as the tokenizers' kernels release Python's lock. Memory holds a batch each."""
    border, unk = [tokenizer.special_id("sep"), tokenizer.special_id("cls")], tokenizer.special.unk

    def encode(batch: list[_Text]) -> np.ndarray:
        ids, splits = tokenizer.encode_flat([text for text, _ in batch])
        ends = splits[1:][[is_last for _, is_last in batch]]
        return np.insert(ids, ends.repeat(2), border * len(ends))

    def encoded() -> Iterator[np.ndarray]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        waiting: collections.deque = collections.deque()
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for batch in reading.in_batches(_texts(corpus, encoding), _BATCH_SIZE, _size):
                waiting.append(pool.submit(encode, batch))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    tokens = unknown = 0
    with files.atomic_write(path) as file:
        for ids in tqdm(encoded(), "Tokenizing", disable=None, leave=False, unit="MB"):
            file.write(ids.astype(_id_type(tokenizer)).tobytes())
            tokens += np.isin(ids, border, invert=True).sum()
            unknown += (ids == tokenizer.vocab.get(unk, -1)).sum()
        if not tokens:
            raise reading.no_text_error(corpus)
    if unknown > _MANY_UNKNOWN * tokens:
        console.warn(
            f"{unknown / tokens:.0%} of the tokens of {corpus[0]} are {unk}. Check --do_lower_case "
            "and --encoding, or use a vocabulary for this language."
        )


def _texts(corpus: Sequence[str], encoding: str | None) -> Iterator[_Text]:
    """A file's end ends a document too."""
    for path in corpus:
        passages = reading.read_passages([path], encoding)
        passage = next(passages, None)
        while passage:
            following = next(passages, None)
            yield " ".join(passage.lines), not following or following.number != passage.number
            passage = following


def _size(text: _Text) -> int:
    return len(text[0]) + reading.LINE_OVERHEAD


def _id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if max(tokenizer.inv_vocab) < 1 << 16 else "<i4"
