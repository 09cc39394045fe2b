"""Classifiers whose weights are set by hand, so that known words decide their answers."""

import json

import numpy as np
from helpers import MICRO

from bertlib.models import saving, weights
from bertlib.models.metadata import ModelMetadata

KEYWORDS = ("storm", "sun", "北")
LABELS = ["bad", "=good", "007"]  # one for each keyword


def keyword_model(folder, problem_type="classification", **record):
    """The first layer averages the tokens into [CLS], and the head reads the keywords' shares.

    A regression's score is the share of "sun" less that of "storm". All weights have some noise.
    """
    stored = weights.open_weights(str(MICRO / "bert_model.ckpt"))
    tokens = (MICRO / "vocab.txt").read_text(encoding="utf-8").splitlines()
    rng = np.random.RandomState(0)
    tensors = {
        name: rng.normal(name.endswith("gamma"), 0.003, stored.read(name).shape)
        for name in stored.model_names()
        if name.startswith("bert/")
    }
    unit = np.eye(24)
    directions = unit[2:8:2] - unit[3:8:2]
    table = tensors["bert/embeddings/word_embeddings"]
    table += unit[0] - unit[1]
    table[[tokens.index(word) for word in KEYWORDS]] = directions
    attention = "bert/encoder/layer_0/attention"
    for name in (f"{attention}/self/value", f"{attention}/output/dense", "bert/pooler/dense"):
        tensors[f"{name}/kernel"] += unit
    head = 20 * directions
    if problem_type == "regression":
        head = head[1:2] - head[:1]
    tensors |= {"output_weights": head, "output_bias": np.full(len(head), -2.0)}

    labels = [] if problem_type == "regression" else LABELS
    record |= {"problem_type": problem_type, "labels": labels}
    config = json.loads((MICRO / "bert_config.json").read_text())
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    saving.save(folder, tensors, config, tokens, ModelMetadata(True).updated(record))
    return folder
