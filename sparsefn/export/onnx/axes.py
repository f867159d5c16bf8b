"""The free axes of a graph: naming them, and trying them at other sizes.

A trace follows one path through the model's code. ONNX keeps no record of the sizes for which the code
would have taken another, so an axis may look free and not be.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator

import torch

from sparsefn.base.trees import Leaves
from sparsefn.export.onnx import graphs
from sparsefn.export.onnx.graphs import Model
from sparsefn.export.onnx.signature import IMAGE_AXES, Signature

Places = list[tuple[str, int]]
"""Axes that change size together, each as an input's name and a position."""
_ONE_SIZE, _WRONG = "the model takes only one size", "its trace is wrong at another size"
_TRIES = 2  # sizes that the model itself takes, for each group of axes


def settle_axes(
    model: Model, signature: Signature, agrees: Callable[[Leaves], bool | None]
) -> dict[str, str]:
    """Fixes the axes that are not really free, and names the others. Returns why some were fixed.

    `agrees` says whether the graph gives what the model does, or None if the model refuses the inputs.
    """
    inputs = {value.name: value for value in model.graph.inputs}
    fixed: dict[str, str] = {}
    sizes: dict[str, int] = {}  # by the tracer's name for the axis
    groups: dict[tuple[str, int], Places] = collections.defaultdict(list)
    for name, axes in signature.axes.items():
        for axis, label in axes.items():
            if not isinstance(inputs[name].shape[axis], int):
                size = signature.inputs[name].shape[axis]
                groups[("image", 0) if label in IMAGE_AXES else (label, size)].append((name, axis))
            elif signature.demanded:
                raise _not_free(name, label, _ONE_SIZE)
    if signature.others:
        if not all(map(agrees, signature.others)):
            raise _not_free(next(iter(inputs)), "sequence", _WRONG)
        groups.clear()
    for places in groups.values():
        tried = (agrees(other) for other in _resized(signature, places))
        verdicts = list(itertools.islice((x for x in tried if x is not None), _TRIES))
        if verdicts and all(verdicts):
            continue
        for name, axis in places:
            label = signature.axes[name][axis]
            if signature.demanded:
                raise _not_free(name, label, _WRONG if verdicts else _ONE_SIZE)
            sizes[str(inputs[name].shape[axis])] = signature.inputs[name].shape[axis]
            fixed |= {label: _WRONG} if verdicts else {}
    _name_axes(model, signature, sizes)
    return fixed


def _not_free(name: str, label: str, cause: str) -> ValueError:
    return ValueError(
        f"the axis {label!r} of {name!r} cannot be free: {cause}. Leave it out of axes=, and export "
        "once for each size."
    )


def _resized(signature: Signature, places: Places) -> Iterator[Leaves]:
    """The example with other sizes at `places`, made by repeating or cutting what it holds."""
    is_batch = signature.axes[places[0][0]][places[0][1]] == "batch"
    # An odd step shows padding that depends on the size. Networks that halve images need a round one.
    own = signature.inputs[places[0][0]].shape[places[0][1]]
    for step in (1, 2, 3) if is_batch else (3, -2, 32, -32, -own // 2, own):
        inputs = dict(signature.inputs)
        for name, axis in places:
            size, label = inputs[name].shape[axis], signature.axes[name][axis]
            new = (
                step
                if is_batch
                else size + step * (2 if label == "width" and 0 < step < own else 1)
            )
            if new < 1 or new == size or not size:
                break
            inputs[name] = inputs[name].index_select(axis, torch.arange(new) % size)
        else:
            yield inputs


def _name_axes(model: Model, signature: Signature, fixed: dict[str, int]) -> None:
    """Gives the free axes names such as "batch", in place of the tracer's "s21"."""
    names: dict[str, str | int] = dict(fixed)
    for value in model.graph.inputs:
        sizes = list(value.shape)
        for axis, label in signature.axes[value.name].items():
            if not isinstance(sizes[axis], int):
                # A runtime takes axes of one name to be equal.
                taken = sum(str(name).startswith(label) for name in names.values())
                own = f"{label}_{taken}" if taken and not signature.demanded else label
                names.setdefault(str(sizes[axis]), own)
                sizes[axis] = label if signature.demanded else names[str(sizes[axis])]
        value.shape = graphs.onnx_ir().Shape(sizes)
    for value in graphs.all_values(model.graph)[len(model.graph.inputs) :]:
        if value.shape is not None:
            # Inside the graph, sizes with one formula tell a runtime what it may fuse.
            unknown = (lambda _: None) if value.is_graph_output() else (lambda size: size)
            sizes = [
                n if isinstance(n, int) else names.get(str(n), unknown(n)) for n in value.shape
            ]
            value.shape = graphs.onnx_ir().Shape(sizes)
