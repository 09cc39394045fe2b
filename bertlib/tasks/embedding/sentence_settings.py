"""The old place of bertlib/models/sentence_settings.py, until nothing imports it."""

from bertlib.models.sentence_settings import (
    MODULES_NAME,
    POOLINGS,
    SentenceSettings,
    copy,
    read,
    write,
)

__all__ = ["MODULES_NAME", "POOLINGS", "SentenceSettings", "copy", "read", "write"]
