import numpy as np
import pytest

from bertlib.data.tfrecords import encode_examples
from bertlib.frameworks import tf


def parsed(record):
    features = tf.train.Example.FromString(record).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: (kind, list(getattr(features[name], kind).value)) for name, kind in kinds.items()}


def test_each_kind_of_array_reads_back():
    records = encode_examples(
        {
            "ids": np.array([[0, 127, 128], [16383, 16384, 119546]], np.int32),
            "label": np.array([3, -1]),
            "is_real": np.array([True, False]),
            "größe": np.array([[0.5, -2.0], [1.0, 0.0]]),
            "nothing": np.zeros((2, 0), int),
        }
    )
    assert [parsed(record) for record in records] == [
        {
            "ids": ("int64_list", ids),
            "label": ("int64_list", [label]),
            "is_real": ("int64_list", [is_real]),
            "größe": ("float_list", sizes),
            "nothing": ("int64_list", []),
        }
        for ids, label, is_real, sizes in [
            ([0, 127, 128], 3, 1, [0.5, -2.0]),
            ([16383, 16384, 119546], -1, 0, [1.0, 0.0]),
        ]
    ]


@pytest.mark.parametrize("bits", [1, 7, 8, 14, 15, 16, 21, 32, 33, 63])
@pytest.mark.parametrize("length", [1, 130, 9000])
def test_tensorflows_fast_parser_reads_values_of_every_width(bits, length):
    rng = np.random.default_rng(bits)
    ids = rng.integers(0, 2**bits, (5, length)) >> rng.integers(0, bits, (5, length))
    weights = rng.random((length, 5), np.float32).T
    layout = {
        "ids": tf.io.FixedLenFeature([length], tf.int64),
        "negated": tf.io.FixedLenFeature([length], tf.int64),
        "weights": tf.io.FixedLenFeature([length], tf.float32),
    }
    features = {"ids": ids, "negated": np.asfortranarray(-ids), "weights": weights}
    for name, values in tf.io.parse_example(encode_examples(features), layout).items():
        np.testing.assert_array_equal(values, features[name])


def test_no_rows_give_no_records():
    assert encode_examples({"ids": np.zeros((0, 4), int), "score": np.zeros(0)}) == []


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": np.zeros(2), "b": np.zeros(3)}, "'a': 2, 'b': 3"),
        ({"a": np.zeros((2, 3, 4))}, r"\[2, 3, 4\]"),
        ({"a": np.array(["text"])}, "must be numbers"),
    ],
)
def test_arrays_that_make_no_records_are_refused(features, message):
    with pytest.raises(ValueError, match=message):
        encode_examples(features)
