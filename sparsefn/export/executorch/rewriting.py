"""Rewriting a float graph into the quantize and dequantize patterns that XNNPACK takes."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from sparsefn.export.executorch import layers as kinds
from sparsefn.export.executorch.layers import (
    Layer,
    best_kernel,
    by_output,
    int4_block,
    operation,
    value_users,
)
from sparsefn.export.executorch.quantizers import (
    KEEP_CODES,
    Quantizer,
    input_quantizer,
    is_output,
    kernel_end,
    readers_quantizer,
    result_quantizer,
)
from sparsefn.export.integers import IntegerWeight, fit_bias_in_int32, trained_limits
from sparsefn.torch_compat.quantized_operators import quantized_decomposed

aten = torch.ops.aten
_BYTE = (-128, 127, torch.int8)
_COPIES = (*KEEP_CODES, "cat", "concat", "concatenate", "slice", "narrow", "pad", "constant_pad_nd")
_MOST_RESCALING = 2**7  # XNNPACK refuses a kernel whose sums it must scale up by 256


class Rewriter:
    """Makes `module`, a copy of a float graph in which all but the `exact` nodes are quantized.

    Attributes:
        kernels: for the node of each layer, and of each add in int8, what it runs as.
        codes: for each node whose values are rounded, its codes and their grid.
    """

    def __init__(
        self,
        floats: fx.GraphModule,
        layers: Mapping[str, Layer],
        ranges: Mapping[str, Tensor],
        exact: Collection[str],
    ) -> None:
        self.module = fx.GraphModule(floats, copy.deepcopy(floats.graph))
        self.graph, self.ops = self.module.graph, quantized_decomposed()
        self.kernels: dict[str, str] = {}
        self.codes: dict[fx.Node, tuple[fx.Node, Quantizer]] = {}
        self.stored: dict[str, Tensor] = {}
        nodes = list(self.graph.nodes)
        readers = {node: value_users(node) for node in nodes}
        self.names = {x: own.name for x, own in zip(nodes, floats.graph.nodes, strict=True)}
        self.inputs = {
            node.name: found
            for node, name in self.names.items()
            if name in layers and (found := input_quantizer(layers[name]))
        }
        # All grids are chosen first, while the graph still shows what reads what.
        results = {
            node: self._result_quantizer(node, layers.get(name), ranges)
            for node, name in self.names.items()
            if name not in exact
        }
        ends = {node: kernel_end(node) for node, result in results.items() if result}
        for node, name in self.names.items():
            result = results.get(node)
            with self.graph.inserting_before(node):
                if name in layers:
                    self.kernels[name] = self._layer(node, layers[name], result, name in exact)
                elif result is not None and self._add(node, result):
                    self.kernels[name] = kinds.INT8
            if result is not None and self.kernels.get(name) == kinds.INT8:
                self._round_result(ends[node], readers[ends[node]], result, self.ndim(node))
        self._finish()

    @staticmethod
    def ndim(node: fx.Node) -> int:
        return int(node.meta["val"].ndim)

    def _result_quantizer(
        self, node: fx.Node, layer: Layer | None, ranges: Mapping[str, Tensor]
    ) -> Quantizer | None:
        if layer is not None and best_kernel(layer.leaf) == kinds.INT8:
            return result_quantizer(node, layer, ranges.get(layer.name), self.inputs)
        if operation(node) == "add" and len(node.all_input_nodes) == 2 and not node.kwargs:
            reader = readers_quantizer(kernel_end(node), self.inputs)
            return reader if reader and reader.factor is None and not is_output(node) else None
        return None

    def _layer(self, node: fx.Node, layer: Layer, result: Quantizer | None, exact: bool) -> str:
        kernel = kinds.FLOAT if exact else best_kernel(layer.leaf)
        if kernel == kinds.INT8:
            if result is not None and self._static_layer(node, layer, result):
                return kernel
            kernel = kinds.DYNAMIC_INT8 if len(layer.leaf.shape) == 2 else kinds.FLOAT
        values: Any = node.args[0]
        if limits := trained_limits(layer.leaf):
            values = self._call(aten.clamp.default, values, *limits)
        if kernel == kinds.FLOAT:
            weight = self._store(f"{layer.name}:floats", layer.floats())
        elif kernel == kinds.DYNAMIC_INT8:
            weight = self._int8_weight(layer, layer.integers())
        else:
            weight = self._int4_weight(node, layer, values)
        values = values if kernel == kinds.FLOAT else self._round_by_token(values)
        self._set_operands(node, layer, values, weight, layer.bias)
        return kernel

    def _static_layer(self, node: fx.Node, layer: Layer, result: Quantizer) -> bool:
        given, weight = self.inputs[node.name], layer.integers()
        outputs = len(weight.codes)
        scale, bias = weight.scale, torch.zeros(outputs) if layer.bias is None else layer.bias
        if given.factor is not None:  # of a depthwise layer
            scale = scale * given.factor.repeat_interleave(outputs // len(given.factor))[:, None]
        if result.factor is not None:
            scale, bias = scale / result.factor[:, None], bias / result.factor
        scale = scale * weight.centred().flatten(1).any(1, keepdim=True)  # type: ignore[union-attr]
        weight = fit_bias_in_int32(bias / given.step, weight._replace(scale=scale))
        if given.step * weight.scale.abs().max() > _MOST_RESCALING * result.step:
            return False
        values = self._rounded(node.args[0], given, self.ndim(node))
        self._set_operands(node, layer, values, self._int8_weight(layer, weight), bias)
        return True

    def _add(self, node: fx.Node, result: Quantizer) -> bool:
        sides = [self.codes.get(side) for side in node.all_input_nodes]
        known = [x for x in sides if x is not None and x[1].factor is None]
        if len(known) < 2 or not all(2**-9 < x.step / result.step < 2**7 for _, x in known):
            return False
        node.target, node.args = aten.add.Tensor, tuple(self._dequantize(*x) for x in known)
        return True

    def _round_result(
        self, end: fx.Node, readers: list[fx.Node], result: Quantizer, ndim: int
    ) -> None:
        """Quantizes a kernel's result, and gives each reader a dequantization of its own."""
        if result.factor is not None and operation(end) in ("relu6", "hardtanh"):
            end.target, end.args = aten.relu.default, end.args[:1]  # the grid ends below its limit
        with self.graph.inserting_before(end.next):
            codes = self._quantize(end, result)
        for reader in readers:
            with self.graph.inserting_before(reader):
                values = self._dequantize(codes, result)
                if result.factor is not None:
                    values = self._multiply(values, result.factor, ndim)
                self.codes[values] = codes, result
                reader.replace_input_with(end, values)
        for user in [user for user in end.users if user is not codes]:  # which read its shape
            user.replace_input_with(end, codes)

    def _rounded(self, values: Any, quantizer: Quantizer, ndim: int) -> fx.Node:
        """`values` on a grid, without its factor."""
        codes, known = self.codes.get(values, (values, None))
        if not quantizer.same_as(known):
            scaled = values
            if quantizer.factor is not None:
                scaled = self._multiply(values, 1 / quantizer.factor, ndim)
            elif operation(values) in _COPIES:
                self._round_operands(values, quantizer, ndim)
            codes = self._quantize(scaled, quantizer)
            self.codes.setdefault(values, (codes, quantizer))
        return self._dequantize(codes, quantizer)

    def _round_operands(self, copy: fx.Node, quantizer: Quantizer, ndim: int) -> None:
        """XNNPACK would run a pooling or a copy between two grids on the codes, and then refuse it.

        So the change of grid comes first, which gives the same values.
        """
        operands = [x for x in copy.all_input_nodes if operation(x) == "dequantize_per_tensor"]
        if len(copy.users) == 1 and len(operands) == len(copy.all_input_nodes):
            with self.graph.inserting_before(copy):
                for operand in operands:
                    copy.replace_input_with(operand, self._rounded(operand, quantizer, ndim))

    def _round_by_token(self, values: fx.Node) -> fx.Node:
        chosen = self._call(
            self.ops.choose_qparams_per_token_asymmetric.default, values, torch.int8
        )
        grid = [self._call(operator.getitem, chosen, at) for at in (0, 1)]
        codes = self._call(self.ops.quantize_per_token.default, values, *grid, *_BYTE)
        return self._call(
            self.ops.dequantize_per_token.default, codes, *grid, *_BYTE, torch.float32
        )

    def _int8_weight(self, layer: Layer, weight: IntegerWeight) -> fx.Node:
        codes: Any = weight.centred()
        # A scale must be positive. The code -128 has no opposite, and moves by one step.
        codes = (codes * by_output(weight.scale.sign().short(), codes)).clamp(max=127)
        stored = self._store_weight(layer, codes, weight.scale[:, 0])
        return self._call(self.ops.dequantize_per_channel.default, *stored, 0, *_BYTE)

    def _int4_weight(self, node: fx.Node, layer: Layer, values: fx.Node) -> fx.Node:
        """The kernel takes no zero points or negative scales. Both become an offset for each group.

        The offsets multiply the sums of the groups' inputs, in a small float layer beside `node`.
        """
        weight = layer.integers()
        block = int4_block(weight) or 0
        codes, scale, zero, *_ = weight.in_blocks(block)
        is_negative = scale < 0
        codes = torch.where(is_negative.repeat_interleave(block, 1), -1 - codes, codes)
        offsets = -scale * (is_negative.short() + (0 if zero is None else zero))
        if offsets.any():
            groups = self._call(aten.unflatten.int, values, -1, [scale.shape[1], block])
            sums = self._call(aten.sum.dim_IntList, groups, [-1])
            stored = self._store(f"{layer.name}:offsets", offsets)
            added = self._call(aten.linear.default, sums, stored)
            with self.graph.inserting_after(node):
                total = self._call(aten.add.Tensor, node, added)
            node.replace_all_uses_with(total, lambda user: user is not total)
        parts = self._store_weight(layer, codes, scale)
        dequantize = self.ops.dequantize_per_channel_group.default
        return self._call(dequantize, *parts, -8, 7, torch.int8, block, torch.float32)

    def _store_weight(self, layer: Layer, codes: Tensor, scale: Tensor) -> list[fx.Node]:
        parts = {
            "codes": codes.to(torch.int8),
            "scale": scale.abs().clamp(min=1e-20),
            "zero": torch.zeros_like(scale, dtype=torch.int8),
        }
        return [self._store(f"{layer.name}:{key}", part) for key, part in parts.items()]

    def _set_operands(
        self, node: fx.Node, layer: Layer, values: fx.Node, weight: fx.Node, bias: Tensor | None
    ) -> None:
        # Lowering turns a static kernel's bias into integers, so no other kernel can share it.
        is_static = operation(values) == "dequantize_per_tensor"
        key = f"{layer.name}:{'static_' * is_static}bias"
        added = None if bias is None else self._store(key, bias)
        node.args = (values, weight, added, *node.args[3:])

    def _quantize(self, values: fx.Node, grid: Quantizer) -> fx.Node:
        return self._call(self.ops.quantize_per_tensor.default, values, *grid[:2], *_BYTE)

    def _dequantize(self, codes: fx.Node, grid: Quantizer) -> fx.Node:
        return self._call(self.ops.dequantize_per_tensor.default, codes, *grid[:2], *_BYTE)

    def _multiply(self, values: fx.Node, factor: Tensor, ndim: int) -> fx.Node:
        stored = self._store("factor", factor.view(1, -1, *[1] * (ndim - 2)))
        return self._call(aten.mul.Tensor, values, stored)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        return self.graph.call_function(target, args)

    def _store(self, name: str, tensor: Tensor) -> fx.Node:
        """A buffer. A layer that runs several times has its tensors stored once."""
        key = name.replace(".", "_").replace(":", "_")
        key = f"quantized_{key}"
        while key in self.stored and not _equal(self.stored[key], tensor):
            key += "_"
        if key not in self.stored:
            self.stored[key] = tensor.clone(memory_format=torch.contiguous_format)
            self.module.register_buffer(key, self.stored[key])
        return self.graph.get_attr(key)

    def _finish(self) -> None:
        """Drops the float weights and all else that nothing reads now."""
        for node in reversed(self.graph.nodes):
            is_ours = node not in self.names
            if not node.users and (is_ours or node.op == "get_attr"):
                self.graph.erase_node(node)
        self.module = fx.GraphModule(self.module, self.graph)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)
