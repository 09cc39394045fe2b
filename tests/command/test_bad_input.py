"""Bad input to the training scripts ends in a short message, before any training."""

import shutil

import numpy as np
import pytest
from helpers import MICRO, read_records, refusal, run, run_process
from training_helpers import (
    RECORDS,
    log_of,
    mrpc_flags,
    pretraining_flags,
    saved_steps,
    write_config,
    write_records,
)

import run_classifier
import run_pretraining
from bertlib.frameworks import tf
from bertlib.training import steps


def assert_says(message, *parts):
    assert all(str(part) in message for part in parts), message
    assert len(message) < 700


@pytest.mark.parametrize(
    "change, parts",
    [
        ({"data_dir": "/nowhere"}, ["/nowhere/train.tsv", "does not exist"]),
        ({"init_checkpoint": MICRO / "model.ckpt"}, ["does not exist", "bert_model.ckpt"]),
        ({"vocab_file": "/nowhere.txt"}, ["/nowhere.txt"]),
        ({"init_checkpoint": None}, ["--bert_config_file"]),
        ({"output_dir": None}, ["--output_dir"]),
        ({"output_dir": MICRO / "vocab.txt"}, ["is a file"]),
        ({"do_train": False}, ["--do_train", "--do_eval"]),
        ({"task_name": "mprc"}, ["mprc", "mrpc"]),
        ({"train_batch_size": 512}, ["48 training examples", "512"]),
        ({"train_batch_size": 0}, ["--train_batch_size is 0"]),
        ({"learning_rate": "nan"}, ["--learning_rate is nan"]),
        ({"learning_rate": "fast"}, ["learning_rate", "fast"]),
        ({"max_seq_length": 65}, ["65", "max_position_embeddings of 64"]),
        ({"gradient_accumulation_steps": 3}, ["multiple of 3"]),
        ({"freeze_layers": 4}, ["--freeze_layers"]),
        ({"lerning_rate": 1}, ["Did you mean --learning_rate?"]),
        ({"max-seq-length": 1}, ["Did you mean --max_seq_length?"]),
        ({"processor": "absent_module:X"}, ["absent_module"]),
    ],
)
def test_bad_flags(tmp_path, capsys, change, parts):
    flags = mrpc_flags(tmp_path, do_train=True) | change
    assert_says(refusal(capsys, run_classifier, **flags), *parts)
    assert not list(tmp_path.glob("out/model.ckpt*"))


def test_a_boolean_with_a_space(tmp_path, capsys):
    flags = mrpc_flags(tmp_path)
    message = refusal(
        capsys, run_classifier, "--do_eval", "True", "--do_lower_case", "False", **flags
    )
    assert_says(message, "--do_lower_case=false")


def test_a_foreign_flag_only_warns(tmp_path, capsys):
    run(run_classifier, "--horovod", "--gpus", "2", **mrpc_flags(tmp_path, do_eval=True))
    assert "--horovod is not a flag" in capsys.readouterr().err
    assert (tmp_path / "out" / "eval_results.txt").exists()


@pytest.mark.parametrize(
    "change, parts",
    [
        ({"vocab_size": 100}, ["198 tokens", "100"]),
        ({"num_attention_heads": 5}, ["hidden_size is 24", "(5)"]),
        ({"hidden_size": 48}, ["another size", "24", "48"]),
        ({"num_hidden_layers": 4}, ["lacks", "layer_3"]),
        ({"num_hidden_layers": 2}, ["another size", "layer_2"]),
        ({"hidden_size": "24"}, ["hidden_size", "whole number"]),
    ],
)
def test_bad_configs(tmp_path, capsys, change, parts):
    for path in MICRO.glob("bert_model.ckpt*"):
        shutil.copy(path, tmp_path)
    flags = mrpc_flags(tmp_path, do_train=True, init_checkpoint=tmp_path / "bert_model.ckpt")
    flags |= {
        "vocab_file": MICRO / "vocab.txt",
        "bert_config_file": write_config(tmp_path, **change),
    }
    assert_says(refusal(capsys, run_classifier, **flags), *parts)


def test_a_config_with_other_heads_than_the_checkpoints(tmp_path, capsys):
    config = write_config(tmp_path, num_attention_heads=4)  # which no shape would reveal
    message = refusal(
        capsys, run_classifier, **mrpc_flags(tmp_path, do_eval=1, bert_config_file=config)
    )
    assert_says(message, "num_attention_heads is 3, not 4")


def test_a_vocabulary_without_a_special_token(tmp_path, capsys):
    vocab = tmp_path / "v.txt"
    vocab.write_text((MICRO / "vocab.txt").read_text().replace("[SEP]", "[sep]"))
    message = refusal(
        capsys, run_classifier, **mrpc_flags(tmp_path, do_eval=True, vocab_file=vocab)
    )
    assert_says(message, vocab, "[SEP]")


@pytest.mark.parametrize("row", ["1\t2\t3\tonly one text\n", "maybe\t2\t3\ta\tb\n"])
def test_a_bad_dev_row_is_found_before_training(tmp_path, capsys, row):
    data = shutil.copytree(MICRO / "MRPC", tmp_path / "data")
    with open(data / "dev.tsv", "a") as file:
        file.write(row)
    flags = mrpc_flags(tmp_path, do_train=True, do_eval=True, data_dir=data)
    assert_says(refusal(capsys, run_classifier, **flags), "dev.tsv, line 23")
    assert not list(tmp_path.glob("out/model.ckpt*"))


@pytest.mark.parametrize(
    "change, parts",
    [
        ({"input_file": f"{RECORDS},/nowhere/*"}, ["no file matches /nowhere/*"]),
        ({"input_file": MICRO / "corpus.txt"}, ["not a TFRecord"]),
        ({"input_file": RECORDS.with_name("eval.tf_record")}, ["masked_lm_positions"]),
        ({"max_seq_length": 32}, ["48", "--max_seq_length is 32"]),
        ({"max_predictions_per_seq": 20}, ["7", "--max_predictions_per_seq is 20"]),
        ({"eval_steps": 2}, ["--eval_file"]),
        ({"dynamic_masking": True, "vocab_file": None}, ["--vocab_file"]),
    ],
)
def test_bad_pretraining_flags(tmp_path, capsys, change, parts):
    assert_says(refusal(capsys, run_pretraining, **pretraining_flags(tmp_path, **change)), *parts)


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda data: b"", "no records"),
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:900] + b"\xff" + data[901:], "record 3"),
    ],
)
def test_damaged_records(tmp_path, capsys, damage, cause):
    path = tmp_path / "records"
    path.write_bytes(damage(RECORDS.read_bytes()))
    message = refusal(capsys, run_pretraining, **pretraining_flags(tmp_path, input_file=path))
    assert_says(message, path, cause)


@pytest.mark.parametrize(
    "name, value, row",
    [
        ("input_ids", 198, 4),
        ("masked_lm_ids", -1, 4),
        ("segment_ids", 2, 4),
        ("input_ids", 999, 290),
    ],
)
def test_an_id_out_of_range_is_named(tmp_path, capsys, name, value, row):
    rows = (read_records(RECORDS) * 10)[:300]
    features = {key: np.array([record[key] for record in rows]) for key in rows[0]}
    features[name][row, 1] = value
    path = write_records(tmp_path / "records", features)
    flags = pretraining_flags(tmp_path, input_file=path, train_batch_size=300)
    assert_says(
        refusal(capsys, run_pretraining, **flags), f"record {row + 1}: {name} holds {value}"
    )


def test_the_originals_folder_for_another_task_is_refused(tmp_path, capsys):
    shutil.copytree(MICRO / "finetuned", tmp_path / "out")
    flags = pretraining_flags(tmp_path, {"num_hidden_layers": 3})
    assert_says(refusal(capsys, run_pretraining, **flags), "another task")
    assert not (tmp_path / "out" / "bert_config.json").exists()


def test_an_untrained_head_warns(tmp_path, capsys):
    run_pretraining.BertPretrainer.from_pretrained(MICRO).save_pretrained(tmp_path / "m")
    run(run_classifier, **mrpc_flags(tmp_path, do_predict=True, init_checkpoint=tmp_path / "m"))
    assert "Warning: Untrained" in capsys.readouterr().err


def test_running_out_of_memory_names_the_flags(tmp_path, capsys, monkeypatch):
    def exhaust(*arguments):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(steps.TrainStep, "__call__", exhaust)
    message = refusal(capsys, run_pretraining, **pretraining_flags(tmp_path))
    assert_says(message, "--gradient_accumulation_steps", "--precision", "--jit_compile")


def test_a_real_process_shows_no_traceback(tmp_path):
    process = run_process("run_pretraining", **pretraining_flags(tmp_path, max_seq_length=32))
    assert process.returncode == 1
    assert process.stderr.startswith("Error: ") and len(process.stderr.splitlines()) == 1


def test_a_saved_classifier_is_no_output_dir(tmp_path, capsys):
    model = run_classifier.BertClassifier.from_pretrained(MICRO, labels=["sad", "glad"])
    model.save_pretrained(tmp_path / "out")
    message = refusal(capsys, run_classifier, **mrpc_flags(tmp_path, do_train=True))
    assert_says(message, "another model")


def test_outputs_that_are_not_finite_are_no_predictions(tmp_path, capsys):
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    model.bert.pooler.bias.assign(np.full(24, np.nan))
    model.save_pretrained(tmp_path / "m")
    flags = mrpc_flags(tmp_path, do_predict=True, init_checkpoint=tmp_path / "m")
    assert_says(refusal(capsys, run_classifier, **flags), "not finite")
    assert not (tmp_path / "out" / "test_results.tsv").exists()


def test_a_bad_record_met_late_costs_no_steps(tmp_path, capsys):
    rows = (read_records(RECORDS) * 10)[:300]
    features = {key: np.array([record[key] for record in rows]) for key in rows[0]}
    features["input_ids"][290, 1] = 999
    path = write_records(tmp_path / "records", features)
    flags = pretraining_flags(tmp_path, input_file=path, train_batch_size=2, num_train_steps=150)
    assert_says(refusal(capsys, run_pretraining, **flags), "record 291")
    assert saved_steps(tmp_path / "out") == [log_of(tmp_path / "out")[-1]["step"]]
