"""Each form that tagged sentences are saved in gives the same words and tags."""

import csv
import io
import json
import random
import re

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from bertlib.data import files
from bertlib.data.table_files import Options
from bertlib.evaluation import entities
from bertlib.tasks.tagging import reading, splits

WORDS = ["Zoë", "left", "北", "word", "tag", "#", "#a", ",", ";", '"', "'s", "1/2", "/", "a_b", "7"]
WORDS += ["|", "[]", "...", "None", "\\"]
TAGS = ["O", "O", "O", "B-PER", "I-PER", "B-a_b"]


def read(content, needs_tags=True, name="words.txt", **columns):
    def find_words(text):
        return [match.span() for match in re.finditer(r"\w+|\S", text)]

    content = content if isinstance(content, bytes) else content.encode()
    path = files.MemoryFile.holding(content, name)
    return reading.read(path, needs_tags, find_words, Options(), **columns)


def contents(file):
    return [(sentence.words, sentence.tags) for sentence in file.sentences]


def saved(write, **options):
    write(content := io.BytesIO(), **options)
    return content.getvalue()


def by_word(sentences, line, before=""):
    return "\n".join(
        before.format(s=s)
        + "".join(
            line.format(s=s, n=n, w=w, t=t) + "\n"
            for n, (w, t) in enumerate(zip(*pair, strict=True), 1)
        )
        for s, pair in enumerate(sentences, 1)
    )


def word_rows(sentences, names=("sentence_id", "words", "labels"), is_first_only=False):
    rows = [
        ("" if is_first_only and at else f"Sentence: {number}", word, tag)
        for number, (words, tags) in enumerate(sentences)
        for at, (word, tag) in enumerate(zip(words, tags, strict=True))
    ]
    return pd.DataFrame(rows, columns=names)


def sentence_rows(sentences, cell=list):
    rows = [(at, cell(tags), cell(words)) for at, (words, tags) in enumerate(sentences)]
    return pd.DataFrame(rows, columns=["id", "ner_tags", "tokens"])


def joined(sentences, mark):
    return "\n".join(" ".join(map(mark.join, zip(*pair, strict=True))) for pair in sentences)


FORMS = {
    "comments": lambda s: by_word(s, "{w} {t}", "# id {s}\n#doc {s}\n# note\n"),
    "comments with tabs": lambda s: by_word(s, "{w} _ _ {t}", "# id {s}\tdomain=en\n"),
    "tags first": lambda s: by_word(s, "{t}\t{w}"),
    "CoNLL-U": lambda s: by_word(s, "{n}\t{w}\t_\t{t}" + "\t_" * 6, "# sent_id = {s}\n"),
    "CoNLL-U with long ids": lambda s: by_word(s, "s{s}-{n}\t{w}\t_\t{t}" + "\t_" * 6),
    "counted words": lambda s: by_word(s, "{n} {w} {t}").replace("\n\n", "\n"),
    "ids without a header": lambda s: by_word(s, "{s}\t{w}\t{t}").replace("\n\n", "\n"),
    "ids last without a header": lambda s: by_word(s, "{w}\t{t}\t{s}").replace("\n\n", "\n"),
    "ids of letters": lambda s: re.sub(
        r"(?m)^\n?(\d)", lambda m: "xqzkwvy"[int(m[1]) - 1], by_word(s, "{s}\t{w}\t{t}")
    ),
    "halves": lambda s: "".join(f"{' '.join(w)} ||| {' '.join(t)}\n" for w, t in s),
    "joined between tabs": lambda s: joined(s, "/").replace(" ", "\t"),
    "ids": lambda s: word_rows(s).to_csv(),
    "ids last": lambda s: word_rows(s).iloc[:, ::-1].to_csv(index=False, sep=";"),
    "ids between tabs": lambda s: word_rows(s).to_csv(index=False, sep="\t"),
    "ids in quotes": lambda s: word_rows(s).to_csv(sep="\t", quoting=csv.QUOTE_ALL),
    "ids under a title": lambda s: "My data\n\n" + word_rows(s).to_csv(index=False),
    "ids under other names": lambda s: word_rows(s, ("Satz", "Wort", "Art")).to_csv(index=False),
    "first rows": lambda s: word_rows(s, ("Sentence #", "Word", "Tag"), True).to_csv(index=False),
    "ids in JSON": lambda s: word_rows(s).to_json(orient="records", lines=True),
    "ids in Excel": lambda s: saved(word_rows(s).to_excel, index=False),
    "two cells": lambda s: "".join(f"{' '.join(w)}\t{' '.join(t)}\n" for w, t in s),
    "tags with commas": lambda s: "".join(f"{' '.join(w)}\t{','.join(t)}\n" for w, t in s),
    "two cells in CSV": lambda s: sentence_rows(s, " ".join).to_csv(index=False),
    "printed lists": lambda s: sentence_rows(s).to_csv(index=False),
    "printed arrays": lambda s: sentence_rows(s, np.array).to_csv(index=False),
    "printed arrays between tabs": lambda s: sentence_rows(s, np.array).to_csv(sep="\t"),
    "JSON Lines": lambda s: sentence_rows(s).to_json(orient="records", lines=True),
    "JSON array": lambda s: sentence_rows(s).to_json(orient="records"),
    "Parquet": lambda s: saved(sentence_rows(s).to_parquet),
    **{
        f"a{mark}O": lambda s, mark=mark: joined(s, mark)
        for mark in ("/", "|", "_", "\\", "::", "-")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_random_sentences_are_read_back(form):
    rng = random.Random(form)
    for _ in range(3 if "Excel" in form else 25):
        lengths = [rng.choice([1, 2, 5, 9, 20]) for _ in range(6)] + [8]
        sentences = [(rng.choices(WORDS, k=k), rng.choices(TAGS, k=k)) for k in lengths]
        content = FORMS[form](sentences)
        if isinstance(content, str):
            content = content.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
            content = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert contents(read(content)) == sentences, content


@pytest.mark.parametrize("marks", ["BI", "BIES", "BILU", "BMES"])
@pytest.mark.parametrize("spelling", ["{k}-{m}", "{k}_{m}", "{m}-{k}"])
def test_random_tags_get_their_usual_spelling(marks, spelling):
    rng = random.Random(marks + spelling)
    for outside in "O0o":
        pairs = [("B", "PER")] + [(rng.choice(marks), rng.choice(["a-b", "LOC"])) for _ in range(9)]
        tags = [outside, *(spelling.format(m=mark, k=kind) for mark, kind in pairs)]
        usual = ["O", *map("-".join, pairs)]
        file = read("".join(f"a {tag}\n" for tag in tags))
        assert set(splits.for_training(file, (), False, False)) == set(usual)
        assert file.sentences[0].tags == usual
        # A model that was stored with the other spelling keeps it, and is scored rightly.
        splits.respell(file, tags)
        assert file.sentences[0].tags == tags
        assert entities.Scheme(tags).entities(tags) == entities.Scheme(usual).entities(usual)


@pytest.mark.parametrize("tags", ["0 1 2", "NN NN-S VB PRON-I", "SIZE-S SIZE-M SIZE-L O", "a o u"])
def test_tags_that_only_resemble_a_scheme_stay(tags):
    file = read("".join(f"a {tag}\n" for tag in tags.split()))
    assert set(splits.for_training(file, (), False, False)) == set(tags.split())


def test_the_model_shows_what_a_lone_zero_means():
    splits.respell(file := read("a 0\nb 0\n"), ["O", "PER"])
    assert contents(file) == [(["a", "b"], ["O", "O"])]


def test_numbers_as_tags_are_named_or_warned_of(capsys):
    table = pyarrow.table({"tokens": [["a", "b"]], "ner_tags": [[1, 0]]})
    notes = {"info": {"features": {"ner_tags": {"feature": {"names": ["O", "B-PER"]}}}}}
    for metadata, tags in ({"huggingface": json.dumps(notes)}, ["B-PER", "O"]), ({}, ["1", "0"]):
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), out := io.BytesIO())
        splits.for_training(file := read(out.getvalue()), (), False, False)
        assert contents(file) == [(["a", "b"], tags)]
        assert ("the tags are numbers" in capsys.readouterr().err) == (not metadata)


TEXT = " Zoë Marlow left, too"
SPAN = {"start": 1, "end": 11}
ANNOTATED = [
    {"id": 4, "text": TEXT, "label": [[1, 11, "PER"]], "Comments": []},
    {"text": TEXT, "entities": [{"start_offset": 1, "end_offset": 12, "label": "PER"}]},
    {"text": TEXT, "label": [SPAN | {"text": "Zoë Marlow", "labels": ["PER"]}]},
    {
        "data": {"text": TEXT},
        "annotations": [{"result": [{"value": SPAN | {"labels": ["PER"]}}, {"type": "relation"}]}],
    },
    {"text": TEXT, "ents": [SPAN | {"label": "PER"}], "tokens": [{"id": 0}], "spans": {}},
    {"text": TEXT, "tokens": TEXT.split(), "spans": [SPAN | {"label": "PER"}]},
    [TEXT, {"entities": [[1, 11, "PER"]]}],
    {"text": TEXT, "label": [[1.0, 11.0, "PER"]]},
]


@pytest.mark.parametrize("row", ANNOTATED)
def test_spans_become_tags(row, capsys):
    expected = (["Zoë", "Marlow", "left", ",", "too"], ["B-PER", "I-PER", "O", "O", "O"])
    assert contents(read(json.dumps(row), name="a.jsonl")) == [expected]
    assert contents(read(json.dumps([row, row], indent=1))) == [expected] * 2
    assert not capsys.readouterr().err


@pytest.mark.parametrize("form", ["jsonl", "csv", "tsv"])
def test_random_spans_are_read_back(form):
    rng = random.Random(form)
    for _ in range(30):
        rows, expected = [], []
        for _ in range(3):
            text, spans, tags = "", [], []
            for kind in ["a b", *rng.choices(["PER", None], k=rng.randrange(5))]:
                words = rng.choices(["Zoë", "😀", '"', ",", "北", "7"], k=rng.randint(1, 3))
                phrase = rng.choice([" ", "\t", "\n", "\xa0"]).join(words)
                spans += [[len(text), len(text + phrase), kind]] if kind else []
                tags += [f"{'BI'[at > 0]}-{kind}" if kind else "O" for at in range(len(words))]
                text += phrase + " "
            rows.append({"text": text, "label": spans})
            expected.append((text.split(), tags))
        frame = pd.DataFrame(rows)
        content = frame.to_json(orient="records", lines=True, force_ascii=False)
        if form != "jsonl":
            content = frame.to_csv(index=False, sep="," if form == "csv" else "\t")
        content = content.replace("\n", rng.choice(["\n", "\r\n"]))
        encoded = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert contents(read(encoded, name=f"a.{form}")) == expected, content


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"text": "Zoe left", "label": [{"start": 1, "end": 6, "text": "Al", "label": "a"}]},
            "does not hold",
        ),
        ({"text": "{'text': 'Zoe left'}", "label": [[0, 3, "PER"]]}, "a printed object"),
    ],
)
def test_spans_of_another_text_are_refused(row, message):
    with pytest.raises(ValueError, match=message):
        read(json.dumps(row), name="a.jsonl")


def test_spans_that_do_not_fit_are_reported(capsys):
    file = read("text,label\nZoe Marlow left,\"[(1, 10, 'PER'), (4, 10, 'LOC')]\"\nNo,[]\n")
    assert [sentence.tags for sentence in file.sentences] == [["B-PER", "I-PER", "O"], ["O"]]
    messages = capsys.readouterr().err
    assert re.search("1 span.* do not fall on token edges.*line 2, 'oe Marlow'", messages)
    assert re.search("1 span.* overlap a longer one.*line 2, 'Marlow'", messages)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Zoe left, too\n\n#1 again\n"),
        ("a.csv", 'text\n"Zoe left, too"\n#1 again\n'),
        ("a.tsv", "id\ttext\n1\tZoe left, too\n2\t#1 again\n"),
        ("a.jsonl", '{"text": "Zoe left, too", "id": 1}\n{"text": "#1 again", "id": 2}\n'),
    ],
)
def test_raw_text_is_cut_into_words(name, content):
    file = read(content, False, name)
    assert contents(file) == [(["Zoe", "left", ",", "too"], []), (["#", "1", "again"], [])]
    predicted = [["O", "B-a", "I-a", "O"], ["O"] * 3]
    assert file.as_conll(predicted).startswith("Zoe\tO\nleft\tB-a\n,\tI-a\ntoo\tO\n\n#\tO\n")
    first = json.loads(file.as_spans(predicted, entities.Scheme(["B-a"])).splitlines()[0])
    assert first["entities"] == [{"text": "left,", "label": "a", "start": 4, "end": 9}]


@pytest.mark.parametrize("text", ["Zoe is in NYC\n", "Zoe left .\n" * 30, "北京很大。\n"])
def test_raw_text_may_resemble_columns(text):
    assert [sentence.text for sentence in read(text, False).sentences] == text.splitlines()


def test_positions_under_headings_do_not_carry_over():
    trained = read("id,word,tag\n1,a,O\n").columns
    assert contents(read("b NN O\n", trained=trained)) == [(["b"], ["O"])]


def test_headings_of_training_are_found_in_any_order():
    trained = read("word,pos,ner\na,NN,O\n", tag_column=1).columns
    assert contents(read("POS,ner,word\nVB,O,b\n", trained=trained)) == [(["b"], ["VB"])]


@pytest.mark.parametrize("form", ["{kind}.{at}", "{at}.{kind}", "{kind}/{at}", "{at}:{kind}"])
def test_other_marks_between_a_tag_and_its_place(form):
    begin, inside = (form.format(kind="PER", at=at) for at in "BI")
    file = read(f"Zoe\t{begin}\nAli\t{inside}\nleft\tO\n")
    splits.respell(file)
    assert file.sentences[0].tags == ["B-PER", "I-PER", "O"]


def test_printed_pandas_arrays():
    sentences = [(["Zoe", "left"] * 20, ["B-PER", "O"] * 20), (["Go", "home"], ["O", "O"])]
    table = sentence_rows(sentences, lambda items: str(pd.array(items, "string")))
    assert contents(read(saved(table.to_csv, index=False), name="a.csv")) == sentences


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.tsv", "\t")])
def test_spans_count_the_spaces_that_begin_a_cell(name, mark, quoting):
    table = pd.DataFrame({"text": ["    Zoe left", "Al ran"]})
    table["label"] = ['[[4, 7, "PER"]]', '[[0, 2, "PER"]]']
    file = read(saved(table.to_csv, index=False, sep=mark, quoting=quoting), name=name)
    assert [sentence.tags for sentence in file.sentences] == [["B-PER", "O"]] * 2


@pytest.mark.parametrize(
    "text", ["Zoe left Paris\nAl ran home\nWe met Bo", "Zoe left\nAl ran\nWe met"]
)
def test_raw_lines_with_as_many_words_each_are_no_columns(text):
    file = read(text, needs_tags=False)
    assert [sentence.text for sentence in file.sentences] == text.split("\n")
