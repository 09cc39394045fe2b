"""The optimizer in a user's own Keras code, and eight steps of each script against the original."""

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, run
from training_helpers import NO_DROPOUT, log_of, tensors, write_config, write_records

import modeling
import optimization
import run_classifier
import run_pretraining
from bertlib.frameworks import keras, tf
from bertlib.nn.devices import Cluster, Shapes
from bertlib.training.steps import TrainStep

pytestmark = pytest.mark.as_shipped

PRETRAINING = dict(np.load(EXPECTED / "pretraining.npz"))
CLASSIFIER = dict(np.load(EXPECTED / "classifier.npz"))
TOKEN_NAMES = ("input_ids", "input_mask", "segment_ids")


def assert_trained_like(reference, weights):
    names = [name for name in reference if name.startswith("trained/")]
    assert len(names) > 50
    for name in names:
        actual = weights[name.removeprefix("trained/")]
        np.testing.assert_allclose(actual, reference[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.fixture
def classifier_without_dropout(monkeypatch):
    monkeypatch.setattr(run_classifier, "_HEAD_DROPOUT", 0.0)
    loaded = run_classifier.BertClassifier.from_pretrained(MICRO)
    model = run_classifier.BertClassifier(loaded.config.to_dict() | NO_DROPOUT, 2)
    model.set_weights(loaded.get_weights())
    return model


def test_pretraining_script_takes_the_originals_steps(tmp_path):
    """test_run_pretraining.py holds the steps under XLA to these."""
    names = run_pretraining.pretraining_dataset(
        EXPECTED / "pretraining.tfrecord", 48, 7
    ).element_spec
    run(
        run_pretraining,
        input_file=write_records(tmp_path / "batch", {name: PRETRAINING[name] for name in names}),
        bert_config_file=write_config(tmp_path, **NO_DROPOUT),
        init_checkpoint=MICRO / "bert_model.ckpt",
        output_dir=tmp_path / "out",
        do_train=True,
        max_seq_length=19,
        max_predictions_per_seq=4,
        train_batch_size=5,
        learning_rate=1e-3,
        num_train_steps=10,
        num_warmup_steps=3,
        save_checkpoints_steps=8,
    )
    log = log_of(tmp_path / "out")
    assert [line["step"] for line in log] == list(range(1, 11))
    rates = [0, 1 / 3, 2 / 3, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    assert [line["learning_rate"] * 1e3 for line in log] == pytest.approx(rates, abs=1e-6)
    assert [line["loss"] for line in log[:9]] == pytest.approx(PRETRAINING["step_losses"], abs=1e-4)
    assert_trained_like(PRETRAINING, tensors(tmp_path / "out" / "model.ckpt-8"))


def test_classifier_step_is_the_originals(classifier_without_dropout):
    model, optimizer = classifier_without_dropout, optimization.create_optimizer(1e-3, 10, 3)
    step = TrainStep(model, optimizer, Cluster(tf.distribute.get_strategy()), Shapes(19), 0)
    batch = {name: CLASSIFIER[name] for name in (*TOKEN_NAMES, "label_ids")}
    losses = [step(batch, number).loss for number in range(8)]
    assert losses == pytest.approx(CLASSIFIER["step_losses"][:8], abs=1e-4)
    assert_trained_like(CLASSIFIER, {w.checkpoint_name: w.numpy() for w in model.weights})


def test_fit_takes_the_originals_steps_across_save_and_load(classifier_without_dropout, tmp_path):
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in TOKEN_NAMES}
    model = keras.Model(inputs, classifier_without_dropout(inputs))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimization.create_optimizer(1e-3, 10, 3), loss)
    data = {name: CLASSIFIER[name] for name in TOKEN_NAMES}, CLASSIFIER["label_ids"]
    losses = model.fit(*data, epochs=4, verbose=0).history["loss"]
    model.save(tmp_path / "half.keras")
    model = keras.saving.load_model(tmp_path / "half.keras")
    losses += model.fit(*data, epochs=4, verbose=0).history["loss"]
    assert losses == pytest.approx(CLASSIFIER["step_losses"][:8], abs=1e-4)
    assert_trained_like(CLASSIFIER, {w.checkpoint_name: w.numpy() for w in model.weights})


def test_only_kernels_and_tables_decay():
    model = modeling.BertModel.from_pretrained(MICRO)
    before = model.get_weights()
    optimizer = optimization.create_optimizer(1.0, 10, 0)
    optimizer.apply([tf.zeros(w.shape) for w in model.weights], model.weights)
    for weight, old in zip(model.weights, before, strict=True):
        factor = 1 if weight.name in ("bias", "gamma", "beta") else 0.99
        np.testing.assert_allclose(weight.numpy(), old * factor, rtol=1e-6)


def test_plain_optimizer_neither_clips_nor_corrects_bias():
    variable = tf.Variable([[1.0], [2.0]])
    sparse = tf.IndexedSlices(tf.constant([[30.0], [70.0]]), tf.constant([0, 0]), [2, 1])
    optimizer = optimization.AdamWeightDecayOptimizer(0.5)
    optimizer.apply_gradients([(sparse, variable)])
    assert optimizer.moments(variable)[0].numpy().ravel() == pytest.approx([10, 0])
    assert variable.numpy().ravel() == pytest.approx([1 - 0.5 * 10 / 10**0.5, 2])


def test_adamw_is_kerass():
    ours, theirs = (keras.Variable([1.0, -2.0]) for _ in range(2))
    optimizers = (
        optimization.create_named_optimizer("adamw", 0.1, 0.05),
        keras.optimizers.AdamW(0.1, 0.05, beta_2=0.98, epsilon=1e-6),
    )
    for gradient in ([0.3, 0.1], [-0.2, 0.4], [0.1, 0.1]):
        for optimizer, variable in zip(optimizers, (ours, theirs), strict=True):
            optimizer.apply([tf.constant(gradient)], [variable])
    assert ours.numpy() == pytest.approx(theirs.numpy(), abs=1e-5)


def test_muon_evens_out_the_layers_matrices_and_leaves_the_rest_to_adamw():
    model, rng = modeling.BertModel.from_pretrained(MICRO), np.random.RandomState(0)
    gradients = [tf.constant(rng.normal(size=w.shape), tf.float32) for w in model.weights]
    before = model.get_weights()
    optimization.create_named_optimizer("muon", 1.0, 0.0).apply(gradients, model.weights)
    for weight, old, gradient in zip(model.weights, before, gradients, strict=True):
        update, name = old - weight.numpy(), weight.checkpoint_name
        if "/layer_" in name and name.endswith("kernel"):
            left, _, right = np.linalg.svd(gradient, full_matrices=False)
            values = left.T @ update @ right.T / (0.2 * max(update.shape) ** 0.5)
            assert np.abs(values - np.diag(np.diag(values))).max() < 1e-3
            assert 0.6 < np.diag(values)[:-3].min() < np.diag(values).max() < 1.3
        else:
            assert np.median(update * np.sign(gradient)) == pytest.approx(1, abs=0.02), name


def test_the_rate_can_stay_at_its_peak():
    schedule = optimization.WarmupLinearDecay(2.0, 10, 2, decay_proportion=0.4)
    rates = [0, 1, 2, 2, 2, 2, 2, 1.5, 1, 0.5, 0]
    assert [float(schedule(step)) for step in range(11)] == pytest.approx(rates, abs=1e-6)
