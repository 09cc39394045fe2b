"""Fine-tunes BERT to find the answer to a question in a passage."""

from collections.abc import Mapping
from typing import Any

import modeling
from bertlib.frameworks import keras, ops, tf
from bertlib.layers import OutputLayer
from bertlib.mode import Mode
from bertlib.task_model import Tensors
from bertlib.token_model import TokenModel
from bertlib.weights import Weights

TASK = "squad"

_HEAD_INITIALIZER_RANGE = 0.02  # whatever the config says
_PADDING_LOGIT = -1e9


@keras.saving.register_keras_serializable("bert")
class BertQuestionAnswerer(TokenModel):
    """BERT with two scores for each token. Calling it gives start_logits and end_logits [B, L].

    `version_2_with_negative` records whether the model may say that there is no answer.
    """

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any],
        version_2_with_negative: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(modeling.BertModel(config), **kwargs)
        self.version_2_with_negative = version_2_with_negative
        initializer = modeling.create_initializer(_HEAD_INITIALIZER_RANGE)
        self.head = OutputLayer("cls/squad", (2, self.config.hidden_size), initializer)
        self.finish_building()

    def call(self, inputs: Tensors, training: bool = False) -> Tensors:
        return self.row_outputs(inputs, self.bert.keras_mode(training))

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        logits = self.head(self.token_vectors(batch, mode))  # [B, L, 2]
        return {"start_logits": logits[:, :, 0], "end_logits": logits[:, :, 1]}

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        outputs, is_token = self.row_outputs(batch, mode), ops.cast(batch["input_mask"], "bool")
        start_losses, end_losses = (
            tf.nn.sparse_softmax_cross_entropy_with_logits(
                batch[f"{side}_positions"],
                ops.where(is_token, outputs[f"{side}_logits"], _PADDING_LOGIT),
            )
            for side in ("start", "end")
        )
        return {"windows": ops.sum(start_losses + end_losses) / 2}

    def loss_weights(self, batch: Tensors) -> Tensors:
        return {"windows": ops.cast(ops.shape(batch["input_ids"])[0], "float32")}

    def head_record(self) -> dict[str, Any]:
        return {"task": TASK, "version_2_with_negative": self.version_2_with_negative}

    @classmethod
    def stored_arguments(
        cls, record: dict[str, Any], stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        return {"version_2_with_negative": record.get("version_2_with_negative", False)} | given

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"version_2_with_negative": self.version_2_with_negative}
