"""A waiting product's input as rows, one entry for each weight of an output."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsefn.models.lockstep import LayerCall
from sparsefn.solving.problem import Goal

_AT_ONCE = 2**24  # entries of a convolution's patches


def pieces_of(use: LayerCall, goal: Goal) -> int:
    """The number of matrices that the leaf is used as."""
    if _is_convolution(use):
        return _groups(use)
    return max(goal.layout.stack, math.prod(goal.shape) // use.weight.numel())


def rows_of(use: LayerCall, goal: Goal) -> Iterator[tuple[slice, Tensor]]:
    """Which matrices of the stack get rows, and those rows as `[matrices, rows, inputs]`."""
    x, weight, operation = use.input, use.weight, use.func.__name__
    size, whole = math.prod(goal.shape), weight.numel() == math.prod(goal.shape)
    if _is_convolution(use):
        _require(whole and goal.layout.transposed == ("transpose" in operation), use)
        yield from ((slice(None), patches) for patches in _patches(use))
        return
    first = (use.at[1] < use.at[0]) != (operation == "__rmatmul__")
    summed = -1 if first or operation == "linear" else -2
    outputs, inputs = goal.layout.features(goal.shape)
    _require(operation != "einsum" and weight.ndim >= 2 and goal.kernel == 1, use)
    stride = outputs if goal.layout.transposed else 1
    _require(
        weight.shape[summed] == inputs and (inputs == 1 or weight.stride(summed) == stride), use
    )
    x = x.mT if first and x.ndim > 1 else x
    if "grouped_mm" in operation:
        ends = use.kwargs["offs"].tolist()
        for at, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            yield slice(at, at + 1), x[None, start:end]
    elif weight.ndim == 3 and goal.layout.stack_axis:
        _require(whole and use.offset == 0, use)
        x = x.expand(*x.shape[:-3], len(weight), *x.shape[-2:])
        yield slice(None), x.movedim(-3, 0).reshape(len(weight), -1, inputs)
    elif whole:
        yield slice(None), x.reshape(1, -1, inputs).expand(goal.pieces, -1, -1)
    else:
        _require(use.offset is not None and weight.numel() * goal.pieces == size, use)
        at, astray = divmod(use.offset or 0, weight.numel())
        _require(not astray and (goal.layout.stack_axis or not goal.layout.transposed), use)
        yield slice(at, at + 1), x.reshape(1, -1, inputs)


def _is_convolution(use: LayerCall) -> bool:
    return bool(use.func.__name__.startswith("conv"))


def _groups(use: LayerCall) -> int:
    return int(use.args[6] if len(use.args) > 6 else use.kwargs.get("groups", 1))


def _patches(use: LayerCall) -> Iterator[Tensor]:
    """The same convolution copies out the patches, given a kernel for each position that is 1 there."""
    kernel, groups = use.weight.shape[2:], _groups(use)
    x = use.input if use.input.ndim == use.weight.ndim else use.input[None]
    channels, size = x.shape[1], math.prod(kernel)
    picks = torch.eye(size, dtype=x.dtype, device=x.device).repeat(channels, 1)
    picks = picks.view(-1, size if "transpose" in use.func.__name__ else 1, *kernel)
    args = [picks, None, *use.args[3:6], *([channels] if len(use.args) > 6 else []), *use.args[7:]]
    kwargs = {key: value for key, value in use.kwargs.items() if key != "bias"}
    kwargs |= {} if len(use.args) > 6 else {"groups": channels}
    for part in x.split(max(1, _AT_ONCE // (x[0].numel() * size))):
        patches = use.func(part, *args, **kwargs).flatten(2).unflatten(1, (groups, -1))
        yield patches.permute(1, 0, 3, 2).flatten(1, 2)


def _require(understood: bool, use: LayerCall) -> None:
    if not understood:
        raise ValueError(
            f"{use.name!r} goes into {use.func.__name__} in a way that does not match its layout, so "
            "a solver cannot tell its inputs. Select it with sf.weights(model), or with "
            f"sf.Weights({{{use.name!r}: sf.Layout(transposed=True)}}) if it is stored as [in, out]; "
            "or pass solver=sf.solvers.nearest()."
        )
