"""Convolutions of integer inputs and integer weights, by oneDNN."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.export.integers import Integers
from sparsefn.export.torch.quantized_kernels import for_onednn
from sparsefn.export.torch.rounding import Rounding


class Int8Convolution(nn.Module):
    """Images come out with their channels last in memory.

    Attributes:
        halved: each code is the sum of two, on two copies of the inputs, so that no product saturates.
    """

    codes: Tensor
    scale: Tensor
    like: Tensor

    def __init__(self, weight: Integers, rounding: Rounding, layer: Any, halved: bool) -> None:
        super().__init__()
        self.rounding, self.halved = rounding, halved
        self.register_buffer("like", torch.empty(0, dtype=layer.weight.dtype), persistent=False)
        self.geometry = [*layer.stride], [*layer.padding], [*layer.dilation], layer.groups
        codes: Any = weight.centred()
        parts = [codes // 2, codes - codes // 2] if halved else [codes]
        self.register_buffer("codes", torch.cat(parts, 1))
        self.register_buffer("scale", weight.scale[:, 0].clone())

    def forward(
        self,
        values: Tensor,
        bias: Tensor | None,
        gain: Tensor | None = None,
        relu: bool = False,
        onto: Rounding | None = None,
        coded: bool = False,
    ) -> Tensor:
        """`relu(gain * product + bias)`. With `onto`, as bytes, which the next one takes as `coded`."""
        if values.ndim < self.codes.ndim:
            return self.forward(values[None], bias, gain, relu, onto, coded)[0]
        inputs = (values, *self.rounding.byte_grid()) if coded else self.rounding.as_bytes(values)
        if self.halved:
            inputs = torch.cat([inputs[0]] * 2, 1), *inputs[1:]
        weights = self.codes, self.scale if gain is None else self.scale * gain, bias
        result = (None, None) if onto is None else onto.byte_grid()
        run = torch.ops.sparsefn.int8_convolution if torch.compiler.is_compiling() else _convolved
        out: Tensor = run(*inputs, *weights, *result, relu, *self.geometry)
        return out.to(self.like.dtype) if onto is None else out


def _convolved(inputs: Tensor, *rest: Any) -> Tensor:
    step, zero, codes, scale, bias, out_step, out_zero, relu, *geometry = rest
    onednn, given, scale = torch.ops.onednn, (float(step), int(zero)), scale.float()
    if codes.shape[1] == 1 and any(
        geometry[1]
    ):  # oneDNN gets some borders wrong with one input a group
        sides = [side for pad in reversed(geometry[1]) for side in (pad, pad)]
        inputs, geometry[1] = F.pad(inputs, sides, value=given[1]), [0] * len(geometry[1])
    packed, zeros = for_onednn(
        codes, lambda: onednn.qconv_prepack(codes, scale, *given, *geometry, list(inputs.shape))
    )
    weights = packed, scale, zeros, None if bias is None else bias.float()
    result = (1.0, 0, torch.float32) if out_step is None else (float(out_step), int(out_zero), None)
    out: Tensor = onednn.qconv_pointwise(
        inputs, *given, *weights, *geometry, *result, "relu" if relu else "none", [], ""
    )
    return out.contiguous(memory_format=_order(out.ndim))


def _shape(inputs: Tensor, codes: Tensor, *geometry: Any) -> tuple[int, ...]:
    axes = zip(inputs.shape[2:], codes.shape[2:], *geometry[:3], strict=True)
    sides = ((n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in axes)
    return inputs.shape[0], codes.shape[0], *sides


def _blank(inputs: Tensor, *rest: Any) -> Tensor:
    _, _, codes, _, _, step, _, _, *geometry = rest
    dtype = torch.float32 if step is None else torch.uint8
    return torch.empty(
        _shape(inputs, codes, *geometry), dtype=dtype, memory_format=_order(inputs.ndim)
    )


def _order(axes: int) -> torch.memory_format:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(axes, torch.contiguous_format)


torch.library.define(
    "sparsefn::int8_convolution",
    "(Tensor inputs, Tensor step, Tensor zero, Tensor codes, Tensor scale, Tensor? bias, "
    "Tensor? out_step, Tensor? out_zero, bool relu, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
)
torch.library.impl("sparsefn::int8_convolution", "default", _convolved)
torch.library.register_fake("sparsefn::int8_convolution", _blank)
