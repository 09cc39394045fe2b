"""The head for multiple choice. B = questions, C = choices, L = tokens, H = the hidden size."""

from collections.abc import Mapping
from typing import Any

import modeling
from bertlib.evaluation.metrics import MULTIPLE_CHOICE
from bertlib.frameworks import keras, ops, tf
from bertlib.inference.text_input import CHOOSE
from bertlib.models.metadata import ModelMetadata
from bertlib.nn.heads import HeadTransform, TaskModel, text_vector
from bertlib.nn.layers import OutputLayer
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import Head, Tensors
from bertlib.tasks.multiple_choice.predicting import ABSENT

_DROPOUT = 0.1
_INITIALIZER_RANGE = 0.02


@keras.saving.register_keras_serializable("bert")
class BertMultipleChoice(TaskModel):
    """BERT with one output, for a row of [CLS] question [SEP] choice [SEP].

    Calling it gives logits [rows, 1]. A softmax over those of a question's rows gives the
    probabilities of its choices.
    """

    HEAD = Head(
        MULTIPLE_CHOICE,
        weights=("cls/choice/",),
        outputs={"logits": "BC"},
        needs_pairs=True,
        hugging_face_class="ForMultipleChoice",
        tasks=(CHOOSE,),
    )

    def __init__(
        self, config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.bert = modeling.as_encoder(config)
        self.config = self.bert.config
        self.transform = HeadTransform(self.config, MULTIPLE_CHOICE, "choice", _DROPOUT)
        initializer = modeling.create_initializer(_INITIALIZER_RANGE)
        self.head = OutputLayer("cls/choice", (1, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.logits(inputs, self.bert.keras_mode(training))

    def logits(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        vectors = text_vector(self.bert, inputs, mode, MULTIPLE_CHOICE)  # [rows, H]
        return self.head(self.transform(vectors, mode=mode))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        return {"logits": self.logits(batch, mode)}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """The sum of the questions' cross-entropies.

        The batch has `input_ids` and `segment_ids` [B, L, C], so that it is split and trimmed as
        any other, and `targets` and `choice_lengths` [B, C]. An absent choice has the length 0.
        """
        choices = mode.layout(batch["choice_lengths"] > 0)  # its tokens are choices
        width = tf.shape(batch["input_ids"])[1]
        slots = tf.range(choices.batch_size * choices.length)
        slots = choices.from_rows(tf.reshape(slots, [choices.batch_size, choices.length]))
        rows = {}
        for name in ("input_ids", "segment_ids"):
            by_slot = tf.reshape(tf.transpose(batch[name], [0, 2, 1]), [-1, width])  # [B * C, L]
            rows[name] = tf.gather(by_slot, slots)
        lengths = tf.maximum(choices.from_rows(batch["choice_lengths"]), 1)
        rows["input_mask"] = tf.sequence_mask(lengths, width, tf.int32)

        logits = choices.to_rows(self.logits(rows, mode))[:, :, 0]  # [B, C]
        logits = tf.where(choices.mask, logits, ABSENT)
        losses = tf.nn.softmax_cross_entropy_with_logits(batch["targets"], logits)
        return {"examples": ops.sum(losses)}

    def head_record(self) -> dict[str, Any]:
        return {"problem_type": MULTIPLE_CHOICE}

    def take_calibration(self, metadata: ModelMetadata) -> None:
        """A temperature goes into the last layer, and so into any export."""
        if metadata.temperature:
            for weight in self.head.weights:
                weight.assign(weight / metadata.temperature)
