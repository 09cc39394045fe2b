"""How a line becomes one text or a pair."""

import pytest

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
