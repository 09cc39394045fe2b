"""--engine=auto: which engine it takes, and that TensorFlow answers when that one cannot."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import MICRO, ROOT, run
from starlette.testclient import TestClient
from test_engines import RELEASED, TEXTS, assert_alike, in_tensorflow, pooled, serve

import extract_features
import modeling
import run_classifier
import run_inference
import run_server
import run_translation
from bertlib import hardware
from bertlib.frameworks import tf
from bertlib.inference import conversion, converted, on_disk
from bertlib.models import sentence_settings, weights
from run_inference import Predictor
from run_search import SearchIndex

pytestmark = pytest.mark.usefixtures("real_auto")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_CACHE_DIR", str(tmp_path / "cache"))
    return converted.cache_root()


def breaks(*_, **__):
    raise RuntimeError("A long account.\nno kernel for Foo")


@pytest.mark.parametrize(
    ("precision", "features", "missing", "engine"),
    [
        ("float32", {"avx2"}, None, "onnxruntime"),
        ("float32", {"avx2"}, "onnxruntime", "openvino"),
        ("mixed_bfloat16", {"avx512_bf16"}, None, "openvino"),
        ("mixed_bfloat16", {"avx512_bf16"}, "openvino", "tensorflow"),
        ("mixed_bfloat16", {"avx2"}, None, "tensorflow"),  # OpenVINO would take float32
        ("mixed_float16", {"amx_fp16"}, None, "tensorflow"),
        ("int8", {"avx512_vnni"}, None, "openvino"),
        ("int8", {"avx512_vnni"}, "openvino", "onnxruntime"),
        ("int8", {"avx2"}, None, "onnxruntime"),
    ],
)
def test_the_engine_follows_the_precision(precision, features, missing, engine, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    settings = Predictor(MICRO, precision=precision).settings
    assert (settings.engine, settings.precision) == (engine, precision)


@pytest.mark.parametrize(
    ("visible", "gpus", "engine"),
    [("0", ["GPU:0"], "tensorflow"), ("0", [], "onnxruntime"), ("-1", None, "onnxruntime")],
)
def test_a_gpu_keeps_the_model_in_tensorflow(visible, gpus, engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(hardware, "_GPU_DRIVER_FILES", [__file__])
    monkeypatch.setattr("bertlib.nn.devices._warn_of_unused_gpu", lambda: None)
    monkeypatch.setattr(
        tf.config, "get_visible_devices", breaks if gpus is None else lambda _: gpus
    )
    assert Predictor(MICRO).settings.engine == engine


def test_the_first_call_converts_and_the_second_needs_no_tensorflow(cache, capsys):
    run(run_inference, init_checkpoint=MICRO, task="embed", text=TEXTS[0])
    first = capsys.readouterr()
    assert "Converting the model" in first.err
    assert_alike(json.loads(first.out), in_tensorflow("embed")[0])
    program = f"""
import os, sys, run_inference
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
run_inference.main(["--init_checkpoint={MICRO}", "--task=embed", "--text={TEXTS[0]}"])
assert "tensorflow" not in sys.modules
"""
    home = cache.with_name("home")  # where ONNX Runtime would keep its usage reports
    home.mkdir()
    environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    del environment["ORT_DISABLE_TELEMETRY"]
    second = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (second.returncode, second.stdout) == (0, first.out), second.stderr
    assert "Converting" not in second.stderr and not list(home.iterdir())


def test_a_predictor_keeps_its_model_whatever_happens_to_the_files(cache, tmp_path):
    folder = shutil.copytree(MICRO, tmp_path / "model")
    Predictor(folder)
    converting, falling_back = Predictor(folder), Predictor(folder)
    (data,) = folder.glob("*.data-*")
    data.write_bytes(bytes(data.stat().st_size))  # in place, as cp does
    shutil.rmtree(folder)
    shutil.rmtree(cache)
    assert_alike(serve(converting, "classify"), in_tensorflow("classify"))
    assert converting.settings.engine == "onnxruntime"
    # That graph is kept under the old weights' digest, and so must be of those.
    assert_alike(serve(Predictor(MICRO), "classify"), in_tensorflow("classify"))
    assert len(list(cache.glob("*/model.onnx"))) == 1

    shutil.rmtree(cache)
    cache.touch()  # so that nothing can be converted
    assert_alike(falling_back.embed(TEXTS, "pooler"), pooled("pooler"))


def test_a_predictor_keeps_its_sentence_settings(tmp_path):
    folder = shutil.copytree(MICRO, tmp_path / "model")
    settings = sentence_settings.SentenceSettings(normalize=True)
    sentence_settings.write(settings, 24, str(folder))
    predictor = Predictor(folder, engine="tensorflow")
    shutil.rmtree(folder)
    assert np.linalg.norm(predictor.embed("a")[0]["embedding"]) == pytest.approx(1)


def test_weights_that_change_while_they_are_read_are_not_kept(cache, tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "mrpc", tmp_path / "model")
    open_weights = weights.open_weights

    def change_and_open(path):
        stored = open_weights(path)
        weights.write_checkpoint(path, {name: -stored.read(name) for name in stored.model_names()})
        return open_weights(path)

    monkeypatch.setattr(weights, "open_weights", change_and_open)
    with pytest.raises(ValueError, match="has changed while it was read"):
        Predictor(folder)
    assert not list(cache.iterdir())


def test_a_damaged_dense_module_is_not_left_out_of_the_copy(cache, tmp_path):
    folder = shutil.copytree(MICRO, tmp_path / "model")
    (data,) = folder.glob("*.data-*")
    prefix = str(data).removesuffix(weights.DATA_SUFFIX)
    stored = weights.open_weights(prefix)
    kernel = np.full((8, 3), 0.123, np.float32)
    values = {name: stored.read(name) for name in stored.model_names()}
    weights.write_checkpoint(prefix, values | {"cls/sentence/dense_0/kernel": kernel})
    data.write_bytes(data.read_bytes().replace(kernel.tobytes(), bytes(kernel.nbytes)))
    with pytest.raises(ValueError, match="is damaged"):
        Predictor(folder)
    assert not list(cache.iterdir())  # a mended file would have the same digest


def test_without_a_cache_tensorflow_answers(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BERT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    predictor = Predictor(MICRO)
    assert_alike(predictor.embed(TEXTS), in_tensorflow("embed"))
    said = capsys.readouterr().err
    assert predictor.settings.engine == "tensorflow"
    assert said.count("TensorFlow answers") == 1 and "BERT_CACHE_DIR" in said
    assert "Converting" not in said
    for options in {"engine": "onnxruntime"}, {"precision": "int8"}:
        with pytest.raises(ValueError, match="cannot be written.*BERT_CACHE_DIR"):
            Predictor(MICRO, **options).embed("a")


def test_a_failed_conversion_is_tried_again_only_after_a_day(cache, monkeypatch, capsys):
    monkeypatch.setattr(conversion, "write_function", breaks)
    client = TestClient(run_server.create_app(init_checkpoint=RELEASED / "tagger"))
    said = capsys.readouterr().err
    assert said.count("Converting") == 1 and "(no kernel for Foo)" in said
    assert client.get("/info").json()["engine"] == "tensorflow"
    texts = [text for text in TEXTS if text]
    expected = [result for result, text in zip(in_tensorflow("tag"), TEXTS, strict=True) if text]
    assert_alike(client.post("/tag", json={"inputs": texts}).json(), expected)

    assert Predictor(RELEASED / "tagger").settings.engine == "tensorflow"
    assert "no kernel for Foo" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot be converted for onnxruntime .no kernel"):
        Predictor(RELEASED / "tagger", engine="onnxruntime").tag("a")
    (note,) = cache.glob("*/failure.txt")
    os.utime(note, (0, 0))
    assert Predictor(RELEASED / "tagger").settings.engine == "onnxruntime"


@pytest.mark.parametrize("step", ["load", "run"])
def test_tensorflow_answers_for_an_engine_that_fails(step, cache, monkeypatch):
    monkeypatch.setattr(conversion, "write_function", lambda *_: None)
    monkeypatch.setattr(hardware, "_in_onnxruntime", breaks if step == "load" else lambda _: breaks)
    assert_alike(Predictor(MICRO).embed(TEXTS), in_tensorflow("embed"))
    with pytest.raises(ValueError, match=f"onnxruntime cannot {step} .*no kernel for Foo"):
        Predictor(MICRO, engine="onnxruntime").embed("a")


def test_a_fault_of_the_call_is_not_held_against_the_engine(cache, tmp_path):
    config = modeling.BertConfig.from_json_file(MICRO / "bert_config.json").to_dict()
    modeling.BertModel(config | {"is_decoder": True}).save_pretrained(tmp_path / "causal")
    predictor = Predictor(tmp_path / "causal", vocab_file=MICRO / "vocab.txt")
    with pytest.raises(ValueError, match="first token sees no text"):
        predictor.embed("a", pooling="cls")
    assert predictor.settings.engine == "onnxruntime" and not list(cache.glob("*/failure.txt"))


def test_long_rows_alone_go_to_tensorflow(monkeypatch):
    widths = []
    on_engine = converted.ConvertedForward.__call__

    def noting(self, batch):
        widths.append(batch["input_ids"].shape[1])
        return on_engine(self, batch)

    monkeypatch.setattr(converted.ConvertedForward, "__call__", noting)
    monkeypatch.setattr(on_disk, "_LONGEST_CONVERTED_ROW", 4)
    predictor = Predictor(MICRO)
    assert_alike([predictor.embed(text)[0] for text in TEXTS], in_tensorflow("embed"))
    assert widths == [2] and predictor.config.hidden_size == 24


def test_a_model_that_tensorflow_holds_stays_there(cache, tmp_path):
    model = run_classifier.BertClassifier.from_pretrained(RELEASED / "mrpc")
    predictor = Predictor(model)
    for bias in ([9.0, -9.0], [-9.0, 9.0]):
        model.head.output_bias.assign(bias)
        assert predictor.classify("A cat.")[0]["label"] == str(np.argmax(bias))
    (tmp_path / "in.txt").write_text("A cat.")
    flags = {"input_file": tmp_path / "in.txt", "output_file": tmp_path / "out", "layers": -1}
    run(extract_features, init_checkpoint=MICRO, engine="auto", **flags)
    run_translation.Translator.from_pretrained(RELEASED / "translation", engine="auto")
    assert not cache.exists()


def test_only_the_last_models_of_a_folder_are_kept(cache, tmp_path, monkeypatch):
    def convert(path, model, *_):
        np.save(path, model.head.output_bias.numpy())

    monkeypatch.setattr(conversion, "write_function", convert)
    monkeypatch.setattr(hardware, "_in_onnxruntime", lambda _: lambda _: {"logits": np.eye(2)[:1]})
    model = run_classifier.BertClassifier.from_pretrained(RELEASED / "mrpc")
    for number, folder in enumerate(["other", "run", "run", "run"]):
        model.head.output_bias.assign([number, 0])
        model.save_pretrained(tmp_path / folder, overwrite=True)
        Predictor(tmp_path / folder).classify("A cat.")
    assert sorted(np.load(path)[0] for path in cache.glob("*/*.npy")) == [0, 2, 3]


def test_the_cache_leaves_as_much_of_the_disk_free_as_it_takes(cache, monkeypatch):
    def add(number):
        def write(folder):
            np.zeros(1000, np.uint8).tofile(f"{folder}/weights")

        return converted.cache_entry(str(number), "", write)

    folders = [add(number) for number in range(3)]
    for number, folder in enumerate(folders):
        os.utime(folder, (number, number))
    usage = shutil.disk_usage(cache)._replace(free=500)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert {add(3), folders[2]} == set(cache.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="it reads permissions")
def test_the_default_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("BERT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    converted.cache_entry("model", "", lambda _: None)
    assert (tmp_path / "bert-tf2" / "converted").stat().st_mode & 0o777 == 0o700


def test_an_index_is_built_on_one_engine_and_asked_on_another(tmp_path):
    corpus = ["the old door", "a blue kettle near the river", "seven lanterns"]
    for built, asked in ("tensorflow", None), (None, "tensorflow"):
        first = SearchIndex(tmp_path / str(built), MICRO, corpus, engine=built)
        second = SearchIndex(tmp_path / str(built), engine=asked)
        engines = {index.predictor.settings.engine for index in (first, second)}
        assert engines == {"tensorflow", "onnxruntime"}
        assert_alike(second.search("a door"), first.search("a door"))
