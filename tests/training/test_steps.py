"""Recomputed activations, and the precision that a CPU trains in."""

import numpy as np
import pytest
from helpers import run
from training_helpers import assert_same_tensors, pretraining_flags

import modeling
import modeling_seq2seq
import run_classifier
import run_pretraining
from bertlib.frameworks import keras, tf
from bertlib.nn import devices, mode
from bertlib.nn.mode import Mode

pytestmark = pytest.mark.as_shipped

SIZES = modeling.BertConfig(30, 8, 2, 2, 12, initializer_range=0.3).to_dict()
MASK = (np.arange(9) < np.array([[9], [4]])).astype(np.int32)
IDS = np.arange(18, dtype=np.int32).reshape(2, 9) + 3
BATCH = {"input_ids": IDS, "input_mask": MASK, "label_ids": np.array([1, 0])}
BATCH |= {"target_ids": IDS + 1, "target_mask": MASK[::-1], "next_ids": IDS + 2}
RELATIVE = {"position_embedding_type": "relative"}


def modern():
    keys = {"model_type": "modernbert", "position_embedding_type": "rotary", "local_attention": 4}
    return run_classifier.BertClassifier(SIZES | keys | {"type_vocab_size": 0}, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: run_classifier.BertClassifier(SIZES | RELATIVE, 2),
        lambda: modeling_seq2seq.Seq2SeqModel(SIZES | RELATIVE),
        modern,
    ],
)
@pytest.mark.parametrize("unpadded", [False, True])
def test_every_stack_recomputes_the_same_gradients(make, unpadded):
    keras.utils.set_random_seed(0)
    model, batch = make(), tf.nest.map_structure(tf.constant, BATCH)

    def gradients(recomputes):
        mode = Mode(unpadded, tf.constant([1, 2]), recomputes=recomputes)
        with tf.GradientTape() as tape:
            sums = model.loss_sums(batch, mode)
        return map(tf.convert_to_tensor, tape.gradient(sums, model.trainable_variables))

    for kept, again in zip(gradients(False), gradients(True), strict=True):
        np.testing.assert_allclose(again, kept, atol=1e-5, rtol=1e-5)


def test_xla_cannot_merge_the_two_passes():
    @tf.function(jit_compile=True)
    def step(x, key):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = mode.recomputed(lambda x, key: tf.tanh(x) * tf.sin(tf.cast(key, x.dtype)), x, key)
            loss = tf.reduce_sum(y * y)
        return loss, tape.gradient(loss, x)

    code = step.experimental_get_compiler_ir(tf.ones([4, 4]), tf.range(4))("optimized_hlo")
    assert code.count(" is-finite(") + code.count("direction=NE") > 0
    assert code.count(" tanh(") >= 2 and code.count(" sine(") >= 2


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_flag_keeps_the_updates(tmp_path, monkeypatch, jit_compile):
    flags = {"gradient_accumulation_steps": 2, "jit_compile": jit_compile, "num_train_steps": 3}
    calls, call = [], mode.recomputed
    monkeypatch.setattr(mode, "recomputed", lambda *given: calls.append(1) or call(*given))
    for name, recomputes in (("kept", False), ("again", True)):
        own = pretraining_flags(tmp_path / name, recompute_activations=recomputes, **flags)
        run(run_pretraining, **own)
        assert bool(calls) == recomputes
    assert_same_tensors(tmp_path / "kept" / "out", tmp_path / "again" / "out")


@pytest.mark.parametrize(
    ("device", "width", "used"),
    [("CPU", 384, "mixed_bfloat16"), ("CPU", 128, "float32"), ("GPU", 128, "mixed_bfloat16")],
)
def test_a_cpu_trains_narrow_models_in_float32(capsys, device, width, used):
    cluster = devices.Cluster(tf.distribute.get_strategy(), device)
    assert cluster.training_dtype(devices.DeviceSettings(precision="mixed_bfloat16"), width) == used
    assert ("Computing in float32" in capsys.readouterr().err) == (used == "float32")
