"""ModernBERT (Warner et al. 2024), whose layers are in modeling_modern.py."""

from bertlib.errors import UserError
from bertlib.models.families import bert
from bertlib.models.families.family import (
    TRANSFORM,
    Config,
    Family,
    Form,
    in_layers,
    without,
    word_head,
)

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _respell(config: Config, place: str) -> Config:
    """transformers 5 lists each layer's kind and nests the rotary settings. 4 had flat keys."""
    config = dict(config)

    def refuse(key: str, expected: str) -> UserError:
        return UserError(
            f"{place}: {key} is {config[key]!r:.200}, and only {expected} can be run faithfully. "
            "Choose a model without that option."
        )

    if kinds := config.get("layer_types"):
        period = [*kinds, _GLOBAL].index(_GLOBAL, 1) if isinstance(kinds, list) else 1
        if kinds != [_LOCAL if n % period else _GLOBAL for n in range(len(kinds))]:
            raise refuse("layer_types", f"{_GLOBAL} at even steps from the first layer")
        config["global_attn_every_n_layers"] = period
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta", 160000.0)
    for kind, rope in (config.get("rope_parameters") or {}).items():
        is_plain = isinstance(rope, dict) and rope.get("rope_type", "default") == "default"
        if not is_plain or kind not in (_GLOBAL, _LOCAL) or set(rope) - {"rope_type", "rope_theta"}:
            raise refuse("rope_parameters", "a rope_theta of the default type for each layer type")
        key = "global_rope_theta" if kind == _GLOBAL else "local_rope_theta"
        config[key] = rope.get("rope_theta", config.get(key))
    return config


def _head(last_layer: str) -> Form:
    """All heads begin alike, so a new one starts from the masked LM head's weights."""
    names = {f"{TRANSFORM}/dense": "head.dense", f"{TRANSFORM}/LayerNorm": "head.norm"}
    return Form(names | {last_layer: "classifier"}, ("classifier_dropout",), "gelu", has_norm=True)


MODERNBERT = Family(
    "modernbert",
    class_name="ModernBert",
    scope="model",
    defaults=without(bert.DEFAULTS, "type_vocab_size")
    | {
        "vocab_size": 50368,
        "num_hidden_layers": 22,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,  # half of it to each side
        "rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "classifier_pooling": "cls",
        **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0),
        **dict.fromkeys(("mlp_dropout", "classifier_dropout"), 0.0),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
    },
    renamed={
        "hidden_act": "hidden_activation",
        "hidden_dropout_prob": "embedding_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "layer_norm_eps": "norm_eps",
        "rope_theta": "global_rope_theta",
    },
    constants={"type_vocab_size": 0, "position_embedding_type": "rotary"},
    only={"classifier_activation": "gelu", "decoder_bias": True}
    | dict.fromkeys(("rope_scaling", "head_dim", "sliding_window", "auto_map")),
    respell=_respell,
    names={
        "bert/embeddings/word_embeddings": "embeddings.tok_embeddings",
        "bert/embeddings/LayerNorm": "embeddings.norm",
        "bert/encoder/LayerNorm": "final_norm",
    }
    | in_layers(
        "layers",
        {
            "attention/LayerNorm": "attn_norm",
            "attention/self/query": "attn.Wqkv",
            "attention/self/key": "attn.Wqkv",
            "attention/self/value": "attn.Wqkv",
            "attention/output/dense": "attn.Wo",
            "intermediate/LayerNorm": "mlp_norm",
            "intermediate/dense": "mlp.Wi",
            "intermediate/gate": "mlp.Wi",
            "output/dense": "mlp.Wo",
        },
    ),
    heads={
        "classifier": _head(""),
        "tagging": _head("cls/tagger"),
        "squad": _head("cls/squad"),
        "pretraining": word_head(
            "head.dense", "head.norm", "decoder", "decoder", "gelu", TRANSFORM
        ),
    },
)
