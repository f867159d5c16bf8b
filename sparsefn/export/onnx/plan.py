"""Which kernel each layer takes, and which results are kept in 8 bits between kernels."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sparsefn.export.integers import IntegerWeight
from sparsefn.export.onnx import graphs, limits
from sparsefn.export.onnx.graphs import Graph, Node, Value, operator_of, readers
from sparsefn.export.onnx.layers import LAYER, RECURRENCE, ROUND, Layer, marker_name
from sparsefn.export.onnx.quantizers import Quantizer, is_dynamic_int8
from sparsefn.formats.activation import Activation

NBITS_BLOCKS = (16, 32, 64, 128, 256)
MEANS = ("ReduceMean", "GlobalAveragePool")
_PRODUCTS = (LAYER, RECURRENCE, "Conv", "ConvTranspose", "Gemm", "MatMul")
_PASS_CODES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")
"""Operators that give the same whether their input or their result is rounded."""


class Kernel(enum.Enum):
    """How a layer is written in the file."""

    QDQ = enum.auto()  # the float operator on dequantized codes, which the runtime fuses
    POINTWISE = enum.auto()  # a 1x1 convolution as an int8 product, which gives floats
    CONV_INTEGER = enum.auto()  # any other convolution that must give floats
    DYNAMIC = enum.auto()
    NBITS = enum.auto()
    FLOAT = enum.auto()


@dataclass(frozen=True)
class Choices:
    """What tells one variant of an export from another. Layers go by the names of their weights.

    Attributes:
        exact: round wherever `sf.apply` does, and nowhere else.
        decoding: the graph runs on few rows at a time.
        narrows: on a CPU that would saturate, weights may be narrowed, and need not be taken as uint8.
        ranges: the least and the greatest value of each output of each convolution.
        precise: integer layers that must add no rounding of their own, and why.
        in_float: layers that take a float kernel, and why.
    """

    runtime: str
    exact: bool = False
    decoding: bool = False
    narrows: bool = True
    ranges: Mapping[str, Tensor] = field(default_factory=dict)
    precise: Mapping[str, str] = field(default_factory=dict)
    in_float: Mapping[str, str] = field(default_factory=dict)

    def is_precise(self, name: str) -> bool:
        return self.exact or name in self.precise


class Plan(NamedTuple):
    """Each layer's kernel, the layers' input quantizers, the results in 8 bits, and why some are float."""

    kernels: dict[Node, Kernel]
    inputs: dict[Node, Quantizer]
    stored: dict[Value, Quantizer]
    reasons: dict[str, str]


def kernel_for(
    weight: IntegerWeight, rounding: Activation | None, choices: Choices
) -> tuple[Kernel, str]:
    """The kernel that a layer's formats allow, and if it is the float one, why."""
    is_ort, is_matrix = choices.runtime == "onnxruntime", weight.codes.ndim == 2
    by_output = weight.group is None
    if by_output and Quantizer.of(rounding):
        if weight.centred() is not None or (is_ort and is_matrix):
            return Kernel.QDQ, ""
        return Kernel.FLOAT, "the int8 kernel needs symmetric weights"
    if not is_matrix or not is_ort:
        needs = "static 8-bit inputs" if by_output else "one scale for each output"
        return Kernel.FLOAT, f"the int8 kernel needs {needs}"
    # On few rows, the operators that find a scale for each row cost more than the product.
    is_slow = choices.decoding and rounding is not None and rounding.dynamic
    if by_output and is_dynamic_int8(rounding) and not is_slow:
        return Kernel.DYNAMIC, ""
    if weight.best_block(NBITS_BLOCKS):
        return Kernel.NBITS, ""
    return Kernel.FLOAT, "its groups are no multiple of 16"


def plan_graph(
    graph: Graph, layers: Mapping[str, Layer], sites: Mapping[str, Activation], choices: Choices
) -> Plan:
    """Plans a graph of markers. `layers` go by node name, and `sites` are the quantized activations."""
    return _Planner(graph, layers, sites, choices).plan


class _Planner:
    def __init__(
        self,
        graph: Graph,
        layers: Mapping[str, Layer],
        sites: Mapping[str, Activation],
        choices: Choices,
    ) -> None:
        self.layers, self.choices, self.plan = layers, choices, Plan({}, {}, {}, {})
        nodes = list(graphs.all_nodes(graph))
        for node in nodes:
            if operator_of(node) == LAYER:
                self._choose_by_format(node)
        # A graph of float kernels gains nothing from 8-bit adds or attention.
        any_int8 = bool(self.plan.inputs) or not choices.in_float
        for node in nodes:
            if operator_of(node) == ROUND and any_int8:
                self._note_input(node, sites[marker_name(node)])
        if choices.runtime != "onnxruntime":
            return  # the others' int8 convolutions can give floats
        self.outputs = _leading_to(graph.outputs, nodes, _PRODUCTS)
        unrounded = [n.inputs[0] for n in nodes if self._reads_floats(n)]
        self.exposed = self.outputs | _leading_to(unrounded, nodes, (*_PRODUCTS, *MEANS))
        for node in nodes:
            if operator_of(node) == "Add" and not choices.exact:
                self._store_sum(node)
        for node in reversed(nodes):  # so that each knows what its readers have become
            if self._is_int8_convolution(node) and _after_clips(node) not in self.plan.stored:
                self._place_result(node)

    def _choose_by_format(self, node: Node) -> None:
        layer, choices = self.layers[node.name], self.choices
        kernel, reason = kernel_for(layer.weight, layer.rounding, choices)
        if kernel != Kernel.FLOAT and layer.name in choices.in_float:
            kernel, reason = Kernel.FLOAT, choices.in_float[layer.name]
        self.plan.kernels[node] = kernel
        if kernel == Kernel.FLOAT:
            self.plan.reasons[layer.name] = reason
        elif kernel == Kernel.QDQ:
            self._note_input(node, layer.rounding)

    def _note_input(self, node: Node, activation: Activation | None) -> None:
        if (quantizer := Quantizer.of(activation)) is None:
            return
        source = node.inputs[0].producer()
        while operator_of(source) in (*_PASS_CODES, ROUND):
            source = source.inputs[0].producer()
        clipped = limits.clip_limits(source) if self.choices.runtime != "tensorrt" else None
        self.plan.inputs[node] = quantizer.within(*clipped) if clipped else quantizer

    def _reads_floats(self, node: Node) -> bool:
        """Whether it is a layer whose input was left in float, perhaps as too sensitive to round."""
        if operator_of(node) == LAYER:
            return Quantizer.of(self.layers[node.name].rounding) is None
        is_layer = operator_of(node) in ("Conv", "ConvTranspose")
        return is_layer and operator_of(node.inputs[0].producer()) != ROUND

    def _is_int8_convolution(self, node: Node) -> bool:
        is_qdq = self.plan.kernels.get(node) == Kernel.QDQ
        return is_qdq and self.layers[node.name].geometry is not None

    def _read_as(self, value: Value) -> set[Quantizer | None]:
        """How each reader rounds `value` before it uses it. None is for one that does not."""
        found: set[Quantizer | None] = set()
        for node in readers(value):
            if node is not None and operator_of(node) in _PASS_CODES and len(node.outputs) == 1:
                stored = self.plan.stored.get(node.outputs[0])
                further = {stored} if stored else self._read_as(node.outputs[0])
                found |= {None if x is None or x.factors else x for x in further}
            else:
                found.add(self.plan.inputs.get(node))
        return found

    def _read_limits(self, value: Value) -> limits.Limits:
        spans = [None if x is None else x.span for x in self._read_as(value)]
        known = [span for span in spans if span is not None]
        if not known or len(known) < len(spans):
            return limits.UNLIMITED
        return min(float(x[0].min()) for x in known), max(float(x[1].max()) for x in known)

    def _span(self, node: Node) -> Tensor | None:
        """The range of each output of a convolution that may round them, as two rows."""
        layer = self.layers[node.name]
        span = self.choices.ranges.get(layer.name)
        if span is None or self.choices.is_precise(layer.name) or node.outputs[0] in self.exposed:
            return None
        return span if layer.norm is None else layer.norm.apply(span).sort(0).values

    def _shared_grid(self, value: Value) -> Quantizer | None:
        """The one scale and zero point of all the layers that round `value`, if they have one."""
        grid, *others = self._read_as(value) - {None} or {None}
        return None if grid is None or others or grid.factors or grid.top < 127 else grid

    def _store_sum(self, add: Node) -> None:
        """Keeps a residual add in 8 bits, on the grid of the layer that reads it."""
        result, stored = _after_clips(add), self.plan.stored
        grid = self._shared_grid(result)
        if (
            grid is None
            or result in self.exposed
            or not _absorbs_clips(grid, add.outputs[0], result)
        ):
            return
        grids, spans = {}, []
        span: Tensor | None
        for term in add.inputs:
            # A term that a layer also reads is rounded for that layer in any case.
            source = term.producer()
            is_shared = operator_of(source) == "MaxPool" or (self._widens(source))
            if known := stored.get(term) or (self._shared_grid(term) if is_shared else None):
                grids[term], span = known, known.span
            else:
                is_branch = graphs.only_reader(term) and self._widens(term.producer())
                span = self._span(term.producer()) if is_branch else None
            if span is None:
                return
            spans.append(span)
        for term, own, other in zip(add.inputs, spans, spans[::-1], strict=True):
            # Past these limits the sum is clipped, whatever the other term is.
            low, high = grid.span[0] - other[1].max(), grid.span[1] - other[0].min()
            stored[term] = grids.get(term) or Quantizer.covering(own.clamp(low, high))
        stored[result] = grid

    def _widens(self, node: Node) -> bool:
        """Whether it is an int8 convolution with a result that is costly to hold in floats."""
        if not self._is_int8_convolution(node):
            return False
        layer = self.layers[node.name]
        return not layer.is_pointwise or layer.weight.codes.shape[0] >= layer.weight.codes.shape[1]

    def _place_result(self, node: Node) -> None:
        """ONNX Runtime's int8 convolution gives only 8 bits. This finds their grid, or another kernel."""
        layer, result = self.layers[node.name], _after_clips(node)
        grid, *others = self._read_as(result) or {None}
        if grid is not None and not others and _absorbs_clips(grid, node.outputs[0], result):
            self.plan.stored[result] = grid
        elif layer.is_pointwise:
            self.plan.kernels[node] = Kernel.POINTWISE
        elif (span := self._span(node)) is not None:
            useful = limits.useful_limits(node.outputs[0], self._read_limits)
            grid = Quantizer.covering_channels(span, useful)
            absorbs = _absorbs_clips(grid, node.outputs[0], result)
            self.plan.stored[result if absorbs else node.outputs[0]] = grid
        elif layer.groups == 1:
            self.plan.kernels[node] = Kernel.CONV_INTEGER
        else:
            self.plan.kernels[node] = Kernel.FLOAT
            self.plan.reasons[layer.name] = self._why_unrounded(node)
            del self.plan.inputs[node]

    def _why_unrounded(self, node: Node) -> str:
        name = self.layers[node.name].name
        if node.outputs[0] in self.outputs:
            return "the int8 kernel would round the model's output"
        if node.outputs[0] in self.exposed:
            return "the int8 kernel would round the input of a float layer"
        if self.choices.is_precise(name):
            return self.choices.precise.get(name, "the int8 kernel would round its result")
        return "the range of its result was not recorded"


def _after_clips(node: Node) -> Value:
    """A node's result after any ReLU or clip that alone reads it."""
    result = node.outputs[0]
    while limits.clip_limits(reader := graphs.only_reader(result)) and reader is not None:
        result = reader.outputs[0]
    return result


def _absorbs_clips(grid: Quantizer, start: Value, end: Value) -> bool:
    """Whether rounding `start` gives the same as rounding `end`, which is `start` after clips."""
    while end is not start:
        if not grid.clips_to(*(limits.clip_limits(end.producer()) or limits.UNLIMITED)):
            return False
        end = end.producer().inputs[0]
    return True


def _leading_to(ends: list[Value], nodes: list[Node], stops: tuple[str, ...]) -> set[Value]:
    """The values that reach one of `ends` without passing one of the operators in `stops`."""
    found = set(ends)
    for node in reversed(nodes):
        if operator_of(node) not in (*stops, "Shape") and found.intersection(node.outputs):
            found.update(node.inputs)
    return found
