"""Products of float inputs with narrower weights. Each kernel takes `(values, bias)`.

torch's kernels decode the weights again for every few rows. For many rows it is faster to decode them
once, a chunk at a time, and multiply in floats.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.trees import Leaves
from sparsefn.export.integers import IntegerWeight
from sparsefn.torch_compat import kernels
from sparsefn.torch_compat.modules import buffer_table

INT4_BLOCKS = (32, 64, 128, 256)
_MANY_FOR_INT4, _MANY_FOR_INT8 = 128, 48  # rows
_CHUNK, _BAND = 2**20, 64
_BFLOAT16 = has_bfloat16(torch.device("cpu"))
# torch orders nibbles to suit the CPU, so another kind of CPU must not take them from a state dict.
_NIBBLES = f"nibbles_for_{torch.backends.cpu.get_cpu_capability().lower().replace(' ', '_')}"


class Int4Weights(nn.Module):
    """Weights of up to 4 bits, two to a byte, decoded inside a bfloat16 product."""

    def __init__(self, weight: IntegerWeight, block: int) -> None:
        super().__init__()
        self.outputs, inputs = weight.codes.shape
        self.block, self.padding, self.band = block, -inputs % block, _band_size()
        codes, scale, zero, *_ = weight.in_blocks(block)
        rows = (0, 0, 0, -self.outputs % _BAND)
        self.register_buffer(_NIBBLES, kernels.pack_int4(F.pad(codes.int() + 8, rows)))
        scale = scale.bfloat16()
        parts = [
            F.pad(part, rows).T for part in (scale, scale * (0 if zero is None else -zero.float()))
        ]
        self.register_buffer("grid", torch.stack(parts, -1).bfloat16().contiguous())

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        parts = cast("Leaves", buffer_table(self))
        packed, grid = parts[_NIBBLES], parts["grid"]

        def decoded(outputs: slice) -> Tensor:
            scale, shift = grid[:, None, outputs].permute(3, 0, 1, 2).float().contiguous()
            levels = _unpack_int4(packed[outputs], self.band).view(len(grid), self.block, -1)
            return levels.float().mul_(scale).add_(shift - 8 * scale).flatten(0, 1).T

        if self.band and _count_rows(values) >= _MANY_FOR_INT4:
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
    shift: Tensor | None

    def __init__(self, weight: IntegerWeight) -> None:
        super().__init__()
        self.padding = -weight.codes.shape[1] % 32  # the kernel reads whole vectors
        centred, scale = weight.centred(), weight.scale[:, 0].bfloat16()
        codes = weight.codes if centred is None else centred
        self.register_buffer("codes", F.pad(codes, (0, self.padding)))
        self.register_buffer("scale", scale)
        unfit = centred is None and weight.zero is not None
        self.register_buffer("shift", -scale.float() * weight.zero[:, 0] if unfit else None)  # type: ignore[index]

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        codes = self.codes
        if _count_rows(values) >= _MANY_FOR_INT8:
            out = _multiply_in_chunks(
                values, self.padding, lambda outputs: codes[outputs], len(codes)
            )
            out.mul_(self.scale.to(out.dtype))
        else:
            out = kernels.int8_weight_linear(
                _as_rows(values, self.padding), codes, self.scale.bfloat16()
            )
        if self.shift is not None:
            out = out + _as_rows(values, 0, torch.float32).sum(1, keepdim=True) * self.shift
        return _shape_output(out, values, bias)


class Bfloat16Weights(nn.Module):
    """Weights that bfloat16 holds with no loss, at half the bytes to read."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.to(torch.bfloat16, copy=True).contiguous())

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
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
    """Returns the nibbles as `[inputs, outputs]`. A byte holds one output from each half of a band."""
    pairs = packed.view(-1, 2 * packed.shape[1], band // 2).transpose(0, 1)
    return torch.cat([pairs & 15, pairs >> 4], 2).flatten(1)


@functools.cache
def _band_size() -> int:
    """The outputs that torch packs together on this CPU, or 0 if `_unpack_int4` cannot read its order."""
    nibbles = torch.randint(
        16, (_BAND, 32), dtype=torch.int32, generator=torch.Generator(), device="cpu"
    )
    packed = kernels.pack_int4(nibbles)
    fits = (band for band in (64, 32) if _unpack_int4(packed, band).T.int().equal(nibbles))
    return next(fits, 0)
