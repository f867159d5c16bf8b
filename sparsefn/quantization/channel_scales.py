"""A scale for each channel of a depthwise convolution's input.

Such a layer never sums across channels, so a runtime can move each channel's factor into the weight's
own scales. That is cross-layer equalization (Nagel et al., 2019) with no change to the parameters.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.formats.format import Format, Grid

_HEADROOM = 1.25  # one channel's extremes are a far smaller sample than the tensor's
_OF_TYPICAL, _OF_WIDEST = 1 / 4, 1 / 256  # the least scale, for a channel that hardly fired


def fit(extremes: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """From `[2, channels]` extremes, the range of the widest channel and each channel's share of it."""
    low, high = extremes[0].clamp(max=0), extremes[1].clamp(min=0)
    bottom, top = format.limits
    if format.symmetric:
        below, above = top, top
    else:  # the channels share a zero point, which is that of the typical one
        typical = (low / (low - high)).nanmedian()
        below = round(float(typical) * (top - bottom))
        below = min(max(below, int(low.any())), top - bottom - int(high.any()))
        above = top - bottom - below
    steps = torch.maximum(-low / max(below, 1), high / max(above, 1))
    widest = steps.amax()
    least = max(_OF_TYPICAL * steps[steps > 0].median(), _OF_WIDEST * widest)
    factors = (_HEADROOM * steps).clamp(least, widest) / widest
    return torch.stack([-below * widest, above * widest]), factors


def scaled(grid: Grid, factors: Tensor, spatial: int) -> Grid:
    """`grid` with a scale for each channel, of an input with so many axes after its channels."""
    return {**grid, "scale": grid["scale"] * factors.view(-1, *[1] * spatial)}
