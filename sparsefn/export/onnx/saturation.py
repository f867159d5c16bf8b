"""Making int8 products right on every CPU.

On x86 without VNNI, ONNX Runtime adds pairs of uint8 by int8 products in 16 bits, and they saturate.
With uint8 weights it is exact everywhere, but convolutions lose their fastest kernel. So the file holds
a product of constants that shows which CPU it is on, and an `If` on it that the runtime folds as it loads.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsefn.base.optional_imports import import_optional
from sparsefn.export.integers import can_saturate


def add_saturation_guard(graph: Any) -> None:
    """Adds the `If` that decodes each int8 weight from uint8 on a CPU that would saturate."""
    ir = import_optional("onnx_ir", "onnx")
    decoders = [node for node in graph if _needs_guard(node)]
    if not decoders:
        return
    top, signed, unsigned = (ir.tape.Tape() for _ in range(3))

    def constant(name: str, array: Any) -> Any:
        graph.register_initializer(
            value := ir.val(f"saturation/{name}", const_value=ir.tensor(array))
        )
        return value

    def raised(codes: Any) -> Any:
        return unsigned.op(
            "BitwiseXor", [unsigned.op("Cast", [codes], {"to": ir.DataType.UINT8}), sign]
        )

    sign = constant("sign", np.array(128, np.uint8))
    largest = (
        constant("inputs", np.full((4, 4), 255, np.uint8)),
        constant("weights", np.full((4, 4), 127, np.int8)),
    )
    total = top.op("ReduceMin", [top.op("MatMulInteger", largest)], {"keepdims": 0})
    exact = top.op("Equal", [total, constant("sum", np.array(4 * 255 * 127, np.int32))])
    branches = {}
    for key, tape in (("then_branch", signed), ("else_branch", unsigned)):
        outputs = []
        for node in decoders:
            codes, scale, zero = node.inputs
            if tape is unsigned:
                codes, zero = raised(codes), raised(zero)
            outputs.append(tape.op(node.op_type, [codes, scale, zero], dict(node.attributes)))
            outputs[-1].type, outputs[-1].shape = node.outputs[0].type, node.outputs[0].shape
        branches[key] = ir.Graph([], outputs, nodes=tape.nodes, name=key)
    choice = ir.node("If", [exact], branches, num_outputs=len(decoders))
    graph.insert_before(graph[0], [*top.nodes, choice])
    for node, output in zip(decoders, choice.outputs, strict=True):
        node.outputs[0].replace_all_uses_with(output)
    graph.remove(decoders, safe=True)
    for at, node in enumerate([*top.nodes, *signed.nodes, *unsigned.nodes]):  # unique across graphs
        node.name = node.outputs[0].name = f"saturation/{at}"


def _needs_guard(node: Any) -> bool:
    if node.op_type != "DequantizeLinear" or (stored := node.inputs[0].const_value) is None:
        return False
    return stored.numpy().dtype == np.int8 and can_saturate(stored.numpy())
