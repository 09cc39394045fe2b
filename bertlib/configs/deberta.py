"""What DeBERTa's configs and weight files need beyond the tables in families.py."""

import re
from collections.abc import Mapping
from typing import Any

from bertlib.configs.family import Keys, unsupported

TERMS = ("c2p", "p2c")  # content to position, and position to content


def respell(config: Keys, place: str) -> Keys:
    """Gives each option one form, and switches off those that have no effect."""
    width = config.get("hidden_size", 1536)
    for key in ("embedding_size", "pooler_hidden_size"):
        if config.get(key) not in (None, width):
            raise unsupported(place, config, key, "that of hidden_size")
    head_size = config.get("attention_head_size")
    heads = config.get("num_attention_heads", 24)
    if head_size is not None and (type(head_size) is not int or head_size * heads != width):
        raise unsupported(place, config, "attention_head_size", "hidden_size / num_attention_heads")

    terms = [term for term in TERMS if term in _words(config.get("pos_att_type"))]
    is_relative = bool(terms) and config.get("relative_attention")
    has_norm = is_relative and "layer_norm" in _words(config.get("norm_rel_ebd"))
    return config | {
        "pos_att_type": terms,
        "relative_attention": is_relative,
        "norm_rel_ebd": "layer_norm" if has_norm else "none",
    }


def _words(value: object) -> list:
    """A list, which may also be written as "p2c|c2p"."""
    if isinstance(value, list):
        return value
    return [word.strip() for word in str(value).lower().split("|")]


def positions(config: Mapping[str, Any]) -> Keys:
    """Our key for whether the embeddings have a table of positions."""
    has_table = config.get("position_biased_input", True)
    return {"position_embedding_type": "absolute" if has_table else "none"}


def reach(config: Mapping[str, Any]) -> int:
    """The distance from which on all are alike."""
    stated = config["max_relative_positions"]
    return stated if stated > 0 else config["max_position_embeddings"]


def usual_names(stored: list[str], config: Keys) -> dict[str, str]:
    """The tensors that are read, each with its name in the tables.

    Published files also hold v3's head for replaced tokens, its embeddings' two summands, and a
    table of positions that only pre-training read. A masked LM head has either of two names. The
    one that `legacy` chooses counts, and without it the other.
    """
    unused = r"mask_predictions\.|\._weight$"
    if not config.get("position_biased_input", True):
        unused += r"|\.position_embeddings\."
    legacy = "cls.predictions."
    published = "lm_predictions.lm_head."
    chosen, other = (legacy, published) if config.get("legacy", True) else (published, legacy)
    if any(chosen in name for name in stored):
        unused += f"|{re.escape(other)}"
    return {
        name: name.replace(f"{published}bias", f"{legacy}bias").replace(
            published, f"{legacy}transform."
        )
        for name in stored
        if not re.search(unused, name)
    }
