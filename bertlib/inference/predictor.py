"""`Predictor`, which takes raw texts to results.

It opens a `ServedModel`, and hands each call to the task's class in tasks/*/predicting.py. That
class tokenizes the texts, runs them through the model's `forward`, and words the results.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from bertlib import console, hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.hardware import AUTO, FLOAT32, TENSORFLOW
from bertlib.inference import served_model
from bertlib.inference.on_disk import OnDisk
from bertlib.inference.onnx_export import OnnxExport
from bertlib.inference.text_input import Result, Texts, TextsOrPairs
from bertlib.models import loading, sentence_settings
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:  # a converted model is served without TensorFlow
    import modeling
    from bertlib.nn.pretrained import PretrainedModel
    from bertlib.tasks.classification.predicting import TextClassifier
    from bertlib.tasks.embedding.predicting import TextEmbedder


class Predictor:
    """Loads a model once, and serves batches of raw text.

    `name` is anything that --init_checkpoint takes, an ONNX export's folder, or a model in memory.
    That needs its `tokenizer`, unless it was loaded with one beside it. The other arguments are
    the flags of run_inference.py.

    Each task's method gives a list with a dict of plain values for each input, in order. `tasks`
    names the methods that this model can serve, and `task` is the model's own.
    """

    def __init__(
        self,
        name: "files.Path | PretrainedModel",
        *,
        bert_config_file: files.Path | None = None,
        vocab_file: files.Path | None = None,
        do_lower_case: bool | None = None,
        max_seq_length: int | None = None,
        batch_size: int = 8,
        tokenizer: Tokenizer | None = None,
        engine: str = AUTO,
        precision: str = FLOAT32,
        calibration_file: files.Path | None = None,
        encoding: str | None = None,
    ) -> None:
        settings = served_model.PredictorSettings.of(
            {
                "bert_config_file": bert_config_file,
                "vocab_file": vocab_file,
                "do_lower_case": do_lower_case,
                "max_seq_length": max_seq_length,
                "batch_size": batch_size,
                "engine": engine,
                "precision": precision,
                "calibration_file": calibration_file,
                "encoding": encoding,
            }
        )
        model: served_model.ServedModel
        if not isinstance(name, str | os.PathLike):
            model = served_model.InMemory(name, settings, tokenizer)
        elif OnnxExport.is_in(os.fspath(name)):
            model = OnnxExport(os.fspath(name), settings, tokenizer)
        else:
            model = OnDisk(os.fspath(name), settings, tokenizer)
        description = model.description
        largest_id = max(index for token, index in model.tokenizer.vocab.items() if token)
        if largest_id >= description.vocab_size:
            raise UserError(f"{model.name} has fewer tokens than the tokenizer. Give its own.")
        model.tokenizer.may_import_tensorflow = False
        model.read_sentence_settings()

        self.name = model.name
        self.stored = model.stored  # None for a model that was made in memory
        self.text_files = model.files
        self.tokenizer = model.tokenizer
        self.task = next(iter(description.tasks))
        self.tasks = [task for task in description.tasks if task not in description.lacks]
        self.given_length = max_seq_length
        self.max_seq_length = model.length()
        self.warns_of_truncation = True
        self._model = model
        self._handlers: dict[str, Callable[..., list[Result]]] = {}

    @property
    def settings(self) -> served_model.PredictorSettings:
        """With the engine that runs the model now, and the precision of an ONNX export."""
        return self._model.settings

    def classify(
        self,
        texts: TextsOrPairs,
        top_k: int | None = None,
        logits: bool = False,
        explain: bool = False,
    ) -> list[Result]:
        """Gives each text's or pair's `label` or `labels` with `probabilities`, or its `score`.

        `top_k` adds so many of the best classes as `candidates`, and `logits` adds those.
        `explain` adds an `explanation`: each `word` with its `start` and `end`, the `part` of the
        pair that it is in (0 or 1), and its `weight`. That is how far the label's log-odds, or the
        score, fall without the word. With several labels, the words come once for each `label`.
        """
        return self.predict("classify", texts, top_k, logits, explain)

    def fill_mask(self, texts: Texts, top_k: int = 5) -> list[Result]:
        """Gives each text's `masks`, each with its offsets and its `top_k` best `candidates`."""
        return self.predict("fill_mask", texts, top_k)

    def embed(
        self,
        texts: TextsOrPairs,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> list[Result]:
        """Gives an `embedding` for each text or pair.

        Without `pooling`, it follows a sentence-transformers model's settings, and otherwise takes
        the mean over the tokens. `prompt`, or the model's own under `prompt_name`, goes before each
        text; "query" and "document" always serve. Vectors are cut to `dimensions`, then normalized.
        """
        return self.predict("embed", texts, pooling, normalize, prompt_name, prompt, dimensions)

    def tag(self, texts: Texts) -> list[Result]:
        """Gives the `entities` in each text, with their offsets. Texts may have any length."""
        return self.predict("tag", texts)

    def answer(
        self,
        questions: TextsOrPairs,
        contexts: Texts | None = None,
        max_answer_length: int = 30,
        null_score_diff_threshold: float | None = None,
    ) -> list[Result]:
        """Gives the `answer` to each question, with its offsets in a context of any length.

        Give a context for each question, one for all, or none and (question, context) pairs.
        A model trained on unanswerable questions may answer "", as may any once given a threshold.
        """
        return self.predict(
            "answer", questions, contexts, max_answer_length, null_score_diff_threshold
        )

    def choose(
        self,
        questions: str | Iterable[str | Sequence[str | Sequence[str]]],
        choices: Iterable[str] | Iterable[Iterable[str]] | None = None,
    ) -> list[Result]:
        """Gives each question's best `choice`, its `index` from 0, and all `probabilities`.

        Give a list of choices for each question, one list for all, or none and (question, choices)
        pairs. An empty choice counts as absent.
        """
        return self.predict("choose", questions, choices)

    def generate(
        self, texts: Texts, max_new_tokens: int = 30, temperature: float = 0.0, random_seed: int = 0
    ) -> list[Result]:
        """Gives each text's `continuation`, that one's `tokens`, and both together as `text`.

        At `temperature` 0, each token is the likeliest. Otherwise it is drawn, at 1 by the model's
        own probabilities. The draws follow from `random_seed` and the text.
        """
        return self.predict("generate", texts, max_new_tokens, temperature, random_seed)

    def predict(self, task: str, *inputs: Any, **options: Any) -> list[Result]:
        """Serves a task by its name, such as that of a head of your own."""
        results = self.handler(task)(*inputs, **options)
        if self.warns_of_truncation and any(result.get("truncated") for result in results):
            self.warns_of_truncation = False
            console.warn('A text is too long to be read whole. Each such result says "truncated".')
        return results

    @overload
    def handler(self, task: Literal["classify"]) -> "TextClassifier": ...
    @overload
    def handler(self, task: Literal["embed"]) -> "TextEmbedder": ...
    @overload
    def handler(self, task: str) -> Callable[..., list[Result]]: ...
    def handler(self, task: str) -> Callable[..., list[Result]]:
        """Gives the object that serves a task, of the class that `loading.TASKS` names for it."""
        if self.settings.engine == TENSORFLOW:
            hardware.require_unforked()
        self.require(task)
        if task not in self._handlers:
            self._handlers[task] = loading.task_class(task)(self._model)
        return self._handlers[task]

    def require(self, task: str) -> None:
        """Raises a UserError unless the model can serve this task."""
        if lacking := self._model.description.lacks.get(task):
            raise UserError(
                f"{self.name} cannot {task}: it has no usable {lacking}. Choose a complete model."
            )
        if task not in self.tasks:
            raise UserError(
                f"{self.name} has no head for {task}. It can serve: {', '.join(self.tasks)}. "
                "Choose one of those, or a model that was trained for this task."
            )

    def max_tokens(self, task: str) -> int | None:
        """The most tokens that a task reads, with the special ones. None if it reads in windows."""
        return getattr(self.handler(task), "max_tokens", None)

    @property
    def config(self) -> "modeling.BertConfig":
        return self._model.keras_model(served_model.EMBED).config

    def digest(self) -> str:
        """A hash of all that the model is built from, wherever it lies and whatever runs it."""
        return self._model.digest()

    def fingerprint(self) -> str:
        """The hash of weights and sentence settings that the first format of index stores."""
        settings = sentence_settings.digest(self.stored) if self.stored else ""
        return self._model.weights_fingerprint() + settings
