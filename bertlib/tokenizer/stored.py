"""A tokenizer as it lies in a model's folder: vocab.txt alone, or Hugging Face's files."""

import dataclasses
import json
import os
from typing import Any, Self

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer import pipeline as library
from bertlib.tokenizer import vocabulary
from bertlib.tokenizer.interface import PLAIN, AddedToken, Style
from bertlib.tokenizer.vocabulary import SPECIAL, SpecialTokens

VOCAB, PIPELINE, SETTINGS = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
_BPE_VOCAB, _MERGES = "vocab.json", "merges.txt"
_ADDED, _ROLES = "added_tokens.json", "special_tokens_map.json"
FILE_NAMES = (VOCAB, PIPELINE, SETTINGS, _BPE_VOCAB, _MERGES, _ADDED, _ROLES)
NEEDED = f"{VOCAB} (nor a {PIPELINE}, nor a {_BPE_VOCAB} with {_MERGES})"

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
_PIPELINE_CLASSES = {"roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StoredTokenizer:
    """Two are equal if they give the same ids under the same casing."""

    tokens: list[str]  # by id
    style: Style = PLAIN
    pipeline: Json | None = None  # for the tokenizers library; None for WordPiece
    class_name: str = dataclasses.field(default=_WORDPIECE_CLASSES["bert"], compare=False)
    path: str = dataclasses.field(default="", compare=False)

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        return getattr(tokenizer, "stored", None) or cls(
            vocabulary.read_tokens(tokenizer.vocab_file)
        )

    def pipeline_casing(self, flag: bool | None) -> bool:
        own = library.lowers_case(self.pipeline or {})
        if flag not in (None, own):
            raise UserError(
                f"--do_lower_case={flag} contradicts {self.path}, which has its own rules and "
                f"{'drops' if own else 'keeps'} capitals. Leave the flag out."
            )
        return own

    def settings(self) -> Json:
        """The content of a tokenizer_config.json."""
        style, step = self.style, (self.pipeline or {}).get("pre_tokenizer") or {}
        settings = {f"{role}_token": token for role, token in style.special._asdict().items()}
        settings = {key: token for key, token in settings.items() if token in self.tokens}
        is_general = self.class_name == _GENERAL
        stated = {
            "tokenizer_class": self.class_name + "Fast" * is_general,
            "truncation_side": style.cuts_left and "left",
            "add_prefix_space": step.get("add_prefix_space"),
            "model_input_names": not style.has_segments and ["input_ids", "attention_mask"],
            "added_tokens_decoder": {
                str(token.id): {k: v for k, v in token._asdict().items() if k != "id"}
                for token in style.added
            },
        }
        return settings | {key: value for key, value in stated.items() if value}

    def write(self, folder: str, lower_case: bool | None = None, **more: Any) -> None:
        if self.pipeline:
            files.write_text(os.path.join(folder, PIPELINE), json.dumps(self.pipeline))
        else:
            files.write_text(os.path.join(folder, VOCAB), "\n".join([*self.tokens, ""]))
        if lower_case is not None and not self.pipeline:
            more["do_lower_case"] = lower_case
        if more or self.style != PLAIN:
            files.write_json(os.path.join(folder, SETTINGS), self.settings() | more)


def find(folder: str) -> str | None:
    """The file that holds the vocabulary of the folder's tokenizer."""
    names = files.list_dir(folder)
    order = [VOCAB, PIPELINE, *[_BPE_VOCAB] * (_MERGES in names)]
    if VOCAB in names and not _is_wordpiece(_read_object(folder, PIPELINE)):
        order.remove(VOCAB)
    order += ["sentencepiece.bpe.model", "spiece.model", "sentencepiece.model", "tokenizer.model"]
    return next((os.path.join(folder, name) for name in order if name in names), None)


def read(path: str) -> StoredTokenizer:
    """A vocabulary, with the settings that lie beside it if it is its folder's own."""
    folder, name = os.path.split(path)
    if name.endswith(".model"):
        raise UserError(
            f"{path} is a SentencePiece model, which cannot be read alone. Load the tokenizer in "
            f"transformers and save it again, which writes the {PIPELINE} that is needed."
        )
    if name != VOCAB and not name.endswith(".json"):
        return StoredTokenizer(vocabulary.read_tokens(path), path=path)
    try:
        return _interpret(path, _settings(folder))
    except (AttributeError, LookupError, TypeError) as error:
        raise _unknown_form(folder, error) from error


def read_casing(folder: str) -> bool | None:
    """Whether the folder's tokenizer lower-cases, if it says. Refuses one that we cannot follow."""
    try:
        settings, pipeline = _settings(folder), _read_object(folder, PIPELINE)
        if not _is_wordpiece(pipeline):
            return library.lowers_case(pipeline)
        if settings["tokenizer_class"] in _PIPELINE_CLASSES.values():
            return None
        return _wordpiece_casing(folder, settings, pipeline)
    except (AttributeError, LookupError, TypeError) as error:
        raise _unknown_form(folder, error) from error


def read_max_length(folder: str) -> Any:
    return _read_object(folder, SETTINGS).get("model_max_length")


def _read_object(folder: str, name: str) -> Json:
    path = os.path.join(folder, name)
    if not files.exists(path):
        return {}
    content = text_files.read_json(path, limit=text_files.MAX_TOKENIZER_SIZE)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Restore the file.")
    return content


def _unknown_form(folder: str, error: Exception) -> UserError:
    return _cannot_follow(folder, f"a file has an unknown form ({error!r:.80})")


def _cannot_follow(folder: str, reason: str) -> UserError:
    return UserError(
        f"The tokenizer of {folder or '.'} cannot be run faithfully: {reason}. "
        "Restore its files, or choose another model."
    )


def _settings(folder: str) -> Json:
    settings = _read_object(folder, SETTINGS)
    if "added_tokens_decoder" not in settings:  # which took the place of the older file
        settings |= _read_object(folder, _ROLES)
    try:
        config = _read_object(folder, "config.json")
    except UserError:  # other tools leave files of that name too
        config = {}
    usual = (_WORDPIECE_CLASSES | _PIPELINE_CLASSES).get(config.get("model_type", ""))
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual or ""
    name = name.removesuffix("Fast").replace("TokenizersBackend", _GENERAL)
    if name == _WORDPIECE_CLASSES["bert"] and usual in _WORDPIECE_CLASSES.values():
        name = usual  # transformers saves a descendant's tokenizer under BERT's name
    return settings | {"tokenizer_class": name}


def _is_wordpiece(pipeline: Json) -> bool:
    """Older files do not name their model's type."""
    model = pipeline.get("model")
    if not isinstance(model, dict):
        return True
    is_other = "merges" in model or isinstance(model.get("vocab"), list)
    return not is_other and model.get("type", "WordPiece") == "WordPiece"


def _wordpiece_casing(folder: str, settings: Json, pipeline: Json) -> bool | None:
    normalizer, name = pipeline.get("normalizer") or {}, settings["tokenizer_class"]
    lower = settings.get("do_lower_case", normalizer.get("lowercase"))
    strips_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    is_general = name == _GENERAL and normalizer.get("type") == "BertNormalizer"
    obstacles = {
        f"it is a {name}": name not in ("", *_WORDPIECE_CLASSES.values()) and not is_general,
        "it splits words its own way": settings.get("word_tokenizer_type", "basic") != "basic"
        or not settings.get("do_basic_tokenize", True),
        "it keeps Chinese characters together": not settings.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        ),
        "it treats accents apart from case": strips_accents not in (None, lower is not False),
        "it has words to never_split": bool(set(settings.get("never_split") or []) - {*SPECIAL}),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise _cannot_follow(folder, obstacle)
    return lower


def _interpret(path: str, settings: Json) -> StoredTokenizer:
    folder, name = os.path.split(path)
    class_name = settings["tokenizer_class"]
    pipeline = _read_object(folder, PIPELINE if name == VOCAB else name)
    if name == _BPE_VOCAB:
        lines = text_files.read_lines(
            os.path.join(folder, _MERGES), limit=text_files.MAX_TOKENIZER_SIZE
        )
        pipeline = library.roberta_pipeline(pipeline, lines)
        class_name = class_name or _PIPELINE_CLASSES["roberta"]
    is_wordpiece = name == VOCAB or _is_wordpiece(pipeline)
    if is_wordpiece:
        _wordpiece_casing(folder, settings, pipeline)
        class_name = class_name or _WORDPIECE_CLASSES["bert"]
    elif class_name in ("", *_WORDPIECE_CLASSES.values()):
        class_name = _GENERAL
    elif class_name not in (_GENERAL, *_PIPELINE_CLASSES.values()):
        raise _cannot_follow(folder, f"it is a {class_name}")

    listed = vocabulary.read_tokens(path) if name == VOCAB else pipeline["model"]["vocab"]
    if isinstance(listed, dict):
        by_id = {index: token for token, index in listed.items()}
    else:  # Unigram's come with their scores
        by_id = dict(enumerate(listed if name == VOCAB else (entry[0] for entry in listed)))
    special = _special_tokens(settings, set(by_id.values()), pipeline, class_name)
    added = _added_tokens(folder, settings, pipeline, special, by_id)
    tokens = _by_id(path, by_id | {token.id: token.content for token in added})

    side = settings.get("truncation_side") or (pipeline.get("truncation") or {}).get("direction")
    if (side := (side or "right").lower()) not in ("left", "right"):
        raise _cannot_follow(folder, f"its truncation_side is {side!r:.40}")
    style = Style(special, tuple(added), cuts_left=side == "left", favours_longer=True)
    if not is_wordpiece:
        pipeline = library.as_in_transformers(pipeline, class_name, settings, added)
        style = library.with_template(style, pipeline, tokens, path)
        return StoredTokenizer(tokens, style, pipeline, class_name, path)

    if class_name == _GENERAL:
        style = library.with_template(style, pipeline, tokens, path)
        kind = "mpnet" if style.separators == 2 else "bert" if style.has_segments else "distilbert"
        class_name = _WORDPIECE_CLASSES[kind]
    is_mpnet, is_bert = (class_name == _WORDPIECE_CLASSES[kind] for kind in ("mpnet", "bert"))
    style = style._replace(
        # As in the original, BERT's five are ordinary text wherever a text has them.
        added=tuple(token for token in added if token.content not in SPECIAL),
        separators=2 if is_mpnet else 1,
        has_segments=not is_mpnet and class_name != _WORDPIECE_CLASSES["distilbert"],
        favours_longer=not is_bert or style.cuts_left,
    )
    return StoredTokenizer(tokens, style, None, class_name, path)


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _special_tokens(settings: Json, known: set[str], pipeline: Json, name: str) -> SpecialTokens:
    """As stated, or else in the spelling that the vocabulary has."""
    known |= {token["content"] for token in pipeline.get("added_tokens") or []}
    usual = _ANGLED if name in _PIPELINE_CLASSES.values() else SPECIAL
    if name == _WORDPIECE_CLASSES["mpnet"]:
        usual = _ANGLED._replace(unk=SPECIAL.unk)
    elif name == _GENERAL and SPECIAL.cls not in known:
        usual = _ANGLED
    stated = (settings.get(f"{role}_token") or token for role, token in usual._asdict().items())
    return SpecialTokens(*map(_content, stated))


def _added_tokens(
    folder: str, settings: Json, pipeline: Json, special: SpecialTokens, by_id: dict[int, str]
) -> list[AddedToken]:
    """Four files may list them. Where they differ, the more recent kind of file counts."""
    extra: list[Any] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        extra += listed.values() if isinstance(listed, dict) else listed
    roles = [settings.get(f"{role}_token") or token for role, token in special._asdict().items()]
    entries: dict[str, Json] = {
        content: {"id": index} for content, index in _read_object(folder, _ADDED).items()
    }
    for token in (*roles, *extra):
        flags = token if isinstance(token, dict) else {"lstrip": token == special.mask}
        entries[_content(token)] = entries.get(_content(token), {}) | flags | {"special": True}
    decoder = settings.get("added_tokens_decoder") or {}
    numbered = [entry | {"id": int(n) if n.isdecimal() else n} for n, entry in decoder.items()]
    for entry in (*(pipeline.get("added_tokens") or []), *numbered):
        entries[entry["content"]] = entry

    ids = {token: index for index, token in by_id.items()}
    ids = {content: entry["id"] for content, entry in entries.items() if "id" in entry} | ids
    added = []
    for content, entry in entries.items():
        if content not in ids and content not in special:
            ids[content] = max(ids.values()) + 1
        if content and content in ids:
            entry = {"normalized": not entry.get("special")} | entry
            added.append(
                AddedToken(
                    ids[content], content, *(bool(entry.get(f)) for f in AddedToken._fields[2:])
                )
            )
            if (owner := by_id.get(ids[content], content)) != content:
                raise _cannot_follow(folder, f"{content!r} is added with the id of {owner!r}")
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
