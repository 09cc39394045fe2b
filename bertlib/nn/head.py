"""What a model declares of itself, once, for training, inference and export to read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertlib.features.sequences import TOKEN_FEATURES

POOLER, NEXT_SENTENCE = "bert/pooler/", "cls/seq_relationship/"

MODEL_CLASSES: dict[str, Any] = {}  # by the names of their heads, as far as they are imported


@dataclasses.dataclass(frozen=True)
class Head:
    """Shapes are written as axes: "BLC" is rows, their length, and then classes or the like."""

    name: str
    # How the names of its variables begin. A checkpoint with the first one has this head.
    weights: tuple[str, ...] = ()
    # What training gives it beside the tokens, and what an export gives.
    inputs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Scopes that it can do without, of which each needs those before, and the outputs that cannot.
    optional_weights: tuple[str, ...] = ()
    optional_outputs: tuple[str, ...] = ()
    needs_pairs: bool = False
    hugging_face_class: str | None = None  # after the family's name, as in "ForMaskedLM"
    tasks: tuple[str, ...] = ()  # of a Predictor; see `serving.serves`
    # The constructor's arguments that are stored with the weights.
    arguments: tuple[str, ...] = ()

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The inputs that have a column for each token."""
        return (*TOKEN_FEATURES, *(name for name, axes in self.inputs.items() if "L" in axes))
