"""The range of an activation, as a tensor `[low, high]` that holds zero: observing and tracking it.

An observation with no finite value is the empty range `[1, -1]`, which `union` ignores. The state of
one site has:

range      what the scale covers. While it is `[0, 0]` there is no scale, and nothing is rounded.
pending    the union of what was observed since the last update. After a spike, the old range too.
seen       with no range, whether zeros have come; with one, whether the last step bore it out
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.collectives import all_reduce
from sparsefn.base.sharding import gather_full, is_sharded, local_shard, reduce_partial
from sparsefn.base.trees import Leaves
from sparsefn.formats.format import Format
from sparsefn.quantization import histogram
from sparsefn.quantization.scales import Sample, Scales

_FORGETTING = 0.01
_SPIKE = 2.0  # two ranges disagree if one is this many times the other
# A lone spike widens a range this much, so those that come in a tenth of the steps get covered.
_NUDGE = 1.1
_EARLY_STEPS, _EARLY_SPIKE = 4, 4.0  # so early, even steps that agree may all have held outliers
_SAMPLE, _STRIDE = 2**14, 2_654_435_761  # a prime stride lines up with no axis


def empty(device: torch.device) -> Tensor:
    return torch.linspace(1, -1, 2, dtype=torch.float32, device=device)


def union(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first.minimum(second)[0], first.maximum(second)[1]])


def extremes(values: Tensor) -> Tensor:
    """The range of the finite values."""
    if is_sharded(values):
        part: Any = reduce_partial(values)
        low, high = extremes(local_shard(part))
        ends = all_reduce(torch.stack([-low, high]), part.device_mesh.get_all_groups(), "MAX")
        return torch.stack([-ends[0], ends[1]])
    if values.numel() == 0:  # an expert that got no tokens
        return empty(values.device)
    # A marker in place of zero shows, with no further pass, whether anything was finite.
    marker = torch.finfo(values.dtype).tiny
    finite = values.detach().nan_to_num(marker, marker, marker)
    low, high = finite.amin(), finite.amax()
    span = torch.stack([low.clamp(max=0), torch.threshold(high, marker, 0.0)]).float()
    return torch.where((low == marker) & (high == marker), empty(values.device), span)


def by_channel(values: Tensor, spatial: int) -> Tensor:
    """The extremes of each channel of a convolution's input or output, as two rows.

    A channel that holds NaN or infinity has zeros.
    """
    return _channel_extremes(values, spatial).nan_to_num(0.0, 0.0, 0.0)


def finite_by_channel(values: Tensor, spatial: int) -> Tensor:
    """Like `by_channel`, over the finite values. It waits for the device, which a step must not."""
    found = _channel_extremes(values, spatial)
    return found if found.isfinite().all() else by_channel(values.nan_to_num(0, 0, 0), spatial)


def _channel_extremes(values: Tensor, spatial: int) -> Tensor:
    others = [axis for axis in range(values.ndim) if axis != values.ndim - 1 - spatial]
    return torch.stack([values.detach().amin(others), values.detach().amax(others)]).float()


def followed(tracked: Tensor, seen: Tensor) -> Tensor:
    """A range widens at once to what was seen, and narrows slowly."""
    return union(tracked.lerp(seen, _FORGETTING), seen)


def of_values(values: Tensor, scales: Scales, format: Format) -> Tensor:
    """The range that `scales` chooses for one call, from a sample of it."""
    span = extremes(values)
    if scales.span is None or values.numel() == 0:
        return span
    indices = torch.arange(_SAMPLE, device=values.device) * _STRIDE % values.numel()
    sample = gather_full(values.detach()).flatten()[indices].nan_to_num(0.0, 0.0, 0.0).float()
    chosen = torch.cat(scales.span(Sample(sample, (0,), span[:1], span[1:]), format))
    return torch.where(span[0] < span[1], chosen, span)


def sample_of(counted: Tensor, limit: float | None = None) -> Sample:
    """A histogram's bins, without any magnitude above `limit`."""
    values, counts = histogram.bins(counted)
    span = counted[:2].float()
    if limit is not None:
        kept = values.abs() <= limit
        values, counts = values[kept], counts[kept]
        span = torch.stack(values.aminmax())
    return Sample(values, (0,), span[:1], span[1:], counts)


def of_histogram(
    counted: Tensor, scales: Scales, format: Format, limit: float | None = None
) -> Tensor:
    """The range that `scales` chooses from a histogram, without any magnitude above `limit`."""
    sample = sample_of(counted, limit)
    return torch.cat(scales.span(sample, format) if scales.span else (sample.low, sample.high))


def initial(device: torch.device) -> Leaves:
    span = torch.zeros(2, dtype=torch.float32, device=device)
    return {"range": span, "pending": span.clone(), "seen": torch.tensor(False, device=device)}


def calibrated(span: Tensor) -> Leaves:
    seen = span.new_ones((), dtype=torch.bool)
    return {"range": span, "pending": torch.zeros_like(span), "seen": seen}


def has_range(site: Leaves) -> Tensor:
    return site["range"].any(0)


def was_never_seen(site: Leaves) -> bool:
    """Whether no update has taken in a finite value of it."""
    only_zeros = site["seen"] & ~site["pending"].any()
    return not (has_range(site) or only_zeros)


def observe(site: Leaves, span: Tensor) -> Leaves:
    # Only the empty range ends below zero.
    seen = site["seen"] | ((span[1] >= 0) & ~has_range(site))
    return {**site, "pending": union(site["pending"], span), "seen": seen}


def update(
    sites: Mapping[str, Leaves],
    scales: Scales | None,
    step: Tensor,
    fixed: Tensor,
    learning: Tensor,
) -> dict[str, Leaves]:
    """The sites' states after an update. Those of one device are stacked, as each is tiny."""
    by_device: dict[torch.device, list[str]] = {}
    for name, site in sites.items():
        by_device.setdefault(site["range"].device, []).append(name)
    after = {}
    for names in by_device.values():
        stacked = {key: torch.stack([sites[n][key] for n in names], -1) for key in sites[names[0]]}
        moved = _next_state(stacked, scales, step, fixed, learning)
        for name, *own in zip(names, *(part.unbind(-1) for part in moved.values()), strict=True):
            after[name] = {key: part.clone() for key, part in zip(moved, own, strict=True)}
    return after


def _next_state(
    site: Leaves, scales: Scales | None, step: Tensor, fixed: Tensor, learning: Tensor
) -> Leaves:
    """The state after an update. Nothing moves once it is `fixed`.

    A range widens at once and narrows slowly, or moves at the `rate` of a moving average. While its
    scale is `learning`, it stands still. Unless `scales` asks for the extremes, outliers cannot ruin
    it: a spike widens it only a little, and a new range gives way to a much narrower step.
    """
    span, pending, seen = site["range"], site["pending"], site["seen"]
    ratio = pending.abs().amax(0) / span.abs().amax(0)
    restarts, spike = ~has_range(site), torch.zeros_like(seen)
    target = pending
    if scales is None or scales.span is not None:
        wider, narrower = ratio > _SPIKE, ratio < 1 / _SPIKE
        restarts = restarts | (~seen & (narrower | (learning & wider)))
        restarts = restarts | ((step < _EARLY_STEPS) & (ratio < 1 / _EARLY_SPIKE))
        spike = wider & ~(learning | restarts)
        target = torch.where(spike, span * torch.where(seen, _NUDGE, _SPIKE), pending)
    if scales is not None and scales.rate is not None:
        moved = span.lerp(target, scales.rate)
    else:
        moved = followed(span, target)
    moved = torch.where(restarts, pending, torch.where(learning, span, moved))
    moves = pending.any(0) & ~fixed
    return {
        "range": torch.where(moves, moved, span),
        # A spike clears `seen`, but the range is not new: no small step may now replace it.
        "pending": torch.where(moves & spike, span, 0.0),
        "seen": torch.where(moves, ~(restarts | spike), seen),
    }
