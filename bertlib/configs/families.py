"""BERT and its descendants. family.py says what each table means."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import Any

from bertlib.configs import deberta
from bertlib.configs.family import TRANSFORM, Family, HeadForm, Keys, unsupported
from bertlib.errors import UserError


def _in_layers(their_layer: str, names: Mapping[str, str]) -> dict[str, str]:
    return {
        f"bert/encoder/layer_#/{ours}": f"{their_layer}.#.{theirs}"
        for ours, theirs in names.items()
    }


def _without(table: Mapping[str, Any], *words: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not any(word in key for word in words)}


def _masked_lm_head(
    dense: str,
    norm: str,
    bias: str,
    matrix: str,  # a copy of the word embeddings, which some files have
    activation: str | None = None,  # by default the encoder's
    scope: str = "cls/predictions/transform",
    others: Mapping[str, str] | None = None,
) -> HeadForm:
    """A masked LM head, from their names for its parts."""
    names = {
        f"{scope}/dense": dense,
        f"{scope}/LayerNorm": norm,
        "cls/predictions/decoder/kernel": matrix,
        "cls/predictions/output_bias": bias,
        **(others or {}),
    }
    return HeadForm(names, activation=activation, has_norm=True, scope=scope)


def _refuse_own_encoder(config: Keys, place: str) -> Keys:
    """Many a BERT brings code for a head or a tokenizer, and its encoder is still BERT's."""
    if "AutoModel" in (config.get("auto_map") or ()):
        raise unsupported(place, config, "auto_map", "an encoder without code of its own")
    return config


_CHOICE = {"cls/choice": "classifier"}
_TAGGER = {"cls/tagger": "classifier"}
_SQUAD = {"cls/squad": "qa_outputs"}

BERT = Family(
    "bert",
    class_name="Bert",
    scope="bert",
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "initializer_range": 0.02,
        "layer_norm_eps": 1e-12,
    },
    required={"position_embedding_type": "absolute"},
    respell=_refuse_own_encoder,
    names={
        "bert/embeddings/word_embeddings": "embeddings.word_embeddings",
        "bert/embeddings/position_embeddings": "embeddings.position_embeddings",
        "bert/embeddings/token_type_embeddings": "embeddings.token_type_embeddings",
        "bert/embeddings/LayerNorm": "embeddings.LayerNorm",
        **_in_layers(
            "encoder.layer",
            {
                "attention/self/query": "attention.self.query",
                "attention/self/key": "attention.self.key",
                "attention/self/value": "attention.self.value",
                "attention/output/dense": "attention.output.dense",
                "attention/output/LayerNorm": "attention.output.LayerNorm",
                "intermediate/dense": "intermediate.dense",
                "output/dense": "output.dense",
                "output/LayerNorm": "output.LayerNorm",
            },
        ),
        "bert/pooler/dense": "pooler.dense",
    },
    heads={
        "classifier": HeadForm({"": "classifier"}, dropout=("classifier_dropout",)),
        "multiple_choice": HeadForm(_CHOICE, dropout=("classifier_dropout",)),
        "tagging": HeadForm(_TAGGER, dropout=("classifier_dropout",)),
        "squad": HeadForm(_SQUAD),
        "pretraining": _masked_lm_head(
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            bias="cls.predictions",
            matrix="cls.predictions.decoder",
            others={"cls/seq_relationship": "cls.seq_relationship"},
        ),
    },
)


def _respell_distilbert(config: Keys, _place: str) -> Keys:
    """transformers takes BERT's names for three of the sizes too, and lets them win."""
    aliases = ("hidden_size", "num_hidden_layers", "num_attention_heads")
    return config | {DISTILBERT.renamed[key]: config[key] for key in aliases if key in config}


# Sanh et al. 2019: BERT's layers, without segments or a pooler.
DISTILBERT: Family = Family(
    "distilbert",
    class_name="DistilBert",
    scope="distilbert",
    # sinusoidal_pos_embds needs no key here: it only gives the stored table its first values.
    defaults=_without(BERT.defaults, "type_vocab_size", "layer_norm_eps")
    | {"num_hidden_layers": 6, "qa_dropout": 0.1, "seq_classif_dropout": 0.2},
    renamed={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    constants={"type_vocab_size": 0, "layer_norm_eps": 1e-12, "attention_output_dropout": 0.0},
    required={"auto_map": None},
    respell=_respell_distilbert,
    names=_without(BERT.names, "token_type", "pooler")
    | _in_layers(
        "transformer.layer",
        {
            "attention/self/query": "attention.q_lin",
            "attention/self/key": "attention.k_lin",
            "attention/self/value": "attention.v_lin",
            "attention/output/dense": "attention.out_lin",
            "attention/output/LayerNorm": "sa_layer_norm",
            "intermediate/dense": "ffn.lin1",
            "output/dense": "ffn.lin2",
            "output/LayerNorm": "output_layer_norm",
        },
    ),
    heads={
        "classifier": HeadForm(
            {f"{TRANSFORM}/dense": "pre_classifier", "": "classifier"},
            dropout=("seq_classif_dropout",),
            activation="relu",
        ),
        "multiple_choice": HeadForm(
            {f"{TRANSFORM}/dense": "pre_classifier", **_CHOICE},
            dropout=("seq_classif_dropout",),
            activation="relu",
        ),
        "tagging": HeadForm(_TAGGER, dropout=("hidden_dropout_prob",)),
        "squad": HeadForm(_SQUAD, dropout=("qa_dropout",)),
        "pretraining": _masked_lm_head(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"
        ),
    },
)

# Liu et al. 2019: BERT's layers. Positions are read from the row after the padding token's id.
ROBERTA = Family(
    "roberta",
    class_name="Roberta",
    scope="roberta",
    defaults=BERT.defaults | {"vocab_size": 50265, "pad_token_id": 1, "classifier_dropout": None},
    constants={"positions_follow_padding": True},
    required=BERT.required | {"auto_map": None},
    names=BERT.names,
    heads={
        "classifier": HeadForm(
            {f"{TRANSFORM}/dense": "classifier.dense", "": "classifier.out_proj"},
            dropout=("classifier_dropout", "hidden_dropout_prob"),
            activation="tanh",
            drops_input=True,
        ),
        "multiple_choice": HeadForm(_CHOICE, dropout=("hidden_dropout_prob",)),  # on the pooler
        "tagging": HeadForm(_TAGGER, dropout=("classifier_dropout", "hidden_dropout_prob")),
        "squad": HeadForm(_SQUAD),
        "pretraining": _masked_lm_head(
            "lm_head.dense", "lm_head.layer_norm", "lm_head", "lm_head.decoder", "gelu"
        ),
    },
)

# Conneau et al. 2020: RoBERTa with another tokenizer.
XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    class_name="XLMRoberta",
    defaults=ROBERTA.defaults | {"vocab_size": 30522},
)


def _refuse_other_summary(config: Keys, place: str) -> Keys:
    """Only the head for multiple choice reads these keys."""
    usual = {"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"}
    if "ElectraForMultipleChoice" in (config.get("architectures") or ()):
        for key, value in usual.items():
            if config.get(key, value) != value:
                raise unsupported(place, config, key, repr(value))
    return config


# Clark et al. 2020: BERT without a pooler, whose embeddings may be narrower.
ELECTRA = Family(
    "electra",
    class_name="Electra",
    scope="electra",
    defaults={
        **BERT.defaults,
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
        "classifier_dropout": None,
    },
    required=ROBERTA.required,
    respell=_refuse_other_summary,
    names=_without(BERT.names, "pooler") | {"bert/embeddings_project": "embeddings_project"},
    heads={
        **ROBERTA.heads,
        "classifier": ROBERTA.heads["classifier"]._replace(activation="gelu"),
        "multiple_choice": HeadForm(
            {f"{TRANSFORM}/dense": "sequence_summary.summary", **_CHOICE}, activation="gelu"
        ),
        "pretraining": _masked_lm_head(
            dense="generator_predictions.dense",
            norm="generator_predictions.LayerNorm",
            bias="generator_lm_head",
            matrix="generator_lm_head",
            activation="gelu",
        ),
    },
)

# Song et al. 2020: RoBERTa without segments, and with a bias for each distance.
MPNET = Family(
    "mpnet",
    class_name="MPNet",
    scope="mpnet",
    defaults=_without(BERT.defaults, "type_vocab_size") | {"vocab_size": 30527},
    constants={
        "type_vocab_size": 0,
        "pad_token_id": 1,
        "positions_follow_padding": True,
        "relative_attention": True,
    },
    required={"relative_attention_num_buckets": 32, "auto_map": None},
    names=_without(BERT.names, "token_type")
    | {"bert/encoder/relative_attention_bias": "encoder.relative_attention_bias"}
    | _in_layers(
        "encoder.layer",
        {
            "attention/self/query": "attention.attn.q",
            "attention/self/key": "attention.attn.k",
            "attention/self/value": "attention.attn.v",
            "attention/output/dense": "attention.attn.o",
            "attention/output/LayerNorm": "attention.LayerNorm",
        },
    ),
    heads=ROBERTA.heads,
)

_GLOBAL = "full_attention"
_LOCAL = "sliding_attention"


def _respell_modernbert(config: Keys, place: str) -> Keys:
    """transformers 5 lists each layer's kind and nests the rotary settings. 4 had flat keys."""
    config = dict(config)
    if kinds := config.get("layer_types"):
        kinds = kinds if isinstance(kinds, list) else [kinds]
        period = [*kinds, _GLOBAL].index(_GLOBAL, 1)  # the number of the second global layer
        if kinds != [_LOCAL if index % period else _GLOBAL for index in range(len(kinds))]:
            supported = f"{_GLOBAL} at even steps from the first layer"
            raise unsupported(place, config, "layer_types", supported)
        config["global_attn_every_n_layers"] = period
    if config.get("local_rope_theta", 0) is None:
        config["local_rope_theta"] = config.get("global_rope_theta", 160000.0)
    for kind, rope in (config.get("rope_parameters") or {}).items():
        is_plain = isinstance(rope, dict) and rope.get("rope_type", "default") == "default"
        if not is_plain or kind not in (_GLOBAL, _LOCAL) or set(rope) - {"rope_type", "rope_theta"}:
            supported = "a rope_theta of the default type for each layer type"
            raise unsupported(place, config, "rope_parameters", supported)
        key = "global_rope_theta" if kind == _GLOBAL else "local_rope_theta"
        config[key] = rope.get("rope_theta", config.get(key))
    return config


def _modernbert_head(last_layer: str) -> HeadForm:
    """All heads begin alike, so a new one starts from the masked LM head's weights."""
    names = {
        f"{TRANSFORM}/dense": "head.dense",
        f"{TRANSFORM}/LayerNorm": "head.norm",
        last_layer: "classifier",
    }
    return HeadForm(names, dropout=("classifier_dropout",), activation="gelu", has_norm=True)


# Warner et al. 2024: other layers, which modeling_descendants.py describes.
MODERNBERT = Family(
    "modernbert",
    class_name="ModernBert",
    scope="model",
    defaults={
        **_without(BERT.defaults, "type_vocab_size"),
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
    required={
        "classifier_activation": "gelu",
        "decoder_bias": True,
        **dict.fromkeys(("rope_scaling", "head_dim", "sliding_window", "auto_map"), None),
    },
    respell=_respell_modernbert,
    names={
        "bert/embeddings/word_embeddings": "embeddings.tok_embeddings",
        "bert/embeddings/LayerNorm": "embeddings.norm",
        "bert/encoder/LayerNorm": "final_norm",
    }
    | _in_layers(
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
        "classifier": _modernbert_head(""),
        "multiple_choice": _modernbert_head("cls/choice"),
        "tagging": _modernbert_head("cls/tagger"),
        "squad": _modernbert_head("cls/squad"),
        "pretraining": _masked_lm_head(
            "head.dense", "head.norm", "decoder", "decoder", "gelu", TRANSFORM
        ),
    },
)

# Lan et al. 2020: narrow embeddings, and one of BERT's layers, which is run again and again.
ALBERT = Family(
    "albert",
    class_name="Albert",
    scope="albert",
    defaults={
        **BERT.defaults,
        "vocab_size": 30000,
        "embedding_size": 128,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "intermediate_size": 16384,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_dropout": 0.1,
    },
    renamed={"classifier_dropout": "classifier_dropout_prob"},
    required=ROBERTA.required | {"num_hidden_groups": 1, "inner_group_num": 1},
    # Its head for the order of two sentences is left out.
    usual_names=lambda stored, _config: {n: n for n in stored if "sop_classifier." not in n},
    shares_layer=True,
    names=_without(BERT.names, "#")
    | {
        "bert/embeddings_project": "encoder.embedding_hidden_mapping_in",
        "bert/pooler/dense": "pooler",
    }
    | _in_layers(
        "encoder.albert_layer_groups",
        {
            "attention/self/query": "albert_layers.0.attention.query",
            "attention/self/key": "albert_layers.0.attention.key",
            "attention/self/value": "albert_layers.0.attention.value",
            "attention/output/dense": "albert_layers.0.attention.dense",
            "attention/output/LayerNorm": "albert_layers.0.attention.LayerNorm",
            "intermediate/dense": "albert_layers.0.ffn",
            "output/dense": "albert_layers.0.ffn_output",
            "output/LayerNorm": "albert_layers.0.full_layer_layer_norm",
        },
    ),
    heads={
        **BERT.heads,
        "pretraining": _masked_lm_head(
            "predictions.dense", "predictions.LayerNorm", "predictions", "predictions.decoder"
        ),
    },
)


def _deberta_head(last_layer: str) -> HeadForm:
    return HeadForm(
        {f"{TRANSFORM}/dense": "pooler.dense", last_layer: "classifier"},
        dropout=("cls_dropout", "hidden_dropout_prob"),
        activation="gelu",
        drops_input=True,
        input_dropout="pooler_dropout",
    )


# He et al. 2021 and 2023: v2, v3 and mDeBERTa, whose layers modeling_deberta.py describes.
DEBERTA_OPTIONS = {
    "max_relative_positions": -1,
    "position_buckets": -1,
    "pos_att_type": [],
    "share_att_key": False,
    "norm_rel_ebd": "none",
    "conv_kernel_size": 0,
    "conv_act": "tanh",
}
DEBERTA = Family(
    "deberta-v2",
    class_name="DebertaV2",
    scope="deberta",
    defaults={
        **BERT.defaults,
        "vocab_size": 128100,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-7,
        "position_biased_input": True,
        "relative_attention": False,
        **DEBERTA_OPTIONS,
        "pooler_dropout": 0.0,
        "cls_dropout": None,
    },
    required={"pooler_hidden_act": "gelu", "conv_groups": 1, "auto_map": None},
    respell=deberta.respell,
    implied=deberta.positions,
    usual_names=deberta.usual_names,
    names=_without(BERT.names, "pooler")
    | {
        "bert/embeddings/relative/rel_embeddings": "encoder.rel_embeddings",
        "bert/embeddings/relative/LayerNorm": "encoder.LayerNorm",
        "bert/embeddings/conv": "encoder.conv.conv",
        "bert/embeddings/conv/LayerNorm": "encoder.conv.LayerNorm",
    }
    | _in_layers(
        "encoder.layer",
        {
            "attention/self/query": "attention.self.query_proj",
            "attention/self/key": "attention.self.key_proj",
            "attention/self/value": "attention.self.value_proj",
            "attention/self/position_query": "attention.self.pos_query_proj",
            "attention/self/position_key": "attention.self.pos_key_proj",
        },
    ),
    heads={
        "classifier": _deberta_head(""),
        "multiple_choice": _deberta_head("cls/choice"),
        "tagging": HeadForm(_TAGGER, dropout=("hidden_dropout_prob",)),
        "squad": HeadForm(_SQUAD),
        "pretraining": _masked_lm_head(
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            bias="cls.predictions",
            matrix="cls.predictions.decoder",
        ),
    },
)

_ALL = (BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, ELECTRA, MPNET, MODERNBERT, ALBERT, DEBERTA)
FAMILIES = {family.model_type: family for family in _ALL}


def of(config: Mapping[str, Any], place: str = "The config") -> Family:
    """The family that a config names. `place` is how a refusal calls the config."""
    name = config.get("model_type") or "bert"
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(
            f"{place}: model_type is {name!r}, a family that cannot be run faithfully. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def marked(config: Keys) -> Keys:
    """A config as it is stored, where "gelu" may have become "roberta/gelu".

    The original ignores keys that it does not know, and would run any model as a plain BERT. An
    activation that it does not know makes it stop.
    """
    mark = _mark_of(config)
    activation = config.get("hidden_act")
    if mark is None or not isinstance(activation, str):
        return config
    return config | {"hidden_act": f"{mark}/{activation}"}


def _mark_of(config: Keys) -> str | None:
    """What sets a model apart from the original's, if anything does."""
    model_type = config.get("model_type") or "bert"
    positions = config.get("position_embedding_type", "absolute")
    if model_type != "bert":
        return model_type
    if positions == "sinusoidal" and config.get("is_encoder_decoder"):
        return None  # the usual translation model, which nobody takes for a BERT
    if positions != "absolute":
        return positions
    return "causal" if config.get("is_decoder") else None


def unmarked(config: Mapping[str, Any], place: str = "The config") -> Keys:
    """A config as it is run, from a stored one or a descendant's in the keys of transformers."""
    family = of(config, place)
    if family is not BERT and "exact_gelu" not in config:
        return family.our_config(dict(config), place)
    if isinstance(activation := config.get("hidden_act"), str):
        return {**config, "hidden_act": activation.rpartition("/")[2]}
    return dict(config)


def is_google_electra(stored: Container[str]) -> bool:
    """Whether these are the variables of Google's ELECTRA, and not of a BERT under that scope."""
    has_words = "electra/embeddings/word_embeddings" in stored
    return has_words and "electra/pooler/dense/kernel" not in stored


def google_electra_names(stored: Iterable[str]) -> dict[str, str]:
    """Our names to those in Google's checkpoints, which hold the generator too. It is left out."""
    kept = (name for name in stored if not name.startswith("generator"))
    return {name.replace("electra/", "bert/", 1): name for name in kept}


def google_electra_config(shapes: Mapping[str, tuple[int, ...]]) -> Keys:
    """Those checkpoints come without a config, so it is read from the shapes."""
    shapes = {ours: shapes[theirs] for ours, theirs in google_electra_names(shapes).items()}
    words, embedding_size = shapes["bert/embeddings/word_embeddings"]
    width, intermediate_size = shapes["bert/encoder/layer_0/intermediate/dense/kernel"]
    return {
        "vocab_size": words,
        "embedding_size": embedding_size,
        "hidden_size": width,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": sum(name.endswith("/query/kernel") for name in shapes),
        "num_attention_heads": max(width // 64, 1),  # every released head is 64 wide
        "max_position_embeddings": shapes["bert/embeddings/position_embeddings"][0],
        "type_vocab_size": shapes["bert/embeddings/token_type_embeddings"][0],
    }
