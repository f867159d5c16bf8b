"""Tracing a block with `torch.fx`, and checking by running it that the trace is true.

A trace runs Python on proxies, so it misreads code that asks what type its input has, and it drops
side effects. `trace_block` rejects side effects, and `run_and_compare` finds the rest.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.torch_compat.modules import TENSOR_TABLES, has_forward_hooks, without_compiler_marks


class Snapshot:
    """The attributes, hooks and children of some modules, to tell later whether any has changed."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        self.attributes = [
            {
                key: value.copy()
                if isinstance(value, dict | list | set) and key not in TENSOR_TABLES
                else value
                for key, value in without_compiler_marks(vars(module)).items()
            }
            for module in self.modules
        ]

    def is_current(self) -> bool:
        try:
            return all(
                now == before or without_compiler_marks(now) == before
                for now, before in zip(map(vars, self.modules), self.attributes, strict=True)
            )
        except (RuntimeError, ValueError):  # an array was replaced, and has no truth value
            return False


def trace_block(block: nn.Module) -> fx.Graph | None:
    """The graph of `block.forward`, if that maps one tensor to one and has no side effects."""
    inner = [module for module in block.modules() if module is not block]
    if "forward" in vars(block) or any(map(has_forward_hooks, inner)):
        return None
    shared = (*block.parameters(), *block.buffers(), *(m for m in inner if type(m) is KernelLayer))
    scratch = copy.deepcopy(block, {id(part): part for part in shared})
    before, tracer = Snapshot(scratch.modules()), _Tracer()
    try:
        graph = tracer.trace(scratch)
    except Exception:  # code may raise anything when it meets a proxy
        return None
    if not before.is_current() or any(proxy() is not None for proxy in tracer.proxies):
        return None  # forward changed an attribute, or stored an activation
    kinds, result = [node.op for node in graph.nodes], graph.output_node().args[0]
    # A tensor in the graph would keep its present value, and a container would lose its class.
    fits = kinds.count("placeholder") == 1 and "get_attr" not in kinds
    return graph if fits and isinstance(result, fx.Node) else None


def run_and_compare(
    forward: Callable[[Tensor], Any], traced: Callable[[Tensor], Any], values: Tensor
) -> tuple[Any, bool]:
    """Returns `forward(values)`, and whether `traced` makes the same calls with the same result."""
    try:
        traced(values.clone())  # kernels make other calls the first time, to fill their caches
        found, traced_calls = _record_calls(traced, values.clone())
    except Exception:  # if the input is at fault, `forward` raises too
        return forward(values), False
    out, calls = _record_calls(forward, values)
    comparable = type(out) is type(found) is Tensor and calls == traced_calls
    return out, comparable and torch.equal(out.nan_to_num(), found.nan_to_num())


def _record_calls(fn: Callable[[Tensor], Any], values: Tensor) -> tuple[Any, list[Any]]:
    with _CallRecorder() as recorder:
        return fn(values), recorder.calls


class _CallRecorder(TorchFunctionMode):
    """Lists each torch function that is called, with the numbers among its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, int | float)]
        self.calls.append((getattr(func, "__name__", ""), numbers))
        return func(*args, **kwargs)


class _Tracer(fx.Tracer):
    """Its leaves are torch's own layers and ours, which are safe to run more than once."""

    def __init__(self) -> None:
        super().__init__()
        self.proxies: list[weakref.ref[fx.Proxy]] = []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, KernelLayer) or super().is_leaf_module(m, module_qualified_name)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise TypeError("a tensor would become a constant")
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        proxy = _Proxy(node, self)
        self.proxies.append(weakref.ref(proxy))
        return proxy


def _in_place(operation: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", operation, (self, other), {}
    )


class _Proxy(fx.Proxy):
    """`torch.fx` would record `x += y` as `x = x + y`, and find `x.dtype is ...` false."""

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(Tensor, name, callable)):
            raise TypeError(f"a proxy has no {name}")
        return super().__getattr__(name)

    __iadd__, __isub__ = _in_place(operator.iadd), _in_place(operator.isub)
    __imul__, __itruediv__ = _in_place(operator.imul), _in_place(operator.itruediv)
