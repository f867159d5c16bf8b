"""A grid for each block of one weight."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.chunking import chunk_slices
from sparsefn.base.layout import WITHIN_BLOCK, Layout
from sparsefn.base.sharding import is_sharded
from sparsefn.formats.format import Format, Grid
from sparsefn.quantization import sharded
from sparsefn.quantization.scales import Sample, Scales, Span, least_error_span


def fit_grid(
    weight: Tensor,
    format: Format,
    layout: Layout,
    scales: Scales | None,
    importance: Tensor | None = None,
    *,
    lasting: bool = True,
) -> Grid:
    """It broadcasts against the weight's tiles.

    Args:
        importance: of each weight, in a search.
        lasting: the grid will outlive these values, so a block of zeros needs room to grow.
    """
    default = least_error_span if format.levels == "ternary" else None
    span = (scales.span if scales else default) if format.grid_keys else None

    def extremes(values: Tensor, layout: Layout) -> Span:
        tiles = layout.tile(values, format.block)
        low, high = tiles.amin(WITHIN_BLOCK, True), tiles.amax(WITHIN_BLOCK, True)
        if span is None:
            return low, high
        return _searched(
            span, Sample(tiles, WITHIN_BLOCK, low, high), values, format, layout, importance
        )

    def cover(low: Tensor, high: Tensor) -> Grid:
        if lasting:
            largest = high.amax().maximum(-low.amin())
            usual = largest.where(largest > 0, layout.features(weight.shape)[1] ** -0.5)
            blank = (low == 0) & (high == 0)
            low, high = torch.where(blank, -usual, low), torch.where(blank, usual, high)
        return format.cover(low, high)

    if not is_sharded(weight):
        return cover(*extremes(weight.detach(), layout))
    needs = {"searches": span is not None, "couples": lasting or format.scale == "e4m3"}
    return sharded.fitted(weight.detach(), format, layout, extremes, cover, **needs)


def _searched(
    span: Callable[[Sample, Format], Span],
    whole: Sample,
    weight: Tensor,
    format: Format,
    layout: Layout,
    importance: Tensor | None,
) -> Span:
    tiles, _, low, high, _ = whole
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
        for at in ([(slice(None),)] if torch.compiler.is_compiling() else chunk_slices(tiles, 1))
    ]
    lows, highs = zip(*found, strict=True)
    return torch.cat(lows, 1), torch.cat(highs, 1)
