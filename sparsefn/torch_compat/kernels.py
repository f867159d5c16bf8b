"""torch's private low-precision kernels, each with a probe that says whether this torch has it.

A probe runs its kernel once on a few ones and checks the sum, so it also notices a changed signature.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

ByteGrid = tuple[float, int]
"""The scale and the zero point of a uint8 tensor."""

_SIZE = 64  # of a probe's matrices: a multiple of what every kernel needs
_prepacked: Any = WeakIdKeyDictionary()


def int8_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of two int8 matrices, as int32."""
    return torch._int_mm(left, right)


def pack_int4(nibbles: Tensor) -> Tensor:
    """Packs an int32 matrix of values from 0 to 15, in an order that depends on the CPU."""
    return torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)


def int4_weight_linear(rows: Tensor, packed: Tensor, group: int, grid: Tensor) -> Tensor:
    """`rows @ ((nibbles - 8) * scale + shift).T`, where `grid` is `[groups, outputs, 2]`."""
    return torch._weight_int4pack_mm_for_cpu(rows, packed, group, grid)


def int8_weight_linear(rows: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    """`rows @ codes.T * scale`."""
    return torch._weight_int8pack_mm(rows, codes, scale)


def onednn_linear(
    rows: Tensor, grid: ByteGrid, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Tensor:
    """A linear layer of uint8 `rows` and int8 `codes`, with a float32 result."""
    onednn = torch.ops.onednn
    packed, zeros = _prepack(codes, lambda: onednn.qlinear_prepack(codes, None))
    out: Tensor = onednn.qlinear_pointwise(
        rows, *grid, packed, scale, zeros, bias, 1.0, 0, torch.float32, "none", [], ""
    )
    return out


def onednn_convolution(
    inputs: Tensor,
    grid: ByteGrid,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    geometry: list[Any],
    relu: bool = False,
    out_grid: ByteGrid | None = None,
) -> Tensor:
    """A convolution of uint8 `inputs` and int8 `codes`. It gives float32, or uint8 on `out_grid`.

    `geometry` is the stride, the padding, the dilation and the groups.
    """
    onednn = torch.ops.onednn
    packed, zeros = _prepack(
        codes, lambda: onednn.qconv_prepack(codes, scale, *grid, *geometry, list(inputs.shape))
    )
    result = (1.0, 0, torch.float32) if out_grid is None else (*out_grid, None)
    activation = "relu" if relu else "none"
    out: Tensor = onednn.qconv_pointwise(
        inputs, *grid, packed, scale, zeros, bias, *geometry, *result, activation, [], ""
    )
    return out


def _prepack(codes: Tensor, reorder: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns `codes` in oneDNN's layout, and zero points, until `codes` is next written to.

    They are cached here because a module can neither copy nor save a tensor in that layout.
    """
    version = 0 if codes.is_inference() else codes._version
    known = _prepacked.get(codes)
    if known is None or known[0] != version:
        known = _prepacked[codes] = version, reorder(), torch.zeros(len(codes), dtype=torch.int64)
    return known[1], known[2]


def _probe(run: Callable[[torch.device], Tensor]) -> Callable[[torch.device], bool]:
    @functools.cache
    def works(device: torch.device) -> bool:
        try:
            with device:
                return bool((run(device) == _SIZE).all())
        except (AttributeError, RuntimeError, TypeError):
            return False

    return works


def _ones(dtype: torch.dtype) -> Tensor:
    return torch.ones(_SIZE, _SIZE, dtype=dtype)


@_probe
def has_int8_linear(device: torch.device) -> Tensor:
    out = int8_matmul(_ones(torch.int8), _ones(torch.int8).T)
    if device.type != "cpu":
        return out
    other = onednn_linear(_ones(torch.uint8), (1.0, 0), _ones(torch.int8), torch.ones(_SIZE), None)
    return torch.cat([out, other])


@_probe
def has_int8_convolution(device: torch.device) -> Tensor:
    inputs, codes = (_ones(dtype)[..., None, None] for dtype in (torch.uint8, torch.int8))
    geometry = [[1, 1], [0, 0], [1, 1], 1]
    return onednn_convolution(inputs, (1.0, 0), codes, torch.ones(_SIZE), None, geometry)


@_probe
def has_int4_weight_linear(device: torch.device) -> Tensor:
    grid = torch.tensor([1, 0], dtype=torch.bfloat16).repeat(1, _SIZE, 1)
    return int4_weight_linear(_ones(torch.bfloat16), pack_int4(9 * _ones(torch.int32)), _SIZE, grid)


@_probe
def has_int8_weight_linear(device: torch.device) -> Tensor:
    rows = _ones(torch.bfloat16)
    return int8_weight_linear(rows, _ones(torch.int8), rows[0])
