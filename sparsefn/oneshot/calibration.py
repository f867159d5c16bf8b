"""Running a model over calibration batches, with probes on its activations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from sparsefn.core.dataflow import evaluating
from sparsefn.core.link import Links, Probe
from sparsefn.core.modules import buffers, call
from sparsefn.core.progress import progress
from sparsefn.core.running import hooks_of, recording, view_of
from sparsefn.core.tap import Tap
from sparsefn.core.trees import Leaves, State
from sparsefn.oneshot.batches import Call


def observe(
    model: nn.Module,
    calls: Sequence[Call],
    links: Links,
    params: Leaves,
    state: State,
    probes: Mapping[str, Probe],
    merge: Callable[[Tensor, Tensor], Tensor],
) -> Leaves:
    """What `probes` see while `model` runs under `links`, as it will when shipped: in eval mode."""
    seen: Leaves = {}
    view = view_of(links, params, state)
    hooks, _ = hooks_of(links, params, view, state)
    for site, probe in probes.items():
        hooks[site] = recording(probe, seen, site, merge, hooks.get(site))
    statistics = {name: leaf for name, leaf in buffers(model).items() if name not in params}
    with evaluating(model):
        for args, kwargs in progress(calls, "Calibrating"):
            Tap(view, hooks).run(call, model, view, statistics, *args, **kwargs)
    return seen
