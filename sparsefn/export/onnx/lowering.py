"""Giving each marker of a traced graph its kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sparsefn.export.integers import integer_weight
from sparsefn.export.onnx import graphs, recurrent, weights
from sparsefn.export.onnx.equivalents import faster_equivalent
from sparsefn.export.onnx.graphs import MARKERS, Builder, Model, Value, operator_of
from sparsefn.export.onnx.kernels import KernelWriter
from sparsefn.export.onnx.layers import (
    LAYER,
    RECURRENCE,
    ROUND,
    WEIGHT,
    Layer,
    marker_name,
    tensor_key,
)
from sparsefn.export.onnx.plan import Choices, Kernel, plan_graph
from sparsefn.export.onnx.quantizers import Quantizer
from sparsefn.models.batch_norm import FoldedNorm
from sparsefn.models.sites import activation_hooks, split_site


class Traced(NamedTuple):
    """A graph of markers, its layers by node name, and the leaves that the markers name."""

    model: Model
    layers: Mapping[str, Layer]
    leaves: dict[str, Any]


class Lowered(NamedTuple):
    """A graph that a runtime can load, each integer layer's kernels, and why some are float."""

    model: Model
    kernels: dict[str, set[Kernel]]
    reasons: dict[str, str]


def lower(traced: Traced, choices: Choices) -> Lowered:
    """One variant of the export. `traced` is not changed."""
    model, leaves, sites = traced.model.clone(), traced.leaves, activation_hooks(traced.leaves)
    plan = plan_graph(model.graph, traced.layers, sites, choices)
    trained = {name for name, leaf in leaves.items() if getattr(leaf, "trained", False)}
    writer = KernelWriter(op := Builder(model, "kernel"), choices, trained)
    kernels: dict[str, set[Kernel]] = {}
    stored = {_before_clips(value): (value, grid) for value, grid in plan.stored.items()}
    for node in graphs.all_nodes(model.graph):
        op.cursor, kind, own = node, operator_of(node), node.outputs[0]
        last, grid = stored.get(own, (own, None))
        result = None
        if kind == LAYER:
            layer = _divided(traced.layers[node.name], grid)
            kernels.setdefault(layer.name, set()).add(plan.kernels[node])
            result = writer.layer(layer, plan.kernels[node], node.inputs[0], plan.inputs.get(node))
        elif kind == ROUND:
            site, x, rank = marker_name(node), node.inputs[0], len(own.shape)
            if node in plan.inputs:
                result = writer.rounded(x, plan.inputs[node], rank)
            else:
                result = writer.unquantized(x, sites[site], split_site(site, leaves)[0], rank)
        elif kind == WEIGHT:
            result = _decoded(op, marker_name(node), leaves[marker_name(node)])
        elif kind == RECURRENCE:
            for name, (kernel, reason) in recurrent.write(writer, node, leaves).items():
                kernels[name], plan.reasons[name] = {kernel}, reason
            continue
        elif grid is not None:
            result = op(kind, *node.inputs, **graphs.attributes_of(node))
        elif choices.runtime == "onnxruntime":
            result = faster_equivalent(op, node, plan, choices.exact)
        if result is None:
            continue
        result.shape, result.type = own.shape, own.type
        if grid is not None:
            result = writer.rounded(result, grid, len(own.shape), divided=True)
        for replaced in {own, last}:
            graphs.replace_value(replaced, result)
    graphs.remove_unused(model)
    model.opset_imports.pop(MARKERS, None)
    return Lowered(model, kernels, plan.reasons)


def _before_clips(value: Value) -> Value:
    """Where a stored value comes from. The plan has made sure that its grid does the clips' work."""
    while operator_of(value.producer()) in ("Relu", "Clip"):
        value = value.producer().inputs[0]
    return value


def _divided(layer: Layer, grid: Quantizer | None) -> Layer:
    """The layer with its outputs divided by the factors of the grid that they are stored on."""
    if grid is None or not grid.factors:
        return layer
    return layer.folded(FoldedNorm(1 / torch.tensor(grid.factors), torch.zeros(len(grid.factors))))


def _decoded(op: Builder, name: str, leaf: Any) -> Value:
    weight = integer_weight(leaf)
    assert weight is not None
    return weights.decoded(
        op, tensor_key(name), weight, transposed=leaf.layout.transposed, at_load=True
    )
