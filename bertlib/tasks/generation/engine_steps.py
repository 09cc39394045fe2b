"""An encoder-decoder's two passes on ONNX Runtime or OpenVINO. The cache goes in and out."""

from collections.abc import Mapping

import numpy as np

from bertlib.frameworks import tf
from bertlib.hardware import TENSORFLOW, EngineSettings
from bertlib.inference import converted
from bertlib.inference.batching import Arrays
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import PretrainedModel, Tensors
from bertlib.tokenizer.interface import Tokenizer
from modeling_seq2seq import Cache, DecoderSteps

_LONGEST_SAMPLE = 64
_SAMPLE_STEPS = 5


def move(
    steps: DecoderSteps, model: PretrainedModel, tokenizer: Tokenizer, settings: EngineSettings
) -> None:
    """Converts the model's steps, which the engine runs from now on."""
    settings = settings.with_chosen_engine(prefers_tensorflow=True)
    if settings.engine == TENSORFLOW:
        return
    scopes = list(steps.cache_specs)

    def flat(cache: Cache, prefix: str) -> dict:
        """A graph's inputs and outputs have names, where the cache has a pair for each layer."""
        arrays = [values for scope in scopes for values in cache[scope]]
        return {f"{prefix}_{number}": values for number, values in enumerate(arrays)}

    def nested(named: Mapping, prefix: str) -> Cache:
        return {
            scope: (named[f"{prefix}_{2 * number}"], named[f"{prefix}_{2 * number + 1}"])
            for number, scope in enumerate(scopes)
        }

    def whole_pass(_model: PretrainedModel, batch: Tensors, _mode: Mode) -> Tensors:
        scores, cache = steps.whole_pass(batch["input_ids"], batch["mask"], batch["targets"])
        return {"log_probabilities": scores} | flat(cache, "present")

    def last_token(_model: PretrainedModel, batch: Tensors, _mode: Mode) -> Tensors:
        cache = tf.nest.map_structure(
            lambda x, spec: tf.ensure_shape(x, spec.shape), nested(batch, "past"), steps.cache_specs
        )
        scores, cache = steps.last_token(batch["mask"], batch["input_ids"], cache, batch["parents"])
        return {"log_probabilities": scores} | flat(cache, "present")

    def first_inputs(ids: np.ndarray, mask: np.ndarray, targets: np.ndarray) -> Arrays:
        return {"input_ids": ids, "mask": mask, "targets": targets.astype(np.int32)}

    def later_inputs(
        mask: np.ndarray, targets: np.ndarray, cache: Cache, parents: np.ndarray
    ) -> Arrays:
        given = {"mask": mask, "input_ids": targets.astype(np.int32), "parents": parents}
        return given | flat(cache, "past")

    def results(outputs: Arrays) -> tuple[np.ndarray, Cache]:
        return outputs["log_probabilities"], nested(outputs, "present")

    key = converted.cache_key(model)
    # Both languages share a vocabulary, so a text can stand for its own translation.
    texts = converted.calibration_batches(settings, tokenizer, _LONGEST_SAMPLE, 1)
    samples = [first_inputs(t["input_ids"], t["input_mask"], t["input_ids"]) for t in texts]
    first = converted.load_function(whole_pass, lambda: model, key, settings, samples)
    steps.from_start = lambda *inputs: results(first(first_inputs(*inputs)))

    samples = []
    for text in texts:
        ids, mask = text["input_ids"], text["input_mask"]
        for length in range(1, min(ids.shape[1], _SAMPLE_STEPS + 1)):
            _, cache = steps.from_start(ids, mask, ids[:, :length])
            samples.append(later_inputs(mask, ids[:, : length + 1], cache, np.zeros(1, np.int32)))
    later = converted.load_function(last_token, lambda: model, key, settings, samples)
    steps.from_cache = lambda *inputs: results(later(later_inputs(*inputs)))
