import collections
import csv
import gzip
import io
import json
import os
import random
import re
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
from absl import flags as absl_flags
from helpers import as_flags

from bertlib import command
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.tasks.classification import own_data

ROWS = [("A warm café", None, "good"), ('Dull, "dull"; dull', None, "bad"), ("Fine", None, "good")]
CSV = 'text,label\nA warm café,good\n"Dull, ""dull""; dull",bad\nFine,good\n'
TSV = 'text\tlabel\nA warm café\tgood\nDull, "dull"; dull\tbad\nFine\tgood\n'
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, _, label in ROWS)
BY_NUMBER = {"text_columns": 0, "label_column": 1}
MULTI = {"problem_type": "multi_label"}
FRAME = pd.DataFrame([(text, label) for text, _, label in ROWS], columns=["text", "label"])


def saved(write, **options):
    write(content := io.BytesIO(), **options)
    return content.getvalue()


def with_labels(cells):
    return pd.DataFrame({"text": "x", "label": pd.Series(cells, dtype=object)}).to_csv(index=False)


@pytest.fixture
def load(tmp_path):
    def load_data(train=None, dev=None, test=None, stored=None, extension="txt", **settings):
        for name, content in {"train_file": train, "eval_file": dev, "predict_file": test}.items():
            if content is not None:
                settings[name] = path = tmp_path / f"{name}.{extension}"
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = absl_flags.FlagValues()
        command.define(own_data.TableSettings, flags)
        absl_flags.DEFINE_integer("random_seed", 1, "Seed.", flag_values=flags)
        flags(["test", *as_flags(**settings)])
        record = stored and json.loads(json.dumps(stored.record()))
        settings = command.read(own_data.TableSettings, flags)
        return own_data.OwnData(settings, record, flags.random_seed)

    return load_data


def rows(data, kind="train"):
    return [row[:3] for row in data.rows(kind)]


def labels(data, kind="train"):
    return [row.label for row in data.rows(kind)]


def texts(data, kind="test"):
    return [row.text_a for row in data.rows(kind)]


FORMS = {
    "CSV": CSV,
    "TSV": TSV,
    "JSON Lines": JSONL,
    "JSON array": FRAME.to_json(orient="records"),
    "indented JSON array in UTF-16": FRAME.to_json(orient="records", indent=1).encode("utf-16"),
    "JSON array in gzip": gzip.compress(FRAME.to_json(orient="records").encode()),
    "Parquet": saved(FRAME.to_parquet),
    "Excel": saved(FRAME.to_excel, index=False),
    "Excel below empty rows": saved(FRAME.to_excel, index=False, startrow=2),
    "BOM": "\ufeff" + CSV,
    "UTF-16": TSV.encode("utf-16"),
    "UTF-16 without a BOM": CSV.encode("utf-16-le"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "CR with a last LF": CSV.replace("\n", "\r") + "\n",
    "blank lines": "\n" + CSV.replace("\n", "\n\n , \n"),
    "blank lines in JSON Lines": "\n" + JSONL.replace("\n", "\r\n \n"),
    "no last newline": CSV.rstrip(),
    "gzip": gzip.compress(JSONL.encode()),
    "semicolons": 'text;label\nA warm café;good\n"Dull, ""dull""; dull";bad\nFine;good\n',
    "a spreadsheet's TSV": TSV.replace('Dull, "dull"; dull', '"Dull, ""dull""; dull"'),
    "title": "Reviews, as of May\n\n" + TSV,
    "title that looks like a row": "Reviews, 2024\n" + CSV,
    "title wider than the table": "Reviews, May, 2024\n" + CSV,
    "spaces around quotes": CSV.replace("text,label", '"text" , "label" ').replace(
        'dull",bad', 'dull" , "bad" '
    ),
    "invisible marks by labels": CSV.replace(",good", ",\ufeffgood\u200b", 1),
    "padded title": "Text,\n,\n" + CSV,
    "Excel's sep line": "sep=,\n" + CSV,
    "loose header": CSV.replace("text,label", " Text , LABEL"),
    "loose keys": JSONL.replace('"text"', '"Text "', 1),
    "loose labels": CSV.replace(",good", ", good\xa0", 1),
    "empty columns": CSV.replace("\n", ",,\n"),
    "two files joined": CSV.replace("Fine", "\ufefftext,label\nFine"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "columns", [{}, {"text_columns": "text", "label_column": "label"}, BY_NUMBER]
)
def test_forms_of_file(load, form, columns):
    data = load(FORMS[form], **columns)
    assert rows(data) == ROWS
    assert data.labels == ("bad", "good")


def test_random_tables_are_read_back(load):
    rng = random.Random(3)
    words = [
        "tea",
        "é",
        "上海",
        ",",
        ";",
        "\t",
        '"',
        '""',
        "\n",
        " ",
        "'",
        "\\",
        "|",
        "\u2028",
        "1",
    ]

    def text():
        return ("".join(rng.choices(words, k=rng.randrange(7))) + rng.choice('x"')).strip()

    for _ in range(120):
        table = [(text(), text(), label) for label in ["a", "b", *rng.choices("ab", k=4)]]
        order = rng.sample(range(3), 3)
        cells = [[row[at] for at in order] for row in [("one", "two", "label"), *table]]
        end, out = rng.choice(["\n", "\r\n", "\r"]), io.StringIO()
        if delimiter := rng.choice([",", ";", "\t", None]):
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(out, delimiter=delimiter, quoting=quoting).writerows(cells)
            content = (rng.choice(["", "A title\r\n\r\n"]) + out.getvalue()).replace("\r\n", end)
        else:
            content = end.join(json.dumps(dict(zip(cells[0], r, strict=True))) for r in cells[1:])
        content = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
        data = load(rng.choice([bytes, gzip.compress])(content), text_columns="one,two")
        assert rows(data) == table, content


def test_a_stray_quote_swallows_no_rows(load):
    content = 'text\tlabel\n"Open\ta\nmiddle\tb\nclose"\ta\n'
    with pytest.raises(UserError, match="line 2: .*--quoting=none"):
        rows(load(content))
    assert texts(load(content, quoting="none"), "train") == ['"Open', "middle", 'close"']
    plain = 'text\tlabel\n"So" it is\ta\n"Yes."\tb\n'
    assert texts(load(plain), "train") == ['"So" it is', '"Yes."']


@pytest.mark.parametrize(
    ("content", "settings", "message", "remedy", "expected"),
    [
        ("text,label\né,a\nx,b".encode("cp1252"), {}, "line 2", {"encoding": "cp1252"}, "ab"),
        ("text,label\nx,a\ny,b\nz,A\nw,a", {}, "line 4", {"label_case": "ignore"}, "abaa"),
        ("text,label\nx,a\ny,b\nz,a.\nw,ａ\nv,a", {}, "line 4", {"label_case": "ignore"}, "abaaa"),
        (
            "text,label\nx,1\ny,NaN",
            {"problem_type": "regression"},
            "line 3",
            {"empty_labels": "skip"},
            [1],
        ),
        ("text,label\nx,a\ny,A", {}, "line 3", {"label_case": "keep"}, "aA"),
        ("text,label\nx,a\ny, \nz,b", {}, "line 3", {"empty_labels": "skip"}, "ab"),
        ("x,c\ny,a\nz,b", BY_NUMBER, "line 1", {"header": True}, "ab"),
        ("x,c\ny,a\nz,b", BY_NUMBER, "line 1", {"header": False}, "cab"),
        ("x,y;a\nx,z;b\nx,w;a", BY_NUMBER, "line 1", {"delimiter": "semicolon"}, "aba"),
        ('text,label\n"x" y,a\nz,b', {}, "line 2", {"quoting": "none"}, "ab"),
        ('text,label\n"x,a\ny",b\nz,a', {}, "line 2", {"quoting": "none"}, "aba"),
        ('text,label\n"x,a\ny",b\nz,a', {}, "line 2", {"quoting": "csv"}, "ba"),
        ("text,label\nx,a\ny,NaN\nz,b", {}, "line 3", {"empty_labels": "skip"}, "ab"),
        ("text,label\nx,0\ny,NA\nz,1", {}, "line 3", {"empty_labels": "skip"}, "01"),
        (with_labels([-1, *[0, 1, 2] * 10]), {}, "line 2", {"empty_labels": "skip"}, "012" * 10),
        ("text,label\nx,a\ny,NULL", {}, "line 3", {"empty_labels": "keep"}, ["a", "NULL"]),
        (
            "text,label\nx,a\ny,a|b\nz,b",
            {},
            "line 3",
            {"problem_type": "classification"},
            ["a", "a|b", "b"],
        ),
        (
            "text;label\nx;1,234\ny;7",
            {"problem_type": "regression"},
            "line 2",
            {"decimal_mark": "point"},
            [1234, 7],
        ),
        (
            "text\tlabel\nx\ta|b\ny\tc,d",
            {"problem_type": "multi_label"},
            "line 3",
            {"label_separator": "|"},
            [("a", "b"), ("c,d",)],
        ),
    ],
)
def test_an_ambiguity_names_the_flag_that_settles_it(
    load, content, settings, message, remedy, expected
):
    with pytest.raises(UserError, match=f"train_file.txt, {message}: .*--{next(iter(remedy))}"):
        rows(load(content, **settings))
    assert labels(load(content, **settings, **remedy)) == list(expected)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CSV + "one, two,good\n", {}, "line 5: the row has 3 cells"),
        (TSV + "short\n", {}, "line 5: the row has 1 cell"),
        (CSV + '"never closed,good\nx,bad\n', {}, "line 5: a cell opens with a quote"),
        ('text,label\n"a\nb",x\n\nc\n', {}, "line 5: the row has 1 cell"),
        (JSONL + '{"text": "x"\n', {}, "line 4: this is not valid JSON"),
        (JSONL + '{"label": "good"}', {}, "line 4: the text is missing"),
        (JSONL + '{"text": "x", "label": ["good"]}', {}, "line 4: .*multi_label"),
        (JSONL + '{"text": "x", "label": 1, "label": 2}', {}, "line 4: .*twice"),
        ('[{"text": "x", "label": 1}, 2]', {}, "row 2: this is not a JSON object"),
        ('[{"text": "x",\n"label" 1}]', {}, "line 2: this is not valid JSON"),
        (b"PAR1\x15 cut short", {}, "the Parquet file is damaged"),
        (b"PK\x03\x04 cut short", {}, "no Excel workbook"),
        ("text,label,,\nx, y,a,\nz,b,,\nw,a,,\n", {}, "line 2: the row has 4 cells"),
        ("text,label\nx,['a' ... 'z']\n", MULTI, "line 2: .*shortened"),
        ("text,label\nx,['a' 'b\n", MULTI, "line 2: .*begins like a list"),
        ("text\tlabel\nx\t{'a': 1, 'b': 0}\n", MULTI, "line 2: .*begins like a list"),
        (CSV, {"text_columns": "body"}, "no column 'body'. Its columns are 'text', 'label'"),
        (CSV, {"text_columns": 1, "label_column": 2}, "no column '2'.*from 0"),
        (CSV, {"text_columns": "label"}, "one column twice"),
        (CSV, {"text_columns": "a,b,c"}, "one column or two"),
        ("a,b\nx,1\n", {}, "which columns hold the texts"),
        ("text,text,label\nx,y,1\n", {}, "both named"),
        ("text,label\nx,a\n", {}, "only the label 'a'"),
        ("text,label\n", {}, "no examples"),
        ("text,label\n,a\n,b\n", {}, "all rows have an empty text"),
        ("\n", {}, "is empty"),
        (CSV + "x,\u200b\n", {}, "line 5: the label is empty"),
        (CSV, {"encoding": "idna"}, "not a known text encoding"),
        ('{"text": "x", "label": [1, 0, 1]}', {"problem_type": "multi_label"}, "line 1: .*0 or 1"),
        ("text,label\nx,inf\n", {"problem_type": "regression"}, "line 2: the score 'inf'"),
        (CSV, {"eval_fraction": 0.01}, "holds out 0 of the 3"),
        (CSV, {"eval_fraction": 10}, "such as 0.1"),
    ],
)
def test_refusals(load, content, settings, message):
    with pytest.raises(UserError, match=message):
        rows(load(content, **settings))


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CSV + "x,N/A\n", "line 5: 'N/A' is taken as a class"),
        (CSV + ",\n,\nx,good\n", "line 5: rows of only empty cells are skipped"),
        (CSV + ",good\n", "line 5: this row is kept with an empty text"),
        ("text,label\nx,1\ny,-1\n", "line 3: -1 is taken as a class, but may mean no label"),
        ("label,text,Unnamed: 2\na,x, y\nb,z,\n", "line 2: the text may go on in .*'Unnamed: 2'"),
        ("label,text,\na,x,1\nb,z,2\n", "line 2: the text may go on in the columns '2'"),
        ("text,label\nx,0.5\ny,2\n", "--problem_type=regression"),
    ],
)
def test_warnings_come_once(load, capsys, content, warning):
    rows(load(content))
    assert len(re.findall(warning, capsys.readouterr().err)) == 1


def test_numbers_as_labels(load):
    data = load("x,10\ny,1.0\nz,2\nw, 1\n", **BY_NUMBER)
    assert data.labels == ("1", "2", "10")
    assert labels(data) == ["10", "1", "2", "1"]
    assert labels(load('{"text": 5, "label": 1.0}\n{"text": "x", "label": true}')) == ["1", "true"]


@pytest.mark.parametrize(
    "content",
    [
        "x;3,5\ny;1,250\n",
        'x,"3,5"\ny,"1,250"\n',
        "x\t3.5\ny\t1.250",
        "x\t3,5\ny\t1.25",
        "x\t３．５\ny\t1.25",
    ],
)
def test_decimal_marks(load, content):
    assert labels(load(content, problem_type="regression", **BY_NUMBER)) == [3.5, 1.25]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ('text,label\nx,"b, a"\ny,\nz,b\n', None),
        ("text,label\nx,a|b\ny,\nz,b\n", None),
        ("text\tlabel\nx\t['a', 'b']\ny\t[]\nz\t['b']\n", None),
        (
            "".join(json.dumps({"text": "x", "labels": list(n)}) + "\n" for n in ("ab", "", "b")),
            None,
        ),
        ("text,a,b\nx,1,1.0\ny,0,0\nz,FALSE,TRUE\n", "a,b"),
    ],
)
def test_multi_label(load, content, column):
    data = load(content, problem_type="multi_label", label_column=column)
    assert data.labels == ("a", "b")
    assert labels(data) == labels(load(dev=content, stored=data), "dev") == [("a", "b"), (), ("b",)]


def test_the_held_out_rows_stay_the_same(load):
    content = "text,label\n" + "".join(f"t{row},{row % 2}\n" for row in range(50))
    data = load(content, eval_fraction=0.2, random_seed=7)
    train, dev = rows(data), rows(data, "dev")
    assert len(dev) == 10 and len({*train, *dev}) == len(train) + len(dev) == 50
    assert rows(load(content, stored=data), "dev") == dev
    assert rows(load(content, eval_fraction=0.2, random_seed=8), "dev") != dev


def test_stored_labels_are_matched_by_name(load):
    model = load(CSV)
    data = load(dev="label,text\ngood,x\n", stored=model)
    assert (data.labels, rows(data, "dev")) == (("bad", "good"), [("x", None, "good")])
    with pytest.raises(UserError, match="line 2: 'so-so' is not among the model's labels"):
        rows(load(dev="text,label\nx,so-so\n", stored=model), "dev")
    with pytest.raises(UserError, match="line 2: .*--label_case"):
        rows(load(dev="text,label\nx,Good\n", stored=model), "dev")
    with pytest.raises(UserError, match="trained for classification"):
        load(stored=model, problem_type="regression")


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        ("id,Text\n1,a\n2,\n3,c\n", {}, ["a", "", "c"]),
        ("text\na, b\nc\n", {}, ["a, b", "c"]),
        ('text\n"a, b"\n""\nc\n', {"extension": "csv"}, ["a, b", "", "c"]),
        ('a, b\n\n"c\n', {"header": False}, ["a, b", "", '"c']),
        ("a,b\nc,d\n", {"header": False, "delimiter": "none"}, ["a,b", "c,d"]),
        ('{"id": 1, "text": "a"}\n', {}, ["a"]),
    ],
)
def test_predicting_needs_only_the_record(load, content, settings, expected):
    assert texts(load(test=content, stored=load(CSV), **settings)) == expected


def test_lines_of_text_are_not_cut_at_their_commas(load):
    with pytest.raises(UserError, match="--delimiter=none"):
        texts(load(test="Well, yes\nOh, no\n", stored=load(CSV), header=False))
    with pytest.raises(UserError, match="--noheader"):
        texts(load(test="yes\nno\n", stored=load(CSV)))


def test_numbered_columns_do_not_shift_between_files(load):
    assert texts(load(CSV, test="id,text\n1,a\n", **BY_NUMBER)) == ["a"]
    model = load("1,x,k\n0,y,l\n", text_columns=1, label_column=0)
    assert texts(load(test="a\nb\n", stored=model)) == ["a", "b"]
    with pytest.raises(UserError, match="--text_columns"):
        texts(load(test="a,k\nb,l\n", stored=model))


def test_a_pipe_is_read_once(load, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CSV.encode()], daemon=True).start()
    assert rows(load(train_file=pipe)) == ROWS


def test_spaces_inside_quotes_are_kept(load):
    content = 'text,label\n"a ""b"" , c"" \nd"" , e" ,x\n5" , y\n'
    assert rows(load(content)) == [('a "b" , c" \nd" , e', None, "x"), ('5"', None, "y")]


def test_examples_above_a_header_are_no_title(load):
    assert texts(load("x,a\ntext,label\ny,a\nz,b\n", **BY_NUMBER), "train")[0] == "x"


def test_columns_of_labels_match_in_any_letter_case(load):
    settings = {"problem_type": "multi_label", "label_column": "a,b"}
    data = load("text,a,b\nx,1,0\n", "TEXT,B,A\nx,1,0\n", **settings)
    assert labels(data, "dev") == [("b",)]


def test_a_doubtful_header_in_a_file_to_predict_is_named(load, capsys):
    assert texts(load("x,0\ny,1\n", test="text\nfine\n", **BY_NUMBER)) == ["fine"]
    assert "taken as a header" in capsys.readouterr().err
    assert texts(load(CSV, test="A title\n\ntext\nfine\n")) == ["fine"]
    with pytest.raises(UserError, match="--header or --noheader"):
        texts(load("x,0\ny,1\n", test="Quality\nfine\n", **BY_NUMBER))
    with pytest.raises(UserError, match="--header or --noheader"):
        texts(load(CSV, test="one\ntext\nfine\n"))


def test_a_tagger_is_no_classifier(load):
    tagger = types.SimpleNamespace(record=lambda: {"problem_type": "tagging", "labels": ["O"]})
    with pytest.raises(UserError, match="trained for tagging, and is no classifier"):
        load(test=CSV, stored=tagger)


PRINTERS = [
    list,
    tuple,
    set,
    frozenset,
    json.dumps,
    np.array,
    lambda names: repr(np.array(names)),
    lambda names: np.array(names, object),
    lambda names: list(np.array(names)),
    lambda names: tuple(np.array(names)),
]


def test_printed_lists_are_read_back(load):
    rng = random.Random(0)
    letters = [*"ab,;|'\"\\[](){}é北😀", "a b", "np.", "..."]
    for _ in range(100):
        kind = rng.choice([str, str, str.encode, int, float, np.float32, np.uint8])
        if kind in (str, str.encode):
            names = ["".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(30)]
        else:
            names = list(map(str, rng.sample(range(2, 250), 30)))
        wanted = [rng.sample(names, count) for count in (0, 1, 2, 30)]
        printer = rng.choice([p for p in PRINTERS if p != json.dumps or kind in (str, int)])
        content = with_labels([printer(list(map(kind, row))) for row in wanted])
        data = load(content, label_case="keep", **MULTI)
        assert list(map(set, labels(data))) == list(map(set, wanted)), content


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[b, a]", "[]", "[b]"], [("a", "b"), (), ("b",)]),
        (['{a,"b c"}', "{a}"], [("a", "b c"), ("a",)]),
        (["(none)", "[deleted]", "(1)"], [("(none)",), ("[deleted]",), ("(1)",)]),
        (["[a],[b]", "[a]"], [("[a]", "[b]"), ("[a]",)]),
        (["[0, 1]", "[1]", "[0]"], [("0", "1"), ("1",), ("0",)]),
        (['c("b", "a")', "a"], [("a", "b"), ("a",)]),
        (["10", "11"], [("10",), ("11",)]),
    ],
)
def test_cells_that_resemble_other_forms(load, cells, expected):
    assert labels(load(with_labels(cells), **MULTI)) == expected


@pytest.mark.parametrize("form", ["[0 1]", "(0., 1.)", "[False  True]", "no;yes", "0 1", "01"])
def test_a_yes_or_no_for_each_class_is_refused(load, form):
    other = form.translate(str.maketrans("01", "10"))
    with pytest.raises(UserError, match="line 2: .*a 0 or 1 for each class"):
        rows(load(with_labels([form, other]), **MULTI))


@pytest.mark.parametrize(
    "cells",
    [
        "a,b/a",
        "2;7/7;9",
        "a|b/b",
        "['a']/['b']",
        "('a',)/()",
        "a b/a/b",
        "[a b]/[a]/[b]",
        "0 1/1 0",
    ],
)
def test_several_labels_without_the_flag_are_named(load, capsys, cells):
    rows(load(with_labels(cells.split("/")), problem_type="classification"))
    assert "--problem_type=multi_label" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        with_labels(["Food, drink", "very good", "good", "not good"]),
        'text,label\nx,0\n"Dear shop, thank you.\nIt is fine",1\n',
        'label,text\na,x\nb,"Dear shop\nThanks, all"\n',
    ],
)
def test_sound_files_get_no_warning(load, capsys, content):
    assert rows(load(content))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("short_rows", [1, 5])
def test_a_text_may_run_on_into_columns_without_names(load, mark, short_rows):
    content = "label,text,,,\na,Bread, pears, 1,000\nb,Yes, do,,\n" + "a,No,,,\n" * short_rows
    expected = ["Bread, pears, 1,000", "Yes, do", *["No"] * short_rows]
    data = load(content.replace(",", mark))
    assert texts(data, "train") == [text.replace(",", mark) for text in expected]


def test_containers_keep_numbers_lists_and_line_breaks(load):
    frame = pd.DataFrame({"text": ["a,\nb", "7"], "label": [1.0, 0.0], "tags": [["x", "y"], []]})
    for content in saved(frame.to_parquet), saved(frame.to_excel), frame.to_json(orient="records"):
        assert rows(load(content)) == [("a,\nb", None, "1"), ("7", None, "0")]
        assert labels(load(content, label_column="tags", **MULTI)) == [("x", "y"), ()]


@pytest.mark.parametrize(("form", "module"), [("Parquet", "pyarrow"), ("Excel", "openpyxl")])
def test_a_missing_extra_is_named(load, monkeypatch, form, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r'pip install ".\[tables\]"'):
        rows(load(FORMS[form]))


def test_rows_in_memory_are_read_as_a_file():
    settings = own_data.TableSettings(train_file=files.MemoryFile.holding(JSONL.encode(), "rows"))
    assert rows(own_data.OwnData(settings, None, 1)) == ROWS


def table_of(labelled):
    return pd.DataFrame(labelled, columns=["text", "label"]).to_csv(index=False)


def test_copies_of_a_text_stay_on_one_side(load):
    rng = random.Random(0)
    copies = [form.format(n) for n in range(100) for form in ("Row {}", "row  {}", "Row {}")]
    data = load(table_of([(text, rng.choice("ab")) for text in copies]), eval_fraction=0.2)
    train, dev = ({text.split()[1] for text in texts(data, kind)} for kind in ("train", "dev"))
    assert train.isdisjoint(dev) and (len(train), len(dev)) == (80, 20)


def test_a_pair_and_its_reverse_stay_on_one_side(load):
    pairs = "".join(f"a{n},b{n},{n % 2}\nb{n},a{n},{n % 2}\n" for n in range(50))
    dev = rows(load("text_a,text_b,label\n" + pairs, eval_fraction=0.2), "dev")
    assert len(dev) == 20 and all((b, a, label) in dev for a, b, label in dev)


@pytest.mark.parametrize("stratify", [None, True, False])
@pytest.mark.parametrize("form", ["{}", "{}|big"])
def test_every_class_keeps_a_row_to_train_on(load, stratify, form):
    labelled = [(f"t{n}", "big") for n in range(40)]
    labelled += [(f"one {n}", form.format(f"rare{n}")) for n in range(10)]
    labelled += [("a copy", form.format("copied"))] * 3
    kind = "classification" if form == "{}" else "multi_label"
    data = load(table_of(labelled), eval_fraction=0.5, stratify=stratify, problem_type=kind)
    assert set(labels(data, "dev")) <= {"big", ("big",)} and 20 <= len(rows(data, "dev")) <= 27


def test_each_class_has_its_share_by_default(load):
    sizes = {"a": 100, "b": 30, "c": 3}
    content = table_of([(f"{name}{n}", name) for name in sizes for n in range(sizes[name])])
    for seed in range(5):
        dev = labels(load(content, eval_fraction=0.1, random_seed=seed), "dev")
        assert collections.Counter(dev) == {"a": 10, "b": 3, "c": 1}


def test_many_rare_classes_do_not_swell_the_share(load):
    content = table_of([(f"t{n}", f"class{n // 2}") for n in range(200)])
    assert len(rows(load(content, eval_fraction=0.1), "dev")) == 20
    assert len(rows(load(content, eval_fraction=0.1, stratify=True), "dev")) == 100


def test_corrected_labels_leave_the_split_as_it_was(load):
    model = load(table_of([(f"t{n}", n % 2) for n in range(40)]), eval_fraction=0.25)
    held_out, record = texts(model, "dev"), model.record()
    model.record = lambda: record
    corrected = load(table_of([(f"t{n}", int(n < 9)) for n in range(40)]), stored=model)
    assert texts(corrected, "dev") == held_out


@pytest.mark.parametrize(("earlier", "later"), [(None, 0.2), (0.2, 0.4)])
def test_rows_that_were_trained_on_are_not_scored(load, earlier, later):
    content = table_of([(f"t{n}", n % 2) for n in range(20)])
    with pytest.raises(UserError, match="has seen rows.*--eval_file"):
        load(content, stored=load(content, eval_fraction=earlier), eval_fraction=later)


@pytest.mark.parametrize(
    ("split", "held_out"),
    [
        ({"split_checksum": 1095382749}, "t0 t1 t4 t9 t1 t2"),
        ({"split_checksum": 1235485845, "stratify": True}, "t0 t4 t9 t11 t17 t2"),
    ],
)
def test_a_split_that_a_release_stored_is_kept(load, split, held_out):
    record = {"labels": ["0", "1", "2"], "eval_fraction": 0.25, "split_seed": 7, "split_rows": 24}
    model = types.SimpleNamespace(record=lambda: record | split)
    data = load(table_of([(f"t{n % 20}", n % 3) for n in range(24)]), stored=model)
    assert texts(data, "dev") == held_out.split()
    assert data.record().items() >= (record | split).items() and "split" not in data.record()


def test_many_fractions_are_scores(load):
    scores = [round(n * 0.037, 3) for n in range(120)] * 3
    content = table_of([(f"t{n}", score) for n, score in enumerate(scores)])
    data = load(content)
    assert (data.problem_type, data.metrics[0]) == ("regression", "eval_pearson")
    assert labels(data) == labels(load(dev=content, stored=data), "dev") == scores
    assert len(load(content, problem_type="classification").labels) == 120
    assert load(content + "a,3.8\nb,3.80\nc,3.800\n").problem_type == "regression"
    whole = table_of([("x", n) for n in range(100)])
    assert load(whole).problem_type == "classification"
    assert load(whole.replace("label", "score")).problem_type == "regression"
    assert load(table_of([("x", n % 10 / 2) for n in range(99)])).problem_type == "classification"
    with pytest.raises(UserError, match="scores or classes"):
        load(with_labels([f"{400 + n}.1" for n in range(30)] * 3))


@pytest.mark.parametrize(
    "classes",
    [
        ["-1", "0", "1", "2"],
        ["-100", "0", "100"],
        ["null", "alternative"],
        ["None", "Mild", "Nan"],
        ["NULL", "SQL"],
        ["nan", "eng", "cmn"],
        ["C", "C#", "C++", "yes", "yes?"],
        ["A", "A'", "5", '5"', "x2", "x²"],
        ["Food", "Drink", "Food, Drink", "Home, garden", "Arts, crafts"],
        ["[18, 25]", "[26, 40]"],
        [f"{chapter}.{section}" for chapter in (1, 2) for section in range(1, 13)],
        [f"{number:03}.5" for number in range(1, 250, 5)],
    ],
    ids=lambda classes: " ".join(classes[:3]),
)
def test_classes_that_resemble_faults_stay_classes(load, classes):
    assert labels(load(with_labels(classes * 3))) == classes * 3


def test_fractions_under_a_name_for_classes_are_classes(load):
    content = with_labels([f"{number * 7}.5" for number in range(30)] * 3)
    assert load(content).problem_type == "regression"
    assert len(load(content.replace("label", "code"), label_column="code").labels) == 30


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text,label\n"It was 1,500\nin all",1\nb,0\n', ["It was 1,500\nin all", "b"]),
        ("text,label,was_cancelled\na,x,true\nb,y,false\n", ["a", "b"]),
        ("text,label,annotator,annotation_id\na,x,,\nb,y,,\n", ["a", "b"]),
        ("text,label,sentence_1,sentence_2\na,x,p,q\nb,y,p,q\n", ["a", "b"]),
        ("text,label\na,1\nb,3\nc,5\nAverage.,3\nd,5\n", ["a", "b", "c", "Average.", "d"]),
        ("text,label\na,x\nb,y\ntotal,x\n", ["a", "b", "total"]),
    ],
)
def test_rows_that_resemble_faults_are_read(load, content, expected):
    assert texts(load(content), "train") == expected


SCORES = [(f"text {n}", n % 7 + 0.5) for n in range(30)]  # 100 in all


@pytest.mark.parametrize(
    "below",
    [
        [("Total", 100)],
        [("", 100)],
        [("Yhteensä", 100)],
        [("All of the rows above, added up", 100)],
        [("Average:", 3.33)],
        [("Total", 100), ("Exported from the survey tool on Monday", "")],
        [("Grand total", "1,234.5")],
        [("", ""), ("Summe", 100), ("Anzahl", 30)],
    ],
)
@pytest.mark.parametrize("problem_type", ["regression", None])
def test_totals_below_a_table_are_no_examples(load, below, problem_type):
    data = load(table_of(SCORES + below), problem_type=problem_type)
    assert texts(data, "train") == [text for text, _ in SCORES]


@pytest.mark.parametrize("last", [("Average", 6.5), ("Total mess", 0.5), ("A dear one", 500)])
def test_a_last_row_that_resembles_totals_is_kept(load, last):
    assert rows(load(table_of([*SCORES, last]), problem_type="regression"))[-1][::2] == last


def test_a_rounded_sum_is_a_total(load):
    content = table_of([*SCORES, ("last", 0.4), ("Sum of all scores", "100")])
    assert texts(load(content, problem_type="regression"), "train")[-1] == "last"


def test_a_count_below_classes_is_no_class(load):
    assert rows(load(CSV + "Total,3\n")) == ROWS


def test_a_changed_file_holds_out_nothing(load):
    lines = [f"t{row},{row % 2}\n" for row in range(20)]
    stored = load("text,label\n" + "".join(lines), eval_fraction=0.2)
    record = stored.record()
    stored.record = lambda: record
    for changed in sorted(lines), lines[1:]:
        with pytest.raises(UserError, match="another order"):
            rows(load("text,label\n" + "".join(changed), stored=stored), "dev")
    assert len(rows(load("text,label\r\n" + "".join(lines), stored=stored), "dev")) == 4
