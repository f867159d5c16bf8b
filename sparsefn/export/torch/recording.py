"""Recording the torch calls of one real run of a block as a graph, and replaying such a graph.

A recording holds for other inputs only if Python never saw a tensor's values and left nothing behind.
The recorder notices both, and notes whether the code read any shape.
"""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.export.torch.channels_last import VIEWS, view
from sparsefn.models.tap import tensors_in
from sparsefn.torch_compat.memory import storage_id

active_recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar(
    "active_recorder", default=None
)
_SIZES = frozenset("size numel nelement __len__".split())
_KINDS = frozenset("__get__ dim ndimension is_floating_point is_complex is_contiguous".split())
_WRITES = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ipow iand ior".split()
)


class Recorder(TorchFunctionMode):
    """Builds `graph` from the calls that are made under it.

    Attributes:
        faults: the number of calls that a replay could get wrong.
        reads_shapes: whether the graph holds only for inputs of the same shapes.
    """

    def __init__(self, inputs: list[Tensor], constants: Iterable[Tensor]) -> None:
        super().__init__()
        self.graph, self.faults, self.reads_shapes, self.is_busy = fx.Graph(), 0, False, False
        self.nodes: Any = WeakIdKeyDictionary(dict.fromkeys(constants))
        for values in inputs:
            self._note(values, self.graph.placeholder("input"))
        self.given = {storage_id(tensor) for tensor in self.nodes}

    def run(self, fn: Callable[[], Any]) -> Any:
        token = active_recorder.set(self)
        try:
            with self:
                return fn()
        finally:
            active_recorder.reset(token)

    def finish(self, outputs: list[Tensor]) -> None:
        self.graph.output(self._as_nodes(outputs))

    def leaves_tensors_behind(self) -> bool:
        """Whether any result is still alive. Ask once the outputs have been dropped."""
        return any(storage_id(tensor) not in self.given for tensor in self.nodes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.record(func, *args, **kwargs or {})

    def record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `func`, which is one node whatever it calls in turn."""
        if self.is_busy:
            return func(*args, **kwargs)
        self.is_busy = True
        try:
            target = functools.partial(view, func) if func in VIEWS else func
            out = target(*args, **kwargs)
            self._add(getattr(func, "__name__", ""), target, args, kwargs, out)
        except Exception:  # the block may catch it, and go another way
            self.faults += 1
            raise
        finally:
            self.is_busy = False
        return out

    def _add(self, name: str, target: Any, args: Any, kwargs: Any, out: Any) -> None:
        operands, results = tensors_in([*args, *kwargs.values()]), tensors_in([out])
        if not results and name != "__setitem__":
            reads_size = name in _SIZES or isinstance(out, torch.Size)
            self.reads_shapes |= reads_size
            self.faults += bool(operands) and not reads_size and name not in _KINDS
            return
        if "dropout" in name and out is operands[0]:
            return
        is_write = name in _WRITES or (name[-1:] == "_" != name[:1]) or kwargs.get("inplace")
        written = tensors_in([kwargs.get("out")]) + (operands[:1] if is_write else [])
        self.faults += any(storage_id(tensor) in self.given for tensor in written)
        self.faults += torch.is_autocast_enabled("cpu")
        given = self._as_nodes(args), dict(self._as_nodes(kwargs))
        node = self.graph.create_node("call_function", target, *given, name="call")
        node.meta["name"] = name
        if isinstance(out, Tensor):
            self._note(out, node)
        elif out is not None:
            self.reads_shapes = True  # the number of results may depend on one
            self.faults += len(results) != len(out)
            for at, result in enumerate(results):
                self._note(result, self.graph.call_function(operator.getitem, (node, at)))

    def _note(self, tensor: Tensor, node: fx.Node) -> None:
        node.meta.update(shape=tensor.shape, dtype=tensor.dtype)
        self.nodes[tensor] = node

    def _as_nodes(self, values: Any) -> Any:
        def as_node(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            self.faults += value not in self.nodes  # it comes from outside the block
            node = self.nodes.get(value)
            return value if node is None else node

        return map_aggregate(values, as_node)


class ShapeChangedError(Exception):
    """The data decide a shape that the recorded code had read."""


class Replay:
    """Runs a graph, and frees each value after its last use."""

    def __init__(self, graph: fx.Graph, checks_shapes: bool) -> None:
        self.inputs, self.outputs = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        last_user = {used: node for node in graph.nodes for used in node.all_input_nodes}
        self.steps: list[Any] = [
            (
                node,
                node.target,
                node.args,
                node.kwargs,
                node.meta.get("shape") if checks_shapes else None,
                [used for used in node.all_input_nodes if last_user[used] is node],
            )
            for node in graph.nodes
            if node.op == "call_function"
        ]

    def __call__(self, inputs: list[Tensor]) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        read: Any = values.__getitem__
        for node, target, args, kwargs, shape, freed in self.steps:
            values[node] = target(*map_arg(args, read), **kwargs and map_arg(kwargs, read))
            if shape is not None and values[node].shape != shape:
                raise ShapeChangedError
            for used in freed:
                del values[used]
        return map_arg(self.outputs, read)
