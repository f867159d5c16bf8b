"""How a model's parameters, FLOPs and time fall as its groups lose units."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.progress import progress
from sparsefn.models.batches import Call, call_of
from sparsefn.models.graph import Operation, record_operations
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.layer_call import factor_positions
from sparsefn.models.runner import Runner, copy_call
from sparsefn.models.tap import Tap
from sparsefn.models.weights import all_weights
from sparsefn.pruning.budgets import Resource
from sparsefn.pruning.channels import Channels, Coupled

_ROUNDS, _SECONDS = 5, 1.0  # a timing takes at least so many runs, and so long in all
_MOST_ROUNDS = 100


class _Part(NamedTuple):
    """An amount that falls with the size of a leaf, or only with that of its outputs."""

    amount: float
    leaf: str
    with_inputs: bool = True


class Usage(NamedTuple):
    """A sum of amounts, each of which falls in proportion to the sizes of a few axes.

    Attributes:
        amounts: `[terms]`, which add up to 1.
        spans: `[terms, axes, groups]`, the share of each axis that a group covers.
    """

    amounts: Tensor
    spans: Tensor

    def saved(self, shares: Tensor) -> Tensor:
        """The share that goes if the groups lose `[..., groups]` of their units."""
        left = 1 - (shares @ self.spans.flatten(0, 1).T).unflatten(-1, self.spans.shape[:2])
        return torch.rsub(left.prod(-1) @ self.amounts, 1)

    def slopes(self, shares: Tensor) -> Tensor:
        """The gradient of `saved`."""
        left = (1 - self.spans @ shares).clamp(min=1e-9)
        others = left.prod(1, True) / left
        return torch.einsum("t,ta,tag->g", self.amounts, others, self.spans)


def usage_of(resource: Resource, channels: Channels) -> Usage:
    """Counted or timed on the example, with the groups in the order of `channels.groups`."""
    model = channels.narrowing.model
    parts = _PARTS[resource](model, call_of(model, channels.example))
    return _usage(parts, list(channels.groups.values()))


def seconds_of(models: list[nn.Module], example: Any) -> list[float]:
    """The least time that each takes. They take turns, so that a slow moment slows them all."""
    call = call_of(models[0], example)

    def once(model: nn.Module) -> float:
        args, kwargs = copy_call(call)
        clock = _clock(model)
        began = clock()
        run_in_eval_mode(model, lambda: model(*args, **kwargs))
        return clock() - began

    return _least(lambda: [once(model) for model in models], "Timing narrower models")


def _parameters(model: nn.Module, call: Call) -> list[_Part]:
    return [_Part(leaf.numel(), name) for name, leaf in model.named_parameters()]


def _flops(model: nn.Module, call: Call) -> list[_Part]:
    layouts, parts = all_weights(model), []
    for operation in record_operations(Runner.of(model), call, opens_attention=True):
        if operation.kind == "output":
            name = operation.weight
            shape = tuple(model.get_parameter(name).shape)
            parts.append(
                _Part(_multiplications(operation, layouts.get(name, Layout()), shape), name)
            )
        elif operation.kind == "matmul":  # attention, which narrows with the layer before it
            summed = operation.shapes[factor_positions(operation.name)[0]][-1]
            parts.append(_Part(math.prod(operation.shapes[-1]) * summed, operation.weight, False))
    return parts


def _multiplications(operation: Operation, layout: Layout, shape: tuple[int, ...]) -> int:
    (outputs, inputs), kernel = layout.features(shape), layout.axes(shape)[3]
    if "transpose" in operation.name:
        return math.prod(operation.shapes[0]) * outputs * kernel
    return math.prod(operation.shapes[-1]) * inputs * kernel


def _seconds(model: nn.Module, call: Call) -> list[_Part]:
    """Each operation's time. One with no weight narrows with the last layer before it."""
    labels: list[str] = []
    clock = _clock(model)

    def once() -> list[float]:
        def trace(operation: str, label: str | None, operands: list[Tensor], out: Any) -> None:
            labels.append(label or "")
            moments.append(clock())

        labels.clear()
        (args, kwargs), tap = copy_call(call), Tap(dict(model.named_parameters()), {}, trace)
        moments = [clock()]
        run_in_eval_mode(model, lambda: tap.run(model, *args, **kwargs))
        return [end - start for start, end in itertools.pairwise(moments)]

    seconds = _least(once, "Timing layers")
    tracing = min(seconds)
    return [
        _Part(spent - tracing, label.rpartition(":")[0], label.endswith(":output"))
        for spent, label in zip(seconds, labels, strict=False)
    ]


_PARTS: Mapping[Resource, Callable[[nn.Module, Call], list[_Part]]] = {
    "parameters": _parameters,
    "flops": _flops,
    "latency": _seconds,
}


def _least(measure: Callable[[], list[float]], title: str) -> list[float]:
    """The least of each time that `measure` gives, as noise only ever adds."""
    rounds = math.ceil(_SECONDS / max(sum(first := measure()), 1e-9))
    runs = [measure() for _ in progress(range(min(max(rounds, _ROUNDS), _MOST_ROUNDS)), title)]
    return [min(times) for times in zip(first, *runs, strict=False)]


def _clock(model: nn.Module) -> Callable[[], float]:
    device = next(model.parameters()).device
    if device.type == "cpu":  # on one thread, other processes need not count
        return time.thread_time if torch.get_num_threads() == 1 else time.perf_counter

    def after_waiting() -> float:
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    return after_waiting


def _usage(parts: Iterable[_Part], groups: list[Coupled]) -> Usage:
    spans: dict[tuple[str, bool], dict[int, list[float]]] = collections.defaultdict(dict)
    for at, group in enumerate(groups):
        for cut in group.cuts:
            for with_inputs in (True,) if cut.role == "reads" else (True, False):
                span = spans[cut.leaf, with_inputs].setdefault(cut.axis, [0.0] * len(groups))
                span[at] += int((cut.units >= 0).sum()) / len(cut.units)
    terms: dict[tuple[tuple[float, ...], ...], float] = collections.defaultdict(float)
    for amount, leaf, with_inputs in parts:
        terms[tuple(map(tuple, spans[leaf, with_inputs].values()))] += amount
    width, whole = max(1, *map(len, terms)), (0.0,) * len(groups)
    padded = [[*axes, *[whole] * (width - len(axes))] for axes in terms]
    amounts, shares = (
        torch.tensor(x, dtype=torch.float64, device="cpu") for x in (list(terms.values()), padded)
    )
    return Usage(amounts / amounts.sum(), shares)
