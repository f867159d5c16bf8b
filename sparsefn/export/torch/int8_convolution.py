"""Convolutions of integer inputs and integer weights, by oneDNN."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.export.integers import IntegerWeight
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.torch_compat import kernels


class Int8Convolution(nn.Module):
    """A convolution of static 8-bit inputs. Images come out with their channels last in memory.

    Attributes:
        halved: each code is the sum of two, on two copies of the inputs, so that no product saturates.
    """

    codes: Tensor
    scale: Tensor
    like: Tensor

    def __init__(
        self, weight: IntegerWeight, rounding: ActivationQuantizer, layer: Any, halved: bool
    ) -> None:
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
        out_quantizer: ActivationQuantizer | None = None,
        takes_codes: bool = False,
    ) -> Tensor:
        """Returns `gain * convolution(values) + bias`, after a ReLU if `relu`.

        With `out_quantizer` the result is its uint8 codes. With `takes_codes`, `values` are ours.
        """
        if values.ndim < self.codes.ndim:
            return self.forward(values[None], bias, gain, relu, out_quantizer, takes_codes)[0]
        rounding = self.rounding
        inputs = (values, *rounding.byte_grid()) if takes_codes else rounding.as_bytes(values)
        if self.halved:
            inputs = torch.cat([inputs[0]] * 2, 1), *inputs[1:]
        weights = self.codes, self.scale if gain is None else self.scale * gain, bias
        result = (None, None) if out_quantizer is None else out_quantizer.byte_grid()
        run = torch.ops.sparsefn.int8_convolution if torch.compiler.is_compiling() else _convolve
        out: Tensor = run(*inputs, *weights, *result, relu, *self.geometry)
        return out.to(self.like.dtype) if out_quantizer is None else out


def _convolve(inputs: Tensor, *rest: Any) -> Tensor:
    step, zero, codes, scale, bias, out_step, out_zero, relu, *geometry = rest
    if step.numel() > 1:  # a depthwise layer's, one for each channel
        scale = scale * step.flatten().repeat_interleave(len(codes) // step.numel())
        step = 1.0
    grid, padding = (float(step), int(zero)), geometry[1]
    if codes.shape[1] == 1 and any(padding):  # oneDNN gets some borders of these wrong
        sides = [side for pad in reversed(padding) for side in (pad, pad)]
        inputs, geometry[1] = F.pad(inputs, sides, value=grid[1]), [0] * len(padding)
    out_grid = None if out_step is None else (float(out_step), int(out_zero))
    bias = None if bias is None else bias.float()
    out = kernels.onednn_convolution(
        inputs, grid, codes, scale.float(), bias, geometry, relu, out_grid
    )
    return out.contiguous(memory_format=_memory_format(out.ndim))


def _output_shape(inputs: Tensor, codes: Tensor, *geometry: Any) -> tuple[int, ...]:
    axes = zip(inputs.shape[2:], codes.shape[2:], *geometry[:3], strict=True)
    sides = ((n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in axes)
    return inputs.shape[0], codes.shape[0], *sides


def _fake_output(inputs: Tensor, *rest: Any) -> Tensor:
    _, _, codes, _, _, step, _, _, *geometry = rest
    dtype = torch.float32 if step is None else torch.uint8
    return torch.empty(
        _output_shape(inputs, codes, *geometry),
        dtype=dtype,
        memory_format=_memory_format(inputs.ndim),
    )


def _memory_format(axes: int) -> torch.memory_format:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(axes, torch.contiguous_format)


torch.library.define(
    "sparsefn::int8_convolution",
    "(Tensor inputs, Tensor step, Tensor zero, Tensor codes, Tensor scale, Tensor? bias, "
    "Tensor? out_step, Tensor? out_zero, bool relu, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
)
torch.library.impl("sparsefn::int8_convolution", "default", _convolve)
torch.library.register_fake("sparsefn::int8_convolution", _fake_output)
