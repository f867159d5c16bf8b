"""Finding the integer layers of a traced graph. Each becomes one node, with what folds into it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.export.integers import IntegerWeight, integer_weight
from sparsefn.export.onnx import graphs
from sparsefn.export.onnx.graphs import MARKERS, Model, Node, Value, constant_of, operator_of
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models.batch_norm import FoldedNorm, fold_statistics
from sparsefn.models.sites import activation_hooks

WEIGHT, ROUND = f"{MARKERS}::Weight", f"{MARKERS}::Round"
LAYER, RECURRENCE = f"{MARKERS}::Layer", f"{MARKERS}::Recurrence"


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a convolution or a linear layer whose weight is integers.

    Attributes:
        name: the weight's leaf.
        weight, bias: with `norm` folded in.
        geometry: a convolution's attributes. It is None for a linear layer.
        rank: the number of axes of its input.
        rounding: how `sf.apply` rounds that input.
        norm: the BatchNorm, or other factors and terms, that followed the layer.
    """

    name: str
    weight: IntegerWeight
    bias: Tensor | None
    geometry: dict[str, Any] | None
    rank: int
    rounding: Activation | None = None
    norm: FoldedNorm | None = None

    @property
    def key(self) -> str:
        """What the names of its tensors start with, in the file."""
        return tensor_key(self.name)

    @property
    def groups(self) -> int:
        return int((self.geometry or {}).get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self.weight.codes) > 1 and self.weight.codes.shape[1] == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a convolution that is just a product at each position."""
        return (
            self.geometry is not None
            and self.groups == 1
            and set(self.weight.codes.shape[2:]) == {1}
            and not any(self.geometry.get("pads", ()))
        )

    def folded(self, norm: FoldedNorm) -> Layer:
        """The layer followed by `norm`."""
        weight = self.weight._replace(scale=self.weight.scale * norm.scale[:, None])
        first = self.norm
        both = FoldedNorm(first.scale * norm.scale, norm.apply(first.shift)) if first else norm
        return replace(self, weight=weight, bias=norm.apply(self.bias), norm=both)


def tensor_key(leaf: str) -> str:
    return leaf.replace(".", "/")


def marker_name(node: Node) -> str:
    """The leaf or the site that a marker stands for."""
    return str(node.attributes["name"].value)


def collapse_layers(model: Model, leaves: dict[str, Any]) -> dict[str, Layer]:
    """Replaces each product with an integer weight by a `LAYER` node. Returns these by node name."""
    hooks, op, layers = activation_hooks(leaves), graphs.Builder(model, "layer"), {}
    weight_of = functools.cache(lambda name: integer_weight(leaves[name]))
    for node in graphs.all_nodes(model.graph):
        if operator_of(node) not in ("Conv", "Gemm", "MatMul"):
            continue
        if (view := _weight_view(node.inputs[1], leaves)) is None:
            continue
        if (layer := _layer_at(node, weight_of(view[0]), *view)) is None:
            continue
        source, result = node.inputs[0], node.outputs[0]
        if operator_of(source.producer()) == ROUND and marker_name(source.producer()) == layer.name:
            layer, source = replace(layer, rounding=hooks[layer.name]), source.producer().inputs[0]
        while (norm := _affine_after(result, layer)) is not None:
            layer, result = layer.folded(norm), graphs.only_reader(result).outputs[0]
        op.cursor = node
        collapsed = op.node(LAYER, source)
        for earlier in {node.outputs[0], result}:  # a node may have read the shape of the first
            graphs.replace_value(earlier, collapsed.outputs[0])
        layers[collapsed.name] = layer
    graphs.remove_unused(model)
    return layers


def _weight_view(value: Value, leaves: dict[str, Any]) -> tuple[str, bool, slice] | None:
    """The leaf that `value` is a view of, whether its inputs come first, and which outputs it has."""
    node = value.producer()
    if operator_of(node) == WEIGHT:
        leaf: Compressed = leaves[marker_name(node)]
        return (
            marker_name(node),
            leaf.layout.transposed,
            slice(0, leaf.layout.features(leaf.shape)[0]),
        )
    if operator_of(node) not in ("Transpose", "Split", "Slice") or len(value.shape or ()) != 2:
        return None
    if (view := _weight_view(node.inputs[0], leaves)) is None:
        return None
    name, transposed, rows = view
    if node.op_type == "Transpose":
        return name, transposed != (list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]), rows
    outputs, inputs = int(transposed), int(not transposed)
    if not value.shape.is_static() or value.shape[inputs] != node.inputs[0].shape[inputs]:
        return None
    if node.op_type == "Split":
        start = sum(part.shape[outputs] for part in node.outputs[: value.index()])
    else:
        starts, _, *rest = map(constant_of, node.inputs[1:])
        if starts is None or starts.size != 1 or any(x is None or x != 1 for x in rest[1:]):
            return None
        start = int(starts.item()) % (rows.stop - rows.start)
    return name, transposed, slice(rows.start + start, rows.start + start + value.shape[outputs])


def _layer_at(
    node: Node, weight: IntegerWeight | None, name: str, transposed: bool, rows: slice
) -> Layer | None:
    """The layer, if the node multiplies by the weight the way round that its layout says."""
    given = graphs.attributes_of(node)
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    terms = constant_of(bias)
    if weight is None or node.inputs[0].shape is None or (bias is not None and terms is None):
        return None
    zero = None if weight.zero is None else weight.zero[rows]
    weight = weight._replace(codes=weight.codes[rows], scale=weight.scale[rows], zero=zero)
    if terms is not None and terms.shape != (len(weight.codes),):
        return None
    if node.op_type == "Conv":
        fits = not transposed
    else:
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        fits = is_plain and weight.codes.ndim == 2 and transposed != bool(given.get("transB"))
    geometry = given if node.op_type == "Conv" else None
    added = None if terms is None else torch.tensor(terms)
    return Layer(name, weight, added, geometry, len(node.inputs[0].shape)) if fits else None


def _affine_after(result: Value, layer: Layer) -> FoldedNorm | None:
    """What the only reader of `result` does, if it scales and shifts each of the layer's outputs."""
    node, outputs = graphs.only_reader(result), len(layer.weight.codes)
    axis = layer.rank - 1 if layer.geometry is None else 1
    if node is None or operator_of(node) not in ("BatchNormalization", "Add", "Mul"):
        return None
    others = [constant_of(x) for x in node.inputs if x is not result]
    if not others or any(x is None for x in others):
        return None
    if node.op_type == "BatchNormalization":
        gain, shift, mean, variance = map(torch.tensor, others)
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        return fold_statistics(mean, variance, epsilon, gain, shift) if axis == 1 else None
    other = torch.tensor(others[0])
    sizes = (1,) * (layer.rank - other.ndim) + other.shape
    if len(sizes) > layer.rank or sizes[axis] != other.numel() or other.numel() not in (1, outputs):
        return None
    if not other.isfinite().all():
        return None
    each = other.flatten().expand(outputs)
    if node.op_type == "Mul":
        return FoldedNorm(each, torch.zeros(outputs))
    return FoldedNorm(torch.ones(outputs), each)
