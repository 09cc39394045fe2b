"""Predictor: a finished model, from raw texts to results."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tokenization
from bertlib import console, hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.hardware import FLOAT32, TENSORFLOW, EngineSettings
from bertlib.inference import cache, converted, onnx_export, served_model
from bertlib.inference.served_model import EMBED, Heads, ServedModel
from bertlib.inference.serving import Result, Serving, require_positive
from bertlib.inference.text_input import Texts, TextsOrPairs
from bertlib.models import loading, sentence_settings, weights
from bertlib.models.choice import ModelChoice, ModelSettings
from bertlib.models.stored_model import StoredModel, beside_vocab

if TYPE_CHECKING:  # a converted model is served without TensorFlow
    import modeling


class Predictor:
    """Loads a model once, and serves batches of raw text.

    `name` is anything that --init_checkpoint takes, an ONNX export's folder, or a model in memory,
    with its `tokenizer` unless it was loaded with one beside it. The other arguments match the
    script's flags. Each method gives a list with a dict of plain values for each input, in order.
    `tasks` names the methods that this model can serve, its own first.
    """

    def __init__(
        self,
        name: "files.Path | modeling.PretrainedModel",
        *,
        bert_config_file: files.Path | None = None,
        vocab_file: files.Path | None = None,
        do_lower_case: bool | None = None,
        max_seq_length: int | None = None,
        batch_size: int = 8,
        tokenizer: tokenization.Tokenizer | None = None,
        engine: str = TENSORFLOW,
        precision: str = FLOAT32,
        calibration_file: files.Path | None = None,
    ) -> None:
        require_positive(batch_size=batch_size)
        settings = EngineSettings.of(
            {"engine": engine, "precision": precision, "calibration_file": calibration_file}
        )
        is_stored = isinstance(name, str | os.PathLike)
        self.name = os.fspath(name) if is_stored else f"The {type(name).__name__}"  # type: ignore
        self._model: ServedModel
        if is_stored and onnx_export.is_in(self.name):
            self._model = onnx_export.OnnxExport(self.name, settings)
            self._model.settings.check_engine()
            self.text_files = [entry.path for entry in os.scandir(os.path.expanduser(self.name))]
        elif is_stored:
            settings.check_engine()
            given = {"bert_config_file": bert_config_file, "vocab_file": vocab_file}
            given |= {"init_checkpoint": self.name}
            choice = ModelChoice(ModelSettings.of(given | {"do_lower_case": do_lower_case}))
            self._model = _stored(choice, settings, bert_config_file)
            self.text_files = choice.model_files()
            tokenizer = tokenizer or choice.tokenizer()
        else:
            settings.check_engine()
            self._model, self.text_files = _in_memory(name, settings), []
        description = self._model.description
        self.tokenizer = tokenizer or _tokenizer_for(self._model.origin, vocab_file, do_lower_case)
        self.tokenizer.may_import_tensorflow = False
        if max(i for token, i in self.tokenizer.vocab.items() if token) >= description.vocab_size:
            raise UserError(f"{self.name} has fewer tokens than the tokenizer. Give its own.")
        self.task = next(iter(description.tasks))
        self.tasks = [task for task in description.tasks if task not in description.lacks]
        self._serving = Serving(self.task, self._model, self.tokenizer, batch_size, max_seq_length)
        self.max_seq_length = self._serving.length()
        self._predictors: dict[str, Callable] = {}
        self.given_length, self.warns_of_truncation = max_seq_length, True

    @property
    def config(self) -> "modeling.BertConfig":
        return self._model.heads.by_task()[EMBED].config

    @property
    def settings(self) -> EngineSettings:
        """The engine and precision in force, which an ONNX export may have changed."""
        return self._model.settings

    @property
    def stored(self) -> StoredModel | None:
        """The model's files. A model that was made in memory has none."""
        return self._model.origin

    def digest(self) -> str:
        """A digest of all that the model is built from."""
        return self._model.digest()

    def fingerprint(self) -> str:
        """Of the weights and sentence settings, wherever they lie and whatever runs them."""
        origin = self._model.origin
        return self._model.fingerprint() + (sentence_settings.digest(origin) if origin else "")

    def predict(self, task: str, *inputs: Any, **options: Any) -> list[Result]:
        """Serves a task by its name, such as that of a head of your own."""
        results = self.handler(task)(*inputs, **options)
        if self.warns_of_truncation and any(result.get("truncated") for result in results):
            self.warns_of_truncation = False
            console.warn('A text is too long to be read whole. Each such result says "truncated".')
        return results

    def handler(self, task: str) -> Any:
        """The object that serves a task, of the class that `loading.TASKS` names for it."""
        if self._model.settings.engine == TENSORFLOW:
            hardware.require_unforked()
        self.require(task)
        if task not in self._predictors:
            self._predictors[task] = loading.task_class(task)(
                dataclasses.replace(self._serving, task=task)
            )
        return self._predictors[task]

    def max_tokens(self, task: str) -> int | None:
        """Beyond so many, with the special ones, an input is cut. None if it is read in windows."""
        return getattr(self.handler(task), "max_tokens", None)

    def classify(
        self, texts: TextsOrPairs, top_k: int | None = None, logits: bool = False
    ) -> list[Result]:
        """For each text or pair: `label` or `labels` with `probabilities`, or else a `score`.

        `top_k` adds so many of the best classes as `candidates`, and `logits` adds those.
        """
        return self.predict("classify", texts, top_k, logits)

    def fill_mask(self, texts: Texts, top_k: int = 5) -> list[Result]:
        """For each text, its `masks`, each with its offsets and its `top_k` best `candidates`."""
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
        """An `embedding` for each text or pair.

        Without `pooling`, it follows a sentence-transformers model's settings, and otherwise takes
        the mean over the tokens. `prompt`, or the model's own under `prompt_name`, goes before each
        text; "query" and "document" always serve. Vectors are cut to `dimensions`, then normalized.
        """
        return self.predict("embed", texts, pooling, normalize, prompt_name, prompt, dimensions)

    def tag(self, texts: Texts) -> list[Result]:
        """The `entities` in each text, with their character offsets. Texts may have any length."""
        return self.predict("tag", texts)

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
        limits = max_answer_length, null_score_diff_threshold
        return self.predict("answer", questions, contexts, *limits)

    def generate(
        self, texts: Texts, max_new_tokens: int = 30, temperature: float = 0.0, random_seed: int = 0
    ) -> list[Result]:
        """For each text, its `continuation`, that one's `tokens`, and both together as `text`.

        At `temperature` 0, each token is the likeliest. Otherwise it is drawn, at 1 by the model's
        own probabilities. The draws follow from `random_seed` and the text.
        """
        return self.predict("generate", texts, max_new_tokens, temperature, random_seed)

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


def _stored(choice: ModelChoice, settings: EngineSettings, config_file: Any) -> ServedModel:
    found = choice.require_initial()
    choice.config_path()  # refuses a missing one before a missing vocabulary

    def build() -> Heads:
        hardware.require_unforked()
        import modeling
        from bertlib.models.loading import heads_of, load_model

        heads = Heads([], {})
        for model_class in heads_of(found) or [modeling.BertModel]:
            encoder = heads.models[0].bert if heads.models else choice.config
            loaded = load_model(found, model_class, encoder, dtype=settings.dtype)
            if needed := loaded.needed_untrained():
                heads.lacks[loaded.model.inference_task] = weights.summarize(needed)
            heads.models.append(loaded.model)
        return heads

    @functools.cache
    def digest(_weights: str) -> str:
        return served_model.digest_of_stored(found, config_file)

    # Damaged weights give way to earlier ones.
    return ServedModel(
        *(settings, found, build, lambda: digest(found.weight_paths[0])),
        lambda: cache.digest_of_files(served_model.weight_files(found)),
    )


def _in_memory(model: Any, settings: EngineSettings) -> ServedModel:
    if getattr(model.config, "is_encoder_decoder", False):
        raise UserError("This is a translation model. Use run_translation.Translator.")
    if settings.engine == TENSORFLOW and settings.dtype not in (FLOAT32, model.dtype_policy.name):
        other = type(model).from_config(model.get_config() | {"dtype": settings.dtype})
        other.set_weights(model.get_weights())
        other.origin, model = model.origin, other
    digest = functools.cache(lambda: converted.digest_of(model))
    fingerprint = functools.partial(converted.digest_of_weights, model)
    return ServedModel(settings, model.origin, lambda: Heads([model], {}), digest, fingerprint)


def _tokenizer_for(
    origin: StoredModel | None, vocab_file: files.Path | None, do_lower_case: bool | None
) -> tokenization.Tokenizer:
    if vocab_file:
        path = os.fspath(vocab_file)
        origin = beside_vocab(path).with_vocab(path)
    if origin is None:
        raise UserError("This model came without a vocabulary. Give a tokenizer.")
    return origin.tokenizer(do_lower_case)
