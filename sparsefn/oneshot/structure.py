"""What a model's operations say about its layers: when each runs, and what its output is added to."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from sparsefn.models.graph import Operation

UNCHANGED = frozenset("view reshape contiguous to type_as dropout clone".split())
"""Operations that leave each value, and their order, as they are."""


def running_times(operations: list[Operation]) -> dict[str, list[int]]:
    """For each layer, the places in `operations` where it runs."""
    times = collections.defaultdict(list)
    for at, operation in enumerate(operations):
        if operation.kind == "output":
            times[operation.weight].append(at)
    return dict(times)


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
