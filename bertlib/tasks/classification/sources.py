"""A classifier's examples, from a GLUE task, a user's tables or a user's DataProcessor."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from bertlib import console
from bertlib.configs.family import TRANSFORM
from bertlib.data.labelled_text import Row, parse_score
from bertlib.errors import UserError, listed
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.models import weights
from bertlib.models.choice import ModelChoice
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.settings import require, setting
from bertlib.tasks.classification import glue, own_data
from bertlib.tasks.classification.long_texts import MAX_WINDOWS, TRUNCATE, WAYS
from bertlib.training.settings import AUTO, LabelSettings

OWN_TASK = "own data"
HEAD_WEIGHTS = ("output_weights", "output_bias")


class SourceSettings(own_data.TableSettings, LabelSettings):
    """The flags that say where the examples are, and how their texts are cut."""

    task_name: str | None = setting(None, f"One of {', '.join(task.name for task in glue.TASKS)}.")
    data_dir: str | None = setting(None, "The folder with the task's files.")
    xnli_language: str = setting("zh", "The language of XNLI to use.")
    processor: str | None = setting(None, "Your own DataProcessor, as module:Class.")
    long_texts: str = setting(
        TRUNCATE,
        "Of a text beyond --max_seq_length, read the start, both ends, or all. Follows the model.",
        choices=WAYS,
        follows_model=True,
    )
    max_windows: int = setting(
        MAX_WINDOWS, "The most windows of a text. Follows the model.", most=1024, follows_model=True
    )

    @property
    def is_original(self) -> bool:
        has_tables = self.train_file or self.eval_file or self.predict_file
        return not (has_tables or self.processor or self.recipe == AUTO)

    def check(self) -> None:
        super().check()
        if self.keep_columns and (self.task_name or self.processor):
            raise UserError("--keep_columns is for your own tables. Leave it out.")


class Source(Protocol):
    """Where the examples come from, and what they are labelled with."""

    name: str
    labels: tuple[str, ...]
    problem_type: str
    metrics: tuple[str, ...]  # the first one chooses the best checkpoint

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        """The rows of "train", "dev" or "test", under the suffix of their output files."""
        raise NotImplementedError

    def has(self, kind: str) -> bool:
        """Whether rows of this kind are sure to be there."""
        return kind == "train"

    def record(self) -> dict[str, Any] | None:
        """What a later command needs, to read a table in the same way."""
        return None

    def describe_columns(self) -> str:
        return f"those of {self.name}"


class _GlueSource(Source):
    def __init__(self, settings: SourceSettings, name: str) -> None:
        self._settings = settings
        self._task = glue.find_task(name)
        self.name = self._task.name
        self.labels = self._task.labels
        self.problem_type = self._task.problem_type
        self.metrics = self._task.metrics
        require(settings, "data_dir")

    def has(self, kind: str) -> bool:
        return True

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        folder = self._settings.data_dir or ""
        language = self._settings.xnli_language
        return {
            split.suffix: self._task.read(
                split, folder, language=language, encoding=self._settings.encoding
            )
            for split in self._task.splits(kind, folder)
        }


class TableSource(own_data.OwnData):
    def __init__(self, settings: SourceSettings, trained: ModelMetadata, task: str | None) -> None:
        head = {
            key: value
            for key, value in trained.to_dict().items()
            if key in ("labels", "problem_type")
        }
        super().__init__(
            settings,
            trained.own_data or head,
            settings.random_seed,
            is_automatic=settings.recipe == AUTO,
            needs_dev=settings.needs_dev_data,
        )
        self.name = task or OWN_TASK

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        return {"": self.rows(kind)}


class _ProcessorSource(Source):
    def __init__(self, settings: SourceSettings, name: str) -> None:
        self._processor = _load_processor(name)
        self._data_dir = settings.data_dir
        self._class_name = name.rpartition(":")[2]
        self.name = self._class_name
        self.problem_type = settings.problem_type or CLASSIFICATION
        self.metrics = tuple(metrics.KEYS[self.problem_type])
        self.labels: tuple[str, ...] = ()
        if self.problem_type != REGRESSION:
            self.labels = tuple(map(str, self._call("get_labels")))
            if not self.labels or len(set(self.labels)) < len(self.labels):
                raise UserError(f"{self._class_name}.get_labels() must give each label once.")

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._processor, method)(*arguments)
        except NotImplementedError as error:
            raise UserError(f"{self._class_name} has no {method}(). Add it.") from error

    def splits(self, kind: str) -> dict[str, Iterable[Row]]:
        return {"": self._rows(kind)}

    def _rows(self, kind: str) -> Iterator[Row]:
        for example in self._call(f"get_{kind}_examples", self._data_dir):
            label = example.label
            place = f"{self._class_name}, {kind} example {example.guid}"
            if kind == "test":
                label = None
            elif self.problem_type == MULTI_LABEL:
                label = (label,) if isinstance(label, str) else tuple(map(str, label))
            elif self.problem_type == REGRESSION:
                label = parse_score(str(label), place)
            else:
                label = str(label)
            yield Row(example.text_a, example.text_b, label, place)


def _load_processor(name: str) -> object:
    module_name, _, class_name = name.rpartition(":")
    if not module_name:
        raise UserError(f"--processor is {name!r}. Write it as module:Class.")

    folder, module_name = os.path.split(module_name.removesuffix(".py"))
    sys.path.append(os.path.abspath(folder))  # an installed script does not look there by itself
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"--processor: {error}. Run from the module's folder, or add that to PYTHONPATH."
        ) from error
    if not hasattr(module, class_name):
        raise UserError(f"--processor: {module_name} has no class {class_name}. Check the name.")
    return getattr(module, class_name)()


def _numbered_labels(choice: ModelChoice) -> dict[str, Any]:
    """Metadata for a head that has none, such as one that the original trained."""
    size = choice.source.read(head_size) if choice.source else None
    if size == 1:
        return {"labels": [], "problem_type": REGRESSION}
    return {"labels": list(map(str, range(size)))} if size else {}


def choose_source(settings: SourceSettings, choice: ModelChoice | None) -> Source:
    """The source that the settings name, with its labels in the order of the model's head.

    There is no `choice` yet where the model is to be chosen by the texts.
    """
    trained = choice.metadata if choice else ModelMetadata()
    has_tables = settings.train_file or settings.eval_file or settings.predict_file
    if choice and has_tables and not (settings.do_train or settings.train_file or trained.labels):
        trained = trained.updated(_numbered_labels(choice))
    keeps_head = (choice and choice.is_continued) or not settings.do_train
    earlier_task = trained.task if keeps_head else None
    source: Source
    if has_tables and (settings.task_name or settings.processor):
        raise UserError(
            "Give either --task_name (or --processor) with --data_dir, or your own tables as "
            "--train_file, --eval_file and --predict_file, but not both."
        )
    if has_tables:
        # Any finished classifier can be used on a table, whatever it was trained on.
        is_reused = not settings.do_train and trained.labels is not None
        source = TableSource(
            settings,
            trained if keeps_head else ModelMetadata(),
            earlier_task if is_reused else None,
        )
    elif settings.processor:
        source = _ProcessorSource(settings, settings.processor)
    elif settings.task_name or earlier_task in [task.name for task in glue.TASKS]:
        source = _GlueSource(settings, settings.task_name or str(earlier_task))
        if trained.labels:  # the stored head is then known to fit
            trained.labels = glue.find_task(source.name).own_labels(trained.labels)
    else:
        raise UserError(
            "No data is given. Give --task_name with --data_dir, or your own tables as "
            "--train_file, --eval_file and --predict_file."
        )
    source.labels = _in_stored_order(source.labels, trained.labels or ())
    return source


def _in_stored_order(labels: tuple[str, ...], stored: Sequence[str]) -> tuple[str, ...]:
    """A stored head has its outputs in the order of its own labels."""
    by_name = {label.casefold(): label for label in labels} | {label: label for label in labels}
    reordered = tuple(by_name.get(label) or by_name.get(label.casefold(), "") for label in stored)
    if sorted(reordered) != sorted(labels) or reordered == labels:
        return labels
    console.say(f"The outputs follow the model's order of labels: {listed(reordered)}.")
    return reordered


def head_size(stored: Weights) -> int | None:
    """The number of classes in a checkpoint's classifier, if it has one.

    Forks of the original give the name output_weights to any head, also one that reads each token.
    """
    pooler = "bert/pooler/dense/kernel"
    shapes = stored.shapes
    matrix, bias = (shapes.get(name, ()) for name in HEAD_WEIGHTS)
    width = shapes.get("bert/encoder/layer_0/output/dense/kernel", matrix)[1:]
    if len(bias) != 1 or matrix != (*bias, *width):
        return None
    if f"{TRANSFORM}/dense/kernel" in shapes:  # a descendant's, which reads no pooler
        return bias[0]
    # Only what gets a gradient has moments, and a head on tokens gives the pooler none.
    trained = {name.rpartition("/")[0] for name in shapes} & shapes.keys()
    skips_pooler = pooler not in trained and any(map(weights.is_encoder, trained))
    has_crf = any(name.endswith("transitions") for name in shapes)
    return None if (skips_pooler and HEAD_WEIGHTS[0] in trained) or has_crf else bias[0]


def check_other_layers(stored: Weights, is_used_as_stored: bool) -> None:
    """A fork's head may have layers of its own. Without one that fed it, its classes are wrong."""
    others = [
        name
        for name in stored.model_names()
        if name.endswith("/kernel") and not name.startswith(("bert/", "cls/"))
    ]
    if not others:
        return
    finding = (
        f"{stored.path} also has {weights.summarize(others)}, which is not run. If that lay "
        "between the pooler and output_weights, the classes mean nothing."
    )
    width = stored.shapes[HEAD_WEIGHTS[0]][1]
    fitting = [name for name in others if stored.shapes[name][-1] == width and "bert/" not in name]
    if fitting and is_used_as_stored:
        raise UserError(
            f"{finding} Fine-tune the model again. For its encoder alone, use export_model.py "
            "with --format=checkpoint --head=encoder."
        )
    console.warn(finding)
