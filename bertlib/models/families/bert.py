"""BERT itself, whose tables the other families start from."""

from bertlib.models.families.family import Family, Form, in_layers, word_head

DEFAULTS = {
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
}
_LAYER = (
    *("attention/self/query", "attention/self/key", "attention/self/value"),
    *("attention/output/dense", "attention/output/LayerNorm"),
    *("intermediate/dense", "output/dense", "output/LayerNorm"),
)
_EMBEDDINGS = ("word_embeddings", "position_embeddings", "token_type_embeddings", "LayerNorm")
NAMES = {
    **{f"bert/embeddings/{name}": f"embeddings.{name}" for name in _EMBEDDINGS},
    **in_layers("encoder.layer", {name: name.replace("/", ".") for name in _LAYER}),
    "bert/pooler/dense": "pooler.dense",
}
ONLY = {"position_embedding_type": "absolute"}
TAGGER, SQUAD = {"cls/tagger": "classifier"}, {"cls/squad": "qa_outputs"}

BERT = Family(
    "bert",
    class_name="Bert",
    scope="bert",
    defaults=DEFAULTS,
    only=ONLY,
    names=NAMES,
    heads={
        "classifier": Form({"": "classifier"}),
        "tagging": Form(TAGGER),
        "squad": Form(SQUAD),
        "pretraining": word_head(
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            bias="cls.predictions",
            matrix="cls.predictions.decoder",
            others={"cls/seq_relationship": "cls.seq_relationship"},
        ),
    },
)
