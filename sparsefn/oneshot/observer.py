"""Running a model over calibration batches for a link, with the links before it in force."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import collectives
from sparsefn.base.dtypes import upcast
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves, State, map_tensors
from sparsefn.core.link import Links, Probe
from sparsefn.core.phases import compute_view, probe_hooks, recording_hook
from sparsefn.models.batches import Call
from sparsefn.models.outputs import main_output
from sparsefn.models.runner import Runner
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import MOST_SAVED, Watcher, watch_gradients
from sparsefn.quantization.histogram import STRAY_FENCE

_DIFFERENTIATED = 1 / 3  # of the samples
_RARE = 0.01  # the share of an output's rows that may be outliers


class Observer:
    """The model as it will run when shipped: in eval mode, on the view."""

    def __init__(self, data: Calibration, links: Links, params: Leaves, state: State) -> None:
        view = compute_view(links, params, state)
        self.data = data
        self.runner = data.runner(data.loader(view), probe_hooks(links, params, view, state)[0])

    def observe(
        self,
        probes: Mapping[str, Probe],
        merge: Callable[[Tensor, Tensor], Tensor],
        share: float = 1.0,
    ) -> Leaves:
        """What `probes` see over all calls, or over that share of the samples."""
        seen: Leaves = {}
        runner, data = self._probed(probes, seen, merge), self.data
        for call in progress(
            data.share(data.calls if share == 1 else data.sample(share)), "Calibrating"
        ):
            runner.run(call)
        if unseen := {site: probe for site, probe in probes.items() if site not in seen}:
            for call in data.sample(0) if data.training_only & unseen.keys() else ():
                self._probed(unseen, seen, merge).run(call, training=True)
        return self._of_all_ranks(seen, merge)

    def compare(self, choices: Sequence[Mapping[str, Probe]]) -> list[float]:
        """How much each set of probes changes the model's output, by `_trimmed_error`.

        It runs so few calls that all the choices together cost about half a pass over the data.
        """
        candidates = [self._probed(probes, {}, max) for probes in choices]
        calls = self.data.sample(0.5 / (1 + len(choices)))
        return self._errors(calls, self.runner, candidates, "Comparing scales")

    def differentiate(self, watchers: Mapping[str, Watcher]) -> Leaves:
        """Sums what `watchers` make of their activations and gradients, on a part of the samples.

        The result is empty if the model has no gradients, or they would take too much memory.
        """
        room = MOST_SAVED - sum(map(Tensor.numel, self.data.model.parameters()))
        calls = self.data.sample(_DIFFERENTIATED, room) if watchers and room > 0 else []
        seen: Leaves = {}
        for seed, call in progress(self.data.share(list(enumerate(calls))), "Weighing activations"):
            found = watch_gradients(self.runner, call, watchers, seed, len(calls) ** -0.5)
            seen |= {site: part + seen.get(site, 0) for site, part in found.items()}
        return self._of_all_ranks(seen, torch.add, torch.device("cpu"))

    def _of_all_ranks(
        self, seen: Leaves, merge: Callable[..., Tensor], device: torch.device | None = None
    ) -> Leaves:
        if self.data.group is None:
            return seen
        return collectives.all_merge(seen, merge, self.data.group, device or self.data.device)

    def distance(self, calls: Sequence[Call]) -> float:
        """How far the model's output is from the dense model's, by `_trimmed_error`.

        Strays are taken out of the inputs, or weights that were fitted to one would look best.
        """
        calls = [map_tensors(_without_strays, call) for call in calls]
        return self._errors(calls, self.data.runner(), [self.runner], "Comparing weights")[0]

    def _errors(
        self, calls: Sequence[Call], reference: Runner, candidates: list[Runner], label: str
    ) -> list[float]:
        errors = [torch.zeros(0, len(candidates), dtype=torch.float64, device="cpu")]
        for call in progress(self.data.share(calls), label):
            wanted = main_output(reference.run(call))
            if wanted is not None:
                outs = (main_output(candidate.run(call)) for candidate in candidates)
                errors.append(torch.stack([_row_errors(out, wanted) for out in outs], 1))
        rows = self._of_all_ranks({"errors": torch.cat(errors)}, _concatenated, torch.device("cpu"))
        return [_trimmed_error(column) for column in rows["errors"].unbind(1)]

    def _probed(
        self, probes: Mapping[str, Probe], seen: Leaves, merge: Callable[..., Tensor]
    ) -> Runner:
        """The model with `probes` added, which record into `seen`."""
        hooks = dict(self.runner.hooks)
        for site, probe in probes.items():
            hooks[site] = recording_hook(probe, seen, site, merge, first=hooks.get(site))
        return replace(self.runner, hooks=hooks)


def model_runs(observer: Callable[[Collection[str]], Observer]) -> dict[str, Callable[..., Any]]:
    """The extras by which a `oneshot` hook runs the model. `observer` is told the sites in question."""
    return {
        "observe": lambda probes, merge: observer(probes).observe(probes, merge),
        "compare": lambda choices: observer(choices[0]).compare(choices),
        "differentiate": lambda watchers: observer(watchers).differentiate(watchers),
    }


def _without_strays(values: Tensor) -> Tensor:
    if not values.is_floating_point() or values.numel() == 0:
        return values
    (quantile, factor), sizes = STRAY_FENCE, values.abs()
    fence = factor * sizes.flatten().kthvalue(math.ceil(quantile * sizes.numel())).values
    return values.masked_fill(sizes > fence, 0) if fence > 0 else values


def _row_errors(out: Tensor | None, wanted: Tensor) -> Tensor:
    """The squared error along the last axis: of each sample's or each token's logits."""
    assert out is not None
    difference = (upcast(out) - wanted).nan_to_num_(0, 0, 0)
    norms: Tensor = torch.linalg.vector_norm(difference, dim=-1)
    return norms.flatten().cpu().double().square()


def _trimmed_error(errors: Tensor) -> float:
    """The sum without the worst few rows, so that the rows which hold outliers decide nothing."""
    worst = max(int(_RARE * len(errors)), min(4, len(errors) // 2))
    return float(errors.sort().values[: len(errors) - worst].sum())


def _concatenated(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second])
