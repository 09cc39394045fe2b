"""The SavedModels of TF-Hub and Kaggle. The graph is read for its settings, and never run."""

import os
import re
from collections.abc import Sequence
from typing import Any

from bertlib.data import files
from bertlib.models.formats import contents, model_garden, tf_checkpoint
from bertlib.models.formats.contents import Description, Tensors

FORMAT = "a SavedModel"
FILE_NAME = "saved_model.pb"
PREFIX = os.path.join("variables", "variables")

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


def enclosing(path: str) -> str | None:
    """The SavedModel, if the path names the variables of one. Alone, they would show less."""
    match = re.fullmatch(r"(|.*?/)variables(/|/variables(\.index|\.data-[\w-]+)?)?", path)
    is_whole = match and files.exists(match[1] + FILE_NAME)
    if match and is_whole and tf_checkpoint.is_object_based(match[1] + PREFIX):
        return match[1] + FILE_NAME
    return None


def open_tensors(path: str) -> Tensors:
    stored = _stored(path)
    if tf_checkpoint.OBJECT_GRAPH not in stored:  # TensorFlow 1 modules have the original's names
        return stored
    return contents.in_original_shapes(model_garden.rename(stored, path, FORMAT)[0])


def _stored(path: str) -> Tensors:
    prefix = os.path.join(os.path.dirname(path), PREFIX)
    if not files.exists(prefix + ".index"):
        raise contents.unreadable(path, FORMAT, f"there is no {PREFIX}.index with its weights")
    return tf_checkpoint.open_tensors(prefix)


def describe(path: str) -> Description:
    stored = _stored(path)
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graph = SavedModel.FromString(files.read_bytes(path)).meta_graphs[0]
    description = Description(vocab_file=_vocab_file(path))
    if tf_checkpoint.OBJECT_GRAPH in stored:
        tensors, description.warnings = model_garden.rename(stored, path, FORMAT)
        casing = _casing_variable(stored)
    else:
        contents.require_bert(tensors := stored, [], path, FORMAT)
        casing = _casing_constant(graph)
    description.metadata = {"do_lower_case": casing}
    description.config = contents.sizes_of(tensors)
    functions = (function.node_def for function in graph.graph_def.library.function)
    for nodes in (graph.graph_def.node, *functions):
        if settings := _layer_settings(nodes, path, description.config["hidden_size"]):
            description.config = settings | description.config
            break
    return description


def _vocab_file(path: str) -> str | None:
    """An asset keeps the name that it had when it was exported."""
    folder = os.path.join(os.path.dirname(path), "assets")
    names = [name for name in files.list_dir(folder) if re.fullmatch(r"[^.]*vocab.*\.txt", name)]
    return os.path.join(folder, names[0]) if len(names) == 1 else None


def _casing_variable(stored: Tensors) -> bool | None:
    """Under a hub.KerasLayer, the flag is keyed by its name, which is just "Variable"."""
    keys = [key for key in stored if re.search(r"(^do_lower_case|/Variable:0)/", key)]
    flags = [value for key in keys if (value := stored[key].read()).dtype == bool]
    return bool(flags[0]) if len(flags) == 1 else None


def _casing_constant(graph: Any) -> bool | None:
    output = graph.signature_def["tokenization_info"].outputs["do_lower_case"].name
    constants = (node for node in graph.graph_def.node if f"{node.name}:0" == output)
    return next((flag for node in constants for flag in node.attr["value"].tensor.bool_val), None)


def _layer_settings(nodes: Sequence[Any], place: str, hidden_size: int) -> dict[str, Any]:
    """What the first layer among these nodes shows. They are listed in the order of their use."""

    def first(pattern: str, operations: str, start: int = 0) -> int | None:
        for index, node in enumerate(nodes[start:], start):
            if re.fullmatch(operations, node.op) and re.search(f"(^|/){pattern}", node.name):
                return index
        return None

    def constant(pattern: str) -> Any:
        index = first(pattern, "Const")
        tensor = None if index is None else nodes[index].attr["value"].tensor
        return tensor and next(iter([*tensor.float_val, *tensor.int_val]), None)

    product = "MatMul|Einsum"
    query, norm = first(_QUERY, product), first(_NORM, "Mean|FusedBatchNorm.*")
    widening = first("intermediate/", product)
    narrowing = widening and first("output/", product, widening)
    if query is None or norm is None or narrowing is None:
        return {}
    if norm < query:
        raise contents.unreadable(place, FORMAT, "its layers normalize first (norm_first)")
    operations = tuple(n.op for n in nodes[widening:narrowing] if _NONLINEAR.fullmatch(n.op))
    if operations and operations not in _ACTIVATIONS:
        raise contents.unreadable(place, FORMAT, f"its activation uses {', '.join(operations)}")
    settings = dict(_ACTIVATIONS.get(operations, {}))
    if epsilon := constant(_NORM + "batchnorm/add/y") or nodes[norm].attr["epsilon"].f:
        settings["layer_norm_eps"] = float(f"{epsilon:.6g}")
    if scale := constant(r"(self_attention|attention/self)/Mul/y"):  # 1 / sqrt(a head's size)
        settings["num_attention_heads"] = round(hidden_size * scale**2)
    return settings
