"""What is done to one activation. Training and the shipped model run the same code."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.formats.format import Format, Grid, block_span, in_steps, step_size
from sparsefn.torch_compat.tracing import is_traced


@dataclass(frozen=True, eq=False)
class Activation:
    """What a compressed model does to one activation: it masks, then thresholds, then rounds it.

    `sf.finalize` puts these in `Compressed.activations`. Call one on a tensor to apply it.

    Attributes:
        mask: False where the activation is set to zero. It broadcasts against the activation.
        threshold: values of this magnitude or less become zero.
        format: the number format to round to.
        grid: the static scale, and the zero point if the format has one.
        dynamic: in place of a grid, the axes over which each call works out a scale. An empty tuple
            is all of them. If the format has groups, they run along the first of these axes.

    >>> rounding = sf.Activation(format=sf.formats.integer(8), grid={"scale": torch.tensor(0.5)})
    >>> rounding(torch.tensor([0.2, 1.4, 100.0]))
    tensor([ 0.0000,  1.5000, 63.5000])
    """

    mask: Tensor | None = None
    threshold: Tensor | None = None
    format: Format | None = None
    grid: Grid = field(default_factory=dict)
    dynamic: tuple[int, ...] | None = None

    def __call__(self, values: Tensor) -> Tensor:
        """Masks, thresholds and rounds an activation.

        Args:
            values: the activation.

        Returns:
            The new activation. Gradients pass straight through its rounding.
        """
        values = self.sparsified(values)
        if self.format is None or values.numel() == 0:
            return values
        if self.dynamic is None:
            return fake_quantize(values, self.format, self.grid)
        rounded = _rounded_dynamically(values.detach(), self.format, self.dynamic)
        finite = values.clamp(torch.finfo(values.dtype).min, torch.finfo(values.dtype).max)
        return rounded + (finite - finite.detach())

    def sparsified(self, values: Tensor) -> Tensor:
        """Returns `values` after the mask and the threshold.

        Args:
            values: the activation.
        """
        if self.mask is not None:
            values = torch.where(self.mask, values, 0.0)
        if self.threshold is not None:
            values = torch.where(upcast(values).abs() <= self.threshold, 0.0, values)
        return values

    def grid_for(self, values: Tensor) -> Grid:
        """Returns the grid that rounds `values`, for a format with no groups.

        Args:
            values: the activation. A static grid does not depend on it.
        """
        if self.dynamic is None or self.format is None:
            return self.grid
        return _covering(values, self.format, within_sample(self.dynamic, values.ndim))


def fake_quantize(values: Tensor, format: Format, grid: Grid) -> Tensor:
    """`values` on the grid. The gradient passes wherever they were not clipped.

    A scale that wants a gradient gets that of LSQ (Esser et al., 2020).
    """
    grid = format.expand_grid(grid)
    fixed = {key: part.detach() for key, part in grid.items()}
    levels = format.encode(values.detach(), fixed)
    rounded = format.decode(levels, fixed, values.dtype)
    if format.masks_zeros:
        rounded = rounded.where(values != 0, 0.0)
    if not (torch.is_grad_enabled() or is_traced()):
        return rounded + 0.0  # as below, which turns -0.0 into 0.0
    step, zero = step_size(fixed), fixed.get("zero_point", 0)
    (bottom, top), margin = format.limits, format.clip_margin
    edges = [(bottom - margin - zero) * step, (top + margin - zero) * step]
    if "offset" in fixed:
        edges = [edge + fixed["offset"] for edge in edges]
    low, high = (downcast(torch.as_tensor(e, device=values.device), values.dtype) for e in edges)
    # A solver may give a weight's scale either sign.
    clipped = values.clamp(low.minimum(high), low.maximum(high))
    if format.masks_zeros:  # a zero is kept, not clipped, wherever the levels lie
        clipped = clipped.where(values != 0, values)
    if grid and grid["scale"].requires_grad:
        inside = clipped.detach() == values.detach()
        slope = levels - zero - torch.where(inside, in_steps(values.detach(), fixed), 0.0)
        slope = slope.where(fixed["scale"] != 0, 0.0)
        if format.masks_zeros:
            slope = slope.where(values != 0, 0.0)
        clipped = clipped + (slope * (step_size(grid) - step)).to(values.dtype)
    return rounded + (clipped - clipped.detach())


def within_sample(axes: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """A convolution's axes, for an activation that may have been flattened since."""
    return tuple(axis for axis in axes if -axis < ndim or len(axes) == 1)


def _rounded_dynamically(values: Tensor, format: Format, axes: tuple[int, ...]) -> Tensor:
    axes = within_sample(axes, values.ndim)
    if format.group is None:
        return format.round(values, _covering(values, format, axes))
    rows = values.movedim(axes[0], -1)
    padded = F.pad(rows, (0, -rows.shape[-1] % format.group))
    groups = torch.unflatten(padded, -1, (-1, format.group))
    rounded = format.round(groups, _covering(groups, format, (-1,))).flatten(-2)
    return rounded[..., : rows.shape[-1]].movedim(-1, axes[0]).contiguous()


def _covering(values: Tensor, format: Format, axes: tuple[int, ...]) -> Grid:
    finite, axes = values.nan_to_num(0.0, 0.0, 0.0), axes or tuple(range(values.ndim))
    return format.cover_dynamically(*block_span(format, finite, axes))
