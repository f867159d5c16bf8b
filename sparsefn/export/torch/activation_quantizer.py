"""An `Activation` inside an exported module."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.chunking import CHUNK
from sparsefn.export.integers import byte_offset
from sparsefn.formats.activation import Activation, within_sample
from sparsefn.formats.format import Grid
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.modules import buffer_table

_ROUNDING_BIAS = 1.5 * 2**23
"""Adding this rounds a float32 to a whole number, which is then in its lowest byte."""
_MANY = 2**13


class ActivationQuantizer(nn.Module):
    """Masks, thresholds and rounds. Its tensors are buffers, so they move and save with the model."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.format, self.dynamic = activation.format, activation.dynamic
        self.keys = tuple(activation.grid)
        parts = {"mask": activation.mask, "threshold": activation.threshold, **activation.grid}
        for key, part in parts.items():
            self.register_buffer(key, None if part is None else part.clone())

    @property
    def activation(self) -> Activation:
        parts: Any = buffer_table(self)
        grid = {key: parts[key] for key in self.keys}
        return Activation(parts["mask"], parts["threshold"], self.format, grid, self.dynamic)

    @property
    def only_rounds_to_byte(self) -> bool:
        """Whether a kernel that saturates at 0 and 255 can do all that this does."""
        return (
            self.format is not None
            and self.format.bits == 8
            and self.mask is self.threshold is None
        )

    def forward(self, values: Tensor) -> Tensor:
        return self.activation(values)

    def as_bytes(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `values` as uint8 codes, with their scale and zero point."""
        format, activation = self.format, self.activation
        assert format is not None
        if not values.is_floating_point():
            raise TypeError(f"this layer takes floats, as the model did, and not {values.dtype}")
        values = activation.sparsified(values)
        is_simple = values.is_cpu and values.dtype == torch.float32
        is_simple = is_simple and not torch.compiler.is_compiling()
        grid = (is_simple and self._quick_grid(values)) or activation.grid_for(values)
        step, zero = self.byte_grid(grid)
        low, high = (limit + byte_offset(format) for limit in format.limits)
        if is_simple and zero.numel() == 1:
            return encode_bytes(values, step, int(zero), low, high), step, zero
        if is_simple and _takes_one_pass(values, low, high):  # a grid for each token
            return (
                kernels.round_to_bytes((values / step).add_(zero.float()), 1.0, 0),
                step,
                zero,
            )
        return (format.encode(values, grid) + byte_offset(format)).short().byte(), step, zero

    def _quick_grid(self, values: Tensor) -> Grid | None:
        """A dynamic grid with no copy of the values, if all of them are finite."""
        if self.dynamic is None or self.format is None:
            return None
        axes = within_sample(self.dynamic, values.ndim) or tuple(range(values.ndim))
        low, high = self.format.span(values, axes)
        return self.format.cover(low, high) if math.isfinite((high - low).sum()) else None

    def byte_grid(self, grid: Grid | None = None) -> tuple[Tensor, Tensor]:
        assert self.format is not None
        grid = grid or self.activation.grid
        zero = (
            grid["zero_point"] if "zero_point" in grid else torch.full((), byte_offset(self.format))
        )
        return grid["scale"], zero.int()


def encode_bytes(
    values: Tensor, step: Tensor, zero: int, low: float = 0, high: float = 255
) -> Tensor:
    """`Format.encode` to uint8, in one pass or else in four, over chunks that stay in the cache."""
    if _takes_one_pass(values, low, high):
        if step.numel() > 1:
            return kernels.round_to_bytes(values / step, 1.0, zero)
        return kernels.round_to_bytes(values, float(step), zero)
    codes = torch.empty_like(values, dtype=torch.uint8)
    odd = zero % 2  # it is added last, so that ties still round to even
    origin = _ROUNDING_BIAS + zero - odd
    pairs: Any = [(values, codes)]
    if values.numel() > 2 * CHUNK and step.numel() == 1:
        flat = (x.permute(codes.dim_order()).flatten().split(CHUNK) for x in (values, codes))
        pairs = zip(*flat, strict=True)
    for piece, target in pairs:
        whole = (
            (piece / step)
            .add_(origin)
            .clamp_(_ROUNDING_BIAS + low - odd, _ROUNDING_BIAS + high - odd)
        )
        target.copy_(whole.view(torch.int32))
    return codes.add_(1) if odd else codes


def _takes_one_pass(values: Tensor, low: float, high: float) -> bool:
    """That kernel multiplies by the inverse step, so about one value in 100,000 takes the next code."""
    fits = values.numel() >= _MANY and high - low == 255
    return fits and kernels.has_byte_rounding(values.device)
