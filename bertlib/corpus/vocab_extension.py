"""Adds words to a trained model: to its vocabulary, its embeddings and its masked LM head."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.io import text_files
from bertlib.storage.weights import Weights

EMBEDDINGS = "bert/embeddings/word_embeddings"
_OUTPUT_BIAS = "cls/predictions/output_bias"
# Hugging Face files may hold these: a copy of the embeddings, and a constant.
_NOT_VARIABLES = ("cls/predictions/decoder/kernel", "bert/embeddings/position_ids")
_MAX_WORD_LENGTH = 200  # the tokenizer looks up no longer word

Splitter = Callable[[str], list[str]]


def most_useful_words(counts: Counter[str], spell: Splitter, min_count: int) -> list[str]:
    """The words that the vocabulary lacks, first those that would save the most tokens."""
    savings = {}
    for word, count in counts.items():
        if count >= min_count and len(word) <= _MAX_WORD_LENGTH and (old := spell(word)) != [word]:
            savings[word] = count * max(len(old) - 1, 1)  # an [UNK] counts as one saved
    return sorted(savings, key=lambda word: (-savings[word], word))


def listed_words(path: str, encoding: str | None, split_words: Splitter) -> list[str]:
    """The words of a list, as the tokenizer would see them."""
    words: list[str] = []
    split_entries = []
    for number, line in enumerate(text_files.read_lines(path, encoding=encoding), 1):
        parts = split_words(line)
        if any(len(part) > _MAX_WORD_LENGTH for part in parts):
            raise UserError(
                f"{path}, line {number}: a word of over {_MAX_WORD_LENGTH} characters is always "
                "[UNK]. Remove it."
            )
        if len(parts) > 1:
            split_entries.append(f"line {number} becomes {' '.join(parts)!r:.80}")
        words += parts
    if split_entries:
        console.warn(
            f"{path}: text is split at spaces and punctuation before the vocabulary is asked, so "
            f"{len(split_entries):,} of the entries count as their parts: {split_entries[0]}."
        )
    return list(dict.fromkeys(words))


def extended_tensors(
    weights: Weights, first_id: int, spellings: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """All variables. From `first_id` on, a token starts as the mean of the ids that spelled it."""
    if EMBEDDINGS not in weights.shapes:
        raise UserError(f"{weights.path} lacks {EMBEDDINGS}. Give a BERT checkpoint.")
    if first_id > (rows := weights.shapes[EMBEDDINGS][0]):
        raise UserError(
            f"The vocabulary has {first_id:,} tokens, but {weights.path} has embeddings for "
            f"{rows:,}. Give the vocabulary that belongs to this model."
        )
    names = [name for name in weights.model_names() if name not in _NOT_VARIABLES]
    tensors = {name: weights.read(name) for name in names}
    for name in tensors.keys() & {EMBEDDINGS, _OUTPUT_BIAS}:
        old = tensors[name]
        new = np.stack([old[list(ids)].mean(axis=0) for ids in spellings])
        # An id is a line number, so new tokens first take the rows that a padded table has spare.
        tensors[name] = np.concatenate([old[:first_id], new, old[first_id + len(new) :]])
    return tensors
