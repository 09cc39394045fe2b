"""An encoder-decoder's two passes on ONNX Runtime or OpenVINO. The cache goes in and out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bertlib.frameworks import tf
from bertlib.hardware import EngineSettings
from bertlib.inference import calibration, converted
from bertlib.inference.engines import Arrays
from bertlib.nn.decoder_steps import Cache, DecoderSteps
from bertlib.tokenizer.interface import Tokenizer

_LONGEST_SAMPLE = 64


def move(steps: DecoderSteps, model: Any, tokenizer: Tokenizer, settings: EngineSettings) -> None:
    """From now on, the engine runs these steps."""
    scopes, digest = list(steps.cache_specs), converted.digest_of(model)

    def flat(cache: Cache, prefix: str) -> dict[str, Any]:
        arrays = (values for scope in scopes for values in cache[scope])
        return {f"{prefix}_{number}": values for number, values in enumerate(arrays)}

    def nested(named: Any, prefix: str) -> Cache:
        arrays = [named[f"{prefix}_{number}"] for number in range(2 * len(scopes))]
        return dict(zip(scopes, zip(arrays[::2], arrays[1::2], strict=True), strict=True))

    def whole_pass(_model: Any, batch: Any, _mode: Any) -> Any:
        scores, cache = steps.whole_pass(batch["input_ids"], batch["mask"], batch["targets"])
        return {"log_probabilities": scores} | flat(cache, "present")

    def last_token(_model: Any, batch: Any, _mode: Any) -> Any:
        cache = tf.nest.map_structure(
            lambda x, spec: tf.ensure_shape(x, spec.shape), nested(batch, "past"), steps.cache_specs
        )
        scores, cache = steps.last_token(batch["mask"], batch["input_ids"], cache, batch["parents"])
        return {"log_probabilities": scores} | flat(cache, "present")

    def loaded(function: Callable, inputs: Callable, samples: list[tuple]) -> Callable:
        graph = converted.graph_of(digest, lambda: model, function)
        run = converted.load(graph, [inputs(*sample) for sample in samples], settings)

        def step(*arguments: Any) -> tuple[np.ndarray, Cache]:
            outputs = run(inputs(*arguments))
            return outputs["log_probabilities"], nested(outputs, "present")

        return step

    def first_inputs(ids: np.ndarray, mask: np.ndarray, targets: np.ndarray) -> Arrays:
        return {"input_ids": ids, "mask": mask, "targets": targets.astype(np.int32)}

    def later_inputs(mask: np.ndarray, targets: np.ndarray, cache: Cache, parents: Any) -> Arrays:
        given = {"mask": mask, "input_ids": targets.astype(np.int32), "parents": parents}
        return given | flat(cache, "past")

    # Both languages share a vocabulary, so a text can stand for its own translation.
    texts = calibration.batches(settings, tokenizer, _LONGEST_SAMPLE, 1)
    rows = [(text["input_ids"], text["input_mask"], text["input_ids"]) for text in texts]
    steps.from_start = loaded(whole_pass, first_inputs, rows)
    samples = [
        (
            mask,
            ids[:, : length + 1],
            steps.from_start(ids, mask, ids[:, :length])[1],
            np.zeros(1, "i4"),
        )
        for ids, mask, _ in rows
        for length in range(1, min(ids.shape[1], 6))
    ]
    steps.from_cache = loaded(last_token, later_inputs, samples)
