"""Sentence models with Dense modules, against sentence-transformers. See make_files.py."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from export_helpers import edit_json, export
from helpers import unpack_into
from safetensors.numpy import load_file, save_file
from training_helpers import tensors

import modeling
import run_embedder
from bertlib import hardware
from bertlib.frameworks import keras
from bertlib.models import sentence_settings
from bertlib.models.finding import find_model
from bertlib.tokenizer.sequences import Sequences
from run_inference import Predictor
from run_search import SearchIndex

WEIGHTS = "2_Dense/model.safetensors"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    unpack_into(folder, pathlib.Path(__file__).with_name("dense_models.tar.xz"))
    return folder


@pytest.fixture
def own(models, tmp_path):
    return shutil.copytree(models / "two", tmp_path / "model")


def recorded(folder):
    by_text = json.loads((folder / "recorded.json").read_text())
    return list(by_text), np.array(list(by_text.values()))


def vectors(folder, texts, **options):
    return np.array([row["embedding"] for row in Predictor(folder).embed(texts, **options)])


def as_batch(folder, texts):
    rows = Sequences.from_texts([(text, "") for text in texts], find_model(folder).tokenizer(), 16)
    return rows.batch(np.arange(len(texts)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


def test_labse_s_layout_gives_its_vectors_also_when_saved_again(models, tmp_path):
    texts, expected = recorded(models / "labse")
    modeling.BertModel.from_pretrained(models / "labse").save_pretrained(tmp_path)
    for folder in (models / "labse", tmp_path):
        assert_close(vectors(folder, texts), expected)


def test_an_onnx_export_has_the_modules_in_its_graph_and_beside_it(models, tmp_path):
    texts, expected = recorded(models / "two")
    folder = export(models / "two", "onnx", tmp_path / "out")
    outputs = hardware.load_onnx(f"{folder}/model.onnx")(as_batch(models / "two", texts))
    assert_close(outputs["embedding"], expected)
    assert_close(vectors(folder, texts), expected)


def test_training_moves_the_modules_and_each_copy_has_the_trained_ones(models, tmp_path):
    start = models / "two"
    texts, before = recorded(start)
    pairs = [
        {"query": f"the {w}", "document": f"an old {w}"} for w in ("door", "map", "gate", "coat")
    ]
    settings = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_steps": 2}
    settings |= {"learning_rate": 1e-3, "matryoshka_dims": [9], "num_warmup_steps": 0}
    run_embedder.fine_tune(start, tmp_path / "run", pairs, **settings)

    exported = export(tmp_path / "run", "huggingface", tmp_path / "out")
    first, trained = (load_file(folder / WEIGHTS)["linear.weight"] for folder in (start, exported))
    assert 1e-4 < np.abs(trained - first).max() < 3e-3  # it went on from the model's weights
    np.testing.assert_array_equal(
        trained.T, tensors(tmp_path / "run")["cls/sentence/dense_0/kernel"]
    )
    steps = [step["path"] for step in json.loads((exported / "modules.json").read_text())]
    assert steps == ["", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize"]
    for name in ("2_Dense/config.json", "3_Dense/config.json"):
        ours, theirs = (json.loads((folder / name).read_text()) for folder in (exported, start))
        assert ours.items() <= theirs.items()

    run_embedder.BertEmbedder.from_pretrained(tmp_path / "run").save(tmp_path / "model.keras")
    after = keras.saving.load_model(tmp_path / "model.keras")(as_batch(start, texts)).numpy()
    assert np.abs(after - before).max() > 1e-3
    assert_close(vectors(tmp_path / "run", texts, normalize=False), after)


def test_an_index_has_the_modules_size_and_notices_other_weights(own, tmp_path):
    texts = ["a boat", "the door"]
    index = SearchIndex(tmp_path / "index", own, corpus=texts)
    assert index.search(["a boat"])[0][0]["score"] == pytest.approx(1, abs=1e-3)
    SearchIndex(tmp_path / "pooled", own, corpus=texts, pooling="mean")

    save_file({name: -x for name, x in load_file(own / WEIGHTS).items()}, own / WEIGHTS)
    with pytest.raises(ValueError, match="other weights"):
        SearchIndex(tmp_path / "index", own)
    assert SearchIndex(tmp_path / "pooled", own).search(["a boat"])[0]  # which never read them


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"activation_function": "torch.nn.modules.activation.SiLU"}, "activation_function"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        ({"out_features": 7}, "shapes"),
        ({"bias": False}, "shapes"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(own, keys, words):
    edit_json(own / "2_Dense/config.json", **keys)
    with pytest.raises(ValueError, match=f"2_Dense.*{words}.*Give --pooling"):
        sentence_settings.read(find_model(own))


def test_a_pickled_module_is_not_read_and_the_message_converts_it(own):
    (own / WEIGHTS).rename(own / "2_Dense/pytorch_model.bin")
    with pytest.raises(ValueError, match=f"{WEIGHTS} is missing.*weights_only=True"):
        sentence_settings.read(find_model(own))
