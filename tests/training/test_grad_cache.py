"""How a cached batch is cut into micro-batches."""

import numpy as np
import pytest

import modeling
import optimization
import run_classifier
from bertlib.frameworks import tf
from bertlib.nn.devices import Cluster, Shapes
from bertlib.training.grad_cache import GradCacheStep


@pytest.mark.parametrize(
    ("lengths", "parts"),
    [
        ([2] * 6, [[2, 2], [2, 2], [2, 2]]),
        ([2, 2, 2, 2, 4, 4, 8], [[2, 2, 2, 2], [4, 4], [8]]),
        ([2, 2, 2, 40], [[2, 2], [2], [40]]),
        ([2, 30, 40], [[2], [30], [40]]),
    ],
)
def test_micro_batches_share_the_tokens_and_none_is_empty(lengths, parts):
    config = modeling.BertConfig(30, 8, 2, 2, 12)
    step = GradCacheStep(
        None,
        run_classifier.BertClassifier(config, 2),
        optimization.create_optimizer(1e-3, 10, 3),
        Cluster(tf.distribute.get_strategy()),
        Shapes(40),
        seed=0,
        micro_batches=3,
    )
    batch = {"input_mask": tf.constant(np.int32(np.arange(40) < np.array(lengths)[:, None]))}
    masks = [step._micro_batch(batch, index)["input_mask"].numpy() for index in range(3)]
    assert [mask.sum(axis=1).tolist() for mask in masks] == parts
