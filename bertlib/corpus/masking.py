"""Choosing new masked positions for a batch of pre-training records, in TensorFlow ops.

The rules are those of create_pretraining_data.py. B = rows, L = their length, P = the most
predictions in a row.
"""

from collections.abc import Mapping

import numpy as np

from bertlib.frameworks import tf
from bertlib.tokenizer.interface import Tokenizer

Tensors = Mapping[str, tf.Tensor]


def restored_ids(batch: Tensors) -> tf.Tensor:
    """[B, L]: the text as it was before any masking."""
    if "masked_lm_ids" not in batch:
        return tf.convert_to_tensor(batch["input_ids"])
    ids, positions, originals = (
        tf.cast(batch[name], tf.int32)
        for name in ("input_ids", "masked_lm_positions", "masked_lm_ids")
    )
    # Unused predictions go to a spare column, which keeps all shapes fixed for XLA.
    columns = tf.where(batch["masked_lm_weights"] > 0, positions, tf.shape(ids)[1])
    rows = tf.zeros_like(columns) + tf.range(tf.shape(ids)[0])[:, None]
    places = tf.stack([rows, columns], axis=2)
    return tf.tensor_scatter_nd_update(tf.pad(ids, [[0, 0], [0, 1]]), places, originals)[:, :-1]


class Masker:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        masked_lm_prob: float,
        whole_words: bool,
        most: int | None = None,  # P, by default as in the batch
        for_electra: bool = False,  # 85% are masked and 15% stay. The generator gets the last draw.
    ) -> None:
        self._most, self._for_electra = most, for_electra
        tokens = [tokenizer.inv_vocab.get(index, "") for index in range(vocab_size)]
        self._tokenizer = tokenizer
        self._tokens = np.array(tokens, object)
        if whole_words:
            tokenizer.continuations([])  # tf.data would bury the message for a missing splitter
        unmasked = tokenizer.unmasked_tokens()
        self._mask = tokenizer.special_id("mask")
        self._is_maskable = tf.constant([token not in unmasked for token in tokens])
        self._continues_word = tf.constant(list(map(tokenizer.continues_word, tokens)))
        # Beyond the model's table there can be only blank lines.
        ids = tokenizer.convert_tokens_to_ids(tokenizer.random_tokens())
        self._replacements = tf.constant([index for index in ids if index < vocab_size])
        self._share, self._whole_words = masked_lm_prob, whole_words

    def __call__(self, batch: Tensors, draws: tf.Tensor) -> dict[str, tf.Tensor]:
        """`draws` [B, L, 3] are uniform: for the choice, the treatment and the random token."""
        ids = restored_ids(batch)
        choice, treatment, replacement = tf.unstack(draws, 3, axis=2)
        most = self._most or batch["masked_lm_ids"].shape[1]
        length = tf.cast(tf.reduce_sum(batch["input_mask"], axis=1), tf.float64)
        quota = tf.clip_by_value(tf.cast(tf.round(length * self._share), tf.int32), 1, most)  # [B]
        is_candidate = (batch["input_mask"] > 0) & tf.gather(self._is_maskable, ids)
        if self._whole_words:
            is_chosen = self._choose_words(ids, is_candidate, choice, quota)
        else:
            rank = tf.argsort(tf.argsort(tf.where(is_candidate, choice, 2.0)))
            is_chosen = is_candidate & (rank < quota[:, None])

        count = tf.size(self._replacements)
        index = tf.minimum(tf.cast(replacement * tf.cast(count, tf.float32), tf.int32), count - 1)
        other = tf.where(treatment < 0.9, ids, tf.gather(self._replacements, index))
        masked_share, other = (0.85, ids) if self._for_electra else (0.8, other)
        shown = tf.where(treatment < masked_share, self._mask, other)

        # A stable sort brings the chosen positions to the front, in ascending order.
        is_spare = tf.pad(tf.cast(~is_chosen, tf.int32), [[0, 0], [0, most]], constant_values=1)
        positions = tf.argsort(is_spare, stable=True)[:, :most]  # [B, P]
        is_used = 1 - tf.gather(is_spare, positions, batch_dims=1)
        positions *= is_used
        if self._for_electra:
            batch = {**batch, "generator_draws": tf.gather(replacement, positions, batch_dims=1)}
        return dict(batch) | {
            "input_ids": tf.where(is_chosen, shown, ids),
            "masked_lm_positions": positions,
            "masked_lm_ids": tf.gather(ids, positions, batch_dims=1) * is_used,
            "masked_lm_weights": tf.cast(is_used, tf.float32),
        }

    def _continuations(self, ids: tf.Tensor) -> tf.Tensor:
        """[B, L]: whether a token belongs to the word before it."""
        if not self._tokenizer.word_splitter:
            return tf.gather(self._continues_word, ids)

        def by_splitter(rows: np.ndarray) -> np.ndarray:
            return np.array(list(map(self._tokenizer.continuations, self._tokens[rows].tolist())))

        found = tf.numpy_function(by_splitter, [ids], tf.bool, stateful=False)
        return tf.ensure_shape(found, ids.shape)

    def _choose_words(
        self, ids: tf.Tensor, is_candidate: tf.Tensor, choice: tf.Tensor, quota: tf.Tensor
    ) -> tf.Tensor:
        """Takes words in random order, and skips each that would exceed the quota."""
        candidates = tf.cast(is_candidate, tf.int32)
        is_first = tf.cumsum(candidates, axis=1) == 1
        starts_word = is_candidate & (is_first | ~self._continuations(ids))
        word = tf.cumsum(tf.cast(starts_word, tf.int32), axis=1) * candidates  # [B, L], 0 for none
        sizes = tf.math.bincount(word, candidates, minlength=ids.shape[1], axis=-1)  # [B, words]
        sizes = tf.ensure_shape(sizes, [ids.shape[0], None])
        order = tf.argsort(choice)

        def spend(left: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
            return tf.where(size <= left, left - size, left)

        left_after = tf.scan(spend, tf.transpose(tf.gather(sizes, order, batch_dims=1)), quota)
        is_taken = tf.transpose(left_after < tf.concat([quota[None], left_after[:-1]], axis=0))
        is_word_taken = tf.gather(is_taken, tf.argsort(order), batch_dims=1)
        return is_candidate & tf.gather(is_word_taken, word, batch_dims=1)
