import numpy as np
from helpers import EXPECTED

from bertlib.tasks.classification import outcome
from bertlib.training.output_folder import Outputs
from bertlib.training.run import Run
from bertlib.training.settings import TrainingSettings


def table(path):
    return [line.split("\t") for line in path.read_text().splitlines()]


def test_eval_results_are_the_originals(tmp_path):
    results = {"loss": 0.5996893, "eval_accuracy": 15 / 21, "eval_loss": np.float32(0.5992682)}
    with Run(TrainingSettings(output_dir=tmp_path, do_eval=True), Outputs()) as run:
        run.report(results)
    original = (EXPECTED / "classifier_eval_results.txt").read_bytes()
    assert (tmp_path / "eval_results.txt").read_bytes() == original


def test_test_results_are_the_originals(tmp_path):
    original = EXPECTED / "test_results.tsv"
    outcome.write_predictions(tmp_path, "", "classification", ["0", "1"], np.loadtxt(original))
    assert (tmp_path / "test_results.tsv").read_bytes() == original.read_bytes()


def test_labels_never_become_formulas(tmp_path):
    labels = ["=1+1", "-1", "@a", '"b']
    outcome.write_predictions(tmp_path, "_x", "classification", labels, [[0.7, 0.1, 0.2, 0]])
    assert table(tmp_path / "test_predictions_x.tsv") == [
        ["row", "prediction", "'=1+1", "-1", "'@a", '"""b"'],
        ["0", "'=1+1", "0.7", "0.1", "0.2", "0.0"],
    ]


def test_predictions_of_scores_and_of_several_labels(tmp_path):
    outcome.write_predictions(tmp_path, "", "regression", (), [[-0.1], [4.25]])
    assert table(tmp_path / "test_predictions.tsv")[1:] == [["0", "-0.1"], ["1", "4.25"]]
    outcome.write_predictions(tmp_path, "", "multi_label", "abc", [[0.9, 0.1, 0.6], [0.1] * 3])
    assert [row[1] for row in table(tmp_path / "test_predictions.tsv")[1:]] == ["a,c", ""]


def test_class_report(tmp_path):
    scores = np.eye(2)[[0, 1, 1, 1]]
    text = outcome.write_class_report(tmp_path, "", "classification", "ny", [0, 0, 0, 1], scores)
    assert table(tmp_path / "eval_classes.tsv")[1:] == [
        ["n", "1.0000", "0.3333", "0.5000", "3"],
        ["y", "0.3333", "1.0000", "0.5000", "1"],
    ]
    assert table(tmp_path / "eval_confusion.tsv")[1:] == [["n", "1", "2"], ["y", "0", "1"]]
    assert "0.3333" in text


def test_class_report_of_several_labels(tmp_path):
    targets = np.array([1] * 1 + [0] * 2 + [1] * 3 + [0] * 4)[:, None]
    scores = np.array([0.9] * 3 + [0.1] * 7)[:, None]
    outcome.write_class_report(tmp_path, "", "multi_label", ["a"], targets, scores)
    assert table(tmp_path / "eval_confusion.tsv")[1] == ["a", "1", "2", "3", "4"]
