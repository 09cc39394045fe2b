"""The in-graph tokenizer must give the plain tokenizer's ids, whatever the text."""

import itertools
import json
import random
import sys
import unicodedata

import numpy as np
import pytest
from helpers import MICRO, REFERENCE, hub_file

import tokenization
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.tokenizer.sequences import Sequences

CASES = [json.loads(line) for line in (REFERENCE / "tokenization.jsonl").read_bytes().splitlines()]
IS_LOWER_CASED = {"micro": True, "cased": False}
# Letters, sigmas, marks that NFD sorts or that stop its sorting, and what is deleted or splits.
TRICKY = (
    "abAB#.' \t\0\x85\xad\u2028\ufeff\ufffd\uffffΣΣσİßǅʰ한글\u1100中\uf900\u2260é"
    "\u0301\u0323\u0345\u034f\u0f73\u302e\u1b44\U0001d165\U0001d166\U0001d16d\U0001d160\U0010ffff"
)
INVALID = [
    b"\x80",
    b"\xc3",
    b"\xc0\xaf",
    b"\xe2\x82",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"\xff",
]


@pytest.fixture(scope="module")
def plain():
    return tokenization.FullTokenizer(MICRO / "vocab.txt")


@pytest.fixture(scope="module")
def graph(plain):
    return plain.graph_tokenizer()


def tokenizer_of(folder, tokens, lower_case=True):
    path = folder / "vocab.txt"
    path.write_bytes("".join(f"{token}\n" for token in tokens).encode())
    return tokenization.FullTokenizer(path, lower_case)


def knowing_every_word(folder, texts, lower_case):
    """With this vocabulary no difference can hide in an [UNK]."""
    split = tokenization.BasicTokenizer(lower_case).tokenize
    words = sorted({word for text in texts for word in split(text)})
    return tokenizer_of(folder, ["[UNK]", *words], lower_case)


def assert_same_ids(tokenizer, texts):
    for text, ids in zip(texts, tokenizer.graph_tokenizer()(texts).to_list(), strict=True):
        assert ids == tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)), ascii(text)


@pytest.mark.parametrize("name", IS_LOWER_CASED)
def test_ids_equal_the_original(name):
    path = MICRO / "vocab.txt"
    if name != "micro":
        path = hub_file(f"google-bert/bert-base-{name.replace('_', '-')}", "vocab.txt")
    graph = tokenization.FullTokenizer(path, IS_LOWER_CASED[name]).graph_tokenizer()
    ids = graph([case["text"] for case in CASES])
    assert ids.dtype == tf.int32
    assert ids.to_list() == [case["ids"][name] for case in CASES]


@pytest.mark.parametrize("lower_case", [True, False])
def test_sweep_of_code_points(tmp_path, lower_case):
    """Each character, but only both ends and a sample of the long runs of like ones."""
    chars = []
    for category, run in itertools.groupby(
        map(chr, range(sys.maxunicode + 1)), unicodedata.category
    ):
        run = list(run)
        if category != "Cs":
            chars += run if len(run) < 600 else [*run[:40], *run[::101], *run[-40:]]
    texts = [f"a{c}Σ {c}Σ aΣ{c} \U0001d16d{c}\U0001d165" if lower_case else f"a{c}b" for c in chars]
    assert_same_ids(knowing_every_word(tmp_path, texts, lower_case), texts)


@pytest.mark.parametrize("lower_case", [True, False])
def test_random_mixtures_of_tricky_characters_and_invalid_bytes(tmp_path, lower_case):
    rng = random.Random(1)
    parts = [*map(str.encode, TRICKY), *INVALID]
    texts = [b"".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(5000)]
    texts += [rng.randbytes(rng.randrange(12)) for _ in range(2000)]
    texts.append(("a" + "\U0001d16d\U0001d166\U0001d165" * 40).encode())
    assert_same_ids(knowing_every_word(tmp_path, texts, lower_case), texts)


@pytest.mark.parametrize("seed", range(2))
def test_random_vocabularies(tmp_path, seed):
    rng = random.Random(seed)

    def string(letters, most):
        return "".join(rng.choices(letters, k=rng.randint(1, most)))

    tokens = [rng.choice(["", "##"]) + string("abé", 4) for _ in range(40)]
    tokenizer = tokenizer_of(tmp_path, ["", "#", "###", "a b", *tokens, "[UNK]"], False)
    assert_same_ids(tokenizer, [string("aaabbbéé #", 20) for _ in range(1000)])


def test_word_limit_counts_characters_after_normalizing(tmp_path):
    tokens = ["[UNK]", "ж", "##ж", "\u1112", "##\u1112", "##\u1161"]
    tokenizer = tokenizer_of(tmp_path, tokens)
    texts = ["ж" * 200, "ж" * 201, "ж\u0301\0" * 200, "하" * 100, "하" * 101, "ж" * 201 + " ж"]
    assert tokenizer.graph_tokenizer()(texts).row_lengths().numpy().tolist() == [
        *(200, 1, 200, 200, 1, 2)
    ]
    tokenizer.wordpiece_tokenizer.max_input_chars_per_word = 3
    assert_same_ids(tokenizer, ["жжж жжжж"])


def test_shapes(plain, graph):
    texts = [["The baker", "", "door."], ["\0", "café", "a"]]
    expected = [plain.encode_batch(row) for row in texts]
    assert graph(texts).to_list() == expected
    assert graph("The baker").numpy().tolist() == expected[0][0]
    assert graph([]).to_list() == []
    assert graph([""]).to_list() == [[]]
    assert graph.pack([], max_seq_length=5)["input_ids"].shape == (0, 5)
    assert graph.pack([""], pad_to_longest=True)["input_mask"].numpy().tolist() == [[1, 1]]


@pytest.mark.parametrize("length", [3, 4, 9, 30])
def test_packing_cuts_as_the_classifier_does(plain, graph, length):
    pairs = [("the " * a, "door " * b + "\0") for a in range(11) for b in range(11)]
    sequences = Sequences.from_texts(pairs, plain, length)
    expected = sequences.batch(np.arange(len(pairs)))
    first, second = zip(*pairs, strict=True)
    padded, trimmed = graph.pack(first, second, length), graph.pack(first, second, length, True)
    single = graph.pack(first[::11], max_seq_length=length)
    for name, values in expected.items():
        np.testing.assert_array_equal(padded[name], values, strict=True)
        np.testing.assert_array_equal(trimmed[name], values[:, : sequences.lengths.max()])
        np.testing.assert_array_equal(single[name], values[::11])


def test_in_a_dataset(plain, graph):
    texts = [case["text"] for case in CASES]
    dataset = tf.data.Dataset.from_tensor_slices(texts)
    expected = plain.encode_batch(texts)
    assert [ids.numpy().tolist() for ids in dataset.map(graph)] == expected
    assert [row for ids in dataset.batch(7).map(graph) for row in ids.to_list()] == expected
    packed = dataset.map(lambda text: graph.pack(text, text, 12), num_parallel_calls=2)
    assert packed.element_spec["input_ids"].shape == (12,)
    sequences = Sequences.from_texts(zip(texts, texts, strict=True), plain, 12)
    batch = next(packed.batch(len(texts)).as_numpy_iterator())
    np.testing.assert_equal(batch, sequences.batch(np.arange(len(texts))))


def test_refusals(tmp_path, graph):
    with pytest.raises(UserError, match="takes strings"):
        graph([1, 2])
    with pytest.raises(UserError, match="text_b has the shape"):
        graph.pack(["a", "b"], ["c"])
    with pytest.raises(UserError, match="at least 3"):
        graph.pack(["a"], max_seq_length=2)
    with pytest.raises(UserError, match=r"lacks \[UNK\]"):
        tokenizer_of(tmp_path, ["a"]).graph_tokenizer()
    tokenizer = tokenizer_of(tmp_path, ["[UNK]", "a"])
    with pytest.raises(UserError, match=r"lacks \[CLS\], \[SEP\]"):
        tokenizer.graph_tokenizer().pack(["a"])
    tokenizer.basic_tokenizer.tokenize = str.split
    with pytest.raises(UserError, match="replaced"):
        tokenizer.graph_tokenizer()
