"""Learns a WordPiece vocabulary from a corpus, or adds a domain's words to a trained model.

A new vocabulary:  --input_file=CORPUS --output_dir=DIR [--vocab_size=N] [--model_size=NAME]
A larger model:    --input_file=CORPUS --output_dir=DIR --init_checkpoint=MODEL
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import tokenization
from bertlib import command, console
from bertlib.corpus import vocab_learning
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import huggingface, model_folder, stored_model
from bertlib.models.choice import ModelSettings
from bertlib.models.metadata import ModelMetadata
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tokenizer import stored, vocabulary

__all__ = [
    "MODEL_SIZES", "Settings", "learn_vocabulary", "main", "named_config",
]  # fmt: skip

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


class Settings(ModelSettings, EncodingSettings):
    init_checkpoint: str | None = setting(None, "A model to extend, in place of learning anew.")
    do_lower_case: bool | None = setting(
        None, "Drop capitals and accents. By default true, or as the model to extend does."
    )
    input_file: str | None = setting(None, "The corpus, plain or gzip: globs with commas between.")
    output_dir: str | None = setting(None, "The folder for vocab.txt and what belongs with it.")
    min_count: int = setting(2, "How often a piece or a new word must occur.")
    vocab_size: int = setting(30522, "Tokens to learn, the special ones included.", least=10)
    model_size: str | None = setting(
        None, "Also write a config of this size.", choices=list(MODEL_SIZES), ignores_case=True
    )
    initializer_range: float = setting(0.02, "In that config, the spread of fresh weights.", most=1)
    num_new_words: int = setting(1000, "How many of the corpus's words to add to the model.")
    new_words_file: str | None = setting(None, "Words to add, one a line, in place of a corpus.")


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


def learn_vocabulary(settings: Settings, folder: str) -> None:
    inputs = files.expand_globs(require(settings, "input_file")[0], "input_file")
    vocab_path = os.path.join(folder, model_folder.VOCAB_NAME)
    if not files.exists(vocab_path):
        _require_no_weights(folder)
    vocab_learning.load_learner()  # if it is missing, that shows before the corpus is read

    do_lower_case = settings.do_lower_case is not False
    split_words = tokenization.BasicTokenizer(do_lower_case).tokenize
    counts = vocab_learning.count(inputs, settings.encoding, split_words)
    if do_lower_case and (damage := counts.lower_casing_damage()):
        console.warn(f"Lower-casing damages this corpus: {damage}. Use --do_lower_case=false.")
    tokens = vocab_learning.learn(counts.words, settings.vocab_size, settings.min_count)
    config = None
    if settings.model_size:
        config = named_config(settings.model_size, len(tokens), settings.initializer_range)
    _write_vocabulary(folder, tokens, config, do_lower_case)

    console.say(
        f"{vocab_path}: {len(tokens):,} {'lower-cased' if do_lower_case else 'cased'} tokens, from "
        f"{counts.words.total():,} words."
        + (f" Beside it is a config of the size {settings.model_size}." * bool(config))
    )
    if len(tokens) < settings.vocab_size:
        console.say(
            f"That is less than --vocab_size={settings.vocab_size}, since the learner finds no "
            f"more pieces that occur --min_count={settings.min_count} times."
        )


def _write_vocabulary(
    folder: str, tokens: list[str], config: dict[str, Any] | None, do_lower_case: bool
) -> None:
    """Never replaces a file, since records and models may depend on it. A rerun is harmless."""
    vocab_path = os.path.join(folder, model_folder.VOCAB_NAME)
    config_path = os.path.join(folder, model_folder.CONFIG_NAME)
    metadata = ModelMetadata.read(folder) or ModelMetadata()
    old_config = huggingface.read_config(config_path) if files.exists(config_path) else None
    differs = {
        "vocabulary": files.exists(vocab_path) and vocabulary.read_tokens(vocab_path) != tokens,
        "casing": metadata.do_lower_case not in (None, do_lower_case),
        "config": old_config and config and old_config != config,
        "vocabulary's config": old_config and old_config.get("vocab_size", 0) < len(tokens),
    }
    if what := next(filter(differs.get, differs), None):
        raise UserError(f"{folder} already holds another {what}. Choose a new --output_dir.")
    # The vocabulary comes last, so that it is never there without its casing.
    dataclasses.replace(metadata, do_lower_case=do_lower_case).write(folder)
    if config and not old_config:
        files.write_json(config_path, config)
    if not files.exists(vocab_path):
        stored.StoredTokenizer(tokens).write(folder)


def _extend_model(settings: Settings, name: str, folder: str) -> None:
    if bool(settings.input_file) == bool(settings.new_words_file):
        raise UserError(
            "Give one of --input_file, a corpus to find the new words in, and --new_words_file, "
            "a list of them."
        )
    _require_no_weights(folder)
    model = stored_model.find_model(name)
    config_file, vocab_file = (
        settings.bert_config_file,
        settings.vocab_file or model.require_vocab(),
    )
    config = huggingface.read_config(config_file) if config_file else model.config()
    do_lower_case = model.casing(settings.do_lower_case, vocab_file)
    old = stored.read(vocab_file)
    if old.pipeline:
        raise UserError(f"{vocab_file} is not WordPiece, and only that can be given new words.")
    tokenizer = tokenization.FullTokenizer(vocab_file, do_lower_case)
    vocabulary.require_tokens(tokenizer.vocab, [tokenizer.special.unk], vocab_file)

    words = _new_words(settings, tokenizer)
    pieces = list(map(tokenizer.wordpiece_tokenizer.tokenize, words))
    spellings = list(map(tokenizer.convert_tokens_to_ids, pieces))
    tensors = model.read(
        lambda weights: vocab_learning.extended_tensors(weights, len(old.tokens), spellings)
    )
    model_folder.save(
        folder,
        tensors,
        config | {"vocab_size": len(tensors[vocab_learning.EMBEDDINGS])},
        dataclasses.replace(old, tokens=old.tokens + words),
        dataclasses.replace(model.metadata, do_lower_case=do_lower_case),
    )
    console.say(
        f"{folder}: the model with {len(words):,} more words, such as {words[0]!r} for "
        f"{' '.join(pieces[0])!r}. Make new records with its vocab.txt, and pre-train it further."
    )


def _new_words(settings: Settings, tokenizer: tokenization.FullTokenizer) -> list[str]:
    split_words, spell = tokenizer.basic_tokenizer.tokenize, tokenizer.wordpiece_tokenizer.tokenize
    if settings.new_words_file:
        listed = vocab_learning.listed_words(
            settings.new_words_file, settings.encoding, split_words
        )
        words = [word for word in listed if word not in tokenizer.vocab]
        source = f"in {settings.new_words_file}"
    else:
        inputs = files.expand_globs(settings.input_file or "", "input_file")
        counts = vocab_learning.count(inputs, settings.encoding, split_words).words
        words = vocab_learning.most_useful_words(counts, spell, settings.min_count)
        words = words[: settings.num_new_words]
        source = f"that occurs --min_count={settings.min_count} times in {settings.input_file}"
    if not words:
        raise UserError(f"There is nothing to add: the vocabulary has every word {source}.")
    return words


def _require_no_weights(folder: str) -> None:
    if any(name.endswith((".index", ".safetensors", ".bin")) for name in files.list_dir(folder)):
        raise UserError(f"{folder} already holds a model. Choose a new --output_dir.")


def _run(settings: Settings) -> None:
    (folder,) = require(settings, "output_dir")
    if files.exists(folder) and not files.is_dir(folder):
        raise UserError(f"--output_dir={folder} is a file. Give a folder.")
    for name in _LEARNING_FLAGS if settings.init_checkpoint else _EXTENDING_FLAGS:
        if name in settings.given:
            need = "cannot go with" if settings.init_checkpoint else "needs"
            raise UserError(f"--{name} {need} --init_checkpoint, the model to extend. See --help.")
    if "initializer_range" in settings.given and not settings.model_size:
        raise UserError("--initializer_range goes into the config. Give --model_size too.")
    if settings.init_checkpoint:
        _extend_model(settings, settings.init_checkpoint, folder)
    else:
        learn_vocabulary(settings, folder)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
