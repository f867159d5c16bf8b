"""A grid for each block of one weight."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core.formats import Format, Grid
from sparsefn.core.layout import WITHIN_BLOCK, Layout
from sparsefn.core.pieces import spans
from sparsefn.quantization.scales import Sample, Scales, least_error_span


def fit(
    weight: Tensor,
    format: Format,
    layout: Layout,
    scales: Scales | None,
    importance: Tensor | None = None,
) -> Grid:
    """It broadcasts against the weight's tiles. `importance` weighs each weight in a search."""
    tiles = layout.tile(weight.detach(), format.block)
    low, high = tiles.amin(WITHIN_BLOCK, True), tiles.amax(WITHIN_BLOCK, True)
    default = least_error_span if format.levels == "ternary" else None
    span = scales.span if scales else default
    if span is None or not format.grid_keys:
        return format.cover(low, high)
    if importance is None and tiles.numel() > weight.numel():
        importance = torch.ones_like(weight)  # the padding of a short block counts for nothing
    counts = None if importance is None else layout.tile(importance, format.block)
    found = [
        span(
            Sample(
                tiles[at], WITHIN_BLOCK, low[at], high[at], counts if counts is None else counts[at]
            ),
            format,
        )
        for at in ([(slice(None),)] if torch.compiler.is_compiling() else spans(tiles, 1))
    ]
    return format.cover(*(torch.cat(ends, 1) for ends in zip(*found, strict=True)))
