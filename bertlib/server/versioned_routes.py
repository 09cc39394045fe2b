"""The routes under /v1 and /v2: OpenAI's vectors and Cohere's reranking."""

import asyncio
import base64
import math
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from bertlib.errors import listed
from bertlib.server import tei_routes
from bertlib.server.bodies import Body, Json, Positive, Text, Texts, items
from bertlib.server.service import BAD_INPUT, Refusal, Service
from bertlib.tokenizer.interface import Tokenizer


class Embeddings(Body):
    input: Text | Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None


async def embeddings(service: Service, body: Embeddings) -> Json:
    """Vectors of length 1, as OpenAI gives them."""
    work = tei_routes.embedding(dimensions=body.dimensions)
    results, tokens = await service.answer(work, items(body.input), body.truncate)
    vectors = [result["embedding"] for result in results]
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(np.array(own, "<f4").tobytes()).decode() for own in vectors]
    data = [{"object": "embedding", "index": n, "embedding": own} for n, own in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": service.predictor.name, "usage": usage}


class RerankDocuments(Body):
    query: Text
    documents: Annotated[list[Text | dict[str, Any]], Field(min_length=1, fail_fast=True)]
    model: str | None = None
    top_n: Positive | None = None
    rank_fields: Texts | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None


async def rerank(service: Service, body: RerankDocuments) -> Json:
    """The most relevant documents, as Cohere gives them. As there, a long one is cut."""
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_text_of(document, number, fields) for number, document in enumerate(body.documents)]
    length = service.max_tokens.get("classify") or math.inf
    if body.max_tokens_per_doc and body.max_tokens_per_doc < length:
        service.require_few_characters(items(texts))
        tokenizer = service.predictor.tokenizer
        for number, text in enumerate(texts):
            texts[number] = await asyncio.to_thread(_cut, text, body.max_tokens_per_doc, tokenizer)
    may_cut = body.truncate is not False
    entries, cut = await tei_routes.ranked_texts(service, body.query, texts, may_cut, False)
    results = []
    for entry in entries[: body.top_n]:
        result = {"index": entry["index"], "relevance_score": entry["score"]}
        if body.return_documents:
            document = body.documents[entry["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result)
    warnings = [f"Document {number} was cut to the length that the model reads." for number in cut]
    return {"id": str(uuid.uuid4()), "results": results, "meta": {"warnings": warnings}}


def _text_of(document: str | Json, number: int, fields: Sequence[str]) -> str:
    if isinstance(document, str):
        return document
    values = [document[field] for field in fields if document.get(field) not in (None, "")]
    if not values or not all(isinstance(value, str) for value in values):
        raise Refusal(
            BAD_INPUT,
            f"documents[{number}] must have text under {listed(fields)}. "
            "Name the keys that hold its text in rank_fields.",
        )
    return "\n".join(values)


def _cut(text: str, most_tokens: int, tokenizer: Tokenizer) -> str:
    _, _, ends = tokenizer.tokenize_with_offsets(text)
    return text[: ends[most_tokens - 1]] if len(ends) > most_tokens else text
