"""The engines and their precisions: which this machine and process can run, and starting them."""

import dataclasses
import functools
import importlib.util
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bertlib import console
from bertlib.data import text_files
from bertlib.errors import ModelFailure, UserError, require_extra
from bertlib.settings import BaseSettings, setting

if TYPE_CHECKING:
    import onnxruntime

# Otherwise ONNX Runtime reports to its maker as it starts, before any call could forbid that.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Run = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]  # a loaded ONNX graph

FLOAT32, BFLOAT16, FLOAT16, INT8 = "float32", "mixed_bfloat16", "mixed_float16", "int8"
PRECISIONS = (FLOAT32, BFLOAT16, FLOAT16, INT8)
AUTO, TENSORFLOW, ONNXRUNTIME, OPENVINO = "auto", "tensorflow", "onnxruntime", "openvino"
ENGINES = {
    TENSORFLOW: (FLOAT32, BFLOAT16, FLOAT16),
    ONNXRUNTIME: (FLOAT32, INT8),
    OPENVINO: (FLOAT32, BFLOAT16, INT8),
}
ENGINE_KEYS = ("engine", "precision", "calibration_file")

# The engines that beat TensorFlow on a CPU, the fastest first. docs/performance.md has the figures.
_FASTER_ENGINES = {
    FLOAT32: (ONNXRUNTIME, OPENVINO),
    BFLOAT16: (OPENVINO,),
    INT8: (OPENVINO, ONNXRUNTIME),
}
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")  # on Linux, and in WSL

# As Linux names them, on x86 and on Arm.
_INSTRUCTIONS = {
    BFLOAT16: {"avx512_bf16", "amx_bf16", "bf16"},
    FLOAT16: {"amx_fp16"},
    INT8: {"avx512_vnni", "avx_vnni", "asimddp"},
}


class EngineFailure(ModelFailure):
    """A model cannot be converted, kept or run for an engine. TensorFlow may still run it."""


class PrecisionSettings(BaseSettings):
    precision: str = setting(
        FLOAT32, "The format of numbers. TensorFlow has no int8.", choices=PRECISIONS
    )

    @property
    def dtype(self) -> str:
        """What a model is built in. Another engine is given float32, and quantizes that."""
        return FLOAT32 if self.precision == INT8 else self.precision


class EngineSettings(PrecisionSettings):
    engine: str = setting(TENSORFLOW, "What runs the finished model.", choices=(AUTO, *ENGINES))
    calibration_file: str | None = setting(
        None, "For int8, texts like those to come, one or 'A ||| B' a line."
    )

    def with_chosen_engine(self, prefers_tensorflow: bool) -> Self:
        """With the fastest installed engine that has the precision, in the place of auto.

        TensorFlow is to be preferred on a GPU, and for a model that it holds already.
        """
        if self.engine != AUTO:
            return self
        is_int8 = self.precision == INT8
        if is_int8 or not prefers_tensorflow:
            for engine in _FASTER_ENGINES.get(self.precision, ()):
                if _is_usable(engine, self.precision):
                    return dataclasses.replace(self, engine=engine)
        return dataclasses.replace(self, engine=ONNXRUNTIME if is_int8 else TENSORFLOW)

    def check_engine(self) -> None:
        """Refuses what the engine cannot do, and warns of what it does slowly here."""
        if self.engine == AUTO:
            return self.with_chosen_engine(prefers_tensorflow=True).check_engine()
        if self.precision not in ENGINES[self.engine]:
            others = [name for name, own in ENGINES.items() if self.precision in own]
            raise UserError(
                f"--engine={self.engine} has no --precision={self.precision}. Choose the engine "
                f"{' or '.join(others)}, or the precision {' or '.join(ENGINES[self.engine])}."
            )
        if self.calibration_file and self.precision != INT8:
            raise UserError("--calibration_file serves int8 alone. Give --precision=int8 too.")
        if self.calibration_file:
            text_files.require_input(self.calibration_file)
        if self.engine != TENSORFLOW:
            require_extra(f"--engine={self.engine}", self.engine, self.engine)
            warn_if_slower_on_cpu(self.precision)
        if (self.engine, self.precision) == (OPENVINO, INT8) and _is_known_to_lack(INT8):
            console.warn(
                "This processor has no instructions for int8, so that OpenVINO may be slower than "
                "in float32. Give --engine=onnxruntime, which gains without them."
            )


class AutoEngineSettings(EngineSettings):
    """For what only serves a finished model. The original's scripts keep to TensorFlow."""

    engine: str = AUTO


def _is_usable(engine: str, precision: str) -> bool:
    """Without instructions for a precision, OpenVINO is slow in it, or takes float32 instead."""
    if engine == OPENVINO and precision != FLOAT32 and not has_instructions(precision):
        return False
    return importlib.util.find_spec(engine) is not None


def may_have_gpu() -> bool:
    """Whether it is worth importing TensorFlow to ask."""
    is_wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() not in ("", "-1")
    return is_wanted and any(map(os.path.exists, _GPU_DRIVER_FILES))


@functools.cache
def cpu_features() -> set[str] | None:
    """None where the system does not tell."""
    listing = pathlib.Path("/proc/cpuinfo")
    return set(listing.read_text().split()) if listing.exists() else None


def has_instructions(precision: str) -> bool:
    return bool(_INSTRUCTIONS[precision] & (cpu_features() or set()))


def _is_known_to_lack(precision: str) -> bool:
    return bool(cpu_features()) and not has_instructions(precision)


def warn_if_slower_on_cpu(precision: str) -> None:
    if precision in (BFLOAT16, FLOAT16) and _is_known_to_lack(precision):
        console.warn(
            f"This processor has no instructions for --precision={precision}, which will be "
            "slower than float32. Leave the flag out."
        )


def load_onnx(path: str, engine: str = ONNXRUNTIME, precision: str = FLOAT32) -> Run:
    """Loads an ONNX file as a function from named inputs to named outputs. Threads may share it."""
    try:
        run = _in_openvino(path, precision) if engine == OPENVINO else _in_onnxruntime(path)
    except Exception as error:  # the engines' errors share no other base
        raise EngineFailure(
            f"{engine} cannot load {path} ({cause_of(error)}). Delete it, and make it anew."
        ) from error
    process = os.getpid()

    def unless_forked(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if os.getpid() != process:
            raise UserError(
                f"This process is a fork of one that had started {engine}, whose threads are lost "
                'in a fork. Load the model only in the child, or start children with "spawn".'
            )
        try:
            return run(inputs)
        except Exception as error:
            raise EngineFailure(
                f"{engine} cannot run {path} ({cause_of(error)}). Choose another --engine."
            ) from error

    return unless_forked


def cause_of(error: Exception) -> str:
    """The end of an engine's or a converter's long message, where the cause stands."""
    return str(error).strip().rpartition("\n")[2][-200:] or type(error).__name__


def onnxruntime_options() -> "onnxruntime.SessionOptions":
    """The options of every session: quiet, and within the cores that this process may use."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    # Unless it is told their number, it pins its threads to all of the machine's cores.
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count():
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return options


def _in_onnxruntime(path: str) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, onnxruntime_options(), ["CPUExecutionProvider"])
    input_names = [value.name for value in session.get_inputs()]
    output_names = [value.name for value in session.get_outputs()]

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = session.run(output_names, {name: inputs[name] for name in input_names})
        return dict(zip(output_names, outputs, strict=True))

    return run


@functools.cache
def _openvino_core() -> Any:
    """One is kept for good. Freeing several leaves signal handlers on a stack that is gone."""
    # Importing OpenVINO reports to its maker, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()


def _in_openvino(path: str, precision: str) -> Run:
    hint = "bf16" if precision == BFLOAT16 else "f32"
    model = _openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": hint})
    input_names = {name for port in model.inputs for name in port.names}
    thread = threading.local()

    def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not hasattr(thread, "request"):
            thread.request = model.create_infer_request()
        outputs = thread.request.infer({name: inputs[name] for name in input_names & inputs.keys()})
        return {name: values for port, values in outputs.items() for name in port.names}

    return run


# TensorFlow's threads do not survive a fork, and a child that waits for them would hang.
_has_lost_threads = False


def _note_fork() -> None:
    global _has_lost_threads
    # No public call tells whether TensorFlow has started, without starting it.
    context = sys.modules.get("tensorflow.python.eager.context")
    _has_lost_threads = getattr(context and context.context_safe(), "_initialized", False)


def require_unforked() -> None:
    if _has_lost_threads:
        raise UserError(
            "This process is a fork of one that had started TensorFlow, which cannot run after a "
            'fork. Load the model only in the child, or start children with "spawn".'
        )


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_note_fork)
