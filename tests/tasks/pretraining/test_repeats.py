"""The side task of telling which tokens recur."""

import numpy as np
import pytest
from helpers import run
from training_helpers import log_of, pretraining_flags

import run_pretraining
from bertlib.frameworks import tf
from bertlib.tasks.pretraining import repeats


def test_a_token_recurs_only_within_its_document():
    batch = {
        "input_ids": [[2, 7, 7, 2, 8, 9, 3, 9, 0, 8, 0]],
        "input_mask": [[1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0]],
        "document_starts": [[0, 0, 0, 3, 3, 3, 6, 6, 6, 6, 6]],
    }
    batch = {name: tf.constant(values) for name, values in batch.items()}
    asked = repeats.asking(lambda _: (batch for _ in range(2)), 1)(0)
    vectors = tf.constant([[[1.0], [2.0], [3.0], [4.0]]])  # of columns 1, 4, 7 and 10
    losses = [
        float(repeats.row_losses(each, repeats.questions(each), vectors)[0]) for each in asked
    ]
    assert losses == pytest.approx([0, np.logaddexp(0, [-1, 2, 3]).sum()])


@pytest.mark.parametrize("objective", ["mlm", "electra"])
def test_it_joins_the_loss_in_the_last_steps(tmp_path, objective):
    flags = pretraining_flags(tmp_path, objective=objective, num_train_steps=4, learning_rate=1e-9)
    run(run_pretraining, **flags | {"output_dir": tmp_path / "plain"})
    run(run_pretraining, **flags, repeats_proportion=0.5)
    plain, both = ([line["loss"] for line in log_of(tmp_path / n)] for n in ("plain", "out"))
    assert [after - before > 0.5 for before, after in zip(plain, both, strict=True)] == [0, 0, 1, 1]
