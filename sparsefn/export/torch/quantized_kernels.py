"""Integer products, and lookups of codes. Each kernel holds its weight and takes `(values, bias)`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base.matmul import has_int8
from sparsefn.export.integers import IntegerWeight, grid_by_output
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.saturation import Remainder, saturates, split_codes
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import plain_grid
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.modules import buffer_table

_FEW_ROWS = 8  # below this, starting oneDNN's kernel takes longer than running it


class Int8Linear(nn.Module):
    """Integer inputs times integer weights, summed exactly.

    Attributes:
        has_matmul: whether torch's own int8 product is fast and exact here.
    """

    codes: Tensor
    scale: Tensor
    sums: Tensor
    zero: Tensor | None

    def __init__(self, weight: IntegerWeight, rounding: ActivationQuantizer) -> None:
        super().__init__()
        centred = weight.centred()
        self.rounding = rounding
        # With one input both strides are 1, which oneDNN's product refuses with no word from torch.
        self.has_matmul = _has_matmul(weight.codes.device) and weight.codes.shape[1] > 1
        self.register_buffer("codes", (weight.codes if centred is None else centred).clone())
        self.register_buffer("scale", weight.scale[:, 0].clone())
        self.register_buffer("sums", self.codes.sum(1, dtype=torch.int32))
        unfit = centred is None and weight.zero is not None
        self.register_buffer("zero", weight.zero[:, 0].int() if unfit else None)  # type: ignore[index]

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        shape, is_compiling = (*values.shape[:-1], len(self.codes)), torch.compiler.is_compiling()
        if not is_compiling and not values.numel():
            return values.new_empty(shape)
        codes, step, zero = self.rounding.as_bytes(values)
        rows = codes.reshape(-1, codes.shape[-1]).contiguous()
        # The compiler fuses the arithmetic around torch's product with its neighbours.
        if self.has_matmul and (is_compiling or not rows.is_cpu or len(rows) < _FEW_ROWS):
            sums = _integer_product((rows ^ 128).view(torch.int8), self.codes).view(shape)
            out = sums.add_((128 - zero) * self.sums).float().mul_(self.scale)
        else:
            run = torch.ops.sparsefn.int8_linear if is_compiling else _multiply
            scale = self.scale.float()
            if step.numel() == 1 and self.zero is None:
                scale = scale * step.view(())
                shift = self.sums * (-zero.view(()) if is_compiling else -int(zero))
                shift = shift * scale if bias is None else torch.addcmul(bias, shift, scale)
                out = run(rows, self.codes, scale, shift)
                return out.view(shape).to(values.dtype)
            out = run(rows, self.codes, scale, None).view(shape)
            out.addcmul_(zero.float(), self.sums * scale, value=-1)
        if self.zero is not None:
            inputs = codes.sum(-1, keepdim=True, dtype=torch.int32) - zero * rows.shape[1]
            out.addcmul_(inputs.float(), self.zero * self.scale, value=-1)
        if bias is None:
            return out.mul_(step).to(values.dtype)
        return torch.addcmul(bias, out, step, out=None if is_compiling else out).to(values.dtype)

    def thirds(self) -> list[Int8Linear]:
        """A kernel for each third of the outputs, such as the queries, the keys and the values."""

        def split() -> list[Int8Linear]:
            zeros = [None] * 3 if self.zero is None else self.zero[:, None].chunk(3)
            parts = zip(self.codes.chunk(3), self.scale[:, None].chunk(3), zeros, strict=True)
            return [Int8Linear(IntegerWeight(*part, 8, None), self.rounding) for part in parts]

        return kernels.derived(self.sums, split)


class FloatLinear(nn.Module):
    """Decoded weights times inputs that are not rounded, for a layer on which int8 is slower."""

    matrix: Tensor
    limits: Tensor | None
    rounding = None

    def __init__(self, matrix: Tensor, limits: tuple[float, float] | None) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.contiguous())
        self.register_buffer("limits", None if limits is None else torch.tensor(limits))

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        parts: Any = buffer_table(self)
        if (limits := parts["limits"]) is not None:
            values = values.clamp(*limits.to(values.dtype))
        return F.linear(values, parts["matrix"], bias)


class Lookup(nn.Module):
    """An embedding that decodes only the rows that are asked for."""

    codes: Tensor

    def __init__(self, leaf: Compressed) -> None:
        super().__init__()
        assert leaf.format is not None
        self.format, self.dtype = leaf.format, leaf.dtype
        self.register_buffer("codes", leaf.values.clone())
        if self.format.sub_blocks > 1:
            leaf = dataclasses.replace(leaf, grid=plain_grid(leaf.grid))
        self.keys = tuple(leaf.grid)
        for key, part in leaf.grid.items():
            self.register_buffer(key, grid_by_output(leaf, key) if part.ndim else part.clone())

    def forward(self, values: Tensor, bias: None) -> Tensor:
        width = self.codes.shape[1]
        size = (self.format.group or width) // self.format.sub_blocks
        groups = torch.arange(width, device=values.device) // size
        parts = {key: getattr(self, key) for key in self.keys}
        grid = {k: F.embedding(values, p)[..., groups] if p.ndim else p for k, p in parts.items()}
        levels = self.format.from_codes(F.embedding(values, self.codes))
        return self.format.decode(levels, grid, self.dtype)


def _integer_product(rows: Tensor, codes: Tensor) -> Tensor:
    if rows.is_cpu:
        return kernels.int8_matmul(rows.contiguous(), codes.T)
    padded = F.pad(rows, (0, 0, 0, 17))  # cuBLAS takes no fewer rows
    return kernels.int8_matmul(padded, codes.T)[: len(rows)]


@functools.cache
def _has_matmul(device: torch.device) -> bool:
    return has_int8(device) and (device.type != "cpu" or not saturates())


def _multiply(rows: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ codes.T * scale + bias`, for uint8 `rows`."""
    if _has_matmul(rows.device):
        packed = kernels.derived(codes, lambda: kernels.pack_linear(codes))
        return kernels.onednn_linear(rows, packed, scale, bias)

    def pack() -> tuple[kernels.Packed, Remainder | None]:
        safe, remainder = split_codes(codes[..., None, None])
        return kernels.pack_convolution(safe, kernels.POINTWISE, image.shape), remainder

    # Without AVX-512 VNNI, only oneDNN's convolutions keep their weights packed between calls.
    (count, inputs), outputs = rows.shape, codes.shape[0]
    image = rows.as_strided((1, inputs, count, 1), (count * inputs, 1, inputs, inputs))
    pointwise, remainder = kernels.derived(codes, pack)
    out = kernels.onednn_convolution(image, pointwise, scale, bias, kernels.POINTWISE)
    out = out.permute(0, 2, 3, 1).reshape(count, outputs)
    return out if remainder is None else remainder.add_linear(out, rows, scale)


torch.library.define(
    "sparsefn::int8_linear", "(Tensor rows, Tensor codes, Tensor scale, Tensor? bias) -> Tensor"
)
torch.library.impl("sparsefn::int8_linear", "default", _multiply)
torch.library.register_fake(
    "sparsefn::int8_linear",
    lambda rows, codes, scale, bias: scale.new_empty(rows.shape[0], codes.shape[0]),
)
