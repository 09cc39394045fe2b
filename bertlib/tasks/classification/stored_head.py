"""Whether a checkpoint's output_weights are a classifier's. Forks give that name to any head."""

from bertlib import console
from bertlib.models import weights
from bertlib.models.families.family import TRANSFORM
from bertlib.models.weights import Weights

NAMES = ("output_weights", "output_bias")


def size(stored: Weights) -> int | None:
    """The number of classes; None where the head has another shape, or reads every token."""
    pooler, shapes = "bert/pooler/dense/kernel", stored.shapes
    matrix, bias = (shapes.get(name, ()) for name in NAMES)
    width = shapes.get("bert/encoder/layer_0/output/dense/kernel", matrix)[1:]
    if len(bias) != 1 or matrix != (*bias, *width):
        return None
    if f"{TRANSFORM}/dense/kernel" in shapes:  # a descendant's, which reads no pooler
        return bias[0]
    # Only what gets a gradient has moments, and a head on tokens gives the pooler none.
    trained = {name.rpartition("/")[0] for name in shapes} & shapes.keys()
    skips_pooler = pooler not in trained and any(map(weights.is_encoder, trained))
    has_crf = any(name.endswith("transitions") for name in shapes)
    return None if (skips_pooler and NAMES[0] in trained) or has_crf else bias[0]


def warn_of_other_layers(stored: Weights) -> None:
    if others := [
        name
        for name in stored.model_names()
        if name.endswith("/kernel") and not name.startswith(("bert/", "cls/"))
    ]:
        console.warn(
            f"{stored.path} also has {weights.summarize(others)}, which is not run. If that lay "
            "between the pooler and output_weights, the classes mean nothing."
        )
