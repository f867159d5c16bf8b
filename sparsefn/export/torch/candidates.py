"""Which kernels can run a layer, fastest first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.matmul import LARGE, has_bfloat16, has_int8, has_narrow_int8
from sparsefn.export.integers import (
    IntegerWeight,
    integer_weight,
    is_integer,
    is_static_integer,
    only_rounds_finely,
    trained_limits,
)
from sparsefn.export.torch import quantized_kernels as quantized
from sparsefn.export.torch import sparse_kernels as sparse
from sparsefn.export.torch import weight_only
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.costs import int8_is_faster
from sparsefn.export.torch.int8_convolution import Int8Convolution, even_padding
from sparsefn.export.torch.saturation import split_codes
from sparsefn.formats.compressed import Compressed
from sparsefn.models.huggingface import is_conv1d
from sparsefn.torch_compat import kernels

# The density below which a sparse product beats each other kernel, at 1 row and at 256.
_BEATS_INT8, _BEATS_WEIGHT_ONLY, _BEATS_FLOAT = 0.04, 0.1, 0.25
_USUAL_ROWS = 64


class Kernel(NamedTuple):
    """A way to run one layer.

    Attributes:
        build: makes the module that holds the weight. With None the layer stays as it is.
        is_available: whether this build of torch has the operators that it needs.
    """

    name: str
    build: Callable[[], nn.Module] | None
    is_available: bool = True

    def built_once(self) -> Kernel:
        """The same kernel for several copies of a model, which then share its module."""
        return self if self.build is None else self._replace(build=functools.cache(self.build))


DENSE = Kernel("dense", None)


def candidates(layer: nn.Module, leaf: Compressed, may_skip_rounding: bool) -> list[Kernel]:
    """The kernels that fit `layer` with the weight `leaf`. `DENSE` is always among them.

    With `may_skip_rounding`, a layer with 8-bit inputs runs in float if that is faster.
    """
    if type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return [*_convolution_kernels(layer, leaf, may_skip_rounding), DENSE]
    if type(layer) is nn.Linear or is_conv1d(layer):
        return list(_linear_kernels(leaf, is_conv1d(layer), may_skip_rounding))
    is_plain_table = type(layer) is nn.Embedding and layer.max_norm is None
    if is_plain_table and leaf.format and not leaf.needs_mask:
        return [Kernel("lookup", lambda: quantized.Lookup(leaf)), DENSE]
    return [DENSE]


def inner_candidates(host: nn.Module, leaf: Compressed, may_skip_rounding: bool) -> list[Kernel]:
    """The kernels for a weight of an attention or a recurrent layer."""
    found = [] if leaf.layout.transposed else list(_integer_kernels(leaf, may_skip_rounding))
    int8 = [kernel for kernel in found if kernel.name == "int8"]
    is_slower = bool(int8) and found[0].name == "float"
    if not isinstance(host, nn.MultiheadAttention):  # each step is then a call from Python
        width: Any = host.hidden_size
        is_slower = not int8_is_faster(1, leaf.shape[0] * width, width, leaf.shape[0], None)
    return [DENSE, *int8] if is_slower else [*int8, DENSE]


def fits_bfloat16(matrix: Tensor) -> bool:
    """Whether a large float32 matrix holds only bfloat16 values, and the CPU multiplies those."""
    suits = matrix.dtype == torch.float32 and matrix.is_cpu and has_bfloat16(matrix.device)
    return suits and matrix.numel() >= LARGE and torch.equal(matrix.bfloat16().float(), matrix)


def _convolution_kernels(layer: Any, leaf: Compressed, may_skip_rounding: bool) -> Iterator[Kernel]:
    weight, inputs = integer_weight(leaf), leaf.activations.get("input")
    if (
        weight is not None
        and inputs is not None
        and (codes := weight.centred()) is not None
        and is_static_integer(inputs)
        and leaf.values.is_cpu
        and has_narrow_int8()
        and (padding := even_padding(layer)) is not None
        # oneDNN fails on a window that holds mostly padding.
        and all(
            2 * p <= d * (k - 1) + 1
            for p, d, k in zip(padding, layer.dilation, layer.kernel_size, strict=True)
        )
    ):
        options = layer, trained_limits(leaf), may_skip_rounding
        yield Kernel(
            "int8",
            lambda: Int8Convolution(weight, ActivationQuantizer(inputs), *options),
            kernels.has_int8_convolution(codes.device),
        )


def _linear_kernels(
    leaf: Compressed, transposed: bool, may_skip_rounding: bool
) -> Iterator[Kernel]:
    # A glob takes every matrix to have its outputs first, so its scales may lie the wrong way.
    integer = (
        list(_integer_kernels(leaf, may_skip_rounding))
        if leaf.layout.transposed == transposed
        else []
    )
    matrix = leaf.dense().T if transposed else leaf.dense()
    skip_zeros = list(_sparse_kernels(matrix.contiguous()))
    limit = _BEATS_FLOAT
    if rivals := [kernel.name for kernel in integer if kernel.is_available]:
        limit = _BEATS_INT8 if rivals[0] == "int8" else _BEATS_WEIGHT_ONLY
    if int(matrix.count_nonzero()) <= limit * matrix.numel() * (1 + 1e-2) and matrix.is_cpu:
        yield from skip_zeros
    yield from integer
    if fits_bfloat16(matrix):
        yield Kernel("bfloat16 weights", lambda: weight_only.Bfloat16Weights(matrix))
    if not matrix.is_cpu:
        yield from (kernel for kernel in skip_zeros if kernel.name != "csr")
    yield DENSE
    yield from skip_zeros  # slower than dense, so only on request


def _integer_kernels(leaf: Compressed, may_skip_rounding: bool) -> Iterator[Kernel]:
    weight, inputs, device = integer_weight(leaf), leaf.activations.get("input"), leaf.values.device
    if weight is None or leaf.dtype == torch.float64:
        return
    if (
        weight.group is None
        and inputs is not None
        and inputs.format is not None
        and is_integer(inputs.format)
        and inputs.format.group is None
        and (has_narrow_int8() if device.type == "cpu" else has_int8(device))
        and weight.codes.shape[1] < 2**15  # so that no sum overflows
        and (device.type == "cpu" or not any(size % 8 for size in weight.codes.shape))
    ):
        if (
            may_skip_rounding
            and only_rounds_finely(inputs)
            and _float_is_faster(weight, inputs.dynamic is not None)
        ):
            yield Kernel(
                "float", lambda: quantized.FloatLinear(_matrix(leaf), trained_limits(leaf))
            )
        yield Kernel(
            "int8",
            lambda: quantized.Int8Linear(weight, ActivationQuantizer(inputs)),
            kernels.has_int8_linear(device),
        )
    if device.type != "cpu":
        return
    if weight.bits <= 4 and (block := weight.best_block(weight_only.INT4_BLOCKS)):
        available = weight_only.has_int4_kernel()
        yield Kernel("int4 weights", lambda: weight_only.Int4Weights(weight, block), available)
    if weight.group is None:
        available = kernels.has_int8_weight_linear(device)
        yield Kernel("int8 weights", lambda: weight_only.Int8Weights(weight), available)


def _float_is_faster(weight: IntegerWeight, is_dynamic: bool) -> bool:
    centred, (outputs, inputs) = weight.centred(), weight.codes.shape
    if not (weight.codes.is_cpu and kernels.has_int8_linear(weight.codes.device)):
        return False
    _, remainder = split_codes(weight.codes if centred is None else centred)
    return not int8_is_faster(_USUAL_ROWS, inputs * outputs, inputs, outputs, remainder, is_dynamic)


def _matrix(leaf: Compressed) -> Tensor:
    return leaf.dense().T if leaf.layout.transposed else leaf.dense()


def _sparse_kernels(matrix: Tensor) -> Iterator[Kernel]:
    kept = matrix != 0
    if matrix.dtype == torch.float64 or not 0 < 2 * int(kept.count_nonzero()) <= kept.numel():
        return
    side = sparse.block_size(kept)
    is_half = matrix.is_cuda and matrix.itemsize == 2
    has_sparse_cores = is_half and torch.cuda.get_device_capability(matrix.device) >= (8, 0)
    if has_sparse_cores and sparse.is_two_of_four(kept) and not side:
        yield Kernel("2:4", lambda: sparse.SemiStructuredLinear(matrix))
    yield Kernel("csr", lambda: sparse.SparseLinear(matrix, None))
    if side:
        yield Kernel("bsr", lambda: sparse.SparseLinear(matrix, side))
