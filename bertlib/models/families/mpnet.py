"""MPNet (Song et al. 2020): RoBERTa without segments, and with a bias for each distance."""

from bertlib.models.families import bert, roberta
from bertlib.models.families.family import Family, in_layers, without

MPNET = Family(
    "mpnet",
    class_name="MPNet",
    scope="mpnet",
    defaults=without(bert.DEFAULTS, "type_vocab_size") | {"vocab_size": 30527},
    constants={
        "type_vocab_size": 0,
        "pad_token_id": 1,
        "positions_follow_padding": True,
        "relative_attention": True,
    },
    only={"relative_attention_num_buckets": 32},
    names=without(bert.NAMES, "token_type")
    | {"bert/encoder/relative_attention_bias": "encoder.relative_attention_bias"}
    | in_layers(
        "encoder.layer",
        {
            "attention/self/query": "attention.attn.q",
            "attention/self/key": "attention.attn.k",
            "attention/self/value": "attention.attn.v",
            "attention/output/dense": "attention.attn.o",
            "attention/output/LayerNorm": "attention.LayerNorm",
        },
    ),
    heads=roberta.HEADS,
)
