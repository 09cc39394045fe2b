"""The sharded mode of create_pretraining_data.py."""

import collections
import errno
import gzip
import importlib.util
import itertools
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import MICRO, command, refusal, run, run_process

import create_pretraining_data as script
from bertlib.corpus import reading, records, shards
from bertlib.corpus.shards import ShardFolder
from bertlib.data import tfrecords
from bertlib.frameworks import tf

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
MASK = SPECIAL.index("[MASK]")


@pytest.fixture
def flags(tmp_path):
    return {
        "input_file": shutil.copy(MICRO / "corpus.txt", tmp_path),
        "vocab_file": shutil.copy(MICRO / "vocab.txt", tmp_path),
        "output_file": tmp_path / "out" / "train",
        "max_seq_length": 48,
        "num_shards": 3,
        "num_workers": 1,
    }


@pytest.fixture
def small_buffers(monkeypatch):
    """Takes a small corpus down the paths of a large one."""
    monkeypatch.setattr(reading, "PASSAGE_SIZE", 4_000)
    monkeypatch.setattr(shards, "BLOCK_SIZE", 100_000)
    monkeypatch.setattr(shards, "POOL_SIZE", 30_000)
    monkeypatch.setattr(shards, "WINDOW_SIZE", 50_000)
    monkeypatch.setattr(records, "SHUFFLE_BUFFER_BYTES", 100_000)


def shard_paths(flags):
    return sorted(flags["output_file"].parent.glob(flags["output_file"].name + "*"))


def read_records(*paths):
    """Each record's features as lists. There are too many here to pass through tf.data."""
    found = []
    for path in paths:
        with tfrecords.Reader(path) as reader:
            found += [tf.train.Example.FromString(record).features.feature for record in reader]
    return [
        {name: list(own.int64_list.value or own.float_list.value) for name, own in row.items()}
        for row in found
    ]


def contents(flags):
    return {path.name: path.read_bytes() for path in shard_paths(flags)}


def counting_corpus(folder, documents, sentences):
    """A corpus in which every word is new, so that an id tells where it stood.

    Returns its flags, and each id's document.
    """
    rng = random.Random(0)
    document_of, text = [-1] * len(SPECIAL), ""
    for document in range(documents):
        for _ in range(rng.randint(sentences // 2, sentences)):
            length = rng.randint(3, 14)
            text += " ".join(f"w{len(document_of) + n}" for n in range(length)) + "\n"
            document_of += [document] * length
        text += "\n"
    words = [f"w{n}" for n in range(len(SPECIAL), len(document_of))]
    (folder / "counting.txt").write_text(text)
    (folder / "words.txt").write_text("\n".join(SPECIAL + words))
    return {"input_file": folder / "counting.txt", "vocab_file": folder / "words.txt"}, document_of


def unmasked_pair(record):
    ids = np.array(record["input_ids"])
    count = int(sum(record["masked_lm_weights"]))
    ids[record["masked_lm_positions"][:count]] = record["masked_lm_ids"][:count]
    is_word, is_b = ids >= len(SPECIAL), np.array(record["segment_ids"], bool)
    return ids[is_word & ~is_b], ids[is_word & is_b]


def statistics(records):
    table = {name: np.array([record[name] for record in records]) for name in records[0]}
    is_real = table["masked_lm_weights"] == 1
    shown = np.take_along_axis(table["input_ids"], table["masked_lm_positions"], 1)[is_real]
    lengths = table["input_mask"].sum(axis=1)
    return {
        "chosen": is_real.sum() / lengths.sum(),
        "masked": np.mean(shown == MASK),
        "kept": np.mean(shown == table["masked_lm_ids"][is_real]),
        "random next": table["next_sentence_labels"].mean(),
        "filled": lengths.mean() / 48,
        "full": np.mean(lengths == 48),
        "in B": table["segment_ids"].sum() / lengths.sum(),
    }


def test_statistics_are_those_of_the_exact_mode(flags, tmp_path, small_buffers):
    corpus_flags, document_of = counting_corpus(tmp_path, documents=150, sentences=80)
    flags |= corpus_flags | {"dupe_factor": 4}
    run(script, **flags)
    run(script, **flags | {"num_shards": None, "output_file": tmp_path / "exact"})
    records, exact = read_records(*shard_paths(flags)), read_records(tmp_path / "exact")

    # About three standard errors. Short targets are drawn once a document, so lengths vary most.
    assert len(records) == pytest.approx(len(exact), rel=0.08)
    found, wanted = statistics(records), statistics(exact)
    tolerances = {"chosen": 0.002, "masked": 0.007, "kept": 0.005, "random next": 0.03}
    for name in found:
        assert found[name] == pytest.approx(wanted[name], abs=tolerances.get(name, 0.05)), name
    assert found["chosen"] == pytest.approx(0.15, abs=0.005)
    assert found["masked"] == pytest.approx(0.8, abs=0.005)
    assert found["kept"] == pytest.approx(0.1, abs=0.005)

    pairs = list(map(unmasked_pair, records))
    for record, (a, b) in zip(records, pairs, strict=True):
        is_random = document_of[a[0]] != document_of[b[0]]
        assert record["next_sentence_labels"] == [is_random]
        assert is_random or 0 < b[0] - a[-1] <= 14
    used = np.unique(np.concatenate([np.concatenate(pair) for pair in pairs]))
    assert len(used) > 0.995 * len(document_of)
    sources = [document_of[a[0]] for a, _ in pairs]
    assert np.mean([left == right for left, right in itertools.pairwise(sources)]) < 0.05


@pytest.mark.parametrize("num_shards", [1, 4, 40])
def test_one_huge_document_is_spread_over_the_shards(flags, tmp_path, small_buffers, num_shards):
    corpus_flags, document_of = counting_corpus(tmp_path, documents=1, sentences=3000)
    flags |= corpus_flags | {"dupe_factor": 2, "short_seq_prob": 0, "num_shards": num_shards}
    run(script, **flags)
    sizes = [path.stat().st_size for path in shard_paths(flags)]
    assert len(sizes) == num_shards and min(sizes) > 0.2 * max(sizes)
    # Each pass puts a word into A or into a true B once, unless it is cut off.
    uses = collections.Counter()
    for record in read_records(*shard_paths(flags)):
        a, b = unmasked_pair(record)
        uses.update(a.tolist() if record["next_sentence_labels"][0] else [*a, *b])
    assert max(uses.values()) == 2
    assert uses.total() > 0.85 * 2 * len(document_of)


def test_files_in_several_groups_keep_their_documents_apart(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "GROUP_BYTES", 1)
    corpus_flags, document_of = counting_corpus(tmp_path, documents=6, sentences=20)
    for index, text in enumerate(corpus_flags["input_file"].read_text().split("\n\n")):
        (tmp_path / f"part{index}").write_text(text)
    run(script, **flags | corpus_flags | {"input_file": tmp_path / "part*"})
    assert "from 6 documents" in capsys.readouterr().err
    for record in read_records(*shard_paths(flags)):
        a, b = unmasked_pair(record)
        assert record["next_sentence_labels"] == [document_of[a[0]] != document_of[b[0]]]


def test_shards_depend_on_the_seed_and_not_on_the_workers(flags, tmp_path):
    run(script, **flags)
    assert list(contents(flags)) == [f"train-0000{index}-of-00003" for index in range(3)]
    parallel = flags | {"output_file": tmp_path / "parallel" / "train", "num_workers": 2}
    assert run_process("create_pretraining_data", **parallel).returncode == 0
    assert contents(parallel) == contents(flags)
    reseeded = flags | {"output_file": tmp_path / "reseeded" / "train", "random_seed": 1}
    run(script, **reseeded)
    assert not set(contents(reseeded).values()) & set(contents(flags).values())


def test_gzip_shards_hold_the_same_records(flags, tmp_path):
    packed = flags | {"output_file": tmp_path / "packed" / "train", "gzip_output": True}
    run(script, **flags)
    run(script, **packed)
    assert list(map(gzip.decompress, contents(packed).values())) == list(contents(flags).values())


def test_a_rerun_writes_only_what_is_missing_or_cut_short(flags, tmp_path, capsys):
    run(script, **flags)
    whole, summary = contents(flags), capsys.readouterr().err.splitlines()[-1]
    kept, missing, cut = shard_paths(flags)
    inode = kept.stat().st_ino
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    # The corpus is known by its text, and not by its path or time.
    run(script, **flags | {"input_file": shutil.move(flags["input_file"], tmp_path / "moved")})
    assert contents(flags) == whole and kept.stat().st_ino == inode
    assert capsys.readouterr().err.splitlines()[-1] == summary


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"random_seed": 1}, "--random_seed was 12345 and is now 1"),
        ({"num_shards": 2}, "--num_shards was 3 and is now 2"),
        ({"do_whole_word_mask": True}, "--do_whole_word_mask was False"),
        ({"do_lower_case": False}, "--do_lower_case was True"),
        ({"gzip_output": True}, "--gzip_output was False"),
        ("input_file", "the corpus differs"),
        ("vocab_file", "the vocabulary differs"),
    ],
)
def test_old_shards_never_mix_with_different_ones(flags, capsys, change, message):
    run(script, **flags)
    shard_paths(flags)[0].unlink()
    before = contents(flags)
    if isinstance(change, str):
        with open(flags[change], "a") as file:
            file.write("lighthouse\n")
    else:
        flags |= change
    assert message in refusal(capsys, script, **flags)
    assert contents(flags) == before
    for path in shard_paths(flags):
        path.unlink()
    run(script, **flags)
    assert len(shard_paths(flags)) == flags["num_shards"]


def test_shards_of_unknown_origin_are_left_alone(flags, capsys):
    run(script, **flags)
    (flags["output_file"].parent / ".train.json").unlink()
    assert "what it was made from" in refusal(capsys, script, **flags)


def test_an_output_that_another_run_is_writing_is_refused(flags, capsys):
    with ShardFolder(str(flags["output_file"]), 5).in_use():
        assert "Another run" in refusal(capsys, script, **flags)


def test_warnings_of_empty_shards_and_of_other_files_that_match(flags, tmp_path, capsys):
    flags |= {"output_file": tmp_path / "corpus", "num_shards": 12, "dupe_factor": 1}
    run(script, **flags)
    messages = capsys.readouterr().err
    assert "of the 12 shards are empty" in messages
    assert "corpus.txt is not a shard" in messages


def test_bad_outputs_are_refused(flags, tmp_path, capsys):
    assert "one name" in refusal(capsys, script, **flags | {"output_file": f"{tmp_path}/a,b"})
    assert "is a folder" in refusal(capsys, script, **flags | {"output_file": tmp_path})
    run(script, **flags)
    flags["input_file"] = tmp_path / "out" / "*"
    assert "also an input" in refusal(capsys, script, **flags)


def test_a_full_disk_keeps_the_finished_shards(flags, monkeypatch, capsys):
    def frame_until_full(record, frame=tfrecords.frame):
        if shard_paths(flags):
            raise OSError(errno.ENOSPC, "No space left on device")
        return frame(record)

    with monkeypatch.context() as patch:
        patch.setattr(tfrecords, "frame", frame_until_full)
        assert "Free some space" in refusal(capsys, script, **flags)
    run(script, **flags)
    assert "Keeping 1 finished" in capsys.readouterr().err


def test_a_killed_run_takes_its_workers_along_and_is_finished_by_a_rerun(flags, tmp_path):
    flags |= {"num_shards": 8, "dupe_factor": 300}
    killed = flags | {"output_file": tmp_path / "killed" / "train", "num_workers": 2}
    process = subprocess.Popen(command("create_pretraining_data", **killed), stderr=subprocess.PIPE)
    while process.poll() is None and not shard_paths(killed):
        time.sleep(0.005)
    process.kill()
    process.communicate(timeout=120)  # the pipe ends only when the workers have too
    run(script, **flags)
    assert contents(killed).items() <= contents(flags).items()
    run(script, **killed | {"num_workers": 1})
    assert contents(killed) == contents(flags)
    names = {path.name for path in killed["output_file"].parent.iterdir()}
    assert names - {".train.json", ".train.lock"} == set(contents(flags))


def test_a_workers_refusal_reaches_the_user(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "GROUP_BYTES", 1)
    (tmp_path / "corpus.zip").write_bytes(b"PK\x03\x04")
    flags |= {"input_file": tmp_path / "corpus.*", "num_workers": 2}
    assert "corpus.zip is a zip archive" in refusal(capsys, script, **flags)


def test_the_shuffle_through_disk_keeps_every_record_and_mixes_all_piles(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "SHUFFLE_BUFFER_BYTES", 1000)
    numbers = (b"%04d" % number for number in range(5003))
    order = list(map(int, records.shuffled(numbers, random.Random(0), f"{tmp_path}/piles")))
    assert sorted(order) == list(range(5003))
    assert abs(np.corrcoef(order, range(5003))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    assert not list(tmp_path.iterdir())


needs_beam = pytest.mark.skipif(
    not importlib.util.find_spec("apache_beam"), reason="the beam extra is not installed"
)


@needs_beam
def test_beam_writes_the_same_shards(flags, tmp_path):
    on_beam = flags | {"output_file": tmp_path / "beam" / "train", "use_beam": True}
    options = "--direct_num_workers=2 --direct_running_mode=multi_threading"
    result = run_process("create_pretraining_data", **on_beam, beam_options=options)
    assert result.returncode == 0, result.stderr
    run(script, **flags)
    assert contents(on_beam) == contents(flags)


@needs_beam
def test_beam_gets_its_options_and_passes_on_a_refusal(flags, tmp_path, capsys):
    message = refusal(capsys, script, **flags, use_beam=True, beam_options="--runner=Imagined")
    assert "Imagined" in message
    (tmp_path / "corpus.txt").write_bytes(b"PK\x03\x04")
    assert "is a zip archive" in refusal(capsys, script, **flags, use_beam=True)


def test_without_beam_the_install_command_is_given(flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    assert 'pip install ".[beam]"' in refusal(capsys, script, **flags, use_beam=True)


@needs_beam
def test_dataflow_without_its_clients_gets_the_install_command(flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "apache_beam.runners.dataflow.internal.apiclient", None)
    monkeypatch.delattr("apache_beam.Pipeline")
    flags |= {"use_beam": True, "beam_options": "--runner DataflowRunner"}
    assert 'pip install "apache-beam[gcp]"' in refusal(capsys, script, **flags)
