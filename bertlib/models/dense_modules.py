"""The Dense modules of a sentence model, which follow its pooling and may change the vectors' size.

Each has a folder, as sentence-transformers writes it. A run that trains them keeps their weights in
its checkpoints instead, so that each checkpoint has those of its own step.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import hub
from bertlib.models.formats import tensors
from bertlib.models.metadata import read_object
from bertlib.models.weights import Weights, reading

if TYPE_CHECKING:
    from bertlib.models.stored_model import StoredModel

SCOPE = "cls/sentence/"

_CONFIG_NAME = "config.json"
_WEIGHTS_NAME = "model.safetensors"
_THEIR_NAMES = {"kernel": "linear.weight", "bias": "linear.bias"}
_TANH = "torch.nn.modules.activation.Tanh"
_IDENTITY = "torch.nn.modules.linear.Identity"
_ACTIVATIONS = (_TANH, "torch.nn.Tanh", _IDENTITY, "torch.nn.Identity")
_FOLLOWED: dict[str, tuple] = {
    "activation_function": _ACTIVATIONS,
    "bias": (True, False),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", None),
    "use_residual": (False,),
}


class DenseModule(NamedTuple):
    """vectors @ kernel + bias, and then perhaps tanh."""

    kernel: np.ndarray  # [inputs, outputs]
    bias: np.ndarray | None
    has_tanh: bool

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        vectors = vectors @ self.kernel
        if self.bias is not None:
            vectors += self.bias
        return np.tanh(vectors) if self.has_tanh else vectors

    def arrays(self) -> dict[str, np.ndarray]:
        """The weights, by the last part of their names in a checkpoint."""
        return {"kernel": self.kernel} | ({} if self.bias is None else {"bias": self.bias})

    def config(self) -> dict[str, Any]:
        """The content of its config.json."""
        return {
            "in_features": self.kernel.shape[0],
            "out_features": self.kernel.shape[1],
            "bias": self.bias is not None,
            "activation_function": _TANH if self.has_tanh else _IDENTITY,
        }


def scope_of(index: int) -> str:
    """Where a checkpoint has the weights of the Dense module of this number, from 0."""
    return f"{SCOPE}dense_{index}"


def read(model: "StoredModel", folders: Sequence[str]) -> tuple[DenseModule, ...]:
    """Reads the modules in these folders of the model. Each must fit what comes before it."""
    modules = []
    width = model.config().get("hidden_size") if folders and model.has_config else None
    for index, folder in enumerate(folders):
        config = _config(model, folder)
        arrays = _arrays(model, folder, index)
        outputs = config.get("out_features")
        shapes: dict[str, tuple] = {"kernel": (width or config.get("in_features"), outputs)}
        if config.get("bias", True):
            shapes["bias"] = (outputs,)
        if (found := {part: array.shape for part, array in arrays.items()}) != shapes:
            raise UserError(f"The weights of {folder} have the shapes {found}, and not {shapes}.")
        has_tanh = config.get("activation_function", _TANH).endswith("Tanh")
        modules.append(DenseModule(arrays["kernel"], arrays.get("bias"), has_tanh))
        width = outputs
    return tuple(modules)


def copy_weights(model: "StoredModel", target: str) -> None:
    """Writes the weights of the model's Dense modules beside their configs in another folder."""
    import safetensors.numpy

    folders = [os.path.dirname(name) for name in model.sentence_files()]
    folders = [each for each in folders if each and "in_features" in _stated(model, each)]
    for index, folder in enumerate(folders):
        path = os.path.join(target, folder, _WEIGHTS_NAME)
        try:
            arrays = _arrays(model, folder, index)
        except UserError:  # the copy is then refused as the model is, and an older file must go
            files.remove(path)
            continue
        theirs = {_THEIR_NAMES[part]: np.ascontiguousarray(x.T) for part, x in arrays.items()}
        with files.atomic_write(path) as file:
            file.write(safetensors.numpy.save(theirs, {"format": "pt"}))


def _stated(model: "StoredModel", folder: str) -> dict[str, Any]:
    return read_object(model.folder, f"{folder}/{_CONFIG_NAME}")


def _config(model: "StoredModel", folder: str) -> dict[str, Any]:
    _fetch(model, f"{folder}/{_CONFIG_NAME}")
    config = _stated(model, folder)
    if not config:
        raise UserError(f"{folder}/{_CONFIG_NAME} is missing.")
    for key, values in _FOLLOWED.items():
        if key in config and config[key] not in values:
            raise UserError(f"{folder}/{_CONFIG_NAME} sets {key} to {config[key]!r:.60}.")
    return config


def _fetch(model: "StoredModel", name: str) -> None:
    if not files.exists(os.path.join(model.folder, name)):
        hub.add_files(model.name, model.folder, [name])


def _arrays(model: "StoredModel", folder: str, index: int) -> dict[str, np.ndarray]:
    """The trained weights in the model's checkpoint, or else those in the module's folder."""

    def trained(stored: Weights) -> dict[str, np.ndarray]:
        names = {part: f"{scope_of(index)}/{part}" for part in _THEIR_NAMES}
        return {part: stored.read(name) for part, name in names.items() if name in stored.shapes}

    if model.weight_paths and (arrays := model.read(trained)):
        return arrays

    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors

    name = f"{folder}/{_WEIGHTS_NAME}"
    _fetch(model, name)
    path = os.path.join(model.folder, name)
    if not files.exists(path):
        raise UserError(
            f"{name} is missing. If that folder has pytorch_model.bin, it is a pickle, and "
            f"nothing is unpickled here. {tensors.how_to_unpickle()}"
        )
    with reading(path):
        file = safetensors.safe_open(tensors.local_copy(path), framework="numpy")
        return {
            part: file.get_tensor(theirs).astype(np.float32).T
            for part, theirs in _THEIR_NAMES.items()
            if theirs in file.keys()  # noqa: SIM118  (it is no dict)
        }
