"""What the models share whose head reads every token, and not the pooled output."""

from typing import Any

from bertlib.frameworks import ops, tf
from bertlib.nn.mode import Mode
from bertlib.nn.model_inputs import read_inputs
from bertlib.nn.task_model import TaskModel, Tensors


class TokenModel(TaskModel):
    def __init__(self, encoder: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bert, self.config = encoder, encoder.config
        self.bert.pooler.trainable = False  # it gets no gradient, and so needs no moments

    def token_vectors(
        self, inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The last layer's output [B, L, H].

        An unpadded mode computes it only where `is_needed` [B, L], by default at all real tokens.
        """
        ids, mask, _ = read_inputs(inputs, self.config.length_limit())
        positions = ops.zeros_like(ids) + ops.arange(ops.shape(ids)[1], dtype="int32")
        return self.bert.encode(inputs, mode, positions, mask if is_needed is None else is_needed)
