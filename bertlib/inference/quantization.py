"""Quantizes an ONNX graph's dense layers and embeddings to 8-bit integers.

A few channels of BERT's activations are tens of times larger than the rest, and one scale for all
would round the others away. So each channel is first divided by a factor, by which its weights are
multiplied (Xiao et al. 2023, SmoothQuant). Factors and scales come from sample batches, and are
then fixed, so that no text's result depends on its neighbours.
"""

import collections
import os
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bertlib import hardware
from bertlib.errors import ModelFailure
from bertlib.inference.batching import Arrays, require_finite

_FEWEST_OUTPUTS = 8  # a head's last layer costs nothing in float
_STRENGTHS = (0.5, 0.7, 0.85)  # how much of the channels' spread moves into the weights
_NEAR_BEST = 1.2
_MOST_ERROR = 0.1  # a layer that quantization would move further stays in float
_ROOM_FOR_FEW = 2
_SAMPLE_ROWS = 8  # of each batch
_MOST_ROWS = 512
_TINY = 1e-5
_MOST_CHANGE = 0.25  # as a share of the outputs' size


class _Activations(NamedTuple):
    """What a layer's input [tokens, channels] held."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray  # a sample
    is_one_a_text: bool


class _Quantizer(NamedTuple):
    factors: np.ndarray  # [channels]
    scale: np.float32
    zero: np.uint8


def quantize(source: str, target: str, samples: list[Arrays], levels: int, engine: str) -> str:
    """Writes `source` in int8 as one ONNX file, and says in words how far the two agree.

    `samples` set the scales, and `levels` is a weight's largest integer.
    """
    exact = hardware.load_onnx(source)
    onnx.save(_quantized(source, samples, levels), target)
    return _agreement(exact, hardware.load_onnx(target, engine), samples)


def _agreement(exact: hardware.Run, quantized: hardware.Run, samples: list[Arrays]) -> str:
    errors: dict[str, float] = collections.defaultdict(float)  # sums of squares, by output
    sizes: dict[str, float] = collections.defaultdict(float)
    same: list[bool] = []
    for batch in samples:
        wanted = exact(batch)
        got = require_finite(quantized(batch))
        for name in wanted.keys() - {"loss"}:
            errors[name] += float(np.square(wanted[name] - got[name]).sum())
            sizes[name] += float(np.square(wanted[name]).sum())
            if name in ("scores", "probabilities") and wanted[name].shape[-1] > 1:
                same += (wanted[name].argmax(-1) == got[name].argmax(-1)).ravel().tolist()
    change = max(np.sqrt(errors[name] / (sizes[name] or 1)) for name in errors)
    if change > _MOST_CHANGE:
        raise ModelFailure(
            f"int8 would move this model's outputs by {change:.0%}, and at most {_MOST_CHANGE:.0%} "
            "is allowed. Use float32, or give a --calibration_file with texts like those to come."
        )
    labels = f", and agrees with float32 on {np.mean(same):.1%} of the labels" if same else ""
    return f"On {len(samples)} calibration texts, int8 moves the outputs by {change:.1%}{labels}"


def _quantized(path: str, batches: list[Arrays], levels: int) -> onnx.ModelProto:
    model = onnx.load(path)
    graph = _Graph(model.graph)
    layers: dict[str, list[onnx.NodeProto]] = {}  # query, key and value share their input
    # OpenVINO folds a norm's gains and our factors into the scales, wrongly if they are negative.
    signs = {}
    for node in model.graph.node:
        if node.op_type == "Gemm" and len(graph.arrays.get(node.input[1], ())) >= _FEWEST_OUTPUTS:
            layers.setdefault(node.input[0], []).append(node)
        elif node.op_type == "LayerNormalization":
            signs[node.output[0]] = np.copysign(1, graph.arrays[node.input[1]])
    for name, seen in _observe(path, list(layers), batches).items():
        weights = np.concatenate([graph.arrays[node.input[1]] for node in layers[name]])
        choices = [_quantizer(seen, weights, each, signs.get(name, 1)) for each in _STRENGTHS]
        errors = [_error(seen.rows, weights, choice, levels) for choice in choices]
        if min(errors) < _MOST_ERROR:
            # The weights' errors are the same for every token, and so do not average out.
            weakest = np.argmax(np.less_equal(errors, _NEAR_BEST * min(errors)))
            graph.quantize_layers(layers[name], seen, choices[weakest], levels)
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0].endswith("_embeddings"):
            graph.quantize_table(node)
    graph.finish()
    return model


def _observe(path: str, names: list[str], batches: list[Arrays]) -> dict[str, _Activations]:
    import onnxruntime  # only after `hardware` has turned its usage reports off

    probe = onnx.load(path, load_external_data=False)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = hardware.onnxruntime_options()
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, os.path.dirname(path))
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options)
    rng = np.random.default_rng(0)
    seen: dict[str, _Activations] = {}
    for batch in batches:
        inputs = {value.name: batch[value.name] for value in session.get_inputs()}
        for name, rows in zip(names, session.run(names, inputs), strict=True):
            low, high, sample, is_one = seen.get(name) or (rows[0], rows[0], rows[:0], True)
            seen[name] = _Activations(
                np.minimum(low, rows.min(axis=0)),
                np.maximum(high, rows.max(axis=0)),
                np.concatenate([sample, rng.permutation(rows)[:_SAMPLE_ROWS]])[-_MOST_ROWS:],
                is_one and len(rows) == 1,
            )
    return seen


def _quantizer(
    seen: _Activations, weights: np.ndarray, strength: float, signs: np.ndarray | int
) -> _Quantizer:
    peaks = np.maximum(seen.high, -seen.low)
    peaks = np.maximum(peaks, np.median(peaks))  # a quiet channel may only have been lucky
    weight_peaks = np.abs(weights).max(axis=0)
    factors = signs * (peaks + _TINY) ** strength / (weight_peaks + _TINY) ** (1 - strength)
    ends = np.stack([seen.low, seen.high]) / factors
    low, high = ends.min(initial=0), ends.max(initial=_TINY)
    scale = (high - low) / 255
    # Few rows, as of [CLS] alone in the last layer, show little of the range.
    room = _ROOM_FOR_FEW if seen.is_one_a_text else 1
    return _Quantizer(factors, np.float32(scale * room), np.uint8(round(-low / scale)))


def _quantize_rows(
    matrix: np.ndarray, levels: int, least: np.ndarray | int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and a scale for each row."""
    scales = np.maximum(np.abs(matrix).max(axis=1), _TINY) / np.float32(levels)
    scales = np.maximum(scales, least).astype(np.float32)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales


def _error(rows: np.ndarray, weights: np.ndarray, quantizer: _Quantizer, levels: int) -> float:
    """How far quantization moves a product, beside how much that varies from token to token."""
    integers, scales = _quantize_rows(weights * quantizer.factors, levels)
    quantized = np.rint(rows / quantizer.factors / quantizer.scale) * quantizer.scale
    exact = rows @ weights.T
    change = quantized @ integers.T.astype(np.float32) * scales - exact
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
        names = []
        for index, value in enumerate(inputs):  # another node's output, or a constant
            if isinstance(value, str):
                names.append(value)
            else:
                names.append(f"{name}_{index}")
                self.arrays[names[-1]] = np.asarray(value)
        nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def quantize_layers(
        self, nodes: list[onnx.NodeProto], seen: _Activations, quantizer: _Quantizer, levels: int
    ) -> None:
        factors, scale, zero = quantizer
        smooth = self._add(nodes[0], "Mul", nodes[0].input[0], 1 / factors)
        quantized = self._add(nodes[0], "QuantizeLinear", smooth, scale, zero)
        for node in nodes:
            weights = self.arrays[node.input[1]]
            bias = self.arrays[node.input[2]] if len(node.input) > 2 else 0
            least = np.abs(bias) / scale / 2**30  # so that the bias fits into 32 bits
            integers, scales = _quantize_rows(weights * factors, levels, least)
            # The bias takes up what the weights' quantization does to the average token.
            lost = weights - integers * scales[:, None] / factors
            bias = bias + lost @ seen.rows.mean(axis=0)
            whole_bias = np.rint(bias / (scale * scales)).astype(np.int32)
            zeros = np.zeros(len(scales), np.int8)
            node.input[:] = [
                self._add(node, "DequantizeLinear", quantized, scale, zero),
                self._add(node, "DequantizeLinear", integers, scales, zeros, axis=0),
                self._add(node, "DequantizeLinear", whole_bias, scale * scales, axis=0),
            ]

    def quantize_table(self, node: onnx.NodeProto) -> None:
        table, ids = node.input
        node.op_type = "Mul"
        integers, scales = _quantize_rows(self.arrays[table], 127)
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
