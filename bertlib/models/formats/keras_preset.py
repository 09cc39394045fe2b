"""The presets of keras-hub, which was keras-nlp. Their JSON is read as data, and builds nothing."""

import os
import re
from typing import Any

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models.formats import contents, hdf5
from bertlib.models.formats.contents import Description, Tensors

FORMAT = "a keras-hub preset"
FILE_NAME = "model.weights.h5"
TASK_WEIGHTS = "task.weights.h5"
VOCAB = "assets/tokenizer/vocabulary.txt"
TEXT_FILES = (VOCAB, "preprocessor.json", "task.json")  # beside config.json and tokenizer.json

_CONFIG_KEYS = {
    "vocab_size": "vocabulary_size",
    "hidden_size": "hidden_dim",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "intermediate_size": "intermediate_dim",
    "max_position_embeddings": "max_sequence_length",
    "type_vocab_size": "num_segments",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "dropout",
}
_BERT_TOKENIZER = {"split": True, "suffix_indicator": "##", "oov_token": "[UNK]"}
_CLASSIFIERS = ("BertTextClassifier", "BertClassifier")
# Groups are named after their layers' classes, and numbered from the second of a class on.
_BLOCK, _LAYER = r"transformer_encoder_(\d+)/", r"bert/encoder/layer_\1/"
_LAYERS = {
    "reversible_embedding": contents.WORDS,
    "position_embedding": "bert/embeddings/position_embeddings",
    "embedding": "bert/embeddings/token_type_embeddings",
    "layer_normalization": "bert/embeddings/LayerNorm",
    _BLOCK + "_self_attention_layer/(query|key|value)_dense": _LAYER + r"attention/self/\2",
    _BLOCK + "_self_attention_layer/output_dense": _LAYER + "attention/output/dense",
    _BLOCK + "_self_attention_layer_norm": _LAYER + "attention/output/LayerNorm",
    _BLOCK + "_feedforward_(intermediate|output)_dense": _LAYER + r"\2/dense",
    _BLOCK + "_feedforward_layer_norm": _LAYER + "output/LayerNorm",
    "dense": "bert/pooler/dense",
}


def is_in(folder: str) -> bool:
    try:
        return str(_read_json(folder, "config.json").get("module")).startswith("keras_")
    except UserError:  # other tools leave files of that name too
        return False


def _read_json(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    content = files.exists(path) and text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    return content if isinstance(content, dict) else {}


def open_tensors(path: str) -> Tensors:
    tensors, strangers = {}, []
    for stored_name, tensor in hdf5.open_tensors(path).items():
        if name := _original_name(stored_name):
            tensors[name] = tensor
        elif stored_name.startswith("layers/"):
            strangers.append(stored_name)
    contents.require_bert(tensors, strangers, path, FORMAT)
    folder = os.path.dirname(path)
    has_head = files.exists(os.path.join(folder, TASK_WEIGHTS))
    if has_head and _read_json(folder, "task.json").get("class_name") in _CLASSIFIERS:
        head = hdf5.open_tensors(os.path.join(folder, TASK_WEIGHTS))
        tensors["output_weights"] = head["layers/dense/vars/0"]
        tensors["output_bias"] = head["layers/dense/vars/1"]
    return contents.in_original_shapes(tensors)


def _original_name(stored_name: str) -> str | None:
    stored_name = stored_name.replace("transformer_encoder/", "transformer_encoder_0/")
    match = re.fullmatch(r"layers/(.*)/vars/([01])", stored_name)
    layer = match and contents.translate(match[1], _LAYERS)
    if not match or not layer:
        return None
    if layer.endswith("_embeddings"):
        return layer if match[2] == "0" else None
    leaves = ("gamma", "beta") if layer.endswith("LayerNorm") else ("kernel", "bias")
    return f"{layer}/{leaves[int(match[2])]}"


def describe(path: str) -> Description:
    folder = os.path.dirname(path)
    if not is_in(folder):
        raise contents.unreadable(path, "a Keras weights file", "no preset's config.json is by it")
    backbone = _read_json(folder, "config.json")
    if backbone["class_name"] != "BertBackbone":
        raise contents.unreadable(folder, FORMAT, f"it is a {backbone['class_name']}")
    config = {key: backbone["config"][stored] for key, stored in _CONFIG_KEYS.items()}
    description = Description(config | {"hidden_act": "gelu", "exact_gelu": False})
    if files.exists(os.path.join(folder, VOCAB)):
        description.vocab_file = os.path.join(folder, VOCAB)
    _describe_tokenizer(folder, description)
    _describe_task(folder, description)
    return description


def _describe_tokenizer(folder: str, description: Description) -> None:
    settings = _read_json(folder, "tokenizer.json").get("config", {})
    for key, usual in _BERT_TOKENIZER.items():
        if settings.get(key, usual) != usual:
            raise contents.unreadable(folder, FORMAT, f"its tokenizer's {key} is {settings[key]!r}")
    lower = description.metadata["do_lower_case"] = settings.get("lowercase")
    if lower is not None and settings.get("strip_accents", False) != lower:
        theirs, ours = ("keeps", "stripped") if lower else ("strips", "kept")
        description.warnings.append(
            f"In keras-hub, the tokenizer of {folder} {theirs} accents. Here they are {ours}, as "
            "in the original BERT, so words with accents get other ids."
        )


def _describe_task(folder: str, description: Description) -> None:
    length = _read_json(folder, "preprocessor.json").get("config", {}).get("sequence_length")
    if length and 3 <= length < description.config["max_position_embeddings"]:
        description.metadata["flags"] = {"max_seq_length": length}
    task = _read_json(folder, "task.json")
    if task.get("class_name") in _CLASSIFIERS:
        if task["config"]["activation"] == "sigmoid":
            description.metadata["problem_type"] = "multi_label"
    elif task:  # BertMaskedLM's head has another GELU and epsilon than its encoder
        description.warnings.append(
            f"The head of the {task['class_name']} in {folder} does not compute what BERT's does, "
            "and is left out."
        )
