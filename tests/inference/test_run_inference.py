import gzip
import io
import json
import os
import shutil
import sys
import types

import numpy as np
import pytest
from helpers import MICRO, refusal, run

import create_pretraining_data
import extract_features
import run_inference
from bertlib.data import text_files
from bertlib.errors import UserError

MODEL = {"init_checkpoint": MICRO / "bert_model.ckpt"}
CONTEXT = "Zoë repaired the boat near the river."


@pytest.fixture(scope="module")
def loaded():
    return run_inference.Predictor(MODEL["init_checkpoint"])


@pytest.fixture
def micro(loaded, monkeypatch):
    """Spares each command the loading and tracing."""
    monkeypatch.setattr(run_inference, "Predictor", lambda *_, **__: loaded)
    return loaded


def parsed(output):
    return [json.loads(line) for line in output.splitlines()]


def send(monkeypatch, blocks):
    """Standard input, where each read gives one of these blocks."""
    blocks = iter(blocks)

    def read(_):
        return next(blocks, b"")

    stream = types.SimpleNamespace(read1=read, read=read)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=stream, isatty=lambda: False))


def test_texts_on_the_command_line(micro, capsys):
    run(run_inference, "--text=a ||| the", "--text=", "--text=a|||the", **MODEL)
    assert parsed(capsys.readouterr().out) == micro.classify([("a", "the"), "", ("a", "the")])


def test_an_output_folder_of_the_original_with_its_config_and_vocabulary(capsys):
    flags = {"init_checkpoint": MICRO / "finetuned", "task": "tag", "text": "a"}
    assert "Give --bert_config_file" in refusal(capsys, run_inference, **flags)
    flags |= {"vocab_file": MICRO / "vocab.txt", "bert_config_file": MICRO / "bert_config.json"}
    assert "It can serve: classify, embed" in refusal(capsys, run_inference, **flags)


def test_a_file_gives_a_line_for_each_line(micro, tmp_path, capsys):
    lines = [" a [MASK]", "", "the <mask>", "a " * 70 + "[MASK]", ""]
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines) + "\n", encoding="utf-16")
    run(run_inference, input_file=source, output_file=output, top_k=2, **MODEL)
    assert parsed(output.read_bytes()) == micro.fill_mask(lines, top_k=2)
    warnings = capsys.readouterr().err
    assert "Truncated: 1 of 5 lines, first line 4" in warnings
    assert "No [MASK] to fill: 1 of 5 lines, first line 3" in warnings


def test_each_line_is_answered_before_the_next_is_read(micro, monkeypatch):
    sent = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", types.SimpleNamespace(buffer=io.BufferedWriter(sent)))
    answered = []

    def blocks():
        for block in (b"a\n", b"\nZo\xc3", b"\xab\r\n", b"the"):
            yield block
            answered.append(sent.getvalue().count(b"\n"))

    send(monkeypatch, blocks())
    run(run_inference, task="embed", **MODEL)
    assert answered == [1, 2, 3, 3]
    assert parsed(sent.getvalue()) == [micro.embed(text)[0] for text in ("a", "", "Zoë", "the")]


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        ("Zoë\r\n\r\nb".encode("utf-8-sig"), "cp1252"),
        ("Zoë\r\n\r\nb\r\n".encode("utf-16"), None),
        ("Zoë\r\rb\r".encode(), None),
        ("Zoë\n\nb\n".encode("cp1252"), "cp1252"),
        (gzip.compress("Zoë\n\nb\n".encode(), mtime=0), None),
    ],
)
def test_standard_input_in_the_forms_that_files_have(monkeypatch, data, encoding):
    send(monkeypatch, [data])
    assert sum(text_files.read("-", encoding), []) == ["Zoë", "", "b"]


def test_undecodable_standard_input_is_named(monkeypatch):
    for data in (b"a\nZo\xeb\n", gzip.compress(b"a\nZo\xeb\n")):
        send(monkeypatch, [data])
        with pytest.raises(UserError, match="^standard input, line 2.*--encoding"):
            list(text_files.read("-", None))


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", f"who? ||| {CONTEXT}\n\n", {}),
        ("in.csv", f"who?|||{CONTEXT}\n\n", {}),
        ("in.txt", "who?\n\n", {"context": CONTEXT}),
        ("in.txt", "who?\n\n", {"context_file": "context.txt"}),
        ("in.jsonl", json.dumps({"id": 1, "question": "who?", "context": CONTEXT}) + "\n\n", {}),
        ("in.txt", json.dumps(["who?", CONTEXT]) + "\n\n", {"input_format": "jsonl"}),
    ],
)
def test_the_ways_to_ask_a_question(micro, tmp_path, monkeypatch, capsys, name, content, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(content, encoding="utf-8")
    (tmp_path / "context.txt").write_text(CONTEXT, encoding="utf-8")
    run(run_inference, task="answer", input_file=name, **MODEL, **flags)
    assert parsed(capsys.readouterr().out) == micro.answer(["who?", ""], CONTEXT)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"task": "tag"}, "no head for tag"),
        ({"task": "answer"}, "in.txt, line 2: the question has no context"),
        ({"task": "embed", "top_k": 2}, "--top_k belongs to fill_mask"),
        ({"input_format": "jsonl"}, "in.txt, line 1: this is not valid JSON"),
        ({"input_file": "in.jsonl"}, "in.jsonl, line 2: no text is found"),
        ({"input_file": "in.json"}, "give --input_format=jsonl"),
        ({"input_file": "missing.txt"}, "missing.txt does not exist"),
        ({"text": "a"}, "not both"),
        ({"output_file": "out.npy"}, "holds embeddings, but the task is classify"),
        ({"output_file": "in.txt"}, "also an input"),
    ],
)
def test_a_refusal_leaves_the_earlier_output(micro, tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    contents = {"in.txt": "a ||| a\na\n", "in.jsonl": '"a"\n{"body": "a"}\n', "out": "earlier"}
    contents["in.json"] = '["a", "the"]'
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    usual = MODEL | {"input_file": "in.txt", "output_file": "out"}
    assert words in refusal(capsys, run_inference, **usual | flags)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize("in_one_block", [True, False])
def test_bad_lines_of_standard_input_are_answered_in_step(micro, monkeypatch, capsys, in_one_block):
    def embed(pairs):
        if ("refused", "") in pairs:
            raise UserError("The model will not.")
        return micro.predict("embed", pairs)

    monkeypatch.setattr(micro, "embed", embed)
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", 100)
    monkeypatch.setattr(text_files, "_CHARACTERS_AT_ONCE", 30)
    bad = {
        b'"caf\xe9"': "not valid UTF-8",
        b'{"text": ': "not valid JSON",
        b'{"body": "a"}': "no text is found",
        b'"' + b"a" * 500 + b'"': "longer than the limit",
        b'"refused"': "The model will not.",
    }
    lines = [line + b"\n" for fault in bad for line in (fault, b'"the \\ud800"')]
    send(monkeypatch, [b"".join(lines)] if in_one_block else lines)
    with pytest.raises(SystemExit, match="1"):
        run(run_inference, task="embed", input_format="jsonl", **MODEL)
    output, messages = capsys.readouterr()
    results, (good,) = parsed(output), embed([("the \ud800", "")])
    assert "Not answered: 5 of 10 lines, first line 1" in messages and len(results) == 10
    for index, words in enumerate(bad.values()):
        assert results[2 * index]["error"].startswith(f"standard input, line {2 * index + 1}: ")
        assert words in results[2 * index]["error"]
        assert results[2 * index + 1]["embedding"] == pytest.approx(good["embedding"], abs=1e-5)


def test_a_bad_flag_ends_the_serving(micro, monkeypatch, capsys):
    send(monkeypatch, [b"a\n", b"the\n"])
    monkeypatch.setattr(micro, "embed", lambda texts: micro.predict("embed", texts, "median"))
    assert "Unknown pooling" in refusal(capsys, run_inference, task="embed", **MODEL)


@pytest.mark.parametrize("texts", [["a", "", "the"], []])
def test_embeddings_as_a_matrix(micro, tmp_path, monkeypatch, texts):
    send(monkeypatch, [f"{text}\n".encode() for text in texts])
    run(run_inference, task="embed", output_file=tmp_path / "out.npy", **MODEL)
    matrix = np.load(tmp_path / "out.npy")
    assert (matrix.dtype, matrix.shape) == (np.float32, (len(texts), micro.config.hidden_size))
    assert matrix.tolist() == [micro.embed(text)[0]["embedding"] for text in texts]


@pytest.mark.parametrize("script", [run_inference, extract_features, create_pretraining_data])
def test_no_output_replaces_an_input_or_a_file_of_the_model(tmp_path, monkeypatch, capsys, script):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MICRO.parents[1] / "releases/v1/mrpc", "model")
    os.mkdir("model/1_Pooling")
    for name in ("in.txt", "elsewhere", "model/1_Pooling/config.json"):
        (tmp_path / name).write_text("{}")
    os.link("in.txt", "hard")
    os.symlink("model/checkpoint", "soft")
    os.symlink("../elsewhere", "model/results")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    flags = {"init_checkpoint": "model", "input_file": "in.txt"}
    if script is run_inference:
        predictor = run_inference.Predictor("model")
        monkeypatch.setattr(run_inference, "Predictor", lambda *_, **__: predictor)
    for path in before:
        assert "would be overwritten" in refusal(capsys, script, output_file=path, **flags), path
    assert {path: path.read_bytes() for path in before} == before


QUERY, PASSAGE = "who repaired the boat", "The baker repaired the boat near the river."


def results_for(tmp_path, capsys, name, content, **flags):
    (tmp_path / name).write_text(content, encoding="utf-8")
    capsys.readouterr()
    run(run_inference, input_file=tmp_path / name, **MODEL, **flags)
    return parsed(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (["query", "text"], {}),
        (["question", "passage"], {}),
        (["Query", "Document"], {}),
        (["sentence1", "sentence2"], {}),
        (["left", "right"], {"text_columns": "left,right"}),
    ],
)
def test_both_texts_of_a_json_pair_are_read(micro, tmp_path, capsys, keys, flags):
    row = {"id": "7", keys[1]: PASSAGE, keys[0]: QUERY, "query_id": "a", "label_text": "good"}
    results = results_for(tmp_path, capsys, "in.jsonl", json.dumps(row), **flags)
    assert results == micro.classify([(QUERY, PASSAGE)])


@pytest.mark.parametrize(
    ("key", "value"),
    [("q", "boat"), ("search_query", "boat"), ("passages", ["a"]), ("text 2", "a")],
)
def test_half_of_a_pair_is_not_classified(micro, tmp_path, capsys, key, value):
    content = json.dumps({"text": QUERY, key: value})
    results = results_for(tmp_path, capsys, "in.jsonl", content, text_columns="text")
    assert results == micro.classify(QUERY)
    message = refusal(capsys, run_inference, input_file=tmp_path / "in.jsonl", **MODEL)
    assert f"line 1: '{key}' holds a text too" in message and "--text_columns" in message


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"title": "A boat"}, True),
        ({"other": PASSAGE}, True),
        ({"other": "図書館は駅の近くにあります"}, True),
        ({"_id": "a", "title": "", "source": PASSAGE, "url": "a/b", "question_id": "c"}, False),
        ({"query": 7, "label_text": "good", "passages": [1, 2]}, False),
    ],
)
def test_a_text_is_read_beside_other_keys(micro, tmp_path, capsys, more, named):
    (tmp_path / "in.jsonl").write_text((json.dumps({"text": QUERY} | more) + "\n") * 2)
    run(run_inference, input_file=tmp_path / "in.jsonl", **MODEL)
    output, messages = capsys.readouterr()
    assert parsed(output) == micro.classify([QUERY, QUERY])
    assert messages.count("Warning") == messages.count(f"'{[*more][0]}' is not read") == named


@pytest.mark.parametrize(
    "line",
    [
        "Hello, text",
        "text, and more",
        "[1] A boat",
        '["Yes," she said, "a boat"]',
        '{"a"} is a set',
    ],
)
def test_prose_may_begin_as_a_table_or_json_does(micro, tmp_path, capsys, line):
    assert results_for(tmp_path, capsys, "in.txt", f"{line}\na\n") == micro.classify([line, "a"])


def test_a_text_on_the_command_line_is_never_taken_for_json(micro, capsys):
    run(run_inference, text='{"a": 1}', **MODEL)
    assert parsed(capsys.readouterr().out) == micro.classify('{"a": 1}')


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.csv", 'id,text,source\n1,"a, the",news of the day at noon\n2,boat,post\n', {}),
        ("in.csv", "\ufeffText;Label\r\na, the;x\r\nboat;y\r\n", {}),
        ("in.csv", 'text\n"a, the"\nboat\n', {}),
        ("in.tsv", "a, the\nboat\n", {}),
        ("in.csv", "a, the\nboat\n", {"delimiter": "none"}),
        ("in.tsv", "1\ta, the\n2\tboat\n", {"text_columns": "1"}),
        ("in.csv", "a, the\nboat\n", {"input_format": "text"}),
        ("in.txt", "id\ttext\n1\ta, the\n2\tboat\n", {"input_format": "table"}),
        ("in.txt", '{"text": "a, the", "date": "on the first day of May"}\n{"text": "boat"}\n', {}),
        ("in.json", '[{"text": "a, the"}, {"text": "boat"}]', {"input_format": "table"}),
    ],
)
def test_a_table_gives_a_result_for_each_row(micro, tmp_path, capsys, name, content, flags):
    results = results_for(tmp_path, capsys, name, content, **flags)
    assert results == micro.classify(["a, the", "boat"])


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("the old man\n\na boat\n", ["the old man", "", "a boat"]),
        (
            "well, the man\nyes, a boat, too\nriver\n",
            ["well, the man", "yes, a boat, too", "river"],
        ),
        ('"well, the man"\na boat\n', ["well, the man", "a boat"]),
        ("", []),
    ],
)
def test_a_csv_file_of_bare_texts_loses_none(micro, tmp_path, capsys, content, texts):
    assert results_for(tmp_path, capsys, "in.csv", content) == micro.classify(texts)


def test_pairs_and_questions_in_a_table(micro, tmp_path, capsys):
    pairs = [(QUERY, PASSAGE)]
    table = f"context,question\n{PASSAGE},{QUERY}\n"
    assert results_for(tmp_path, capsys, "in.csv", table, task="answer") == micro.answer(pairs)
    line = f"{QUERY} ||| {PASSAGE}\n"
    assert results_for(tmp_path, capsys, "in.tsv", line) == micro.classify(pairs)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.jsonl", '{"query": "who", "hit": "a man"}', "'hit' holds a text too"),
        ("in.csv", "id, the review\n1, a boat\n", "--text_columns"),
        ("in.txt", "id\ttext\n1\ta\n", "--input_format=table"),
        ("in.tsv", "1\tthe boat\n2\tthe river\n", "--text_columns"),
        ("in.csv", "question,other\nwho,it was the old man\n", "'other' holds a text too"),
    ],
)
def test_a_table_whose_texts_are_in_doubt_is_refused(micro, tmp_path, capsys, name, content, words):
    (tmp_path / name).write_text(content)
    assert words in refusal(capsys, run_inference, input_file=tmp_path / name, **MODEL)
