"""Each layer's statistics in running order, with the layers before it already solved."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.core.dataflow import Operation, Recorder, evaluating
from sparsefn.core.places import require_seen
from sparsefn.core.precision import widened
from sparsefn.core.tap import Hook, Trace
from sparsefn.core.trees import Leaves, listing, map_tensors
from sparsefn.oneshot.batches import Call, calls_of
from sparsefn.oneshot.rows import pieces_of
from sparsefn.oneshot.streams import Load, Side, Source, Use, in_step, run
from sparsefn.oneshot.sums import Sums
from sparsefn.solving.problem import Goal, Statistics

_UNCHANGED = frozenset("view reshape contiguous to type_as dropout clone".split())


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A model, calls of it, and where they run. `dense` gives each leaf by name."""

    model: nn.Module
    calls: Sequence[Call]
    dense: Load
    device: torch.device

    @staticmethod
    def of(
        model: nn.Module,
        batches: Iterable[Any],
        params: Leaves,
        device: torch.device | str | None = None,
    ) -> Calibration:
        """On `params`, and for the rest the model's own leaves."""
        home = next(iter(params.values() or model.parameters())).device
        calls = calls_of(model, batches)
        return Calibration(model, calls, with_buffers(model, params), torch.device(device or home))

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """Those of the first call."""
        recorder = Recorder(dict(self.model.named_parameters()))
        with evaluating(self.model):
            return recorder.finished(self.run(self.calls[0], self.dense, {}, recorder.trace))

    def run(
        self, call: Call, load: Load, hooks: Mapping[str, Hook], trace: Trace | None = None
    ) -> Any:
        call = map_tensors(lambda leaf: leaf.to(self.device), call)
        return run(self.model, call, Source(self.model, self.on_device(load)), hooks, trace)

    def on_device(self, load: Load) -> Load:
        return lambda name: load(name).to(self.device).contiguous()

    def statistics(
        self,
        goals: Mapping[str, Goal],
        compressed: Side,
        *,
        done: Collection[str] = (),
        follows_dense: bool = False,
        evens_rows: bool = False,
        sizes: bool = False,
    ) -> Iterator[tuple[Goal, Tensor, Statistics]]:
        """For each goal that is not `done`, its dense matrices and their statistics.

        Once the caller has one, `compressed` must give that leaf as solved.
        """
        first, last, repeated = _uses(self.operations, goals)
        loads = [functools.cache(self.on_device(load)) for load in (compressed.load, self.dense)]
        sides = [compressed._replace(load=loads[0]), Side(loads[1], rough=compressed.rough)][
            : 1 + follows_dense
        ]
        partners = _partners(self.operations) if follows_dense else {}
        left = {name: None for name in goals if name not in done}
        open_sums: dict[str, tuple[Goal, Tensor, Sums]] = {}
        shared: tuple[list[Tensor], Sums] | None = None

        def closed(names: list[str]) -> Iterator[tuple[Goal, Tensor, Statistics]]:
            for name in names:
                goal, weight, sums = open_sums.pop(name)
                del left[name]
                yield goal, weight, sums.statistics(weight)

        stops = in_step(self.model, self.calls, sides, goals, partners, self.device)
        with contextlib.closing(stops):
            for name, (mine, *theirs) in stops if left else ():
                # A leaf that is used again stays dense until its last use has been seen.
                yield from closed([n for n in open_sums if last.get(n, 0) < first.get(name, -1)])
                uses = [use for use in mine if use is not None]
                if name in left and uses:
                    if name not in open_sums:
                        goal = dataclasses.replace(
                            goals[name], pieces=pieces_of(uses[0], goals[name])
                        )
                        weight = goal.matrices(widened(loads[1](name)))
                        open_sums[name] = (
                            goal,
                            weight,
                            Sums(weight, evens_rows=evens_rows, sizes=sizes),
                        )
                    goal, weight, sums = open_sums[name]
                    once = name not in repeated and uses[0].weight.numel() == weight.numel()
                    plain = once and weight.numel() == weight[0].numel() and len(goal.shape) == 2
                    plain = plain and uses[0].residual is None
                    if plain and shared and _same(shared[0], uses):
                        open_sums[name] = goal, weight, shared[1]
                    else:
                        paired = (
                            once
                            and not goal.layout.stack_axis
                            and theirs
                            and _alike(mine, theirs[0])
                        )
                        for at, use in enumerate(mine):
                            if use is not None:
                                sums.add(goal, weight, use, theirs[0][at] if paired else None)
                        reusable = plain and sums.output_drift is None
                        shared = ([use.input for use in uses], sums) if reusable else None
                    del mine, theirs, uses
                    yield from closed([name] if once else [])
                if not left:
                    break
                for load in loads:
                    load.cache_clear()
            yield from closed(list(open_sums))
        require_seen(
            list(left),
            goals,
            "Calibrate on batches that reach them, pass solver=sf.solvers.nearest()",
        )


def with_buffers(model: nn.Module, params: Leaves) -> Load:
    """Leaves by name: those of `params`, under any name that the model has for them, else its own."""
    own: Leaves = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    if unknown := [name for name in params if name not in own]:
        raise ValueError(f"the model has no {listing(unknown)}. Pass only its own leaves.")
    given = {own[name]: leaf for name, leaf in params.items()}
    copies = {leaf: leaf.clone() for leaf in model.buffers()}  # a layer may write to its own
    return {
        n: given.get(leaf, copies.get(leaf, leaf)).detach() for n, leaf in own.items()
    }.__getitem__


def _uses(
    operations: list[Operation], names: Collection[str]
) -> tuple[dict[str, int], dict[str, int], set[str]]:
    """When each layer first and last runs, and the layers that run more than once."""
    times = collections.defaultdict(list)
    for at, operation in enumerate(operations):
        if operation.kind == "output" and operation.weight in names:
            times[operation.weight].append(at)
    first, last = ({name: found[end] for name, found in times.items()} for end in (0, -1))
    return first, last, {name for name, found in times.items() if len(found) > 1}


def _partners(operations: list[Operation]) -> dict[str, str]:
    """For each linear layer that writes to a residual stream, the label of that stream."""
    partners = {}
    for layer in operations:
        last, users = layer, layer.users
        while len(users) == 1 and users[0] is not None and users[0].name in _UNCHANGED:
            last, users = users[0], users[0].users
        if layer.kind == "output" and len(users) == 1 and users[0] and users[0].kind == "add":
            (stream,) = (side for side in users[0].operands if side is not last)
            if isinstance(stream, Operation) and stream.label and not layer.name.startswith("conv"):
                partners[layer.weight] = stream.label
    return partners


def _same(inputs: list[Tensor], uses: list[Use]) -> bool:
    return len(inputs) == len(uses) and all(
        x is use.input for x, use in zip(inputs, uses, strict=True)
    )


def _alike(mine: list[Use | None], theirs: list[Use | None]) -> bool:
    """Whether the two models' rows match. A router may send them to different experts."""
    shapes = [[use and use.input.shape for use in side] for side in (mine, theirs)]
    return shapes[0] == shapes[1]
