"""Moved to bertlib/configs/model_config.py."""

from bertlib.configs.model_config import (  # noqa: F401
    DROPOUT_RATES,
    EXTRA_DEFAULTS,
    OPTIONS,
    SIZES,
    check,
    differences,
)
