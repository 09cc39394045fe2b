"""Which objective a run has, and which defaults follow from it and from the recipe."""

import dataclasses
from typing import Any

from bertlib import console
from bertlib.errors import UserError
from bertlib.nn.head import NEXT_SENTENCE
from bertlib.storage.model_choice import ModelChoice
from bertlib.tasks.pretraining import recipes
from bertlib.tasks.pretraining.data import OBJECTIVES


def has_next_sentence(config: Any) -> bool:
    return NEXT_SENTENCE.rstrip("/") in config.family.heads["pretraining"].names


def check(objective: str, config: Any, known: list = OBJECTIVES) -> None:
    if objective not in known:
        raise UserError(f"The objective {objective!r} is not one of {', '.join(known)}.")
    if objective == "causal_lm" and not config.is_decoder:
        raise UserError(
            "The objective causal_lm needs causal attention: without it, the model would see the "
            'tokens that it is to guess. Give a --bert_config_file with "is_decoder": true.'
        )


def settled(settings: Any, choice: ModelChoice, is_fresh: bool) -> Any:
    """Settles the objective, and the flags that were not given."""
    objective, is_fast = settings.objective, settings.recipe == "fast"
    lack = "raw text has no sentence pairs" if settings.reads_text else ""
    lack = lack if has_next_sentence(choice.config) else "only BERT has a next sentence head"
    if objective == "mlm_nsp" and "objective" in settings.given:
        if lack:
            raise UserError(f"Give --objective=mlm, as {lack}.")
    elif objective == "mlm_nsp" and (lack or is_fast):
        console.say(f"Using --objective=mlm, as {lack or 'the recipe has it'}.")
        objective = "mlm"
    check(objective, choice.config)
    defaults = recipes.fast_defaults(choice.config, is_fresh, objective) if is_fast else {}
    changes = {name: value for name, value in defaults.items() if name not in settings.given}
    return dataclasses.replace(settings, objective=objective, **changes)


def warn_of_mismatch(settings: Any, choice: ModelChoice) -> None:
    objective, trained_for = settings.objective, choice.metadata.trained_with("objective")
    if settings.do_train:
        if choice.config.is_decoder and objective != "causal_lm":
            console.warn(
                'With "is_decoder", a masked token is guessed from the text before it alone. '
                "For a model that writes text, give --objective=causal_lm."
            )
    elif trained_for not in (None, objective) and (trained_for, objective) != ("mlm_nsp", "mlm"):
        console.warn(f"The model was trained with --objective={trained_for}, not {objective}.")
