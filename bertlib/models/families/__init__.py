"""BERT and its descendants: a file for each family."""

from collections.abc import Mapping
from typing import Any

from bertlib.errors import UserError
from bertlib.models.families import bert, distilbert, electra, modernbert, mpnet, roberta
from bertlib.models.families.family import Config, Family

FAMILIES = {
    family.model_type: family
    for family in (
        *(bert.BERT, distilbert.DISTILBERT, roberta.ROBERTA, roberta.XLM_ROBERTA),
        *(electra.ELECTRA, mpnet.MPNET, modernbert.MODERNBERT),
    )
}


def of(config: Mapping[str, Any], place: str = "The config") -> Family:
    name = config.get("model_type") or "bert"
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(
            f"{place}: model_type is {name!r}, a family that cannot be run faithfully. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def marked(config: Config) -> Config:
    """A config as it is stored, where "gelu" may have become "roberta/gelu".

    The original ignores keys that it does not know, and would run any model as a plain BERT. An
    activation that it does not know makes it stop.
    """
    kind, activation = config.get("model_type") or "bert", config.get("hidden_act")
    if kind == "bert" and config.get("position_embedding_type") in ("relative", "rotary"):
        kind = config["position_embedding_type"]
    if kind == "bert" or not isinstance(activation, str):
        return config
    return config | {"hidden_act": f"{kind}/{activation}"}


def unmarked(config: Mapping[str, Any], place: str = "The config") -> Config:
    """From a stored config, or a descendant's in the keys of transformers."""
    family = of(config, place)
    if family is not bert.BERT and "exact_gelu" not in config:
        return family.our_config(dict(config), place)
    if isinstance(activation := config.get("hidden_act"), str):
        return {**config, "hidden_act": activation.rpartition("/")[2]}
    return dict(config)
