"""Running a model over calibration batches for a link, with the links before it in force."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from sparsefn.core.dataflow import evaluating
from sparsefn.core.link import Links, Probe
from sparsefn.core.precision import widened
from sparsefn.core.progress import progress
from sparsefn.core.running import hooks_of, recording, view_of
from sparsefn.core.tap import Hook
from sparsefn.core.trees import Leaves, State
from sparsefn.oneshot.calibration import Calibration, main_output, with_buffers

_COMPARED = 4  # one call in so many


class Observer:
    """The model as it will run when shipped: in eval mode, on the view."""

    def __init__(self, data: Calibration, links: Links, params: Leaves, state: State) -> None:
        view = view_of(links, params, state)
        self.data, self.load = data, with_buffers(data.model, view)
        self.hooks = hooks_of(links, params, view, state)[0]

    def observe(
        self, probes: Mapping[str, Probe], merge: Callable[[Tensor, Tensor], Tensor]
    ) -> Leaves:
        """What `probes` see over all calls."""
        seen: Leaves = {}
        hooks = self._with(probes, seen, merge)
        with evaluating(self.data.model):
            for call in progress(self.data.calls, "Calibrating"):
                self.data.run(call, self.load, hooks)
        return seen

    def compare(self, choices: Sequence[Mapping[str, Probe]]) -> list[float]:
        """The squared change that each set of probes makes to the model's output, over some calls."""
        errors = [0.0] * len(choices)
        with evaluating(self.data.model):
            for call in progress(self.data.calls[::_COMPARED], "Comparing scales"):
                wanted = main_output(self.data.run(call, self.load, self.hooks))
                for at, probes in enumerate(choices):
                    out = main_output(self.data.run(call, self.load, self._with(probes, {}, max)))
                    if out is not None and wanted is not None:
                        errors[at] += float(
                            (widened(out) - wanted).nan_to_num(0, 0, 0).square().sum()
                        )
        return errors

    def _with(
        self, probes: Mapping[str, Probe], seen: Leaves, merge: Callable[..., Tensor]
    ) -> dict[str, Hook]:
        added = {
            site: recording(p, seen, site, merge, self.hooks.get(site))
            for site, p in probes.items()
        }
        return {**self.hooks, **added}
