"""Which values of an activation matter. A quantizer need not cover the others, and so is finer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sparsefn.export.onnx.graphs import Node, Value, constant_of, operator_of, readers
from sparsefn.export.ranges import FLAT_BELOW, LAG

Limits = tuple[float, float]
UNLIMITED = (-math.inf, math.inf)


def clip_limits(node: Node | None) -> Limits | None:
    """The range that a ReLU or a clip leaves, if it holds zero. None for any other node."""
    if node is None or operator_of(node) not in ("Relu", "Clip"):
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    given = [*node.inputs[1:], None, None][:2]
    found = [
        default if x is None else constant_of(x)
        for x, default in zip(given, UNLIMITED, strict=True)
    ]
    if any(x is None for x in found) or not found[0] <= 0 <= found[1]:
        return None
    return float(found[0]), float(found[1])


def useful_limits(value: Value, read_limits: Callable[[Value], Limits]) -> Limits:
    """The range that `value` can be clipped to with no effect on what follows.

    `read_limits` gives the range that a value's readers clip it to as they round it.
    """
    found = readers(value)
    operators = sorted(map(operator_of, found))
    last: Any = max(found, key=lambda node: operator_of(node) == "Mul", default=None)
    if operators == ["Mul", "Sigmoid"] and {x.producer() for x in last.inputs} == {
        value.producer(),
        *(node for node in found if node is not last),
    }:
        operators = ["SiLU"]
    if len(operators) == 1 and operators[0] in FLAT_BELOW:
        return FLAT_BELOW[operators[0]], read_limits(last.outputs[0])[1] + LAG
    if len(operators) == 1 and (limits := clip_limits(last)):
        low, high = read_limits(last.outputs[0])
        return max(low, limits[0]), min(high, limits[1])
    return read_limits(value)
