"""Writes a folder for transformers: config, safetensors and tokenizer."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

from bertlib import console
from bertlib.configs import families, model_config
from bertlib.configs.family import grouped
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION
from bertlib.export import transformers_outputs
from bertlib.export.source import Arrays, Source, compare, failed_check
from bertlib.models import huggingface
from bertlib.nn.pretrained import NEXT_SENTENCE, POOLER
from bertlib.tokenizer import vocabulary
from bertlib.tokenizer.interface import Tokenizer


def write(source: Source, folder: str) -> str:
    """Writes the folder, and gives the result of its check, in words."""
    import safetensors.numpy

    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(
            f"{source.stored.name} has no vocabulary for the tokenizer. Give --vocab_file."
        )
    # transformers would give a missing one an id that has no embedding.
    vocabulary.require_tokens(tokenizer.vocab, tokenizer.special, tokenizer.vocab_file)
    _require_representable(source)

    files.write_json(os.path.join(folder, huggingface.CONFIG_NAME), _config(source, tokenizer))
    tokenizer.stored.write(folder, tokenizer.do_lower_case, model_max_length=source.max_seq_length)
    if source.model.config.family is families.MODERNBERT:
        tokenizer.stored.complete_for_modernbert(folder, tokenizer.do_lower_case)
    source.copy_sentence_files(folder)
    with files.atomic_write(os.path.join(folder, huggingface.SAFETENSORS_FILES[0])) as file:
        file.write(safetensors.numpy.save(_tensors(source), {"format": "pt"}))

    difference = source.check_by_loading(folder)
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        return (
            f"Loaded again, it is within {difference:.1g} of the model. It was not run in "
            "transformers, which needs that package and PyTorch."
        )
    difference = _check_in_transformers(source, folder)
    return f"In transformers it is within {difference:.1g} of the model."


def _require_representable(source: Source) -> None:
    model = source.model
    if getattr(model, "crf", None):
        raise UserError("transformers has no tagger with a CRF. Choose another --format.")
    if source.head.hugging_face_class is None:
        raise UserError(f"transformers has no {source.head.name} head. Choose another --format.")
    own = vars(model.config)
    theirs = model.config.family.fixed_keys(own)
    if difference := model_config.differences(
        own, theirs, ("position_embedding_type", "is_decoder")
    ):
        raise UserError(
            f"transformers would not run {source.stored.name} as it is run here: its {difference}. "
            "Choose another --format."
        )
    if getattr(model, "problem_type", None) == CLASSIFICATION and model.num_labels == 1:
        raise UserError(
            f"{source.stored.name} is a classifier with one class, which transformers would take "
            "for a regression. Choose another --format."
        )
    if not source.head.weights and model.pooler and not source.has(POOLER):
        console.warn(f"{source.stored.name} has no pooler. Load it with add_pooling_layer=False.")


def _architecture(source: Source) -> str:
    lacks_part = NEXT_SENTENCE in source.head.optional_weights and not source.has(NEXT_SENTENCE)
    suffix = "ForMaskedLM" if lacks_part else source.head.hugging_face_class
    return f"{source.model.config.family.class_name}{suffix}"


def _config(source: Source, tokenizer: Tokenizer) -> dict[str, Any]:
    family = source.model.config.family
    special_id = tokenizer.special_id
    own = model_config.EXTRA_DEFAULTS | vars(source.model.config)
    own |= {key: float(own[key] or 0) for key in model_config.DROPOUT_RATES}
    config = {"architectures": [_architecture(source)], "pad_token_id": special_id("pad")}
    if family is not families.BERT:  # where the defaults are ids of another vocabulary
        config |= dict.fromkeys(("bos_token_id", "cls_token_id"), special_id("cls"))
        config |= dict.fromkeys(("eos_token_id", "sep_token_id"), special_id("sep"))
    config |= family.their_config(own)
    if "labels" in source.head.arguments:
        labels = source.model.labels or [f"LABEL_{n}" for n in range(source.model.num_labels)]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if family is families.BERT and source.head.name in ("classifier", "multiple_choice", "tagging"):
        config["classifier_dropout"] = source.model.transform.dropout_rate
    if "problem_type" in source.head.arguments:
        config["problem_type"] = huggingface.PROBLEM_TYPES[source.model.problem_type]
        if options := source.model.options():
            config[huggingface.OPTIONS_KEY] = options
    flags = source.stored.metadata.flags_of_use()
    if "version_2_with_negative" in source.head.arguments:
        flags["version_2_with_negative"] = source.model.version_2_with_negative
    if source.reads_pairs is not None:
        flags["reads_pairs"] = source.reads_pairs
    if flags:
        config[huggingface.FLAGS_KEY] = flags
    return config


def _has_pooler(source: Source) -> bool:
    """In transformers, a model with a head has the pooler only if that head reads it."""
    if source.head.name in ("classifier", "multiple_choice"):
        return not source.model.config.family.heads[source.head.name].activation
    return not source.head.weights or _architecture(source) == "BertForPreTraining"


def _tensors(source: Source) -> dict[str, np.ndarray]:
    config = source.model.config
    head = source.head.name if source.head.weights else None
    has_pooler = _has_pooler(source)
    names = {
        ours: name
        for ours, name in config.family.their_names(head, config.num_hidden_layers).items()
        if ours in source.weights and (has_pooler or not ours.startswith(POOLER))
    }

    def theirs(name: str) -> np.ndarray:
        values = source.weights[name].numpy()
        return values.T if name.endswith("/kernel") else values

    return {
        name: np.ascontiguousarray(np.concatenate(list(map(theirs, parts))))
        for name, parts in grouped(names).items()
    }


def _check_in_transformers(source: Source, folder: str) -> float:
    """The largest difference from the model. Refuses a large one."""
    inputs = dict(source.samples[0][0])
    is_token = inputs["input_mask"] > 0
    # Where positions follow the padding's id, that id gets no position wherever it is.
    if first := source.model.config.first_position():
        inputs["input_ids"] = np.where(inputs["input_ids"] == first - 1, first, inputs["input_ids"])

    def at_tokens(outputs: Arrays) -> Arrays:
        return {
            name: outputs[name][is_token] if "L" in axes else outputs[name]
            for name, axes in source.head.outputs.items()
            if name in outputs and name != "probabilities"
        }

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
            return compare(at_tokens(source.run(inputs)), at_tokens(actual))
