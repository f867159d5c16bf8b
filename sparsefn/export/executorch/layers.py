"""Finding the compressed layers in an exported graph, with their BatchNorms folded in."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sparsefn.export.integers import IntegerWeight, integer_weight, is_integer
from sparsefn.formats.compressed import Compressed
from sparsefn.models.batch_norm import FoldedNorm, fold_statistics

aten = torch.ops.aten
INT8, DYNAMIC_INT8, DYNAMIC_INT4, FLOAT = "int8", "dynamic int8", "dynamic int4", "float"
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)


class Layer(NamedTuple):
    """One call of a compressed layer. Its node takes the input, the weight and the bias first.

    Attributes:
        norm: a BatchNorm that was taken out of the graph. The `bias` includes it already.
    """

    name: str
    leaf: Compressed
    bias: Tensor | None
    norm: FoldedNorm | None

    def floats(self) -> Tensor:
        """The decoded weight, outputs first."""
        weight = self.leaf.dense()
        weight = weight.T if self.leaf.layout.transposed else weight
        return weight if self.norm is None else weight * by_output(self.norm.scale, weight)

    def integers(self) -> IntegerWeight:
        weight = integer_weight(self.leaf)
        assert weight is not None
        if self.norm is None:
            return weight
        return weight._replace(scale=weight.scale * self.norm.scale[:, None])


def by_output(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (weight.ndim - 1))


def best_kernel(leaf: Compressed) -> str:
    """The fastest of XNNPACK's kernels that takes the leaf's formats."""
    weight, inputs = integer_weight(leaf), leaf.activations.get("input")
    if weight is None or inputs is None or not is_integer(inputs.format) or leaf.layout.lookup:
        return FLOAT
    is_matrix = len(leaf.shape) == 2
    if is_matrix and weight.bits <= 4 and int4_block(weight):
        return DYNAMIC_INT4
    if weight.centred() is None or len(leaf.shape) > 4:
        return FLOAT
    if inputs.dynamic is None and (is_matrix or not leaf.layout.transposed):
        return INT8
    return DYNAMIC_INT8 if is_matrix else FLOAT


def int4_block(weight: IntegerWeight) -> int | None:
    """The inputs that share a scale in XNNPACK's 4-bit kernel, which pads nothing."""
    block = weight.best_block((32, 64, 128, 256))
    return block if block and weight.codes.shape[1] % block == 0 else None


def take_layers(module: fx.GraphModule, leaves: dict[str, Any]) -> dict[str, Layer]:
    """The layers by the names of their nodes. Their BatchNorms are removed from the graph."""
    _remove_dropout(module.graph)
    return dict(_layers(module, leaves))


def only_user(node: fx.Node) -> fx.Node | None:
    """The node that uses this one's values, if just one does. Reading its shape does not count."""
    users = value_users(node)
    return users[0] if len(users) == 1 else None


def value_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is not aten.sym_size.int]


def operation(node: fx.Node | None) -> str:
    """The name of a node's operator, the same for its in-place form."""
    return str(getattr(node and node.target, "__name__", "")).partition(".")[0].removesuffix("_")


def _remove_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if operation(node) in ("dropout", "feature_dropout") and not node.args[2]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _layers(module: fx.GraphModule, leaves: dict[str, Any]) -> Iterator[tuple[str, Layer]]:
    held = module.state_dict(keep_vars=True)
    # A tied weight is known by the name that the tree has for it.
    names = {held[name].data_ptr(): name for name in leaves if name in held}
    for node in list(module.graph.nodes):
        is_addmm = node.target is aten.addmm.default and not node.kwargs
        if not (is_addmm or node.target is aten.linear.default or node.target in _CONVOLUTIONS):
            continue
        args = (*node.args[1:], node.args[0]) if is_addmm else (*node.args, None)
        weight, bias = (_stored(module, x) for x in args[1:3])
        name = None if weight is None else names.get(weight.data_ptr())
        if name is None or not isinstance(leaf := leaves[name], Compressed):
            continue
        has_plain_bias = args[2] is None or (bias is not None and bias.ndim == 1)
        if leaf.layout.transposed != is_addmm or not has_plain_bias or len(leaf.shape) < 2:
            continue
        if is_addmm:
            node.target = aten.linear.default
        node.args = (*args[:3], *node.args[3:])
        norm = _take_norm(module, node, len(leaf.shape))
        yield node.name, Layer(name, leaf, bias if norm is None else norm.apply(bias), norm)


def _take_norm(module: fx.GraphModule, node: fx.Node, weight_axes: int) -> FoldedNorm | None:
    norm = only_user(node)
    # A BatchNorm works along the second axis, which must hold the layer's outputs.
    if norm is None or norm.target is not aten.batch_norm.default:
        return None
    if norm.args[0] is not node or norm.args[5] or node.meta["val"].ndim != weight_axes:
        return None
    gain, shift, mean, variance = parts = [_stored(module, x) for x in norm.args[1:5]]
    if (
        mean is None
        or variance is None
        or sum(x is None for x in parts) != norm.args[1:5].count(None)
    ):
        return None
    norm.replace_all_uses_with(node)
    eps: Any = norm.args[7]
    module.graph.erase_node(norm)
    return fold_statistics(mean, variance, eps, gain, shift)


def _stored(module: fx.GraphModule, node: Any) -> Tensor | None:
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    tensor: Tensor = operator.attrgetter(str(node.target))(module)
    return tensor.detach()
