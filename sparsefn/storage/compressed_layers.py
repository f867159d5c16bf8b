"""From the tensors that a compressed-tensors folder has for one layer to a compressed leaf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn import formats
from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format, Grid
from sparsefn.formats.packing import unpack

Arguments = Mapping[str, Any]
"""What a scheme says of a layer's weights, of its inputs or of its outputs."""

_FP4_LEVELS = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)


def layer_leaf(
    parts: Leaves, scheme: Mapping[str, Any] | None, dtype: torch.dtype, transposed: bool = False
) -> Tensor | Compressed:
    """Reads one matrix from `parts`, which are the layer's tensors by their names inside it."""
    if "bitmask" in parts:
        parts = {**parts, "weight": _from_bitmask(parts)}
    if "weight_scale" not in parts:
        if "weight_packed" in parts:
            raise ValueError("it has codes and no scales")
        return parts["weight"]
    if scheme is None or not scheme.get("weights"):
        raise ValueError("it has scales, but config.json gives it no scheme")
    arguments, layout = scheme["weights"], Layout(transposed)
    format = _format(arguments)
    codes = _codes(parts, format)
    scale, zero = _scale(parts["weight_scale"], format), None
    if format.symmetric and format.integer_bits and parts.get("weight_zero_point", scale * 0).any():
        raise ValueError("it has zero points, but config.json says that it is symmetric")
    if not format.symmetric:
        zero = _zero_points(parts["weight_zero_point"], format.bits, len(codes))
    if format.scale == "float":
        rows, columns = _block(arguments, scale)
        outputs, group = (columns, rows) if transposed else (rows, columns)
        format = replace(format, outputs=outputs, group=group)
    groups = parts.get("weight_g_idx")
    if groups is not None and format.group and not _is_in_order(groups, format.group):
        # Act-order scatters each group over the inputs. A format has only runs, so these are of one.
        format, scale = replace(format, group=1), scale[:, groups.long()]
        zero = None if zero is None else zero[:, groups.long()]
    blocks = layout.block_grid(codes.shape, format.block)
    grid: Grid = {"scale": scale.reshape(blocks)}
    if zero is not None:
        grid["zero_point"] = zero.reshape(blocks)
    if "tensor_scale" in format.grid_keys:
        grid["tensor_scale"] = 1 / parts["weight_global_scale"].float().reshape(())
    activations = {
        place: _activation(scheme[f"{place}_activations"], parts, place)
        for place in ("input", "output")
        if scheme.get(f"{place}_activations")
    }
    if codes.is_floating_point():  # calibrated, but saved before it was compressed
        return Compressed(codes, dtype, activations=activations).encoded(format, layout, grid)
    return Compressed(codes, dtype, None, format, layout, grid, activations)


def stacked(
    experts: Sequence[Sequence[Any]], layout: Layout, by_output: bool
) -> Tensor | Compressed:
    """Joins matrices into a stack of experts. Each expert's are listed in the order of its outputs.

    A matrix's one scale is repeated for each output if `by_output`, and else its expert has no other.
    """

    def joined(part_of: Any) -> Tensor:
        whole = torch.stack([torch.cat([part_of(one) for one in own]) for own in experts])
        return whole.mT.contiguous() if layout.transposed else whole

    leaves = [one for own in experts for one in own]
    if all(isinstance(one, Tensor) for one in leaves):
        return joined(lambda one: one)
    if (
        not all(isinstance(one, Compressed) for one in leaves)
        or len({x.format for x in leaves}) > 1
    ):
        raise ValueError("its experts have different formats")
    first, format = leaves[0], leaves[0].format
    if "tensor_scale" in first.grid and len({float(x.grid["tensor_scale"]) for x in leaves}) > 1:
        # A leaf has one tensor scale, so each expert's is multiplied into the scales of its blocks.
        format = formats.codebook(_FP4_LEVELS, group=format.group)
    size = format.outputs
    is_ragged = any(len(one.values) % (size or 1) for one in experts[0][:-1])
    if is_ragged or (size is None and by_output):
        format = replace(format, outputs=1)

    def by_block(one: Compressed, key: str) -> Tensor:
        part = one.grid[key][0, :, 0, :, 0, 0, 0]
        if key == "scale" and "tensor_scale" not in format.grid_keys:
            part = part * one.grid.get("tensor_scale", 1)
        rows = torch.arange(len(one.values)) // (size or len(one.values))
        return part if format.outputs == size else part[rows]

    values = joined(lambda one: one.values)
    if format.levels != first.format.levels:
        values = format.to_codes(first.format.from_codes(values))
    blocks = layout.block_grid(values.shape, format.block)
    if format.outputs is None:
        experts = [own[:1] for own in experts]
    grid = {
        key: first.grid[key]
        if key == "tensor_scale"
        else joined(lambda one, key=key: by_block(one, key)).reshape(blocks)
        for key in format.grid_keys
    }
    # Experts share one rounding of their inputs, which must have room for those of each.
    widest = max(
        leaves, key=lambda x: sum(float(a.grid.get("scale", 0)) for a in x.activations.values())
    )
    return Compressed(values, first.dtype, None, format, layout, grid, widest.activations)


def own_mxfp4_leaf(
    blocks: Tensor, scales: Tensor, dtype: torch.dtype, layout: Layout
) -> Compressed:
    """A stack of `[in, out]` experts, from the two tensors of the loaders' "mxfp4" method."""
    format = formats.mxfp4()
    codes = (
        _unpacked(blocks.flatten(0, 1).flatten(1), 4).view(*scales.shape[:2], -1).mT.contiguous()
    )
    scale = _scale(scales.mT.contiguous(), format)
    grid = {"scale": scale.reshape(layout.block_grid(codes.shape, format.block))}
    return Compressed(codes, dtype, None, format, layout, grid)


def _format(arguments: Arguments) -> Format:
    """The levels that `arguments` name. Only FP4 formats come with their blocks."""
    bits, kind = arguments.get("num_bits", 8), str(arguments.get("type", "int")).lower()
    group = arguments.get("group_size")
    if kind == "int" and bits in range(2, 9):
        return formats.integer(bits, symmetric=arguments.get("symmetric", True))
    if kind == "float" and bits == 8:
        return formats.fp8()
    if kind == "float" and bits == 4 and group in (16, 32):
        return formats.nvfp4() if group == 16 else formats.mxfp4()
    raise ValueError(f"sparsefn has no format for {bits} bits of the type {kind!r}")


def _block(arguments: Arguments, scale: Tensor) -> tuple[int | None, int | None]:
    """The rows and the columns that share a scale. None is all."""
    if block := arguments.get("block_structure"):
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        return rows, columns
    if (arguments.get("group_size") or 0) > 0:
        return 1, arguments["group_size"]
    if arguments.get("strategy") == "channel" or arguments.get("group_size") == -1:
        return (None, 1) if scale.ndim == 2 and scale.shape[1] > 1 else (1, None)
    return None, None


def _codes(parts: Leaves, format: Format) -> Tensor:
    """The format's own codes, or floats if the file has not rounded them."""
    half = 2 ** (format.bits - 1)
    if "weight_packed" in parts and format.integer_bits:
        rows, columns = parts["weight_shape"].tolist()
        unsigned = _unpacked(parts["weight_packed"], format.bits)[:, :columns]
        if unsigned.shape != (rows, columns):
            raise ValueError(f"its packed codes do not fill the shape {(rows, columns)}")
        if parts["weight_packed"].shape[1] != -(-columns * format.bits // 32):
            raise ValueError(f"its codes do not have the {format.bits} bits that config.json says")
        return (unsigned - half).view(torch.int8) if format.symmetric else unsigned.contiguous()
    if "weight_packed" in parts:
        return _unpacked(parts["weight_packed"], 4)
    weight = parts["weight"]
    if weight.itemsize > 1:
        return weight
    if weight.dtype != (torch.int8 if format.integer_bits else torch.float8_e4m3fn):
        raise ValueError(f"it is stored as {weight.dtype}, and config.json says {format.name}")
    if not format.integer_bits:
        return weight.view(torch.uint8)
    return weight if format.symmetric else (weight.short() + half).byte()


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The unsigned codes that lie end to end in each row."""
    rows = packed.contiguous().view(torch.uint8)
    rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % bits))
    return unpack(rows.flatten(), bits, rows.numel() * 8 // bits).view(len(rows), -1)


def _scale(scale: Tensor, format: Format) -> Tensor:
    is_exponent = scale.dtype == torch.uint8 and format.scale != "e4m3"
    return (scale.view(torch.float8_e8m0fnu) if is_exponent else scale).float()


def _zero_points(zero: Tensor, bits: int, rows: int) -> Tensor:
    if zero.dtype == torch.int32 and zero.ndim == 2:  # packed down each column
        return _unpacked(zero.T, bits)[:, :rows].T.float()
    return zero.float().add(2 ** (bits - 1))


def _is_in_order(groups: Tensor, size: int) -> bool:
    return bool((groups == -1).all() or (groups == torch.arange(len(groups)) // size).all())


def _activation(arguments: Arguments, parts: Leaves, place: str) -> Activation:
    format, group = _format(arguments), arguments.get("group_size")
    if arguments.get("dynamic"):
        format = replace(format, group=group if (group or 0) > 0 else None)
        is_whole = arguments.get("strategy", "tensor") == "tensor" and not format.group
        return Activation(format=format, dynamic=() if is_whole else (-1,))
    grid = {"scale": parts[f"{place}_scale"].float().reshape(())}
    if not format.symmetric:
        grid["zero_point"] = parts[f"{place}_zero_point"].float().reshape(()) + 2 ** (
            format.bits - 1
        )
    return Activation(format=format, grid=grid)


def _from_bitmask(parts: Leaves) -> Tensor:
    """The sparse formats of earlier releases: the values that were kept, and a bit for each place."""
    rows, columns = parts["shape"].flatten().tolist()
    kept, values = _unpacked(parts["bitmask"], 1)[:, :columns].bool(), parts["compressed"].flatten()
    raw = values.view(torch.int8) if values.itemsize == 1 else values  # FP8 cannot be scattered
    return raw.new_zeros(rows, columns).masked_scatter_(kept, raw).view(values.dtype)
