"""A model's functions on ONNX Runtime or OpenVINO. Only a first conversion needs TensorFlow."""

import copy
import dataclasses
import hashlib
import inspect
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bertlib import console, hardware
from bertlib.errors import require_extra
from bertlib.hardware import INT8, TENSORFLOW, EngineSettings
from bertlib.inference import batching, cache, calibration, engines
from bertlib.inference.engines import Arrays, Run
from bertlib.tokenizer import sequences
from bertlib.tokenizer.interface import Tokenizer

MODEL_NAME = "model.onnx"

_BATCH_TOKENS = 512  # more would leave the processor's caches, and add padding


class Graph(NamedTuple):
    key: Any  # plain values that tell it from all others
    path: Callable[[Arrays], str]  # its ONNX file, given a sample of its inputs
    is_int8: bool = False


def graph_of(digest: str, get_model: Callable, function: Callable, **options: Any) -> Graph:
    """Of `function(model, batch, mode, **options)`, for the model with this digest."""
    key = [digest, _source_of(function), function.__qualname__, options]

    def path(sample: Arrays) -> str:
        def write(folder: str) -> None:
            require_extra("Converting a model", "onnx", *engines.CONVERTERS)
            console.say(f"Converting the model once, into {cache.root()}.")
            from bertlib.inference import conversion

            converted = conversion.of_function(get_model(), function, options, sample)
            conversion.save(converted, os.path.join(folder, MODEL_NAME))

        inputs = {name: [values.ndim, values.dtype.name] for name, values in sample.items()}
        return os.path.join(cache.entry([key, inputs], write), MODEL_NAME)

    return Graph(key, path)


def digest_of(model: Any) -> str:
    """Of a model in memory."""
    facts = model.config.to_dict(), model.head_record(), _source_of(type(model))
    return repr(facts) + digest_of_weights(model)


def digest_of_weights(model: Any) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def _source_of(code: Any) -> str:
    """Code without a file, as in a notebook, may have changed, and so is never found again."""
    try:
        return cache.digest_of_files([inspect.getfile(code)])
    except (OSError, TypeError, ValueError):
        return secrets.token_hex()


def load(graph: Graph, samples: list[Arrays], settings: EngineSettings) -> Run:
    """`samples` are batches of the graph's inputs, on which int8 is calibrated."""
    if settings.precision != INT8 or graph.is_int8:
        return engines.load(graph.path(samples[0]), settings.engine, settings.precision)
    # Without instructions for them, a processor overflows on sums of full 8-bit products.
    levels = 127 if hardware.has_instructions(INT8) else 63

    def write(folder: str) -> None:
        require_extra("--precision=int8", "onnx", "onnx", "onnxruntime")
        from bertlib.inference import quantization

        target = os.path.join(folder, MODEL_NAME)
        source = graph.path(samples[0])
        console.say(quantization.quantize(source, target, samples, levels, settings.engine) + ".")

    texts = [sample["input_ids"].tolist() for sample in samples]
    folder = cache.entry([graph.key, sorted(samples[0]), levels, texts, settings.engine], write)
    return engines.load(os.path.join(folder, MODEL_NAME), settings.engine, INT8)


@dataclasses.dataclass
class ConvertedForward:
    """It loads its graph at the first batch, which shows what inputs there are."""

    graph: Graph
    settings: EngineSettings
    tokenizer: Tokenizer
    segment_count: int
    max_length: int
    batch_size: int

    def __post_init__(self) -> None:
        self._run: Run | None = None
        self._lock = threading.Lock()

    def with_batch_size(self, batch_size: int) -> Self:
        other = copy.copy(self)
        other.batch_size = batch_size
        return other

    def rows_at(self, length: int) -> int:
        return max(min(self.batch_size * self.max_length, _BATCH_TOKENS) // length, 1)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        sequences.require_segments(bool(batch["segment_ids"].any()), self.segment_count)
        with self._lock:
            if self._run is None:
                others = {name: np.zeros_like(values[:1]) for name, values in batch.items()}
                samples = calibration.batches(
                    self.settings, self.tokenizer, self.max_length, self.segment_count
                )
                self._run = load(self.graph, [others | sample for sample in samples], self.settings)
        return batching.require_finite(self._run(batch))


def on_engine(forward: Any, model: Any, settings: Any, tokenizer: Tokenizer) -> Any:
    """What a task script runs its finished model with, where `forward` is its `row_outputs`."""
    if settings.engine == TENSORFLOW:
        return forward
    graph = graph_of(digest_of(model), lambda: model, type(model).row_outputs)
    limits = model.config.segment_count(), settings.max_seq_length, settings.eval_batch_size
    return ConvertedForward(graph, settings, tokenizer, *limits)
