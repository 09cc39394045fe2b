"""Trains an encoder-decoder on parallel text, and translates with it.

python build_vocab.py --input_file=train.de,train.en --vocab_size=8000 --do_lower_case=false \\
    --output_dir=vocabulary
python run_translation.py --vocab_file=vocabulary/vocab.txt --output_dir=de_en --do_train \\
    --train_source_file=train.de --train_target_file=train.en
python run_translation.py --output_dir=de_en --do_predict --predict_file=test.de

In Python, use the class Translator.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import modeling_seq2seq
import optimization
import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.evaluation import bleu
from bertlib.inference import batching, text_input
from bertlib.io import files, output_paths, text_files
from bertlib.storage import huggingface
from bertlib.tasks.generation import parallel_text
from bertlib.tasks.generation.parallel_text import EncodedLines, Pairs
from bertlib.tokenizer import detokenizing, vocabulary
from bertlib.training import fine_tuning, runs

TASK = "translation"

# The keys of the config that flags of the same names can set.
_CONFIG_FLAGS = {
    "hidden_size": "The model's width.",
    "num_hidden_layers": "The encoder's layers.",
    "num_decoder_layers": "The decoder's layers.",
    "num_attention_heads": "Heads in each attention block.",
    "intermediate_size": "The feed-forward blocks' width.",
}
_TOKENS_A_ROW = 128  # a batch size counts rows of this length, and takes in more short ones


class Translator:
    """Call it on texts, for a translation of each. A blank text gives a blank one."""

    def __init__(
        self,
        model: modeling_seq2seq.Seq2SeqModel,
        tokenizer: tokenization.FullTokenizer,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        batch_size: int = 8,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.beam_size, self.length_penalty, self.batch_size = beam_size, length_penalty, batch_size
        vocabulary.require_tokens(
            tokenizer.vocab, ["[CLS]", "[SEP]", "[UNK]"], tokenizer.vocab_file
        )
        start_id, self._end_id = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]"])
        banned = detokenizing.unwritten_ids(tokenizer.inv_vocab, model.config.vocab_size)
        self.generator = modeling_seq2seq.Generator(model, start_id, self._end_id, banned)

    @classmethod
    def from_pretrained(cls, name: files.Path, **kwargs: Any) -> Self:
        """Loads an output folder of this script."""
        model = modeling_seq2seq.Seq2SeqModel.from_pretrained(name)
        return cls(model, tokenization.FullTokenizer.from_pretrained(name), **kwargs)

    def __call__(self, texts: text_input.Texts) -> list[str]:
        lines = EncodedLines(text_input.as_texts(texts), self.tokenizer, "the texts")
        return self.translate_encoded(lines)

    def translate_encoded(self, lines: EncodedLines) -> list[str]:
        lines.require_translatable()
        texts = [""] * len(lines)
        with console.progress(int(np.count_nonzero(lines.lengths)), "lines") as bar:
            for numbers in parallel_text.like_lengths(lines, self.batch_size * _TOKENS_A_ROW):
                sources = [[*lines[number], self._end_id] for number in numbers]
                targets = self.generator(sources, self.beam_size, self.length_penalty)
                for number, ids in zip(numbers, targets, strict=True):
                    pieces = self.tokenizer.convert_ids_to_tokens(ids)
                    texts[number] = detokenizing.detokenize(pieces)
                bar.update(len(numbers))
        return texts


class _ToTranslate(NamedTuple):
    source: EncodedLines
    references: list[str] | None


def _read_pairs(run: runs.Run, kind: str, tokenizer: Any) -> tuple[EncodedLines, Pairs]:
    flags, names = run.flags, (f"{kind}_source_file", f"{kind}_target_file")
    command.require(flags, *names)
    source, target = (
        parallel_text.read(getattr(flags, n), tokenizer, flags.encoding) for n in names
    )
    pairs = Pairs(source, target, tokenizer, flags.max_seq_length)
    run.record["train_data" if kind == "train" else "dev_data"] = pairs.summary()
    return source, pairs


def _prepare(run: runs.Run, source: EncodedLines, reference_file: str | None) -> _ToTranslate:
    source.require_translatable()
    if long_lines := np.count_nonzero(source.lengths >= run.flags.max_seq_length):
        console.warn(
            f"{long_lines} line(s) of {source.name} are longer than any in training. They are "
            "translated whole, but perhaps badly. Put each sentence on a line of its own."
        )
    if reference_file is None:
        return _ToTranslate(source, None)
    references = list(text_files.read_lines(reference_file, encoding=run.flags.encoding))
    parallel_text.require_parallel(source.name, len(source), reference_file, len(references))
    return _ToTranslate(source, references)


def evaluate(run: runs.Run, pairs: Pairs) -> dict[str, float]:
    """How well each token of the targets is guessed from the true ones before it."""
    size = run.flags.eval_batch_size
    sums = batching.outputs_in_order(run.forward, pairs.batch, pairs.lengths, size)
    loss, accuracy = (
        sums[name].sum(dtype=float) / pairs.target_tokens for name in ("loss", "accuracy")
    )
    return {"eval_loss": loss, "eval_perplexity": float(np.exp(loss)), "eval_accuracy": accuracy}


def _translate(
    run: runs.Run, translator: Translator, job: _ToTranslate, name: str
) -> dict[str, float]:
    """Writes the translations, and gives their scores."""
    texts = translator.translate_encoded(job.source)
    files.write_text(run.path(name), "".join(f"{text}\n" for text in texts))
    console.say(f"Wrote {run.path(name)}.")
    if job.references is None or not bleu.is_available():
        return {}
    return bleu.scores(texts, job.references, run.flags.bleu_tokenizer)


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_training_flags(define)
    shared_flags.define_prediction_flags(define)
    define.text("train_source_file", None, "Sentences to translate in training, one a line.")
    define.text("train_target_file", None, "Their translations, line for line.")
    define.text("eval_source_file", None, "Sentences for --do_eval and --eval_steps.")
    define.text("eval_target_file", None, "Their translations, line for line.")
    define.text("predict_file", None, "Sentences for --do_predict to translate.")
    define.text("reference_file", None, "Their right translations, to score the model's by.")
    define.text("encoding", None, "The files' encoding, if it is neither UTF-8 nor UTF-16.")

    base = modeling_seq2seq.Seq2SeqConfig
    for name, meaning in _CONFIG_FLAGS.items():
        define.count(name, None, f"{meaning} By default the model's, or {getattr(base, name)}.")
    define.number("hidden_dropout_prob", None, "Dropout. By default the config's, or 0.1.", most=1)

    flags.set_default("train_batch_size", 128)
    flags.set_default("learning_rate", None)
    flags["learning_rate"].help += " By default 1 / sqrt(hidden_size * num_warmup_steps)."
    define.count("num_train_steps", 100000, "The step at which training ends.")
    define.count("num_warmup_steps", 4000, "Steps in which the learning rate rises.")
    define.number("label_smoothing", 0.1, "The share of a target spread over all words.", most=1)
    define.count("beam_size", 4, "Translations followed at once; 1 is greedy search.")
    define.number("length_penalty", 0.6, "Above 0, longer translations are favoured.", most=10)
    define.choice("bleu_tokenizer", "13a", bleu.TOKENIZERS, "How sacreBLEU splits the text.")


def _check_flags(flags: command.Flags) -> None:
    fine_tuning.check_flags(flags)
    if flags.do_predict:
        command.require(flags, "predict_file")
    if not bleu.is_available():
        if flags.do_predict and flags.reference_file:
            raise UserError(bleu.MISSING)
        if flags.do_eval:
            console.warn(f"Only the loss will be reported. {bleu.MISSING}")


def _settle_model(run: runs.Run) -> None:
    """Gives the flags that follow the model their values, so that the run's record has them."""
    flags, config, own_config = run.flags, run.config, run.choice.output.config_file
    if own_config and not huggingface.read_config(own_config).get("is_encoder_decoder"):
        raise run.another_task(f"{own_config} describes a BERT")
    for name in (*_CONFIG_FLAGS, "hidden_dropout_prob"):
        flags[name].value = getattr(config, name)
    if flags.learning_rate is None:
        flags["learning_rate"].value = 1 / math.sqrt(config.hidden_size * flags.num_warmup_steps)
    console.say(
        f"The model has {config.num_hidden_layers} + {config.num_decoder_layers} layers of width "
        f"{config.hidden_size}, with {config.hidden_act}."
    )


def run(flags: command.Flags) -> None:
    _check_flags(flags)
    given = {name: flags[name].value for name in (*_CONFIG_FLAGS, "hidden_dropout_prob")}
    config_flags = {name: value for name, value in given.items() if value is not None}
    with runs.start(flags, modeling_seq2seq.Seq2SeqConfig, config_flags) as run:
        run.claim(TASK)
        _settle_model(run)
        inputs = [flags[name].value for name in flags if name.endswith("_file")]
        outputs = ["eval_translations.txt"] * flags.do_eval + [
            "translations.txt"
        ] * flags.do_predict
        output_paths.require_apart(map(run.path, outputs), filter(None, inputs), "output_dir")

        tokenizer = fine_tuning.make_tokenizer(run, tokenization.FullTokenizer)
        if flags.do_train:
            _, train = _read_pairs(run, "train", tokenizer)
        if fine_tuning.needs_dev_data(flags):
            dev_source, dev = _read_pairs(run, "eval", tokenizer)
        if flags.do_eval:
            dev_job = _prepare(run, dev_source, flags.eval_target_file)
        if flags.do_predict:
            test_source = parallel_text.read(flags.predict_file, tokenizer, flags.encoding)
            test_job = _prepare(run, test_source, flags.reference_file)

        peak, warmup = flags.learning_rate, flags.num_warmup_steps
        run.build(
            functools.partial(modeling_seq2seq.Seq2SeqModel, run.config, flags.label_smoothing),
            functools.partial(optimization.create_seq2seq_optimizer, peak, warmup),
        )
        if flags.do_train:
            schedule, last_step = (
                optimization.WarmupInverseSqrtDecay(peak, warmup),
                flags.num_train_steps,
            )
            fine_tuning.train(
                run, schedule, train, lambda: evaluate(run, dev), "eval_accuracy", last_step
            )

        results = evaluate(run, dev) if flags.do_eval else {}
        if not (outputs and run.cluster.is_chief):
            return
        search = flags.beam_size, flags.length_penalty, flags.predict_batch_size
        translator = Translator(run.model, tokenizer, *search)  # type: ignore[arg-type]
        if flags.do_eval:
            run.report(results | _translate(run, translator, dev_job, outputs[0]))
        if flags.do_predict and (scores := _translate(run, translator, test_job, outputs[-1])):
            run.report(scores, "_predict")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
