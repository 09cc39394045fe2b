"""DistilBERT (Sanh et al. 2019): BERT's layers, without segments or a pooler."""

from bertlib.models.families import bert
from bertlib.models.families.family import TRANSFORM, Family, Form, in_layers, without, word_head

DISTILBERT = Family(
    "distilbert",
    class_name="DistilBert",
    scope="distilbert",
    # sinusoidal_pos_embds needs no key here: it only gives the stored table its first values.
    defaults=without(bert.DEFAULTS, "type_vocab_size", "layer_norm_eps")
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
    names=without(bert.NAMES, "token_type", "pooler")
    | in_layers(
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
        "classifier": Form(
            {f"{TRANSFORM}/dense": "pre_classifier", "": "classifier"},
            ("seq_classif_dropout",),
            "relu",
        ),
        "tagging": Form(bert.TAGGER, ("hidden_dropout_prob",)),
        "squad": Form(bert.SQUAD, ("qa_dropout",)),
        "pretraining": word_head(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"
        ),
    },
)
