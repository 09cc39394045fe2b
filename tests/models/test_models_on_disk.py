"""Finding, reading and writing models."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from export_helpers import add_sentence_settings, edit_json, export
from helpers import EXPECTED, MICRO, ROOT, hub_file, run
from safetensors.numpy import save_file
from training_helpers import results_of, tensors

import modeling
import run_classifier
import run_inference
import tokenization
from bertlib.models.finding import find_model

REFERENCE = dict(np.load(EXPECTED / "pretraining.npz"))
INPUTS = {name: REFERENCE[name] for name in ("input_ids", "input_mask", "segment_ids")}


def pooled(name):
    return modeling.BertModel.from_pretrained(name)(INPUTS)["pooled_output"].numpy()


def error_of(name):
    return np.abs(pooled(name) - REFERENCE["pooled_output"]).max()


def hugging_face_folder(folder, prefix="bert.", norm=("weight", "bias"), drop="^$", **config):
    """The micro model, as transformers would store it."""
    stored = {}
    for name, values in tensors(MICRO / "bert_model.ckpt").items():
        if name.startswith("bert/") and not re.search(drop, name):
            key = prefix + name.removeprefix("bert/").replace("layer_", "layer/").replace("/", ".")
            key = key.replace("gamma", norm[0]).replace("beta", norm[1]).replace("kernel", "weight")
            key += ".weight" if name.endswith("_embeddings") else ""
            stored[key] = np.ascontiguousarray(values.T if name.endswith("kernel") else values)
    folder.mkdir(exist_ok=True)
    dtype = config.pop("dtype", np.float32)
    save_file({k: v.astype(dtype) for k, v in stored.items()}, folder / "model.safetensors")
    micro = json.loads((MICRO / "bert_config.json").read_text())
    config = micro | {"model_type": "bert", "hidden_act": "gelu_new"} | config
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(MICRO / "vocab.txt", folder)
    return folder


@pytest.mark.parametrize(
    "name", ["", "bert_model.ckpt", "bert_model.ckpt.index", "bert_model.ckpt.data-00000-of-00001"]
)
def test_a_checkpoint_goes_by_its_folder_prefix_or_files(name):
    assert error_of(MICRO / name) < 1e-4


def test_a_path_is_not_a_glob(tmp_path):
    assert error_of(shutil.copytree(MICRO, tmp_path / "run [1] é")) < 1e-4


@pytest.mark.parametrize("prefix, norm", [("bert.", ("gamma", "beta")), ("", ("weight", "bias"))])
def test_hugging_face_spellings(tmp_path, prefix, norm):
    assert error_of(hugging_face_folder(tmp_path, prefix, norm)) < 1e-4


def test_bfloat16_weights(tmp_path):
    assert 0 < error_of(hugging_face_folder(tmp_path, dtype=ml_dtypes.bfloat16)) < 0.1


@pytest.mark.parametrize("change", [{"hidden_act": "gelu"}, {"layer_norm_eps": 1e-2}])
def test_exact_gelu_and_epsilon_count_and_survive_saving(tmp_path, change):
    folder = hugging_face_folder(tmp_path / "hf", **change)
    assert error_of(folder) > 1e-4
    modeling.BertModel.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(pooled(tmp_path / "saved"), pooled(folder))
    assert json.loads((tmp_path / "saved" / "bert_config.json").read_text())["hidden_act"] == "gelu"


def test_a_missing_pooler_is_new_but_a_missing_layer_is_an_error(tmp_path, capsys):
    modeling.BertModel.from_pretrained(hugging_face_folder(tmp_path, drop="pooler"))
    assert "bert/pooler: newly initialized" in capsys.readouterr().err
    with pytest.raises(ValueError, match="lacks bert/encoder/layer_1/output/dense/bias"):
        pooled(hugging_face_folder(tmp_path, drop="layer_1/output/dense/bias"))


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "xlnet"}, "xlnet"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "silu"}, "silu"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_hidden_layers": 2}, "layer_2"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused(tmp_path, change, named):
    with pytest.raises(ValueError, match=named):
        pooled(hugging_face_folder(tmp_path, **change))


def test_nothing_is_unpickled(tmp_path):
    (hugging_face_folder(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled"):
        pooled(tmp_path)


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("damage", [lambda data: data[:900], lambda data: data[::-1]])
def test_a_damaged_checkpoint_is_named(tmp_path, suffix, damage):
    path = shutil.copytree(MICRO, tmp_path / "m") / f"bert_model.ckpt.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="bert_model.ckpt is damaged"):
        pooled(tmp_path / "m")


def test_casing_comes_from_the_record_the_name_or_the_vocabulary(tmp_path, capsys):
    from_pretrained = tokenization.FullTokenizer.from_pretrained
    assert from_pretrained(MICRO).do_lower_case
    assert "No casing is recorded" in capsys.readouterr().err
    assert not from_pretrained(
        shutil.copytree(MICRO, tmp_path / "cased_L-3_H-24_A-3")
    ).do_lower_case
    folder = hugging_face_folder(tmp_path / "hf")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert not from_pretrained(folder).do_lower_case
    with pytest.raises(ValueError, match="contradicts"):
        from_pretrained(folder, do_lower_case=True)


def test_a_vocabulary_inside_tokenizer_json(tmp_path):
    vocab = tokenization.load_vocab(MICRO / "vocab.txt")
    pipeline = {
        "normalizer": {"type": "BertNormalizer", "lowercase": False},
        "model": {"type": "WordPiece", "vocab": vocab},
    }
    (hugging_face_folder(tmp_path) / "vocab.txt").unlink()
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    tokenizer = tokenization.FullTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.vocab, tokenizer.do_lower_case) == (vocab, False)


def test_save_pretrained_keeps_labels_and_never_overwrites_unasked(tmp_path):
    model = run_classifier.BertClassifier.from_pretrained(MICRO, labels=["a", "b", "c"])
    model.save_pretrained(tmp_path)
    loaded = run_classifier.BertClassifier.from_pretrained(tmp_path)
    assert loaded.labels == ("a", "b", "c")
    assert type(loaded).from_pretrained(tmp_path, num_labels=3).labels == loaded.labels
    np.testing.assert_array_equal(loaded(INPUTS), model(INPUTS))
    assert (tmp_path / "vocab.txt").read_bytes() == (MICRO / "vocab.txt").read_bytes()
    with pytest.raises(ValueError, match="already holds"):
        model.save_pretrained(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (shutil.copytree(MICRO, tmp_path / "m") / "bert_record.json").write_text(
        '{"format_version": 9}'
    )
    with pytest.raises(ValueError, match="newer release"):
        pooled(tmp_path / "m")


def test_an_output_folder_of_format_1_evaluates(tmp_path):
    fixture = ROOT / "tests" / "releases" / "v1" / "mrpc"
    folder = shutil.copytree(fixture, tmp_path / "out")
    run(run_classifier, output_dir=folder, data_dir=MICRO / "MRPC", do_eval=True)
    assert results_of(folder) == pytest.approx(results_of(fixture), abs=1e-4)


def test_a_hub_name_needs_nothing_else():
    name = "google/bert_uncased_L-2_H-128_A-2"
    hub_file(name, "model.safetensors")
    tokenizer = tokenization.FullTokenizer.from_pretrained(name)
    ids = [101, *tokenizer.encode_batch(["Hello, world!"])[0], 102]
    assert ids == [101, 7592, 1010, 2088, 999, 102]
    output = modeling.BertModel.from_pretrained(name)({"input_ids": np.array([ids])})
    pinned = [-1.79913, -0.13728, -0.20394, -1.10462]  # from transformers
    assert output["sequence_output"][0, 1, :4].numpy() == pytest.approx(pinned, abs=1e-4)


def test_gelu_in_a_bert_config_stays_the_approximation_whatever_else_it_holds(tmp_path):
    path = shutil.copytree(MICRO, tmp_path / "m") / "bert_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "bert"}))
    assert error_of(tmp_path / "m") < 1e-4


def test_save_pretrained_keeps_the_length_and_the_sentence_settings(tmp_path):
    source = add_sentence_settings(hugging_face_folder(tmp_path / "hf"))
    edit_json(source / "tokenizer_config.json", model_max_length=20)
    modeling.BertModel.from_pretrained(source).save_pretrained(tmp_path / "saved")
    assert find_model(tmp_path / "saved").metadata.trained_with("max_seq_length") == 20
    texts = ["the baker repaired the door " * 3]
    (result,) = run_inference.Predictor(tmp_path / "saved").embed(texts)
    assert result["truncated"] and np.linalg.norm(result["embedding"]) == pytest.approx(1)
    assert [result] == run_inference.Predictor(source).embed(texts)

    modeling.BertModel.from_pretrained(MICRO).save_pretrained(tmp_path / "saved", overwrite=True)
    assert find_model(tmp_path / "saved").sentence_files() == []


def test_the_units_in_a_folder_of_format_2_are_applied_once(tmp_path):
    raw = run_classifier.BertClassifier.from_pretrained(MICRO, problem_type="regression")
    raw.save_pretrained(tmp_path / "run")
    assert json.loads((tmp_path / "run/bert_record.json").read_text())["format_version"] == 2
    shutil.copy(ROOT / "tests/models/files/record_2.json", tmp_path / "run/bert_record.json")
    model = run_classifier.BertClassifier.from_pretrained(tmp_path / "run")
    model.save_pretrained(tmp_path / "saved")
    export(tmp_path / "run", "checkpoint", tmp_path / "exported")
    for name in ("run", "saved", "exported"):
        scores = run_classifier.BertClassifier.from_pretrained(tmp_path / name)(INPUTS)
        np.testing.assert_allclose(scores, 50 + 20 * raw(INPUTS), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("keys", [{"score_scale": 0}, {"flags": {"max_seq_length": "128"}}])
def test_a_record_with_an_unsound_value_is_refused(tmp_path, keys):
    folder = shutil.copytree(MICRO, tmp_path / "m")
    edit_json(folder / "bert_record.json", format_version=2, **keys)
    with pytest.raises(ValueError, match="score_scale is 0|max_seq_length is '128'"):
        find_model(folder)


def test_the_digest_follows_the_files_and_not_their_place(tmp_path):
    folder = add_sentence_settings(hugging_face_folder(tmp_path / "hf"))
    edit_json(folder / "tokenizer_config.json", do_lower_case=True)
    digests = [find_model(folder).digest()]
    folder = folder.rename(tmp_path / "moved")
    (folder / "notes.txt").write_text("Not read.")
    assert find_model(folder).digest() == digests[0]
    read = [*folder.rglob("*.json"), folder / "vocab.txt"]
    for path in read:
        path.write_text(path.read_text() + " ")
        digests.append(find_model(folder).digest())
    assert len(set(digests)) == 1 + len(read) == 8


def test_the_originals_flags_give_the_originals_tokens_beside_a_converted_tokenizer(tmp_path):
    folder = shutil.copytree(MICRO, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", do_lower_case=True)

    def tokens(**flags):
        return run_inference.Predictor(folder, **flags).tokenizer.tokenize("[SEP]")

    assert tokens() == ["[SEP]"]
    assert tokens(vocab_file=folder / "vocab.txt") == ["[", "s", "##e", "##p", "]"]
