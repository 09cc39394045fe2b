"""The rules under which a stored WordPiece vocabulary runs: the original's, or Hugging Face's."""

import dataclasses
import os
import re

from bertlib.data import files
from bertlib.tokenizer import splitters, word_rules
from bertlib.tokenizer.stored import (
    GENERAL,
    HUB_WORD_LENGTH,
    PIPELINE,
    SETTINGS,
    WORDPIECE_CLASSES,
    Json,
    StoredTokenizer,
)
from bertlib.tokenizer.vocabulary import SPECIAL, unsupported
from bertlib.tokenizer.word_rules import JAPANESE, LEGACY, WordRules

# What we leave beside a tokenizer, in a model's folder and in an export.
_OUR_FILES = {"bert_record.json", "export.json"}
_HUB_WEIGHTS = {"model.safetensors", "model.safetensors.index.json", "tf_model.h5"}
_GOOGLES_ON_THE_HUB = re.compile(r"bert_\w*cased_L-\d+_H-\d+_A-\d+(/snapshots/\w+)?/?$")


def rules(folder: str, settings: Json, pipeline: Json) -> tuple[bool | None, WordRules | None]:
    """Whether WordPiece lower-cases, if the files say, and its rules, if they are not BERT's."""
    name = settings["tokenizer_class"]
    if name == JAPANESE:
        japanese = word_rules.japanese(folder, settings)
        return japanese.lower_case, japanese
    if name not in ("", GENERAL, LEGACY, *WORDPIECE_CLASSES.values()):
        raise unsupported(folder, f"it is a {name}")
    normalizer = pipeline.get("normalizer") or {}
    # A named class makes its normalizer from its own settings. The general one runs the file's.
    if name == GENERAL:
        lowers = normalizer.get("lowercase", True)
        strips_accents = normalizer.get("strip_accents")
        splits_chinese = normalizer.get("handle_chinese_chars", True)
    else:
        unstated = True if name and normalizer else normalizer.get("lowercase")
        lowers = settings.get("do_lower_case", unstated)
        strips_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
        splits_chinese = settings.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        )

    def is_other(step: str, berts: str) -> bool:
        stated = pipeline.get(step)
        return stated["type"] != berts if stated else name == GENERAL

    # The library has neither of these two settings, so a model with its file did without them.
    splits_words = settings.get("do_basic_tokenize", True)
    never_split = word_rules.never_split_in(settings)
    is_legacy = name == LEGACY or (not pipeline and bool(never_split or not splits_words))

    model = pipeline.get("model") or {}
    differs_from_bert = {
        "normalizer": is_other("normalizer", "BertNormalizer"),
        "pre_tokenizer": is_other("pre_tokenizer", "BertPreTokenizer"),
        "clean_text": name == GENERAL and not normalizer.get("clean_text", True),
        "continuing_subword_prefix": model.get("continuing_subword_prefix", "##") != "##",
        "word_tokenizer_type": settings.get("word_tokenizer_type", "basic") != "basic",
        "do_basic_tokenize or never_split": is_legacy and name == WORDPIECE_CLASSES["mpnet"],
    }
    for key, differs in differs_from_bert.items():
        if differs:
            raise unsupported(folder, f"it is WordPiece, but its {key} is not BERT's")

    lower_case = lowers is not False
    strips_accents = lower_case if strips_accents is None else bool(strips_accents)
    if splits_chinese and strips_accents == lower_case and not is_legacy:
        return lowers, None
    if is_legacy and not splits_words:
        return lower_case, WordRules(LEGACY, lower_case, splitters.NONE)
    return lower_case, WordRules(
        LEGACY if is_legacy else "",
        lower_case,
        never_split=never_split if is_legacy else (),
        strips_accents=strips_accents,
        splits_ideographs=bool(splits_chinese),
    )


def settled(found: StoredTokenizer, settings: Json, as_original: bool) -> StoredTokenizer:
    """Settles the class, the pair template and the rules under which our own WordPiece runs."""
    folder = os.path.dirname(found.path)
    style, class_name = found.style, found.class_name
    model = (found.pipeline or {}).get("model") or {}
    max_word_length = settings.get("max_input_chars_per_word", HUB_WORD_LENGTH)
    if class_name == GENERAL:
        if model.get("unk_token", style.special.unk) != style.special.unk:
            raise unsupported(folder, "its two files name different tokens as unk_token")
        max_word_length = model.get("max_input_chars_per_word", HUB_WORD_LENGTH)
        kind = "mpnet" if style.separators == 2 else "bert" if style.has_segments else "distilbert"
        class_name = WORDPIECE_CLASSES[kind]
    asks_for_segments = "token_type_ids" in settings.get("model_input_names", [])
    if class_name == WORDPIECE_CLASSES["distilbert"]:
        if asks_for_segments and style.has_segments and settings["model_type"] == "bert":
            class_name = WORDPIECE_CLASSES["bert"]
        else:
            style = style._replace(has_segments=False)
    is_mpnet = class_name == WORDPIECE_CLASSES["mpnet"]
    style = style._replace(
        added=tuple(token for token in style.added if token.content not in SPECIAL),
        separators=2 if is_mpnet else 1,
        has_segments=style.has_segments and not is_mpnet,
        favours_longer=class_name != WORDPIECE_CLASSES["bert"] or style.cuts_left,
    )
    if style.words:  # of two long texts, the Python classes cut as the original does
        class_name = style.words.class_name or class_name
        style = style._replace(favours_longer=not style.words.class_name)
    wordpiece = dataclasses.replace(found, style=style, pipeline=None, class_name=class_name)
    if not (style.words or _follows_transformers(folder, settings, as_original)):
        return wordpiece

    whole = [token for token in found.style.added if token.content in SPECIAL]
    if settings.get("split_special_tokens"):
        whole = []
    elif any(t.normalized or t.single_word or len(t.content) > max_word_length for t in whole):
        # These are more than words that BERT's own steps can pass through.
        wordpiece = dataclasses.replace(wordpiece, style=style._replace(added=found.style.added))
    whole_tokens = tuple(token.content for token in whole if token not in wordpiece.style.added)
    return dataclasses.replace(
        wordpiece, whole_tokens=whole_tokens, max_word_length=int(max_word_length)
    )


def _follows_transformers(folder: str, settings: Json, as_original: bool) -> bool:
    """Whether WordPiece has Hugging Face's rules for odd text, and not the original's.

    A folder of ours has those that it was trained with, and says so if they are Hugging Face's.
    """
    names = set(files.list_dir(folder))
    if names & _OUR_FILES:
        return "split_special_tokens" in settings
    if as_original:
        return False
    if names & {PIPELINE, SETTINGS}:
        return True
    is_googles = "bert_config.json" in names or _GOOGLES_ON_THE_HUB.search(os.path.abspath(folder))
    return not is_googles and bool(settings["model_type"] or names & _HUB_WEIGHTS)
