"""Fitting a scale and a zero point to each block of one weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.chunking import CHUNK, chunk_slices
from sparsefn.base.dtypes import upcast
from sparsefn.base.fused import fused_groups
from sparsefn.base.layout import WITHIN_BLOCK, Layout
from sparsefn.base.sharding import gather_full, is_sharded
from sparsefn.base.trees import Leaves
from sparsefn.formats.floating import NVFP4
from sparsefn.formats.format import Format, Grid, Span, block_span, checked_span
from sparsefn.formats.search import ratio
from sparsefn.quantization import sharded
from sparsefn.quantization.scales import Sample, Scales, least_error_span

_AT_ONCE, _AT_ONCE_ON_A_GPU = CHUNK // 8, CHUNK * 16  # a search holds many tries for each value
_VECTORS = 64  # floats in the four vectors that a CPU sums at once
_LEAST_TYPICAL = 2.0**-9  # the least block scale of NVFP4, and so twice its finest step


def fit_grid(
    weight: Tensor,
    format: Format,
    layout: Layout,
    scales: Scales | None,
    importance: Tensor | None = None,
    *,
    lasting: bool = True,
    tensor_scale: Tensor | None = None,
) -> Grid:
    """Computes the grid of each block of `weight`. It broadcasts against the weight's tiles.

    Args:
        scales: how to choose each block's range. None is the format's own default.
        importance: how much each weight's error counts, in a search.
        lasting: the grid will outlive these values, so a block of zeros needs room to grow.
        tensor_scale: from `shared_tensor_scales`, if the weight may not choose its own.
    """
    if format.overrides("fit_blocks"):
        if misfit := format.describe_misfit(weight.shape, layout):
            raise ValueError(f"a weight of shape {tuple(weight.shape)} {misfit}.")
        usual = layout.features(weight.shape)[1] ** -0.5 if lasting and format.has_zero else None
        fit = functools.partial(_fit_by_format, format, scales, importance, usual)
        if is_sharded(weight):
            return sharded.fit_whole_blocks(weight.detach(), format, layout, fit)
        return fit(weight.detach(), layout)
    default = least_error_span if format.needs_search else None
    span = (scales.span if scales else default) if format.grid_keys else None
    searched = format
    if span is least_error_span and isinstance(format, NVFP4):  # among the scales that it can store
        if tensor_scale is None:
            largest = upcast(gather_full(weight.detach().abs().amax()))
            tensor_scale = format.tensor_scale(max(format.search_ratios) * largest)
        searched = format.under(tensor_scale)

    def block_ranges(values: Tensor, layout: Layout) -> Span:
        tiles = layout.tile(values, format.block)
        low, high = block_span(format, tiles, WITHIN_BLOCK)
        if span is None:
            return low, high
        counts = importance
        if counts is None and tiles.numel() > values.numel():
            counts = torch.ones_like(values)  # the padding of a short block counts for nothing
        counts = None if counts is None else layout.tile(counts, format.block)
        return _search_in_chunks(span, Sample(tiles, WITHIN_BLOCK, low, high, counts), searched)

    def cover(low: Tensor, high: Tensor) -> Grid:
        if lasting:
            largest = high.amax().maximum(-low.amin())
            usual = largest.where(largest > 0, layout.features(weight.shape)[1] ** -0.5)
            blank = (low == 0) & (high == 0)
            low, high = torch.where(blank, -usual, low), torch.where(blank, usual, high)
        if tensor_scale is not None and isinstance(format, NVFP4):
            return format.cover_under(low, high, tensor_scale)
        return format.cover(low, high)

    if not is_sharded(weight):
        return cover(*block_ranges(weight.detach(), layout))
    return sharded.fit_grid(
        weight.detach(),
        format,
        layout,
        block_ranges,
        cover,
        whole_blocks=span is not None or bool(format.overrides("span")),
        couples=lasting or format.uncoupled is not format,
    )


def shared_tensor_scales(
    formats: Mapping[str, tuple[Format, Layout]],
    load: Callable[[str], Tensor],
    headroom: float = 1.0,
) -> Leaves:
    """The NVFP4 tensor scale of each weight that may not choose its own.

    A server keeps one for all the layers that it fuses. Stacked experts take 1, because transformers
    loads them without theirs, unless they are too small for the block scales to reach alone.

    Args:
        formats: the format and the layout of each weight that is quantized.
        load: gives a weight by its name.
        headroom: how many times the largest weight may still grow.
    """

    def measured(name: str) -> tuple[Tensor, Tensor]:
        sizes = load(name).detach().abs()
        return upcast(gather_full(sizes.amax())), upcast(gather_full(sizes.mean()))

    coupled = {name: format for name, (format, _) in formats.items() if isinstance(format, NVFP4)}
    experts = [name for name in coupled if formats[name][1].stack_axis]
    scales = {}
    for name in experts:
        largest, typical = measured(name)
        own = coupled[name].tensor_scale(headroom * largest)
        scales[name] = torch.where((typical >= _LEAST_TYPICAL) & (own <= 1), 1.0, own)
    for group in fused_groups([name for name in coupled if name not in scales]):
        largest = torch.stack([measured(name)[0] for name in group]).amax()
        scales |= {name: coupled[name].tensor_scale(headroom * largest) for name in group}
    return scales


def _fit_by_format(
    format: Format,
    scales: Scales | None,
    importance: Tensor | None,
    usual: float | None,
    weight: Tensor,
    layout: Layout,
) -> Grid:
    """`format.fit_blocks`, a chunk at a time. Blocks of zeros are fitted as if they held `usual`."""
    assert format.group is not None
    stack, outputs = layout.axes(weight.shape)[0], layout.features(weight.shape)[0]

    def blocks(leaf: Tensor) -> Tensor:
        matrices = leaf.reshape(layout.axes(leaf.shape)[:3])
        upright = matrices.mT if layout.transposed else matrices
        return upright.reshape(-1, format.sub_blocks, (format.group or 0) // format.sub_blocks)

    def fit(values: Tensor, counts: Tensor | None = None) -> Grid:
        values = upcast(values).permute(2, 1, 0).contiguous()
        counts = None if counts is None else upcast(counts).permute(2, 1, 0).contiguous()
        if usual is not None:
            values = values + usual * (values.abs().amax((0, 1)) == 0)
        if scales is None and counts is None:
            counts = _by_magnitude(values)
        if scales is None or scales.span is least_error_span:
            return format.fit_blocks(values, counts, None)
        plain, span = format.uncoupled, block_span(format, values, (0,))
        if scales.span is not None:
            found = scales.span(Sample(values, (0,), *span, counts), plain)
            span = checked_span("Scales", found, values, (0,))
        low, high = (end[0] for end in span)
        low = low.clamp(max=0) if format.sub_blocks > 1 else low  # their offsets share one sign
        return format.fit_blocks(values, counts, plain.cover(low, high))

    def in_whole_vectors(*some: Tensor) -> Grid:
        # torch sums the columns past its last vector in another order, and a shard has other ones there.
        grid = fit(*(F.pad(x, (0, 0, 0, 0, 0, -len(x) % _VECTORS)) for x in some))
        return {key: part[:, : len(some[0])] for key, part in grid.items()}

    given = [blocks(leaf) for leaf in (weight, importance) if leaf is not None]
    if torch.compiler.is_compiling():
        grids = [fit(*given)]
    else:
        size = (_AT_ONCE if weight.is_cpu else _AT_ONCE_ON_A_GPU) // format.group
        grids = [
            in_whole_vectors(*some) for some in zip(*(x.split(size) for x in given), strict=True)
        ]
    grid = {}
    for key, shape in format.grid_shapes(weight.shape, layout).items():
        part = torch.cat([some[key] for some in grids], 1).T.reshape(stack, outputs, -1)
        grid[key] = (part.mT if layout.transposed else part).reshape(shape).contiguous()
    return grid


def _by_magnitude(values: Tensor) -> Tensor:
    """An importance with no data: large weights tend to meet large inputs, and so count for more."""
    energy = ratio(values, values.abs().amax(0)).square()
    return 3 + ratio(energy, energy.mean(0))


def _search_in_chunks(
    span: Callable[[Sample, Format], Span], whole: Sample, format: Format
) -> Span:
    tiles, _, low, high, counts = whole
    chunks = [(slice(None),)] if torch.compiler.is_compiling() else chunk_slices(tiles, 1)
    samples = (
        Sample(tiles[at], WITHIN_BLOCK, low[at], high[at], None if counts is None else counts[at])
        for at in chunks
    )
    spans = [checked_span("Scales", span(one, format), one.values, one.axes) for one in samples]
    lows, highs = zip(*spans, strict=True)
    return torch.cat(lows, 1), torch.cat(highs, 1)
