"""Other models' tokenizers, against what transformers gave for them."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
from helpers import MICRO, REFERENCE, ROOT

from bertlib.tokenizer.reading import find_vocab_file, read_tokenizer
from bertlib.tokenizer.sequences import Sequences
from tokenization import FullTokenizer

TOKENIZERS = REFERENCE / "tokenizers"
RECORDED = json.loads((TOKENIZERS / "expected.json").read_text())
TEXTS = RECORDED["texts"]
NAMES = ["roberta", "modern", "unigram", "mpnet", "added"]


def load(name):
    return FullTokenizer.from_pretrained(TOKENIZERS / name)


def changed(tmp_path, name, file="tokenizer_config.json", **keys):
    folder = shutil.copytree(TOKENIZERS / name, tmp_path / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_ids_equal_those_of_transformers(name, tmp_path):
    first, expected = load(name), RECORDED[name]
    first.stored.write(tmp_path, first.do_lower_case)
    reopened = FullTokenizer.from_pretrained(tmp_path)
    assert reopened.stored == first.stored
    for tokenizer in (first, reopened, pickle.loads(pickle.dumps(first))):
        assert tokenizer.encode_batch(TEXTS) == expected["ids"]
        words = sum(tokenizer.encode_words(TEXTS[2].split()), [])
        assert [words] == tokenizer.encode_batch([f" {TEXTS[2]}"])
        assert words == expected["words"] or name == "modern"  # whose class never adds the space
        rows = Sequences.from_texts([(text, None) for text in TEXTS], tokenizer, 8)
        assert rows.batch(range(len(TEXTS)))["input_ids"].tolist() == expected["short"]
        for (a, b, length), pair in zip(RECORDED["pairs"], expected["pairs"], strict=True):
            row = Sequences.from_texts([(TEXTS[a], TEXTS[b])], tokenizer, length).batch([0])
            assert [row["input_ids"][0].tolist(), row["segment_ids"][0].tolist()] == pair


@pytest.mark.parametrize("name", NAMES)
def test_offsets_equal_those_of_transformers(name):
    tokenizer = load(name)
    for text, expected in zip(TEXTS, RECORDED[name]["offsets"], strict=True):
        tokens, starts, ends = tokenizer.tokenize_with_offsets(text)
        assert tokens == tokenizer.tokenize(text)
        if text.endswith("\u0301"):  # which transformers leaves out of every token
            assert ends[-1] == len(text)
            continue
        for token, start, end, (first, after) in zip(tokens, starts, ends, expected, strict=True):
            theirs = "" if token == "▁" else text[first:after].strip()
            if name in ("mpnet", "added"):  # WordPiece also takes in the marks that it drops
                end = min(end, after)
            assert text[start:end] == theirs


def test_bpe_decodes_to_its_text_and_its_mask_takes_the_space():
    tokenizer = load("roberta")
    for text, ids in zip(TEXTS[:5], tokenizer.encode_batch(TEXTS), strict=False):
        assert tokenizer.decode(ids) == text
    start, rest = tokenizer.encode_batch(["The baker", " repaired"])
    assert tokenizer.decode(rest, after=start) == " repaired"
    before, after = tokenizer.encode_around_masks(TEXTS[5])
    assert [*before, tokenizer.special_id("mask"), *after] == RECORDED["roberta"]["ids"][5]
    assert tokenizer.tokenize("\ud800") == ["?"]


def test_a_vocab_json_with_merges(tmp_path):
    model = json.loads((TOKENIZERS / "roberta/tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"] | {"<mask>": 380}))
    merges = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (tmp_path / "merges.txt").write_text("\n".join(merges))
    tokenizer = FullTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode_batch(TEXTS) == RECORDED["roberta"]["ids"]
    assert tokenizer.frame([7], [8], 9) == ([0, 7, 2, 2, 8, 2], 6, False, 1)


def test_settings_beside_a_vocab_txt(tmp_path):
    shutil.copy(MICRO / "vocab.txt", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<e>"]}')
    (tmp_path / "added_tokens.json").write_text('{"Bakery": 198, "<e>": 199}')
    tokenizer = FullTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode_batch(["BÄKERY<e>"]) == [[198, 199]]
    assert tokenizer.word_spans("a<e> b") == [(0, 1), (1, 4), (5, 6)]
    assert tokenizer.tokenize("[SEP]") == ["[SEP]"]


def test_distilbert_has_no_segments_and_cuts_pairs_as_transformers_does(tmp_path):
    shutil.copy(MICRO / "vocab.txt", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "distilbert"}')
    tokenizer = FullTokenizer.from_pretrained(tmp_path)
    pairs = [("the " * a, "a " * b) for a, b in [(9, 9), (9, 8), (8, 9), (1, 9), (9, 0)]]
    rows = Sequences.from_texts(pairs, tokenizer, 8).batch(range(5))
    assert (rows["input_ids"] == tokenizer.vocab["the"]).sum(axis=1).tolist() == [2, 3, 2, 1, 6]
    assert not rows["segment_ids"].any()
    packed = tokenizer.graph_tokenizer().pack(*map(list, zip(*pairs, strict=True)), 8)
    assert all((packed[name].numpy() == rows[name]).all() for name in rows)


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "PhobertTokenizer"}, "PhobertTokenizer"),
        ("tokenizer_config.json", {"truncation_side": "middle"}, "truncation_side"),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}, "unknown form"),
        ("tokenizer.json", {"added_tokens": [{"id": 10**10, "content": "<x>"}]}, "an id from 0"),
        ("tokenizer.json", {"added_tokens": [{"id": 9, "content": "<x>"}]}, "with the id of"),
        ("tokenizer.json", {"post_processor": None}, "post_processor"),
        ("tokenizer.json", {"normalizer": {"type": "Odd"}}, "no valid tokenizer"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, file, keys, message):
    with pytest.raises(ValueError, match=message):
        FullTokenizer.from_pretrained(changed(tmp_path, "roberta", file, **keys))


def test_other_refusals(tmp_path):
    with pytest.raises(ValueError, match="Leave the flag out"):
        FullTokenizer.from_pretrained(TOKENIZERS / "roberta", do_lower_case=True)
    with pytest.raises(ValueError, match="not WordPiece"):
        FullTokenizer(TOKENIZERS / "roberta/tokenizer.json")
    (tmp_path / "sentencepiece.bpe.model").touch()
    with pytest.raises(ValueError, match="SentencePiece"):
        read_tokenizer(find_vocab_file(str(tmp_path)))


def test_tokenizing_leaves_tensorflow_alone():
    program = (
        "import sys, tokenization\n"
        "tokenization.FullTokenizer.from_pretrained(sys.argv[1]).tokenize_with_offsets('a b')\n"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, TOKENIZERS / "unigram"], cwd=ROOT, check=True)
