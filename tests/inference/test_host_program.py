"""A Predictor inside someone else's program."""

import os

import pytest
from helpers import MICRO

import modeling
import run_classifier
import run_inference
from bertlib.frameworks import keras


@pytest.fixture(scope="module")
def predictor():
    return run_inference.Predictor(MICRO)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_the_global_policy_changes_nothing(predictor, policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        other = run_inference.Predictor(MICRO)
        results = other.embed("The cat sat."), other.classify("The cat sat.")
        assert keras.mixed_precision.global_policy().name == policy
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert results == (predictor.embed("The cat sat."), predictor.classify("The cat sat."))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_is_told_and_the_parent_goes_on(predictor):
    before = predictor.embed("a")
    if (child := os.fork()) == 0:
        told = 0
        try:
            for use in (lambda: predictor.embed("a"), lambda: run_inference.Predictor(MICRO)):
                with pytest.raises(ValueError, match="fork.*spawn"):
                    use()
                told += 1
        finally:
            os._exit(told)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert predictor.embed("a") == before


def test_all_heads_share_one_encoder(monkeypatch):
    built, lookup = [], modeling.EmbeddingLookup
    monkeypatch.setattr(modeling, "EmbeddingLookup", lambda *a: built.append(a) or lookup(*a))
    assert (len(run_inference.Predictor(MICRO).tasks), len(built)) == (4, 1)


def test_a_model_in_memory_brings_its_vocabulary_or_needs_a_tokenizer(predictor):
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    assert run_inference.Predictor(model).classify("A cat.") == predictor.classify("A cat.")
    assert run_inference.Predictor(model.bert, tokenizer=predictor.tokenizer).tasks == ["embed"]
    with pytest.raises(ValueError, match="Give a tokenizer"):
        run_inference.Predictor(modeling.BertModel(model.config))
