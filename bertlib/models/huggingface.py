"""Hugging Face models in the original's terms: config, labels and variable names."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models import families
from bertlib.models.metadata import CLASSIFIER_OPTIONS, ModelMetadata
from bertlib.tokenizer import stored

CONFIG_NAME = "config.json"
OPTIONS_KEY = "bert_classifier"  # in the config, for what transformers has no key for
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")

_ANY_WEIGHTS = (*WEIGHT_FILES, "tf_model.h5", "tf_model.h5.index.json")
_HEADS = {"TokenClassification": "tagging", "QuestionAnswering": "squad"}


def translate_config(config: dict[str, Any], place: str) -> dict[str, Any]:
    """The content of a config.json, as that of a bert_config.json."""
    return families.marked(families.of(config, place).our_config(config, place))


def read_config(path: str) -> dict[str, Any]:
    """A config file of either kind, as the content of a bert_config.json."""
    config = _read_object(path)
    if families.of(config, path) is not families.bert.BERT and "exact_gelu" not in config:
        return translate_config(config, path)  # whatever the file is called
    return translate_config(config, path) if _is_hugging_face(config, path) else config


def _is_hugging_face(config: dict[str, Any], path: str) -> bool:
    folder, name = os.path.split(path)
    if name == "bert_config.json" or "exact_gelu" in config:
        return False
    if any(key in config for key in ("model_type", "architectures", "transformers_version")):
        return True
    return name == CONFIG_NAME and any(files.exists(os.path.join(folder, n)) for n in _ANY_WEIGHTS)


def has_model_config(folder: str) -> bool:
    """Other tools leave files named config.json too, such as an experiment's settings."""
    path = os.path.join(folder, CONFIG_NAME)
    if any(files.exists(os.path.join(folder, name)) for name in _ANY_WEIGHTS):
        return files.exists(path)
    try:
        keys = _read_object(path).keys()
        return "vocab_size" in keys and bool(keys & {"num_attention_heads", "n_heads"})
    except UserError:
        return False


def _read_object(path: str) -> dict[str, Any]:
    content = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    if not isinstance(content, dict):
        raise UserError(f'{path} must hold one JSON object, as in {{"vocab_size": 30522}}.')
    return content


def _read_if_there(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    return _read_object(path) if files.exists(path) else {}


def _head(config: dict[str, Any]) -> str:
    """Which head the weights named "classifier" belong to."""
    suffixes = (str(name).rpartition("For")[2] for name in config.get("architectures") or [])
    return next((_HEADS[suffix] for suffix in suffixes if suffix in _HEADS), "classifier")


def read_metadata(folder: str) -> ModelMetadata:
    """The casing and labels that a folder states."""
    config = _read_if_there(folder, CONFIG_NAME)
    metadata = ModelMetadata(stored.read_casing(folder))
    length = stored.read_max_length(folder)
    most = config.get("max_position_embeddings", 512)
    if isinstance(length, int) and isinstance(most, int) and 3 <= length < most:
        metadata.flags = {"max_seq_length": length}
    labels = _read_labels(config, os.path.join(folder, CONFIG_NAME))
    if labels and labels != [f"LABEL_{index}" for index in range(len(labels))]:
        metadata.labels = labels
    if _head(config) == "tagging":
        metadata.problem_type = "tagging"
    elif _head(config) == "squad":
        metadata.labels = None
    elif config.get("problem_type") == "multi_label_classification":
        metadata.problem_type = "multi_label"
    elif config.get("problem_type") == "regression" or len(labels) == 1:
        metadata.problem_type, metadata.labels = "regression", []
    elif metadata.labels:
        metadata.problem_type = "classification"
    own = config.get(OPTIONS_KEY)
    return metadata.updated({k: own.get(k) for k in CLASSIFIER_OPTIONS}) if own else metadata


def _read_labels(config: dict[str, Any], place: str) -> list[str]:
    names = config.get("id2label") or {}
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise UserError(
            f"{place}: id2label is {names!r:.60}, but must give a name for each number from 0, "
            'as in {"0": "sad", "1": "glad"}. Mend it.'
        )
    return [str(names[str(index)]) for index in range(len(names))]


def is_weights_file(path: str) -> bool:
    return path.endswith((".safetensors", ".safetensors.index.json"))


def open_tensors(path: str) -> tuple[dict[str, tuple[int, ...]], Callable[[str], np.ndarray]]:
    """The shapes of the tensors in safetensors files, and a reader, by the original's names."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors

    folder = os.path.dirname(path)
    parts = [path]
    if path.endswith(".json"):
        names = sorted(set(_read_object(path)["weight_map"].values()))
        parts = [os.path.join(folder, os.path.basename(name)) for name in names]
    opened = [safetensors.safe_open(_local_copy(part), framework="numpy") for part in parts]
    file_of = {name: file for file in opened for name in file.keys()}  # noqa: SIM118  (no dict)
    config = _read_if_there(folder, CONFIG_NAME)
    places, shapes = {}, {}
    for theirs, ours in families.of(config, folder).our_names([*file_of], _head(config)).items():
        shape = tuple(file_of[theirs].get_slice(theirs).get_shape())
        if len(ours) > 1:
            shape = (shape[0] // len(ours), *shape[1:])
        for index, name in enumerate(ours):
            places[name] = theirs, index, len(ours)
            shapes[name] = shape[::-1] if name.endswith("/kernel") else shape

    def read(name: str) -> np.ndarray:
        theirs, index, count = places[name]
        values = file_of[theirs].get_tensor(theirs).astype(np.float32, copy=False)
        values = np.split(values, count)[index] if count > 1 else values
        return values.T if name.endswith("/kernel") else values

    return shapes, read


def _local_copy(path: str) -> str:
    """safetensors maps its file into memory, so that must be on this machine."""
    if not files.is_remote(path):
        return path
    handle, copy = tempfile.mkstemp()
    atexit.register(files.remove, copy)
    with files.open_to_read(path) as source, open(handle, "wb") as target:
        shutil.copyfileobj(source, target)
    return copy
