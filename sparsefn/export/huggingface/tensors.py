"""One compressed leaf in the terms of compressed-tensors: its scheme, and its stored tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn import formats
from sparsefn.base.trees import Leaves
from sparsefn.export.integers import byte_integer_bits, grid_by_output, integer_weight, is_integer
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format
from sparsefn.formats.packing import pack


class _Fp4(NamedTuple):
    """What compressed-tensors calls an FP4 format."""

    container: str
    strategy: str
    scale_dtype: torch.dtype


_FP4 = {
    formats.nvfp4(): _Fp4("nvfp4-pack-quantized", "tensor_group", torch.float8_e4m3fn),
    formats.mxfp4(): _Fp4("mxfp4-pack-quantized", "group", torch.uint8),
}


def _is_fp8(format: Format) -> bool:
    return replace(format, group=None, outputs=1) == formats.fp8()


def storage_format(leaf: Compressed, packs: bool = True) -> str:
    """compressed-tensors' name for how the leaf is stored. Without `packs` a code takes a byte."""
    format, inputs = leaf.format, leaf.activations.get("input", Activation()).format
    if format is None or not format.grid_keys:
        return "dense"
    if not format.integer_bits:
        return _FP4[format].container if format in _FP4 else "float-quantized"
    whole_bytes = inputs is not None and inputs.bits == format.bits == 8
    return "int-quantized" if whole_bytes else "pack-quantized" if packs else "naive-quantized"


def unsupported_reason(leaf: Compressed) -> str | None:
    format, inputs = leaf.format, leaf.activations.get("input", Activation())
    if others := [place for place in leaf.activations if place != "input"]:
        return f"its {others[0]} is changed, and only inputs can be. Use at='inputs'"
    if inputs.mask is not None or inputs.threshold is not None:
        return "its input is made sparse. Leave that link out"
    if format is None or not format.grid_keys:
        return (
            "its input is rounded and its weight is not. Quantize both" if inputs.format else None
        )
    if not (byte_integer_bits(format) or _is_fp8(format) or format in _FP4):
        nearest = "integer(4, group=64)"
        if format.bits >= 8:
            nearest = "integer(8)" if format.integer_bits else "fp8('e4m3')"
        return f"there is no {format.name}. Use sf.formats.{nearest}"
    width = leaf.shape[1]
    if format.group and width % format.group and (format.group < width or format in _FP4):
        size = max(size for size in range(1, format.group) if width % size == 0)
        return f"groups of {format.group} do not divide its {width} inputs. Use integers with group={size}"
    if format.outputs not in (1, None) and not format.symmetric:
        return "blocks cannot have zero points. Use symmetric=True"
    if inputs.format is None:
        return None
    if format in _FP4 or inputs.format.group or not inputs.format.has_free_scale:
        return f"{format.name} weights take no {inputs.format.name} inputs. Leave activations= out"
    same_kind = inputs.format.levels == format.levels
    if not same_kind or not (is_integer(inputs.format) or _is_fp8(inputs.format)):
        like = "integer(8)" if format.integer_bits else "fp8()"
        return f"its weight and its input differ in kind. Use activations=sf.formats.{like}"
    return None


def quantization_scheme(leaf: Compressed, kind: str) -> dict[str, Any]:
    assert leaf.format is not None
    format, inputs = leaf.format, leaf.activations.get("input", Activation())
    weights = {**_number_fields(format), **_strategy_fields(format, leaf.shape), "dynamic": False}
    weights["num_bits"] = format.integer_bits or format.bits  # one bit is shipped in two
    found = {"weights": weights, "input_activations": None, "format": kind}
    if inputs.format is not None:
        scope = {
            "strategy": "token" if inputs.dynamic else "tensor",
            "dynamic": inputs.dynamic is not None,
        }
        found["input_activations"] = {**_number_fields(inputs.format), **scope}
    return found


def stored_tensors(leaf: Compressed, kind: str) -> Leaves:
    """The tensors that the file holds for this weight, by their names inside the layer."""
    assert leaf.format is not None
    format = leaf.format
    strategy = _strategy_fields(format, leaf.shape)["strategy"]

    def shaped(part: Tensor) -> Tensor:
        if strategy == "tensor":
            return part[0]
        return part[:: format.outputs or len(part)].contiguous() if strategy == "block" else part

    scale = grid_by_output(leaf, "scale")
    found = {"weight_scale": shaped(scale), **_input_grid(leaf.activations.get("input"))}
    if format in _FP4:
        packed = format.pack_grid({"scale": scale})["scale"]
        found["weight_packed"] = pack(leaf.values, 4).view(len(scale), -1)
        found["weight_scale"] = packed.view(_FP4[format].scale_dtype)
        if "tensor_scale" in leaf.grid:
            found["weight_global_scale"] = 1 / leaf.grid["tensor_scale"].float().view(1)
    elif (weight := integer_weight(leaf)) is None:
        found["weight"] = leaf.values.view(torch.float8_e4m3fn)
    else:
        packs = kind == "pack-quantized"
        found |= (
            {
                "weight_packed": _pack_int32(weight.codes, weight.bits),
                "weight_shape": torch.tensor(leaf.shape),
            }
            if packs
            else {"weight": weight.codes}
        )
        if weight.zero is not None:
            down = packs and strategy != "tensor"
            zero = _pack_int32(weight.zero.T, weight.bits).T if down else shaped(weight.zero)
            found["weight_zero_point"] = zero
    return {key: part.clone(memory_format=torch.contiguous_format) for key, part in found.items()}


def _number_fields(format: Format) -> dict[str, Any]:
    kind = "int" if format.integer_bits else "float"
    return {"num_bits": format.bits, "type": kind, "symmetric": format.symmetric}


def _strategy_fields(format: Format, shape: torch.Size) -> dict[str, Any]:
    if fp4 := _FP4.get(format):
        dtype = str(fp4.scale_dtype)
        return {"strategy": fp4.strategy, "group_size": format.group, "scale_dtype": dtype}
    group = format.group if format.group and format.group < shape[1] else None
    if format.outputs is None and group is None:
        return {"strategy": "tensor"}
    if format.outputs not in (1, None):
        return {"strategy": "block", "block_structure": [format.outputs, format.group or shape[1]]}
    return {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}


def _input_grid(inputs: Activation | None) -> Leaves:
    if inputs is None or inputs.format is None or not inputs.grid:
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
