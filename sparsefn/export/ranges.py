"""The range of a convolution's outputs, for runtimes whose int8 kernels must round them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.export.verify import Run, called
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models.runner import Runner

FLAT_BELOW = {"HardSwish": -3.0, "Gelu": -4.0, "SiLU": -9.0}
"""Functions that are all but zero below this, and that stay within `LAG` of a positive input."""
LAG = 0.375


def recorded_ranges(model: nn.Module, leaves: dict[str, Any]) -> dict[str, Tensor]:
    """Each convolution's calibrated range, widened by any change to its bias since."""
    own, ranges = dict(model.named_parameters()), {}
    for name, leaf in leaves.items():
        if not isinstance(leaf, Compressed) or (span := leaf.output_range) is None:
            continue
        bias = name.removesuffix("weight") + "bias"
        if bias in leaves and bias in own and not (leaf.trained or own[bias].is_meta):
            span = _union(span, span + (dense(leaves[bias]) - own[bias].detach()))
        ranges[name] = span.float()
    return ranges


@torch.no_grad()
def widened_ranges(
    ranges: dict[str, Tensor], model: nn.Module, leaves: dict[str, Any], run: Run
) -> dict[str, Tensor]:
    """`ranges`, widened to hold all that `sf.apply` gives on the examples."""
    widened = dict(ranges)

    def watcher(name: str) -> Callable[[Tensor], Tensor]:
        def watch(values: Tensor) -> Tensor:
            channels = values.movedim(1 - len(leaves[name].shape), 0).flatten(1).nan_to_num()
            widened[name] = _union(widened[name], torch.stack(channels.aminmax(dim=1)))
            return values

        return watch

    watchers = {f"{name}:output": watcher(name) for name in ranges}
    runner = Runner.of(model, leaves).watching(watchers, first=True)
    run(functools.partial(called, runner))
    return widened


def _union(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first[0].minimum(second[0]), first[1].maximum(second[1])])
