"""What follows from a model's config, what makes it sound, and how two configs differ."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bertlib.configs import deberta, families
from bertlib.configs.family import ACTIVATIONS, Family, Keys
from bertlib.errors import UserError

SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
)
DROPOUT_RATES = ("hidden_dropout_prob", "attention_probs_dropout_prob")
# The port's own keys, with what a config without them means.
EXTRA_DEFAULTS: Keys = {
    "layer_norm_eps": 1e-12,
    "exact_gelu": False,
    "position_embedding_type": "absolute",
    "is_decoder": False,
}
# What descendants add, with the values that give BERT. families.py says which each one has.
OPTIONS: Keys = {
    "embedding_size": None,
    "positions_follow_padding": False,
    "relative_attention": False,
    "rope_theta": 10000.0,
    "local_rope_theta": None,
    "local_attention": None,
    "global_attn_every_n_layers": None,
    "classifier_pooling": "cls",
    **families.DEBERTA_OPTIONS,
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
}

_POSITION_TYPES = ("absolute", "sinusoidal", "relative", "rotary", "none")
_SEQ2SEQ_POSITION_TYPES = ("sinusoidal", "relative", "rotary")
_MOST_LAYERS = 1000
_LARGEST_SIZE = 100_000_000
_LONGEST_REACH = 1 << 16  # of DeBERTa's distances, for each of which a row is looked up in advance
_MOST_WEIGHTS = 20_000_000_000


class ModelConfig:
    """The base of `modeling.BertConfig`: the answers that depend on a model's family."""

    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int
    type_vocab_size: int
    position_embedding_type: str
    is_decoder: bool

    @property
    def family(self) -> Family:
        return families.of(vars(self))

    def is_plain_bert(self) -> bool:
        """Whether the layers are those of the original."""
        has_table = self.position_embedding_type == "absolute"
        return self.family is families.BERT and has_table and not self.is_decoder

    def option(self, key: str) -> Any:
        """The value of a key that this family adds, or else the value that gives BERT."""
        is_own = key in self.family.defaults or key in self.family.constants
        if is_own or key == "rope_theta":  # which a BERT with rotary positions has too
            return vars(self).get(key, OPTIONS.get(key))
        return OPTIONS.get(key)

    def distinct_layers(self) -> int:
        """How many layers have weights of their own."""
        return 1 if self.family.shares_layer else self.num_hidden_layers

    def embedding_width(self) -> int:
        return self.option("embedding_size") or self.hidden_size

    def first_position(self) -> int:
        """The first row of the table of positions that is used."""
        return self.option("pad_token_id") + 1 if self.option("positions_follow_padding") else 0

    def segment_count(self) -> int:
        """How many segment ids it takes. A descendant that learned just one ignores a second."""
        if self.family is families.BERT:
            return self.type_vocab_size
        return max(self.type_vocab_size, 2)

    def length_limit(self) -> float:
        """The most tokens in a sequence. Only a learned table of positions has an end."""
        if self.position_embedding_type != "absolute":
            return math.inf
        return self.max_position_embeddings - self.first_position()

    def check(self, place: str) -> None:
        """Refuses a config that cannot be run faithfully. `place` is how the message calls it."""
        check(vars(self), place)


def check(config: Mapping[str, Any], place: str, is_encoder_decoder: bool = False) -> None:
    """Refuses the keys of a config that cannot be run faithfully."""
    if config.get("is_encoder_decoder") and not is_encoder_decoder:
        raise UserError(f"{place} describes a translation model. Use it with run_translation.py.")
    checker = _Checker(EXTRA_DEFAULTS | dict(config), place, is_encoder_decoder)
    checker.check_sizes()
    checker.check_rates()
    checker.check_positions()
    checker.check_choices()
    if checker.family is families.DEBERTA:
        checker.check_deberta()


class _Checker:
    def __init__(self, config: Keys, place: str, is_encoder_decoder: bool) -> None:
        self.config = config
        self.place = place
        self.is_encoder_decoder = is_encoder_decoder
        self.family = families.of(config, place)
        self.added_keys = [key for key in self.family.defaults if key not in families.BERT.defaults]

    def require(self, condition: bool, key: str, expected: str) -> None:
        if not condition:
            value = self.config.get(key)
            raise UserError(f"{self.place}: {key} is {value!r}, but must be {expected}.")

    def added(self, ending: str) -> list[str]:
        return [key for key in self.added_keys if key.endswith(ending)]

    def check_sizes(self) -> None:
        config = self.config
        family = self.family
        for key, constant in family.fixed_keys(config).items():
            expected = f"{constant!r} in a {family.model_type} model"
            self.require(config.get(key) == constant, key, expected)
        sizes = [key for key in SIZES if key not in family.constants]
        for key in self.added_keys:
            if type(family.defaults[key]) is int and key != "pad_token_id":
                sizes.append(key)
        if self.is_encoder_decoder:
            sizes.append("num_decoder_layers")
        for key in sizes:
            is_whole = hasattr(config.get(key), "__index__") and not isinstance(config[key], bool)
            least = min(family.defaults.get(key, 1), 1)  # a lower default switches something off
            expected = "a whole number above 0" if least == 1 else f"a whole number from {least}"
            self.require(is_whole and config[key] >= least, key, expected)
            most = _MOST_LAYERS if key.endswith("_layers") else _LARGEST_SIZE
            self.require(config[key] <= most, key, f"at most {most:,}")

        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        in_a_layer = width * (4 * width + 2 * config["intermediate_size"])
        count = width * config["vocab_size"] + config["num_hidden_layers"] * in_a_layer
        if count > _MOST_WEIGHTS:
            raise UserError(
                f"{self.place}: vocab_size, hidden_size, intermediate_size and num_hidden_layers "
                f"make {count:,} weights, beyond the limit of {_MOST_WEIGHTS:,}. Check them."
            )
        expected = f"a multiple of num_attention_heads ({heads})"
        self.require(width % heads == 0, "hidden_size", expected)

    def check_rates(self) -> None:
        rates = (*DROPOUT_RATES, "classifier_dropout", *self.added("dropout"))
        for key in (*rates, "initializer_range", "layer_norm_eps"):
            value = self.config.get(key)
            if value is None and key in rates:
                continue  # as in the original, null switches dropout off
            self.require(_is_finite(value) and self.config[key] >= 0, key, "a number of at least 0")
            if key in rates:
                self.require(self.config[key] < 1, key, "below 1")

    def check_positions(self) -> None:
        config = self.config
        kind = self.config["position_embedding_type"]
        kinds = _SEQ2SEQ_POSITION_TYPES if self.is_encoder_decoder else _POSITION_TYPES
        self.require(kind in kinds, "position_embedding_type", " or ".join(map(repr, kinds)))
        if kind == "rotary":
            depth = config["hidden_size"] // config["num_attention_heads"]
            expected = "an even multiple of num_attention_heads, for rotary pairs"
            self.require(depth % 2 == 0, "hidden_size", expected)
            for key in ("rope_theta", *self.added("theta")):
                theta = (OPTIONS | config)[key]
                self.require(_is_finite(theta) and theta > 0, key, "a number above 0")
        if "pad_token_id" in self.added_keys:
            is_row = config.get("pad_token_id") in range(config["max_position_embeddings"] - 1)
            expected = "a row of the table of positions, and not the last"
            self.require(is_row, "pad_token_id", expected)

    def check_choices(self) -> None:
        config = self.config
        activation = self.config["hidden_act"]
        if activation and not callable(activation):
            expected = f"one of {', '.join(ACTIVATIONS)}"
            self.require(str(activation).lower() in ACTIVATIONS, "hidden_act", expected)
        for key in self.added("classifier_pooling"):
            self.require(config.get(key) in ("cls", "mean"), key, "'cls' or 'mean'")
        if config["is_decoder"] or self.is_encoder_decoder:
            is_bert = self.family is families.BERT
            self.require(is_bert, "model_type", "'bert' in a model with a decoder")
        for key in ("is_decoder", "exact_gelu", *self.added("_bias")):
            self.require(isinstance(config.get(key), bool), key, "true or false, without quotes")
        if self.is_encoder_decoder:
            expected = "false: a translation model's encoder looks both ways"
            self.require(not config["is_decoder"], "is_decoder", expected)

    def check_deberta(self) -> None:
        config = self.config
        for key in ("position_biased_input", "relative_attention", "share_att_key"):
            self.require(isinstance(config.get(key), bool), key, "true or false, without quotes")
        terms = [["c2p", "p2c"], ["c2p"], ["p2c"]]
        if not config["relative_attention"]:
            terms.append([])
        choices: dict[str, Sequence] = {
            "pos_att_type": terms,
            "norm_rel_ebd": ("layer_norm", "none"),
            "conv_act": ACTIVATIONS,
        }
        for key, values in choices.items():
            self.require(config.get(key) in values, key, " or ".join(map(repr, values)))
        size = config["conv_kernel_size"]
        self.require(size == 0 or size % 2 == 1, "conv_kernel_size", "odd, or 0 for none")
        if not config["relative_attention"]:
            return
        reach = deberta.reach(config)
        expected = (
            f"from 1 to {_LONGEST_REACH:,}, or -1 for a max_position_embeddings in that range"
        )
        self.require(reach <= _LONGEST_REACH, "max_relative_positions", expected)
        buckets = config["position_buckets"]
        is_sound = buckets <= 0 or buckets in range(4, 2 * reach - 2, 2)
        self.require(is_sound, "position_buckets", f"-1, or even and from 4 to {2 * reach - 4}")


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf


def differences(first: Keys, second: Keys, keys: tuple[str, ...]) -> str:
    """Those of `keys` in which two whole configs differ, in words; empty if they agree."""
    first = OPTIONS | EXTRA_DEFAULTS | first
    second = OPTIONS | EXTRA_DEFAULTS | second
    found = []
    for key in dict.fromkeys(keys):
        one = first.get(key)
        other = second.get(key)
        if one != other and _spelling(one) != _spelling(other):
            found.append(f"{key} is {one}, not {other}")
    return "; ".join(found)


def _spelling(value: object) -> str:
    """Case does not count, nor a mark that a stored config may lack and another key implies."""
    return re.sub("^(causal|sinusoidal|none)/", "", str(value).lower())
