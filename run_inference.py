"""Puts a finished model to use on raw text, and writes a line of JSON for each line of input.

python run_inference.py --init_checkpoint=google-bert/bert-base-uncased \\
    --text="I went to the [MASK] to deposit money."
python run_inference.py --init_checkpoint=dslim/bert-base-NER --input_file=texts.txt

Without --text or --input_file, it answers each line of standard input as it arrives.
In Python, use the class Predictor.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags

import modeling
import run_classifier
import run_pretraining
import run_squad
import run_tagger
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import MULTI_LABEL, REGRESSION
from bertlib.features import text_rows
from bertlib.inference import text_input
from bertlib.inference.forward import RowFunction, RowRunner
from bertlib.inference.text_input import Texts, TextsOrPairs
from bertlib.io import files, line_groups, output_paths, result_files, text_files
from bertlib.io.line_tally import LineTally
from bertlib.nn.layers import by_checkpoint_name
from bertlib.nn.shapes import Shapes
from bertlib.storage import heads, weights
from bertlib.storage.model_choice import ModelChoice, ModelRequest
from bertlib.tasks.embedding import sentence_settings, vectors
from bertlib.tasks.generation.predicting import TextGenerator
from bertlib.tasks.pretraining.predicting import MASK, MaskFiller
from bertlib.tasks.squad.predicting import TextAnswerer
from bertlib.tasks.tagging.predicting import TextTagger

Result = dict[str, Any]

TASKS = ["classify", "fill_mask", "embed", "tag", "answer", "generate"]

# For each head: the task that it serves, its model, and the scopes that the task does not read.
_HEADS: dict[str, tuple[str, Any, tuple[str, ...]]] = {
    "classifier": ("classify", run_classifier.BertClassifier, ()),
    "tagging": ("tag", run_tagger.BertTagger, ("bert/pooler",)),
    "squad": ("answer", run_squad.BertQuestionAnswerer, ("bert/pooler",)),
    "pretraining": ("fill_mask", run_pretraining.BertPretrainer, ("bert/pooler", "cls/seq_")),
}
_SQUAD_LENGTH = 384
_SMALLEST_NORM = 1e-12


class Predictor:
    """Loads a model once, and serves batches of raw text.

    `name` is anything that --init_checkpoint takes, and the other arguments match the script's
    flags. Each method gives a list with a dict of plain values for each input, in order. `tasks`
    names the methods that this model can serve, its own first.
    """

    def __init__(
        self,
        name: files.Path,
        *,
        bert_config_file: files.Path | None = None,
        vocab_file: files.Path | None = None,
        do_lower_case: bool | None = None,
        max_seq_length: int | None = None,
        batch_size: int = 8,
    ) -> None:
        _require_positive(batch_size=batch_size)
        self.name, self._given_length, self._batch_size = (
            os.fspath(name),
            max_seq_length,
            batch_size,
        )
        config_path, vocab_path = (p and os.fspath(p) for p in (bert_config_file, vocab_file))
        request = ModelRequest(self.name, config_path or None, vocab_path or None, do_lower_case)
        self._choice = ModelChoice(request, modeling.BertConfig)
        self.config, self.text_files = self._choice.config, self._choice.model_files()
        self._trained_with = self._choice.record.get("flags", {})
        self.max_seq_length = self._length(self.config.max_position_embeddings)
        vocab_path = self._choice.require_tokens("[CLS]", "[SEP]", "[UNK]")
        self.tokenizer = tokenization.FullTokenizer(vocab_path, self._choice.casing())
        self._runners: dict[str, RowRunner] = {}
        self._has_warned = False
        self._choice.require_initial().read(self._load)

    def classify(self, texts: TextsOrPairs) -> list[Result]:
        """For each text or pair: `label` or `labels` with `probabilities`, or else a `score`."""
        model = self._model_for("classify")
        rows = text_rows.encode(text_input.as_pairs(texts), self.tokenizer, self.max_seq_length)
        runner = self._runner(
            "classify", lambda *inputs: model.scores(model.logits(*inputs)), self.max_seq_length
        )
        return self._with_truncation([_verdict(model, row) for row in runner(rows).tolist()], rows)

    def fill_mask(self, texts: Texts, top_k: int = 5) -> list[Result]:
        """For each text, its `masks`, each with its offsets and its `top_k` best `candidates`."""
        _require_positive(top_k=top_k)
        results = self._mask_filler(text_input.as_texts(texts), top_k)
        self._warn_of_truncation(results)
        return results

    def embed(
        self, texts: TextsOrPairs, pooling: str | None = None, normalize: bool | None = None
    ) -> list[Result]:
        """An `embedding` for each text or pair.

        Without `pooling`, it follows a sentence-transformers model's settings, and otherwise takes
        the mean over the tokens.
        """
        if pooling not in (None, *vectors.POOLINGS):
            raise UserError(f"Unknown pooling {pooling!r}. Choose {', '.join(vectors.POOLINGS)}.")
        if pooling == "pooler":
            vectors.require_pooler(self._stored_names, self._choice.record, self.name)
        settings = sentence_settings.SentenceSettings(pooling) if pooling else self._own_settings
        pairs = [settings.prepare(pair) for pair in text_input.as_pairs(texts)]
        length = self.max_seq_length
        if settings.max_length:
            length = self._choice.length_limit(self._given_length, settings.max_length)
        rows = text_rows.encode(pairs, self.tokenizer, length)
        function = functools.partial(vectors.text_vectors, self._encoder, settings.pooling, [-1])
        matrix = self._runner(f"{settings.pooling} {length}", function, length)(rows)
        if settings.normalize if normalize is None else normalize:
            matrix /= np.maximum(np.linalg.norm(matrix, axis=-1, keepdims=True), _SMALLEST_NORM)
        return self._with_truncation([{"embedding": row} for row in matrix.tolist()], rows)

    def tag(self, texts: Texts) -> list[Result]:
        """The `entities` in each text, with their character offsets. Texts may have any length."""
        return self._tagger(text_input.as_texts(texts))

    def answer(
        self,
        questions: TextsOrPairs,
        contexts: Texts | None = None,
        max_answer_length: int = 30,
        null_score_diff_threshold: float | None = None,
    ) -> list[Result]:
        """The `answer` to each question, with its character offsets in a context of any length.

        Give a context for each question, one for all, or none and (question, context) pairs.
        A model trained on unanswerable questions may answer "", as may any once given a threshold.
        """
        _require_positive(max_answer_length=max_answer_length)
        pairs = text_input.as_questions(questions, contexts)
        if null_score_diff_threshold is None and self._model_for("answer").version_2_with_negative:
            null_score_diff_threshold = self._trained_with.get("null_score_diff_threshold", 0.0)
        results = self._answerer(pairs, max_answer_length, null_score_diff_threshold)
        self._warn_of_truncation(results)
        return results

    def generate(
        self, texts: Texts, max_new_tokens: int = 30, temperature: float = 0.0, random_seed: int = 0
    ) -> list[Result]:
        """For each text, its `continuation`, that one's `tokens`, and both together as `text`.

        At `temperature` 0, each token is the likeliest. Otherwise it is drawn, at 1 by the model's
        own probabilities. The draws follow from `random_seed` and the text.
        """
        _require_positive(max_new_tokens=max_new_tokens)
        results = self._generator(
            text_input.as_texts(texts), max_new_tokens, temperature, random_seed
        )
        self._warn_of_truncation(results)
        return results

    def require(self, task: str) -> None:
        """Raises a UserError unless the model can serve this task."""
        if task in self._lacks:
            raise UserError(
                f"{self.name} cannot {task}: it has no usable {self._lacks[task]}. "
                "Choose a complete model."
            )
        if task not in self.tasks:
            raise UserError(
                f"{self.name} has no head for {task}. It can serve: {', '.join(self.tasks)}. "
                "Choose one of those, or a model that was trained for this task."
            )

    def _load(self, stored: weights.Weights) -> None:
        record, self._stored_names = self._choice.record, frozenset(stored.shapes)
        self._models: dict[str, Any] = {}
        self._lacks: dict[str, str] = {}  # what would have to run on random weights
        for head in heads.heads_of(record, stored):
            task, model_class, unread = _HEADS[head]
            model = model_class(self.config, **model_class.stored_arguments(record, stored, {}))
            if getattr(model, "objective", None) == "causal_lm":
                task = "generate"
            variables = by_checkpoint_name(model.weights)
            fresh = weights.load_into(variables, stored, model.unfit_names(record, stored))
            if needed := [name for name in fresh if not name.startswith(unread)]:
                self._lacks[task] = weights.summarize(needed)
            self._models[task] = model
        if self._models:
            self._encoder = next(iter(self._models.values())).bert
        else:
            self._encoder = modeling.BertModel(self.config)
            weights.load_into(by_checkpoint_name(self._encoder.weights), stored)
        self.task = next(iter(self._models), "embed")
        self.tasks = [task for task in (*self._models, "embed") if task not in self._lacks]

    def _model_for(self, task: str) -> Any:
        self.require(task)
        return self._models[task]

    def _length(self, default: int) -> int:
        trained = self._trained_with.get("max_seq_length", default)
        return self._choice.length_limit(self._given_length, trained)

    def _runner(self, key: str, function: RowFunction, length: int) -> RowRunner:
        if key not in self._runners:
            self._runners[key] = RowRunner(function, self.config, Shapes(length), self._batch_size)
        return self._runners[key]

    @functools.cached_property
    def _own_settings(self) -> sentence_settings.SentenceSettings:
        return sentence_settings.read(self._choice.require_initial())

    @functools.cached_property
    def _mask_filler(self) -> MaskFiller:
        model = self._model_for("fill_mask")
        self._choice.require_tokens(MASK)
        return MaskFiller(model, self.tokenizer, self.max_seq_length, self._batch_size)

    @functools.cached_property
    def _generator(self) -> TextGenerator:
        model = self._model_for("generate")
        return TextGenerator(model, self.tokenizer, self.max_seq_length, self._batch_size)

    @functools.cached_property
    def _tagger(self) -> TextTagger:
        model = self._model_for("tag")
        return TextTagger(model, self.tokenizer, self.max_seq_length, self._batch_size)

    @functools.cached_property
    def _answerer(self) -> TextAnswerer:
        model, length = self._model_for("answer"), self._length(_SQUAD_LENGTH)
        return TextAnswerer(model, self.tokenizer, length, self._batch_size, self._trained_with)

    def _with_truncation(self, results: list[Result], rows: list[text_rows.Row]) -> list[Result]:
        for result, row in zip(results, rows, strict=True):
            result["truncated"] = row.is_truncated
        self._warn_of_truncation(results)
        return results

    def _warn_of_truncation(self, results: list[Result]) -> None:
        if not self._has_warned and any(result["truncated"] for result in results):
            self._has_warned = True
            console.warn('A text is too long to be read whole. Each such result says "truncated".')


def _require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UserError(f"{name} is {number!r}, but must be a whole number from 1.")


def _verdict(model: run_classifier.BertClassifier, scores: list[float]) -> Result:
    if model.problem_type == REGRESSION:
        return {"score": scores[0]}
    labels = model.labels or [str(index) for index in range(len(scores))]
    verdict: Result = {"label": labels[int(np.argmax(scores))]}
    if model.problem_type == MULTI_LABEL:
        applies = (score > metrics.THRESHOLD for score in scores)
        verdict = {"labels": list(itertools.compress(labels, applies))}
    return verdict | {"probabilities": dict(zip(labels, scores, strict=True))}


# The flags that one task alone reads. All but the context are arguments of its method.
_TASK_FLAGS = {
    "fill_mask": ("top_k",),
    "embed": ("pooling", "normalize"),
    "answer": ("max_answer_length", "null_score_diff_threshold", "context", "context_file"),
    "generate": ("max_new_tokens", "temperature", "random_seed"),
}


def _choose_task(flags: command.Flags, predictor: Predictor) -> tuple[str, Callable]:
    """The task that is named, or that the flags imply, or else the model's own; and its method."""
    given = {
        name: task for task, names in _TASK_FLAGS.items() for name in names if flags[name].present
    }
    task = flags.task or next(iter(given.values()), predictor.task)
    for name, owner in given.items():
        if owner != task:
            raise UserError(f"--{name} belongs to {owner}, but the task is {task}. Leave it out.")
    predictor.require(task)
    if not flags.task and len(predictor.tasks) > 2:
        console.say(f"Using --task={task}. The model can serve: {', '.join(predictor.tasks)}.")
    options = {name: flags[name].value for name in given if not name.startswith("context")}
    return task, functools.partial(getattr(predictor, task), **options)


def _requests(flags: command.Flags, task: str, context: str | None) -> Iterator[list[Any]]:
    """What the input asks, a group of lines at a time."""
    path = flags.input_file or "-"
    source = "--text" if flags.text else line_groups.name_of(path)
    input_format = flags.input_format
    numbers = itertools.count(1)
    for lines in [flags.text] if flags.text else line_groups.read(path, flags.encoding):
        group: list[Any] = []
        for line in lines:
            input_format = input_format or text_input.guess_format(source, line)
            is_json, place = input_format == "jsonl", f"{source}, line {next(numbers)}"
            try:
                group.append(text_input.read_line(line, place, task, is_json, context))
            except UserError:
                yield group  # so that the output ends just before the line that is named
                raise
        yield group


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_model_flags(define)
    flags["init_checkpoint"].help = "The model: a checkpoint, a model's folder, or a hub name."
    flags.set_default("max_seq_length", None)
    flags["max_seq_length"].help += " By default, as the model was trained, or all that it allows."
    bound: Any = {"flag_values": flags}
    define.choice("task", None, TASKS, "By default, the model's own.")
    absl_flags.DEFINE_multi_string("text", None, "A text, or 'A ||| B'.", **bound)
    define.text("input_file", None, "A text or 'A ||| B' on each line. By default standard input.")
    define.choice("input_format", None, ["text", "jsonl"], "By default, as the file's name says.")
    define.text("encoding", None, "The input's encoding, if it is not UTF-8 or UTF-16.")
    define.text("output_file", "-", "Where the JSON Lines go; - for standard output.")
    define.count("batch_size", 8, "Full-length texts computed at once.")
    define.count("top_k", 5, "For fill_mask, the candidates for each [MASK].")
    define.choice("pooling", None, vectors.POOLINGS, "For embed. By default the model's, or mean.")
    define.switch("normalize", None, "For embed, scale to length 1. Follows the model.")
    define.text("context", None, "For answer, the passage that every question is about.")
    define.text("context_file", None, "For answer, a file that holds that passage.")
    define.count("max_answer_length", 30, "For answer, the most tokens in an answer.")
    define.count("max_new_tokens", 30, "For generate, the most tokens to add.")
    define.number("temperature", 0.0, "For generate, 0 takes the likeliest token, and 1 draws.")
    define.count("random_seed", 0, "For generate, seeds the draws.", least=0)
    absl_flags.DEFINE_float(
        "null_score_diff_threshold",
        None,
        "For answer, give none where that outscores the best answer by more than this.",
        **bound,
    )


def run(flags: command.Flags) -> None:
    command.require(flags, "init_checkpoint", "output_file")
    for first, second in (("text", "input_file"), ("context", "context_file")):
        if flags[first].present and flags[second].present:
            raise UserError(f"Give --{first} or --{second}, but not both.")
    if flags.input_file is not None:
        command.require(flags, "input_file")
        line_groups.require_input(flags.input_file)
    context = flags.context
    if flags.context_file:
        context = text_files.read_text(flags.context_file, encoding=flags.encoding)

    names = ("bert_config_file", "vocab_file", "do_lower_case", "max_seq_length", "batch_size")
    predictor = Predictor(flags.init_checkpoint, **{name: getattr(flags, name) for name in names})
    task, serve = _choose_task(flags, predictor)
    if flags.output_file not in result_files.STANDARD_OUTPUT:
        inputs = filter(None, [flags.input_file, flags.context_file, *predictor.text_files])
        output_paths.require_apart([flags.output_file], inputs, "output_file")
    if not (flags.text or flags.input_file) and line_groups.is_keyboard():
        console.say(f"Ready to {task}. Type a text on each line.")

    truncated, without_mask = LineTally(), LineTally()
    with result_files.open_output(flags.output_file) as file:
        for group in _requests(flags, task, context):
            results = serve(group)
            result_files.write_json_lines(file, results, ascii_only=False)
            truncated.add(result.get("truncated", False) for result in results)
            if task == "fill_mask":
                without_mask.add(bool(text.strip()) and MASK not in text for text in group)
    truncated.warn("Truncated", "Shorten them, or raise --max_seq_length if the model allows.")
    without_mask.warn(f"No {MASK} to fill", "Write it in capitals, or choose another --task.")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
