"""A convolution with its BatchNorm and activation function, as one int8 or float kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.export.torch.activation_quantizer import encode_bytes
from sparsefn.export.torch.int8_convolution import Int8Convolution, PackedConvolution
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.kernels import NO_POST_OP, Geometry, PostOp

Step = Callable[[Tensor], Tensor]
_INT8_POST_OPS = ("none", "relu", "hardtanh", "hardswish", "swish")
_FEW_PRODUCTS, _FEW_OUTPUTS = 2**23, 2**17  # below these, starting oneDNN costs more than it saves


class Function(NamedTuple):
    """An activation function: its name in a table, oneDNN's form of it, and torch's."""

    name: str
    post_op: PostOp
    in_place: Step


IDENTITY = Function("", NO_POST_OP, lambda values: values)


class Convolution(NamedTuple):
    """`function(convolution(inputs, weight) * scale + bias)`, as it was first called.

    Attributes:
        weight: codes if there is a `kernel`, and else floats.
        shape, out_shape: those of the input and the output.
    """

    kernel: Int8Convolution | None
    weight: Tensor
    scale: Tensor
    bias: Tensor
    geometry: Geometry
    function: Function
    shape: torch.Size
    out_shape: torch.Size
    dtype: torch.dtype

    @property
    def pixels(self) -> int:
        return self.out_shape.numel() // len(self.weight)

    def floats(self) -> Tensor:
        return self.weight * self.scale.view(-1, *[1] * (self.weight.ndim - 1))

    def plain(self, values: Tensor, weight: Tensor) -> Tensor:
        """By torch's ordinary operators."""
        convolve = getattr(F, f"conv{weight.ndim - 2}d")
        return self.function.in_place(convolve(values, weight, self.bias, *self.geometry))


class Checked:
    """A fast step. On its first inputs it is compared with a plain one, which takes over if they differ."""

    def __init__(self, fast: Step, plain: Step, row: dict[str, str]) -> None:
        self.fast, self.plain, self.row = fast, plain, row
        self.run: Step = self._check

    def __call__(self, values: Tensor) -> Tensor:
        return self.run(values)

    def _check(self, values: Tensor) -> Tensor:
        found, wanted = self.fast(values), self.plain(values[:1]).float().nan_to_num()
        difference = (found[:1].float().nan_to_num() - wanted).abs().max()
        rounding = 1 if found.dtype == torch.uint8 else 1e-2 * wanted.abs().max() + 1e-4
        self.run = self.fast
        if difference > rounding:
            self.run = self.plain
            self.row.update(kernel="float", reason="oneDNN gave another result")
            return self.plain(values)
        return found


def in_float(conv: Convolution, shared: Callable[..., Any]) -> tuple[Step, Step]:
    """The fast step and the plain one. `shared(key, make)` keeps one copy of a weight for all plans."""
    geometry, function, bias = conv.geometry, conv.function, conv.bias

    def plain(values: Tensor) -> Tensor:
        return conv.plain(values, conv.floats())

    is_pointwise = conv.weight[0].numel() == conv.shape[1] and geometry[:2] == ([1, 1], [0, 0])
    is_small = conv.pixels * conv.weight.numel() < _FEW_PRODUCTS
    if is_pointwise and geometry.groups == 1 and is_small and conv.out_shape.numel() < _FEW_OUTPUTS:
        matrix = shared("matrix", lambda: conv.floats().flatten(1).T.contiguous().T)

        def fast(values: Tensor) -> Tensor:
            rows = values.permute(0, 2, 3, 1).contiguous()
            return function.in_place(F.linear(rows, matrix, bias)).permute(0, 3, 1, 2)

    elif conv.weight.ndim == 4 and kernels.has_float_convolution(bias.device):
        pack = kernels.pack_float_convolution
        packed = shared("packed", lambda: pack(conv.floats(), geometry, conv.shape))

        def fast(values: Tensor) -> Tensor:
            values = values.contiguous(memory_format=torch.channels_last)
            return kernels.float_convolution(values, packed, bias, geometry, function.post_op)

    else:
        return functools.partial(conv.plain, weight=shared("floats", conv.floats)), plain
    return fast, plain


def in_int8(conv: Convolution, following: Int8Convolution | None) -> tuple[Step, Step]:
    """Steps that take codes. They give those that `following` takes, or else floats."""
    assert conv.kernel is not None
    packed, function = PackedConvolution.of(conv.weight, conv.geometry), conv.function
    step, zero = _byte_grid(conv.kernel)
    scale, bias = packed.affine(step, zero, conv.scale, conv.bias)

    def finish(out: Tensor) -> Tensor:
        return out.to(conv.dtype) if following is None else encode_bytes(out, *out_grid)

    def plain(codes: Tensor) -> Tensor:
        return finish(conv.plain((codes.float() - zero) * step, conv.floats()))

    out_grid: Any = None if following is None else _byte_grid(following)
    post_op = function.post_op
    if packed.remainder or post_op[0] not in _INT8_POST_OPS[: None if conv.weight.ndim == 4 else 1]:
        return lambda codes: finish(function.in_place(packed(codes, zero, scale, bias))), plain
    if following is None or not gives_codes(conv, following):
        return lambda codes: finish(packed(codes, zero, scale, bias, post_op)), plain
    out_step, out_zero = out_grid
    if out_step.numel() > 1:  # each channel is scaled to a step of one
        scale, bias, out_step = scale / out_step.flatten(), bias / out_step.flatten(), 1.0
        post_op = NO_POST_OP if function is IDENTITY else ("relu", [], "")
    grid = float(out_step), out_zero
    return lambda codes: packed(codes, zero, scale, bias, post_op, grid), plain


def gives_codes(conv: Convolution, following: Int8Convolution) -> bool:
    """Whether the kernel can round to the next layer's grid, which may have a step for each channel."""
    step, zero = _byte_grid(following)
    name, numbers, _ = conv.function.post_op
    low, high = numbers if name == "hardtanh" else (0, math.inf)
    commutes = name in ("none", "relu", "hardtanh") and low == 0
    return step.numel() == 1 or (commutes and float(step.max()) * (255 - zero) <= high * 1.001)


def _byte_grid(kernel: Int8Convolution) -> tuple[Tensor, int]:
    step, zero = kernel.rounding.byte_grid()
    return step.float(), int(zero)
