"""Japanese tokenizers, WordPiece's options and SentencePiece, against transformers' own ids."""

import concurrent.futures
import json
import pickle
import random
import shutil
import sys
import tarfile
import unicodedata

import numpy as np
import pytest
from helpers import ROOT, run, unpack_into

import export_model
import modeling
import run_pretraining
from bertlib.errors import UserError
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tokenizer import splitters
from run_squad import SquadExample
from tokenization import FullTokenizer

ARCHIVE = ROOT / "tests" / "tokenizer" / "recorded.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("./expected.json"))
TEXTS = EXPECTED["texts"]
RECORDED = EXPECTED["tokenizers"]
AWKWARD = [*"ｶﾞﾟ㈱Ａaé\u0301\u3099か本İΣ´ㄱㅏ❤\ufe0f\u200d\0\x01\ud800 \n\u3000.", "[SEP]", "C++"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    unpack_into(root, ARCHIVE)
    return root


def spelled(folder, text):
    tokens, starts, ends = FullTokenizer.from_pretrained(folder).tokenize_with_offsets(text)
    return [(token, text[a:b]) for token, a, b in zip(tokens, starts, ends, strict=True)]


def with_settings(folder, copy, **keys):
    path = shutil.copytree(folder, copy / "copy") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return path.parent


@pytest.mark.parametrize("name", RECORDED)
def test_ids_equal_those_of_transformers(folders, name, tmp_path):
    first = FullTokenizer.from_pretrained(folders / name)
    first.stored.write(tmp_path)
    reopened = FullTokenizer.from_pretrained(tmp_path, first.do_lower_case)
    assert reopened.stored == first.stored
    for tokenizer in (first, reopened, pickle.loads(pickle.dumps(first))):
        ids = tokenizer.encode_batch(TEXTS)
        assert ids == RECORDED[name]["ids"]
        assert tokenizer.special_id("mask") == RECORDED[name]["mask"]
        for (a, b, length), pair in zip(EXPECTED["pairs"], RECORDED[name]["pairs"], strict=True):
            row = tokenizer.frame(ids[a], ids[b], length)
            assert [row.ids, row.first_length] == [pair[0], pair[1].count(0)]


@pytest.mark.parametrize("name", ["never_split", "no_basic"])
def test_older_folders_name_berts_class_for_these_options(folders, name, tmp_path):
    folder = with_settings(folders / name, tmp_path, tokenizer_class="BertTokenizer")
    tokenizer = FullTokenizer.from_pretrained(folder)
    assert tokenizer.encode_batch(TEXTS) == RECORDED[name]["ids"]
    assert tokenizer.stored.settings()["tokenizer_class"] == "BertTokenizerLegacy"


def test_a_modernbert_gets_a_tokenizer_json_or_a_hint(folders, tmp_path, capsys):
    FullTokenizer.from_pretrained(folders / "mecab").stored.complete_for_modernbert(tmp_path, False)
    assert "Call BertJapaneseTokenizer.from_pretrained" in capsys.readouterr().err
    own = FullTokenizer.from_pretrained(folders / "accents_kept").stored
    own.write(tmp_path, True)
    own.complete_for_modernbert(tmp_path, True)
    assert FullTokenizer.from_pretrained(tmp_path).stored == own
    written, theirs = (
        json.loads((folder / "tokenizer.json").read_text("utf-8"))
        for folder in (tmp_path, folders / "accents_kept")
    )
    assert all(written[key] == theirs[key] for key in ("added_tokens", "normalizer", "decoder"))


def test_offsets_point_into_the_text_as_it_was_given(folders):
    assert spelled(folders / "mecab", "ｶﾞｲﾄﾞﾌﾞｯｸ　の㈱か\u3099っこう😀本") == [
        ("ガイド", "ｶﾞｲﾄﾞ"), ("##ブック", "ﾌﾞｯｸ"), ("の", "の"), ("(", "㈱"), ("株", "㈱"),
        (")", "㈱"), ("がっこう", "か\u3099っこう"), ("[UNK]", "😀"), ("本", "本"),
    ]  # fmt: skip
    assert spelled(folders / "accents_stripped", "e\u0301 \x01É") == [("e", "e\u0301"), ("E", "É")]
    pieces = [pair for pair in spelled(folders / "albert", "``É'' \"") if pair[0] != "▁"]
    assert [text for _, text in pieces] == ["``", "É", "''", '"']
    unknown = [text for token, text in spelled(folders / "deberta", "☃ ☃☃ x") if token == "[UNK]"]
    assert unknown == ["☃", "☃☃"]


def letters(text):
    apart = unicodedata.normalize("NFKD", text.removeprefix("##")).casefold()
    return "".join(char for char in apart if unicodedata.category(char)[0] in "LNPS")


@pytest.mark.parametrize("name", ["ipadic", "characters", "basic", "never_split", "accents_kept"])
def test_each_token_lies_where_its_letters_are(folders, name):
    tokenizer = FullTokenizer.from_pretrained(folders / name)
    rng = random.Random(0)
    for text in [*TEXTS, *("".join(rng.choices(AWKWARD, k=12)) for _ in range(200))]:
        tokens, starts, ends = tokenizer.tokenize_with_offsets(text)
        assert tokens == tokenizer.tokenize(text)
        assert starts == sorted(starts) and ends == sorted(ends)
        for token, start, end in zip(tokens, starts, ends, strict=True):
            assert token == "[UNK]" or letters(token) in letters(text[start:end]), ascii(text)
        words = [text[start:end] for start, end in tokenizer.word_spans(text)]
        assert all(words) and "".join(map(letters, words)) == letters(text), ascii(text)


def test_words_and_answers_are_found_in_japanese(folders):
    tokenizer = FullTokenizer.from_pretrained(folders / "mecab")
    text = "㈱山田のｶﾞｲﾄﾞﾌﾞｯｸを読んだ"
    words = [text[start:end] for start, end in tokenizer.word_spans(text)]
    assert words == ["㈱", "山田", "の", "ｶﾞｲﾄﾞﾌﾞｯｸ", "を", "読ん", "だ"]
    example = SquadExample("1", "本は", [text], "ｶﾞｲﾄﾞﾌﾞｯｸ", 0, 0)
    questions = QuestionWindows([example], tokenizer, 64, 8, 16, is_training=True)
    row = {key: values[0] for key, values in questions.batch(np.array([0])).items()}
    answer = row["input_ids"][row["start_positions"] : row["end_positions"] + 1]
    assert tokenizer.decode(answer) == "ガイドブック"


def test_mecab_takes_long_texts_and_several_threads(folders):
    tokenizer = FullTokenizer.from_pretrained(folders / "mecab")
    assert tokenizer.tokenize("本を読んだ。" * 6000) == tokenizer.tokenize("本を読んだ。") * 6000
    assert tokenizer.tokenize("本\0本") == ["本", "本"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode_batch, [TEXTS] * 8)) == [RECORDED["mecab"]["ids"]] * 8


def test_what_is_missing_comes_with_its_command(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("unidic.DICDIR", str(tmp_path / "absent"))
    folder = with_settings(folders / "mecab", tmp_path, mecab_kwargs={"mecab_dic": "unidic"})
    with pytest.raises(UserError, match="python -m unidic download"):
        FullTokenizer.from_pretrained(folder)
    monkeypatch.setitem(sys.modules, "fugashi", None)
    monkeypatch.setattr(splitters, "load", splitters.load.__wrapped__)
    with pytest.raises(UserError, match=r'fugashi.*pip install "\.\[japanese\]"'):
        FullTokenizer.from_pretrained(folders / "mecab")


def test_a_sentencepiece_model_that_cannot_be_followed(folders, tmp_path):
    folder = with_settings(folders / "albert", tmp_path, tokenizer_class="XLNetTokenizer")
    with pytest.raises(UserError, match="not supported.*XLNetTokenizer"):
        FullTokenizer.from_pretrained(folder)
    folder = with_settings(folders / "deberta", tmp_path / "other", split_by_punct=True)
    with pytest.raises(UserError, match="not supported.*split_by_punct"):
        FullTokenizer.from_pretrained(folder)
    path = shutil.copytree(folders / "deberta", tmp_path / "cut") / "spm.model"
    for content in (path.read_bytes()[:900], b"", b"version https://git-lfs"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="spm.model is no whole SentencePiece model"):
            FullTokenizer.from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("characters", "huggingface"), ("accents_stripped", "saved_model"), ("deberta", "checkpoint")],
)
def test_folders_and_exports_carry_the_tokenizer(folders, tmp_path, capsys, name, format_name):
    tokenizer = FullTokenizer.from_pretrained(folders / name)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = modeling.BertConfig(len(tokenizer.vocab), **sizes, intermediate_size=20)
    model, out = tmp_path / "model", tmp_path / "out"
    run_pretraining.BertPretrainer(config).save_pretrained(model, tokenizer)
    run(export_model, init_checkpoint=model, format=format_name, head="encoder", output_dir=out)
    assert FullTokenizer.from_pretrained(out).encode_batch(TEXTS) == RECORDED[name]["ids"]
    assert ("takes ids alone" in capsys.readouterr().err) == (format_name == "saved_model")
