"""An encoder-decoder as a search's step, traced once for all lengths and batch sizes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.inference.batching import require_finite
from bertlib.nn.beam_search import Step
from bertlib.nn.layout import PaddedLayout
from bertlib.nn.mode import Mode

Cache = dict[str, tuple[tf.Tensor, tf.Tensor]]

_IDS = tf.TensorSpec((None, None), tf.int32)
_PARENTS = tf.TensorSpec((None,), tf.int32)


class DecoderSteps:
    def __init__(self, model: Any, start_id: int, banned_ids: Collection[int]) -> None:
        self._model, self._start_id = model, start_id
        self._banned = np.array(list(banned_ids), np.int64)
        config, heads = model.config, model.config.num_attention_heads
        by_head = tf.TensorSpec(
            (None, heads, None, config.hidden_size // heads), model.compute_dtype
        )
        self.cache_specs = {
            attention.scope: (by_head, by_head)
            for layer in model.decoder
            for attention in (layer.attention, layer.cross_attention)
        }
        self.from_start = tf.function(self.whole_pass, [_IDS] * 3, autograph=False)
        self.from_cache = tf.function(
            self.last_token, [_IDS, _IDS, self.cache_specs, _PARENTS], autograph=False
        )

    def uncached(self, sources: Sequence[Sequence[int]]) -> Step:
        ids, mask = self._as_batch(sources)

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal ids, mask
            ids, mask = ids[parents], mask[parents]
            return self._allowed(self.from_start(ids, mask, self._with_start(written))[0])

        return step

    def cached(self, sources: Sequence[Sequence[int]]) -> Step:
        ids, mask = self._as_batch(sources)
        cache: Cache = {}

        def step(parents: np.ndarray, written: np.ndarray) -> np.ndarray:
            nonlocal mask, cache
            mask, targets = mask[parents], self._with_start(written)
            if cache:
                scores, cache = self.from_cache(mask, targets, cache, parents.astype(np.int32))
            else:
                scores, cache = self.from_start(ids[parents], mask, targets)
            return self._allowed(scores)

        return step

    def whole_pass(
        self, ids: tf.Tensor, mask: tf.Tensor, targets: tf.Tensor
    ) -> tuple[tf.Tensor, Cache]:
        source, source_layout = self._model.encode({"input_ids": ids, "input_mask": mask}, Mode())
        cache: Cache = {}
        tokens, layout = self._model.decode(
            targets, tf.ones_like(targets), source, source_layout, Mode(cache=cache)
        )
        return self._log_probabilities(layout.to_rows(tokens)[:, -1]), cache

    def last_token(
        self, mask: tf.Tensor, targets: tf.Tensor, cache: Cache, parents: tf.Tensor
    ) -> tuple[tf.Tensor, Cache]:
        cache = tf.nest.map_structure(lambda by_row: tf.gather(by_row, parents), cache)
        tokens, _ = self._model.decode(
            targets[:, -1:], tf.ones_like(targets), None, PaddedLayout(mask), Mode(cache=cache)
        )
        return self._log_probabilities(tokens), cache

    def _log_probabilities(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self._model.embedding.logits(tokens))

    def _allowed(self, log_probabilities: tf.Tensor) -> np.ndarray:
        values = np.array(log_probabilities)
        require_finite({"scores": values})
        values[:, self._banned] = -np.inf
        return values

    def _with_start(self, written: np.ndarray) -> np.ndarray:
        return np.pad(written, [(0, 0), (1, 0)], constant_values=self._start_id)

    def _as_batch(self, sources: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        lengths, words = np.array(list(map(len, sources))), self._model.config.vocab_size
        if not lengths.all():
            raise UserError("A source is empty. Give each at least one id, such as the end's.")
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(sources)
        if ids.min() < 0 or ids.max() >= words:
            raise UserError(f"A source has an id outside the vocabulary, from 0 to {words - 1}.")
        return ids, mask.astype(np.int32)
