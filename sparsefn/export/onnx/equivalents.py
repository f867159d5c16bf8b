"""Operators between the layers that ONNX Runtime runs faster when they are written another way."""

from __future__ import annotations

import numpy as np

from sparsefn.export.onnx import graphs
from sparsefn.export.onnx.graphs import MICROSOFT, Builder, Node, Value, operator_of, readers
from sparsefn.export.onnx.plan import Kernel, Plan


def faster_equivalent(op: Builder, node: Node, plan: Plan, exact: bool) -> Value | None:
    """Writes what `node` computes in a faster way, if there is one."""
    if _is_mean_among_int8(node):
        return _mean_by_product(op, node)
    kind, found = operator_of(node), readers(node.outputs[0])
    if kind == "Add" and "LayerNormalization" in map(operator_of, found):
        # An `Add` would fuse into `SkipLayerNormalization`, which takes five times as long as the two.
        return op("Sum", *node.inputs) if node.outputs[0].dtype.name == "FLOAT" else None
    is_rounded = all(plan.kernels.get(x) in (Kernel.QDQ, Kernel.DYNAMIC) for x in found)
    if kind == "Gelu" and is_rounded and not exact:  # the tanh form is within 0.0005
        return op(f"{MICROSOFT}::FastGelu", node.inputs[0])
    return None


def _is_mean_among_int8(node: Node) -> bool:
    """Whether it averages each channel of an image that ONNX Runtime holds with its channels last."""
    if operator_of(node) != "ReduceMean":
        return False
    shape, axes = node.inputs[0].shape, graphs.constant_of([*node.inputs, None][1])
    if axes is None or len(shape or ()) != 4 or sorted(axes % 4) != [2, 3]:
        return False
    return (
        isinstance(shape[1], int) and node.inputs[0].dtype.name == "FLOAT" and _follows_int8(node)
    )


def _follows_int8(node: Node, depth: int = 6) -> bool:
    if operator_of(node).endswith(("DequantizeLinear", "MatMulIntegerToFloat")):
        return True
    if node is None or not depth or operator_of(node) in ("Conv", "ConvInteger"):
        return False
    return bool(node.inputs) and _follows_int8(node.inputs[0].producer(), depth - 1)


def _mean_by_product(op: Builder, node: Node) -> Value:
    """With channels last, the runtime's own mean takes several times as long as this product."""
    image, channels = node.inputs[0], node.inputs[0].shape[1]
    rows = op("Reshape", op("Transpose", image, perm=[0, 2, 3, 1]), np.array([0, -1, channels]))
    count = op("Shape", rows, start=1, end=2)
    shares = op("Expand", op("Reciprocal", op.cast(count, "FLOAT")), count)
    means = op("MatMul", op("Unsqueeze", shares, np.array([0])), rows)
    if not node.attributes.get_int("keepdims", 1):
        return op("Reshape", means, np.array([-1, channels]))
    return op("Transpose", op("Unsqueeze", means, np.array([1])), perm=[0, 3, 1, 2])
