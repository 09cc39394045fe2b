import json
import os
import re

import numpy as np
import pytest
from export_helpers import export
from helpers import EXPECTED, MICRO, hub_file

import modeling
import run_classifier
import run_pretraining
import run_tagger
from bertlib.errors import UserError
from bertlib.frameworks import keras
from bertlib.inference.forward import Forward
from bertlib.models import huggingface, saving, weights
from bertlib.models.finding import find_model
from bertlib.models.loading import heads_of
from bertlib.models.metadata import ModelMetadata
from bertlib.nn.devices import Shapes
from run_inference import Predictor

CHECKPOINT = MICRO / "bert_model.ckpt"
TEXTS = ["the baker carried seven lanterns.", "", "Zoë repaired the boat near the river."]


@pytest.fixture(scope="module")
def micro():
    return Predictor(CHECKPOINT, max_seq_length=48)


def variant(folder, keep=(), drop="?", record=None, **tensors):
    """The micro model's encoder, with the heads in `keep` and without the scope `drop`."""
    stored = weights.open_weights(str(CHECKPOINT))
    names = [n for n in stored.model_names() if n.startswith(("bert/", *keep)) and drop not in n]
    config = json.loads((MICRO / "bert_config.json").read_text())
    tokens = (MICRO / "vocab.txt").read_text(encoding="utf-8").splitlines()
    tensors = {name: stored.read(name) for name in names} | tensors
    saving.save(folder, tensors, config, tokens, ModelMetadata(True).updated(record or {}))
    return folder


def inputs_for(predictor, tokens):
    ids = predictor.tokenizer.convert_tokens_to_ids(["[CLS]", *tokens, "[SEP]"])
    return {"input_ids": np.array([ids])}


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def embeddings(results):
    return np.array([result["embedding"] for result in results])


def test_the_own_head_comes_first(micro):
    assert (micro.task, micro.tasks) == ("classify", ["classify", "answer", "fill_mask", "embed"])
    found = find_model(CHECKPOINT)
    for task, others in (
        ("squad", ["classifier", "pretraining"]),
        ("pretraining", ["classifier", "squad"]),
    ):
        found.metadata.task = task
        assert [model_class.HEAD.name for model_class in heads_of(found)] == [task, *others]


def test_classify_equals_the_original(micro):
    lines = (MICRO / "MRPC" / "test.tsv").read_text(encoding="utf-8").splitlines()[1:]
    results = micro.classify(line.split("\t")[3:] for line in lines)
    expected = np.loadtxt(EXPECTED / "test_results.tsv")
    actual = [list(result["probabilities"].values()) for result in results]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert [result["label"] for result in results] == [str(i) for i in expected.argmax(axis=1)]
    assert json.loads(json.dumps(results)) == results


@pytest.mark.parametrize("problem_type", ["regression", "multi_label"])
def test_other_problem_types(tmp_path, problem_type):
    bias = np.float32([3.5] if problem_type == "regression" else [9, -9, 9])
    head = np.random.RandomState(0).normal(0, 0.1, (len(bias), 24)).astype(np.float32)
    record = {"problem_type": problem_type, "labels": list("xyz") if len(bias) > 1 else []}
    predictor = Predictor(variant(tmp_path, record=record, output_weights=head, output_bias=bias))
    inputs = inputs_for(predictor, predictor.tokenizer.tokenize(TEXTS[0]))
    logits = np.array(run_classifier.BertClassifier.from_pretrained(tmp_path)(inputs))[0]
    expected = {"score": pytest.approx(logits[0], abs=1e-5)}
    if problem_type == "multi_label":
        probabilities = dict(zip("xyz", 1 / (1 + np.exp(-logits)), strict=True))
        expected = {"labels": ["x", "z"], "probabilities": pytest.approx(probabilities, rel=1e-4)}
    assert predictor.classify(TEXTS[0]) == [expected | {"truncated": False}]


def test_truncation_is_never_silent(tmp_path, capsys):
    folder = variant(tmp_path, ["output_"], record={"flags": {"max_seq_length": 6}})
    fits, cut, pair = Predictor(folder).classify(["a a a a", "a a a a the", ("a a", "a a")])
    assert [result["truncated"] for result in (fits, cut, pair)] == [False, True, True]
    assert cut["probabilities"] == pytest.approx(fits["probabilities"])
    assert capsys.readouterr().err.count("too long") == 1


def test_fill_mask_equals_the_whole_model_also_beyond_the_length_limit(micro):
    model = run_pretraining.BertPretrainer.from_pretrained(CHECKPOINT)

    def check(mask, tokens, position):
        logits = np.array(model(inputs_for(micro, tokens))["masked_lm_logits"])[0, position + 1]
        best = np.argsort(-logits)[:3]
        assert mask["candidates"] == [
            {"token": micro.tokenizer.inv_vocab[i], "probability": pytest.approx(p, abs=1e-5)}
            for i, p in zip(best, softmax(logits)[best], strict=True)
        ]

    long_text = "a " * 60 + "[MASK]" + " the" * 60
    short, none, long, many = micro.fill_mask(
        ["The[MASK] a [MASK].", "[mask]", long_text, "[MASK]" * 20], top_k=3
    )
    assert [(mask["start"], mask["end"]) for mask in short["masks"]] == [(3, 9), (12, 18)]
    check(short["masks"][1], ["the", "[MASK]", "a", "[MASK]", "."], 3)
    assert none == {"masks": [], "truncated": False}
    assert (short["truncated"], long["truncated"]) == (False, True)
    check(long["masks"][0], ["a"] * 23 + ["[MASK]"] + ["the"] * 22, 23)
    assert [mask["start"] for mask in many["masks"]] == list(range(0, 120, 6))
    check(many["masks"][18], ["[MASK]"] * 20, 18)
    assert len(micro.fill_mask("[MASK]", top_k=1000)[0]["masks"][0]["candidates"]) == 198


def test_embed_equals_the_originals_features(micro):
    lines = (MICRO / "sentences.txt").read_text(encoding="utf-8").splitlines()
    texts = [lines[0], lines[1].split(" ||| "), lines[2]]
    expected = [
        np.mean([token["layers"][0]["values"] for token in json.loads(line)["features"]], axis=0)
        for line in (EXPECTED / "features.jsonl").read_text().splitlines()
    ]
    np.testing.assert_allclose(embeddings(micro.embed(texts)), expected, atol=1e-5)


def test_tag_gives_entities_with_offsets_in_texts_of_any_length(tmp_path):
    labels = ["O", "B-X", "I-X"]
    head = {
        "cls/tagger/output_weights": np.random.RandomState(1).normal(0, 0.3, (3, 24)).astype("f"),
        "cls/tagger/output_bias": np.zeros(3, "f"),
    }
    record = {"problem_type": "tagging", "labels": labels}
    predictor = Predictor(variant(tmp_path, drop="pooler", record=record, **head))
    words = ["Zoe\u0308", "repaired", "the", "CAFÉ", "door", "北", "near", "the", "river", "."]
    text = "  " + " \t".join(words)
    pieces = [predictor.tokenizer.tokenize(word) for word in words]
    model = run_tagger.BertTagger.from_pretrained(tmp_path)
    logits = np.array(model(inputs_for(predictor, sum(pieces, []))))[0]
    scores = softmax(logits[np.cumsum([1, *map(len, pieces[:-1])])])
    tags = "".join("OBI"[index] for index in scores.argmax(axis=1))
    expected = [
        (" \t".join(words[slice(*run.span())]), scores[slice(*run.span())].max(axis=1).mean())
        for run in re.finditer("[BI]I*", tags)
    ]
    assert len(expected) > 1 and any("\t" in entity for entity, _ in expected)

    blank, short, long = predictor.tag(["", text, text * 30])
    assert blank == {"entities": []}
    assert [(e["text"], e["probability"], e["label"]) for e in short["entities"]] == [
        (entity, pytest.approx(probability, abs=1e-5), "X") for entity, probability in expected
    ]
    assert all((text * 30)[e["start"] : e["end"]] == e["text"] for e in long["entities"])
    assert long["entities"][-1]["end"] > 29 * len(text)


@pytest.mark.parametrize("version", ["squad_v1", "squad_v2"])
def test_answer_equals_the_original(tmp_path, version):
    flags = {"max_seq_length": 64, "doc_stride": 24, "max_query_length": 16, "n_best_size": 64}
    record = {"flags": flags, "version_2_with_negative": version == "squad_v2"}
    predictor = Predictor(variant(tmp_path, ["cls/squad"], record=record))
    pairs = {
        question["id"]: (question["question"], paragraph["context"])
        for article in json.loads((MICRO / f"{version}.json").read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    }
    results = dict(zip(pairs, predictor.answer(pairs.values(), max_answer_length=8), strict=True))
    expected = json.loads((EXPECTED / version / "predictions.json").read_bytes())
    assert {key: " ".join(result["answer"].split()) for key, result in results.items()} == expected
    for key, result in results.items():
        assert pairs[key][1][result["start"] : result["end"]] == result["answer"]


def test_a_model_gives_no_answer_only_if_its_card_names_squad_2(tmp_path):
    folder = export(variant(tmp_path / "source", ["cls/squad"]), "huggingface", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config[huggingface.FLAGS_KEY]  # which only our own exports have
    (folder / "config.json").write_text(json.dumps(config))
    words = TEXTS[0].split() + TEXTS[2].split()
    pairs = [(question, context) for question in words for context in words]

    def predictor(dataset):
        (folder / "README.md").write_text(f"---\ndatasets:\n- {dataset}\n---\n")
        return Predictor(folder)

    first = predictor("squad")
    assert all(result["answer"] for result in first.answer(pairs))
    results = predictor("squad_v2").answer(pairs)
    assert results == first.answer(pairs, null_score_diff_threshold=0)
    assert not all(result["answer"] for result in results)


def test_answer_with_odd_questions(micro):
    blank, long = micro.answer(["", "who " * 50], TEXTS[0] * 40)
    assert (blank["answer"], blank["truncated"]) == ("", False)
    assert long["answer"] and long["truncated"]
    assert micro.answer("who?", "")[0]["answer"] == ""
    assert micro.answer("who?", TEXTS[0], null_score_diff_threshold=-1e3)[0]["answer"] == ""


def test_nothing_is_traced_again_for_other_lengths(micro, monkeypatch):
    def ask(words, count):
        texts = ["[MASK] " * count + "the " * words] * count
        micro.classify(texts), micro.embed(texts), micro.answer(texts, texts[0])
        micro.fill_mask(texts, top_k=count)

    ask(1, 1)
    monkeypatch.setattr(modeling.EmbeddingLookup, "call", None)
    monkeypatch.setattr(run_pretraining.MaskedLmHead, "call", None)
    ask(7, 3), ask(70, 20)
    assert micro.classify([]) == micro.embed([]) == micro.fill_mask([]) == micro.answer([]) == []
    assert micro.embed([], normalize=True) == []


@pytest.mark.parametrize("is_static", [False, True])
def test_many_models_in_one_process_get_no_warning_of_retracing(is_static, caplog):
    shapes = Shapes(8, is_static, False, ("input_ids", "input_mask"))
    ones = np.ones((1, 8), np.int32)
    for _ in range(6):
        forward = Forward(lambda batch, mode: {"twice": 2 * batch["input_ids"]}, shapes, 1)
        assert (forward({"input_ids": ones, "input_mask": ones})["twice"] == 2).all()
    assert "retracing" not in caplog.text


def test_a_missing_head_or_pooler_is_named(tmp_path):
    predictor = Predictor(variant(tmp_path, ["output_", "cls/predictions"], drop="pooler"))
    assert predictor.tasks == ["fill_mask", "embed"]
    assert predictor.fill_mask("a [MASK]")[0]["masks"]
    with pytest.raises(UserError, match="cannot classify: it has no usable bert/pooler"):
        predictor.classify(TEXTS)
    with pytest.raises(UserError, match="has no pooler"):
        predictor.embed(TEXTS, pooling="pooler")
    with pytest.raises(UserError, match="no head for tag. It can serve: fill_mask, embed"):
        predictor.tag(TEXTS)


@pytest.mark.parametrize("record", [{"task": "squad"}, {"objective": "mlm"}])
def test_a_pooler_that_was_not_trained_is_refused(tmp_path, record):
    with pytest.raises(UserError, match="does not train the pooler"):
        Predictor(variant(tmp_path, record=record)).embed("a", pooling="pooler")


def test_labels_of_the_same_name_are_refused(micro):
    model = run_classifier.BertClassifier(micro.config, labels=["x", "y", "z"])
    model.labels = ["x", "y", "x"]
    with pytest.raises(UserError, match="labels of the same name"):
        Predictor(model, tokenizer=micro.tokenizer).classify("a")


def test_a_mask_is_one_token_of_a_text_that_just_fits(micro):
    fits, long = micro.fill_mask(["a " * 45 + "[MASK]", "a " * 46 + "[MASK]"])
    assert (micro.max_tokens("fill_mask"), fits["truncated"], long["truncated"]) == (
        48,
        False,
        True,
    )


def test_weights_that_are_not_finite_are_refused(tmp_path):
    folder = variant(tmp_path, **{"bert/embeddings/LayerNorm/beta": np.full(24, np.nan, "f")})
    with pytest.raises(UserError, match="not finite"):
        Predictor(folder).embed("a")


@pytest.mark.parametrize(
    ("method", "arguments", "words"),
    [
        ("classify", [("a", "b")], "one pair or two texts"),
        ("classify", [["a", None]], "Item 1 is None"),
        ("classify", [[("a", "b", "c")]], "Item 0"),
        ("embed", [{"text": "a"}], "Got a dict"),
        ("embed", ["a", "sum"], "Unknown pooling"),
        ("fill_mask", [[("a", "b")]], "must be a string"),
        ("fill_mask", ["a", 0], "top_k is 0"),
        ("answer", [["who?"]], "needs its context"),
        ("answer", [["who?"], ["a", "b"]], "1 questions and 2 contexts"),
    ],
)
def test_bad_arguments(micro, method, arguments, words):
    with pytest.raises(UserError, match=words):
        getattr(micro, method)(*arguments)


def test_the_global_policy_changes_nothing(micro):
    policy = "mixed_bfloat16"
    keras.mixed_precision.set_global_policy(policy)
    try:
        other = Predictor(MICRO)
        results = other.embed("The cat sat."), other.classify("The cat sat.")
        assert keras.mixed_precision.global_policy().name == policy
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert results == (micro.embed("The cat sat."), micro.classify("The cat sat."))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_is_told_and_the_parent_goes_on(micro):
    before = micro.embed("a")
    if (child := os.fork()) == 0:
        told = 0
        try:
            for use in (lambda: micro.embed("a"), lambda: Predictor(MICRO)):
                with pytest.raises(ValueError, match="fork.*spawn"):
                    use()
                told += 1
        finally:
            os._exit(told)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert micro.embed("a") == before


def test_all_heads_share_one_encoder(monkeypatch):
    built, lookup = [], modeling.EmbeddingLookup
    monkeypatch.setattr(modeling, "EmbeddingLookup", lambda *a: built.append(a) or lookup(*a))
    assert (len(Predictor(MICRO).tasks), len(built)) == (4, 1)


def test_a_model_in_memory_brings_its_vocabulary_or_needs_a_tokenizer(micro):
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    assert Predictor(model).classify("A cat.") == micro.classify("A cat.")
    assert Predictor(model.bert, tokenizer=micro.tokenizer).tasks == ["embed"]
    with pytest.raises(ValueError, match="Give a tokenizer"):
        Predictor(modeling.BertModel(model.config))


# The values below are those of transformers 5.27.1 on PyTorch 2.13.
FERRY, TORTOISE = "The ferry leaves at noon.", "A giant tortoise can live for well over a century."


def test_a_cross_encoder_from_the_hub():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    hub_file(name, "model.safetensors")
    results = Predictor(name).classify(
        ("How long do tortoises live?", t) for t in (TORTOISE, FERRY)
    )
    assert [r["score"] for r in results] == pytest.approx([7.9113007, -11.085228], abs=1e-4)


def test_sentence_embeddings_from_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    hub_file(name, "model.safetensors")
    results = Predictor(name).embed([FERRY, TORTOISE, "a " * 254, "a " * 255])
    expected = [[0.0527057, 0.0951956, 0.0709650], [-0.0168059, 0.1183648, -0.0000563]]
    np.testing.assert_allclose(embeddings(results)[:2, :3], expected, atol=1e-5)
    assert [result["truncated"] for result in results] == [False, False, False, True]
