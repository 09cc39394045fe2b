import json
import math

import numpy as np
import pytest
from helpers import MICRO, read_records, refusal, run
from training_helpers import RECORDS, pretraining_flags, results_of, write_config

import create_pretraining_data
import export_model
import run_inference
import run_pretraining
from run_inference import Predictor

CAUSAL = {"is_decoder": True, "position_embedding_type": "sinusoidal"}
TOKENS = (MICRO / "vocab.txt").read_text().split("\n")
CYCLE = [token for token in TOKENS if token.isascii() and token.isalpha() and len(token) > 2][:9]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A model that has learned nine words, which always follow each other in a circle."""
    folder = tmp_path_factory.mktemp("causal")
    lines = [" ".join((CYCLE * 4)[start : start + 27]) for start in range(9)]
    (folder / "corpus.txt").write_text("\n\n".join(f"{line}\n{line}\n{line}" for line in lines))
    run(
        create_pretraining_data,
        input_file=folder / "corpus.txt",
        vocab_file=MICRO / "vocab.txt",
        output_file=folder / "records",
        max_seq_length=48,
        max_predictions_per_seq=7,
    )
    flags = pretraining_flags(folder, CAUSAL, input_file=folder / "records", num_train_steps=120)
    run(run_pretraining, **flags | {"objective": "causal_lm", "learning_rate": 1e-2})
    return folder / "out"


@pytest.fixture(scope="module")
def predictor(model_folder):
    return Predictor(model_folder)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_perplexity_is_that_of_each_next_token_of_the_restored_text(
    model_folder, tmp_path, jit_compile
):
    flags = {"input_file": RECORDS, "max_eval_steps": 1, "jit_compile": jit_compile}
    run(run_pretraining, "--do_eval", init_checkpoint=model_folder, output_dir=tmp_path, **flags)
    model, losses = run_pretraining.BertPretrainer.from_pretrained(model_folder), []
    for record in read_records(RECORDS)[:8]:
        length, masked = sum(record["input_mask"]), int(sum(record["masked_lm_weights"]))
        ids = np.array(record["input_ids"][:length])
        ids[record["masked_lm_positions"][:masked]] = record["masked_lm_ids"][:masked]
        inputs = {"input_ids": ids[None], "segment_ids": [record["segment_ids"][:length]]}
        logits = model(inputs)["next_token_logits"].numpy()[0, :-1].astype(float)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(length - 1), ids[1:]])
    results = results_of(tmp_path)
    assert results["causal_lm_loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert results["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert "next_sentence_loss" not in results


def test_a_causal_objective_without_the_causal_mask_is_refused(tmp_path, capsys):
    message = refusal(capsys, run_pretraining, **pretraining_flags(tmp_path, objective="causal_lm"))
    assert "is_decoder" in message and "would see" in message
    assert not list(tmp_path.glob("out/model.ckpt*"))


def test_generate_continues_each_text(predictor):
    assert predictor.tasks == ["generate", "embed"]
    prompts = [" ".join(CYCLE[:2]).upper(), " ".join(CYCLE[2:7])]
    first, second = predictor.generate(prompts, max_new_tokens=4)
    assert first["tokens"] == CYCLE[2:6] and second["tokens"] == CYCLE[7:] + CYCLE[:2]
    assert first["continuation"] == " " + " ".join(CYCLE[2:6])
    assert first["text"] == prompts[0] + first["continuation"] and not first["truncated"]


def test_a_long_text_is_continued_from_its_end(model_folder):
    (result,) = Predictor(model_folder, max_seq_length=8).generate(" ".join(CYCLE * 9), 2)
    assert result["tokens"] == CYCLE[:2] and result["truncated"]


def test_draws_follow_the_seed_and_the_text_and_give_no_special_token(predictor):
    def tokens(texts, seed):
        return predictor.generate(texts, 20, temperature=50, random_seed=seed)[-1]["tokens"]

    assert tokens([CYCLE[0]], 1) == tokens(["", CYCLE[0]], 1) != tokens([CYCLE[0]], 2)
    drawn = predictor.generate(TOKENS[10:70], 20, temperature=50)
    written = {token for result in drawn for token in result["tokens"]}
    assert len(written) > 100 and not written & {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}


def test_the_script_generates_and_each_model_refuses_the_other_s_task(model_folder, capsys):
    run(run_inference, init_checkpoint=model_folder, text=" ".join(CYCLE[:3]), max_new_tokens=2)
    assert json.loads(capsys.readouterr().out)["text"] == " ".join(CYCLE[:5])
    with pytest.raises(ValueError, match="no head for generate"):
        Predictor(MICRO).generate("a")


def test_a_causal_model_has_no_masks_to_fill_and_no_use_for_cls(predictor):
    with pytest.raises(ValueError, match="no head for fill_mask"):
        predictor.fill_mask("a [MASK]")
    with pytest.raises(ValueError, match="the first token sees no text"):
        predictor.embed("a", pooling="cls")
    with pytest.raises(ValueError, match="does not train the pooler"):
        predictor.embed("a", pooling="pooler")


def test_exports_keep_the_kind_of_model_or_refuse_it(model_folder, tmp_path, capsys):
    source = {"init_checkpoint": model_folder}
    message = refusal(
        capsys, export_model, format="huggingface", output_dir=tmp_path / "h", **source
    )
    assert "is_decoder" in message and not (tmp_path / "h").exists()
    run(export_model, format="checkpoint", output_dir=tmp_path / "c", **source)
    assert Predictor(tmp_path / "c").generate(" ".join(CYCLE[:3]), 1)[0]["tokens"] == [CYCLE[3]]

    onnxruntime = pytest.importorskip("onnxruntime")
    run(export_model, format="onnx", output_dir=tmp_path / "o", **source)
    ids = np.array([[TOKENS.index(token) for token in ["[CLS]", *CYCLE[:3]]]], np.int32)
    session = onnxruntime.InferenceSession(next((tmp_path / "o").glob("*.onnx")))
    inputs = {"input_ids": ids, "input_mask": ids * 0 + 1, "segment_ids": ids * 0}
    assert TOKENS[session.run(["next_token_logits"], inputs)[0][0, -1].argmax()] == CYCLE[3]


def test_a_run_cannot_go_on_as_another_kind_of_model(model_folder, tmp_path, capsys):
    flags = pretraining_flags(tmp_path, output_dir=model_folder, num_train_steps=121)
    flags["bert_config_file"] = write_config(
        tmp_path, **CAUSAL | {"is_decoder": False}, num_hidden_layers=2
    )
    assert "is_decoder is True, not False" in refusal(capsys, run_pretraining, **flags)
