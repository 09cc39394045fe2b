"""What a language model makes of raw text: the likeliest tokens for its masks, or what follows."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from bertlib.errors import UserError
from bertlib.inference import batching, text_input
from bertlib.inference.batching import Arrays
from bertlib.inference.served_model import ServedModel
from bertlib.inference.text_input import Result, require_positive
from bertlib.nn import beam_search
from bertlib.tokenizer.interface import Row
from bertlib.tokenizer.sequences import Sequences

if TYPE_CHECKING:  # a converted model is served without TensorFlow
    from bertlib.nn.layers import ScopedLayer
    from bertlib.nn.mode import Mode
    from bertlib.nn.pretrained import Tensors
    from modeling import BertModel

MAX_NEW_TOKENS = 10_000

_MASKS_IN_A_ROW = 16
# Each of these takes a score for the whole vocabulary.
_MASKS_AT_ONCE = 128
_TEXTS_AT_ONCE = 64


class _LanguageModel(Protocol):
    bert: "BertModel"
    masked_lm: "ScopedLayer"


def _word_logits(model: _LanguageModel, batch: "Tensors", mode: "Mode") -> "Tensors":
    from bertlib.frameworks import tf

    layout = mode.layout(tf.ones_like(batch["positions"]))
    vectors = layout.from_rows(model.bert.encode(batch, mode, batch["positions"]))
    table = tf.convert_to_tensor(model.bert.get_embedding_table())
    return {"logits": layout.to_rows(model.masked_lm(vectors, table))}


def _log_probabilities(
    forward: batching.Model, rows: Sequences, positions: np.ndarray
) -> np.ndarray:
    """Gives [rows, P, vocabulary] for `positions` [rows, P], from a pass of `_word_logits`."""

    def log_softmax(outputs: Arrays, batch: Arrays) -> Arrays:
        logits = outputs.get("logits")
        if logits is None:  # an ONNX export scores every position
            name = "masked_lm_logits" if "masked_lm_logits" in outputs else "next_token_logits"
            logits = np.take_along_axis(outputs[name], batch["positions"][:, :, None], axis=1)
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return {"scores": shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))}

    positions = positions.astype(np.int32)
    return batching.outputs_in_order(forward, rows, then=log_softmax, positions=positions)["scores"]


class _MaskedRow(NamedTuple):
    text_number: int
    row: Row
    positions: list[int]  # of the masks that this row is to fill


class MaskFiller:
    """Serves `Predictor.fill_mask`. In a long text, each mask gets a window around it."""

    def __init__(self, model: ServedModel) -> None:
        self.max_tokens = model.length()
        self._tokenizer = model.tokenizer
        self._mask_id = model.tokenizer.special_id("mask")
        self._forward = model.forward("fill_mask", _word_logits, self.max_tokens)
        # A table may have rows to which no token belongs.
        ids = np.array(sorted(model.tokenizer.inv_vocab))
        self._ids = ids[ids < model.description.vocab_size]

    def __call__(self, texts: text_input.Texts, top_k: int) -> list[Result]:
        results = self.with_ids(texts, top_k)
        for result in results:
            for mask in result["masks"]:
                for candidate in mask["candidates"]:
                    del candidate["id"]
        return results

    def with_ids(
        self, texts: text_input.Texts, top_k: int, among: Sequence[int] = ()
    ) -> list[Result]:
        """As a call, with each candidate's `id`. Given ids to choose `among`, no others appear."""
        require_positive(top_k=top_k)
        texts = text_input.as_texts(texts)
        ids = np.intersect1d(self._ids, among) if among else self._ids
        rows = [row for number, text in enumerate(texts) for row in self._rows(number, text)]
        results: list[Result] = [{"masks": [], "truncated": False} for _ in texts]
        places = [re.finditer(re.escape(self._tokenizer.special.mask), text) for text in texts]
        for masked, masks in zip(rows, self._candidates(rows, ids, top_k), strict=True):
            result = results[masked.text_number]
            result["truncated"] = masked.row.is_truncated
            for candidates in masks:
                start, end = next(places[masked.text_number]).span()
                result["masks"].append({"start": start, "end": end, "candidates": candidates})
        return results

    def _rows(self, number: int, text: str) -> list[_MaskedRow]:
        ids, *later_parts = self._tokenizer.encode_around_masks(text)
        masks = []
        for part in later_parts:
            masks.append(len(ids))
            ids += [self._mask_id, *part]
        room = self.max_tokens - self._tokenizer.special_count()

        def window_start(mask: int) -> int:
            return max(0, min(mask - room // 2, len(ids) - room))

        rows = []
        for start, inside in itertools.groupby(masks, window_start):
            row = self._tokenizer.frame(ids[start : start + room], [], self.max_tokens)
            row = row._replace(is_truncated=len(ids) > room)
            positions = [mask - start + 1 for mask in inside]
            for first in range(0, len(positions), _MASKS_IN_A_ROW):
                rows.append(_MaskedRow(number, row, positions[first : first + _MASKS_IN_A_ROW]))
        return rows

    def _candidates(
        self, rows: list[_MaskedRow], ids: np.ndarray, top_k: int
    ) -> list[list[list[Result]]]:
        """Gives them for each row and mask. Rows with equally many masks run together."""
        found = {}
        for count in {len(row.positions) for row in rows}:
            alike = [number for number, row in enumerate(rows) if len(row.positions) == count]
            size = _MASKS_AT_ONCE // count
            for start in range(0, len(alike), size):
                numbers = alike[start : start + size]
                group = Sequences((rows[number].row for number in numbers), self.max_tokens)
                positions = np.array([rows[number].positions for number in numbers])
                scores = _log_probabilities(self._forward, group, positions)
                for number, masks in zip(numbers, scores, strict=True):
                    found[number] = [self._likeliest(ids, mask[ids], top_k) for mask in masks]
        return [found[number] for number in range(len(rows))]

    def _likeliest(self, ids: np.ndarray, scores: np.ndarray, top_k: int) -> list[Result]:
        best = np.sort(np.argpartition(-scores, min(top_k, len(scores)) - 1)[:top_k])
        best = best[np.argsort(-scores[best], kind="stable")]
        best_ids = ids[best].tolist()
        tokens = self._tokenizer.readable(best_ids)
        probabilities = np.exp(scores[best]).tolist()
        return [
            {"id": index, "token": token, "probability": probability}
            for index, token, probability in zip(best_ids, tokens, probabilities, strict=True)
        ]


class TextGenerator:
    """Serves `Predictor.generate`. Of a text that is too long, the model sees the end."""

    def __init__(self, model: ServedModel) -> None:
        self._tokenizer = model.tokenizer
        self._length = model.length()
        self._forward = model.forward("generate", _word_logits, self._length)
        self._start_id = model.tokenizer.special_id("cls")
        self._end_id = model.tokenizer.special_id("sep")
        self._banned = model.tokenizer.unwritten_ids(model.description.vocab_size)

    def __call__(
        self, texts: text_input.Texts, max_new_tokens: int, temperature: float, random_seed: int
    ) -> list[Result]:
        require_positive(max_new_tokens=max_new_tokens)
        texts = text_input.as_texts(texts)
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise UserError(f"temperature is {temperature!r}, but must be a number from 0.")
        if max_new_tokens > MAX_NEW_TOKENS:
            raise UserError(f"max_new_tokens is {max_new_tokens}, but at most {MAX_NEW_TOKENS}.")
        prompts = self._tokenizer.encode_batch(texts)
        written = []
        for start in range(0, len(prompts), _TEXTS_AT_ONCE):
            group = prompts[start : start + _TEXTS_AT_ONCE]
            written += self._continue(group, max_new_tokens, temperature, random_seed)
        return list(map(self._result, texts, prompts, written))

    def _continue(
        self, prompts: list[list[int]], limit: int, temperature: float, seed: int
    ) -> list[list[int]]:
        unfinished = prompts
        # A text's draws do not depend on which others are in its batch.
        draws = [np.random.RandomState([seed % 2**32, *prompt]) for prompt in prompts]

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal unfinished
            unfinished = [unfinished[parent] for parent in parents]
            rows = Sequences(map(self._row, unfinished, written.tolist()), self._length)
            scores = _log_probabilities(self._forward, rows, rows.lengths[:, None] - 1)[:, 0]
            scores[:, self._banned] = -np.inf
            if not written.size:  # records often end with a sentence, but more text was asked for
                scores[:, self._end_id] = -np.inf
            return scores

        def draw(scores: np.ndarray, inputs: np.ndarray) -> np.ndarray:
            # The highest of the scores plus Gumbel noise is a draw from their softmax.
            noise = [draws[number].gumbel(size=scores.shape[1]) for number in inputs]
            return (scores + temperature * np.array(noise)).argmax(axis=1)

        limits = np.full(len(prompts), limit)
        return beam_search.greedy_decode(
            step, limits, self._end_id, draw if temperature else beam_search.likeliest
        )

    def _row(self, prompt: list[int], written: list[int]) -> Row:
        ids = [self._start_id, *(prompt + written)[-(self._length - 1) :]]
        return Row(ids, len(ids))

    def _result(self, text: str, prompt: list[int], written: list[int]) -> Result:
        continuation = self._tokenizer.decode(written, after=prompt)
        return {
            "text": text.rstrip() + continuation,
            "continuation": continuation,
            "tokens": self._tokenizer.convert_ids_to_tokens(written),
            "truncated": len(prompt) >= self._length,
        }
