"""Losses on the cosines among all of a batch's vectors [N, H]."""

from bertlib.frameworks import tf

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1
SCALE = 20.0  # of a cosine, to make it a logit

_NEVER = -1e9


def contrastive(vectors: tf.Tensor, targets: tf.Tensor, scale: float = SCALE) -> tf.Tensor:
    """The first Q rows are queries. `targets` [N, Q] says what each row is to each of them.

    A query's loss is the cross-entropy of finding a positive, averaged over its positives.
    """
    vectors = tf.math.l2_normalize(vectors, axis=1)
    logits = scale * tf.matmul(vectors, vectors[: targets.shape[1]], transpose_b=True)
    totals = tf.reduce_logsumexp(tf.where(targets == IGNORED, _NEVER, logits), axis=0)
    shares = tf.cast(targets == POSITIVE, tf.float32)
    shares /= tf.reduce_sum(shares, axis=0)
    return tf.reduce_mean(totals - tf.reduce_sum(shares * logits, axis=0))


def cosent(vectors: tf.Tensor, targets: tf.Tensor, scale: float = SCALE) -> tf.Tensor:
    """Of two pairs, that with the higher score should have the higher cosine (Su 2022).

    The pairs' first texts come first, then their second ones. `targets` [N, 1] are the scores.
    """
    first, second = tf.split(tf.math.l2_normalize(vectors, axis=1), 2)
    logits, scores = scale * tf.reduce_sum(first * second, axis=1), tf.split(targets[:, 0], 2)[0]
    excess = tf.where(scores[:, None] < scores, logits[:, None] - logits, _NEVER)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(excess, [-1])], 0))
