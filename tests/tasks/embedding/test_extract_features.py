import gzip
import io
import json
import os
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, refusal, run

import extract_features
import modeling
import tokenization
from bertlib.data import output_files
from bertlib.models import weights

SENTENCES = MICRO / "sentences.txt"
MODEL = {"init_checkpoint": MICRO / "bert_model.ckpt"}


def read_features(path):
    """The tokens and layer numbers of each line, and its values as [tokens, layers, hidden]."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    values = [
        np.array([[layer.pop("values") for layer in token["layers"]] for token in line["features"]])
        for line in lines
    ]
    return lines, values


def extract(path, input_file=SENTENCES, **flags):
    run(extract_features, input_file=input_file, output_file=path, **MODEL | flags)
    return np.load(path) if path.suffix == ".npy" else read_features(path)


@pytest.mark.parametrize("flags", [{"batch_size": 2}, {"jit_compile": True}])
def test_features_equal_the_originals(tmp_path, capsys, flags):
    lines, values = extract(
        tmp_path / "features.jsonl",
        layers="-1,-3",
        max_seq_length=32,
        vocab_file=MICRO / "vocab.txt",
        bert_config_file=MICRO / "bert_config.json",
        **flags,
    )
    expected_lines, expected_values = read_features(EXPECTED / "features.jsonl")
    assert json.dumps(lines) == json.dumps(expected_lines)  # the order of keys too
    for actual, expected in zip(values, expected_values, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert all(value == round(value, 6) for value in actual.ravel().tolist())
    assert "Truncated" not in capsys.readouterr().err


def test_long_lines_are_cut_and_counted(tmp_path, capsys):
    (tmp_path / "in.txt").write_text("a a a a\na a a a a\na a a ||| the the the\n")
    lines, _ = extract(tmp_path / "out.jsonl", tmp_path / "in.txt", max_seq_length=6)
    assert [" ".join(token["token"] for token in line["features"]) for line in lines] == [
        "[CLS] a a a a [SEP]",
        "[CLS] a a a a [SEP]",
        "[CLS] a a [SEP] the [SEP]",
    ]
    assert "Truncated to 6 tokens: 2 of 3 lines, first line 2." in capsys.readouterr().err


def test_lines_are_split_at_the_last_mark_and_blank_ones_count(tmp_path, capsys):
    text = "\r\na ||| a ||| the\r\n the ||| \r\na|||the"
    (tmp_path / "in.txt").write_bytes(text.encode("utf-16"))
    lines, _ = extract(tmp_path / "out.jsonl", tmp_path / "in.txt")
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    assert [[token["token"] for token in line["features"]] for line in lines] == [
        ["[CLS]", "[SEP]"],
        ["[CLS]", *tokenizer.tokenize("a ||| a"), "[SEP]", "the", "[SEP]"],
        ["[CLS]", *tokenizer.tokenize("the |||"), "[SEP]"],
        ["[CLS]", *tokenizer.tokenize("a|||the"), "[SEP]"],
    ]
    assert "as the original does: 1 of 4 lines, first line 4" in capsys.readouterr().err
    # The model has fewer layers than the default names.
    assert [layer["index"] for layer in lines[0]["features"][0]["layers"]] == [-1, -2, -3]


@pytest.mark.parametrize(
    ("pooling", "layers", "pool"),
    [
        ("cls", None, lambda values: values[0, 0]),
        ("cls", "0", lambda values: values[0, 1]),
        ("mean", "-1,-3", lambda values: values.mean(axis=0).ravel()),
        ("max", None, lambda values: values[:, 0].max(axis=0)),
    ],
)
def test_pooling_agrees_with_the_originals_features(tmp_path, pooling, layers, pool):
    matrix = extract(tmp_path / "out.npy", pooling=pooling, layers=layers, max_seq_length=32)
    assert matrix.dtype == np.float32
    expected = list(map(pool, read_features(EXPECTED / "features.jsonl")[1]))
    np.testing.assert_allclose(matrix, expected, atol=1e-5)


def test_the_pooler_and_the_embedding_table(tmp_path):
    table = tmp_path / "table.npy"
    matrix = extract(
        tmp_path / "out.npy", pooling="pooler", max_seq_length=32, embedding_table_file=table
    )
    read = weights.open_weights(str(MODEL["init_checkpoint"])).read
    first = np.array([values[0, 0] for values in read_features(EXPECTED / "features.jsonl")[1]])
    expected = np.tanh(first @ read("bert/pooler/dense/kernel") + read("bert/pooler/dense/bias"))
    np.testing.assert_allclose(matrix, expected, atol=1e-5)
    np.testing.assert_array_equal(np.load(table), read("bert/embeddings/word_embeddings"))
    assert (tmp_path / "table.vocab.txt").read_bytes() == (MICRO / "vocab.txt").read_bytes()


def test_many_lines_keep_their_order_and_are_traced_once(tmp_path, monkeypatch):
    traces, call = [], modeling.EmbeddingLookup.call
    monkeypatch.setattr(
        modeling.EmbeddingLookup, "call", lambda self, ids: traces.append(1) or call(self, ids)
    )
    lengths = np.random.RandomState(0).randint(0, 12, 2500)
    text = "".join("the " * length + "\n" for length in lengths) + "a ||| the\na|||the\n"
    (tmp_path / "in.gz").write_bytes(gzip.compress(text.encode()))
    matrix = extract(tmp_path / "out.npy", tmp_path / "in.gz", pooling="mean")
    np.testing.assert_allclose(matrix[-1], matrix[-2], atol=1e-5)  # a pair, however it is spaced
    matrix = matrix[:-2]
    _, first_of_length = np.unique(lengths, return_index=True)
    np.testing.assert_allclose(matrix, matrix[first_of_length][lengths], atol=1e-5)
    assert len(np.unique(matrix[first_of_length, 0].round(4))) == 12
    assert len(traces) == 1


def test_a_matrix_is_written_without_being_held(tmp_path):
    tracemalloc.start()
    with open(tmp_path / "big.npy", "wb") as file:
        output_files.write_npy(file, (np.full((1000, 25), n) for n in range(100)), 25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000  # the matrix takes 10 MB
    assert np.load(tmp_path / "big.npy")[::1000, 0].tolist() == list(range(100))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe, received = tmp_path / "pipe.npy", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    run(extract_features, input_file=SENTENCES, output_file=pipe, pooling="cls", **MODEL)
    reader.join(60)
    assert np.load(io.BytesIO(received[0])).shape == (3, 24)


def test_an_empty_input_gives_a_matrix_without_rows(tmp_path):
    (tmp_path / "in.txt").touch()
    assert extract(tmp_path / "out.npy", tmp_path / "in.txt", pooling="cls").shape == (0, 24)


def test_a_late_fault_leaves_the_earlier_output_alone(tmp_path, capsys):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_bytes((b"the" + b" " * 100_000 + b"\n") * 12 + b"caf\xe9\n")
    output.write_text("earlier")
    message = refusal(capsys, extract_features, input_file=source, output_file=output, **MODEL)
    assert "line 13" in message and "--encoding" in message
    assert output.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [source, output]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"layers": "3"}, "a model of 3 layers"),
        ({"layers": "last"}, "--layers=last"),
        ({"max_seq_length": 65}, "from 3 to 64"),
        ({"pooling": "sum"}, "cls, mean"),
        ({"pooling": "mean"}, "ends in .npy"),
        ({"output_file": "out.npy"}, "Give --pooling"),
        ({"output_file": "out.npy", "pooling": "pooler", "layers": "0"}, "Leave out --layers"),
        ({"output_file": "in.txt"}, "also an input"),
        ({"input_file": "missing.txt"}, "missing.txt does not exist"),
        ({"init_checkpoint": None}, "Give --init_checkpoint"),
        ({"vocab_file": "long.txt"}, "vocab_size is 198"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SENTENCES, "in.txt")
    (tmp_path / "long.txt").write_bytes((MICRO / "vocab.txt").read_bytes() + b"more\n")
    usual = MODEL | {"input_file": "in.txt", "output_file": "out.jsonl"}
    assert words in refusal(capsys, extract_features, **usual | flags)
    assert sorted(os.listdir()) == ["in.txt", "long.txt"]


def test_a_missing_pooler_and_the_wrong_casing_are_refused(tmp_path, capsys):
    model = modeling.BertModel.from_pretrained(MODEL["init_checkpoint"])
    model.save_pretrained(tmp_path, tokenization.FullTokenizer(MICRO / "vocab.txt"))
    kept = {v.checkpoint_name: v.value for v in model.weights if "pooler" not in v.checkpoint_name}
    weights.write_checkpoint(str(tmp_path / "bert_model.ckpt"), kept)
    flags = {
        "init_checkpoint": tmp_path,
        "input_file": SENTENCES,
        "output_file": tmp_path / "o.npy",
    }
    assert "has no pooler" in refusal(capsys, extract_features, pooling="pooler", **flags)
    message = refusal(capsys, extract_features, pooling="cls", do_lower_case=False, **flags)
    assert "contradicts" in message


@pytest.mark.parametrize("first_line", ["id,text", "text", '{"text": "a"}'])
def test_a_matrix_is_not_made_of_a_header_or_of_json(tmp_path, capsys, first_line):
    (tmp_path / "in.csv").write_text(f"{first_line}\n")
    flags = {"input_file": tmp_path / "in.csv", "output_file": tmp_path / "o.npy", "pooling": "cls"}
    assert "must hold a text on each line" in refusal(capsys, extract_features, **flags, **MODEL)
