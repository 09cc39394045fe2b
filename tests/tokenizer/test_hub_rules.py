"""The keys of a Hugging Face tokenizer's files are followed, or refused by name."""

import json
import random
import shutil

import pytest
import tokenizers
from helpers import MICRO, REFERENCE, run

import create_pretraining_data
from bertlib.models.choice import ModelChoice, ModelSettings
from bertlib.models.metadata import ModelMetadata
from bertlib.tokenizer import fast_wordpiece
from bertlib.tokenizer.reading import read_max_length, read_tokenizer
from tokenization import FullTokenizer, with_original_rules

WORDS = (MICRO / "vocab.txt").read_text().splitlines()
VOCAB = {token: index for index, token in enumerate(WORDS)}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
GENERAL = {"tokenizer_class": "PreTrainedTokenizerFast"}
JAPANESE = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}
PIPELINE = {
    "version": "1.0",
    "added_tokens": [
        {"id": VOCAB[token], "content": token, "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for token in SPECIAL
    ],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {
        "type": "BertProcessing",
        "sep": ["[SEP]", VOCAB["[SEP]"]],
        "cls": ["[CLS]", VOCAB["[CLS]"]],
    },
    "model": {
        "type": "WordPiece",
        "vocab": VOCAB,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
}


def hub_folder(folder, settings=None, **steps):
    """A tokenizer as transformers saves it. Each of `steps` changes that part of its pipeline."""
    folder.mkdir(exist_ok=True)
    pipeline = PIPELINE | {key: change and PIPELINE[key] | change for key, change in steps.items()}
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    settings = {"tokenizer_class": "BertTokenizer"} | (settings or {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(MICRO / "vocab.txt", folder)
    return folder


def keeps_sep(folder):
    return "[SEP]" in FullTokenizer.from_pretrained(folder, True).tokenize("the[SEP]boat")


def test_every_path_gives_the_librarys_ids_for_special_tokens_and_long_words(tmp_path, monkeypatch):
    rng = random.Random(0)
    parts = [*SPECIAL, "[sep]", "[SEP", "SEP]", "[S\u200bEP]", "[", "The", "é", " ", " ", "a" * 50]
    texts = ["".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(400)]
    library = tokenizers.Tokenizer.from_str(json.dumps(PIPELINE))
    library = library.compile() if hasattr(library, "compile") else library
    texts += ["a" * 100, "a" * 101]
    expected = [library.encode(text, add_special_tokens=False).ids for text in texts]

    tokenizer = FullTokenizer.from_pretrained(hub_folder(tmp_path))
    assert type(tokenizer) is FullTokenizer
    assert [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(t)) for t in texts] == expected
    graph = tokenizer.graph_tokenizer()
    assert graph(texts).to_list() == expected and graph([]).to_list() == []
    monkeypatch.setattr(fast_wordpiece, "BUILD_COST", 0)
    assert tokenizer.encode_batch(texts) == expected
    assert tokenizer.tokenize_with_offsets("The[SEP] a") == (
        ["the", "[SEP]", "a"],
        [0, 3, 9],
        [3, 8, 10],
    )


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("bare", {}, False),
        ("model", {"tokenizer_config.json": "{}"}, True),
        ("model", {"config.json": '{"model_type": "bert"}'}, True),
        ("model", {"tokenizer_config.json": '{"split_special_tokens": true}'}, False),
        ("bert_uncased_L-3_H-24_A-3", {"config.json": '{"model_type": "bert"}'}, False),
        (
            "trained",
            {"tokenizer_config.json": "{}", "bert_record.json": '{"format_version": 1}'},
            False,
        ),
        ("exported", {"tokenizer_config.json": "{}", "export.json": "{}"}, False),
    ],
)
def test_a_folder_shows_whose_rules_it_has_and_a_copy_keeps_them(
    tmp_path, name, contents, expected
):
    folder, copy = tmp_path / name, tmp_path / "copy"
    folder.mkdir()
    shutil.copy(MICRO / "vocab.txt", folder)
    for file, content in contents.items():
        (folder / file).write_text(content)
    assert keeps_sep(folder) is expected
    assert "[SEP]" not in FullTokenizer(folder / "vocab.txt").tokenize("[SEP]")

    ModelMetadata(do_lower_case=True).write(copy)
    FullTokenizer.from_pretrained(hub_folder(tmp_path / "earlier")).stored.write(copy)
    own = FullTokenizer.from_pretrained(folder, True).stored
    own.write(copy)
    assert keeps_sep(copy) is expected
    assert read_tokenizer(str(copy / "vocab.txt")).max_word_length == own.max_word_length


def test_the_originals_rules_can_be_had_from_a_hub_folder(tmp_path):
    text = f"The[SEP]boat {'a' * 101}"
    own = FullTokenizer.from_pretrained(hub_folder(tmp_path))
    expected = FullTokenizer(MICRO / "vocab.txt").tokenize(text)
    assert with_original_rules(own).tokenize(text) == expected != own.tokenize(text)


def test_the_originals_command_gives_its_records_whatever_lies_by_the_vocabulary(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(f"The [MASK] boat.\nIt is [SEP] red.\n\n{'a' * 101}\nThe end.\n")
    for folder in hub_folder(tmp_path / "hub"), tmp_path:
        flags = {"input_file": corpus, "output_file": folder / "records"}
        vocab = shutil.copy(MICRO / "vocab.txt", folder)
        run(create_pretraining_data, vocab_file=vocab, **flags)
    assert (tmp_path / "hub" / "records").read_bytes() == (tmp_path / "records").read_bytes()


def test_a_vocab_file_with_a_checkpoint_counts_whatever_lies_by_it(tmp_path):
    folder = hub_folder(shutil.copytree(MICRO, tmp_path / "converted"))
    (folder / "vocab.txt").write_text("\n".join([*WORDS[:-1], "zebra"]))
    flags = {"init_checkpoint": folder / "bert_model.ckpt", "vocab_file": folder / "vocab.txt"}
    tokenizer = ModelChoice(ModelSettings.of(flags)).tokenizer()
    expected = FullTokenizer(folder / "vocab.txt").tokenize("zebra [SEP]")
    assert tokenizer.tokenize("zebra [SEP]") == expected and expected[0] == "zebra"


def test_an_added_word_is_not_found_inside_a_special_token(tmp_path):
    decoder = {"198": {"content": "mas", "normalized": True}}
    tokenizer = FullTokenizer.from_pretrained(
        hub_folder(tmp_path, {"added_tokens_decoder": decoder})
    )
    assert tokenizer.tokenize("[MASK] MAS") == ["[MASK]", "mas"]


def test_special_tokens_that_are_normalized_or_named_by_the_model(tmp_path):
    decoder = {VOCAB["[SEP]"]: {"content": "[SEP]", "normalized": True, "special": True}}
    folder = hub_folder(tmp_path, {"added_tokens_decoder": decoder, "eos_token": "##er"})
    assert FullTokenizer.from_pretrained(folder).tokenize("[sep] ##er") == ["[SEP]", "##er"]


@pytest.mark.parametrize(
    ("settings", "lowercase", "expected"),
    [
        ({"do_lower_case": False}, True, False),
        ({}, False, True),
        (GENERAL | {"do_lower_case": True}, False, False),
        (GENERAL | {"do_lower_case": False}, True, True),
    ],
)
def test_casing_comes_from_the_file_that_the_class_reads(tmp_path, settings, lowercase, expected):
    folder = hub_folder(tmp_path, settings, normalizer={"lowercase": lowercase})
    assert FullTokenizer.from_pretrained(folder).do_lower_case is expected


@pytest.mark.parametrize(("settings", "pieces"), [({}, 6), (GENERAL, 1)])
def test_only_the_general_class_reads_the_longest_word(tmp_path, settings, pieces):
    folder = hub_folder(tmp_path / "hub", settings, model={"max_input_chars_per_word": 5})
    FullTokenizer.from_pretrained(folder).stored.write(tmp_path, True)
    for own in (folder, tmp_path):
        assert len(FullTokenizer.from_pretrained(own).tokenize("q" * 6)) == pieces
        assert FullTokenizer.from_pretrained(own).tokenize("[MASK]") == ["[MASK]"]


@pytest.mark.parametrize("settings", [{}, GENERAL])
def test_without_token_type_ids_among_the_inputs_a_pair_has_one_segment(tmp_path, settings):
    assert FullTokenizer.from_pretrained(hub_folder(tmp_path, settings)).frame([7], [8], 9)[1] == 3
    settings = settings | {"model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = FullTokenizer.from_pretrained(hub_folder(tmp_path, settings))
    assert tokenizer.frame([7], [8], 9).first_length == 5


def test_the_general_class_takes_accents_and_ideographs_from_its_file(tmp_path):
    steps = {"strip_accents": False, "handle_chinese_chars": False}
    folder = hub_folder(tmp_path, GENERAL | {"strip_accents": None}, normalizer=steps)
    tokenizer = FullTokenizer.from_pretrained(folder)
    assert tokenizer.tokenize("The thé the中") == ["the", "[UNK]", "[UNK]"]


def test_robertas_class_adds_a_space_only_if_its_own_settings_say_so(tmp_path):
    folder = shutil.copytree(REFERENCE / "tokenizers" / "roberta", tmp_path / "roberta")
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    pipeline["pre_tokenizer"]["add_prefix_space"] = True
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "RobertaTokenizer", "max_len": 9}'
    )
    assert not FullTokenizer.from_pretrained(folder).tokenize("the")[0].startswith("Ġ")
    assert read_max_length(str(folder)) == 9


@pytest.mark.parametrize(
    ("settings", "steps", "message"),
    [
        ({}, {"pre_tokenizer": {"type": "Whitespace"}}, "its pre_tokenizer"),
        (GENERAL, {"pre_tokenizer": None}, "its pre_tokenizer"),
        (GENERAL, {"normalizer": {"type": "NFKC"}}, "its normalizer"),
        (GENERAL, {"normalizer": {"clean_text": False}}, "its clean_text"),
        (GENERAL, {"model": {"continuing_subword_prefix": "@@"}}, "continuing_subword_prefix"),
        (GENERAL, {"model": {"unk_token": "[MASK]"}}, "unk_token"),
        ({}, {"model": {"vocab": VOCAB | {"a": VOCAB["b"], "b": VOCAB["a"]}}}, "different tokens"),
        ({"split_special_tokens": True, "extra_special_tokens": ["<e>"]}, {}, "split_special"),
        ({"tokenizer_class": "RoFormerTokenizer"}, {}, "not supported: it is a RoFormerTokenizer"),
        ({"word_splitter": "sudachi"}, {}, "word_splitter is 'sudachi'"),
        (JAPANESE | {"word_tokenizer_type": "sudachi"}, {}, "'sudachi'.*multilingual-MiniLM-L12"),
        (JAPANESE | {"word_tokenizer_type": "jumanpp"}, {}, "'jumanpp', and not mecab"),
        (JAPANESE | {"subword_tokenizer_type": "sentencepiece"}, {}, "is 'sentencepiece'"),
        (JAPANESE | {"mecab_kwargs": {"mecab_dic": "os"}}, {}, "mecab_dic is 'os'"),
        (JAPANESE | {"mecab_kwargs": {"mecab_option": "-u own.dic"}}, {}, "mecab_option"),
    ],
)
def test_what_changes_the_ids_and_is_not_followed_is_refused(tmp_path, settings, steps, message):
    with pytest.raises(ValueError, match=message) as refusal:
        FullTokenizer.from_pretrained(hub_folder(tmp_path, settings, **steps))
    assert "Restore" not in str(refusal.value)
