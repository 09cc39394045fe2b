"""Learns a WordPiece vocabulary from a corpus, or adds a domain's words to a trained model.

A new vocabulary:  --input_file=CORPUS --output_dir=DIR [--vocab_size=N] [--model_size=NAME]
A larger model:    --input_file=CORPUS --output_dir=DIR --init_checkpoint=MODEL
"""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

import tokenization
from bertlib import command, console
from bertlib.corpus import reading, vocab_learning
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models import finding, huggingface, saving, stored_model
from bertlib.models.choice import ModelSettings
from bertlib.models.metadata import ModelMetadata
from bertlib.models.weights import Weights
from bertlib.settings import EncodingSettings, require, setting
from bertlib.tokenizer import splitters, stored, vocabulary
from bertlib.tokenizer.reading import read_tokenizer
from bertlib.tokenizer.word_rules import WORDPIECE, WordRules

_LEARNING_FLAGS = ("vocab_size", "model_size", "initializer_range")
_EXTENDING_FLAGS = ("num_new_words", "new_words_file", "vocab_file", "bert_config_file")

_EMBEDDINGS = "bert/embeddings/word_embeddings"
_OUTPUT_BIAS = "cls/predictions/output_bias"
# Hugging Face files may hold these: a copy of the embeddings, and a constant.
_NOT_VARIABLES = ("cls/predictions/decoder/kernel", "bert/embeddings/position_ids")
_MAX_WORD_LENGTH = 200  # the tokenizer looks up no longer word


class Settings(ModelSettings, EncodingSettings):
    """The script's flags."""

    init_checkpoint: str | None = setting(None, "A model to extend, in place of learning anew.")
    do_lower_case: bool | None = setting(
        None, "Drop capitals and accents. By default where the script allows, or as the model does."
    )
    input_file: str | None = setting(None, "The corpus, plain or gzip: globs with commas between.")
    output_dir: str | None = setting(None, "The folder for vocab.txt and what belongs with it.")
    word_splitter: str | None = setting(
        None, "Finds the words of Japanese (mecab) or Chinese (jieba).", choices=splitters.CHOICES
    )
    min_count: int = setting(2, "How often a piece or a new word must occur.")
    vocab_size: int = setting(30522, "Tokens to learn, the special ones included.", least=10)
    model_size: str | None = setting(
        None,
        "Also write a config of this size.",
        choices=list(vocab_learning.MODEL_SIZES),
        ignores_case=True,
    )
    initializer_range: float = setting(0.02, "In that config, the spread of fresh weights.", most=1)
    num_new_words: int = setting(1000, "How many of the corpus's words to add to the model.")
    new_words_file: str | None = setting(None, "Words to add, one a line, in place of a corpus.")


def _learn(settings: Settings, folder: str) -> None:
    """Never replaces a file, since records and models may depend on it. A rerun is harmless."""
    (input_file,) = require(settings, "input_file")
    inputs = files.expand_globs(input_file, "input_file")
    vocab_path = os.path.join(folder, stored.VOCAB)
    config_path = os.path.join(folder, stored_model.CONFIG_NAME)
    if not files.exists(vocab_path):
        _require_no_weights(folder)

    if not settings.word_splitter and (name := reading.suited_splitter(inputs, settings.encoding)):
        console.warn(f"This corpus has no spaces between its words. Give --word_splitter={name}.")
    tokenizer, do_lower_case = vocab_learning.learn_vocabulary(
        inputs,
        settings.vocab_size,
        settings.do_lower_case,
        settings.encoding,
        settings.min_count,
        settings.word_splitter,
    )
    tokens = tokenizer.tokens
    config = None
    if size := settings.model_size:
        config = vocab_learning.named_config(size, len(tokens), settings.initializer_range)

    metadata = ModelMetadata.read(folder) or ModelMetadata()
    old_config = huggingface.read_config(config_path) if files.exists(config_path) else None
    if files.exists(vocab_path) and vocabulary.read_tokens(vocab_path) != tokens:
        raise _already_holds(folder, "another vocabulary")
    if (
        files.exists(vocab_path)
        and read_tokenizer(vocab_path).word_splitter != tokenizer.word_splitter
    ):
        raise _already_holds(folder, "another word splitter")
    if metadata.do_lower_case not in (None, do_lower_case):
        raise _already_holds(folder, "another casing")
    if old_config and config and old_config != config:
        raise _already_holds(folder, "another config")
    if old_config and old_config.get("vocab_size", 0) < len(tokens):
        raise _already_holds(folder, "another vocabulary's config")

    # The vocabulary comes last, so that it is never there without its casing.
    dataclasses.replace(metadata, do_lower_case=do_lower_case).write(folder)
    if config and not old_config:
        files.write_json(config_path, config)
    if not files.exists(vocab_path):
        tokenizer.write(folder)
    console.say(f"Wrote {vocab_path} and {config_path}." if config else f"Wrote {vocab_path}.")


def _extend(settings: Settings, name: str, folder: str) -> None:
    """Writes a copy of the model with more words in its vocabulary, embeddings and masked LM."""
    if bool(settings.input_file) == bool(settings.new_words_file):
        raise UserError(
            "Give one of --input_file, a corpus to find the new words in, and --new_words_file, "
            "a list of them."
        )
    _require_no_weights(folder)
    model = finding.find_model(name)
    config_file = settings.bert_config_file
    config = huggingface.read_config(config_file) if config_file else model.config()
    vocab_file = settings.vocab_file or model.require_vocab()
    do_lower_case = model.casing(settings.do_lower_case, vocab_file)
    old = read_tokenizer(vocab_file).with_splitter(settings.word_splitter, do_lower_case)
    rules = old.style.words
    if old.pipeline or (rules and rules.pieces != WORDPIECE):
        raise UserError(f"{vocab_file} is not WordPiece, and only that can be given new words.")
    tokenizer = tokenization.FullTokenizer(vocab_file, do_lower_case)
    vocabulary.require_tokens(tokenizer.vocab, [tokenizer.special.unk], vocab_file)

    if settings.new_words_file:
        words = _listed_words(settings.new_words_file, settings.encoding, tokenizer, rules)
        source = f"in {settings.new_words_file}"
    else:
        words = _most_useful_words(settings, tokenizer, rules)
        source = f"that occurs --min_count={settings.min_count} times in {settings.input_file}"
    if not words:
        raise UserError(f"There is nothing to add: the vocabulary has every word {source}.")

    pieces = [tokenizer.wordpiece_tokenizer.tokenize(word) for word in words]
    spellings = [tokenizer.convert_tokens_to_ids(own) for own in pieces]
    tensors = model.read(lambda weights: _extended_tensors(weights, len(old.tokens), spellings))
    saving.save(
        folder,
        tensors,
        config | {"vocab_size": len(tensors[_EMBEDDINGS])},
        dataclasses.replace(old, tokens=old.tokens + words),
        dataclasses.replace(model.metadata, do_lower_case=do_lower_case),
    )
    console.say(
        f"{folder}: the model with {len(words):,} more words, such as {words[0]!r} for "
        f"{' '.join(pieces[0])!r}. Make new records with its vocab.txt, and pre-train it further."
    )


def _most_useful_words(
    settings: Settings, tokenizer: tokenization.FullTokenizer, rules: WordRules | None
) -> list[str]:
    """Of the corpus's words that the vocabulary lacks, those that would save the most tokens."""
    inputs = files.expand_globs(settings.input_file or "", "input_file")
    counts = vocab_learning.count_words(inputs, settings.encoding, rules)
    if tokenizer.do_lower_case and not rules:
        counts = vocab_learning.lower_cased(counts)
    savings = {}
    for word, count in counts.items():
        is_lacking = word not in tokenizer.vocab and len(word) <= _MAX_WORD_LENGTH
        if is_lacking and count >= settings.min_count:
            pieces = tokenizer.wordpiece_tokenizer.tokenize(word)
            savings[word] = count * max(len(pieces) - 1, 1)  # an [UNK] counts as one saved
    return sorted(savings, key=lambda word: (-savings[word], word))[: settings.num_new_words]


def _listed_words(
    path: str, encoding: str | None, tokenizer: tokenization.FullTokenizer, rules: WordRules | None
) -> list[str]:
    """The words of a list that the vocabulary lacks, as the tokenizer would see them."""
    words: list[str] = []
    split_entries = []
    for number, line in enumerate(text_files.read_lines(path, encoding=encoding), 1):
        parts = rules.words(line) if rules else tokenizer.basic_tokenizer.tokenize(line)
        if any(len(part) > _MAX_WORD_LENGTH for part in parts):
            raise UserError(
                f"{path}, line {number}: a word of over {_MAX_WORD_LENGTH} characters is always "
                "[UNK]. Remove it."
            )
        if len(parts) > 1:
            split_entries.append(f"line {number} becomes {' '.join(parts)!r:.80}")
        words += parts
    if split_entries:
        console.warn(
            f"{path}: text is split into words before the vocabulary is asked, so "
            f"{len(split_entries):,} of the entries count as their parts: {split_entries[0]}."
        )
    return [word for word in dict.fromkeys(words) if word not in tokenizer.vocab]


def _extended_tensors(
    weights: Weights, first_id: int, spellings: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """All variables. From `first_id` on, a token starts as the mean of the ids that spelled it."""
    if _EMBEDDINGS not in weights.shapes:
        raise UserError(f"{weights.path} lacks {_EMBEDDINGS}. Give a BERT checkpoint.")
    if first_id > (rows := weights.shapes[_EMBEDDINGS][0]):
        raise UserError(
            f"The vocabulary has {first_id:,} tokens, but {weights.path} has embeddings for "
            f"{rows:,}. Give the vocabulary that belongs to this model."
        )
    names = [name for name in weights.model_names() if name not in _NOT_VARIABLES]
    tensors = {name: weights.read(name) for name in names}
    for name in tensors.keys() & {_EMBEDDINGS, _OUTPUT_BIAS}:
        old = tensors[name]
        new = np.stack([old[list(ids)].mean(axis=0) for ids in spellings])
        # An id is a line number, so new tokens first take the rows that a padded table has spare.
        tensors[name] = np.concatenate([old[:first_id], new, old[first_id + len(new) :]])
    return tensors


def _require_no_weights(folder: str) -> None:
    if any(name.endswith((".index", ".safetensors", ".bin")) for name in files.list_dir(folder)):
        raise _already_holds(folder, "a model")


def _already_holds(folder: str, what: str) -> UserError:
    return UserError(f"{folder} already holds {what}. Choose a new --output_dir.")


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
        _extend(settings, settings.init_checkpoint, folder)
    else:
        _learn(settings, folder)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
