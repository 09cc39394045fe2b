"""A tokenizer as it lies in a model's folder: vocab.txt alone, or Hugging Face's files."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Self

from bertlib import console
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer import characters, splitters, unigram, vocabulary, word_rules
from bertlib.tokenizer import pipeline as library
from bertlib.tokenizer.interface import PLAIN, AddedToken, Style
from bertlib.tokenizer.splitters import MECAB
from bertlib.tokenizer.vocabulary import SPECIAL, SpecialTokens, unsupported
from bertlib.tokenizer.word_rules import JAPANESE, LEGACY, WordRules

VOCAB, PIPELINE, SETTINGS = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
_BPE_VOCAB, _MERGES = "vocab.json", "merges.txt"
_ADDED, _ROLES = "added_tokens.json", "special_tokens_map.json"
FILE_NAMES = (VOCAB, PIPELINE, SETTINGS, _BPE_VOCAB, _MERGES, _ADDED, _ROLES)
# These count only where there is no tokenizer.json, and are never written.
SENTENCEPIECE_NAMES = (
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "tokenizer.model",
)
NEEDED = f"{VOCAB} (nor a {PIPELINE}, a SentencePiece model, or a {_BPE_VOCAB} with {_MERGES})"

# What we leave beside a tokenizer, in a model's folder and in an export.
_OUR_FILES = {"bert_record.json", "export.json"}
_HUB_WEIGHTS = {"model.safetensors", "model.safetensors.index.json", "tf_model.h5"}
_GOOGLES_ON_THE_HUB = re.compile(r"bert_\w*cased_L-\d+_H-\d+_A-\d+(/snapshots/\w+)?/?$")
_ORIGINAL_WORD_LENGTH = 200
_HUB_WORD_LENGTH = 100

_ANGLED = SpecialTokens("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_MAX_GAPS = 100_000  # ids that no token has
_GENERAL = "PreTrainedTokenizer"
# transformers' classes, less "Fast", by the model types that have them as their default.
_WORDPIECE_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "ElectraTokenizer",
    "mpnet": "MPNetTokenizer",
}
_UNIGRAM_CLASSES = {"albert": unigram.ALBERT, "deberta-v2": unigram.DEBERTA}
_PIPELINE_CLASSES = {"roberta": "RobertaTokenizer", "xlm-roberta": unigram.XLM_R} | _UNIGRAM_CLASSES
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
    class_name: str = dataclasses.field(default=_WORDPIECE_CLASSES["bert"], compare=False)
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
            max_word_length=_HUB_WORD_LENGTH,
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
        is_general = self.class_name == _GENERAL
        settings["tokenizer_class"] = f"{_GENERAL}Fast" if is_general else self.class_name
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
        """Writes the files that `read` takes. The original's tokenizer needs only vocab.txt."""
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

    def update_settings(self, vocab_file: str) -> None:
        """Stores these rules beside a file of this vocabulary, if it has others for words."""
        own = read(vocab_file)
        is_alike = (own.style.words, own.word_splitter) == (self.style.words, self.word_splitter)
        if own.tokens == self.tokens and not is_alike:
            folder = os.path.dirname(vocab_file)
            kept = _read_object(folder, SETTINGS)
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


def find(folder: str) -> str | None:
    """The file that holds the vocabulary of the folder's tokenizer."""
    names = files.list_dir(folder)
    order = [PIPELINE]
    if VOCAB in names and _is_wordpiece(_read_object(folder, PIPELINE)):
        order.insert(0, VOCAB)
    if _MERGES in names:
        order.append(_BPE_VOCAB)
    order += SENTENCEPIECE_NAMES
    return next((os.path.join(folder, name) for name in order if name in names), None)


def read(path: str, as_original: bool = False) -> StoredTokenizer:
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
        pipeline = _read_object(folder, PIPELINE)
        if not _is_wordpiece(pipeline):
            return library.lowers_case(pipeline)
        if settings["tokenizer_class"] in _PIPELINE_CLASSES.values():
            return None
        lowers, _ = _wordpiece_rules(folder, settings, pipeline)
        return lowers


def read_max_length(folder: str) -> Any:
    """The length that the folder's tokenizer cuts at, unchecked; None if it states none."""
    settings = _read_object(folder, SETTINGS)
    return settings.get("model_max_length", settings.get("max_len"))


def _read_object(folder: str, name: str) -> Json:
    path = os.path.join(folder, name)
    if not files.exists(path):
        return {}
    content = text_files.read_json(path, limit=text_files.MAX_TOKENIZER_SIZE)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Restore the file.")
    return content


@contextlib.contextmanager
def _known_form(folder: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _damaged(folder, f"a file has an unknown form ({error!r:.80})") from error


def _damaged(folder: str, fault: str) -> UserError:
    return UserError(f"In the tokenizer of {folder or '.'}, {fault}. Restore its files.")


def _settings(folder: str) -> Json:
    """tokenizer_config.json, with the class that transformers would take, or "" for none."""
    settings = _read_object(folder, SETTINGS)
    if "added_tokens_decoder" not in settings:  # which took the place of the older file
        settings |= _read_object(folder, _ROLES)
    try:
        config = _read_object(folder, "config.json")
    except UserError:  # other tools leave files of that name too
        config = {}
    usual = (_WORDPIECE_CLASSES | _PIPELINE_CLASSES).get(config.get("model_type", ""))
    if usual in _UNIGRAM_CLASSES.values() and files.exists(os.path.join(folder, VOCAB)):
        usual = None  # as for the Chinese ALBERTs, which have BERT's WordPiece
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual or ""
    name = name.removesuffix("Fast").replace("TokenizersBackend", _GENERAL)
    if name == _WORDPIECE_CLASSES["bert"] and usual in _WORDPIECE_CLASSES.values():
        name = usual  # transformers saves a descendant's tokenizer under BERT's name
    return settings | {"tokenizer_class": name, "model_type": config.get("model_type")}


def _is_wordpiece(pipeline: Json) -> bool:
    """Older files do not name their model's type."""
    model = pipeline.get("model")
    if not isinstance(model, dict):
        return True
    is_other = "merges" in model or isinstance(model.get("vocab"), list)
    return not is_other and model.get("type", "WordPiece") == "WordPiece"


def _wordpiece_rules(
    folder: str, settings: Json, pipeline: Json
) -> tuple[bool | None, WordRules | None]:
    """Whether WordPiece lower-cases, if the files say, and its rules, if they are not BERT's."""
    name = settings["tokenizer_class"]
    if name == JAPANESE:
        rules = word_rules.japanese(folder, settings)
        return rules.lower_case, rules
    if name not in ("", _GENERAL, LEGACY, *_WORDPIECE_CLASSES.values()):
        raise unsupported(folder, f"it is a {name}")
    normalizer = pipeline.get("normalizer") or {}
    # A named class makes its normalizer from its own settings. The general one runs the file's.
    if name == _GENERAL:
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
        return stated["type"] != berts if stated else name == _GENERAL

    # The library has neither of these two settings, so a model with its file did without them.
    splits_words = settings.get("do_basic_tokenize", True)
    never_split = word_rules.never_split_in(settings)
    is_legacy = name == LEGACY or (not pipeline and bool(never_split or not splits_words))

    model = pipeline.get("model") or {}
    differs_from_bert = {
        "normalizer": is_other("normalizer", "BertNormalizer"),
        "pre_tokenizer": is_other("pre_tokenizer", "BertPreTokenizer"),
        "clean_text": name == _GENERAL and not normalizer.get("clean_text", True),
        "continuing_subword_prefix": model.get("continuing_subword_prefix", "##") != "##",
        "word_tokenizer_type": settings.get("word_tokenizer_type", "basic") != "basic",
        "do_basic_tokenize or never_split": is_legacy and name == _WORDPIECE_CLASSES["mpnet"],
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


def _interpret(path: str, settings: Json, as_original: bool) -> StoredTokenizer:
    folder, name = os.path.split(path)
    class_name = settings["tokenizer_class"]
    if name.endswith(".model"):
        pipeline = unigram.read(path, class_name)
    else:
        pipeline = _read_object(folder, PIPELINE if name == VOCAB else name)
    if name == _BPE_VOCAB:
        merges = os.path.join(folder, _MERGES)
        lines = text_files.read_lines(merges, limit=text_files.MAX_TOKENIZER_SIZE)
        pipeline = library.roberta_pipeline(pipeline, lines)
        class_name = class_name or _PIPELINE_CLASSES["roberta"]
    is_wordpiece = name == VOCAB or _is_wordpiece(pipeline)
    words = None
    if is_wordpiece:
        _, words = _wordpiece_rules(folder, settings, pipeline)
        class_name = class_name or _WORDPIECE_CLASSES["bert"]
    elif class_name in ("", *_WORDPIECE_CLASSES.values()):
        class_name = _GENERAL
    elif class_name not in (_GENERAL, *_PIPELINE_CLASSES.values()):
        raise unsupported(folder, f"it is a {class_name}")

    by_id = _own_tokens(path, pipeline)
    if name == VOCAB and not as_original:
        _require_agreement(path, by_id, pipeline)
    special = _special_tokens(settings, set(by_id.values()), pipeline, class_name)
    added = _added_tokens(folder, settings, pipeline, special, by_id)
    tokens = _by_id(path, by_id | {token.id: token.content for token in added})
    others = [token.content for token in added if token.special and token.content not in SPECIAL]
    if settings.get("split_special_tokens") and (others or not is_wordpiece):
        raise unsupported(folder, "it has split_special_tokens, and tokens beyond BERT's five")

    side = settings.get("truncation_side") or (pipeline.get("truncation") or {}).get("direction")
    side = (side or "right").lower()
    if side not in ("left", "right"):
        raise _damaged(folder, f"truncation_side is {side!r:.40}")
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
    if class_name == _GENERAL or not is_wordpiece:
        style = library.with_template(style, pipeline, tokens, path)
    if "token_type_ids" not in settings.get("model_input_names", ["token_type_ids"]):
        style = style._replace(has_segments=False)
    splitter = MECAB if words and words.splitter == MECAB else settings.get("word_splitter")
    if splitter not in (None, MECAB, splitters.JIEBA):
        raise unsupported(folder, f"its word_splitter is {splitter!r:.40}, and not mecab or jieba")
    found = StoredTokenizer(
        tokens, style, pipeline, class_name, path, options=options, word_splitter=splitter
    )
    return _as_wordpiece(found, settings, as_original) if is_wordpiece else found


def _own_tokens(path: str, pipeline: Json) -> dict[int, str]:
    """The vocabulary by id, without the added tokens."""
    if os.path.basename(path) == VOCAB:
        return dict(enumerate(vocabulary.read_tokens(path)))
    listed = pipeline["model"]["vocab"]
    if isinstance(listed, dict):
        return {index: token for token, index in listed.items()}
    return {index: token for index, (token, _score) in enumerate(listed)}


def _require_agreement(path: str, by_id: dict[int, str], pipeline: Json) -> None:
    listed = (pipeline.get("model") or {}).get("vocab") or {}
    for token, index in listed.items():
        if by_id.get(index) != token.strip():
            raise UserError(
                f"{path} and the {PIPELINE} beside it give the id {index!r:.20} to different "
                "tokens, and transformers reads only the second. Delete the one that is outdated."
            )


def _as_wordpiece(found: StoredTokenizer, settings: Json, as_original: bool) -> StoredTokenizer:
    """Settles the class, the pair template and the rules under which our own WordPiece runs."""
    folder = os.path.dirname(found.path)
    style, class_name = found.style, found.class_name
    model = (found.pipeline or {}).get("model") or {}
    max_word_length = settings.get("max_input_chars_per_word", _HUB_WORD_LENGTH)
    if class_name == _GENERAL:
        if model.get("unk_token", style.special.unk) != style.special.unk:
            raise unsupported(folder, "its two files name different tokens as unk_token")
        max_word_length = model.get("max_input_chars_per_word", _HUB_WORD_LENGTH)
        kind = "mpnet" if style.separators == 2 else "bert" if style.has_segments else "distilbert"
        class_name = _WORDPIECE_CLASSES[kind]
    asks_for_segments = "token_type_ids" in settings.get("model_input_names", [])
    if class_name == _WORDPIECE_CLASSES["distilbert"]:
        if asks_for_segments and style.has_segments and settings["model_type"] == "bert":
            class_name = _WORDPIECE_CLASSES["bert"]
        else:
            style = style._replace(has_segments=False)
    is_mpnet = class_name == _WORDPIECE_CLASSES["mpnet"]
    style = style._replace(
        added=tuple(token for token in style.added if token.content not in SPECIAL),
        separators=2 if is_mpnet else 1,
        has_segments=style.has_segments and not is_mpnet,
        favours_longer=class_name != _WORDPIECE_CLASSES["bert"] or style.cuts_left,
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


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _special_tokens(settings: Json, known: set[str], pipeline: Json, name: str) -> SpecialTokens:
    """As stated, or else in the spelling that the vocabulary has."""
    known |= {token["content"] for token in pipeline.get("added_tokens") or []}
    usual = _ANGLED if name in _PIPELINE_CLASSES.values() else SPECIAL
    if name == unigram.DEBERTA:
        usual = SPECIAL
    elif name == unigram.ALBERT:
        usual = SPECIAL._replace(pad=_ANGLED.pad, unk=_ANGLED.unk)
    elif name == _WORDPIECE_CLASSES["mpnet"]:
        usual = _ANGLED._replace(unk=SPECIAL.unk)
    elif name == _GENERAL and SPECIAL.cls not in known:
        usual = _ANGLED
    stated = (settings.get(f"{role}_token") or token for role, token in usual._asdict().items())
    return SpecialTokens(*map(_content, stated))


def _added_tokens(
    folder: str, settings: Json, pipeline: Json, special: SpecialTokens, by_id: dict[int, str]
) -> list[AddedToken]:
    """Four files may list them. Where they differ, the more recent kind of file counts."""
    known = set(by_id.values())
    extra = [
        token  # as bos_token, and any that a model names itself
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, str | dict) and _content(token) in known
    ]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        extra += listed.values() if isinstance(listed, dict) else listed
    roles = [settings.get(f"{role}_token") or token for role, token in special._asdict().items()]
    entries: dict[str, Json] = {
        content: {"id": index} for content, index in _read_object(folder, _ADDED).items()
    }
    for token in (*extra, *roles):
        flags = token if isinstance(token, dict) else {"lstrip": token == special.mask}
        entries[_content(token)] = entries.get(_content(token), {}) | flags | {"special": True}
    decoder = settings.get("added_tokens_decoder") or {}
    numbered = [entry | {"id": int(n) if n.isdecimal() else n} for n, entry in decoder.items()]
    for entry in (*(pipeline.get("added_tokens") or []), *numbered):
        entries[entry["content"]] = entry

    ids = {token: index for index, token in by_id.items()}
    ids = {content: entry["id"] for content, entry in entries.items() if "id" in entry} | ids
    if settings["tokenizer_class"] == unigram.DEBERTA:  # whose SentencePiece model has no mask
        ids.setdefault(special.mask, max(ids.values()) + 1)
    added = []
    for content, entry in entries.items():
        if content not in ids and content not in special:
            ids[content] = max(ids.values()) + 1
        if content and content in ids:
            entry = {"normalized": not entry.get("special")} | entry
            flags = {name: bool(entry.get(name)) for name in AddedToken._fields[2:]}
            added.append(AddedToken(ids[content], content, **flags))
            if (owner := by_id.get(ids[content], content)) != content:
                raise _damaged(folder, f"{content!r} is added with the id of {owner!r}")
    return sorted(added)


def _by_id(path: str, by_id: dict[Any, Any]) -> list[str]:
    limit = len(by_id) + _MAX_GAPS
    for index, token in by_id.items():
        if type(index) is not int or not 0 <= index < limit or not isinstance(token, str):
            raise UserError(
                f"The tokenizer of {path} gives {token!r:.40} the id {index!r:.40}, but each needs "
                f"an id from 0 to below {limit:,}. Restore its files."
            )
    if not by_id:
        raise UserError(f"The vocabulary {path} is empty. Restore the file.")
    return [by_id.get(n, f"[gap{n}]") for n in range(max(by_id) + 1)]
