"""Rows that hold several documents."""

import numpy as np
import pytest

import modeling
from bertlib.nn.mode import Mode

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.5}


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
    model, lengths = modeling.BertModel(SIZES | kind), [5, 1, 9]
    ids = np.random.RandomState(0).randint(2, 50, (1, sum(lengths)))
    firsts = np.cumsum([0, *lengths[:-1]])
    alone = [model({"input_ids": part})["sequence_output"] for part in np.split(ids, firsts[1:], 1)]
    packed = {"input_ids": ids, "document_starts": np.repeat(firsts, lengths)[None].astype("i4")}
    positions = np.arange(sum(lengths))[None, ::-1]
    outputs = model.encode(packed, Mode(unpadded), positions, np.ones_like(positions))
    np.testing.assert_allclose(outputs[:, ::-1], np.concatenate(alone, 1), atol=1e-4)
