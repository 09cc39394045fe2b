"""Pre-training from raw text, the fast recipe, and ELECTRA's objective."""

import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import MICRO, refusal, run
from training_helpers import (
    RECORDS,
    assert_same_tensors,
    log_of,
    mrpc_flags,
    pretraining_flags,
    results_of,
    saved_steps,
    tensors,
)

import export_model
import modeling
import run_classifier
import run_pretraining
import tokenization
from bertlib.corpus import reading, vocab_learning
from bertlib.frameworks import keras, tf
from bertlib.models import checkpoints
from bertlib.nn.mode import Mode
from bertlib.tasks.pretraining import electra, recipes
from bertlib.tasks.pretraining.data import TextRows
from bertlib.training import loop

TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")
CLS, SEP = map(TOKENIZER.special_id, ("cls", "sep"))
DOCUMENTS = [
    ["The cat sat on the mat.", "A dog ran. The man sat."] * 3,
    ["A man ran!"],
    ["The dog sat on a cat.", "The mat ran?"] * 5,
]
TEXT = "\n\n".join(map("\n".join, DOCUMENTS)) + "\n"
SMALL = {"max_seq_length": 16, "train_batch_size": 4, "max_eval_steps": 2, "do_train": True}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    (path := tmp_path_factory.mktemp("corpus") / "corpus.txt").write_text(TEXT)
    return path


def stream_of(*paths):
    reading.write_token_stream(target := f"{paths[0]}.ids", list(map(str, paths)), TOKENIZER, None)
    return reading.read_token_stream(target, TOKENIZER)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("packed.txt.gz", gzip.compress(TEXT.encode())),
        ("rows.jsonl", "\n".join(json.dumps({"text": " ".join(d)}) for d in DOCUMENTS).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_form_of_a_corpus_gives_its_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    documents = TOKENIZER.encode_batch(list(map(" ".join, DOCUMENTS)))
    assert stream_of(tmp_path / name).tolist() == [n for d in documents for n in (*d, SEP, CLS)]


@pytest.mark.parametrize("bad", ['{"id": 7}', '{"text": 3}', '{"text": "A', "[", "# a"])
@pytest.mark.parametrize(("name", "line"), [("a.jsonl", 1), ("a.JSON", 1), ("wiki_00", 2)])
def test_a_bad_row_of_json_is_named(tmp_path, bad, name, line):
    (tmp_path / name).write_text('{"text": "A cat."}\n' * (line - 1) + bad)
    with pytest.raises(ValueError, match=f"{name}, line {line}: no text is found"):
        stream_of(tmp_path / name)


def test_a_null_text_is_skipped_and_json_without_text_is_refused(tmp_path):
    (path := tmp_path / "rows").write_text('{"text": null}\n{"text": "A cat."}')
    assert stream_of(path).tolist() == [*TOKENIZER.encode_batch(["A cat."])[0], SEP, CLS]
    path.write_text('{"id": 7}')
    with pytest.raises(ValueError, match="line 1: no text is found"):
        stream_of(path)


def test_no_vocabulary_is_learned_in_vain_or_passed_over(tmp_path, corpus, capsys):
    flags = SMALL | {"input_text": corpus, "output_dir": tmp_path, "vocab_size": 60}
    assert "Add --recipe=fast" in refusal(capsys, run_pretraining, **flags)
    assert not list(tmp_path.glob("vocabulary-*"))
    shutil.copy(MICRO / "vocab.txt", tmp_path)
    assert "Leave out --vocab_size" in refusal(capsys, run_pretraining, recipe="fast", **flags)


def test_rows_are_full_and_look_like_those_of_fine_tuning(corpus):
    stream = stream_of(corpus)
    rows = TextRows(stream, TOKENIZER, 16, 2)
    batch = next(rows.in_order(rows.count))
    ids, starts = batch["input_ids"], batch["document_starts"]
    assert (ids[:, 0] == CLS).all() and (ids[:, -1] == SEP).all() and batch["input_mask"].all()
    assert ids[0, 1:-1].tolist() == stream[:14].tolist()
    assert ((starts == np.arange(16)) == (ids == CLS)).all() and starts.any()
    second = batch["segment_ids"] > 0
    assert second[1::2].any() and not second[::2].any() and not second[ids == CLS].any()
    assert (ids[:, :-1][second[:, 1:] > second[:, :-1]] == SEP).all()


def test_a_batch_follows_from_its_step_and_each_pass_cuts_elsewhere(corpus):
    rows = TextRows(stream_of(corpus), TOKENIZER, 16, 2)
    passes = rows.shuffled(rows.count, slice(None), 1, 0)
    first, second = next(passes)["input_ids"], next(passes)["input_ids"]
    late_part = next(rows.shuffled(rows.count, slice(2, 4), 1, 1))["input_ids"]
    assert late_part.tolist() == second[2:4].tolist()
    assert sorted(first.tolist()) != sorted(second.tolist())


@pytest.fixture(scope="module")
def fast(corpus, tmp_path_factory):
    """One command, from text alone."""
    out = tmp_path_factory.mktemp("fast")
    texts = {"input_text": corpus, "eval_text": corpus, "vocab_size": 60}
    figures = run_pretraining.pretrain(
        None, out, recipe="fast", num_train_steps=200, **texts, **SMALL
    )
    return out, figures


def test_one_command_learns_a_vocabulary_and_a_modernbert(fast):
    out, figures = fast
    config, log = modeling.BertConfig.from_json_file(out / "bert_config.json"), log_of(out)
    assert (config.model_type, config.hidden_size, config.num_hidden_layers) == (
        "modernbert",
        128,
        2,
    )
    assert tokenization.FullTokenizer.from_pretrained(out).tokenize("The cat") == ["the", "cat"]
    assert figures["masked_lm_loss"] < 0.55 * np.log(config.vocab_size)
    rates = [line["learning_rate"] for line in log]
    assert rates[0] == 0 and rates[10] == rates[50] == max(rates) > 10 * rates[-1]


def test_a_new_model_knows_the_words_frequencies(corpus, tmp_path):
    texts = {"input_text": corpus, "eval_text": corpus, "vocab_size": 60}
    figures = run_pretraining.pretrain(
        None, tmp_path, recipe="fast", num_train_steps=1, learning_rate=0.0, **texts, **SMALL
    )
    size = modeling.BertConfig.from_json_file(tmp_path / "bert_config.json").vocab_size
    assert figures["masked_lm_loss"] < 0.85 * np.log(size)


def test_its_folder_is_scored_again_fine_tuned_and_exported(fast, corpus, tmp_path):
    out, figures = fast
    again = run_pretraining.pretrain(out, tmp_path / "scored", eval_text=corpus, max_eval_steps=2)
    assert again["masked_lm_loss"] == pytest.approx(figures["masked_lm_loss"], abs=1e-6)
    run(run_classifier, "--do_train", **mrpc_flags(tmp_path, init_checkpoint=out))
    name = "bert/embeddings/word_embeddings"
    np.testing.assert_allclose(tensors(tmp_path / "out")[name], tensors(out)[name], atol=0.05)
    run(export_model, init_checkpoint=out, format="huggingface", output_dir=tmp_path / "hf")
    classes = json.loads((tmp_path / "hf" / "config.json").read_text())["architectures"]
    assert classes == ["ModernBertForMaskedLM"]


def text_flags(folder, corpus, **flags):
    own = {"input_file": None, "max_predictions_per_seq": None, "input_text": corpus}
    return pretraining_flags(folder, **own | SMALL | flags)


@pytest.fixture(scope="module")
def replaced(corpus, tmp_path_factory):
    """ELECTRA with Muon, dropout and raw text: all that is new to resuming, at once."""
    folder = tmp_path_factory.mktemp("electra")
    own = {"objective": "electra", "optimizer": "muon", "save_checkpoints_steps": 3}
    run(run_pretraining, "--do_eval", **(flags := text_flags(folder, corpus, **own)))
    return folder / "out", flags


def test_a_resumed_run_ends_with_the_same_two_networks(replaced, tmp_path, monkeypatch):
    out, flags = replaced
    shutil.copytree(out, copy := tmp_path / "out")
    for path in copy.glob("model.ckpt-6*"):
        path.unlink()
    monkeypatch.setattr(reading, "write_token_stream", None)  # the tokens were kept
    run(run_pretraining, **flags | {"output_dir": copy})
    assert saved_steps(copy) == [3, 6] and log_of(copy) == log_of(out)
    assert_same_tensors(copy, out, 0)
    assert any(name.startswith("generator/layer_0") for name in tensors(out))


def test_the_one_command_goes_on_with_the_vocabulary_that_it_learned(corpus, tmp_path, capsys):
    out, copy = tmp_path / "out", tmp_path / "copy"
    flags = SMALL | {"recipe": "fast", "objective": "electra", "model_size": "tiny"}
    flags |= {"input_text": corpus, "num_train_steps": 4, "save_checkpoints_steps": 2}
    run(run_pretraining, output_dir=out, vocab_size=60, **flags)
    shutil.copytree(out, copy, ignore=shutil.ignore_patterns("model.ckpt-4*"))
    message = refusal(capsys, run_pretraining, output_dir=copy, vocab_size=70, **flags)
    assert "Leave out --vocab_size" in message
    run(run_pretraining, output_dir=copy, vocab_size=60, **flags)
    assert_same_tensors(copy, out, 0)

    run(export_model, init_checkpoint=out, format="huggingface", output_dir=tmp_path / "hf")
    exported = modeling.BertModel.from_pretrained(tmp_path / "hf")
    assert exported.config.model_type == "modernbert"
    for name, values in exported.named_weights().items():
        np.testing.assert_array_equal(values, tensors(out)[name])


def test_electra_reports_both_networks(replaced):
    names = {"generator_loss", "discriminator_loss", "discriminator_precision"}
    first, results = log_of(replaced[0])[0], results_of(replaced[0])
    assert names | {"discriminator_recall"} <= first.keys() & results.keys()
    both = first["generator_loss"] + 50 * first["discriminator_loss"]
    assert first["loss"] == pytest.approx(both, rel=1e-5)


def test_electras_folder_is_its_discriminator(replaced, tmp_path):
    out, name = replaced[0], "bert/encoder/layer_0/output/dense/kernel"
    model = run_classifier.BertClassifier.from_pretrained(out, num_labels=2)
    np.testing.assert_array_equal(model.named_weights()[name], tensors(out)[name])
    run(export_model, init_checkpoint=out, format="checkpoint", output_dir=tmp_path)
    exported = tensors(checkpoints.for_inference(str(tmp_path)) or tmp_path / "bert_model.ckpt")
    assert name in exported and all(each.startswith("bert/") for each in exported)


def test_a_draw_that_equals_the_true_token_counts_as_original():
    keras.utils.set_random_seed(0)
    model = run_pretraining.ElectraPretrainer(modeling.BertConfig(20, 8, 2, 2, 12))
    model.word_bias.assign(50.0 * (np.arange(20) == 7))  # the generator always draws 7
    model.verdict.bias.assign([5.0])  # and the discriminator flags every token
    batch = {
        "input_ids": [[2, 4, 4, 9, 3, 0]],
        "input_mask": [[1, 1, 1, 1, 1, 0]],
        "segment_ids": [[0] * 6],
        "masked_lm_positions": [[1, 2, 0]],
        "masked_lm_ids": [[7, 8, 0]],
        "masked_lm_weights": [[1.0, 1.0, 0.0]],
        "generator_draws": [[0.3, 0.9, 0.5]],
    }
    sums = model.loss_sums({name: tf.constant(rows) for name, rows in batch.items()}, Mode(True))
    expected = {"generator_loss": 25, "discriminator_loss": 4.007}
    expected |= {"discriminator_precision": 0.2, "discriminator_recall": 1}
    assert model.figures({k: float(v) for k, v in sums.items()}) == pytest.approx(expected, abs=0.1)


def test_the_generator_draws_by_its_probabilities():
    shares = np.array([0.5, 0.0, 0.125, 0.375])
    logits = tf.constant(np.tile(np.log(shares + 1e-30), (800, 1)), tf.float32)
    drawn = electra.sample(logits, (tf.range(800.0) + 0.5) / 800)
    assert (np.bincount(drawn) / 800).tolist() == shares.tolist()


def test_minutes_become_steps_once(corpus, tmp_path, monkeypatch, capsys):
    timed, steps_in = [], loop.steps_in

    def capped(seconds, *others):
        timed.append((seconds, steps_in(seconds, *others)))
        return 150

    monkeypatch.setattr(loop, "steps_in", capped)
    flags = text_flags(tmp_path, corpus, num_train_steps=None, num_warmup_steps=None)
    for _ in range(2):
        run(run_pretraining, train_minutes=0.05, **flags)
    assert len(timed) == 1 and timed[0][0] == 3 and timed[0][1] >= 1
    assert saved_steps(tmp_path / "out") == [150]
    rates = [line["learning_rate"] for line in log_of(tmp_path / "out")]
    assert np.argmax(np.diff(rates) < 0) in (14, 15)
    rows = TextRows(stream_of(corpus), TOKENIZER, 16, 2).count
    assert f"150 steps make {600 / rows:.0f} passes" in capsys.readouterr().err


def test_further_training_keeps_the_architecture_and_takes_records(tmp_path):
    lengths = {"max_seq_length": 48, "max_predictions_per_seq": 7}
    run_pretraining.pretrain(MICRO, tmp_path, RECORDS, recipe="fast", num_train_steps=2, **lengths)
    flags = json.loads((tmp_path / "bert_record.json").read_text())["flags"]
    assert (flags["objective"], flags["optimizer"]) == ("mlm", "muon")
    both = (modeling.BertModel.from_pretrained(path) for path in (MICRO, tmp_path))
    before, after = (model.get_embedding_table() for model in both)
    assert 0 < np.abs(after - before).max() < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective": "mlm_nsp"}, "raw text has no sentence pairs"),
        ({"input_file": RECORDS}, "--input_file or --input_text, but not both"),
        ({"model_size": "tiny"}, "--model_size or --bert_config_file, but not both"),
        ({"train_minutes": 1}, "--train_minutes or --num_train_steps, but not both"),
        ({"input_text": RECORDS}, "holds records. Give it as --input_file"),
        ({"input_text": "missing*.txt"}, "missing*.txt"),
    ],
)
def test_refusals(corpus, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, run_pretraining, **text_flags(tmp_path, corpus, **flags))
    assert not list(tmp_path.glob("out/model.ckpt*"))


def test_a_new_model_begins_by_looking_at_its_neighbours():
    config = recipes.fast_config(vocab_learning.named_config("tiny", 50)) | {
        "initializer_range": 1e-4
    }
    bert = modeling.BertModel(config)
    recipes.apply_neighbour_bias(bert)
    for layer in bert.attention_probabilities({"input_ids": np.full((1, 128), 9)}):
        at_middle = layer.numpy()[0, :2, 60]
        assert at_middle.argmax(axis=1).tolist() == [59, 61]
        assert at_middle[:, 56:65].sum(axis=1).min() > 0.7
