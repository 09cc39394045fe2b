"""What a task is given, beside its model, to serve raw text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.features.sequences import Sequences
from bertlib.inference.forward import Forward
from bertlib.nn.shapes import Shapes
from bertlib.storage.metadata import ModelMetadata
from bertlib.storage.model_choice import length_limit
from bertlib.tokenizer.interface import Tokenizer

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Serving:
    config: Any
    tokenizer: Tokenizer
    metadata: ModelMetadata
    batch_size: int
    given_length: int | None

    def length(self, default: int | None = None) -> int:
        """As given; or as the model was trained; or the default; or all that the model allows."""
        trained = self.metadata.trained_with("max_seq_length", default)
        return length_limit(self.config, self.given_length, trained)

    def forward(self, function: Callable, length: int) -> Forward:
        return Forward(function, Shapes(length), self.batch_size, None, self.config.segment_count())


def with_truncation(results: list[Result], rows: Sequences) -> list[Result]:
    both = zip(results, rows.is_truncated.tolist(), strict=True)
    return [result | {"truncated": is_truncated} for result, is_truncated in both]


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UserError(f"{name} is {number!r}, but must be a whole number from 1.")
