"""One compressed matrix in the terms of compressed-tensors: its scheme, and its stored tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn import formats
from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves
from sparsefn.export.integers import byte_integer_bits, grid_by_output, integer_weight, is_integer
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format
from sparsefn.formats.packing import pack
from sparsefn.models.pretrained import Piece

PACKED, BYTES, DENSE = "pack-quantized", "naive-quantized", "dense"
NVFP4, MXFP4 = formats.nvfp4(), formats.mxfp4()


class _Fp4(NamedTuple):
    """What compressed-tensors calls an FP4 format."""

    container: str
    strategy: str
    scale_dtype: torch.dtype


_FP4 = {
    NVFP4: _Fp4("nvfp4-pack-quantized", "tensor_group", torch.float8_e4m3fn),
    MXFP4: _Fp4("mxfp4-pack-quantized", "group", torch.uint8),
}


def is_fp8(format: Format) -> bool:
    return replace(format, group=None, outputs=1) == formats.fp8()


def is_quantized(leaf: Tensor | Compressed) -> bool:
    return isinstance(leaf, Compressed) and leaf.format is not None and bool(leaf.format.grid_keys)


def input_of(leaf: Compressed) -> Activation:
    return leaf.activations.get("input", Activation())


def storage_format(leaf: Compressed) -> str:
    """compressed-tensors' name for how the leaf is stored."""
    format, inputs = leaf.format, input_of(leaf).format
    if format is None or not format.grid_keys:
        return DENSE
    if not format.integer_bits:
        return _FP4[format].container if format in _FP4 else "float-quantized"
    return "int-quantized" if inputs is not None and inputs.bits == format.bits == 8 else PACKED


def unsupported_reason(leaf: Compressed) -> str | None:
    """Why compressed-tensors has no scheme for the leaf, if it has none."""
    format, inputs = leaf.format, input_of(leaf)
    if others := [place for place in leaf.activations if place != "input"]:
        return f"its {others[0]} is changed, and only inputs can be. Use at='inputs'"
    if inputs.mask is not None or inputs.threshold is not None:
        return "its input is made sparse. Leave that link out"
    if format is None or not format.grid_keys:
        return (
            "its input is rounded and its weight is not. Quantize both" if inputs.format else None
        )
    if not (byte_integer_bits(format) or is_fp8(format) or format in _FP4):
        nearest = "integer(4, group=64)"
        if format.bits >= 8:
            nearest = "integer(8)" if format.integer_bits else "fp8('e4m3')"
        return f"there is no {format.name}. Use sf.formats.{nearest}"
    width = leaf.layout.features(leaf.shape)[1]
    if format.group and width % format.group and (format.group < width or format in _FP4):
        size = next((n for n in (128, 64, 32, 16, 8) if n < format.group and width % n == 0), None)
        return (
            f"groups of {format.group} do not divide its {width} inputs. Use sf.export.scheme, which "
            f"chooses for each layer, or integers with group={size}"
        )
    if format.outputs not in (1, None) and not format.symmetric:
        return "blocks cannot have zero points. Use symmetric=True"
    return None if inputs.format is None else _unsupported_inputs(format, inputs.format, width)


def _unsupported_inputs(format: Format, inputs: Format, width: int) -> str | None:
    if format in _FP4:
        cause = f"{format.name} weights take no {inputs.name} inputs. Give both one format"
        return None if inputs == format else cause
    if inputs.levels != format.levels or not (is_integer(inputs) or is_fp8(inputs)):
        like = "integer(8)" if format.integer_bits else "fp8()"
        return f"its weight and its input differ in kind. Use activations=sf.formats.{like}"
    if not inputs.has_free_scale or (
        inputs.group and (format.integer_bits or width % inputs.group)
    ):
        return f"{format.name} weights take no {inputs.name} inputs. Leave activations= out"
    return None


def quantization_scheme(leaf: Compressed, kind: str) -> dict[str, Any]:
    assert leaf.format is not None
    format, inputs = leaf.format, input_of(leaf)
    weights = {**_number_fields(format), **_strategy_fields(leaf), "dynamic": False}
    weights["num_bits"] = format.integer_bits or format.bits  # one bit is shipped in two
    found = {"weights": weights, "input_activations": None, "format": kind}
    if inputs.format in _FP4:  # NVFP4's tensor scale is static, and its blocks' are "local"
        dynamic = "local" if inputs.format == NVFP4 else True
        found["input_activations"] = {**weights, "dynamic": dynamic}
    elif inputs.format is not None:
        scope: dict[str, Any] = {"strategy": "token" if inputs.dynamic else "tensor"}
        if inputs.format.group:
            scope = {"strategy": "group", "group_size": inputs.format.group}
        scope["dynamic"] = inputs.dynamic is not None
        found["input_activations"] = {**_number_fields(inputs.format), **scope}
    return found


def expert_matrix(leaf: Compressed, piece: Piece) -> Compressed:
    """One piece of a stack of experts, as the weight of a linear layer."""

    def of_expert(part: Tensor) -> Tensor:
        return (part[piece.expert].T if leaf.layout.transposed else part[piece.expert])[piece.rows]

    def of_grid(part: Tensor) -> Tensor:
        part = part[piece.expert, None]
        part = part.transpose(1, 3) if leaf.layout.transposed else part
        return part[:, piece.rows] if part.shape[1] > 1 else part

    return replace(
        leaf,
        values=of_expert(leaf.values),
        mask=None if leaf.mask is None else of_expert(leaf.mask),
        layout=Layout(),
        grid={key: of_grid(part) if part.ndim else part for key, part in leaf.grid.items()},
    )


def stored_tensors(leaf: Compressed, kind: str) -> Leaves:
    """The tensors that the file holds for this matrix, by their names inside the layer."""
    assert leaf.format is not None
    format, strategy = leaf.format, _strategy_fields(leaf)["strategy"]

    def shaped(part: Tensor) -> Tensor:
        if strategy == "tensor":
            return part[0]
        if leaf.layout.transposed:
            return part.T
        return part[:: format.outputs or len(part)] if strategy == "block" else part

    scale = grid_by_output(leaf, "scale")
    halved = scale.to(leaf.dtype)  # as other tools store it
    found = {"weight_scale": shaped(halved if torch.equal(halved.to(scale), scale) else scale)}
    found |= _input_grid(input_of(leaf))
    if format in _FP4:
        packed = format.pack_grid({"scale": scale})["scale"]
        found["weight_packed"] = pack(leaf.values, 4).view(len(scale), -1)
        found["weight_scale"] = packed.view(_FP4[format].scale_dtype)
        if "tensor_scale" in leaf.grid:
            found["weight_global_scale"] = 1 / leaf.grid["tensor_scale"].float().view(1)
    elif (weight := integer_weight(leaf)) is None:
        found["weight"] = leaf.values.view(torch.float8_e4m3fn)
    else:
        codes = weight.codes.T if leaf.layout.transposed else weight.codes
        if kind == PACKED:
            found["weight_packed"] = _pack_int32(codes, weight.bits)
            found["weight_shape"] = torch.tensor(leaf.shape)
        else:
            found["weight"] = codes
        if weight.zero is not None:
            down = kind == PACKED and strategy != "tensor"
            zero = _pack_int32(weight.zero.T, weight.bits).T if down else shaped(weight.zero)
            found["weight_zero_point"] = zero
    return {key: part.clone(memory_format=torch.contiguous_format) for key, part in found.items()}


def own_mxfp4_tensors(leaf: Compressed) -> Leaves:
    """A stack of `[in, out]` experts as the loaders' "mxfp4" method has it, by each name's suffix."""
    scales = MXFP4.pack_grid(leaf.grid)["scale"][:, :, 0, :, 0, 0, 0].mT.contiguous()
    return {
        "_blocks": pack(leaf.values.mT.contiguous(), 4).view(*scales.shape, -1),
        "_scales": scales,
    }


def _number_fields(format: Format) -> dict[str, Any]:
    kind = "int" if format.integer_bits else "float"
    return {"num_bits": format.bits, "type": kind, "symmetric": format.symmetric}


def _strategy_fields(leaf: Compressed) -> dict[str, Any]:
    assert leaf.format is not None
    format, width = leaf.format, leaf.layout.features(leaf.shape)[1]
    if fp4 := _FP4.get(format):
        dtype = str(fp4.scale_dtype)
        return {"strategy": fp4.strategy, "group_size": format.group, "scale_dtype": dtype}
    group = format.group if format.group and format.group <= width else None
    # vLLM reads weight-only integers only by output, so a scale for several is repeated for each.
    by_output = format.outputs == 1 or bool(format.integer_bits and not input_of(leaf).format)
    if format.outputs is None and group is None and not by_output:
        return {"strategy": "tensor"}
    if leaf.layout.transposed and not leaf.layout.stack_axis:  # its groups run down the columns
        return {"strategy": "block", "block_structure": [group, 1]} if group else _CHANNEL
    if format.outputs is not None and not by_output:
        return {"strategy": "block", "block_structure": [format.outputs, format.group or width]}
    return {"strategy": "group", "group_size": group} if group else _CHANNEL


_CHANNEL = {"strategy": "channel"}


def _input_grid(inputs: Activation) -> Leaves:
    if inputs.format is None or "scale" not in inputs.grid:
        return {}
    found = {"input_scale": inputs.grid["scale"].view(1)}
    if "zero_point" in inputs.grid:
        zero = inputs.grid["zero_point"] - 2 ** (inputs.format.bits - 1)
        found["input_zero_point"] = zero.to(torch.int8).view(1)
    return found


def _pack_int32(codes: Tensor, bits: int) -> Tensor:
    """Each row's codes, made unsigned, end to end in 32-bit words."""
    unsigned = F.pad((codes.short() + 2 ** (bits - 1)).byte(), (0, -codes.shape[1] % 32))
    words = pack(unsigned.contiguous(), bits).view(torch.int32).view(len(codes), -1)
    return words[:, : -(-codes.shape[1] * bits // 32)]
