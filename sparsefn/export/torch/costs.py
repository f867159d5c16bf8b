"""Whether a layer runs faster in int8 than in float, from a count of its work.

A count gives the same kernels each time on one kind of CPU, which a timing would not. The figures are
nanoseconds on one core with AVX2. Only their ratios matter.
"""

from __future__ import annotations

import torch

from sparsefn.export.torch.saturation import Remainder, saturates

SLOWER = "int8 is slower at this size"

_PRODUCT = 0.022  # one multiplication and addition of floats
_ROUNDING, _TRANSPOSING, _GATHERING, _SPARSE_PRODUCT = 0.2, 0.75, 1.5, 0.06  # for each value
_DYNAMIC = 0.3  # for each value, to find its grid or to apply it
_CALL, _REMAINDER_CALLS, _DYNAMIC_CALLS = (
    60_000,
    120_000,
    40_000,
)  # beyond those of the float kernel


def int8_is_faster(
    rows: int,
    products: int,
    inputs: int,
    outputs: int,
    remainder: Remainder | None,
    is_dynamic: bool = False,
) -> bool:
    """`rows` counts tokens or output pixels. The other counts are for one row."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    saved = products * _PRODUCT / (2 if is_wide else 1) * (0.52 if saturates() else 0.72)
    saved -= inputs * _ROUNDING
    if is_dynamic:
        saved -= (inputs + outputs) * _DYNAMIC + _DYNAMIC_CALLS / rows
    if remainder is None:
        return rows * saved > _CALL
    saved -= (inputs + outputs) * _TRANSPOSING + len(remainder.values) * _SPARSE_PRODUCT
    saved -= len(remainder.taps[0]) * _GATHERING if remainder.taps else 0
    return rows * saved > _CALL + _REMAINDER_CALLS
