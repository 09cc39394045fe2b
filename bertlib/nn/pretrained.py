"""What the encoder and every model with a head share: loading, saving and Keras's config."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bertlib import console
from bertlib.frameworks import keras
from bertlib.io import files
from bertlib.nn.layers import by_checkpoint_name
from bertlib.storage import model_finder, model_folder, weights
from bertlib.tokenizer import vocabulary


class PretrainedModel(keras.Model):
    """A subclass takes a config first, keeps it as `config`, and ends with `finish_building`."""

    config: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._origin: model_finder.FoundModel | None = None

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

    @classmethod
    def from_pretrained(cls, name: files.Path, **kwargs: Any) -> Self:
        """Loads a checkpoint, an output folder, a Hugging Face folder or a hub model."""
        found = model_finder.find_model(name)

        def load(stored: weights.Weights) -> Any:
            model = cls(config=found.config(), **cls.stored_arguments(found.record, stored, kwargs))
            if fresh := model.load_stored(stored, model.unfit_names(found.record, stored)):
                console.warn(f"{weights.summarize(fresh)}: newly initialized, and so untrained.")
            return model

        model = found.read(load)
        model._origin = found
        return model

    def load_stored(self, stored: weights.Weights, unfit: frozenset[str]) -> list[str]:
        """Sets the weights. Gives the names of those that stay random, though they are used."""
        variables = by_checkpoint_name(self.weights)
        return [
            name
            for name in weights.load_into(variables, stored, unfit)
            if variables[name].trainable
        ]

    def save_pretrained(
        self, folder: files.Path, tokenizer: Any = None, overwrite: bool = False
    ) -> None:
        """Writes a folder that the scripts, `from_pretrained` and the original all read.

        The vocabulary and casing are the tokenizer's, or else those that the model came with.
        """
        vocab_file, casing = None, None
        if tokenizer is not None:
            vocab_file, casing = tokenizer.vocab_file, tokenizer.do_lower_case
        elif self._origin is not None:
            vocab_file, casing = self._origin.vocab_file, self._origin.stated_casing(None)
        model_folder.save(
            folder,
            by_checkpoint_name(self.weights),
            self.config.to_dict(),
            vocabulary.read_tokens(vocab_file) if vocab_file else None,
            {"do_lower_case": casing} | self.head_record(),
            overwrite,
        )

    @classmethod
    def stored_arguments(
        cls, record: model_folder.Record, stored: weights.Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments: those given, and what a head can tell from the model."""
        return given

    def head_record(self) -> model_folder.Record:
        """What must be stored with the weights for the head's outputs to have a meaning."""
        return {}

    def unfit_names(self, record: model_folder.Record, stored: weights.Weights) -> frozenset[str]:
        """The variables of a stored head that was trained for something else."""
        return frozenset()

    def get_config(self) -> dict[str, Any]:
        return {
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
