"""What is in an output folder stays true to its weights, and no input is lost to an output."""

import os
import shutil

import pytest
import released_runs
from helpers import refusal, run
from released_runs import V1

import run_classifier
import run_inference
import run_squad
import run_tagger
import run_translation


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return tmp_path / "v1"


@pytest.mark.parametrize(
    "script, name, action",
    [
        (run_classifier, "classifier/test_results.tsv", "predict"),
        (run_classifier, "classifier/eval_classes.tsv", "eval"),
        (run_classifier, "classifier/train_log.jsonl", "train"),
        (run_squad, "squad/predictions.json", "predict"),
        (run_tagger, "tagger/test_predictions.conll", "predict"),
        (run_translation, "translation/translations.txt", "predict"),
    ],
)
def test_an_output_never_replaces_an_input(here, capsys, script, name, action):
    (here / name).write_text("text\nmine\n")
    os.symlink(here / name, "link")
    for spelling in (name, f"data/../{name}", "link"):
        flags = {"output_dir": os.path.dirname(name), f"{action}_file": spelling}
        assert "is also an input" in refusal(capsys, script, f"--do_{action}", **flags)
    assert (here / name).read_text() == "text\nmine\n"


def test_reports_on_other_data_move_aside(here):
    folder, names = (
        here / "classifier",
        ["eval_classes.tsv", "eval_confusion.tsv", "eval_results.txt"],
    )
    for _ in range(2):  # the second time, nothing is new
        run(run_classifier, "--do_eval", output_dir=folder, eval_file="data/moods.csv")
        earlier = {path.name: path.read_bytes() for path in folder.glob("earlier_results/*/*")}
        assert earlier == {name: (V1 / "classifier" / name).read_bytes() for name in names}
        assert os.listdir(folder / "earlier_results") == ["1"]
    assert (folder / "eval_results.txt").read_bytes() != earlier["eval_results.txt"]


def test_results_do_not_stay_beside_newer_weights(here, capsys):
    folder, flags = here / "squad", {"output_dir": "squad", "predict_file": "data/squad.json"}
    run(run_squad, "--do_predict", **flags)
    assert (folder / "null_odds.json").exists()
    run(run_squad, "--do_predict", "--noversion_2_with_negative", **flags)
    assert not (folder / "null_odds.json").exists()

    predictions = (folder / "predictions.json").read_bytes()
    released_runs.train("squad", "squad", num_train_steps=3, num_warmup_steps=50, do_eval=False)
    assert not [*folder.glob("*predictions.json"), *folder.glob("eval_results*")]
    assert [p.read_bytes() for p in folder.glob("earlier_results/*/predictions.json")] == [
        predictions
    ]
    assert "Warning: The warm-up of 50 steps outlasts the run's 3" in capsys.readouterr().err


@pytest.mark.parametrize("name, is_finished", [("stopped", False), ("pretraining", True)])
def test_an_unfinished_run_is_used_with_a_warning(here, capsys, name, is_finished):
    run_inference.Predictor(name)
    assert ("reached step 2 of 4" not in capsys.readouterr().err) == is_finished
    released_runs.train("pretraining", name, do_train=False)
    assert ("is unfinished" not in capsys.readouterr().err) == is_finished
