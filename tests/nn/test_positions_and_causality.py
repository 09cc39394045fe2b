"""The properties that tell the forms of the Transformer apart, on models with random weights."""

import json
import math

import numpy as np
import pytest

import modeling
import run_classifier
import run_pretraining
import run_squad
from bertlib.configs import model_config
from bertlib.frameworks import keras, tf
from bertlib.nn.mode import Mode

SIZES = {
    "vocab_size": 23,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 28,
    "max_position_embeddings": 11,
    "initializer_range": 0.3,
}
WORDS = {"[CLS]": 1, "[SEP]": 2, "a": 5, "cat": 6, "ran": 7, "behind": 8, "mouse": 9}
IDS = np.array([[3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 0, 0, 0], [14, 15, 0, 0, 0, 0, 0]], "i4")
PADDED = {"input_ids": IDS, "input_mask": (IDS > 0).astype("i4")}


def make(model_class=modeling.BertModel, *arguments, **keys):
    keras.utils.set_random_seed(7)
    return model_class(modeling.BertConfig(**SIZES | keys), *arguments)


def output(model, ids, name="sequence_output"):
    return model({"input_ids": np.array([ids])})[name].numpy()[0]


def sentence(text):
    return [WORDS[word] for word in f"[CLS] {text} [SEP]".split()]


@pytest.mark.parametrize("width", [1, 6, 7, 512])
def test_the_table_follows_the_formula(width):
    table = modeling.sinusoidal_position_encoding(5000, width).numpy()
    assert table.shape == (5000, width) and table.dtype == np.float32
    for position in (0, 1, 17, 4999):
        expected = [
            (math.cos if column % 2 else math.sin)(position / 10000 ** (column // 2 * 2 / width))
            for column in range(width)
        ]
        np.testing.assert_allclose(table[position], expected, atol=1e-7)


def test_similarity_depends_on_distance_alone_but_not_with_sines_alone():
    table = modeling.sinusoidal_position_encoding(20, 16).numpy().astype(float)
    assert table[5] @ table[9] == pytest.approx(table[13] @ table[17], abs=1e-6)
    assert abs(table[5] @ table[9] - table[5] @ table[10]) > 0.01
    sines = table[:, ::2]
    assert abs(sines[5] @ sines[9] - sines[13] @ sines[17]) > 0.1


def test_a_shift_is_one_fixed_rotation_but_not_with_sines_alone():
    width, shift = 16, 4
    table = modeling.sinusoidal_position_encoding(200, width).numpy().astype(float)
    rotation = np.zeros((width, width))
    for column in range(0, width, 2):
        angle = shift / 10000 ** (column / width)
        cosine, sine = math.cos(angle), math.sin(angle)
        rotation[column : column + 2, column : column + 2] = [[cosine, -sine], [sine, cosine]]
    np.testing.assert_allclose(table[:-shift] @ rotation, table[shift:], atol=1e-6)

    sines = table[:, ::2]
    best_map = np.linalg.lstsq(sines[:-shift], sines[shift:], rcond=None)[0]
    assert np.abs(sines[:-shift] @ best_map - sines[shift:]).max() > 0.5


def test_without_positions_permuting_the_tokens_permutes_the_outputs():
    model, ids = make(position_embedding_type="none"), np.arange(3, 12)
    order = np.random.RandomState(0).permutation(len(ids))
    np.testing.assert_allclose(output(model, ids[order]), output(model, ids)[order], atol=1e-5)


@pytest.mark.parametrize("kind", ["none", "absolute", "sinusoidal"])
def test_only_positions_tell_who_ran_behind_whom(kind):
    model = make(position_embedding_type=kind)
    texts = "a cat ran behind a mouse", "a mouse ran behind a cat"
    first, second = (output(model, sentence(text), "pooled_output") for text in texts)
    difference = np.abs(first - second).max()
    assert difference < 1e-5 if kind == "none" else difference > 1e-2


@pytest.mark.parametrize("width", [32, 256])
def test_the_sinusoids_do_not_drown_the_words(width):
    model = make(position_embedding_type="sinusoidal", hidden_size=width, initializer_range=0.02)
    other_words = output(model, [3] * 8, "embedding_output")
    same_word = output(model, [4] * 8, "embedding_output")
    word_effect = np.linalg.norm(same_word - other_words, axis=1).mean()
    position_effect = np.linalg.norm(same_word[0] - same_word[7])
    assert 1 < word_effect / position_effect < 4
    second = model({"input_ids": [[4] * 8], "segment_ids": [[1] * 8]})["embedding_output"][0]
    assert 0.5 < np.linalg.norm(second - same_word, axis=1).mean() / word_effect < 2


def test_only_learned_positions_have_an_end():
    ids = np.arange(40) % 20 + 1
    with pytest.raises(ValueError, match="max_position_embeddings"):
        output(make(), ids)
    model = make(position_embedding_type="sinusoidal", is_decoder=True)
    long = output(model, ids)
    np.testing.assert_allclose(long[:11], output(model, ids[:11]), atol=1e-5)
    embedded = output(model, ids, "embedding_output")
    assert np.abs(embedded[15] - embedded[35]).max() > 0.1  # one word, at two late positions


@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_later_token_changes_an_earlier_output_in_bert_alone(is_decoder):
    model, ids = make(is_decoder=is_decoder), [3, 4, 5, 6, 7, 8]
    for changed in range(1, len(ids)):
        other = [*ids[:changed], 20, *ids[changed + 1 :]]
        change = np.abs(output(model, other) - output(model, ids)).max(axis=1)
        assert (change[changed:] > 1e-4).all()
        assert (change[:changed] == 0).all() if is_decoder else (change[:changed] > 1e-4).all()


@pytest.mark.parametrize("kind", ["absolute", "sinusoidal"])
def test_the_fast_path_of_a_causal_model_gives_the_same_values_and_gradients(kind):
    model = make(is_decoder=True, position_embedding_type=kind)
    positions = np.array([[6, 2, 0], [3, 1, 0], [1, 0, 0]], "i4")
    is_needed = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], "i4")
    factors = np.random.RandomState(0).randn(3, 3, 24).astype("f4") * is_needed[:, :, None]

    def with_gradient(function):
        with tf.GradientTape() as tape:
            values = function() * factors
        return values, tf.convert_to_tensor(tape.gradient(values, model.get_embedding_table()))

    inputs = {name: tf.constant(values) for name, values in PADDED.items()}
    plain = with_gradient(
        lambda: tf.gather(model(PADDED)["sequence_output"], positions, batch_dims=1)
    )
    fast = with_gradient(lambda: model.encode(inputs, Mode(unpadded=True), positions, is_needed))
    for first, second in zip(plain, fast, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-4, rtol=1e-4)


def test_a_causal_classifier_reads_the_last_real_token():
    model = make(run_classifier.BertClassifier, 3, is_decoder=True)
    logits = model(PADDED).numpy()
    for row, ids in zip(logits, IDS, strict=True):
        ids = ids[ids > 0]
        np.testing.assert_allclose(model({"input_ids": ids[None]})[0], row, atol=1e-5)
        other_end = np.array([[*ids[:-1], 22]])
        assert np.abs(model({"input_ids": other_end})[0] - row).max() > 1e-4
    outputs = model.bert(PADDED)
    last = outputs["sequence_output"].numpy()[[0, 1, 2], [6, 3, 1]]
    np.testing.assert_allclose(outputs["pooled_output"], model.bert.pooler(last), atol=1e-6)


def test_what_would_be_blind_or_would_cheat_is_refused():
    with pytest.raises(ValueError, match="causal.*first token"):
        make(run_squad.BertQuestionAnswerer, is_decoder=True)
    with pytest.raises(ValueError, match="would see the tokens"):
        make(run_pretraining.BertPretrainer, "causal_lm")


@pytest.mark.parametrize("is_decoder", [False, True])
def test_attention_probabilities_sum_to_one_over_what_may_be_seen(is_decoder):
    layers = np.array(make(is_decoder=is_decoder).attention_probabilities(PADDED))
    assert layers.shape == (2, 3, 4, 7, 7)
    np.testing.assert_allclose(layers.sum(axis=-1), 1, atol=1e-5)
    may_see = (IDS > 0)[:, None, None, :] & (np.tri(7, dtype=bool) if is_decoder else True)
    assert ((layers > 0) == may_see).all()


@pytest.mark.parametrize("keys", [{"position_embedding_type": "alibi"}, {"is_decoder": "false"}])
def test_an_unknown_value_is_refused(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        make(**keys)


@pytest.mark.parametrize(
    "keys, mark",
    [
        ({"is_decoder": True}, "causal"),
        ({"is_decoder": True, "position_embedding_type": "sinusoidal"}, "sinusoidal"),
        ({"position_embedding_type": "relative"}, "relative"),
        ({"position_embedding_type": "rotary"}, "rotary"),
        ({"position_embedding_type": "none"}, "none"),
    ],
)
def test_a_variant_reopens_here_and_would_stop_the_original(tmp_path, keys, mark):
    model = make(**keys)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "bert_config.json").read_text())
    assert stored == modeling.BertConfig(**SIZES).to_dict() | keys | {"hidden_act": f"{mark}/gelu"}
    copy = modeling.BertModel.from_pretrained(tmp_path)
    np.testing.assert_array_equal(output(copy, IDS[0]), output(model, IDS[0]))


def test_a_bert_may_start_a_causal_model():
    plain, causal = (modeling.BertConfig(9, is_decoder=x).to_dict() for x in (False, True))
    assert not model_config.differences(plain, causal, ("hidden_act",))
    assert model_config.differences(plain, causal, ("is_decoder",))


@pytest.mark.parametrize(
    "keys",
    [
        {"position_embedding_type": "relative"},
        {"model_type": "electra", "embedding_size": 6},
        {"model_type": "modernbert", "local_attention": 4},
    ],
    ids=str,
)
def test_freezing_holds_all_that_lies_below(keys):
    model = modeling.BertModel(SIZES | keys)
    model.freeze(1)
    free = [weight.checkpoint_name for weight in model.trainable_weights]
    above = ("bert/encoder/layer_1/", "bert/encoder/LayerNorm/", "bert/pooler/")
    assert free == [name for name in model.named_weights() if name.startswith(above)]


def test_a_learned_table_is_not_silently_dropped(tmp_path):
    make().save_pretrained(tmp_path)
    config = json.dumps(SIZES | {"position_embedding_type": "sinusoidal"})
    (tmp_path / "bert_config.json").write_text(config)
    with pytest.raises(ValueError, match="position_embeddings"):
        modeling.BertModel.from_pretrained(tmp_path)
