"""Trains an encoder-decoder on parallel text, and translates with it.

python build_vocab.py --input_file=train.de,train.en --vocab_size=8000 --do_lower_case=false \\
    --output_dir=vocabulary
python run_translation.py --vocab_file=vocabulary/vocab.txt --output_dir=de_en --do_train \\
    --train_source_file=train.de --train_target_file=train.en
python run_translation.py --output_dir=de_en --do_predict --predict_file=test.de

In Python, use the class Translator.
"""

import importlib.util
import itertools
import math
import os
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

import modeling_seq2seq
import optimization
import tokenization
from bertlib import command, console, hardware
from bertlib.data import files, text_files
from bertlib.data.python_data import Data, Files, as_file
from bertlib.errors import UserError
from bertlib.hardware import ENGINE_KEYS, TENSORFLOW, EngineSettings
from bertlib.inference import batching, text_input
from bertlib.inference.forward import Forward
from bertlib.models import huggingface
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tasks.generation import engine_steps, parallel_text
from bertlib.tasks.generation.parallel_text import EncodedLines, Pairs
from bertlib.training.loop import Validation
from bertlib.training.output_folder import Outputs
from bertlib.training.run import Run
from bertlib.training.settings import PredictionSettings, Schedule, default_warmup, steps_setting

TASK = "translation"

# The keys of the config that settings of the same names can set.
_CONFIG_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_decoder_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_dropout_prob",
)
_LEAST_WARMUP_FOR_RATE = 1000  # the formula would give a short run far too high a peak
_NO_BLEU = 'BLEU needs sacreBLEU, which is not installed. In a checkout, run: pip install ".[bleu]"'
_BLEU_TOKENIZERS = ["13a", "intl", "zh", "char", "none"]  # its others need a download or a package
_CHECKED_LINES = 10_000
_TOKENS_A_ROW = 128  # a batch size counts rows of this length, and takes in more short ones


class Translator:
    """Call it on texts, for a translation of each. A blank text gives a blank one."""

    def __init__(
        self,
        model: modeling_seq2seq.Seq2SeqModel,
        tokenizer: tokenization.Tokenizer,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        batch_size: int = 8,
        **engine: Any,
    ) -> None:
        """`engine` may give `engine`, `precision` and `calibration_file`, as for a `Predictor`."""
        self.model = model
        self.tokenizer = tokenizer
        self.beam_size = beam_size
        self.length_penalty = length_penalty
        self.batch_size = batch_size
        start_id = tokenizer.special_id("cls")
        self._end_id = tokenizer.special_id("sep")
        banned = tokenizer.unwritten_ids(model.config.vocab_size)
        self.generator = modeling_seq2seq.Generator(model, start_id, self._end_id, banned)
        if (settings := EngineSettings.of(engine)).engine != TENSORFLOW:
            settings.check_engine()
            engine_steps.move(self.generator.steps, model, tokenizer, settings)

    @classmethod
    def from_pretrained(cls, name: files.Path, **kwargs: Any) -> Self:
        """Loads an output folder of this script."""
        engine = EngineSettings.of({key: kwargs.get(key) for key in ENGINE_KEYS})
        engine.check_engine()
        model = modeling_seq2seq.Seq2SeqModel.from_pretrained(name, dtype=engine.dtype)
        return cls(model, tokenization.FullTokenizer.from_pretrained(name), **kwargs)

    def __call__(self, texts: text_input.Texts) -> list[str]:
        hardware.require_unforked()
        lines = EncodedLines(text_input.as_texts(texts), self.tokenizer, "the texts")
        return self.translate_encoded(lines)

    def translate_encoded(self, lines: EncodedLines) -> list[str]:
        lines.require_translatable()
        texts = [""] * len(lines)
        budget = self.batch_size * _TOKENS_A_ROW
        with console.progress(int(np.count_nonzero(lines.lengths)), "lines") as bar:
            for numbers in batching.by_length(lines.lengths, lambda length: budget // (length + 1)):
                sources = [[*lines[number], self._end_id] for number in numbers]
                targets = self.generator(sources, self.beam_size, self.length_penalty)
                for number, ids in zip(numbers, targets, strict=True):
                    texts[number] = self.tokenizer.decode(ids)
                bar.update(len(numbers))
        return texts


def _size_setting(name: str, meaning: str) -> Any:
    default = getattr(modeling_seq2seq.Seq2SeqConfig, name)
    return setting(None, f"{meaning} By default the model's, or {default}.")


class Settings(PredictionSettings, EncodingSettings):
    """The script's flags, and the keywords of `train`."""

    train_source_file: str | None = setting(None, "Sentences to translate in training, one a line.")
    train_target_file: str | None = setting(None, "Their translations, line for line.")
    eval_source_file: str | None = setting(None, "Sentences for --do_eval and --eval_steps.")
    eval_target_file: str | None = setting(None, "Their translations, line for line.")
    predict_file: str | None = setting(None, "Sentences for --do_predict to translate.")
    reference_file: str | None = setting(None, "Their right translations, to score the model's by.")

    hidden_size: int | None = _size_setting("hidden_size", "The model's width.")
    num_hidden_layers: int | None = _size_setting("num_hidden_layers", "The encoder's layers.")
    num_decoder_layers: int | None = _size_setting("num_decoder_layers", "The decoder's layers.")
    num_attention_heads: int | None = _size_setting("num_attention_heads", "Attention's heads.")
    intermediate_size: int | None = _size_setting("intermediate_size", "The feed-forward width.")
    hidden_dropout_prob: float | None = _size_setting("hidden_dropout_prob", "Dropout.")

    train_batch_size: int = 128
    learning_rate: float | None = setting(  # type: ignore[assignment]
        None, "The peak learning rate. By default 1 / sqrt(hidden_size * num_warmup_steps)."
    )
    num_train_steps: int = steps_setting(100000, "The step at which training ends.")
    num_warmup_steps: int = steps_setting(
        4000, "Steps in which the rate rises. By default at most a tenth of all."
    )
    label_smoothing: float = setting(0.1, "The share of a target spread over all words.", most=1)
    beam_size: int = setting(4, "Translations followed at once; 1 is greedy search.")
    length_penalty: float = setting(0.6, "Above 0, longer translations are favoured.", most=10)
    bleu_tokenizer: str = setting("13a", "How sacreBLEU splits the text.", choices=_BLEU_TOKENIZERS)

    @property
    def is_original(self) -> bool:
        return False

    def check(self) -> None:
        super().check()
        if self.do_predict:
            require(self, "predict_file")
        if not _has_sacrebleu():
            if self.do_predict and self.reference_file:
                raise UserError(_NO_BLEU)
            if self.do_eval:
                console.warn(f"Only the loss will be reported. {_NO_BLEU}")


_OUTPUTS = Outputs(
    eval=["eval_results.txt", "eval_translations.txt"],
    predict=["eval_results_predict.txt", "translations.txt"],
)


class _ToTranslate(NamedTuple):
    source: EncodedLines
    references: list[str] | None


def _read_pairs(
    settings: Settings, kind: str, tokenizer: tokenization.Tokenizer
) -> tuple[EncodedLines, Pairs]:
    source_file, target_file = require(settings, f"{kind}_source_file", f"{kind}_target_file")
    source = parallel_text.read(source_file, tokenizer, settings.encoding)
    target = parallel_text.read(target_file, tokenizer, settings.encoding)
    return source, Pairs(source, target, tokenizer, settings.max_seq_length)


def _prepare(settings: Settings, source: EncodedLines, reference_file: str | None) -> _ToTranslate:
    source.require_translatable()
    if long_lines := np.count_nonzero(source.lengths >= settings.max_seq_length):
        console.warn(
            f"{long_lines} line(s) of {source.name} are longer than any in training. They are "
            "translated whole, but perhaps badly. Put each sentence on a line of its own."
        )
    if reference_file is None:
        return _ToTranslate(source, None)
    references = list(text_files.read_lines(reference_file, encoding=settings.encoding))
    count = parallel_text.shared_lines(source, reference_file, [len(r.strip()) for r in references])
    return _ToTranslate(source, references[:count])


def evaluate(forward: Forward, pairs: Pairs) -> dict[str, float]:
    """How well each token of the targets is guessed from the true ones before it."""
    sums = batching.outputs_in_order(forward, pairs)
    loss, accuracy = (
        sums[name].sum(dtype=float) / pairs.target_tokens for name in ("loss", "accuracy")
    )
    return {"eval_loss": loss, "eval_perplexity": float(np.exp(loss)), "eval_accuracy": accuracy}


def _has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def _bleu_scores(
    texts: Sequence[str], references: Sequence[str], tokenizer: str
) -> dict[str, float]:
    """The score as written and lower-cased, from 0 to 100. Shows the signature to cite."""
    from sacrebleu.metrics import BLEU

    references = [unicodedata.normalize("NFC", line) for line in references]  # as the texts are
    results = {}
    for name, lowercase in (("eval_bleu", False), ("eval_bleu_lowercase", True)):
        metric = BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
        results[name] = metric.corpus_score(texts, [references]).score
        console.say(f"sacreBLEU {results[name]:.2f} ({metric.get_signature()})")
    return results


def _choose_model(run: Run[Settings]) -> Settings:
    """Gives the settings that follow the model their values, so that the metadata has them."""
    given = {key: getattr(run.settings, key) for key in _CONFIG_KEYS if key in run.settings.given}
    settings = run.choose_model(given, is_translation=True)
    run.claim(TASK)
    own_config = run.choice.output.config_file
    if own_config and not huggingface.read_config(own_config).get("is_encoder_decoder"):
        raise run.another_task(f"{own_config} describes a BERT")
    sizes = {key: getattr(run.config, key) for key in _CONFIG_KEYS}
    console.say(
        f"The model has {sizes['num_hidden_layers']} + {sizes['num_decoder_layers']} layers of "
        f"width {sizes['hidden_size']}, with {run.config.hidden_act}."
    )
    warmup = settings.num_warmup_steps
    rate = settings.learning_rate
    least_warmup = 1
    if "num_warmup_steps" not in settings.given:
        warmup = max(default_warmup(warmup, settings.num_train_steps, run.earlier), 1)
        least_warmup = _LEAST_WARMUP_FOR_RATE
    if rate is None:
        rate = 1 / math.sqrt(sizes["hidden_size"] * max(warmup, least_warmup))
    return run.settle(learning_rate=rate, num_warmup_steps=warmup, **sizes)


def _translate(
    run: Run[Settings],
    translator: Translator,
    job: _ToTranslate,
    results: dict[str, float],
    suffix: str,
) -> None:
    """Writes the translations, and reports `results` with any BLEU scores."""
    results_name, name = _OUTPUTS.predict if suffix else _OUTPUTS.eval
    texts = translator.translate_encoded(job.source)
    if job.references is not None and _has_sacrebleu():
        scored = texts[: len(job.references)]
        results = results | _bleu_scores(scored, job.references, run.settings.bleu_tokenizer)
    if results:
        run.report(results, suffix, beside=[name])
    else:
        run.output.set_aside(results_name)
    files.write_text(run.path(name), "".join(f"{text}\n" for text in texts))
    console.say(f"Wrote {run.path(name)}.")


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: read the sentence pairs, build the model, train, evaluate and translate."""
    with Run(settings, _OUTPUTS) as run:
        settings = _choose_model(run)
        tokenizer = run.tokenizer

        if settings.do_train:
            _, pairs = _read_pairs(settings, "train", tokenizer)
            for path in require(settings, "train_source_file", "train_target_file"):
                lines = text_files.read_lines(path, encoding=settings.encoding)
                run.require_known_text(itertools.islice(lines, _CHECKED_LINES), path)
            pairs.show(tokenizer)
            run.metadata.train_data = pairs.summary()
        if settings.needs_dev_data:
            dev_source, dev = _read_pairs(settings, "eval", tokenizer)
            run.metadata.dev_data = dev.summary()
        if settings.do_eval:
            dev_job = _prepare(settings, dev_source, settings.eval_target_file)
        if settings.do_predict:
            source = parallel_text.read(settings.predict_file or "", tokenizer, settings.encoding)
            test_job = _prepare(settings, source, settings.reference_file)

        model = run.load_model(
            modeling_seq2seq.Seq2SeqModel, label_smoothing=settings.label_smoothing
        )

        if settings.do_train:
            schedule = Schedule(settings.num_train_steps, settings.num_warmup_steps)
            train_step = run.train_step(
                lambda: optimization.create_seq2seq_optimizer(
                    settings.learning_rate or 0.0, schedule.warmup, settings.optimizer
                )
            )
            validation = Validation(lambda: evaluate(run.forward, dev), "eval_accuracy")
            run.train(train_step, run.shuffled(pairs), schedule, validation)

        dev_results = evaluate(run.forward, dev) if settings.do_eval else {}
        if run.is_chief and (settings.do_eval or settings.do_predict):
            translator = Translator(
                model,
                tokenizer,
                settings.beam_size,
                settings.length_penalty,
                settings.predict_batch_size,
                **{key: getattr(settings, key) for key in ENGINE_KEYS},
            )
            if settings.do_eval:
                _translate(run, translator, dev_job, dev_results, "")
            if settings.do_predict:
                _translate(run, translator, test_job, {}, "_predict")
        return run.results()


def train(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: Data | tuple[files.Path, files.Path] | None = None,
    eval: Data | tuple[files.Path, files.Path] | None = None,
    predict: files.Path | Sequence[str] | None = None,
    **settings: object,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    `train` and `eval` are a pair of files, or else a table, a list of dicts, a DataFrame or a
    Dataset with the columns `source` and `target`. `predict` is a file or a list of texts. Each
    implies its `do_` setting. The other settings are the flags.
    """

    def as_files(kind: str, data: Any) -> Files | None:
        if data is None:
            return None
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        if not (is_pair and all(isinstance(path, str | os.PathLike) for path in data)):
            columns = "source", "target"
            encoding = cast(str | None, settings.get("encoding"))
            data = parallel_text.read_table(as_file(data, kind), encoding, columns)
        return Files({f"{kind}_source_file": data[0], f"{kind}_target_file": data[1]})

    if not isinstance(predict, str | os.PathLike | None):
        (predict,) = parallel_text.read_table(as_file(predict, "predict"), None, ["text"])
    data = {"train": as_files("train", train), "eval": as_files("eval", eval), "predict": predict}
    return _run(Settings.of_call(init_checkpoint, output_dir, settings, **data))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
