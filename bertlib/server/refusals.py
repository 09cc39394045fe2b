"""Errors, in the form of text-embeddings-inference or, under /v1, of OpenAI."""

from fastapi.responses import JSONResponse

TOO_MUCH, BAD_INPUT, LACKS_TASK, OVERLOADED = 413, 422, 424, 429

_TYPES = {401: "Unauthorized", LACKS_TASK: "Backend", OVERLOADED: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {401: "authentication_error", OVERLOADED: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, OVERLOADED: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message.encode(errors="replace").decode()

    def response(self, path: str) -> JSONResponse:
        body: dict = {"error": self.message, "error_type": _TYPES.get(self.status, "Validation")}
        if path.startswith("/v1/"):
            kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
            body = {"error": {"message": self.message, "type": kind, "param": None, "code": None}}
        return JSONResponse(body, self.status, _HEADERS.get(self.status))
