"""What a model's operations say about its layers: when each runs, and what is before and after it."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from sparsefn.base.layout import Layout
from sparsefn.models.graph import Operation

UNCHANGED = frozenset("view reshape contiguous to type type_as float dropout clone".split())
"""Operations that leave each value, and their order, as they are."""
MOVING = UNCHANGED | frozenset(
    """transpose permute flatten unflatten squeeze unsqueeze expand repeat repeat_interleave
    split chunk unbind __getitem__""".split()
)
"""Operations that only move, copy or leave out values of their first operand."""
LINEAR = frozenset(["linear", "addmm"])
PRODUCT = frozenset(["mul", "__mul__", "__rmul__"])
SUM = frozenset(["add", "add_", "__add__", "__radd__", "__iadd__"])
NORMS = frozenset(["layer_norm", "rms_norm"])


class Gain(NamedTuple):
    """A leaf that scales each feature of an activation, after `offset` is added to it."""

    name: str
    offset: int = 0


def gain_of(operation: Operation) -> list[Gain]:
    """The gain and any bias of a norm, or the vector in a product. Empty if there is no such leaf."""
    pairs = zip(operation.operands, operation.shapes, strict=False)
    vectors = [_as_gain(operand) for operand, shape in pairs if shape == operation.shapes[-1][-1:]]
    gains = [gain for gain in vectors if gain]
    is_whole = operation.name in NORMS | PRODUCT and len(gains) == len(operation.operands) - 1
    return gains if is_whole else []


def _as_gain(source: Operation | str | None) -> Gain | None:
    """Through casts, and the number that some norms add. That it is 1 shows when the model is run."""
    offset = 0
    while isinstance(source, Operation) and source.only_user:
        if source.name in SUM and len(source.operands) == 1:
            offset += 1
        elif source.name not in MOVING:
            return None
        source = source.operands[0]
    return Gain(source, offset) if isinstance(source, str) else None


def value_users(operation: Operation) -> list[Operation | None]:
    """Its users, but for those that take only its dtype or its shape, as `type_as` does."""

    def takes_values(user: Operation) -> bool:
        is_first = user.operands[0] is operation
        return user.name not in ("zeros_like", "new_zeros") and (
            is_first or user.name not in MOVING
        )

    return [user for user in operation.users if user is None or takes_values(user)]


def used_once(operations: list[Operation]) -> set[str]:
    """The leaves that go into just one operation."""
    uses = collections.Counter(name for operation in operations for name in operation.leaves)
    return {name for name, count in uses.items() if count == 1}


def running_times(operations: list[Operation]) -> dict[str, list[int]]:
    """For each layer, the places in `operations` where it runs."""
    times = collections.defaultdict(list)
    for at, operation in enumerate(operations):
        if operation.kind == "output":
            times[operation.weight].append(at)
    return dict(times)


def own_biases(operations: list[Operation]) -> dict[str, str]:
    """For each layer that runs once and adds a bias that nothing else uses, the name of that bias."""
    once, biases = used_once(operations), {}
    for layer in operations:
        is_convolution = layer.name.startswith("conv")
        if (
            layer.kind == "output"
            and layer.weight in once
            and (is_convolution or layer.name in LINEAR)
        ):
            outputs = layer.shapes[-1][1 - len(layer.shapes[1]) if is_convolution else -1]
            for operand, shape in zip(layer.operands, layer.shapes, strict=False):
                if isinstance(operand, str) and operand in once and shape == (outputs,):
                    biases[layer.weight] = operand
    return biases


def reworked_layers(operations: list[Operation], names: Iterable[str]) -> list[str]:
    """Those of `names` that the model uses, but never as the weight of a product."""
    used = {name for operation in operations for name in operation.leaves}
    used -= running_times(operations).keys()
    return [name for name in names if name in used]


def residual_partners(operations: list[Operation]) -> dict[str, str]:
    """For each linear layer that writes to a residual stream, the label of that stream."""
    partners = {}
    for layer in operations:
        if layer.kind != "output" or layer.name.startswith("conv"):
            continue
        last = layer
        while (user := last.only_user) and user.name in UNCHANGED:
            last = user
        if user and user.kind == "add":
            (stream,) = (side for side in user.operands if side is not last)
            if isinstance(stream, Operation) and stream.label:
                partners[layer.weight] = stream.label
    return partners


def feature_axis(layout: Layout | None, side: str) -> int:
    """The axis of a linear layer's "inputs" or "outputs". A vector, with no layout, has only one."""
    return -1 if layout is None or layout.transposed == (side == "outputs") else -2
