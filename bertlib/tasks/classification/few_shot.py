"""From a few rows a class: contrastive training, and then a linear head, as in SetFit."""

import dataclasses
from typing import Any

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.frameworks import tf
from bertlib.inference import batching
from bertlib.inference.forward import Forward
from bertlib.nn.heads import Tensors, summary_vector, text_vector
from bertlib.nn.mode import Mode
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.embedding import contrastive
from bertlib.training.trainer import Batches, Trainer

_FEW_ROWS = 20  # of the median class
_DEFAULTS = {"optimizer": "adamw", "learning_rate": 1e-4, "num_train_epochs": 5.0}
_LEAST_STEPS = 40
_GAIN = 0.1  # so small that the activation after it is nearly linear
_PENALTY, _FITTING_STEPS = 0.01, 500


class Contrastive:
    """Makes a classifier train only its encoder, on the vector that its head is built on."""

    bert: Any
    head: Any
    transform: Any

    def finish_building(self) -> None:
        super().finish_building()  # type: ignore[misc]
        self.bert.freeze_pooler()
        self.transform.trainable = self.head.trainable = False

    def vectors(self, batch: Tensors, mode: Mode) -> tf.Tensor:
        return summary_vector(self.bert, batch, mode)

    def batch_loss(self, vectors: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return contrastive.contrastive_loss(vectors, targets)

    def head_inputs(self, batch: Tensors, mode: Mode) -> Tensors:
        inputs = self.transform(text_vector(self.bert, batch, mode), mode=mode)
        return {"inputs": tf.cast(inputs, tf.float32)}


def with_defaults(settings: Any, train: Examples, problem_type: str) -> Any:
    if problem_type == REGRESSION:
        raise UserError("--few_shot needs classes, but the labels are scores. Leave it out.")
    changes: dict[str, Any] = {k: v for k, v in _DEFAULTS.items() if k not in settings.given}
    epochs = _LEAST_STEPS * settings.train_batch_size / len(train)
    if "num_train_epochs" in changes:
        changes["num_train_epochs"] = max(changes["num_train_epochs"], epochs)
    return dataclasses.replace(settings, **changes)


def suggest(train: Examples, problem_type: str) -> None:
    counts = list(train.label_counts().values())
    if problem_type != REGRESSION and (median := np.median(counts)) <= _FEW_ROWS:
        console.say(
            f"A typical class has only {median:g} rows. --few_shot, from a sentence encoder such "
            "as sentence-transformers/all-MiniLM-L6-v2, usually does much better with so few."
        )


def shuffled(train: Examples, trainer: Trainer) -> Batches:
    """With several labels a row, each set of labels is a class."""
    firsts: dict[tuple[int, ...], int] = {}
    identities = [firsts.setdefault(tuple(train.sequences[row]), row) for row in range(len(train))]
    data = contrastive.Classes(np.arange(len(train)), train.targets, np.array(identities))
    return contrastive.shuffled(data, train.sequences, trainer)


class HeadFitter:
    """Sets the layers above the encoder, so that any checkpoint is an ordinary classifier."""

    def __init__(self, train: Examples, trainer: Trainer) -> None:
        self._train, self._trainer, self._model = train, trainer, trainer.model
        size, self._fitted_step = trainer.settings.eval_batch_size, -1
        self._forward = Forward(self._model.head_inputs, trainer.shapes, size, trainer.cluster)

    def __call__(self) -> None:
        model, targets = self._model, self._train.targets
        if self._fitted_step == self._trainer.step:
            return
        self._fitted_step = self._trainer.step
        dense = model.transform.dense or model.bert.pooler
        dense.kernel.assign(_GAIN * np.eye(*dense.kernel.shape, dtype=np.float32))
        if dense.bias is not None:  # a ReLU would drop half of the values
            is_relu = model.config.family.heads["classifier"].activation == "relu"
            dense.bias.assign(np.full(dense.bias.shape, is_relu, np.float32))
        inputs = batching.outputs_in_order(self._forward, self._train.sequences)["inputs"]
        if model.problem_type == CLASSIFICATION:
            targets = targets[:, None] == np.arange(model.num_labels)
        matrix, bias = logistic_regression(inputs, targets, model.problem_type == MULTI_LABEL)
        model.head.output_weights.assign(matrix.T)
        model.head.output_bias.assign(bias)


def logistic_regression(
    inputs: np.ndarray, targets: np.ndarray, is_multi: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [H, C] and biases [C] for `targets` [rows, C] of 0 and 1, by Nesterov's method."""
    centre = inputs.mean(axis=0)
    spread = np.sqrt(np.square(inputs - centre).sum(axis=1).mean()) or np.float32(1)
    constant = np.float32(0.25)  # the input of the bias, small enough not to limit the rate
    rows = np.pad((inputs - centre) / spread, [(0, 0), (0, 1)], constant_values=constant)
    rate = 1 / (np.linalg.norm(rows, 2) ** 2 / 2 + _PENALTY)  # 1 / the largest curvature
    weights = ahead = np.zeros((rows.shape[1], targets.shape[1]), np.float32)
    for step in range(_FITTING_STEPS):
        logits = rows @ ahead
        if is_multi:
            probabilities = 0.5 + 0.5 * np.tanh(logits / 2)
        else:
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            probabilities = odds / odds.sum(axis=1, keepdims=True)
        new = ahead - rate * (rows.T @ (probabilities - targets) + _PENALTY * ahead)
        weights, ahead = new, new + step / (step + 3) * (new - weights)
    matrix = weights[:-1] / spread
    return matrix, constant * weights[-1] - centre @ matrix
