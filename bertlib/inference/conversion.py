"""Turns a function of a model into an ONNX graph."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tf2onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper, save_model

from bertlib.frameworks import keras, tf
from bertlib.inference.batching import Arrays
from bertlib.nn import mode
from bertlib.nn.layout import Layout, UnpaddedLayout
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import PretrainedModel, Tensors

OPSET = 17

_ONE_AT_A_TIME = threading.Lock()  # `_converting` changes what all threads share


class _WithoutPadding(Mode):
    """Only attention sees the padding, as with `unpadded`, but nothing is handed to XLA.

    A server's batches are of mixed lengths, and would be a third padding.
    """

    def layout(self, mask: tf.Tensor, first: tf.Tensor | int = 0) -> Layout:
        return UnpaddedLayout(mask, first)


def write_function(
    path: str, model: PretrainedModel, function: Callable, options: dict[str, Any], sample: Arrays
) -> None:
    """Writes the graph of `function(model, batch, mode, **options)`, for inputs of any size.

    The weights get a file of their own, which engines map into memory.
    """
    specs = {name: tf.TensorSpec([None] * x.ndim, x.dtype) for name, x in sample.items()}
    unpadded = _WithoutPadding()
    graph = convert(model, lambda batch: function(model, batch, unpadded, **options), specs)
    save_model(graph, path, save_as_external_data=True, location="weights")


def convert(
    model: PretrainedModel,
    function: Callable[[Tensors], Tensors],
    specs: Mapping[str, tf.TensorSpec],
) -> ModelProto:
    """Gives a graph with the inputs of `specs`, and with those of the weights that it uses."""
    # tf2onnx copies a graph's constants so often that BERT-Base can exhaust the memory. So the
    # weights pass through it as inputs, and get their values afterwards.
    weights = model.named_weights()
    signature = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
    signature += [tf.TensorSpec(weight.shape, name=name) for name, weight in weights.items()]

    def outputs(*tensors: tf.Tensor) -> Tensors:
        inputs = dict(zip(specs, tensors[: len(specs)], strict=True))
        values = list(zip(weights.values(), tensors[len(specs) :], strict=True))
        with keras.StatelessScope(values):
            return function(inputs)

    with _ONE_AT_A_TIME, _converting(model):
        converted, _ = tf2onnx.convert.from_function(
            tf.function(outputs, autograph=False),
            signature,
            opset=OPSET,
            custom_op_handlers={"PyFuncStateless": (_as_named_op, []), "MatMul": (_as_gemm, [])},
        )
    del converted.graph.input[len(specs) :]
    _add_weights(converted.graph, {name: weight.numpy() for name, weight in weights.items()})
    return converted


def _as_named_op(_graph: Any, node: Any, *_: Any) -> None:
    _retype(node, *json.loads(node.get_attr_value("token")))


def _as_gemm(_graph: Any, node: Any, *_: Any) -> None:
    flags = {f"trans{x.upper()}": node.get_attr_value(f"transpose_{x}", 0) for x in "ab"}
    _retype(node, "Gemm", flags)


def _retype(node: Any, op_type: str, attributes: dict[str, Any]) -> None:
    node.attr.clear()
    node.type = op_type
    for name, value in attributes.items():
        node.set_attr(name, value)


def _add_weights(graph: GraphProto, arrays: dict[str, np.ndarray]) -> None:
    """A dense layer becomes one Gemm, with its matrix as [outputs, inputs], as engines want it."""
    readers: dict[str, list[NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    for node in [node for node in graph.node if node.op_type == "Gemm" and node.input[1] in arrays]:
        if not helper.get_node_attr_value(node, "transB"):
            arrays[f"{node.input[1]}.T"] = arrays[node.input[1]].T
            node.input[1] += ".T"
            next(each for each in node.attribute if each.name == "transB").i = 1
        match readers.get(node.output[0]):
            case [adder] if adder.op_type == "Add" and adder.input[1] in arrays:
                node.input.append(adder.input[1])
                node.output[0] = adder.output[0]
                graph.node.remove(adder)
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(arrays[n], n) for n in arrays if n in used)


@contextlib.contextmanager
def _converting(model: PretrainedModel) -> Iterator[None]:
    """The graph is in float32, whatever the model was trained in."""
    policies = [(layer, layer.dtype_policy) for layer in model._flatten_layers()]
    log_level = logging.root.manager.disable
    token = mode.is_converting.set(True)
    logging.disable(logging.WARNING)  # the converter's advice does not apply here
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy
        logging.disable(log_level)
        mode.is_converting.reset(token)
