"""The object-based checkpoints of TensorFlow's Model Garden. TF-Hub's models are its exports."""

import os
import re
from typing import Any

from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats import contents, tf_checkpoint
from bertlib.models.formats.contents import Description, Tensors

FORMAT = "a TensorFlow 2 (Model Garden) checkpoint"
SETTINGS_NAME = "params.yaml"

_SCOPE = r"(?:.*/)?"
_LAYER = r"(?:transformer|encoder)/(layer_\d+)"
# By a variable's name, since its key depends on what else was saved, and how it was nested.
_NAMES = {
    r"word_embeddings/embeddings": contents.WORDS,
    r"position_embedding/embeddings": "bert/embeddings/position_embeddings",
    r"type_embeddings/embeddings": "bert/embeddings/token_type_embeddings",
    r"embedding_postprocessor/position_embeddings": "bert/embeddings/position_embeddings",
    r"embedding_postprocessor/type_embeddings": "bert/embeddings/token_type_embeddings",
    r"embedding(?:s|_postprocessor)/layer_norm/(gamma|beta)": r"bert/embeddings/LayerNorm/\1",
    rf"{_LAYER}/self_attention/(query|key|value)/(\w+)": r"bert/encoder/\1/attention/self/\2/\3",
    rf"{_LAYER}/self_attention(?:/attention)?_output/(\w+)": (
        r"bert/encoder/\1/attention/output/dense/\2"
    ),
    rf"{_LAYER}/self_attention_layer_norm/(\w+)": r"bert/encoder/\1/attention/output/LayerNorm/\2",
    rf"{_LAYER}/(intermediate|output)/(kernel|bias)": r"bert/encoder/\1/\2/dense/\3",
    rf"{_LAYER}/output_layer_norm/(\w+)": r"bert/encoder/\1/output/LayerNorm/\2",
    r"pooler_transform/(kernel|bias)": r"bert/pooler/dense/\1",
    r"(cls/predictions/transform/(?:dense|LayerNorm)/\w+)": r"\1",
    r"cls/predictions/output_bias/bias": "cls/predictions/output_bias",
    r"((?:next_sentence|sentence_prediction)/(?:pooler_dense|logits)/\w+)": r"\1",
    r"(predictions/transform/logits/\w+)": r"\1",
}
_SCOPED_NAMES = {_SCOPE + pattern: name for pattern, name in _NAMES.items()}
# For a checkpoint that does not record names: what they were, by the keys of an encoder alone.
_KEYS = {
    r"(?:layer_with_weights-0|_embedding_layer)/(\w+)": r"word_embeddings/\1",
    r"(?:layer_with_weights-1|_position_embedding_layer)/(\w+)": r"position_embedding/\1",
    r"(?:layer_with_weights-2|_type_embedding_layer)/(\w+)": r"type_embeddings/\1",
    r"(?:layer_with_weights-3|_embedding_norm_layer)/(\w+)": r"embeddings/layer_norm/\1",
    r"(?:layer_with_weights-\d+|_pooler_layer)/(kernel|bias)": r"pooler_transform/\1",
    r"(\d+)/_attention(?:_layer/)?_output_dense/(.*)": r"layer_\1/self_attention_output/\2",
    r"(\d+)/_attention_layer/_(\w+)_dense/(.*)": r"layer_\1/self_attention/\2/\3",
    r"(\d+)/_attention_layer_norm/(.*)": r"layer_\1/self_attention_layer_norm/\2",
    r"(\d+)/_(\w+?)(?:_dense)?/(.*)": r"layer_\1/\2/\3",
}
_KEYS_BESIDE_ENCODER = {
    r"masked_lm/embedding_table": "word_embeddings/embeddings",
    r"masked_lm/(?:output_bias\.S)?bias": "cls/predictions/output_bias/bias",
    r"masked_lm/dense/(\w+)": r"cls/predictions/transform/dense/\1",
    r"masked_lm/layer_norm/(\w+)": r"cls/predictions/transform/LayerNorm/\1",
    r"(\w+)\.+(pooler_dense/\w+)": r"\1/\2",
}
_PART_OF_ENCODER = re.compile(r"(^|/)(transformer|encoder|embedding_projection|\w*layer_norm)/")
_OPTIMIZER_KEY = re.compile(r"\.OPTIMIZER_SLOT|(^|/)_?optimizer/")
# Heads that have a pooler of their own, and where their last layer goes. The first one counts.
_POOLED_HEADS = {"sentence_prediction": "", "next_sentence": "cls/seq_relationship/"}
_CONFIG_KEYS = {
    "hidden_activation": "hidden_act",
    "dropout_rate": "hidden_dropout_prob",
    "attention_dropout_rate": "attention_probs_dropout_prob",
    "initializer_range": "initializer_range",
}


def open_tensors(prefix: str) -> Tensors:
    return contents.in_original_shapes(_read(prefix)[0])


def describe(prefix: str) -> Description:
    task = _task_beside(prefix)
    tensors, warnings = _read(prefix)
    description = Description(contents.sizes_of(tensors), warnings=warnings)
    if encoder := task.get("model", {}).get("encoder"):
        kind = encoder.get("type")
        settings = encoder.get(kind, encoder)
        if kind not in (None, "bert", "bert_v2") or settings.get("norm_first"):
            cause = "norm_first" if settings.get("norm_first") else f"the encoder {kind}"
            raise contents.unreadable(prefix, FORMAT, f"its {SETTINGS_NAME} asks for {cause}")
        description.config |= {new: settings[k] for k, new in _CONFIG_KEYS.items() if k in settings}
    if "cls/tagger/output_weights" in tensors:
        description.metadata = {"problem_type": "tagging", "labels": task["class_names"]}
    return description


def _task_beside(prefix: str) -> dict[str, Any]:
    """The settings that Model Garden's trainer leaves in its folder."""
    import yaml

    path = os.path.join(os.path.dirname(prefix), SETTINGS_NAME)
    if not files.exists(path):
        return {}
    try:
        settings = yaml.safe_load(files.read_bytes(path).replace(b"!!python/tuple", b""))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not plain YAML. Restore the file, or move it away.") from error
    task = settings.get("task") if isinstance(settings, dict) else None
    return task if isinstance(task, dict) else {}


def _read(prefix: str) -> tuple[Tensors, list[str]]:
    # The last layers of a tagger and of a SQuAD model have one name, and can have one shape.
    task = _task_beside(prefix)
    token_head = None
    if task.get("class_names") or "n_best_size" in task:
        token_head = "cls/tagger/" if task.get("class_names") else "cls/squad/"
    return rename(tf_checkpoint.open_tensors(prefix), prefix, FORMAT, token_head)


def rename(
    stored: Tensors, place: str, format_name: str, token_head: str | None = None
) -> tuple[Tensors, list[str]]:
    """The tensors under the original's names but in their stored shapes, and warnings."""
    tensors: Tensors = {}
    unread = []
    names = tf_checkpoint.variable_names(stored)
    if not any(name.endswith("word_embeddings/embeddings") for name in names.values()):
        names = {key: _name_by_key(key) for key in stored}
    for key, name in names.items():
        if key not in stored or not stored[key].shape or _OPTIMIZER_KEY.search(key):
            continue
        original = contents.translate(name, _SCOPED_NAMES)
        if original in tensors:
            raise contents.unreadable(place, format_name, f"it has {name} twice, from two models")
        if original:
            tensors[original] = stored[key]
        else:
            unread.append(name)
    strangers = list(filter(_PART_OF_ENCODER.search, unread))
    contents.require_bert(tensors, strangers, place, format_name)
    _place_heads(tensors, token_head)
    unread += [name for name in tensors if not name.startswith(("bert/", "cls/", "output_"))]
    layers = ", ".join(list(dict.fromkeys(os.path.dirname(name) or name for name in unread))[:5])
    warning = f"{place} has layers beyond BERT whose use it does not show, left out here: {layers}."
    return {name: t for name, t in tensors.items() if name not in unread}, [warning] * bool(unread)


def _name_by_key(key: str) -> str:
    key = key.removesuffix(tf_checkpoint.KEY_SUFFIX)
    root, _, path = key.partition("/")
    path = path.removeprefix("_transformer_layers/")
    path = re.sub(r"^layer_with_weights-(\d+)(?=/_)", lambda block: str(int(block[1]) - 4), path)
    if root in ("model", "encoder") and (name := contents.translate(path, _KEYS)):
        return f"transformer/{name}"
    return contents.translate(key, _KEYS_BESIDE_ENCODER) or key


def _place_heads(tensors: Tensors, token_head: str | None) -> None:
    def move(layer: str, kernel: str, bias: str) -> None:
        if f"{layer}/kernel" in tensors:
            tensors[kernel] = tensors.pop(f"{layer}/kernel")
            tensors[bias] = tensors.pop(f"{layer}/bias")

    for head, scope in _POOLED_HEADS.items():
        has_logits = f"{head}/logits/kernel" in tensors
        # Under a head with its own pooler, that of the encoder was never trained.
        if has_logits or "bert/pooler/dense/kernel" not in tensors:
            move(f"{head}/pooler_dense", "bert/pooler/dense/kernel", "bert/pooler/dense/bias")
        if has_logits:
            move(f"{head}/logits", f"{scope}output_weights", f"{scope}output_bias")
            break
    if token_head:
        last_layer = "predictions/transform/logits"
        move(last_layer, f"{token_head}output_weights", f"{token_head}output_bias")
