"""Working on one rank's part of a DTensor, in whole blocks."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from sparsefn.base.collectives import ProcessGroup, all_reduce
from sparsefn.base.layout import Block, Layout


def is_sharded(leaf: Any) -> bool:
    """Whether it is a DTensor. No program has one before it has imported them, which is slow."""
    if type(leaf) is Tensor or torch.compiler.is_compiling():
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(leaf, module.DTensor)


def require_unsharded(leaves: Mapping[str, Any], what: str) -> None:
    if sharded := [name for name, leaf in leaves.items() if is_sharded(leaf)]:
        raise ValueError(
            f"{what} needs whole leaves, and {sharded[0]!r} is a DTensor. Use data parallelism."
        )


def local_shard(leaf: Any) -> Tensor:
    found: Tensor = leaf.to_local() if is_sharded(leaf) else leaf
    return found


def gather_full(leaf: Any) -> Tensor:
    found: Tensor = leaf.full_tensor() if is_sharded(leaf) else leaf
    return found


def sum_over_shards(measure: Callable[[Tensor], Tensor], leaves: Iterable[Any]) -> Tensor:
    """The sum of `measure` over every part of every leaf, by one reduction for each mesh."""
    sums: dict[Any, Tensor] = {}
    for leaf in map(reduce_partial, leaves):
        mesh, value = leaf.device_mesh if is_sharded(leaf) else None, measure(local_shard(leaf))
        counted = mesh is None or Shard(leaf, tuple(leaf.placements)).counts
        sums[mesh] = sums.get(mesh, 0) + (value if counted else torch.zeros_like(value))
    return torch.stack(
        [x if mesh is None else all_reduce(x, mesh.get_all_groups()) for mesh, x in sums.items()]
    ).sum(0)


def reduce_partial(leaf: Any) -> Any:
    """A gradient may still be a sum that the ranks have yet to take."""
    if not is_sharded(leaf) or not any(place.is_partial() for place in leaf.placements):
        return leaf
    return leaf.redistribute(
        placements=[_replicated() if p.is_partial() else p for p in leaf.placements]
    )


def shard_like(values: Any, leaf: Any) -> Tensor:
    """`values`, a DTensor or the same plain tensor on every rank, sharded as `leaf` is."""
    if not is_sharded(leaf):
        return cast("Tensor", values)
    if not is_sharded(values):
        values = type(leaf).from_local(values, leaf.device_mesh, run_check=False)
    same = values.placements == leaf.placements
    return cast("Tensor", values if same else values.redistribute(placements=leaf.placements))


def sides_of(shape: Sequence[int], layout: Layout, block: Block) -> tuple[int, ...]:
    """For each axis of a leaf as it is stored, the length that a shard must not cut."""
    _, _, rows, _, columns, _, kernel = layout.tiled_shape(shape, block)
    sides = (
        [1, rows, columns]
        if layout.stack_axis
        else [rows if layout.stack == 1 else shape[0], columns]
    )
    return (*sides, *(size if kernel > 1 else 1 for size in shape[len(sides) :]))[: len(shape)]


@dataclass(frozen=True, eq=False)
class Shard:
    """What this rank holds of `leaf` under `placements`, which may shard it less than its own do."""

    leaf: Any
    placements: tuple[Any, ...]

    @staticmethod
    def of(leaf: Any, sides: Sequence[int]) -> Shard:
        """Sharded along each axis where every rank then has whole blocks of these `sides`."""
        keeps = _uncut(
            tuple(leaf.shape), tuple(leaf.device_mesh.shape), tuple(leaf.placements), tuple(sides)
        )
        return Shard(
            leaf,
            tuple(
                p if keep else _replicated() for p, keep in zip(leaf.placements, keeps, strict=True)
            ),
        )

    @property
    def groups(self) -> list[ProcessGroup]:
        return list(self.leaf.device_mesh.get_all_groups())

    @property
    def counts(self) -> bool:
        """Of the ranks that hold the same part, this is true of one."""
        places = zip(self.placements, self.leaf.device_mesh.get_coordinate(), strict=True)
        return all(at == 0 for place, at in places if place.is_replicate())

    @property
    def indices(self) -> list[Tensor]:
        """For each axis, the indices that this rank holds."""
        mesh = self.leaf.device_mesh
        return [
            _splits(size, axis, tuple(mesh.shape), self.placements)[tuple(mesh.get_coordinate())]
            for axis, size in enumerate(self.leaf.shape)
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    def places(self) -> Tensor:
        """Each of this rank's values' index in the flattened leaf."""
        places = torch.zeros((), dtype=torch.int64, device=self.leaf.device)
        for size, indices in zip(self.leaf.shape, self.indices, strict=True):
            places = places[..., None] * size + indices.to(places.device)
        return places

    def layout(self, layout: Layout) -> Layout:
        return (
            Layout(layout.transposed, max(1, self.shape[0]), True) if layout.stack_axis else layout
        )

    def take(self, values: Any) -> Tensor:
        """This rank's part of something that is shaped like the leaf."""
        if not is_sharded(values):
            values = type(self.leaf).from_local(values, self.leaf.device_mesh, run_check=False)
        if tuple(values.placements) != self.placements:
            values = values.redistribute(placements=self.placements)
        return local_shard(values)

    def give(self, part: Tensor) -> Tensor:
        """The inverse: a DTensor, sharded as the leaf is."""
        return shard_like(self.wrapped(part, self.placements, self.leaf.shape), self.leaf)

    def wrapped(self, part: Tensor, placements: Sequence[Any], shape: Sequence[int]) -> Any:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return type(self.leaf).from_local(
            part.contiguous(),
            self.leaf.device_mesh,
            placements,
            shape=torch.Size(shape),
            stride=strides,
        )


@functools.cache
def _splits(
    size: int, axis: int, mesh: tuple[int, ...], placements: tuple[Any, ...]
) -> dict[tuple[int, ...], Tensor]:
    """By each rank's place in the mesh, the indices along one axis that it holds."""
    held: dict[tuple[int, ...], Tensor] = {
        (): torch.arange(size, device="cpu").view(*[1] * axis, -1)
    }
    for ranks, place in zip(mesh, placements, strict=True):
        cuts = getattr(place, "dim", None) == axis
        held = {
            (*at, rank): part
            for at, indices in held.items()
            for rank, part in enumerate(
                place._split_tensor(indices, ranks, with_padding=False)[0]
                if cuts
                else [indices] * ranks
            )
        }
    return {at: indices.flatten() for at, indices in held.items()}


@functools.cache
def _uncut(
    shape: tuple[int, ...],
    mesh: tuple[int, ...],
    placements: tuple[Any, ...],
    sides: tuple[int, ...],
) -> list[bool]:
    """For each placement, whether it shards the blocks just as it would shard a tensor of them."""

    def fits(axis: int) -> bool:
        size, side = shape[axis], sides[axis]
        blocks = _splits(-(-size // side), axis, mesh, placements)
        spans = {
            at: (own[:, None] * side + torch.arange(side)).flatten() for at, own in blocks.items()
        }
        own = _splits(size, axis, mesh, placements)
        return all(torch.equal(own[at], span[span < size]) for at, span in spans.items())

    return [hasattr(place, "dim") and fits(place.dim) for place in placements]


def _replicated() -> Any:
    return sys.modules["torch.distributed.tensor"].Replicate()
