"""Writes a folder for transformers: config, safetensors and tokenizer."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.export import text_settings, transformers_outputs
from bertlib.export.source import Source, compare, failed_check
from bertlib.io import files
from bertlib.nn.head import NEXT_SENTENCE, POOLER
from bertlib.storage import config_checks, huggingface

_PROBLEM_TYPES = {
    CLASSIFICATION: "single_label_classification",
    MULTI_LABEL: "multi_label_classification",
    REGRESSION: "regression",
}
_HEAD_MODULES = {
    "": "classifier",
    "cls/tagger/": "classifier",
    "cls/squad/": "qa_outputs",
    "cls/predictions/": "cls.predictions",
    NEXT_SENTENCE: "cls.seq_relationship",
}
_WITH_POOLER = ("BertModel", "BertForSequenceClassification", "BertForPreTraining")
_HEAD_DROPOUT = 0.1


def export(source: Source, folder: str) -> None:
    import safetensors.numpy

    _require_representable(source)
    files.write_json(os.path.join(folder, huggingface.CONFIG_NAME), _config(source))
    text_settings.write(source, folder)
    with files.atomic_write(os.path.join(folder, huggingface.WEIGHT_FILES[0])) as file:
        file.write(safetensors.numpy.save(_tensors(source), {"format": "pt"}))


def _require_representable(source: Source) -> None:
    text_settings.require(source)
    model = source.model
    if source.head.hugging_face_class is None:
        raise UserError(f"transformers has no {source.head.name} head. Choose another --format.")
    if difference := config_checks.differences(
        model.config.to_dict(), {}, ("position_embedding_type", "is_decoder")
    ):
        raise UserError(
            f"transformers would not run {source.name} as it is run here: its {difference}. "
            "Choose another --format."
        )
    if getattr(model, "problem_type", None) == CLASSIFICATION and model.num_labels == 1:
        raise UserError(
            f"{source.name} is a classifier with one class, which transformers would take for "
            "a regression. Choose another --format."
        )
    if not source.head.weights and not source.has(POOLER):
        console.warn(f"{source.name} has no pooler. Load it with add_pooling_layer=False.")


def _architecture(source: Source) -> str:
    lacks_part = NEXT_SENTENCE in source.head.optional_weights and not source.has(NEXT_SENTENCE)
    return "BertForMaskedLM" if lacks_part else f"Bert{source.head.hugging_face_class}"


def _config(source: Source) -> dict[str, Any]:
    own = config_checks.EXTRA_DEFAULTS | source.model.config.to_dict()
    activation = (own["hidden_act"] or "linear").lower()
    config = {
        **{key: own[key] for key in (*config_checks.SIZES, "initializer_range", "layer_norm_eps")},
        **{key: float(own[key] or 0) for key in config_checks.DROPOUT_RATES},
        "architectures": [_architecture(source)],
        "model_type": "bert",
        # There, plain "gelu" is the exact function.
        "hidden_act": "gelu_new" if activation == "gelu" and not own["exact_gelu"] else activation,
        "pad_token_id": source.tokenizer.special_id("pad"),
    }
    if "labels" in source.head.arguments:
        labels = source.model.labels or [f"LABEL_{n}" for n in range(source.model.num_labels)]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        config["classifier_dropout"] = _HEAD_DROPOUT
    if "problem_type" in source.head.arguments:
        config["problem_type"] = _PROBLEM_TYPES[source.model.problem_type]
    return config


def _tensors(source: Source) -> dict[str, np.ndarray]:
    has_pooler = _architecture(source) in _WITH_POOLER
    tensors = {}
    for name, weight in source.weights.items():
        if has_pooler or not name.startswith(POOLER):
            values = weight.numpy().T if name.endswith("/kernel") else weight.numpy()
            key = _their_name(name).removeprefix("" if source.head.weights else "bert.")
            tensors[key] = np.ascontiguousarray(values)
    return tensors


def _their_name(name: str) -> str:
    """The reverse of huggingface.original_name."""
    if head := re.fullmatch(r"(.*)output_(weight|bias)s?", name):
        return f"{_HEAD_MODULES[head[1]]}.{head[2]}"
    name = re.sub(r"/(kernel|gamma)$|(?<=_embeddings)$", "/weight", name)
    return name.replace("/beta", "/bias").replace("/layer_", "/layer/").replace("/", ".")


def check_in_transformers(source: Source, folder: str) -> float | None:
    """The largest difference from the model, or None if transformers or PyTorch is missing."""
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        return None
    inputs, expected = source.samples[0]
    with tempfile.TemporaryDirectory() as scratch:
        exchange = os.path.join(scratch, "arrays.npz")
        np.savez(exchange, allow_pickle=False, **inputs)
        # A process of its own, since the libraries of PyTorch and TensorFlow can clash.
        command = [sys.executable, "-P", transformers_outputs.__file__, folder, exchange]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise failed_check(f"transformers could not run it ({last_line})")
        with np.load(exchange) as actual:
            raw = {name: values for name, values in expected.items() if name != "probabilities"}
            return compare(raw, dict(actual))
