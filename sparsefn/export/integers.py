"""Codes and scales, arranged as runtimes take them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format


class IntegerWeight(NamedTuple):
    """A weight as `(codes - zero) * scale`, with outputs first.

    Attributes:
        codes: int8, moved down by half their range if the format is unsigned.
        scale, zero: `[outputs, groups]`. A symmetric format has no `zero`.
        group: the inputs that share a scale, or None if all do.
    """

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    bits: int
    group: int | None

    def centred(self) -> Tensor | None:
        """Returns `codes - zero`, if each output has one scale and the difference fits int8."""
        if self.group is not None or self.zero is None:
            return None if self.group else self.codes
        centred = self.codes.short() - self.zero.view(-1, *[1] * (self.codes.ndim - 1))
        return centred.to(torch.int8) if centred.min() >= -128 and centred.max() < 128 else None

    def best_block(self, sizes: tuple[int, ...]) -> int | None:
        """Of a kernel's block `sizes` that divide the group, the largest with the least padding."""
        inputs = self.codes.shape[1]
        fitting = [size for size in sizes if self.group is None or self.group % size == 0]
        return min(fitting, key=lambda size: (-inputs % size, -size), default=None)

    def in_blocks(self, size: int) -> IntegerWeight:
        """The same matrix with a scale for each `size` inputs, which are padded to fill the last."""
        codes = F.pad(self.codes, (0, -self.codes.shape[1] % size))
        starts = torch.arange(0, codes.shape[1], size, device=codes.device)
        index = starts // (self.group or codes.shape[1])
        zero = None if self.zero is None else self.zero[:, index]
        return IntegerWeight(codes, self.scale[:, index], zero, self.bits, size)


def is_integer(format: Format | None) -> bool:
    """Whether a runtime's own rounding to integers of at most 8 bits gives this format's levels."""
    return format is not None and format.has_zero and byte_integer_bits(format) is not None


def byte_integer_bits(format: Format) -> int | None:
    """The width of the format's levels, if they are integers that fit a byte."""
    return format.integer_bits if format.integer_bits and format.integer_bits <= 8 else None


def only_rounds_finely(activation: Activation) -> bool:
    """Whether it only rounds, to integers of 8 bits or more. An export may leave that out."""
    format, only_rounds = activation.format, activation.mask is activation.threshold is None
    return only_rounds and format is not None and (format.integer_bits or 0) >= 8


def static_range(activation: Activation) -> tuple[Tensor, Tensor]:
    """The least and the greatest value that a static rounding leaves."""
    assert activation.format is not None
    format, grid = activation.format, activation.grid
    low, high = (format.decode(torch.tensor(x), grid, torch.float32) for x in format.limits)
    return low, high


def trained_limits(leaf: Compressed) -> tuple[float, float] | None:
    """The clipping of its inputs that a trained layer relies on, even where it skips the rounding."""
    inputs = leaf.activations.get("input")
    if not leaf.trained or inputs is None or inputs.format is None or inputs.dynamic is not None:
        return None
    low, high = static_range(inputs)
    return float(low.min()), float(high.max())


def is_static_integer(activation: Activation | None) -> bool:
    return activation is not None and is_integer(activation.format) and activation.dynamic is None


def integer_weight(leaf: Tensor | Compressed) -> IntegerWeight | None:
    """Returns the leaf's codes, if it is one matrix or convolution of integers of at most 8 bits."""
    if isinstance(leaf, Tensor) or leaf.format is None:
        return None
    bits = byte_integer_bits(leaf.format)
    if bits is None or leaf.layout.stack > 1 or leaf.layout.stack_axis:
        return None
    codes = leaf.values * leaf.mask if leaf.mask is not None and leaf.needs_mask else leaf.values
    codes = codes.transpose(0, 1) if leaf.layout.transposed else codes
    scale, zero = grid_by_output(leaf, "scale").float(), None
    if not leaf.format.symmetric:
        half = 2 ** (bits - 1)
        codes, zero = (
            codes.short() - half,
            (grid_by_output(leaf, "zero_point") - half).to(torch.int8),
        )
    group = leaf.format.group if scale.shape[1] > 1 else None
    return IntegerWeight(codes.to(torch.int8).contiguous(), scale, zero, bits, group)


def grid_by_output(leaf: Compressed, key: str) -> Tensor:
    """A part of the grid as `[outputs, groups]`."""
    assert leaf.format is not None
    part = leaf.grid[key][0].flatten(2).flatten(0, 1)
    outputs = leaf.layout.features(leaf.shape)[0]
    index = torch.arange(outputs, device=part.device) // (leaf.format.outputs or outputs)
    return (part.T if leaf.layout.transposed else part)[index].contiguous()


def byte_offset(format: Format) -> int:
    """What to add to an activation's levels, as x86 kernels take unsigned bytes."""
    return 128 if format.symmetric else 0


def fit_bias_in_int32(bias: Tensor, weight: IntegerWeight) -> IntegerWeight:
    """Raises the scales of outputs whose bias, in units of that scale, would overflow int32.

    Their weights are negligible beside the bias, as under a BatchNorm whose gain is zero.
    """
    least = (bias.abs()[:, None] / 2**29).clamp(min=1e-20)
    if (centred := weight.centred()) is None or (weight.scale.abs() >= least).all():
        return weight
    scale = torch.where(weight.scale.abs() < least, least, weight.scale)
    codes = centred * (weight.scale / scale).view(-1, *[1] * (centred.ndim - 1))
    return weight._replace(codes=codes.round().to(torch.int8), scale=scale, zero=None)


def to_cpu_float32(leaf: Tensor | Compressed) -> Tensor | Compressed:
    """Moves and casts a leaf. Runtimes have few CPU kernels for other floats."""
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", torch.float32 if leaf.is_floating_point() else leaf.dtype)
    moved = leaf.moved("cpu")
    values = moved.values if moved.format else moved.values.float()
    grid = {key: part.float() for key, part in moved.grid.items()}
    return dataclasses.replace(moved, values=values, dtype=torch.float32, grid=grid)
