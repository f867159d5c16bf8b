"""Making int8 products right on every CPU.

Without VNNI, x86 adds each two neighbouring products of uint8 inputs and int8 weights in 16 bits, and
the sum saturates. It cannot if no two neighbouring codes add up to more than 128. So the outputs that
have such a pair are narrowed: their codes are rounded again to a coarser step, which costs about half
a bit. uint8 weights are exact everywhere, but their kernels are a third slower.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sparsefn.export.onnx.graphs import Builder, Value

_LARGEST_SUM = 2**15 - 1


def narrowing(codes: Tensor, top: int) -> Tensor | None:
    """What to multiply each output's codes by, for inputs of up to `top`. None if all are safe."""
    rows = codes.movedim(1, -1).flatten(1).short()  # kernels have the channels last
    pairs = rows[:, :-1] + rows[:, 1:]
    if codes.shape[1] % 2 == 0:  # else kernels differ in where they pad
        pairs = pairs[:, ::2]
    limit = _LARGEST_SUM // max(top, 1)
    if not pairs.numel() or (largest := pairs.abs().amax(1)).max() <= limit:
        return None
    return torch.where(largest > limit, (limit - 1) / largest, 1.0)  # rounding may add 1


def saturation_probe(op: Builder) -> Value:
    """Whether the CPU that loads the file saturates. ONNX Runtime folds this to a constant."""
    inputs = op.constant(np.full((4, 4), 255, np.uint8), "saturation/inputs")
    weights = op.constant(np.full((4, 4), 127, np.int8), "saturation/weights")
    total = op("ReduceMin", op("MatMulInteger", inputs, weights), keepdims=0)
    return op("Less", total, op.constant(np.int32(4 * 255 * 127), "saturation/sum"))
