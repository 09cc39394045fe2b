"""From a few rows a class: contrastive training, and then a linear head, as in SetFit."""

import functools
from typing import Any

import numpy as np

from bertlib.frameworks import tf
from bertlib.inference import batching
from bertlib.inference.forward import Forward
from bertlib.nn.heads import LabelledModel, Tensors, summary_vector, text_vector
from bertlib.nn.mode import Mode
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.embedding import contrastive
from bertlib.training import linear_head
from bertlib.training.grad_cache import Contrastive
from bertlib.training.loop import Validation
from bertlib.training.run import Run
from bertlib.training.settings import FineTuningSettings, Schedule

_EPOCHS = 5.0
_LEAST_STEPS = 40
_GAIN = 0.1  # so small that the activation after it is nearly linear
_PENALTY = 0.01


def defaults(settings: FineTuningSettings, train: Examples) -> dict[str, Any]:
    """The recipe's values for the settings that were not given."""
    epochs = max(_EPOCHS, _LEAST_STEPS * settings.train_batch_size / len(train))
    recipe = {"optimizer": "adamw", "learning_rate": 1e-4, "num_train_epochs": epochs}
    return {name: value for name, value in recipe.items() if name not in settings.given}


def fine_tune(
    run: Run, model: LabelledModel, train: Examples, schedule: Schedule, validation: Validation
) -> None:
    """Trains only the encoder, on the vector that the head is built on.

    The head is fitted before each use, so that any checkpoint is an ordinary classifier.
    """
    model.bert.freeze_pooler()
    model.transform.trainable = model.head.trainable = False

    # With several labels a row, each set of labels is a class.
    firsts: dict[tuple[int, ...], int] = {}
    identities = [firsts.setdefault(tuple(train.sequences[row]), row) for row in range(len(train))]
    classes = contrastive.Classes(np.arange(len(train)), train.targets, np.array(identities))

    def head_inputs(batch: Tensors, mode: Mode) -> Tensors:
        inputs = model.transform(text_vector(model.bert, batch, mode), mode=mode)
        return {"inputs": tf.cast(inputs, tf.float32)}

    forward = Forward(head_inputs, run.shapes, run.settings.eval_batch_size, run.cluster)
    fit_once_a_step = functools.cache(lambda _step: _fit_head(model, forward, train))
    run.fine_tune(
        contrastive.shuffled(classes, train.sequences, run),
        schedule,
        validation._replace(prepare=lambda: fit_once_a_step(run.step)),
        Contrastive(functools.partial(summary_vector, model.bert), contrastive.contrastive_loss),
    )


def _fit_head(model: LabelledModel, head_inputs: Forward, train: Examples) -> None:
    dense = model.transform.dense or model.bert.pooler
    assert dense is not None  # a family without a pooler has a layer in its place
    dense.kernel.assign(_GAIN * np.eye(*dense.kernel.shape, dtype=np.float32))
    if dense.bias is not None:  # a ReLU would drop half of the values
        is_relu = model.config.family.heads["classifier"].activation == "relu"
        dense.bias.assign(np.full(dense.bias.shape, is_relu, np.float32))
    inputs = batching.outputs_in_order(head_inputs, train.sequences)["inputs"]
    targets = linear_head.as_matrix(train.targets, model.problem_type, model.num_labels)
    linear_head.assign(model, linear_head.fit(inputs, targets, model.problem_type, _PENALTY))
