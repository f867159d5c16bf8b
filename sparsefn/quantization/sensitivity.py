"""What rounding one activation does to the model's output, to first order.

The gradients `g` are those of a random projection of the output. So `(sum(g * error))^2` is on average
the squared change of the output, and `g^2` says how much each value matters: its Fisher information.

An observation is one tensor that adds: that squared change under each of some roundings, and then for
each half octave of values their count and their sum of `g^2`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.formats.activation import Activation
from sparsefn.formats.float_bits import upper_bits

_BINS, _SHIFT = 2**10, 6  # of a float's upper 16 bits: the sign, the exponent and one more
_PRIOR = 32  # a bin needs so many values for its own gradients to count for half
_LEAST_IMPORTANCE = 1e-2  # of the mean. A value that no gradient reached may still matter


def squared_change(rounding: Activation, values: Tensor, gradient: Tensor) -> float:
    """What `rounding` the `values` of one call does to the output."""
    values = upcast(values)
    effects = rounding(values).sub_(values).mul_(gradient)
    # Samples are independent, so squaring each one's sum gives the same mean with less chance.
    change = effects.nansum(tuple(range(1, effects.ndim)) or 0).square().sum()
    return float(change.nan_to_num(0.0, 0.0, 0.0))


def observed(roundings: Sequence[Activation], values: Tensor, gradient: Tensor) -> Tensor:
    """The observation of one call. Values are binned only if the first rounding has a single scale."""
    values, gradient = upcast(values), upcast(gradient).nan_to_num(0.0, 0.0, 0.0)
    found = torch.zeros(len(roundings) + 2 * _BINS, dtype=torch.float64, device="cpu")
    for at, rounding in enumerate(roundings):
        found[at] = squared_change(rounding, values, gradient)
    if roundings[0].grid["scale"].numel() == 1:
        order = values.dim_order()
        index = upper_bits(values.permute(order).flatten()) >> _SHIFT
        energies = gradient.permute(order).flatten().square()
        found[-2 * _BINS :] = torch.cat([index.bincount(x, _BINS).cpu() for x in (None, energies)])
    return found


def squared_changes(observation: Tensor) -> list[float]:
    return observation[: -2 * _BINS].tolist()


def importance(observation: Tensor, values: Tensor) -> Tensor:
    """How much an error in each of `values` matters, relative to the mean."""
    counts, energies = observation[-2 * _BINS :].chunk(2)
    found = torch.ones(_BINS, dtype=torch.float32, device="cpu")
    if 0 < (mean := float(energies.sum() / counts.sum())) < float("inf"):
        for side in torch.arange(_BINS, device="cpu").chunk(2):
            # Going out from zero, a bin with few values or none takes after the one before it.
            previous, relative = 1.0, []
            for count, energy in zip(counts[side].tolist(), energies[side].tolist(), strict=True):
                previous = (energy / mean + _PRIOR * previous) / (count + _PRIOR)
                relative.append(max(previous, _LEAST_IMPORTANCE))
            found[side] = torch.tensor(relative, dtype=torch.float32, device="cpu")
    return found.to(values.device)[upper_bits(values) >> _SHIFT]
