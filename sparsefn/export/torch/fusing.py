"""Running an int8 convolution, its BatchNorm and ReLU, and the next rounding, as one kernel.

What follows a convolution is read from the code of the blocks that hold it, by `torch.fx`. Only their
`forward` changes: each layer still gives the right result when it is called alone.
"""

from __future__ import annotations

import dis
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from sparsefn.export.torch.convolution import Int8Convolution
from sparsefn.export.torch.packed import Packed

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# A trace would miss a test of types, and leave its stand-ins behind in an attribute. A helper might too.
_UNTRACEABLE = frozenset(
    "isinstance type is_tensor hasattr getattr setattr append STORE_ATTR STORE_GLOBAL".split()
)


def fuse(block: nn.Module) -> None:
    """Rewrite, in place, the outermost blocks that can be traced."""
    if isinstance(block, Packed) or not any(map(_is_convolution, block.modules())):
        return
    graph = _traced(block) if _is_plain(block) else None
    if graph is None:
        for child in block.children():
            fuse(child)
        return
    for node in list(graph.graph.nodes):
        if type(_module_of(graph, node)) is nn.Identity and len(node.args) == 1:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    for node in list(graph.graph.nodes):
        layer = _module_of(graph, node)
        if isinstance(layer, Packed) and _is_convolution(layer) and len(node.args) == 1:
            _absorb(graph, node, layer)
        elif layer is not None:
            fuse(layer)
    _rectify_in_place(graph)
    graph.recompile()
    vars(block)["forward"] = graph


class _Fused(nn.Module):
    def __init__(self, layer: Packed, norm: Any, relu: bool, following: Any, coded: bool) -> None:
        super().__init__()
        self.layer, self.norm, self.relu, self.coded = layer, norm, relu, coded
        self.onto = None if following is None else following.kernel.rounding

    def forward(self, values: Tensor) -> Tensor:
        norm, bias, gain = self.norm, self.layer.bias, None
        if norm is not None:
            gain = (norm.running_var.float() + norm.eps).rsqrt()
            gain = gain if norm.weight is None else gain * norm.weight
            bias = (-norm.running_mean if bias is None else bias - norm.running_mean) * gain
            bias = bias if norm.bias is None else bias + norm.bias
        kernel: Any = self.layer.kernel
        out: Tensor = kernel.forward(values.detach(), bias, gain, self.relu, self.onto, self.coded)
        return out


def _absorb(graph: fx.GraphModule, node: fx.Node, layer: Packed) -> None:
    def take(fits: Callable[[fx.Node], Any]) -> fx.Node | None:
        if (user := _only_user(node)) is None or not fits(user):
            return None
        user.replace_all_uses_with(node)
        graph.graph.erase_node(user)
        return user

    norm = _module_of(graph, take(lambda user: _is_norm(_module_of(graph, user))))
    relu = take(lambda user: _is_relu(graph, user)) is not None
    after = _only_user(node)
    following: Any = _module_of(graph, after)
    if (
        after
        and after.args
        and _is_convolution(following)
        and following.kernel.rounding.is_whole_byte
    ):
        after.meta["coded"] = True
    else:
        following = None
    node.target = f"fused_{node.name}"
    graph.add_module(node.target, _Fused(layer, norm, relu, following, "coded" in node.meta))


def _rectify_in_place(graph: fx.GraphModule) -> None:
    """After a residual add into a convolution's result, which nothing else reads."""
    for node in graph.graph.nodes:
        after, target = _only_user(node), node.args[0] if node.target is operator.iadd else None
        owned = (
            isinstance(target, fx.Node)
            and isinstance(_module_of(graph, target), _Fused)
            and len(target.users) == 1
        )
        if owned and after and _is_relu(graph, after):
            after.op, after.target, after.args, after.kwargs = "call_method", "relu_", (node,), {}


def _is_norm(module: Any) -> bool:
    return type(module) in _NORMS and module.running_mean is not None and _unhooked(module)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _module_of(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return graph.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def _is_convolution(module: nn.Module | None) -> bool:
    return isinstance(module, Packed) and isinstance(module.kernel, Int8Convolution)


def _is_relu(graph: fx.GraphModule, node: fx.Node) -> bool:
    if (module := _module_of(graph, node)) is not None:
        return type(module) is nn.ReLU and _unhooked(module)
    return node.target in (F.relu, torch.relu, torch.relu_, "relu", "relu_")


def _unhooked(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks)


def _is_plain(module: nn.Module) -> bool:
    """Whether a trace can stand for this module's `forward` on every input."""
    forward = type(module).forward
    parameters = list(inspect.signature(forward).parameters.values())
    if len(parameters) != 2 or parameters[1].kind is not parameters[1].POSITIONAL_OR_KEYWORD:
        return False
    names = forward.__code__.co_names
    words = {*names, *(step.opname for step in dis.get_instructions(forward))}
    called = [
        getattr(type(module), name, None) or vars(module).get(name) or forward.__globals__.get(name)
        for name in names
    ]
    helpers = [
        f for f in called if callable(f) and not getattr(f, "__module__", "").startswith("torch")
    ]
    foreign = [m for m in called if inspect.ismodule(m) and not m.__name__.startswith("torch")]
    return not (
        "forward" in vars(module)
        or words & _UNTRACEABLE
        or helpers
        or foreign
        or forward.__closure__
    )


def _traced(block: nn.Module) -> fx.GraphModule | None:
    try:
        graph = _Tracer().trace(block)
    except Exception:  # code may do anything with a stand-in. Its parts are tried instead.
        return None
    *nodes, last = graph.nodes
    # A tensor in the graph would be the value of this moment, and a container would lose its class.
    if any(node.op == "get_attr" for node in nodes) or not isinstance(last.args[0], fx.Node):
        return None
    return fx.GraphModule(block, graph)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        holds = not isinstance(m, Packed) and any(map(_is_convolution, m.modules()))
        return not (holds and _is_plain(m) and _unhooked(m))

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):  # which torch.fx would store on the block
            raise TypeError
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _InPlace(node, self)


def _augmented(operation: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", operation, (self, other), {}
    )


class _InPlace(fx.Proxy):
    """`torch.fx` would record `x += y` as `x = x + y`, and find `x.dtype is ...` false."""

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(Tensor, name, callable)):
            raise TypeError
        return super().__getattr__(name)

    __iadd__, __isub__ = _augmented(operator.iadd), _augmented(operator.isub)
    __imul__, __itruediv__ = _augmented(operator.imul), _augmented(operator.itruediv)
