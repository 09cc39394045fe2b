"""A sentence encoder with one more layer, in which [CLS] becomes the mean of all tokens.

Such an encoder knows most in its mean vector, but a classifier reads [CLS]. The new layer is an
ordinary one, so any program that loads the family computes the mean without code of ours.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.configs import families
from bertlib.errors import UserError
from bertlib.models import sentence_settings
from bertlib.models.formats.tensors import Tensor
from bertlib.models.stored_model import Result, StoredModel
from bertlib.models.weights import Weights

_GAIN = 32.0  # of the mean, beside which the token's own vector hardly counts


class WithMeanLayer(StoredModel):
    """Reads as the stored model with that layer on top. Nothing is written."""

    def config(self) -> dict[str, Any]:
        config = super().config()
        return config | {"num_hidden_layers": config["num_hidden_layers"] + 1}

    def read(self, use: Callable[[Weights], Result]) -> Result:
        depth = super().config()["num_hidden_layers"]
        return super().read(lambda stored: use(stored.with_tensors(_layer(stored, depth))))


def add_if_useful(model: StoredModel) -> StoredModel:
    """The model with the layer, if it is a sentence encoder that pools by the mean."""
    if sentence_settings.MODULES_NAME not in model.sentence_files() or not model.has_config:
        return model
    family = families.of(model.config())
    if family.shares_layer:  # it has no room for a layer with other weights
        return model
    can_pool_itself = "classifier_pooling" in family.defaults
    if can_pool_itself or model.read(lambda stored: "output_weights" in stored.shapes):
        return model
    with contextlib.suppress(UserError):  # steps that we cannot follow do not hinder a classifier
        if sentence_settings.read(model).pooling == "mean":
            return WithMeanLayer(**vars(model))
    return model


def _layer(stored: Weights, depth: int) -> dict[str, Tensor]:
    """The weights of layer number `depth`. Those that have no effect yet are the last layer's."""
    last = f"bert/encoder/layer_{depth - 1}/"

    def values(part: str) -> np.ndarray:
        shape = stored.shapes[last + part]
        if part in ("attention/self/query/kernel", "intermediate/dense/kernel"):
            return stored.read(last + part)
        if part == "attention/self/value/kernel":
            return np.eye(shape[0])
        if part == "attention/output/dense/kernel":
            return _GAIN * np.eye(shape[0])
        # Keys of zero, also those of DeBERTa's distances, make all tokens count alike. The
        # feed-forward network adds nothing.
        return np.ones(shape) if part.endswith("gamma") else np.zeros(shape)

    parts = [name.removeprefix(last) for name in stored.model_names() if name.startswith(last)]
    arrays = {part: values(part) for part in parts}
    return {
        f"bert/encoder/layer_{depth}/{part}": Tensor(array.shape, array.copy)
        for part, array in arrays.items()
    }
