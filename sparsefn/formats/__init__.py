"""Number formats."""

from sparsefn.formats.format import (
    Format,
    bfloat16,
    float16,
    fp8,
    integer,
    mxfp4,
    nf4,
    nvfp4,
    ternary,
)

__all__ = ["Format", "bfloat16", "float16", "fp8", "integer", "mxfp4", "nf4", "nvfp4", "ternary"]
