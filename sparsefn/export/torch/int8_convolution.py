"""Convolutions of integer inputs and integer weights, by oneDNN."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.export.integers import IntegerWeight
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.saturation import split_codes
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.kernels import NO_POST_OP, ByteGrid, Geometry, PostOp


class Int8Convolution(nn.Module):
    """A convolution of static 8-bit inputs. Images come out with their channels last in memory.

    Attributes:
        limits: what the inputs must be clipped to if they are not rounded.
        may_skip_rounding: a plan may run this layer in float.
    """

    codes: Tensor
    scale: Tensor
    like: Tensor

    def __init__(
        self,
        weight: IntegerWeight,
        rounding: ActivationQuantizer,
        layer: Any,
        limits: tuple[float, float] | None,
        may_skip_rounding: bool,
    ) -> None:
        super().__init__()
        self.rounding, self.limits, self.may_skip_rounding = rounding, limits, may_skip_rounding
        self.register_buffer("like", torch.empty(0, dtype=layer.weight.dtype), persistent=False)
        padding = even_padding(layer)
        assert padding is not None
        self.geometry = Geometry([*layer.stride], padding, [*layer.dilation], layer.groups)
        self.register_buffer("codes", weight.centred().clone())  # type: ignore[union-attr]
        self.register_buffer("scale", weight.scale[:, 0].clone())

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        if values.ndim < self.codes.ndim:
            return self.forward(values[None], bias)[0]
        run = torch.ops.sparsefn.int8_convolution if torch.compiler.is_compiling() else _convolve
        inputs = self.rounding.as_bytes(values)
        out: Tensor = run(*inputs, self.codes, self.scale, bias, *self.geometry)
        return out.to(self.like.dtype)


class PackedConvolution:
    """A convolution's codes, made ready for this CPU. It takes inputs with any zero point.

    oneDNN would work out a zero point's share anew in each call. Here it is part of the bias, and
    the borders are padded with it.
    """

    def __init__(self, codes: Tensor, geometry: Geometry) -> None:
        self.safe, self.remainder = split_codes(codes, geometry.groups)
        self.safe = self.safe.detach()  # not the key of the cache that holds this
        self.geometry, self.sums = geometry, codes.flatten(1).sum(1, dtype=torch.int32)
        self.unpadded = geometry._replace(padding=[0] * len(geometry.padding))
        self.sides = [side for pad in reversed(geometry.padding) for side in (pad, pad)]
        self.packed: dict[bool, kernels.Packed] = {}

    @staticmethod
    def of(codes: Tensor, geometry: Geometry) -> PackedConvolution:
        return kernels.derived(codes, functools.partial(PackedConvolution, codes, geometry))

    def affine(
        self, step: Tensor, zero: int, scale: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The scale and the bias of the sums. A depthwise layer's `step` may be one for each channel."""
        scale = scale.float() * step.flatten().repeat_interleave(len(scale) // step.numel())
        shift = -zero * self.sums * scale
        return scale, shift if bias is None else shift + bias

    def __call__(
        self,
        inputs: Tensor,
        zero: int,
        scale: Tensor,
        bias: Tensor,
        post_op: PostOp = NO_POST_OP,
        out_grid: ByteGrid | None = None,
    ) -> Tensor:
        """`post_op` and `out_grid` are only for codes that have no remainder."""
        # oneDNN gets some borders of a depthwise layer wrong.
        pads = any(self.sides) and bool(zero or self.remainder or self.safe.shape[1] == 1)
        inputs = F.pad(inputs, self.sides, value=zero) if pads else inputs
        geometry = self.unpadded if pads else self.geometry
        if pads not in self.packed:
            self.packed[pads] = kernels.pack_convolution(self.safe, geometry, inputs.shape)
        packed = self.packed[pads]
        out = kernels.onednn_convolution(inputs, packed, scale, bias, geometry, post_op, out_grid)
        if self.remainder is None:
            return out
        out = out.movedim(1, -1).contiguous().movedim(-1, 1)
        return self.remainder.add_convolution(out, inputs, scale, geometry)


def even_padding(layer: Any) -> list[int] | None:
    """A convolution's padding on each axis, if it is of zeros and the same on both sides."""
    totals = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    if layer.padding != "same":
        totals = [0] * len(totals) if layer.padding == "valid" else [2 * x for x in layer.padding]
    if any(total % 2 or (total and layer.padding_mode != "zeros") for total in totals):
        return None
    return [total // 2 for total in totals]


def output_shape(
    inputs: Sequence[int], weight: Sequence[int], geometry: Geometry
) -> tuple[int, ...]:
    axes = zip(inputs[2:], weight[2:], *geometry[:3], strict=True)
    sides = ((n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in axes)
    return inputs[0], weight[0], *sides


def _convolve(inputs: Tensor, *rest: Any) -> Tensor:
    if not len(inputs):
        return _empty_output(inputs, *rest)
    step, zero, codes, scale, bias, *geometry = rest
    packed = PackedConvolution.of(codes, Geometry(*geometry))
    out = packed(inputs, int(zero), *packed.affine(step, int(zero), scale, bias))
    return out.contiguous(memory_format=_memory_format(out.ndim))


def _empty_output(inputs: Tensor, *rest: Any) -> Tensor:
    _, _, codes, _, _, *geometry = rest
    shape = output_shape(inputs.shape, codes.shape, Geometry(*geometry))
    return torch.empty(shape, dtype=torch.float32, memory_format=_memory_format(inputs.ndim))


def _memory_format(axes: int) -> torch.memory_format:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(axes, torch.contiguous_format)


torch.library.define(
    "sparsefn::int8_convolution",
    "(Tensor inputs, Tensor step, Tensor zero, Tensor codes, Tensor scale, Tensor? bias, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
)
torch.library.impl("sparsefn::int8_convolution", "default", _convolve)
torch.library.register_fake("sparsefn::int8_convolution", _empty_output)
