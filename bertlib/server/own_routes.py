"""The routes that answer as `Predictor` and `SearchIndex` do in Python."""

from typing import Annotated

from pydantic import Field

from bertlib.inference.text_input import Result
from bertlib.server.bodies import AnswerLength, Body, Count, Pair, Text, Texts, items
from bertlib.server.service import BAD_INPUT, SEARCH, Refusal, Service, Work


class Explain(Body):
    inputs: Text | Pair


async def explain(service: Service, body: Explain) -> Result:
    """The label of one text or pair, with the weight of each word in it."""
    (item,) = items([body.inputs])
    return await service.explain(item, body.truncate)


class Tag(Body):
    inputs: Text | Texts


async def tag(service: Service, body: Tag) -> list[Result]:
    """The entities in each text."""
    results, _ = await service.answer(Work("tag"), items(body.inputs), body.truncate)
    return results


class FillMask(Body):
    inputs: Text | Texts
    top_k: Count = 5


async def fill_mask(service: Service, body: FillMask) -> list[Result]:
    """The candidates for each mask in each text."""
    work = Work("fill_mask", {"top_k": body.top_k})
    results, _ = await service.answer(work, items(body.inputs), body.truncate)
    return results


class Answer(Body):
    questions: Text | Texts
    contexts: Text | Texts
    max_answer_length: AnswerLength = 30
    null_score_diff_threshold: float | None = None


async def answer(service: Service, body: Answer) -> list[Result]:
    """The answer to each question, in its own context or in one for all."""
    questions = [body.questions] if isinstance(body.questions, str) else body.questions
    contexts = [body.contexts] * len(questions) if isinstance(body.contexts, str) else body.contexts
    if len(contexts) != len(questions):
        raise Refusal(BAD_INPUT, "Give a context for each question, or one string for all.")
    options = body.model_dump(include={"max_answer_length", "null_score_diff_threshold"})
    pairs = list(zip(questions, contexts, strict=True))
    results, _ = await service.answer(Work("answer", options), pairs, body.truncate)
    return results


class Choose(Body):
    question: Text
    choices: Annotated[list[Text], Field(min_length=2, fail_fast=True)]


async def choose(service: Service, body: Choose) -> Result:
    """The best of a question's choices, and the probability of each."""
    item = (body.question, *body.choices)
    (result,), _ = await service.answer(Work("choose"), [item], body.truncate)
    return result


class Generate(Body):
    inputs: Text | Texts
    max_new_tokens: Count = 30
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    random_seed: int = 0


async def generate(service: Service, body: Generate) -> list[Result]:
    """How a causal model continues each text."""
    options = body.model_dump(include={"max_new_tokens", "temperature", "random_seed"})
    results, _ = await service.answer(Work("generate", options), items(body.inputs), body.truncate)
    return results


class Search(Body):
    queries: Text | Texts
    top_k: Count = 10


async def search(service: Service, body: Search) -> list[list[Result]]:
    """The best documents for each query."""
    work = Work(SEARCH, {"top_k": body.top_k})
    results, _ = await service.answer(work, items(body.queries), body.truncate)
    return [result["results"] for result in results]
