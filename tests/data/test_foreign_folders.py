"""A folder that someone else has prepared leads neither a write nor a read out of it."""

import json
import shutil

import pytest
from helpers import MICRO, refusal, run
from released_runs import V1

import build_vocab
import modeling
import run_classifier
import run_inference
import tokenization


@pytest.fixture
def linked(tmp_path):
    """Gives a folder in which these names are links to one file, which must stay as it is."""
    (precious := tmp_path / "precious").write_text("mine")
    (folder := tmp_path / "out").mkdir()

    def link(*names):
        for name in names:
            (folder / name).symlink_to(precious)
        return folder

    yield link
    assert precious.read_text() == "mine"


def test_training_replaces_links_and_escapes_labels(linked, tmp_path, capsys):
    names = ["eval_results.txt", "test_results.tsv", "train_log.jsonl", "checkpoint"]
    out = linked(*names, "train.tf_record", "model.ckpt-1.data-00000-of-00001")
    (table := tmp_path / "table.csv").write_text("text,label\n" + "old,a\ndoor,\x1b[2Jb\n" * 4)
    flags = {"train_file": table, "eval_file": table, "predict_file": table, "output_dir": out}
    flags |= {"train_batch_size": 8, "num_train_epochs": 1, "max_seq_length": 8}
    run(run_classifier, "--do_train", "--do_eval", "--do_predict", init_checkpoint=MICRO, **flags)
    assert all((out / name).is_file() and not (out / name).is_symlink() for name in names)
    messages = capsys.readouterr().err
    assert "[2Jb" in messages and "\x1b" not in messages


def test_saving_replaces_links(linked):
    out = linked("vocab.txt", "bert_config.json", "bert_record.json", "bert_model.ckpt.index")
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    modeling.BertModel.from_pretrained(MICRO).save_pretrained(out, tokenizer, overwrite=True)
    assert not any(path.is_symlink() for path in out.iterdir())


def test_new_words_are_not_replaced_by_the_vocabulary(linked, capsys):
    out = linked("vocab.txt")
    flags = {"init_checkpoint": MICRO, "new_words_file": out / "vocab.txt", "output_dir": out}
    assert "already holds vocab.txt" in refusal(capsys, build_vocab, **flags)


def test_a_module_outside_the_folder_is_not_read(tmp_path, capsys):
    model = shutil.copytree(V1 / "huggingface", tmp_path / "model")
    paths = {"Transformer": "", "Pooling": str(tmp_path)}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (model / "modules.json").write_text(json.dumps(modules))
    flags = {"init_checkpoint": model, "task": "embed", "text": "a"}
    assert "outside its folder" in refusal(capsys, run_inference, **flags)


def test_an_absurd_token_id_is_refused(tmp_path, capsys):
    model = shutil.copytree(V1 / "huggingface", tmp_path / "model")
    (model / "vocab.txt").unlink()
    pieces = {"type": "WordPiece", "vocab": {"[UNK]": 0, "a": 2_000_000}}
    (model / "tokenizer.json").write_text(json.dumps({"model": pieces}))
    assert "an id from 0" in refusal(capsys, run_inference, init_checkpoint=model, text="a")
