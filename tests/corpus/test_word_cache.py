import json

import pytest
from helpers import MICRO, REFERENCE

import tokenization
from bertlib.corpus import reading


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
