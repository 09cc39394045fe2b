"""The CRF against an enumeration of all taggings, and the tagger's other losses."""

import itertools

import numpy as np
import pytest
from helpers import refusal, run
from scipy import special
from training_helpers import assert_same_tensors, log_of, save_small_encoder, tensors

import export_model
import run_tagger
from bertlib.evaluation.entities import Scheme
from bertlib.tasks.tagging.word_windows import Chain
from run_inference import Predictor
from run_tagger import Crf

BIO, BIOES = ["O", "B-a", "I-a", "B-b", "I-b"], ["O", "B-a", "I-a", "E-a", "S-a"]
SENTENCES = [
    "the O\nwooden I-thing\nboat I-thing",
    "baker B-who\ndoor B-thing\nthe O",
    "boat B-thing",
]


def is_valid(tags, has_ends):
    """Whether the tags are the very ones that their entities would be given."""
    written = ["O"] * len(tags)
    for kind, start, end in Scheme(BIO + BIOES).entities(tags):
        written[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
        if has_ends:
            written[end - 1] = f"{'E' if end - start > 1 else 'S'}-{kind}"
    return written == tags


@pytest.mark.parametrize("labels", [BIO, BIOES])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_it_equals_an_enumeration(labels, length):
    random, crf = np.random.RandomState(length), Crf(5)
    crf.table.assign(random.randn(5, 5).astype(np.float32) / 10)
    transitions, logits = crf.transitions().numpy(), 2 * random.randn(length, 5).astype(np.float32)
    paths = np.array(list(itertools.product(range(5), repeat=length)))
    scores = logits[range(length), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)

    label_ids = np.full((len(paths), 2 * length + 1), -1)  # with pieces between the words
    spaced = np.full((len(paths), 2 * length + 1, 5), 9, np.float32)
    label_ids[:, 1::2], spaced[:, 1::2] = paths, logits
    expected = -special.log_softmax(scores)
    np.testing.assert_allclose(crf.losses(label_ids, spaced), expected, atol=1e-4)
    chain = Chain(transitions, labels)
    assert chain.loss(logits, paths[3]) == pytest.approx(expected[3], abs=1e-4)

    valid = [is_valid([labels[tag] for tag in path], labels is BIOES) for path in paths]
    tags, probabilities = chain.best(logits)
    assert tags.tolist() == paths[valid][scores[valid].argmax()].tolist()
    np.testing.assert_allclose(
        probabilities, special.softmax(scores[valid]) @ (paths[valid] == tags), 1e-4
    )


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.conll").write_text("\n\n".join(SENTENCES) + "\n")
    return save_small_encoder(tmp_path / "start"), tmp_path / "out", *[tmp_path / "a.conll"] * 2


def test_a_tagger_with_a_crf_learns_and_is_served(data, tmp_path, capsys):
    settings = {
        "recipe": "bert",
        "train_batch_size": 3,
        "num_train_steps": 40,
        "optimizer": "adamw",
    }
    results = run_tagger.fine_tune(*data, crf=True, learning_rate=1e-2, **settings)
    assert results["eval_f1"] == 1 and tensors(data[1])["cls/tagger/transitions"].any()
    assert (
        run_tagger.fine_tune(data[1], tmp_path / "again", eval=data[2])["eval_loss"]
        == results["eval_loss"]
    )
    run(export_model, init_checkpoint=data[1], format="onnx", output_dir=tmp_path / "onnx")
    found = [
        Predictor(m).tag("the wooden boat")[0]["entities"] for m in (data[1], tmp_path / "onnx")
    ]
    assert [[entity["text"] for entity in own] for own in found] == [["wooden boat"]] * 2
    assert found[0][0]["probability"] == pytest.approx(found[1][0]["probability"], abs=1e-5)
    flags = {"init_checkpoint": data[1], "format": "huggingface", "output_dir": tmp_path / "hf"}
    assert "no tagger with a CRF" in refusal(capsys, export_model, **flags)


def test_xla_trains_the_same_crf(data, tmp_path, monkeypatch):
    """There the rows are padded, and the CRF runs over the padding too."""
    monkeypatch.setattr(run_tagger, "_HEAD_DROPOUT", 0.0)
    start, _, train, _ = data
    settings = {
        "recipe": "bert",
        "crf": True,
        "train_batch_size": 3,
        "num_train_steps": 2,
        "learning_rate": 1e-3,
    }
    for name, jit_compile in ("plain", False), ("xla", True):
        run_tagger.fine_tune(start, tmp_path / name, train, jit_compile=jit_compile, **settings)
    assert tensors(tmp_path / "xla")["cls/tagger/transitions"].any()
    assert_same_tensors(tmp_path / "plain", tmp_path / "xla", 1e-5)


def test_weighted_and_smoothed_tags(data, monkeypatch):
    logits = np.log([0.4, 0.3, 0.2, 0.1], dtype=np.float32)  # O, B-thing, B-who, I-thing
    plain = run_tagger.BertTagger.logits
    monkeypatch.setattr(run_tagger.BertTagger, "logits", lambda *given: 0 * plain(*given) + logits)
    settings = {
        "recipe": "bert",
        "class_weights": "balanced",
        "label_smoothing": 0.2,
        "num_train_steps": 1,
    }
    run_tagger.fine_tune(*data[:3], train_batch_size=3, **settings)
    assert log_of(data[1])[0]["loss"] == pytest.approx(-logits.mean())  # each tag counts alike
