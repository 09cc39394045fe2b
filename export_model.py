"""Exports a model for TensorFlow Serving, transformers or ONNX Runtime, or as its weights alone.

python export_model.py --init_checkpoint=mrpc --format=saved_model --output_dir=serving/1
python export_model.py --init_checkpoint=mrpc --format=onnx --int8 --output_dir=mrpc-onnx
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import modeling
import run_classifier
import run_pretraining
import run_squad
import run_tagger
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.export import destination, huggingface, saved_model
from bertlib.export import onnx as export_onnx
from bertlib.export.source import NEXT_SENTENCE, POOLER, Source, failed_check
from bertlib.nn.layers import by_checkpoint_name
from bertlib.storage import heads, model_folder, weights
from bertlib.storage.model_choice import ModelChoice, ModelRequest

FORMATS = ["saved_model", "huggingface", "onnx", "checkpoint"]
MODEL_CLASSES: dict[str, Any] = {
    "encoder": modeling.BertModel,
    "classifier": run_classifier.BertClassifier,
    "tagging": run_tagger.BertTagger,
    "squad": run_squad.BertQuestionAnswerer,
    "pretraining": run_pretraining.BertPretrainer,
}

_HEAD_VARIABLE = re.compile(
    r"(cls/(tagger|squad|seq_relationship)/)?output_(weights|bias)"
    r"|cls/predictions/(output_bias|transform/\w+/(kernel|bias|gamma|beta))"
)
_TIED_COPY = "cls/predictions/decoder/kernel"  # of the word embeddings, in some Hugging Face files


def _load(choice: ModelChoice, head: str | None, max_seq_length: int | None) -> Source:
    found = choice.require_initial()
    tokenizer, lower_case = None, choice.stated_casing()
    if choice.vocab_file:
        lower_case = choice.casing()
        tokenizer = tokenization.FullTokenizer(choice.vocab_file, lower_case)
    trained_length = found.record.get("flags", {}).get("max_seq_length")
    length = choice.length_limit(
        max_seq_length, trained_length or choice.config.max_position_embeddings
    )

    def load(stored: weights.Weights) -> Source:
        available = [*heads.heads_of(found.record, stored), "encoder"]
        chosen = head or available[0]
        if chosen not in available:
            raise UserError(
                f"{found.name} has no {chosen} head. Give as --head one of {', '.join(available)}."
            )
        # The task and the labels on record are those of the model's own head.
        record = found.record if chosen == available[0] else {}
        model_class = MODEL_CLASSES[chosen]
        model = model_class(choice.config, **model_class.stored_arguments(record, stored, {}))
        tensors = _fill(model, chosen, stored)
        other_heads = {} if head else _other_heads(stored, tensors)
        record = record | {"do_lower_case": lower_case}
        return Source(
            found.name,
            chosen,
            model,
            tensors,
            other_heads,
            record,
            choice.tokens,
            tokenizer,
            length,
        )

    return found.read(load)


def _fill(model: Any, head: str, stored: weights.Weights) -> dict[str, Any]:
    """Loads the model, and gives its stored variables. Random ones must never be exported."""
    variables = by_checkpoint_name(model.weights)
    missing = weights.load_into(variables, stored)
    # A part that the head can do without is left out whole.
    absent: tuple[str, ...] = ()
    if head != "classifier" and any(name.startswith(POOLER) for name in missing):
        absent = (POOLER, NEXT_SENTENCE)
    elif any(name.startswith(NEXT_SENTENCE) for name in missing):
        absent = (NEXT_SENTENCE,)
    if needed := [name for name in missing if not name.startswith(absent)]:
        raise UserError(
            f"{stored.path} lacks {', '.join(needed)}, which its {head} head needs. "
            "Train the head first, or give --head=encoder."
        )
    variables = {name: value for name, value in variables.items() if not name.startswith(absent)}
    for name, variable in variables.items():
        if not np.isfinite(variable.numpy()).all():
            raise UserError(
                f"{stored.path}: {name} holds NaN or infinity, as after training has diverged. "
                "Export an earlier checkpoint."
            )
    return variables


def _other_heads(stored: weights.Weights, loaded: dict[str, Any]) -> dict[str, np.ndarray]:
    """The variables of the model's further heads. Refuses to drop an unknown layer unasked."""
    rest = [name for name in stored.model_names() if name not in (*loaded, _TIED_COPY)]
    known = list(filter(_HEAD_VARIABLE.fullmatch, rest))
    unknown = [name for name in rest if name not in known and name.endswith(("kernel", "weights"))]
    if unknown:
        raise UserError(
            f"{stored.path} has layers that no export can represent: {weights.summarize(unknown)}. "
            "To leave them out, name the part to export with --head, such as --head=encoder."
        )
    return {name: stored.read(name) for name in known}


def _write_checkpoint(source: Source, folder: str) -> str:
    tensors = source.weights | source.other_heads
    model_folder.save(folder, tensors, source.model.config.to_dict(), source.tokens, source.record)
    return _read_back(source, folder)


def _write_huggingface(source: Source, folder: str) -> str:
    huggingface.export(source, folder)
    verdict = _read_back(source, folder)
    difference = huggingface.check_in_transformers(source, folder)
    if difference is None:
        return f"{verdict} It was not run in transformers, which needs that package and PyTorch."
    return f"In transformers it is within {difference:.1g} of the model."


def _read_back(source: Source, folder: str) -> str:
    """Checks a folder that this project can load itself."""
    copy = _load(ModelChoice(ModelRequest(folder), modeling.BertConfig), source.head, None)
    for name, variable in copy.weights.items():
        if not np.array_equal(variable.numpy(), source.weights[name].numpy()):
            raise failed_check(f"{name} has changed")
    return f"Loaded again, it is within {source.check(copy.run):.1g} of the model."


def _description(source: Source, flags: command.Flags) -> dict[str, Any]:
    """What a program needs to prepare the export's inputs and to name its outputs."""
    return source.model.head_record() | {
        "format": flags.format,
        "head": source.head,
        "int8": flags.int8,
        "do_lower_case": source.record["do_lower_case"],
        "max_seq_length": source.max_seq_length,
    }


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_model_flags(define)
    flags["init_checkpoint"].help = "The model: a checkpoint, a model folder or a hub name."
    flags.set_default("max_seq_length", None)
    flags["max_seq_length"].help += " By default as in training, or else the model's limit."
    define.choice("format", None, FORMATS, "What to write.")
    define.text("output_dir", None, "The folder to create.")
    define.choice("head", None, list(MODEL_CLASSES), "By default, the model's own task.")
    define.switch("int8", False, "With --format=onnx, store the matrices in 8 bits.")
    define.switch("overwrite", False, "Replace an earlier export in --output_dir.")


def run(flags: command.Flags) -> None:
    command.require(flags, "init_checkpoint", "format", "output_dir")
    if flags.int8 and flags.format != "onnx":
        raise UserError(f"--format={flags.format} has no int8. Give --format=onnx, or drop --int8.")
    if flags.format == "onnx":
        export_onnx.require_packages()
    output = destination.ExportFolder(flags.output_dir, flags.overwrite)
    request = ModelRequest(
        flags.init_checkpoint, flags.bert_config_file, flags.vocab_file, flags.do_lower_case
    )
    choice = ModelChoice(request, modeling.BertConfig)
    stored = choice.require_initial().weight_paths
    data_files = [prefix + weights.DATA_SUFFIX for prefix in stored]
    output.require_apart([*stored, *data_files, *choice.model_files()])
    source = _load(choice, flags.head, flags.max_seq_length)
    writers: dict[str, Callable[[Source, str], str]] = {
        "saved_model": saved_model.export,
        "huggingface": _write_huggingface,
        "onnx": functools.partial(export_onnx.export, int8=flags.int8),
        "checkpoint": _write_checkpoint,
    }
    with output.draft() as folder:
        verdict = writers[flags.format](source, folder)
        destination.write_manifest(folder, _description(source, flags))
        megabytes = destination.size_of(folder) / 1e6
    console.say(f"Wrote the {source.head} model to {flags.output_dir} ({megabytes:.1f} MB).")
    console.say(verdict)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
