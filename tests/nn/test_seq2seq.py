"""The encoder-decoder, its optimizer and its searches."""

import itertools

import numpy as np
import pytest

import modeling
import optimization
from bertlib.frameworks import keras, tf
from bertlib.nn import beam_search
from bertlib.nn.layers import by_checkpoint_name
from bertlib.nn.mode import Mode
from modeling_seq2seq import Generator, Seq2SeqConfig, Seq2SeqModel

START, END = 1, 2
SOURCES = [[5, 6, 7, 8, 9, END], [10, END], [11, 3, 4, END]]
SOURCE = np.array([[5, 6, 7, 8, 2], [9, 2, 0, 0, 0]], "i4")
TARGET = np.array([[1, 3, 4, 0, 0, 0], [1, 10, 11, 12, 5, 6]], "i4")
BATCH = {
    "input_ids": SOURCE,
    "input_mask": (SOURCE > 0).astype("i4"),
    "target_ids": TARGET,
    "target_mask": (TARGET > 0).astype("i4"),
    "next_ids": np.array([[3, 4, 2, 0, 0, 0], [10, 11, 12, 5, 6, 2]], "i4"),
}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(3)
    sizes = {"num_hidden_layers": 2, "num_decoder_layers": 4, "initializer_range": 0.4}
    return Seq2SeqModel(Seq2SeqConfig(13, 24, num_attention_heads=3, intermediate_size=20, **sizes))


def test_the_default_is_the_paper_s_base_size():
    config = Seq2SeqConfig(37000)
    assert (config.num_hidden_layers, config.num_decoder_layers, config.hidden_act) == (
        6,
        6,
        "relu",
    )
    assert (config.hidden_size, config.intermediate_size) == (512, 2048)
    assert (config.num_attention_heads, config.hidden_dropout_prob) == (8, 0.1)


def test_the_logits_follow_the_paper_s_equations(model):
    weights = {
        name: v.numpy().astype(float) for name, v in by_checkpoint_name(model.weights).items()
    }
    table = weights["transformer/embeddings/word_embeddings"]

    def dense(x, scope):
        return x @ weights[f"{scope}/kernel"] + weights[f"{scope}/bias"]

    def add_and_norm(x, inner, scope):
        x = x + dense(inner, f"{scope}/dense")
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)

    def attend(x, seen, scope, mask):
        parts = zip((x, seen, seen), ("query", "key", "value"), strict=True)
        by_head = (np.split(dense(tokens, f"{scope}/{name}"), 3, axis=1) for tokens, name in parts)
        heads = []
        for queries, keys, values in zip(*by_head, strict=True):
            odds = np.exp(queries @ keys.T / np.sqrt(8)) * mask
            heads.append(odds / odds.sum(1, keepdims=True) @ values)
        return add_and_norm(x, np.hstack(heads), f"{scope.rpartition('/')[0]}/output")

    def feed_forward(x, scope):
        inner = np.maximum(dense(x, f"{scope}/intermediate/dense"), 0)
        return add_and_norm(x, inner, f"{scope}/output")

    def embed(ids):
        return (
            table[ids] * np.sqrt(24) + modeling.sinusoidal_position_encoding(len(ids), 24).numpy()
        )

    source, target = embed([9, 2]), embed(TARGET[1])
    for scope in (f"transformer/encoder/layer_{index}" for index in range(2)):
        source = feed_forward(attend(source, source, f"{scope}/attention/self", 1), scope)
    for scope in (f"transformer/decoder/layer_{index}" for index in range(4)):
        target = attend(target, target, f"{scope}/attention/self", np.tri(6))
        target = feed_forward(attend(target, source, f"{scope}/cross_attention/source", 1), scope)
    np.testing.assert_allclose(model(BATCH)[1], target @ table.T, atol=1e-4)


def test_the_decoder_sees_the_whole_source_and_no_later_target(model):
    def change(name, position):
        other = BATCH[name].copy()
        other[1, position] = 7
        return np.abs(model(BATCH | {name: other}) - model(BATCH))[1].max(axis=1)

    for position in range(1, 6):
        changes = change("target_ids", position)
        assert (changes[:position] == 0).all() and (changes[position:] > 1e-5).all()
    assert (change("input_ids", 1) > 1e-5).all()
    assert (change("input_ids", 3) == 0).all()  # padding


@pytest.mark.parametrize("unpadded", [False, True])
def test_the_loss_and_its_gradients_are_keras_s_with_label_smoothing(model, unpadded):
    batch = {name: tf.constant(values) for name, values in BATCH.items()}
    variables = [variable.value for variable in model.trainable_variables]
    with tf.GradientTape(persistent=True) as tape:
        loss = model.total_loss(model.loss_sums(batch, Mode(unpadded)), model.loss_weights(batch))
        losses = keras.losses.categorical_crossentropy(
            tf.one_hot(batch["next_ids"], 13), model(batch), from_logits=True, label_smoothing=0.1
        )
        expected = tf.reduce_mean(losses[TARGET > 0])
    assert float(loss) == pytest.approx(float(expected), abs=1e-5)
    for own, other in zip(*(tape.gradient(x, variables) for x in (loss, expected)), strict=True):
        np.testing.assert_allclose(*map(tf.convert_to_tensor, (own, other)), atol=1e-4)


def test_the_optimizer_is_keras_s_adam_under_the_paper_s_schedule():
    width, warmup = 512, 3
    own, other = (keras.Variable([1.0, -2.0, 3.0]) for _ in range(2))
    optimizer = optimization.create_seq2seq_optimizer((width * warmup) ** -0.5, warmup)
    adam = keras.optimizers.Adam(beta_1=0.9, beta_2=0.98, epsilon=1e-9)
    for step, gradient in enumerate(np.random.RandomState(0).randn(9, 3).astype("f4") * 5, 1):
        adam.learning_rate = width**-0.5 * min(step**-0.5, step * warmup**-1.5)
        optimizer.apply([tf.constant(gradient)], [own])
        adam.apply([tf.constant(gradient)], [other])
        np.testing.assert_allclose(own.numpy(), other.numpy(), atol=1e-6)


def test_cached_decoding_equals_uncached_and_each_source_on_its_own(model):
    generator = Generator(model, START, END, banned_ids=[0, START])
    for beam_size in (1, 4):
        options = {"beam_size": beam_size, "extra_length": 7, "length_penalty": 3}
        cached = generator(SOURCES, **options)
        assert cached == generator(SOURCES, use_cache=False, **options)
        assert cached == [generator([source], **options)[0] for source in SOURCES]
        assert max(map(len, cached)) > 6 and not {0, START, END} & {*itertools.chain(*cached)}


def test_a_translation_model_is_not_taken_for_a_bert(model, tmp_path):
    model.save_pretrained(tmp_path / "folder")
    with pytest.raises(ValueError, match="run_translation.py"):
        modeling.BertModel.from_pretrained(tmp_path / "folder")


def made_up_scores(seed, prefix):
    odds = np.random.RandomState([seed, *prefix]).gamma(0.7, size=4)
    return np.log(odds / odds.sum())


def made_up_step(seeds):
    def step(parents, written):
        nonlocal seeds
        seeds = [seeds[parent] for parent in parents]
        return np.array(list(map(made_up_scores, seeds, written)))

    return step


def test_a_beam_of_one_is_greedy_search_and_a_wider_one_is_not():
    seeds, limits = range(40), np.arange(40) % 9
    greedy = beam_search.greedy_decode(made_up_step(seeds), limits, END)
    assert beam_search.beam_decode(made_up_step(seeds), limits, END, 1, 0.6) == greedy
    assert beam_search.beam_decode(made_up_step(seeds), limits, END, 4, 0.6) != greedy


@pytest.mark.parametrize("length_penalty", [0, 0.6, 4])
def test_a_beam_wide_enough_for_everything_finds_the_best_sequence(length_penalty):
    def score(seed, tokens):
        tokens = tokens if len(tokens) == 3 else [*tokens, END]
        total = sum(made_up_scores(seed, tokens[:i])[token] for i, token in enumerate(tokens))
        return total / ((5 + len(tokens)) / 6) ** length_penalty

    everything = [list(t) for size in range(4) for t in itertools.product([0, 1, 3], repeat=size)]
    found = beam_search.beam_decode(
        made_up_step(range(20)), np.full(20, 3), END, 64, length_penalty
    )
    assert found == [max(everything, key=lambda tokens: score(seed, tokens)) for seed in range(20)]
