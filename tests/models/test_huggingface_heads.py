"""The heads and lengths of Hugging Face folders give what transformers gives, or are refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from export_helpers import edit_json, export
from helpers import MICRO, refusal, run
from test_models_on_disk import error_of, hugging_face_folder

import modeling
import run_classifier
import run_inference
from bertlib.errors import UserError
from bertlib.models.finding import find_model


def with_head(folder, logits, architecture="BertForSequenceClassification", **config):
    """A classifier that gives these logits for any text."""
    path = hugging_face_folder(folder, architectures=[architecture], **config) / "model.safetensors"
    head = {
        "classifier.weight": np.zeros((len(logits), 24), np.float32),
        "classifier.bias": np.array(logits, np.float32),
    }
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | head, path)
    return folder


def test_one_logit_with_a_name_is_that_labels_probability(tmp_path):
    with_head(tmp_path, [-0.706], id2label={"0": "toxic"})
    (result,) = run_inference.Predictor(tmp_path).classify(["the door"])
    assert result["probabilities"] == {"toxic": pytest.approx(0.330, abs=1e-3)}
    assert result["labels"] == []


@pytest.mark.parametrize(
    "config",
    [
        {"id2label": {"0": "LABEL_0"}},
        {"id2label": {"0": "price"}, "problem_type": "regression"},
        {"id2label": {"0": "a", "1": "b"}, "num_labels": 1},
        {},
    ],
)
def test_any_other_single_output_is_a_score(tmp_path, config):
    model = run_classifier.BertClassifier.from_pretrained(with_head(tmp_path, [-0.7], **config))
    assert model.problem_type == "regression"
    assert model.scores(model({"input_ids": [[2, 3]]})).numpy() == pytest.approx(-0.7)


@pytest.mark.parametrize(
    "logits, config, cause",
    [
        ([1, 2, 3], {"problem_type": "regression", "num_labels": 3}, "regression with 3 outputs"),
        ([3, 2, 1], {"id2label": {"0": "a", "1": "b", "2": "a"}}, "'a' more than once"),
        ([1, 2, 3], {"id2label": {"0": "a", "1": "b"}}, "3 outputs, but 2 labels"),
        ([1], {"problem_type": "single_label_classification", "num_labels": 1}, "only one label"),
    ],
)
def test_a_head_that_cannot_be_followed_is_refused_or_replaced(
    tmp_path, capsys, logits, config, cause
):
    with_head(tmp_path, logits, **config)
    assert cause in refusal(capsys, run_inference, init_checkpoint=tmp_path, text="a")
    fresh = run_classifier.BertClassifier.from_pretrained(tmp_path, num_labels=len(logits))
    assert not fresh.head.output_bias.numpy().any()
    assert cause in capsys.readouterr().err


def test_the_encoder_under_a_refused_head_can_be_exported(tmp_path):
    source = with_head(tmp_path / "model", [1, 2, 3], problem_type="regression", num_labels=3)
    assert error_of(export(source, "checkpoint", tmp_path / "out", head="encoder")) < 1e-4


@pytest.mark.parametrize(
    "config", [{"problem_type": "ranking"}, {"num_labels": "3"}, {"bert_flags": [1]}]
)
def test_a_key_with_an_unknown_value_is_named(tmp_path, config):
    with pytest.raises(UserError, match=next(iter(config))):
        find_model(hugging_face_folder(tmp_path, **config))


@pytest.mark.parametrize(
    "architecture, config, stated, length",
    [
        ("BertForSequenceClassification", {}, 64, 64),
        ("BertForSequenceClassification", {}, 1e30, 64),
        ("BertForTokenClassification", {}, None, 64),
        ("BertForTokenClassification", {}, 20.0, 20),
        ("RobertaForSequenceClassification", {"model_type": "roberta"}, 64, 62),
        ("BertForMaskedLM", {}, 64, None),
    ],
)
def test_the_length_of_a_trained_head(tmp_path, architecture, config, stated, length):
    hugging_face_folder(tmp_path, architectures=[architecture], **config)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=stated)
    assert find_model(tmp_path).metadata.trained_with("max_seq_length") == length


def test_a_classifier_at_its_full_length_is_scored_at_that_length(tmp_path, capsys):
    folder = with_head(tmp_path / "model", [0, 1], max_position_embeddings=150)
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored["bert.embeddings.position_embeddings.weight"] = np.zeros((150, 24), np.float32)
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    edit_json(folder / "tokenizer_config.json", model_max_length=150)
    task = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "do_eval": True}
    run(run_classifier, init_checkpoint=folder, output_dir=tmp_path / "out", **task)
    assert "--max_seq_length=150" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, card, may_abstain",
    [
        ("model", "---\ndatasets:\n- rajpurkar/squad_v2\n---\n", True),
        ("model-squad2", "---\ndatasets: squad\n---\nBetter than squad_v2.", None),
        ("model-squad2", "No header.", True),
        ("model", "No header.", None),
        ("squad_2024", "", None),
        ("bert-squad2", "---\ndatasets: []\nlicense: mit\n---\n", True),
        ("model", "---\r\ndatasets:\r\n  - squad\r\ntags:\r\n- squad_v2\r\n---\r\n", None),
    ],
)
def test_a_model_for_squad_2_is_known_by_its_card_or_name(tmp_path, name, card, may_abstain):
    folder = hugging_face_folder(tmp_path / name, architectures=["BertForQuestionAnswering"])
    (folder / "README.md").write_text(card)
    assert find_model(folder).metadata.version_2_with_negative is may_abstain


def test_a_record_of_the_casing_alone_does_not_hide_the_labels(tmp_path):
    with_head(tmp_path, [0, 1], id2label={"0": "sad", "1": "glad"})
    edit_json(tmp_path / "bert_record.json", format_version=1, do_lower_case=False)
    metadata = find_model(tmp_path).metadata
    assert (metadata.labels, metadata.do_lower_case) == (["sad", "glad"], False)


def sharded(folder, *names):
    """The micro model, with its tensors dealt out over files of these names."""
    whole = hugging_face_folder(folder) / "model.safetensors"
    stored = safetensors.numpy.load_file(whole)
    whole.unlink()
    places = {key: names[index % len(names)] for index, key in enumerate(stored)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        own = {key: values for key, values in stored.items() if places[key] == name}
        safetensors.numpy.save_file(own, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_shards_are_those_that_the_index_names_within_the_folder(tmp_path):
    assert error_of(sharded(tmp_path / "a", "one.safetensors", "more/two.safetensors")) < 1e-4
    with pytest.raises(UserError, match="outside its folder"):
        modeling.BertModel.from_pretrained(sharded(tmp_path / "b", "../one.safetensors"))


def test_an_adapter_alone_is_named(tmp_path):
    shutil.move(
        hugging_face_folder(tmp_path) / "model.safetensors", tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(UserError, match="PEFT adapter"):
        find_model(tmp_path)
