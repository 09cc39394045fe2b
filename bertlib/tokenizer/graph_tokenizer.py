"""BERT's exact tokenizer as a tf.Module, for tf.data pipelines and SavedModels."""

from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.tokenizer import vocabulary
from bertlib.tokenizer.graph_wordpiece import PieceCutter
from bertlib.tokenizer.graph_words import WordSplitter
from bertlib.tokenizer.interface import PLAIN, Style


class GraphTokenizer(tf.Module):
    """Gives the ids of `FullTokenizer.tokenize`. It needs no custom op, asset or initializer."""

    def __init__(
        self,
        vocab_file: str,
        vocab: dict[str, int],
        lower_case: bool,
        unk_token: str,
        max_word_length: int,
        style: Style = PLAIN,
    ) -> None:
        super().__init__()
        vocabulary.require_tokens(vocab, [unk_token], vocab_file)
        if style.separators > 1 or style.cuts_left:
            raise UserError("A graph frames texts only as BERT does, and cuts them at the end.")
        self._vocab_file, self._frame_tokens = vocab_file, (style.special.cls, style.special.sep)
        self._has_segments, self._favours_longer = style.has_segments, style.favours_longer
        self._frame_ids = {name: vocab[name] for name in self._frame_tokens if name in vocab}
        with tf.init_scope(), tf.device("CPU"):
            self._split = WordSplitter(lower_case)
            self._cut = PieceCutter(vocab, unk_token, max_word_length)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor | tf.Tensor:
        """Strings [...] to ragged int32 ids [..., None]. A scalar gives a plain vector."""
        texts = _as_strings(texts)
        ids = self._encode(tf.reshape(texts, [-1]))
        if texts.shape.rank == 0:
            return ids.values
        shape = tf.shape(texts, tf.int64)
        for axis in reversed(range(1, texts.shape.rank)):
            ids = tf.RaggedTensor.from_uniform_row_length(
                ids, shape[axis], tf.reduce_prod(shape[:axis])
            )
        return ids

    def pack(
        self,
        text_a: tf.Tensor,
        text_b: tf.Tensor | None = None,
        max_seq_length: int = 128,
        pad_to_longest: bool = False,
    ) -> dict[str, tf.Tensor]:
        """A model's three inputs, each int32 [..., max_seq_length], cut as the classifier's are.

        A `text_b` without tokens makes a single text.
        """
        vocabulary.require_tokens(self._frame_ids, self._frame_tokens, self._vocab_file)
        if max_seq_length < 3:
            raise UserError(f"max_seq_length is {max_seq_length}, but must be at least 3.")
        text_a = _as_strings(text_a)
        text_b = tf.zeros_like(text_a) if text_b is None else _as_strings(text_b)
        if not text_a.shape.is_compatible_with(text_b.shape):
            raise UserError(f"text_b has the shape {text_b.shape}, but text_a has {text_a.shape}.")
        # Stacking also refuses unequal batches whose sizes are known only when the graph runs.
        pairs = tf.reshape(tf.stack([text_a, text_b], axis=-1), [-1])
        inputs = self._frame(self._encode(pairs), max_seq_length, pad_to_longest)
        shape = tf.concat([tf.shape(text_a), tf.shape(inputs["input_ids"])[1:]], 0)
        known_shape = [*text_a.shape, None if pad_to_longest else max_seq_length]
        return {
            name: tf.ensure_shape(tf.reshape(values, shape), known_shape)
            for name, values in inputs.items()
        }

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def _encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        ids, rows = self._cut(self._split(texts))
        return tf.RaggedTensor.from_value_rowids(
            ids, rows, tf.size(texts, tf.int64), validate=False
        )

    def _frame(
        self, ids: tf.RaggedTensor, max_length: int, pad_to_longest: bool
    ) -> dict[str, tf.Tensor]:
        """[CLS] A [SEP] B [SEP], from rows that are A and B in turn."""
        starts = tf.cast(ids.row_starts(), tf.int32)[:, None]
        lengths = tf.cast(ids.row_lengths(), tf.int32)[:, None]
        kept_a, kept_b = _fit_pair(lengths[::2], lengths[1::2], max_length, self._favours_longer)
        first_of_b = kept_a + 2  # [B, 1]
        end = first_of_b + kept_b + tf.sign(kept_b)
        position = tf.range(tf.maximum(tf.reduce_max(end), 2) if pad_to_longest else max_length)
        in_a = (position > 0) & (position <= kept_a)  # [B, L]
        in_b = (position >= first_of_b) & (position < first_of_b + kept_b)
        places = tf.where(in_a, starts[::2] + position - 1, starts[1::2] + position - first_of_b)
        # Special tokens and padding read a zero in front, which is there even if no text has ids.
        words = tf.gather(tf.pad(ids.values, [[1, 0]]), tf.where(in_a | in_b, places + 1, 0))
        frame = tf.where(position == 0, *map(self._frame_ids.get, self._frame_tokens))
        mask = tf.cast(position < end, tf.int32)
        return {
            "input_ids": tf.where(in_a | in_b, words, frame) * mask,
            "input_mask": mask,
            "segment_ids": tf.cast(position >= first_of_b, tf.int32)
            * mask
            * int(self._has_segments),
        }


def _fit_pair(
    length_a: tf.Tensor, length_b: tf.Tensor, max_length: int, favours_longer: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """interface.fit_pair, for tensors."""
    budget = max_length - 3
    odd_token = tf.cast(length_a > length_b, tf.int32) if favours_longer else 1
    room_for_a = tf.maximum(budget - length_b, (budget + odd_token) // 2)
    kept_a = tf.minimum(length_a, tf.where(length_b > 0, room_for_a, max_length - 2))
    return kept_a, tf.minimum(length_b, tf.maximum(budget - kept_a, 0))


def _as_strings(texts: tf.Tensor) -> tf.Tensor:
    texts = tf.convert_to_tensor(texts, dtype_hint=tf.string)
    if texts.dtype != tf.string:
        raise UserError(f"The tokenizer takes strings, but got {texts.dtype.name}.")
    if texts.shape.rank is None:
        raise UserError("The texts have no known rank. Give them one with tf.ensure_shape.")
    return texts
