import json
import random

import pytest
from helpers import MICRO, REFERENCE

import tokenization

ALPHABET = [
    *"abeABE ,.#\t\n",
    *"éİßΣ北한ﬁ≠",
    *"\u0301\u0323\u00ad\u200b\u00a0\u2028\x00\x1c\ufffd\uf900\U0001d165\U0001f600",
]


@pytest.fixture(scope="module")
def vocab_file(tmp_path_factory):
    letters = [*"abeABE,.#éiİßσςΣ北ﬁ=\u0301\u1112\u1161\u11ab", "ab", "ee"]
    path = tmp_path_factory.mktemp("offsets") / "vocab.txt"
    path.write_text("\n".join(["[UNK]", *letters, *(f"##{letter}" for letter in letters)]))
    return path


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        ("  ABé, a", ["AB", "é", ",", "a"]),
        ("e\u0301b e\u0301 \u0301a", ["e\u0301", "b", "e\u0301", "a"]),
        ("\u200ba\u00adb\u00ade\x00", ["a\u00adb", "e"]),
        ("a北İb", ["a", "北", "İ", "b"]),
        ("한a", ["한", "한", "한", "a"]),
        ("azz. " + "a" * 201, ["azz", ".", "a" * 201]),
        ("", []),
    ],
)
def test_offsets_cut_out_each_tokens_source(vocab_file, text, sources):
    _, starts, ends = tokenization.FullTokenizer(vocab_file).tokenize_with_offsets(text.encode())
    assert [text[start:end] for start, end in zip(starts, ends, strict=True)] == sources


@pytest.mark.parametrize("lower_case", [True, False])
def test_random_texts_keep_their_tokens_and_lose_no_letter(vocab_file, lower_case):
    tokenizer, rng = tokenization.FullTokenizer(vocab_file, lower_case), random.Random(0)

    def letters(text):
        return "".join(tokenizer.basic_tokenizer.tokenize(text)).replace("ς", "σ")

    for _ in range(3000):
        text = "".join(rng.choices(ALPHABET, k=rng.randint(0, 12)))
        tokens, starts, ends = tokenizer.tokenize_with_offsets(text)
        assert tokens == tokenizer.tokenize(text)
        assert (starts, ends) == (sorted(starts), sorted(ends))
        uncovered = dict(enumerate(text))
        for token, start, end in zip(tokens, starts, ends, strict=True):
            source, piece = letters(text[start:end]), token.removeprefix("##").replace("ς", "σ")
            assert token == "[UNK]" or source == piece or ("한" in text and piece in source)
            for index in range(start, end):
                uncovered.pop(index, None)
        assert not letters("".join(uncovered.values()))


def test_the_reference_texts_keep_their_tokens():
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    for line in (REFERENCE / "tokenization.jsonl").read_bytes().splitlines():
        text = json.loads(line)["text"]
        assert tokenizer.tokenize_with_offsets(text)[0] == tokenizer.tokenize(text)
