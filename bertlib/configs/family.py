"""What sets a descendant of BERT apart: its config's keys, its weights' names and its heads.

"Ours" are BERT's keys and the original's variable names, which every family has in this project.
"Theirs" are those of transformers.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bertlib.errors import UserError

Keys = dict[str, Any]  # a config, as JSON has it

ACTIVATIONS = ("gelu", "relu", "tanh", "linear")
TRANSFORM = "cls/transform"  # the dense layer that a head has before its last one

_ORIGINAL_HEAD_DROPOUT = 0.1
_EXACT_GELUS = ("gelu", "gelu_python")
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
_OUTPUT_LAYERS = ("", "cls/choice", "cls/tagger", "cls/squad", "cls/seq_relationship")
# Their keys that change the result in every family, each with the one value that is run here.
_REQUIRED = {
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
    "pruned_heads": {},
    "per_layer_config": {},
    "quantization_config": None,
    "transformers_weights": None,
}


class HeadForm(NamedTuple):
    """A head: its modules' names, ours to theirs, and what lies before its last layer."""

    names: Mapping[str, str]
    dropout: tuple[str, ...] = ()  # keys, of which the first that is set gives the rate
    activation: str | None = None  # of a dense layer. "gelu" is the exact form.
    drops_input: bool = False  # there is dropout before that layer too
    input_dropout: str = ""  # the key for its rate, if that is another
    has_norm: bool = False  # after that layer
    scope: str = TRANSFORM  # of both


@dataclasses.dataclass(frozen=True)
class Family:
    """The tables of one `model_type`, and the translations between ours and theirs."""

    model_type: str
    class_name: str  # how the names of their classes begin
    scope: str  # of the encoder, in their models with a head
    defaults: Keys  # the keys that both have, with what their config means without them
    names: Mapping[str, str]  # the encoder's modules, with # for a layer's number
    heads: Mapping[str, HeadForm]
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # keys, ours to theirs
    constants: Keys = dataclasses.field(default_factory=dict)  # ours, for which they have no key
    required: Keys = dataclasses.field(default_factory=dict)  # theirs, with the value that is run
    # Brings keys that they spell in several ways into the one form that `defaults` has.
    respell: Callable[[Keys, str], Keys] = lambda config, _place: config
    implied: Callable[[Keys], Keys] = lambda _config: {}  # ours, which follow from other keys
    # Of the names in a file, those to read, each with its name in the tables.
    usual_names: Callable[[list[str], Keys], dict[str, str]] = lambda stored, _config: {
        name: name for name in stored
    }
    shares_layer: bool = False  # it runs one layer num_hidden_layers times

    @property
    def has_pooler(self) -> bool:
        return "bert/pooler/dense" in self.names

    def fixed_keys(self, ours: Keys) -> Keys:
        """The keys of our config that transformers cannot be told, with what it takes them for."""
        return self.constants | self.implied(ours)

    def our_config(self, theirs: Keys, place: str) -> Keys:
        """Translates the content of a config.json, and refuses an option that is not run here."""
        for key, value in (_REQUIRED | self.required).items():
            if theirs.get(key) not in (None, value):
                raise unsupported(place, theirs, key, f"{value!r} in a {self.model_type} config")
        theirs = self.respell(theirs, place)
        ours = dict(self.defaults)
        for key in self.defaults:
            value = theirs.get(self.renamed.get(key, key))
            if value is not None:
                ours[key] = value
        ours |= self.fixed_keys(ours)

        is_exact = ours["hidden_act"] in _EXACT_GELUS
        if is_exact or ours["hidden_act"] in _TANH_GELUS:
            ours["hidden_act"] = "gelu"
        if isinstance(ours["hidden_act"], str) and ours["hidden_act"] not in ACTIVATIONS:
            key = self.renamed.get("hidden_act", "hidden_act")
            raise unsupported(place, theirs, key, f"one of {', '.join(ACTIVATIONS)}")
        if self.model_type != "bert":
            return ours | {"exact_gelu": is_exact, "model_type": self.model_type}

        # A BERT's config gets only those keys of ours that make it differ from the original's.
        if is_exact:
            ours["exact_gelu"] = True
        head_dropout = theirs.get("classifier_dropout")
        if head_dropout is None:
            head_dropout = ours["hidden_dropout_prob"]
        if head_dropout != _ORIGINAL_HEAD_DROPOUT:
            ours["classifier_dropout"] = head_dropout
        return ours

    def their_config(self, ours: Keys) -> Keys:
        """Translates a whole config of ours into the content of a config.json."""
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
        if head:
            modules |= self.heads[head].names
        return {
            name: f"{theirs}.{leaf}"
            for ours, theirs in modules.items()
            for leaf, name in _variables(ours).items()
        }

    def our_names(self, stored: list[str], head: str, config: Keys) -> dict[str, list[str]]:
        """For each of their tensors, our variables. Where heads share a name, `head` gets it."""
        layers = {match[0] for name in stored if (match := re.search(r"\.\d+\.", name))}
        known: dict[str, list[str]] = {}
        for candidate in (None, *self.heads, "classifier", head):
            known |= grouped(self.their_names(candidate, len(layers) or 1))
        found = {}
        for name, usual in self.usual_names(stored, config).items():
            usual = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", usual))
            usual = re.sub(r"(?<=\.)decoder\.(?=bias$)", "", usual)  # one tensor with two names
            # A wrapper's own scope stays in front, as it does in a checkpoint.
            match = re.match(rf".*?\.(?=({self.scope}|cls)\.)", usual)
            wrapper = match[0] if match else ""
            inner = usual.removeprefix(wrapper)
            ours = known.get(inner) or [self._unknown_name(inner)]
            found[name] = [wrapper.replace(".", "/") + variable for variable in ours]
        return found

    def _unknown_name(self, name: str) -> str:
        """A tensor that is in no table keeps its place, so that one inside a layer is noticed."""
        layer = next(theirs for theirs in self.names.values() if "#" in theirs).partition("#")[0]
        name = re.sub(rf"^({self.scope}\.)?{layer}", "bert.encoder.layer_", name)
        name = re.sub(rf"^({self.scope}\.)?(?=embeddings\.)", "bert.", name)
        return re.sub(r"\.weight$", ".kernel", name).replace(".", "/")


def unsupported(place: str, config: Keys, key: str, supported: str) -> UserError:
    """The refusal of an option of transformers."""
    return UserError(
        f"{place}: {key} is {config[key]!r:.200}, and only {supported} can be run faithfully. "
        "Choose a model without that option."
    )


def grouped(their_names: Mapping[str, str]) -> dict[str, list[str]]:
    """Turns `Family.their_names` round: for each of their tensors, our variables."""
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
        weight = "output_weights"
        bias = "output_bias"
    return {"weight": f"{module}/{weight}".lstrip("/"), "bias": f"{module}/{bias}".lstrip("/")}
