"""ONNX Runtime and OpenVINO give what TensorFlow gives, from a cache or an export."""

import collections
import ctypes
import functools
import gc
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import MICRO, ROOT, refusal, run, unpack_into
from training_helpers import results_of

import export_model
import extract_features
import modeling
import run_classifier
import run_inference
import run_pretraining
import run_squad
import run_tagger
import run_translation
import tokenization
from bertlib import hardware
from bertlib.frameworks import tf
from bertlib.inference import converted, quantization
from bertlib.models import weights
from run_inference import Predictor

ENGINES = ["onnxruntime", "openvino"]
RELEASED = ROOT / "tests" / "releases" / "v1"
FAMILIES = ROOT / "tests" / "models" / "families" / "files"
TEXTS = ["The cat sat on the mat.", "", "A dog barks at the old man, and runs far away. " * 2]
CALLS = {
    "classify": ([*TEXTS, ("The cat sat.", "It was a dog.")],),
    "embed": (TEXTS,),
    "fill_mask": (["The [MASK] sat.", "No mask.", "[MASK] cat [MASK] on the mat."],),
    "answer": (["Who sat?", "Where?"], "The cat sat on the mat. " * 12),
    "tag": (TEXTS,),
    "generate": (["The cat", "A"], 4),
}
MRPC = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "max_seq_length": 32}


def assert_alike(actual, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_alike(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list):
        for own, other in zip(actual, expected, strict=True):
            assert_alike(own, other, tolerance)
    else:
        assert actual == pytest.approx(expected, abs=tolerance)


def serve(predictor, task):
    return getattr(predictor, task)(*CALLS[task])


@functools.cache
def model_for(task):
    if task != "generate":
        return RELEASED / "tagger" if task == "tag" else MICRO
    config = modeling.BertConfig.from_json_file(MICRO / "bert_config.json").to_dict()
    config |= {"is_decoder": True, "initializer_range": 0.5, "num_hidden_layers": 2}
    return run_pretraining.BertPretrainer(config, "causal_lm")


def predictor_for(task, **options):
    if task == "generate":
        options["tokenizer"] = tokenization.FullTokenizer(MICRO / "vocab.txt")
    return Predictor(model_for(task), **options)


@functools.cache
def in_tensorflow(task):
    return serve(predictor_for(task, engine="tensorflow"), task)


@functools.cache
def pooled(pooling):
    return Predictor(MICRO, engine="tensorflow").embed(TEXTS, pooling)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_CACHE_DIR", str(tmp_path / "cache"))
    return converted.cache_root()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache to damage, with the micro model's graph for `embed`."""
    shared = converted.cache_root()
    shared.mkdir(exist_ok=True)
    used = []
    entry = converted.cache_entry
    with monkeypatch.context() as patch:
        patch.setattr(converted, "cache_entry", lambda *a: used.append(entry(*a)) or used[-1])
        Predictor(MICRO, engine="onnxruntime").embed("a")
    monkeypatch.setenv("BERT_CACHE_DIR", str(tmp_path / "cache"))
    for folder in used:
        shutil.copytree(folder, converted.cache_root() / folder.name)
    return converted.cache_root()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("task", CALLS)
def test_every_task_gives_tensorflows_results(task, engine):
    assert_alike(serve(predictor_for(task, engine=engine), task), in_tensorflow(task))


@pytest.mark.parametrize("pooling", ["cls", "max", "pooler"])
def test_every_pooling(pooling):
    for engine in ENGINES:
        assert_alike(Predictor(MICRO, engine=engine).embed(TEXTS, pooling), pooled(pooling))


@pytest.mark.parametrize(
    "family",
    ["albert", "deberta-v2", "distilbert", "electra", "modernbert-biased", "mpnet", "roberta"],
)
def test_every_family(family, tmp_path):
    """Their other heads are converted by the tests of their exports."""
    unpack_into(tmp_path, FAMILIES / f"{family}.tar.xz")
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")

    def scores(**options):
        predictor = Predictor(tmp_path / "pretraining", tokenizer=tokenizer, **options)
        results = predictor.fill_mask(*CALLS["fill_mask"], top_k=1000)
        masks = [mask["candidates"] for result in results for mask in result["masks"]]
        by_token = [sorted((each["token"], each["probability"]) for each in m) for m in masks]
        logs = np.log([[probability for _, probability in mask] for mask in by_token])
        return logs - logs.mean(axis=1, keepdims=True)

    exact = scores()
    for engine in ENGINES:
        np.testing.assert_allclose(scores(engine=engine), exact, atol=1e-4)
    engine = "openvino" if family.startswith("modernbert") else "onnxruntime"
    assert cosines(exact, scores(engine=engine, precision="int8")).min() > 0.98


def vectors(predictor, texts=TEXTS):
    return np.array([row["embedding"] for row in predictor.embed(texts)])


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize(
    ("engine", "number_format"),
    [(e, p) for e, own in hardware.ENGINES.items() for p in own if p != "float32"],
)
def test_every_precision_differs_from_float32_but_stays_close(engine, number_format):
    exact = np.array([row["embedding"] for row in in_tensorflow("embed")])
    quantized = vectors(Predictor(MICRO, engine=engine, precision=number_format))
    assert cosines(exact, quantized).min() > 0.995
    # OpenVINO keeps to float32 on a processor without bfloat16.
    if number_format != "mixed_bfloat16" or hardware.has_instructions(number_format):
        assert np.abs(exact - quantized).max() > 1e-4


@pytest.mark.parametrize(
    ("task", "engine"),
    [*((task, "onnxruntime") for task in ("classify", "answer", "generate")), ("tag", "openvino")],
)
def test_every_task_runs_in_int8(task, engine):
    results = serve(predictor_for(task, engine=engine, precision="int8"), task)
    assert [list(row) for row in results] == [list(row) for row in in_tensorflow(task)]
    if task == "classify":
        scores = [[row["probabilities"] for row in rows] for rows in (results, in_tensorflow(task))]
        assert_alike(*scores, tolerance=0.05)


def test_int8_takes_a_norm_whose_gains_are_not_positive():
    model = modeling.BertModel.from_pretrained(MICRO)
    for name, weight in model.named_weights().items():
        if name.endswith("beta"):
            weight.assign(np.zeros(weight.shape))
        if name.endswith("gamma"):
            gains = weight.numpy().copy()
            gains[0::8], gains[4::8] = -1, 0
            weight.assign(gains)
    make = functools.partial(Predictor, model, vocab_file=MICRO / "vocab.txt")
    quantized = vectors(make(engine="openvino", precision="int8"))
    assert cosines(vectors(make()), quantized).min() > 0.98


def test_in_int8_a_result_does_not_depend_on_its_neighbours():
    predictor = Predictor(MICRO, engine="onnxruntime", precision="int8")
    texts = ["the cat sat", "a dog ran", "? ! ."]
    np.testing.assert_allclose(
        vectors(predictor, texts)[:1], vectors(predictor, texts[:1]), atol=1e-5
    )


def test_calibration_reads_the_users_texts_and_reports(tmp_path, capsys):
    def report(content, name="texts.txt", **options):
        (tmp_path / name).write_bytes(content)
        options |= {"precision": "int8", "calibration_file": tmp_path / name}
        Predictor(MICRO, engine="onnxruntime", **options).classify("A cat.")
        return capsys.readouterr().err

    said = report(b"A cat.\n\nA dog. ||| A man.\n")
    assert "On 70 calibration texts, int8 moves" in said and "agrees with float32 on" in said
    assert "int8" not in report("A cat.\r\nA dog. ||| A man.".encode("utf-16"))
    assert "int8" not in report(b'{"text": "A cat."}\n["A dog.", "A man."]', "texts.jsonl")
    assert "int8" not in report(b"text_a,text_b\nA cat.,\nA dog.,A man.", "texts.csv")
    assert "On 69 calibration texts" in report("Zoë.".encode("cp1252"), encoding="cp1252")
    with pytest.raises(ValueError, match="texts.txt holds no text"):
        report(b"\n")


@pytest.mark.parametrize("gelu", ["FastGelu", "Gelu"])
def test_the_graph_is_in_the_forms_that_are_fused(gelu, request, tmp_path):
    model = MICRO  # whose graph other tests have converted
    if gelu == "Gelu":
        config = modeling.BertConfig.from_json_file(MICRO / "bert_config.json").to_dict()
        model = modeling.BertModel(config | {"exact_gelu": True, "num_hidden_layers": 2})
    cache = request.getfixturevalue("own_cache" if model is MICRO else "empty_cache")
    predictor = Predictor(model, engine="onnxruntime", vocab_file=MICRO / "vocab.txt")
    predictor.embed("a")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
    onnxruntime.InferenceSession(next(cache.glob("*/model.onnx")), options)
    graph = onnx.load(tmp_path / "o.onnx", load_external_data=False).graph
    ops = collections.Counter(node.op_type for node in graph.node)
    layers = predictor.config.num_hidden_layers
    assert (ops[gelu], ops["LayerNormalization"], ops["Gemm"]) == (
        layers,
        2 * layers + 1,
        6 * layers,
    )


def test_a_cache_or_an_export_is_served_without_tensorflow_or_a_report(tmp_path):
    (spy := tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('reported')")
    options = [{"engine": "openvino"}, {"engine": "onnxruntime", "precision": "int8"}]
    expected = [Predictor(MICRO, **each).classify(TEXTS) for each in options]
    moved = shutil.copytree(MICRO, tmp_path / "moved")
    program = f"""
import json, sys
sys.path.append({str(spy.parent)!r})
from bertlib.models import weights
from run_inference import Predictor
predictors = [Predictor({str(moved)!r}, **each) for each in {options!r}]
predictors[0].tokenizer.encode_flat(["word " * 1_100_000])
Predictor({str(RELEASED / "onnx")!r}, engine="openvino").classify("A cat.")
print(json.dumps([predictor.classify({TEXTS!r}) for predictor in predictors]))
assert "tensorflow" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert_alike(json.loads(result.stdout), expected, 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="OpenVINO sets the stack on Linux alone")
def test_predictors_come_and_go_without_moving_the_stack_of_signal_handlers():
    """A stack that has been freed turns the next Ctrl-C into a crash."""

    def stack_address():
        stack = (ctypes.c_void_p * 3)()
        assert ctypes.CDLL(None).sigaltstack(None, stack) == 0
        return stack[0]

    predictors, addresses = [], set()
    for _ in range(2):
        predictors.append(Predictor(MICRO, engine="openvino"))
        predictors[-1].embed("A cat.")
        addresses.add(stack_address())
    predictors.clear()
    gc.collect()
    assert addresses == {stack_address()}


def test_new_weights_in_the_same_place_are_converted_anew(tmp_path):
    model = run_classifier.BertClassifier.from_pretrained(RELEASED / "mrpc")
    for bias in ([9.0, -9.0], [-9.0, 9.0]):
        model.head.output_bias.assign(bias)
        model.save_pretrained(tmp_path / "model", overwrite=True)
        for source in (tmp_path / "model", model):
            (result,) = Predictor(source, engine="onnxruntime").classify("A cat.")
            assert result["label"] == str(np.argmax(bias))


def test_damaged_entries_are_replaced_and_old_ones_go(own_cache, monkeypatch):
    (stored,) = own_cache.glob("*/weights")
    for path in (stored, *own_cache.glob("*/description.json")):
        path.write_bytes(bytes(path.stat().st_size))
    monkeypatch.setattr(converted, "MAX_CACHE_BYTES", 1)
    umask = os.umask(0o027)
    try:
        results = Predictor(MICRO, engine="onnxruntime").embed(TEXTS)
    finally:
        os.umask(umask)
    assert_alike(results, in_tensorflow("embed"))
    assert list(own_cache.iterdir()) == [stored.parent]
    assert {path.stat().st_mode & 0o777 for path in stored.parent.iterdir()} == {0o640}


def test_a_checkpoint_that_stands_in_for_a_damaged_one_is_cached_as_itself(tmp_path):
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    for name in ("bert_config.json", "vocab.txt"):
        shutil.copy(MICRO / name, tmp_path)
    for step, bias in enumerate(([9.0, -9.0], [-9.0, 9.0]), 1):
        model.head.output_bias.assign(bias)
        tensors = {name: weight.numpy() for name, weight in model.named_weights().items()}
        weights.write_checkpoint(str(tmp_path / f"model.ckpt-{step}"), tensors)
    (data,) = tmp_path.glob("model.ckpt-2.data*")
    whole = data.read_bytes()
    for content, label in ((bytes(len(whole)), "0"), (whole, "1")):
        data.write_bytes(content)
        assert Predictor(tmp_path, engine="onnxruntime").classify("a")[0]["label"] == label


def test_saved_models_that_differ_in_their_variables_alone_are_told_apart(tmp_path):
    unpack_into(tmp_path, ROOT / "tests/models/formats/files/hub_23.tar.xz")
    (graph,) = tmp_path.rglob("saved_model.pb")
    first = vectors(Predictor(graph.parent, engine="onnxruntime"))
    prefix = str(graph.parent / "variables" / "variables")
    reader = tf.train.load_checkpoint(prefix)
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    values = [-value if np.ndim(value) == 2 else value for value in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=[*tensors], shape_and_slices=[""] * len(values), tensors=values
    )
    second = vectors(Predictor(graph.parent, engine="onnxruntime"))
    np.testing.assert_allclose(second, vectors(Predictor(graph.parent)), atol=1e-4)
    assert np.abs(first - second).max() > 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads in /proc")
def test_onnx_runtime_keeps_to_the_cores_of_the_process():
    cores = os.sched_getaffinity(0)
    before = set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, {min(cores)})
    try:
        run = hardware.load_onnx(str(RELEASED / "onnx" / "model.onnx"))
        run(dict.fromkeys(["input_ids", "input_mask", "segment_ids"], np.ones((2, 3), np.int32)))
        threads = {str(os.getpid())} | set(os.listdir("/proc/self/task")) - before
        used = set().union(*(os.sched_getaffinity(int(thread)) for thread in threads))
    finally:
        os.sched_setaffinity(0, cores)
    assert used == {min(cores)}


def test_int8_that_is_far_from_float32_is_refused_every_time(own_cache, monkeypatch):
    monkeypatch.setattr(quantization, "_MOST_CHANGE", 0.001)
    for _ in range(2):
        with pytest.raises(ValueError, match="int8 would move this model's outputs by"):
            Predictor(MICRO, engine="onnxruntime", precision="int8").embed("a")


def test_a_conversion_that_fails_leaves_nothing(empty_cache, monkeypatch):
    def write(path, *_):
        open(path, "w").close()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("bertlib.inference.conversion.write_function", write)
    with pytest.raises(ValueError, match="No space left.*BERT_CACHE_DIR"):
        Predictor(MICRO, engine="onnxruntime").embed("a")
    assert not list(empty_cache.glob("*/model.onnx")) + list(empty_cache.glob(".*"))


@pytest.mark.parametrize("engine", ENGINES)
def test_threads_may_share_a_predictor(engine):
    predictor, texts = Predictor(MICRO, engine=engine), ["the cat " * n for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        together = [rows[0] for rows in pool.map(predictor.embed, texts)]
    assert_alike(together, predictor.embed(texts))


@pytest.mark.parametrize(
    ("task", "head"),
    [("classify", "classifier"), ("embed", "encoder"), ("fill_mask", "pretraining")]
    + [("answer", "squad"), ("tag", None)],
)
def test_an_export_serves_its_task(task, head, tmp_path):
    run(
        export_model, init_checkpoint=model_for(task), format="onnx", head=head, output_dir=tmp_path
    )
    for engine in ("tensorflow", "openvino"):
        predictor = Predictor(tmp_path, engine=engine)
        assert predictor.tasks == [task]
        assert_alike(serve(predictor, task), in_tensorflow(task))
    if task == "embed":
        for pooling in ("cls", "max", "pooler"):
            assert_alike(predictor.embed(TEXTS, pooling), pooled(pooling))
        quantized = vectors(Predictor(tmp_path, precision="int8"))
        assert 0.995 < cosines(vectors(predictor), quantized).min() < 1 - 1e-7


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "tolerance"), [("onnx", 1e-4), ("onnx_int8", 0.05)])
def test_the_releases_exports_are_served(name, tolerance, engine):
    both = Predictor(RELEASED / name, engine=engine), Predictor(RELEASED / "classifier")
    scores = [[row["probabilities"] for row in serve(each, "classify")] for each in both]
    assert_alike(*scores, tolerance)


@pytest.mark.parametrize(
    ("name", "number_format", "remedy"),
    [("onnx", "int8", "Export it again"), ("onnx_int8", "mixed_bfloat16", "Leave out")],
)
def test_a_precision_that_an_export_cannot_take_is_refused(name, number_format, remedy):
    with pytest.raises(ValueError, match=remedy):
        Predictor(RELEASED / name, engine="openvino", precision=number_format)


def test_the_classifier_trains_in_tensorflow_and_is_scored_on_an_engine(tmp_path):
    flags = MRPC | {"output_dir": tmp_path, "do_eval": True, "do_predict": True}
    training = {"do_train": True, "num_train_steps": 2, "train_batch_size": 4, "eval_steps": 1}
    run(run_classifier, init_checkpoint=MICRO, engine="openvino", **flags, **training)
    on_engine = results_of(tmp_path), np.loadtxt(tmp_path / "test_results.tsv")
    run(run_classifier, **flags)
    assert_alike(on_engine[0], results_of(tmp_path))
    exact = np.loadtxt(tmp_path / "test_results.tsv")
    np.testing.assert_allclose(on_engine[1], exact, atol=1e-5)
    run(run_classifier, engine="onnxruntime", precision="int8", **flags)
    quantized = np.loadtxt(tmp_path / "test_results.tsv")
    assert 1e-5 < np.abs(quantized - exact).mean() < 0.05
    examples = run_classifier.MrpcProcessor().get_test_examples(MICRO / "MRPC")
    predictor = Predictor(tmp_path, engine="onnxruntime", precision="int8")
    served = predictor.classify([(each.text_a, each.text_b) for each in examples])
    assert_alike([list(row["probabilities"].values()) for row in served], quantized.tolist())


@pytest.mark.parametrize(
    ("script", "model", "data", "output"),
    [
        (run_tagger, "tagger", "tags.conll", "test_predictions.conll"),
        (run_squad, "squad", "squad.json", "predictions.json"),
        (run_translation, "translation", "source.txt", "translations.txt"),
    ],
)
def test_the_other_scripts_predict_alike(script, model, data, output, tmp_path, empty_cache):
    flags = {"init_checkpoint": RELEASED / model, "predict_file": RELEASED / "data" / data}
    written = set()
    for engine in hardware.ENGINES:
        run(script, "--do_predict", output_dir=tmp_path / engine, engine=engine, **flags)
        written.add((tmp_path / engine / output).read_text())
    assert len(written) == 1 and list(empty_cache.glob("*/model.onnx"))


def test_a_translator_runs_in_int8():
    make = functools.partial(run_translation.Translator.from_pretrained, RELEASED / "translation")
    sources = (RELEASED / "data" / "source.txt").read_text().splitlines()[:2]
    quantized = make(engine="onnxruntime", precision="int8", beam_size=1)(sources)
    assert [text[:3] for text in quantized] == [text[:3] for text in make(beam_size=1)(sources)]


def test_features_on_an_engine(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    flags = {"init_checkpoint": MICRO, "input_file": tmp_path / "in.txt", "layers": "-1,0"}
    for engine in ("tensorflow", "openvino"):
        run(extract_features, output_file=tmp_path / engine, engine=engine, **flags)
    lines = ((tmp_path / name).read_text().splitlines() for name in ("openvino", "tensorflow"))
    assert_alike(*([json.loads(line) for line in own] for own in lines))


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (run_inference, {"engine": "tensorflow", "precision": "int8"}, "int8. Choose the engine"),
        (run_inference, {"engine": "onnxruntime", "precision": "mixed_bfloat16"}, "or openvino"),
        (run_inference, {"engine": "openvino", "precision": "mixed_float16"}, "has no --precision"),
        (run_inference, {"calibration_file": "a.txt"}, "serves int8 alone"),
        (run_classifier, {"do_train": True, "engine": "openvino", "precision": "int8"}, "alone"),
        (run_classifier, {"do_eval": True, "precision": "int8"}, "has no --precision=int8"),
        (run_pretraining, {"do_eval": True, "precision": "int8"}, "for prediction alone"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(script, flags, message, capsys, tmp_path):
    more = {"text": "a"} if script is run_inference else {"output_dir": tmp_path / "out"}
    more |= MRPC if script is run_classifier else {}
    more |= {"input_file": "records"} if script is run_pretraining else {}
    assert message in refusal(capsys, script, init_checkpoint=MICRO, **flags, **more)
    assert not (tmp_path / "out").exists()


def test_a_missing_engine_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(ValueError, match=r'pip install "\.\[openvino\]"'):
        Predictor(MICRO, engine="openvino")


@pytest.mark.parametrize("engine", ["tensorflow", "openvino"])
@pytest.mark.parametrize(("features", "warns"), [({"avx2"}, True), ({"avx512_bf16"}, False)])
def test_a_precision_that_is_slower_here_gets_a_warning(
    engine, features, warns, monkeypatch, capsys
):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    Predictor(MICRO, engine=engine, precision="mixed_bfloat16").handler("classify")
    assert capsys.readouterr().err.count("slower than float32") == warns


@pytest.mark.parametrize(
    ("engine", "features", "warns"),
    [
        ("openvino", {"avx2"}, True),
        ("openvino", {"avx512_vnni"}, False),
        ("onnxruntime", {"avx2"}, False),
    ],
)
def test_int8_gets_a_warning_where_it_is_slower(engine, features, warns, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "cpu_features", lambda: features)
    Predictor(MICRO, engine=engine, precision="int8")
    assert capsys.readouterr().err.count("no instructions for int8") == warns
