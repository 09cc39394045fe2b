"""run_pretraining.py: evaluation, objectives, masking, data order and numeric options."""

import collections
import gzip
import itertools
import shutil

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, read_records, run
from training_helpers import (
    NO_DROPOUT,
    RECORDS,
    assert_same_tensors,
    log_of,
    pretraining_flags,
    results_of,
    tensors,
)

import run_pretraining
import tokenization
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.data import tfrecords
from bertlib.frameworks import tf
from bertlib.tokenizer import vocabulary
from bertlib.training import data_order

EVALUATION = {
    "init_checkpoint": MICRO / "bert_model.ckpt",
    "do_eval": True,
    "max_seq_length": 48,
    "max_predictions_per_seq": 7,
    "max_eval_steps": 20,
}


@pytest.mark.parametrize("compress", [False, True])
def test_evaluation_equals_the_original(tmp_path, compress):
    path = tmp_path / "records"
    path.write_bytes(gzip.compress(RECORDS.read_bytes()) if compress else RECORDS.read_bytes())
    run(run_pretraining, input_file=path, output_dir=tmp_path, **EVALUATION)
    expected = results_of(EXPECTED / "pretraining_eval_results.txt")
    assert results_of(tmp_path) == pytest.approx(expected, abs=1e-4)
    rows = run_pretraining.pretraining_dataset(path, 48, 7).as_numpy_iterator()
    assert [{k: v.tolist() for k, v in row.items()} for row in rows] == read_records(RECORDS)


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run(run_pretraining, **pretraining_flags(folder, NO_DROPOUT))
    return folder / "out"


def losses(folder):
    return [line["loss"] for line in log_of(folder)]


@pytest.mark.parametrize(
    "option",
    [{"gradient_accumulation_steps": 4}, {"gradient_accumulation_steps": 2, "jit_compile": 1}],
)
def test_accumulation_gives_the_update_of_the_whole_batch(plain_run, tmp_path, option):
    run(run_pretraining, **pretraining_flags(tmp_path, NO_DROPOUT, **option))
    assert_same_tensors(tmp_path / "out", plain_run, 1e-5)
    assert losses(tmp_path / "out") == pytest.approx(losses(plain_run), abs=1e-5)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_follows_float32(plain_run, tmp_path, precision, narrow_bfloat16):
    option = {"precision": precision, "jit_compile": precision == "mixed_float16"}
    run(run_pretraining, **pretraining_flags(tmp_path, NO_DROPOUT, **option))
    assert losses(tmp_path / "out") != losses(plain_run)
    assert losses(tmp_path / "out") == pytest.approx(losses(plain_run), abs=0.01)
    name = "bert/embeddings/word_embeddings/adam_m"
    np.testing.assert_allclose(tensors(tmp_path / "out")[name], tensors(plain_run)[name], atol=1e-3)


def test_the_seed_decides_the_run(plain_run, tmp_path):
    run(run_pretraining, **pretraining_flags(tmp_path, NO_DROPOUT, random_seed=1))
    assert abs(losses(tmp_path / "out")[0] - losses(plain_run)[0]) > 1e-4


def test_mlm_alone_with_held_out_loss(tmp_path):
    held_out = {"eval_file": RECORDS, "eval_steps": 4, "max_eval_steps": 2, "do_eval": True}
    run(run_pretraining, **pretraining_flags(tmp_path, objective="mlm", **held_out))
    out = tmp_path / "out"
    results, evaluations = results_of(out), log_of(out, "eval_log.jsonl")
    assert results.keys() == {"global_step", "loss", "masked_lm_accuracy", "masked_lm_loss"}
    assert results["loss"] == pytest.approx(results["masked_lm_loss"], abs=0.05)
    assert [line["step"] for line in evaluations] == [4, 6]
    assert evaluations[-1]["loss"] == pytest.approx(results["loss"])
    assert not tensors(out)["cls/seq_relationship/output_bias"].any()
    run(run_pretraining, output_dir=out, **held_out)
    assert results_of(out) == results


def test_the_originals_recipe_of_short_and_then_long_sequences(tmp_path, capsys):
    short = {"max_seq_length": 32, "max_predictions_per_seq": 5, "num_train_steps": 2}
    run(
        run_pretraining,
        **pretraining_flags(tmp_path, input_file=EXPECTED / "whole_word_*", **short),
    )
    run(run_pretraining, **pretraining_flags(tmp_path, num_train_steps=4))
    assert "--max_seq_length from 32 to 48" in capsys.readouterr().err
    assert [line["step"] for line in log_of(tmp_path / "out")] == [1, 2, 3, 4]


def test_an_incomplete_set_of_shards_is_reported(tmp_path, capsys):
    for number in (0, 2):
        shutil.copy(RECORDS, tmp_path / f"part-0000{number}-of-00003")
    # The warning comes before this refusal, which spares the test a training.
    flags = pretraining_flags(
        tmp_path, input_file=tmp_path / "part*", gradient_accumulation_steps=3
    )
    with pytest.raises(SystemExit):
        run(run_pretraining, **flags)
    assert "1 of 3 are missing (1)" in capsys.readouterr().err


@pytest.mark.parametrize("whole_words", [False, True])
def test_dynamic_masking_follows_the_originals_rules(whole_words, tmp_path):
    tokens = vocabulary.read_tokens(MICRO / "vocab.txt")
    (tmp_path / "vocab.txt").write_text("\n".join([*tokens, "", ""]))
    tokenizer = tokenization.FullTokenizer(tmp_path / "vocab.txt")
    special, mask_id = [tokens.index("[CLS]"), tokens.index("[SEP]")], tokens.index("[MASK]")
    batch = next(iter(run_pretraining.pretraining_dataset(RECORDS, 48, 7).repeat().batch(3000)))
    draws = tf.random.stateless_uniform([3000, 48, 3], [1, 2])
    masked = Masker(tokenizer, 198, 0.15, whole_words)(batch, draws)
    text = restored_ids(batch).numpy()
    assert mask_id not in text and masked["input_ids"].numpy().max() < 198
    np.testing.assert_array_equal(restored_ids(masked), text)

    is_used, positions = (
        masked["masked_lm_weights"].numpy() > 0,
        masked["masked_lm_positions"].numpy(),
    )
    is_chosen = np.zeros(text.shape, bool)
    is_chosen[np.nonzero(is_used)[0], positions[is_used]] = True
    assert not (is_chosen & (np.isin(text, special) | (batch["input_mask"].numpy() == 0))).any()
    assert (np.diff(positions)[is_used[:, 1:]] > 0).all()
    assert len({row.tobytes() for row in is_chosen}) > 2000
    quota = batch["masked_lm_weights"].numpy().sum(axis=1)  # the original's own
    assert (is_chosen.sum(axis=1) <= quota).all()
    assert (is_chosen.sum(axis=1) == quota).mean() > (0.95 if whole_words else 0.9999)
    shown, hidden = masked["input_ids"].numpy()[is_chosen], text[is_chosen]
    assert (shown == mask_id).mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == hidden).mean() == pytest.approx(0.1, abs=0.015)
    continues = np.array([token.startswith("##") for token in tokens])[text[:, 1:]]
    continues &= ~np.isin(text[:, :-1], special)
    assert (is_chosen[:, 1:] == is_chosen[:, :-1])[continues].all() == whole_words


def test_dynamic_masking_changes_each_pass(tmp_path):
    one = tmp_path / "one"
    with tfrecords.Reader(RECORDS) as reader:
        tfrecords.write(one, [next(reader)])
    fixed = {
        "input_file": one,
        "learning_rate": 0,
        "train_batch_size": 1,
        "do_whole_word_mask": True,
    }
    run(run_pretraining, **pretraining_flags(tmp_path, NO_DROPOUT, dynamic_masking=True, **fixed))
    assert len(set(losses(tmp_path / "out"))) == 6


@pytest.fixture
def shards(tmp_path, monkeypatch):
    for name, value in (("FILES_IN_GROUP", 2), ("RECORDS_IN_BLOCK", 4), ("BLOCKS_IN_WINDOW", 3)):
        monkeypatch.setattr(data_order, name, value)
    paths = [str(tmp_path / f"shard{number}") for number in range(6)]
    for number, (path, size) in enumerate(zip(paths, [31, 1, 0, 17, 40, 11], strict=True)):
        tfrecords.write(path, (b"%d.%d" % (number, n) for n in range(size)), compress=number % 2)
    return data_order.RecordCounts(str(tmp_path), "").count(paths, len)


def test_each_epoch_has_every_record_once_and_can_be_entered_anywhere(shards):
    order = list(itertools.islice(data_order.shuffled(shards, 7, 0), 300))
    assert set(collections.Counter(order).values()) == {3}
    assert len(set(order[:100])) == 100 and order[:100] != order[100:200]
    assert all(data.decode() == f"{path[-1]}.{number}" for data, path, number in order)
    for position in range(0, 290, 7):
        entered = data_order.shuffled(shards, 7, position)
        assert list(itertools.islice(entered, 10)) == order[position : position + 10]


def test_resuming_opens_only_the_shards_that_were_open(shards, tmp_path, monkeypatch):
    counts = data_order.RecordCounts(str(tmp_path), "")
    counts.count([shard.path for shard in shards], len)
    counts.save()
    opened, reader = [], tfrecords.Reader
    monkeypatch.setattr(tfrecords, "Reader", lambda *given: opened.append(given) or reader(*given))
    again = data_order.RecordCounts(str(tmp_path), "").count([s.path for s in shards], len)
    assert again == shards
    next(data_order.shuffled(again, 7, 10**6 + 95))
    assert 1 <= len(opened) <= 2
