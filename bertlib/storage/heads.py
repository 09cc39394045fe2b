"""Which heads a stored model has."""

from bertlib.storage.model_folder import Record
from bertlib.storage.weights import Weights

# A variable that only this head has. Fine-tuned heads come first, since a checkpoint may still
# carry the pre-training head that it started with.
_SIGNS = {
    "classifier": "output_weights",
    "tagging": "cls/tagger/output_weights",
    "squad": "cls/squad/output_weights",
    "pretraining": "cls/predictions/transform/dense/kernel",
}


def heads_of(record: Record, stored: Weights) -> list[str]:
    """Among "classifier", "tagging", "squad" and "pretraining"; the model's own task first."""
    heads = [head for head, name in _SIGNS.items() if name in stored.shapes]
    own = _recorded_head(record)
    return sorted(heads, key=lambda head: head != own)


def _recorded_head(record: Record) -> str | None:
    if problem_type := record.get("problem_type"):
        return "tagging" if problem_type == "tagging" else "classifier"
    return record.get("task")
