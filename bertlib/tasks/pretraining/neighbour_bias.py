"""A start from which a new model need not first discover that nearby tokens matter.

That discovery takes hundreds of steps, as attention begins spread over the whole row. With rotary
positions, the biases of a query and a key give a score that depends on their distance alone.
"""

from typing import Any

import numpy as np

_OFFSETS = (-1, 1)  # of the tokens that a layer's first heads look at. The others start as usual.
_PEAK = 6.0  # the score there


def apply(model: Any) -> None:
    """To each attention layer that has rotation and biases."""
    for layer in model._flatten_layers():
        if getattr(layer, "rope_theta", None) and layer.query.bias is not None:
            queries, keys = _biases(layer.heads, layer.query.bias.shape[0], layer.rope_theta)
            layer.query.bias.assign(queries.ravel())
            layer.key.bias.assign(keys.ravel())


def _biases(heads: int, width: int, theta: float) -> np.ndarray:
    """[query or key, heads, 2, pairs], for the pairs of columns that turn together."""
    pairs = width // heads // 2
    count = max(pairs // 2, 1)  # the slow half of the pairs stays free, to compare distant tokens
    size = (np.arange(pairs) < count) * (_PEAK * (2 * pairs) ** 0.5 / count) ** 0.5
    biases = np.zeros((2, heads, 2, pairs), np.float32)
    for head, offset in enumerate(_OFFSETS[:heads]):
        angles = offset * theta ** (-np.arange(pairs) / pairs)
        biases[0, head], biases[1, head, 0] = size * [np.cos(angles), np.sin(angles)], size
    return biases
