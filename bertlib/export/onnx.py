"""Writes model.onnx, for batches of any size and length, in float32 or with int8 weights."""

import contextlib
import importlib
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.export.source import ID_SPECS, Arrays, Source, failed_check
from bertlib.features.sequences import TOKEN_FEATURES
from bertlib.frameworks import keras, tf
from bertlib.io import files
from bertlib.nn.layers import by_checkpoint_name

MODEL_NAME = "model.onnx"
OPSET = 17

_MAX_BYTES = 2**31  # of one protocol buffer
_DOUBTFUL_INT8_ERROR = 0.5  # as a share of the outputs' size


def require_packages() -> None:
    for name in ("onnx", "onnxruntime", "tf2onnx"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UserError(
                f"--format=onnx needs {name}, which cannot be imported ({error}). "
                'In a checkout, run: pip install ".[onnx]"'
            ) from error


def export(source: Source, folder: str, int8: bool = False) -> str:
    size = 4 * sum(math.prod(weight.shape) for weight in source.weights.values())
    if size >= _MAX_BYTES:
        raise UserError(
            f"{source.name} has {size / 2**30:.1f} GiB of weights, and one ONNX file holds less "
            "than 2 GiB. Use --format=saved_model."
        )
    path = os.path.join(folder, MODEL_NAME)
    with _only_errors_logged(), files.atomic_write(path) as file:
        file.write(_convert(source).SerializeToString())
    verdict = f"In ONNX Runtime it is within {source.check(runner(path)):.1g} of the model"
    if int8:
        quantize(path, path)
        verdict += f" in float32; int8 moves its outputs by {_int8_error(source, path):.1%}"
    if source.tokenizer:
        source.tokenizer.stored.write(folder, source.tokenizer.do_lower_case)
    return f"{verdict}."


def _convert(source: Source) -> Any:
    import tf2onnx
    from onnx import numpy_helper

    # tf2onnx copies a graph's constants so often that BERT-Base can exhaust the memory. So the
    # weights pass through it as inputs, and get their values afterwards.
    weights = by_checkpoint_name(source.model.weights)
    weight_specs = [tf.TensorSpec(weight.shape, name=name) for name, weight in weights.items()]

    def outputs(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        ids, values = tensors[: len(ID_SPECS)], tensors[len(ID_SPECS) :]
        with keras.StatelessScope(list(zip(weights.values(), values, strict=True))):
            return source.outputs(*ids)

    function = tf.function(outputs, autograph=False)
    model, _ = tf2onnx.convert.from_function(function, [*ID_SPECS, *weight_specs], opset=OPSET)
    used = {name for node in model.graph.node for name in node.input}
    for value in model.graph.input[len(ID_SPECS) :]:
        if value.name in used:
            stored = source.weights[value.name].numpy()
            model.graph.initializer.append(numpy_helper.from_array(stored, value.name))
    del model.graph.input[len(ID_SPECS) :]
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        dimensions[0].dim_param = "batch"
        if value.name in TOKEN_FEATURES or "L" in source.head.outputs[value.name]:
            dimensions[1].dim_param = "length"
    return model


def quantize(float_path: str, int8_path: str) -> None:
    """Stores matrices and embeddings in 8 bits. Activations are scaled anew for each batch."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(float_path)
    _store_transposed(model.graph)
    with _only_errors_logged():
        quantization.quantize_dynamic(
            model,
            int8_path,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            # Without VNNI, an x86 processor overflows on sums of full 8-bit products.
            reduce_range=True,
            weight_type=quantization.QuantType.QInt8,
        )


def _store_transposed(graph: Any) -> None:
    """The quantizer passes over a matrix that is transposed on its way into a product."""
    from onnx import numpy_helper

    matrices = {item.name: item for item in graph.initializer if len(item.dims) == 2}
    for node in list(graph.node):
        if node.op_type == "Transpose" and node.input[0] in matrices:
            transposed = numpy_helper.to_array(matrices[node.input[0]]).T
            graph.initializer.append(numpy_helper.from_array(transposed, node.output[0]))
            graph.node.remove(node)


def runner(path: str, threads: int = 0) -> Callable[[Arrays], Arrays]:
    """A function from named inputs to named outputs. No `threads` means one for each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    try:
        runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error classes share no other base
        raise failed_check(f"ONNX Runtime cannot load it ({error})") from error
    names = [output.name for output in runtime.get_outputs()]
    return lambda inputs: dict(zip(names, runtime.run(names, dict(inputs)), strict=True))


def _int8_error(source: Source, path: str) -> float:
    """The root mean square of the change in an output, over that of the output; the worst one."""
    inputs, expected = source.samples[0]
    actual = runner(path)(inputs)
    if not all(np.isfinite(values).all() for values in actual.values()):
        raise failed_check("in int8 its outputs are not finite")
    error = max(
        float(np.linalg.norm(actual[name] - values) / (np.linalg.norm(values) or 1))
        for name, values in expected.items()
    )
    if error > _DOUBTFUL_INT8_ERROR:
        console.warn("int8 changes this model's outputs greatly. Score it on your own data.")
    return error


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """The converter and the quantizer log advice that does not apply here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
