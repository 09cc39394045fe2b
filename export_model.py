"""Exports a model for TensorFlow Serving, transformers or ONNX Runtime, or as its weights alone.

python export_model.py --init_checkpoint=mrpc --format=saved_model --output_dir=serving/1
python export_model.py --init_checkpoint=mrpc --format=onnx --int8 --output_dir=mrpc-onnx
"""

import contextlib
import glob
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from bertlib import command, console
from bertlib.data import files, text_files
from bertlib.errors import UserError, require_extra
from bertlib.export import graphs, huggingface
from bertlib.export.source import Source, load
from bertlib.frameworks import tf
from bertlib.inference import converted
from bertlib.inference.onnx_export import EXPORT_MANIFEST
from bertlib.models import loading, saving, weights
from bertlib.models.choice import FinishedModelSettings, ModelChoice
from bertlib.settings import require, setting

__all__ = ["FORMATS", "Settings", "main"]

FORMATS = ["saved_model", "huggingface", "onnx", "checkpoint"]


class Settings(FinishedModelSettings):
    """The script's flags."""

    format: str | None = setting(None, "What to write.", choices=FORMATS)
    output_dir: str | None = setting(None, "The folder to create.")
    head: str | None = setting(
        None, "By default, the model's own.", choices=sorted(loading.HEADS.keys() - {"translation"})
    )
    int8: bool = setting(False, "With --format=onnx, compute in 8 bits.")
    calibration_file: str | None = setting(
        None, "With --int8, texts like those to come, one a line."
    )
    overwrite: bool = setting(False, "Replace an earlier export in --output_dir.")


class _Destination:
    """--output_dir. An export takes the place of nothing there but an earlier export."""

    def __init__(self, name: str, overwrite: bool) -> None:
        self.path = pathlib.Path(os.path.realpath(os.path.expanduser(name)))
        self._name = name
        self._overwrite = overwrite
        if files.is_remote(name):
            raise self._error(
                "is in an object store, where a folder cannot appear in one step",
                "Export to a local folder, and copy that.",
            )
        if self.path == pathlib.Path.cwd() or self.path.is_mount():
            raise self._error("is the working folder or a mount point, which cannot be replaced")
        self.require_replaceable()

    def require_replaceable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise self._error("is a file")
        present = set(_files_in(self.path))
        exported = set()
        with contextlib.suppress(UserError, KeyError, TypeError):
            manifest = text_files.read_json(self.path / EXPORT_MANIFEST)
            exported = {EXPORT_MANIFEST, *manifest["exported_files"]}
        if foreign := sorted(present - exported):
            names = ", ".join(foreign[:3])
            if len(foreign) > 3:
                names += f" and {len(foreign) - 3} more"
            raise self._error(f"holds {names}, which no export wrote and --overwrite leaves alone")
        if present and not self._overwrite:
            raise self._error(
                "already holds an export", "Choose a new folder, or give --overwrite."
            )

    def require_apart(self, choice: ModelChoice) -> None:
        prefixes = choice.require_initial().weight_paths
        data_files = [prefix + weights.DATA_SUFFIX for prefix in prefixes]
        for source in map(pathlib.Path, [*data_files, *choice.model_files()]):
            # A link and the file that it leads to must both stay.
            if any(place.resolve().is_relative_to(self.path) for place in (source, source.parent)):
                raise self._error(f"holds {source}, which the export is made from")

    def _error(self, cause: str, remedy: str = "Choose a new folder.") -> UserError:
        return UserError(f"--output_dir: {self._name} {cause}. {remedy}")


def _files_in(folder: files.Path) -> list[str]:
    paths = (p for p in pathlib.Path(folder).rglob("*") if p.is_symlink() or not p.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _write_checkpoint(source: Source, folder: str) -> str:
    saving.save(
        folder,
        source.weights | source.other_heads,
        source.model.config.to_dict(),
        source.tokenizer.stored if source.tokenizer else None,
        source.stored.metadata,
    )
    source.copy_sentence_files(folder)
    return f"Loaded again, it is within {source.check_by_loading(folder):.1g} of the model."


def _manifest(source: Source, settings: Settings, folder: str) -> dict[str, Any]:
    """What a program needs to prepare the export's inputs and to name its outputs."""
    manifest = source.model.head_record() | {
        "format": settings.format,
        "head": source.head.name,
        "base_model": source.stored.metadata.base_model,
        "int8": settings.int8,
        "do_lower_case": source.stored.metadata.do_lower_case,
        "max_seq_length": source.max_seq_length,
        "exported_files": _files_in(folder),  # which a later export may replace
    }
    if settings.format == "onnx":
        manifest |= graphs.serving_facts(source)
    return manifest


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """A GPU's TF32 keeps 10 bits of a factor, and so would fail the check of a sound export."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def _run(settings: Settings) -> None:
    _, format_name, output_dir = require(settings, "init_checkpoint", "format", "output_dir")
    if settings.int8 and format_name != "onnx":
        raise UserError(f"--format={format_name} has no int8. Give --format=onnx, or drop --int8.")
    if format_name == "onnx":
        require_extra("--format=onnx", "onnx", *converted.CONVERTERS)
    if settings.calibration_file and not settings.int8:
        raise UserError("--calibration_file serves int8 alone. Give --int8 too.")
    destination = _Destination(output_dir, settings.overwrite)
    if format_name == "saved_model" and glob.has_magic(str(destination.path)):
        raise UserError(
            "--output_dir: TensorFlow cannot load a SavedModel whose path has *, ? or [ in it. "
            "Choose another path."
        )
    choice = ModelChoice(settings)
    destination.require_apart(choice)
    source = load(choice, settings.head, settings.max_seq_length)

    with files.atomic_folder(destination.path, replace=True) as folder, _without_tf32():
        if format_name == "saved_model":
            verdict = graphs.write_saved_model(source, folder)
        elif format_name == "onnx":
            verdict = graphs.write_onnx(source, folder, settings.int8, settings.calibration_file)
        elif format_name == "huggingface":
            verdict = huggingface.write(source, folder)
        else:
            verdict = _write_checkpoint(source, folder)
        files.write_json(os.path.join(folder, EXPORT_MANIFEST), _manifest(source, settings, folder))
        size = sum(os.path.getsize(os.path.join(folder, name)) for name in _files_in(folder))
        destination.require_replaceable()  # again, since files may have come in the meantime
    console.say(f"Wrote the {source.head.name} model to {output_dir} ({size / 1e6:.1f} MB).")
    console.say(verdict)
    if source.long_texts and format_name in ("onnx", "huggingface"):
        console.say(
            f"The export records --long_texts={source.long_texts}, which Predictor and "
            "run_server.py follow. Other programs cut texts themselves."
        )


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the script with these arguments, or else with those of the command line."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
