"""What a task is given to serve raw text, whichever engine runs the model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.inference import batching
from bertlib.inference.served_model import ServedModel
from bertlib.models.choice import length_limit
from bertlib.tokenizer.interface import Tokenizer

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Serving:
    task: str
    model: ServedModel
    tokenizer: Tokenizer
    batch_size: int
    given_length: int | None

    @property
    def head(self) -> dict[str, Any]:
        """The head's arguments, such as its labels."""
        return self.model.description.tasks[self.task]

    def length(self, default: int | None = None) -> int:
        """As given; or as the model was trained; or the default; or all that the model allows."""
        trained = self.model.metadata.trained_with("max_seq_length", default)
        return length_limit(self.model.description, self.given_length, trained)

    def forward(self, function: Callable, length: int, **options: Any) -> batching.Model:
        """Runs `function(model, batch, mode, **options)`. An ONNX export gives its own outputs."""
        limits = length, self.batch_size
        return self.model.forward(self.task, function, options, self.tokenizer, *limits)


def row_outputs(model: Any, batch: Any, mode: Any) -> Any:
    return model.row_outputs(batch, mode)


def with_truncation(results: list[Result], rows: Any) -> list[Result]:
    both = zip(results, rows.is_truncated.tolist(), strict=True)
    return [result | {"truncated": is_truncated} for result, is_truncated in both]


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UserError(f"{name} is {number!r}, but must be a whole number from 1.")
