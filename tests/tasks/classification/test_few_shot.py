"""--few_shot: an ordinary classifier from contrastive training and a fitted head."""

import numpy as np
import pytest
from helpers import MICRO, run
from scipy import special
from sklearn.linear_model import LogisticRegression
from training_helpers import assert_same_tensors, save_small_encoder

import export_model
import run_classifier
from bertlib.tasks.classification import few_shot
from run_inference import Predictor

WORDS = ["door", "river", "storm"]
ROWS = [{"text": f"{n} {word}", "label": word} for word in WORDS for n in range(4)]
UNSEEN = [{"text": f"9 {word}", "label": word} for word in WORDS]
SETTINGS = {"few_shot": True, "train_batch_size": 6, "learning_rate": 5e-3}


def test_the_head_is_a_logistic_regression():
    random = np.random.RandomState(0)
    classes = np.arange(60) % 3
    inputs = (random.randn(60, 5) + np.eye(5)[classes] + 7).astype(np.float32)
    matrix, bias = few_shot.logistic_regression(inputs, np.eye(3, dtype=bool)[classes], False)
    penalty = few_shot._PENALTY * inputs.var(axis=0).sum()
    theirs = LogisticRegression(C=1 / penalty).fit(inputs, classes).predict_proba(inputs)
    np.testing.assert_allclose(special.softmax(inputs @ matrix + bias, axis=1), theirs, atol=0.01)


def test_it_gives_an_ordinary_classifier_and_resumes(tmp_path):
    start, out = save_small_encoder(tmp_path / "start"), tmp_path / "out"
    settings = SETTINGS | {"save_checkpoints_steps": 30}
    assert run_classifier.fine_tune(start, out, ROWS, UNSEEN, **settings)["eval_accuracy"] == 1
    run(export_model, init_checkpoint=out, format="huggingface", output_dir=tmp_path / "hf")
    for model in tmp_path / "hf", out / "model.ckpt-30":
        assert [r["label"] for r in Predictor(model).classify([r["text"] for r in UNSEEN])] == WORDS

    for path in out.glob("model.ckpt-40.*"):
        path.rename(tmp_path / path.name)
    del settings["few_shot"]  # which the folder remembers
    run_classifier.fine_tune(start, out, ROWS, **settings)
    assert_same_tensors(out / "model.ckpt-40", tmp_path / "model.ckpt-40")


def test_several_labels_on_a_family_with_another_head(tmp_path):
    keys = {"model_type": "distilbert", "type_vocab_size": 0}
    rows = [row | {"label": [row["label"], "wet"][: 1 + (row["label"] != "door")]} for row in ROWS]
    start, settings = save_small_encoder(tmp_path / "a", **keys), {"problem_type": "multi_label"}
    results = run_classifier.fine_tune(start, tmp_path / "b", rows, rows, **SETTINGS | settings)
    assert results["eval_accuracy"] == 1


def test_it_is_suggested_for_few_rows_and_refused_for_scores(tmp_path, capsys):
    with pytest.raises(ValueError, match="make no step"):
        run_classifier.fine_tune(MICRO, tmp_path, ROWS, num_train_epochs=1)
    assert "only 4 rows. --few_shot" in capsys.readouterr().err
    scores = [{"text": "a", "label": 0.5}, {"text": "b", "label": 2}]
    with pytest.raises(ValueError, match="--few_shot needs classes"):
        run_classifier.fine_tune(MICRO, tmp_path, scores, problem_type="regression", few_shot=True)
