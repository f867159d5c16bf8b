"""Working on the local shard of a DTensor, without splitting a block between ranks."""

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
from sparsefn.torch_compat.distributed import split_among_ranks


def is_sharded(leaf: Any) -> bool:
    """Whether `leaf` is a DTensor. It avoids importing `torch.distributed.tensor`, which is slow."""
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
    """The sum of `measure(shard)` over all ranks and leaves, with one all-reduce for each mesh."""
    sums: dict[Any, Tensor] = {}
    for leaf in map(reduce_partial, leaves):
        mesh, value = leaf.device_mesh if is_sharded(leaf) else None, measure(local_shard(leaf))
        counted = mesh is None or Shard(leaf, tuple(leaf.placements)).counts
        sums[mesh] = sums.get(mesh, 0) + (value if counted else torch.zeros_like(value))
    return torch.stack(
        [x if mesh is None else all_reduce(x, mesh.get_all_groups()) for mesh, x in sums.items()]
    ).sum(0)


def reduce_partial(leaf: Any) -> Any:
    """Carries out the pending sum of a DTensor with a `Partial` placement, as a gradient may have."""
    if not is_sharded(leaf) or not any(placement.is_partial() for placement in leaf.placements):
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
    """The extent of one block along each axis of the stored leaf. A shard must not split a block."""
    _, _, rows, _, columns, _, kernel = layout.tiled_shape(shape, block)
    sides = (
        [1, rows, columns]
        if layout.stack_axis
        else [rows if layout.stack == 1 else shape[0], columns]
    )
    return (*sides, *(size if kernel > 1 else 1 for size in shape[len(sides) :]))[: len(shape)]


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of the DTensor `leaf` under `placements`.

    These are the leaf's own placements, except that some may be `Replicate` to keep blocks whole.
    """

    leaf: Any
    placements: tuple[Any, ...]

    @staticmethod
    def of(leaf: Any, sides: Sequence[int]) -> Shard:
        """The shard that keeps blocks of shape `sides` whole, replicating where it would split one."""
        keeps = _keeps_blocks_whole(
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
        """True on exactly one of the ranks that hold the same part, so that a sum counts it once."""
        places = zip(self.placements, self.leaf.device_mesh.get_coordinate(), strict=True)
        return all(coordinate == 0 for placement, coordinate in places if placement.is_replicate())

    @property
    def indices(self) -> list[Tensor]:
        """For each axis, the indices that this rank holds."""
        mesh = self.leaf.device_mesh
        return [
            _indices_by_rank(size, axis, tuple(mesh.shape), self.placements)[
                tuple(mesh.get_coordinate())
            ]
            for axis, size in enumerate(self.leaf.shape)
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    def places(self) -> Tensor:
        """The index in the flattened whole leaf of each value that this rank holds."""
        places = torch.zeros((), dtype=torch.int64, device=self.leaf.device)
        for size, indices in zip(self.leaf.shape, self.indices, strict=True):
            places = places[..., None] * size + indices.to(places.device)
        return places

    def layout(self, layout: Layout) -> Layout:
        """The layout of this rank's part, given that of the whole leaf."""
        return (
            Layout(layout.transposed, max(1, self.shape[0]), True) if layout.stack_axis else layout
        )

    def take(self, values: Any) -> Tensor:
        """This rank's part of `values`, a tensor or DTensor with the shape of the leaf."""
        if not is_sharded(values):
            values = type(self.leaf).from_local(values, self.leaf.device_mesh, run_check=False)
        if tuple(values.placements) != self.placements:
            values = values.redistribute(placements=self.placements)
        return local_shard(values)

    def give(self, part: Tensor) -> Tensor:
        """The inverse of `take`: joins the ranks' parts into a DTensor that is sharded as the leaf is."""
        return shard_like(self.wrapped(part, self.placements, self.leaf.shape), self.leaf)

    def wrapped(self, part: Tensor, placements: Sequence[Any], shape: Sequence[int]) -> Any:
        """A DTensor of global `shape` on the leaf's mesh, of which this rank holds `part`."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return type(self.leaf).from_local(
            part.contiguous(),
            self.leaf.device_mesh,
            placements,
            shape=torch.Size(shape),
            stride=strides,
        )


@functools.cache
def _indices_by_rank(
    size: int, axis: int, mesh: tuple[int, ...], placements: tuple[Any, ...]
) -> dict[tuple[int, ...], Tensor]:
    """For each rank's coordinate in the mesh, the indices along one axis that it holds."""
    by_rank: dict[tuple[int, ...], Tensor] = {
        (): torch.arange(size, device="cpu").view(*[1] * axis, -1)
    }
    for ranks, placement in zip(mesh, placements, strict=True):
        shards_axis = getattr(placement, "dim", None) == axis
        by_rank = {
            (*coordinate, rank): part
            for coordinate, indices in by_rank.items()
            for rank, part in enumerate(
                split_among_ranks(placement, indices, ranks) if shards_axis else [indices] * ranks
            )
        }
    return {coordinate: indices.flatten() for coordinate, indices in by_rank.items()}


@functools.cache
def _keeps_blocks_whole(
    shape: tuple[int, ...],
    mesh: tuple[int, ...],
    placements: tuple[Any, ...],
    sides: tuple[int, ...],
) -> list[bool]:
    """For each placement, whether every rank gets the blocks that it would get of a tensor of blocks.

    Then no block is split, and a tensor with one value for each block can be sharded in the same way.
    """

    def fits(axis: int) -> bool:
        size, side = shape[axis], sides[axis]
        blocks = _indices_by_rank(-(-size // side), axis, mesh, placements)
        spans = {
            coordinate: (own[:, None] * side + torch.arange(side)).flatten()
            for coordinate, own in blocks.items()
        }
        own = _indices_by_rank(size, axis, mesh, placements)
        return all(
            torch.equal(own[coordinate], span[span < size]) for coordinate, span in spans.items()
        )

    return [hasattr(placement, "dim") and fits(placement.dim) for placement in placements]


def _replicated() -> Any:
    return sys.modules["torch.distributed.tensor"].Replicate()
