"""Tagging, answers and masks in the forms of huggingface_hub's `InferenceClient`."""

import math
from typing import Literal

from bertlib.errors import quoted
from bertlib.inference.text_input import Result
from bertlib.server.bodies import AnswerLength, Body, Count, Keys, Text, Texts, items
from bertlib.server.service import BAD_INPUT, Refusal, Service, TextTooLong, Work
from bertlib.tasks.pretraining.predicting import MaskFiller
from bertlib.tokenizer.interface import Tokenizer

_TARGET_CHARACTERS = 100  # among which a target's first token is looked for


class TaggingParameters(Keys):
    # Each of these gives whole entities. "none" asks for word pieces, which have no tags here.
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    ignore_labels: list[str] | None = None


class TokenClassification(Body):
    inputs: Text
    parameters: TaggingParameters | None = None


async def token_classification(service: Service, body: TokenClassification) -> list[Result]:
    """The entities in a text."""
    asked = body.parameters or TaggingParameters()
    (result,), _ = await service.answer(Work("tag"), items(body.inputs), body.truncate)
    return [
        {
            "entity_group": entity["label"],
            "score": entity["probability"],
            "word": entity["text"],
            "start": entity["start"],
            "end": entity["end"],
        }
        for entity in result["entities"]
        if entity["label"] not in (asked.ignore_labels or ())
    ]


class Question(Keys):
    question: Text
    context: Text


class AnsweringParameters(Keys):
    top_k: Count = 1
    max_answer_len: AnswerLength = 30
    handle_impossible_answer: bool | None = None


class QuestionAnswering(Body):
    inputs: Question
    parameters: AnsweringParameters | None = None


async def question_answering(service: Service, body: QuestionAnswering) -> Result | list[Result]:
    """The answer to a question or, with a `top_k` above 1, a list of the best."""
    service.require("answer")
    asked = body.parameters or AnsweringParameters()
    thresholds = {None: None, True: 0.0, False: math.inf}  # None leaves it to the model
    options = {
        "contexts": None,
        "max_answer_length": asked.max_answer_len,
        "null_threshold": thresholds[asked.handle_impossible_answer],
        "top_k": asked.top_k,
    }
    work = Work("answer", options, service.predictor.handler("answer"))
    pair = (body.inputs.question, body.inputs.context)
    (result,), _ = await service.answer(work, [pair], body.truncate)
    answers = result["candidates"]
    for answer in answers:
        answer["score"] = answer.pop("probability")
    return answers if asked.top_k > 1 else answers[0]


class MaskParameters(Keys):
    top_k: Count = 5
    targets: Texts | None = None


class FillMasks(Body):
    inputs: Text
    parameters: MaskParameters | None = None


async def fill_mask(service: Service, body: FillMasks) -> list[Result] | list[list[Result]]:
    """The candidates for a text's mask or, if it has several, a list of those."""
    service.require("fill_mask")
    asked = body.parameters or MaskParameters()
    text = body.inputs
    tokenizer = service.predictor.tokenizer
    mask = tokenizer.special.mask
    if mask not in text:
        raise Refusal(BAD_INPUT, f"inputs has no {mask}. Put one in, or for a vector, use /embed.")
    if len(text) * text.count(mask) * asked.top_k > service.limits.payload_limit:
        raise TextTooLong(0, "is too long to be repeated for each candidate", "Lower top_k.")
    filler = service.predictor.handler("fill_mask")
    assert isinstance(filler, MaskFiller)
    among = [_target_id(target, tokenizer) for target in asked.targets or ()]
    work = Work("fill_mask", {"top_k": asked.top_k, "among": among}, filler.with_ids)
    (result,), _ = await service.answer(work, items(text), body.truncate)
    by_mask = [_candidates(text, own, tokenizer) for own in result["masks"]]
    return by_mask if len(by_mask) > 1 else by_mask[0]


def _target_id(target: str, tokenizer: Tokenizer) -> int:
    """A target's id. As in transformers, a word of several tokens gives that of its first."""
    if target in tokenizer.vocab:
        return tokenizer.vocab[target]
    (ids,) = tokenizer.encode_batch([target[:_TARGET_CHARACTERS]])
    if not ids:
        raise Refusal(BAD_INPUT, f"targets: {quoted(target)} has no token.")
    return ids[0]


def _candidates(text: str, mask: Result, tokenizer: Tokenizer) -> list[Result]:
    """A mask's candidates, each with the text as it reads with that token in the mask's place."""
    before, after = text[: mask["start"]], text[mask["end"] :]
    candidates = []
    for own in mask["candidates"]:
        is_word_part = tokenizer.continues_word(tokenizer.inv_vocab[own["id"]])
        word = own["token"].strip().removeprefix("##")
        sequence = (before.rstrip() if is_word_part else before) + word + after
        candidates.append(
            {
                "score": own["probability"],
                "token": own["id"],
                "token_str": own["token"],
                "sequence": sequence,
            }
        )
    return candidates
