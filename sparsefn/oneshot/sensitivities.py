"""How much the errors of each layer's outputs change a model's output, on one scale for all layers."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import Leaves
from sparsefn.models.language_model import head_layer
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observer import Observer
from sparsefn.oneshot.output_hessians import output_hessians
from sparsefn.solving.problem import Goal

_LARGEST_BLOCK = 1024
_SHARE = 0.5  # of a language model's own tokens
_DAMPING, _FLOOR = 0.5, 0.01  # of each output's own energy, and of their mean


def sensitivities(data: Calibration, goals: Mapping[str, Goal]) -> Leaves:
    """Diagonal blocks `[blocks, size, size]` of the sum of `g^T g` over each layer's gradients.

    A layer that no gradient reaches has none.
    """
    found = output_hessians(data, goals, _SHARE, normalized=False)
    head = getattr(head_layer(data.model), "weight", None) if found else None
    if found and all(data.model.get_parameter(n) is head for n in goals.keys() - found.keys()):
        return found
    watchers = {
        f"{name}:output": functools.partial(
            _sums, 0 if goal.layout.stack_axis else len(goal.shape) - 2
        )
        for name, goal in goals.items()
    }
    seen = Observer(data, {}, {}, {}).differentiate(watchers)
    blocks = {site.removesuffix(":output"): _blocks(sums) for site, sums in seen.items()}
    return {name: one for name, one in blocks.items() if one is not None}


def _sums(spatial: int, values: Tensor, gradient: Tensor) -> Tensor:
    """For each output, its row of a block, and what its own variation does to the model's output.

    That is measured twice: with each sample's positions added up, and as if all were independent.
    """
    y, g = (upcast(x).movedim(-1 - spatial, -1) for x in (values, gradient))
    outputs = y.shape[-1]
    y, g = (x.reshape(len(x) if x.ndim > 1 + spatial else 1, -1, outputs) for x in (y, g))
    y = y - y.mean((0, 1))
    joint = (g * y).sum(1).square().sum(0)
    independent = g.square().sum((0, 1)) * y.square().mean((0, 1))
    size = max(size for size in range(1, _LARGEST_BLOCK + 1) if outputs % size == 0)
    by_block = g.reshape(-1, outputs // size, size).transpose(0, 1)
    rows = (by_block.mT @ by_block).flatten(0, 1)
    return torch.cat([joint[:, None], independent[:, None], rows], 1).cpu()


def _blocks(sums: Tensor) -> Tensor | None:
    """Damped, and larger where the errors at neighbouring positions add up, as they do before pooling."""
    size = sums.shape[1] - 2
    joint, independent = sums[:, :2].sum(0)
    blocks = sums[:, 2:].reshape(-1, size, size)
    blocks = blocks * (joint / independent if joint > 0 and independent > 0 else 1.0)
    energy = blocks.diagonal(dim1=1, dim2=2)
    if not (blocks.isfinite().all() and energy.mean() > 0):
        return None
    energy.add_(_FLOOR * energy.mean()).mul_(1 + _DAMPING)
    return blocks
