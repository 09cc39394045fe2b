"""Each word's weight in a classifier's answer."""

import json
import random

import numpy as np
import pytest
from export_helpers import export
from helpers import MICRO, REFERENCE, refusal, run
from keyword_models import keyword_model

import run_inference
from bertlib.errors import UserError
from bertlib.inference import batching
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.tasks.classification import explaining, predicting
from modeling import BertConfig
from run_classifier import BertClassifier
from run_inference import Predictor
from tokenization import FullTokenizer

FILLERS = ["the", "old", "boat", "near", "river", "quiet", "garden", "door"]
TEXT = "The lanterns near Zoë's storm, repaired."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return keyword_model(tmp_path_factory.mktemp("keywords"))


@pytest.fixture(scope="module")
def predictor(folder):
    return Predictor(folder)


def explained(predictor, text):
    return predictor.classify([text], explain=True)[0]


def words_of(result):
    return [word["word"] for word in result["explanation"]]


def weights_of(result):
    return [word["weight"] for word in result["explanation"]]


def heaviest(result):
    return max(result["explanation"], key=lambda word: word["weight"])


def without(text, word):
    return f"{text[: word['start']]} {text[word['end'] :]}"


def test_the_heaviest_word_matters_far_more_than_a_random_one(predictor):
    generator = random.Random(0)
    falls = {"heaviest": [], "random": []}
    for keyword in ["storm", "sun"] * 5:
        words = generator.choices(FILLERS, k=11)
        words.insert(generator.randrange(12), keyword)
        text = " ".join(words)
        result = explained(predictor, text)
        assert heaviest(result)["word"] == keyword
        label = result["label"]
        chosen = {"heaviest": heaviest(result), "random": generator.choice(result["explanation"])}
        for kind, word in chosen.items():
            (after,) = predictor.classify(without(text, word))
            falls[kind].append(result["probabilities"][label] - after["probabilities"][label])
    assert np.mean(falls["heaviest"]) > 0.5
    assert np.mean(falls["heaviest"]) > 4 * np.mean(falls["random"])


def test_a_weight_is_the_fall_in_log_odds_without_the_word(predictor):
    pair = ("  a quiet boat", TEXT)
    result = explained(predictor, pair)
    assert words_of(result)[3:] == [
        "The",
        "lanterns",
        "near",
        "Zoë's",
        "storm",
        ",",
        "repaired",
        ".",
    ]

    def log_odds(texts):
        logits = predictor.classify([texts], logits=True)[0]["logits"]
        return logits[0] - np.logaddexp(*logits[1:])

    for word in result["explanation"]:
        text = pair[word["part"]]
        assert text[word["start"] : word["end"]] == word["word"]
        shorter = list(pair)
        shorter[word["part"]] = without(text, word)
        assert word["weight"] == pytest.approx(log_odds(pair) - log_odds(shorter), abs=1e-4)
    del result["explanation"]
    assert [result] == predictor.classify([pair])


def test_scripts_without_spaces_marks_and_empty_texts(predictor):
    result = explained(predictor, "京北京，cafe\u0301 हिन्दी")
    assert words_of(result) == ["京", "北", "京", "，", "cafe\u0301", "हिन्दी"]
    assert (result["label"], heaviest(result)["start"]) == ("007", 1)
    assert words_of(explained(predictor, " \u200b")) == []
    assert predictor.classify([], explain=True) == []


@pytest.mark.parametrize("name", ["roberta", "unigram"])
def test_other_tokenizers_under_a_prompt_and_lower_casing(name, monkeypatch):
    settings = SentenceSettings(prompt="query: ", lower_case=True)
    monkeypatch.setattr(predicting.sentence_settings, "SentenceSettings", lambda: settings)
    tokenizer = FullTokenizer.from_pretrained(REFERENCE / "tokenizers" / name)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(len(tokenizer.vocab), **sizes, intermediate_size=20, initializer_range=0.5)
    predictor = Predictor(BertClassifier(config, labels=["a", "b"]), tokenizer=tokenizer)
    result = explained(predictor, ("İİ  doesn't sail!", "the Boat"))
    assert words_of(result) == ["İİ", "doesn't", "sail", "!", "the", "Boat"]
    assert all(weights_of(result))


@pytest.mark.parametrize(
    ("long_texts", "read"), [("truncate", [0, 1, 2, 3]), ("head_tail", [0, 5, 6, 7])]
)
def test_words_that_were_not_read_weigh_nothing_and_never_move_up(tmp_path, long_texts, read):
    predictor = Predictor(keyword_model(tmp_path, long_texts=long_texts), max_seq_length=6)
    words = ["storm", "the", "old", "boat", "sun", "near", "the", "river"]
    result = explained(predictor, " ".join(words))
    assert result["truncated"] and np.flatnonzero(weights_of(result)).tolist() == read
    alone = explained(predictor, " ".join(words[at] for at in read))
    assert np.array(weights_of(result))[read] == pytest.approx(weights_of(alone), abs=1e-4)


def test_windows_and_the_limits_on_cost(tmp_path, monkeypatch):
    predictor = Predictor(keyword_model(tmp_path, long_texts="windows"), max_seq_length=16)
    text = " ".join([*FILLERS * 20, "sun", *FILLERS * 5])
    in_full = explained(predictor, text)
    assert heaviest(in_full)["word"] == "sun" and all(weights_of(in_full)[155:165])
    assert heaviest(explained(predictor, ("the boat", text)))["part"] == 1

    tokens = []
    run_rows = batching.outputs_in_order

    def counting(forward, rows):
        tokens.append(rows.lengths.sum())
        return run_rows(forward, rows)

    monkeypatch.setattr(batching, "outputs_in_order", counting)
    monkeypatch.setattr(explaining, "ROUND_TOKENS", 800)
    assert heaviest(explained(predictor, text)) == pytest.approx(heaviest(in_full), abs=1e-4)
    answer, _, first_round, second_round = tokens
    assert first_round <= 800 + answer and second_round <= 800
    with pytest.raises(UserError, match="over 1,000,000 characters"):
        explained(predictor, " " * 1_000_000 + "a")


def test_each_label_that_applies_has_its_own_weights(tmp_path):
    predictor = Predictor(keyword_model(tmp_path, "multi_label"))
    result, none = predictor.classify(["the sun and storm", "the boat"], explain=True)
    assert result["labels"] == ["bad", "=good"] and len(result["explanation"]) == 8
    heavy = [(word["label"], word["word"]) for word in result["explanation"] if word["weight"] > 3]
    assert heavy == [("bad", "storm"), ("=good", "sun")]
    assert none["labels"] == none["explanation"] == []


def test_a_regression_weighs_words_in_its_own_unit(tmp_path):
    predictor = Predictor(keyword_model(tmp_path, "regression"))
    result = explained(predictor, "the storm")
    fall = result["score"] - predictor.classify("the")[0]["score"]
    assert weights_of(result)[1] == pytest.approx(fall, abs=1e-4) and fall < -3


def test_an_export_on_the_other_engines(predictor, folder, tmp_path):
    export(folder, "onnx", tmp_path / "onnx")
    expected = weights_of(explained(predictor, (TEXT, "a boat")))
    for engine in ("onnxruntime", "openvino"):
        other = Predictor(tmp_path / "onnx", engine=engine)
        assert weights_of(explained(other, (TEXT, "a boat"))) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", "  the storm\n"),
        ("in.csv", "id,text\n,\n1,  the storm\n"),
        ("in.jsonl", '"  the storm"'),
    ],
)
def test_the_script_counts_offsets_in_the_text_as_given(
    predictor, tmp_path, monkeypatch, capsys, name, content
):
    monkeypatch.setattr(run_inference, "Predictor", lambda *_, **__: predictor)
    (tmp_path / name).write_text(content)
    run(run_inference, init_checkpoint="x", input_file=tmp_path / name, explain=True)
    word = heaviest(json.loads(capsys.readouterr().out))
    assert (word["start"], word["end"]) == (6, 11)


def test_explain_belongs_to_classify(capsys):
    flags = {"init_checkpoint": MICRO, "text": "a", "explain": True}
    assert "belongs to classify" in refusal(capsys, run_inference, task="embed", **flags)
    run(run_inference, top_k=1, **flags)
    assert {"candidates", "explanation"} < json.loads(capsys.readouterr().out).keys()
