"""A side task: does a token occur again in its document's part of the row?

Comparing two texts begins with finding the words that they share. A small model does not learn
that from a short run on masked words, nor from fine-tuning on a few thousand pairs. It does in a
few hundred steps of this task, which takes any heads that have not yet found the neighbours.

The first value of a token's last vector is the logit, so the task needs no weights of its own.
"""

import contextlib
from collections.abc import Generator
from typing import NamedTuple

from bertlib.frameworks import tf
from bertlib.nn.heads import Tensors
from bertlib.training.loop import Batches

TERM = "repeats"  # of the loss

_KEY = "asks_for_repeats"
_ASKED = slice(1, None, 3)  # the last layer is run for these columns alone


def asking(batches_from: Batches, first_asked_step: float) -> Batches:
    """The same batches, which from that step on ask the questions too."""

    def batches(first_step: int) -> Generator[Tensors, None, None]:
        with contextlib.closing(batches_from(first_step)) as plain:
            for step, batch in enumerate(plain, first_step):
                is_asked = int(step >= first_asked_step)
                yield {**batch, _KEY: tf.fill([len(batch["input_ids"]), 1], is_asked)}

    return batches


class Questions(NamedTuple):
    positions: tf.Tensor  # [B, Q]
    is_asked: tf.Tensor  # [B, Q]: 0 at padding, and before the task begins


def questions(batch: Tensors) -> Questions | None:
    """None in a run without this task."""
    if _KEY not in batch:
        return None
    is_asked = tf.cast(batch["input_mask"][:, _ASKED], tf.int32) * batch[_KEY]
    return Questions(is_asked * tf.range(tf.shape(batch["input_mask"])[1])[_ASKED], is_asked)


def loss_weights(batch: Tensors) -> dict[str, tf.Tensor]:
    asked = questions(batch)
    return {TERM: tf.cast(tf.reduce_sum(asked.is_asked), tf.float32) + 1e-6} if asked else {}


def row_losses(batch: Tensors, asked: Questions, vectors: tf.Tensor) -> tf.Tensor:
    """Each row's sum. `vectors` [B, Q, H] are those at the questions' positions."""
    ids = batch["input_ids"]
    is_token = batch["input_mask"] > 0
    starts = batch.get("document_starts", tf.zeros_like(ids))
    is_same = (ids[:, _ASKED, None] == ids[:, None]) & (starts[:, _ASKED, None] == starts[:, None])
    recurs = tf.reduce_sum(tf.cast(is_same & is_token[:, None], tf.int32), axis=2) > 1
    losses = tf.nn.sigmoid_cross_entropy_with_logits(
        tf.cast(recurs, tf.float32), tf.cast(vectors[:, :, 0], tf.float32)
    )
    return tf.reduce_sum(tf.where(asked.is_asked > 0, losses, 0.0), axis=1)
