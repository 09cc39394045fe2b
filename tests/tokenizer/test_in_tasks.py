"""Tokenizers other than plain WordPiece, through the tasks, the folders and the exports."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import MICRO, REFERENCE, read_records, refusal, run

import create_pretraining_data
import export_model
import modeling
import run_classifier
import run_pretraining
import run_squad
from bertlib.corpus.masking import Masker, restored_ids
from bertlib.frameworks import tf
from bertlib.tasks.squad.question_windows import QuestionWindows
from run_inference import Predictor
from run_squad import SquadExample
from tokenization import FullTokenizer

TOKENIZERS = REFERENCE / "tokenizers"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random BERT of one segment, with RoBERTa's tokenizer."""
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = modeling.BertConfig(381, **sizes, intermediate_size=20, type_vocab_size=1)
    tokenizer = FullTokenizer.from_pretrained(TOKENIZERS / "roberta")
    folder = tmp_path_factory.mktemp("bpe")
    run_pretraining.BertPretrainer(config).save_pretrained(folder, tokenizer)
    return folder


def test_fill_mask_sees_the_tokenizers_own_ids(model):
    predictor, text = Predictor(model), "It is <mask>."
    ((mask,),) = (result["masks"] for result in predictor.fill_mask([text], top_k=3))
    tokenizer = predictor.tokenizer
    ids = tokenizer.frame(*tokenizer.encode_batch([text, ""]), 32).ids
    outputs = run_pretraining.BertPretrainer.from_pretrained(model).named_outputs(
        {"input_ids": np.array([ids])}
    )
    logits = outputs["masked_lm_logits"][0, ids.index(tokenizer.special_id("mask"))].numpy()
    assert text[mask["start"] : mask["end"]] == "<mask>"
    best = [tokenizer.decode([index]) for index in np.argsort(-logits)[:3]]
    assert [candidate["token"] for candidate in mask["candidates"]] == best


def test_a_run_keeps_its_tokenizer_and_notices_another(model, tmp_path, capsys):
    out = tmp_path / "out"
    flags = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "do_train": True, "output_dir": out}
    flags |= {"num_train_steps": 2, "train_batch_size": 4, "max_seq_length": 32}
    assert "Leave the flag out" in refusal(
        capsys, run_classifier, init_checkpoint=model, vocab_file=MICRO / "vocab.txt", **flags
    )
    run(run_classifier, init_checkpoint=model, **flags)
    assert Predictor(out).tokenizer.stored == FullTokenizer.from_pretrained(model).stored

    other = shutil.copytree(model, tmp_path / "other")
    pipeline = json.loads((other / "tokenizer.json").read_text())
    pipeline["model"]["merges"].pop()
    (other / "tokenizer.json").write_text(json.dumps(pipeline))
    assert "another model" in refusal(capsys, run_classifier, init_checkpoint=other, **flags)


@pytest.mark.parametrize("format_name", ["huggingface", "checkpoint", "saved_model"])
def test_exports_carry_the_tokenizer(model, tmp_path, format_name, capsys):
    out = tmp_path / "out"
    run(export_model, init_checkpoint=model, format=format_name, head="encoder", output_dir=out)
    assert FullTokenizer.from_pretrained(out).stored == FullTokenizer.from_pretrained(model).stored
    assert ("takes ids alone" in capsys.readouterr().err) == (format_name == "saved_model")


def test_overwriting_leaves_nothing_of_the_earlier_tokenizer(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    modeling.BertModel.from_pretrained(MICRO).save_pretrained(folder, overwrite=True)
    assert (
        FullTokenizer.from_pretrained(folder).stored == FullTokenizer.from_pretrained(MICRO).stored
    )


@pytest.mark.parametrize("name", ["roberta", "unigram"])
def test_an_answer_is_found_by_its_offsets(name):
    tokenizer = FullTokenizer.from_pretrained(TOKENIZERS / name)
    words = ["He", "repaired", "the", "door,", "then."]
    example = SquadExample("1", "What?", words, "the door", 2, 3)
    questions = QuestionWindows([example], tokenizer, 64, 8, 16, is_training=True)
    row = {key: values[0] for key, values in questions.batch(np.array([0])).items()}
    answer = row["input_ids"][row["start_positions"] : row["end_positions"] + 1]
    assert tokenizer.decode(answer).strip() == "the door"


@pytest.mark.parametrize("name", ["roberta", "unigram", "mpnet"])
def test_masked_records_leave_special_tokens_alone(name, tmp_path):
    flags = {"input_file": MICRO / "corpus.txt", "output_file": tmp_path / "out", "dupe_factor": 20}
    flags |= {"max_seq_length": 48, "do_whole_word_mask": True, "masked_lm_prob": 0.4}
    run(create_pretraining_data, init_checkpoint=TOKENIZERS / name, **flags)
    tokenizer, records = (
        FullTokenizer.from_pretrained(TOKENIZERS / name),
        read_records(tmp_path / "out"),
    )
    stored = {key: tf.constant([record[key] for record in records]) for key in records[0]}
    text, is_token = restored_ids(stored).numpy(), stored["input_mask"].numpy() > 0
    assert (text[~is_token] == 1).all() and not stored["segment_ids"].numpy().any()
    assert (text[:, 0] == 0).all() and ((text == 2).sum(axis=1) == 3).all()
    tokens = tokenizer.stored.tokens
    starts_word = np.array([t[:2] != "##" if name == "mpnet" else t[0] in "Ġ▁北" for t in tokens])
    special = tokenizer.convert_tokens_to_ids(tokenizer.special)
    draws = tf.random.stateless_uniform([*text.shape, 3], [1, 2])
    for batch in (stored, Masker(tokenizer, len(tokens), 0.4, True)(stored, draws)):
        is_used, is_chosen = batch["masked_lm_weights"].numpy() > 0, np.zeros(text.shape, bool)
        is_chosen[is_used.nonzero()[0], batch["masked_lm_positions"].numpy()[is_used]] = True
        shown = batch["input_ids"].numpy()[is_chosen]
        assert not np.isin(text[is_chosen], special).any()
        assert set(shown) & set(special) == {tokenizer.special_id("mask")}
        is_plain = ~np.isin(text, special)
        is_inside = is_plain[:, :-1] & is_plain[:, 1:] & ~starts_word[text[:, 1:]]
        assert (is_chosen[:, 1:] == is_chosen[:, :-1])[is_inside].all()


class Letters:
    """All that the original's functions ask of a tokenizer."""

    def tokenize(self, text):
        return list(text.replace(" ", ""))

    def convert_tokens_to_ids(self, tokens):
        return [{"[CLS]": 1, "[SEP]": 2}.get(token) or ord(token) for token in tokens]


class LetterSubclass(Letters, FullTokenizer):
    pass


@pytest.mark.parametrize("tokenizer", [Letters(), LetterSubclass(os.fsencode(MICRO / "vocab.txt"))])
def test_a_users_own_tokenizer(tokenizer):
    example = run_classifier.InputExample("1", "ab", "c", "yes")
    (features,) = run_classifier.convert_examples_to_features([example], ["yes"], 7, tokenizer)
    assert features.input_ids == [1, 97, 98, 2, 99, 2, 0]
    question, windows = SquadExample("1", "q", ["ab", "cd"], "c", 1, 1), []
    run_squad.convert_examples_to_features([question], tokenizer, 12, 4, 4, True, windows.append)
    assert windows[0].tokens == ["[CLS]", "q", "[SEP]", *"abcd", "[SEP]"]
    assert windows[0].token_to_orig_map == {3: 0, 4: 0, 5: 1, 6: 1}
    assert (windows[0].start_position, windows[0].end_position) == (5, 5)
