"""Runs of a classifier that share their encoded examples, their model and its traces.

Each run still ends with the very weights that its own command would give. The runs must differ
only in their task, learning rate, batch size, epochs and seed.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from bertlib.inference.forward import Forward
from bertlib.nn.devices import Cluster
from bertlib.nn.heads import TaskModel
from bertlib.tasks.classification.examples import Splits, read_splits
from bertlib.tasks.classification.sources import Source, SourceSettings
from bertlib.training.grad_cache import Contrastive
from bertlib.training.output_folder import Outputs
from bertlib.training.run import MakeOptimizer, Model, Run
from bertlib.training.steps import TrainStep


class _Start(NamedTuple):
    """The weights before the first step. The new head's depend on the task and the seed."""

    task: str | None
    seed: int
    weights: dict[str, np.ndarray]
    digest: str | None


class Shared:
    """What one run leaves for the next: one task's examples, and one model."""

    def __init__(self) -> None:
        self.cluster: Cluster | None = None
        self.model: TaskModel | None = None
        self.forward: Forward | None = None
        self.train_steps: dict[tuple, TrainStep] = {}  # by the micro-batches and the used ids
        self.start: _Start | None = None
        self._splits: dict[str, Splits] = {}
        self._do_lower_case: bool | None = None

    def read_splits(self, run: Run[SourceSettings], source: Source, keeps_texts: bool) -> Splits:
        """A task's examples, which only its first run encodes."""
        if source.name not in self._splits:
            self._splits.clear()
            self._splits[source.name] = read_splits(run, source, keeps_texts)
            self._do_lower_case = run.metadata.do_lower_case
        run.metadata.do_lower_case = self._do_lower_case
        return self._splits[source.name]

    def take_model(self, model: TaskModel) -> None:
        """Keeps this model, unless the present one differs only in its weights and label names."""
        if self.model is not None and _structure(self.model) == _structure(model):
            self.model.labels = model.labels
            return
        self.model = model
        self.forward = None
        self.train_steps = {}


def _structure(model: TaskModel) -> dict[str, Any]:
    return model.head_record() | {"labels": model.num_labels}


class SharingRun(Run[SourceSettings]):
    """Trains the shared model. A run that goes on from a checkpoint has a model of its own."""

    def __init__(self, settings: SourceSettings, outputs: Outputs, shared: Shared) -> None:
        super().__init__(settings, outputs)
        self._shared = shared

    def __enter__(self) -> Self:
        super().__enter__()
        # Variables belong to the strategy that they were made under.
        self.cluster = self._shared.cluster = self._shared.cluster or self.cluster
        return self

    @property
    def writes_records(self) -> bool:
        return False

    def load_model(self, model_class: type[Model], **arguments: Any) -> Model:
        model = super().load_model(model_class, **arguments)
        if model is self._shared.model:
            self.forward = self._shared.forward = self._shared.forward or self.forward
        return model

    def _start(self, model_class: type[Model], arguments: dict[str, Any]) -> Model:
        shared = self._shared
        task = self.metadata.task
        seed = self.settings.random_seed
        start = shared.start
        if start is None or (start.task, start.seed) != (task, seed):
            # Only building a whole model draws the head that a command with this seed gets.
            built = super()._start(model_class, arguments)
            weights = {name: value.numpy() for name, value in built.named_weights().items()}
            start = shared.start = _Start(task, seed, weights, self.metadata.initial_weights)
            shared.take_model(built)
        assert isinstance(shared.model, model_class)
        for name, variable in shared.model.named_weights().items():
            variable.assign(start.weights[name])
        self.metadata.initial_weights = start.digest
        return shared.model

    def train_step(
        self,
        make_optimizer: MakeOptimizer,
        contrastive: Contrastive | None = None,
        layer_decay: float = 1.0,
        used_ids: np.ndarray | None = None,
    ) -> TrainStep:
        if self.model is not self._shared.model:
            return super().train_step(make_optimizer, contrastive, layer_decay, used_ids)
        steps = self._shared.train_steps
        rows = None if used_ids is None else used_ids.tobytes()
        key = (self.settings.gradient_accumulation_steps, rows)
        if key in steps:
            steps[key].restart(make_optimizer().schedule, self.settings.random_seed)
        else:
            steps.clear()  # each has moments of its own
            steps[key] = super().train_step(make_optimizer, contrastive, layer_decay, used_ids)
        return steps[key]
