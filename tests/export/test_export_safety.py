"""An export refuses what it cannot represent, and destroys nothing but an earlier export."""

import errno
import json
import os
import shutil
import sys

import numpy as np
import pytest
from export_helpers import add_sentence_settings, export, saved
from helpers import MICRO, refusal, run
from training_helpers import tensors

import export_model
import run_classifier
from bertlib.export.source import Source
from bertlib.frameworks import tf
from bertlib.models import huggingface, weights

TOKENS = (MICRO / "vocab.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    saved(folder, "classification")
    return folder


@pytest.fixture
def refused(capsys, model, tmp_path):
    """Gives an export's refusal, once it is known to have changed nothing on disk."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def message(**flags):
        before = contents()
        usual = {"init_checkpoint": model, "format": "checkpoint", "output_dir": tmp_path / "out"}
        text = refusal(capsys, export_model, **usual | flags)
        assert contents() == before
        return text

    return message


def altered(source, folder, without=(), **additions):
    shutil.copytree(source, folder)
    prefix = folder / "bert_model.ckpt"
    kept = {name: value for name, value in tensors(prefix).items() if not name.startswith(without)}
    weights.write_checkpoint(str(prefix), kept | additions)
    return folder


def test_an_export_is_replaced_only_when_asked(model, tmp_path, refused):
    (tmp_path / "out").mkdir()
    folder = export(model, "huggingface", tmp_path / "out")
    assert "give --overwrite" in refused()
    (tmp_path / "link").symlink_to(folder)
    export(model, "checkpoint", tmp_path / "link", overwrite=True)
    assert (folder / "bert_model.ckpt.index").exists()
    assert not (folder / "model.safetensors").exists()
    assert sorted(os.listdir(tmp_path)) == ["link", "out"]


def test_other_files_are_never_replaced(model, tmp_path, refused, monkeypatch):
    folder = export(model, "checkpoint", tmp_path / "out")
    (folder / "notes").mkdir()
    (folder / "notes" / "mine.txt").write_text("keep")
    assert "notes/mine.txt, which no export wrote" in refused(overwrite=True)
    assert "is a file" in refused(output_dir=folder / "vocab.txt", overwrite=True)
    (folder / "notes" / "export.json").write_text("[]")
    assert "no export wrote" in refused(output_dir=folder / "notes", overwrite=True)
    monkeypatch.chdir(folder)
    assert "working folder" in refused(output_dir=".", overwrite=True)


def test_the_source_is_never_replaced(model, tmp_path, refused):
    folder = export(model, "checkpoint", tmp_path / "out")
    (tmp_path / "link").symlink_to(folder)
    for flags in ({"init_checkpoint": tmp_path / "link"}, {"vocab_file": folder / "vocab.txt"}):
        assert "which the export is made from" in refused(overwrite=True, **flags)
    links = tmp_path / "links"
    shutil.copytree(model, links)
    for path in folder.glob("bert_model.ckpt.*"):
        (links / path.name).unlink()
        (links / path.name).symlink_to(path)
    assert "which the export is made from" in refused(init_checkpoint=links, overwrite=True)
    assert export(folder, "huggingface", folder / "inside").is_dir()


def test_a_failed_check_leaves_the_earlier_export(model, tmp_path, refused, monkeypatch):
    export(model, "checkpoint", tmp_path / "out")
    translate = huggingface.translate_config
    monkeypatch.setattr(
        huggingface, "translate_config", lambda *given: translate(*given) | {"hidden_act": "relu"}
    )
    assert "logits differs from the model's" in refused(format="huggingface", overwrite=True)


def test_a_failed_rename_leaves_the_earlier_export(model, tmp_path, refused, monkeypatch):
    export(model, "huggingface", tmp_path / "out")
    rename = os.rename

    def fail_for_the_new(source, target):
        if os.path.exists(os.path.join(source, "bert_config.json")):
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "rename", fail_for_the_new)
    assert "No space left" in refused(overwrite=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"format": None}, "Give --format"),
        ({"int8": True}, "has no int8"),
        ({"head": "squad"}, "one of classifier, encoder"),
        ({"max_seq_length": 65}, "max_position_embeddings"),
        ({"do_lower_case": False}, "contradicts"),
    ],
)
def test_bad_flags(refused, flags, cause):
    assert cause in refused(**flags)


def test_a_path_that_tensorflow_cannot_load_from(tmp_path, refused):
    assert "Choose another path" in refused(format="saved_model", output_dir=tmp_path / "run[1]")


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in refused(format="onnx")


def test_unsound_weights(model, tmp_path, refused):
    no_pooler = altered(model, tmp_path / "no_pooler", without="bert/pooler")
    assert "lacks bert/pooler/dense/kernel" in refused(init_checkpoint=no_pooler)
    diverged = altered(model, tmp_path / "diverged", output_bias=np.full(11, np.nan, np.float32))
    assert "output_bias holds NaN" in refused(init_checkpoint=diverged)
    unknown = altered(model, tmp_path / "unknown", **{"decoder/dense/kernel": np.ones(2)})
    assert "decoder/dense" in refused(init_checkpoint=unknown)
    assert export(unknown, "checkpoint", tmp_path / "encoder", head="encoder").is_dir()


def test_a_missing_pooler_is_left_out_and_not_made_up(tmp_path):
    saved(tmp_path / "model", "pretraining")
    source = altered(tmp_path / "model", tmp_path / "masked_lm", without="bert/pooler")
    folder = export(source, "huggingface", tmp_path / "hf")
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertForMaskedLM"]
    names = tensors(export(folder, "checkpoint", tmp_path / "back") / "bert_model.ckpt")
    assert not any("pooler" in name or "seq_relationship" in name for name in names)


def test_what_transformers_cannot_represent(model, tmp_path, refused):
    config = json.loads((model / "bert_config.json").read_text())
    run_classifier.BertClassifier(config, 1).save_pretrained(tmp_path / "one")
    flags = {"format": "huggingface", "init_checkpoint": tmp_path / "one"}
    assert "Give --vocab_file" in refused(**flags)
    assert "one class" in refused(**flags, vocab_file=MICRO / "vocab.txt")
    (tmp_path / "few.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n")
    assert "lacks [MASK]" in refused(**flags, vocab_file=tmp_path / "few.txt")


def test_a_saved_model_that_cannot_read_texts_leaves_the_windows_to_its_caller(tmp_path, capsys):
    saved(tmp_path / "model", "regression", {"long_texts": "windows"})
    flags = {"init_checkpoint": tmp_path / "model", "output_dir": tmp_path / "out"}
    (tmp_path / "model/added_tokens.json").write_text(json.dumps({"the": TOKENS.index("the")}))
    run(export_model, format="saved_model", **flags)
    assert "--long_texts=windows" in (said := capsys.readouterr().err) and "--format=onnx" in said
    assert list(tf.saved_model.load(tmp_path / "out").signatures) == ["serving_default"]


def test_sentence_steps_that_cannot_be_followed_are_dropped_only_when_asked(tmp_path, refused):
    saved(tmp_path / "model", "encoder")
    source = add_sentence_settings(tmp_path / "model", ("Transformer", "Pooling", "LSTM"))
    message = refused(init_checkpoint=source)
    assert "LSTM" in message and "--head=encoder" in message and "--pooling" not in message
    folder = export(source, "checkpoint", tmp_path / "out", head="encoder")
    assert not (folder / "modules.json").exists()


def test_the_check_runs_without_tf32(model, tmp_path, monkeypatch):
    has_tf32, run, seen = tf.config.experimental.tensor_float_32_execution_enabled, Source.run, []
    monkeypatch.setattr(Source, "run", lambda *a: seen.append(has_tf32()) or run(*a))
    export(model, "checkpoint", tmp_path / "out")
    assert set(seen) == {False} and has_tf32()
