"""Storing an integer weight in a graph, in the form that each kernel takes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.export.integers import IntegerWeight
from sparsefn.export.onnx.graphs import Builder, Value
from sparsefn.formats.packing import pack


class Int8Weight(NamedTuple):
    """The operands of an int8 kernel. `for_cpu(function)` picks a vector that depends on the scales."""

    codes: Value
    scale: Value
    zero: Value
    for_cpu: Callable[[Callable[[Tensor], Tensor], str], Value]
    signed: (
        tuple[Value, Value] | None
    )  # the codes and zero points as stored, if the kernel takes uint8


def decoded(
    op: Builder, key: str, weight: IntegerWeight, *, transposed: bool, at_load: bool = False
) -> Value:
    """The weight in floats. ONNX Runtime folds this as it loads, but would not fold a DequantizeLinear.

    OpenVINO keeps the codes and decodes them as it multiplies, unless it must do so `at_load`.
    """

    def stored(part: str, tensor: Tensor) -> Value:
        tensor = tensor.view(*tensor.shape, *[1] * (weight.codes.ndim - tensor.ndim))
        value = op.constant(tensor.transpose(0, 1) if transposed else tensor, f"{key}:{part}")
        if part == "codes" or weight.group is None:
            return value
        groups = torch.arange(weight.codes.shape[1], dtype=torch.int32) // weight.group
        index = op.constant(groups, f"groups/{len(groups)}/{weight.group}")
        return op("Gather", value, index, axis=int(not transposed))

    codes = stored("codes", weight.codes)
    levels = op.cast(op.cast(codes, "INT32") if at_load else codes, "FLOAT")
    if weight.zero is not None:
        levels = op("Sub", levels, op.cast(stored("zero", weight.zero), "FLOAT"))
    return op("Mul", levels, stored("scale", weight.scale))


def int8_weight(
    op: Builder,
    key: str,
    weight: IntegerWeight,
    *,
    unsigned: bool = False,
    narrowing: Tensor | None = None,
    saturates: Value | None = None,
) -> Int8Weight:
    """A weight with a scale for each output. A matrix is stored as `[inputs, outputs]`.

    Its codes are multiplied by `narrowing` where `saturates` is true, or always if that is None.
    """
    codes, scale = weight.codes, weight.scale[:, 0]
    zero = torch.zeros(len(codes), dtype=torch.int8) if weight.zero is None else weight.zero[:, 0]
    by_output = (-1, *[1] * (codes.ndim - 1))
    if narrowing is not None and saturates is None:
        codes = (codes * narrowing.view(by_output)).round().to(torch.int8)
        scale, narrowing = scale / narrowing, None
    stored = op.constant(codes.T if codes.ndim == 2 else codes, f"{key}:codes")

    def for_cpu(function: Callable[[Tensor], Tensor], part: str) -> Value:
        exact = op.constant(function(scale), f"{key}:{part}")
        if narrowing is None:
            return exact
        narrowed = op.constant(function(scale / narrowing), f"{key}:narrowed_{part}")
        return op("Where", saturates, narrowed, exact)

    if narrowing is not None:
        factors = op.constant(
            narrowing.view(by_output if codes.ndim > 2 else -1), f"{key}:narrowing"
        )
        levels = op("Mul", op.cast(stored, "FLOAT"), op("Where", saturates, factors, 1.0))
        stored = op.cast(op("Round", levels), "INT8")
        stored.name = f"{key}:{stored.name}"  # the layer is known by this in the optimized graph
    signed = stored, op.constant(zero, f"{key}:zero")
    stored, zero_point = (as_unsigned(op, x) for x in signed) if unsigned else signed
    scales = for_cpu(lambda scale: scale, "scale")
    return Int8Weight(stored, scales, zero_point, for_cpu, signed if unsigned else None)


def as_unsigned(op: Builder, codes: Value) -> Value:
    """int8 codes plus 128, which the runtime works out as it loads."""
    raised = op.cast(op("Add", op.cast(codes, "INT32"), np.int32(128)), "UINT8")
    raised.name = f"{codes.name}_{raised.name}"
    return raised


def nbits_operands(op: Builder, key: str, weight: IntegerWeight, block: int) -> list[Value]:
    """The codes, scales and any zero points, as `MatMulNBits` takes them."""
    outputs, bits = len(weight.codes), nbits_width(weight)
    codes, scale, zero, *_ = weight.in_blocks(block)

    def packed(levels: Tensor) -> Tensor:
        return pack((levels.short() + 2 ** (bits - 1)).byte(), bits).view(outputs, -1)

    operands = [op.constant(packed(codes).view(outputs, -1, block * bits // 8), f"{key}:codes")]
    if weight.group is None:  # the file holds each scale once
        once = op.constant(weight.scale, f"{key}:scale")
        operands.append(op("Expand", once, np.array(scale.shape)))
    else:
        operands.append(op.constant(scale, f"{key}:scale"))
    if zero is not None:
        whole_bytes = F.pad(zero, (0, -zero.shape[1] % (8 // bits)))
        operands.append(op.constant(packed(whole_bytes), f"{key}:zero"))
    return operands


def nbits_width(weight: IntegerWeight) -> int:
    return 4 if weight.bits <= 4 else 8


def centred(weight: IntegerWeight) -> IntegerWeight:
    """The weight without zero points, if its codes then still fit int8."""
    codes = weight.centred()
    return weight if codes is None else weight._replace(codes=codes, zero=None)


def with_positive_scales(weight: IntegerWeight) -> IntegerWeight:
    """A symmetric weight with the sign of each scale moved into its codes. -128 becomes 127."""
    signs = weight.scale.sign().view(-1, *[1] * (weight.codes.ndim - 1))
    scale = weight.scale.abs().where(weight.scale != 0, 1.0)  # under a BatchNorm with no gain
    codes = (weight.codes * signs).clamp(max=127).to(torch.int8)
    return weight._replace(codes=codes, scale=scale)
