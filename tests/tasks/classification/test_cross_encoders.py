"""The script reads a cross-encoder's texts as a Predictor does."""

import json

import numpy as np
import pytest
from export_helpers import export, saved

import run_classifier
from run_inference import Predictor


def test_the_prompt_and_the_length_are_followed(tmp_path):
    saved(tmp_path / "source", "regression")
    model = export(tmp_path / "source", "huggingface", tmp_path / "model")
    (expected,) = Predictor(model).classify([("the a", "a the")])
    contents = {
        "modules.json": [{"type": "sentence_transformers.models.Transformer", "path": ""}],
        "sentence_bert_config.json": {"max_seq_length": 7},
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "prompts": {"query": "the "},
            "default_prompt_name": "query",
        },
    }
    for name, content in contents.items():
        (model / name).write_text(json.dumps(content))

    rows = [{"sentence1": "a", "sentence2": "a the " * 20}]
    run_classifier.fine_tune(model, tmp_path / "out", predict=rows)
    score = np.loadtxt(tmp_path / "out" / "test_results.tsv")
    assert score == pytest.approx(expected["score"], abs=1e-6)
