"""The contract of an encoder with a head, and what several heads share."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bertlib.errors import UserError
from bertlib.frameworks import ops, tf
from bertlib.nn.layers import Dense, FreshTruncatedNormal, LayerNorm, OutputLayer, ScopedLayer
from bertlib.nn.layout import Layout, read_inputs
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import PretrainedModel, Tensors

if TYPE_CHECKING:
    from bertlib.models.metadata import ModelMetadata
    from bertlib.models.weights import Weights
    from modeling import BertConfig, BertModel


class TaskModel(PretrainedModel):
    """A head gives sums of losses and their weights, never means.

    The loop can then split a batch over replicas and micro-batches, and still normalize over
    the whole of it. By default the loss is the mean of the rows' "loss".
    """

    TALLIES: tuple[str, ...] = ()  # those of `loss_sums` from which `figures` are made

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        """What evaluation and prediction need, with a row for each row of the batch."""
        raise NotImplementedError

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """For each term of the loss, its sum over the batch."""
        return {"examples": ops.sum(self.row_outputs(batch, mode)["loss"])}

    def loss_weights(self, batch: Tensors) -> Tensors:
        """For each term of the loss, how many things that sum is over."""
        return {"examples": ops.cast(ops.shape(batch["input_ids"])[0], "float32")}

    def total_loss(self, sums: Tensors, weights: Tensors) -> tf.Tensor:
        """The loss. It must be linear in the sums, so that the parts of a batch add up."""
        return tf.add_n([sums[term] / weights[term] for term in sums])

    def figures(self, tallies: Mapping[str, float]) -> dict[str, float]:
        """What is logged beside the loss."""
        return {}

    @property
    def inference_task(self) -> str | None:
        """Which of the head's tasks this model serves."""
        return next(iter(self.HEAD.tasks), None)


class LabelledModel(TaskModel):
    """Its head is an output layer with a row for each label: `HEAD.weights` names its two parts."""

    bert: "BertModel"
    transform: "HeadTransform"
    head: OutputLayer
    problem_type: str

    def set_labels(self, num_labels: int | None, labels: Sequence[str] | None) -> None:
        """Keeps the outputs' number and their names, of which one may be left out."""
        self.labels = tuple(map(str, labels or ()))
        self.num_labels = num_labels or len(self.labels)
        if not self.num_labels or len(self.labels) not in (0, self.num_labels):
            raise UserError(
                f"A {self.HEAD.name} head needs num_labels or labels, which must agree."
            )

    @classmethod
    def stored_size(cls, stored: "Weights") -> int | None:
        """The number of outputs of a checkpoint's head, or None if it has none of this kind."""
        bias = cls.HEAD.weights[1]
        return stored.shapes[bias][0] if cls.is_in(stored) and bias in stored.shapes else None

    @classmethod
    def stored_arguments(
        cls, metadata: "ModelMetadata", stored: "Weights", given: dict[str, Any]
    ) -> dict[str, Any]:
        size = cls.stored_size(stored)
        if given.keys() & set(cls.HEAD.arguments) or given.get("num_labels", size) != size:
            return given
        if size is None:
            raise UserError(
                f"{stored.path} has no {cls.HEAD.name} head. Give num_labels or labels."
            )
        own = metadata.of_head(cls.HEAD.name)
        return {"num_labels": size} | super().stored_arguments(own, stored, given)

    def label_key(self, label: str) -> str:
        """Labels with equal keys are the same output."""
        return label

    def unfit_names(self, metadata: "ModelMetadata", stored: "Weights") -> frozenset[str]:
        trained = metadata.of_head(self.HEAD.name)
        own = [self.label_key(label) for label in self.labels]
        theirs = [self.label_key(label) for label in trained.labels or ()]
        fits = (
            self.stored_size(stored) == self.num_labels
            and trained.problem_type in (None, self.problem_type)
            and (own == theirs or not own or not theirs)
        )
        return frozenset(() if fits else stored.shapes.keys() & set(self.HEAD.weights))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_labels": self.num_labels}


class HeadTransform(ScopedLayer):
    """What lies between the encoder and a head's last layer.

    That is dropout alone in BERT. Its descendants put a dense layer before it, and some a norm.
    """

    def __init__(self, config: "BertConfig", head: str, site: str, rate: float = 0.0) -> None:
        """`site` names the dropout, and `rate` holds where the config has no key for it."""
        form = config.family.heads[head]
        super().__init__(form.scope)
        self.dense = self.norm = None
        if form.activation:
            self.dense = transform_dense(config, form.scope, config.hidden_size, form.activation)
        if form.has_norm:
            self.norm = LayerNorm.of(config, form.scope)
        self.site = site
        self.drops_input = form.drops_input
        rates = (getattr(config, key, None) for key in form.dropout)
        self.dropout_rate = next((own for own in rates if own is not None), rate)
        self.input_rate = self.dropout_rate
        if form.input_dropout:
            self.input_rate = config.option(form.input_dropout)

    def call(self, vectors: tf.Tensor, *, mode: Mode) -> tf.Tensor:
        if self.drops_input:
            vectors = mode.dropout(vectors, self.input_rate, self.scope)
        if self.dense is not None:
            vectors = self.dense(vectors)
        if self.norm is not None:
            vectors = self.norm(vectors)
        return mode.dropout(vectors, self.dropout_rate, self.site)


def transform_dense(config: "BertConfig", scope: str, width: int, activation: str | None) -> Dense:
    """A head's first dense layer. Without an `activation` it has the encoder's."""
    return Dense(
        f"{scope}/dense",
        (config.hidden_size, width),
        FreshTruncatedNormal(stddev=config.initializer_range),
        config.activation(activation),
        config.option("classifier_bias"),
    )


def token_vectors(
    bert: "BertModel", inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None
) -> tf.Tensor:
    """The last layer's output [B, L, H].

    An unpadded mode computes it only where `is_needed` [B, L], by default at all real tokens.
    """
    _, mask, _ = read_inputs(inputs, bert.config.length_limit())
    positions = Layout(mask).row_positions()
    return bert.encode(inputs, mode, positions, mask if is_needed is None else is_needed)


def text_vector(
    bert: "BertModel", inputs: Tensors, mode: Mode, head: str = "classifier"
) -> tf.Tensor:
    """[B, H]: what a head for whole texts reads. One without a dense layer has the pooler."""
    if not bert.config.family.heads[head].activation:
        return bert.pool(inputs, mode)
    return summary_vector(bert, inputs, mode)


def summary_vector(bert: "BertModel", inputs: Tensors, mode: Mode) -> tf.Tensor:
    """[B, H]: the same, but before any pooler."""
    if bert.config.option("classifier_pooling") == "cls":
        return bert.encode(inputs, mode, bert.summary_position(inputs))[:, 0]
    _, mask, _ = read_inputs(inputs, bert.config.length_limit())
    tokens = bert.encode(inputs, mode, Layout(mask).row_positions(), mask)
    shares = ops.cast(mask, "float32")[:, :, None]
    shares /= ops.maximum(ops.sum(shares, axis=1, keepdims=True), 1.0)
    return ops.sum(ops.cast(tokens, "float32") * shares, axis=1)


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor, smoothing: float = 0.0) -> tf.Tensor:
    """The loss [T] of `labels` [T] under float32 `logits` [T, words].

    `smoothing` is the share of the target that is spread evenly over all words.
    Over a whole vocabulary on a CPU, this takes a third of the time of TensorFlow's own op.
    """
    labels = tf.cast(labels, tf.int32)
    places = tf.stack([tf.range(tf.shape(labels)[0]), labels], axis=1)

    @tf.custom_gradient
    def losses(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        shifted = logits - tf.reduce_max(logits, axis=1, keepdims=True)
        label_scores = tf.gather_nd(shifted, places)
        if smoothing:
            label_scores += smoothing * (tf.reduce_mean(shifted, axis=1) - label_scores)
        with tf.control_dependencies([label_scores]):  # then exp can overwrite its input
            odds = tf.exp(shifted)
        totals = tf.reduce_sum(odds, axis=1)

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            for_all = odds * (gradient / totals)[:, None]
            if smoothing:
                for_all -= gradient[:, None] * (smoothing / logits.shape[1])
            return tf.tensor_scatter_nd_sub(for_all, places, gradient * (1 - smoothing))

        return tf.math.log(totals) - label_scores, backward

    return losses(logits)
