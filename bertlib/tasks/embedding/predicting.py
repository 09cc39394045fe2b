"""One vector for each raw text."""

import functools
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.inference import batching, text_input
from bertlib.inference.serving import Result, Serving, require_positive, with_truncation
from bertlib.models import sentence_settings
from bertlib.models.choice import length_limit
from bertlib.models.sentence_settings import POOLINGS, SentenceSettings
from bertlib.tasks.search.nearest import normalized
from bertlib.tokenizer.sequences import Sequences


def _text_vectors(bert: Any, batch: Any, mode: Any, pooling: str) -> Any:
    from bertlib.tasks.embedding import vectors

    if pooling == "pooler" and bert.origin:
        vectors.require_pooler(bert.origin)
    return vectors.text_vectors(bert, batch, mode, pooling, [-1])


def _pooled(pooling: str, outputs: batching.Arrays, batch: Any) -> batching.Arrays:
    """An export gives each token's vector, where our own graphs have pooled them already."""
    if "vectors" in outputs:
        return outputs
    if pooling == "pooler":
        if "pooled_output" not in outputs:
            raise UserError("The export has no pooler. Choose --pooling=mean or --pooling=cls.")
        return {"vectors": outputs["pooled_output"]}
    tokens, is_real = outputs["sequence_output"], batch["input_mask"][:, :, None] > 0
    if pooling == "max":
        return {"vectors": tokens.max(axis=1, where=is_real, initial=-np.inf)}
    return {"vectors": tokens[:, 0] if pooling == "cls" else tokens.mean(axis=1, where=is_real)}


class TextEmbedder:
    def __init__(self, serving: Serving) -> None:
        self._serving, self._origin = serving, serving.model.origin
        self._forwards: dict[tuple[str, int], batching.Model] = {}

    @functools.cached_property
    def _own_settings(self) -> SentenceSettings:
        return sentence_settings.read(self._origin) if self._origin else SentenceSettings()

    @functools.cached_property
    def _prompts(self) -> SentenceSettings:
        """They hold under any pooling, also where the model's own cannot be followed."""
        return sentence_settings.prompts_of(self._origin) if self._origin else SentenceSettings()

    def _length(self, settings: SentenceSettings) -> int:
        serving, own = self._serving, settings.max_length
        return (
            length_limit(serving.model.description, serving.given_length, own)
            if own
            else serving.length()
        )

    @property
    def max_tokens(self) -> int:
        return self._length(self._own_settings)

    def __call__(
        self,
        texts: text_input.TextsOrPairs,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> list[Result]:
        if pooling not in (None, *POOLINGS):
            raise UserError(f"Unknown pooling {pooling!r}. Choose {', '.join(POOLINGS)}.")
        settings = SentenceSettings(pooling) if pooling else self._own_settings
        if prompt_name is not None and prompt is not None:
            raise UserError("Give prompt_name or prompt, but not both.")
        if prompt_name is not None:
            prompt = self._prompts.named_prompt(prompt_name)
        settings = settings if prompt is None else settings.with_prompt(prompt)
        if dimensions is not None:
            require_positive(dimensions=dimensions)
        serving, length = self._serving, self._length(settings)
        if (key := (settings.pooling, length)) not in self._forwards:
            forward = serving.forward(_text_vectors, length, pooling=key[0])
            self._forwards[key] = batching.Finished(forward, functools.partial(_pooled, key[0]))
        pairs = map(settings.prepare, text_input.as_pairs(texts))
        if not len(rows := Sequences.from_texts(pairs, serving.tokenizer, length)):
            return []
        matrix = batching.outputs_in_order(self._forwards[key], rows)["vectors"]
        if (dimensions or 0) > (width := matrix.shape[1]):
            raise UserError(f"dimensions is {dimensions}, but the model's vectors have {width}.")
        matrix = matrix[:, : dimensions or (settings.dimensions if normalize else None)]
        if settings.normalize if normalize is None else normalize:
            matrix = normalized(matrix)
        matrix = matrix[:, : dimensions or settings.dimensions]
        return with_truncation([{"embedding": row} for row in matrix.tolist()], rows)
