"""Which kernels can run a layer, fastest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.matmul import LARGE, has_bfloat16, has_int8, has_narrow_int8
from sparsefn.export.integers import can_saturate, integers, is_integer, is_static_integer
from sparsefn.export.torch import quantized_kernels as quantized
from sparsefn.export.torch import sparse_kernels as sparse
from sparsefn.export.torch import weight_only
from sparsefn.export.torch.convolution import Int8Convolution
from sparsefn.export.torch.rounding import Rounding
from sparsefn.formats.compressed import Compressed

Build = Callable[[], nn.Module]
DENSE = "dense"
# The density below which a sparse product beats each rival, at 1 row and at 256.
_BEATS_INT8, _BEATS_WEIGHT_ONLY, _BEATS_FLOAT = 0.04, 0.1, 0.25


def candidates(layer: nn.Module, leaf: Compressed) -> dict[str, Build | None]:
    """By name, how to build each. "dense" is the layer as it was, and is always there."""
    if type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return dict(_for_convolution(layer, leaf))
    if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":
        return dict(_for_matrix(leaf, transposed=type(layer) is not nn.Linear))
    if (
        type(layer) is nn.Embedding
        and layer.max_norm is None
        and leaf.format
        and not leaf.needs_mask
    ):
        return {"lookup": lambda: quantized.Lookup(leaf), DENSE: None}
    return {DENSE: None}


def _for_convolution(layer: Any, leaf: Compressed) -> Iterator[tuple[str, Build | None]]:
    weight, inputs = integers(leaf), leaf.activations.get("input")
    if (
        weight is not None
        and inputs is not None
        and (codes := weight.centred()) is not None
        and is_static_integer(inputs)
        and leaf.values.is_cpu
        and has_narrow_int8()
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        # oneDNN fails on a window that holds mostly padding.
        and all(
            2 * p <= d * (k - 1) + 1
            for p, d, k in zip(layer.padding, layer.dilation, layer.kernel_size, strict=True)
        )
    ):
        halved = not has_int8(codes.device) and can_saturate(codes)
        if layer.groups == 1 or not halved:
            yield "int8", lambda: Int8Convolution(weight, Rounding(inputs), layer, halved)
    yield DENSE, None


def _for_matrix(leaf: Compressed, transposed: bool) -> Iterator[tuple[str, Build | None]]:
    # A glob takes every matrix to have its outputs first, so its scales may lie the wrong way.
    rivals = list(_integer_kernels(leaf)) if leaf.layout.transposed == transposed else []
    matrix = leaf.dense().T if transposed else leaf.dense()
    skipping = list(_sparse_kernels(matrix.contiguous()))
    limit = _BEATS_FLOAT
    if rivals:
        limit = _BEATS_INT8 if rivals[0][0] == "int8" else _BEATS_WEIGHT_ONLY
    if int(matrix.count_nonzero()) <= limit * matrix.numel() * (1 + 1e-2) and matrix.is_cpu:
        yield from skipping
    yield from rivals
    if fits_bfloat16(matrix):
        yield "bfloat16 weights", lambda: weight_only.Bfloat16Weights(matrix)
    if not matrix.is_cpu:
        yield from (kernel for kernel in skipping if kernel[0] != "csr")
    yield DENSE, None
    yield from skipping


def fits_bfloat16(matrix: Tensor) -> bool:
    """Whether a large float32 matrix holds only bfloat16 values, and the CPU multiplies those."""
    suits = matrix.dtype == torch.float32 and matrix.is_cpu and has_bfloat16(matrix.device)
    return suits and matrix.numel() >= LARGE and torch.equal(matrix.bfloat16().float(), matrix)


def _integer_kernels(leaf: Compressed) -> Iterator[tuple[str, Build]]:
    weight, inputs, device = integers(leaf), leaf.activations.get("input"), leaf.values.device
    if weight is None or leaf.dtype == torch.float64:
        return
    if (
        weight.group is None
        and inputs is not None
        and inputs.format is not None
        and is_integer(inputs.format)
        and inputs.format.group is None
        and has_int8(device)
        and weight.codes.shape[1] < 2**15  # so that no sum overflows
        and (device.type == "cpu" or not any(size % 8 for size in weight.codes.shape))
    ):
        yield "int8", lambda: quantized.Int8Linear(weight, Rounding(inputs))
    if device.type != "cpu":
        return
    if weight.bits <= 4 and (block := weight.block_among(weight_only.INT4_BLOCKS)):
        yield "int4 weights", lambda: weight_only.Int4Weights(weight, block)
    if weight.group is None:
        yield "int8 weights", lambda: weight_only.Int8Weights(weight)


def _sparse_kernels(matrix: Tensor) -> Iterator[tuple[str, Build]]:
    kept = matrix != 0
    if matrix.dtype == torch.float64 or not 0 < 2 * int(kept.count_nonzero()) <= kept.numel():
        return
    halved = matrix.is_cuda and matrix.itemsize == 2
    if halved and torch.cuda.get_device_capability(matrix.device) >= (8, 0):  # noqa: SIM102
        if sparse.is_two_of_four(kept) and not sparse.block_size(kept):
            yield "2:4", lambda: sparse.TwoOfFour(matrix)
    yield "csr", lambda: sparse.Sparse(matrix, None)
    if side := sparse.block_size(kept):
        yield "bsr", lambda: sparse.Sparse(matrix, side)
