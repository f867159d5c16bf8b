"""Rewriting a recorded graph, so that each convolution runs fused, in int8 or in float."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from sparsefn.export.torch import fused_convolution as fused
from sparsefn.export.torch.costs import SLOWER, int8_is_faster
from sparsefn.export.torch.fused_convolution import IDENTITY, Checked, Convolution, Function
from sparsefn.export.torch.int8_convolution import Int8Convolution, PackedConvolution
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.models.batch_norm import fold_statistics
from sparsefn.torch_compat.kernels import Geometry

Rows = dict[Any, dict[str, str]]
"""Columns of the kernel table, by the name of a layer's weight or else by the weight itself."""

_MUCH_WORK = 2**22  # products for each sample
_FUNCTIONS = {
    "relu": Function("ReLU", ("relu", [], ""), Tensor.relu_),
    "hardswish": Function("hardswish", ("hardswish", [], ""), lambda x: F.hardswish(x, True)),
    "hardsigmoid": Function(
        "hardsigmoid", ("hardsigmoid", [], ""), lambda x: F.hardsigmoid(x, True)
    ),
    "silu": Function("SiLU", ("swish", [], ""), lambda x: F.silu(x, True)),
    "sigmoid": Function("sigmoid", ("sigmoid", [], ""), Tensor.sigmoid_),
}


def fuse(graph: fx.Graph, packed: dict[Any, Any], may_be_small: bool) -> Rows:
    """Rewrites `graph` in place. `packed` keeps weights between the graphs of one block."""
    rows: Rows = {}
    convolutions: dict[fx.Node, Convolution] = {}
    for node in list(graph.nodes):
        if (found := _convolution(node)) is not None:
            key, conv = found
            convolutions[node], absorbed = _absorb_successors(node, conv)
            node.meta["row"] = rows[key] = {"fused": ", ".join(absorbed)}
    work = sum(x.pixels * x.weight.numel() // x.shape[0] for x in convolutions.values())
    may_float = not may_be_small or work >= _MUCH_WORK
    in_int8: dict[fx.Node, Any] = {}
    for node, conv in convolutions.items():
        producer = convolutions[node.args[0]] if node.args[0] in in_int8 else None  # type: ignore[index]
        if conv.kernel is not None and not (may_float and _prefers_float(conv, producer)):
            in_int8[node] = conv.kernel
    for node, conv in convolutions.items():
        is_int8 = node in in_int8
        steps = _int8_steps(node, conv, in_int8) if is_int8 else _float_steps(node, conv, packed)
        node.target = Checked(*steps, node.meta["row"])
    for node in list(graph.nodes):
        _add_in_place(node, convolutions)
    return rows


def _convolution(node: fx.Node) -> tuple[Any, Convolution] | None:
    """Decodes a convolution of constant weights. Its node then takes only the input."""
    values: Any
    if node.target is KernelLayer.product:
        layer, values, bias = _arguments(node, "layer values bias")
        if not isinstance(kernel := layer.kernel, Int8Convolution):
            return None
        key, weight, scale, geometry = layer.name, kernel.codes, kernel.scale, kernel.geometry
    elif node.target is F.conv2d and node.meta["dtype"] == torch.float32:
        names = "input weight bias stride padding dilation groups"
        values, weight, bias, *sizes, groups = _arguments(node, names, None, None, None, 1, 0, 1, 1)
        if not isinstance(weight, Tensor) or isinstance(sizes[1], str):
            return None
        pairs = [([x] if isinstance(x, int) else [*x]) * 2 for x in sizes]
        key, kernel, scale = weight, None, torch.ones(len(weight))
        geometry = Geometry(pairs[0][:2], pairs[1][:2], pairs[2][:2], groups)
    else:
        return None
    if not isinstance(values, fx.Node) or isinstance(bias, fx.Node):
        return None
    if len(shape := values.meta["shape"]) != weight.ndim:
        return None
    node.args, node.kwargs = (values,), {}
    bias = torch.zeros(len(weight)) if bias is None else bias.float()
    result = node.meta["shape"], node.meta["dtype"]
    return key, Convolution(kernel, weight, scale.float(), bias, geometry, IDENTITY, shape, *result)


def _absorb_successors(node: fx.Node, conv: Convolution) -> tuple[Convolution, list[str]]:
    absorbed = []
    if (user := _only_user(node)) is not None and user.target is F.batch_norm:
        names = "input running_mean running_var weight bias training momentum eps"
        _, mean, variance, gain, shift, training, _, eps = _arguments(user, names)
        if user.all_input_nodes == [node] and not training:
            norm = fold_statistics(mean, variance, eps, gain, shift)
            conv = conv._replace(scale=conv.scale * norm.scale, bias=norm.apply(conv.bias))
            absorbed.append("BatchNorm")
            _merge(user, node)
    if (user := _only_user(node)) is not None and (function := _function(user)):
        conv = conv._replace(function=function)
        absorbed.append(function.name)
        _merge(user, node)
    return conv, absorbed


def _function(node: fx.Node) -> Function | None:
    name = node.meta.get("name", "").removesuffix("_")
    if len(node.all_input_nodes) != 1 or "out" in node.kwargs:
        return None
    if name in ("relu6", "hardtanh"):
        _, *limits = _arguments(node, "input min_val max_val", None, -1.0, 1.0)
        low, high = (0.0, 6.0) if name == "relu6" else map(float, limits)
        name = "ReLU6" if (low, high) == (0, 6) else name
        return Function(name, ("hardtanh", [low, high], ""), lambda x: x.clamp_(low, high))
    if name == "leaky_relu":
        slope = float(_arguments(node, "input negative_slope", None, 0.01)[1])
        return Function("leaky ReLU", (name, [slope], ""), lambda x: F.leaky_relu_(x, slope))
    if name == "gelu":
        kind = _arguments(node, "input approximate", None, "none")[1]
        return Function("GELU", (name, [], kind), lambda x: F.gelu(x, approximate=kind))
    return _FUNCTIONS.get(name)


def _prefers_float(conv: Convolution, producer: Convolution | None) -> bool:
    """`producer` is the int8 convolution that gives this one its input, if one does."""
    kernel: Any = conv.kernel
    is_free = kernel.may_skip_rounding and kernel.rounding.only_rounds_to_byte
    if not is_free or conv.dtype != torch.float32:
        return False
    remainder = PackedConvolution.of(conv.weight, conv.geometry).remainder
    if conv.weight.shape[1] == 1 and conv.geometry.groups > 1:
        # A depthwise layer waits for memory. It gains only if its input is in bytes already.
        return bool(remainder) or producer is None or not fused.gives_codes(producer, kernel)
    inputs = conv.shape.numel() // conv.pixels
    return not int8_is_faster(conv.pixels, conv.weight.numel(), inputs, len(conv.weight), remainder)


def _int8_steps(node: fx.Node, conv: Convolution, in_int8: dict[fx.Node, Any]) -> tuple[Any, Any]:
    source: Any = node.args[0]
    if not source.meta.get("gives_codes"):
        rounding = in_int8[node].rounding
        _prepend(node, lambda values: rounding.as_bytes(values)[0])
    user = _only_user(node)
    following = in_int8.get(user) if user else None
    if following is not None and following.rounding.only_rounds_to_byte:
        node.meta["gives_codes"], row = True, node.meta["row"]
        row["fused"] = f"{row['fused']}, rounding".removeprefix(", ")
    else:
        following = None
    return fused.in_int8(conv, following)


def _float_steps(node: fx.Node, conv: Convolution, packed: dict[Any, Any]) -> tuple[Any, Any]:
    def shared(layout: str, make: Callable[[], Tensor]) -> Tensor:
        key = layout, id(conv.weight), conv.scale.numpy().tobytes(), repr(conv.geometry)
        if key not in packed:
            packed[key] = make()
        return packed[key]  # type: ignore[no-any-return]

    node.meta["row"]["kernel"] = "float"
    if conv.kernel is not None:
        node.meta["row"]["reason"] = SLOWER
        if (limits := conv.kernel.limits) is not None:
            _prepend(node, functools.partial(torch.clamp, min=limits[0], max=limits[1]))
    return fused.in_float(conv, shared)


def _add_in_place(node: fx.Node, convolutions: dict[fx.Node, Convolution]) -> None:
    """A residual sum and its ReLU may overwrite a convolution's result that nothing else reads."""
    is_add = node.meta.get("name") in ("add", "__add__") and not node.kwargs
    sides = node.all_input_nodes
    if not is_add or len(sides) != 2 or len(node.args) != 2:
        return
    if own := [side for side in sides if side in convolutions and len(side.users) == 1]:
        node.target, node.args = _add_into, (own[0], sides[sides[0] is own[0]])
        if (user := _only_user(node)) is not None and user.meta.get("name") == "relu":
            user.target, user.args, user.kwargs = Tensor.relu_, (node,), {}


def _add_into(target: Tensor, other: Tensor) -> Tensor:
    fits = target.shape == other.shape and target.dtype == other.dtype
    return target.add_(other) if fits else target + other


def _arguments(node: fx.Node, names: str, *defaults: Any) -> list[Any]:
    keys = names.split()
    given = dict(zip(keys, defaults, strict=False)) | dict(zip(keys, node.args, strict=False))
    return [node.kwargs.get(key, given.get(key)) for key in keys]


def _prepend(node: fx.Node, step: Callable[[Tensor], Tensor]) -> None:
    with node.graph.inserting_before(node):
        node.args = (node.graph.create_node("call_function", step, node.args, name="step"),)


def _merge(user: fx.Node, node: fx.Node) -> None:
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
