"""The expected behaviour is that of sentence-transformers 6.3."""

import hashlib
import json
import re
import shutil

import numpy as np
import pytest
from export_helpers import export, saved

import run_classifier
from bertlib.models import sentence_settings
from bertlib.models.finding import find_model
from run_inference import Predictor

TEXTS = ["the baker repaired the door.", "a boat"]
LONG = "a the " * 20
ENCODER, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"


def modules(*steps):
    return [
        {"type": f"sentence_transformers.models.{step}", "path": f"{n}_{step}" if n else ""}
        for n, step in enumerate(steps)
    ]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Hugging Face folder with one score, and no sentence settings."""
    folder = tmp_path_factory.mktemp("bare")
    saved(folder / "source", "regression")
    return export(folder / "source", "huggingface", folder / "model")


@pytest.fixture(scope="module")
def plain(bare):
    return Predictor(bare)


@pytest.fixture
def model_with(bare, tmp_path):
    """Adds these files to a model with the steps Transformer, Pooling (max) and Normalize."""

    def write(contents):
        folder = shutil.copytree(bare, tmp_path / "model")
        usual = {"modules.json": modules("Transformer", "Pooling", "Normalize")}
        usual[POOLING] = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": False}
        for name, content in (usual | contents).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        return folder

    return write


def vectors(results):
    return np.array([result["embedding"] for result in results])


def unit(plain, texts):
    matrix = vectors(plain.embed(texts, pooling="max"))
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def test_pooling_normalization_and_lengths_are_followed_and_exported(model_with, plain, tmp_path):
    model = model_with(
        {GENERAL: {"truncate_dim": 3}, "sentence_roberta_config.json": {"max_seq_length": 6}}
    )
    expected = unit(plain, ["a the a the", "a"])[:, :3]
    copies = [export(model, f, tmp_path / f, head="encoder") for f in ("huggingface", "checkpoint")]
    for folder in (model, *copies):
        results = Predictor(folder).embed([LONG, "a"])
        np.testing.assert_allclose(vectors(results), expected, atol=1e-6)
        assert [result["truncated"] for result in results] == [True, False]


def test_queries_and_documents_have_their_own_lengths_and_no_default_prompt(model_with, plain):
    general = {"prompts": {"topic": "the "}, "default_prompt_name": "topic"}
    lengths = {"max_seq_length": 7, "query_length": 4, "document_length": 6}
    predictor = Predictor(model_with({GENERAL: general, ENCODER: lengths}))
    results = [predictor.embed(LONG, prompt_name=name)[0] for name in ("query", "document", None)]
    results += predictor.predict("embed", LONG, prompt="a ", role="query")
    expected = unit(plain, ["a the", "a the a the", "the a the a the", "a a"])
    np.testing.assert_allclose(vectors(results), expected, atol=1e-6)


def test_the_first_format_of_index_keeps_its_reading(model_with, plain):
    general = {"prompts": {"topic": "the "}, "default_prompt_name": "topic"}
    folder = model_with({GENERAL: general, ENCODER: {"max_seq_length": 5, "query_length": 4}})
    results = Predictor(folder).handler("embed").for_first_format()(LONG, prompt_name="query")
    np.testing.assert_allclose(vectors(results), unit(plain, ["the a the"]), atol=1e-6)
    facts = b'["max", 5, false, null, "the ", "the "]'
    assert sentence_settings.digest(find_model(folder)) == hashlib.sha256(facts).hexdigest()


@pytest.mark.parametrize(
    ("keys", "length", "role_lengths"),
    [
        ({"tokenizer_args": {"model_max_length": 5, "use_fast": True}}, 5, {"query": 4}),
        ({"processor_kwargs": {"model_max_length": 5}}, 5, {"query": 4}),
        ({"processing_kwargs": {"text": {"max_length": 6, "truncation": True}}}, 6, {}),
        ({"processing_kwargs": {"text": {"max_length": 6}, "common": {"max_length": 7}}}, 7, {}),
        (
            {
                "transformer_task": "feature-extraction",
                "modality_config": {
                    "text": {"method": "forward", "method_output_name": "last_hidden_state"}
                },
                "module_output_name": "token_embeddings",
                "query_expansion": None,
            },
            9,
            {"query": 4},
        ),
    ],
)
def test_which_length_counts(model_with, keys, length, role_lengths):
    folder = model_with({ENCODER: keys | {"max_seq_length": 9, "query_length": 4}})
    settings = sentence_settings.read(find_model(folder))
    assert (settings.max_length, settings.role_lengths) == (length, role_lengths)


@pytest.mark.parametrize(
    "keys", [{"max_seq_length": 6}, {"processing_kwargs": {"text": {"max_length": 6}}}, {}]
)
def test_an_export_has_the_length_that_it_was_given(model_with, tmp_path, keys):
    flags = {"head": "encoder", "max_seq_length": 9}
    folder = export(model_with({ENCODER: keys}), "checkpoint", tmp_path / "out", **flags)
    assert Predictor(folder).max_tokens("embed") == 9


def test_keys_without_effect_change_nothing(model_with, plain):
    model = model_with(
        {ENCODER: {"do_lower_case": True, "model_args": {"add_pooling_layer": False}}}
    )
    settings = {"do_lower_case": True, "split_special_tokens": False}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    predictor = Predictor(model)
    whole, cut = vectors(predictor.embed(["A [SEP] boat", "a [sep] boat"]))
    assert np.abs(whole - cut).max() > 1e-3
    np.testing.assert_allclose([cut], unit(plain, ["a [sep] boat"]), atol=1e-6)


def test_the_similarity_is_read(model_with):
    folder = model_with({GENERAL: {"similarity_fn_name": "dot"}})
    assert sentence_settings.read(find_model(folder)).similarity == "dot"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (GENERAL, {"truncate_dim": 0}, "truncate_dim"),
        (GENERAL, {"prompts": ["a"]}, "unknown form"),
        (POOLING, {"pooling_mode": "lasttoken"}, "its pooling is lasttoken"),
        ("modules.json", modules("Transformer", "Pooling", "LayerNorm"), "Pooling, LayerNorm"),
        (
            "modules.json",
            [*modules("Transformer"), {"type": "a.b.Pooling", "path": "../other"}],
            "outside its folder",
        ),
        (
            "modules.json",
            [{"type": "own.Transformer", "path": ""}, modules("Transformer", "Pooling")[1]],
            "code of the model's own",
        ),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        (
            ENCODER,
            {"tokenizer_args": {"truncation_side": "left"}},
            "tokenizer_args.truncation_side",
        ),
        (ENCODER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (ENCODER, {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        (ENCODER, {"query_expansion": {"strategy": "fixed"}}, "query_expansion"),
        (ENCODER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(model_with, name, content, words):
    with pytest.raises(ValueError, match=f"{re.escape(words)}.*Give --pooling"):
        sentence_settings.read(find_model(model_with({name: content})))


def test_an_export_is_refused_as_its_model_is_and_both_take_a_pooling(model_with, plain, tmp_path):
    model = model_with({"modules.json": modules("Transformer", "Pooling", "LayerNorm")})
    predictor = Predictor(export(model, "checkpoint", tmp_path / "out"))
    with pytest.raises(ValueError, match="Pooling, LayerNorm"):
        predictor.embed(TEXTS)
    assert predictor.embed(TEXTS, pooling="max") == plain.embed(TEXTS, pooling="max")


def cross_encoder(activation):
    general = {"model_type": "CrossEncoder", "activation_fn": f"torch.nn.modules.{activation}"}
    general |= {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    return {
        "modules.json": modules("Transformer"),
        GENERAL: general,
        ENCODER: {"max_seq_length": 7},
    }


def test_a_cross_encoders_prompt_length_and_sigmoid_are_followed(model_with, plain):
    (result,) = Predictor(model_with(cross_encoder("activation.Sigmoid"))).classify([("a", LONG)])
    score = plain.classify([("the a", "a the")])[0]["score"]
    expected = {"score": score, "probability": 1 / (1 + np.exp(-score)), "truncated": True}
    assert result == pytest.approx(expected, abs=1e-5)


def test_the_classifier_reads_as_a_cross_encoder_does(model_with, plain, tmp_path):
    model, rows = model_with(cross_encoder("activation.Sigmoid")), [{"a": "a", "b": LONG}]
    run_classifier.fine_tune(model, tmp_path / "out", predict=rows, text_columns="a,b")
    score = plain.classify([("the a", "a the")])[0]["score"]
    assert np.loadtxt(tmp_path / "out" / "test_results.tsv") == pytest.approx(score, abs=1e-5)


def test_another_activation_is_refused(model_with):
    with pytest.raises(ValueError, match="activation_fn is .*Tanh"):
        Predictor(model_with(cross_encoder("activation.Tanh"))).classify("a")


def test_half_a_cache_names_the_missing_files_and_takes_a_pooling(
    bare, plain, tmp_path, monkeypatch
):
    """transformers fetches none of the sentence settings."""
    commit = "a" * 40
    shutil.copytree(bare, tmp_path / "models--us--bert" / "snapshots" / commit)
    (tmp_path / "models--us--bert" / "refs").mkdir()
    (tmp_path / "models--us--bert" / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    predictor = Predictor("us/bert")
    with pytest.raises(ValueError, match="lacks modules.json.*Give --pooling"):
        predictor.embed(TEXTS)
    results = predictor.embed(TEXTS, pooling="max", prompt_name="query")
    assert results == plain.embed(TEXTS, pooling="max")
    assert predictor.max_tokens("classify") == 64
