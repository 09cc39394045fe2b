"""Programs in the original's style: a graph, a Session, and the layers as functions."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, ROOT
from training_helpers import NO_DROPOUT, tensors

import modeling
import optimization
from bertlib.frameworks import keras, tf

v1 = tf.compat.v1
PRETRAINING = dict(np.load(EXPECTED / "pretraining.npz"))
CLASSIFIER = dict(np.load(EXPECTED / "classifier.npz"))
TOKEN_NAMES = ("input_ids", "input_mask", "segment_ids")
IDS, MASK, SEGMENTS = (PRETRAINING[name] for name in TOKEN_NAMES)
CHECKPOINT = str(MICRO / "bert_model.ckpt")
CONFIG = modeling.BertConfig.from_json_file(MICRO / "bert_config.json")
SMALL = modeling.BertConfig(198, 12, 2, 3, 10)


def close(actual, expected, name=""):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def names_of(variables):
    return {variable.op.name for variable in variables}


def load(session):
    names, found = modeling.get_assignment_map_from_checkpoint(v1.trainable_variables(), CHECKPOINT)
    assert all(v.name in found and v.op.name in found for v in v1.trainable_variables())
    v1.train.init_from_checkpoint(CHECKPOINT, names)
    session.run(v1.global_variables_initializer())


def classifier_loss():
    """A loss over placeholders, and what to feed them."""
    inputs = [v1.placeholder(tf.int32, [None, None]) for _ in TOKEN_NAMES]
    pooled = modeling.BertModel(CONFIG, False, *inputs).get_pooled_output()
    initializer = modeling.create_initializer(0.02)
    weights = v1.get_variable("output_weights", [2, pooled.shape[-1]], initializer=initializer)
    bias = v1.get_variable("output_bias", [2], initializer=v1.zeros_initializer())
    logits = tf.matmul(pooled, weights, transpose_b=True) + bias
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(CLASSIFIER["label_ids"], logits)
    feed = {placeholder: CLASSIFIER[n] for placeholder, n in zip(inputs, TOKEN_NAMES, strict=True)}
    return tf.reduce_mean(losses), feed


def assert_takes_the_recorded_steps(session, loss, train_op, reference, feed=None):
    load(session)
    losses = [session.run([loss, train_op], feed)[0] for _ in range(8)]
    close([*losses, session.run(loss, feed)], reference["step_losses"])
    assert session.run(v1.train.get_global_step()) == 8
    for name, values in session.run({v.op.name: v for v in v1.trainable_variables()}).items():
        close(values, reference[f"trained/{name}"], name)


def train_classifier(session):
    loss, feed = classifier_loss()
    train_op = optimization.create_optimizer(loss, 1e-3, 10, 3, False)
    assert_takes_the_recorded_steps(session, loss, train_op, CLASSIFIER, feed)


def test_a_classifier_takes_the_recorded_steps_and_shares_checkpoints(session, tmp_path):
    train_classifier(session)
    saver, originals = v1.train.Saver(), MICRO / "finetuned" / "model.ckpt-6"
    saved = saver.save(session, str(tmp_path / "model.ckpt"), write_meta_graph=False)
    assert set(tensors(saved)) == set(tensors(originals))
    saver.restore(session, str(originals))
    assert session.run(v1.train.get_global_step()) == 6


def test_the_same_without_any_behaviour_of_tensorflow_2():
    program = (
        "import sys; sys.path += ['tests', 'tests/nn']; import test_v1_programs as t\n"
        "t.v1.disable_v2_behavior()\n"
        "t.train_classifier(t.v1.Session())\n"
        "t.v1.reset_default_graph()\n"
        "t.test_the_functions_make_up_bert(t.v1.Session())\n"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_a_forks_own_recipe_around_the_optimizer(session):
    loss, feed = classifier_loss()
    step = v1.train.get_or_create_global_step()
    done = tf.cast(step, tf.float32)
    optimizer = optimization.AdamWeightDecayOptimizer(
        learning_rate=1e-3 * tf.where(done < 3, done / 3, 1 - done / 10),
        weight_decay_rate=0.01,
        exclude_from_weight_decay=["LayerNorm", "bias$"],
    )
    variables = v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
    pairs = [*zip(gradients, variables, strict=True), (None, variables[0])]
    with tf.control_dependencies([optimizer.apply_gradients(pairs, global_step=step)]):
        train_op = step.assign_add(1)
    assert_takes_the_recorded_steps(session, loss, train_op, CLASSIFIER, feed)


@pytest.mark.parametrize(
    "create",
    [
        lambda f, loss: f(loss, 0.5, 10, None),
        lambda f, loss: f(loss, 0.5, 10, 0, use_tpu=False),
        lambda f, loss: f(loss, init_lr=0.5, num_train_steps=10, num_warmup_steps=0, use_tpu=False),
        lambda f, loss: f(loss=loss, init_lr=0.5, num_train_steps=10, num_warmup_steps=0),
    ],
)
def test_each_way_to_ask_for_a_train_op(session, create):
    bias, unused = (v1.get_variable(name, initializer=1.0) for name in ("bias", "unused"))
    train_op = create(optimization.create_optimizer, 3 * bias)
    session.run(v1.global_variables_initializer())
    session.run(train_op)
    close(session.run([bias, unused]), [1 - 0.5 * 0.1 / 0.001**0.5, 1])


def test_a_tpus_gradients_are_summed_over_its_cores(session):
    optimization.create_optimizer(3 * v1.get_variable("bias", initializer=1.0), 0.5, 10, 0, True)
    assert "CrossReplicaSum" in {op.type for op in session.graph.get_operations()}


def test_outside_a_graph_the_optimizer_is_kerass():
    optimizer = optimization.create_optimizer(init_lr=0.5, num_train_steps=10, num_warmup_steps=0)
    bias = tf.Variable(1.0, name="bias")
    optimizer.apply_gradients([(tf.constant(3.0), bias)], global_step=None, name="train")
    close(bias, 1 - 0.5 * 0.1 / 0.001**0.5)
    for same in (
        optimization.create_optimizer(0.5, 10, None),
        optimization.create_optimizer(0.5, 10, num_warmup_steps=0),
        optimization.create_optimizer(0.5, num_warmup_steps=0, num_train_steps=10),
    ):
        assert same.get_config() == optimizer.get_config()
    with pytest.raises(TypeError, match="num_warmup_steps"):
        optimization.create_optimizer(0.5, 10)
    with pytest.raises(ValueError, match="needs a tf.compat.v1 graph"):
        optimization.create_optimizer(tf.constant(1.0), 0.5, 10, 0, False)


def test_reuse_shares_weights_and_training_draws_new_dropout_at_each_run(session):
    def pooled(is_training, reuse):
        with v1.variable_scope("tower", reuse=reuse):
            return modeling.BertModel(SMALL, is_training, IDS).pooled_output

    training, first, second = pooled(True, None), pooled(False, True), pooled(False, v1.AUTO_REUSE)
    assert len(v1.global_variables()) == 5 + 2 * 16 + 2
    assert "tower/bert/encoder/layer_0/output/LayerNorm/beta" in names_of(v1.global_variables())
    session.run(v1.global_variables_initializer())
    np.testing.assert_array_equal(session.run(first), session.run(second))
    assert np.abs(session.run(training) - session.run(training)).max() > 1e-3
    with pytest.raises(ValueError, match="already exists"):
        pooled(False, None)


def test_further_models_get_scopes_of_their_own(session):
    with v1.variable_scope("given") as given:
        pass
    for scope in (None, None, "my/encoder", given):
        modeling.BertModel(SMALL, False, IDS, scope=scope)
    tables = {name for name in names_of(v1.trainable_variables()) if "word" in name}
    scopes = ("bert", "bert_1", "my/encoder", "given")
    assert tables == {f"{scope}/embeddings/word_embeddings" for scope in scopes}


def test_a_map_that_would_load_nothing_is_refused(session):
    modeling.BertModel(SMALL, False, IDS, scope="other")
    with pytest.raises(ValueError, match="None of the 39 variables"):
        modeling.get_assignment_map_from_checkpoint(v1.trainable_variables(), CHECKPOINT)


def from_pretrained():
    return modeling.BertModel.from_pretrained(
        MICRO, input_ids=IDS, input_mask=MASK, token_type_ids=SEGMENTS
    )


def test_from_pretrained_gives_the_stored_models_outputs(tmp_path):
    model = from_pretrained()
    for name in ("pooled_output", "sequence_output", "embedding_output", "all_encoder_layers"):
        close(getattr(model, name), PRETRAINING[name], name)
        close(getattr(model, f"get_{name}")(), PRETRAINING[name], name)
    close(model.embedding_table, tensors(CHECKPOINT)["bert/embeddings/word_embeddings"])
    model.save(tmp_path / "model.keras")
    assert not hasattr(keras.saving.load_model(tmp_path / "model.keras"), "pooled_output")


def test_from_pretrained_in_a_graph_is_what_the_initializer_loads(session):
    outputs = [from_pretrained().get_pooled_output() for _ in range(2)]
    session.run(v1.global_variables_initializer())
    close(session.run(outputs), [PRETRAINING["pooled_output"]] * 2)


def bert_from_functions(ids, mask, segments):
    with v1.variable_scope("bert/embeddings"):
        words, _ = modeling.embedding_lookup(ids, 198, 24)
        embedded = modeling.embedding_postprocessor(
            words,
            True,
            segments,
            CONFIG.type_vocab_size,
            max_position_embeddings=64,
            dropout_prob=0,
        )
    with v1.variable_scope("bert/encoder"):
        mask = modeling.create_attention_mask_from_input_mask(ids, mask)
        sizes = (24, 3, CONFIG.num_attention_heads, CONFIG.intermediate_size)
        return modeling.transformer_model(
            embedded, mask, *sizes, **NO_DROPOUT, do_return_all_layers=True
        )


def test_the_functions_make_up_bert(session):
    inputs = [v1.placeholder_with_default(rows, [None, None]) for rows in (IDS, MASK, SEGMENTS)]
    layers = bert_from_functions(*inputs)
    assert layers[0].shape.as_list() == [None, None, 24]
    load(session)
    close(session.run(layers), PRETRAINING["all_encoder_layers"])


def test_the_functions_make_up_bert_eagerly_too():
    stored = tensors(CHECKPOINT)

    def from_checkpoint(create, **arguments):
        return create(**arguments | {"initial_value": stored[arguments["name"]]})

    with tf.variable_creator_scope(from_checkpoint):
        close(bert_from_functions(IDS, MASK, SEGMENTS), PRETRAINING["all_encoder_layers"])


@pytest.mark.parametrize("as_matrices", [False, True])
def test_attention_between_two_tensors_of_other_widths(session, as_matrices):
    random = np.random.default_rng(0)
    asking, seen = random.random((2, 3, 5), np.float32), random.random((2, 4, 7), np.float32)
    mask = random.integers(0, 2, (2, 3, 4)) | [1, 0, 0, 0]
    inputs = map(modeling.reshape_to_matrix if as_matrices else tf.constant, (asking, seen))
    context = modeling.attention_layer(
        *inputs, mask, 2, 6, tf.tanh, None, tf.nn.relu, 0.0, 1.0, as_matrices, 2, 3, 4
    )
    session.run(v1.global_variables_initializer())
    kernels = session.run({v.op.name: v for v in v1.trainable_variables()})
    queries = np.tanh(asking @ kernels["query/kernel"]).reshape(2, 3, 2, 6)
    keys = (seen @ kernels["key/kernel"]).reshape(2, 4, 2, 6)
    values = np.maximum(seen @ kernels["value/kernel"], 0).reshape(2, 4, 2, 6)
    odds = np.exp(np.einsum("bfnd,btnd->bnft", queries, keys) / 6**0.5) * mask[:, None]
    expected = np.einsum("bnft,btnd->bfnd", odds / odds.sum(-1, keepdims=True), values)
    close(session.run(context), expected.reshape((6, 12) if as_matrices else (2, 3, 12)))


def test_the_functions_make_only_the_variables_asked_for(session):
    words, table = modeling.embedding_lookup([[[1, 2], [3, 4]]], 9, 4, word_embedding_name="tags")
    plain = modeling.embedding_postprocessor(words, use_position_embeddings=False, dropout_prob=0)
    modeling.embedding_postprocessor(words, position_embedding_name="places")
    normed, _ = modeling.layer_norm(words), modeling.layer_norm_and_dropout(words, 0.1, "mine")
    norms = ("LayerNorm", "LayerNorm_1", "LayerNorm_2", "mine")
    assert names_of(v1.global_variables()) == {"tags", "places"} | {
        f"{norm}/{name}" for norm in norms for name in ("gamma", "beta")
    }
    session.run(v1.global_variables_initializer())
    rows = session.run(table)[1:5].reshape(1, 2, 8)
    close(session.run(words), rows)
    expected = (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True)
    close(session.run([plain, normed]), [expected] * 2)


def test_the_functions_apply_their_dropout_and_refuse_bad_shapes():
    ones = tf.ones([4, 50, 40])
    assert set(modeling.dropout(ones, 0.5).numpy().ravel()) == {0, 2}
    assert np.mean(modeling.embedding_postprocessor(ones) == 0) == pytest.approx(0.1, abs=0.02)
    assert modeling.reshape_from_matrix(tf.ones([200, 3]), [4, 50, 40]).shape == (4, 50, 3)
    for message, call in {
        "token_type_ids": lambda: modeling.embedding_postprocessor(ones, True),
        "length 50": lambda: modeling.embedding_postprocessor(ones, max_position_embeddings=49),
        "batch_size": lambda: modeling.attention_layer(ones[0], ones[0]),
        "width 40": lambda: modeling.transformer_model(ones),
        "multiple": lambda: modeling.transformer_model(ones, hidden_size=40),
        "rank": lambda: modeling.assert_rank(ones, [1, 2]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
