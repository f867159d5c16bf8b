"""A layer's input as the rows that its weight matrix multiplies (im2col, for a convolution)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.models.layer_call import LayerCall
from sparsefn.solving.problem import Goal

_MAX_PATCH_ENTRIES = 2**24  # in memory at one time
_ENOUGH_POSITIONS, _ENOUGH_LINES = 400, 8  # of one sample, for a depthwise kernel


class _Axis(NamedTuple):
    """An axis of a weight in an einsum."""

    stride: int
    length: int
    letter: str


def pieces_of(call: LayerCall, goal: Goal) -> int:
    """The number of matrices that the leaf is used as."""
    if call.is_convolution:
        return call.groups
    parts = math.prod(goal.shape) // call.weight.numel()
    if call.operation == "einsum":
        parts *= math.prod(axis.length for axis in _einsum_axes(call)[2])
    return max(goal.layout.stack, parts)


def rows_of(call: LayerCall, goal: Goal) -> Iterator[tuple[slice, Tensor]]:
    """Which matrices of the stack get rows, and those rows as `[matrices, rows, inputs]`."""
    x, weight, operation = call.input, call.weight, call.operation
    size, whole = math.prod(goal.shape), weight.numel() == math.prod(goal.shape)
    if call.is_convolution:
        _require_layout(whole and goal.layout.transposed == ("transpose" in operation), call)
        yield from ((slice(None), patches) for patches in _patches(call))
        return
    if operation == "einsum":
        yield _einsum_rows(call, goal)
        return
    first = call.weight_is_left
    summed = -1 if first or operation == "linear" else -2
    outputs, inputs = goal.layout.features(goal.shape)
    _require_layout(weight.ndim >= 2 and goal.kernel == 1, call)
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


def _einsum_rows(call: LayerCall, goal: Goal) -> tuple[slice, Tensor]:
    """The weight may be any view of the leaf, so its strides say which of its axes are which."""
    of_input, summed, stacked = _einsum_axes(call)
    layout, (outputs, inputs) = goal.layout, goal.layout.features(goal.shape)
    width, size = inputs * goal.kernel, math.prod(goal.shape) // goal.pieces
    _require_layout(not layout.transposed or (goal.kernel, size) == (1, outputs * inputs), call)
    _require_layout(_spans(summed, width, outputs if layout.transposed else 1), call)
    count, astray = divmod(call.weight.numel(), size)
    first, misaligned = divmod(call.offset or 0, size)
    _require_layout(not (astray or misaligned), call)
    _require_layout(call.offset is not None or count == goal.pieces, call)
    _require_layout(not stacked or _spans(stacked, count, size), call)
    front, back = ([of_input.index(axis.letter) for axis in axes] for axes in (stacked, summed))
    x = call.input.permute(*front, *sorted({*range(len(of_input))} - {*front, *back}), *back)
    _require_layout(x.shape[x.ndim - len(back) :].numel() == width, call)
    x = x.reshape(x.shape[: len(front)].numel(), -1, width)
    return slice(first, first + count), x.expand(count, -1, -1)


def _einsum_axes(call: LayerCall) -> tuple[str, list[_Axis], list[_Axis]]:
    """A letter for each axis of the input, and the weight's axes that it shares, outermost first.

    Those are the axes that are summed over, and the ones that choose a matrix from a stack.
    """
    terms, arrow, result = call.args[0].replace(" ", "").partition("->")
    _require_layout(terms.count(",") == 1, call)
    of_input, of_weight = (terms.split(",")[at - 1] for at in (call.input_at, call.weight_at))
    of_input = of_input.replace("...", "." * (call.input.ndim - len(of_input) + 3))
    _require_layout(len(set(of_weight)) == call.weight.ndim == len(of_weight), call)
    axes = sorted(map(_Axis, call.weight.stride(), call.weight.shape, of_weight), reverse=True)
    shared = [axis for axis in axes if axis.letter in of_input]
    _require_layout(all(of_input.count(axis.letter) == 1 for axis in shared), call)
    summed = [axis for axis in shared if not arrow or axis.letter not in result]
    return of_input, summed, [axis for axis in shared if axis not in summed]


def _spans(axes: list[_Axis], length: int, stride: int) -> bool:
    """Whether these axes together are one of that length and stride."""
    for axis in reversed(axes):
        if axis.length > 1 and axis.stride != stride:
            return False
        stride *= axis.length
    return math.prod(axis.length for axis in axes) == length


def _patches(call: LayerCall) -> Iterator[Tensor]:
    """A few samples at a time, as `[groups, rows, inputs]`."""
    kernel = call.weight.shape[2:]
    x = call.input if call.input.ndim == call.weight.ndim else call.input[None]
    extract = _transposed_windows if "transpose" in call.operation else _windows
    for part in x.split(max(1, _MAX_PATCH_ENTRIES // max(1, x.shape[1:].numel() * kernel.numel()))):
        by_input = extract(call, part).movedim(0, 1 + len(kernel))
        if call.groups == x.shape[1] > 1:
            by_input = _fewer_lines(by_input, 2 + len(kernel))
        # One copy, in which each input is contiguous. It moves whole lines of the image.
        yield by_input.reshape(call.groups, x.shape[1] // call.groups * kernel.numel(), -1).mT


def _fewer_lines(windows: Tensor, axis: int) -> Tensor:
    """A depthwise kernel has a few weights, which some lines of a large image determine well."""
    lines = windows.shape[axis]
    step = min(windows.shape[axis:].numel() // _ENOUGH_POSITIONS, lines // _ENOUGH_LINES)
    step = max(1, (step - 1) | 1)  # odd, so as not to fall in with the period of an upsampling
    return windows[(*[slice(None)] * axis, slice(step // 2, None, step))]


def _windows(call: LayerCall, x: Tensor) -> Tensor:
    """A view of the padded `x`, as `[batch, channels, *kernel, *positions]`."""
    kernel, (args, kwargs) = call.weight.shape[2:], call.geometry()
    given = {**dict(zip(("stride", "padding", "dilation"), args, strict=False)), **kwargs}

    def by_axis(name: str, default: int) -> list[int]:
        return list(map(int, torch.as_tensor(given.get(name, default)).expand(len(kernel))))

    strides, dilations = by_axis("stride", 1), by_axis("dilation", 1)
    reaches = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    if isinstance(padding := given.get("padding"), str):
        totals = [reach if padding == "same" else 0 for reach in reaches]
    else:
        totals = [2 * side for side in by_axis("padding", 0)]
    if any(totals):
        x = F.pad(x, [side for total in totals[::-1] for side in (total // 2, total - total // 2)])
    for axis, (reach, stride, dilation) in enumerate(zip(reaches, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, reach + 1, stride)[..., ::dilation]
    return x.movedim(tuple(range(-len(kernel), 0)), tuple(range(2, 2 + len(kernel))))


def _transposed_windows(call: LayerCall, x: Tensor) -> Tensor:
    """Runs the same convolution, depthwise, with one-hot kernels. The result is shaped as `_windows`'."""
    kernel, channels = call.weight.shape[2:], x.shape[1]
    picks = torch.eye(kernel.numel(), dtype=x.dtype, device=x.device).repeat(channels, 1)
    args, kwargs = call.geometry(groups=channels)
    patches: Tensor = call.func(x, picks.view(channels, -1, *kernel), None, *args, **kwargs)
    return torch.unflatten(patches, 1, (channels, *kernel))


def _require_layout(understood: bool, call: LayerCall) -> None:
    if not understood:
        raise ValueError(
            f"{call.name!r} goes into {call.operation} in a way that does not match its layout, so "
            "a solver cannot tell its inputs. Select it with sf.weights(model), or with "
            f"sf.Weights({{{call.name!r}: sf.Layout(transposed=True)}}) if it is stored as [in, out]; "
            "or pass solver=sf.solvers.nearest()."
        )
