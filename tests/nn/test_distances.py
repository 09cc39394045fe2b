"""Relative and rotary positions, attention to nearby tokens, and rows of several documents."""

import math

import numpy as np
import pytest

import modeling
from bertlib.frameworks import keras, tf
from bertlib.inference.forward import Forward
from bertlib.nn.devices import Shapes
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode
from modeling_descendants import RelativeBias
from modeling_seq2seq import Seq2SeqConfig, Seq2SeqModel

SIZES = {"vocab_size": 23, "hidden_size": 18, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"intermediate_size": 12, "max_position_embeddings": 4, "initializer_range": 0.5}
IDS = np.array([[3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 0, 0, 0]], "i4")
BATCH = {"input_ids": IDS, "input_mask": (IDS > 0).astype("i4")}
KINDS = pytest.mark.parametrize("kind", ["relative", "rotary"])


def make(**keys):
    keras.utils.set_random_seed(7)
    return modeling.BertModel(SIZES | keys)


def vectors(model, ids):
    ids = np.array([ids])
    return model({"input_ids": ids, "input_mask": (ids > 0) * 1})["sequence_output"].numpy()[0]


@KINDS
def test_order_counts_but_the_place_does_not(kind):
    model = make(position_embedding_type=kind)
    plain = vectors(model, [3, 4, 5])
    np.testing.assert_allclose(vectors(model, [0] * 9 + [3, 4, 5])[9:], plain, atol=1e-5)
    assert np.abs(vectors(model, [5, 4, 3])[::-1] - plain).max() > 0.01


@KINDS
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_pruned_last_layer_keeps_the_positions(kind, is_decoder):
    model = make(position_embedding_type=kind, is_decoder=is_decoder)
    positions = np.array([[6, 2], [1, 3]], "i4")
    whole = np.take_along_axis(model(BATCH)["sequence_output"].numpy(), positions[..., None], 1)
    pruned = model.encode(BATCH, Mode(unpadded=True), tf.constant(positions))
    np.testing.assert_allclose(pruned, whole, atol=1e-5)


@KINDS
def test_a_cache_keeps_the_positions(kind):
    keras.utils.set_random_seed(7)
    keys = {"position_embedding_type": kind, "num_decoder_layers": 3}
    model = Seq2SeqModel(Seq2SeqConfig.from_dict(SIZES | keys))
    source, source_layout = model.encode(BATCH, Mode())
    targets, cached = tf.constant(IDS[:, :4]), Mode(cache={})
    whole, layout = model.decode(targets, tf.ones_like(targets), source, source_layout, Mode())
    for step in range(4):
        mask, seen = tf.ones((2, step + 1)), None if step else source
        last, _ = model.decode(targets[:, step : step + 1], mask, seen, source_layout, cached)
        np.testing.assert_allclose(last, layout.to_rows(whole)[:, step], atol=1e-5)


def test_buckets_widen_with_the_logarithm_of_the_distance():
    bias = RelativeBias(modeling.BertConfig(**SIZES), "own")
    bias.table.assign(np.arange(32)[:, None] * np.ones(3))
    layout = Layout(tf.ones((1, 200)))
    buckets = bias.added_to(Mode(), layout, layout).attention_bias.numpy()[0, 0]
    expected = [n if n < 8 else min(8 + int(2 * math.log2(n / 8)), 15) for n in range(200)]
    assert buckets[:, 0].tolist() == expected
    assert buckets[0, 1:].tolist() == [16 + bucket for bucket in expected[1:]]


def modern(**keys):
    return make(model_type="modernbert", global_attn_every_n_layers=9, **keys)


@pytest.mark.parametrize("local_attention", [1, 5])
def test_blocks_give_what_a_masked_square_gives(local_attention):
    model = modern(local_attention=local_attention)
    for length in (1, 6, 7):
        batch = {name: values[:, :length] for name, values in BATCH.items()}
        places = Layout(batch["input_mask"]).row_positions()
        square, blocks = (
            model.encode(batch, mode, places).numpy()[batch["input_mask"] > 0]
            for mode in (Mode(attention={}), Mode(unpadded=True))
        )
        np.testing.assert_allclose(blocks, square, atol=1e-5)


@pytest.mark.parametrize("unpadded", [False, True])
def test_a_local_layer_makes_nothing_of_the_length_squared(unpadded):
    layer = modern(local_attention=8).transformer_model.stack[1]
    mode = Mode(unpadded)
    layout = mode.layout(tf.ones((1, 200_000)))  # whose square would take 160 GB for each head
    tokens = tf.ones((200_000, 18))
    outputs = layer(tokens, layout=layout, kept_layout=layout, mode=mode).numpy()
    assert np.ptp(outputs, axis=0).max() < 1e-4  # equal values have one weighted mean


def test_long_rows_run_singly_and_head_by_head():
    forward = Forward(
        lambda batch, mode: {"turns": batch["input_ids"][:, 0] * 0 + int(mode.head_by_head)},
        Shapes(8192),
        batch_size=8,
    )
    assert [forward.rows_at(length) for length in (16, 512, 8192)] == [256, 8, 1]
    for length, expected in ((512, 0), (8192, 1)):
        ones = np.ones((1, length), "i4")
        assert forward({"input_ids": ones, "input_mask": ones})["turns"] == [expected]


@pytest.mark.parametrize("unpadded", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        {"is_decoder": True},
        {"model_type": "mpnet"},
        {"model_type": "modernbert", "local_attention": 4},
    ],
    ids=str,
)
def test_a_packed_row_gives_each_documents_own_outputs(kind, unpadded):
    model, lengths = make(max_position_embeddings=20, **kind), [5, 1, 9]
    ids = np.random.RandomState(0).randint(2, 23, (1, sum(lengths)))
    firsts = np.cumsum([0, *lengths[:-1]])
    alone = [model({"input_ids": part})["sequence_output"] for part in np.split(ids, firsts[1:], 1)]
    packed = {"input_ids": ids, "document_starts": np.repeat(firsts, lengths)[None].astype("i4")}
    positions = np.arange(sum(lengths))[None, ::-1]
    outputs = model.encode(packed, Mode(unpadded), positions, np.ones_like(positions))
    np.testing.assert_allclose(outputs[:, ::-1], np.concatenate(alone, 1), atol=1e-4)
