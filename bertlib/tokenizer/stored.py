"""A tokenizer as it lies in a model's folder: vocab.txt alone, or Hugging Face's files.

This module names those files and writes them. `reading` reads them.
"""

import dataclasses
import json
import os
from typing import Any, Self

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer import characters, splitters, unigram, vocabulary
from bertlib.tokenizer import pipeline as library
from bertlib.tokenizer.interface import PLAIN, Style
from bertlib.tokenizer.splitters import MECAB
from bertlib.tokenizer.vocabulary import SPECIAL
from bertlib.tokenizer.word_rules import JAPANESE, LEGACY, WordRules

VOCAB, PIPELINE, SETTINGS = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
BPE_VOCAB, MERGES = "vocab.json", "merges.txt"
ADDED, ROLES = "added_tokens.json", "special_tokens_map.json"
FILE_NAMES = (VOCAB, PIPELINE, SETTINGS, BPE_VOCAB, MERGES, ADDED, ROLES)
# These count only where there is no tokenizer.json, and are never written.
SENTENCEPIECE_NAMES = (
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "tokenizer.model",
)
NEEDED = f"{VOCAB} (nor a {PIPELINE}, a SentencePiece model, or a {BPE_VOCAB} with {MERGES})"

_ORIGINAL_WORD_LENGTH = 200
HUB_WORD_LENGTH = 100

GENERAL = "PreTrainedTokenizer"
# transformers' classes, less "Fast", by the model types that have them as their default.
WORDPIECE_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "ElectraTokenizer",
    "mpnet": "MPNetTokenizer",
}
UNIGRAM_CLASSES = {"albert": unigram.ALBERT, "deberta-v2": unigram.DEBERTA}
PIPELINE_CLASSES = {"roberta": "RobertaTokenizer", "xlm-roberta": unigram.XLM_R} | UNIGRAM_CLASSES
# Their models learned from segments, which these classes give only if their settings ask for them.
_SILENT_ON_SEGMENTS = (unigram.ALBERT, JAPANESE, LEGACY)
_LEAST_WORDS_IN_KANJI = 0.01  # of the tokens, in a vocabulary that was learned from MeCab's words

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StoredTokenizer:
    """A vocabulary with its rules. Two are equal if one model's weights suit both."""

    tokens: list[str]  # by id
    style: Style = PLAIN
    pipeline: Json | None = None  # for the tokenizers library; None for WordPiece
    class_name: str = dataclasses.field(default=WORDPIECE_CLASSES["bert"], compare=False)
    path: str = dataclasses.field(default="", compare=False)
    # Where Hugging Face's WordPiece differs from the original's. It keeps a literal [SEP] whole.
    whole_tokens: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    max_word_length: int = dataclasses.field(default=_ORIGINAL_WORD_LENGTH, compare=False)
    options: Json = dataclasses.field(default_factory=dict, compare=False)  # behind the pipeline
    word_splitter: str | None = dataclasses.field(default=None, compare=False)  # for masking

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """The files of a tokenizer, which may be a program's own with only a `vocab_file`."""
        return getattr(tokenizer, "stored", None) or cls(
            vocabulary.read_tokens(tokenizer.vocab_file)
        )

    def with_splitter(self, name: str | None, lower_case: bool, is_new: bool = False) -> Self:
        """Under this --word_splitter. `is_new` says that the vocabulary was just learned with it.

        MeCab decides the ids of a vocabulary of Japanese words. Any other keeps its ids, and the
        splitter only shows masking the words.
        """
        if name is None:
            return self
        rules = self.style.words
        if rules and rules.splitter == MECAB and name != MECAB:
            raise UserError(
                f"--word_splitter={name} contradicts {self.path}, whose words are MeCab's. "
                "Leave the flag out."
            )
        if name == splitters.NONE:
            return dataclasses.replace(self, word_splitter=None)
        splitters.require(name, rules.dictionary if rules else splitters.USUAL_DICTIONARY)
        in_kanji = sum(map(characters.joins_ideographs, self.tokens))
        has_words = is_new or in_kanji > _LEAST_WORDS_IN_KANJI * len(self.tokens)
        if name != MECAB or self.pipeline or self.style != PLAIN or not has_words:
            return dataclasses.replace(self, word_splitter=name)
        return dataclasses.replace(
            self,
            style=Style(words=WordRules(JAPANESE, lower_case, MECAB)),
            class_name=JAPANESE,
            whole_tokens=tuple(token for token in SPECIAL if token in self.tokens),
            max_word_length=HUB_WORD_LENGTH,
            word_splitter=MECAB,
        )

    def pipeline_casing(self, flag: bool | None) -> bool:
        """Whether the pipeline lower-cases. A --do_lower_case that says otherwise is refused."""
        own = library.lowers_case(self.pipeline or {})
        if flag not in (None, own):
            raise UserError(
                f"--do_lower_case={flag} contradicts {self.path}, which has its own rules and "
                f"{'drops' if own else 'keeps'} capitals. Leave the flag out."
            )
        return own

    def settings(self) -> Json:
        """The content of a tokenizer_config.json."""
        style = self.style
        roles = style.special._asdict().items()
        settings: Json = {f"{role}_token": token for role, token in roles if token in self.tokens}
        is_general = self.class_name == GENERAL
        settings["tokenizer_class"] = f"{GENERAL}Fast" if is_general else self.class_name
        if style.cuts_left:
            settings["truncation_side"] = "left"
        if ((self.pipeline or {}).get("pre_tokenizer") or {}).get("add_prefix_space"):
            settings["add_prefix_space"] = True
        if not style.has_segments:
            settings["model_input_names"] = ["input_ids", "attention_mask"]
        elif self.class_name in _SILENT_ON_SEGMENTS:
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        if style.words:
            settings |= style.words.settings()
        if self.word_splitter:
            settings["word_splitter"] = self.word_splitter
        if style.added:
            settings["added_tokens_decoder"] = {
                str(token.id): {key: value for key, value in token._asdict().items() if key != "id"}
                for token in style.added
            }
        if self.has_hub_rules:
            kept_whole = self.whole_tokens or any(token.special for token in style.added)
            settings["split_special_tokens"] = not kept_whole
            settings["max_input_chars_per_word"] = self.max_word_length
        return settings | self.options

    def write(self, folder: str, lower_case: bool | None = None, **more_settings: Any) -> None:
        """Writes the files that `read_tokenizer` takes. The original's needs only vocab.txt."""
        if lower_case is not None and not self.pipeline:
            more_settings["do_lower_case"] = lower_case
        path = os.path.join(folder, SETTINGS)
        is_originals = self.style == PLAIN and not (self.has_hub_rules or self.word_splitter)
        if more_settings or not is_originals or files.exists(path):
            files.write_json(path, self.settings() | more_settings)
        # The vocabulary comes last, so that it is never there without its settings.
        if self.pipeline:
            files.write_text(os.path.join(folder, PIPELINE), json.dumps(self.pipeline))
        else:
            files.write_text(os.path.join(folder, VOCAB), "\n".join([*self._pieces(), ""]))

    def update_settings(self, own: "StoredTokenizer") -> None:
        """Stores these rules beside a folder's `own` copy, if that has others for words."""
        is_alike = (own.style.words, own.word_splitter) == (self.style.words, self.word_splitter)
        if own.tokens == self.tokens and not is_alike:
            folder = os.path.dirname(own.path)
            kept = read_object(folder, SETTINGS)
            kept.pop("word_splitter", None)
            files.write_json(os.path.join(folder, SETTINGS), kept | self.settings())

    def complete_for_modernbert(self, folder: str, lower_case: bool) -> None:
        """Adds to the written files. For that family, AutoTokenizer reads only a tokenizer.json."""
        if self.pipeline:
            return
        if self.class_name in (JAPANESE, LEGACY) or self.style.separators > 1:
            console.warn(
                "For a ModernBERT, transformers' AutoTokenizer cannot load this tokenizer. "
                f"Call {self.class_name}.from_pretrained in its place."
            )
        else:
            pipeline = library.wordpiece_pipeline(self, lower_case)
            files.write_text(os.path.join(folder, PIPELINE), json.dumps(pipeline))

    def _pieces(self) -> list[str]:
        """The tokens for vocab.txt. The Python classes would take an added one there as a piece."""
        pieces = list(self.tokens)
        if self.class_name in (JAPANESE, LEGACY):
            added = {token.content for token in self.style.added if not token.special}
            while pieces[-1] in added:
                pieces.pop()
        return pieces

    @property
    def has_hub_rules(self) -> bool:
        return bool(self.whole_tokens) or self.max_word_length != _ORIGINAL_WORD_LENGTH


def read_object(folder: str, name: str) -> Json:
    """The content of one of a tokenizer's JSON files. It is empty if the file is missing."""
    path = os.path.join(folder, name)
    if not files.exists(path):
        return {}
    content = text_files.read_json(path, limit=text_files.MAX_TOKENIZER_SIZE)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Restore the file.")
    return content


def damaged(folder: str, fault: str) -> UserError:
    return UserError(f"In the tokenizer of {folder or '.'}, {fault}. Restore its files.")
