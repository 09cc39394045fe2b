import pytest

from bertlib.corpus import reading


@pytest.mark.parametrize(
    "expected",
    [
        ["The tide turned.", "Did anyone notice?", "Nobody!", "3 boats sank"],
        ['She said, "Row."', '"Where to?" he asked.', "(Nobody knew.)", "They rowed."],
        ["Dr. Amsel met J. R. Okafor of the U.S. Navy on Jan. 5.", "It cost $3.50."],
        ["See Fig. 2, e.g. the mast.", "He said no.", "Wait... and then?", "Über alles."],
        ["the tide turned.", "nobody noticed."],
        ["Прилив начался.", "Никто не заметил."],
        ["नाव डूब गई।", "किसी ने नहीं देखा।"],
        ["No end in sight"],
        [],
    ],
)
def test_sentences_are_found_again(expected):
    assert reading.split(" ".join(expected)) == expected


def test_sentences_without_spaces_between_them():
    expected = ["潮が引いた。", "「誰か見た？」", "誰も見ていない"]
    assert reading.split("".join(expected)) == expected
