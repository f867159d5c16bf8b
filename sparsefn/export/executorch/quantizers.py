"""Where activations are rounded to int8, and on which grids.

XNNPACK runs a layer or an add in static int8 only as `dequantize, operator, ReLU, quantize`, so its
result needs a grid too. That of the layers which read it costs nothing. Any other adds a rounding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sparsefn.export.executorch.layers import Layer, only_user, operation, value_users
from sparsefn.export.integers import byte_offset, is_static_integer
from sparsefn.export.ranges import FLAT_BELOW, LAG

_CLAMPS = ("relu", "relu6", "hardtanh")  # those that run inside a kernel
KEEP_CODES = ("max_pool1d", "max_pool2d", "flatten", "view", "reshape", "permute", "transpose")
_TAILS = {name.lower(): limit for name, limit in FLAT_BELOW.items()}
_MARGIN, _MOST_GAIN = 1.25, 32


class Quantizer(NamedTuple):
    """Rounding to int8, as `(code - zero) * step`. With `factor`, each channel's step is times that."""

    step: float
    zero: int
    factor: Tensor | None = None

    @staticmethod
    def covering(low: float, high: float) -> Quantizer:
        low, high = min(low, 0), max(high, 0)
        step = max(high - low, 1e-12) / 255
        return Quantizer(step, round(-low / step) - 128)

    @property
    def limits(self) -> tuple[float, float]:
        widest = self.step * (1 if self.factor is None else float(self.factor.max()))
        return (-128 - self.zero) * widest, (127 - self.zero) * widest

    def same_as(self, other: Quantizer | None) -> bool:
        plain = other is not None and self.factor is other.factor is None
        return self is other or (plain and self == other)


def input_quantizer(layer: Layer) -> Quantizer | None:
    """The tree's own static grid for the layer's input. Fewer bits use only some of its codes."""
    inputs = layer.leaf.activations.get("input")
    if inputs is None or inputs.format is None or not is_static_integer(inputs):
        return None
    zero = int(inputs.grid.get("zero_point", 0)) + byte_offset(inputs.format) - 128
    steps = inputs.grid["scale"].flatten()
    step = float(steps.max())
    return Quantizer(step, zero, steps / step if len(steps) > 1 else None)


def kernel_end(node: fx.Node) -> fx.Node:
    """The last node of the kernel that starts at `node`. An add can take only a ReLU."""
    user = only_user(node)
    fusable = _CLAMPS[:1] if operation(node) == "add" else _CLAMPS
    return user if user is not None and operation(user) in fusable else node


def readers_quantizer(node: fx.Node, inputs: Mapping[str, Quantizer]) -> Quantizer | None:
    """The one grid of the layers that read `node`, if its only other users are residual adds."""
    found = [
        readers_quantizer(user, inputs) if operation(user) in KEEP_CODES else inputs.get(user.name)
        for user in value_users(node)
        if operation(user) != "add"
    ]
    first = found[0] if found else None
    return first if first is not None and all(map(first.same_as, found)) else None


def result_quantizer(
    node: fx.Node, layer: Layer, span: Tensor | None, inputs: Mapping[str, Quantizer]
) -> Quantizer | None:
    """The grid for the result of a layer's kernel. `span` is its range before any BatchNorm."""
    end = kernel_end(node)
    if is_output(end):
        return None
    reader = readers_quantizer(end, inputs)
    if reader is not None and (reader.factor is None or _commutes(node, end, reader)):
        return reader
    if span is None:
        return None
    span = (span if layer.norm is None else layer.norm.apply(span)).clamp(*_useful(node, inputs))
    lows, highs = span.amin(0), span.amax(0)
    whole = Quantizer.covering(float(lows.min()), float(highs.max()))
    is_added = any(operation(user) == "add" for user in value_users(end))
    if is_added or (end is not node and not _commutes(node, end, whole)):
        return whole
    # Where most channels use little of the range, each is scaled up to fill it. What reads
    # them then runs in float.
    low, high = (max(abs(limit), whole.step) for limit in whole.limits)
    factor = (_MARGIN * torch.maximum(-lows / low, highs / high)).clamp(1 / _MOST_GAIN, 1)
    return whole._replace(factor=factor) if factor.median() < 0.5 else whole


def _commutes(node: fx.Node, end: fx.Node, reader: Quantizer) -> bool:
    """Whether channels may be rescaled before the kernel's clamp, and read as they are after it."""
    if reader.factor is not None and any(operation(x) in KEEP_CODES for x in value_users(end)):
        return False
    low, high = _clamp_limits(end) if end is not node else (0, math.inf)
    return low == 0 and reader.limits[1] <= high * 1.001


def is_output(node: fx.Node) -> bool:
    """Whether the model returns these values with no layer in between."""
    pending, seen = [node], {node}
    while pending:
        for user in value_users(pending.pop()):
            if user.op == "output":
                return True
            mixes = operation(user).startswith(("conv", "linear", "matmul", "addmm"))
            if not mixes and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def _clamp_limits(node: fx.Node) -> tuple[float, float]:
    if operation(node) != "hardtanh":
        return 0, 6 if operation(node) == "relu6" else math.inf
    given: Any = node.args[1:]
    return given[0] if given else -1, given[1] if given[1:] else 1


def _useful(node: fx.Node, inputs: Mapping[str, Quantizer]) -> tuple[float, float]:
    """The range that `node` can be clipped to with no effect on what follows."""
    user = only_user(node)
    if user is None or operation(user) not in (*_CLAMPS, *_TAILS):
        return -math.inf, math.inf
    is_added = any(operation(x) == "add" for x in user.users)
    reader = None if is_added else readers_quantizer(user, inputs)
    most = math.inf if reader is None else reader.limits[1]
    if operation(user) in _TAILS:
        return _TAILS[operation(user)], most + LAG
    low, high = _clamp_limits(user)
    return low, min(high, most)
