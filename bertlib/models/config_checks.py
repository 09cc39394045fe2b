"""What makes a model's config sound, and when two configs describe different models."""

from typing import Any

from bertlib.errors import UserError
from bertlib.models import families

Config = dict[str, Any]

ACTIVATIONS = ("gelu", "relu", "tanh", "linear")
POSITION_TYPES = ("absolute", "sinusoidal", "relative", "rotary", "none")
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
# What descendants add, with the values that give BERT. Each family's file says which it has.
OPTIONS: Config = {
    "embedding_size": None,
    "positions_follow_padding": False,
    "relative_attention": False,
    "rope_theta": 10000.0,
    "local_rope_theta": None,
    "local_attention": None,
    "global_attn_every_n_layers": None,
    "classifier_pooling": "cls",
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
}


def check(config: Config, place: str, is_encoder_decoder: bool = False) -> None:
    """Refuses a config that cannot be run faithfully."""
    config, family = EXTRA_DEFAULTS | config, families.of(config, place)
    if config.get("is_encoder_decoder") and not is_encoder_decoder:
        raise UserError(f"{place} describes a translation model. Use it with run_translation.py.")

    def refuse(key: str, expected: str) -> UserError:
        return UserError(f"{place}: {key} is {config.get(key)!r}, but must be {expected}.")

    for key, constant in family.constants.items():
        if config.get(key) != constant:
            raise refuse(key, f"{constant!r} in a {family.model_type} model")
    own = [key for key in family.defaults if key not in families.bert.DEFAULTS]
    sizes = [key for key in SIZES if key not in family.constants]
    sizes += [key for key in own if type(family.defaults[key]) is int and key != "pad_token_id"]
    for key in (*sizes, *["num_decoder_layers"] * is_encoder_decoder):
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
    rates = (*DROPOUT_RATES, *(key for key in own if key.endswith("dropout")))
    for key in (*rates, "initializer_range", "layer_norm_eps"):
        value = config.get(key)
        if value is None and key in rates:
            continue  # as in the original, null switches dropout off
        if not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise refuse(key, "a number of at least 0")
        if key in rates and value >= 1:
            raise refuse(key, "below 1")
    activation = config["hidden_act"]
    if activation and not callable(activation) and str(activation).lower() not in ACTIVATIONS:
        raise refuse("hidden_act", f"one of {', '.join(ACTIVATIONS)}")
    position_types: tuple[str, ...] = POSITION_TYPES
    if is_encoder_decoder:
        position_types = ("sinusoidal", "relative", "rotary")
    if config["position_embedding_type"] not in position_types:
        raise refuse("position_embedding_type", " or ".join(map(repr, position_types)))
    if config["position_embedding_type"] == "rotary":
        if width // config["num_attention_heads"] % 2:
            raise refuse("hidden_size", "an even multiple of num_attention_heads, for rotary pairs")
        for key in ("rope_theta", *(key for key in own if key.endswith("theta"))):
            value = (OPTIONS | config)[key]
            if not isinstance(value, int | float) or not 0 < value < float("inf"):
                raise refuse(key, "a number above 0")
    if "pad_token_id" in own and config.get("pad_token_id") not in range(
        config["max_position_embeddings"] - 1
    ):
        raise refuse("pad_token_id", "a row of the table of positions, and not the last")
    if "classifier_pooling" in own and config.get("classifier_pooling") not in ("cls", "mean"):
        raise refuse("classifier_pooling", "'cls' or 'mean'")
    if family.model_type != "bert" and (config["is_decoder"] or is_encoder_decoder):
        raise refuse("model_type", "'bert' in a model with a decoder")
    for key in ("is_decoder", "exact_gelu", *(key for key in own if key.endswith("_bias"))):
        if not isinstance(config.get(key), bool):
            raise refuse(key, "true or false, without quotes")
    if is_encoder_decoder and config["is_decoder"]:
        raise refuse("is_decoder", "false: a translation model's encoder looks both ways")


def differences(first: Config, second: Config, keys: tuple[str, ...]) -> str:
    """The keys in which two whole configs differ, in words; empty if they agree."""
    first, second = (OPTIONS | EXTRA_DEFAULTS | config for config in (first, second))
    return "; ".join(
        f"{key} is {first.get(key)}, not {second.get(key)}"
        for key in dict.fromkeys(keys)
        if first.get(key) != second.get(key)
        if str(first.get(key)).lower() != str(second.get(key)).lower()
    )
