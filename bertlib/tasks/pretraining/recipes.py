"""Pre-training's recipes and objectives, and the defaults that follow from them."""

from typing import Any

import numpy as np

from bertlib import console
from bertlib.configs import families
from bertlib.errors import UserError
from bertlib.models.choice import ModelChoice
from bertlib.nn.heads import TaskModel
from bertlib.nn.pretrained import NEXT_SENTENCE
from bertlib.tasks.pretraining.data import OBJECTIVES, DataSettings
from modeling import BertConfig


def fast_defaults(config: BertConfig, is_fresh: bool, objective: str) -> dict[str, Any]:
    """Wider models need lower rates, and trained ones much lower."""
    width = config.hidden_size
    is_two_way = objective != "causal_lm"
    # Without a start at the neighbours, the side task would take all heads for itself.
    is_ready = config.position_embedding_type == "rotary" and config.option("attention_bias")
    return {
        "optimizer": "muon",
        "learning_rate": float(f"{(8e-3 if is_fresh else 8e-4) * (128 / width) ** 0.75:.2g}"),
        "num_train_steps": 10000,
        "warmup_proportion": 0.05,
        "decay_proportion": 0.6,
        "weight_decay": 0.05,
        "dynamic_masking": True,
        "masked_lm_prob": 0.15 if objective == "electra" else 0.3,
        "frequency_bias": True,
        "neighbour_bias": is_two_way,
        "repeats_proportion": float(is_fresh and is_two_way and is_ready),
    }


def fast_config(bert: dict[str, Any]) -> dict[str, Any]:
    """A ModernBERT of a BERT's depth and width."""
    width = bert["hidden_size"]
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers")
    return families.unmarked(
        {key: bert[key] for key in sizes}
        | {
            "model_type": "modernbert",
            "num_attention_heads": max(bert["num_attention_heads"], 4),  # two are for neighbours
            "intermediate_size": 2 * width,
            "initializer_range": round(0.04 * (128 / width) ** 0.5, 3),
            "max_position_embeddings": 512,
            "global_attn_every_n_layers": 1,  # in short rows, local attention saves nothing
            "global_rope_theta": 1000.0,
            "attention_bias": True,  # with rotation, these can say where to look
            "norm_bias": True,
            "classifier_pooling": "mean",  # masked LM gives [CLS] nothing to learn
        }
    )


def has_next_sentence(config: BertConfig) -> bool:
    return NEXT_SENTENCE.rstrip("/") in config.family.heads["pretraining"].names


def check_objective(objective: str, config: BertConfig, known: list = OBJECTIVES) -> None:
    if objective not in known:
        raise UserError(f"The objective {objective!r} is not one of {', '.join(known)}.")
    if objective == "causal_lm" and not config.is_decoder:
        raise UserError(
            "The objective causal_lm needs causal attention: without it, the model would see the "
            'tokens that it is to guess. Give a --bert_config_file with "is_decoder": true.'
        )


def defaults(settings: DataSettings, config: BertConfig, is_fresh: bool) -> dict[str, Any]:
    """The objective, and the recipe's values for the flags that were not given."""
    objective = settings.objective
    is_fast = settings.recipe == "fast"
    lack = ""  # why there can be no next sentence loss
    if not has_next_sentence(config):
        lack = "only BERT has a next sentence head"
    elif settings.reads_text:
        lack = "raw text has no sentence pairs"
    if objective == "mlm_nsp" and "objective" in settings.given:
        if lack:
            raise UserError(f"Give --objective=mlm, as {lack}.")
    elif objective == "mlm_nsp" and (lack or is_fast):
        console.say(f"Using --objective=mlm, as {lack or 'the recipe has it'}.")
        objective = "mlm"
    check_objective(objective, config)
    recipe = fast_defaults(config, is_fresh, objective) if is_fast else {}
    not_given = {name: value for name, value in recipe.items() if name not in settings.given}
    return not_given | {"objective": objective}


def warn_of_mismatch(settings: DataSettings, choice: ModelChoice) -> None:
    objective = settings.objective
    trained_for = choice.metadata.trained_with("objective")
    if settings.do_train:
        if choice.config.is_decoder and objective != "causal_lm":
            console.warn(
                'With "is_decoder", a masked token is guessed from the text before it alone. '
                "For a model that writes text, give --objective=causal_lm."
            )
    elif trained_for not in (None, objective) and (trained_for, objective) != ("mlm_nsp", "mlm"):
        console.warn(f"The model was trained with --objective={trained_for}, not {objective}.")


# A start from which a new model need not first discover that nearby tokens matter.
#
# That discovery takes hundreds of steps, as attention begins spread over the whole row. With rotary
# positions, the biases of a query and a key give a score that depends on their distance alone.


_OFFSETS = (-1, 1)  # of the tokens that a layer's first heads look at. The others start as usual.
_PEAK = 6.0  # the score there


def apply_neighbour_bias(model: TaskModel) -> None:
    """To each attention layer that has rotation and biases."""
    for layer in model._flatten_layers():
        if getattr(layer, "rope_theta", None) and layer.query.bias is not None:
            queries, keys = _biases(layer.heads, layer.query.bias.shape[0], layer.rope_theta)
            layer.query.bias.assign(queries.ravel())
            layer.key.bias.assign(keys.ravel())


def _biases(heads: int, width: int, theta: float) -> np.ndarray:
    """[query or key, heads, 2, pairs], for the pairs of columns that turn together."""
    pairs = width // heads // 2
    count = max(pairs // 2, 1)  # the slow half of the pairs stays free, to compare distant tokens
    size = np.zeros(pairs)
    size[:count] = (_PEAK * (2 * pairs) ** 0.5 / count) ** 0.5
    biases = np.zeros((2, heads, 2, pairs), np.float32)
    for head, offset in enumerate(_OFFSETS[:heads]):
        angles = offset * theta ** (-np.arange(pairs) / pairs)
        biases[0, head] = size * np.cos(angles), size * np.sin(angles)
        biases[1, head, 0] = size
    return biases
