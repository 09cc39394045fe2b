"""--output_file gives a user's rows back with their answers."""

import csv
import datetime
import decimal
import importlib.util
import json
import os

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from helpers import MICRO, ROOT, refusal, run
from keyword_models import keyword_model

import run_classifier
import run_inference
from bertlib.data import table_output
from run_inference import Predictor

ENDINGS = ["csv", "tsv", "xlsx", "parquet", "jsonl"]
TICKETS = (
    "id,text,note\n"
    '007,the storm,"two\nlines, ""quoted""\tand a tab"\n'
    "12345678901234567890, the sun ,2024-01-02\n"
    ",,\n"
    "1e5, \u200b,Zoë\n"
    "-3,北京,#N/A\n"
)
DAY = datetime.date(2024, 2, 29)
NOON = datetime.datetime(2024, 2, 29, 12, 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return keyword_model(tmp_path_factory.mktemp("keywords"))


@pytest.fixture(scope="module")
def predictor(folder):
    return Predictor(folder)


@pytest.fixture
def answer(predictor, tmp_path, monkeypatch):
    """Runs the script in a folder of its own, and gives the rows of the output."""
    monkeypatch.chdir(tmp_path)

    def answer(source, output, content=None, model=predictor, **flags):
        monkeypatch.setattr(run_inference, "Predictor", lambda *_, **__: model)
        if content is not None:
            (tmp_path / source).write_text(content, encoding="utf-8")
        run(run_inference, init_checkpoint="x", input_file=source, output_file=output, **flags)
        return read(output)

    return answer


def read(path):
    """A header and rows, by the format's own library."""
    if path.endswith(".xlsx"):
        return list(map(list, openpyxl.load_workbook(path).active.values))
    if path.endswith(".parquet"):
        table = pyarrow.parquet.read_table(path)
        return [table.column_names, *(list(row.values()) for row in table.to_pylist())]
    with open(path, encoding="utf-8-sig", newline="") as file:
        if path.endswith(".jsonl"):
            rows = list(map(json.loads, file))
            return [list(rows[0]), *(list(row.values()) for row in rows)]
        return list(csv.reader(file, delimiter="," if path.endswith(".csv") else "\t"))


def column(rows, name):
    return [row[rows[0].index(name)] for row in rows[1:]]


def numbers(cells):
    return [None if cell in (None, "") else float(cell) for cell in cells]


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_row_comes_back_with_its_answer(answer, predictor, ending):
    rows = answer("in.csv", f"out.{ending}", TICKETS)
    assert rows[0][:5] == ["id", "text", "note", "prediction", "confidence"]
    assert [[cell or "" for cell in row[:3]] for row in rows] == read("in.csv")
    good = "'=good" if ending.endswith("sv") else "=good"
    assert [cell or None for cell in column(rows, "prediction")] == ["bad", good, None, None, "007"]
    results = predictor.classify(["the storm", "the sun", "北京"])
    first, second, last = (max(result["probabilities"].values()) for result in results)
    expected = pytest.approx([first, second, None, None, last], abs=1e-5)
    assert numbers(column(rows, "confidence")) == expected


def test_json_lines_keep_their_keys(answer, predictor):
    (result,) = predictor.classify("the storm")
    own = {"text": "the storm", "label": 1, "prediction": [1.5, {"a": None}]}
    header, row = answer("in.jsonl", "out.jsonl", json.dumps(own))
    assert header == ["text", "input_label", "prediction", "prediction_2", "confidence", *result]
    assert row[:4] + row[5:] == [*own.values(), "bad", *result.values()]
    assert answer("in.txt", "out.jsonl", "the storm") == [list(result), list(result.values())]
    run(run_inference, init_checkpoint="x", input_file="in.jsonl", output_file="out.json")
    with open("out.json") as file:
        assert json.load(file) == result


def test_top_k_adds_the_best_labels(answer, predictor):
    first, second = predictor.classify("the storm", top_k=2)[0]["candidates"]
    shown = f"bad ({first['probability']:.3f}), {second['label']} ({second['probability']:.3f})"
    assert column(answer("in.txt", "out.csv", "the storm", top_k=2), "candidates") == [shown]


def test_no_text_becomes_a_formula(answer):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1+1"]
    content = "text,=B1\n" + "".join(f"sun,{cell}\n" for cell in cells)
    for ending in ("csv", "tsv"):
        assert column(answer("in.csv", f"out.{ending}", content), "'=B1") == [
            f"'{c}" for c in cells
        ]
    assert column(answer("in.csv", "out.xlsx"), "=B1") == cells
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for cell in sheet["B"] + sheet["C"]} == {"s"}


def test_what_xml_forbids_survives_a_workbook(answer):
    text = "sun \x00\x0b\x1f\uffff _x000B_"
    rows = answer("in.jsonl", "out.xlsx", json.dumps({"text": text, "half": "\ud800"}))
    assert rows[1][:2] == ["sun _x0000__x000B__x001F__xFFFF_ _x005F_x000B_", "\\ud800"]
    assert column(answer("out.xlsx", "again.parquet"), "text") == [text]


def test_the_types_of_parquet(answer):
    columns = {
        "text": ["sun", None],
        "small": pyarrow.array([7, None], pyarrow.int8()),
        "long": [2**60, 1],
        "day": [DAY, datetime.date(1850, 1, 1)],
        "zoned": [NOON.replace(tzinfo=datetime.UTC), None],
        "price": [decimal.Decimal("1.50"), None],
        "share": [0.25, float("inf")],
        "flag": [True, False],
        "tags": [["é"], []],
    }
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, "in.parquet")
    assert column(answer("in.parquet", "out.parquet"), "prediction") == ["=good", None]
    assert pyarrow.parquet.read_table("out.parquet").select(list(columns)).equals(table)
    zoned = "2024-02-29T12:30:00+00:00"
    midnight = datetime.datetime(2024, 2, 29)
    _, first, second = answer("in.parquet", "out.xlsx")
    assert first[1:9] == [7, str(2**60), midnight, zoned, 1.5, 0.25, True, '["é"]']
    assert second[1:9] == [None, 1, "1850-01-01", None, None, "inf", False, "[]"]
    first = answer("in.parquet", "out.jsonl")[1]
    assert first[1:9] == [7, 2**60, "2024-02-29", zoned, "1.50", 0.25, True, ["é"]]


def test_the_types_and_formats_of_a_workbook(answer):
    book = openpyxl.Workbook()
    for row in (["text", "code", "when", "mixed"], ["sun", 7, NOON, 1], [], [5, 12, NOON, NOON]):
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save("in.xlsx")
    assert [row[:4] for row in answer("in.xlsx", "out.xlsx")] == read("in.xlsx")
    assert openpyxl.load_workbook("out.xlsx").active["B2"].number_format == "000"
    assert column(answer("in.xlsx", "out.csv"), "code") == ["007", "", "12"]
    assert answer("in.xlsx", "out.parquet")[1][:4] == ["sun", 7, NOON, "1"]


def test_json_rows_that_differ_in_keys_and_types(answer):
    rows = [
        {"text": "sun", "a": 1, "b": 1, "c": {}},
        {"text": None, "a": 2.5, "b": "x", "d": 10**30},
    ]
    expected = [
        ["text", "a", "b", "c", "d", "prediction"],
        ["sun", 1.0, "1", "{}", None, "=good"],
        [None, 2.5, "x", None, str(10**30), None],
    ]
    lines = "\n\n".join(map(json.dumps, rows))
    assert [row[:6] for row in answer("in.jsonl", "out.parquet", lines)] == expected
    array = answer("in.json", "out.parquet", json.dumps(rows), input_format="table")
    assert [row[:6] for row in array] == expected


def test_repeated_and_empty_headings(answer):
    content = ",text,a,a,a_2,prediction\n0,sun,1,2,3,old\n"
    header, row = answer("in.csv", "out.csv", content)
    assert header == ["", "text", "a", "a", "a_2", "prediction", "prediction_2", "confidence"]
    assert row[:7] == ["0", "sun", "1", "2", "3", "old", "'=good"]
    header, row = answer("in.csv", "out.parquet")
    assert (header[:5], row[:5]) == (["column_0", "text", "a", "a_3", "a_2"], ["0", "sun", *"123"])


def test_inputs_without_a_header(answer):
    rows = answer("in.tsv", "out.csv", "1\tthe storm\n2\t北\n", text_columns=1)
    assert [row[:3] for row in rows[:2]] == [
        ["column_0", "text", "prediction"],
        ["1", "the storm", "bad"],
    ]
    rows = answer("in.txt", "out.csv", " the storm\n\na boat ||| 北\n")
    assert [row[:3] for row in rows] == [
        ["text", "text_b", "prediction"],
        [" the storm", "", "bad"],
        ["", "", ""],
        ["a boat", "北", "007"],
    ]
    assert answer("in.csv", "out.csv", "id,text\n") == [["id", "text", "prediction"]]


@pytest.mark.parametrize(
    ("names", "texts", "content"),
    [
        (["Complaint"], [0], "text,complaint\nsun,the storm\nsun,北\n"),
        ([], [1], "ham,the storm is near\nspam,北 and the old boat\n"),
        ([], [0], "the storm is near,1\n北 and the old boat,0\n"),
        ([], [0], "id,text\n1,the storm\n2,北\n"),
    ],
)
def test_the_columns_of_the_training_need_no_flag(
    answer, predictor, monkeypatch, names, texts, content
):
    record = {"columns": {"text_names": names, "texts": texts, "width": 2}}
    monkeypatch.setattr(predictor.stored.metadata, "own_data", record)
    assert column(answer("in.csv", "out.csv", content), "prediction") == ["bad", "007"]


def test_other_tasks(answer):
    tagger = Predictor(ROOT / "tests/releases/v1/tagger")
    text = "  Zoë and the baker repaired the boat near the river."
    entities = tagger.tag(text)[0]["entities"]
    (stored,) = column(
        answer("in.csv", "out.parquet", f"id,text\n1,{text}\n", model=tagger), "entities"
    )
    assert entities and stored == [pytest.approx(entity) for entity in entities]
    (shown,) = column(answer("in.csv", "out.csv", model=tagger), "entities")
    assert shown.split("; ") == [f"{entity['text']} ({entity['label']})" for entity in entities]

    content = "question,context\nwho?,  the old baker\n,the boat\n"
    rows = answer("in.csv", "out.xlsx", content, model=Predictor(MICRO), task="answer")
    (_, context, found, start, end, _), blank = rows[1:]
    assert context[start:end] == found and found and blank[2:] == [None] * 4


@pytest.mark.parametrize(
    ("output", "content", "words"),
    [
        ("out.xlsx", "id,text\n1," + "😀" * 16_384, "line 2: the cell under 'text' is longer"),
        ("out.xlsx", "text\n" + "sun\n" * 5, "has 5 rows, but Excel holds 4"),
        ("out.xlsx", "id,text\n1,sun\n2,a,b\n3,sun\n", "line 3: the row has 3 cells"),
        ("out.parquet", "text\nsun\n", 'pip install ".[tables]"'),
        ("out.xlsx/a/out.csv", "text\nsun\n", "nothing can be written in"),
        ("in.csv", "text\nsun\n", "also an input"),
    ],
    ids=range(6),
)
def test_a_refusal_comes_before_any_answer_and_loses_nothing(
    answer, predictor, tmp_path, monkeypatch, capsys, output, content, words
):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "pyarrow" else find_spec(n)
    )
    monkeypatch.setattr(table_output, "_MOST_ROWS", 5)
    monkeypatch.setattr(predictor, "classify", lambda *_: pytest.fail("The model has run."))
    (tmp_path / "out.xlsx").write_text("earlier")
    with pytest.raises(SystemExit):
        answer("in.csv", output, content)
    assert words in capsys.readouterr().err
    left = {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()}
    assert left == {"in.csv": content, "out.xlsx": "earlier"}


def test_a_failure_in_writing_leaves_the_earlier_file(answer, monkeypatch, capsys):
    earlier = answer("in.csv", "out.xlsx", "text\nsun\n")
    monkeypatch.setattr(table_output, "_MOST_CHARACTERS", 9)  # the new headings have 10
    with pytest.raises(SystemExit):
        answer("in.csv", "out.xlsx", "text\nstorm\n")
    assert "row 1 of the output is longer" in capsys.readouterr().err
    assert read("out.xlsx") == earlier and sorted(os.listdir()) == ["in.csv", "out.xlsx"]


def test_several_labels_and_scores_with_their_heaviest_words(answer, tmp_path):
    content = "id,text\n1,the sun and storm\n2,the boat\n3,\n"
    model = Predictor(keyword_model(tmp_path / "several", "multi_label"))
    rows = answer("in.csv", "out.parquet", content, model=model)
    assert column(rows, "prediction") == [["bad", "=good"], [], None]
    rows = answer("in.csv", "out.csv", model=model, explain=True)
    assert column(rows, "prediction") == ["bad,=good", "", ""]
    bad, good, other = model.classify("the sun and storm")[0]["probabilities"].values()
    assert float(rows[1][3]) == pytest.approx(min(bad, good, 1 - other), abs=1e-5)
    reasons = [part.partition(" (+")[0] for part in rows[1][4].split("; ")]
    assert rows[0][4] == "heaviest_words" and reasons == ["bad: storm", "=good: sun"]

    model = Predictor(keyword_model(tmp_path / "score", "regression"))
    header, row = answer("in.csv", "out.xlsx", "text\nthe storm\n", model=model, explain=True)
    assert header == ["text", "prediction", "heaviest_words"] and row[2].startswith("storm (-")
    assert row[1] == pytest.approx(model.classify("the storm")[0]["score"], abs=1e-5)


# The classifier's --output_file.


@pytest.mark.parametrize("ending", ["xlsx", "jsonl"])
def test_the_classifier_writes_the_same_table(answer, folder, ending):
    expected = answer("in.csv", f"inference.{ending}", TICKETS)
    flags = {"init_checkpoint": folder, "output_dir": "run", "predict_file": "in.csv"}
    run(run_classifier, do_predict=True, output_file=f"run/out.{ending}", **flags)
    for row, expected_row in zip(read(f"run/out.{ending}"), expected, strict=True):
        assert row == [pytest.approx(cell, abs=1e-5) for cell in expected_row]
    assert column(read("run/test_predictions.tsv"), "row") == list("0123")


def test_the_classifier_gives_back_data_from_python(folder, tmp_path):
    frame = pandas.DataFrame({"id": ["007", "008"], "count": [1, 2], "text": ["storm", None]})
    output = tmp_path / "out.parquet"
    run_classifier.fine_tune(folder, tmp_path / "run", predict=frame, output_file=output)
    assert [row[:4] for row in read(str(output))[1:]] == [
        ["007", 1, "storm", "bad"],
        ["008", 2, None, None],
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"output_file": "out.txt"}, "Let it end in one of .csv"),
        ({"output_file": "new.csv"}, "also an input"),
        ({"output_file": "train1.csv"}, "also an input"),
        ({"output_file": "run/test_results.tsv"}, "would be overwritten"),
        ({"do_predict": False}, "Give that flag and --do_predict"),
        ({"output_file": "out.xlsx"}, "new.csv, line 2: the cell under 'text' is longer"),
    ],
)
def test_the_classifier_refuses_before_it_trains(
    folder, tmp_path, monkeypatch, capsys, flags, words
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_classifier.Run, "load_model", lambda *_, **__: pytest.fail("Too late."))
    (tmp_path / "train1.csv").write_text("text,label\n" + "storm,a\nsun,b\n" * 20)
    (tmp_path / "new.csv").write_text("id,text\n1," + "a" * 40_000)
    usual = {"init_checkpoint": folder, "output_dir": "run", "output_file": "out.csv"}
    usual |= {
        "do_train": True,
        "train_file": "train1.csv",
        "do_predict": True,
        "predict_file": "new.csv",
    }
    assert words in refusal(capsys, run_classifier, **usual | flags)
