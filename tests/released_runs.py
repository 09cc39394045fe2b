"""The commands that made a release's fixtures, run in its folder, and how their models are used."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from helpers import run

V1 = Path(__file__).parent / "releases" / "v1"
TEXTS = ["The cat sat on the mat.", "A dog ran to the [MASK]."]
IDS = {
    "input_ids": np.array([[2, 120, 156, 3, 137, 3], [2, 180, 3, 0, 0, 0]], np.int32),
    "input_mask": np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]], np.int32),
    "segment_ids": np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0]], np.int32),
    "target_ids": np.array([[2, 130, 131], [2, 140, 141]], np.int32),
}
SHARDS = {
    "input_file": "data/corpus.txt",
    "vocab_file": "data/vocab.txt",
    "output_file": "shards/train",
    "num_shards": 2,
    "num_workers": 1,
    "dupe_factor": 1,
    "max_seq_length": 32,
    "max_predictions_per_seq": 4,
}
_COMMON = {
    "vocab_file": "data/vocab.txt",
    "max_seq_length": 32,
    "train_batch_size": 4,
    "learning_rate": 0.01,
    "do_train": True,
    "do_eval": True,
}
_TUNING = _COMMON | {"init_checkpoint": "pretraining", "num_train_epochs": 1}
# For each output folder: its script, and its flags.
RUNS = {
    "pretraining": (
        "run_pretraining",
        _COMMON
        | {
            "bert_config_file": "data/bert_config.json",
            "input_file": "shards/train-*",
            "max_predictions_per_seq": 4,
            "num_train_steps": 4,
            "num_warmup_steps": 1,
            "max_eval_steps": 2,
        },
    ),
    "classifier": (
        "run_classifier",
        _TUNING
        | {
            "recipe": "bert",
            "train_file": "data/moods.csv",
            "eval_fraction": 0.25,
            "eval_steps": 100,
        },
    ),
    "tagger": (
        "run_tagger",
        _TUNING
        | {"recipe": "bert", "train_file": "data/tags.conll", "eval_file": "data/tags.conll"},
    ),
    "squad": (
        "run_squad",
        _TUNING
        | {
            "train_file": "data/squad.json",
            "eval_file": "data/squad.json",
            "version_2_with_negative": True,
            "max_query_length": 8,
            "doc_stride": 16,
        },
    ),
    "translation": (
        "run_translation",
        _COMMON
        | {f"{kind}_source_file": "data/source.txt" for kind in ("train", "eval")}
        | {f"{kind}_target_file": "data/target.txt" for kind in ("train", "eval")}
        | {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        | {"num_hidden_layers": 1, "num_decoder_layers": 1}
        | {"num_train_steps": 3, "num_warmup_steps": 2, "beam_size": 1},
    ),
}


def train(name, output_dir, **changes):
    script, flags = RUNS[name]
    run(importlib.import_module(script), **flags | {"output_dir": output_dir} | changes)


def use(folder, name):
    """What the model in a folder makes of the texts."""
    import run_inference
    import run_translation

    if name == "translation":
        return run_translation.Translator.from_pretrained(folder)(TEXTS)
    predictor = run_inference.Predictor(folder)
    contexts = [TEXTS[0]] if predictor.task == "answer" else []
    return getattr(predictor, predictor.task)(TEXTS, *contexts) + predictor.embed(TEXTS)


def assert_same_answers(actual, expected, place="answers"):
    """A dict may have gained keys. Numbers may differ by the rounding of another processor."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_answers(actual[key], value, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), place
        for index, value in enumerate(expected):
            assert_same_answers(actual[index], value, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-5), place
    else:
        assert actual == expected, place


def outputs(model):
    """A Keras model's outputs, as plain lists."""
    import keras

    return [values.numpy()[:, ..., :4].tolist() for values in keras.tree.flatten(model(IDS))]
