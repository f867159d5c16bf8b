"""Making int8 products right on every CPU.

Without VNNI, x86 adds each two neighbouring products of uint8 inputs and int8 weights in 16 bits, and
the sum saturates. It cannot if no two neighbouring codes add up to more than 128. So an output that has
a larger pair is narrowed: its codes are rounded again, to a coarser step. uint8 weights are exact on
every CPU, but their kernels take a third longer.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sparsefn.export.onnx.graphs import Builder, Graph, Value
from sparsefn.export.onnx.weights import Int8Weight

_LARGEST_SUM = 2**15 - 1
_RARE = 0.05  # of an output's pairs
_USUAL = 0.7  # of the way from zero to the top code. Two neighbouring inputs seldom both pass it


def narrowing(codes: Tensor, zero: int, top: int) -> Tensor | None:
    """What to multiply each output's codes by, for inputs with codes up to `top`. None if all are safe.

    Rounding again undoes a solver's work. So where large pairs are rare, they may saturate on inputs
    near the top, which loses less.
    """
    rows = codes.movedim(1, -1).flatten(1).short()  # kernels have the channels last
    pairs = (rows[:, :-1] + rows[:, 1:]).abs()
    if codes.shape[1] % 2 == 0:  # else kernels differ in where they pad
        pairs = pairs[:, ::2]
    if not pairs.numel():
        return None
    safe, usual = (_LARGEST_SUM // max(int(x), 1) for x in (top, zero + _USUAL * (top - zero)))
    limit = torch.where((pairs > safe).sum(1) <= _RARE * pairs.shape[1], usual, safe)
    largest = pairs.amax(1)
    factors = torch.where(largest > limit, (limit - 1) / largest, 1.0)  # rounding may add 1
    return factors if (factors < 1).any() else None


def signed_where_safe(op: Builder, saturates: Value, weight: Int8Weight, axis: int) -> Value:
    """Dequantizes uint8 codes. A CPU that does not saturate takes them as int8, for the faster kernel."""
    assert weight.signed is not None

    def branch(codes: Value, zero: Value) -> Graph:
        return op.subgraph(
            [], lambda: [op("DequantizeLinear", codes, weight.scale, zero, axis=axis)]
        )

    unsigned, signed = branch(weight.codes, weight.zero), branch(*weight.signed)
    return op("If", saturates, then_branch=unsigned, else_branch=signed)


def saturation_probe(op: Builder) -> Value:
    """Whether the CPU that loads the file saturates. ONNX Runtime folds this to a constant."""
    inputs = op.constant(np.full((4, 4), 255, np.uint8), "saturation/inputs")
    weights = op.constant(np.full((4, 4), 127, np.int8), "saturation/weights")
    total = op("ReduceMin", op("MatMulInteger", inputs, weights), keepdims=0)
    return op("Less", total, op.constant(np.int32(4 * 255 * 127), "saturation/sum"))
