"""Cuts a paragraph into sentences by a few rules about punctuation and capitals."""

import re

_CLOSERS = r"""["'’”»“«)\]」』）]*"""
# Marks that also serve inside a sentence count only before a space. The others always do.
_POSSIBLE_END = re.compile(
    rf"(?<![.!?…])(?P<marks>[.!?…]++){_CLOSERS}\s+(?=\S)|[。！？।॥؟۔።։]+[\"’”」』）]*\s*"
)
_WORD_BEFORE = re.compile(r"[\w.]*$")
_NEXT_LETTER = re.compile(r"\W{0,4}(\w?)")
_INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)*[^\W\d]")  # J, U.S, e.g, Ph.D
_ABBREVIATION = re.compile(
    "Mr|Mrs|Ms|Messrs|Dr|Prof|St|Mt|Gen|Col|Capt|Lt|Sgt|Gov|Sen|Rep|Rev|Hon|vs|cf|approx"
)
_ABBREVIATION_BEFORE_NUMBER = re.compile(
    "nos?|nr|figs?|eq|vol|pp|art|sec|ch|ca|al|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec", re.I
)


def split(paragraph: str) -> list[str]:
    sentences, start = [], 0
    for end in _POSSIBLE_END.finditer(paragraph):
        if end["marks"] is None or _ends_sentence(paragraph, end):
            sentences.append(paragraph[start : end.end()].strip())
            start = end.end()
    rest = paragraph[start:].strip()
    return [*sentences, rest] if rest else sentences


def _ends_sentence(paragraph: str, end: re.Match[str]) -> bool:
    following = _NEXT_LETTER.findall(paragraph[end.end() : end.end() + 5])[0]
    # In text without capitals, a small letter after the mark tells nothing.
    nearby = paragraph[max(0, end.start() - 500) : end.end() + 500]
    if following.islower() and not nearby.islower():
        return False
    if end["marks"] != ".":
        return True
    word = _WORD_BEFORE.findall(paragraph[max(0, end.start() - 12) : end.start()])[0]
    if following.isdigit() and _ABBREVIATION_BEFORE_NUMBER.fullmatch(word):
        return False
    is_initial = _INITIALS.fullmatch(word) and (word.isupper() or "." in word)
    return not (is_initial or _ABBREVIATION.fullmatch(word))
