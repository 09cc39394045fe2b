"""The tokens that a tokenizer's files list: its own, the special ones and the added ones."""

import os
from typing import Any

from bertlib.errors import UserError
from bertlib.tokenizer import unigram, vocabulary
from bertlib.tokenizer.interface import AddedToken
from bertlib.tokenizer.stored import (
    ADDED,
    GENERAL,
    PIPELINE,
    PIPELINE_CLASSES,
    VOCAB,
    WORDPIECE_CLASSES,
    Json,
    damaged,
    read_object,
)
from bertlib.tokenizer.vocabulary import SPECIAL, SpecialTokens

_ANGLED = SpecialTokens("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_MAX_GAPS = 100_000  # ids that no token has


def own_tokens(path: str, pipeline: Json) -> dict[int, str]:
    """The vocabulary by id, without the added tokens."""
    if os.path.basename(path) == VOCAB:
        return dict(enumerate(vocabulary.read_tokens(path)))
    listed = pipeline["model"]["vocab"]
    if isinstance(listed, dict):
        return {index: token for token, index in listed.items()}
    return {index: token for index, (token, _score) in enumerate(listed)}


def require_agreement(path: str, by_id: dict[int, str], pipeline: Json) -> None:
    """Refuses a vocab.txt whose ids are not those of the tokenizer.json beside it."""
    listed = (pipeline.get("model") or {}).get("vocab") or {}
    for token, index in listed.items():
        if by_id.get(index) != token.strip():
            raise UserError(
                f"{path} and the {PIPELINE} beside it give the id {index!r:.20} to different "
                "tokens, and transformers reads only the second. Delete the one that is outdated."
            )


def special_tokens(settings: Json, known: set[str], pipeline: Json, name: str) -> SpecialTokens:
    """As stated, or else in the spelling that the vocabulary has."""
    known |= {token["content"] for token in pipeline.get("added_tokens") or []}
    usual = _ANGLED if name in PIPELINE_CLASSES.values() else SPECIAL
    if name == unigram.DEBERTA:
        usual = SPECIAL
    elif name == unigram.ALBERT:
        usual = SPECIAL._replace(pad=_ANGLED.pad, unk=_ANGLED.unk)
    elif name == WORDPIECE_CLASSES["mpnet"]:
        usual = _ANGLED._replace(unk=SPECIAL.unk)
    elif name == GENERAL and SPECIAL.cls not in known:
        usual = _ANGLED
    stated = (settings.get(f"{role}_token") or token for role, token in usual._asdict().items())
    return SpecialTokens(*map(_content, stated))


def added_tokens(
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
        content: {"id": index} for content, index in read_object(folder, ADDED).items()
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
                raise damaged(folder, f"{content!r} is added with the id of {owner!r}")
    return sorted(added)


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def in_order(path: str, by_id: dict[Any, Any]) -> list[str]:
    """Checks the tokens and their ids, and lists them. An id without one gets a stand-in."""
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
