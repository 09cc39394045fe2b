"""What commit eacb7ad stored opens whole, and its commands still give the same weights.

Everything under eacb7ad/ was written by that commit. Never make it again with later code.
"""

import json
import shutil

import eacb7ad_commands as commands
import numpy as np
import pytest
from eacb7ad_commands import FOLDER, RUNS, SEARCHES, STORED, UNFINISHED
from helpers import unpack_into
from released_runs import assert_same_answers

from run_search import SearchIndex

pytestmark = pytest.mark.as_shipped

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TOLERANCE = 1e-6
# A solver fits the head of --few_shot, and where it stops depends on the processor's rounding.
# The head's weights reach 5, and differ by 0.006 between two sets of instructions.
FITTED_HEAD_TOLERANCE = 0.03


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eacb7ad")
    unpack_into(folder, FOLDER / "files.tar.xz")
    return folder


@pytest.fixture(autouse=True)
def here(unpacked, tmp_path, monkeypatch):
    """Each test works in a copy of its own."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "eacb7ad"))
    return tmp_path / "eacb7ad"


def recorded_weights(name):
    with np.load(FOLDER / "weights.npz") as recorded:
        shapes = json.loads(recorded["shapes"].item())[name]
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
        parts = np.split(recorded[name], ends[:-1])
    return {key: part.reshape(shapes[key]) for key, part in zip(shapes, parts, strict=True)}


def assert_recorded_weights(folder, name):
    weights = commands.weights_of(folder)
    recorded = recorded_weights(name)
    assert weights.keys() == recorded.keys()
    for key in recorded:
        is_fitted = name == "few_shot" and key in ("output_weights", "output_bias")
        tolerance = FITTED_HEAD_TOLERANCE if is_fitted else TOLERANCE
        np.testing.assert_allclose(weights[key], recorded[key], rtol=0, atol=tolerance, err_msg=key)

    # The last two steps alone move each layer by far more than the tolerance.
    halfway = commands.weights_of(f"{folder}/model.ckpt-2")
    kernels = [key for key in weights if "/layer_" in key and key.endswith("/kernel")]
    assert len(kernels) >= 12
    for key in kernels:
        assert np.abs(weights[key] - halfway[key]).max() > 30 * TOLERANCE, key


@pytest.mark.parametrize("name", RUNS)
def test_a_command_gives_the_same_weights(name):
    commands.train(RUNS[name], "again", save_checkpoints_steps=2)
    assert_recorded_weights("again", name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_goes_on_to_the_same_weights(here, name):
    folder = here / "unfinished" / name
    commands.train(UNFINISHED[name], f"unfinished/{name}", save_checkpoints_steps=1)
    assert_recorded_weights(folder, name)
    assert not (folder / "model.ckpt-1.index").exists(), "it started anew"
    log = (folder / "train_log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log] == [1, 2, 3, 4]


@pytest.mark.parametrize("folder", EXPECTED["predictions"])
def test_a_model_predicts_as_it_did(folder):
    assert_same_answers(commands.predictions(folder), EXPECTED["predictions"][folder])


@pytest.mark.parametrize("name", ["split", "regression"])
def test_a_finished_run_keeps_its_held_out_rows_and_its_units(here, name):
    """Its table has each row three times, and copies lie on both sides of the split."""
    folder = here / "stored" / name
    (folder / "eval_results.txt").unlink()
    commands.train(STORED[name], f"stored/{name}")
    assert_same_answers(commands.scores_of(folder), EXPECTED["scores"][name])


@pytest.mark.parametrize("way", SEARCHES)
def test_an_index_finds_what_it_did(here, way):
    vectors = (here / "index/vectors.f32").read_bytes()
    assert_same_answers(commands.search(way), EXPECTED["searches"][way])
    assert (here / "index/vectors.f32").read_bytes() == vectors


def test_an_index_can_grow(here):
    with open("data/documents.txt", "a") as corpus:
        corpus.write("two students repaired the clock\n")
    index = SearchIndex("index", corpus="data/documents.txt", hybrid=True)
    assert index.search(["students clock"], top_k=1)[0][0]["id"] == "121"


@pytest.mark.parametrize("name", EXPECTED["keras"])
def test_a_keras_file_computes_what_it_did(name):
    assert_same_answers(commands.keras_outputs(f"keras/{name}"), EXPECTED["keras"][name])


def test_a_keras_file_keeps_its_optimizer():
    import keras

    optimizer = keras.saving.load_model("keras/compiled.keras").optimizer
    assert int(optimizer.iterations) == 2
    assert float(optimizer.learning_rate) == pytest.approx(1e-3 * (1 - 2 / 10))
