"""--long_texts: which tokens are read, and that training and prediction agree on them."""

import random

import numpy as np
import pytest
from helpers import MICRO, run
from training_helpers import log_of, save_small_encoder

import export_model
import run_classifier
import tokenization
from bertlib.tasks.classification.long_texts import EncodedTexts
from run_inference import Predictor

TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")
WORDS = "door map gate coat coin engine basket pear river station storm harbour".split()  # noqa: SIM905


def rows_of(pair, *settings):
    texts = EncodedTexts([pair], TOKENIZER, *settings)
    rows = [
        TOKENIZER.convert_ids_to_tokens(ids)
        for ids in map(texts.sequences.__getitem__, range(len(texts.sequences)))
    ]
    return [row[1:-1] for row in rows], bool(texts.is_truncated[0])


def test_which_tokens_are_read():
    text = " ".join(WORDS), None
    assert rows_of(text, 10) == ([WORDS[:8]], True)
    assert rows_of(text, 10, "head_tail") == ([WORDS[:2] + WORDS[-6:]], True)
    assert rows_of(text, 6, "windows") == ([WORDS[n : n + 4] for n in (0, 3, 5, 8)], False)
    assert rows_of(text, 6, "windows", 2) == ([WORDS[:4], WORDS[-4:]], True)
    assert rows_of(text, 14, "windows") == rows_of(text, 14, "head_tail") == ([WORDS], False)
    beside = [["map", "[SEP]", *WORDS[n : n + 8]] for n in (0, 4)]
    assert rows_of(("map", text[0]), 12, "windows") == (beside, False)


def haystacks(count, seed):
    draw, rows = random.Random(seed), []
    for number in range(count):
        words = draw.choices(WORDS[:3], k=draw.randint(3, 40))
        words[-draw.randint(1, 3)] = "storm" if number % 2 else "map"
        rows.append({"text": " ".join(words), "label": "yes" if number % 2 else "no"})
    return rows


def test_one_window_decides_in_training_prediction_and_exports(tmp_path):
    out, dev = tmp_path / "out", haystacks(20, 1)
    settings = {
        "recipe": "bert",
        "long_texts": "windows",
        "max_seq_length": 8,
        "optimizer": "adamw",
    }
    settings |= {"learning_rate": 1e-2, "num_train_steps": 100, "train_batch_size": 16}
    start = save_small_encoder(tmp_path / "start")
    results = run_classifier.fine_tune(start, out, haystacks(96, 0), dev, dev, **settings)
    assert results["eval_accuracy"] == 1
    expected = np.loadtxt(out / "test_results.tsv")
    run(export_model, init_checkpoint=out, format="huggingface", output_dir=tmp_path / "hf")
    for model in out, tmp_path / "hf":
        answers = Predictor(model).classify([row["text"] for row in dev] + ["map " * 500])
        actual = [list(answer["probabilities"].values()) for answer in answers[:-1]]
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert [answer["truncated"] for answer in answers] == [False] * 20 + [True]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_pools_as_evaluation_does(tmp_path, monkeypatch, jit_compile):
    monkeypatch.setattr(run_classifier, "_HEAD_DROPOUT", 0.0)
    monkeypatch.setattr(run_classifier, "_HEAD_INITIALIZER_RANGE", 1.0)
    rows, start = haystacks(8, 0), save_small_encoder(tmp_path / "start")
    settings = {
        "recipe": "bert",
        "long_texts": "windows",
        "max_seq_length": 8,
        "learning_rate": 0.0,
    }
    settings |= {"num_train_steps": 1, "train_batch_size": 8, "jit_compile": jit_compile}
    results = run_classifier.fine_tune(start, tmp_path / "out", rows, rows, **settings)
    assert log_of(tmp_path / "out")[0]["loss"] == pytest.approx(results["eval_loss"], abs=1e-5)
