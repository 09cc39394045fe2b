"""The contract of a head, for every head. A new one needs an entry here only for its arguments."""

import numpy as np
import pytest
from helpers import MICRO

import modeling
import modeling_seq2seq
import run_inference
import tokenization
from bertlib.frameworks import keras, tf
from bertlib.models import loading
from bertlib.models.finding import find_model
from bertlib.models.loading import heads_of

ARGUMENTS = {
    "classifier": {"labels": ["b", "a", "c"]},
    "tagging": {"labels": ["O", "B-x", "I-x"]},
    "squad": {"version_2_with_negative": True},
    "pretraining": {"objective": "mlm_nsp"},
}
MODEL_CLASSES = {name: loading.head_class(name) for name in loading.HEADS}
HEADS = sorted(name for name, cls in MODEL_CLASSES.items() if cls.HEAD.weights)
MASK = np.array([[1, 1, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0]], np.int32)
TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")


def make(name, **arguments):
    config = modeling.BertConfig(
        198, 12, 2, 3, 10, max_position_embeddings=32, initializer_range=0.3
    )
    keys = config.to_dict()
    if MODEL_CLASSES[name] is modeling_seq2seq.Seq2SeqModel:
        keys["is_encoder_decoder"] = True
    keras.utils.set_random_seed(0)
    return MODEL_CLASSES[name](keys, **ARGUMENTS.get(name, {}), **arguments)


def batch_for(head, padding=0):
    """The declared inputs, with `padding` as the id wherever the mask is 0."""
    ids = np.where(MASK, np.arange(12).reshape(2, 6) + 100, padding).astype(np.int32)
    batch = {"input_ids": ids, "input_mask": MASK, "segment_ids": MASK * 0}
    for name, axes in head.inputs.items():
        values = {"B": np.array([1, 0]), "BP": np.array([[1, 2], [1, 0]]), "BL": MASK}[axes]
        values = values * 2 - 1 if name == "label_ids" and axes == "BL" else values
        batch[name] = values.astype(np.float32 if name.endswith("_weights") else np.int32)
    return {name: tf.constant(values) for name, values in batch.items()}


def with_choices(batch):
    """Each row becomes a question of three choices, of which the last one's third is absent."""
    ids, segments = (
        tf.stack([batch[name] + shift * step for shift in range(3)], axis=2)
        for name, step in [("input_ids", 7), ("segment_ids", 0)]
    )
    lengths, targets = tf.constant([[5, 4, 5], [3, 2, 0]]), tf.one_hot([2, 0], 3)
    return batch | {
        "input_ids": ids,
        "segment_ids": segments,
        "choice_lengths": lengths,
        "targets": targets,
    }


def training_batch(head, padding=0):
    batch = batch_for(head, padding)
    return with_choices(batch) if head.name == "multiple_choice" else batch


def loss(model, batch, unpadded=False, whole=None):
    sums = model.loss_sums(batch, modeling.Mode(unpadded))
    return model.total_loss(sums, model.loss_weights(whole or batch))


@pytest.fixture(scope="module", params=HEADS)
def model(request):
    return make(request.param)


def test_it_declares_its_weights_and_outputs(model):
    head = model.HEAD
    own = [name for name in model.named_weights() if name.startswith(head.weights)]
    encoder = getattr(model, "bert", model).named_weights()
    assert own and {*own, *encoder} == model.named_weights().keys()
    batch = batch_for(head)
    tokens = {name: batch[name] for name in head.token_inputs}
    outputs = model.named_outputs(tokens) if head.outputs else {}
    assert bool(outputs) == bool(head.outputs)
    for name, values in outputs.items():
        sizes = dict(zip(head.outputs[name], values.shape, strict=True))
        assert (sizes["B"], sizes.get("L", 6)) == (2, 6)
    assert {len(rows) for rows in model.row_outputs(batch, modeling.Mode()).values()} == {2}


def test_its_loss_ignores_padding_and_adds_up_over_parts(model):
    batch = training_batch(model.HEAD)
    whole = float(loss(model, batch))
    assert float(loss(model, training_batch(model.HEAD, padding=150))) == pytest.approx(
        whole, abs=1e-5
    )
    assert float(loss(model, batch, unpadded=True)) == pytest.approx(whole, abs=1e-5)
    parts = [{name: values[row : row + 1] for name, values in batch.items()} for row in (0, 1)]
    assert sum(float(loss(model, p, whole=batch)) for p in parts) == pytest.approx(whole, abs=1e-5)


def test_every_trained_weight_gets_a_gradient(model):
    with tf.GradientTape() as tape:
        value = loss(model, training_batch(model.HEAD))
    assert all(g is not None for g in tape.gradient(value, model.trainable_variables))


def test_mixed_precision_stays_close(model):
    narrow, batch = make(model.HEAD.name, dtype="mixed_bfloat16"), training_batch(model.HEAD)
    value = loss(narrow, batch)
    assert value.dtype == tf.float32 and 0 < abs(float(value - loss(model, batch))) < 0.1


def test_it_comes_back_from_a_folder_and_from_a_keras_file(model, tmp_path):
    model.save_pretrained(tmp_path, TOKENIZER)
    model.save(tmp_path / "model.keras")
    assert heads_of(find_model(tmp_path)) == [type(model)]
    batch = training_batch(model.HEAD)
    for copy in (
        type(model).from_pretrained(tmp_path),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert copy.head_record() == model.head_record()
        assert float(loss(copy, batch)) == float(loss(model, batch))


@pytest.mark.parametrize("name", [name for name in HEADS if MODEL_CLASSES[name].HEAD.tasks])
def test_a_predictor_serves_it_from_memory_as_from_disk(name, tmp_path):
    model = make(name)
    model.save_pretrained(tmp_path, TOKENIZER)
    texts = [("Who sat?", "The cat sat.")] if model.HEAD.needs_pairs else ["The [MASK] sat."]
    if name == "multiple_choice":
        texts = [("Who sat?", ["The cat.", "A dog."])]
    in_memory = run_inference.Predictor(model, tokenizer=TOKENIZER)
    on_disk = run_inference.Predictor(tmp_path)
    assert in_memory.tasks == on_disk.tasks == [model.inference_task, "embed"]
    serve, serve_stored = (getattr(p, p.task) for p in (in_memory, on_disk))
    assert serve(texts) == serve_stored(texts) != serve([])


def test_two_variables_of_one_name_are_not_saved(tmp_path):
    model = make("classifier")
    model.teacher = modeling.BertModel(model.config)
    with pytest.raises(ValueError, match="Two variables are named bert/"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
