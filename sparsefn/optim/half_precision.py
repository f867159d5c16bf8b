"""Two ways for half-precision weights to take steps that rounding to nearest would lose.

Neither casts down and back, which compilers drop.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.formats.float_bits import floor_power_of_two


def is_half(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.float16, torch.bfloat16)


def exact_weight(weight: Tensor, master: Tensor) -> Tensor:
    """The float32 copy where it still rounds to the weight, and elsewhere the weight.

    So pruning or editing a weight needs no word to the optimizer.
    """
    wide = upcast(weight)
    return torch.where((master - wide).abs() <= _spacing(wide, weight.dtype), master, wide)


def rounded_at_random(values: Tensor, dtype: torch.dtype, chance: Tensor) -> Tensor:
    """Each value's neighbour in `dtype` above or below, so that on average nothing is lost."""
    exact = values.detach()
    spacing = _spacing(exact, dtype)
    steps = exact / spacing
    below = steps.floor()
    return (below + (chance < steps - below)) * spacing + (values - exact)


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbours of `dtype` at each of the float32 `values`."""
    kind = torch.finfo(dtype)
    return floor_power_of_two(values.detach()).clamp(min=kind.smallest_normal) * kind.eps
