"""--word_splitter: vocabularies of words, and whole words masked in text without spaces."""

import random
import shutil
import sys

import numpy as np
import pytest
from helpers import read_records, refusal, run

import build_vocab
import create_pretraining_data
import run_pretraining
from bertlib.corpus import reading
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.frameworks import tf
from bertlib.tokenizer import splitters
from bertlib.tokenizer.vocabulary import SPECIAL
from tokenization import FullTokenizer

# Sentences with their words apart.
SENTENCES = {
    "mecab": [
        "学生 が 新聞 を 読む 。",
        "友達 は 東京 で パン を 買う 。",
        "ガイド が 銀行 へ 来る 。",
    ],
    "jieba": ["我们 在 图书馆 看见 老师 。", "科学家 喜欢 计算机 。", "老师 去 博物馆 。"],
}


def corpus(folder, splitter):
    rng = random.Random(0)
    documents = ["\n".join(rng.choices(SENTENCES[splitter], k=6)) for _ in range(12)]
    (folder / "corpus.txt").write_text("\n\n".join(documents).replace(" ", ""), "utf-8")
    return folder / "corpus.txt"


def character_vocab(folder, splitter):
    letters = sorted(set("".join(SENTENCES[splitter])) - {" "})
    tokens = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    return folder / "vocab.txt"


def as_batch(records):
    return {key: tf.constant([record[key] for record in records]) for key in records[0]}


def share_masked_whole(batch, tokenizer, splitter):
    """Of the longer words that have a masked character, those that have no other."""
    words = {word for line in SENTENCES[splitter] for word in line.split() if len(word) > 1}
    is_whole = []
    for ids, positions in zip(restored_ids(batch), batch["masked_lm_positions"], strict=True):
        text = "".join(token[-1] for token in tokenizer.convert_ids_to_tokens(ids.numpy()))
        is_masked = np.isin(range(len(text)), positions)
        for word in words:
            places = [at for at in range(len(text)) if text.startswith(word, at)]
            masks = [is_masked[at : at + len(word)] for at in places]
            is_whole += [mask.all() for mask in masks if mask.any()]
    assert len(is_whole) > 30
    return np.mean(is_whole)


@pytest.mark.parametrize("splitter", SENTENCES)
def test_words_are_masked_whole_and_the_ids_stay(tmp_path, capsys, splitter):
    flags = {"input_file": corpus(tmp_path, splitter), "do_lower_case": False, "dupe_factor": 3}
    flags |= {"vocab_file": character_vocab(tmp_path, splitter), "do_whole_word_mask": True}
    flags |= {"max_seq_length": 64, "output_file": tmp_path / "records", "short_seq_prob": 0}
    plain = FullTokenizer(flags["vocab_file"], False)
    run(create_pretraining_data, **flags)
    assert f"Give --word_splitter={splitter}" in capsys.readouterr().err
    before = as_batch(read_records(tmp_path / "records"))
    assert share_masked_whole(before, plain, splitter) < 0.5

    run(create_pretraining_data, **flags, word_splitter=splitter, num_shards=1)
    after = as_batch(read_records(tmp_path / "records-00000-of-00001"))
    assert share_masked_whole(after, plain, splitter) == 1
    assert set(restored_ids(after).numpy().flat) == set(restored_ids(before).numpy().flat)
    assert "--word_splitter was" in refusal(capsys, create_pretraining_data, **flags, num_shards=1)

    plain.word_splitter = splitter
    masker = Masker(plain, len(plain.vocab), 0.15, whole_words=True)
    afresh = masker(before, tf.random.stateless_uniform([*before["input_ids"].shape, 3], [1, 2]))
    assert share_masked_whole(afresh, plain, splitter) == 1


def test_a_model_of_characters_knows_its_words(tmp_path):
    character_vocab(tmp_path, "mecab")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab", '
        '"subword_tokenizer_type": "character"}'
    )
    tokenizer = FullTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer.tokenize("[CLS]学生がパンを[SEP]")
    assert tokenizer.continuations(tokens) == [0, 0, 1, 0, 0, 1, 0, 0]


def test_a_japanese_vocabulary_learns_words_and_keeps_its_splitter(tmp_path, capsys):
    folder = tmp_path / "vocab"
    flags = {"input_file": corpus(tmp_path, "mecab"), "output_dir": folder, "vocab_size": 200}
    for _ in range(2):
        run(build_vocab, **flags, word_splitter="mecab", do_lower_case=True)
    tokenizer = FullTokenizer.from_pretrained(folder)
    assert tokenizer.tokenize("ｶﾞｲﾄﾞが銀行へ来る。") == SENTENCES["mecab"][2].split()
    assert "already holds" in refusal(capsys, build_vocab, **flags)

    later = {"input_file": flags["input_file"], "dupe_factor": 1, "output_file": tmp_path / "a"}
    later["vocab_file"] = folder / "vocab.txt"
    assert "contradicts" in refusal(capsys, create_pretraining_data, **later, word_splitter="jieba")
    run(create_pretraining_data, **later)
    ids = restored_ids(as_batch(read_records(tmp_path / "a"))).numpy()
    assert tokenizer.vocab["新聞"] in ids and tokenizer.vocab["新"] not in ids
    # A bare copy has lost its splitter, which the flag gives back.
    later |= {"vocab_file": shutil.copy(folder / "vocab.txt", tmp_path), "do_lower_case": True}
    run(create_pretraining_data, **later | {"output_file": tmp_path / "b"}, word_splitter="mecab")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("text", "splitter"),
    [
        ("BERTは2018年に発表された。", "mecab"),
        ("BERT于2018年发布。", "jieba"),
        ("Tokyo, or 東京, is the capital of Japan.", None),
        ("서울은 한국의 수도이다.", None),
        ("", None),
    ],
)
def test_the_script_shows_the_splitter(tmp_path, text, splitter):
    (tmp_path / "corpus.txt").write_text(text, "utf-8")
    assert reading.suited_splitter([str(tmp_path / "corpus.txt")], None) == splitter


@pytest.fixture
def training(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"vocab_size": 200, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, '
        '"intermediate_size": 20}'
    )
    flags = {"bert_config_file": tmp_path / "config.json", "output_dir": tmp_path / "out"}
    flags |= {"do_train": True, "do_whole_word_mask": True, "num_train_steps": 2}
    return flags | {"max_seq_length": 24, "train_batch_size": 4}


def test_pretraining_chooses_mecab_for_a_new_vocabulary(tmp_path, training):
    training |= {"input_text": corpus(tmp_path, "mecab"), "do_whole_word_mask": None}
    for _ in range(2):  # the second finds its own vocabulary, and nothing left to train
        run(run_pretraining, **training)
    tokenizer = FullTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.tokenize("学生が新聞を読む。") == SENTENCES["mecab"][0].split()


def test_pretraining_chooses_jieba_for_a_given_vocabulary(tmp_path, training):
    vocab = character_vocab(tmp_path, "jieba")
    run(run_pretraining, **training, input_text=corpus(tmp_path, "jieba"), vocab_file=vocab)
    tokenizer = FullTokenizer.from_pretrained(tmp_path / "out")
    assert type(tokenizer) is FullTokenizer
    assert tokenizer.continuations(tokenizer.tokenize("去博物馆")) == [0, 0, 1, 1]


def test_a_missing_splitter_gets_its_command(tmp_path, training, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jieba", None)
    training["input_text"] = corpus(tmp_path, "jieba")
    assert '".[chinese]"' in refusal(capsys, run_pretraining, **training, word_splitter="jieba")
    assert run_pretraining._suited_splitter(run_pretraining.Settings.of(training)) is None
    assert '".[chinese]"' in capsys.readouterr().err


def test_the_splitter_is_stored_beside_a_vocabulary_in_the_output_folder(
    tmp_path, training, capsys
):
    words = sorted({word for sentence in SENTENCES["mecab"] for word in sentence.split()})
    letters = character_vocab(tmp_path, "mecab").read_text("utf-8").split()
    tokens = dict.fromkeys([*letters, *words])
    training["input_text"] = corpus(tmp_path, "mecab")
    for name, splitter in (("words", "mecab"), ("characters", "none")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vocab.txt").write_text("\n".join(tokens), "utf-8")
        own = {"output_dir": tmp_path / name, "word_splitter": splitter, "do_lower_case": False}
        run(run_pretraining, **training | own)
    assert FullTokenizer.from_pretrained(tmp_path / "words").tokenize("学生が")[0] == "学生"
    later = training | {"output_dir": tmp_path / "characters", "word_splitter": "mecab"}
    assert "would change the ids" in refusal(capsys, run_pretraining, **later)


def test_mecab_gets_no_endless_run_and_loses_nothing():
    text = "ア" * 4500 + "学生が" + "、" * 4500
    words = splitters.load("mecab", "unidic_lite")(text)
    assert "".join(words) == text
    assert {2000, 4000} <= set(np.cumsum(list(map(len, words))))
