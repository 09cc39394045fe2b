"""BERT's descendants, against what transformers wrote and computed. See make_files.py."""

import json
import pathlib
import re
import shutil

import numpy as np
import pytest
from export_helpers import add_sentence_settings, export
from helpers import EXPECTED, MICRO, refusal, run, unpack_into
from safetensors.numpy import load_file, save_file
from training_helpers import results_of, tensors

import extract_features
import modeling
import run_classifier
import run_inference
import run_pretraining
import visualize_model
from bertlib import hardware
from bertlib.configs import families
from bertlib.export.source import Source
from bertlib.frameworks import keras, tf
from bertlib.models import huggingface, loading, mean_layer, weights
from bertlib.models.finding import find_model
from bertlib.nn.layers import by_checkpoint_name
from bertlib.nn.mode import Mode

FILES = pathlib.Path(__file__).parent / "files"
FAMILIES = sorted(path.name.removesuffix(".tar.xz") for path in FILES.iterdir())
HEADS = ["encoder", "classifier", "regression", "tagging", "squad", "pretraining"]
# A regression is a classifier with one output in every family, so one family stands for all.
# Likewise DeBERTa's variants have the heads of v3.
VARIANTS = {"deberta-v2": "tagging", "deberta-options": "classifier"}
MODELS = [
    (family, head)
    for family in FAMILIES
    for head in HEADS
    if head != "regression" and VARIANTS.get(family, head) == head
]
MODELS.append(("roberta", "regression"))
OUR_NAMES = {"last_hidden_state": "sequence_output", "pooler_output": "pooled_output"}
INPUT_NAMES = {"input_ids": "input_ids", "attention_mask": "input_mask"}
INPUT_NAMES |= {"token_type_ids": "segment_ids"}
MPNET_TOKENS = {"[PAD]": "<pad>", "[CLS]": "<s>", "[SEP]": "</s>", "[MASK]": "<mask>"}
MRPC = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "max_seq_length": 32}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for family in FAMILIES:
        unpack_into(root / family, FILES / f"{family}.tar.xz")
        vocab = (MICRO / "vocab.txt").read_text("utf-8")
        for ours, theirs in MPNET_TOKENS.items() if family == "mpnet" else ():
            vocab = vocab.replace(ours, theirs)
        for head in HEADS:
            (root / family / head / "vocab.txt").write_text(vocab, "utf-8")
            settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
            (root / family / head / "tokenizer_config.json").write_text(json.dumps(settings))
    return root


def load(folder, head=None, **arguments):
    head = (head or folder.name).replace("regression", "classifier")
    return loading.head_class(head).from_pretrained(folder, **arguments)


def recorded(folder):
    """The inputs and the outputs, under our names."""
    arrays = dict(np.load(folder / "recorded.npz"))
    inputs = {ours: arrays.pop(theirs) for theirs, ours in INPUT_NAMES.items() if theirs in arrays}
    names = OUR_NAMES | ({"logits": "masked_lm_logits"} if folder.name == "pretraining" else {})
    inputs.setdefault("segment_ids", np.zeros_like(inputs["input_ids"]))
    return inputs, {names.get(name, name): values for name, values in arrays.items()}


def assert_as_recorded(folder, compute):
    inputs, expected = recorded(folder)
    outputs, is_token = compute(inputs), inputs["input_mask"] > 0
    for name, values in expected.items():
        actual = np.asarray(outputs[name])
        actual = actual[is_token] if actual.shape[:2] == is_token.shape else actual
        actual = actual[:, ::20] if name == "masked_lm_logits" else actual
        np.testing.assert_allclose(actual, values, atol=1e-4 * np.abs(values).max(), rtol=0)


def changed(folder, copy, **keys):
    path = shutil.copytree(folder, copy) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return copy


@pytest.mark.parametrize("family, head", MODELS)
def test_outputs_equal_those_of_transformers(folders, family, head):
    model = load(folders / family / head)
    assert_as_recorded(folders / family / head, model.named_outputs)
    if head in ("tagging", "squad"):
        mode = Mode(unpadded=True, head_by_head=head == "squad")
        assert_as_recorded(folders / family / head, lambda batch: model.row_outputs(batch, mode))


@pytest.mark.parametrize("family, head", MODELS)
def test_an_export_is_what_transformers_wrote(folders, tmp_path, monkeypatch, family, head):
    monkeypatch.setattr(Source, "check_by_loading", lambda *_: 0.0)  # this test reads it closely
    source = folders / family / head
    exported = export(source, "huggingface", tmp_path / "out")
    theirs, ours = (load_file(folder / "model.safetensors") for folder in (source, exported))
    np.testing.assert_equal(ours, theirs)
    if family.startswith("modernbert"):  # for which transformers reads no vocab.txt
        assert (exported / "tokenizer.json").exists()
    theirs, ours = (json.loads((f / "config.json").read_text()) for f in (source, exported))
    shared = {key for key in ours.keys() & theirs.keys() if not key.endswith(("_id", "2id"))}
    shared.discard("pos_att_type")  # whose order means nothing. The last line compares it.
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    assert {"architectures", "model_type"} <= shared
    assert huggingface.translate_config(ours, "") == huggingface.translate_config(theirs, "")


def gradients_of(model, inputs, mode):
    with tf.GradientTape() as tape:
        loss = model.loss_sums(inputs | {"label_ids": np.array([2, 0, 1])}, mode)["examples"]
    found = tape.gradient(loss, by_checkpoint_name(model.trainable_variables))
    return {name: tf.convert_to_tensor(gradient).numpy() for name, gradient in found.items()}


def assert_same_gradients(actual, expected):
    for name, values in expected.items():
        tolerance = 1e-4 * max(np.abs(values).max(), 1)
        np.testing.assert_allclose(actual[name], values, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("family", ["mpnet", "modernbert-biased", "albert", "deberta-v2"])
def test_the_fast_path_gives_the_same_gradients(folders, family):
    model = load(folders / family / "classifier")
    inputs, _ = recorded(folders / family / "classifier")
    fast = gradients_of(model, inputs, Mode(unpadded=True, recomputes=True))
    assert_same_gradients(fast, gradients_of(model, inputs, Mode()))


def test_a_fine_tuned_model_takes_pairs_and_reopens(folders, tmp_path):
    start = folders / "roberta" / "pretraining"
    flags = {"train_batch_size": 24, "num_train_epochs": 1, "freeze_layers": 1, "do_train": True}
    run(run_classifier, init_checkpoint=start, output_dir=tmp_path, **flags, **MRPC)
    before, after = (
        weights.open_weights(f"{start}/model.safetensors"),
        tensors(tmp_path / "model.ckpt-2"),
    )
    for name in before.shapes.keys() & after.keys():
        is_frozen = "/embeddings" in name or "/layer_0/" in name
        assert np.array_equal(before.read(name), after[name]) == is_frozen or "key/bias" in name
    predictor = run_inference.Predictor(tmp_path)
    assert predictor.tasks == ["classify", "embed"]
    assert predictor.classify([("The cat sat.", "A dog ran.")])[0]["label"] in ("0", "1")
    # The original knows no such activation, and stops.
    assert json.loads((tmp_path / "bert_config.json").read_text())["hidden_act"] == "roberta/gelu"


def test_masked_lm_training_goes_on_without_next_sentences(folders, tmp_path, capsys):
    start = folders / "modernbert-biased" / "pretraining"
    flags = {"init_checkpoint": start, "output_dir": tmp_path}
    flags |= {"input_file": EXPECTED / "pretraining.tfrecord", "max_eval_steps": 1}
    flags |= {"max_seq_length": 48, "max_predictions_per_seq": 7, "do_train": True}
    assert "--objective=mlm," in refusal(capsys, run_pretraining, objective="mlm_nsp", **flags)
    run(run_pretraining, do_eval=True, num_train_steps=2, num_warmup_steps=0, **flags)
    assert "Newly initialized: cls" not in capsys.readouterr().err
    assert {name for name in results_of(tmp_path) if "loss" in name} == {"loss", "masked_lm_loss"}
    assert run_inference.Predictor(tmp_path).fill_mask("the [MASK] sat")[0]["masks"]


@pytest.mark.parametrize(
    "family", ["electra", "mpnet", "modernbert-biased", "albert", "deberta-v2"]
)
def test_keras_files_and_saved_folders(folders, tmp_path, family):
    source = folders / family / "classifier"
    model = load(source)
    model.save(tmp_path / "model.keras")
    assert_as_recorded(source, keras.saving.load_model(tmp_path / "model.keras").named_outputs)
    model.save_pretrained(tmp_path / "saved")
    assert_as_recorded(source, load(tmp_path / "saved", "classifier").named_outputs)


@pytest.mark.parametrize("family", ["modernbert-biased", "albert", "deberta-v2"])
def test_onnx_follows_the_length(folders, tmp_path, family):
    source = folders / family / "tagging"
    assert_as_recorded(
        source, hardware.load_onnx(f"{export(source, 'onnx', tmp_path / 'o')}/model.onnx")
    )


def test_a_saved_model_follows_the_length(folders, tmp_path):
    source = folders / "modernbert-biased" / "squad"
    loaded = tf.saved_model.load(export(source, "saved_model", tmp_path / "out"))
    assert_as_recorded(source, lambda inputs: loaded.signatures["serving_default"](**inputs))
    assert "text_pair" in loaded.signatures


def test_features_and_pictures(folders, tmp_path, capsys):
    source = folders / "modernbert" / "encoder"
    flags = {"init_checkpoint": source, "input_file": MICRO / "sentences.txt"}
    flags |= {"output_file": tmp_path / "vectors.npy"}
    assert "has no pooler" in refusal(capsys, extract_features, pooling="pooler", **flags)
    run(extract_features, pooling="mean", **flags)
    assert np.load(tmp_path / "vectors.npy").shape == (3, 8)
    seen = load(source).attention_probabilities({"input_ids": np.arange(20)[None]})
    is_near = abs(np.arange(20) - np.arange(20)[:, None]) <= 4
    np.testing.assert_array_equal([(p[0, 0] > 0) for p in seen[1:3]], [is_near] * 2)
    picture = {"init_checkpoint": folders / "electra" / "encoder"}
    run(visualize_model, kind="positions", output_file=tmp_path / "positions.png", **picture)
    assert (tmp_path / "positions.png").stat().st_size


def test_roberta_counts_positions_after_the_padding_token(folders):
    model = load(folders / "roberta" / "encoder")
    assert model.config.length_limit() == 102
    plain = model({"input_ids": [[7, 8, 9]]})["sequence_output"]
    shifted = model({"input_ids": [[1, 1, 7, 8, 9]], "input_mask": [[0, 0, 1, 1, 1]]})
    np.testing.assert_allclose(shifted["sequence_output"][:, 2:], plain, atol=1e-5)


def test_albert_s_layer_gets_the_sum_of_its_uses_gradients_in_one_update(folders, tmp_path):
    source = folders / "albert" / "classifier"
    shared = load(source)
    apart = run_classifier.BertClassifier(shared.config.to_dict() | {"model_type": "electra"}, 3)
    apart.bert.pooler = shared.bert.pooler  # three layers, which otherwise compute the same
    for name, variable in apart.bert.named_weights().items():
        variable.assign(shared.named_weights()[re.sub(r"layer_\d", "layer_0", name)])
    inputs, _ = recorded(source)

    def gradients(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model.bert.pool(inputs, Mode()))
        layers = by_checkpoint_name(model.bert.transformer_model.weights)
        return tape.gradient(loss, layers)

    summed = gradients(shared)
    each = gradients(apart)
    assert len(summed) == 16
    expected = {
        name: sum(each[name.replace("layer_0", f"layer_{n}")] for n in range(3)) for name in summed
    }
    assert_same_gradients(summed, expected)

    # From moments of zero, one update of Adam moves a weight by 0.1 / sqrt(0.001) of its rate.
    flags = {"num_train_steps": 1, "num_warmup_steps": 0, "learning_rate": 0.01, "weight_decay": 0}
    flags |= {"layerwise_lr_decay": 0.5, "keep_layers": 2, "do_train": True, **MRPC}
    run(run_classifier, init_checkpoint=source, output_dir=tmp_path, **flags)
    name = "bert/encoder/layer_0/output/dense/kernel"
    moved = tensors(tmp_path)[name] - shared.named_weights()[name].numpy()
    assert np.abs(moved).max() == pytest.approx(0.5 * 0.01 * 0.1 / 0.001**0.5, rel=0.01)
    assert len(load(tmp_path, "encoder")(inputs)["all_encoder_layers"]) == 2


def test_each_use_of_albert_s_layer_has_its_own_dropout_and_attention(folders, monkeypatch):
    source = folders / "albert" / "encoder"
    model = load(source)
    inputs, _ = recorded(source)
    seen = model.attention_probabilities(inputs)
    assert len({probabilities.numpy().tobytes() for probabilities in seen}) == 3

    masks = []
    dropout = Mode.dropout

    def noting(self, values, rate, site):
        masks.append(dropout(self, tf.ones(64), 0.5, site).numpy().tobytes())
        return values

    monkeypatch.setattr(Mode, "dropout", noting)
    model(inputs, training=True)
    assert len(set(masks)) == len(masks) == 1 + 3 * 3


def test_albert_s_layer_is_frozen_for_all_uses_or_none(folders):
    model = load(folders / "albert" / "encoder")
    with pytest.raises(ValueError, match="share their weights.*give 3"):
        model.freeze(2)
    assert not model.non_trainable_weights
    model.freeze(3)
    assert all("/pooler/" in name for name in by_checkpoint_name(model.trainable_weights))


def test_deberta_s_distances_and_convolution_are_frozen_with_its_first_layer(folders):
    model = load(folders / "deberta-v2" / "encoder")
    model.freeze(1)
    assert set(by_checkpoint_name(model.trainable_weights)) == {
        name for name in model.named_weights() if "/layer_1/" in name
    }


def test_deberta_s_packed_documents_do_not_see_each_other(folders):
    model = load(folders / "deberta-v2" / "encoder")
    packed = {"input_ids": [[7, 8, 9, 20, 21, 22, 23]], "document_starts": [[0, 0, 0, 3, 3, 3, 3]]}
    alone = [
        model({"input_ids": [ids]})["sequence_output"] for ids in ([7, 8, 9], [20, 21, 22, 23])
    ]
    np.testing.assert_allclose(model(packed)["sequence_output"], np.hstack(alone), atol=1e-5)


def test_deberta_s_published_files_are_read_with_either_masked_lm_head(folders, tmp_path):
    source = folders / "deberta-v2" / "pretraining"
    assert_as_recorded(source, load(source).named_outputs)
    # Those have this head without saying so in the config, beside tensors that are never run.
    published = changed(source, tmp_path / "pretraining", legacy=True)
    stored = load_file(source / "model.safetensors")
    assert "lm_predictions.lm_head.dense.weight" in stored
    for name in (
        "deberta.embeddings.position_embeddings.weight",
        "deberta.embeddings.word_embeddings._weight",
        "mask_predictions.dense.weight",
    ):
        stored[name] = np.ones((64, 8), "f4")
    save_file(stored, published / "model.safetensors")
    exported = export(published, "huggingface", tmp_path / "out")
    assert_as_recorded(source, load(exported, "pretraining").named_outputs)

    # Of two heads, the config's counts.
    stored["cls.predictions.bias"] = np.ones(198, "f4")
    save_file(stored, published / "model.safetensors")
    assert np.all(load(published).word_bias.numpy() == 1)


def test_deberta_s_classifier_drops_at_two_rates(folders, tmp_path):
    source = changed(folders / "deberta-v3" / "classifier", tmp_path / "c", cls_dropout=0.5)
    transform = load(source, "classifier").transform
    vectors = tf.ones((2000, 8))
    kept = transform(vectors, mode=Mode(dropout_key=tf.constant([1, 2]))).numpy()
    assert np.mean(kept == 0) == pytest.approx(0.5, abs=0.02)
    plain = transform(vectors, mode=Mode()).numpy()  # pooler_dropout is 0, so the input is whole
    np.testing.assert_allclose(kept[kept != 0], 2 * plain[kept != 0], rtol=1e-5)


@pytest.mark.parametrize("family", ["deberta-v2", "deberta-options", "albert"])
def test_the_mean_layer_gives_the_mean_or_stays_away(folders, tmp_path, family):
    folder = add_sentence_settings(shutil.copytree(folders / family / "encoder", tmp_path / "m"))
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    found = mean_layer.add_if_useful(find_model(folder))
    if family == "albert":
        assert not isinstance(found, mean_layer.WithMeanLayer)
        return
    model = loading.load_model(found, modeling.BertModel).model
    seen = model.attention_probabilities({"input_ids": np.arange(5, 25)[None]})
    assert len(seen) == 3
    np.testing.assert_allclose(seen[-1], 1 / 20, rtol=1e-5)


def test_a_descendant_without_safetensors_is_told_how_to_convert(folders, tmp_path):
    folder = shutil.copytree(folders / "deberta-v3" / "encoder", tmp_path / "encoder")
    (folder / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "optimizer.pt", "tf_model.h5"):
        (folder / name).write_bytes(b"never read")
        with pytest.raises(ValueError, match=r"weights_only=True.* pytorch_model\*\.bin"):
            load(folder)


def test_googles_electra_checkpoint_needs_no_config(folders, tmp_path):
    keys = {"model_type": "electra", "vocab_size": 30, "embedding_size": 6, "hidden_size": 128}
    keys |= {"num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 10}
    model = modeling.BertModel(keys | {"initializer_range": 0.3})
    stored = {f"electra{name[4:]}": value for name, value in model.named_weights().items()}
    for name in ("generator/encoder/layer_0/attention/self/query", "generator_predictions/dense"):
        stored[f"{name}/kernel"] = np.ones((4, 4), "f4")
    weights.write_checkpoint(f"{tmp_path}/electra_small", stored | {"global_step": np.int64(9)})
    inputs, loaded = {"input_ids": [[3, 4, 5, 6]]}, modeling.BertModel.from_pretrained(tmp_path)
    np.testing.assert_array_equal(*(m(inputs)["sequence_output"] for m in (model, loaded)))


@pytest.mark.parametrize(
    "family, key, value",
    [
        ("roberta", "model_type", "deberta"),
        ("roberta", "position_embedding_type", "relative_key"),
        ("roberta", "is_decoder", True),
        ("roberta", "pad_token_id", 103),
        ("xlm-roberta", "auto_map", {"AutoModel": "own.Model"}),
        ("distilbert", "tie_word_embeddings", False),
        ("distilbert", "pruned_heads", {"0": [1]}),
        ("distilbert", "qa_dropout", 1.5),
        ("distilbert", "activation", "silu"),
        ("distilbert", "auto_map", {"AutoModel": "own.Model"}),
        ("mpnet", "auto_map", {"AutoModel": "own.Model"}),
        ("electra", "per_layer_config", {"1": {"hidden_act": "relu"}}),
        ("electra", "transformers_weights", "other.safetensors"),
        ("modernbert", "hidden_activation", "silu"),
        ("electra", "hidden_act", "silu"),
        ("electra", "embedding_size", "6"),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("albert", "num_hidden_groups", 3),
        ("albert", "inner_group_num", 2),
        ("albert", "position_embedding_type", "relative_key"),
        ("deberta-v2", "embedding_size", 6),
        ("deberta-v2", "attention_head_size", 8),
        ("deberta-v2", "conv_groups", 2),
        ("deberta-v2", "conv_kernel_size", 4),
        ("deberta-v2", "conv_act", "silu"),
        ("deberta-v2", "position_buckets", 7),
        ("deberta-v2", "max_relative_positions", 10**7),
        ("deberta-v2", "share_att_key", "true"),
        ("deberta-v2", "pooler_hidden_act", "tanh"),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "classifier_activation", "silu"),
        ("modernbert", "decoder_bias", False),
        ("modernbert", "is_causal", True),
        ("modernbert", "layer_types", ["sliding_attention"] * 4),
        ("modernbert", "rope_scaling", {"rope_type": "yarn"}),
        ("modernbert", "rope_parameters", {"full_attention": {"rope_type": "linear"}}),
    ],
)
def test_an_unknown_family_or_option_is_refused_by_name(folders, tmp_path, family, key, value):
    with pytest.raises(ValueError, match=f"{key} is"):
        load(changed(folders / family / "encoder", tmp_path / "encoder", **{key: value}))


def bert_config(tmp_path, **keys):
    """A BERT's config.json, read."""
    sizes = {"vocab_size": 23, "hidden_size": 12, "num_hidden_layers": 2, "intermediate_size": 10}
    keys = {"model_type": "bert", "num_attention_heads": 3} | sizes | keys
    (tmp_path / "config.json").write_text(json.dumps(keys))
    return modeling.BertConfig.from_json_file(tmp_path / "config.json")


@pytest.mark.parametrize(
    "keys, rate",
    [
        ({"classifier_dropout": None}, 0.1),
        ({"classifier_dropout": 0.4}, 0.4),
        ({"classifier_dropout": 0.0}, 0.0),
        ({"hidden_dropout_prob": 0.25}, 0.25),
        ({"hidden_dropout_prob": 0.25, "classifier_dropout": 0.1}, 0.1),
    ],
)
def test_a_bert_s_heads_drop_what_they_drop_in_transformers(tmp_path, keys, rate):
    encoder = modeling.BertModel(bert_config(tmp_path, **keys))
    for head in ("classifier", "tagging"):
        model = loading.head_class(head)(encoder, labels=["O", "B-x", "I-x"])
        kept = model.transform(tf.ones((5000, 12)), mode=Mode(dropout_key=tf.constant([1, 2])))
        assert np.mean(kept == 0) == pytest.approx(rate, abs=0.01)


def test_the_original_s_head_drops_a_tenth_whatever_the_layers_drop():
    config = modeling.BertConfig(23, 12, 2, 3, 10, hidden_dropout_prob=0.25)
    assert run_classifier.BertClassifier(config, 3).transform.dropout_rate == 0.1


def test_a_bert_may_bring_code_for_a_head_but_not_for_its_encoder(tmp_path):
    plain = bert_config(tmp_path).to_dict()
    harmless = {"chunk_size_feed_forward": 4, "attn_implementation": "sdpa", "use_cache": False}
    harmless["auto_map"] = {"AutoModelForMultipleChoice": "own.Head"}
    assert bert_config(tmp_path, **harmless).to_dict() == plain
    with pytest.raises(ValueError, match="auto_map is"):
        bert_config(tmp_path, auto_map={"AutoModel": "own.Model"})


def test_other_spellings_of_a_key_or_a_value_are_followed(tmp_path):
    config = bert_config(tmp_path, model_type="distilbert", n_heads=6, dim=24, n_layers=5)
    assert (config.num_attention_heads, config.hidden_size, config.num_hidden_layers) == (3, 12, 2)
    assert bert_config(tmp_path, hidden_act="gelu_python_tanh").activation() is modeling.gelu


def test_a_wrapper_s_scope_is_passed_over_but_an_unknown_layer_is_not(folders, tmp_path):
    source = shutil.copytree(folders / "distilbert" / "squad", tmp_path / "squad")
    stored = load_file(source / "model.safetensors")
    stored = {name.replace("distilbert.", "own.distilbert."): v for name, v in stored.items()}
    save_file(stored, source / "model.safetensors")
    assert_as_recorded(source, load(source).named_outputs)
    stored["own.distilbert.transformer.layer.1.adapter.weight"] = np.ones((8, 8), "f4")
    save_file(stored, source / "model.safetensors")
    with pytest.raises(ValueError, match="layer_1/adapter"):
        load(source)


def test_published_names_of_glue_labels_are_matched_in_any_order(folders, tmp_path):
    start, scores = tmp_path / "start", []
    load(folders / "distilbert" / "classifier", num_labels=2).save_pretrained(start)
    for labels in (["not_equivalent", "equivalent"], ["EQUIVALENT", "NOT_EQUIVALENT"]):
        (start / "bert_record.json").write_text(json.dumps({"format_version": 1, "labels": labels}))
        folder = tmp_path / labels[0]
        run(run_classifier, init_checkpoint=start, output_dir=folder, do_eval=True, **MRPC)
        scores.append(results_of(folder)["eval_accuracy"])
    assert sum(scores) == pytest.approx(1) and scores[0] != scores[1]


def test_a_config_of_another_family_is_refused(folders, tmp_path, capsys):
    source = folders / "roberta" / "encoder"
    keys = families.unmarked(huggingface.read_config(f"{source}/config.json"))
    (tmp_path / "bert_config.json").write_text(json.dumps(keys | {"model_type": "bert"}))
    flags = {"init_checkpoint": source, "bert_config_file": tmp_path / "bert_config.json"}
    message = refusal(capsys, run_classifier, output_dir=tmp_path / "o", do_eval=1, **flags, **MRPC)
    assert "roberta" in message
