import gzip
import json
import random
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import MICRO, refusal, run
from training_helpers import assert_same_tensors, log_of, results_of

import run_inference
import run_translation
import tokenization
from bertlib.tokenizer import interface
from modeling_seq2seq import Seq2SeqModel
from run_translation import Translator

LETTERS = "abcdefgh"


def reverse(line):
    return " ".join(reversed(line.split()))


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sequences and their reversals. None of the dev set's is in the training set."""
    folder, rng = tmp_path_factory.mktemp("parallel"), random.Random(0)
    lines = (" ".join(rng.choices(LETTERS, k=rng.randint(3, 6))) for _ in range(4000))
    lines = list(dict.fromkeys(lines))
    for name, part in (("dev", lines[:100]), ("train", lines[100:])):
        write_lines(folder / f"{name}.source", part)
        write_lines(folder / f"{name}.target", map(reverse, part))
    write_lines(folder / "vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS])
    return folder


def training_flags(data, output_dir, **changes):
    return {
        "vocab_file": data / "vocab.txt",
        "output_dir": output_dir,
        "train_source_file": data / "train.source",
        "train_target_file": data / "train.target",
        "eval_source_file": data / "dev.source",
        "eval_target_file": data / "dev.target",
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_decoder_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 64,
        "max_seq_length": 8,
        "train_batch_size": 8,
        "num_train_steps": 4,
        "num_warmup_steps": 2,
        "do_train": True,
    } | changes


@pytest.fixture(scope="module")
def trained(data):
    recipe = {"num_train_steps": 900, "num_warmup_steps": 100, "learning_rate": 6e-3}
    flags = training_flags(data, data / "model", train_batch_size=64, eval_steps=100, **recipe)
    run(run_translation, "--do_eval", hidden_dropout_prob=0, **flags)
    return data / "model"


def test_a_small_model_learns_to_reverse_unseen_sequences(data, trained):
    written = (trained / "eval_translations.txt").read_text().splitlines()
    wanted = (data / "dev.target").read_text().splitlines()
    assert sum(a == b for a, b in zip(written, wanted, strict=True)) >= 95
    results = results_of(trained)
    assert results["eval_perplexity"] == pytest.approx(np.exp(results["eval_loss"]), rel=1e-5)
    assert results["eval_accuracy"] > 0.98


def test_the_scores_are_sacrebleu_s(data, trained, tmp_path):
    sacrebleu = pytest.importorskip("sacrebleu")
    references = (data / "dev.target").read_text().replace("a", "A").replace("b", "c").splitlines()
    run(
        run_translation,
        "--do_predict",
        init_checkpoint=trained,
        output_dir=tmp_path,
        predict_file=data / "dev.source",
        reference_file=write_lines(tmp_path / "references", references),
    )
    written = (tmp_path / "translations.txt").read_text().splitlines()
    results = results_of(tmp_path / "eval_results_predict.txt")
    for name, lowercase in (("eval_bleu", False), ("eval_bleu_lowercase", True)):
        expected = sacrebleu.corpus_bleu(written, [references], lowercase=lowercase).score
        assert results[name] == pytest.approx(expected, abs=1e-3)
    assert 5 < results["eval_bleu"] < results["eval_bleu_lowercase"] < 95


def test_each_input_line_gets_one_line_whatever_the_file_s_form(trained, tmp_path, capsys):
    lines = ["a b c d", "", "h g a", " \u200b", "a b " * 10, "c\u2028d e f"]
    path = tmp_path / "input.gz"
    path.write_bytes(gzip.compress("\r\n".join(lines).encode("utf-16")))
    run(
        run_translation,
        "--do_predict",
        init_checkpoint=trained,
        output_dir=tmp_path,
        predict_file=path,
    )
    *written, rest = (tmp_path / "translations.txt").read_text().split("\n")
    assert written[:4] == ["d c b a", "", "a g h", ""] and written[4]
    assert (written[5:], rest) == (["f e d c"], "")
    assert "1 line(s)" in capsys.readouterr().err


def test_the_translator_in_python_with_greedy_and_beam_search(trained):
    for beam_size in (1, 4):
        translate = Translator.from_pretrained(trained, beam_size=beam_size)
        assert translate(["A B C D E", "", "f g h"]) == ["e d c b a", "", "h g f"]
    assert translate([]) == [] and translate([""]) == [""]
    with pytest.raises(ValueError, match="line 2 has 1025 word pieces"):
        translate(["a", "a " * 1025])


def test_a_continued_run_ends_as_an_uninterrupted_one(data, tmp_path):
    run(run_translation, **training_flags(data, tmp_path / "whole"))
    run(run_translation, **training_flags(data, tmp_path / "parts", num_train_steps=2))
    sizes_left_out = dict.fromkeys(["hidden_size", "num_decoder_layers", "vocab_file"])
    run(run_translation, **training_flags(data, tmp_path / "parts", **sizes_left_out))
    assert_same_tensors(tmp_path / "whole", tmp_path / "parts")
    rates = [line["learning_rate"] for line in log_of(tmp_path / "parts")]
    paper = [48**-0.5 * min(step**-0.5, step * 2**-1.5) for step in range(1, 5)]
    assert rates == pytest.approx(paper)


def test_accumulation_under_xla_gives_the_same_losses(data, tmp_path):
    flags = {"hidden_dropout_prob": 0, "learning_rate": 3e-3}
    run(run_translation, **training_flags(data, tmp_path / "plain", **flags))
    flags |= {"jit_compile": True, "gradient_accumulation_steps": 2}
    run(run_translation, **training_flags(data, tmp_path / "compiled", **flags))
    plain, compiled = (
        [line["loss"] for line in log_of(tmp_path / n)] for n in ("plain", "compiled")
    )
    assert compiled == pytest.approx(plain, abs=1e-4)


def test_mixed_precision_translates_too(data, trained, tmp_path):
    flags = {
        "predict_file": write_lines(tmp_path / "in", ["a b c d"]),
        "precision": "mixed_bfloat16",
    }
    run(run_translation, "--do_predict", init_checkpoint=trained, output_dir=tmp_path, **flags)
    assert (tmp_path / "translations.txt").read_text() == "d c b a\n"


def test_unusable_pairs_are_counted_and_shift_nothing(data, trained, tmp_path, capsys):
    def loss(name, sources, targets):
        files = {
            "eval_source_file": write_lines(tmp_path / f"{name}.source", sources),
            "eval_target_file": write_lines(tmp_path / f"{name}.target", targets),
        }
        run(
            run_translation,
            "--do_eval",
            init_checkpoint=trained,
            output_dir=tmp_path / name,
            **files,
        )
        return results_of(tmp_path / name)["eval_loss"]

    dirty = loss("dirty", ["a b c", "", "a " * 8, "", "d e f"], ["c b a", "h", "a", "", "f e d"])
    messages = capsys.readouterr().err
    assert "1 pair(s) are blank on one side only, the first in line 2" in messages
    assert "1 pair(s) are longer than --max_seq_length=8, the first in line 3" in messages
    assert dirty == pytest.approx(loss("clean", ["a b c", "d e f"], ["c b a", "f e d"]))


@pytest.mark.parametrize("flag", ["train_target_file", "eval_target_file", "reference_file"])
def test_files_of_unequal_length_are_refused_with_both_counts(data, tmp_path, capsys, flag):
    files = {"predict_file": data / "dev.source", flag: write_lines(tmp_path / "short", "abc")}
    flags = training_flags(data, tmp_path / "out", **files)
    source = flags["train_source_file" if "train" in flag else "eval_source_file"]
    message = refusal(capsys, run_translation, "--do_eval", "--do_predict", **flags)
    assert f"{source} has {len(source.read_text().splitlines())} lines" in message
    assert "short has 3" in message and not list(tmp_path.glob("out/model*"))


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"hidden_size": 50}, "a multiple of num_attention_heads"),
        ({"vocab_file": None}, "--vocab_file"),
        ({"train_target_file": None}, "--train_target_file"),
        ({"max_seq_length": 3}, "no usable pair"),
        ({"init_checkpoint": MICRO, "vocab_file": None}, "another size or architecture"),
    ],
)
def test_bad_input_is_refused(data, tmp_path, capsys, changes, named):
    assert named in refusal(capsys, run_translation, **training_flags(data, tmp_path, **changes))


def test_a_folder_keeps_its_model_and_its_inputs(data, trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "copy")
    for change in ({"num_decoder_layers": 3}, {"num_attention_heads": 2}):
        message = refusal(capsys, run_translation, **training_flags(data, folder, **change))
        assert "holds another model" in message and next(iter(change)) in message
    own = write_lines(folder / "translations.txt", ["a b c"])
    refusal(capsys, run_translation, "--do_predict", output_dir=folder, predict_file=own)
    assert own.read_text() == "a b c\n"
    assert "run_translation.py" in refusal(capsys, run_inference, init_checkpoint=folder, text="a")


def test_a_config_of_other_arithmetic_or_of_a_bert_is_refused(data, trained, tmp_path, capsys):
    config = json.loads((trained / "bert_config.json").read_text())
    config |= {"num_attention_heads": 2, "max_position_embeddings": 1024}
    flags = {"bert_config_file": write_lines(tmp_path / "other.json", [json.dumps(config)])}
    flags |= {"init_checkpoint": trained, "predict_file": data / "dev.source"}
    message = refusal(capsys, run_translation, "--do_predict", output_dir=tmp_path, **flags)
    assert "num_attention_heads is 4, not 2" in message

    del config["is_encoder_decoder"]
    path = write_lines(tmp_path / "bert_config.json", [json.dumps(config)])
    flags = training_flags(data, tmp_path, bert_config_file=path, num_attention_heads=None)
    assert "describes a BERT" in refusal(capsys, run_translation, **flags)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_are_read_alike_in_both_forms(data, trained, tmp_path, form):
    tokens = (data / "vocab.txt").read_text().replace("\nb\n", "\n\u00e4\n")
    (tmp_path / "vocab.txt").write_text(unicodedata.normalize(form, tokens))
    tokenizer = tokenization.FullTokenizer(tmp_path / "vocab.txt", do_lower_case=False)
    translate = Translator(Seq2SeqModel.from_pretrained(trained), tokenizer, beam_size=1)
    assert translate(["a \u00e4 c d", "a a\u0308 c d"]) == ["d c \u00e4 a"] * 2


def test_without_sacrebleu_the_install_command_is_given(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run_translation, "_has_sacrebleu", lambda: False)
    files = {"predict_file": data / "dev.source", "reference_file": data / "dev.target"}
    message = refusal(capsys, run_translation, "--do_predict", output_dir=tmp_path, **files)
    assert 'pip install ".[bleu]"' in message


@pytest.mark.parametrize(
    "text",
    [
        "Two young, well-dressed men (and a dog) aren't here; it's 3.5 miles, or $1,000!",
        'A sign says "Stop here" and the dogs\' owner says: "No."',
        "Sie sagt „Hallo“ um 12:30 Uhr.",
        "¿Qué es l'eau? It is 50% of the U.S. and/or 'more' than that...",
        "In 1990, 20 men & women left rooms 1, 2 and 3 in 2019. 20 stayed.",
        "我喜欢猫，也喜欢狗。",
        "한국어 문장 입니다.",
    ],
)
def test_detokenizing_restores_ordinary_text(text):
    words = tokenization.BasicTokenizer(do_lower_case=False).tokenize(text)
    pieces = [piece for word in words for piece in (word[0], *(f"##{char}" for char in word[1:]))]
    assert interface.detokenize(pieces) == text


@pytest.mark.parametrize(
    "before, pieces, added",
    [
        (["play"], ["##ing", "well", "."], "ing well."),
        (["it", "'"], ["s", "so"], "s so"),
        (["a", "("], ["b", ")"], "b)"),
        ([], ["##a", "b"], "a b"),
        (["é"], ["b"], " b"),
    ],
)
def test_a_continuation_joins_its_text(before, pieces, added):
    assert interface.continuation(before, pieces) == added


@pytest.mark.parametrize("side", ["source", "target"])
def test_one_file_may_end_in_blank_lines(data, trained, tmp_path, side):
    lines = (data / f"dev.{side}").read_text().splitlines()
    paths = {"source": data / "dev.source", "target": data / "dev.target"}
    paths[side] = write_lines(tmp_path / "longer", [*lines, "", " "])
    metrics = run_translation.train(trained, tmp_path / "out", eval=tuple(paths.values()))
    assert metrics == pytest.approx(results_of(trained) | {"global_step": 0}, rel=1e-4)
