"""The model that is being exported, and how an export is compared with it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.nn.pretrained import Head
from bertlib.tokenizer.sequences import TOKEN_FEATURES

Arrays = Mapping[str, np.ndarray]

ID_SPECS = [tf.TensorSpec([None, None], tf.int32, name) for name in TOKEN_FEATURES]
TOLERANCE = 1e-4  # times an output's largest magnitude, where that is above 1


@dataclasses.dataclass
class Source:
    found: StoredModel
    model: Any
    weights: dict[str, Any]  # by checkpoint name; only those that the checkpoint had
    other_heads: dict[str, np.ndarray]  # which only a checkpoint has room for
    metadata: ModelMetadata
    tokenizer: Any  # None without a vocabulary
    max_seq_length: int

    def has(self, scope: str) -> bool:
        return any(name.startswith(scope) for name in self.weights)

    @property
    def name(self) -> str:
        return self.found.name

    @property
    def head(self) -> Head:
        return self.model.HEAD

    def outputs(
        self, input_ids: tf.Tensor, input_mask: tf.Tensor, segment_ids: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """What an export computes. Nothing here depends on a weight that the checkpoint lacks."""
        inputs = dict(zip(TOKEN_FEATURES, (input_ids, input_mask, segment_ids), strict=True))
        is_whole = all(map(self.has, self.head.optional_weights))
        return {
            name: values
            for name, values in self.model.named_outputs(inputs).items()
            if is_whole or name not in self.head.optional_outputs
        }

    @functools.cached_property
    def samples(self) -> list[tuple[Arrays, Arrays]]:
        """Inputs in two shapes, with padding and segments, and the model's outputs for them."""
        config, rng = self.model.config, np.random.RandomState(0)
        samples: list[tuple[Arrays, Arrays]] = []
        for lengths in ([19, 11, 2], [7]):
            width = min(lengths[0], config.max_position_embeddings)
            mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int32)
            inputs = {
                "input_ids": rng.randint(config.vocab_size, size=mask.shape, dtype="i4") * mask,
                "input_mask": mask,
                "segment_ids": mask * (np.arange(width) > 4) * (config.type_vocab_size > 1),
            }
            samples.append((inputs, self.run(inputs)))
        return samples

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        outputs = self.outputs(*(tf.constant(inputs[name]) for name in TOKEN_FEATURES))
        return {name: values.numpy() for name, values in outputs.items()}

    def check(self, run_export: Callable[[Arrays], Arrays]) -> float:
        """The largest difference between an export and the model. Refuses a large one."""
        return max(compare(expected, run_export(inputs)) for inputs, expected in self.samples)


def compare(expected: Arrays, actual: Arrays) -> float:
    """The largest difference in any of the expected outputs. Refuses a large one."""
    largest = 0.0
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            raise failed_check(f"it gives no {name} of the shape {values.shape}")
        difference = float(np.abs(actual[name] - values).max())
        allowed = TOLERANCE * max(1.0, np.abs(values).max()) if values.dtype.kind == "f" else 0
        if not difference <= allowed:
            raise failed_check(f"its {name} differs from the model's by {difference:.2g}")
        largest = max(largest, difference)
    return largest


def failed_check(cause: str) -> UserError:
    return UserError(
        f"The export failed its check and was discarded: {cause}. "
        "Update the packages that this format needs, or choose another --format."
    )
