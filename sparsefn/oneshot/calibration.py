"""Running a model over calibration batches, with probes on its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from sparsefn.core.link import Probe
from sparsefn.core.modules import buffers, call
from sparsefn.core.running import recording
from sparsefn.core.tap import Tap
from sparsefn.core.trees import Leaves


def observe(
    model: nn.Module,
    batches: Iterable[Any],
    params: Leaves,
    probes: Mapping[str, Probe],
    merge: Callable[[Tensor, Tensor], Tensor],
) -> Leaves:
    """What `probes` see while `model` runs on `params`, as it will when shipped: in eval mode."""
    seen: Leaves = {}
    hooks = {name: recording(probe, seen, name, merge) for name, probe in probes.items()}
    statistics = {name: leaf for name, leaf in buffers(model).items() if name not in params}
    modes = {module: module.training for module in model.modules()}
    console = Console(stderr=True)
    try:
        model.eval()
        with torch.no_grad():
            for batch in track(
                batches,
                "Calibrating",
                console=console,
                transient=True,
                disable=not console.is_terminal,
            ):
                args, kwargs = _arguments(batch)
                Tap(params, hooks).run(call, model, params, statistics, *args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
    return seen


def _arguments(batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(batch, Mapping):
        return (), batch
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}
