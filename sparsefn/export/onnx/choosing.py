"""Choosing among the variants of an export: one that is within the bound, and then the fastest."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.export.onnx.graphs import operator_of
from sparsefn.export.onnx.layers import LAYER
from sparsefn.export.onnx.lowering import Traced
from sparsefn.export.onnx.plan import Choices
from sparsefn.export.onnx.runtimes import Session
from sparsefn.export.verify import blamed

INACCURATE = "the faster kernel was too far from sf.apply"
SLOWER = "the integer kernel was slower on this CPU"
_RAW_INPUT = "it reads the model's input, whose features may differ in size"
_SUSPECTS = 5
_TINY = 0.5e-3  # seconds for each sample. Below this a timing says little about another machine
_CLOSE = 1.25  # of the time. If float kernels take less, some mixture may be the fastest
_CLEARLY = 0.97  # of the time, for a variant with fewer integer kernels to be chosen
_ROUNDS, _SECONDS = (3, 25), 1.0
_clock = (
    time.perf_counter if sys.platform == "win32" else time.process_time
)  # which ticks slowly there


def reading_raw_inputs(traced: Traced) -> dict[str, str]:
    """The weight-only layers that must not round their inputs, whatever the example shows."""
    raw, found = set(traced.model.graph.inputs), {}
    for node in traced.model.graph:
        if not node.inputs or node.inputs[0] not in raw:
            continue
        if operator_of(node) == LAYER and traced.layers[node.name].rounding is None:
            found[traced.layers[node.name].name] = _RAW_INPUT
        elif node.op_type in (
            "Reshape",
            "Transpose",
            "Concat",
            "Cast",
            "Slice",
            "Squeeze",
            "Unsqueeze",
        ):
            raw.update(node.outputs)
    return found


def repaired(
    choices: Choices,
    layers: Sequence[str],
    passes: Callable[[Choices], bool],
    widened: Callable[[], Mapping[str, Tensor]],
) -> Choices:
    """The nearest variant that `passes`, or else the most exact one. `layers` have integer kernels."""
    if passes(choices):
        return choices
    if choices.ranges and passes(choices := replace(choices, ranges=widened())):
        return choices
    for field in ("precise", "in_float") if choices.runtime == "onnxruntime" else ("in_float",):

        def changed(some: Iterable[str], field: str = field) -> Choices:
            reasons = {**dict.fromkeys(sorted(some), INACCURATE), **getattr(choices, field)}
            return replace(choices, **{field: reasons})  # type: ignore[arg-type]

        # A near miss needs no search. The first layers' errors pass through all the others.
        suspects = (changed([name]) for name in layers[:_SUSPECTS])
        if (found := next(filter(passes, suspects), None)) is not None:
            return found
        if (culprits := blamed(layers, lambda some: passes(changed(some)))) is not None:
            return changed(culprits)
    exact = replace(choices, exact=True)
    return exact if passes(exact) else in_float(exact, layers, INACCURATE)


def in_float(choices: Choices, layers: Sequence[str], reason: str) -> Choices:
    return replace(choices, in_float={**dict.fromkeys(layers, reason), **choices.in_float})


def fastest(
    choices: Choices,
    layers: Sequence[str],
    inputs: Leaves,
    samples: int,
    load: Callable[[Choices], Session],
    passes: Callable[[Choices], bool],
) -> Choices:
    """`choices`, or a variant with float kernels that is clearly faster on `inputs`."""
    first = load(choices)
    if _timings([first], inputs)[0] < _TINY * samples:
        return choices

    def share_of_time(rival: Choices) -> float:
        ours, theirs = _timings([first, load(rival)], inputs)
        return theirs / ours

    rivals = [in_float(choices, layers, SLOWER)]
    shares = [share_of_time(rivals[0])]
    if (
        shares[0] < _CLOSE
    ):  # int8 gains least in the first layers, whose activations are the largest
        counts = sorted({len(layers) * quarter // 4 for quarter in (1, 2, 3)} - {0})
        rivals += [in_float(choices, layers[:count], SLOWER) for count in counts]
    if 0 < len(precise := [name for name in layers if name in choices.precise]) < len(layers):
        rivals.append(in_float(choices, precise, SLOWER))
    shares += map(share_of_time, rivals[1:])
    for share, rival in sorted(zip(shares, rivals, strict=True), key=lambda pair: pair[0]):
        if share < _CLEARLY and passes(rival):
            return rival
    return choices


def _timings(sessions: Sequence[Session], inputs: Leaves) -> list[float]:
    """The least time of each, in turns, so that a busy machine slows them alike."""
    least, start = [math.inf] * len(sessions), _clock()
    for turn in range(_ROUNDS[1]):
        for at, session in enumerate(sessions):
            before = _clock()
            session.run(inputs)
            least[at] = min(least[at], _clock() - before)
        if turn + 1 >= _ROUNDS[0] and _clock() - start > _SECONDS:
            break
    return least
