"""Tables of questions with choices: which columns are read, and what a label means."""

import json

import pytest

from bertlib.data import questions, table_files
from bertlib.errors import UserError

PETS = [("Who purrs?", ("cat", "dog", "cow"), 0), ("Who moos?", ("hen", "ant", "cow"), 2)]


@pytest.fixture
def read(tmp_path):
    def read(content, has_labels=True, skips=False, header=None, **wanted):
        path = tmp_path / ("q.csv" if isinstance(content, str) else "q.jsonl")
        if not isinstance(content, str):
            content = "\n".join(map(json.dumps, content))
        path.write_text(content, "utf-8")
        options = table_files.Options(header=header)
        table = questions.open_table(str(path), options, questions.Wanted(**wanted), has_labels)
        rows = table.answered(skips) if has_labels else table.questions()
        read.record = table.record()
        return [(row.text, row.choices, row.answer) for row in rows]

    return read


def pets(header, first, second):
    return f"{header}\nWho purrs?,cat,dog,cow,{first}\nWho moos?,hen,ant,cow,{second}\n"


@pytest.mark.parametrize(
    "header, first, second",
    [
        ("question,choice0,choice1,choice2,label", 0, 2),
        ("question,choice1,choice2,choice3,label", 0, 2),
        ("question,choice0,choice1,choice2,label", 1, 3),
        ("Question,Option 1,Option 2,Option 3,Answer", "1.0", "3.0"),
        ("prompt,A,B,C,answer", "A", "c"),
        ("question,option_a,option_b,option_c,answerKey", "(a)", "C."),
        ("question,answer1,answer2,answer3,correct", "answer1", "Answer 3"),
        ("question,ending0,ending1,ending2,label", "cat", "Cow"),
        ("質問,選択肢１,選択肢２,選択肢３,正解", "１", "３"),
    ],
)
def test_usual_columns_and_each_form_of_label(read, header, first, second):
    assert read(pets(header, first, second)) == PETS


def test_columns_count_by_their_names_and_not_by_their_places(read):
    content = "choice2,label,choice0,question,choice1\ncow,0,cat,Who purrs?,dog\n"
    assert read(content) == PETS[:1]


def test_named_columns_are_remembered(read):
    wanted = {"texts": ["frage"], "choices": ["x", "y", "z"], "label": ["ok"]}
    assert read(pets("frage,x,y,z,ok", 1, 3), **wanted) == PETS
    later = read("y,frage,x,ok\ndog,Who?,cat,2\n", trained=read.record)
    assert later == [("Who?", ("cat", "dog"), 1)]


def test_a_table_without_a_header(read):
    content = pets("", 0, 2).lstrip()
    assert read(content, texts=["0"], choices=["1", "2", "3"], label=["4"]) == PETS


def test_both_files_of_swag(read):
    header = (
        ",video-id,fold-ind,startphrase,sent1,sent2,gold-source,ending0,ending1,ending2,ending3"
    )
    row = '0,clip,7,"Zoe waits, calmly. She","Zoe waits, calmly.",She,gold,sits.,flies.,melts.,is.'
    asked = "Zoe waits, calmly.", ("She sits.", "She flies.", "She melts.", "She is.")
    assert read(f"{header},label\n{row},2\n") == [(*asked, 2)]
    assert read(f"{header}\n{row}\n", has_labels=False) == [(*asked, None)]


@pytest.mark.parametrize(
    "choices, label",
    [
        (["cat", "dog"], 0),
        (["cat", "dog"], "cat"),
        ("['cat', 'dog']", "A"),
        ({"X": "cat", "Y": "dog"}, "X"),
        ({"label": ["1", "2"], "text": ["cat", "dog"]}, "1"),
        ([{"label": "B", "text": "cat"}, {"label": "A", "text": "dog"}], "B"),
    ],
)
def test_choices_in_one_cell(read, choices, label):
    row = {"question": "Who?", "choices": choices, "answer": label}
    assert read([row]) == [("Who?", ("cat", "dog"), 0)]


def test_an_empty_choice_keeps_the_others_in_their_places(read):
    content = "question,A,B,C,D,answer\nWho?,cat,,None,,C\n"
    assert read(content) == [("Who?", ("cat", "", "None", ""), 2)]


@pytest.mark.parametrize(
    "content",
    [
        'question,A,B,C,D,answer\n"Who?","cat","None",NA,#N/A,"A"\n',
        """question,choices,answer\nWho?,"['cat', 'None', null, nan]",A\n""",
    ],
)
def test_marks_of_empty_cells_are_no_choices(read, content):
    assert read(content) == [("Who?", ("cat", "None", "", ""), 0)]


@pytest.mark.parametrize(
    "later, cause",
    [
        ("story,question,A,B\nCats purr.,Who?,cat,dog\n", "'story' part of the question"),
        ("context,Frage,A,B\nCats purr.,Who?,cat,dog\n", "'Frage' part of the question"),
        ("context,question,A,B,C\nCats purr.,Who?,cat,dog,cow\n", "'C' a choice too"),
    ],
)
def test_a_later_table_loses_no_part(read, later, cause):
    read("context,question,A,B,label\nCats purr.,Who?,cat,dog,A\n", choices=["A", "B"])
    trained = read.record
    with pytest.raises(UserError, match=cause):
        read(later, has_labels=False, trained=trained)
    without_passage = read("id,question,A,B,comment_id\n1,Who?,cat,dog,7\n", False, trained=trained)
    assert without_passage == [("Who?", ("cat", "dog"), None)]


@pytest.mark.parametrize("content", ["id,question,A,B\n1,,,\n", "id,question,choices\n1,,\n"])
def test_a_blank_row_may_be_predicted(read, content):
    ((text, choices, _),) = read(content, has_labels=False)
    assert not text and not any(choices)


def test_numbers_mean_what_they_meant_in_training(read):
    header = "question,choice0,choice1,choice2,label"
    read(pets(header, 0, 2))
    assert read(f"{header}\n1+2,1,2,3,2\n", trained=read.record)[0][2] == 2
    read(pets(header, "cat", "cow"))
    with pytest.raises(UserError, match="the label '3' is none"):
        read(f"{header}\n1+1,2,5,7,2\n2+2,4,5,6,3\n", trained=read.record)


def test_a_late_row_may_have_more_choices(read):
    row = {"question": "Who?", "choice0": "cat", "choice1": "dog", "label": 0}
    assert read([row] * 1000 + [row | {"choice2": "cow"}])[-1][1] == ("cat", "dog", "cow")


def test_a_passage_is_read_after_its_question_and_other_text_is_named(read, capsys):
    row = {"article": "Cats purr.", "question": "Who?", "options": ["cat", "dog"], "answer": "A"}
    assert read([row])[0][0] == "Who? Cats purr."
    read([row | {"prompt": "Think."}])
    assert "'prompt' is not read" in capsys.readouterr().err


def test_numbers_as_choices_are_texts_where_they_can_be_no_positions(read):
    content = "question,A,B,answer\n1+1,2,-1,2\n1-2,7,-1,-1\n"
    assert [answer for *_, answer in read(content)] == [0, 1]


def test_the_training_file_settles_how_a_table_like_it_counts(read):
    header = "question,choice1,choice2,choice3,label"
    read(pets(header, 1, 3))
    trained = read.record
    assert [answer for *_, answer in read(pets(header, 1, 2), trained=trained)] == [0, 1]
    with pytest.raises(UserError, match="line 2: the label '0' is none"):
        read(pets(header, 0, 2), trained=trained)


def test_rows_without_a_label_are_skipped_only_if_asked(read):
    content = pets("question,A,B,C,label", "A", -1)
    assert read(content, skips=True) == PETS[:1]
    with pytest.raises(UserError, match="line 3.*--empty_labels=skip"):
        read(content)


@pytest.mark.parametrize(
    "content, cause",
    [
        (pets("question,choice1,choice2,choice3,label", 1, 2), "from 0 or a number from 1"),
        ("question,choice0,choice1,label\n2-1,1,0,1\n", "from 0 or a choice's text"),
        (pets("question,A,B,C,label", 0, 3), "line 3: the label '3' is none.*from 0"),
        (pets("question,A,B,C,label", "cat", "cows"), "line 3: the label 'cows'.*text"),
        (pets("question,A,B,C,label", "yes", "no"), "--label_column"),
        ("question,A,B,C,label\nWho?,cat,,cow,B\n", "none of the row's 2 choices"),
        ("question,A,B,label\nWho?,cat,,A\n", "line 2: the question has 1 choice"),
        (pets("question,choice1,choice2,choice4,label", 1, 3), "--choice_columns"),
        ("question,A,B,option1,option2,label\nWho?,a,b,c,d,0\n", "--choice_columns"),
        ("question,A,B,answer,correct\nWho?,cat,dog,B,0\n", "'answer', 'correct' could hold"),
        ("context,question_text,A,B,answer\nCats purr.,Who?,cat,dog,A\n", "'question_text' part"),
        (pets("question,Option 1,Option 2,Option 3 (optional),label", "A", "B"), "a choice too"),
        (pets("question,choice,choice.1,choice.2,label", "A", "B"), "'choice' a choice too"),
        ("question,choices,label\nWho?,cat or dog,0\n", "no list"),
        ("question,A,B,label\n,cat,dog,A\n", "all questions are empty"),
        (pets("frage,A,B,C,label", 0, 2), "--text_columns"),
        ([{"question": "Who?", "choices": ["a"] * 1001, "label": 0}], "1,001 choices"),
        ([{"question": "Who?", "choices": [["a"], "b"], "label": 0}], "one text is needed"),
    ],
)
def test_a_doubt_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)
