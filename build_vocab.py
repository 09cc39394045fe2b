"""Learns a WordPiece vocabulary from a corpus, or adds a domain's words to a trained model.

A new vocabulary:  --input_file=CORPUS --output_dir=DIR [--vocab_size=N] [--model_size=NAME]
A larger model:    --input_file=CORPUS --output_dir=DIR --init_checkpoint=MODEL
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

from absl import flags as absl_flags

import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.corpus import vocab_extension, vocab_learning, word_counts
from bertlib.errors import UserError
from bertlib.io import files
from bertlib.storage import huggingface, model_finder, model_folder
from bertlib.tokenizer import vocabulary

# The layers and hidden size of Google's releases.
MODEL_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_HEAD_SIZE = 64
_LEARNING_FLAGS = ("vocab_size", "model_size", "initializer_range")
_EXTENDING_FLAGS = ("num_new_words", "new_words_file", "vocab_file", "bert_config_file")


def named_config(
    model_size: str, vocab_size: int, initializer_range: float = 0.02
) -> dict[str, Any]:
    """The content of a bert_config.json for one of MODEL_SIZES."""
    import modeling  # here, since it starts TensorFlow

    layers, hidden_size = MODEL_SIZES[model_size]
    return modeling.BertConfig(
        vocab_size,
        hidden_size=hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=hidden_size // _HEAD_SIZE,
        intermediate_size=4 * hidden_size,
        type_vocab_size=2,
        initializer_range=initializer_range,
    ).to_dict()


def _learn_vocabulary(flags: command.Flags) -> None:
    command.require(flags, "input_file")
    inputs = files.expand_globs(flags.input_file, "input_file")
    vocab_path = os.path.join(flags.output_dir, model_folder.VOCAB_NAME)
    if not files.exists(vocab_path):
        _require_no_weights(flags.output_dir)
    vocab_learning.load_learner()  # if it is missing, that shows before the corpus is read

    do_lower_case = flags.do_lower_case is not False
    split_words = tokenization.BasicTokenizer(do_lower_case).tokenize
    counts = word_counts.count(inputs, flags.encoding, split_words)
    if do_lower_case and (damage := counts.lower_casing_damage()):
        console.warn(f"Lower-casing damages this corpus: {damage}. Use --do_lower_case=false.")
    tokens = vocab_learning.learn(counts.words, flags.vocab_size, flags.min_count)
    config = None
    if flags.model_size:
        config = named_config(flags.model_size, len(tokens), flags.initializer_range)
    _write_vocabulary(flags.output_dir, tokens, config, do_lower_case)

    console.say(
        f"{vocab_path}: {len(tokens):,} {'lower-cased' if do_lower_case else 'cased'} tokens, from "
        f"{counts.words.total():,} words."
        + (f" Beside it is {model_folder.CONFIG_NAME}, for size {flags.model_size}." * bool(config))
    )
    if len(tokens) < flags.vocab_size:
        console.say(
            f"That is less than --vocab_size={flags.vocab_size}, since the learner finds no more "
            f"pieces that occur --min_count={flags.min_count} times."
        )


def _write_vocabulary(
    folder: str, tokens: list[str], config: dict[str, Any] | None, do_lower_case: bool
) -> None:
    """Never replaces a file, since records and models may depend on it. A rerun is harmless."""
    vocab_path = os.path.join(folder, model_folder.VOCAB_NAME)
    config_path = os.path.join(folder, model_folder.CONFIG_NAME)
    record = model_folder.read_record(folder)
    old_config = huggingface.read_config(config_path) if files.exists(config_path) else None
    differs = {
        "vocabulary": files.exists(vocab_path) and vocabulary.read_tokens(vocab_path) != tokens,
        "casing": record.get("do_lower_case") not in (None, do_lower_case),
        "config": old_config and config and old_config != config,
        "vocabulary's config": old_config and old_config.get("vocab_size", 0) < len(tokens),
    }
    if what := next(filter(differs.get, differs), None):
        raise UserError(f"{folder} already holds another {what}. Choose a new --output_dir.")
    # The vocabulary comes last, so that it is never there without its casing.
    model_folder.write_record(folder, record | {"do_lower_case": do_lower_case})
    if config and not old_config:
        files.write_json(config_path, config)
    if not files.exists(vocab_path):
        files.write_text(vocab_path, "".join(f"{token}\n" for token in tokens))


def _extend_model(flags: command.Flags) -> None:
    if bool(flags.input_file) == bool(flags.new_words_file):
        raise UserError(
            "Give one of --input_file, a corpus to find the new words in, and --new_words_file, "
            "a list of them."
        )
    _require_no_weights(flags.output_dir)
    model = model_finder.find_model(flags.init_checkpoint)
    config_file, vocab_file = flags.bert_config_file, flags.vocab_file or model.require_vocab()
    config = huggingface.read_config(config_file) if config_file else model.config()
    do_lower_case = model.casing(flags.do_lower_case, vocab_file)
    tokenizer = tokenization.FullTokenizer(vocab_file, do_lower_case)
    vocabulary.require_tokens(tokenizer.vocab, ["[UNK]"], vocab_file)

    words = _new_words(flags, tokenizer)
    pieces = list(map(tokenizer.wordpiece_tokenizer.tokenize, words))
    spellings = list(map(tokenizer.convert_tokens_to_ids, pieces))
    old_tokens = vocabulary.read_tokens(vocab_file)
    tensors = model.read(
        lambda weights: vocab_extension.extended_tensors(weights, len(old_tokens), spellings)
    )
    model_folder.save(
        flags.output_dir,
        tensors,
        config | {"vocab_size": len(tensors[vocab_extension.EMBEDDINGS])},
        old_tokens + words,
        model.record | {"do_lower_case": do_lower_case},
    )
    console.say(
        f"{flags.output_dir}: the model with {len(words):,} more words, such as {words[0]!r} for "
        f"{' '.join(pieces[0])!r}. Make new records with its vocab.txt, and pre-train it further."
    )


def _new_words(flags: command.Flags, tokenizer: tokenization.FullTokenizer) -> list[str]:
    split_words, spell = tokenizer.basic_tokenizer.tokenize, tokenizer.wordpiece_tokenizer.tokenize
    if flags.new_words_file:
        listed = vocab_extension.listed_words(flags.new_words_file, flags.encoding, split_words)
        words = [word for word in listed if word not in tokenizer.vocab]
        source = f"in {flags.new_words_file}"
    else:
        inputs = files.expand_globs(flags.input_file, "input_file")
        counts = word_counts.count(inputs, flags.encoding, split_words).words
        words = vocab_extension.most_useful_words(counts, spell, flags.min_count)
        words = words[: flags.num_new_words]
        source = f"that occurs --min_count={flags.min_count} times in {flags.input_file}"
    if not words:
        raise UserError(f"There is nothing to add: the vocabulary has every word {source}.")
    return words


def _require_no_weights(folder: str) -> None:
    if any(name.endswith((".index", ".safetensors", ".bin")) for name in files.list_dir(folder)):
        raise UserError(f"{folder} already holds a model. Choose a new --output_dir.")


def define_flags(flags: command.Flags) -> None:
    string = functools.partial(absl_flags.DEFINE_string, default=None, flag_values=flags)
    integer = functools.partial(absl_flags.DEFINE_integer, lower_bound=1, flag_values=flags)
    string("input_file", help="The corpus, plain or gzip: files or globs, with commas between.")
    string("output_dir", help="The folder for vocab.txt and what belongs with it.")
    string("encoding", help="The text's encoding, if it is not UTF-8 or UTF-16.")
    absl_flags.DEFINE_boolean(
        "do_lower_case",
        None,
        "Drop capitals and accents. By default true, or as the model to extend does.",
        flag_values=flags,
    )
    integer("min_count", 2, "How often a piece or a new word must occur.")

    integer("vocab_size", 30522, "Tokens to learn, the special ones included.", lower_bound=10)
    absl_flags.DEFINE_enum(
        "model_size",
        None,
        list(MODEL_SIZES),
        "Also write a bert_config.json of this size.",
        flag_values=flags,
        case_sensitive=False,
    )
    shared_flags.Definer(flags).number(
        "initializer_range", 0.02, "In that config, the spread of fresh weights.", most=1
    )

    string("init_checkpoint", help="A model to extend: a checkpoint, a folder or a hub name.")
    integer("num_new_words", 1000, "How many of the corpus's words to add to the model.")
    string("new_words_file", help="Words to add to the model, one a line, in place of a corpus.")
    string("vocab_file", help="The model's vocabulary, if it does not lie beside the weights.")
    string("bert_config_file", help="The model's config, if it does not lie beside the weights.")


def run(flags: command.Flags) -> None:
    command.require(flags, "output_dir")
    if files.exists(flags.output_dir) and not files.is_dir(flags.output_dir):
        raise UserError(f"--output_dir={flags.output_dir} is a file. Give a folder.")
    for name in _LEARNING_FLAGS if flags.init_checkpoint else _EXTENDING_FLAGS:
        if flags[name].present:
            need = "cannot go with" if flags.init_checkpoint else "needs"
            raise UserError(f"--{name} {need} --init_checkpoint, the model to extend. See --help.")
    if flags["initializer_range"].present and not flags.model_size:
        raise UserError("--initializer_range goes into the config. Give --model_size too.")
    if flags.init_checkpoint:
        _extend_model(flags)
    else:
        _learn_vocabulary(flags)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
