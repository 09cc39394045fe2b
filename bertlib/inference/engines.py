"""ONNX Runtime and OpenVINO, as functions on arrays."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.hardware import BFLOAT16, FLOAT32, ONNXRUNTIME, OPENVINO

Arrays = dict[str, np.ndarray]
Run = Callable[[Mapping[str, np.ndarray]], Arrays]

CONVERTERS = ("onnx", "onnxruntime", "tf2onnx")


def load(path: str, engine: str = ONNXRUNTIME, precision: str = FLOAT32) -> Run:
    """An ONNX file as a function from named inputs to named outputs, which threads may share."""
    try:
        run = _openvino(path, precision) if engine == OPENVINO else _onnxruntime(path)
    except Exception as error:  # the engines' errors share no other base
        cause = str(error).strip().rpartition("\n")[2][-200:]
        raise UserError(
            f"{engine} cannot load {path} ({cause}). Delete it, and make it anew."
        ) from error
    process = os.getpid()

    def unless_forked(inputs: Mapping[str, np.ndarray]) -> Arrays:
        if os.getpid() != process:
            raise UserError(
                f"This process is a fork of one that had started {engine}, whose threads are lost "
                'in a fork. Load the model only in the child, or start children with "spawn".'
            )
        return run(inputs)

    return unless_forked


def _onnxruntime(path: str) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    wanted = [value.name for value in session.get_inputs()]
    names = [value.name for value in session.get_outputs()]
    return lambda inputs: dict(
        zip(names, session.run(names, {name: inputs[name] for name in wanted}), strict=True)
    )


@functools.cache
def _openvino_core() -> Any:
    """One is kept for good. Freeing several leaves signal handlers on a stack that is gone."""
    # Importing OpenVINO reports to its maker, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()


def _openvino(path: str, precision: str) -> Run:
    hint = "bf16" if precision == BFLOAT16 else "f32"
    model = _openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": hint})
    wanted, own = {name for port in model.inputs for name in port.names}, threading.local()

    def run(inputs: Mapping[str, np.ndarray]) -> Arrays:
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        outputs = own.request.infer({name: inputs[name] for name in wanted & inputs.keys()})
        return {name: values for port, values in outputs.items() for name in port.names}

    return run
