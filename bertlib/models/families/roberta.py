"""RoBERTa (Liu et al. 2019) and XLM-R (Conneau et al. 2020), which differ in their tokenizers.

The layers are BERT's. The table of positions is read from the row after the padding token's id.
"""

import dataclasses

from bertlib.models.families import bert
from bertlib.models.families.family import TRANSFORM, Family, Form, word_head

DROPOUT = ("classifier_dropout", "hidden_dropout_prob")
CLASSIFIER = Form(
    {f"{TRANSFORM}/dense": "classifier.dense", "": "classifier.out_proj"},
    DROPOUT,
    "tanh",
    drops_input=True,
)
HEADS = {
    "classifier": CLASSIFIER,
    "tagging": Form(bert.TAGGER, DROPOUT),
    "squad": Form(bert.SQUAD),
    "pretraining": word_head(
        "lm_head.dense", "lm_head.layer_norm", "lm_head", "lm_head.decoder", "gelu"
    ),
}

ROBERTA = Family(
    "roberta",
    class_name="Roberta",
    scope="roberta",
    defaults=bert.DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1, "classifier_dropout": None},
    constants={"positions_follow_padding": True},
    only=bert.ONLY | {"auto_map": None},
    names=bert.NAMES,
    heads=HEADS,
)
XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    class_name="XLMRoberta",
    defaults=ROBERTA.defaults | {"vocab_size": 30522},
)
