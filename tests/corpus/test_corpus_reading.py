"""Sentences from paragraphs, and tokens from the cache of words."""

import json

import pytest
from helpers import MICRO, REFERENCE

import tokenization
from bertlib.corpus import reading


@pytest.mark.parametrize(
    "expected",
    [
        ["The tide turned.", "Did anyone notice?", "Nobody!", "3 boats sank"],
        ['She said, "Row."', '"Where to?" he asked.', "(Nobody knew.)", "They rowed."],
        ["Dr. Amsel met J. R. Okafor of the U.S. Navy on Jan. 5.", "It cost $3.50."],
        ["See Fig. 2, e.g. the mast.", "He said no.", "Wait... and then?", "Über alles."],
        ["the tide turned.", "nobody noticed."],
        ["Прилив начался.", "Никто не заметил."],
        ["नाव डूब गई।", "किसी ने नहीं देखा।"],
        ["No end in sight"],
        [],
    ],
)
def test_sentences_are_found_again(expected):
    assert reading.split(" ".join(expected)) == expected


def test_sentences_without_spaces_between_them():
    expected = ["潮が引いた。", "「誰か見た？」", "誰も見ていない"]
    assert reading.split("".join(expected)) == expected


@pytest.mark.parametrize("do_lower_case", [True, False])
@pytest.mark.parametrize("max_words", [10, 100_000])
def test_the_cache_gives_the_tokenizers_own_tokens(monkeypatch, do_lower_case, max_words):
    monkeypatch.setattr(reading, "_MAX_WORDS", max_words)
    monkeypatch.setattr(reading, "_LONG_LINE", 20)
    with open(REFERENCE / "tokenization.jsonl", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file] + ["the北\u0301gate北" * 500]
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt", do_lower_case)
    cache = reading.WordCache(tokenizer)
    for batch in (texts[::2], texts, []):
        assert cache.tokenize(batch) == list(map(tokenizer.tokenize, batch))
