"""The models in Python, held to the original's values."""

import json

import numpy as np
import pytest
from helpers import EXPECTED, MICRO
from hypothesis import given, settings
from hypothesis import strategies as st
from training_helpers import tensors

import modeling
import run_classifier
import run_pretraining
from bertlib.frameworks import keras, tf
from bertlib.nn.layers import LayerNorm
from bertlib.nn.mode import Mode, dropout, make_key

pytestmark = pytest.mark.as_shipped

PRETRAINING = dict(np.load(EXPECTED / "pretraining.npz"))
CLASSIFIER = dict(np.load(EXPECTED / "classifier.npz"))
TOKEN_NAMES = ("input_ids", "input_mask", "segment_ids")
INPUTS = {name: PRETRAINING[name] for name in TOKEN_NAMES}
CONFIG = modeling.BertConfig.from_json_file(MICRO / "bert_config.json")


def close(actual, expected, name=""):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.fixture(scope="module")
def bert():
    return modeling.BertModel.from_pretrained(MICRO)


@pytest.fixture(scope="module")
def pretrainer():
    return run_pretraining.BertPretrainer.from_pretrained(MICRO)


def test_every_output_equals_the_original_at_every_position(bert):
    outputs = bert(INPUTS)
    assert len(outputs) == 4
    for name, values in outputs.items():
        close(values, PRETRAINING[name], name)


def test_heads_equal_the_original(pretrainer):
    positions = PRETRAINING["masked_lm_positions"]
    outputs = pretrainer(INPUTS | {"masked_lm_positions": positions})
    words = tf.nn.log_softmax(outputs["masked_lm_logits"]).numpy()
    close(words.reshape(20, -1), PRETRAINING["masked_lm_log_probs"])
    close(
        tf.nn.log_softmax(outputs["next_sentence_logits"]), PRETRAINING["next_sentence_log_probs"]
    )
    everywhere = pretrainer(INPUTS)["masked_lm_logits"]
    close(tf.gather(everywhere, positions, batch_dims=1), outputs["masked_lm_logits"])


def test_create_model_equals_the_original():
    model = run_classifier.BertClassifier.from_pretrained(MICRO)
    inputs = [CLASSIFIER[name] for name in (*TOKEN_NAMES, "label_ids")]
    results = run_classifier.create_model(CONFIG, False, *inputs, 2, False, model)
    names = ("loss", "per_example_loss", "logits", "probabilities")
    for name, values in zip(names, results, strict=True):
        close(values, CLASSIFIER[name], name)
    fresh = run_classifier.create_model(CONFIG, False, *inputs, 2, False)
    assert float(fresh[0]) == pytest.approx(np.log(2), abs=0.02)


def loss_and_gradients(model, batch, mode):
    batch = {name: tf.constant(values) for name, values in batch.items()}
    with tf.GradientTape() as tape:
        loss = model.total_loss(model.loss_sums(batch, mode), model.loss_weights(batch))
    gradients = tape.gradient(loss, [variable.value for variable in model.trainable_variables])
    names = (variable.checkpoint_name for variable in model.trainable_variables)
    return loss, dict(zip(names, map(tf.convert_to_tensor, gradients), strict=True))


@pytest.mark.parametrize("unpadded", [True, False])
@pytest.mark.parametrize(
    "model_class, reference",
    [(run_pretraining.BertPretrainer, PRETRAINING), (run_classifier.BertClassifier, CLASSIFIER)],
)
def test_gradients_equal_the_original(model_class, reference, unpadded):
    model = model_class.from_pretrained(MICRO)
    loss, gradients = loss_and_gradients(model, reference, Mode(unpadded))
    close(loss, reference["step_losses"][0])
    assert {f"gradient/{name}" for name in gradients} == {
        name for name in reference if name.startswith("gradient/")
    }
    for name, gradient in gradients.items():
        close(gradient, reference[f"gradient/{name}"], name)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 17), min_size=1, max_size=6), st.booleans(), st.integers(0, 999))
def test_unpadded_and_padded_forms_agree(pretrainer, lengths, has_holes, seed):
    random, rows = np.random.default_rng(seed), len(lengths)
    mask = np.arange(17) < np.array(lengths)[:, None]
    mask[:, 1:] &= random.random((rows, 16)) > 0.3 * has_holes
    batch = {
        "input_ids": random.integers(0, 198, (rows, 17)),
        "input_mask": mask.astype(np.int32),
        "segment_ids": random.integers(0, 2, (rows, 17)),
        "masked_lm_positions": np.array([random.choice(np.flatnonzero(row), 5) for row in mask]),
        "masked_lm_ids": random.integers(0, 198, (rows, 5)),
        "masked_lm_weights": random.choice(np.float32([0, 0.5, 1]), (rows, 5)),
        "next_sentence_labels": random.integers(0, 2, (rows, 1)),
    }
    loss, gradients = loss_and_gradients(pretrainer, batch, Mode(unpadded=True))
    padded_loss, padded_gradients = loss_and_gradients(pretrainer, batch, Mode(unpadded=False))
    close(loss, padded_loss)
    for name in gradients:
        close(gradients[name], padded_gradients[name], name)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.02, 0.9), st.integers(0, 2**31 - 1), st.integers(0, 10**6))
def test_dropout_drops_at_its_rate_with_a_new_mask_each_step_and_site(rate, seed, step):
    def dropped(step, site):
        return dropout(tf.ones([333, 301]), rate, make_key([seed, 0], step), site).numpy()

    values = dropped(step, "a")
    assert (values == 0).mean() == pytest.approx(rate, abs=0.008)
    assert values.max() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert (values == dropped(step, "a")).all()
    for other in (dropped(step + 1, "a"), dropped(step, "b")):
        assert ((values == 0) & (other == 0)).mean() == pytest.approx(rate**2, abs=0.008)


def test_training_calls_draw_new_dropout_inside_a_graph_too(bert):
    call = tf.function(lambda: bert(INPUTS, training=True)["pooled_output"])
    assert np.abs(call() - call()).max() > 1e-2


def test_a_graph_takes_a_rate_and_an_epsilon_from_numpy():
    norm = LayerNorm("", 5, np.float64(0.5))
    values = tf.reshape(tf.range(20.0), [4, 5])
    key = make_key([1, 2])

    def call():
        return dropout(norm(values), np.float64(0.3), key, "a")

    close(tf.function(call, autograph=False)(), call())


def test_the_originals_calling_form():
    ids, mask, segments = (tf.constant(INPUTS[name]) for name in TOKEN_NAMES)
    model = modeling.BertModel(
        config=CONFIG, is_training=False, input_ids=ids, input_mask=mask, token_type_ids=segments
    )
    outputs = model(INPUTS)
    close(model.get_pooled_output(), outputs["pooled_output"])
    close(model.get_sequence_output(), outputs["sequence_output"])
    close(model.get_embedding_output(), outputs["embedding_output"])
    close(model.get_all_encoder_layers(), np.array(outputs["all_encoder_layers"]))
    assert model.get_embedding_table().shape == (198, 24)


def test_missing_mask_means_ones_and_missing_segments_zeros(bert):
    ids = INPUTS["input_ids"]
    full = {"input_ids": ids, "input_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}
    close(bert({"input_ids": ids})["sequence_output"], bert(full)["sequence_output"])


def test_other_libraries_names_for_the_inputs_are_not_ignored(bert):
    names = ("input_ids", "attention_mask", "token_type_ids")
    outputs = bert(dict(zip(names, INPUTS.values(), strict=True)))
    close(outputs["pooled_output"], PRETRAINING["pooled_output"])


def test_fresh_weights_differ_and_have_the_right_spread():
    model = modeling.BertModel(modeling.BertConfig(50, 64, 2, 4, 96, initializer_range=0.05))
    kernels = [w.numpy() for w in model.weights if w.name == "kernel" and w.shape == (64, 64)]
    assert len({kernel.tobytes() for kernel in kernels}) == len(kernels) == 9
    assert np.abs(kernels).max() <= 0.1
    assert np.std(kernels) == pytest.approx(0.05 * 0.88, rel=0.03)  # what truncation leaves


def test_config_keeps_unknown_keys_and_adds_none():
    stored = json.loads((MICRO / "bert_config.json").read_text())
    assert CONFIG.to_dict() == json.loads(CONFIG.to_json_string()) == stored
    assert modeling.BertConfig(7).to_dict()["type_vocab_size"] == 16


def test_helpers():
    x = np.linspace(-6, 6, 25, dtype=np.float32)
    close(modeling.get_activation("GELU")(x), tf.nn.gelu(x, approximate=True))
    assert modeling.get_activation("linear") is None
    with pytest.raises(ValueError, match="swish"):
        modeling.get_activation("swish")
    assert modeling.get_shape_list(tf.zeros([2, 3]), 2) == [2, 3]
    with pytest.raises(ValueError, match="rank"):
        modeling.get_shape_list(tf.zeros([2, 3]), [1, 3])
    mask = modeling.create_attention_mask_from_input_mask(tf.zeros([1, 2]), [[1, 1, 0]])
    assert mask.numpy().tolist() == [[[1, 1, 0], [1, 1, 0]]]


def test_bad_sizes_are_refused(bert):
    with pytest.raises(ValueError, match=r"multiple of num_attention_heads \(5\)"):
        modeling.BertModel(modeling.BertConfig(9, hidden_size=24, num_attention_heads=5))
    with pytest.raises(ValueError, match="max_position_embeddings"):
        bert({"input_ids": np.ones((1, 65), np.int32)})


def test_an_id_beyond_a_table_is_never_taken_for_another():
    model = modeling.BertModel(modeling.BertConfig(23, 12, 2, 3, 10, type_vocab_size=2))
    inputs = {
        "input_ids": tf.constant([[0, 22], [0, 23], [0, -1], [0, 22]]),
        "segment_ids": tf.constant([[0, 1], [0, 1], [0, 1], [0, 2]]),
    }
    compiled = tf.function(lambda x: model(x)["pooled_output"], jit_compile=True, autograph=False)
    pooled = compiled(inputs).numpy()
    assert np.isnan(pooled[1:]).all()
    close(pooled[:1], model({name: ids[:1] for name, ids in inputs.items()})["pooled_output"])
    with tf.device("CPU"), pytest.raises(tf.errors.InvalidArgumentError):
        model(inputs)


def test_mixed_precision_keeps_float32_weights_and_close_values():
    model = modeling.BertModel.from_pretrained(MICRO, dtype="mixed_bfloat16")
    pooled = model(INPUTS)["pooled_output"]
    assert pooled.dtype == tf.bfloat16
    assert {weight.dtype for weight in model.weights} == {"float32"}
    # The yardstick is the error that comes from rounding the weights alone.
    rounded = modeling.BertModel(CONFIG)
    rounded.set_weights([tf.cast(tf.cast(w, "bfloat16"), "float32") for w in model.get_weights()])
    error, yardstick = (
        np.abs(tf.cast(values, tf.float32) - PRETRAINING["pooled_output"]).mean()
        for values in (pooled, rounded(INPUTS)["pooled_output"])
    )
    assert 0 < error < 3 * yardstick


def test_variables_have_the_originals_names(pretrainer):
    stored = {name for name in tensors(MICRO / "bert_model.ckpt") if "/" in name}
    names = {weight.checkpoint_name for weight in pretrainer.weights}
    assert names == {name for name in stored if "squad" not in name}


@pytest.mark.parametrize("layers, trainable_count", [(None, 2), (2, 2 + 2 + 16)])
def test_frozen_layers_stay_frozen_through_keras_saving(tmp_path, layers, trainable_count):
    bert = modeling.BertModel.from_pretrained(MICRO, trainable=layers is not None)
    bert.freeze(layers or 0)
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, keras.layers.Dense(2)(bert({"input_ids": ids})["pooled_output"]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(INPUTS["input_ids"]), model(INPUTS["input_ids"]))
    assert len(loaded.trainable_weights) == len(model.trainable_weights) == trainable_count


def test_inputs_may_be_lists(bert):
    outputs = bert({name: values.tolist() for name, values in INPUTS.items()})
    close(outputs["pooled_output"], PRETRAINING["pooled_output"])
