"""Checkpoints that forks of the original write, and configs that do not fit their weights."""

import json
import shutil

import numpy as np
import pytest
from helpers import MICRO, refusal
from training_helpers import tensors

import modeling
import run_classifier
import run_inference
from bertlib.models import weights

TRAINED = tensors(MICRO / "finetuned")  # by the original, with Adam's moments
IDS = {"input_ids": [[2, 120, 156, 3]]}


def saved(folder, values):
    for name in ("bert_config.json", "vocab.txt"):
        shutil.copy(MICRO / name, folder)
    weights.write_checkpoint(str(folder / "model.ckpt-6"), values)
    return folder


@pytest.mark.parametrize("prefix", ["module/", "tower_0/model/", "bert/"])
@pytest.mark.parametrize("head_too", [False, True])
def test_a_prefix_before_bert(tmp_path, prefix, head_too):
    renamed = {
        (prefix if head_too or "bert/" in name else "") + name: v for name, v in TRAINED.items()
    }
    model = run_classifier.BertClassifier.from_pretrained(saved(tmp_path, renamed))
    scoped = modeling.BertModel.from_pretrained(tmp_path, scope=f"{prefix}bert")
    for name, weight in (model.named_weights() | scoped.named_weights()).items():
        np.testing.assert_array_equal(weight.numpy(), (renamed | TRAINED)[name])


def test_two_prefixed_encoders_are_named(tmp_path):
    both = {f"{side}/{name}": v for side in ("left", "right") for name, v in TRAINED.items()}
    with pytest.raises(ValueError, match="left/bert.*right/bert"):
        modeling.BertModel.from_pretrained(saved(tmp_path, both))


@pytest.mark.parametrize(
    "changes",
    [
        {"output_weights": np.ones((2, 48), "f4")},
        {"output_weights": np.ones((24, 2), "f4")},
        {"output_bias": None},
        {"crf_loss/transitions": np.ones((2, 2), "f4")},
        {name: None for name in TRAINED if name.startswith("bert/pooler") and "adam" in name},
    ],
    ids=["wide", "transposed", "no bias", "crf", "reads tokens"],
)
def test_another_head_named_output_weights(tmp_path, changes):
    saved(tmp_path, {name: v for name, v in (TRAINED | changes).items() if v is not None})
    assert run_inference.Predictor(tmp_path).tasks == ["embed"]
    with pytest.raises(ValueError, match="has no classifier head"):
        run_classifier.BertClassifier.from_pretrained(tmp_path)
    fresh = run_classifier.BertClassifier.from_pretrained(tmp_path, num_labels=2)
    assert not np.array_equal(fresh.head.output_weights.numpy(), TRAINED["output_weights"])


def test_an_unknown_layer_is_named_and_refused_if_it_may_feed_the_head(tmp_path, capsys):
    run_inference.Predictor(saved(tmp_path, TRAINED | {"dense/kernel": np.ones((24, 3), "f4")}))
    assert "also has dense/kernel, which is not run" in capsys.readouterr().err
    saved(tmp_path, TRAINED | {"dense/kernel": np.ones((24, 24), "f4")})
    with pytest.raises(ValueError, match="also has dense/kernel.*Fine-tune"):
        run_inference.Predictor(tmp_path)
    run_classifier.BertClassifier.from_pretrained(tmp_path, num_labels=2)


@pytest.mark.parametrize(
    "key, size",
    [
        *(("num_hidden_layers", size) for size in (900, 1_000_000)),
        *(("vocab_size", size) for size in (20_000_000, 10**30)),
        *((key, 5_000_000) for key in ("max_position_embeddings", "type_vocab_size")),
        ("intermediate_size", 5_000_000),
        ("hidden_size", 24_000),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_built(
    tmp_path, capsys, monkeypatch, key, size
):
    path = saved(tmp_path, TRAINED) / "bert_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: size}))
    monkeypatch.setattr(modeling, "EmbeddingLookup", None)
    assert key in refusal(capsys, run_inference, init_checkpoint=tmp_path, text="a")


@pytest.mark.parametrize("labels", [{"sad": 0, "glad": 1}, ["sad", "glad"], {"0": "a", "2": "b"}])
def test_labels_without_their_numbers(tmp_path, capsys, labels):
    from released_runs import V1

    path = shutil.copytree(V1 / "huggingface", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"id2label": labels}))
    assert "id2label is" in refusal(capsys, run_inference, init_checkpoint=path.parent, text="a")
