"""Reading and extending an ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from sparsefn.base.optional_imports import import_optional

Model: TypeAlias = Any
Graph: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any
"""The classes of `onnx_ir`, which is imported only when it is used."""

MARKERS, MICROSOFT = "sparsefn", "com.microsoft"
"""The domains of the nodes that stand for layers until they get kernels, and of ONNX Runtime's own."""


def onnx_ir() -> Any:
    return import_optional("onnx_ir", "onnx")


def constant_of(value: Value | None) -> Any:
    """The array that a value always holds, or None."""
    tensor = None if value is None else onnx_ir().convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operator_of(node: Node | None) -> str:
    """Such as "Relu" or "sparsefn::Layer". It is empty for None."""
    return "" if node is None else f"{node.domain}::{node.op_type}".removeprefix("::")


def attributes_of(node: Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def readers(value: Value) -> list[Node | None]:
    """The nodes that read a value, and not just its shape. None stands for the graph's output."""
    nodes = [node for node in value.consumers() if node.op_type != "Shape"]
    return [*nodes, None] if value.is_graph_output() else nodes


def only_reader(value: Value) -> Node:
    """The one node that reads a value, or None."""
    found = readers(value)
    return found[0] if len(found) == 1 else None


def all_nodes(graph: Graph) -> Iterator[Node]:
    """A snapshot of the nodes in order, with those of subgraphs."""
    return iter(list(graph.all_nodes()))


def all_values(graph: Graph) -> list[Value]:
    """The inputs, and the results of all nodes."""
    return [*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)]


def remove_unused(model: Model) -> None:
    import_optional("onnx_ir.passes.common", "onnx").RemoveUnusedNodesPass()(model)


class Builder:
    """Adds nodes just before `self.cursor`, and constants to the model's main graph."""

    def __init__(self, model: Model, prefix: str) -> None:
        self.model, self.prefix, self.counter = model, prefix, itertools.count()
        self.cursor: Node = None

    def constant(self, array: Any, name: str | None = None) -> Value:
        """An initializer. One that has a name is stored once, however often it is asked for."""
        array = np.asarray(array.numpy() if isinstance(array, Tensor) else array, order="C")
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        stored = self.model.graph.initializers
        if name in stored:
            earlier = stored[name].const_value.numpy()
            if earlier.dtype == array.dtype and np.array_equal(earlier, array):
                return stored[name]
        if name is None or name in stored:
            name = f"{name or self.prefix}_{next(self.counter)}"
        tensor = onnx_ir().tensor(array)
        value = onnx_ir().val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Node:
        """Inputs that are numbers or arrays become constants."""
        ir, (domain, _, op_type) = onnx_ir(), operator.rpartition("::")
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        name = f"{self.prefix}_{op_type}_{next(self.counter)}"
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for at, output in enumerate(node.outputs):
            output.name = f"{name}_{at}"
        self.cursor.graph.insert_before(self.cursor, node)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        return node

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Adds a node, and returns its output."""
        return self.node(operator, *inputs, **attributes).outputs[0]

    def subgraph(self, inputs: list[Value], write: Callable[[], list[Value]]) -> Graph:
        """A loop's body or a branch. `write` adds its nodes, and returns its results, which are floats."""
        ir, cursor = onnx_ir(), self.cursor
        self.cursor = end = ir.node("Identity", [None])
        graph = ir.Graph(inputs, [], nodes=[end], name=f"{self.prefix}_{next(self.counter)}")
        for result in write():
            result.dtype = ir.DataType.FLOAT
            graph.outputs.append(result)
        graph.remove(end)
        self.cursor = cursor
        return graph

    def cast(self, value: Value, dtype: str) -> Value:
        return self("Cast", value, to=onnx_ir().DataType[dtype])


def replace_value(old: Value, new: Value) -> None:
    """Makes all that read `old` read `new`, which takes its shape and, as an output, its name."""
    new.shape, new.type = old.shape, old.type
    if old.is_graph_output():
        if new.is_graph_output() or new.producer() is None:
            copy = onnx_ir().node("Identity", [new], name=f"{old.name}_copy")
            old.producer().graph.insert_after(old.producer(), copy)
            new = copy.outputs[0]
            new.shape, new.type = old.shape, old.type
        old.name, new.name = f"{old.name}_replaced", old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
