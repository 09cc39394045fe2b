"""What is chosen for a table that comes with no flag, and training on several files."""

import collections
import csv
import io
import json
import random

import pandas as pd
import pytest

from bertlib.data import files, python_data
from bertlib.data.table_files import Options
from bertlib.errors import UserError
from bertlib.tasks.classification.own_data import OwnData, TableSettings
from bertlib.tasks.classification.sources import SourceSettings
from bertlib.tasks.tagging import reading, splits

COUNT = 60
WORDS = ["card", "late", "parcel", "broken", "refund", "please", "never", "came", "thanks", "lost"]


def prose(seed, words=WORDS, space=" ", length=7, count=COUNT):
    rng = random.Random(seed)
    return [space.join(rng.choices(words, k=length)) for _ in range(count)]


def cycled(*values, count=COUNT):
    return [values[at % len(values)] for at in range(count)]


def each(form):
    return [form.format(at + 1, at % 9 + 1) for at in range(COUNT)]


TEXTS, OTHERS = prose(0), prose(1)
JAPANESE = prose(2, ["部屋が", "とても", "広い", "朝食は", "残念", "でした"], "")
THAI = prose(3, ["อาหาร", "อร่อย", "มาก", "ห้อง", "สะอาด"], "")
CLASSES = cycled("billing", "delivery", "other")
MOODS = cycled("good", "good", "bad", "bad")
ASIDES = {
    "Nr": each("{}"),
    "laufend": each("{:.2E}"),
    "Vorgang": each("T-{:04}"),
    "Kunden-Nr.": each("{1}"),
    "Eingang": each("0{1}.05.2024"),
    "stamp": each("2024-05-0{1} 10:30:00"),
    "sent": each("May {1}, 2024"),
    "受付": each("2024年5月{1}日"),
    "jaar": cycled(2023, 2024),
    "Absender": each("user{1}@example.com"),
    "link": each("https://example.com/{1}"),
    "export": cycled("version one of the export"),
    "part": cycled("train", "train", "test"),
    "fold": cycled(0, 1),
    "createdAt": cycled("Monday", "Friday"),
    "handle": prose(4, space=""),
    "who": [name.title() for name in prose(5, length=3)],
    "remark": [*OTHERS[:5], *[""] * (COUNT - 5)],
    "blank": cycled(""),
}


def table(columns, header=True, delimiter=","):
    out = io.StringIO()
    rows = list(zip(*columns.values(), strict=True))
    csv.writer(out, delimiter=delimiter).writerows([list(columns), *rows] if header else rows)
    return out.getvalue()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def load(content=None, stored=None, needs_dev=False, seed=1, **flags):
    if content is not None:
        flags["train_file"] = write("t.csv", table(content) if type(content) is dict else content)
    record = stored and json.loads(json.dumps(stored.record()))
    return OwnData(TableSettings(**flags), record, seed, is_automatic=True, needs_dev=needs_dev)


def rows(data, kind="train"):
    return [row[:3] for row in data.rows(kind)]


def singles(texts, labels):
    return [(text, None, label) for text, label in zip(texts, labels, strict=True)]


def check(content, expected, **flags):
    """The first command finds these rows, and so do the later ones."""
    data = load(content, **flags)
    assert rows(data) == expected
    resumed = load(content, stored=data, **flags)
    assert rows(resumed) == expected and not resumed.choices
    assert resumed.record()["labels"] == data.record()["labels"]
    later = load(stored=data, eval_file="t.csv", predict_file="t.csv")
    assert rows(later, "dev") == expected
    assert [row[:2] for row in rows(later, "test")] == [row[:2] for row in expected]
    return data


@pytest.mark.parametrize(
    ("names", "texts", "labels"),
    [
        (("text", "category"), TEXTS, CLASSES),
        (("Betreff", "Kategorie"), cycled("Rechnung falsch", "Paket weg", "Frage", "Dank"), MOODS),
        (("レビュー", "評価"), JAPANESE, cycled("1", "3", "5")),
        (("ข้อความ", "ประเภท"), THAI, cycled("ดี", "แย่")),
        (("viesti", "luokka"), TEXTS, sorted(CLASSES)),
        (("viesti", "luokka"), cycled(*TEXTS[:6]), CLASSES),
        (("viesti", "label"), TEXTS, CLASSES),
        (("sana", "kieli"), prose(6, space=""), CLASSES),
        (("What did you think of us?", "Which team should see this?"), TEXTS, CLASSES),
        (("complaint", "product"), TEXTS, cycled("Credit card or prepaid card", "Loan for a car")),
        (("text", "intent_id"), TEXTS, cycled(*map(str, range(30)))),
        (("text", "language"), TEXTS, cycled("de", "fi")),
        (("text", "spam"), TEXTS, cycled("spam", "ham")),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_text_and_a_label_under_any_names(names, texts, labels, step):
    columns = dict(list(zip(names, (texts, labels), strict=True))[::step])
    check(columns, singles(texts, labels))


@pytest.mark.parametrize("aside", [*ASIDES, None])
def test_other_columns_are_neither_text_nor_label(aside):
    asides = {aside: ASIDES[aside]} if aside else ASIDES
    check({**asides, "viesti": TEXTS, "luokka": CLASSES}, singles(TEXTS, CLASSES))
    with pytest.raises(UserError, match="no column looks like the label.*--label_column"):
        load({**asides, "viesti": TEXTS})


@pytest.mark.parametrize(
    "others",
    [
        {"category_id": cycled(7, 8, 9)},
        {"language": cycled("de", "fi")},
        {"topic": cycled("banks")},
    ],
)
def test_a_named_label_wins_over_its_numbers_and_over_asides(others):
    check({"text": TEXTS, **others, "category": CLASSES}, singles(TEXTS, CLASSES))


def test_usual_names_win():
    data = check(
        {"a": OTHERS, "text": TEXTS, "b": MOODS, "label": CLASSES}, singles(TEXTS, CLASSES)
    )
    assert data.choices == [
        ("Columns", "texts from column 'text', labels from column 'label': by the usual names"),
        ("Problem", "classification: each row has one of 3 classes"),
        ("Held out", "none: there are only 60 rows"),
    ]
    flags = {"text_columns": "a", "label_column": "b", "problem_type": "classification"}
    assert not load(train_file="t.csv", eval_fraction=0, **flags).choices


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"a": CLASSES, "b": TEXTS}, {}),
        ({"a": TEXTS, "b": CLASSES, "c": ASIDES["handle"]}, {}),
        ({"a": each("{}"), "b": CLASSES, "c": TEXTS}, {}),
        ({"a": MOODS, "b": CLASSES, "c": TEXTS}, {"label_column": "1"}),
        ({"a": OTHERS, "b": CLASSES, "c": TEXTS}, {"text_columns": "2"}),
    ],
)
@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_table_without_a_header(columns, flags, delimiter):
    check(table(columns, header=False, delimiter=delimiter), singles(TEXTS, CLASSES), **flags)


def test_lists_of_numbers_without_a_header():
    cells = ["0,2,11", *cycled("0", "2", "11", "2,11", "0,11", count=COUNT - 1)]
    columns = {"a": ["Oh", *TEXTS[1:]], "b": cells, "c": ASIDES["handle"]}
    expected = singles(columns["a"], [tuple(cell.split(",")) for cell in cells])
    check(table(columns, header=False, delimiter="\t"), expected)


@pytest.mark.parametrize("title", ["Tickets\n\n", "Tickets,2024\n", "Tickets,May,2024\n"])
def test_a_title_above_the_header(title):
    check(title + table({"Betreff": TEXTS, "Kategorie": CLASSES}), singles(TEXTS, CLASSES))


def test_a_title_without_a_header_is_no_class():
    with pytest.raises(UserError, match="line 1: 'Tickets' seems to be a title"):
        load("Tickets,\n" + table({"a": CLASSES, "b": TEXTS}, header=False))


def test_a_first_row_that_could_be_either():
    labels = ["rare", "rarer", *CLASSES[2:]]
    content = table({"a": TEXTS, "b": labels}, header=False)
    with pytest.raises(UserError, match="--header or --noheader"):
        load(content)
    assert rows(load(content, header=False)) == singles(TEXTS, labels)
    assert len(rows(load(content, header=True))) == COUNT - 1


@pytest.mark.parametrize(
    ("names", "first"),
    [
        (("Frage", "Antwort"), OTHERS),
        (("eka", "toka"), cycled(*OTHERS[:20])),
        (("query", "text"), OTHERS),
        (("text", "text_pair"), OTHERS),
        (("文1", "文2"), JAPANESE),
    ],
)
def test_two_columns_of_prose_are_a_pair(names, first):
    columns = {"id": each("{}"), names[0]: first, names[1]: TEXTS, "tulos": MOODS}
    check(columns, list(zip(first, TEXTS, MOODS, strict=True)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": TEXTS, "team": CLASSES, "mood": MOODS}, "'team', 'mood' could be the label"),
        ({"text": TEXTS, "category": CLASSES, "priority": MOODS}, "'category', 'priority'"),
        ({"text": TEXTS, "topic_name": CLASSES, "sentiment": MOODS}, "'topic_name', 'sentiment'"),
        ({"text": TEXTS, "team": CLASSES, "urgent": cycled(0, 1)}, "'team', 'urgent'.*--label_col"),
        ({"question": TEXTS, "subject": CLASSES, "level": MOODS}, "'subject', 'level'"),
        ({"a": TEXTS, "b": OTHERS, "c": prose(7), "d": MOODS}, "'a', 'b', 'c'.*--text_columns"),
        ({"a": TEXTS, "b": prose(7, length=2), "d": MOODS}, "'a', 'b' could be the text"),
        ({"a": each("T-{}"), "b": MOODS}, "no column looks like the text"),
        ({"text": TEXTS, "n": cycled(*range(30))}, "scores or classes.*--problem_type"),
        ({"text": TEXTS, "n": cycled("1", "2", "3", "1,2", "2,3")}, "--problem_type=.*multi_label"),
        ({"text": TEXTS, "n": cycled("Food", "Drink", "Food, Drink")}, "--problem_type=multi"),
    ],
)
def test_a_doubt_is_a_refusal(columns, message):
    with pytest.raises(UserError, match=message):
        load(columns)


def test_nothing_is_guessed_unless_it_is_automatic():
    settings = TableSettings(train_file=write("t.csv", table({"text": TEXTS, "team": CLASSES})))
    with pytest.raises(UserError, match="which column holds the label"):
        OwnData(settings, None, 1)


LISTS = cycled(("a",), ("a", "b"), ("b", "c"), ("c",), ("b",), ())


@pytest.mark.parametrize(
    "spell", [",".join, ", ".join, "|".join, "; ".join, list, json.dumps], ids=range(6)
)
@pytest.mark.parametrize("name", ["labels", "aiheet"])
def test_several_labels_in_a_cell(spell, name):
    check({"text": TEXTS, name: list(map(spell, LISTS))}, singles(TEXTS, LISTS))


def test_lists_in_json_and_parquet():
    frame = pd.DataFrame({"viesti": TEXTS, "meta": cycled({"a": 1}), "aiheet": map(list, LISTS)})
    for content in frame.to_json(orient="records", lines=True), frame.to_parquet():
        check(content, singles(TEXTS, LISTS))


@pytest.mark.parametrize("flags", [{}, {"label_column": "a,b,c"}])
def test_a_column_for_each_label(flags):
    ticks = {name: [int(name in own) for own in LISTS] for name in "abc"}
    check({"id": each("{}"), "viesti": TEXTS, **ticks}, singles(TEXTS, LISTS), **flags)
    with pytest.raises(UserError, match="'a', 'b', 'c'.*--label_column"):
        load(train_file="t.csv", problem_type="classification", **flags)


def test_a_label_column_with_a_comma_in_its_name():
    columns = {"text": TEXTS, "a,b": CLASSES, "c": MOODS}
    check(columns, singles(TEXTS, CLASSES), label_column="a,b")


@pytest.mark.parametrize(
    "classes",
    [
        ["Food, Drink", "Travel", "Home, Garden"],
        ["Food, Drink", "Drink", "Travel"],
        ["Billing", "Billing|Refund", "Billing|Other", "Tech", "Tech|Login", "Tech|Other"],
        ["Yes", "No", "Yes, often", "No, never"],
        ["[18, 25]", "[26, 40]"],
        ["1", "2", "3", "4", "5"],
        ["1.1", "1.2", "2.1"],
    ],
    ids=lambda classes: classes[0],
)
def test_classes_that_resemble_lists_or_scores(classes):
    check({"text": TEXTS, "category": cycled(*classes)}, singles(TEXTS, cycled(*classes)))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("arvo", [f"{at / 7:.2f}" for at in range(COUNT)]),
        ("arvo", [f"{at / 10:.1f}".replace(".", ",") for at in range(COUNT)]),
        ("arvo", cycled("1", "1,5", "2", "2,5", "5")),
        ("Punkte", each("{}")),
        ("score", cycled("0.2", "0.4", "1")),
    ],
)
def test_scores(name, cells):
    scores = [float(cell.replace(",", ".")) for cell in cells]
    assert check({"text": TEXTS, name: cells}, singles(TEXTS, scores)).problem_type == "regression"


def numbered(count, classes):
    return {"text": [f"row {at}" for at in range(count)], "label": cycled(*classes, count=count)}


@pytest.mark.parametrize(
    ("count", "classes", "flags", "held_out"),
    [
        (400, 2, {}, 40),
        (399, 2, {}, 0),
        (400, 21, {}, 0),
        (11_000, 2, {}, 1000),
        (100, 2, {"needs_dev": True}, 20),
        (400, 2, {"needs_dev": True}, 40),
        (400, 2, {"eval_fraction": 0}, 0),
        (400, 2, {"eval_fraction": 0.5}, 200),
    ],
)
def test_the_held_out_share(count, classes, flags, held_out):
    data = load(numbered(count, range(classes)), **flags)
    later = load(train_file="t.csv", stored=data, seed=2, needs_dev=True)
    assert data.has("dev") == later.has("dev") == bool(held_out)
    assert rows(data) == rows(later) and len(rows(data)) == count - held_out
    if held_out:
        counts = collections.Counter(label for *_, label in rows(later, "dev"))
        assert counts == {"0": held_out / 2, "1": held_out / 2}


def test_a_table_that_has_grown_holds_out_the_same_old_rows():
    old = load(numbered(400, "01"))
    write("new.csv", table({"text": TEXTS, "label": cycled("2")}))
    grown = rows(load(train_file="new.csv,t.csv"), "dev")
    assert [row for row in grown if row[2] != "2"] == rows(old, "dev")
    assert rows(load(train_file="t.csv", seed=2), "dev") != rows(old, "dev")


def test_a_new_label_alone_is_refused_with_the_remedy():
    path = write("new.csv", table({"text": TEXTS, "category": cycled("new")}))
    settings = SourceSettings(train_file=path, init_checkpoint="model")
    with pytest.raises(UserError, match="only the label 'new'.*--train_file=old.csv,new.csv"):
        OwnData(settings, None, 1, is_automatic=True)


def test_where_no_split_is_possible_none_is_made():
    data = load({"text": cycled("a", "b", count=400), "label": cycled(0, 1, count=400)})
    assert not data.has("dev") and data.choices[-1][1].startswith("none: copies")


def test_copies_in_the_eval_file_are_counted(capsys):
    dev = write("dev.csv", "text,label\nROW  1,0\nrow 2,1\nnew,0\n")
    data = load(numbered(400, "01"), eval_file=dev)
    assert (len(rows(data)), len(rows(data, "dev"))) == (400, 3)
    assert capsys.readouterr().err.count("dev.csv: 2 of its 3 rows are copies") == 1
    load(numbered(400, "01"), eval_file=write("dev.csv", "text,label\nnew,0\n"))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("b.csv,a.csv", "b.csv a.csv"),
        ("b.csv, a.csv,", "b.csv a.csv"),
        ("?.csv", "a.csv b.csv"),
        ("b.csv,./b.csv,?.csv", "b.csv a.csv"),
        ("a,b.csv", "a,b.csv"),
        ("[a].csv", "[a].csv"),
        ("a.csv,a,b.csv,[a].csv", "a.csv a,b.csv [a].csv"),
    ],
)
def test_the_files_that_a_flag_names(value, expected):
    for name in "b.csv", "a.csv", "a,b.csv", "[a].csv":
        write(name, "")
    assert files.training_files(value, None, None) == expected.split()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train_file": "a.csv,*.tsv"}, r"no file matches \*.tsv"),
        ({"train_file": "a.csv,c.csv"}, "no file matches c.csv"),
        ({"train_file": "*.csv", "eval_file": "./b.csv"}, "also matches the --eval_file, b.csv"),
        ({"train_file": "*.csv", "predict_file": "a.csv"}, "also matches the --predict_file"),
        ({"train_file": "a.csv,b.csv"}, "b.csv, line 3: the label 'Good' differs from 'good'"),
        ({"train_file": "a.csv,other.txt"}, "other.txt has no column 'label'"),
        ({"train_file": "bare.txt,a.csv"}, "only one has a header"),
        ({"train_file": "bare.txt,turned.txt"}, "different columns"),
    ],
)
def test_faults_in_several_files(flags, message):
    write("a.csv", "text,label\nx,good\ny,bad\n")
    write("b.csv", "text,label\nz,bad\nw,Good\n")
    write("other.txt", "text,mood\nz,bad\n")
    write("bare.txt", table({"a": TEXTS, "b": MOODS}, header=False))
    write("turned.txt", table({"b": MOODS, "a": TEXTS}, header=False))
    with pytest.raises(UserError, match=message):
        load(**flags)


def test_files_of_several_forms_with_a_class_each():
    write("1.csv", table({"Nr": each("{}"), "viesti": TEXTS, "luokka": cycled("a")}))
    second = table({"Luokka": cycled("b"), "Viesti": OTHERS}, delimiter=";")
    write("2.txt", second.encode("utf-16"))
    write("3.parquet", pd.DataFrame({"viesti": THAI, "luokka": "c", "NR": 7}).to_parquet())
    data = load(train_file="[123].*", keep_columns="*")
    expected = singles(TEXTS + OTHERS + THAI, sorted("abc" * COUNT))
    assert rows(data) == rows(load(train_file="[123].*", stored=data)) == expected
    second_row = list(data.rows("train"))[COUNT]
    assert second_row.place == "2.txt, line 2"
    assert second_row.kept == {"Nr": "", "viesti": OTHERS[0], "luokka": "b"}


def test_the_problem_and_decimal_marks_are_told_from_all_files():
    write("a.csv", "text;score\nx;1,250\n")
    write("b.csv", "text;score\ny;3,7\nz;0,1\n")
    write("c.csv", "text,score\nw,2.125\nv,0.5\n")
    assert [label for *_, label in rows(load(train_file="[ab].csv"))] == [1.25, 3.7, 0.1]
    assert [label for *_, label in rows(load(train_file="[bc].csv"))] == [3.7, 0.1, 2.125, 0.5]
    write("a.csv", "text,label\nx,a\ny,b\n")
    write("b.csv", "text,label\nz,a|b\n")
    assert [label for *_, label in rows(load(train_file="[ab].csv"))] == [
        ("a",),
        ("b",),
        ("a", "b"),
    ]


def test_copies_in_two_files_stay_on_one_side():
    for name in "a.csv", "b.csv":
        write(name, table(numbered(200, "01")))
    data = load(train_file="a.csv,b.csv")
    assert len(rows(data, "dev")) == 40 and set(rows(data)).isdisjoint(rows(data, "dev"))


def test_a_list_of_files_from_python(tmp_path):
    paths = [write("a,1.csv", "text,label\nx,a\n"), tmp_path / write("b", "text,label\ny,b\n")]
    for values in (
        python_data.data_settings({}, train=paths),
        python_data.data_settings({"train_file": paths}),
    ):
        assert rows(load(train_file=values["train_file"])) == singles("xy", "ab")


def tagged(*paths):
    return reading.read(list(paths), True, None, Options())


def conll(count):
    kinds = cycled("B-PER", "B-LOC", "O", "O", count=count)
    return "".join(f"w{at} {kind}\nsaid O\n\n" for at, kind in enumerate(kinds))


def test_a_tagger_reads_several_files():
    write("a.conll", conll(2))
    write("b.jsonl", '\n{"ner_tags": ["O", "B-ORG"], "tokens": ["at", "Acme"]}\n')
    file = tagged("a.conll", "b.jsonl")
    assert file.tag_places()["B-ORG"] == "b.jsonl, line 2"
    lines = file.as_conll([["O", "O"]] * 3).splitlines()
    assert (lines[0], lines[-2]) == ("w0\tB-PER\tO", "Acme\tB-ORG\tO")


def test_a_tagger_holds_out_each_kind_of_entity(capsys):
    file = tagged(write("a.conll", conll(400)), write("b.conll", conll(400) + "Acme B-ORG\n"))
    train, dev, record, choice = splits.hold_out(file, None, 1, None, False)
    counts = collections.Counter(sentence.tags[0] for sentence in dev.sentences)
    assert counts == {"B-PER": 20, "B-LOC": 20, "O": 40} and choice.startswith("80 of 801")
    assert len(dev.as_conll([["O", "O"]] * 80).splitlines()) == 240
    splits.warn_of_copies(train, dev)
    assert not capsys.readouterr().err
    splits.warn_of_copies(file, dev)
    assert "80 of its 80 rows" in capsys.readouterr().err
    assert splits.hold_out(file, json.loads(json.dumps(record)), 2, None, False)[1:] == (
        dev,
        record,
        "",
    )


def test_a_small_tagged_file_gives_up_sentences_only_if_asked():
    file = tagged(write("a.conll", conll(40)))
    whole = splits.hold_out(file, None, 1, None, False)
    assert whole[:2] == splits.hold_out(file, whole.record, 1, None, True)[:2] == (file, None)
    assert len(splits.hold_out(file, None, 1, None, True).dev.sentences) == 8
    with pytest.raises(UserError, match="has seen rows"):
        splits.hold_out(file, whole.record, 1, 0.1, True)
