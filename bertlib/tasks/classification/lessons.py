"""Training beyond BERT's recipe: weighted classes, smoothed labels, a teacher's, and windows.

B = rows, C = labels, W = the most windows of a text, L = their length.
"""

import dataclasses
from typing import Any

import numpy as np

from bertlib import console
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.frameworks import tf
from bertlib.nn.heads import Tensors
from bertlib.nn.mode import Mode
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.classification.long_texts import SHARE_OF_LARGEST
from bertlib.tokenizer.sequences import TOKEN_FEATURES

_WINDOWS_AT_ONCE = 64


class Lessons:
    """Batches with what each row is to teach. Rows after the `labelled` ones have no label."""

    def __init__(
        self, settings: Any, examples: Examples, labelled: int, taught: np.ndarray | None
    ) -> None:
        self._settings, self._examples, self._labelled = settings, examples, labelled
        self._taught = taught  # the teacher's logits
        source, targets = examples.source, examples.targets[:labelled]
        self._problem_type, self._size = source.problem_type, len(source.labels)
        self._counts = targets.sum(axis=0)
        if self._problem_type == CLASSIFICATION:
            self._counts = np.bincount(targets, minlength=self._size)

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        settings, texts = self._settings, self._examples.texts
        targets, weights = self._true_targets(self._examples.targets[rows])
        lesson = {"targets": targets, "weights": weights}
        if self._taught is not None:
            heat = 1 if self._problem_type == REGRESSION else settings.teacher_temperature
            share = np.where(rows < self._labelled, settings.teacher_weight, 1)[:, None]
            lesson |= {
                "weights": weights * (1 - share),
                "taught": metrics.scores_of(self._problem_type, self._taught[rows] / heat),
                "taught_weights": share * heat**2,  # as heat flattens the gradients by that much
                "heat": np.full_like(share, heat, float),
            }
        batch = {name: values.astype(np.float32) for name, values in lesson.items()}
        windows = texts.window_batch(rows) if texts.has_windows else {}
        return self._examples.batch(rows) | batch | windows

    def _true_targets(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[B, C], and their weights [B, C or 1], whose mean over the data is 1."""
        counts, total = self._counts, self._labelled
        if self._problem_type == REGRESSION:
            return labels[:, None], np.ones((len(labels), 1))
        if self._problem_type == MULTI_LABEL:  # each label is a choice between two
            targets, choices, alike = labels, 2, np.where(labels, counts, total - counts)
        else:
            targets, choices = labels[:, None] == np.arange(self._size), self._size
            alike = counts[labels, None]
        weights = total / (choices * np.maximum(alike, 1))
        smoothing, is_balanced = self._settings.label_smoothing, self._settings.class_weights
        smooth = targets * (1 - smoothing) + smoothing / choices
        return smooth, weights if is_balanced else np.ones_like(weights)


def are_needed(settings: Any, train: Examples) -> bool:
    flags = [name for name in ("class_weights", "label_smoothing") if getattr(settings, name)]
    if flags and train.source.problem_type == REGRESSION:
        raise UserError(f"--{flags[0]} needs classes, but the labels are scores. Leave it out.")
    return bool(flags or settings.teacher or train.texts.has_windows)


def start_at_frequencies(bias: Any, train: Examples) -> None:
    """Sets a new head's bias to the best constant guess. Each count gets one more, to be finite."""
    problem_type, targets = train.source.problem_type, train.targets
    if np.any(bias.numpy()):
        console.say("The head is trained already, so --frequency_bias leaves it as it is.")
    elif problem_type == REGRESSION:
        bias.assign([targets.mean()])
    elif problem_type == MULTI_LABEL:
        counts = targets.sum(axis=0)
        bias.assign(np.log((counts + 1) / (len(targets) - counts + 1)))
    else:
        counts = np.bincount(targets, minlength=bias.shape[0]) + 1
        bias.assign(np.log(counts / counts.sum()))


def within_memory(settings: Any, train: Examples, replicas: int) -> Any:
    """Splits a batch until a part has few enough windows, unless the user has said how."""
    rows, most = settings.train_batch_size // replicas, train.texts.counts.max()
    if most == 1 or "gradient_accumulation_steps" in settings.given:
        return settings
    sizes = range(max(_WINDOWS_AT_ONCE // most, 1), 0, -1)
    size = next(size for size in sizes if rows % size == 0)
    console.say(f"A text has up to {most} windows, so {size} text(s) are computed at once.")
    return dataclasses.replace(settings, gradient_accumulation_steps=max(rows // size, 1))


class Pupil:
    """Makes a classifier train on the batches of `Lessons`."""

    logits: Any
    problem_type: str

    def loss_sums(self, batch: Tensors, mode: Mode) -> Tensors:
        has_windows = "window_input_ids" in batch
        logits = (self._pooled_logits if has_windows else self.logits)(batch, mode)
        losses = batch["weights"] * self._losses_by_label(batch["targets"], logits)
        if "taught" in batch:
            softened = logits / batch["heat"]
            losses += batch["taught_weights"] * self._losses_by_label(batch["taught"], softened)
        return {"examples": tf.reduce_sum(losses)}

    def _losses_by_label(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """[B, C]. A row's sum is its loss."""
        if self.problem_type == CLASSIFICATION:
            return -targets * tf.nn.log_softmax(logits)
        if self.problem_type == MULTI_LABEL:
            return tf.nn.sigmoid_cross_entropy_with_logits(targets, logits) / logits.shape[1]
        return tf.square(logits - targets)

    def _pooled_logits(self, batch: Tensors, mode: Mode) -> tf.Tensor:
        """As `EncodedTexts.pooled`."""
        windows = mode.layout(batch["window_input_mask"][:, :, 0])  # its tokens are windows
        rows = {name: windows.from_rows(batch[f"window_{name}"]) for name in TOKEN_FEATURES}
        logits, exists = windows.to_rows(self.logits(rows, mode)), windows.mask[:, :, None]
        counts = tf.reduce_sum(tf.cast(exists, tf.float32), axis=1)
        mean = tf.reduce_sum(tf.where(exists, logits, 0.0), axis=1) / counts  # [B, C]
        largest = tf.reduce_max(tf.where(exists, logits, -1e30), axis=1)
        return mean + SHARE_OF_LARGEST[self.problem_type] * (largest - mean)
