"""torch's private low-precision kernels, each with a probe that says whether this torch has it.

A probe runs its kernel once on a few ones and checks the sum, so it also notices a changed signature.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

ByteGrid = tuple[float, int]
"""The scale and the zero point of a uint8 tensor."""
PostOp = tuple[str, list[float], str]
"""oneDNN's name for an activation function, its numbers, and its variant."""
NO_POST_OP: PostOp = ("none", [], "")
T = TypeVar("T")

_SIZE = 64  # of a probe's matrices: a multiple of what every kernel needs
_derived: Any = WeakIdKeyDictionary()


class Geometry(NamedTuple):
    """The arguments of a convolution that follow its bias."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


class Packed(NamedTuple):
    """int8 codes in oneDNN's layout, and their zero points."""

    codes: Tensor
    zeros: Tensor


POINTWISE = Geometry([1, 1], [0, 0], [1, 1], 1)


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


def pack_linear(codes: Tensor) -> Packed:
    return Packed(torch.ops.onednn.qlinear_prepack(codes, None), _zero_points(codes))


def onednn_linear(rows: Tensor, packed: Packed, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ codes.T * scale + bias` for uint8 `rows` and int8 codes, as float32."""
    out: Tensor = torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, packed.codes, scale, packed.zeros, bias, 1.0, 0, torch.float32, "none", [], ""
    )
    return out


def pack_convolution(codes: Tensor, geometry: Geometry, shape: Sequence[int]) -> Packed:
    """`shape` is that of a typical input."""
    ones = torch.ones(len(codes))
    packed = torch.ops.onednn.qconv_prepack(codes, ones, 1.0, 0, *geometry, list(shape))
    return Packed(packed, _zero_points(codes))


def onednn_convolution(
    inputs: Tensor,
    packed: Packed,
    scale: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    post_op: PostOp = NO_POST_OP,
    out_grid: ByteGrid | None = None,
) -> Tensor:
    """A convolution of uint8 `inputs` and int8 codes. It gives float32, or uint8 on `out_grid`."""
    result = (1.0, 0, torch.float32) if out_grid is None else (*out_grid, None)
    out: Tensor = torch.ops.onednn.qconv_pointwise(
        inputs, 1.0, 0, packed.codes, scale, packed.zeros, bias, *geometry, *result, *post_op
    )
    return out


def pack_float_convolution(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Tensor:
    stride, padding, *rest = geometry
    weight = weight.contiguous(memory_format=torch.channels_last)
    reorder = torch.ops.mkldnn._reorder_convolution_weight
    packed: Tensor = reorder(weight, padding, stride, *rest, list(shape))
    return packed


def float_convolution(
    inputs: Tensor, packed: Tensor, bias: Tensor | None, geometry: Geometry, post_op: PostOp
) -> Tensor:
    """A float32 convolution of images, which come out with their channels last."""
    stride, padding, dilation, groups = geometry
    out: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
        inputs, packed, bias, padding, stride, dilation, groups, *post_op
    )
    return out


def round_to_bytes(values: Tensor, step: float, zero: int) -> Tensor:
    """`values / step + zero` as uint8, in one pass. Call `has_byte_rounding` first."""
    rounded = torch.quantize_per_tensor(values, step, zero, torch.quint8)
    codes = torch.empty(0, dtype=torch.uint8, device=values.device)
    return codes.set_(rounded.untyped_storage(), 0, rounded.shape, rounded.stride())


def derived(source: Tensor, make: Callable[[], T]) -> T:
    """`make()`, which is kept for as long as `source` lives and is not written to.

    A module can neither copy nor save a tensor in oneDNN's layout, so it is kept here.
    """
    version, known = 0 if source.is_inference() else source._version, _derived.get(source)
    if known is None or known[0] != version:
        known = _derived[source] = version, make()
    return known[1]  # type: ignore[no-any-return]


def _zero_points(codes: Tensor) -> Tensor:
    return torch.zeros(len(codes), dtype=torch.int64)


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
    packed = pack_linear(_ones(torch.int8))
    return torch.cat([out, onednn_linear(_ones(torch.uint8), packed, torch.ones(_SIZE), None)])


@_probe
def has_int8_convolution(device: torch.device) -> Tensor:
    return _pointwise(1, 1)


@_probe
def has_exact_int8(device: torch.device) -> Tensor:
    """Without VNNI, or if oneDNN is told not to use it, the sum of two products saturates at 16 bits."""
    rows, packed = 255 * _ones(torch.uint8), pack_linear(127 * _ones(torch.int8))
    sums = onednn_linear(rows, packed, torch.ones(_SIZE), None)
    return torch.cat([sums, _pointwise(255, 127).flatten(1)]) / (255 * 127)


def _pointwise(value: int, code: int) -> Tensor:
    inputs, codes = value * _ones(torch.uint8), code * _ones(torch.int8)
    packed = pack_convolution(codes[..., None, None], POINTWISE, (_SIZE, _SIZE, 1, 1))
    return onednn_convolution(inputs[..., None, None], packed, torch.ones(_SIZE), None, POINTWISE)


@_probe
def has_float_convolution(device: torch.device) -> Tensor:
    ones = _ones(torch.float32)[..., None, None]
    packed = pack_float_convolution(ones, POINTWISE, ones.shape)
    return float_convolution(ones, packed, None, POINTWISE, NO_POST_OP)


@_probe
def has_byte_rounding(device: torch.device) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch says once that it will remove this
        return round_to_bytes(_ones(torch.float32), 2 / _SIZE, _SIZE // 2)


@_probe
def has_int4_weight_linear(device: torch.device) -> Tensor:
    grid = torch.tensor([1, 0], dtype=torch.bfloat16).repeat(1, _SIZE, 1)
    return int4_weight_linear(_ones(torch.bfloat16), pack_int4(9 * _ones(torch.int32)), _SIZE, grid)


@_probe
def has_int8_weight_linear(device: torch.device) -> Tensor:
    rows = _ones(torch.bfloat16)
    return int8_weight_linear(rows, _ones(torch.int8), rows[0])
