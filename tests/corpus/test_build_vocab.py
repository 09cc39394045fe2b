import json
import random
import sys

import numpy as np
import pytest
from helpers import MICRO, read_records, refusal, run

import build_vocab as script
import create_pretraining_data
import modeling
import tokenization
from bertlib.frameworks import tf

CORPUS = (MICRO / "corpus.txt").read_text(encoding="utf-8")
EMBEDDINGS, OUTPUT_BIAS = "bert/embeddings/word_embeddings", "cls/predictions/output_bias"


@pytest.fixture
def flags(tmp_path):
    return {"input_file": MICRO / "corpus.txt", "output_dir": tmp_path / "out"}


def written(folder, text):
    (folder / "text.txt").write_text(text, encoding="utf-8")
    return folder / "text.txt"


def tokens_in(folder):
    return (folder / "vocab.txt").read_text(encoding="utf-8").splitlines()


def tensors_in(path):
    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@pytest.mark.parametrize("size", [80, 100, 125])
def test_the_vocabulary_has_the_size_asked_for_and_spells_the_corpus(flags, size):
    run(script, **flags, vocab_size=size)
    tokens = tokens_in(flags["output_dir"])
    assert tokens[:5] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    assert len(tokens) == len(set(tokens)) == size
    assert {"the", "北"} <= set(tokens) and not {"##北", "##."} & set(tokens)
    pieces = tokenization.FullTokenizer(flags["output_dir"] / "vocab.txt").tokenize(CORPUS)
    assert " ".join(pieces).replace(" ##", "").split() == tokenization.BasicTokenizer().tokenize(
        CORPUS
    )


def test_frequent_words_and_the_endings_of_rare_ones_are_learned(flags, tmp_path, capsys):
    stems, endings = ["paint", "row", "climb", "whisk"], ["ed", "ing", "ers"]
    text = " ".join(stem + ending for stem in stems for ending in ["", "", "", *endings])
    run(script, **flags | {"input_file": written(tmp_path, text)}, min_count=3)
    longer = {token for token in tokens_in(flags["output_dir"])[5:] if len(token.strip("#")) > 1}
    assert longer == {*stems, "##ed", "##ing", "##ers"}
    assert "less than --vocab_size=30522" in capsys.readouterr().err


def test_words_are_those_of_the_exact_tokenizer(flags, tmp_path):
    run(script, **flags | {"input_file": written(tmp_path, "Straße ΟΔΟΣ！\n" * 3)})
    assert {"straße", "οδος", "！"} <= set(tokens_in(flags["output_dir"]))


def test_a_large_alphabet_is_kept_or_its_loss_is_reported(flags, tmp_path, capsys):
    ideographs = [chr(0x4E00 + offset) for offset in range(1500)]
    flags["input_file"] = written(tmp_path, "".join(random.Random(0).sample(ideographs, 1500)))
    run(script, **flags, vocab_size=2000)
    assert tokens_in(flags["output_dir"])[5:] == ideographs
    run(script, **flags | {"output_dir": tmp_path / "small"}, vocab_size=1430)
    assert "5.0% of the text cannot be spelled" in capsys.readouterr().err
    message = refusal(capsys, script, **flags | {"output_dir": tmp_path / "less"}, vocab_size=755)
    assert "50.0% of the text cannot be spelled. Raise --vocab_size" in message


@pytest.mark.parametrize(
    ("text", "flag", "is_lower_cased", "message"),
    [
        ("ねこがねる。とりがとぶ。", None, False, "turns が into か"),
        ("बिल्ली सोती है", None, False, "drops DEVANAGARI"),
        ("Con mèo đang ngủ ở nhà", None, False, "The vocabulary is cased"),
        ("ねこがねる。とりがとぶ。", True, True, "Warning: Lower-casing damages"),
        ("고양이가 잔다", None, True, "lower-cased tokens"),
        (CORPUS, None, True, "lower-cased tokens"),
    ],
    ids=["japanese", "hindi", "vietnamese", "on demand", "korean", "english"],
)
def test_by_default_a_script_that_lower_casing_damages_stays_cased(
    flags, tmp_path, capsys, text, flag, is_lower_cased, message
):
    run(script, **flags | {"input_file": written(tmp_path, text)}, do_lower_case=flag)
    assert message in capsys.readouterr().err
    tokenizer = tokenization.FullTokenizer.from_pretrained(flags["output_dir"])
    assert tokenizer.do_lower_case is is_lower_cased and "[UNK]" not in tokenizer.tokenize(text)


def test_later_commands_keep_a_casing_that_the_tokens_do_not_show(flags, tmp_path, capsys):
    flags["input_file"] = written(tmp_path, "が が が\n\nが が\n")
    run(script, **flags, do_lower_case=False)
    later = {
        "input_file": flags["input_file"],
        "vocab_file": flags["output_dir"] / "vocab.txt",
        "output_file": tmp_path / "records",
    }
    run(create_pretraining_data, **later)
    labels = {record["masked_lm_ids"][0] for record in read_records(tmp_path / "records")}
    assert labels == {tokens_in(flags["output_dir"]).index("が")}
    assert "contradicts" in refusal(capsys, create_pretraining_data, **later, do_lower_case=True)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("tiny", [2, 128, 2, 512]),
        ("mini", [4, 256, 4, 1024]),
        ("small", [4, 512, 8, 2048]),
        ("medium", [8, 512, 8, 2048]),
        ("Base", [12, 768, 12, 3072]),
        ("large", [24, 1024, 16, 4096]),
    ],
)
def test_a_named_size_gets_a_matching_config(flags, name, sizes):
    run(script, **flags, model_size=name, initializer_range=0.05)
    config = modeling.BertConfig.from_json_file(flags["output_dir"] / "bert_config.json")
    keys = ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"]
    assert [getattr(config, key) for key in keys] == sizes and config.initializer_range == 0.05
    assert (config.vocab_size, config.type_vocab_size) == (len(tokens_in(flags["output_dir"])), 2)


def test_a_rerun_is_harmless_and_nothing_is_replaced(flags, capsys):
    flags["model_size"] = "tiny"
    run(script, **flags)
    before = {path: path.read_bytes() for path in flags["output_dir"].iterdir()}
    run(script, **flags)
    assert "another vocabulary" in refusal(capsys, script, **flags, vocab_size=90)
    assert "another config" in refusal(capsys, script, **flags | {"model_size": "mini"})
    assert {path: path.read_bytes() for path in flags["output_dir"].iterdir()} == before


def test_a_model_is_extended_with_the_words_that_save_most_tokens(flags, tmp_path):
    text = "Keelhaul the boat. " * 3 + "Spinnakerboom, jib. " * 2 + "Unrepeatedlongword."
    flags |= {"input_file": written(tmp_path, text), "init_checkpoint": MICRO}
    run(script, **flags, num_new_words=2)
    folder, old_tokens = flags["output_dir"], tokens_in(MICRO)
    words = tokens_in(folder)[len(old_tokens) :]
    assert tokens_in(folder) == old_tokens + words
    assert sorted(words) == ["keelhaul", "spinnakerboom"]

    old, new = tensors_in(MICRO / "bert_model.ckpt"), tensors_in(folder / "bert_model.ckpt")
    old.pop("global_step", None)
    spellings = tokenization.FullTokenizer(MICRO / "vocab.txt").encode_batch(words)
    assert new.keys() == old.keys()
    for name, values in old.items():
        if name in (EMBEDDINGS, OUTPUT_BIAS):
            values = np.concatenate([values, [values[ids].mean(axis=0) for ids in spellings]])
        np.testing.assert_array_equal(new[name], values)

    [ids] = tokenization.FullTokenizer.from_pretrained(folder).encode_batch([words[1].upper()])
    assert ids == [len(old_tokens) + 1]
    assert modeling.BertModel.from_pretrained(folder).config.vocab_size == len(old_tokens) + 2


def test_listed_words_first_take_the_spare_rows_of_a_padded_table(tmp_path, capsys):
    short = tmp_path / "short.txt"
    short.write_text("\n".join(tokens_in(MICRO)[:-5]), encoding="utf-8")
    words = written(tmp_path, "Keelhaul\n\nthe\njib-boom\nkeelhaul\n")
    folder = tmp_path / "out"
    run(script, init_checkpoint=MICRO, vocab_file=short, new_words_file=words, output_dir=folder)
    assert "line 4 becomes 'jib - boom'" in capsys.readouterr().err
    assert tokens_in(folder) == [*tokens_in(MICRO)[:-5], "keelhaul", "jib", "boom"]
    old, new = (tensors_in(path / "bert_model.ckpt")[EMBEDDINGS] for path in (MICRO, folder))
    assert np.flatnonzero((old != new).any(axis=1)).tolist() == [193, 194, 195]
    assert json.loads((folder / "bert_config.json").read_text())["vocab_size"] == 198


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_dir": None}, "Give --output_dir"),
        ({"input_file": None}, "Give --input_file"),
        ({"input_file": MICRO / "nothing"}, "no file matches"),
        ({"output_dir": MICRO / "vocab.txt"}, "is a file"),
        ({"vocab_size": 0}, "--vocab_size"),
        ({"model_size": "huge"}, "tiny|mini"),
        ({"num_new_words": 5}, "needs --init_checkpoint"),
        ({"init_checkpoint": MICRO, "vocab_size": 500}, "cannot go with --init_checkpoint"),
        ({"init_checkpoint": MICRO, "input_file": None}, "Give one of"),
        ({"init_checkpoint": MICRO, "min_count": 1000}, "nothing to add"),
        ({"init_checkpoint": MICRO, "output_dir": MICRO}, "already holds a model"),
    ],
)
def test_bad_flags_are_refused(flags, tmp_path, capsys, change, message):
    assert message in refusal(capsys, script, **flags | change)
    assert not list(tmp_path.iterdir())


def test_an_empty_corpus_is_refused(flags, tmp_path, capsys):
    assert "is empty" in refusal(capsys, script, **flags | {"input_file": written(tmp_path, " \n")})


def test_without_tensorflow_text_the_install_command_is_given(flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorflow_text.tools.wordpiece_vocab", None)
    assert "pip install tensorflow-text" in refusal(capsys, script, **flags)
