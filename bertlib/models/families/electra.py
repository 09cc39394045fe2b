"""ELECTRA (Clark et al. 2020): BERT without a pooler, whose embeddings may be narrower."""

from collections.abc import Container, Iterable, Mapping

from bertlib.models.families import bert, roberta
from bertlib.models.families.family import Config, Family, without, word_head

_HEAD_WIDTH = 64

ELECTRA = Family(
    "electra",
    class_name="Electra",
    scope="electra",
    defaults=bert.DEFAULTS
    | {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4}
    | {"intermediate_size": 1024, "classifier_dropout": None},
    only=bert.ONLY | {"auto_map": None},
    names=without(bert.NAMES, "pooler") | {"bert/embeddings_project": "embeddings_project"},
    heads=roberta.HEADS
    | {
        "classifier": roberta.CLASSIFIER._replace(activation="gelu"),
        "pretraining": word_head(
            dense="generator_predictions.dense",
            norm="generator_predictions.LayerNorm",
            bias="generator_lm_head",
            matrix="generator_lm_head",
            activation="gelu",
        ),
    },
)


def is_from_google(stored: Container[str]) -> bool:
    """With a pooler, it is a BERT that was given this scope."""
    has_words = "electra/embeddings/word_embeddings" in stored
    return has_words and "electra/pooler/dense/kernel" not in stored


def google_names(stored: Iterable[str]) -> dict[str, str]:
    """Our names to those in Google's checkpoints, which hold the generator too. It is left out."""
    kept = (name for name in stored if not name.startswith("generator"))
    return {name.replace("electra/", "bert/", 1): name for name in kept}


def google_config(shapes: Mapping[str, tuple[int, ...]]) -> Config:
    """Those checkpoints come without a config, so it is read from the shapes."""
    shapes = {ours: shapes[theirs] for ours, theirs in google_names(shapes).items()}
    words, embedding_size = shapes["bert/embeddings/word_embeddings"]
    width, intermediate_size = shapes["bert/encoder/layer_0/intermediate/dense/kernel"]
    return {
        "vocab_size": words,
        "embedding_size": embedding_size,
        "hidden_size": width,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": sum(name.endswith("/query/kernel") for name in shapes),
        "num_attention_heads": max(width // _HEAD_WIDTH, 1),
        "max_position_embeddings": shapes["bert/embeddings/position_embeddings"][0],
        "type_vocab_size": shapes["bert/embeddings/token_type_embeddings"][0],
    }
