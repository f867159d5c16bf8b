"""Products of float inputs with narrower weights. Each kernel takes `(values, bias)`.

torch's kernels decode the weights again for every few rows. For many rows it is faster to decode them
once, a chunk at a time, and multiply in floats.

These products round to bfloat16, which goes wrong where large terms cancel. So each kernel checks
some of its outputs now and then, and changes to float32 if they are off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.trees import Leaves
from sparsefn.export.integers import IntegerWeight
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.modules import buffer_table

INT4_BLOCKS = (32, 64, 128, 256)
_CHUNK, _BAND = 2**20, 64
_BFLOAT16 = has_bfloat16(torch.device("cpu"))
_MANY_FOR_INT4, _MANY_FOR_INT8 = (128, 48) if _BFLOAT16 else (56, 16)  # rows
# torch orders nibbles to suit the CPU, so another kind of CPU must not take them from a state dict.
_NIBBLES = f"nibbles_for_{torch.backends.cpu.get_cpu_capability().lower().replace(' ', '_')}"


class Precision:
    """Checks a kernel's result on calls 1, 2, 4, 8 and so on, which soon costs nothing.

    Attributes:
        is_enough: False once a check has failed. The kernel then multiplies in float32.
    """

    def __init__(self, bits: int) -> None:
        self.calls, self.is_enough = 0, True
        self.tolerance = 0.01 if bits > 4 else 0.025  # bfloat16 usually gives 0.003

    def product(self, kernel: Any, source: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """`source` is the tensor that `kernel.floats` decodes."""
        is_compiling = torch.compiler.is_compiling()
        if self.is_enough:
            out: Tensor = kernel.rough_product(values, bias)
            if is_compiling or values.dtype != torch.float32:
                return out
            self.calls += 1
            if self.calls & (self.calls - 1) or self._is_close(kernel, values, bias, out):
                return out
            self.is_enough = False
        decode = functools.partial(kernel.floats, slice(None))
        weight = decode() if is_compiling else kernels.derived(source, decode)
        return F.linear(values, weight[: kernel.outputs, : values.shape[-1]].to(values.dtype), bias)

    def _is_close(self, kernel: Any, values: Tensor, bias: Tensor | None, out: Tensor) -> bool:
        step, outputs = max(1, _count_rows(values) // _BAND), min(_BAND, kernel.outputs)
        rows, found = (x.reshape(-1, x.shape[-1])[::step] for x in (values, out))
        weight = kernel.floats(slice(_BAND))[:outputs, : rows.shape[1]]
        wanted = F.linear(rows, weight, None if bias is None else bias[:outputs])
        sizes = wanted.norm(dim=0).clamp(min=1e-30) if len(rows) >= 8 else 1  # so small ones count
        error = ((found[:, :outputs] - wanted) / sizes).norm()
        return not error > self.tolerance * (wanted / sizes).norm()


class Int4Weights(nn.Module):
    """Weights of up to 4 bits, two to a byte, decoded inside a bfloat16 product.

    Attributes:
        grid: the scale and the shift of each block, in bfloat16.
        rest: what that leaves out of the scale.
    """

    grid: Tensor
    rest: Tensor

    def __init__(self, weight: IntegerWeight, block: int) -> None:
        super().__init__()
        self.outputs, inputs = weight.codes.shape
        self.block, self.padding, self.band = block, -inputs % block, _band_size()
        codes, scale, zero, *_ = weight.in_blocks(block)
        rows = (0, 0, 0, -self.outputs % _BAND)
        self.register_buffer(_NIBBLES, kernels.pack_int4(F.pad(codes.int() + 8, rows)))
        self.precision = Precision(weight.bits)
        self.register_buffer(
            "rest", F.pad(scale - scale.bfloat16(), rows).T.bfloat16().contiguous()
        )
        scale = scale.bfloat16()
        parts = [
            F.pad(part, rows).T for part in (scale, scale * (0 if zero is None else -zero.float()))
        ]
        self.register_buffer("grid", torch.stack(parts, -1).bfloat16().contiguous())

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        packed: Any = buffer_table(self)[_NIBBLES]
        return self.precision.product(self, packed, values, bias)

    def floats(self, outputs: slice) -> Tensor:
        scale, shift = self.grid[:, None, outputs].float().unbind(-1)
        levels = _unpack_int4(self.get_buffer(_NIBBLES)[outputs], self.band)
        levels = levels.view(len(scale), self.block, -1) + (shift / scale).nan_to_num().round() - 8
        return (levels * (scale + self.rest[:, None, outputs])).flatten(0, 1).T

    def rough_product(self, values: Tensor, bias: Tensor | None) -> Tensor:
        parts = cast("Leaves", buffer_table(self))
        packed, grid = parts[_NIBBLES], parts["grid"]

        def decoded(outputs: slice) -> Tensor:
            scale, shift = grid[:, None, outputs].permute(3, 0, 1, 2).float().contiguous()
            levels = _unpack_int4(packed[outputs], self.band).view(len(grid), self.block, -1)
            return levels.float().mul_(scale).add_(shift - 8 * scale).flatten(0, 1).T

        if _count_rows(values) >= _MANY_FOR_INT4:
            out = _multiply_in_chunks(values, self.padding, decoded, len(packed))
        else:
            rows = _as_rows(values, self.padding)
            out = kernels.int4_weight_linear(rows, packed, self.block, grid.bfloat16())
        return _shape_output(
            out[:, : self.outputs].contiguous() if self.outputs % _BAND else out, values, bias
        )


class Int8Weights(nn.Module):
    """Weights of up to 8 bits with a scale for each output, decoded inside a bfloat16 product."""

    codes: Tensor
    scale: Tensor
    rough_scale: Tensor
    zero: Tensor | None

    def __init__(self, weight: IntegerWeight) -> None:
        super().__init__()
        self.padding = -weight.codes.shape[1] % 32  # the kernel reads whole vectors
        centred, scale = weight.centred(), weight.scale[:, 0].clone()
        self.outputs, self.precision = len(scale), Precision(weight.bits)
        codes = weight.codes if centred is None else centred
        self.register_buffer("codes", F.pad(codes, (0, self.padding)))
        self.register_buffer("scale", scale)
        self.register_buffer("rough_scale", scale.bfloat16())
        unfit = centred is None and weight.zero is not None
        self.register_buffer("zero", weight.zero[:, 0].clone() if unfit else None)  # type: ignore[index]

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        return self.precision.product(self, self.codes, values, bias)

    def floats(self, outputs: slice) -> Tensor:
        zero = 0 if self.zero is None else self.zero[outputs, None]
        return (self.codes[outputs].float() - zero) * self.scale[outputs, None]

    def rough_product(self, values: Tensor, bias: Tensor | None) -> Tensor:
        codes = self.codes
        if _count_rows(values) >= _MANY_FOR_INT8:
            out = _multiply_in_chunks(
                values, self.padding, lambda outputs: codes[outputs], len(codes)
            )
            out.mul_(self.scale.to(out.dtype))
        else:
            out = kernels.int8_weight_linear(
                _as_rows(values, self.padding), codes, self.rough_scale.bfloat16()
            )
        if self.zero is not None:
            sums = _as_rows(values, 0, torch.float32).sum(1, keepdim=True)
            out = out - sums * (self.zero * self.scale)
        return _shape_output(out, values, bias)


class Bfloat16Weights(nn.Module):
    """Weights that bfloat16 holds with no loss, at half the bytes to read."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.to(torch.bfloat16, copy=True).contiguous())
        self.outputs, self.precision = len(matrix), Precision(16)

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        return self.precision.product(self, self.matrix, values, bias)

    def floats(self, outputs: slice) -> Tensor:
        return self.matrix[outputs].float()

    def rough_product(self, values: Tensor, bias: Tensor | None) -> Tensor:
        return _shape_output(F.linear(_as_rows(values, 0), self.matrix.bfloat16()), values, bias)


def _count_rows(values: Tensor) -> int:
    return values.numel() // values.shape[-1]


def _multiply_in_chunks(
    values: Tensor, padding: int, decoded: Callable[[slice], Tensor], outputs: int
) -> Tensor:
    rows = _as_rows(values, padding, torch.bfloat16 if _BFLOAT16 else torch.float32)
    if torch.compiler.is_compiling():  # which plans its own buffers
        return F.linear(rows, decoded(slice(None)).to(rows.dtype))
    step = _BAND * max(1, _CHUNK // (_BAND * rows.shape[1]))
    pieces = (decoded(slice(start, start + step)) for start in range(0, outputs, step))
    parts = [F.linear(rows, piece.to(rows.dtype)) for piece in pieces]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _as_rows(values: Tensor, padding: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    rows = values.reshape(-1, values.shape[-1]).to(dtype).contiguous()
    return F.pad(rows, (0, padding)) if padding else rows


def _shape_output(rows: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    out = rows.to(values.dtype).view(*values.shape[:-1], rows.shape[1])
    return out if bias is None else out.add_(bias)


def _unpack_int4(packed: Tensor, band: int) -> Tensor:
    """Returns the nibbles as `[inputs, outputs]`.

    A byte holds one output from each half of a band. If `band` is negative, it holds two neighbours.
    """
    pairs = packed.view(-1, 2 * packed.shape[1], abs(band) // 2).transpose(0, 1)
    join = torch.cat if band > 0 else torch.stack
    return join([pairs & 15, pairs >> 4], -1).flatten(1)


def has_int4_kernel() -> bool:
    return kernels.has_int4_weight_linear(torch.device("cpu")) and _band_size() != 0


@functools.cache
def _band_size() -> int:
    """The outputs that torch packs together on this CPU, or 0 if `_unpack_int4` cannot read its order."""
    nibbles = torch.randint(
        16, (_BAND, 32), dtype=torch.int32, generator=torch.Generator(), device="cpu"
    )
    packed = kernels.pack_int4(nibbles)
    fits = (
        band for band in (64, 32, -32, -64) if _unpack_int4(packed, band).T.int().equal(nibbles)
    )
    return next(fits, 0)
