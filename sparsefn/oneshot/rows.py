"""A layer's input as the rows that its weight matrix multiplies (im2col, for a convolution)."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsefn.models.layer_call import LayerCall
from sparsefn.solving.problem import Goal

_MAX_PATCH_ENTRIES = 2**24  # in memory at one time


def pieces_of(call: LayerCall, goal: Goal) -> int:
    """The number of matrices that the leaf is used as."""
    if call.is_convolution:
        return call.groups
    return max(goal.layout.stack, math.prod(goal.shape) // call.weight.numel())


def rows_of(call: LayerCall, goal: Goal) -> Iterator[tuple[slice, Tensor]]:
    """Which matrices of the stack get rows, and those rows as `[matrices, rows, inputs]`."""
    x, weight, operation = call.input, call.weight, call.operation
    size, whole = math.prod(goal.shape), weight.numel() == math.prod(goal.shape)
    if call.is_convolution:
        _require_layout(whole and goal.layout.transposed == ("transpose" in operation), call)
        yield from ((slice(None), patches) for patches in _patches(call))
        return
    first = call.weight_is_left
    summed = -1 if first or operation == "linear" else -2
    outputs, inputs = goal.layout.features(goal.shape)
    _require_layout(operation != "einsum" and weight.ndim >= 2 and goal.kernel == 1, call)
    stride = outputs if goal.layout.transposed else 1
    _require_layout(weight.shape[summed] == inputs, call)
    _require_layout(inputs == 1 or weight.stride(summed) == stride, call)
    x = x.mT if first and x.ndim > 1 else x
    if "grouped_mm" in operation:
        ends = call.kwargs["offs"].tolist()
        for at, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            yield slice(at, at + 1), x[None, start:end]
    elif weight.ndim == 3 and goal.layout.stack_axis:
        _require_layout(whole and call.offset == 0, call)
        x = x.expand(*x.shape[:-3], len(weight), *x.shape[-2:])
        yield slice(None), x.movedim(-3, 0).reshape(len(weight), -1, inputs)
    elif whole:
        yield slice(None), x.reshape(1, -1, inputs).expand(goal.pieces, -1, -1)
    else:
        _require_layout(call.offset is not None and weight.numel() * goal.pieces == size, call)
        at, astray = divmod(call.offset or 0, weight.numel())
        _require_layout(not astray and (goal.layout.stack_axis or not goal.layout.transposed), call)
        yield slice(at, at + 1), x.reshape(1, -1, inputs)


def _patches(call: LayerCall) -> Iterator[Tensor]:
    """Extracts the patches by running the same convolution, depthwise, with one-hot kernels."""
    kernel, groups = call.weight.shape[2:], call.groups
    x = call.input if call.input.ndim == call.weight.ndim else call.input[None]
    channels, size = x.shape[1], math.prod(kernel)
    picks = torch.eye(size, dtype=x.dtype, device=x.device).repeat(channels, 1)
    picks = picks.view(-1, size if "transpose" in call.operation else 1, *kernel)
    args, kwargs = call.geometry(groups=channels)
    for part in x.split(max(1, _MAX_PATCH_ENTRIES // (x[0].numel() * size))):
        patches = call.func(part, picks, None, *args, **kwargs).flatten(2)
        yield patches.unflatten(1, (groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


def _require_layout(understood: bool, call: LayerCall) -> None:
    if not understood:
        raise ValueError(
            f"{call.name!r} goes into {call.operation} in a way that does not match its layout, so "
            "a solver cannot tell its inputs. Select it with sf.weights(model), or with "
            f"sf.Weights({{{call.name!r}: sf.Layout(transposed=True)}}) if it is stored as [in, out]; "
            "or pass solver=sf.solvers.nearest()."
        )
