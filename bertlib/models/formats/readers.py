"""Which reader a file takes, and the names of the formats that have none."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats import (
    keras_preset,
    model_garden,
    saved_model,
    tf_checkpoint,
    transformers_h5,
)

# A reader has open_tensors(path). It has describe(path) too, unless a Hugging Face config does so.
BY_FILE_NAME: dict[str, Any] = {
    **dict.fromkeys(transformers_h5.FILE_NAMES, transformers_h5),
    keras_preset.FILE_NAME: keras_preset,
    saved_model.FILE_NAME: saved_model,
}
_UNREAD = {
    r".*\.(pt|pth|pkl)|.*model.*\.bin": "a pickled PyTorch file, and nothing is unpickled here",
    r".*\.msgpack": "a Flax file",
    r".*\.onnx": "an ONNX graph",
    r".*\.tflite": "a LiteRT (TFLite) file",
    r".*\.gguf": "a GGUF file",
    r".*\.keras": "a .keras file, which only keras.saving.load_model opens",
    r"model\.weights\.json": "a sharded keras-hub preset",
    r".*\.(h5|hdf5)": "a Keras HDF5 file that is neither tf_model.h5 nor a keras-hub preset's",
    r".*\.(pb|pbtxt)": "a TensorFlow graph without a SavedModel's variables",
}


def reader_of(path: str) -> Any:
    """None for the original's checkpoints and for safetensors."""
    if reader := BY_FILE_NAME.get(os.path.basename(path)):
        return reader
    return model_garden if tf_checkpoint.is_object_based(path) else None


def open_tensors(path: str) -> tuple[dict[str, tuple[int, ...]], Callable[[str], np.ndarray]]:
    """The tensors' shapes, and a reader, by the original's names."""
    tensors = (reader_of(path) or tf_checkpoint).open_tensors(path)
    return {name: t.shape for name, t in tensors.items()}, lambda name: tensors[name].read()


def with_vocabulary(folder: str) -> list[str]:
    """The file that stands for a format that keeps its vocabulary in a place of its own, if any."""
    if keras_preset.is_in(folder):
        return [os.path.join(folder, keras_preset.FILE_NAME)]
    return list(filter(files.exists, [os.path.join(folder, saved_model.FILE_NAME)]))


def refuse_unread(name: str, file_names: Iterable[str]) -> None:
    """Refuses by name a format that is known, but not read."""
    file_names = sorted(file_names)
    for pattern, format_name in _UNREAD.items():
        for file_name in file_names:
            if re.fullmatch(pattern, file_name):
                raise UserError(
                    f"{name} cannot be read: its weights are in {file_name}, {format_name}. Give "
                    "the model that it was made from, or convert it to model.safetensors."
                )
