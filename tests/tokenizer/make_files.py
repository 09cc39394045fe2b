"""Has transformers save tiny tokenizers, and records the ids that it gives with them.

Run it where transformers, sentencepiece and the extra `japanese` are installed:
python make_files.py. The file here is from transformers 5.27.1.
"""

import json
import pathlib
import tarfile
import tempfile
import unicodedata

import sentencepiece
import transformers
from transformers.models.bert.tokenization_bert_legacy import BertTokenizerLegacy

TEXTS = [
    "東京都の図書館で本を読んだ。外国人参政権について話す。",
    "ｶﾞｲﾄﾞﾌﾞｯｸとＡＢＣ１２３、㈱山田は㌔で測る",
    "猫が好き😀👨‍👩‍👧❤️です　 ね\r\n次の行\t。",
    "か\u3099っこうへ[MASK]く[SEP] [sep] 鬱蒼",
    "The Baker repaired the door, then ``left'' for 9,000 days.",
    "  El niño comió  en el Café, cafe\u0301 ÉL. ",
    "ΟΔΟΣ İstanbul ﬁne\u200b a\x01b \ue000 \U0001fa77 ☃ ☃☃ x",
    "C++ and c++ e.g. C++, <new> NewWord ``a'' \"b\"",
    "a" * 100 + " " + "a" * 101,
    "",
    " ",
]
PAIRS = [(0, 4, 12), (4, 0, 12), (1, 1, 12), (0, 5, 13), (5, 3, 64)]  # two texts and a length
WORDS = "東京 図書 ##館 外国 参政 ガイド ##ブック がっこう 好き the ##er niño café Café C++ ##京"
UNKNOWN = "鬱☃😀"
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]

MECAB = {"word_tokenizer_type": "mecab"}
JAPANESE = {
    "mecab": MECAB | {"mecab_kwargs": {"mecab_dic": "unidic_lite"}},
    "ipadic": MECAB | {"mecab_kwargs": {"mecab_dic": "ipadic"}, "do_lower_case": True},
    "characters": MECAB | {"subword_tokenizer_type": "character"},
    "unnormalized": MECAB | {"mecab_kwargs": {"normalize_text": False}},
    "words": MECAB | {"do_subword_tokenize": False, "do_lower_case": True, "never_split": ["C"]},
    "basic": {"do_lower_case": True, "never_split": ["C++"]},
    "unsplit": {"do_word_tokenize": False},
}
LEGACY = {
    "never_split": {"never_split": ["C++", "Café", "e.g."]},
}
WORDPIECE = {
    "accents_kept": {"do_lower_case": True, "strip_accents": False},
    "accents_stripped": {"do_lower_case": False, "strip_accents": True},
    "ideographs_joined": {"tokenize_chinese_chars": False},
    "ignored": {"never_split": ["C++"], "do_basic_tokenize": False, "strip_accents": False},
}
WITH_ADDED_TOKENS = ("ipadic", "accents_kept")

ALBERT = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
ALBERT |= {"control_symbols": "[CLS],[SEP],[MASK]", "user_defined_symbols": ['"', "."]}
DEBERTA = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
DEBERTA |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
DEBERTA_OPTIONS = {"do_lower_case": True, "add_prefix_space": False}
# The model's type, its file, how that is trained, and the tokenizer's settings.
SENTENCEPIECE = {
    "albert": ("albert", "spiece.model", ALBERT, {}),
    "albert_cased": (
        "albert",
        "spiece.model",
        ALBERT,
        {"do_lower_case": False, "keep_accents": True},
    ),
    "deberta": ("deberta-v2", "spm.model", DEBERTA, {"do_lower_case": False, "vocab_type": "spm"}),
    "deberta_uncased": ("deberta-v2", "spm.model", DEBERTA, DEBERTA_OPTIONS),
    "xlm-roberta": ("xlm-roberta", "sentencepiece.bpe.model", {}, {}),
}


def known_text():
    text = " ".join(TEXTS)
    text += "".join(unicodedata.normalize(form, text + text.lower()) for form in ("NFKC", "NFD"))
    return "".join(char for char in text if char.isprintable() and char not in UNKNOWN)


def save_wordpiece(root):
    letters = sorted(set(known_text()) - {" "})
    tokens = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters), *WORDS.split()]
    vocab = root / "vocab.txt"
    vocab.write_text("".join(f"{token}\n" for token in dict.fromkeys(tokens)), "utf-8")
    for kind, variants in (
        (transformers.BertJapaneseTokenizer, JAPANESE),
        (BertTokenizerLegacy, LEGACY),
        (transformers.BertTokenizer, WORDPIECE),
    ):
        for name, settings in variants.items():
            tokenizer = kind(str(vocab), **settings)
            if name in WITH_ADDED_TOKENS:
                tokenizer.add_tokens(["<new>", "newword", "comió"])
            tokenizer.save_pretrained(root / name)
    # transformers loads this one, but fails to save it.
    (root / "no_basic").mkdir()
    vocab.rename(root / "no_basic" / "vocab.txt")
    settings = {"tokenizer_class": "BertTokenizerLegacy", "do_basic_tokenize": False}
    (root / "no_basic" / "tokenizer_config.json").write_text(json.dumps(settings))


def save_sentencepiece(root):
    """Each as DeBERTa-v3 is published, without a tokenizer.json. Then two as they are saved."""
    rules = root / "rules.tsv"  # a small stand-in for the usual table of 240 kB
    rules.write_text("FF21\t41\nFF22\t42\nFB01\t66 69\n3000\t20\n9\t20\nA\t20\nD\t20\n1\t\n")
    for name, (model_type, file_name, training, settings) in SENTENCEPIECE.items():
        folder = root / name
        folder.mkdir()
        with open(folder / file_name, "wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(known_text().split()),
                model_writer=file,
                vocab_size=300,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_tsv=str(rules),
                minloglevel=2,
                **training,
            )
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    rules.unlink()
    for name in ("albert", "deberta"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(root / name)
        tokenizer.save_pretrained(root / f"{name}_saved")


def record(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = [
        tokenizer(
            TEXTS[a], TEXTS[b], truncation=True, max_length=length, return_token_type_ids=True
        )
        for a, b, length in PAIRS
    ]
    return {
        "ids": [tokenizer(text, add_special_tokens=False)["input_ids"] for text in TEXTS],
        "pairs": [[pair["input_ids"], pair["token_type_ids"]] for pair in pairs],
        "mask": tokenizer.mask_token_id,
    }


def main():
    with tempfile.TemporaryDirectory() as name:
        root = pathlib.Path(name)
        save_wordpiece(root)
        save_sentencepiece(root)
        recorded = {folder.name: record(folder) for folder in sorted(root.iterdir())}
        expected = {"texts": TEXTS, "pairs": PAIRS, "tokenizers": recorded}
        (root / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(pathlib.Path(__file__).with_name("recorded.tar.xz"), "w:xz") as archive:
            archive.add(root, ".")


if __name__ == "__main__":
    main()
