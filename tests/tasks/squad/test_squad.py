"""Reading SQuAD files, windows, span decoding and scores, all without a model."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import MICRO, as_forward

import tokenization
from bertlib.data.files import MemoryFile
from bertlib.errors import UserError
from bertlib.tasks.squad import decoding
from bertlib.tasks.squad.question_windows import QuestionWindows
from bertlib.tasks.squad.reading import GivenAnswer, Question, read_questions
from bertlib.tokenizer import sequences

TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")
CASES = Path(__file__).parent / "cases"
CONTEXT = "the baker carried  the (CAFE\u0301\n door) at sunrise"


def question(qas_id="q", text="baker", start=4, **changes):
    answers = [{"text": text, "answer_start": start}]
    return {"id": qas_id, "question": "who?", "answers": answers} | changes


def write(tmp_path, *questions, encoding="utf-8"):
    path = tmp_path / "questions.json"
    content = {"data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]}
    path.write_text(json.dumps(content), encoding)
    return path


def test_wrong_offsets_are_counted(tmp_path, capsys):
    starts = {"right": 4, "typed": "4", 7: 4.0, "near": 5, "far": 20, "beyond": 999, "minus": -1}
    path = write(tmp_path, *(question(i, start=s) for i, s in starts.items()), encoding="utf-16")
    assert [e.qas_id for e in read_questions(path, True)] == ["right", "typed", "7", "near"]
    skipped, inexact = capsys.readouterr().err.splitlines()
    assert "3 of 7 questions are skipped" in skipped and "'far', 'beyond', 'minus'" in skipped
    assert "1 of 7" in inexact and "'near'" in inexact
    assert len(read_questions(path, False)) == 7


@pytest.mark.parametrize(
    ("questions", "is_training", "message"),
    [
        ([], False, "holds no questions"),
        ([question(), question()], False, "qas[1]: the id 'q' is also that of data[0]"),
        ([question(question=None)], False, 'paragraphs[0].qas[0]: "question" must be a string'),
        (["who?"], False, 'qas[0]: an object with "question" is needed'),
        ([question(answers="baker")], False, '"answers" must be a list'),
        ([question(answers={"text": ["a", "b"], "answer_start": [0]})], False, "different lengths"),
        ([question(start=4.5)], True, 'answers[0]: "answer_start" must be a whole number'),
        ([question(start=None)], True, '"answer_start" is missing'),
        ([question(is_impossible="no")], True, "must be true or false"),
        ([question(answers=[])], True, "no answers to train on"),
        ([question(start=30)], True, "no answer is at its answer_start"),
    ],
)
def test_a_malformed_file_gets_its_place_named(tmp_path, questions, is_training, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_questions(write(tmp_path, *questions), is_training)


def row(qas_id, *answers):
    columns = {"text": list(answers), "answer_start": list(map(CONTEXT.index, answers))}
    return {"id": qas_id, "context": CONTEXT, "question": "who?", "answers": columns}


def lines(rows, end="\n", **options):
    return "".join(json.dumps(item, **options) + end for item in rows)


def read(text, *arguments):
    examples = read_questions(MemoryFile.holding(text.encode(), "rows"), *arguments)
    return [(e.qas_id, e.context, e.answers, e.is_impossible) for e in examples]


ROWS = [row("0", "baker", "the baker"), row("1", "sunrise"), row("2")]


@pytest.mark.parametrize(
    "text",
    [
        lines(ROWS),
        "\ufeff" + lines(ROWS, "\r\n\r\n", ensure_ascii=False),
        lines(ROWS, indent=1),
        json.dumps(ROWS),
        json.dumps({"version": 2, "data": ROWS}),
        json.dumps([{"context": CONTEXT, "qas": ROWS}]),
        lines({"paragraphs": [{"context": CONTEXT, "qas": [item]}]} for item in ROWS),
        lines({key: item[key] for key in item if key != "id"} for item in ROWS),
        lines([ROWS[0], ROWS[1] | question(1, "sunrise", 40), ROWS[2] | {"answers": []}]),
        lines([ROWS[0], ROWS[1] | {"answers": {"text": "sunrise", "answer_start": 40}}, ROWS[2]]),
        lines([*ROWS[:2], ROWS[2] | {"answers": {"text": [""], "answer_start": [-1]}}]),
    ],
)
@pytest.mark.parametrize("is_training", [True, False])
def test_questions_may_be_rows(text, is_training):
    assert read(text, is_training, True) == [
        ("0", CONTEXT, (("baker", 4), ("the baker", 0)), False),
        ("1", CONTEXT, (("sunrise", 40),), False),
        ("2", CONTEXT, (), True),
    ]


def test_rows_may_be_in_parquet(tmp_path):
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "train.parquet")
    found = read_questions(tmp_path / "train.parquet", True, True)
    assert [(e.qas_id, e.context, e.answers, e.is_impossible) for e in found] == read(
        lines(ROWS), True, True
    )


def test_empty_lists_mean_no_answer_only_in_version_2():
    assert read(lines(ROWS[2:]), False) == [("2", CONTEXT, (), False)]
    assert read(lines([ROWS[2] | {"answers": None}]), False, True) == [("2", CONTEXT, (), False)]
    with pytest.raises(UserError, match="rows, line 5: .*--version_2_with_negative"):
        read(lines(ROWS, "\n\n"), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "rows holds no questions"),
        (lines(ROWS)[:-9], "rows is not valid JSON (Unterminated string starting at: line 3"),
        (lines([ROWS[0], {"question": "who?"}]), 'rows, line 2: "context" is missing'),
        (json.dumps([ROWS[0], {"query": "who?"}]), 'rows[1]: there is no "data"'),
        (lines(ROWS[:1] * 2), "line 2: the id '0' is also that of line 1"),
    ],
)
def test_a_malformed_row_gets_its_place_named(text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(text, False)


@pytest.mark.parametrize(("text", "source"), [("CAFE\u0301 door", "café door"), ("ake", "baker")])
def test_targets_are_the_first_answers_pieces_or_else_its_words(text, source):
    answers = GivenAnswer(text, CONTEXT.index(text[:3])), GivenAnswer("sunrise", 41)
    example = Question("q", "who?", CONTEXT, answers)
    batch = QuestionWindows([example], TOKENIZER, 64, 24, 16, True).batch(np.arange(1))
    ids = batch["input_ids"][0, batch["start_positions"][0] : batch["end_positions"][0] + 1]
    assert TOKENIZER.convert_ids_to_tokens(ids) == TOKENIZER.tokenize(source)


def targets(examples):
    questions = QuestionWindows(examples, TOKENIZER, 64, 24, 16, True)
    batch = questions.batch(np.arange(len(questions)))
    return list(zip(batch["start_positions"], batch["end_positions"], strict=True))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("squad-repeated-answer/*", [(7, 8), (25, 26)]),
        ("squad-jsonl/*", [(12, 12), (13, 15), (19, 21), (24, 24)]),
    ],
)
def test_files_that_were_misread(files, expected):
    found = [sorted(targets(read_questions(path, True))) for path in CASES.glob(files)]
    assert found == [expected] * 2


@pytest.mark.parametrize(
    ("context", "text", "start", "before"),
    [
        ("baker-baker-baker", "baker", 6, "baker-"),
        ("baker-baker-baker", "baker", 11, "baker-baker-"),  # slightly off
        ("☃,☂,☀", "☀", 4, "☃,☂,"),  # all are unknown
        ("the,theatre", "the", 4, "the,"),
    ],
)
def test_of_an_answer_that_a_word_repeats_the_one_at_the_offset_counts(
    context, text, start, before
):
    ((first, _),) = targets([Question("q", "", context, (GivenAnswer(text, start),))])
    assert first == 2 + len(TOKENIZER.tokenize(before))


def test_the_overview_shows_targets_and_warns_of_lost_answers(capsys):
    examples = [
        Question("a", "the", "the baker", (GivenAnswer("baker", 4),)),
        Question("b", "the", "the baker", is_impossible=True),
        Question("c", "the " * 2000, "the " * 9, (GivenAnswer("the " * 8, 0),)),
    ]
    QuestionWindows(examples, TOKENIZER, 12, 5, 4, True).show(TOKENIZER)
    shown, baker = capsys.readouterr().err, " ".join(TOKENIZER.tokenize("baker"))
    for fact in (
        *("3 questions on 2 passages, in 4 windows", "2 questions have one, and 1 none", "33.3%"),
        f"[CLS] the [SEP] the {baker} [SEP] -> {baker}\n",
        *("1 of 3 answers lie whole in no window", "'c': this question has 2,000 words"),
    ):
        assert fact in shown


def test_each_token_belongs_to_exactly_one_window():
    rng = random.Random(0)
    for _ in range(300):
        count, size, stride = rng.randint(1, 60), rng.randint(1, 20), rng.randint(1, 25)
        found = sequences.slide(count, size, stride)
        owned = [w.start + place for w in found for place in np.flatnonzero(w.owns)]
        assert sorted(owned) == list(range(count))
        assert [window.end == count for window in found] == [False] * (len(found) - 1) + [True]


def answer(context, first, last, null_logit=0.0, **settings):
    """Decodes a model that points at the first piece of one word and the last of another."""
    ids = TOKENIZER.encode_batch([first, last])

    def call(batch):
        null = null_logit * (np.arange(batch["input_ids"].shape[1]) == 0)
        return {
            "start_logits": 5.0 * (batch["input_ids"] == ids[0][0]) + null,
            "end_logits": 4.0 * (batch["input_ids"] == ids[1][-1]) + null,
        }

    questions = QuestionWindows([Question("q", "?", context)], TOKENIZER, 20, 3, 2)
    return decoding.find_answers(as_forward(call), questions, **settings)[0]


def test_an_answer_is_cut_from_a_long_context_by_offsets():
    context = "the baker " * 20 + CONTEXT
    chosen = answer(context, "café", "door").chosen
    assert (chosen.text, chosen.score) == ("CAFE\u0301 door", 9)
    assert context[chosen.start : chosen.end] == "CAFE\u0301\n door"
    assert answer(context, "café", "door", max_answer_length=1).chosen.score == 5


@pytest.mark.parametrize(("threshold", "text"), [(0.9, ""), (1.0, "baker"), (None, "baker")])
def test_no_answer_must_win_by_more_than_the_threshold(threshold, text):
    found = answer("the baker", "baker", "baker", 5, null_threshold=threshold)
    assert (found.chosen.text, found.null_odds) == (text, 1)


def test_no_answer_is_listed_even_where_it_misses_the_cut():
    found = answer("the baker", "baker", "baker", n_best_size=1, null_threshold=0)
    assert [span.text for span in found.n_best] == ["baker", ""]


@pytest.mark.parametrize("threshold", [None, 0.0])
@pytest.mark.parametrize("context", ["", "the baker"])
def test_without_a_candidate_the_answer_is_empty(context, threshold):
    found = answer(context, "baker", "baker", 9, n_best_size=1, null_threshold=threshold)
    assert (found.chosen.text, found.probabilities) == ("", [1])


@pytest.mark.parametrize(
    ("prediction", "references", "is_version_2", "expected"),
    [
        ("The  U.S. Army!", ["navy", "us army"], False, (1, 1)),
        ("red red boat", ["a red door", "boat"], False, (0, 0.5)),
        ("theatre", ["atre"], False, (0, 0)),
        ("boat’s", ["boats"], False, (0, 0)),
        ("京", ["北京港口"], False, (0, 0.4)),
        ("北 京", ["北京"], True, (1, 1)),
        ("2008", ["2008年𠀀港"], False, (0, 0.4)),
        ("タワー", ["東京タワー"], False, (0, 0.75)),
        ("서울", ["서울역"], False, (0, 0)),
        ("", ["the"], False, (1, 0)),
        ("", ["the"], True, (1, 1)),
        ("", ["the", "boat"], True, (0, 0)),
        ("", [], True, (1, 1)),
        ("boat", [], True, (0, 0)),
    ],
)
def test_scores_follow_the_definition(prediction, references, is_version_2, expected):
    assert decoding.score(prediction, references, is_version_2) == expected


def test_scores_are_split_by_answerability_and_leave_out_questions_without_answers():
    given = (GivenAnswer("baker", None), GivenAnswer("wooden boat", None))
    examples = [
        Question("a", "?", "", given[:1]),
        Question("b", "?", "", given[1:]),
        Question("c", "?", "", is_impossible=True),
        Question("unscored", "?", ""),
    ]
    answers = [
        answer("the baker", "baker", "baker", 5, null_threshold=0),
        answer("boat", "boat", "boat", 0, null_threshold=0),
        *[answer("the baker", "baker", "baker", 5.5, null_threshold=0)] * 2,
    ]
    assert decoding.evaluate(examples, answers, True) == pytest.approx(
        {
            "eval_exact_match": 100 / 3,
            "eval_f1": 500 / 9,
            "eval_answerable_exact_match": 0,
            "eval_answerable_f1": 100 / 3,
            "eval_unanswerable_exact_match": 100,
            "eval_unanswerable_f1": 100,
            "best_exact_match": 200 / 3,
            "best_exact_match_threshold": 1.5,
            "best_f1": 800 / 9,
            "best_f1_threshold": 1.5,
        }
    )


def test_no_threshold_beats_the_best_one():
    rng = np.random.RandomState(0)
    for _ in range(100):
        odds, answering, abstaining = rng.randint(-3, 3, 9), rng.rand(9), rng.randint(0, 2, 9)
        best, threshold = decoding.best_threshold(odds.astype(float), answering, abstaining)
        means = [
            np.where(odds > t, abstaining, answering).mean() for t in (threshold, *range(-4, 4))
        ]
        assert best == pytest.approx(means[0]) == pytest.approx(max(means))
