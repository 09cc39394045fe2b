"""The texts that set int8's scales, and how far int8 then agrees with float32."""

import collections
import itertools
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import text_files
from bertlib.errors import UserError
from bertlib.inference import text_input
from bertlib.inference.batching import require_finite
from bertlib.inference.engines import Arrays, Run
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import PAIR_MARK, Sequences, split_pair

MOST_TEXTS = 256
MOST_TOKENS = 256

_DOUBTFUL_CHANGE = 0.25  # as a share of the outputs' size


def batches(settings: Any, tokenizer: Tokenizer, length: int, segment_count: int) -> list[Arrays]:
    """One for each text, since padding would count as tokens. Our own texts come first."""
    texts = pathlib.Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    texts.append(" ".join(texts[10:]).replace(PAIR_MARK, " "))
    # Words of the model's own, whatever its language.
    words = np.random.RandomState(0).choice(sorted(tokenizer.inv_vocab), (32, 24)).tolist()
    texts += ["", *map(tokenizer.decode, words)]
    pairs = list(map(split_pair, texts))
    if settings.calibration_file:
        pairs += _read(settings.calibration_file, getattr(settings, "encoding", None))
    rows = Sequences.from_texts(pairs, tokenizer, min(length, MOST_TOKENS))
    singles = (rows.batch([row], int(width)) for row, width in enumerate(rows.lengths))
    return [one | {"segment_ids": one["segment_ids"] * (segment_count > 1)} for one in singles]


def _read(path: str, encoding: str | None) -> list[Any]:
    """The first texts or pairs, read as those of --input_file are."""
    numbered = enumerate(map(str.strip, text_files.read_lines(path, encoding=encoding)), 1)
    lines = list(itertools.islice(((n, line) for n, line in numbered if line), MOST_TEXTS))
    if not lines:
        raise UserError(f"--calibration_file: {path} holds no text. Give a text a line.")
    is_json = text_input.guess_format(path, lines[0][1], has_flag=False) == "jsonl"
    return [text_input.read_line(x, f"{path}, line {n}", "embed", is_json, None) for n, x in lines]


def agreement(exact: Run, rounded: Run, samples: Sequence[Arrays]) -> str:
    """In words. It warns of a poor one."""
    sizes: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    same: list[bool] = []
    for batch in samples:
        own, other = exact(batch), require_finite(rounded(batch))
        for name in own.keys() - {"loss"}:
            sizes[name] += np.square(own[name] - other[name]).sum(), np.square(own[name]).sum()
            if name in ("scores", "probabilities") and own[name].shape[-1] > 1:
                same += (own[name].argmax(-1) == other[name].argmax(-1)).ravel().tolist()
    change = max(np.sqrt(moved / (size or 1)) for moved, size in sizes.values())
    if change > _DOUBTFUL_CHANGE:
        console.warn("int8 changes this model's outputs greatly. Score it on your own data.")
    labels = f", and agrees with float32 on {np.mean(same):.1%} of the labels" if same else ""
    return f"On {len(samples)} calibration texts, int8 moves the outputs by {change:.1%}{labels}"
