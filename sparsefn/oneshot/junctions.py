"""Where the features of an activation can be rescaled, by changing leaves on both sides of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves
from sparsefn.models.graph import Operation
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.structure import (
    LINEAR,
    PRODUCT,
    UNCHANGED,
    Gain,
    gain_of,
    used_once,
    value_users,
)
from sparsefn.oneshot.value_heads import value_heads

_READING = LINEAR | {"matmul", "__matmul__"}


class Junction(NamedTuple):
    """The layers that read an activation, and the leaves that scale each feature of it.

    Attributes:
        sources: a norm's gain and bias, or a layer's weight and bias.
        rows: the output of the sources that each feature comes from.
    """

    readers: list[str]
    sources: list[Gain]
    rows: Tensor


def junctions(data: Calibration, params: Leaves, layouts: Mapping[str, Layout]) -> list[Junction]:
    """Those whose layers are all in `layouts`, and whose leaves have no other use."""
    once = used_once(data.operations) & params.keys()
    found = [
        Junction([one.reader.weight], [*map(Gain, one.writer.leaves)], one.rows.flatten())
        for one in value_heads(data)
    ]

    def fits(junction: Junction) -> bool:
        readers, sources, width = (
            junction.readers,
            [g.name for g in junction.sources],
            len(junction.rows),
        )
        return (
            once.issuperset([*readers, *sources])
            and all(
                n in layouts and layouts[n].features(params[n].shape)[1] == width for n in readers
            )
            and all(n in layouts or params[n].ndim == 1 for n in sources)
            and any(params[n].ndim == 2 for n in readers)
        )

    return list(filter(fits, [*found, *_after_products(data.operations, layouts)]))


def _after_products(
    operations: list[Operation], layouts: Mapping[str, Layout]
) -> Iterator[Junction]:
    for operation in operations:
        if not (readers := _readers(operation, layouts)):
            continue
        rows = torch.arange(operation.shapes[-1][-1], device="cpu")
        if gains := gain_of(operation):
            yield Junction(readers, gains, rows)
        elif ungated := _ungated_layer(operation):
            layer, part = ungated
            yield Junction(readers, [*map(Gain, layer.leaves)], rows + part * len(rows))


def _readers(
    operation: Operation, layouts: Mapping[str, Layout], routed: bool = False
) -> list[str]:
    """The linear layers that read this result, or none if anything else does.

    Only a whole stack of experts may read `routed` rows, as a separate one may not have run.
    """
    found = []
    for user in value_users(operation):
        if user is None:
            return []
        if user.kind == "output":
            stacked = user.weight in layouts and layouts[user.weight].stack_axis
            more = [user.weight] if stacked or (user.name in _READING and not routed) else []
        elif user.name in UNCHANGED or user.name == "__getitem__":
            more = _readers(user, layouts, routed or user.name not in UNCHANGED)
        else:
            more = []
        if not more:
            return []
        found += more
    return found


def _ungated_layer(product: Operation) -> tuple[Operation, int] | None:
    """The layer that a gated product scales with, and which part of its outputs that is."""
    sides = zip(product.operands, product.parts, product.shapes, strict=False)
    for side, part, shape in sides if product.name in PRODUCT else ():
        if not isinstance(side, Operation) or shape != product.shapes[-1]:
            continue
        is_half = side.name == "chunk" and len(side.users) == 2
        layer = side.operands[0] if is_half else side
        if (
            isinstance(layer, Operation)
            and (layer.name, layer.kind) == ("linear", "output")
            and layer.weight in layer.leaves
            and layer.only_user
            and layer.shapes[-1][-1] == (1 + is_half) * shape[-1]
        ):
            return layer, part
    return None
