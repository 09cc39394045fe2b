"""This now lives in dev_report.py."""

from bertlib.report.dev_report import write_tagger as write

__all__ = ["write"]
