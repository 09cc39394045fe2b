"""A linear-chain CRF: a score for each tag after each other, beside the words' own logits."""

from collections.abc import Sequence

from bertlib.frameworks import tf
from bertlib.nn.layers import ScopedLayer

TRANSITIONS = "cls/tagger/transitions"

_GAIN = 20.0  # at the encoder's learning rate, the scores would otherwise hardly move


class Crf(ScopedLayer):
    def __init__(self, size: int) -> None:
        scope, _, name = TRANSITIONS.rpartition("/")
        super().__init__(scope)
        self.table = self.new_weight(name, (size, size), "zeros")

    def transitions(self) -> tf.Tensor:
        """[from C, to C]."""
        return _GAIN * tf.convert_to_tensor(self.table)

    def losses(self, label_ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """-log p [B] of each row's tags, among all taggings. It skips negative `label_ids`."""
        transitions = self.transitions()

        def add_word(state: Sequence[tf.Tensor], word: Sequence[tf.Tensor]) -> tuple:
            # Each [B, C]: log of the summed paths into each tag, less the true path's score;
            # the last true tag; this word's true tag, or zeros; and its logits.
            (paths, last), (true, own) = state, word
            arriving = tf.reduce_logsumexp(paths[:, :, None] + transitions, axis=1)
            gain = tf.reduce_sum(true * (own + last @ transitions), axis=1, keepdims=True)
            longer = own + arriving * tf.reduce_sum(last, axis=1, keepdims=True) - gain
            is_word = tf.reduce_sum(true, axis=1, keepdims=True) > 0
            return tf.where(is_word, longer, paths), tf.where(is_word, true, last)

        tags = tf.one_hot(label_ids, transitions.shape[0])
        words = tuple(tf.transpose(values, (1, 0, 2)) for values in (tags, logits))
        paths, last = tf.foldl(add_word, words, (tf.zeros_like(tags[:, 0]),) * 2)
        return tf.reduce_logsumexp(paths, axis=1) * tf.reduce_sum(last, axis=1)
