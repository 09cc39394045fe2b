"""Corpora, queries and judgements, in the forms that users have."""

import pandas as pd
import pytest
from searching import CASES

from bertlib.data.python_data import as_file
from bertlib.data.table_files import Options
from bertlib.tasks.search import documents

RENT = "The rent is due on the first day of each month."
QUESTIONS = ["when is the rent due", "where can guests park", "who checks the heating"]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.txt"):
        (tmp_path / name).write_text(content)
        return str(tmp_path / name)

    return save


def corpus(path, **columns):
    return documents.by_id(documents.read_corpus(path, Options(), **columns))


@pytest.mark.parametrize(
    ("content", "id_column", "expected"),
    [
        ("Contents\nb\n", None, {"1": "Contents", "2": "b"}),
        ("It needs a title, text, and more\n", None, {"1": "It needs a title, text, and more"}),
        ("docno,text\n7,a\n", None, {"7": "a"}),
        ("doc_id,text\n7,a\n7,b\n", "none", {"1": "a", "2": "b"}),
        ("<doc> opens a record\nb\n", None, {"1": "<doc> opens a record", "2": "b"}),
        ("<b>Bold</b> news\n.I said\n", None, {"1": "<b>Bold</b> news", "2": ".I said"}),
        (
            "<doc><docno>a</docno><date>1990</date><hl>Q &amp; A</hl>\n<text><p>x\t< y</p></text>"
            "</doc><doc><docno>b</docno>Bare</doc>\n",
            None,
            {"a": "Q & A x < y", "b": "Bare"},
        ),
        ('<doc id="12" title="A">\nFirst\n\nSecond\n</doc>\n', None, {"12": "First Second"}),
        (".I 01\n.T\nWings\n.A\nAn author\n.W\nLift.\n.X\n1\t5\t1\n", None, {"1": "Wings Lift."}),
    ],
)
def test_forms_of_a_corpus(saved, content, id_column, expected):
    assert corpus(saved(content), id_column=id_column) == expected


@pytest.mark.parametrize(
    ("name", "text_columns", "ids", "first"),
    [
        ("corpus-ids-lost/collection.tsv", ["1"], ["0", "1", "2"], RENT),
        ("corpus-ids-lost/indexed.parquet", None, ["rent", "parking", "boiler"], RENT),
        ("search-tagged-records/corpus.trec", None, ["N-1", "N-2", "N-3"], RENT),
        ("search-tagged-records/corpus.all", None, ["1", "2", "3"], f"Notice 1 {RENT}"),
    ],
)
def test_a_corpus_keeps_its_own_ids(name, text_columns, ids, first):
    texts = corpus(str(CASES / name), text_columns=text_columns)
    assert (list(texts), texts[ids[0]]) == (ids, first)


def test_a_tagged_record_without_an_id_is_refused(saved):
    with pytest.raises(ValueError, match="line 1: this record in TREC's form has no id"):
        corpus(saved("<DOC>\n<TEXT>a</TEXT>\n</DOC>\n"))


def test_a_data_frame_keeps_its_index_as_ids():
    frame = pd.DataFrame({"id": ["rent", "yard"], "text": ["a", "b"]}).set_index("id")
    assert corpus(as_file(frame, "corpus")) == {"rent": "a", "yard": "b"}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "2\tone, two\n1\tthree\n", {"2": "one, two", "1": "three"}),
        ("a.txt", "Hi, you\nSo, question\n", {"1": "Hi, you", "2": "So, question"}),
        ("a.csv", "query;topic_id\na;7\n", {"7": "a"}),
        ("a", "<top>\n<num> Number: 051\n<title> Topic: a\nb\n<desc> c\n</top>", {"51": "a b"}),
        ("a.xml", '<topics>\n<topic number="3">\n<query>a</query></topic></topics>', {"3": "a"}),
    ],
)
def test_forms_of_queries(saved, name, content, expected):
    assert documents.read_queries(saved(content, name), None) == expected


@pytest.mark.parametrize(
    ("name", "ids", "texts"),
    [
        ("queries-without-header/commas.txt", ["11", "12", "13"], QUESTIONS),
        ("queries-without-header/answers.tsv", ["1", "2"], QUESTIONS[:2]),
        ("queries-without-header/heading.txt", ["1", "2"], QUESTIONS[:2]),
        ("queries-without-header/last-tab.tsv", ["11", "12"], QUESTIONS[:2]),
        ("search-tagged-records/topics.txt", ["301", "302"], ["rent date", "guest parking"]),
    ],
)
def test_queries_without_a_usual_header(name, ids, texts):
    assert documents.read_queries(str(CASES / name), None) == dict(zip(ids, texts, strict=True))


@pytest.mark.parametrize(
    ("content", "grade"),
    [
        ("query_id,doc_id,relevance,iteration\n1,2,3,0\n", 3),
        (",docno,qid,label\n0,2,1,3\n", 3),
        ("1 4.5 2 3\n", 3),
        ("1\t2\t3.0\n", 3),
        ("1  2 3 \n", 3),
        ("1\t2\t3.0e+00\n", 3),
        ("Query Id,Corpus Id,Score\n1,2,3\n", 3),
        ("QueryID;DocID;Relevance\n1;2;3\n", 3),
        ("query-id corpus-id score\n1 2 3\n", 3),
        ("query-id\tcorpus-id\n1\t2\n", 1),
        ("1\t2\n", 1),
        ("1 2\n", 1),
    ],
)
def test_forms_of_judgements(saved, content, grade):
    assert documents.read_judgements(saved(content, "a"), None, {"1"}, {"2"}) == {"1": {"2": grade}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query-id\tcorpus-id\tscore\nq\tx\t1\n", "none of its documents, such as 'x', is in"),
        ("x\td\t1\n", "line 1: the id 'x' is not in the queries"),
        ("q 0 d 1\nq 0 d high\n", "line 2: the grade is 'high'"),
        ("q 0 d 1\nq 0 d 2\n", "line 2: an earlier row gives this pair another grade"),
        ("query-id\tcorpus-id\tverdict\nq\td\t0\n", "which column holds the grades"),
        ("query-id\tcorpus-id\tscore\n", "has no judgements"),
    ],
)
def test_bad_judgements_are_refused_with_their_place(saved, content, message):
    with pytest.raises(ValueError, match=message):
        documents.read_judgements(saved(content, "qrels.tsv"), None, {"q"}, {"d"})
