"""Folding rotations of the residual stream and of attention's values into the weights."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.matmul import multiply
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.stream import NotRotatable, Stream, residual_stream
from sparsefn.oneshot.structure import feature_axis, used_once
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
    changed: Leaves = {}

    def values(name: str) -> Tensor:
        return upcast(changed.get(name, params[name]).to(data.device))

    def store(name: str, new: Tensor) -> None:
        changed[name] = downcast(new, params[name].dtype).to(params[name].device).contiguous()

    def turn(name: str, leaf: Tensor, axis: int) -> None:
        rows = leaf.movedim(axis, -1)
        turned = multiply(rows.reshape(1, -1, stream.width), rotation[None].to(rows))
        store(name, turned.view(rows.shape).movedim(-1, axis))

    norms = collections.defaultdict(list)
    for reader, leaves in stream.readers.items():
        norms[leaves].append(reader)
    for leaves, readers in progress(norms.items(), "Rotating the stream", len(norms)):
        gain = values(leaves[0].name) + leaves[0].offset if leaves else rotation.new_ones(())
        biases = {r.weight: [n for n in r.leaves if n != r.weight] for r in readers}
        # A norm's own bias is best out of the way, as under a small gain it would swamp the rest.
        shift = values(leaves[1].name) if leaves[1:] else None
        for name, bias in biases.items():
            axis = feature_axis(layouts[name], "inputs")
            weight = values(name).movedim(axis, -1)
            if shift is not None and all(biases.values()):
                store(bias[0], values(bias[0]) + weight @ shift)
            turn(name, (weight * gain).movedim(-1, axis), axis)
        if leaves:
            store(leaves[0].name, torch.full_like(gain, 1 - leaves[0].offset))
        if shift is not None:
            turn(
                leaves[1].name, (shift / gain).where(shift != 0, 0) * (not all(biases.values())), -1
            )
    for name in stream.writers:
        turn(name, values(name), feature_axis(layouts[name], "outputs"))
    for name in stream.added:
        turn(name, values(name), -1)
    return changed


def rotated_values(data: Calibration, params: Leaves, layouts: Mapping[str, Layout]) -> Leaves:
    """The leaves that change when the values of each attention head turn."""
    once, changed = used_once(data.operations) & params.keys(), {}
    for writer, reader, rows in value_heads(data):
        if not once >= {*writer.leaves, reader.weight} or {writer.weight, reader.weight} - {
            *layouts
        }:
            continue
        rotation = random_rotation(rows.shape[1], reader.weight)
        sides = [(reader.weight, "inputs", torch.arange(rows.numel()).view_as(rows))]
        sides += [(name, "outputs", rows.unique(dim=0)) for name in writer.leaves]
        for name, side, heads in sides:
            changed[name] = leaf = params[name].clone()
            features = leaf.movedim(feature_axis(layouts.get(name), side), -1)
            before = upcast(features[..., heads.to(leaf.device)])
            features[..., heads.to(leaf.device)] = downcast(
                before @ rotation.to(before), leaf.dtype
            )
    return changed


def _require_all_known(
    stream: Stream, data: Calibration, params: Leaves, layouts: Mapping[str, Layout]
) -> None:
    """A leaf that did not run, as a vision tower's on text, would be left behind unnoticed."""
    used = {name for operation in data.operations for name in operation.leaves}
    for name, leaf in data.model.named_parameters():
        if name not in used and stream.width in leaf.shape:
            raise NotRotatable(f"{name!r} may use it, but the batches do not reach that")
    layers = stream.writers | {reader.weight for reader in stream.readers}
    gains = {gain.name for gains in stream.readers.values() for gain in gains}
    biases = {name for reader in stream.readers for name in reader.leaves}
    leaves, once = layers | gains | biases | stream.added, used_once(data.operations) & {*params}
    if others := (layers - layouts.keys()) | (leaves - once):
        raise NotRotatable(f"{min(others)!r} is shared, computed or not among the parameters")
