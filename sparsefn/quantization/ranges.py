"""The range of a layer's inputs, as a tensor `[low, high]` that always holds zero."""

from __future__ import annotations

import torch
from torch import Tensor

_FORGETTING = 0.01


def observe(values: Tensor) -> Tensor:
    """The range of the finite values."""
    if values.numel() == 0:  # an expert that got no tokens
        return values.new_zeros(2, dtype=torch.float32)
    finite = values.detach().nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([finite.amin().clamp(max=0), finite.amax().clamp(min=0)]).float()


def union(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first[0].minimum(second[0]), first[1].maximum(second[1])])


def track(known: Tensor, seen: Tensor) -> Tensor:
    """Widen at once, so that growing activations are not clipped, and narrow slowly."""
    return union(known.lerp(seen, _FORGETTING), seen)
