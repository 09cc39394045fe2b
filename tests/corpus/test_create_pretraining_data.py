"""The exact mode: the original's records, its public names, and bad input."""

import gzip
import json
import random
import shutil

import pytest
from helpers import EXPECTED, MICRO, read_records, refusal, run

import create_pretraining_data as script
import tokenization
from bertlib.corpus import reading, records
from bertlib.models import hub

CORPUS = (MICRO / "corpus.txt").read_text(encoding="utf-8")
VOCAB = MICRO / "vocab.txt"


@pytest.fixture
def flags(tmp_path):
    """The flags with which the original wrote pretraining.tfrecord."""
    return {
        "input_file": MICRO / "corpus.txt",
        "output_file": tmp_path / "out.tfrecord",
        "vocab_file": VOCAB,
        "max_seq_length": 48,
        "max_predictions_per_seq": 7,
        "dupe_factor": 2,
    }


@pytest.fixture(scope="module")
def expected():
    return read_records(EXPECTED / "pretraining.tfrecord")


def written(folder, content, name="corpus.txt"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def test_records_and_summary_match_the_original(flags, expected, capsys):
    run(script, **flags)
    assert read_records(flags["output_file"]) == expected
    padding = 1 - sum(sum(record["input_mask"]) for record in expected) / (48 * len(expected))
    documents = sum(bool(part.strip()) for part in CORPUS.split("\n\n"))
    summary = f"{len(expected)} instances from {documents} documents. Padding is {padding:.1%}"
    assert summary in capsys.readouterr().err


def test_whole_word_masking_into_two_files_matches_the_original(flags, tmp_path):
    flags |= {"max_seq_length": 32, "max_predictions_per_seq": 5, "short_seq_prob": 0.5}
    flags["output_file"] = f"{tmp_path / '0'},{tmp_path / '1'}"
    run(script, **flags, do_whole_word_mask=True, random_seed=7)
    for index in "01":
        original = read_records(EXPECTED / f"whole_word_{index}.tfrecord")
        assert read_records(tmp_path / index) == original


def test_the_public_functions_match_the_original(tmp_path, expected):
    tokenizer = tokenization.FullTokenizer(VOCAB)
    instances = script.create_training_instances(
        [MICRO / "corpus.txt"], tokenizer, 48, 2, 0.1, 0.15, 7, random.Random(12345)
    )
    assert instances[0].tokens[0] == "[CLS]"
    script.write_instance_to_example_files(instances, tokenizer, 48, 7, [tmp_path / "out"])
    assert read_records(tmp_path / "out") == expected
    with pytest.raises(ValueError, match="max_seq_length of 48, but it is 40"):
        script.write_instance_to_example_files(instances, tokenizer, 40, 7, [tmp_path / "out"])


def test_a_program_with_its_own_loop_and_writer_gets_the_originals_records(expected):
    tokenizer, rng = tokenization.FullTokenizer(VOCAB), random.Random(12345)
    parts = [list(map(tokenizer.tokenize, part.splitlines())) for part in CORPUS.split("\n\n")]
    documents = [kept for part in parts if (kept := list(filter(None, part)))]
    rng.shuffle(documents)
    instances = []
    for index in [*range(len(documents))] * 2:
        instances += script.create_instances_from_document(
            documents, index, 48, 0.1, 0.15, 7, list(tokenizer.vocab), rng
        )
    rng.shuffle(instances)
    for instance, record in zip(instances, expected, strict=True):
        feature = script.create_int_feature(tokenizer.convert_tokens_to_ids(instance.tokens))
        assert feature.int64_list.value == record["input_ids"][: sum(record["input_mask"])]
    assert script.create_float_feature([1.0, 0.5]).float_list.value == [1.0, 0.5]
    assert script.MaskedLmInstance(label="boat", index=3) == (3, "boat")


def test_a_pair_is_truncated_in_place():
    a, b = list("abcdef"), list("xyz")
    script.truncate_seq_pair(a, b, 5, random.Random(0))  # draws 0.84, 0.76, 0.42 and 0.26
    assert (a, b) == (list("bcd"), list("yz"))


def test_a_piece_joins_the_word_before_it_even_across_a_separator():
    tokens = ["[CLS]", "##a", "b", "[SEP]", "##c", "[SEP]"]
    results = [
        script.create_masked_lm_predictions(tokens, 1.0, 2, ["x"], random.Random(seed), True)
        for seed in range(20)
    ]
    assert {(*positions, *labels) for _, positions, labels in results} == {
        (1, "##a"),
        (2, 4, "b", "##c"),
    }


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(CORPUS.encode()),
        CORPUS.replace("\n", "\r\n").encode("utf-8-sig"),
        CORPUS.encode("utf-16"),
        "\n\n" + CORPUS.replace("\n\n", "\n \t\n\n"),
        CORPUS.replace(".\n", ".\n\u200b\n") + "\n\n\u200b\n",
        CORPUS.encode().replace(b"sailor", b"sai\xfflor"),
    ],
    ids=["gzip", "windows", "utf-16", "blank lines", "lines without tokens", "bad bytes"],
)
def test_other_forms_of_the_corpus_give_the_same_records(flags, expected, tmp_path, content):
    run(script, **flags | {"input_file": written(tmp_path, content)})
    assert read_records(flags["output_file"]) == expected


@pytest.mark.parametrize(
    "article",
    [
        '<doc id="1" url="https://example.org/?a=1" title="Boat">\n{}\n</doc>\n'.format,
        '<doc id="1" title="&quot;A&quot; > B">\r\n"A" > B\r\n\r\n{}\r\n\r\n</doc>\r\n\r\n'.format,
        lambda text: (
            "<doc title='B'>\nB\n\n</doc>\n<DOC>\n" + text.replace("\n", "\n\n") + "\n</DOC>\n"
        ),
        "<doc id=1>\n{}</doc>\n".format,
        lambda text: json.dumps({"id": "1", "title": "Boat", "text": f"{text}\n\n"}) + "\n",
    ],
    ids=["tags", "titles", "paragraphs and empty articles", "end in the last line", "json"],
)
def test_wikiextractors_articles_are_documents(flags, expected, tmp_path, article):
    articles = "".join(article(part.strip()) for part in CORPUS.split("\n\n"))
    tagged = flags | {"input_file": written(tmp_path, articles, "wiki_00")}
    run(script, **tagged)
    assert read_records(flags["output_file"]) == expected
    for name, own in (("plain", flags), ("tagged", tagged)):
        run(script, **own | {"output_file": tmp_path / name}, num_shards=1)
    plain, from_tags = (tmp_path / f"{name}-00000-of-00001" for name in ("plain", "tagged"))
    assert plain.read_bytes() == from_tags.read_bytes()


def test_other_lines_with_tags_or_json_are_text(tmp_path):
    lines = ["<document>", '<doc id="1"> opens one.', "a < b", '{"text": "x"}', "It ends in </doc>"]
    cut_short = written(tmp_path, '<doc id="1">\nfirst\n', "wiki_00")
    plain = written(tmp_path, "\n" + "\n".join(lines) + "\n\nlast")
    passages = reading.read_passages([cut_short, plain])
    assert [passage.lines for passage in passages] == [["first"], lines, ["last"]]


def test_the_end_of_a_file_or_passage_ends_no_document(flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PASSAGE_SIZE", 100)
    lines = CORPUS.splitlines(keepends=True)
    written(tmp_path, "".join(lines[3:]), "part2.txt")
    written(tmp_path, "".join(lines[:3]), "part1.txt")
    run(script, **flags | {"input_file": tmp_path / "part*.txt"})
    assert read_records(flags["output_file"]) == expected


def test_paragraphs_are_split_into_the_same_sentences(flags, expected, tmp_path, capsys):
    paragraphs = "\n\n".join(part.replace("\n", " ") for part in CORPUS.split("\n\n"))
    flags["input_file"] = written(tmp_path, paragraphs)
    run(script, **flags)
    assert "--split_sentences" in capsys.readouterr().err
    run(script, **flags, split_sentences=True)
    assert read_records(flags["output_file"]) == expected


@pytest.mark.parametrize(("name", "gzip_output"), [("out.gz", None), ("out", True)])
def test_gzip_output(flags, expected, tmp_path, name, gzip_output):
    run(script, **flags | {"output_file": tmp_path / name}, gzip_output=gzip_output)
    assert read_records(tmp_path / name, compression="GZIP") == expected


@pytest.mark.parametrize("flag", ["init_checkpoint", "vocab_file"])
@pytest.mark.parametrize("name", [MICRO, MICRO / "bert_model.ckpt", "someone/micro"])
def test_a_models_name_gives_the_vocabulary(flags, expected, monkeypatch, flag, name):
    monkeypatch.setattr(hub, "download", lambda *_, **__: str(MICRO))
    run(script, **flags | {"vocab_file": None} | {flag: name})
    assert read_records(flags["output_file"]) == expected


def test_a_repeated_token_has_its_last_id_and_is_drawn_as_one_token(
    flags, expected, tmp_path, capsys
):
    tokens = VOCAB.read_text(encoding="utf-8").splitlines()
    old_id, new_id = tokens.index("the"), len(tokens)
    flags["vocab_file"] = written(tmp_path, "\n".join([*tokens, "the"]), "vocab.txt")
    run(script, **flags)
    assert "repeats 1 of its tokens, such as 'the'" in capsys.readouterr().err
    assert [record["input_ids"] for record in read_records(flags["output_file"])] == [
        [new_id if token == old_id else token for token in record["input_ids"]]
        for record in expected
    ]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("The baker repaired the boat.\n" * 9, "The corpus is one document"),
        ("Лодка стоит у реки.\nПекарь спит.\n\n" * 3, "of the tokens are [UNK]"),
        ("The baker repaired the boat.\n\n" * 9, "documents of one sentence"),
    ],
)
def test_a_doubtful_corpus_is_written_with_a_warning(flags, tmp_path, capsys, content, warning):
    run(script, **flags | {"input_file": written(tmp_path, content)})
    assert warning in capsys.readouterr().err
    assert read_records(flags["output_file"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_file": None}, "Give --input_file"),
        ({"vocab_file": None}, "Give --vocab_file, or a model's name"),
        ({"input_file": MICRO / "nothing*.txt"}, "no file matches"),
        ({"vocab_file": MICRO / "nothing.txt"}, "does not exist"),
        ({"vocab_file": MICRO / "corpus.txt"}, "lacks [CLS], [SEP], [MASK], [UNK]"),
        ({"output_file": MICRO}, "is a folder"),
        ({"output_file": ","}, "--output_file"),
        ({"max_seq_length": 4}, "--max_seq_length"),
        ({"max_predictions_per_seq": 0}, "--max_predictions_per_seq"),
        ({"dupe_factor": 0}, "--dupe_factor"),
        ({"masked_lm_prob": 15}, "--masked_lm_prob"),
        ({"short_seq_prob": "nan"}, "--short_seq_prob"),
        ({"num_shards": 0}, "--num_shards"),
        ({"num_workers": 2}, "Add --num_shards"),
        ({"beam_options": "--runner=Any"}, "Add --use_beam"),
        ({"dupe_facter": 2}, "Did you mean --dupe_factor?"),
    ],
)
def test_bad_flags_are_refused(flags, tmp_path, capsys, change, message):
    assert message in refusal(capsys, script, **flags | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("num_shards", [None, 2])
@pytest.mark.parametrize("content", ["", " \n\n", "\u200b\n"])
def test_an_empty_corpus_is_refused(flags, tmp_path, capsys, content, num_shards):
    flags |= {"input_file": written(tmp_path, content), "num_shards": num_shards}
    assert "corpus.txt) is empty" in refusal(capsys, script, **flags, num_workers=1)
    assert not list(tmp_path.glob("out*"))


def test_an_output_may_be_neither_an_input_nor_named_twice(flags, tmp_path, capsys):
    flags["input_file"] = written(tmp_path, CORPUS)
    flags["vocab_file"] = shutil.copy(VOCAB, tmp_path)
    for output, message in [
        (f"{tmp_path}/./corpus.txt", "also an input"),
        (flags["vocab_file"], "also an input"),
        (f"{tmp_path}/a,{tmp_path}/a", "twice"),
    ]:
        assert message in refusal(capsys, script, **flags | {"output_file": output})
    assert flags["input_file"].read_text(encoding="utf-8") == CORPUS


def test_casing_that_contradicts_the_vocabularys_model_is_refused(flags, tmp_path, capsys):
    (tmp_path / "uncased_L-3_H-24_A-3").mkdir()
    flags["vocab_file"] = shutil.copy(VOCAB, tmp_path / "uncased_L-3_H-24_A-3")
    assert "contradicts" in refusal(capsys, script, **flags, do_lower_case=False)
    flags |= {"vocab_file": VOCAB, "init_checkpoint": tmp_path / "uncased_L-3_H-24_A-3"}
    assert "contradicts" in refusal(capsys, script, **flags, do_lower_case=False)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_corpus_beyond_memory_is_sent_to_the_sharded_mode_unread(
    flags, tmp_path, capsys, monkeypatch, pack
):
    monkeypatch.setattr(records, "usable_memory", lambda: 4_000_000)
    monkeypatch.delattr(reading, "read_passages")
    flags["input_file"] = written(tmp_path, pack(CORPUS.encode() * 300))
    assert "Add --num_shards=" in refusal(capsys, script, **flags)
