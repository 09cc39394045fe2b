"""Files in the shapes that users have, each beside a clean one with the same content."""

import numpy as np
import pytest
from helpers import MICRO, ROOT

import tokenization
from bertlib.data.files import MemoryFile
from bertlib.data.table_files import Options
from bertlib.errors import UserError
from bertlib.evaluation import entities
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification import sources
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.classification.long_texts import EncodedTexts
from bertlib.tasks.tagging import reading, splits

CASES = ROOT / "tests" / "cases"
TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")
MULTI = {"problem_type": "multi_label"}
MOODS = ("anger", "joy", "surprise")


def path_of(name):
    """A case's file, or the content itself."""
    return MemoryFile.holding(name.encode(), "rows") if "\n" in name else str(CASES / name)


def classified(name, **flags):
    settings = sources.SourceSettings(train_file=path_of(name), **flags)
    source = sources.TableSource(settings, ModelMetadata(), None)
    train, dev = (
        Examples(source.splits(kind)[""], source, lambda texts: EncodedTexts(texts, TOKENIZER, 16))
        if source.has(kind)
        else None
        for kind in ("train", "dev")
    )
    train.show(dev, TOKENIZER)
    return source.labels, [row[:3] for row in source.splits("train")[""]], train.targets


def tagged(name, dev=None, **columns):
    train, dev = (
        each and reading.read(path_of(each), True, TOKENIZER.word_spans, Options(), **columns)
        for each in (name, dev)
    )
    labels = splits.for_training(train, (), False, False)
    encoded = (file and splits.encode(file, True, labels, TOKENIZER, 16) for file in (train, dev))
    splits.show(*encoded, labels, TOKENIZER)
    return labels, [(sentence.words, sentence.tags) for sentence in train.sentences]


@pytest.mark.parametrize(
    ("name", "clean", "labels"),
    [
        ("labels-numpy-list/names.csv", "clean-names.csv", MOODS),
        ("labels-numpy-list/numbers.csv", "clean-numbers.csv", ("2", "7", "14")),
        ("labels-tuple-or-set/tuples.csv", "clean.csv", MOODS),
        ("labels-tuple-or-set/sets.csv", "clean.csv", MOODS),
    ],
)
def test_printed_lists(name, clean, labels, capsys):
    found = classified(name, **MULTI)
    assert found[:2] == (labels, classified(f"{name.split('/')[0]}/{clean}", **MULTI)[1])
    if "numpy" in name:
        np.testing.assert_array_equal(found[2] @ [4, 2, 1], [2, 4, 3, 1, 5, 6, 2, 7])
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["list.csv", "array.csv", "two-classes.csv"])
def test_multi_hot_cells(name):
    with pytest.raises(UserError, match="a 0 or 1 for each class"):
        classified(f"labels-multi-hot/{name}", **MULTI)


@pytest.mark.parametrize(
    "name",
    [
        "multi-label-without-flag/names.csv",
        "multi-label-without-flag/numbers.csv",
        "labels-numpy-list/names.csv",
        "labels-tuple-or-set/sets.csv",
        "labels-choices-object/export.csv",
    ],
)
def test_several_labels_need_their_flag(name):
    with pytest.raises(UserError, match="--problem_type=multi_label"):
        classified(name)


@pytest.mark.parametrize(
    "name",
    [
        "labels-choices-object/export.csv",
        '{"text": "a", "label": "joy"}\n{"text": "b", "label": {"choices": ["joy", "anger"]}}\n',
        "text\tlabel\na\tjoy\nb\t{'choices': ['joy', 'anger']}\n",
    ],
)
def test_label_studios_choices(name):
    labels, rows, _ = classified(name, **MULTI)
    assert (labels, rows[0][2], rows[1][2]) == (("anger", "joy"), ("joy",), ("anger", "joy"))


@pytest.mark.parametrize("name", ["answers.jsonl", "tasks.json"])
def test_rejected_sentences_are_left_out(name, capsys):
    labels, sentences = tagged(f"annotations-rejected/{name}")
    second = "Tomas stayed at home" if name == "answers.jsonl" else "It rained all day"
    assert [" ".join(words) for words, _ in sentences] == ["Mara flew to Lisbon", second]
    assert labels == ("O", "B-LOC", "B-PER") and "left out 2 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "annotations-rejected/classes.jsonl",
        "text;label;answer\nA fine meal.;good;accept\nRude.;good;reject\nCold soup.;bad;accept\n",
    ],
)
def test_rejected_labels_are_left_out(name):
    assert classified(name)[1] == [("A fine meal.", None, "good"), ("Cold soup.", None, "bad")]
    assert classified(name, label_column="answer")[0] == ("accept", "reject")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("spans-utf16/inside.json", ["Mara", "Graz"]),
        ("spans-utf16/at-end.json", ["Graz"]),
        (
            '{"text": "😀😀 Mara left Graz", "label": [[5, 9, "PER"], [15, 19, "X"]]}\n',
            ["Mara", "Graz"],
        ),
        ('{"text": "Zoë Müller left Graz", "label": [[18, 22, "LOC"]]}\n', ["Graz"]),
        ('{"text": "😀😀 Mara left", "label": [[3, 7, "PER"]]}\n', ["Mara"]),
        (
            '{"text": "To Graz", "ents": [{"start": 1, "end": 5, "text": "Graz", "label": "X"}]}\n',
            ["Graz"],
        ),
    ],
)
def test_spans_in_other_units(name, expected):
    words, tags = tagged(name)[1][0]
    assert [word for word, tag in zip(words, tags, strict=True) if tag != "O"] == expected


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("label-minus-one/train.csv", "-1 is taken as a class, but may mean no label"),
        ("csv-quoted-line-break/train.csv", None),
    ],
)
def test_doubtful_labels(name, warning, capsys):
    assert len(classified(name)[1]) == (10 if "minus" in name else 8)
    messages = capsys.readouterr().err
    assert warning in messages if warning else "Warning" not in messages


def test_spilled_texts():
    flags = {"text_columns": "v2", "label_column": "v1"}
    rows = classified("csv-spill-columns/messages.csv", **flags)[1]
    assert rows == classified("csv-spill-columns/clean.csv", **flags)[1]
    assert rows[2][0] == "Bring bread, pears, and the blue map"


@pytest.mark.parametrize("name", ["array.json", "table.xlsx", "table.parquet"])
def test_containers(name):
    clean = classified("table-containers/clean.csv")[1]
    assert classified(f"table-containers/{name}")[:2] == (("0", "1"), clean)


@pytest.mark.parametrize(
    "name",
    [
        f"{path.parent.name}/{path.name}"
        for path in sorted([*CASES.glob("tags-*/*"), *CASES.glob("conll*/*")])
        if path.stem not in ("clean", "plain")
    ],
)
def test_tagged_files(name, capsys):
    clean = tagged(f"{name.split('/')[0]}/clean.conll")
    assert (len(clean[1]), sum(len(words) for words, _ in clean[1])) == (6, 39)
    assert tagged(name) == clean
    if "conllu" in name or "sentence-id" in name:
        assert tagged(name, word_column=1) == clean
    messages = capsys.readouterr().err
    assert "Warning" not in messages
    assert "Tags:     11 (" in messages if "conllu" in name else "('PER' 4, 'LOC' 3)" in messages


def test_plain_tags_beside_zero():
    labels, sentences = tagged("tags-zero-outside/plain.conll")
    kinds = [e.kind for _, tags in sentences for e in entities.Scheme(labels).entities(tags)]
    assert sorted(kinds) == ["LOC"] * 3 + ["PER"] * 3


def test_what_was_understood_is_shown(capsys):
    classified("id,label,text\n1,b,The boat\n2,a," + "the " * 20 + "\n3,b,the\n4,b,the\n")
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  Rows:     4",
        "  Columns:  texts from column 'text', labels from column 'label'",
        "  Labels:   2 ('b' 3, 'a' 1)",
        "  Cut:      25.0% of the rows, to 16 tokens",
        "  Example:  [CLS] the boat [SEP] -> 'b'",
        f"  Example:  [CLS] {'the ' * 14}[SEP] -> 'a'",
    ]
    tagged("The O\nboat B-x\n\n" + "the O\n" * 20)
    assert capsys.readouterr().err.splitlines()[2:-1] == [
        "  Rows:     2 sentences with 22 words",
        "  Columns:  words from column 0, tags from column 1",
        "  Tags:     2 ('O' 21, 'B-x' 1)",
        "  Entities: 1 ('x' 1)",
        "  Cut:      nothing; 50.0% of the sentences are read in several windows",
        "  Example:  [CLS] the/O boat/B-x [SEP]",
    ]


def test_the_three_signs_are_warned_of(capsys):
    rows = "".join(f"{'the ' * (2500 if at == 3 else 1)},id{at}\n" for at in range(30))
    classified("text,label\n" + rows, eval_file=path_of("text,label\na,id1\n"))
    messages = capsys.readouterr().err
    assert "30 different labels among 30 rows" in messages
    assert "line 5: this text has 2,500 words" in messages
    assert "29 of the 30 classes have no row to evaluate on" in messages

    tagged("".join(f"a B-k{at}\n" for at in range(2500)), dev="a B-k1\n")
    messages = capsys.readouterr().err
    assert "2,500 different labels among 2,500 words" in messages
    assert "line 1: this sentence has 2,500 words" in messages
    assert "2,499 of the 2,500 classes have no row to evaluate on" in messages
