"""What the encoder and every model with a head share: loading, saving and Keras's config."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bertlib import hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import keras, tf
from bertlib.nn.layers import by_checkpoint_name, checkpoint_name
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import TOKEN_FEATURES

if TYPE_CHECKING:
    from bertlib.models.metadata import ModelMetadata
    from bertlib.models.stored_model import StoredModel
    from bertlib.models.weights import Weights
    from modeling import BertConfig

Tensors = Mapping[str, tf.Tensor]

POOLER = "bert/pooler/"
NEXT_SENTENCE = "cls/seq_relationship/"


@dataclasses.dataclass(frozen=True)
class Head:
    """What a model declares of itself, once, for training, inference and export to read.

    Shapes are written as axes: "BLC" is rows, their length, and then classes or the like.
    """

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
    tasks: tuple[str, ...] = ()  # of a Predictor; see `TASKS` in models/loading.py
    # The constructor's arguments that are stored with the weights.
    arguments: tuple[str, ...] = ()

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The inputs that have a column for each token."""
        return (*TOKEN_FEATURES, *(name for name, axes in self.inputs.items() if "L" in axes))


class PretrainedModel(keras.Model):
    """A subclass takes a config first, keeps it as `config`, and ends with `finish_building`."""

    HEAD: Head = Head("unnamed")
    config: "BertConfig"

    def __init__(self, **kwargs: Any) -> None:
        hardware.require_unforked()
        super().__init__(**kwargs)
        self.origin: StoredModel | None = None

    def finish_building(self) -> None:
        """Hands the model's precision, and `trainable=False`, down to all of its layers."""
        self.built = True
        for layer in self._flatten_layers(include_self=False):
            layer.dtype_policy = self.dtype_policy
            if not self.trainable:
                layer.trainable = False

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, Mapping):  # Keras would take nested lists for a structure of inputs
            inputs = {k: np.array(v) if isinstance(v, list) else v for k, v in inputs.items()}
        return super().__call__(inputs, *args, **kwargs)

    def named_outputs(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        """Those of the head's declared outputs that this model has."""
        result = self(inputs, training=False)
        named = result if isinstance(result, Mapping) else {"logits": result}
        return {name: named[name] for name in self.HEAD.outputs if name in named}

    def named_weights(self) -> dict[str, keras.Variable]:
        """The variables by their names in a checkpoint, where one would overwrite its namesake."""
        named = by_checkpoint_name(self.weights)
        for variable in self.weights:
            if named[name := checkpoint_name(variable)] is not variable:
                raise UserError(f"Two variables are named {name}. Give each model its own scope.")
        return named

    @classmethod
    def from_pretrained(cls, name: files.Path, **kwargs: Any) -> Self:
        """Loads a checkpoint, an output folder, a Hugging Face folder or a hub model."""
        from bertlib.models import loading

        return loading.from_pretrained(cls, name, **kwargs)

    def load_stored(self, stored: "Weights", unfit: frozenset[str]) -> list[str]:
        """Sets the weights. Gives the names of those that stay random, though they are used."""
        named = self.named_weights()
        return [name for name in stored.load_into(named, unfit) if named[name].trainable]

    def save_pretrained(
        self, folder: files.Path, tokenizer: Tokenizer | None = None, overwrite: bool = False
    ) -> None:
        """Writes a folder that the scripts, `from_pretrained` and the original all read.

        The tokenizer is the one given, or else the one that the model came with.
        """
        from bertlib.models import loading

        loading.save_pretrained(self, folder, tokenizer, overwrite)

    @classmethod
    def is_in(cls, stored: "Weights") -> bool:
        """Whether a checkpoint has this head."""
        return any(name.startswith(cls.HEAD.weights[:1]) for name in stored.shapes)

    @classmethod
    def stored_arguments(
        cls, metadata: "ModelMetadata", stored: "Weights", given: dict[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments: those given, and what a head can tell from the model."""
        keys = metadata.to_dict()
        return {name: keys[name] for name in cls.HEAD.arguments if name in keys} | given

    def head_record(self) -> dict[str, Any]:
        """What must be stored with the weights for the head's outputs to have a meaning."""
        values = {name: getattr(self, name) for name in self.HEAD.arguments}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def unfit_names(self, metadata: "ModelMetadata", stored: "Weights") -> frozenset[str]:
        """The variables of a stored head that was trained for something else."""
        return frozenset()

    def take_calibration(self, metadata: "ModelMetadata") -> None:
        """Folds a stored calibration into the weights, for use outside the run that fitted it."""

    def get_config(self) -> dict[str, Any]:
        return PretrainedModel.head_record(self) | {
            "config": self.config.to_dict(),
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "frozen": list(by_checkpoint_name(self.non_trainable_weights)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = cls(**{key: value for key, value in config.items() if key != "frozen"})
        frozen = set(config.get("frozen", ()))
        for layer in model._flatten_layers(include_self=False):
            if layer.weights and frozen.issuperset(by_checkpoint_name(layer.weights)):
                layer.trainable = False
        return model
