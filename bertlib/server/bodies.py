"""A request's body, read and checked, and the body of an error."""

import difflib
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from starlette.responses import JSONResponse

from bertlib.errors import quoted
from bertlib.server.service import BAD_INPUT, LACKS_TASK, OVERLOADED, TOO_MUCH, Item, Refusal

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1, fail_fast=True)]
Pair = Annotated[list[Text], Field(min_length=1, max_length=2, fail_fast=True)]  # or one text
Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=1, le=100)]
AnswerLength = Annotated[int, Field(ge=1, le=512)]

Json = dict[str, Any]
Checked = TypeVar("Checked", bound=BaseModel)

_JSON_TYPE = re.compile(r"application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_NO_OBJECT = "The body must be a JSON object, sent with 'Content-Type: application/json'."
_MOST_UNKNOWN_KEYS = 20  # that are compared with the known ones

_ERROR_TYPES = {
    401: "Unauthorized",
    403: "Forbidden",
    LACKS_TASK: "Backend",
    OVERLOADED: "Overloaded",
    500: "Backend",
}
_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    OVERLOADED: "rate_limit_error",
    500: "server_error",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, OVERLOADED: {"Retry-After": "1"}}


class Keys(BaseModel):
    # Unknown keys are ignored, since clients send more than is needed.
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_keys(cls, body: object) -> object:
        if isinstance(body, dict):
            known = cls.model_fields
            unknown = [key for key in body if key not in known]
            for key in unknown[:_MOST_UNKNOWN_KEYS]:
                absent = [name for name in known if name not in body]
                if close := difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.85):
                    raise Refusal(BAD_INPUT, f"Unknown key {quoted(key)}. Did you mean {close[0]}?")
        return body


class Body(Keys):
    # What every route takes that gives texts to the model.
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] = "right"


class Error(BaseModel):
    error: str
    error_type: str


def items(inputs: str | Sequence[str | Sequence[str]]) -> list[Item]:
    """A text, or a list of texts or of pairs, as the service takes it."""
    if isinstance(inputs, str):
        return [(inputs,)]
    return [(each,) if isinstance(each, str) else tuple(each) for each in inputs]


def read(content: bytes, content_type: str) -> Json:
    """The JSON object in a body. Its type must say so, which a foreign page's form cannot do."""
    try:
        body = json.loads(content) if _JSON_TYPE.match(content_type) else None
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise Refusal(BAD_INPUT, _NO_OBJECT)
    return body


def require_few_texts(body: Json, most: int) -> None:
    """Refuses a body with too long a list, before checking each text could hold up the server."""
    groups = [body, *(value for value in body.values() if isinstance(value, dict))]
    for group in groups:
        for key, values in group.items():
            if not isinstance(values, list) or len(values) <= most:
                continue
            is_one_text = key == "ids" and isinstance(values[0], int)
            if not is_one_text:
                raise Refusal(TOO_MUCH, f"There are {len(values):,} texts. Send at most {most:,}.")


def checked(body: Json, body_class: type[Checked]) -> Checked:
    """The body as an object of that class, or a Refusal that names its fault."""
    try:
        return body_class.model_validate(body)
    except ValidationError as error:
        raise Refusal(BAD_INPUT, _message(error.errors())) from None


def _message(faults: list[ErrorDetails]) -> str:
    """Names the key at fault. Where it may have several types, the closest one's fault is told."""
    fault = max(faults, key=_closeness)
    if not fault["loc"]:
        return f"The body: {fault['msg']}."
    key, *inner = fault["loc"]
    if any(own["type"] == "too_long" for own in faults):
        return "inputs: a pair has at most two texts. Write a batch as [[a], [b], [c]]."
    if key == "input" and isinstance(fault["input"], int | list) and fault["input"]:
        return "input: send texts, not ids. In LangChain, set check_embedding_ctx_length=False."
    place = str(key)
    for part in inner:
        if isinstance(part, int):
            place += f"[{part}]"
        elif part.isidentifier():  # and not the name of a form, such as "constrained-str"
            place += f".{part}"
    return f"{place}: {fault['msg']}."


def _closeness(fault: ErrorDetails) -> tuple[list[int], bool]:
    positions = [at for at in fault["loc"] if isinstance(at, int)]
    has_right_type = not fault["type"].endswith("_type")
    return positions, has_right_type


def error_response(refusal: Refusal, path: str) -> JSONResponse:
    """A refusal in the form of text-embeddings-inference or, under /v1, of OpenAI."""
    status, message = refusal.status, refusal.message
    body: Json = {"error": message, "error_type": _ERROR_TYPES.get(status, "Validation")}
    if path.startswith("/v1/"):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error")
        body = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    if path in ("/v1/rerank", "/v2/rerank"):
        body["message"] = message  # where Cohere's clients look
    return JSONResponse(body, status, _ERROR_HEADERS.get(status))
