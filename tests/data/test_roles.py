"""The one reader finds a task's roles in tables with and without a header."""

import io

import pandas as pd
import pytest

from bertlib.data import python_data
from bertlib.data.files import MemoryFile
from bertlib.data.table import ID, LABEL, TEXTS, Role
from bertlib.data.table_files import Options, read_table
from bertlib.errors import UserError

QUERIES = (
    Role(TEXTS, ("query", "question"), by_width={1: [0], 2: [1]}),
    Role(ID, ("query_id", "id"), is_required=False, by_width={2: [0]}),
)
CORPUS = (
    Role(TEXTS, ("text", "contents"), "text_columns", by_width={1: [0]}),
    Role(ID, ("id",), "id_column", is_required=False),
)
JUDGEMENTS = (
    Role("query's id", ("query-id",), by_width={2: [0], 3: [0], 4: [0]}),
    Role("document's id", ("corpus-id",), by_width={2: [1], 3: [1], 4: [2]}),
    Role(LABEL, ("score",), is_required=False, by_width={3: [2], 4: [3]}),
)


def read(content, roles, name="a.txt"):
    if not isinstance(content, MemoryFile):
        content = MemoryFile.holding(content.encode() if type(content) is str else content, name)
    is_judged = roles is JUDGEMENTS
    table = read_table(
        content, Options(), roles, may_be_lines=not is_judged, may_use_spaces=is_judged
    )
    columns = [at for role in roles for at in table.columns(role)]
    return [tuple(cells) for _, cells in table.texts(columns)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "11,when, then\n12,where\n"),
        ("a.txt", "11, when, then\n12, where\n"),
        ("a.txt", '11,"when, then"\n12,where\n'),
        ("a.csv", '11,"when, then"\n12,where\n'),
        ("a.txt", "11|when, then\n12|where\n"),
        ("a.txt", "11:when, then\n12:where\n"),
        ("a.tsv", "11\twhen, then\t\n12\twhere\t\n"),
        ("a.txt", "11\twhen, then\t['now']\n12\twhere\t['here', 'there']\n"),
        ("a.txt", "Query Id;Question\n11;when, then\n12;where\n"),
    ],
)
def test_queries_with_ids(name, content):
    assert read(content, QUERIES, name) == [("when, then", "11"), ("where", "12")]


@pytest.mark.parametrize(
    "content",
    [
        "question\nwhen, then\nwhere\n",
        'when, then\t["now"]\nwhere\t["here"]\n',
        "when, then\nwhere",
    ],
)
def test_queries_without_ids(content, capsys):
    assert read(content, QUERIES) == [("when, then",), ("where",)]
    assert "Warning" not in capsys.readouterr().err


def test_a_short_title_may_be_an_id():
    row = ("which tools were made of flint", "Stone Age tools")
    assert read(f"{row[1]}\t{row[0]}\n", QUERIES) == [row]


@pytest.mark.parametrize(
    "content",
    [
        "1984, the novel\n2001, a space odyssey\n",
        "1,000 ways to cook\n2,000 years ago\n",
        "covid19: symptoms\nh1n1: vaccine\n",
        "11,when\nwhere, then\n",
    ],
)
def test_queries_that_only_resemble_ids(content):
    assert read(content, QUERIES) == [(line,) for line in content.splitlines()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("when is it due\ttoday\nwhere can we park\there\n", "first column.*looks like no id"),
        ("Nummer\tFrage\nq1\twann\nq2\two\n", "Its columns are 'Nummer', 'Frage'"),
    ],
)
def test_doubtful_queries_are_refused(content, message):
    with pytest.raises(UserError, match=message):
        read(content, QUERIES)


def test_a_notes_heading_is_no_header():
    assert read("Contents\nOne\n", CORPUS) == [("Contents",), ("One",)]


@pytest.mark.parametrize(
    "content", ["1 a 2\n", "1\t0 a  2\n", "Query Id,Corpus Id,Score\n1,a,2\n", "1\ta\t2\t\n"]
)
def test_judgements(content):
    assert read(content, JUDGEMENTS) == [("1", "a", "2")]


def test_a_bare_tables_first_column_holds_its_ids(capsys):
    def by_number(column):
        return Role(TEXTS, flag="text_columns", given=[column]), CORPUS[1]

    assert read("0\tx\n1\ty\n", by_number("1")) == [("x", "0"), ("y", "1")]
    assert read("0\tx\n0\ty\n", by_number("1")) == [("x",), ("y",)]
    assert not capsys.readouterr().err
    assert read("x\t7\ny\t9\n", by_number("0")) == [("x",), ("y",)]
    assert "Is column 1 their id? Give it as --id_column" in capsys.readouterr().err


def as_parquet(frame):
    frame.to_parquet(content := io.BytesIO())
    return content.getvalue()


def in_memory(frame):
    return python_data.as_file(frame, "corpus")


@pytest.mark.parametrize("save", [as_parquet, in_memory])
@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["rent", "roof"]),
        pd.Index(["rent", "roof"], name="slug"),
        pd.Index([7, 3], name="id"),
        pd.RangeIndex(101, 103, name="number"),
    ],
)
def test_a_frames_index_holds_its_ids(save, index, capsys):
    frame = pd.DataFrame({"text": ["x", "y"]}, index)
    assert read(save(frame), CORPUS) == [("x", str(index[0])), ("y", str(index[1]))]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("save", [as_parquet, in_memory, pd.DataFrame.to_csv])
def test_an_index_without_a_name(save, capsys):
    frame = pd.DataFrame({"text": ["x", "y"]})
    assert read(save(frame.set_axis(["a", "b"])), CORPUS) == [("x", "a"), ("y", "b")]
    assert read(save(frame), CORPUS) == [("x",), ("y",)]
    assert not capsys.readouterr().err
    assert read(save(frame[::-1]), CORPUS) == [("y",), ("x",)]
    assert "--id_column" in capsys.readouterr().err
