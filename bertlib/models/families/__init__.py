"""Moved to bertlib/configs/families.py."""

from bertlib.configs.families import FAMILIES, marked, of, unmarked  # noqa: F401
from bertlib.configs.family import Family  # noqa: F401
from bertlib.models.families import bert  # noqa: F401
