"""How channels go through recurrent layers and packed sequences."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefn.models.recurrent import CellWeights, decode_recurrence
from sparsefn.shrinking.channel_tracer import ChannelMap, ChannelTracer
from sparsefn.shrinking.slices import Labels, on_axis


def recurrence(tracer: ChannelTracer, out: Any, x: Tensor, **arguments: Any) -> list[ChannelMap]:
    """A hidden unit goes from every gate, layer and direction, because a module has one size for them."""
    call = decode_recurrence(getattr(torch, tracer.operation), (x,), arguments)
    assert call is not None
    couple, last = tracer.slices.couple, call.cells[0]
    gates = tracer.axis(last.weight_ih, 0, "writes")
    hidden = shown = gates[: call.state[-1].shape[-1]]
    if last.weight_hr is not None:
        shown = tracer.axis(last.weight_hr, 0, "writes")
    for at, cell in enumerate(call.cells):
        given = tracer.along(x, -1) if at < call.directions else np.tile(shown, call.directions)
        couple(tracer.axis(cell.weight_ih, 1, "reads"), given)
        _couple_cell(tracer, cell, hidden, shown)
    keeps_zeros = True
    for state, labels in zip(call.state, (shown, hidden), strict=False):
        traced = tracer.map_of(state)
        if traced is not None:
            couple(labels, tracer.along(state, -1))
        else:  # zeros that the module made, or else the model's code has fixed their size
            tracer.pin(state)
            tracer.slices.reshaped.append(labels)
        keeps_zeros &= traced.keeps_zeros if traced else not state.any()
    results = [out] if isinstance(out, Tensor) else out
    features = [shown, hidden] if call.is_cell else [np.tile(shown, call.directions), shown, hidden]
    return [
        ChannelMap(on_axis(labels, -1, result.ndim), keeps_zeros)
        for labels, result in zip(features, results, strict=False)
    ]


def _couple_cell(tracer: ChannelTracer, cell: CellWeights, hidden: Labels, shown: Labels) -> None:
    couple = tracer.slices.couple
    rows = [tracer.axis(weight, 0, "writes") for weight in (cell.weight_ih, cell.weight_hh)]
    rows += [tracer.axis(b, 0, "follows") for b in (cell.bias_ih, cell.bias_hh) if b is not None]
    for gates in rows:
        couple(gates.reshape(-1, len(hidden)), hidden)
    couple(tracer.axis(cell.weight_hh, 1, "reads"), shown)
    if cell.weight_hr is not None:
        couple(tracer.axis(cell.weight_hr, 0, "writes"), shown)
        couple(tracer.axis(cell.weight_hr, 1, "reads"), hidden)


def repacked(tracer: ChannelTracer, out: Any, x: Tensor, **arguments: Any) -> ChannelMap | None:
    """Packing or padding sequences, whose features are on the last axis."""
    if (traced := tracer.map_of(x)) is None:
        tracer.pin(x)
        return None
    keeps_zeros = traced.keeps_zeros and not arguments.get("padding_value")
    return ChannelMap(on_axis(tracer.along(x, -1), -1, out[0].ndim), keeps_zeros)
