"""What each layer can become in ONNX, and what it has become in a runtime."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparsefn.base.table import Table
from sparsefn.export.integers import integer_weight
from sparsefn.export.layer_table import layer_of, layer_row, layer_table
from sparsefn.export.onnx.layers import tensor_key
from sparsefn.export.onnx.lowering import Lowered
from sparsefn.export.onnx.plan import Choices, Kernel, kernel_for
from sparsefn.export.onnx.quantizers import Quantizer
from sparsefn.export.onnx.runtimes import RUNTIMES
from sparsefn.formats.compressed import Compressed

UNUSED = "no linear layer or convolution takes this weight as it is"
_NAMES = {Kernel.DYNAMIC: "dynamic int8", Kernel.NBITS: "MatMulNBits", Kernel.FLOAT: "float"}
"""The other kernels are all "QDQ": int8 on inputs with a static scale."""


def onnx_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The kernel that each compressed layer's formats allow in ONNX Runtime, or why it is refused."""

    def choose(name: str, leaf: Compressed) -> tuple[str, str | None]:
        kernel = _kernel_by_format(layer_of(model, name), leaf, Choices("onnxruntime"))[0]
        return _NAMES.get(kernel, "QDQ"), _unsupported_reason(leaf)

    return layer_table(model, leaves, choose)


def kernel_table(
    model: nn.Module,
    leaves: dict[str, Any],
    lowered: Lowered,
    choices: Choices,
    operators: dict[str, list[str]] | None,
) -> Table:
    """`operators` are the integer ones of the runtime's optimized graph, if it has been asked."""
    rows = {}
    for name, leaf in leaves.items():
        if not isinstance(leaf, Compressed):
            continue
        layer, written = layer_of(model, name), lowered.kernels.get(name, set())
        found = None if operators is None else operators.get(tensor_key(name), [])
        found = None if written <= {Kernel.FLOAT} else found
        names = sorted({_NAMES.get(kernel, "QDQ") for kernel in written})
        reason = lowered.reasons.get(name) or choices.precise.get(name, "")
        if not written:
            names, reason = ["float"], _kernel_by_format(layer, leaf, choices)[1]
            reason = reason or UNUSED
        elif found == []:
            names, reason = ["float"], f"{RUNTIMES[choices.runtime]} made no integer kernel of it"
        columns = {"kernel": ", ".join(names), "operator": ", ".join(sorted(set(found or ())))}
        columns["reason"] = reason
        rows[name] = layer_row(layer, leaf, **{key: x for key, x in columns.items() if x})
    return Table(rows, f"Kernels in {RUNTIMES[choices.runtime]}")


def _kernel_by_format(layer: nn.Module, leaf: Compressed, choices: Choices) -> tuple[Kernel, str]:
    if leaf.layout.lookup:
        return Kernel.FLOAT, "it is an embedding"
    if leaf.layout.transposed and len(leaf.shape) > 2:
        return Kernel.FLOAT, "a transposed convolution has no int8 kernel"
    if (weight := integer_weight(leaf)) is None:
        return Kernel.FLOAT, "it is not one matrix of integers of at most 8 bits"
    rounding = leaf.activations.get("input")
    kernel, reason = kernel_for(weight, rounding, choices)
    if isinstance(layer, nn.RNNBase) and kernel == Kernel.NBITS:
        return Kernel.FLOAT, "the int8 kernel needs 8-bit inputs"
    is_grouped = kernel == Kernel.QDQ and getattr(layer, "groups", 1) > 1
    rounds_result = any(Quantizer.of(x) for at, x in leaf.activations.items() if at != "input")
    if is_grouped and leaf.output_range is None and not rounds_result:
        return Kernel.FLOAT, "the range of its result was not recorded"
    return kernel, reason


def _unsupported_reason(leaf: Compressed) -> str | None:
    for place, activation in leaf.activations.items():
        format = activation.format
        if format is None:
            continue
        fixed_point = activation.dynamic is not None and not format.has_free_scale
        if not format.integer_bits or format.group or fixed_point:
            return (
                f"its {place} is {format.name}, which ONNX Runtime cannot round to. "
                "Use activations=sf.formats.integer(8, symmetric=False)"
            )
    return None
