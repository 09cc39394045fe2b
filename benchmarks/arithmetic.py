"""The floating-point operations of the matrix products that a result needs, and no others."""

from typing import Any

TRAINING_PASSES = 3  # the forward product, and one backward product for each of its two inputs


def forward_flops(config: dict[str, Any], length: int, masked: int = 0) -> int:
    """For one unpadded sequence whose head reads [CLS] and `masked` further positions."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys_and_values = length * 2 * hidden**2
    for_each_query = 2 * hidden**2 + 2 * hidden * wide + 2 * length * hidden
    full_layer = keys_and_values + length * for_each_query
    last_layer = keys_and_values + (1 + masked) * for_each_query
    heads = hidden**2 + masked * (hidden**2 + hidden * config["vocab_size"])
    return 2 * ((config["num_hidden_layers"] - 1) * full_layer + last_layer + heads)
