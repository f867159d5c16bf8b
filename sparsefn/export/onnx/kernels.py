"""Writing one layer in ONNX's operators, for each kernel."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefn.export.integers import IntegerWeight, fit_bias_in_int32
from sparsefn.export.onnx import quantizers, saturation, weights
from sparsefn.export.onnx.graphs import MICROSOFT, Builder, Value
from sparsefn.export.onnx.layers import Layer
from sparsefn.export.onnx.plan import NBITS_BLOCKS, Choices, Kernel
from sparsefn.export.onnx.quantizers import Quantizer
from sparsefn.formats.activation import Activation

_FEW_INPUTS = 8
_NBITS_BLOCK = 32  # `MatMulNBits` rounds its inputs by block too, so a long one would lose accuracy


class KernelWriter:
    """Writes layers and quantizers at the cursor of `op`. `trained` names the trained leaves."""

    def __init__(self, op: Builder, choices: Choices, trained: Collection[str]) -> None:
        self.op, self.choices, self.trained = op, choices, trained
        self.made: dict[tuple[Any, ...], Any] = {}  # what several readers of one value share

    def layer(self, layer: Layer, kernel: Kernel, x: Value, grid: Quantizer | None) -> Value:
        """The layer's result. `grid` is its input's quantizer, if the kernel has one."""
        if kernel == Kernel.DYNAMIC:
            return self._dynamic(layer, x)
        if grid is None:
            x = self.unquantized(x, layer.rounding, layer.name, layer.rank)
            if kernel == Kernel.NBITS:
                return self._nbits(layer, x)
            transposed = layer.geometry is None
            weight = weights.decoded(
                self.op,
                layer.key,
                layer.weight,
                transposed=transposed,
                at_load=not self.choices.decoding,
            )
            return self._product(layer, x, weight, self._bias(layer, layer.bias))
        write = {Kernel.POINTWISE: self._pointwise, Kernel.CONV_INTEGER: self._conv_integer}
        return write.get(kernel, self._qdq)(layer, x, grid)

    def unquantized(self, x: Value, rounding: Activation | None, leaf: str, rank: int) -> Value:
        """An activation that no int8 kernel reads. Rounding it to 8 bits would only lose accuracy."""
        if rounding is None or rounding.format is None:
            return x
        if self.choices.exact or rounding.format.bits < 8:
            return quantizers.round_in_float(self.op, x, rounding, rank)
        # Training may have come to rely on the clipping.
        return quantizers.clip_in_float(self.op, x, rounding) if leaf in self.trained else x

    def rounded(self, x: Value, grid: Quantizer, rank: int, *, divided: bool = False) -> Value:
        """`x` on the grid. If `divided`, its producer has already divided it by the grid's factors."""
        codes = self._codes(x, grid._replace(factors=()) if divided else grid, rank)
        result = self._dequantized(codes, grid)
        if shift := self._shift(grid):
            result = self.op("Add", result, shift)
        if grid.factors:
            result = self.op("Mul", result, _by_channel(torch.tensor(grid.factors), rank))
        self.made[result, grid] = codes
        return result

    @functools.cached_property
    def saturates(self) -> Value | None:
        """True on a CPU that needs narrowed weights. None where the runtime cannot tell."""
        if self.choices.runtime != "onnxruntime":
            return None
        cursor, self.op.cursor = self.op.cursor, self.op.model.graph[0]
        probe = saturation.saturation_probe(self.op)
        self.op.cursor = cursor
        return probe

    def int8(
        self, layer: Layer, weight: IntegerWeight, grid: Quantizer | None = None
    ) -> weights.Int8Weight:
        """The operands of an int8 kernel whose inputs are on `grid`, or on a dynamic one."""
        runtime, narrowing = self.choices.runtime, None
        if runtime != "onnxruntime":
            weight = weights.with_positive_scales(weight)
        if runtime != "tensorrt" and not layer.is_depthwise:  # whose kernels multiply in 16 bits
            narrowing = saturation.narrowing(
                weight.codes, *((grid.zero, grid.top) if grid else (255, 255))
            )
        # All colours of a white pixel have the top code, and a solver does the most for such a layer.
        is_first = weight.codes.shape[1] < _FEW_INPUTS
        keeps_codes = is_first or not self.choices.narrows or self.choices.is_precise(layer.name)
        if weight.zero is not None or (
            narrowing is not None and keeps_codes and runtime == "onnxruntime"
        ):
            return weights.int8_weight(self.op, layer.key, weight, unsigned=True)
        saturates = None if narrowing is None else self.saturates
        return weights.int8_weight(
            self.op, layer.key, weight, narrowing=narrowing, saturates=saturates
        )

    def _shift(self, grid: Quantizer) -> float:
        """What TensorRT, which has no zero points, must take from an activation before it rounds it."""
        is_signed = grid.zero <= 128 and grid.top - grid.zero < 128
        return (
            0.0
            if self.choices.runtime != "tensorrt" or is_signed
            else (128 - grid.zero) * grid.scale
        )

    def _grid(self, grid: Quantizer) -> tuple[Value, Value]:
        key = ("grid", grid.scale, grid.zero)
        if key not in self.made:
            zero = np.int8(0) if self.choices.runtime == "tensorrt" else np.uint8(grid.zero)
            self.made[key] = self.op.constant(grid.scale), self.op.constant(zero)
        return self.made[key]  # type: ignore[no-any-return]

    def _codes(self, source: Value, grid: Quantizer, rank: int) -> Value:
        if (source, grid) in self.made:
            return self.made[source, grid]
        op, x, is_ort = self.op, source, self.choices.runtime == "onnxruntime"
        if grid.factors:
            x = op("Mul", x, _by_channel(1 / torch.tensor(grid.factors), rank))
        if grid.top < 255 and not is_ort:
            x = op("Clip", x, -grid.zero * grid.scale, (grid.top - grid.zero) * grid.scale)
        if shift := self._shift(grid):
            x = op("Sub", x, shift)
        codes = op("QuantizeLinear", x, *self._grid(grid))
        if grid.top < 255 and is_ort:  # which would not fuse past a clip of floats
            codes = op("Clip", codes, np.uint8(0), np.uint8(grid.top))
        self.made[source, grid] = codes
        return codes

    def _dequantized(self, codes: Value, grid: Quantizer) -> Value:
        return self.op("DequantizeLinear", codes, *self._grid(grid))

    def _bias(self, layer: Layer, bias: Tensor | None) -> Value | None:
        return None if bias is None else self.op.constant(bias, f"{layer.key}:bias")

    def _product(self, layer: Layer, x: Value, weight: Value, bias: Value | None) -> Value:
        takes_bias = layer.geometry is not None or layer.rank == 2
        operator = "Conv" if layer.geometry is not None else "Gemm" if takes_bias else "MatMul"
        given = [bias] if takes_bias and bias is not None else []
        node = self.op.node(operator, x, weight, *given, **layer.geometry or {})
        node.name = node.outputs[0].name = f"{layer.key}:{node.name}"  # as a profiler will show it
        return node.outputs[0] if bias is None or given else self.op("Add", node.outputs[0], bias)

    def _reading(self, layer: Layer, grid: Quantizer) -> IntegerWeight:
        """The layer's weight with the factors of its input, which only a depthwise layer has."""
        weight = weights.centred(layer.weight)
        if grid.factors:
            each = torch.tensor(grid.factors).repeat_interleave(len(weight.codes) // layer.groups)
            weight = weight._replace(scale=weight.scale * each[:, None])
        return weight

    def _qdq(self, layer: Layer, x: Value, grid: Quantizer) -> Value:
        op, weight, bias = self.op, self._reading(layer, grid), layer.bias
        if shift := self._shift(grid):
            layer, x = self._padded(layer, x)
            sums = weight.codes.flatten(1).sum(1) * weight.scale[:, 0]
            bias = shift * sums if bias is None else bias + shift * sums
        is_ort = self.choices.runtime == "onnxruntime"
        if is_ort and layer.geometry is None and layer.rank != 2:
            # With fixed sizes the runtime would reshape a QDQ product first, and then not fuse it.
            operands = self._codes(x, grid, layer.rank), *self._grid(grid)
            stored = self.int8(layer, weight, grid)
            return self._integer_product(*operands, stored, self._bias(layer, bias))
        if is_ort:
            steps = torch.zeros(len(weight.codes)) if bias is None else bias / grid.scale
            weight = fit_bias_in_int32(steps, weight)
        stored = self.int8(layer, weight, grid)
        axis = int(layer.geometry is None)
        if stored.signed is not None and weight.zero is None:
            decoded = saturation.signed_where_safe(op, self.saturates, stored, axis)
        else:
            decoded = op("DequantizeLinear", *stored[:3], axis=axis)
        if is_ort and bias is not None:
            codes = stored.for_cpu(lambda s: (steps.double() / s).round().int(), "bias_codes")
            scale = stored.for_cpu(lambda s: s * grid.scale, "bias_scale")
            added = op("DequantizeLinear", codes, scale, axis=0)
        else:
            added = self._bias(layer, bias)
        values = self._dequantized(self._codes(x, grid, layer.rank), grid)
        return self._product(layer, values, decoded, added)

    def _padded(self, layer: Layer, x: Value) -> tuple[Layer, Value]:
        """Moves a convolution's padding ahead of it, so that the zeros are shifted too."""
        if layer.geometry is None or not any(pads := list(layer.geometry.get("pads", ()))):
            return layer, x
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        x = self.op("Pad", x, np.array([0, 0, *before, 0, 0, *after]))
        return replace(layer, geometry={**layer.geometry, "pads": [0] * len(pads)}), x

    def _pointwise(self, layer: Layer, x: Value, grid: Quantizer) -> Value:
        assert layer.geometry is not None
        op, weight, rank = self.op, self._reading(layer, grid), layer.rank
        stored = self.int8(layer, weight._replace(codes=weight.codes.flatten(1)), grid)
        # The runtime's int8 convolutions have channels last too, so it cancels these transposes.
        codes = op("Transpose", self._codes(x, grid, rank), perm=[0, *range(2, rank), 1])
        if max(strides := layer.geometry.get("strides", [1])) > 1:
            bounds = np.zeros(rank - 2, np.int64), np.full(rank - 2, 2**31)
            codes = op("Slice", codes, *bounds, np.arange(1, rank - 1), np.array(strides))
        product = self._integer_product(
            codes, *self._grid(grid), stored, self._bias(layer, layer.bias)
        )
        return op("Transpose", product, perm=[0, rank - 1, *range(1, rank - 1)])

    def _integer_product(
        self, codes: Value, scale: Any, zero: Any, weight: weights.Int8Weight, bias: Value | None
    ) -> Value:
        operands = codes, weight.codes, scale, weight.scale, zero, weight.zero, bias
        return self.op(f"{MICROSOFT}::MatMulIntegerToFloat", *operands)

    def _conv_integer(self, layer: Layer, x: Value, grid: Quantizer) -> Value:
        assert layer.geometry is not None
        op, weight, rank = self.op, self._reading(layer, grid), layer.rank
        codes = weights.as_unsigned(op, op.constant(weight.codes, f"{layer.key}:codes"))
        operands = self._codes(x, grid, rank), codes, self._grid(grid)[1], np.uint8(128)
        sums = op.cast(op("ConvInteger", *operands, **layer.geometry), "FLOAT")
        scale = op.constant(_by_channel(weight.scale * grid.scale, rank), f"{layer.key}:scale")
        result = op("Mul", sums, scale)
        if layer.bias is None:
            return result
        return op("Add", result, self._bias(layer, _by_channel(layer.bias, rank)))

    def _dynamic(self, layer: Layer, x: Value) -> Value:
        op, weight, rounding = self.op, weights.centred(layer.weight), layer.rounding
        assert rounding is not None and rounding.format is not None  # noqa: PT018
        stored, bias = self.int8(layer, weight), self._bias(layer, layer.bias)
        # The runtime's own rounding is unsigned, and so at least as fine as a symmetric one.
        if not rounding.dynamic and not (rounding.format.symmetric and self.choices.exact):
            if (key := (x, "tensor")) not in self.made:
                self.made[key] = op.node("DynamicQuantizeLinear", x, outputs=3).outputs
            codes, scale, zero = self.made[key]
            return self._integer_product(codes, scale, zero, stored, bias)
        if (key := (x, f"{rounding.dynamic} {rounding.format.name}")) not in self.made:
            self.made[key] = self._codes_by_row(x, rounding, layer.rank)
        codes, scale, shift = self.made[key]
        result = op("Mul", self._integer_product(codes, 1.0, np.uint8(128), stored, None), scale)
        if shift is None:
            return result if bias is None else op("Add", result, bias)
        # The kernel takes one zero point. The rest, and the bias, come from a product of width two.
        ones = np.ones((1, weight.codes.shape[1]), np.uint8)
        sums = op("MatMulInteger", ones, stored.codes, np.uint8(0), stored.zero)
        terms = torch.zeros(len(weight.codes)) if layer.bias is None else layer.bias
        sums = op("Mul", op.cast(sums, "FLOAT"), stored.scale)
        both = op("Concat", sums, self._bias(layer, terms[None]), axis=0)
        return op("Sum", result, op("MatMul", shift, both))

    def _codes_by_row(self, x: Value, rounding: Activation, rank: int) -> tuple[Value, Value, Any]:
        """The codes, each row's scale, and beside a 1 what its zero point adds to `code - 128`."""
        assert rounding.format is not None
        op, flat, shift = self.op, np.array([-1]), None
        scale, zero = quantizers.grid_in_graph(op, x, rounding, rank)
        if rounding.format.symmetric:
            zero = op("Expand", 128.0, op("Shape", scale))
        else:
            shift = op("Mul", op("Sub", 128.0, zero), scale)
            shift = op("Pad", shift, np.array([0, 1]), 1.0, np.array([rank - 1]))
        grid = op("Reshape", scale, flat), op.cast(op("Reshape", zero, flat), "UINT8")
        codes = op("QuantizeLinear", op("Flatten", x, axis=rank - 1), *grid, axis=0)
        return op("Reshape", codes, op("Shape", x), allowzero=1), scale, shift

    def _nbits(self, layer: Layer, x: Value) -> Value:
        weight, (outputs, inputs) = layer.weight, layer.weight.codes.shape
        block = weight.best_block(NBITS_BLOCKS if weight.bits <= 4 else (16, _NBITS_BLOCK))
        assert block is not None
        operands = weights.nbits_operands(self.op, layer.key, weight, block)
        sizes = {
            "K": inputs,
            "N": outputs,
            "bits": weights.nbits_width(weight),
            "block_size": block,
        }
        level = 0 if self.choices.is_precise(layer.name) else 4  # in float32, or in int8
        result = self.op(f"{MICROSOFT}::MatMulNBits", x, *operands, accuracy_level=level, **sizes)
        return (
            result if layer.bias is None else self.op("Add", result, self._bias(layer, layer.bias))
        )


def _by_channel(values: Tensor, rank: int) -> Tensor:
    return values.view(-1, *[1] * (rank - 2))
