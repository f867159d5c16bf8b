"""Integer products, and lookups of codes. Each kernel holds its weight and takes `(values, bias)`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base.matmul import LARGE, has_int8
from sparsefn.export.integers import IntegerWeight, grid_by_output
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.saturation import Remainder, saturates, split_codes
from sparsefn.formats.compressed import Compressed
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.modules import buffer_table

_FEW_ROWS = 8  # below this, starting oneDNN's kernel takes longer than running it
_SINGLE_ROWS = 4  # without VNNI, below this it is faster to decode the weights in the product


class Int8Linear(nn.Module):
    """Integer inputs times integer weights, summed exactly.

    Attributes:
        rough: single rows may be multiplied in bfloat16, where that is faster.
    """

    codes: Tensor
    scale: Tensor
    sums: Tensor
    zero: Tensor | None

    def __init__(self, weight: IntegerWeight, rounding: ActivationQuantizer, rough: bool) -> None:
        super().__init__()
        centred, device = weight.centred(), weight.codes.device
        self.rounding = rounding
        self.register_buffer("codes", (weight.codes if centred is None else centred).clone())
        self.register_buffer("scale", weight.scale[:, 0].clone())
        self.register_buffer("sums", self.codes.sum(1, dtype=torch.int32))
        unfit = centred is None and weight.zero is not None
        self.register_buffer("zero", weight.zero[:, 0].int() if unfit else None)  # type: ignore[index]
        self.has_matmul = has_int8(device) and (device.type != "cpu" or not saturates())
        fits = not unfit and self.codes.shape[1] % 32 == 0 and self.codes.numel() >= LARGE
        self.rough = rough and fits and kernels.has_int8_weight_linear(device)

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        shape = (*values.shape[:-1], len(self.codes))
        if not torch.compiler.is_compiling() and not values.numel():
            return values.new_empty(shape)
        codes, step, zero = self.rounding.as_bytes(values)
        rows, weights = codes.reshape(-1, codes.shape[-1]).contiguous(), self.codes
        is_eager = rows.is_cpu and not torch.compiler.is_compiling()
        if is_eager and self.rough and not self.has_matmul and len(rows) < _SINGLE_ROWS:
            centred = (codes - zero.float()).view(rows.shape).bfloat16()  # which holds them exactly
            ones = centred.new_ones(len(weights))
            sums = kernels.int8_weight_linear(centred, weights, ones).view(shape)
        elif (
            is_eager
            and step.numel() == 1
            and self.zero is None
            and (len(rows) >= _FEW_ROWS or not self.has_matmul)
        ):
            scale = self.scale * float(step)
            shift = self.sums * scale * -int(zero)
            out = _multiply(rows, weights, scale.float(), shift if bias is None else shift + bias)
            return out.view(shape).to(values.dtype)
        else:
            sums = self._uncentred_sums(rows).view(shape)
            sums = sums.add_((128 * self.has_matmul - zero) * self.sums)
            if self.zero is not None:
                inputs = codes.sum(-1, keepdim=True, dtype=torch.int32) - zero * rows.shape[1]
                sums -= inputs * self.zero
        out = sums.float().mul_(self.scale).mul_(step)
        return (out if bias is None else out.add_(bias)).to(values.dtype)

    def _uncentred_sums(self, rows: Tensor) -> Tensor:
        """The products with `rows - 128` if torch has a fast int8 product here, and else with `rows`."""
        if self.has_matmul:
            return _integer_product((rows ^ 128).view(torch.int8), self.codes)
        run = torch.ops.sparsefn.int8_linear if torch.compiler.is_compiling() else _multiply
        sums: Tensor = run(rows, self.codes, torch.ones(len(self.codes)), None)
        return sums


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
        for key, part in leaf.grid.items():
            self.register_buffer(key, grid_by_output(leaf, key) if part.ndim else part.clone())

    def forward(self, values: Tensor, bias: None) -> Tensor:
        width = self.codes.shape[1]
        groups = torch.arange(width, device=values.device) // (self.format.group or width)
        parts = {key: getattr(self, key) for key in self.format.grid_keys}
        grid = {k: F.embedding(values, p)[..., groups] if p.ndim else p for k, p in parts.items()}
        levels = self.format.from_codes(F.embedding(values, self.codes))
        return self.format.decode(levels, grid, self.dtype)


def _integer_product(rows: Tensor, codes: Tensor) -> Tensor:
    if rows.is_cpu:
        return kernels.int8_matmul(rows.contiguous(), codes.T)
    padded = F.pad(rows, (0, 0, 0, 17))  # cuBLAS takes no fewer rows
    return kernels.int8_matmul(padded, codes.T)[: len(rows)]


def _multiply(rows: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    def pack() -> tuple[kernels.Packed, Remainder | None]:
        safe, remainder = split_codes(codes)
        return kernels.pack_linear(safe), remainder

    packed, remainder = kernels.derived(codes, pack)
    out = kernels.onednn_linear(rows, packed, scale, None if bias is None else bias.float())
    return out if remainder is None else remainder.add_linear(out, rows, scale)


torch.library.define(
    "sparsefn::int8_linear", "(Tensor rows, Tensor codes, Tensor scale, Tensor? bias) -> Tensor"
)
torch.library.impl("sparsefn::int8_linear", "default", _multiply)
torch.library.register_fake(
    "sparsefn::int8_linear",
    lambda rows, codes, scale, bias: scale.new_empty(rows.shape[0], codes.shape[0]),
)
