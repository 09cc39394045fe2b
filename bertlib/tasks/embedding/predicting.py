"""One vector for each raw text."""

import functools
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.features.sequences import Sequences
from bertlib.inference import batching, text_input
from bertlib.inference.forward import Forward
from bertlib.inference.serving import Result, Serving, with_truncation
from bertlib.storage.model_choice import length_limit
from bertlib.tasks.embedding import sentence_settings, vectors
from bertlib.tasks.embedding.sentence_settings import SentenceSettings

_SMALLEST_NORM = 1e-12


class TextEmbedder:
    def __init__(self, encoder: Any, serving: Serving, origin: Any) -> None:
        self._encoder, self._serving, self._origin = encoder, serving, origin
        self._forwards: dict[tuple[str, int], Forward] = {}

    @functools.cached_property
    def _own_settings(self) -> SentenceSettings:
        return sentence_settings.read(self._origin) if self._origin else SentenceSettings()

    def __call__(
        self,
        texts: text_input.TextsOrPairs,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> list[Result]:
        if pooling not in (None, *vectors.POOLINGS):
            raise UserError(f"Unknown pooling {pooling!r}. Choose {', '.join(vectors.POOLINGS)}.")
        settings = SentenceSettings(pooling) if pooling else self._own_settings
        serving, length = self._serving, self._serving.length()
        if settings.max_length:
            length = length_limit(serving.config, serving.given_length, settings.max_length)
        if (key := (settings.pooling, length)) not in self._forwards:
            if pooling == "pooler" and self._origin:
                vectors.require_pooler(self._origin)
            function = functools.partial(vectors.text_vectors, self._encoder, key[0], [-1])
            self._forwards[key] = serving.forward(function, length)
        pairs = map(settings.prepare, text_input.as_pairs(texts))
        if not len(rows := Sequences.from_texts(pairs, serving.tokenizer, length)):
            return []
        matrix = batching.outputs_in_order(self._forwards[key], rows)["vectors"]
        if settings.normalize if normalize is None else normalize:
            matrix /= np.maximum(np.linalg.norm(matrix, axis=-1, keepdims=True), _SMALLEST_NORM)
        matrix = matrix[:, : settings.dimensions]
        return with_truncation([{"embedding": row} for row in matrix.tolist()], rows)
