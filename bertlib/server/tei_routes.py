"""The routes of text-embeddings-inference, with its bodies and answers."""

import asyncio
import itertools
import re
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL
from bertlib.inference.text_input import Result
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.server.bodies import Body, Keys, Pair, Positive, Text, Texts, items
from bertlib.server.service import (
    BAD_INPUT,
    CHARACTERS_AS_A_TOKEN,
    LACKS_TASK,
    TOO_MUCH,
    Refusal,
    Service,
    TextTooLong,
    Work,
)
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.pipeline import PipelineTokenizer

Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]

_FUNCTIONS = {"softmax": CLASSIFICATION, "sigmoid": MULTI_LABEL}
_MOST_TOKENS = 256 * 512  # in a request to /tokenize or /decode
_JOINTS = re.compile(r" ##| (?=[.,!?])")  # what the tokenizers library drops between word pieces


class Embed(Body):
    inputs: Text | Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Positive | None = None


async def embed(service: Service, body: Embed) -> list[list[float]]:
    """A vector for each text."""
    work = embedding(body.normalize, body.prompt_name, body.dimensions)
    results, _ = await service.answer(work, items(body.inputs), body.truncate)
    return [result["embedding"] for result in results]


def embedding(
    normalize: bool = True, prompt_name: str | None = None, dimensions: int | None = None
) -> Work:
    """The work of all routes that need vectors, so that their requests can share a batch."""
    options = {"normalize": normalize, "prompt_name": prompt_name, "dimensions": dimensions}
    return Work("embed", options)


class PredictParameters(BaseModel):
    """As huggingface_hub sends them."""

    top_k: Positive | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Predict(Body):
    inputs: Text | Pair | Annotated[list[Pair], Field(min_length=1, fail_fast=True)]
    raw_scores: bool = False
    parameters: PredictParameters | None = None


async def predict(service: Service, body: Predict) -> list[Result] | list[list[Result]]:
    """The labels of a text or a pair, best first; for a batch, a list of those."""
    is_batch = isinstance(body.inputs[0], list)
    inputs: Sequence = body.inputs if is_batch else [body.inputs]
    work = Work("classify", {"logits": True})
    results, _ = await service.answer(work, items(inputs), body.truncate)
    asked = body.parameters or PredictParameters()
    function = "none" if body.raw_scores else asked.function_to_apply
    rankings = [_ranked_labels(result, function)[: asked.top_k] for result in results]
    # huggingface_hub sends parameters, and takes the first of a list of answers.
    return rankings if is_batch or body.parameters else rankings[0]


def _ranked_labels(result: Result, function: str | None) -> list[Result]:
    scores = result.get("probabilities") or {"score": result["score"]}
    values = result["logits"] if function else scores.values()
    if function in _FUNCTIONS:
        values = metrics.scores_of(_FUNCTIONS[function], np.array([values]))[0].tolist()
    entries = ({"label": label, "score": own} for label, own in zip(scores, values, strict=True))
    return sorted(entries, key=lambda entry: -entry["score"])


class Rerank(Body):
    query: Text
    texts: Texts
    return_text: bool = False
    raw_scores: bool = False


async def rerank(service: Service, body: Rerank) -> list[Result]:
    """How well each text suits the query, best first."""
    entries, _ = await ranked_texts(service, body.query, body.texts, body.truncate, body.raw_scores)
    if body.return_text:
        for entry in entries:
            entry["text"] = body.texts[entry["index"]]
    return entries


async def ranked_texts(
    service: Service, query: str, texts: Sequence[str], truncate: bool | None, raw_scores: bool
) -> tuple[list[Result], list[int]]:
    """Each text's `index` and `score`, best first, and the indexes of those that were cut."""
    if service.reranker is None:
        raise Refusal(LACKS_TASK, service.why_no_reranker)
    pairs = [(query, text) for text in texts]
    results, _ = await service.answer(Work("classify", {"logits": True}), pairs, truncate)
    odds = service.reranker.log_odds(np.array([result["logits"] for result in results]))
    scores = (odds if raw_scores else metrics.scores_of(MULTI_LABEL, odds)).tolist()
    order = np.argsort(-odds, kind="stable").tolist()
    cut = [at for at, result in enumerate(results) if result["truncated"]]
    return [{"index": at, "score": scores[at]} for at in order], cut


class Sentences(Keys):
    source_sentence: Text
    sentences: Texts


class SimilarityParameters(Body):
    prompt_name: str | None = None


class Similarity(Body):
    inputs: Sentences
    parameters: SimilarityParameters | None = None


async def similarity(service: Service, body: Similarity) -> list[float]:
    """The cosine of each sentence with the source sentence."""
    asked = body.parameters or SimilarityParameters()
    truncate = body.truncate if asked.truncate is None else asked.truncate
    texts = items([body.inputs.source_sentence, *body.inputs.sentences])
    try:
        results, _ = await service.answer(embedding(prompt_name=asked.prompt_name), texts, truncate)
    except TextTooLong as refusal:  # which has counted the source among the sentences
        name = f"Text {refusal.number - 1}" if refusal.number else "The source sentence"
        raise Refusal(TOO_MUCH, f"{name} {refusal.complaint}") from None
    vectors = np.array([result["embedding"] for result in results])
    return (vectors[1:] @ vectors[0]).clip(-1, 1).tolist()


class Tokenize(Keys):
    inputs: Text | Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


async def tokenize(service: Service, body: Tokenize) -> list[list[Result]]:
    """The tokens of each text, after the model's prompt. Offsets count the bytes of UTF-8."""
    given = items(body.inputs)
    service.require_few_characters(given)
    tokenizer = service.predictor.tokenizer
    settings = _sentence_settings(service)
    prompt = settings.prompt
    if body.prompt_name is not None:
        try:
            prompt = settings.named_prompt(body.prompt_name)
        except UserError as error:
            raise Refusal(BAD_INPUT, str(error)) from None
    texts = [prompt + text for (text,) in given]
    count = 0
    for text in texts:
        (ids,) = await asyncio.to_thread(tokenizer.encode_batch, [text])
        count += len(ids)
        _require_few_tokens(count)
    options = {
        "tokenizer": tokenizer,
        "lower_case": settings.lower_case,
        "add_special_tokens": body.add_special_tokens,
    }
    costs = [1 + len(text) // CHARACTERS_AS_A_TOKEN for text in texts]
    return await service.run(Work("tokenize", options, _tokenized), texts, costs)


def _sentence_settings(service: Service) -> SentenceSettings:
    """The prompts and casing to tokenize with: a cross-encoder's if any, or the embedder's."""
    if "classify" in service.max_tokens:
        own = service.predictor.handler("classify").settings
        if own.prompts or own.lower_case:
            return own
    if "embed" in service.max_tokens:
        return service.predictor.handler("embed").settings
    return SentenceSettings()


def _require_few_tokens(count: int) -> None:
    if count > _MOST_TOKENS:
        raise Refusal(TOO_MUCH, f"There are more than {_MOST_TOKENS:,} tokens. Send fewer texts.")


def _tokenized(
    texts: Sequence[str], tokenizer: Tokenizer, lower_case: bool, add_special_tokens: bool
) -> list[list[Result]]:
    rows = [_located_tokens(text, tokenizer, lower_case) for text in texts]
    if not add_special_tokens:
        return rows
    first, last = _special_token("cls", tokenizer), _special_token("sep", tokenizer)
    return [[first, *row, last] for row in rows]


def _special_token(role: str, tokenizer: Tokenizer) -> Result:
    index = tokenizer.special_id(role)
    text = tokenizer.inv_vocab[index]
    return {"id": index, "text": text, "special": True, "start": None, "stop": None}


def _located_tokens(text: str, tokenizer: Tokenizer, lower_case: bool) -> list[Result]:
    tokens, starts, ends = tokenizer.tokenize_with_offsets(text.lower() if lower_case else text)
    # For each character that was read, its place in the text: "İ" is two in lower case.
    origins = [at for at, char in enumerate(text) for _ in (char.lower() if lower_case else char)]
    origins.append(len(text))
    bytes_before = [0, *itertools.accumulate(len(char.encode()) for char in text)]
    located = []
    for token, first, after in zip(tokens, starts, ends, strict=True):
        start = origins[first]
        end = origins[after - 1] + 1 if after > first else start
        entry = {"id": tokenizer.vocab[token], "text": text[start:end], "special": False}
        located.append(entry | {"start": bytes_before[start], "stop": bytes_before[end]})
    return located


class Decode(Keys):
    ids: Ids | Annotated[list[Ids], Field(min_length=1, fail_fast=True)]
    skip_special_tokens: bool = True


async def decode(service: Service, body: Decode) -> list[str]:
    """The text of each list of ids."""
    rows: Sequence = body.ids if isinstance(body.ids[0], list) else [body.ids]
    _require_few_tokens(sum(map(len, rows)))
    tokenizer = service.predictor.tokenizer
    most = service.limits.max_text_characters
    for number, ids in enumerate(rows):
        if len(ids) > most:
            raise TextTooLong(number, f"has more than {most:,} ids")
        if unknown := [index for index in ids if index not in tokenizer.inv_vocab]:
            raise Refusal(BAD_INPUT, f"ids: the model's vocabulary has no id {unknown[0]}.")
    options = {"tokenizer": tokenizer, "skip_special_tokens": body.skip_special_tokens}
    costs = [1 + len(ids) // CHARACTERS_AS_A_TOKEN for ids in rows]
    return await service.run(Work("decode", options, _decoded), rows, costs)


def _decoded(
    rows: Sequence[list[int]], tokenizer: Tokenizer, skip_special_tokens: bool
) -> list[str]:
    skipped = tokenizer.reserved_tokens() if skip_special_tokens else set()
    texts = []
    for row in rows:
        ids = [index for index in row if tokenizer.inv_vocab[index] not in skipped]
        if isinstance(tokenizer, PipelineTokenizer):
            texts.append(tokenizer.decode(ids))
        else:  # whose own `decode` restores more spaces than these clients expect
            texts.append(_JOINTS.sub("", " ".join(tokenizer.convert_ids_to_tokens(ids))))
    return texts
