"""What a model's folder says of it, beyond its config and its vocabulary."""

import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from typing import Any, Self

from bertlib.data import files, text_files
from bertlib.errors import UserError

FILE_NAME = "bert_record.json"
# Version 2 added a regression's units and a new kind of split, which a reader of version 1 would
# ignore. A file of version 1 has neither, and is read as it is.
FORMAT_VERSION = 2
CLASSIFIER_OPTIONS = ("long_texts", "max_windows", "thresholds")  # which exports keep too
# The flags of a training that say how to use its model. Others may hold paths or private text.
_FLAGS_OF_USE = (
    "max_seq_length",
    "max_predictions_per_seq",
    "doc_stride",
    "max_query_length",
    "n_best_size",
    "null_score_diff_threshold",
)
_SINGLE_TEXT_TASKS = ("cola", "sst-2", "sst2")
_PAIR_TASKS = ("mrpc", "sts-b", "stsb", "qqp", "mnli", "qnli", "rte", "wnli", "xnli")


def read_json(folder: str, name: str) -> Any:
    """The content of one of a model's JSON files, or None if it has no such file."""
    path = os.path.join(folder, name)
    if not files.exists(path):
        return None
    return text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)


def read_object(folder: str, name: str) -> dict[str, Any]:
    """As `read_json`, for a file of keys. One that is missing has none."""
    content = read_json(folder, name)
    if not isinstance(content, dict | None):
        raise UserError(
            f"{os.path.join(folder, name)} must hold one JSON object. Restore the file."
        )
    return content or {}


@dataclasses.dataclass
class ModelMetadata:
    """The content of bert_record.json. The fields are its keys, and None means unknown."""

    do_lower_case: bool | None = None
    task: str | None = None
    objective: str | None = None
    problem_type: str | None = None
    labels: list[str] | None = None
    long_texts: str | None = None
    max_windows: int | None = None
    temperature: float | None = None  # the logits of the stored weights are yet to be divided by it
    thresholds: list[float] | None = None
    calibrated_step: int | None = None  # of the checkpoint that those two were fitted for
    # A regression's score is score_mean + score_scale * the output of any of the run's checkpoints.
    score_mean: float | None = None
    score_scale: float | None = None
    unusable_head: str | None = None  # why the stored classifier cannot be run faithfully
    crf: bool | None = None
    version_2_with_negative: bool | None = None
    own_data: dict[str, Any] | None = None  # how the training table was read
    reads_pairs: bool | None = None  # for an export, which has neither `task` nor `own_data`
    conll_columns: dict[str, Any] | None = None
    flags: dict[str, Any] | None = None  # of the last training
    choices: list[str] | None = None  # those of the automatic recipe, each with its reason
    inherits_head: bool | None = None  # whether that recipe kept labels of its initial model
    base_model: str | None = None  # the hub name that the weights began as, with any @REVISION
    last_step: int | None = None  # where that training is to end
    # Digests, which tell one set of data or weights from another.
    train_data: str | None = None
    dev_data: str | None = None
    initial_weights: str | None = None
    other: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys of users' own heads

    @classmethod
    def from_dict(cls, keys: Mapping[str, Any], place: str = FILE_NAME) -> Self:
        """Checks the types of the known keys, and keeps the rest in `other`."""
        metadata = cls()
        types = typing.get_type_hints(cls)
        for name, value in keys.items():
            if name not in types or name == "other":
                metadata.other[name] = value
                continue
            kind = typing.get_args(types[name])[0]
            if isinstance(value, tuple):
                value = list(value)
            elif kind is float and type(value) is int:
                value = float(value)
            if value is not None and not isinstance(value, typing.get_origin(kind) or kind):
                raise UserError(
                    f"{place}: {name} is {value!r:.60}, but must be of the type {kind.__name__}. "
                    "Restore the file."
                )
            setattr(metadata, name, value)
        return metadata

    def to_dict(self) -> dict[str, Any]:
        """The keys that are known. The casing is always there, if only as None."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        del known["other"]
        return self.other | {"do_lower_case": None} | known

    def updated(self, keys: Mapping[str, Any]) -> Self:
        """A copy in which these keys are replaced."""
        return self.from_dict(self.to_dict() | dict(keys))

    def without_calibration(self) -> Self:
        """A copy for other weights than those that a calibration was fitted for."""
        return dataclasses.replace(self, temperature=None, thresholds=None, calibrated_step=None)

    def after_folding(self) -> Self:
        """What holds for weights that have the temperature and the units folded into the head."""
        return dataclasses.replace(self.without_calibration(), score_mean=None, score_scale=None)

    def flags_of_use(self) -> dict[str, Any]:
        """Those of the training's flags that go with the weights into an export or a copy."""
        values = {name: self.trained_with(name) for name in _FLAGS_OF_USE}
        return {name: value for name, value in values.items() if value is not None}

    def trained_on_pairs(self) -> bool | None:
        """Whether a classifier learned from pairs of texts or single ones, if that is known."""
        if texts := (self.own_data or {}).get("columns", {}).get("texts"):
            return len(texts) > 1
        if self.task in _PAIR_TASKS:
            return True
        return False if self.task in _SINGLE_TEXT_TASKS else self.reads_pairs

    def at_step(self, step: int) -> Self:
        """What holds for one checkpoint. A calibration belongs to the one it was fitted for."""
        return self if self.calibrated_step in (None, step) else self.without_calibration()

    def of_head(self, head: str) -> Self:
        """What holds for one head. Another head's labels are not this one's."""
        return self if not self.problem_type or self.head == head else type(self)()

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """A folder's metadata, or None if it has none."""
        path = os.path.join(folder, FILE_NAME)
        if not files.exists(path):
            return None
        keys = read_json(folder, FILE_NAME)
        version = keys.pop("format_version", None) if isinstance(keys, dict) else None
        if not isinstance(version, int):
            raise UserError(f"{path} has no format_version. Restore the file, or delete it.")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Install a newer release."
            )
        metadata = cls.from_dict(keys, path)
        metadata.check(path)
        return metadata

    def check(self, place: str) -> None:
        """Refuses values that would give wrong results or none."""
        for name in ("temperature", "score_scale"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UserError(
                    f"{place}: {name} is {value}, but must be above 0. Restore the file."
                )
        for name, value in self.flags_of_use().items():
            is_number = type(value) is int or (name.endswith("threshold") and type(value) is float)
            if not is_number:
                raise UserError(
                    f"{place}: {name} is {value!r:.60}, but must be a number. Restore the file."
                )

    def write(self, folder: str) -> None:
        """Stores it in a folder, in the current format."""
        keys = self.to_dict() | {"format_version": FORMAT_VERSION}
        files.write_json(os.path.join(folder, FILE_NAME), keys)

    @property
    def head(self) -> str | None:
        """The name of the model's own head. A classifier's `task` names its data."""
        if self.problem_type in ("tagging", "multiple_choice"):
            return self.problem_type
        return "classifier" if self.problem_type else self.task

    def trained_with(self, name: str, default: Any = None) -> Any:
        """A setting that the model was trained with, as far as that is known."""
        value = getattr(self, name, None)
        if value is None and self.flags:
            value = self.flags.get(name)
        return default if value is None else value
