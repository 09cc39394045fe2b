"""Moved to modeling_seq2seq.py."""

from modeling_seq2seq import Cache, DecoderSteps  # noqa: F401
