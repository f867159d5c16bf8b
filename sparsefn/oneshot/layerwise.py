"""Each layer's statistics in running order, with the layers before it already solved."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base import collectives
from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.trees import tensors
from sparsefn.models.layer_call import LayerCall
from sparsefn.models.lockstep import run_in_lockstep
from sparsefn.models.runner import Load, Runner
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import quick_loader
from sparsefn.oneshot.hessians import HessianAccumulator
from sparsefn.oneshot.rows import pieces_of, rows_of
from sparsefn.oneshot.structure import residual_partners, running_times
from sparsefn.solving.problem import Goal, Means, Statistics

Layer = tuple[Goal, Tensor, Statistics]
"""A goal, its dense matrices and their statistics."""


def layer_statistics(
    data: Calibration,
    goals: Mapping[str, Goal],
    compressed: Runner,
    *,
    done: Collection[str] = (),
    follows_dense: bool = False,
    evens_rows: bool = False,
    sizes: bool = False,
    means: bool = False,
) -> Iterator[Layer]:
    """Yields the Hessian of each layer in `goals`, in the order in which the layers run.

    Before the caller takes the next layer, `compressed.load` must give the last one as solved.

    Args:
        compressed: the model that is being compressed.
        done: layers that are solved already, and so are skipped.
        follows_dense: also run the dense model, and measure how far the inputs have drifted from it.
        evens_rows: count rows of a very large norm for less.
        sizes: also gather the mean and the largest magnitude of each input feature.
        means: also gather the sums that give the means of the inputs and of the drift.
    """
    times = running_times(data.operations)
    # Every call runs through the same leaves from one stop to the next, so they are read once.
    loads = compressed.load, data.runner().load
    if compressed.rough and not compressed.hooks and _may_run_in_bfloat16(data):
        loads = quick_loader(data, loads[0]), quick_loader(data)
    current, dense = map(functools.cache, loads)
    runners = [replace(compressed, load=current)]
    partners = residual_partners(data.operations) if follows_dense else {}
    if follows_dense and data.original is not None:
        runners.append(data.original.in_names_of(compressed, partners))
    elif follows_dense:
        runners.append(replace(compressed, load=dense, hooks={}))
    left = {name: None for name in goals if name not in done}
    layers = _PendingLayers(data.runner().load, evens_rows=evens_rows, sizes=sizes, means=means)
    if data.group is not None and len(data.calls) < data.group.size():
        raise ValueError(
            f"{len(data.calls)} batches cannot be shared by {data.group.size()} ranks. Pass more."
        )

    def close(name: str) -> Layer:
        goal, weight, sums = layers.sums.pop(name)
        return goal, weight, _statistics(data, name, weight, sums)

    for name, calls, together in run_in_lockstep(runners, data.share(data.calls), goals, partners):
        # A leaf that runs again, in parts or on a branch stays dense until all calls have passed it.
        now = times.get(name, [-1])[0] if together else -1
        ready = [n for n in layers.sums if n != name and times.get(n, [0])[-1] < now]
        again = not together or name in layers.sums or len(times.get(name, ())) > 1
        if name in left and layers.add(goals[name], calls, again):
            ready.append(name)
        del calls
        for finished in ready:
            del left[finished]
            yield close(finished)
        if not left:
            return
        current.cache_clear()
        dense.cache_clear()
    yield from map(close, list(layers.sums))


def _may_run_in_bfloat16(data: Calibration) -> bool:
    """Whether this is a float32 language model that reads only tokens, on hardware that is faster so."""
    inputs = tensors(list(data.calls)).values()
    return (
        bool(data.own)
        and has_bfloat16(data.device)
        and all(leaf.dtype == torch.float32 for leaf in data.model.parameters())
        and not any(x.is_floating_point() for x in inputs)
    )


def _statistics(
    data: Calibration, name: str, weight: Tensor, sums: HessianAccumulator
) -> Statistics:
    """A layer's statistics over all ranks. Raises unless most of its rows were finite."""
    surplus = (sums.rows.sum() - sums.nonfinite_rows).double()
    if data.total(surplus.where(sums.gram.isfinite().all(), -math.inf)) < 0:
        raise ValueError(
            f"the input of {name!r} is mostly NaN, infinite or too large to square. Check the "
            "batches; if the model overflows in float16, calibrate it in float32 or bfloat16."
        )
    own = sums.statistics(weight)
    if data.group is None:
        return own
    notes = collectives.all_gather_text(f"{int(own.drift is not None)}{name}", data.group)
    if any(note[1:] != name for note in notes):
        raise ValueError(
            f"the ranks' batches take different branches at {name!r}. Calibrate without group=."
        )
    rows, drift, sizes = data.total(own.rows), None, None
    if any(note[0] == "1" for note in notes):
        drift = data.total(torch.zeros_like(weight) if own.drift is None else own.drift)
    if own.sizes is not None:
        means = data.total(own.sizes[0] * own.rows[:, None]) / rows.clamp(min=1)[:, None]
        sizes = torch.stack([means, data.total(own.sizes[1], "MAX")])
    sums_of_rows = own.means and Means(*map(data.total, own.means))
    return Statistics(data.total(own.gram), rows, drift, sizes, means=sums_of_rows)


class _PendingLayers:
    """The layers whose Hessians are still being accumulated."""

    def __init__(self, dense: Load, **options: bool) -> None:
        self.dense, self.options = dense, options
        self.sums: dict[str, tuple[Goal, Tensor, HessianAccumulator]] = {}
        # The last layer's inputs and sums, which a next layer with the same inputs shares.
        self.last: tuple[list[Tensor], HessianAccumulator] | None = None

    def add(self, goal: Goal, by_runner: list[list[LayerCall | None]], again: bool) -> bool:
        """Accumulates the calls that wait at one stop. Returns whether the layer is now complete."""
        calls = [call for call in by_runner[0] if call is not None]
        if not calls:
            return False
        if goal.name not in self.sums:
            goal = replace(goal, pieces=pieces_of(calls[0], goal))
            weight = goal.matrices(upcast(self.dense(goal.name)))
            self.sums[goal.name] = goal, weight, HessianAccumulator(weight, **self.options)
        goal, weight, sums = self.sums[goal.name]
        once = not again and calls[0].weight.numel() == weight.numel()
        shareable = once and len(goal.shape) == 2 and calls[0].residual is None
        inputs = [call.input for call in calls]
        if shareable and self.last and [*map(id, self.last[0])] == [*map(id, inputs)]:
            next(rows_of(calls[0], goal))  # it checks the layout
            self.sums[goal.name] = goal, weight, self.last[1]
            return True
        # A router may send the two models' rows to different experts.
        shapes = [[call and call.input.shape for call in row] for row in by_runner]
        is_original = any(call and call.wanted for call in by_runner[-1])
        paired = once and not goal.layout.stack_axis and (is_original or shapes[1:] == shapes[:1])
        shareable &= not is_original  # each layer then has a drift of its own
        for at, call in enumerate(by_runner[0]):
            if call is not None:
                sums.add(goal, weight, call, by_runner[1][at] if paired else None)
        self.last = (inputs, sums) if shareable and sums.output_drift is None else None
        return once
