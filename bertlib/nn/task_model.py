"""The contract of an encoder with a head, and what several heads share."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertlib.errors import UserError
from bertlib.frameworks import ops, tf
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode
from bertlib.nn.model_inputs import read_inputs
from bertlib.nn.pretrained import PretrainedModel, Record, Tensors
from bertlib.storage.metadata import ModelMetadata
from bertlib.storage.weights import Weights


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


class TokenModel(TaskModel):
    """Its head reads every token, and not the pooled output."""

    def __init__(self, encoder: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bert, self.config = encoder, encoder.config
        self.bert.freeze_pooler()

    def token_vectors(
        self, inputs: Tensors, mode: Mode, is_needed: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The last layer's output [B, L, H].

        An unpadded mode computes it only where `is_needed` [B, L], by default at all real tokens.
        """
        _, mask, _ = read_inputs(inputs, self.config.length_limit())
        positions = Layout(mask).row_positions()
        return self.bert.encode(inputs, mode, positions, mask if is_needed is None else is_needed)


class LabelledModel(TaskModel):
    """Its head is an output layer with a row for each label: `HEAD.weights` names its two parts."""

    problem_type: str

    def set_labels(self, num_labels: int | None, labels: Sequence[str] | None) -> None:
        self.labels = tuple(map(str, labels or ()))
        self.num_labels = num_labels or len(self.labels)
        if not self.num_labels or len(self.labels) not in (0, self.num_labels):
            raise UserError(
                f"A {self.HEAD.name} head needs num_labels or labels, which must agree."
            )

    @classmethod
    def stored_size(cls, stored: Weights) -> int | None:
        return stored.shapes.get(cls.HEAD.weights[1], [None])[0] if cls.is_in(stored) else None

    @classmethod
    def own_metadata(cls, record: Record) -> ModelMetadata:
        """Another head's labels are not this one's."""
        metadata = ModelMetadata.from_dict(record)
        is_own = not metadata.problem_type or metadata.head == cls.HEAD.name
        return metadata if is_own else ModelMetadata()

    @classmethod
    def stored_arguments(
        cls, record: Record, stored: Weights, given: dict[str, Any]
    ) -> dict[str, Any]:
        size = cls.stored_size(stored)
        if given.keys() & set(cls.HEAD.arguments) or given.get("num_labels", size) != size:
            return given
        if size is None:
            raise UserError(
                f"{stored.path} has no {cls.HEAD.name} head. Give num_labels or labels."
            )
        own = cls.own_metadata(record).to_dict()
        return {"num_labels": size} | super().stored_arguments(own, stored, given)

    def label_key(self, label: str) -> str:
        """Labels with equal keys are the same output."""
        return label

    def unfit_names(self, record: Record, stored: Weights) -> frozenset[str]:
        trained = self.own_metadata(record)
        own, theirs = (list(map(self.label_key, x or ())) for x in (self.labels, trained.labels))
        fits = (
            self.stored_size(stored) == self.num_labels
            and trained.problem_type in (None, self.problem_type)
            and (own == theirs or not own or not theirs)
        )
        return frozenset(() if fits else stored.shapes.keys() & set(self.HEAD.weights))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_labels": self.num_labels}
