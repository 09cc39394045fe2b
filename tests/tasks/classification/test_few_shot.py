"""--few_shot: an ordinary classifier from contrastive training and a fitted head."""

import pytest
from helpers import MICRO, run
from training_helpers import assert_same_tensors, save_small_encoder

import export_model
import run_classifier
from run_inference import Predictor

WORDS = ["door", "river", "storm"]
ROWS = [{"text": f"{n} {word}", "label": word} for word in WORDS for n in range(4)]
UNSEEN = [{"text": f"9 {word}", "label": word} for word in WORDS]
SETTINGS = {"recipe": "bert", "few_shot": True, "train_batch_size": 6, "learning_rate": 5e-3}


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


def test_it_is_refused_for_scores(tmp_path):
    scores = [{"text": "a", "label": 0.5}, {"text": "b", "label": 2}]
    with pytest.raises(ValueError, match="--few_shot needs classes"):
        run_classifier.fine_tune(MICRO, tmp_path, scores, problem_type="regression", few_shot=True)
