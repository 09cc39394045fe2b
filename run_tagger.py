"""Fine-tunes BERT to give each word a tag."""

from collections.abc import Mapping, Sequence
from typing import Any

import modeling
from bertlib.errors import UserError
from bertlib.frameworks import keras, ops, tf
from bertlib.layers import OutputLayer
from bertlib.mode import Mode
from bertlib.task_model import Tensors
from bertlib.token_model import TokenModel
from bertlib.weights import Weights

TASK = "tagging"

_HEAD_DROPOUT = 0.1
_HEAD_WEIGHTS, _HEAD_BIAS = "cls/tagger/output_weights", "cls/tagger/output_bias"


@keras.saving.register_keras_serializable("bert")
class BertTagger(TokenModel):
    """BERT with one dense layer on each token. Calling it gives logits [B, L, num_labels].

    `labels` names the outputs, and may stand in for `num_labels`.
    """

    problem_type = TASK

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        num_labels: int | None = None,
        labels: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(modeling.BertModel(config), **kwargs)
        self.labels = tuple(map(str, labels or ()))
        self.num_labels = num_labels or len(self.labels)
        if not self.num_labels or len(self.labels) not in (0, self.num_labels):
            raise UserError("A tagger needs num_labels or labels, and both must agree.")
        shape = (self.num_labels, self.config.hidden_size)
        self.head = OutputLayer("cls/tagger", shape, modeling.create_initializer())
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None) -> tf.Tensor:
        vectors = self.token_vectors(inputs, mode, is_needed)
        return self.head(mode.dropout(vectors, _HEAD_DROPOUT, "tagger"))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"logits": self.logits(batch, mode)}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """`label_ids` [B, L or more] is negative wherever no word's first piece is."""
        label_ids = batch["label_ids"][:, : ops.shape(batch["input_ids"])[1]]
        is_labelled = label_ids >= 0
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            ops.maximum(label_ids, 0), self.logits(batch, mode, is_labelled)
        )
        return {"words": ops.sum(ops.where(is_labelled, losses, 0.0))}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"words": ops.sum(ops.cast(batch["label_ids"] >= 0, "float32"))}

    def head_record(self) -> dict[str, Any]:
        return {"task": TASK, "problem_type": TASK, "labels": list(self.labels)}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        if given.keys() & {"num_labels", "labels"}:
            return given
        if _HEAD_BIAS not in stored.shapes:
            raise UserError(f"{stored.path} has no tagging head. Give num_labels or labels.")
        return {"num_labels": stored.shapes[_HEAD_BIAS][0], "labels": _labels_in(record)} | given

    def unfit_names(self, record: dict[str, Any], stored: Weights) -> frozenset[str]:
        stored_labels = _labels_in(record)
        is_renamed = self.labels and stored_labels and self.labels != stored_labels
        if stored.shapes.get(_HEAD_BIAS) == (self.num_labels,) and not is_renamed:
            return frozenset()
        return frozenset({_HEAD_WEIGHTS, _HEAD_BIAS} & stored.shapes.keys())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_labels": self.num_labels, "labels": list(self.labels)}


def _labels_in(record: Mapping[str, Any]) -> tuple[str, ...]:
    """A model's tags. The labels of a classifier are none."""
    return tuple(record.get("labels") or ()) if record.get("problem_type") == TASK else ()
