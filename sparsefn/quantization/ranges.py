"""The range of an activation, as a tensor `[low, high]` that always holds zero."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsefn.base.collectives import all_reduce
from sparsefn.base.sharding import gather_full, is_sharded, local_shard
from sparsefn.base.sharding import reduce_partial as settled_sum
from sparsefn.base.trees import Leaves
from sparsefn.formats.format import Format
from sparsefn.quantization import histogram
from sparsefn.quantization.scales import Sample, Scales

_FORGETTING = 0.01
_SAMPLE, _STRIDE = 2**14, 2_654_435_761  # a prime stride lines up with no axis


def extremes(values: Tensor) -> Tensor:
    """The range of the finite values."""
    if is_sharded(values):
        part: Any = settled_sum(values)
        ends = all_reduce(
            extremes(local_shard(part)).abs(), part.device_mesh.get_all_groups(), "MAX"
        )
        return torch.stack([-ends[0], ends[1]])
    if values.numel() == 0:  # an expert that got no tokens
        return values.new_zeros(2, dtype=torch.float32)
    finite = values.detach().nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([finite.amin().clamp(max=0), finite.amax().clamp(min=0)]).float()


def by_channel(values: Tensor, spatial: int) -> Tensor:
    """The extremes of each channel of a convolution's output, as two rows."""
    rows = values.detach().flatten(-spatial)
    rows = rows.reshape(-1, *rows.shape[-2:])
    return torch.stack([rows.amin((0, 2)), rows.amax((0, 2))]).float()


def observed(values: Tensor, scales: Scales, format: Format) -> Tensor:
    """The range that `scales` chooses for one call, from a sample of it."""
    span = extremes(values)
    if scales.span is None or values.numel() == 0:
        return span
    places = torch.arange(_SAMPLE, device=values.device) * _STRIDE % values.numel()
    sample = gather_full(values.detach()).flatten()[places].nan_to_num(0.0, 0.0, 0.0).float()
    return torch.cat(scales.span(Sample(sample, (0,), span[:1], span[1:]), format))


def calibrated(seen: Tensor, scales: Scales, format: Format) -> Tensor:
    """The range that `scales` chooses from a histogram, or from the extremes if it needs no more."""
    span = seen[:2].float()
    if scales.span is None:
        return span
    values, counts = histogram.bins(seen)
    return torch.cat(scales.span(Sample(values, (0,), span[:1], span[1:], counts), format))


def union(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first[0].minimum(second[0]), first[1].maximum(second[1])])


def unseen(device: torch.device) -> Leaves:
    span = torch.zeros(2, dtype=torch.float32, device=device)
    return {"range": span, "pending": span.clone(), "seen": torch.tensor(False, device=device)}


def settled(span: Tensor) -> Leaves:
    return {
        "range": span,
        "pending": torch.zeros_like(span),
        "seen": span.new_ones((), dtype=torch.bool),
    }


def tracked(known: Leaves, held: Tensor, rate: float | None) -> Leaves:
    """The range after an update. With no `rate` it widens at once, and narrows slowly."""
    span, pending = known["range"], known["pending"]
    moved = (
        union(span.lerp(pending, _FORGETTING), pending)
        if rate is None
        else span.lerp(pending, rate)
    )
    ran = (pending != 0).any()
    span = torch.where(known["seen"], torch.where(ran & ~held, moved, span), pending)
    return {"range": span, "pending": torch.zeros_like(span), "seen": known["seen"] | ran}
