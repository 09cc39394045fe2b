"""Finds and reads the tokenizer in a model's folder, as transformers would take its files."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer import pipeline as library
from bertlib.tokenizer import splitters, stored_tokens, stored_wordpiece, unigram, vocabulary
from bertlib.tokenizer.interface import Style
from bertlib.tokenizer.splitters import MECAB
from bertlib.tokenizer.stored import (
    BPE_VOCAB,
    GENERAL,
    MERGES,
    PIPELINE,
    PIPELINE_CLASSES,
    ROLES,
    SENTENCEPIECE_NAMES,
    SETTINGS,
    UNIGRAM_CLASSES,
    VOCAB,
    WORDPIECE_CLASSES,
    Json,
    StoredTokenizer,
    damaged,
    read_object,
)
from bertlib.tokenizer.vocabulary import SPECIAL, unsupported


def find_vocab_file(folder: str) -> str | None:
    """The file that holds the vocabulary of the folder's tokenizer."""
    names = files.list_dir(folder)
    order = [PIPELINE]
    if VOCAB in names and _is_wordpiece(read_object(folder, PIPELINE)):
        order.insert(0, VOCAB)
    if MERGES in names:
        order.append(BPE_VOCAB)
    order += SENTENCEPIECE_NAMES
    return next((os.path.join(folder, name) for name in order if name in names), None)


def read_tokenizer(path: str, as_original: bool = False) -> StoredTokenizer:
    """A vocabulary, with the settings that lie beside it if it is its folder's own.

    With `as_original`, WordPiece in a Hugging Face folder has the original's rules for odd text,
    and a vocab.txt counts whatever the tokenizer.json beside it holds.
    """
    folder, name = os.path.split(path)
    if name != VOCAB and not name.endswith((".json", ".model")):
        return StoredTokenizer(vocabulary.read_tokens(path), path=path)
    with _known_form(folder):
        return _interpret(path, _settings(folder), as_original)


def read_casing(folder: str) -> bool | None:
    """Whether the folder's tokenizer lower-cases, if it says. Refuses one that we cannot follow."""
    with _known_form(folder):
        settings = _settings(folder)
        if options := unigram.options(settings["tokenizer_class"], settings):
            return options["do_lower_case"]
        pipeline = read_object(folder, PIPELINE)
        if not _is_wordpiece(pipeline):
            return library.lowers_case(pipeline)
        if settings["tokenizer_class"] in PIPELINE_CLASSES.values():
            return None
        lowers, _ = stored_wordpiece.rules(folder, settings, pipeline)
        return lowers


def read_max_length(folder: str) -> Any:
    """The length that the folder's tokenizer cuts at, unchecked; None if it states none."""
    settings = read_object(folder, SETTINGS)
    return settings.get("model_max_length", settings.get("max_len"))


@contextlib.contextmanager
def _known_form(folder: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(folder, f"a file has an unknown form ({error!r:.80})") from error


def _settings(folder: str) -> Json:
    """tokenizer_config.json, with the class that transformers would take, or "" for none."""
    settings = read_object(folder, SETTINGS)
    if "added_tokens_decoder" not in settings:  # which took the place of the older file
        settings |= read_object(folder, ROLES)
    try:
        config = read_object(folder, "config.json")
    except UserError:  # other tools leave files of that name too
        config = {}
    usual = (WORDPIECE_CLASSES | PIPELINE_CLASSES).get(config.get("model_type", ""))
    if usual in UNIGRAM_CLASSES.values() and files.exists(os.path.join(folder, VOCAB)):
        usual = None  # as for the Chinese ALBERTs, which have BERT's WordPiece
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual or ""
    name = name.removesuffix("Fast").replace("TokenizersBackend", GENERAL)
    if name == WORDPIECE_CLASSES["bert"] and usual in WORDPIECE_CLASSES.values():
        name = usual  # transformers saves a descendant's tokenizer under BERT's name
    return settings | {"tokenizer_class": name, "model_type": config.get("model_type")}


def _is_wordpiece(pipeline: Json) -> bool:
    """Whether a tokenizer.json is WordPiece. Older files do not name their model's type."""
    model = pipeline.get("model")
    if not isinstance(model, dict):
        return True
    is_other = "merges" in model or isinstance(model.get("vocab"), list)
    return not is_other and model.get("type", "WordPiece") == "WordPiece"


def _interpret(path: str, settings: Json, as_original: bool) -> StoredTokenizer:
    folder, name = os.path.split(path)
    class_name = settings["tokenizer_class"]
    if name.endswith(".model"):
        pipeline = unigram.read(path, class_name)
    else:
        pipeline = read_object(folder, PIPELINE if name == VOCAB else name)
    if name == BPE_VOCAB:
        merges = os.path.join(folder, MERGES)
        lines = text_files.read_lines(merges, limit=text_files.MAX_TOKENIZER_SIZE)
        pipeline = library.roberta_pipeline(pipeline, lines)
        class_name = class_name or PIPELINE_CLASSES["roberta"]
    is_wordpiece = name == VOCAB or _is_wordpiece(pipeline)
    words = None
    if is_wordpiece:
        _, words = stored_wordpiece.rules(folder, settings, pipeline)
        class_name = class_name or WORDPIECE_CLASSES["bert"]
    elif class_name in ("", *WORDPIECE_CLASSES.values()):
        class_name = GENERAL
    elif class_name not in (GENERAL, *PIPELINE_CLASSES.values()):
        raise unsupported(folder, f"it is a {class_name}")

    by_id = stored_tokens.own_tokens(path, pipeline)
    if name == VOCAB and not as_original:
        stored_tokens.require_agreement(path, by_id, pipeline)
    special = stored_tokens.special_tokens(settings, set(by_id.values()), pipeline, class_name)
    added = stored_tokens.added_tokens(folder, settings, pipeline, special, by_id)
    tokens = stored_tokens.in_order(path, by_id | {token.id: token.content for token in added})
    others = [token.content for token in added if token.special and token.content not in SPECIAL]
    if settings.get("split_special_tokens") and (others or not is_wordpiece):
        raise unsupported(folder, "it has split_special_tokens, and tokens beyond BERT's five")

    side = settings.get("truncation_side") or (pipeline.get("truncation") or {}).get("direction")
    side = (side or "right").lower()
    if side not in ("left", "right"):
        raise damaged(folder, f"truncation_side is {side!r:.40}")
    style = Style(special, tuple(added), cuts_left=side == "left", favours_longer=True, words=words)
    if class_name == unigram.DEBERTA and settings.get("split_by_punct"):
        raise unsupported(folder, "it has split_by_punct, which the tokenizers library cannot run")
    if options := unigram.options(class_name, settings):
        vocabulary.require_tokens(tokens, [special.cls, special.sep], path)
        frame = {
            "cls": [special.cls, tokens.index(special.cls)],
            "sep": [special.sep, tokens.index(special.sep)],
        }
        pipeline = unigram.with_steps(pipeline, class_name, options, frame)
    if not is_wordpiece:
        pipeline = library.as_in_transformers(pipeline, class_name, settings, added)
    if class_name == GENERAL or not is_wordpiece:
        style = library.with_template(style, pipeline, tokens, path)
    if "token_type_ids" not in settings.get("model_input_names", ["token_type_ids"]):
        style = style._replace(has_segments=False)
    splitter = MECAB if words and words.splitter == MECAB else settings.get("word_splitter")
    if splitter not in (None, MECAB, splitters.JIEBA):
        raise unsupported(folder, f"its word_splitter is {splitter!r:.40}, and not mecab or jieba")
    found = StoredTokenizer(
        tokens, style, pipeline, class_name, path, options=options, word_splitter=splitter
    )
    return stored_wordpiece.settled(found, settings, as_original) if is_wordpiece else found
