"""encode_batch and encode_flat give the ids of tokenize, with and without tensorflow-text."""

import concurrent.futures
import contextlib
import pickle
import subprocess
import sys
import unicodedata
from unittest import mock

import numpy as np
import pytest
from helpers import MICRO, ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tokenization import CASES, IS_LOWER_CASED, vocab_path, write_vocab

import tokenization
from bertlib.errors import UserError
from bertlib.tokenizer import fast_wordpiece

AWKWARD = "aAbé\u0301İΣσς中한 \t\u2028\0\x01\u200d#.'、\U0001d165\U0001d16d\ud800\u0378"
IDEOGRAPHS = [
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2B73F),
    (0x2B740, 0x2B81F),
    (0x2B820, 0x2CEAF),
    (0xF900, 0xFAFF),
    (0x2F800, 0x2FA1F),
]
SEEDED = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module", autouse=True)
def kernel_for_any_amount_of_text():
    costs = dict.fromkeys(["CALL_COST", "BUILD_COST", "BUILD_COST_PER_TOKEN", "IMPORT_COST"], 0)
    with mock.patch.multiple(fast_wordpiece, **costs):
        yield


@pytest.fixture
def micro():
    return tokenization.FullTokenizer(MICRO / "vocab.txt")


@contextlib.contextmanager
def kernel_ids():
    """Collects the ids that tensorflow-text's kernel produces."""
    from bertlib.frameworks import tf  # noqa: F401

    wordpiece = pytest.importorskip("tensorflow_text").FastWordpieceTokenizer
    tokenize, ids = wordpiece.tokenize, []

    def recording(self, texts):
        rows = tokenize(self, texts)
        ids.extend(rows.values.numpy().tolist())
        return rows

    with mock.patch.object(wordpiece, "tokenize", recording):
        yield ids


def plain_ids(tokenizer, texts):
    return [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)) for text in texts]


def check(tokenizer, texts):
    """Asserts that the paths agree, and returns the share of the ids that the kernel made."""
    with kernel_ids() as from_kernel:
        rows = tokenizer.encode_batch(texts)
    for text, row, expected in zip(texts, rows, plain_ids(tokenizer, texts), strict=True):
        assert row == expected, ascii(text)
    return len(from_kernel) / max(1, sum(map(len, rows)))


@pytest.mark.parametrize("name", IS_LOWER_CASED)
def test_ids_equal_the_original(name):
    tokenizer = tokenization.FullTokenizer(vocab_path(name), IS_LOWER_CASED[name])
    texts = [case["text"] for case in CASES]
    assert tokenizer.encode_batch(texts) == [case["ids"][name] for case in CASES]
    assert check(tokenizer, texts) > 0.5


@pytest.fixture(scope="module")
def code_points():
    """All of Unicode, in three groups. Within the last two, no rule tells one from another."""
    groups = {"distinct": [], "ideographs": [], "alike": []}
    ideographs = {code for first, last in IDEOGRAPHS for code in range(first, last + 1)}
    for char in map(chr, range(sys.maxunicode + 1)):
        is_assigned = unicodedata.category(char) not in ("Cn", "Co", "Cs")
        if is_assigned and "CJK UNI" not in unicodedata.name(char, ""):
            groups["distinct"].append(char)
        else:
            groups["ideographs" if ord(char) in ideographs else "alike"].append(char)
    return groups


def in_runs(chars):
    return ["".join(chars[start : start + 100]) for start in range(0, len(chars), 100)]


@pytest.mark.parametrize("lower_case", [True, False])
def test_every_assigned_character(tmp_path, code_points, lower_case):
    # Each is a token, so that no difference hides behind [UNK].
    chars = code_points["distinct"]
    visible = [char for char in chars if not char.isspace()]
    tokens = ["[UNK]", *visible, *(f"##{char}" for char in visible)]
    tokenizer = tokenization.FullTokenizer(write_vocab(tmp_path, tokens), lower_case)
    texts = [f"a{char}Σ" if char.isupper() else f"a{char}b" for char in chars]
    assert check(tokenizer, texts) > 0.99


def test_every_ideograph_is_a_word(micro, code_points):
    texts = in_runs(code_points["ideographs"])
    assert check(micro, texts) > 0.99
    assert list(map(len, micro.encode_batch(texts))) == list(map(len, texts))
    after_letters = ["a".join(["", *text]) for text in texts]
    assert list(map(len, micro.encode_batch(after_letters))) == list(map(len, after_letters))


def test_every_other_code_point_is_part_of_a_word(micro, code_points):
    runs = in_runs(code_points["alike"])
    # Planes 4 to 13 are wholly unassigned, and 15 and 16 wholly private, so a sample serves there.
    texts = [
        run for n, run in enumerate(runs) if ord(run[0]) >> 16 in (0, 1, 2, 3, 14) or n % 50 == 0
    ]
    assert micro.encode_batch(texts) == [[micro.vocab["[UNK]"]]] * len(texts)


@pytest.mark.parametrize("lower_case", [True, False])
def test_any_text(tmp_path, lower_case):
    letters = [*"aAbeéiİΣσς中한\u1112\u1161\u11ab#.、\u0301\U0001d165\U0001d16d", "ab", "bab", "σς"]
    tokens = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = tokenization.FullTokenizer(write_vocab(tmp_path, tokens), lower_case)
    text = st.lists(st.sampled_from(AWKWARD)).map("".join) | st.text() | st.binary()

    @settings(SEEDED, max_examples=60)
    @given(st.lists(text, max_size=8))
    def paths_agree(texts):
        assert check(tokenizer, [*texts, "ab"]) > 0

    paths_agree()


def test_any_vocabulary(micro):
    alphabet = "aaébΣ中#. "
    token = st.builds(str.__add__, st.sampled_from(["", "##"]), st.text(alphabet, max_size=3))
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list(alphabet), length % 12)) for length in range(300)]

    @settings(SEEDED, max_examples=15)
    @given(st.lists(token, min_size=8, max_size=40), st.booleans(), st.sampled_from([2, 5, 200]))
    def paths_agree(tokens, lower_case, limit):
        micro.vocab.clear()
        micro.vocab.update({token: 3 * line for line, token in enumerate([*tokens, "[UNK]", "a"])})
        micro.do_lower_case = lower_case
        micro.wordpiece_tokenizer.max_input_chars_per_word = limit
        assert check(micro, texts) > 0

    paths_agree()


def test_context_matters_for_sigma_and_marks(tmp_path):
    tokens = ["[UNK]", "ο", "##ο", "σ", "##σ", "##ς", "##\U0001d165", "##\U0001d16d"]
    tokenizer = tokenization.FullTokenizer(write_vocab(tmp_path, tokens))
    texts = ["ΟΣ", "Ο", "Σ", "ΟΣ\x01Ο", "ΟΣ\u0301", "ο\U0001d16d\U0001d165", "ΟΣ Ο"]
    expected = [[1, 5], [1], [3], [1, 4, 2], [1, 5], [1, 6, 7], [1, 5, 1]]
    assert tokenizer.encode_batch(texts) == expected


@pytest.mark.parametrize("letter", "aжक𝔞")
def test_the_word_limit_counts_characters(tmp_path, letter):
    tokenizer = tokenization.FullTokenizer(write_vocab(tmp_path, ["[UNK]", letter, f"##{letter}"]))
    assert tokenizer.encode_batch([letter * 200, letter * 201]) == [[1] + [2] * 199, [0]]
    assert check(tokenizer, [f"{letter * 200} {letter * 200}\x01"]) == 1
    check(
        tokenizer, [f"{' ' * gap}{letter * n}.{letter}" for gap in (0, 1, 200) for n in (200, 201)]
    )


@pytest.mark.parametrize("token", ["", " ", "## ", "##", "##.", "a\0"])
def test_odd_tokens(micro, token):
    micro.vocab[token] = 500
    assert check(micro, [" a  the ## a. a\0 ", "\ud800", "a" * 200]) > 0


@pytest.mark.parametrize("token", ["[PAD]", "\ud800", "a" * 999], ids=["none", "surrogate", "long"])
def test_a_vocabulary_that_the_kernel_refuses(micro, token):
    micro.vocab.clear()
    micro.vocab.update({token: 0, "[UNK]": 1})
    assert micro.encode_batch(["a b"]) == [[1, 1]]


def test_unk_is_needed_only_for_an_unknown_word(tmp_path):
    tokenizer = tokenization.FullTokenizer(write_vocab(tmp_path, ["a", "b"]))
    assert tokenizer.encode_batch(["b a"]) == [[1, 0]]
    with pytest.raises(UserError, match=r"vocab.txt lacks \[UNK\]"):
        tokenizer.encode_batch(["c"])


def test_flat_form(micro):
    ids, row_splits = micro.encode_flat(iter(["The baker", "", b"the"]))
    assert (ids.tolist(), row_splits.tolist()) == ([120, 156, 108, 120], [0, 3, 3, 4])
    for texts in ([], [""], ["the \ud800"]):
        ids, row_splits = micro.encode_flat(texts)
        assert (ids.dtype, row_splits.dtype, len(row_splits)) == (
            np.int32,
            np.int64,
            len(texts) + 1,
        )


def test_rows_keep_their_order_in_a_large_batch(micro):
    texts = ["the baker " * 2000, "\ud800 the", "", "café door", "a" * 300, "\u0378"]
    assert micro.encode_batch(texts * 60) == plain_ids(micro, texts) * 60


@pytest.mark.parametrize(
    ("texts", "message"), [("one", "one text"), (b"one", "one text"), (["a", 1.5], "float: 1.5")]
)
def test_what_is_no_list_of_texts_is_refused(micro, texts, message):
    with pytest.raises(UserError, match=message):
        micro.encode_batch(texts)


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.vocab.update(zebra=tokenizer.vocab.pop("the")),
        lambda tokenizer: tokenizer.vocab.update(the=7),
        lambda tokenizer: setattr(tokenizer, "vocab", {**tokenizer.vocab, "the": 7, "zebra": 8}),
        lambda tokenizer: setattr(tokenizer.basic_tokenizer, "do_lower_case", False),
        lambda tokenizer: setattr(tokenizer.basic_tokenizer, "tokenize", str.split),
        lambda tokenizer: setattr(tokenizer.wordpiece_tokenizer, "unk_token", "[MASK]"),
        lambda tokenizer: setattr(tokenizer.wordpiece_tokenizer, "max_input_chars_per_word", 3),
        lambda tokenizer: setattr(tokenizer, "tokenize", lambda text: ["the"]),
    ],
)
def test_changes_to_a_used_tokenizer_are_followed(micro, change):
    texts = ["The baker, the zebra ☃"]
    before = micro.encode_batch(texts)
    change(micro)
    assert micro.encode_batch(texts) == plain_ids(micro, texts) != before


def test_a_used_tokenizer_can_be_pickled(micro):
    assert check(micro, ["The café"]) == 1
    pickled = pickle.dumps(micro)
    assert b"tensorflow" not in pickled
    assert check(pickle.loads(pickled), ["The café"]) == 1


def test_threads_can_share_a_tokenizer(micro):
    texts = [case["text"] for case in CASES]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(micro.encode_batch, [texts] * 8))
    assert results == [[case["ids"]["micro"] for case in CASES]] * 8


def test_encoding_while_a_function_is_traced(micro):
    from bertlib.frameworks import tf

    traced = tf.function(lambda: tf.constant(micro.encode_batch(["The baker"])), autograph=False)
    assert traced().numpy().tolist() == [[120, 156, 108]]


def run_on_much_text(before, after):
    """Encodes enough in a fresh process to start the kernel unprompted. Returns its stderr."""
    program = (
        f"import sys, tokenization\n{before}\n"
        "tokenizer = tokenization.FullTokenizer(sys.argv[1])\n"
        "assert tokenizer.encode_batch(['The'.ljust(1000)] * 7000) == [[120]] * 7000\n"
        f"{after}"
    )
    command = [sys.executable, "-c", program, MICRO / "vocab.txt"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_much_text_starts_the_kernel_quietly():
    pytest.importorskip("tensorflow_text")
    assert run_on_much_text("", "assert 'tensorflow_text' in sys.modules") == ""


def test_without_tensorflow_text():
    hide = "sys.modules['tensorflow_text'] = None"
    assert run_on_much_text(hide, "assert 'tensorflow' not in sys.modules") == ""
