"""The formats of numbers, and which of them this processor is built for."""

import functools
import pathlib

from bertlib import console
from bertlib.cli.settings import BaseSettings, setting

FLOAT32, BFLOAT16, FLOAT16, INT8 = "float32", "mixed_bfloat16", "mixed_float16", "int8"
PRECISIONS = (FLOAT32, BFLOAT16, FLOAT16, INT8)

# As Linux names them, on x86 and on Arm.
_INSTRUCTIONS = {
    BFLOAT16: {"avx512_bf16", "amx_bf16", "bf16"},
    FLOAT16: {"amx_fp16"},
    INT8: {"avx512_vnni", "avx_vnni", "asimddp"},
}


class PrecisionSettings(BaseSettings):
    precision: str = setting(
        FLOAT32, "The format of numbers. int8 needs another --engine.", choices=PRECISIONS
    )


@functools.cache
def cpu_features() -> set[str] | None:
    """None where the system does not tell."""
    listing = pathlib.Path("/proc/cpuinfo")
    return set(listing.read_text().split()) if listing.exists() else None


def has_instructions(precision: str) -> bool:
    return bool(_INSTRUCTIONS[precision] & (cpu_features() or set()))


def warn_if_slower_on_cpu(precision: str) -> None:
    """int8 gains even without instructions of its own."""
    if precision in (BFLOAT16, FLOAT16) and cpu_features() and not has_instructions(precision):
        console.warn(
            f"This processor has no instructions for --precision={precision}, which will be "
            "slower than float32. Leave the flag out."
        )
