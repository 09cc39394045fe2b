"""Reading CoNLL files, aligning words with pieces, and entities, all without a model."""

import gzip
import random
import re

import numpy as np
import pytest
from helpers import MICRO, as_forward

import tokenization
from bertlib.data.table_files import Options
from bertlib.errors import UserError
from bertlib.evaluation import entities
from bertlib.tasks.tagging import columns, reading, splits, word_windows

CLEAN = "Zoë B-PER\n# O\n\n#tag O\n"
FORMS = {
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "aligned": CLEAN.replace(" ", "    ").replace("\n", " \n").encode(),
    "more columns": CLEAN.replace(" ", " NN I-NP ").encode(),
    "documents": f"-DOCSTART- -X- -X- O\n\n{CLEAN}-DOCSTART-\n".encode(),
    "blank lines": ("\n" + CLEAN.replace("\n\n", "\n\t\n\n")).rstrip().encode(),
    "header": f"Word Tag\n{CLEAN}".encode(),
    "comments": ("# sent_id = 1\n# a note\n" + CLEAN.replace(" ", "\t")).encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
}


def find_words(text):
    return [match.span() for match in re.finditer(r"\w+|\S", text)]


def read(tmp_path, content, needs_tags=True, name="words.conll", **columns):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return reading.read(path, needs_tags, find_words, Options(), **columns)


def contents(file):
    return [(sentence.words, sentence.tags) for sentence in file.sentences]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_reads_alike(tmp_path, form):
    expected = [(["Zoë", "#"], ["B-PER", "O"]), (["#tag"], ["O"])]
    assert contents(read(tmp_path, FORMS[form])) == expected


def test_between_tabs_a_word_may_hold_spaces_or_nothing(tmp_path):
    file = read(tmp_path, "New York\tB-LOC\n \tO\n")
    assert contents(file) == [(["New York", ""], ["B-LOC", "O"])]


@pytest.mark.parametrize("text", ["a\n\ufeff\nb\n", "a O\n\ufeff O\n\ufeffb O\n\ufeff\n"])
def test_a_byte_order_mark_may_be_a_word(tmp_path, text):
    assert [words for words, _ in contents(read(tmp_path, text, False))] == [["a", "\ufeff", "b"]]


def test_columns_follow_those_of_training(tmp_path):
    trained = read(tmp_path, "B a\n", word_column=1, tag_column=0).columns
    assert contents(read(tmp_path, "O b\n", trained=trained)) == [(["b"], ["O"])]
    assert contents(read(tmp_path, "b\n", False, trained=trained)) == [(["b"], [])]
    assert contents(read(tmp_path, "b O\n", word_column=0, trained=trained)) == [(["b"], ["O"])]
    with pytest.raises(UserError, match="column 1 of 2. Give --word_column"):
        read(tmp_path, "O b NN\n", trained=trained)
    with pytest.raises(UserError, match="only numbers"):
        read(tmp_path, "1 b\n", trained=columns.Columns(0, 1, 2))


def test_conllu_gives_forms_and_parts_of_speech(tmp_path):
    rows = ["1-2\tdel\t_\t_", "1\tde\tde\tADP", "2\tel\tel\tDET"]
    text = "# text = del\n" + "".join(row + "\t_" * 6 + "\n" for row in rows)
    for flags in {}, {"word_column": 1}, {"word_column": 1, "tag_column": 3}:
        assert contents(read(tmp_path, text, **flags)) == [(["de", "el"], ["ADP", "DET"])]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a O\nb\nc O\n", {}, "line 2: 'b' has 1 column"),
        ("a\tO\nNew York\nc\tO\n", {}, "line 2: 'New York' has 1 column"),
        ("a O\nNew York B\nc O\n", {}, "line 2: 'New York B' has 3 column"),
        ("a\tO\tx\nb\t\tx\n", {"tag_column": 1}, "line 2: the tag is empty"),
        ("a O\n", {"tag_column": 2}, "--tag_column is 2"),
        ("a O\n", {"word_column": 2}, "--word_column is 2"),
        ("a O\n", {"tag_column": 0}, "both word and tag"),
        ("a\tO\n\tO\n\tO\n", {}, "hardly any words"),
        ("a\nb\n", {}, "no column of tags"),
        ("1 a B O\n2 b O O\n", {}, "could hold the tags. Give --tag_column"),
        ("a b\tO O\nc d\tO O\ne f\tO\n", {}, "line 3: the sentence has 2 word.*1 tag"),
        ("text,label\nThis is a fine film,good\n", {}, "line 2: the sentence has 5 word"),
        ("a/O " * 12 + "\nb/O c\n", {}, "line 2: the tag is empty"),
        ('{"tokens": [["a"]], "tags": ["O"]}', {}, "line 1: a word or tag is a nested"),
        ('{"text": "ab", "label": [[1, 3, "X"]]}', {}, "line 1: the span from 1 to 3"),
        ('{"text": "ab", "label": [{"from": 1}]}', {}, "line 1: .*no spans that can be read"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, columns, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text, **columns)


def test_predictions_are_one_more_column(tmp_path):
    file = read(tmp_path, "-DOCSTART- O\r\n\r\na NN\r\nb VB \r\n\r\nc NN", needs_tags=False)
    assert file.as_conll([["B", "I"], ["O"]]) == "-DOCSTART- O\n\na NN B\nb VB I\n\nc NN O\n"
    assert not splits.can_be_scored(file, ["O", "B", "I"])


def test_labels_follow_a_stored_head_that_fits(tmp_path, capsys):
    file = read(tmp_path, "a B-x\nb O\nc A\n")
    assert splits.for_training(file, ["B-x", "O", "A"], False, False) == ("B-x", "O", "A")
    assert "line 3: unlike the other tags, 'A'" in capsys.readouterr().err
    more = ("I-x", "B-x", "O", "A")
    assert splits.for_training(file, more, False, False) == ("O", "A", "B-x")
    assert splits.for_training(file, more, True, False) == more
    splits.check_for_scoring(file, ["O", "B-x"])
    assert "line 3: the model has the tags 'O', 'B-x', but not 'A'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "tags",
    [
        "B-a I-a B-a O B-b-c B-a I-a I-a",
        "I-a I-a B-a O I-b-c I-a I-a I-a",
        "B-a E-a S-a O S-b-c B-a I-a E-a",
        "B_a L_a U_a O U_b-c B_a M_a L_a",
        "I-a E-a I-a O E-b-c I-a I-a E-a",
    ],
)
def test_all_schemes_give_the_same_entities(tags):
    expected = [("a", 0, 2), ("a", 2, 3), ("b-c", 4, 5), ("a", 5, 8)]
    assert entities.Scheme(tags.split()).entities(tags.split()) == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("PER PER O LOC", [("PER", 0, 2), ("LOC", 3, 4)]),
        ("NN NN IN", [("NN", 0, 1), ("NN", 1, 2), ("IN", 2, 3)]),
        ("B I O B", [("entity", 0, 2), ("entity", 3, 4)]),
    ],
)
def test_plain_tags(tags, expected):
    assert entities.Scheme(tags.split()).entities(tags.split()) == expected


def test_an_entity_must_match_in_kind_and_both_ends():
    actual = [["B-a", "I-a", "O", "B-b"], ["B-a", "B-b", "O"]]
    predicted = [["B-a", "O", "B-b", "B-b"], ["I-a", "B-a", "O"]]
    results, table = entities.evaluate(entities.Scheme(actual[0]), actual, predicted)
    assert results == pytest.approx(
        {"eval_precision": 2 / 5, "eval_recall": 2 / 4, "eval_f1": 4 / 9, "eval_accuracy": 3 / 7}
    )
    assert table.splitlines()[1].split() == ["a", "0.3333", "0.5000", "0.4000", "2"]


@pytest.mark.parametrize("max_length", [3, 4, 9, 64])
def test_each_word_is_read_once_at_its_first_piece(max_length):
    tokenizer, rng = tokenization.FullTokenizer(MICRO / "vocab.txt"), random.Random(max_length)
    choices = ["the", "baker", "rediscovered", "", "\u200b", "well-worn", "?" + "." * 30, "北"]
    sentences = [rng.choices(choices, k=rng.randint(0, 25)) for _ in range(30)]
    words = [word for sentence in sentences for word in sentence]
    first_ids = [tokenizer.vocab[[*tokenizer.tokenize(word), "[UNK]"][0]] for word in words]
    encoded = word_windows.WordWindows(sentences, tokenizer, max_length, first_ids)

    batch = encoded.batch(np.arange(len(encoded)))
    is_labelled = batch["label_ids"] >= 0
    assert is_labelled.any(axis=1).all()
    assert sorted(batch["label_ids"][is_labelled]) == sorted(first_ids)
    assert (batch["label_ids"] == batch["input_ids"])[is_labelled].all()

    echo = as_forward(lambda batch: {"logits": 5 * np.eye(200)[batch["input_ids"]]})
    tagging = word_windows.tag_words(echo, encoded)
    assert tagging.label_ids.tolist() == first_ids
    np.testing.assert_allclose(tagging.probabilities, np.exp(5) / (np.exp(5) + 199))
    np.testing.assert_allclose(tagging.losses, -np.log(tagging.probabilities))
    assert encoded.by_sentence(words) == sentences
