"""What makes a model's config sound, and when two configs describe different models."""

from typing import Any

from bertlib.errors import UserError

Config = dict[str, Any]

ACTIVATIONS = ("gelu", "relu", "tanh", "linear")
POSITION_TYPES = ("absolute", "sinusoidal", "none")
SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
)
_MOST_LAYERS, _LARGEST_SIZE, _MOST_WEIGHTS = 1000, 100_000_000, 20_000_000_000
DROPOUT_RATES = ("hidden_dropout_prob", "attention_probs_dropout_prob")
# The port's own keys, with what a config without them means.
EXTRA_DEFAULTS: Config = {
    "layer_norm_eps": 1e-12,
    "exact_gelu": False,
    "position_embedding_type": "absolute",
    "is_decoder": False,
}


def check(config: Config, place: str, is_encoder_decoder: bool = False) -> None:
    """Refuses a config that cannot be run faithfully."""
    config = EXTRA_DEFAULTS | config
    if config.get("is_encoder_decoder") and not is_encoder_decoder:
        raise UserError(f"{place} describes a translation model. Use it with run_translation.py.")

    def refuse(key: str, expected: str) -> UserError:
        return UserError(f"{place}: {key} is {config.get(key)!r}, but must be {expected}.")

    for key in (*SIZES, *["num_decoder_layers"] * is_encoder_decoder):
        value: Any = config.get(key)
        if isinstance(value, bool) or not hasattr(value, "__index__") or config[key] < 1:
            raise refuse(key, "a whole number above 0")
        if value > (most := _MOST_LAYERS if key.endswith("_layers") else _LARGEST_SIZE):
            raise refuse(key, f"at most {most:,}")
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    count = width * (config["vocab_size"] + layers * (4 * width + 2 * config["intermediate_size"]))
    if count > _MOST_WEIGHTS:
        raise UserError(
            f"{place}: vocab_size, hidden_size, intermediate_size and num_hidden_layers make "
            f"{count:,} weights, beyond the limit of {_MOST_WEIGHTS:,}. Check them."
        )
    if config["hidden_size"] % config["num_attention_heads"]:
        heads = config["num_attention_heads"]
        raise refuse("hidden_size", f"a multiple of num_attention_heads ({heads})")
    for key in (*DROPOUT_RATES, "initializer_range", "layer_norm_eps"):
        value = config[key]
        if value is None and key in DROPOUT_RATES:
            continue  # as in the original, null switches dropout off
        if not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise refuse(key, "a number of at least 0")
        if key in DROPOUT_RATES and value >= 1:
            raise refuse(key, "below 1")
    activation = config["hidden_act"]
    if activation and not callable(activation) and str(activation).lower() not in ACTIVATIONS:
        raise refuse("hidden_act", f"one of {', '.join(ACTIVATIONS)}")
    if config.get("model_type", "bert") != "bert":
        raise refuse("model_type", "'bert': no other kind of model can be run. Choose a BERT model")
    position_types = ("sinusoidal",) if is_encoder_decoder else POSITION_TYPES
    if config["position_embedding_type"] not in position_types:
        raise refuse("position_embedding_type", " or ".join(map(repr, position_types)))
    for key in ("is_decoder", "exact_gelu"):
        if not isinstance(config[key], bool):
            raise refuse(key, "true or false, without quotes")
    if is_encoder_decoder and config["is_decoder"]:
        raise refuse("is_decoder", "false: a translation model's encoder looks both ways")


def differences(first: Config, second: Config, keys: tuple[str, ...]) -> str:
    """The keys in which two whole configs differ, in words; empty if they agree."""
    first, second = EXTRA_DEFAULTS | first, EXTRA_DEFAULTS | second
    return "; ".join(
        f"{key} is {first.get(key)}, not {second.get(key)}"
        for key in dict.fromkeys(keys)
        if first.get(key) != second.get(key)
        if str(first.get(key)).lower() != str(second.get(key)).lower()
    )
