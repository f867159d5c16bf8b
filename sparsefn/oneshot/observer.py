"""Running a model over calibration batches for a link, with the links before it in force."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import collectives
from sparsefn.base.dtypes import upcast
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Links, Probe
from sparsefn.core.phases import compute_view, probe_hooks, recording_hook
from sparsefn.models.batches import Call
from sparsefn.models.graph import eval_mode
from sparsefn.models.tap import Hook
from sparsefn.oneshot.calibration import Calibration, main_output, with_buffers

_COMPARED = 4  # one call in so many


class Observer:
    """The model as it will run when shipped: in eval mode, on the view."""

    def __init__(self, data: Calibration, links: Links, params: Leaves, state: State) -> None:
        view = compute_view(links, params, state)
        self.data, self.load = data, with_buffers(data.model, view)
        self.hooks = probe_hooks(links, params, view, state)[0]

    def observe(
        self, probes: Mapping[str, Probe], merge: Callable[[Tensor, Tensor], Tensor]
    ) -> Leaves:
        """What `probes` see over all calls."""
        seen: Leaves = {}
        hooks = self._with(probes, seen, merge)
        with eval_mode(self.data.model):
            for call in progress(self.data.share(self.data.calls), "Calibrating"):
                self.data.run(call, self.load, hooks)
        group = self.data.group
        return (
            seen if group is None else collectives.all_merge(seen, merge, group, self.data.device)
        )

    def compare(self, choices: Sequence[Mapping[str, Probe]]) -> list[float]:
        """The squared change that each set of probes makes to the model's output, over some calls."""
        errors = [0.0] * len(choices)
        with eval_mode(self.data.model):
            for call in progress(self.data.share(self.data.calls[::_COMPARED]), "Comparing scales"):
                wanted = main_output(self.data.run(call, self.load, self.hooks))
                for at, probes in enumerate(choices):
                    out = main_output(self.data.run(call, self.load, self._with(probes, {}, max)))
                    errors[at] += _squared_error(out, wanted)
        return list(self.data.total(torch.tensor(errors, dtype=torch.float64)).tolist())

    def distance(self, calls: Sequence[Call]) -> float:
        """The squared error of the model's output, against the dense model's."""
        sides: tuple[Any, ...] = (self.load, self.hooks), (self.data.dense, {})
        with eval_mode(self.data.model):
            outs = (
                [main_output(self.data.run(call, *side)) for side in sides]
                for call in self.data.share(calls)
            )
            own = sum(_squared_error(*pair) for pair in outs)
        return float(self.data.total(torch.tensor(own, dtype=torch.float64)))

    def _with(
        self, probes: Mapping[str, Probe], seen: Leaves, merge: Callable[..., Tensor]
    ) -> dict[str, Hook]:
        added = {
            site: recording_hook(p, seen, site, merge, self.hooks.get(site))
            for site, p in probes.items()
        }
        return {**self.hooks, **added}


def _squared_error(out: Tensor | None, wanted: Tensor | None) -> float:
    if out is None or wanted is None:
        return 0.0
    return float((upcast(out) - wanted).nan_to_num(0, 0, 0).square().sum())
