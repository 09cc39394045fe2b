"""What the encoder and every model with a head share: loading, saving and Keras's config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bertlib import console, hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import keras, tf
from bertlib.models import model_folder, weights
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel, find_model
from bertlib.models.weights import Weights
from bertlib.nn.layers import by_checkpoint_name, checkpoint_name
from bertlib.tokenizer.sequences import TOKEN_FEATURES
from bertlib.tokenizer.stored import StoredTokenizer

# What a model declares of itself, once, for training, inference and export to read.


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


Tensors = Mapping[str, tf.Tensor]
Record = dict[str, Any]  # metadata as it is stored, which is how users' subclasses are shown it


class PretrainedModel(keras.Model):
    """A subclass takes a config first, keeps it as `config`, and ends with `finish_building`."""

    HEAD: Head = Head("unnamed")
    config: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "HEAD" in vars(cls):
            MODEL_CLASSES[cls.HEAD.name] = cls

    def __init__(self, **kwargs: Any) -> None:
        hardware.require_unforked()
        super().__init__(**kwargs)
        self.origin: StoredModel | None = None

    def finish_building(self) -> None:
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
        loaded = load_model(find_model(name), cls, **kwargs)
        if loaded.untrained:
            console.warn(
                f"{weights.summarize(loaded.untrained)}: newly initialized, and so untrained."
            )
        return loaded.model

    def load_stored(self, stored: Weights, unfit: frozenset[str]) -> list[str]:
        """Sets the weights. Gives the names of those that stay random, though they are used."""
        named = self.named_weights()
        return [name for name in weights.load_into(named, stored, unfit) if named[name].trainable]

    def save_pretrained(
        self, folder: files.Path, tokenizer: Any = None, overwrite: bool = False
    ) -> None:
        """Writes a folder that the scripts, `from_pretrained` and the original all read.

        The tokenizer is the one given, or else the one that the model came with.
        """
        own, casing = None, None
        if tokenizer is not None:
            own, casing = StoredTokenizer.of(tokenizer), tokenizer.do_lower_case
        elif self.origin is not None:
            own, casing = self.origin.stored_tokenizer(), self.origin.stated_casing(None)
        model_folder.save(
            folder,
            self.named_weights(),
            self.config.to_dict(),
            own,
            ModelMetadata(casing).updated(self.head_record()),
            overwrite,
        )

    @classmethod
    def is_in(cls, stored: Weights) -> bool:
        """Whether a checkpoint has this head."""
        return any(name.startswith(cls.HEAD.weights[:1]) for name in stored.shapes)

    @classmethod
    def stored_arguments(
        cls, record: Record, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments: those given, and what a head can tell from the model."""
        return {name: record[name] for name in cls.HEAD.arguments if name in record} | given

    def head_record(self) -> Record:
        """What must be stored with the weights for the head's outputs to have a meaning."""
        values = {name: getattr(self, name) for name in self.HEAD.arguments}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def unfit_names(self, record: Record, stored: Weights) -> frozenset[str]:
        """The variables of a stored head that was trained for something else."""
        return frozenset()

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


class Loaded(NamedTuple):
    model: Any
    stored: Weights
    untrained: list[str]  # variables that are used, but stay random
    replaced: frozenset[str]  # stored ones that were trained for something else

    def needed_untrained(self) -> list[str]:
        optional = self.model.HEAD.optional_weights
        return [name for name in self.untrained if not name.startswith(optional)]


def load_model(
    found: StoredModel,
    model_class: Any,
    config: Any = None,
    then: Callable[[Loaded], None] = lambda _: None,
    **arguments: Any,
) -> Loaded:
    """Builds a model and sets its weights. `config` may be an encoder for the head to share.

    If the weights prove damaged, here or in `then`, it starts again from the checkpoint before.
    """
    config, record = found.config() if config is None else config, found.metadata.to_dict()

    def load(stored: Weights) -> Loaded:
        if not isinstance(config, PretrainedModel):
            stored.require_sizes(config if isinstance(config, Mapping) else config.to_dict())
        given = model_class.stored_arguments(record, stored, arguments)
        model = model_class(config=config, **given)
        model.origin, replaced = found, model.unfit_names(record, stored)
        loaded = Loaded(model, stored, model.load_stored(stored, replaced), replaced)
        then(loaded)
        return loaded

    return found.read(load)


def heads_of(found: StoredModel) -> list[Any]:
    """The classes of a stored model's heads, its own first.

    Pre-training's comes last, since a checkpoint may still carry the head that it started with.
    """
    classes = found.read(lambda stored: [c for c in MODEL_CLASSES.values() if c.is_in(stored)])
    rank = {"pretraining": 1, found.metadata.head: -1}
    return sorted(classes, key=lambda cls: (rank.get(cls.HEAD.name, 0), cls.HEAD.name))
