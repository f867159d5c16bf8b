"""Folding rotations of the residual stream and of attention's values into the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.matmul import multiply
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.models.graph import Operation
from sparsefn.models.runner import Load
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.stream import NotRotatable, Stream, residual_stream
from sparsefn.oneshot.structure import Gain, feature_axis, used_once
from sparsefn.oneshot.value_heads import value_heads
from sparsefn.solving.rotations import random_rotation


def rotated_stream(data: Calibration, params: Leaves, layouts: Mapping[str, Layout]) -> Leaves:
    """The leaves that change when the stream turns. The norms' gains move into the layers after them.

    Raises:
        NotRotatable: with the reason why it cannot turn.
    """
    stream = residual_stream(data.operations)
    _require_all_known(stream, data, params, layouts)
    rotation = random_rotation(stream.width, "stream").to(data.device)

    def load(name: str) -> Tensor:
        return upcast(params[name].to(data.device))

    def turned(leaf: Tensor, axis: int = -1) -> Tensor:
        rows = leaf.movedim(axis, -1)
        product = multiply(rows.reshape(1, -1, stream.width), rotation[None].to(rows))
        return product.view(rows.shape).movedim(-1, axis)

    def changes() -> Iterator[tuple[str, Tensor]]:
        for norm, readers in stream.readers.items():
            yield from _folded(norm, readers, load, turned, layouts)
        for name in stream.writers:
            yield name, turned(load(name), feature_axis(layouts[name], "outputs"))
        for name in stream.added:
            yield name, turned(load(name))

    return {
        name: downcast(leaf, params[name].dtype).to(params[name].device).contiguous()
        for name, leaf in progress(changes(), "Rotating the stream")
    }


def _folded(
    norm: tuple[Gain, ...],
    readers: list[Operation],
    load: Load,
    turned: Callable[..., Tensor],
    layouts: Mapping[str, Layout],
) -> Iterator[tuple[str, Tensor]]:
    """The new leaves of one norm and of the layers that read it."""
    gain = load(norm[0].name) + norm[0].offset if norm else torch.ones(())
    shift = load(norm[1].name) if norm[1:] else None
    biases = [[name for name in reader.leaves if name != reader.weight] for reader in readers]
    for reader, bias in zip(readers, biases, strict=True):
        axis = feature_axis(layouts[reader.weight], "inputs")
        weight = load(reader.weight).movedim(axis, -1)
        yield reader.weight, turned(weight * gain).movedim(-1, axis)
        if shift is not None and all(biases):
            yield bias[0], load(bias[0]) + weight @ shift
    if norm:
        yield norm[0].name, torch.full_like(gain, 1 - norm[0].offset)
    if shift is not None:  # it stays only if it must, as under a small gain it swamps the rest
        kept = torch.zeros_like(shift) if all(biases) else (shift / gain).where(shift != 0, 0)
        yield norm[1].name, turned(kept)


def rotated_values(data: Calibration, params: Leaves, layouts: Mapping[str, Layout]) -> Leaves:
    """The leaves that change when the values of each attention head turn."""
    once, changed = used_once(data.operations) & params.keys(), {}
    for writer, reader, rows in value_heads(data):
        are_plain = writer.weight in layouts and reader.weight in layouts
        if not (are_plain and once >= {*writer.leaves, reader.weight}):
            continue
        rotation = random_rotation(rows.shape[1], reader.weight)
        sides = [(reader.weight, "inputs", torch.arange(rows.numel(), device="cpu").view_as(rows))]
        sides += [(name, "outputs", rows.unique(dim=0)) for name in writer.leaves]
        for name, side, heads in sides:
            changed[name] = leaf = params[name].clone()
            features, at = (
                leaf.movedim(feature_axis(layouts.get(name), side), -1),
                heads.to(leaf.device),
            )
            before = upcast(features[..., at])
            features[..., at] = downcast(before @ rotation.to(before), leaf.dtype)
    return changed


def _require_all_known(
    stream: Stream, data: Calibration, params: Leaves, layouts: Mapping[str, Layout]
) -> None:
    """A leaf that did not run, as a vision tower's on text, would be left behind unnoticed."""
    used = {name for operation in data.operations for name in operation.leaves}
    for name, leaf in data.model.named_parameters():
        if name not in used and stream.width in leaf.shape:
            raise NotRotatable(f"{name!r} may use it, but the batches do not reach that")
    readers = [reader for some in stream.readers.values() for reader in some]
    layers = stream.writers | {reader.weight for reader in readers}
    leaves = layers | stream.added | {gain.name for norm in stream.readers for gain in norm}
    leaves |= {name for reader in readers for name in reader.leaves}
    once = used_once(data.operations) & params.keys()
    if others := (layers - layouts.keys()) | (leaves - once):
        raise NotRotatable(f"{min(others)!r} is shared, computed or not among the parameters")
