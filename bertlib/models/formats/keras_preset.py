"""The presets of keras-hub, which was keras-nlp. Their JSON is read as data, and builds nothing."""

import os
import re
from typing import TYPE_CHECKING

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats import tensors
from bertlib.models.formats.tensors import Tensors
from bertlib.models.metadata import read_object

if TYPE_CHECKING:
    from bertlib.models.stored_model import StoredModel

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
_BLOCK = r"transformer_encoder_(\d+)/"
_LAYER = r"bert/encoder/layer_\1/"
_LAYERS = {
    "reversible_embedding": tensors.WORDS,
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
    """Whether the folder's config.json is a preset's."""
    try:
        return str(read_object(folder, "config.json").get("module")).startswith("keras_")
    except UserError:  # other tools leave files of that name too
        return False


def open_tensors(path: str) -> Tensors:
    """The backbone's tensors and any classifier's, under the original's names."""
    found: Tensors = {}
    strangers = []
    for stored_name, tensor in tensors.in_hdf5(path).items():
        if name := _original_name(stored_name):
            found[name] = tensor
        elif stored_name.startswith("layers/"):
            strangers.append(stored_name)
    tensors.require_bert(found, strangers, path, FORMAT)

    folder = os.path.dirname(path)
    head_path = os.path.join(folder, TASK_WEIGHTS)
    is_classifier = read_object(folder, "task.json").get("class_name") in _CLASSIFIERS
    if is_classifier and files.exists(head_path):
        head = tensors.in_hdf5(head_path)
        found["output_weights"] = head["layers/dense/vars/0"]
        found["output_bias"] = head["layers/dense/vars/1"]
    return tensors.in_original_shapes(found)


def _original_name(stored_name: str) -> str | None:
    stored_name = stored_name.replace("transformer_encoder/", "transformer_encoder_0/")
    match = re.fullmatch(r"layers/(.*)/vars/([01])", stored_name)
    layer = match and tensors.translate(match[1], _LAYERS)
    if not match or not layer:
        return None
    if layer.endswith("_embeddings"):
        return layer if match[2] == "0" else None
    leaves = ("gamma", "beta") if layer.endswith("LayerNorm") else ("kernel", "bias")
    return f"{layer}/{leaves[int(match[2])]}"


def describe(model: "StoredModel") -> None:
    """Gives the model the config, vocabulary and metadata that its preset states."""
    folder = model.folder
    if not is_in(folder):
        cause = "no preset's config.json is by it"
        raise tensors.unreadable(model.weight_paths[0], "a Keras weights file", cause)
    backbone = read_object(folder, "config.json")
    if backbone["class_name"] != "BertBackbone":
        raise tensors.unreadable(folder, FORMAT, f"it is a {backbone['class_name']}")
    config = {key: backbone["config"][theirs] for key, theirs in _CONFIG_KEYS.items()}
    model.take_config(config | {"hidden_act": "gelu", "exact_gelu": False})
    _describe_tokenizer(model)
    _describe_task(model, config["max_position_embeddings"])


def _describe_tokenizer(model: "StoredModel") -> None:
    folder = model.folder
    if files.exists(os.path.join(folder, VOCAB)):
        model.vocab_file = os.path.join(folder, VOCAB)
    settings = read_object(folder, "tokenizer.json").get("config", {})
    for key, usual in _BERT_TOKENIZER.items():
        if settings.get(key, usual) != usual:
            raise tensors.unreadable(folder, FORMAT, f"its tokenizer's {key} is {settings[key]!r}")
    lower = settings.get("lowercase")
    model.metadata = model.metadata.updated({"do_lower_case": lower})
    strips_accents = settings.get("strip_accents", False)
    if strips_accents and lower is False:
        raise tensors.unreadable(
            folder, FORMAT, "its tokenizer has strip_accents without lowercase"
        )
    if lower and not strips_accents:  # its default, though the weights were trained without them
        console.warn(
            f"In keras-hub, the tokenizer of {folder} keeps accents. Here they are stripped, as "
            "in the original BERT, so words with accents get other ids."
        )


def _describe_task(model: "StoredModel", positions: int) -> None:
    preprocessor = read_object(model.folder, "preprocessor.json").get("config", {})
    length = preprocessor.get("sequence_length")
    if length and 3 <= length <= positions:
        model.metadata.flags = {"max_seq_length": length}
    task = read_object(model.folder, "task.json")
    if task.get("class_name") in _CLASSIFIERS:
        if task["config"]["activation"] == "sigmoid":
            model.metadata.problem_type = "multi_label"
    elif task:  # BertMaskedLM's head has another GELU and epsilon than its encoder
        console.warn(
            f"The head of the {task['class_name']} in {model.folder} does not compute what "
            "BERT's does, and is left out."
        )
