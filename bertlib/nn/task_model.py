"""What the training loop needs from an encoder with a head."""

from collections.abc import Mapping

from bertlib.frameworks import tf
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import PretrainedModel

Tensors = Mapping[str, tf.Tensor]


class TaskModel(PretrainedModel):
    """A head gives sums of losses and their weights, never means.

    The loop can then split a batch over replicas and micro-batches, and still normalize over
    the whole of it.
    """

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        """For each term of the loss, its sum over the batch."""
        raise NotImplementedError

    def loss_weights(self, batch: Tensors) -> Tensors:
        """For each term of the loss, how many things that sum is over."""
        raise NotImplementedError

    def total_loss(self, sums: Tensors, weights: Tensors) -> tf.Tensor:
        """The loss. It must be linear in the sums, so that the parts of a batch add up."""
        return tf.add_n([sums[term] / weights[term] for term in sums])

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        """What evaluation and prediction need, with a row for each row of the batch."""
        raise NotImplementedError
