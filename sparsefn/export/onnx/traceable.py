"""A model as it should be traced for ONNX: codes for weights, and ONNX's own operators on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.export.integers import IntegerWeight, byte_offset, is_static_integer
from sparsefn.export.onnx.plan import NBITS_BLOCKS, ActivationSite, GraphPlan, IntegerLayer
from sparsefn.export.substitution import Product, SubstituteProducts
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.packing import pack
from sparsefn.models import runner
from sparsefn.models.layer_call import LayerCall
from sparsefn.models.tap import Hook, Tap

Stored = Callable[[], Tensor]
"""Reads a tensor from buffers. It must be called inside `forward`, where the tracer replaces them."""


class TraceableModel(nn.Module):
    """Its `forward` is `call(run, *inputs)`, where `run` is the model on the plan's weights."""

    def __init__(
        self,
        model: nn.Module,
        plan: GraphPlan,
        call: Callable[..., tuple[Tensor, ...]],
        exact: bool,
    ) -> None:
        super().__init__()
        self.parts = model, call  # in a tuple, so that the model's own leaves are not exported
        self.accuracy = 0 if exact else 4  # MatMulNBits computes in float32, or in int8
        self.leaves = {name: self._leaf(name, leaf) for name, leaf in plan.leaves.items()}
        self.products = {name: self._product(name, layer) for name, layer in plan.layers.items()}
        self.hooks: dict[str, Hook] = dict.fromkeys(
            (f"{site}.instead" for site in plan.folded), _skip_batch_norm
        )
        self.hooks.update({site: self._hook(site, rounded) for site, rounded in plan.sites.items()})

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        model, call = self.parts
        leaves = {name: make() for name, make in self.leaves.items()}

        def run(*args: Any, **kwargs: Any) -> Any:
            with SubstituteProducts(
                {leaves[name]: product for name, product in self.products.items()}
            ):
                tap = Tap(leaves, self.hooks)
                return tap.run(runner.call, model, leaves, {}, *args, **kwargs)[0]

        return call(run, *inputs)

    def _store(self, name: str, tensor: Tensor) -> Stored:
        key = name.replace(".", "/")
        self.register_buffer(key, tensor.detach().contiguous().clone())
        return lambda: getattr(self, key)

    def _leaf(self, name: str, leaf: Tensor | Compressed) -> Stored:
        """The leaf in floats. The exporter drops the decoding of one that only a product reads."""
        if isinstance(leaf, Tensor):
            return self._store(name, leaf)
        if (format := leaf.format) is None:
            return self._store(name, leaf.values)
        codes = self._store(f"{name}:tiles", leaf.layout.tile(leaf.values, format.block))
        grid = {key: self._store(f"{name}:{key}s", part) for key, part in leaf.grid.items()}
        mask = None
        if leaf.mask is not None and leaf.needs_mask:
            mask = self._store(f"{name}:mask", leaf.mask)

        def decoded() -> Tensor:
            parts = {key: part() for key, part in grid.items()}
            tiles = format.decode(format.from_codes(codes()).float(), parts, leaf.dtype)
            weight = leaf.layout.untile(tiles, leaf.shape)
            return weight if mask is None else weight * mask()

        return decoded

    def _product(self, name: str, layer: IntegerLayer) -> Product:
        bias = None if layer.bias is None else self._store(f"{name}:bias", layer.bias)
        if layer.kind == "MatMulNBits":
            return self._weight_only(name, layer.weight)
        matrix = layer.weight.codes.ndim == 2
        codes, scale = layer.weight.centred(), layer.weight.scale[:, 0]
        codes, zero = (layer.weight.codes, layer.weight.zero) if codes is None else (codes, None)
        zero = torch.zeros_like(layer.weight.scale, dtype=torch.int8) if zero is None else zero
        parts = {"codes": codes.T if matrix else codes, "scale": scale, "zero": zero[:, 0]}
        weight = [self._store(f"{name}:{key}", part) for key, part in parts.items()]
        if bias is not None:
            bias = self._int32_bias(name, bias(), scale * layer.input_scale)

        def product(call: LayerCall) -> Tensor:
            values, given = call.input, call.bias
            decoded = _dequantize(*(part() for part in weight), axis=int(matrix))
            if not matrix:
                args, kwargs = call.geometry()
                added = given if bias is None else bias()
                out: Tensor = call.func(values, decoded, added, *args, **kwargs)
                return out
            shape = (*values.shape[:-1], decoded.shape[1])
            if values.ndim == 2 and given is not None and bias is not None:
                return _operator("Gemm", [values, decoded, bias()], torch.float32, shape)
            out = _operator("MatMul", [values, decoded], torch.float32, shape)
            return out if given is None else out + given

        return product

    def _int32_bias(self, name: str, bias: Tensor, scale: Tensor) -> Stored:
        """Stores the bias in units of the product's `scale`, as an int8 kernel adds it."""
        codes = (bias.double() / scale).round()
        if not (codes.abs() < 2**30).all():
            return self._store(f"{name}:float_bias", bias)
        parts = {"bias_codes": codes.int(), "bias_scale": scale, "bias_zero": 0 * codes.int()}
        stored = [self._store(f"{name}:{key}", part) for key, part in parts.items()]
        return lambda: _dequantize(*(part() for part in stored), axis=0)

    def _weight_only(self, name: str, weight: IntegerWeight) -> Product:
        (outputs, inputs), bits = weight.codes.shape, 4 if weight.bits <= 4 else 8
        block = weight.best_block(NBITS_BLOCKS)
        assert block is not None
        codes, scale, zero, *_ = weight.in_blocks(block)
        parts = {
            "codes": _pack_unsigned(codes, bits).view(outputs, -1, block * bits // 8),
            "scale": scale,
        }
        if zero is not None:
            parts["zero"] = _pack_unsigned(F.pad(zero, (0, -zero.shape[1] % (8 // bits))), bits)
        stored = [self._store(f"{name}:{key}", part) for key, part in parts.items()]
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}

        def product(call: LayerCall) -> Tensor:
            values, bias = call.input, call.bias
            out = torch.onnx.ops.symbolic(
                "com.microsoft::MatMulNBits",
                [values, *(part() for part in stored)],
                {**sizes, "accuracy_level": self.accuracy},
                dtype=torch.float32,
                shape=(*values.shape[:-1], outputs),
                version=1,
            )
            return out if bias is None else out + bias

        return product

    def _hook(self, site: str, rounded: ActivationSite) -> Hook:
        activation, format = rounded.activation, rounded.activation.format
        if format is None or not is_static_integer(activation):
            return lambda values: _round_in_float(activation, values)
        offset, zero = byte_offset(format), int(activation.grid.get("zero_point", 0))
        low, high = (int(limit) + offset for limit in format.limits)
        zero += offset
        if rounded.after_relu:  # a runtime drops a ReLU only where zero is the lowest code
            low, high, zero = 0, high - zero, 0
        scale = self._store(f"{site}:step", activation.grid["scale"].reshape(()))
        zero_point, *limits = (
            self._store(f"{site}:{key}", torch.tensor(code, dtype=torch.uint8))
            for key, code in (("zero_point", zero), ("low", low), ("high", high))
        )

        def hook(values: Tensor) -> Tensor:
            values = activation.sparsified(values)
            codes = _operator("QuantizeLinear", [values, scale(), zero_point()], torch.uint8)
            if (low, high) != (0, 255):
                codes = _operator("Clip", [codes, *(limit() for limit in limits)], torch.uint8)
            return _dequantize(codes, scale(), zero_point())

        return hook


def _skip_batch_norm(values: Tensor, training: bool) -> Tensor:
    return values


def _round_in_float(activation: Activation, values: Tensor) -> Tensor:
    values = activation.sparsified(values)
    if activation.format is None:
        return values
    return activation.format.round(values, activation.grid_for(values))


def _pack_unsigned(codes: Tensor, bits: int) -> Tensor:
    return pack((codes.short() + 2 ** (bits - 1)).byte(), bits).view(len(codes), -1)


def _dequantize(codes: Tensor, scale: Tensor, zero: Tensor, **axis: int) -> Tensor:
    return _operator("DequantizeLinear", [codes, scale, zero], torch.float32, **axis)


def _operator(
    name: str, inputs: list[Tensor], dtype: torch.dtype, shape: Any = None, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=dtype, shape=shape or inputs[0].shape
    )
