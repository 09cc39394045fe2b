"""The checkpoints of TensorFlow's Model Garden, and its exports, the SavedModels of TF-Hub.

A SavedModel's graph is read for its settings, and never run.
"""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models.formats import tensors
from bertlib.models.formats.tensors import Tensors

if TYPE_CHECKING:
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

    from bertlib.models.stored_model import StoredModel

SETTINGS_NAME = "params.yaml"
GRAPH_NAME = "saved_model.pb"
VARIABLES = os.path.join("variables", "variables")

_CHECKPOINT = "a TensorFlow 2 (Model Garden) checkpoint"
_SAVED_MODEL = "a SavedModel"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_SCOPE = r"(?:.*/)?"
_LAYER = r"(?:transformer|encoder)/(layer_\d+)"
# By a variable's name, since its key depends on what else was saved, and how it was nested.
_NAMES = {
    r"word_embeddings/embeddings": tensors.WORDS,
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
# By the operations between a layer's two feed-forward products, apart from plain arithmetic.
_ACTIVATIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("Pow", "Tanh"): {"hidden_act": "gelu", "exact_gelu": False},
    ("Erf",): {"hidden_act": "gelu", "exact_gelu": True},
    ("Erfc",): {"hidden_act": "gelu", "exact_gelu": True},
    ("Relu",): {"hidden_act": "relu"},
}
_NONLINEAR = re.compile(r"Pow|Tanh|Erfc?|\w*[Ee]lu6?|Sigmoid|Soft\w+|Exp|Maximum|Square")
_QUERY = r"(self_attention|attention/self)/query/"
_NORM = r"(self_attention_layer_norm|attention/output/LayerNorm)/"


def open_checkpoint(prefix: str) -> Tensors:
    """The tensors of an object-based checkpoint, under the original's names."""
    found, _ = _read_checkpoint(prefix)
    return tensors.in_original_shapes(found)


def describe_checkpoint(model: "StoredModel") -> None:
    """Gives the model the config and labels that the shapes and params.yaml show."""
    prefix = model.weight_paths[0]
    task = _task_beside(prefix)
    found, unread = _read_checkpoint(prefix)
    config: dict[str, Any] = tensors.sizes_of(found)
    if encoder := task.get("model", {}).get("encoder"):
        kind = encoder.get("type")
        settings = encoder.get(kind, encoder)
        if kind not in (None, "bert", "bert_v2") or settings.get("norm_first"):
            cause = "norm_first" if settings.get("norm_first") else f"the encoder {kind}"
            raise tensors.unreadable(prefix, _CHECKPOINT, f"its {SETTINGS_NAME} asks for {cause}")
        config |= {ours: settings[key] for key, ours in _CONFIG_KEYS.items() if key in settings}
    _warn_of_unread(prefix, unread)
    model.take_config(config)
    if "cls/tagger/output_weights" in found:
        tagger = {"problem_type": "tagging", "labels": task["class_names"]}
        model.metadata = model.metadata.updated(tagger)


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


def _read_checkpoint(prefix: str) -> tuple[Tensors, list[str]]:
    # The last layers of a tagger and of a SQuAD model have one name, and can have one shape.
    task = _task_beside(prefix)
    token_head = None
    if task.get("class_names"):
        token_head = "cls/tagger/"
    elif "n_best_size" in task:
        token_head = "cls/squad/"
    return _rename(tensors.in_checkpoint(prefix), prefix, _CHECKPOINT, token_head)


def _rename(
    stored: Tensors, place: str, format_name: str, token_head: str | None = None
) -> tuple[Tensors, list[str]]:
    """The tensors under the original's names but in their stored shapes, and those left out."""
    names = _variable_names(stored)
    if not any(name.endswith("word_embeddings/embeddings") for name in names.values()):
        names = {key: _name_by_key(key) for key in stored}
    found: Tensors = {}
    unread = []
    for key, name in names.items():
        if key not in stored or not stored[key].shape or _OPTIMIZER_KEY.search(key):
            continue
        original = tensors.translate(name, _SCOPED_NAMES)
        if original in found:
            raise tensors.unreadable(place, format_name, f"it has {name} twice, from two models")
        if original:
            found[original] = stored[key]
        else:
            unread.append(name)
    strangers = [name for name in unread if _PART_OF_ENCODER.search(name)]
    tensors.require_bert(found, strangers, place, format_name)
    _place_heads(found, token_head)
    unread += [name for name in found if not name.startswith(("bert/", "cls/", "output_"))]
    return {name: tensor for name, tensor in found.items() if name not in unread}, unread


def _warn_of_unread(place: str, names: list[str]) -> None:
    if layers := list(dict.fromkeys(os.path.dirname(name) or name for name in names)):
        console.warn(
            f"{place} has layers beyond BERT whose use it does not show, left out here: "
            f"{', '.join(layers[:5])}."
        )


def _variable_names(stored: Tensors) -> dict[str, str]:
    """By key, the names that an object-based checkpoint's variables had in their model."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    if _OBJECT_GRAPH not in stored:
        return {}
    graph = TrackableObjectGraph.FromString(stored[_OBJECT_GRAPH].read())
    return {
        value.checkpoint_key: value.full_name for node in graph.nodes for value in node.attributes
    }


def _name_by_key(key: str) -> str:
    key = key.removesuffix(tensors.KEY_SUFFIX)
    root, _, path = key.partition("/")
    path = path.removeprefix("_transformer_layers/")
    path = re.sub(r"^layer_with_weights-(\d+)(?=/_)", lambda block: str(int(block[1]) - 4), path)
    if root in ("model", "encoder") and (name := tensors.translate(path, _KEYS)):
        return f"transformer/{name}"
    return tensors.translate(key, _KEYS_BESIDE_ENCODER) or key


def _place_heads(found: Tensors, token_head: str | None) -> None:
    def move(layer: str, kernel: str, bias: str) -> None:
        if f"{layer}/kernel" in found:
            found[kernel] = found.pop(f"{layer}/kernel")
            found[bias] = found.pop(f"{layer}/bias")

    for head, scope in _POOLED_HEADS.items():
        has_logits = f"{head}/logits/kernel" in found
        # Under a head with its own pooler, that of the encoder was never trained.
        if has_logits or "bert/pooler/dense/kernel" not in found:
            move(f"{head}/pooler_dense", "bert/pooler/dense/kernel", "bert/pooler/dense/bias")
        if has_logits:
            move(f"{head}/logits", f"{scope}output_weights", f"{scope}output_bias")
            break
    if token_head:
        last_layer = "predictions/transform/logits"
        move(last_layer, f"{token_head}output_weights", f"{token_head}output_bias")


def enclosing_saved_model(path: str) -> str | None:
    """The graph's file, if the path names a SavedModel's variables. Alone, they show less."""
    match = re.fullmatch(r"(|.*?/)variables(/|/variables(\.index|\.data-[\w-]+)?)?", path)
    if not match:
        return None
    graph = match[1] + GRAPH_NAME
    return graph if files.exists(graph) and tensors.is_object_based(match[1] + VARIABLES) else None


def open_saved_model(path: str) -> Tensors:
    """The tensors of the SavedModel with this graph file, under the original's names."""
    stored = _variables_beside(path)
    if _OBJECT_GRAPH not in stored:  # TensorFlow 1 modules have the original's names
        return stored
    found, _ = _rename(stored, path, _SAVED_MODEL)
    return tensors.in_original_shapes(found)


def _variables_beside(path: str) -> Tensors:
    prefix = os.path.join(os.path.dirname(path), VARIABLES)
    if not files.exists(prefix + ".index"):
        cause = f"there is no {VARIABLES}.index with its weights"
        raise tensors.unreadable(path, _SAVED_MODEL, cause)
    return tensors.in_checkpoint(prefix)


def describe_saved_model(model: "StoredModel") -> None:
    """Gives the model the config, vocabulary and casing that its graph and assets show."""
    path = model.weight_paths[0]
    stored = _variables_beside(path)
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graph = SavedModel.FromString(files.read_bytes(path)).meta_graphs[0]
    if _OBJECT_GRAPH in stored:
        found, unread = _rename(stored, path, _SAVED_MODEL)
        _warn_of_unread(path, unread)
        model.metadata.do_lower_case = _casing_variable(stored)
    else:
        found = stored
        tensors.require_bert(found, [], path, _SAVED_MODEL)
        model.metadata.do_lower_case = _casing_constant(graph)
    model.vocab_file = _vocab_asset(path) or model.vocab_file

    sizes = tensors.sizes_of(found)
    functions = [function.node_def for function in graph.graph_def.library.function]
    for nodes in (graph.graph_def.node, *functions):
        if settings := _layer_settings(nodes, path, sizes["hidden_size"]):
            break
    model.take_config(settings | sizes)


def _vocab_asset(path: str) -> str | None:
    """An asset keeps the name that it had when it was exported."""
    folder = os.path.join(os.path.dirname(path), "assets")
    names = [name for name in files.list_dir(folder) if re.fullmatch(r"[^.]*vocab.*\.txt", name)]
    return os.path.join(folder, names[0]) if len(names) == 1 else None


def _casing_variable(stored: Tensors) -> bool | None:
    """Under a hub.KerasLayer, the flag is keyed by its name, which is just "Variable"."""
    keys = [key for key in stored if re.search(r"(^do_lower_case|/Variable:0)/", key)]
    values = [stored[key].read() for key in keys]
    flags = [value for value in values if value.dtype == bool]
    return bool(flags[0]) if len(flags) == 1 else None


def _casing_constant(graph: "MetaGraphDef") -> bool | None:
    output = graph.signature_def["tokenization_info"].outputs["do_lower_case"].name
    for node in graph.graph_def.node:
        if f"{node.name}:0" == output:
            return next(iter(node.attr["value"].tensor.bool_val), None)
    return None


def _layer_settings(nodes: Sequence["NodeDef"], place: str, hidden_size: int) -> dict[str, Any]:
    """What the first layer among these nodes shows. They are listed in the order of their use."""

    def first(pattern: str, operations: str, start: int = 0) -> int | None:
        for index, node in enumerate(nodes[start:], start):
            if re.fullmatch(operations, node.op) and re.search(f"(^|/){pattern}", node.name):
                return index
        return None

    def constant(pattern: str) -> float | None:
        index = first(pattern, "Const")
        if index is None:
            return None
        tensor = nodes[index].attr["value"].tensor
        return next(iter([*tensor.float_val, *tensor.int_val]), None)

    product = "MatMul|Einsum"
    query = first(_QUERY, product)
    norm = first(_NORM, "Mean|FusedBatchNorm.*")
    widening = first("intermediate/", product)
    narrowing = widening and first("output/", product, widening)
    if query is None or norm is None or narrowing is None:
        return {}
    if norm < query:
        raise tensors.unreadable(place, _SAVED_MODEL, "its layers normalize first (norm_first)")
    operations = tuple(n.op for n in nodes[widening:narrowing] if _NONLINEAR.fullmatch(n.op))
    if operations and operations not in _ACTIVATIONS:
        raise tensors.unreadable(
            place, _SAVED_MODEL, f"its activation uses {', '.join(operations)}"
        )
    settings = dict(_ACTIVATIONS.get(operations, {}))
    if epsilon := constant(_NORM + "batchnorm/add/y") or nodes[norm].attr["epsilon"].f:
        settings["layer_norm_eps"] = float(f"{epsilon:.6g}")
    if scale := constant(r"(self_attention|attention/self)/Mul/y"):  # 1 / sqrt(a head's size)
        settings["num_attention_heads"] = round(hidden_size * scale**2)
    return settings
