"""Published GLUE scores, and which of their models a stored one is."""

import os
from typing import NamedTuple

from bertlib.models.stored_model import StoredModel
from bertlib.models.weights import Weights

_TASKS = ("cola", "sst-2", "mrpc", "sts-b", "qqp", "mnli", "qnli", "rte", "wnli")
_README = "the README of google-research/bert"


class Published(NamedTuple):
    """A model's scores in percent, in the order of `_TASKS`.

    A pair is F1/accuracy, Pearson/Spearman or matched/mismatched, and "-" is not published.
    """

    split: str  # "dev" or "test"
    source: str
    scores: str

    def of(self, task_name: str) -> str:
        return dict(zip(_TASKS, self.scores.split(), strict=False)).get(task_name, "")


PUBLISHED = {
    "BERT-Tiny": Published(
        "test", _README, "0.0 83.2 81.1/71.1 74.3/73.6 62.2/83.4 70.2/70.3 81.5 57.2"
    ),
    "BERT-Mini": Published(
        "test", _README, "0.0 85.9 81.1/71.8 75.4/73.3 66.4/86.2 74.8/74.3 84.1 57.9"
    ),
    "BERT-Small": Published(
        "test", _README, "27.8 89.7 83.4/76.2 78.8/77.0 68.1/87.0 77.6/77.0 86.4 61.8"
    ),
    "BERT-Medium": Published(
        "test", _README, "38.0 89.6 86.6/81.6 80.4/78.4 69.6/87.9 80.0/79.1 87.7 62.2"
    ),
    "BERT-Base, uncased": Published(
        "test",
        "the model card of bert-base-uncased",
        "52.1 93.5 88.9/- -/85.8 71.2/- 84.6/83.4 90.5 66.4",
    ),
    "BERT-Base, cased": Published(
        "dev",
        "transformers' text-classification example, at 2e-5, batch 32 and 3 epochs "
        "(5 for MRPC and WNLI)",
        "56.53 92.32 88.85/84.07 88.64/88.48 87.49/90.71 83.91/84.10 90.66 65.70 56.34",
    ),
}

# `Weights.digest`, which is the same in every format.
_BY_WEIGHTS = {
    "a8cd8116955215d9": "BERT-Tiny",
    "cad7dcb15925a9d0": "BERT-Base, uncased",
    "bf3b47a6a1010950": "BERT-Base, cased",
}
_BY_RELEASE = {
    "uncased_L-4_H-256_A-4": "BERT-Mini",
    "uncased_L-4_H-512_A-8": "BERT-Small",
    "uncased_L-8_H-512_A-8": "BERT-Medium",
}
_UNCASED_VOCAB_SIZE = 30_522


def identify(model: StoredModel) -> str | None:
    """The model's key in `PUBLISHED`, by its weights, or by both its sizes and Google's name."""
    if model.metadata.flags or not model.has_config:  # it was trained further
        return None
    if known := _BY_WEIGHTS.get(model.read(Weights.digest) or ""):
        return known
    config = model.config()
    release = "uncased_L-{num_hidden_layers}_H-{hidden_size}_A-{num_attention_heads}"
    release = release.format_map(config)
    name = os.path.basename(os.path.abspath(model.folder))
    if model.hub_name:
        name = model.hub_name.partition("@")[0].removeprefix("google/bert_")
    if name.removeprefix("bert_") == release and config["vocab_size"] == _UNCASED_VOCAB_SIZE:
        return _BY_RELEASE.get(release)
    return None
