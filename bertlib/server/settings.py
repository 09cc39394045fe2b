"""The server's limits."""

from bertlib.settings import BaseSettings, setting


class Limits(BaseSettings):
    max_concurrent_requests: int = setting(256, "Requests that wait or run. More get a 429.")
    max_batch_tokens: int = setting(2048, "Tokens that are computed together.")
    max_client_batch_size: int = setting(256, "Texts in a request.")
    max_text_characters: int = setting(50_000, "Characters in a text.")
    max_text_tokens: int = setting(8192, "Tokens in a text that is read in windows.")
    payload_limit: int = setting(2_000_000, "Bytes in a request's body.")
    auto_truncate: bool = setting(
        False, "Cut a text that is too long, unless its request forbids it."
    )
