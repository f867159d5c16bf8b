"""Recurrent layers, which stay one node in each direction so that the sequence has any length."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefn.base.trees import child_name
from sparsefn.export.integers import integer_weight
from sparsefn.export.onnx import graphs, weights
from sparsefn.export.onnx.graphs import MICROSOFT, Builder, Node, Value
from sparsefn.export.onnx.kernels import KernelWriter
from sparsefn.export.onnx.layers import RECURRENCE, Layer
from sparsefn.export.onnx.plan import Kernel, kernel_for
from sparsefn.export.onnx.quantizers import Quantizer, has_onnx_rounding
from sparsefn.models.recurrent import Recurrence, decode_recurrence

_OPTIONS: dict[str, Any] = {
    "gru": {"linear_before_reset": 1},
    "rnn_relu": {"activations": ["Relu"]},
}
_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}
"""For each of ONNX's gates, its place in torch's weights."""


def recurrent_weights(model: nn.Module, leaves: dict[str, Any]) -> set[str]:
    """The weights whose inputs a `RECURRENCE` node rounds. With a hook, the tap would unroll them."""
    found = set()
    for path, module in model.named_modules():
        if isinstance(module, nn.RNNBase) and not module.proj_size:
            names = [child_name(path, key) for key, x in module.named_parameters() if x.ndim == 2]
            if all(_can_stay_whole(leaves.get(name)) for name in names):
                found.update(names)
    return found


def _can_stay_whole(leaf: Any) -> bool:
    return all(
        place == "input" and x.mask is x.threshold is None and has_onnx_rounding(x)
        for place, x in getattr(leaf, "activations", {}).items()
    )


class MarkRecurrences(TorchFunctionMode):
    """Traces each layer and direction as a marker. `names` has the name of each leaf."""

    def __init__(self, names: dict[Tensor, str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = decode_recurrence(func, args, kwargs or {})
        if call is None or call.is_cell or call.batch_sizes is not None:
            return func(*args, **(kwargs or {}))
        if call.cells[0].weight_hr is not None:
            return call.run()
        x, states = call.input.transpose(0, 1) if call.batch_first else call.input, []
        for first in range(0, len(call.cells), call.directions):
            results = [self._marker(call, first + at, x) for at in range(call.directions)]
            x = torch.cat([outputs for outputs, *_ in results], -1)
            states += [state for _, *state in results]
        x = x.transpose(0, 1) if call.batch_first else x
        return x, *(torch.stack(parts) for parts in zip(*states, strict=True))

    def _marker(self, call: Recurrence, at: int, x: Tensor) -> Any:
        cell, state = call.cells[at], [part[at] for part in call.state]
        x = x.reshape(*x.shape[:2], cell.weight_ih.shape[1])  # which tells the tracer its width
        biases = [x.new_zeros(len(cell.weight_ih)) if b is None else b for b in cell[2:4]]
        return torch.onnx.ops.symbolic_multi_out(
            RECURRENCE,
            [x, cell.weight_ih, cell.weight_hh, *biases, *state],
            {
                "kind": call.kind,
                "reverse": at % call.directions,
                "names": [self.names.get(weight, "") for weight in cell[:2]],
            },
            dtypes=[x.dtype] * (1 + len(state)),
            shapes=[(*x.shape[:2], cell.weight_hh.shape[1]), *(part.shape for part in state)],
            version=1,
        )


def write(
    writer: KernelWriter, node: Node, leaves: dict[str, Any]
) -> dict[str, tuple[Kernel, str]]:
    """Replaces a `RECURRENCE` node. Returns the kernel of each integer weight, and why if it is float."""
    choices, names = writer.choices, node.attributes["names"].value
    roundings = [getattr(leaves.get(name), "activations", {}).get("input") for name in names]
    layers, chosen = [], {}
    for name, rounding, rank in zip(names, roundings, (3, 2), strict=True):
        if name in leaves and (weight := integer_weight(leaves[name])) is not None:
            kernel, reason = kernel_for(weight, rounding, choices)
            if kernel == Kernel.NBITS or choices.runtime != "onnxruntime":
                kernel, reason = Kernel.FLOAT, "the int8 kernel needs ONNX Runtime and 8-bit inputs"
            if kernel != Kernel.FLOAT and name in choices.in_float:
                kernel, reason = Kernel.FLOAT, choices.in_float[name]
            layers.append(Layer(name, weight, None, None, rank, rounding))
            chosen[name] = kernel, reason
    kernels = [kernel for kernel, _ in chosen.values()]
    rounds = any(x and (choices.exact or x.format.bits < 8) for x in roundings)
    by_tensor = all(x and not x.dynamic for x in roundings)
    if not rounds and set(kernels) <= {Kernel.FLOAT}:
        results = _whole(writer, node, None)
    elif not rounds and _kind(node) == "lstm" and by_tensor and _are_symmetric(layers, kernels):
        results = _whole(writer, node, layers)
        chosen = dict.fromkeys(chosen, (Kernel.DYNAMIC, ""))
    else:
        results = _scan(writer, node, {x.name: (x, chosen[x.name][0]) for x in layers}, roundings)
    for old, new in zip(node.outputs, results, strict=False):
        graphs.replace_value(old, new)
    return chosen


def _kind(node: Node) -> str:
    return str(node.attributes["kind"].value)


def _are_symmetric(layers: list[Layer], kernels: list[Kernel]) -> bool:
    both = len(layers) == 2 and Kernel.FLOAT not in kernels
    return both and all(layer.weight.centred() is not None for layer in layers)


def _whole(writer: KernelWriter, node: Node, layers: list[Layer] | None) -> list[Value]:
    """ONNX's own operator, or given the `layers` of an LSTM, ONNX Runtime's int8 one."""
    op, kind, (x, *rest) = writer.op, _kind(node), node.inputs
    hidden, first = node.outputs[0].shape[-1], np.array([0])
    order = torch.cat([torch.arange(hidden) + gate * hidden for gate in _GATES.get(kind, [0])])
    ih, hh, *biases = (op("Gather", part, order) for part in rest[:4])
    bias = op("Unsqueeze", op("Concat", *biases, axis=0), first)
    state = [op("Unsqueeze", part, first) for part in rest[4:]]
    direction = "reverse" if node.attributes["reverse"].value else "forward"
    options: dict[str, Any] = {"hidden_size": hidden, "direction": direction}
    options |= _OPTIONS.get(kind, {})
    if layers is None:
        operator = kind.partition("_")[0].upper()
        operands = [x, op("Unsqueeze", ih, first), op("Unsqueeze", hh, first), bias, None, *state]
    else:
        stored = []
        for layer in layers:
            weight = weights.centred(layer.weight)
            weight = weight._replace(codes=weight.codes[order], scale=weight.scale[order])
            stored.append([op("Unsqueeze", part, first) for part in writer.int8(layer, weight)[:3]])
            stored[-1][0].name = f"{layer.key}:{stored[-1][0].name}"
        (ih, *ih_grid), (hh, *hh_grid) = stored
        operator = f"{MICROSOFT}::DynamicQuantizeLSTM"
        operands = [x, ih, hh, bias, None, *state, None, *ih_grid, *hh_grid]
    outputs, *last = op.node(operator, *operands, outputs=1 + len(state), **options).outputs
    return [op("Squeeze", outputs, np.array([1])), *(op("Squeeze", part, first) for part in last)]


def _scan(
    writer: KernelWriter, node: Node, layers: dict[str, tuple[Layer, Kernel]], roundings: list[Any]
) -> list[Value]:
    """A loop over time, whose products are written as those of any linear layer."""
    ir, op, names = graphs.onnx_ir(), writer.op, node.attributes["names"].value

    def product(at: int, x: Value) -> Value:
        if names[at] in layers:
            layer, kernel = layers[names[at]]
            grid = Quantizer.of(layer.rounding) if kernel == Kernel.QDQ else None
            result = writer.layer(layer, kernel, x, grid)
        else:
            x = writer.unquantized(x, roundings[at], names[at], 3 - at)
            result = op("MatMul", x, op("Transpose", node.inputs[1 + at], perm=[1, 0]))
        return op("Add", result, node.inputs[3 + at])

    gates, first_state = product(0, node.inputs[0]), node.inputs[5:]
    inputs = [
        ir.val(f"{node.name}_step_{at}", ir.DataType.FLOAT, [None, None])
        for at in range(len(first_state) + 1)
    ]

    def step() -> list[Value]:
        state = _step(op, _kind(node), inputs[-1], product(1, inputs[0]), inputs[:-1])
        results = [*state, op("Identity", state[0])]
        for result in results:
            result.shape = ir.Shape([None, None])
        return results

    direction = [node.attributes["reverse"].value]
    *last, outputs = op.node(
        "Scan",
        *first_state,
        gates,
        outputs=len(inputs),
        body=op.subgraph(inputs, step),
        num_scan_inputs=1,
        scan_input_directions=direction,
        scan_output_directions=direction,
    ).outputs
    return [outputs, *last]


def _step(op: Builder, kind: str, given: Value, hidden: Value, state: list[Value]) -> list[Value]:
    """The next state, from the products of the input and of the hidden state."""

    def split(gates: Value, count: int) -> Any:
        return op.node("Split", gates, outputs=count, axis=-1, num_outputs=count).outputs

    if kind == "gru":
        (*gates, new), (*own, own_new) = split(given, 3), split(hidden, 3)
        reset, update = (op("Sigmoid", op("Add", *pair)) for pair in zip(gates, own, strict=True))
        new = op("Tanh", op("Add", new, op("Mul", reset, own_new)))
        return [op("Add", new, op("Mul", update, op("Sub", state[0], new)))]
    total = op("Add", given, hidden)
    if kind != "lstm":
        return [op("Tanh" if kind == "rnn_tanh" else "Relu", total)]
    admit, forget, new, emit = split(total, 4)
    kept, admitted = op("Mul", op("Sigmoid", forget), state[1]), op("Sigmoid", admit)
    memory = op("Add", kept, op("Mul", admitted, op("Tanh", new)))
    return [op("Mul", op("Sigmoid", emit), op("Tanh", memory)), memory]
