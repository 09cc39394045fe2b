"""Text that a vocabulary cannot read is refused, and text with a few unknown signs is not."""

import pytest
from helpers import MICRO

import tokenization
from bertlib.errors import UserError
from bertlib.tokenizer.vocabulary import require_known_text

ENGLISH = "The baker repaired the boat."
THAI = "คนทำขนมปังซ่อมเรือที่ท่าน้ำ"
JAPANESE = "お部屋 は とても きれい でした"  # of which the vocabulary lacks only the two ideographs


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    kana = "おはとてもきれいした"
    tokens = [*(MICRO / "vocab.txt").read_text().splitlines(), *kana, *(f"##{k}" for k in kana)]
    path = tmp_path_factory.mktemp("kana") / "vocab.txt"
    path.write_text("\n".join(tokens))
    return tokenization.FullTokenizer(path)


@pytest.mark.parametrize(
    ("texts", "share"),
    [
        ([THAI] * 3, "100%"),
        ([JAPANESE], "100%"),
        (["🧿🧿", "🛶 🛶"], "100%"),
        ([ENGLISH] * 2000 + [THAI] * 8000, "(7[6-9]|8[0-2])%"),
    ],
)
def test_mostly_unknown_text_is_refused(tokenizer, texts, share):
    message = f"reviews.csv: .* read {share} .*multilingual-MiniLM-L12-v2.*--allow_unknown_text"
    with pytest.raises(UserError, match=message):
        require_known_text(texts, tokenizer, "reviews.csv")


@pytest.mark.parametrize(
    "texts",
    [
        [],
        [""],
        ["The baker loved it🧿 🧿🧿"],
        [f"{ENGLISH} 東"],
        [ENGLISH] * 3 + [THAI] * 2,
    ],
)
def test_some_unknown_text_is_accepted(tokenizer, texts):
    assert require_known_text(texts, tokenizer, "reviews.csv") is None
