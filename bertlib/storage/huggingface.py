"""Hugging Face models in the original's terms: config, labels and variable names."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.io import files, text_files
from bertlib.storage import config_checks
from bertlib.storage.metadata import ModelMetadata
from bertlib.tokenizer import stored

CONFIG_NAME = "config.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")

_ANY_WEIGHTS = (*WEIGHT_FILES, "tf_model.h5", "tf_model.h5.index.json")
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate")
_KEPT_KEYS = (
    *config_checks.SIZES,
    *config_checks.DROPOUT_RATES,
    "hidden_act",
    "initializer_range",
    "layer_norm_eps",
)
_HEAD_NAMES = {
    "cls.predictions.bias": "cls/predictions/output_bias",
    "cls.predictions.decoder.bias": "cls/predictions/output_bias",
    "cls.seq_relationship.weight": "cls/seq_relationship/output_weights",
    "cls.seq_relationship.bias": "cls/seq_relationship/output_bias",
    "qa_outputs.weight": "cls/squad/output_weights",
    "qa_outputs.bias": "cls/squad/output_bias",
    "classifier.weight": "output_weights",
    "classifier.bias": "output_bias",
}


def translate_config(config: dict[str, Any], place: str) -> dict[str, Any]:
    """The content of a config.json, as that of a bert_config.json."""
    for key, value in (
        ("model_type", "bert"),
        ("is_decoder", False),
        ("position_embedding_type", "absolute"),
        ("tie_word_embeddings", True),
    ):
        if config.get(key) not in (None, value):
            raise UserError(
                f"{place}: {key} is {config[key]!r}, and in a Hugging Face config only {value!r} "
                "can be run faithfully. Choose a plain BERT model."
            )
    translated = {"vocab_size": 30522, "type_vocab_size": 2, "hidden_act": "gelu"}
    translated |= {key: config[key] for key in _KEPT_KEYS if config.get(key) is not None}
    if translated["hidden_act"] in ("gelu", "gelu_python"):
        translated |= {"hidden_act": "gelu", "exact_gelu": True}
    elif translated["hidden_act"] in _TANH_GELUS:
        translated["hidden_act"] = "gelu"
    return translated


def read_config(path: str) -> dict[str, Any]:
    """A config file of either kind, as the content of a bert_config.json."""
    config = _read_object(path)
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
        return {"vocab_size", "num_attention_heads"} <= _read_object(path).keys()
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


def _is_tagger(config: dict[str, Any]) -> bool:
    return "BertForTokenClassification" in (config.get("architectures") or [])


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
    if _is_tagger(config):
        metadata.problem_type = "tagging"
    elif config.get("problem_type") == "multi_label_classification":
        metadata.problem_type = "multi_label"
    elif config.get("problem_type") == "regression" or len(labels) == 1:
        metadata.problem_type, metadata.labels = "regression", []
    elif metadata.labels:
        metadata.problem_type = "classification"
    return metadata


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


def original_name(name: str, is_tagger: bool = False) -> str:
    if name in _HEAD_NAMES:
        is_tagger_head = is_tagger and name.startswith("classifier.")
        return ("cls/tagger/" if is_tagger_head else "") + _HEAD_NAMES[name]
    name = re.sub(r"^(?=embeddings|encoder|pooler)", "bert.", name)
    name = re.sub(r"\.layer\.(\d+)", r".layer_\1", name)
    name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
    name = name.replace("LayerNorm.bias", "LayerNorm.beta")
    name = name.replace("_embeddings.weight", "_embeddings")
    return re.sub(r"\.weight$", ".kernel", name).replace(".", "/")


def open_tensors(path: str) -> tuple[dict[str, tuple[int, ...]], Callable[[str], np.ndarray]]:
    """The shapes of the tensors in safetensors files, and a reader, by the original's names."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors

    folder = os.path.dirname(path)
    parts = [path]
    if path.endswith(".json"):
        names = sorted(set(_read_object(path)["weight_map"].values()))
        parts = [os.path.join(folder, os.path.basename(name)) for name in names]
    is_tagger = _is_tagger(_read_if_there(folder, CONFIG_NAME))
    places, shapes = {}, {}
    for part in parts:
        file = safetensors.safe_open(_local_copy(part), framework="numpy")
        for stored_name in file.keys():  # noqa: SIM118  (not a dict)
            name = original_name(stored_name, is_tagger)
            shape = tuple(file.get_slice(stored_name).get_shape())
            places[name] = file, stored_name
            shapes[name] = shape[::-1] if name.endswith("/kernel") else shape

    def read(name: str) -> np.ndarray:
        file, stored_name = places[name]
        values = file.get_tensor(stored_name).astype(np.float32, copy=False)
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
