"""The plain tokenizer and the vocabulary, against the original's outputs and its rules."""

import gzip
import json
import subprocess
import sys

import pytest
from helpers import MICRO, REFERENCE, ROOT, hub_file

import tokenization
from bertlib.errors import UserError
from bertlib.tokenizer import vocabulary

CASES = [json.loads(line) for line in (REFERENCE / "tokenization.jsonl").read_bytes().splitlines()]
IS_LOWER_CASED = {"micro": True, "uncased": True, "cased": False, "multilingual_cased": False}


def vocab_path(name):
    if name == "micro":
        return MICRO / "vocab.txt"
    return hub_file(f"google-bert/bert-base-{name.replace('_', '-')}", "vocab.txt")


def write_vocab(folder, tokens):
    path = folder / "vocab.txt"
    path.write_bytes("".join(f"{token}\n" for token in tokens).encode())
    return path


@pytest.mark.parametrize(("lower_case", "key"), [(True, "basic_lower"), (False, "basic_cased")])
def test_words_equal_the_original(lower_case, key):
    tokenizer = tokenization.BasicTokenizer(lower_case)
    for case in CASES:
        assert tokenizer.tokenize(case["text"]) == case[key]


@pytest.mark.parametrize("name", IS_LOWER_CASED)
def test_ids_equal_the_original(name):
    tokenizer = tokenization.FullTokenizer(vocab_path(name), IS_LOWER_CASED[name])
    for case in CASES:
        tokens = tokenizer.tokenize(case["text"])
        assert tokenizer.convert_tokens_to_ids(tokens) == case["ids"][name]
        assert tokenizer.convert_ids_to_tokens(case["ids"][name]) == tokens


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ΟΣ ΟΣΟ Σ ΟΣ\x01Ο ΟΣ.Ο ΟΣ\u2028Ο", ["ος", "οσο", "σ", "οσο", "οσ", ".", "ο", "ος", "ο"]),
        ("x\U0001d16d\U0001d165", ["x\U0001d165\U0001d16d"]),
        ("a\u2260b\u1fefc", ["a", "=", "b", "`", "c"]),
        ("a\x0b\x1c\x85\ufffd\0b", ["ab"]),
        ("a\ud800\ue000\u0378b", ["a\ud800\ue000\u0378b"]),
        ("Straße \u0301 İ", ["straße", "i"]),
        (b"Caf\xc3\xa9 t\xffea", ["cafe", "tea"]),
    ],
)
def test_corners_of_unicode(text, words):
    assert tokenization.BasicTokenizer().tokenize(text) == words


def test_wordpiece_takes_the_longest_match_and_never_goes_back():
    vocab = dict.fromkeys(["a", "ab", "##bc", "##d", "##a"], 0)
    pieces = tokenization.WordpieceTokenizer(vocab, "?", max_input_chars_per_word=4)
    assert pieces.tokenize(" abd abc\t##d ") == ["ab", "##d", "?", "##d"]
    assert pieces.tokenize("aaaa aaaaa") == ["a", "##a", "##a", "##a", "?"]


def test_small_public_functions():
    assert tokenization.whitespace_tokenize(" a\u2028b  c\n") == ["a", "b", "c"]
    assert tokenization.printable_text("é".encode()) == tokenization.convert_to_unicode("é") == "é"
    assert tokenization.convert_tokens_to_ids({"a": 3}, ["a", "a"]) == [3, 3]
    assert tokenization.convert_ids_to_tokens({3: "a"}, [3]) == ["a"]
    with pytest.raises(KeyError):
        tokenization.convert_by_vocab({"a": 3}, ["b"])
    with pytest.raises(ValueError, match="NoneType"):
        tokenization.convert_to_unicode(None)
    sample = "a \t\r\xa0\u2028\x05\u200b$¿€"
    assert "".join(filter(tokenization._is_whitespace, sample)) == " \t\r\xa0"
    assert "".join(filter(tokenization._is_control, sample)) == "\x05\u200b"
    assert "".join(filter(tokenization._is_punctuation, sample)) == "$¿"


def test_an_id_is_a_line_number(tmp_path):
    path = write_vocab(tmp_path, ["a", " b\t", "\u2028", "c\x85d", "a", "e\rf"])
    tokenizer = tokenization.FullTokenizer(path)
    assert list(tokenizer.vocab.items()) == [
        ("a", 4),
        ("b", 1),
        ("", 2),
        ("c\x85d", 3),
        ("e\rf", 5),
    ]
    assert tokenizer.inv_vocab == {1: "b", 2: "", 3: "c\x85d", 4: "a", 5: "e\rf"}
    assert (tokenizer.vocab_file, tokenizer.do_lower_case) == (str(path), True)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfa\r\nb",
        b"a\rb\r",
        "a\nb\n".encode("utf-16"),
        gzip.compress(b"a\nb\n", mtime=0),
    ],
    ids=["bom", "cr", "utf-16", "gzip"],
)
def test_vocabulary_encodings(tmp_path, content):
    (tmp_path / "vocab.txt").write_bytes(content)
    assert tokenization.load_vocab(tmp_path / "vocab.txt") == {"a": 0, "b": 1}


def test_bad_vocabularies_are_named(tmp_path):
    with pytest.raises(UserError, match="vocab.txt does not exist"):
        tokenization.FullTokenizer(tmp_path / "vocab.txt")
    with pytest.raises(UserError, match="vocab.txt is empty"):
        tokenization.FullTokenizer(write_vocab(tmp_path, []))
    with pytest.raises(UserError, match=r"v.txt lacks \[CLS\], \[MASK\]\."):
        vocabulary.require_tokens({"[SEP]": 0}, ["[CLS]", "[SEP]", "[MASK]"], "v.txt")


@pytest.mark.parametrize(("name", "expected"), [*IS_LOWER_CASED.items(), ("chinese", True)])
def test_casing_is_inferred_from_a_vocabulary(name, expected):
    assert vocabulary.looks_lower_cased(vocabulary.read_tokens(vocab_path(name))) is expected


def test_casing_ignores_special_tokens_and_scripts_without_case():
    assert vocabulary.looks_lower_cased(["[CLS]", "<S>", "a", "##b"])
    assert not vocabulary.looks_lower_cased(["a", "A", *map(chr, range(0x4E00, 0x6000))])


@pytest.mark.parametrize("word", ["ねこが", "बिल्ली", "고양이"])
def test_in_a_script_without_capitals_its_marks_show_the_casing(word):
    assert not vocabulary.looks_lower_cased(["[UNK]", "a", word])
    assert vocabulary.looks_lower_cased(
        ["[UNK]", "a", *tokenization.BasicTokenizer().tokenize(word)]
    )


@pytest.mark.parametrize(
    ("family", "lower_cased"),
    {
        "uncased": True,
        "multilingual": True,
        "chinese": True,
        "cased": False,
        "multi_cased": False,
        "wwm_uncased": True,
        "wwm_cased": False,
    }.items(),
)
def test_a_flag_that_contradicts_a_release_is_refused(family, lower_cased):
    checkpoint = f"gs://models/{family}_L-12_H-768_A-12/bert_model.ckpt"
    tokenization.validate_case_matches_checkpoint(lower_cased, checkpoint)
    with pytest.raises(ValueError, match=f"Use --do_lower_case={lower_cased}"):
        tokenization.validate_case_matches_checkpoint(not lower_cased, checkpoint)


@pytest.mark.parametrize(
    "checkpoint",
    [None, "", "my_cased_L-2_H-8_A-2/bert_model.ckpt", "cased_L-2_H-8_A-2/model.ckpt-9"],
)
def test_other_checkpoints_take_either_casing(checkpoint):
    tokenization.validate_case_matches_checkpoint(True, checkpoint)
    tokenization.validate_case_matches_checkpoint(False, checkpoint)


def test_modest_work_does_not_import_tensorflow():
    program = (
        "import sys, tokenization\n"
        "tokenizer = tokenization.FullTokenizer(sys.argv[1])\n"
        "assert tokenizer.encode_batch(['The baker'] * 5000) == [[120, 156, 108]] * 5000\n"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, MICRO / "vocab.txt"], cwd=ROOT, check=True)
