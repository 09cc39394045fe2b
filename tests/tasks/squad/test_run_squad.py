import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, read_records, refusal, run
from training_helpers import NO_DROPOUT, results_of, write_config

import run_squad
import tokenization
from bertlib.frameworks import keras, tf
from bertlib.nn.mode import Mode

LENGTHS = {"max_seq_length": 64, "doc_stride": 24, "max_query_length": 16}
REFERENCE_FLAGS = LENGTHS | {"init_checkpoint": MICRO, "n_best_size": 64, "max_answer_length": 8}
V1, V2 = MICRO / "squad_v1.json", MICRO / "squad_v2.json"


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(("version", "jit_compile"), [(1, False), (2, True)])
def test_predictions_equal_the_original(tmp_path, version, jit_compile):
    run(
        run_squad,
        "--do_predict",
        predict_file=MICRO / f"squad_v{version}.json",
        version_2_with_negative=version == 2,
        jit_compile=jit_compile,
        output_dir=tmp_path,
        **REFERENCE_FLAGS,
    )
    expected = EXPECTED / f"squad_v{version}"
    assert read_records(tmp_path / "eval.tf_record") == read_records(expected / "eval.tf_record")
    predictions = read_json(tmp_path / "predictions.json")
    assert list(predictions.items()) == list(read_json(expected / "predictions.json").items())
    for qas_id, entries in read_json(tmp_path / "nbest_predictions.json").items():
        assert entries[0]["text"] == predictions[qas_id]
        assert len({entry["text"] for entry in entries}) == len(entries)
        assert any(entry["text"] == "" for entry in entries) == (version == 2)
        weights = np.exp([entry["start_logit"] + entry["end_logit"] for entry in entries])
        np.testing.assert_allclose([e["probability"] for e in entries], weights / weights.sum())
    assert (tmp_path / "null_odds.json").exists() == (version == 2)
    if version == 2:
        odds = read_json(expected / "null_odds.json")
        assert read_json(tmp_path / "null_odds.json") == pytest.approx(odds, abs=1e-4)
    # The random model gets no question right, and in version 2 never abstains.
    assert results_of(tmp_path)["eval_exact_match"] == 0


def test_a_chinese_character_scores_as_a_word(tmp_path):
    path = Path(__file__).parent / "cases" / "squad-chinese-f1" / "dev.json"
    lengths = {"max_query_length": 16, "max_answer_length": 1}
    assert run_squad.fine_tune(MICRO, tmp_path, predict=path, **lengths)["eval_f1"] == 40


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squad")
    run(
        run_squad,
        *("--do_train", "--do_predict", "--version_2_with_negative"),
        bert_config_file=write_config(folder, num_hidden_layers=2, **NO_DROPOUT),
        vocab_file=MICRO / "vocab.txt",
        train_file=V2,
        predict_file=V2,
        output_dir=folder,
        train_batch_size=16,
        num_train_epochs=300,
        learning_rate=1e-2,
        eval_steps=100,
        **LENGTHS,
    )
    return folder


def test_training_records_equal_the_original(trained):
    expected = read_records(EXPECTED / "squad_v2" / "train.tf_record")
    assert read_records(trained / "train.tf_record") == expected


def test_training_learns_and_counts_steps_by_questions(trained):
    assert results_of(trained)["best_f1"] > 70
    assert (trained / f"model.ckpt-{int(11 / 16 * 300)}.index").exists()


def test_only_variables_with_a_gradient_have_moments(trained):
    names = {name for name, _ in tf.train.list_variables(str(trained))}
    assert {"bert/pooler/dense/kernel", "cls/squad/output_weights/adam_m"} <= names
    assert "bert/pooler/dense/kernel/adam_m" not in names


def test_the_path_is_enough_and_the_best_threshold_gives_its_score(trained, tmp_path):
    before = results_of(trained)
    run(
        run_squad,
        "--do_eval",
        init_checkpoint=trained,
        eval_file=V2,
        output_dir=tmp_path,
        null_score_diff_threshold=before["best_f1_threshold"],
    )
    assert results_of(tmp_path)["eval_f1"] == before["best_f1"]


def test_public_features_and_dataset_equal_the_original():
    path = EXPECTED / "squad_v2" / "train.tf_record"
    examples = run_squad.read_squad_examples(V2, True, version_2_with_negative=True)
    assert examples[0].doc_tokens[examples[0].start_position] == "the"
    assert (examples[0].end_position, examples[1].end_position) == (5, -1)
    random.Random(12345).shuffle(examples)
    features = []
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    run_squad.convert_examples_to_features(examples, tokenizer, 64, 24, 16, True, features.append)
    records = run_squad.squad_dataset(path, 64, is_training=True).as_numpy_iterator()
    for feature, record in zip(features, records, strict=True):
        for name in ("unique_id", "start_position", "end_position"):
            assert getattr(feature, name) == record[f"{name}s"]
        for name in ("input_ids", "input_mask", "segment_ids", "is_impossible"):
            assert getattr(feature, name) == record[name].tolist()
        assert feature.is_impossible == examples[feature.example_index].is_impossible


@pytest.fixture(scope="module")
def batch():
    dataset = run_squad.squad_dataset(EXPECTED / "squad_v2" / "train.tf_record", 64, True)
    return next(iter(dataset.batch(100)))


@pytest.mark.parametrize("unpadded", [False, True])
def test_the_loss_leaves_padding_out(batch, unpadded):
    model = run_squad.BertQuestionAnswerer.from_pretrained(MICRO)
    outputs, losses = model(batch), []
    for side in ("start", "end"):
        logits, targets = outputs[f"{side}_logits"].numpy(), batch[f"{side}_positions"].numpy()
        for row, mask, target in zip(logits, batch["input_mask"].numpy(), targets, strict=True):
            losses.append(np.log(np.exp(row[mask == 1]).sum()) - row[target])
    loss = model.total_loss(model.loss_sums(batch, Mode(unpadded)), model.loss_weights(batch))
    assert float(loss) == pytest.approx(np.mean(losses), abs=1e-5)


def test_the_model_survives_both_ways_of_saving(trained, batch, tmp_path):
    model = run_squad.BertQuestionAnswerer.from_pretrained(trained)
    model.save_pretrained(tmp_path / "folder")
    model.save(tmp_path / "model.keras")
    for copy in (
        run_squad.BertQuestionAnswerer.from_pretrained(tmp_path / "folder"),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert copy.version_2_with_negative
        np.testing.assert_array_equal(copy(batch)["end_logits"], model(batch)["end_logits"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train_file": None}, "Give --train_file"),
        ({"train_file": V2}, "qas[1]: this question has no answer"),
        ({"do_predict": True, "predict_file": MICRO / "corpus.txt"}, "line 1 column 1"),
        ({"eval_steps": 5}, "Give --eval_file"),
        ({"early_stopping_patience": 2}, "Give --eval_steps"),
        ({"freeze_layers": 4}, "4 layers cannot be frozen"),
        ({"max_query_length": 61}, "no room for the passage"),
    ],
)
def test_bad_input_is_refused_before_training(capsys, tmp_path, flags, message):
    flags = REFERENCE_FLAGS | {"train_file": V1, "train_batch_size": 2} | flags
    assert message in refusal(capsys, run_squad, "--do_train", output_dir=tmp_path, **flags)
    assert not list(tmp_path.glob("model.ckpt*"))


def test_rows_that_the_vocabulary_cannot_read_are_refused(tmp_path):
    answers = {"text": ["Лодка"], "answer_start": [0]}
    rows = [{"context": "Лодка стоит у реки.", "question": "Что стоит?", "answers": answers}]
    with pytest.raises(ValueError, match="cannot read 100% .* --allow_unknown_text"):
        run_squad.fine_tune(MICRO, tmp_path, train=rows, **LENGTHS)
    with pytest.raises(ValueError, match="is not valid JSON"):  # which is read after the rows
        run_squad.fine_tune(
            MICRO, tmp_path, rows, predict=MICRO / "corpus.txt", allow_unknown_text=True, **LENGTHS
        )
