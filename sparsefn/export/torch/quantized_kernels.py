"""Integer products, and lookups of codes. Each kernel holds its weight and takes `(values, bias)`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.export.integers import IntegerWeight, grid_by_output
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.formats.compressed import Compressed
from sparsefn.torch_compat import kernels

_FEW_ROWS = 8  # below this, starting oneDNN's kernel takes longer than running it


class Int8Linear(nn.Module):
    """Integer inputs times integer weights, summed exactly."""

    codes: Tensor
    scale: Tensor
    sums: Tensor
    zero: Tensor | None

    def __init__(self, weight: IntegerWeight, rounding: ActivationQuantizer) -> None:
        super().__init__()
        centred = weight.centred()
        self.rounding = rounding
        self.register_buffer("codes", (weight.codes if centred is None else centred).clone())
        self.register_buffer("scale", weight.scale[:, 0].clone())
        self.register_buffer("sums", self.codes.sum(1, dtype=torch.int32))
        unfit = centred is None and weight.zero is not None
        self.register_buffer("zero", weight.zero[:, 0].int() if unfit else None)  # type: ignore[index]

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        codes, step, zero = self.rounding.as_bytes(values)
        rows = codes.reshape(-1, codes.shape[-1])
        if (
            not torch.compiler.is_compiling()  # which fuses the arithmetic below with its neighbours
            and rows.is_cpu
            and len(rows) >= _FEW_ROWS
            and step.numel() == 1
            and self.zero is None
        ):
            grid, bias = (float(step), int(zero)), None if bias is None else bias.float()
            out = kernels.onednn_linear(
                rows.contiguous(), grid, self.codes, self.scale.float(), bias
            )
            return out.view(*values.shape[:-1], len(self.codes)).to(values.dtype)
        sums = _integer_product((rows ^ 128).view(torch.int8), self.codes)
        sums = sums.view(*values.shape[:-1], len(self.codes)).add_((128 - zero) * self.sums)
        if self.zero is not None:
            sums -= (
                codes.sum(-1, keepdim=True, dtype=torch.int32) - zero * rows.shape[1]
            ) * self.zero
        out = sums.float().mul_(step * self.scale)
        return (out if bias is None else out.add_(bias)).to(values.dtype)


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
