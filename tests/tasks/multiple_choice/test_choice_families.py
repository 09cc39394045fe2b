"""Each family's head for multiple choice, against what transformers wrote and computed."""

import json
import pathlib
import shutil
import tarfile

import numpy as np
import pytest
from export_helpers import edit_json, export
from helpers import MICRO, refusal, run, unpack_into
from safetensors.numpy import load_file
from training_helpers import results_of

import run_classifier
import run_inference
from bertlib.configs import families
from bertlib.export.source import Source
from bertlib.frameworks import tf
from bertlib.nn.mode import Mode

ARCHIVE = pathlib.Path(__file__).with_name("models.tar.xz")
with tarfile.open(ARCHIVE) as listing:
    NAMES = [name for name in listing.getnames() if "/" not in name]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("choice_families")
    unpack_into(root, ARCHIVE)
    for name in NAMES:
        vocab = (MICRO / "vocab.txt").read_text("utf-8")
        if name == "mpnet":
            vocab = vocab.replace("[PAD]", "<pad>").replace("[MASK]", "<mask>")
            vocab = vocab.replace("[CLS]", "<s>").replace("[SEP]", "</s>")
        (root / name / "vocab.txt").write_text(vocab, "utf-8")
        edit_json(root / name / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return root


def test_every_family_is_recorded(folders):
    configs = (json.loads((folders / name / "config.json").read_text()) for name in NAMES)
    assert {config["model_type"] for config in configs} == families.FAMILIES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_loss_equal_those_of_transformers(folders, name, capsys):
    model = run_classifier.BertMultipleChoice.from_pretrained(folders / name)
    assert "newly initialized" not in capsys.readouterr().err
    recorded = dict(np.load(folders / name / "recorded.npz"))
    mask = recorded["attention_mask"]  # [questions, choices, tokens]
    features = {"input_ids": recorded["input_ids"], "input_mask": mask}
    features["segment_ids"] = recorded.get("token_type_ids", 0 * mask)
    logits = model({key: values.reshape(6, -1) for key, values in features.items()})
    tolerance = 1e-4 * np.abs(recorded["logits"]).max()
    np.testing.assert_allclose(np.reshape(logits, (2, 3)), recorded["logits"], 0, tolerance)

    batch = {key: tf.transpose(values, [0, 2, 1]) for key, values in features.items()}
    batch["choice_lengths"] = tf.constant(mask.sum(axis=2), tf.int32)
    batch["targets"] = tf.one_hot(recorded["labels"], 3)
    loss = model.loss_sums(batch, Mode(unpadded=True))["examples"] / 2
    assert float(loss) == pytest.approx(float(recorded["loss"]), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_is_what_transformers_wrote(folders, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Source, "check_by_loading", lambda *_: 0.0)  # this test reads it closely
    both = folders / name, export(folders / name, "huggingface", tmp_path / "out")
    np.testing.assert_equal(*(load_file(folder / "model.safetensors") for folder in both))
    theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in both)
    assert ours["architectures"] == theirs["architectures"]


def test_the_classifier_follows_such_a_folder_without_a_flag(folders, tmp_path):
    rows = [("who sat", ["the door", "a pear", "zoe"]), ("old map", ["sun", "river"])]
    answers = run_inference.Predictor(folders / "bert", engine="tensorflow").choose(rows)
    lines = [{"question": text, "choices": choices, "label": "B"} for text, choices in rows]
    (tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = {"init_checkpoint": folders / "bert", "eval_file": tmp_path / "dev.jsonl"}
    run(run_classifier, output_dir=tmp_path / "out", do_eval=True, **flags)
    loss = -np.mean([np.log(answer["probabilities"][1]) for answer in answers])
    results = results_of(tmp_path / "out")
    assert results["eval_loss"] == pytest.approx(loss, abs=1e-5)
    assert results["chance_accuracy"] == pytest.approx((1 / 3 + 1 / 2) / 2)


def test_another_summary_of_electra_is_refused(folders, tmp_path, capsys):
    folder = shutil.copytree(folders / "electra", tmp_path / "model")
    edit_json(folder / "config.json", summary_type="mean")
    flags = {"init_checkpoint": folder, "text": "a ||| b ||| c"}
    assert "summary_type" in refusal(capsys, run_inference, **flags)
