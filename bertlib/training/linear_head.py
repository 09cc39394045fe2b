"""The head that fine-tuning starts from: a linear model on the frozen encoder's vectors.

N = rows, H = the hidden size, C = labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError, listed
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION, scores_of
from bertlib.frameworks import tf
from bertlib.inference import batching
from bertlib.inference.forward import Forward
from bertlib.nn.heads import LabelledModel, TaskModel, Tensors, summary_vector
from bertlib.nn.mode import Mode
from bertlib.tokenizer.sequences import Sequences
from bertlib.training.run import Run

_PENALTIES = {CLASSIFICATION: 0.1, MULTI_LABEL: 0.03, REGRESSION: 3.0}
_MOST_STEPS = 500
_LEAST_STEPS = 50
_MOST_WORK = 3e8  # rows times labels times steps
_BIAS_INPUT = np.float32(0.25)  # small enough not to limit the rate
_FOLDS = 5
_CHOICE_PENALTY = 3.0
_DROPOUT_VARIANCE = 0.1  # roughly, as a share of a value's square
_SPREAD = 0.5  # of the values that reach the pooler's activation, which is then nearly linear


class Linear(NamedTuple):
    weights: np.ndarray  # [C, H], as a head stores them
    bias: np.ndarray  # [C]

    def logits(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.weights.T + self.bias


class ChosenRows:
    """Some rows of `sequences`, for a forward pass."""

    def __init__(self, sequences: Sequences, rows: np.ndarray) -> None:
        self._sequences = sequences
        self._rows = rows
        self.lengths = sequences.lengths[rows]

    def batch(self, rows: np.ndarray, width: int | None = None) -> dict[str, np.ndarray]:
        return self._sequences.batch(self._rows[rows], width)


def head_inputs(
    run: Run, model: TaskModel, sequences: Sequences, rows: np.ndarray, resets_pooler: bool
) -> np.ndarray:
    """[rows, H]: what the last layer of a head for whole texts gets of these rows."""

    def summaries(batch: Tensors, mode: Mode) -> Tensors:
        return {"vectors": tf.cast(summary_vector(model.bert, batch, mode), tf.float32)}

    forward = Forward(summaries, run.shapes, run.settings.eval_batch_size, run.cluster)
    vectors = batching.outputs_in_order(forward, ChosenRows(sequences, rows))["vectors"]

    dense = model.transform.dense or model.bert.pooler
    assert dense is not None  # a family without a pooler has a layer in its place
    if resets_pooler:  # it was trained for something else, or never, and would lose information
        centre = vectors.mean(axis=0)
        gain = _SPREAD / max((vectors - centre).std(), 0.05)
        dense.kernel.assign(gain * np.eye(*dense.kernel.shape, dtype=np.float32))
        if dense.bias is not None:  # a ReLU would drop the values below zero
            is_tanh = model.config.family.heads[model.HEAD.name].activation in (None, "", "tanh")
            dense.bias.assign((0 if is_tanh else 2 * _SPREAD) - gain * centre)
    pooled = tf.constant(vectors)
    if not model.transform.dense:
        pooled = dense(pooled)
    return tf.cast(model.transform(pooled, mode=Mode()), tf.float32).numpy()


def fit(
    vectors: np.ndarray,
    targets: np.ndarray,
    problem_type: str,
    penalty: float | None = None,
    known: dict[int, Linear] | None = None,
) -> Linear:
    """A ridge or logistic regression from `vectors` [N, H] to `targets` [N, C].

    `penalty` weighs the weights' squares, for vectors that are scaled to a length of 1.
    `known` has the weights [H] and the bias of outputs that are to stay as they are.
    """
    penalty = penalty or _PENALTIES[problem_type]
    centre = vectors.mean(axis=0)
    spread = np.sqrt(np.square(vectors - centre).sum(axis=1).mean()) or np.float32(1)
    rows = (vectors - centre) / spread
    if problem_type == REGRESSION:
        matrix = np.linalg.solve(rows.T @ rows + penalty * np.eye(len(centre)), rows.T @ targets)
        bias = targets.mean(axis=0)
    else:
        offsets = np.zeros(targets.shape, np.float32)
        is_free = np.ones(targets.shape[1], bool)
        for index, own in (known or {}).items():
            offsets[:, index] = own.logits(vectors)
            is_free[index] = False
        matrix, bias = _logistic_regression(rows, targets, problem_type, penalty, offsets, is_free)
    head = Linear(matrix.T / spread, bias - centre @ matrix / spread)
    for index, own in (known or {}).items():
        head.weights[index] = own.weights
        head.bias[index] = own.bias
    return head


def _logistic_regression(
    rows: np.ndarray,
    targets: np.ndarray,
    problem_type: str,
    penalty: float,
    offsets: np.ndarray,
    is_free: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [H, C] and biases [C], by Nesterov's method. They add to the `offsets` [N, C]."""
    rows = np.pad(rows, [(0, 0), (0, 1)], constant_values=_BIAS_INPUT)
    rate = 1 / (np.linalg.norm(rows.T @ rows, 2) / 2 + penalty)  # 1 / the largest curvature
    weights = ahead = np.zeros((rows.shape[1], targets.shape[1]), np.float32)
    for step in range(int(np.clip(_MOST_WORK / targets.size, _LEAST_STEPS, _MOST_STEPS))):
        errors = scores_of(problem_type, rows @ ahead + offsets) - targets
        new = ahead - rate * (rows.T @ errors + penalty * ahead) * is_free
        weights, ahead = new, new + step / (step + 3) * (new - weights)
    return weights[:-1], _BIAS_INPUT * weights[-1]


def fit_choices(vectors: np.ndarray, counts: np.ndarray, targets: np.ndarray) -> Linear:
    """One output, under a softmax over each question's run of `counts` rows in `vectors`.

    `targets` has the right row's position in each run.
    """
    firsts = np.cumsum(counts) - counts

    def total(values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """For each row, the sum or the like over its question."""
        return combine.reduceat(values, firsts).repeat(counts, axis=0)

    # What a question's choices have in common has no effect on the softmax.
    rows = vectors - total(vectors) / counts.repeat(counts)[:, None]
    # Differences that are smaller than dropout's noise must not be made up for by huge weights.
    variance = np.square(rows).sum(axis=1).mean()
    noise = _DROPOUT_VARIANCE * np.square(vectors).sum(axis=1).mean()
    spread = np.sqrt(max(variance, noise)) + 1e-3
    rows /= spread
    rate = 1 / (np.linalg.norm(rows.T @ rows, 2) / 2 + _CHOICE_PENALTY)
    weights = ahead = np.zeros(rows.shape[1])
    for step in range(_MOST_STEPS):
        logits = rows @ ahead
        errors = np.exp(logits - total(logits, np.logaddexp))
        errors[firsts + targets] -= 1
        new = ahead - rate * (rows.T @ errors + _CHOICE_PENALTY * ahead)
        weights, ahead = new, new + step / (step + 3) * (new - weights)
    return Linear(np.array([weights / spread], np.float32), np.zeros(1, np.float32))


def as_matrix(targets: np.ndarray, problem_type: str, size: int) -> np.ndarray:
    """[N, C] for `fit`, from each row's class, labels or score."""
    if problem_type == CLASSIFICATION:
        targets = targets[:, None] == np.arange(size)
    return targets.reshape(len(targets), -1).astype(np.float32)


def cross_validated(vectors: np.ndarray, targets: np.ndarray, problem_type: str) -> np.ndarray:
    """Logits [N, C], each from a model that saw neither its row nor a copy of it."""
    _, groups = np.unique(vectors.round(3), axis=0, return_inverse=True)
    by_target = np.lexsort((groups, targets.argmax(axis=1)))  # so that classes are spread evenly
    turns = np.zeros(len(groups), int)
    turns[groups[by_target]] = np.arange(len(groups))
    folds = turns[groups] % _FOLDS
    logits = np.zeros(targets.shape, np.float32)
    for fold in np.unique(folds):
        others = folds != fold
        if others.any():
            head = fit(vectors[others], targets[others], problem_type)
            logits[~others] = head.logits(vectors[~others])
    return logits


def assign(model: TaskModel, head: Linear) -> None:
    model.head.output_weights.assign(head.weights)
    model.head.output_bias.assign(head.bias)


# A run that starts from an earlier model with a head.


def known_labels(run: Run, model: LabelledModel) -> dict[int, Linear]:
    """For each of the model's outputs that the initial head has too, its weights there."""
    source = run.choice.source
    earlier = run.choice.metadata
    is_alike = earlier.problem_type == model.problem_type and not earlier.unusable_head
    is_cut = run.settings.values().get("keep_layers")  # its head read the layers that are gone
    if is_cut or not (source and is_alike and earlier.labels):
        return {}
    if source.read(model.stored_size) != len(earlier.labels):
        return {}
    matrix, bias = source.read(lambda stored: [stored.read(name) for name in model.HEAD.weights])
    places = {model.label_key(label): at for at, label in enumerate(earlier.labels)}
    places |= {label: at for at, label in enumerate(earlier.labels)}
    known = {}
    for index, label in enumerate(model.labels):
        at = places.get(label, places.get(model.label_key(label)))
        if at is not None:
            known[index] = Linear(matrix[at], bias[at])
    if known:
        run.metadata.inherits_head = True
        new = [label for index, label in enumerate(model.labels) if index not in known]
        more = f" New: {listed(new)}." if new else ""
        console.say(f"The {len(known):,} labels that the model knows keep their weights.{more}")
    return known


def stacked(known: dict[int, Linear]) -> Linear:
    """The head of a model that knows all of its labels."""
    outputs = [known[index] for index in sorted(known)]
    return Linear(
        np.array([own.weights for own in outputs]), np.array([own.bias for own in outputs])
    )


def refuse_forgetting(run: Run, earlier: Sequence[str], present: Sequence[str]) -> None:
    """A model of the user's own would lose any label that it is trained further without."""
    folded = {label.casefold() for label in present}
    if missing := [label for label in earlier if label.casefold() not in folded]:
        paths = [run.choice.metadata.trained_with("train_file"), run.settings.train_file]
        remedy = "Train on the earlier rows too, in the same --train_file"
        if paths[0] and all(files.exists(path.split(",")[0]) for path in paths):
            remedy = f"Train on the earlier rows too: --train_file={','.join(paths)}"
        raise UserError(
            f"{run.settings.init_checkpoint} knows the labels {listed(missing)}, and training "
            f"without their rows would make it forget them. {remedy}. For other labels in their "
            "place, leave out --init_checkpoint, or give --recipe=bert."
        )
