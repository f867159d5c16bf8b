"""Master weights and stochastic rounding, which keep small updates to half-precision weights.

Neither casts to half precision and back, because compilers remove such a pair of casts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.formats.float_bits import floor_power_of_two


def is_half(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.float16, torch.bfloat16)


def master_weight(weight: Tensor, master: Tensor) -> Tensor:
    """The float32 weight to update: `master`, except where `weight` has moved away from it.

    They differ by more than one rounding step only where another link has pruned or edited the
    weight. Taking `weight` there means that such links need not know of the master copy.
    """
    wide = upcast(weight)
    return torch.where((master - wide).abs() <= _spacing(wide, weight.dtype), master, wide)


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Rounds `values` up or down to a value of `dtype` at random, so that the mean is unchanged.

    `noise` is uniform between 0 and 1. Gradients pass straight through.
    """
    exact = values.detach()
    spacing = _spacing(exact, dtype)
    steps = exact / spacing
    below = steps.floor()
    return (below + (noise < steps - below)) * spacing + (values - exact)


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between adjacent values of `dtype` (one ULP) at each of the float32 `values`."""
    kind = torch.finfo(dtype)
    return floor_power_of_two(values.detach()).clamp(min=kind.smallest_normal) * kind.eps
