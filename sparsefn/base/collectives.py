"""Collective operations on tensors and text. Nothing is pickled."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from sparsefn.base.trees import Leaves

ProcessGroup: TypeAlias = Any
"""A process group, such as `torch.distributed.group.WORLD`."""
_BUCKET = 2**22  # the most values in one all-reduce


def all_reduce(values: Tensor, groups: list[ProcessGroup], how: str = "SUM") -> Tensor:
    """A copy of `values`, reduced over each group in turn. `how` names a `ReduceOp`."""
    total = values.detach().clone(memory_format=torch.contiguous_format)
    for group in groups:
        moved = total.to(_backend_device(group, total))
        dist.all_reduce(moved, getattr(dist.ReduceOp, how), group)
        total = moved.to(values.device)
    return total


def all_reduce_mean(leaves: Leaves, group: ProcessGroup) -> Leaves:
    """The mean of each leaf over the ranks, which all hold the same names in the same order."""
    buckets: list[list[str]] = []
    size = 0
    for name, leaf in leaves.items():
        if (
            not buckets
            or size + leaf.numel() > _BUCKET
            or leaf.dtype != leaves[buckets[-1][0]].dtype
        ):
            buckets.append([])
            size = 0
        buckets[-1].append(name)
        size += leaf.numel()
    means: Leaves = {}
    for names in buckets:
        flat = torch.cat([leaves[name].flatten() for name in names]).div_(
            dist.get_world_size(group)
        )
        dist.all_reduce(flat, group=group)
        parts = flat.split([leaves[name].numel() for name in names])
        means |= {
            name: part.view(leaves[name].shape) for name, part in zip(names, parts, strict=True)
        }
    return means


def all_merge(
    seen: Leaves,
    merge: Callable[[Tensor, Tensor], Tensor],
    group: ProcessGroup,
    device: torch.device,
) -> Leaves:
    """Combines the observations of all ranks by `merge`, in rank order. A rank may lack some names."""
    header = [
        [name, list(x.shape), str(x.dtype).removeprefix("torch.")] for name, x in seen.items()
    ]
    flat = torch.cat(
        [torch.zeros(0), *(x.detach().flatten().double().cpu() for x in seen.values())]
    )
    found: Leaves = {}
    for text, values in zip(
        all_gather_text(json.dumps(header), group),
        _all_gather_uneven(flat.double(), group),
        strict=True,
    ):
        entries = json.loads(text)
        parts = values.split([torch.Size(shape).numel() for _, shape, _ in entries])
        for (name, shape, dtype), part in zip(entries, parts, strict=False):
            part = part.view(shape).to(device, getattr(torch, dtype))
            found[name] = merge(found[name], part) if name in found else part
    return found


def all_gather_text(text: str, group: ProcessGroup) -> list[str]:
    """Each rank's text."""
    return [
        bytes(x.tolist()).decode()
        for x in _all_gather_uneven(torch.tensor([*text.encode()], dtype=torch.uint8), group)
    ]


def _all_gather_uneven(flat: Tensor, group: ProcessGroup) -> list[Tensor]:
    """Every rank's vector, on the CPU. Their lengths may differ."""
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    sizes[dist.get_rank(group)] = len(flat)
    lengths = all_reduce(sizes, [group]).tolist()
    own = torch.nn.functional.pad(flat, (0, max(1, *lengths) - len(flat))).to(
        _backend_device(group, flat)
    )
    parts = [torch.empty_like(own) for _ in lengths]
    dist.all_gather(parts, own, group)
    return [part[:length].cpu() for part, length in zip(parts, lengths, strict=True)]


def _backend_device(group: ProcessGroup, like: Tensor) -> torch.device:
    """The device that `like` must be on to be sent: NCCL takes only CUDA tensors."""
    return (
        torch.device("cuda") if dist.get_backend(group) == "nccl" and like.is_cpu else like.device
    )
