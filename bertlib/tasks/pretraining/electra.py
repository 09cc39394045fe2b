"""ELECTRA's objective (Clark et al. 2020): telling which tokens a small masked LM has refilled.

B = rows, L = their length, P = the most masked positions in a row.
"""

from collections.abc import Mapping
from typing import Any

from bertlib.corpus.masking import restored_ids
from bertlib.frameworks import keras, ops, tf
from bertlib.nn.heads import TaskModel, Tensors, cross_entropy, token_vectors
from bertlib.nn.layers import Dense, FreshTruncatedNormal, ScopedLayer
from bertlib.nn.mode import Mode
from bertlib.tasks.pretraining import repeats
from modeling import BertConfig, BertModel, TransformerModel

_WEIGHTS = {"generator": 1.0, "discriminator": 50.0, repeats.TERM: 5.0}
_EPSILON = 1e-6
_HEAD_WIDTH = 64


def generator_config(config: BertConfig, fraction: float) -> dict[str, Any]:
    """A narrow ELECTRA of the discriminator's depth, which tells positions in the same way."""
    width = 2 * max(round(config.hidden_size * fraction / 2), 1)  # rotation needs pairs
    heads = max(n for n in range(1, max(width // _HEAD_WIDTH, 1) + 1) if width % (2 * n) == 0)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": 4 * width}
    own = {"model_type": "electra", "embedding_size": config.embedding_width(), "exact_gelu": True}
    if config.position_embedding_type == "none" and config.option("relative_attention"):
        own["position_embedding_type"] = "relative"  # DeBERTa's are in its own layers
    return vars(config) | sizes | own


class ReplacedTokenDetection(TaskModel):
    """`bert` is the discriminator. The generator shares its embeddings, and has names of its own,
    so that any other model reads the checkpoint as that of the discriminator alone.
    """

    TALLIES = ("masked", "tokens", "replaced", "flagged", "caught", "generator", "discriminator")

    def __init__(
        self,
        bert: BertModel,
        small: BertConfig,
        stack: TransformerModel,
        word_head: ScopedLayer,
        **kwargs: Any,
    ) -> None:
        """`stack` and `word_head` are the generator's, and `small` is their config."""
        super().__init__(**kwargs)
        self.bert = bert
        self.bert.freeze_pooler()
        self.config = bert.config
        width = bert.config.hidden_size
        initializer = FreshTruncatedNormal(0, small.initializer_range)
        self.generator_stack = stack
        self.generator_head = word_head
        self.projection = None
        if small.embedding_width() != small.hidden_size:
            shape = (small.embedding_width(), small.hidden_size)
            self.projection = Dense("generator/projection", shape, initializer)
        scope = "discriminator_predictions"
        activation = small.activation("gelu")
        self.transform = Dense(f"{scope}/dense", (width, width), initializer, activation)
        self.verdict = Dense(f"{scope}/dense_1", (width, 1), initializer)
        self.finish_building()

    @property
    def word_bias(self) -> keras.Variable:
        return self.generator_head.output_bias

    def head_record(self) -> dict[str, Any]:
        return {"objective": "electra"}

    def generator_logits(self, batch: Tensors, mode: Mode) -> tf.Tensor:
        """[masked tokens, words]."""
        layout = mode.layout(batch["input_mask"]).packed(batch.get("document_starts"))
        masked = mode.layout(batch["masked_lm_weights"] != 0)
        words = self.bert.embedding_lookup(layout.from_rows(batch["input_ids"]))
        segments = layout.from_rows(batch["segment_ids"])
        tokens = self.bert.embedding_postprocessor(words, segments, layout=layout, mode=mode)
        layers = self.generator_stack(
            self.projection(tokens) if self.projection else tokens,
            masked.from_rows(layout.token_at(batch["masked_lm_positions"])),
            layout=layout,
            last_layout=masked,
            mode=mode,
        )
        embedding_table = tf.convert_to_tensor(self.bert.get_embedding_table())
        return self.generator_head(layers[-1], embedding_table)

    def row_outputs(self, batch: Tensors, mode: Mode) -> dict[str, tf.Tensor]:
        """For each row, the sums of its losses and its counts."""
        weights = batch["masked_lm_weights"]
        word_ids = batch["masked_lm_ids"]
        is_token = ops.cast(batch["input_mask"], "float32")
        masked = mode.layout(weights != 0)
        logits = self.generator_logits(batch, mode)
        guesses = masked.to_rows(ops.argmax(logits, axis=-1))  # [B, P]
        word_losses = masked.to_rows(cross_entropy(masked.from_rows(word_ids), logits))

        drawn = masked.to_rows(sample(logits, masked.from_rows(batch["generator_draws"])))
        refilled = restored_ids({**batch, "masked_lm_ids": drawn})  # [B, L]
        is_replaced = ops.cast(refilled != restored_ids(batch), "float32")

        seen = {**batch, "input_ids": refilled}
        vectors = token_vectors(self.bert, seen, mode)
        layout = mode.layout(batch["input_mask"])
        scores = self.verdict(self.transform(layout.from_rows(vectors), mode=mode))[:, 0]
        scores = layout.to_rows(ops.cast(scores, "float32"))  # [B, L]
        is_flagged = ops.cast(scores > 0, "float32") * is_token
        by_token = {
            "masked": weights,
            "generator_loss": word_losses * weights,
            "generator_accuracy": ops.cast(guesses == word_ids, "float32") * weights,
            "tokens": is_token,
            "discriminator_loss": (tf.nn.softplus(scores) - scores * is_replaced) * is_token,
            "discriminator_accuracy": ops.cast(is_flagged == is_replaced, "float32") * is_token,
            "replaced": is_replaced,
            "flagged": is_flagged,
            "caught": is_flagged * is_replaced,
        }
        outputs = {name: ops.sum(values, axis=1) for name, values in by_token.items()}
        if asked := repeats.questions(batch):
            answers = tf.gather(vectors, asked.positions, batch_dims=1)
            outputs[f"{repeats.TERM}_loss"] = repeats.row_losses(seen, asked, answers)
        return outputs

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        rows = self.row_outputs(batch, mode)
        return {name.removesuffix("_loss"): ops.sum(values) for name, values in rows.items()}

    def loss_weights(self, batch: Tensors) -> Tensors:
        tokens = ops.cast(ops.sum(batch["input_mask"]), "float32")
        weights = {"generator": ops.sum(batch["masked_lm_weights"]), "discriminator": tokens}
        return weights | repeats.loss_weights(batch)

    def total_loss(self, sums: Tensors, weights: Tensors) -> tf.Tensor:
        return sum(_WEIGHTS[term] * sums[term] / (weights[term] + _EPSILON) for term in weights)

    def figures(self, tallies: Mapping[str, float]) -> dict[str, float]:
        ratios = {
            "generator_loss": ("generator", "masked"),
            "discriminator_loss": ("discriminator", "tokens"),
            "discriminator_precision": ("caught", "flagged"),
            "discriminator_recall": ("caught", "replaced"),
        }
        return {
            name: tallies[part] / (tallies[whole] or 1) for name, (part, whole) in ratios.items()
        }


def sample(logits: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """A word [T] from the softmax of each row of `logits`, for uniform `draws` [T].

    The draws come with the batch, so the number of workers does not change them.
    """
    below = tf.cumsum(tf.nn.softmax(tf.stop_gradient(logits)), axis=1)
    return tf.searchsorted(below[:, :-1], draws[:, None] * below[:, -1:], side="right")[:, 0]
