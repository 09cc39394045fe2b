"""What users stored with commit 609a8f8 opens whole.

Everything under v1/ but data/ was written by that commit. Never make it again with later code.
"""

import json
import shutil

import pytest
import released_runs
from helpers import refusal, run
from released_runs import RUNS, SHARDS, V1, assert_same_answers
from training_helpers import assert_same_tensors, log_of, results_of

import create_pretraining_data
import export_model
import run_classifier
import run_pretraining  # noqa: F401  (these show Keras the classes of the .keras files)
import run_squad  # noqa: F401
import run_tagger  # noqa: F401
import run_translation  # noqa: F401

pytestmark = pytest.mark.as_shipped

EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return tmp_path / "v1"


@pytest.mark.parametrize("name", RUNS)
def test_an_output_folder_predicts_as_it_did(name):
    assert_same_answers(released_runs.use(V1 / name, name), EXPECTED[name])


def assert_holds(new, old):
    """Every key is still there with its value. There may be further ones."""
    for key, value in old.items():
        if isinstance(value, dict):
            assert_holds(new[key], value)
        else:
            assert new[key] == value, key


def test_a_finished_run_keeps_its_held_out_rows(here, capsys):
    released_runs.train("classifier", "classifier")
    messages = capsys.readouterr().err
    assert "Nothing was trained" in messages and "hanged" not in messages
    assert results_of(here / "classifier") == pytest.approx(results_of(V1 / "classifier"), rel=1e-5)


def test_a_sorted_training_file_holds_out_nothing(here, capsys):
    flags = {"train_file": "data/moods.csv", "output_dir": "classifier"}
    run(run_classifier, "--do_eval", max_seq_length=8, eval_fraction=0.125, **flags)
    header, *rows = (path := here / "data/moods.csv").read_text().splitlines(keepends=True)
    path.write_text("".join([header, *sorted(rows)]))
    assert "another order" in refusal(capsys, run_classifier, "--do_eval", **flags)


def test_a_stopped_run_goes_on_to_the_same_weights(here, capsys):
    released_runs.train("pretraining", "stopped")
    messages = capsys.readouterr().err
    assert "Training from step 2 to step 4" in messages and "Changed" not in messages
    assert_same_tensors(here / "stopped", here / "pretraining", 1e-4)
    assert [line["step"] for line in log_of(here / "stopped")] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".keras")])
def test_a_keras_file(name):
    import keras

    assert_same_answers(released_runs.outputs(keras.saving.load_model(V1 / name)), EXPECTED[name])


def test_a_missing_shard_is_made_as_it_was(here, capsys):
    (here / "shards" / "train-00001-of-00002").unlink()
    run(create_pretraining_data, **SHARDS)
    assert "Keeping 1 finished" in capsys.readouterr().err
    for path in (V1 / "shards").glob("train-*"):
        assert (here / "shards" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("format", ["checkpoint", "huggingface"])
def test_an_export_opens_and_can_be_replaced(here, format):
    assert_same_answers(released_runs.use(here / format, "classifier"), EXPECTED["classifier"])
    run(export_model, "--overwrite", init_checkpoint="classifier", format=format, output_dir=format)
    new, old = (json.loads((top / format / "export.json").read_text()) for top in (here, V1))
    assert set(old.pop("exported_files")) <= set(new["exported_files"])
    assert_holds(new, old)
