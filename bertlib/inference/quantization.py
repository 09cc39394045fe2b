"""Turns an ONNX graph's dense layers and embeddings into 8-bit integers.

A few channels of BERT's activations are tens of times larger than the rest, and one scale for all
would round the others away. So each channel is first divided by a factor, by which its weights are
multiplied (Xiao et al. 2023, SmoothQuant). Factors and scales come from sample batches, and are
then fixed, so that no text's result depends on its neighbours.
"""

import os
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from bertlib.inference import calibration, engines
from bertlib.inference.engines import Arrays

_FEWEST_OUTPUTS = 8  # a head's last layer costs nothing in float
_STRENGTHS = (0.5, 0.7, 0.85)  # how much of the channels' spread moves into the weights
_NEAR_BEST = 1.2
_MOST_ERROR = 0.1  # a layer that rounding would move further stays in float
_ROOM_FOR_FEW = 2
_SAMPLE_ROWS, _MOST_ROWS = 8, 512  # of each batch, and of all
_TINY = 1e-5


class _Seen(NamedTuple):
    """What a layer's input [tokens, channels] held."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray  # a sample
    is_one_a_text: bool


class _Rounding(NamedTuple):
    factors: np.ndarray  # [channels]
    scale: np.float32
    zero: np.uint8


def quantize(source: str, target: str, samples: list[Arrays], levels: int, engine: str) -> str:
    """Writes one ONNX file. `levels` is a weight's largest integer. Says how far the two agree."""
    exact = engines.load(source)
    onnx.save(_rounded(source, samples, levels), target)
    return calibration.agreement(exact, engines.load(target, engine), samples)


def _rounded(path: str, batches: list[Arrays], levels: int) -> onnx.ModelProto:
    model = onnx.load(path)
    graph = _Graph(model.graph)
    layers: dict[str, list[Any]] = {}  # query, key and value share their input
    # OpenVINO folds a norm's gains and our factors into the rounding, wrongly if they are negative.
    signs = {}
    for node in model.graph.node:
        if node.op_type == "Gemm" and len(graph.arrays.get(node.input[1], ())) >= _FEWEST_OUTPUTS:
            layers.setdefault(node.input[0], []).append(node)
        elif node.op_type == "LayerNormalization":
            signs[node.output[0]] = np.copysign(1, graph.arrays[node.input[1]])
    for name, seen in _observe(path, list(layers), batches).items():
        weights = np.concatenate([graph.arrays[node.input[1]] for node in layers[name]])
        choices = [_rounding(seen, weights, each, signs.get(name, 1)) for each in _STRENGTHS]
        errors = [_error(seen.rows, weights, choice, levels) for choice in choices]
        if min(errors) < _MOST_ERROR:
            # The weights' errors are the same for every token, and so do not average out.
            weakest = np.argmax(np.less_equal(errors, _NEAR_BEST * min(errors)))
            graph.round_layers(layers[name], seen, choices[weakest], levels)
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0].endswith("_embeddings"):
            graph.round_table(node)
    graph.finish()
    return model


def _observe(path: str, names: list[str], batches: list[Arrays]) -> dict[str, _Seen]:
    probe = onnx.load(path, load_external_data=False)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, os.path.dirname(path))
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options)
    rng = np.random.default_rng(0)
    seen: dict[str, _Seen] = {}
    for batch in batches:
        inputs = {value.name: batch[value.name] for value in session.get_inputs()}
        for name, rows in zip(names, session.run(names, inputs), strict=True):
            low, high, sample, is_one = seen.get(name) or (rows[0], rows[0], rows[:0], True)
            seen[name] = _Seen(
                np.minimum(low, rows.min(axis=0)),
                np.maximum(high, rows.max(axis=0)),
                np.concatenate([sample, rng.permutation(rows)[:_SAMPLE_ROWS]])[-_MOST_ROWS:],
                is_one and len(rows) == 1,
            )
    return seen


def _rounding(seen: _Seen, weights: np.ndarray, strength: float, signs: Any) -> _Rounding:
    own, theirs = np.maximum(seen.high, -seen.low), np.abs(weights).max(axis=0)
    own = np.maximum(own, np.median(own))  # a quiet channel may only have been lucky
    factors = signs * (own + _TINY) ** strength / (theirs + _TINY) ** (1 - strength)
    ends = np.stack([seen.low, seen.high]) / factors
    low, high = ends.min(initial=0), ends.max(initial=_TINY)
    scale = (high - low) / 255
    # Few rows, as of [CLS] alone in the last layer, show little of the range.
    room = _ROOM_FOR_FEW if seen.is_one_a_text else 1
    return _Rounding(factors, np.float32(scale * room), np.uint8(round(-low / scale)))


def _round_rows(matrix: np.ndarray, levels: int, least: Any = 0) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and a scale for each row."""
    scales = np.maximum(np.abs(matrix).max(axis=1), _TINY) / np.float32(levels)
    scales = np.maximum(scales, least).astype(np.float32)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales


def _error(rows: np.ndarray, weights: np.ndarray, rounding: _Rounding, levels: int) -> float:
    """How far rounding moves a product, beside how much that varies from token to token."""
    integers, scales = _round_rows(weights * rounding.factors, levels)
    rounded = np.rint(rows / rounding.factors / rounding.scale) * rounding.scale
    exact = rows @ weights.T
    change = rounded @ integers.T.astype(np.float32) * scales - exact
    return float(np.sqrt(change.var(axis=0).sum() / (exact.var(axis=0).sum() + _TINY)))


class _Graph:
    """Puts new nodes before old ones, which keeps the graph in order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._before: dict[str, list[onnx.NodeProto]] = {}  # by the old node's output

    def _add(self, old: onnx.NodeProto, op_type: str, *inputs: Any, **attributes: Any) -> str:
        nodes = self._before.setdefault(old.output[0], [])
        name = f"{old.output[0]}/int8_{len(nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{i}" for i, x in enumerate(inputs)]
        self.arrays |= {n: np.asarray(x) for n, x in zip(names, inputs, strict=True) if n is not x}
        nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def round_layers(self, nodes: list[Any], seen: _Seen, rounding: _Rounding, levels: int) -> None:
        factors, scale, zero = rounding
        smooth = self._add(nodes[0], "Mul", nodes[0].input[0], 1 / factors)
        rounded = self._add(nodes[0], "QuantizeLinear", smooth, scale, zero)
        for node in nodes:
            weights = self.arrays[node.input[1]]
            bias = self.arrays[node.input[2]] if len(node.input) > 2 else 0
            least = np.abs(bias) / scale / 2**30  # so that the bias fits into 32 bits
            integers, scales = _round_rows(weights * factors, levels, least)
            # The bias takes up what the weights' rounding does to the average token.
            lost = weights - integers * scales[:, None] / factors
            bias = bias + lost @ seen.rows.mean(axis=0)
            whole_bias = np.rint(bias / (scale * scales)).astype(np.int32)
            zeros = np.zeros(len(scales), np.int8)
            node.input[:] = [
                self._add(node, "DequantizeLinear", rounded, scale, zero),
                self._add(node, "DequantizeLinear", integers, scales, zeros, axis=0),
                self._add(node, "DequantizeLinear", whole_bias, scale * scales, axis=0),
            ]

    def round_table(self, node: onnx.NodeProto) -> None:
        (table, ids), node.op_type = node.input, "Mul"
        integers, scales = _round_rows(self.arrays[table], 127)
        rows = self._add(node, "Gather", integers, ids)
        node.input[:] = [
            self._add(node, "Cast", rows, to=onnx.TensorProto.FLOAT),
            self._add(node, "Gather", scales[:, None], ids),
        ]
        node.ClearField("attribute")

    def finish(self) -> None:
        graph = self._graph
        nodes = [new for old in graph.node for new in (*self._before.get(old.output[0], ()), old)]
        used = {name for node in nodes for name in node.input}
        arrays = [
            numpy_helper.from_array(x, name) for name, x in self.arrays.items() if name in used
        ]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, arrays))
