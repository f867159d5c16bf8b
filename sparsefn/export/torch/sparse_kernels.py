"""Products that skip zeros. Each kernel holds its weight and takes `(values, bias)`."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS, _TILE = 8, 64


class SparseLinear(nn.Module):
    """Compressed rows of single weights (CSR), or of square blocks (BSR)."""

    starts: Tensor
    columns: Tensor
    kept: Tensor

    def __init__(self, weight: Tensor, block: int | None) -> None:
        super().__init__()
        self.shape = list(weight.shape)
        weight = weight.float() if weight.is_cpu else weight  # MKL has no half precision
        with warnings.catch_warnings(action="ignore"):  # torch calls these layouts beta, once
            sparse = weight.to_sparse_bsr((block, block)) if block else weight.to_sparse_csr()
            parts = sparse.crow_indices().int(), sparse.col_indices().int(), sparse.values().clone()
            _sparse_matrix(*parts, self.shape)
        for key, part in zip(("starts", "columns", "kept"), parts, strict=True):
            self.register_buffer(key, part)

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        rows = values.reshape(math.prod(values.shape[:-1]), self.shape[1]).to(self.kept.dtype)
        run = (
            torch.ops.sparsefn.sparse_product if torch.compiler.is_compiling() else _sparse_product
        )
        out = run(rows, self.starts, self.columns, self.kept, self.shape)
        out = out.view(*values.shape[:-1], self.shape[0]).to(values.dtype)
        return out if bias is None else out.add_(bias)


class SemiStructuredLinear(nn.Module):
    """2:4 on the sparse tensor cores of NVIDIA GPUs."""

    matrix: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # torch calls this a prototype
            self.register_buffer("matrix", torch.sparse.to_sparse_semi_structured(weight))

    def forward(self, values: Tensor, bias: Tensor | None) -> Tensor:
        out = F.linear(values.reshape(-1, values.shape[-1]), self.matrix, bias)
        return out.contiguous().view(*values.shape[:-1], out.shape[1])


def block_size(kept: Tensor) -> int | None:
    """The largest side of square blocks that hold the weights in `kept` with few zeros."""
    for side in (64, 32, 16):
        if kept.shape[0] % side == kept.shape[1] % side == 0:
            blocks = kept.view(torch.uint8).view(len(kept) // side, side, -1, side).amax((1, 3))
            if int(blocks.count_nonzero()) * side**2 <= 1.25 * int(kept.count_nonzero()):
                return side
    return None


def is_two_of_four(kept: Tensor) -> bool:
    whole = kept.shape[0] % 64 == kept.shape[1] % 64 == 0
    return whole and bool((kept.view(-1, 4).sum(1) <= 2).all())


def _sparse_matrix(starts: Tensor, columns: Tensor, kept: Tensor, shape: list[int]) -> Tensor:
    layout = torch.sparse_csr if kept.ndim == 1 else torch.sparse_bsr
    return torch.sparse_compressed_tensor(
        starts, columns, kept, shape, layout=layout, device=kept.device, check_invariants=False
    )


def _sparse_product(
    rows: Tensor, starts: Tensor, columns: Tensor, kept: Tensor, shape: list[int]
) -> Tensor:
    out = rows.new_empty(len(rows), shape[0])
    if kept.ndim == 1 and rows.is_cpu and len(rows) >= _FEW_ROWS:
        # A row of the product is a weighted bag of inputs. That kernel is 3x faster than MKL's CSR,
        # on a tile of inputs that stays in the cache.
        bags: Any = {"mode": "sum", "per_sample_weights": kept, "include_last_offset": True}
        for tile, target in zip(rows.split(_TILE), out.split(_TILE), strict=True):
            target.copy_(F.embedding_bag(columns, tile.T.contiguous(), starts, **bags).T)
        return out
    matrix = _sparse_matrix(starts, columns, kept, shape)
    if len(rows) == 1 and kept.ndim == 1:
        return matrix.mv(rows[0].contiguous())[None]
    return out.copy_((matrix @ rows.T).T) if len(rows) else out


torch.library.define(
    "sparsefn::sparse_product",
    "(Tensor rows, Tensor starts, Tensor columns, Tensor kept, int[] shape) -> Tensor",
)
torch.library.impl("sparsefn::sparse_product", "default", _sparse_product)
torch.library.register_fake(
    "sparsefn::sparse_product", lambda rows, *rest: rows.new_empty(rows.shape[0], rest[-1][0])
)
