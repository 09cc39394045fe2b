"""What a sentence encoder learns from tables in the shapes that users have."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from bertlib.data.files import MemoryFile
from bertlib.errors import UserError
from bertlib.settings import setting
from bertlib.tasks.embedding import reading

CASES = ROOT / "tests" / "cases"


def settings_for(name, **flags):
    """`name` is a case's file, or the content itself."""
    path = MemoryFile.holding(name.encode(), "a.csv") if "\n" in name else str(CASES / name)
    return reading.DataSettings(train_file=path, **flags)


def read(name, **flags):
    data, _ = reading.read_splits(settings_for(name, **flags), True, False)
    return data.kind, data.rows, data.labels


@pytest.mark.parametrize("printer", [None, json.dumps, np.array, tuple])
def test_printed_lists_of_texts(printer):
    name = "pairs-printed-lists/lists.csv"
    if printer:
        frame = pd.read_json(CASES / "pairs-printed-lists/clean.jsonl", lines=True)
        frame[["pos", "neg"]] = frame[["pos", "neg"]].map(lambda texts: str(printer(texts)))
        name = frame.to_csv(sep=";")
    clean = read("pairs-printed-lists/clean.jsonl")
    assert read(name) == clean and len(clean[1]) == 4


def test_a_text_may_resemble_a_list():
    rows = read("query,pos\na,[draft] The rent\nb,['x']\nc,[see above]\n")[1]
    assert [positive for _, positive in rows] == ["[draft] The rent", "['x']", "[see above]"]


@pytest.mark.parametrize(
    "name",
    [
        "pairs-ids-for-texts/ids.jsonl",
        "query,pos\nthe rent,101 102\nthe roof,103\n",
        'query,pos\nthe rent,"[101, 102]"\nthe roof,[103]\n',
        "query,pos,neg\nthe rent,is due,doc-7\nthe roof,leaks,doc-9\n",
    ],
)
def test_ids_are_no_texts(name):
    with pytest.raises(UserError, match="holds numbers or ids"):
        read(name)


def test_numbers_that_the_user_names_are_texts():
    rows = read("question,answer\nwhen,1990\nhow many,3\n", text_columns="question,answer")[1]
    assert rows == [("when", "1990"), ("how many", "3")]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("pairs-nli-labels/numbers.jsonl", [1, 0, 0, 1, 0, 0]),
        ("pairs-nli-labels/gold-label.jsonl", [1, 0, 0, 1, 0, 0]),
        ("text1,text2,label,name\na,b,0,entailment\na,c,1,not_entailment\n", [1, 0]),
        ("text1,text2,label,name\na,b,0,entail\na,c,2,contradict\n", [1, 0]),
        ("premise,hypothesis,verdict\na,b,ENTAILMENT\na,c,-\na,d,CONTRADICTION\n", [1, 0]),
        (
            "text1,text2,label,name\na,b,2,entailment\na,c,1,neutral\na,d,0,contradiction\n",
            [2, 1, 0],
        ),
    ],
)
def test_entailments_are_the_alike_pairs(name, labels):
    assert read(name)[::2] == (reading.SCORES, labels)


def test_contradictions_alone_are_no_matches():
    with pytest.raises(UserError, match="the same label"):
        read("text1,text2,label,name\na,b,1,neutral\na,c,2,contradiction\n")


def test_several_choices_are_no_class():
    with pytest.raises(UserError, match="line 3: .* is several labels"):
        read("labels-choices-object/export.csv")


def test_a_column_of_labels_is_read_or_refused():
    clean = read("pairs-labels-column/clean.csv")
    assert read("pairs-labels-column/pairs.csv") == clean and clean[2] == [1, 0, 1, 0]
    assert read("text,labels\na,x\nb,y\n")[0] == reading.CLASSES
    assert read("text,labels\na,x|y\nb,\n")[0] == reading.TEXTS
    unusual = "text_a,text_b,same\na,b,yes\na,c,no\n"
    with pytest.raises(UserError, match="'same' may say how alike"):
        read(unusual)
    assert read(unusual, label_column="none")[0] == reading.PAIRS


def with_column(header, cells):
    return f"{header}\n" + "".join(f"text {n},other {n},{cell}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("query,positive,is_verified", "010"),
        ("query,positive,pos_score", [0.9, 0.8, 0.7]),
        ("query,positive,relevance", "123"),
        ("question,answer,is_public", ["true", "false", "true"]),
        ("question,answer,price", [1.5, 2.25, 3]),
        ("question,answer,labels", ["rent", "roof", "lift"]),
        ("text_a,text_b,labels", "111"),
        ("premise,hypothesis,gold_label", ["entailment"] * 3),
    ],
)
def test_a_column_that_is_no_score_leaves_the_pairs_as_they_are(header, cells):
    assert read(with_column(header, cells))[::2] == (reading.PAIRS, [1, 1, 1])


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("sentence1,sentence2,gleich", "010"),
        ("question,answer,is_correct", "010"),
        ("text1,text2,rating", "135"),
        ("text1,text2,labels", ["match", "no_match", "match"]),
    ],
)
def test_a_column_that_may_be_a_score_is_named(header, cells):
    with pytest.raises(UserError, match=f"'{header.split(',')[2]}' may say how alike"):
        read(with_column(header, cells))


@pytest.mark.parametrize(("small", "large"), [("4.5", "1,250.75"), ("4,5", "1\xa0250,75")])
def test_scores_with_marked_thousands(small, large):
    assert read(f"text_a\ttext_b\tscore\na\tb\t{large}\na\tc\t{small}\n")[2] == [1250.75, 4.5]


def test_scores_of_single_texts_are_no_classes():
    with pytest.raises(UserError, match="the labels are scores"):
        read("text,label\n" + "".join(f"text {n},{n / 7}\n" for n in range(30)))


def test_rejected_pairs_and_totals_are_left_out():
    content = "text_a,text_b,score,answer\na,b,1,accept\na,c,9,reject\na,d,3,accept\nTotal,,4,\n"
    assert read(content)[1:] == ([("a", "b"), ("a", "d")], [1, 3])


PAIRS = "query,pos\n" + "".join(f"query {n // 3},document {n}\n" for n in range(300))


def queries(content, fraction, stored=None):
    settings = settings_for(content, eval_fraction=fraction)
    train, dev = reading.read_splits(settings, True, True, stored)
    return {row[0] for row in train.rows}, {row[0] for row in dev.rows}, train.split_record


def test_a_querys_rows_are_held_out_together_and_again():
    train, dev, record = queries(PAIRS, 0.2)
    assert train.isdisjoint(dev) and (len(train), len(dev)) == (80, 20)
    assert queries(PAIRS, 0.2, json.loads(json.dumps(record)))[1] == dev
    with pytest.raises(UserError, match="has seen rows"):
        queries(PAIRS, 0.3, record)
    with pytest.raises(UserError, match="has other rows"):
        queries(PAIRS + "another,one\n", 0.2, record)


def test_no_class_is_held_out_whole():
    content = "text,label\n" + "".join(f"text {n},class {n // 2}\n" for n in range(60))
    train, _, _ = queries(content, 0.5)
    assert sorted(int(text.split()[1]) // 2 for text in train) == list(range(30))


def test_a_run_without_a_record_keeps_its_split_by_checksum():
    names = (f"query {n}" for n in range(100))
    expected = {name for name in names if zlib.crc32(name.encode()) < 0.2 * 2**32}
    assert queries(PAIRS, 0.2, {})[1] == expected


def test_beirs_test_set_chooses_no_checkpoint(tmp_path):
    class Settings(reading.DataSettings):
        eval_steps: int = setting(0, "As in training.", least=0)

    (tmp_path / "qrels").mkdir()
    (tmp_path / "corpus.jsonl").write_text('{"_id": "d", "text": "due"}\n')
    (tmp_path / "queries.jsonl").write_text('{"_id": "q", "text": "rent"}\n')
    for split in ("train", "test"):
        (tmp_path / "qrels" / f"{split}.tsv").write_text("q\td\t1\nq\tmissing\t1\n")
    _, dev = reading.read_splits(Settings(data_dir=str(tmp_path)), True, True)
    assert (dev.rows, dev.judgements) == ([("rent", "due")], {"rent": {"d": 1, "missing": 1}})
    with pytest.raises(UserError, match="best checkpoint on .*test.tsv.*--eval_fraction"):
        reading.read_splits(Settings(data_dir=str(tmp_path), eval_steps=5), True, True)
