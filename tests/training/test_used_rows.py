"""Skipping the word table's unused rows gives the weights of updating all of them."""

import shutil

import numpy as np
import pytest
from helpers import run
from released_runs import V1
from training_helpers import assert_same_tensors, log_of, save_with_unused_words, tensors

import run_classifier
import run_embedder
from bertlib.training import used_rows

TABLE = "bert/embeddings/word_embeddings"
MOODS = V1 / "data" / "moods.csv"
# More steps than one pass of the decay holds, with a decay that is plain to see.
FLAGS = {"do_train": True, "num_train_steps": 36, "train_batch_size": 4, "max_seq_length": 16}
FLAGS |= {"learning_rate": 1e-3, "weight_decay": 2, "layerwise_lr_decay": 0.8}
CLASSIFIER = FLAGS | {"recipe": "bert", "train_file": MOODS, "gradient_accumulation_steps": 2}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    return save_with_unused_words(folder)


@pytest.fixture(scope="module")
def skipped(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipped")
    flags = CLASSIFIER | {"init_checkpoint": start, "save_checkpoints_steps": 35}
    with pytest.MonkeyPatch.context() as patch:
        passes = []
        decay = used_rows.UsedRows._decay
        patch.setattr(used_rows.UsedRows, "_decay", lambda *given: passes.append(decay(*given)))
        run(run_classifier, output_dir=folder, **flags)
    assert passes
    return folder


def test_a_classifier_gets_the_weights_and_moments_of_whole_updates(
    start, skipped, tmp_path, monkeypatch
):
    monkeypatch.setattr(used_rows, "LEAST_UNUSED", np.inf)
    run(run_classifier, init_checkpoint=start, output_dir=tmp_path, **CLASSIFIER)
    assert_same_tensors(skipped, tmp_path, 1e-5)
    shrinkage = tensors(skipped)[TABLE][-1] / tensors(start / "bert_model.ckpt")[TABLE][-1]
    assert np.all((shrinkage > 0.9) & (shrinkage < 0.995))


def back_to_step_35(skipped, folder):
    shutil.copytree(skipped, folder)
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-35"\n')
    for path in folder.glob("model.ckpt-36.*"):
        path.unlink()
    return folder


def test_a_resumed_run_ends_with_the_very_same_weights(skipped, tmp_path):
    folder = back_to_step_35(skipped, tmp_path / "out")
    run(run_classifier, output_dir=folder, **CLASSIFIER)
    assert_same_tensors(folder, skipped, 0)
    assert log_of(folder) == log_of(skipped)


def test_all_windows_and_the_moments_of_other_data_count_as_used():
    class Examples(list):
        def batch(self, rows):
            ids = np.array(self)[rows]
            return {"input_ids": ids[:, 0], "window_input_ids": ids, "label_ids": ids + 1}

    moment = np.zeros((9, 2))
    moment[7, 1] = 1e-20
    is_used = used_rows.find(Examples([[1, 0]] * 300 + [[4, 5]]), 9, [moment])
    assert np.flatnonzero(is_used).tolist() == [0, 1, 4, 5, 7]


def test_an_embedder_gets_the_weights_of_whole_updates(start, tmp_path, monkeypatch):
    flags = FLAGS | {"init_checkpoint": start, "train_file": MOODS, "num_train_steps": 3}
    run(run_embedder, output_dir=tmp_path / "skipped", **flags)
    monkeypatch.setattr(used_rows, "LEAST_UNUSED", np.inf)
    run(run_embedder, output_dir=tmp_path / "whole", **flags)
    assert_same_tensors(tmp_path / "skipped", tmp_path / "whole", 1e-5)
