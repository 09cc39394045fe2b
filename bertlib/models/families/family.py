"""What sets a descendant of BERT apart: its config's keys, its weights' names and its heads.

"Ours" are BERT's keys and the original's variable names, which every family has in this project.
"Theirs" are those of transformers.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bertlib.errors import UserError

Config = dict[str, Any]

TRANSFORM = "cls/transform"  # the dense layer that a head has before its last one
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate")
_OUTPUT_LAYERS = ("", "cls/tagger", "cls/squad", "cls/seq_relationship")
_ONLY = {
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
    "pruned_heads": {},
    "quantization_config": None,
}


class Form(NamedTuple):
    """A head: its modules' names, ours to theirs, and what lies before its last layer."""

    names: Mapping[str, str]
    dropout: tuple[str, ...] = ()  # keys, of which the first that is set gives the rate
    activation: str | None = None  # of a dense layer. "gelu" is the exact form.
    drops_input: bool = False  # there is dropout before that layer too
    has_norm: bool = False  # after that layer
    scope: str = TRANSFORM  # of both


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str  # how the names of their classes begin
    scope: str  # of the encoder, in their models with a head
    defaults: Config  # the keys that both have, with what their config means without them
    names: Mapping[str, str]  # the encoder's modules, with # for a layer's number
    heads: Mapping[str, Form]
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # keys, ours to theirs
    constants: Config = dataclasses.field(default_factory=dict)  # ours, for which they have no key
    only: Config = dataclasses.field(default_factory=dict)  # theirs, with the one value that is run
    respell: Callable[[Config, str], Config] = lambda config, _: config  # keys that changed form

    @property
    def has_pooler(self) -> bool:
        return "bert/pooler/dense" in self.names

    def our_config(self, theirs: Config, place: str) -> Config:
        for key, value in (_ONLY | self.only).items():
            if theirs.get(key) not in (None, value):
                raise UserError(
                    f"{place}: {key} is {theirs[key]!r:.80}, and in a {self.model_type} config "
                    f"only {value!r} can be run faithfully. Choose a model without that option."
                )
        theirs = self.respell(theirs, place)
        given = {key: theirs.get(self.renamed.get(key, key)) for key in self.defaults}
        ours = self.defaults | {k: v for k, v in given.items() if v is not None} | self.constants
        is_exact = ours["hidden_act"] in ("gelu", "gelu_python")
        if is_exact or ours["hidden_act"] in _TANH_GELUS:
            ours["hidden_act"] = "gelu"
        if self.model_type == "bert":
            return ours | ({"exact_gelu": True} if is_exact else {})
        return ours | {"exact_gelu": is_exact, "model_type": self.model_type}

    def their_config(self, ours: Config) -> Config:
        activation = (ours["hidden_act"] or "linear").lower()
        is_tanh_form = activation == "gelu" and not ours["exact_gelu"]
        ours = ours | {"hidden_act": "gelu_new" if is_tanh_form else activation}
        theirs = {self.renamed.get(key, key): ours[key] for key in self.defaults}
        return theirs | {"model_type": self.model_type}

    def their_names(self, head: str | None, layer_count: int) -> dict[str, str]:
        """For each of our variables in a model with this head, theirs.

        Several that have one name there lie side by side in it, in this order.
        """
        prefix = f"{self.scope}." if head else ""
        modules = {
            ours.replace("#", str(index)): prefix + theirs.replace("#", str(index))
            for index in range(layer_count)
            for ours, theirs in self.names.items()
        }
        modules |= self.heads[head].names if head else {}
        return {
            name: f"{theirs}.{leaf}"
            for ours, theirs in modules.items()
            for leaf, name in _variables(ours).items()
        }

    def our_names(self, stored: list[str], head: str) -> dict[str, list[str]]:
        """For each of their tensors, our variables. Where heads share a name, `head` gets it."""
        layers = {match[0] for name in stored if (match := re.search(r"\.\d+\.", name))}
        known: dict[str, list[str]] = {}
        for candidate in (None, *self.heads, "classifier", head):
            known |= grouped(self.their_names(candidate, len(layers) or 1))
        found = {}
        for name in stored:
            usual = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
            usual = re.sub(r"(?<=\.)decoder\.(?=bias$)", "", usual)  # one tensor with two names
            # A wrapper's own scope stays in front, as it does in a checkpoint.
            wrapper = re.match(rf".*?\.(?=({self.scope}|cls)\.)|", usual)[0]  # type: ignore[index]
            ours = known.get(inner := usual.removeprefix(wrapper)) or [self._stranger(inner)]
            found[name] = [wrapper.replace(".", "/") + variable for variable in ours]
        return found

    def _stranger(self, name: str) -> str:
        """A tensor that is in no table keeps its place, so that one inside a layer is noticed."""
        layer = next(theirs for theirs in self.names.values() if "#" in theirs).partition("#")[0]
        name = re.sub(rf"^({self.scope}\.)?{layer}", "bert.encoder.layer_", name)
        name = re.sub(rf"^({self.scope}\.)?(?=embeddings\.)", "bert.", name)
        return re.sub(r"\.weight$", ".kernel", name).replace(".", "/")


def grouped(their_names: Mapping[str, str]) -> dict[str, list[str]]:
    """The table read backwards."""
    groups: dict[str, list[str]] = {}
    for ours, theirs in their_names.items():
        groups.setdefault(theirs, []).append(ours)
    return groups


def _variables(module: str) -> dict[str, str]:
    """What their weight and bias are called here."""
    if module.endswith("output_bias"):
        return {"bias": module}
    if module.endswith(("_embeddings", "attention_bias", "kernel")):
        return {"weight": module}
    weight, bias = ("gamma", "beta") if module.endswith("LayerNorm") else ("kernel", "bias")
    if module in _OUTPUT_LAYERS:
        weight, bias = "output_weights", "output_bias"
    return {"weight": f"{module}/{weight}".lstrip("/"), "bias": f"{module}/{bias}".lstrip("/")}


def word_head(
    dense: str,
    norm: str,
    bias: str,
    matrix: str,  # a copy of the word embeddings, which some files have
    activation: str | None = None,  # by default the encoder's
    scope: str = "cls/predictions/transform",
    others: Mapping[str, str] | None = None,
) -> Form:
    """A masked LM head, from their names for its parts."""
    names = {
        f"{scope}/dense": dense,
        f"{scope}/LayerNorm": norm,
        "cls/predictions/decoder/kernel": matrix,
        "cls/predictions/output_bias": bias,
    }
    return Form({**names, **(others or {})}, activation=activation, has_norm=True, scope=scope)


def in_layers(their_layer: str, names: Mapping[str, str]) -> dict[str, str]:
    return {
        f"bert/encoder/layer_#/{ours}": f"{their_layer}.#.{theirs}"
        for ours, theirs in names.items()
    }


def without(table: Mapping[str, Any], *words: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not any(word in key for word in words)}
