"""How a line becomes one text or a pair."""

import pytest

from bertlib.inference.text_input import InputSettings, RequestReader
from bertlib.tokenizer.sequences import split_pair


@pytest.mark.parametrize(
    ("line", "pair"),
    [
        ("a|||b", ("a", "b")),
        (" a |||b ", ("a", "b")),
        ("a\t|||\tb", ("a", "b")),
        ("北\u3000|||京", ("北", "京")),
        ("a|||b|||c", ("a|||b", "c")),
        ("a ||| b|||c", ("a", "b|||c")),
        ("a  |||  b", ("a ", " b")),
        *((text, (text, "")) for text in ("a||b", "a||||b", "a |||", "|||b", "|||", "")),
    ],
)
def test_a_mark_needs_no_spaces(line, pair):
    assert split_pair(line) == pair


@pytest.mark.parametrize(
    ("task", "line", "texts"),
    [
        ("answer", "Is a|||b valid? ||| It is. ||| Yes", ("Is a|||b valid?", "It is. ||| Yes")),
        ("choose", "Which? ||| a|||b ||| c", ("Which?", "a|||b", "c")),
        ("choose", "Which?|||a |||b", ("Which?", "a", "b")),
    ],
)
def test_a_question_with_spaced_marks_may_hold_bars(tmp_path, task, line, texts):
    (tmp_path / "in.txt").write_text(line + "\n")
    ((asked,),) = RequestReader(task, InputSettings()).batches(str(tmp_path / "in.txt"))
    assert asked.request == texts
