"""Each format gives what its source model gives."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from export_helpers import (
    IDS,
    KINDS,
    add_sentence_settings,
    assert_close,
    edit_json,
    export,
    raw_outputs,
    saved,
)
from helpers import EXPECTED, MICRO, REFERENCE, ROOT
from training_helpers import tensors

import run_classifier
import run_inference
import tokenization
from bertlib.frameworks import tf
from bertlib.models.finding import find_model
from bertlib.tasks.search.ranking import Reranker
from bertlib.tasks.tagging.word_windows import Chain
from bertlib.tokenizer.sequences import Sequences

# Loads as Python users do, and then as TensorFlow Serving does: a graph, fed by tensor names.
SERVE = """
import json, sys
import tensorflow as tf

folder, (first, second, ids) = sys.argv[1], json.load(sys.stdin)
signatures = tf.saved_model.load(folder).signatures
results = {
    "ids": signatures["serving_default"](**{name: tf.constant(ids[name]) for name in ids}),
    "text": signatures["text"](text=tf.constant(first)),
    "text_pair": signatures["text_pair"](text_a=tf.constant(first), text_b=tf.constant(second)),
}
results = {name: outputs["probabilities"].numpy() for name, outputs in results.items()}
with tf.compat.v1.Session(graph=tf.Graph()) as server:
    text = tf.compat.v1.saved_model.load(server, ["serve"], folder).signature_def["text"]
    results["graph"] = server.run(
        text.outputs["probabilities"].name, {text.inputs["text"].name: first}
    )
assert not {"bertlib", "modeling", "tokenization", "tensorflow_text"} & sys.modules.keys()
print(json.dumps({name: values.tolist() for name, values in results.items()}))
"""


def read_json(path):
    return json.loads(path.read_text())


def encoded(pairs, length):
    sequences = Sequences.from_texts(pairs, tokenization.FullTokenizer(MICRO / "vocab.txt"), length)
    batch = sequences.batch(np.arange(len(pairs)))
    return {name: values[:, : sequences.lengths.max()] for name, values in batch.items()}


def test_saved_model_serves_strings_without_this_project(tmp_path):
    folder = export(MICRO, "saved_model", tmp_path / "1", max_seq_length=21)
    lines = (REFERENCE / "tokenization.jsonl").read_bytes().splitlines()
    first = [json.loads(line)["text"] for line in lines]
    second = first[5:] + first[:5]
    request = json.dumps([first, second, {name: ids.tolist() for name, ids in IDS.items()}])
    process = subprocess.run(
        [sys.executable, "-I", "-c", SERVE, folder],
        input=request,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    single = encoded([(text, None) for text in first], 21)
    paired = encoded(list(zip(first, second, strict=True)), 21)
    inputs = {"ids": IDS, "text": single, "graph": single, "text_pair": paired}
    expected = {name: tf.nn.softmax(model(batch)) for name, batch in inputs.items()}
    assert_close(json.loads(process.stdout), expected)

    stored = tf.train.list_variables(str(folder / "variables" / "variables"))
    assert sum(math.prod(shape) for _, shape in stored if shape) == model.count_params()
    assert (folder / "saved_model.pb").stat().st_size < 1_000_000
    assert str(ROOT).encode() not in (folder / "saved_model.pb").read_bytes()


def test_saved_model_of_a_token_head_also_gives_the_tokens(tmp_path):
    model = saved(tmp_path / "model", "squad")
    loaded = tf.saved_model.load(export(tmp_path / "model", "saved_model", tmp_path / "1"))
    assert set(loaded.signatures) == {"serving_default", "text_pair"}
    pairs = [("Who?", "The baker repaired the door."), ("What was it?", "A door")]
    first, second = map(tf.constant, zip(*pairs, strict=True))
    inputs = encoded(pairs, 64)
    actual = loaded.signatures["text_pair"](text_a=first, text_b=second)
    assert_close(actual, raw_outputs(model, inputs) | inputs)


@pytest.mark.parametrize("kind", ["multi_label", "tagging"])
def test_saved_model_without_a_vocabulary_takes_ids(tmp_path, capsys, kind):
    model = saved(tmp_path / "model", kind)
    (tmp_path / "model" / "vocab.txt").unlink()
    loaded = tf.saved_model.load(export(tmp_path / "model", "saved_model", tmp_path / "1"))
    assert "give --vocab_file" in capsys.readouterr().err
    assert read_json(tmp_path / "1" / "export.json")["do_lower_case"] is True
    assert set(loaded.signatures) == {"serving_default"}
    expected = raw_outputs(model)
    squash = tf.sigmoid if kind == "multi_label" else tf.nn.softmax
    expected["probabilities"] = squash(expected["logits"])
    actual = loaded.signatures["serving_default"](**{k: tf.constant(v) for k, v in IDS.items()})
    assert actual.keys() == expected.keys()
    assert_close(actual, expected)


def test_onnx_takes_any_batch_and_length(tmp_path):
    """The other heads are exported by the tests of the engines."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = saved(tmp_path / "model", "pretraining")
    folder = export(tmp_path / "model", "onnx", tmp_path / "onnx")
    runtime = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [value.shape for value in runtime.get_inputs()] == [["batch", "length"]] * 3
    names = [value.name for value in runtime.get_outputs()]
    for inputs in (IDS, encoded([("door " * 70, "the baker")], 64)):
        actual = dict(zip(names, runtime.run(names, inputs), strict=True))
        assert_close(actual, raw_outputs(model, inputs))
    assert (folder / "vocab.txt").read_bytes() == (MICRO / "vocab.txt").read_bytes()
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()


def served(folder, signature, **texts):
    loaded = tf.saved_model.load(folder)
    outputs = loaded.signatures[signature](**{name: tf.constant(texts[name]) for name in texts})
    return {name: values.numpy() for name, values in outputs.items()}


def random_text(rng, count):
    return " ".join(rng.choice(["the", "baker", "door", "river", "old", "repaired", "."], count))


@pytest.mark.parametrize(
    "kind, options",
    [
        ("classification", {"long_texts": "windows", "max_windows": 5}),
        ("multi_label", {"long_texts": "head_tail", "thresholds": [0.3, 0.6]}),
    ],
)
def test_saved_model_reads_long_texts_as_in_training(tmp_path, kind, options):
    saved(tmp_path / "model", kind, options)
    if kind == "multi_label":  # which is also a cross-encoder with a prompt
        prompts = {"prompts": {"query": "old "}, "default_prompt_name": "query"}
        add_sentence_settings(
            tmp_path / "model", ["Transformer"], model_type="CrossEncoder", **prompts
        )
    folder = export(tmp_path / "model", "saved_model", tmp_path / "1", max_seq_length=16)
    rng = np.random.RandomState(0)
    sizes = [
        (0, 0),
        (3, 0),
        (15, 0),
        (33, 0),
        (150, 0),
        (2, 40),
        (40, 9),
        (20, 20),
        (6, 7),
        (0, 30),
    ]
    first = [random_text(rng, size) for size, _ in sizes]
    second = [random_text(rng, size) for _, size in sizes]
    actual = served(folder, "text_pair", text_a=first, text_b=second)
    predictor = run_inference.Predictor(tmp_path / "model", max_seq_length=16)
    results = predictor.classify(list(zip(first, second, strict=True)))
    expected = {"probabilities": [list(result["probabilities"].values()) for result in results]}
    if "thresholds" in options:
        expected["labels"] = [[label in result["labels"] for label in "ba"] for result in results]
    assert_close(actual, expected)


def test_saved_model_of_a_tagger_applies_its_crf(tmp_path):
    model = saved(tmp_path / "model", "tagging", {"crf": True})
    rng = np.random.RandomState(1)
    texts = [f"{random_text(rng, size)} doorsdoors baker" for size in (12, 0, 5)]
    actual = served(export(tmp_path / "model", "saved_model", tmp_path / "1"), "text", text=texts)
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    chain = Chain(actual["transitions"][0], model.labels)
    for row, text in enumerate(texts):
        pieces = tokenizer.tokenize(text)
        firsts = [place for place, piece in enumerate(pieces, 1) if not piece.startswith("##")]
        assert len(firsts) < len(pieces)
        assert np.flatnonzero(actual["labels"][row] >= 0).tolist() == firsts
        tags, probabilities = chain.best(actual["logits"][row, firsts])
        assert actual["labels"][row, firsts].tolist() == tags.tolist()
        np.testing.assert_allclose(actual["probabilities"][row, firsts, tags], probabilities, 1e-5)
    assert ((actual["labels"] >= 0) & (actual["labels"] != actual["logits"].argmax(axis=2))).any()


def test_graphs_of_a_sentence_encoder_give_its_embeddings(tmp_path):
    saved(tmp_path / "model", "encoder")
    prompts = {"prompts": {"any": "old "}, "default_prompt_name": "any", "truncate_dim": 7}
    source = add_sentence_settings(tmp_path / "model", **prompts)
    texts = ["The baker", "the door of the river " * 4]
    expected = [result["embedding"] for result in run_inference.Predictor(source).embed(texts)]
    actual = served(export(source, "saved_model", tmp_path / "1"), "text", text=texts)
    assert_close(actual, {"embedding": expected})

    onnxruntime = pytest.importorskip("onnxruntime")
    runtime = onnxruntime.InferenceSession(export(source, "onnx", tmp_path / "onnx") / "model.onnx")
    (vectors,) = runtime.run(["embedding"], encoded([(f"old {text}", None) for text in texts], 9))
    np.testing.assert_allclose(vectors, expected, atol=2e-5)


@pytest.mark.parametrize("format", ["checkpoint", "huggingface"])
def test_an_export_keeps_the_flags_of_use_and_no_others(tmp_path, format):
    saved(tmp_path / "model", "squad", {"version_2_with_negative": True})
    of_use = {"max_seq_length": 64, "doc_stride": 11, "null_score_diff_threshold": -1.5}
    private = {"train_file": "/home/secret/train.json", "gcp_project": "secret"}
    edit_json(tmp_path / "model/bert_record.json", flags=of_use | private)
    folder = export(tmp_path / "model", format, tmp_path / "out")
    metadata = find_model(folder).metadata
    assert (metadata.flags_of_use(), metadata.version_2_with_negative) == (of_use, True)
    assert not any(b"secret" in path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("format", ["huggingface", "onnx"])
def test_an_export_trained_on_single_texts_is_no_reranker(tmp_path, format):
    saved(tmp_path / "model", "classification", {"labels": ["0", "1"]})
    edit_json(tmp_path / "model/bert_record.json", own_data={"columns": {"texts": ["review"]}})
    predictor = run_inference.Predictor(export(tmp_path / "model", format, tmp_path / "out"))
    with pytest.raises(ValueError, match="trained on single texts"):
        Reranker(predictor)


def test_int8_stays_near_the_original(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = export(MICRO, "onnx", tmp_path / "int8", int8=True) / "model.onnx"
    arrays = onnx.load(path).graph.initializer
    matrices = [item for item in arrays if sum(size > 2 for size in item.dims) == 2]
    assert {item.data_type for item in matrices} == {onnx.TensorProto.INT8}
    records = run_classifier.classifier_dataset(str(EXPECTED / "eval.tf_record"), 48)
    batch = next(records.batch(100).as_numpy_iterator())
    inputs = {name: batch[name].astype(np.int32) for name in IDS}
    (actual,) = onnxruntime.InferenceSession(path).run(["probabilities"], inputs)
    expected = tf.nn.softmax(run_classifier.BertClassifier.from_pretrained(MICRO)(inputs))
    assert 0 < np.abs(actual - expected).mean() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_huggingface_round_trip(tmp_path, kind):
    model = saved(tmp_path / "model", kind)
    folder = export(tmp_path / "model", "huggingface", tmp_path / "hf")
    copy = type(model).from_pretrained(folder)
    np.testing.assert_equal(raw_outputs(copy), raw_outputs(model))
    assert copy.head_record() == model.head_record()
    assert tokenization.FullTokenizer.from_pretrained(folder).do_lower_case

    architecture, activation, own_names = {
        "encoder": ("BertModel", "relu", {"pooler.dense.weight"}),
        "tagging": ("BertForTokenClassification", "gelu", {"classifier.weight"}),
        "squad": ("BertForQuestionAnswering", "gelu_new", {"qa_outputs.bias"}),
        "pretraining": ("BertForPreTraining", "gelu", {"cls.predictions.bias"}),
    }.get(kind, ("BertForSequenceClassification", "gelu_new", {"bert.pooler.dense.bias"}))
    config = read_json(folder / "config.json")
    assert (config["architectures"], config["hidden_act"]) == ([architecture], activation)
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    assert own_names <= stored.keys()
    assert any("pooler" in name for name in stored) == (kind not in ("tagging", "squad"))
    prefix = "" if kind == "encoder" else "bert."
    assert stored[f"{prefix}encoder.layer.0.intermediate.dense.weight"].shape == (37, 24)
    assert f"{prefix}embeddings.LayerNorm.weight" in stored


def test_checkpoint_has_the_weights_alone(tmp_path):
    flags = {"bert_config_file": MICRO / "bert_config.json", "vocab_file": MICRO / "vocab.txt"}
    folder = export(MICRO / "finetuned", "checkpoint", tmp_path / "release", **flags)
    trained = tensors(MICRO / "finetuned" / "model.ckpt-6")
    weights = {n: v for n, v in trained.items() if "adam_" not in n and n != "global_step"}
    np.testing.assert_equal(tensors(folder / "bert_model.ckpt"), weights)
    assert read_json(folder / "bert_config.json") == read_json(MICRO / "bert_config.json")
    assert (folder / "vocab.txt").read_bytes() == (MICRO / "vocab.txt").read_bytes()


def test_checkpoint_keeps_every_head_unless_one_is_named(tmp_path):
    original = tensors(MICRO / "bert_model.ckpt")
    original.pop("global_step", None)
    whole = export(MICRO, "checkpoint", tmp_path / "whole")
    np.testing.assert_equal(tensors(whole / "bert_model.ckpt"), original)
    squad = export(MICRO, "checkpoint", tmp_path / "squad", head="squad")
    expected = {name for name in original if name.startswith(("bert/", "cls/squad/"))}
    assert tensors(squad / "bert_model.ckpt").keys() == expected


def test_huggingface_to_checkpoint_keeps_labels_gelu_and_length(tmp_path):
    model = saved(tmp_path / "model", "tagging")
    record = read_json(tmp_path / "model" / "bert_record.json") | {"flags": {"max_seq_length": 17}}
    (tmp_path / "model" / "bert_record.json").write_text(json.dumps(record))
    folder = export(tmp_path / "model", "huggingface", tmp_path / "hf")
    assert read_json(folder / "tokenizer_config.json")["model_max_length"] == 17
    assert read_json(folder / "export.json")["labels"] == ["O", "B-x", "I-x"]
    back = export(folder, "checkpoint", tmp_path / "back", max_seq_length=19)
    assert find_model(back).metadata.trained_with("max_seq_length") == 19
    copy = type(model).from_pretrained(back)
    assert copy.labels == model.labels
    np.testing.assert_equal(raw_outputs(copy), raw_outputs(model))
