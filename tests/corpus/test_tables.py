"""A corpus that is a table gives its column of texts, and prose stays prose whatever its commas."""

import gzip
import json
import os
import threading
from pathlib import Path

import pandas
import pytest
from helpers import MICRO, refusal, run

import build_vocab
import create_pretraining_data
import tokenization
from bertlib.corpus import reading
from bertlib.errors import UserError

ARTICLES = Path(__file__).parent / "cases" / "pretraining-table" / "articles.csv"
FRAME = pandas.read_csv(ARTICLES)
TEXTS = FRAME["text"].tolist()


def documents(path):
    return [passage.lines for passage in reading.read_passages([path])]


def test_every_command_learns_the_texts_alone(tmp_path):
    plain = tmp_path / "plain.txt"
    plain.write_text("\n\n".join(TEXTS))
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    for name, corpus in (("plain", plain), ("table", ARTICLES)):
        out = tmp_path / name
        run(build_vocab, input_file=corpus, output_dir=out)
        run(
            create_pretraining_data, init_checkpoint=MICRO, input_file=corpus, output_file=out / "r"
        )
        reading.write_token_stream(str(out / "ids"), [str(corpus)], tokenizer, None)
    for name in ("vocab.txt", "r", "ids"):
        assert (tmp_path / "table" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", FRAME.to_csv(sep="\t").encode()),
        ("a.txt", FRAME.to_csv(sep="\t", index=False).encode()),
        ("export", FRAME.to_csv(quoting=1).encode()),
        ("a.csv", FRAME.rename(columns={"text": "Content"}).to_csv(sep=";").encode("utf-16")),
        ("a.csv", b"Notices\n\n" + ARTICLES.read_bytes()),
        ("a.csv", FRAME[["text"]].to_csv(index=False).encode()),
        ("a.csv.gz", gzip.compress(ARTICLES.read_bytes())),
        ("a.parquet", FRAME.to_parquet()),
        ("a.jsonl", "\n".join(json.dumps({"content": text}) for text in TEXTS).encode()),
        ("a.json", FRAME.to_json(orient="records", indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_forms_of_the_table(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name) == [[text] for text in TEXTS]


def test_a_cells_lines_are_its_sentences_also_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = 'id,text\n1,"One, two.\n\nThree."\n2,Four.\n'
    writer = threading.Thread(target=pipe.write_text, args=[content])
    writer.start()
    assert documents(pipe) == [["One, two.", "Three."], ["Four."]]
    writer.join()


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["Well, text", "Yes, it is", "No, not so"]),
        ("a.txt", ["1,000 boats", "2,000 oars", '"Row,', 'he said,"']),
        ("a.txt", ["text", "is the heading."]),
        ("a.txt", ["a\tb", "c\td"]),
        ("a.txt", ['{"a": 1}', "is JSON."]),
        ("a.csv", ["The baker slept.", "Then, at noon, he woke.", "He rowed."]),
    ],
)
def test_prose_is_read_as_the_original_reads_it(tmp_path, name, lines):
    (tmp_path / name).write_text("\n".join(lines))
    assert documents(tmp_path / name) == [lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ARTICLES.read_text().replace(",text", ",notice"), "a.csv is a table without"),
        ("a.csv", ARTICLES.read_text().partition("\n")[2], "a.csv is a table without"),
        ("dump", '{"id": 1, "notice": "The rent is due."}', "line 1: no text is found"),
    ],
)
def test_a_table_without_a_column_of_texts_is_refused(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    flags = {"input_file": tmp_path / name, "output_file": tmp_path / "out"}
    assert message in refusal(capsys, create_pretraining_data, init_checkpoint=MICRO, **flags)


def test_a_stream_of_unknown_text_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("Лодка стоит у реки.")
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    with pytest.raises(UserError, match="a.txt: .*--allow_unknown_text"):
        reading.write_token_stream(f"{tmp_path}/ids", [f"{tmp_path}/a.txt"], tokenizer, None)
    assert not (tmp_path / "ids").exists()
