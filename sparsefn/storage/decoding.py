"""The inverse of `encoding`. Every size in an outline is held against the bytes behind it."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves, Tree
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.entries import from_entry
from sparsefn.formats.format import Format, Grid, require_fit, require_zero
from sparsefn.formats.packing import unpack
from sparsefn.storage.encoding import DEEPEST


def decode(outline: Any, stored: Leaves, recipe: str | None = None) -> Tree:
    """The tree. Each stored tensor serves once, so a small file cannot unfold into a huge one."""
    return _node(outline, 0, stored, recipe, [])


def _node(
    entry: Any, depth: int, stored: Leaves, recipe: str | None, leaves: list[Tensor | Compressed]
) -> Tree:
    """`leaves` are those decoded so far, which a later entry may name again."""
    if depth > DEEPEST:
        raise ValueError(f"it nests deeper than {DEEPEST} levels")
    below = depth + 1, stored, recipe, leaves
    match entry:
        case {"dict": list(pairs)}:
            return {key: _node(child, *below) for key, child in pairs}
        case {"list": list(children)}:
            return [_node(child, *below) for child in children]
        case {"tuple": list(children)}:
            return tuple(_node(child, *below) for child in children)
        case {"value": None | str() | int() | float() as value}:
            return value
        case {"same": int(ordinal)}:
            return leaves[ordinal]
    leaf = _leaf(entry, stored)
    if isinstance(leaf, Compressed):
        trained = bool(entry["compressed"].get("trained"))
        leaf = replace(leaf, recipe=recipe and str(recipe), trained=trained)
    leaves.append(leaf)
    return leaf


def _leaf(entry: Any, stored: Leaves) -> Tensor | Compressed:
    match entry:
        case {"tensor": key}:
            return _own(stored.pop(key))
        case {"complex": key}:
            return torch.view_as_complex(_own(stored.pop(key)))
        case {"bits": key, "shape": shape}:
            return _bits(stored.pop(key), _shape(shape))
        case {"compressed": parts}:
            return _compressed(parts, stored)
    raise ValueError(f"it has the unknown entry {str(entry)[:80]}")


def _compressed(parts: dict[str, Any], stored: Leaves) -> Compressed:
    shape, dtype = _shape(parts["shape"]), vars(torch).get(parts["dtype"])
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or 0 in shape:
        raise ValueError(f"a compressed leaf cannot be a {parts['dtype']} of shape {shape}")
    mask = _bits(stored.pop(parts["mask"]), shape) if "mask" in parts else None
    count = math.prod(shape) if mask is None else int(mask.count_nonzero())
    kept = stored.pop(parts["values"])
    if "input_format" in parts:  # version 1 had only this activation
        entry = {"format": parts["input_format"], "grid": parts["input_grid"]}
        parts = {**parts, "activations": {"input": entry}}
    activations = {k: _activation(v, stored) for k, v in parts.get("activations", {}).items()}
    span = _own(stored.pop(parts["output_range"])).view(2, -1) if "output_range" in parts else None
    if "format" not in parts:
        if kept.shape != (count,) or kept.dtype != dtype:
            raise ValueError(f"{parts['values']!r} does not hold {count} values of {dtype}")
        values = _own(kept) if mask is None else kept.new_zeros(shape).masked_scatter_(mask, kept)
        return Compressed(
            values.view(shape), dtype, mask, activations=activations, output_range=span
        )

    format, layout = from_entry(parts["format"]), Layout(**parts["layout"])
    if "zeros" in parts:
        zeros = stored.pop(parts["zeros"])
        codes = format.unpack_codes(kept, count - zeros.numel())  # before the mask is allocated
        mask = _mask_without(zeros, shape)
    else:
        codes = format.unpack_codes(kept, count)
    wide = torch.promote_types(dtype, torch.float32)
    blocks = layout.block_grid(shape, format.block)
    grid = _grid(parts["grid"], stored, format, blocks, wide)
    if math.prod(layout.axes(shape)) != math.prod(shape):
        raise ValueError(f"{layout} does not fit the shape {shape}")
    require_fit(format, parts["values"], shape, layout)
    grid = {key: grid[key].view(size) for key, size in format.grid_shapes(shape, layout).items()}
    if mask is not None:
        require_zero(format, repr(parts["values"]))
        zero = format.to_codes(format.encode(torch.zeros(blocks if grid else ()), grid))
        filled = layout.untile(zero.expand(layout.tiled_shape(shape, format.block)), shape)
        codes = filled.clone(memory_format=torch.contiguous_format).masked_scatter_(mask, codes)
    return Compressed(codes.view(shape), dtype, mask, format, layout, grid, activations, span)


def _activation(parts: dict[str, Any], stored: Leaves) -> Activation:
    mask = _bits(stored.pop(parts["mask"]), _shape(parts["shape"])) if "mask" in parts else None
    threshold = _own(stored.pop(parts["threshold"])).view(()) if "threshold" in parts else None
    if "format" not in parts:
        return Activation(mask, threshold)
    format = from_entry(parts["format"])
    if "dynamic" in parts:
        return Activation(
            mask, threshold, format, dynamic=tuple(map(operator.index, parts["dynamic"]))
        )
    if "scale_shape" not in parts:
        return Activation(
            mask, threshold, format, _grid(parts["grid"], stored, format, (), torch.float32)
        )
    # A scale for each channel, which share any zero point.
    grid = _grid(parts["grid"], stored, format, (-1,), torch.float32)
    shapes = {"scale": _shape(parts["scale_shape"]), "zero_point": ()}
    return Activation(mask, threshold, format, {k: x.view(shapes[k]) for k, x in grid.items()})


def _grid(
    keys: dict[str, str],
    stored: Leaves,
    format: Format,
    blocks: tuple[int, ...],
    dtype: torch.dtype,
) -> Grid:
    packed = {part: stored.pop(keys[part]) for part in format.grid_keys}
    return format.unpack_grid(packed, blocks, dtype)


def _mask_without(zeros: Tensor, shape: tuple[int, ...]) -> Tensor:
    mask = torch.ones(math.prod(shape), dtype=torch.bool)
    fenced = torch.cat([zeros.new_tensor([-1]), zeros, zeros.new_tensor([len(mask)])])
    if zeros.dtype != torch.int64 or not (fenced[1:] > fenced[:-1]).all():
        raise ValueError(f"its list of zeros does not rise within the shape {shape}")
    return mask.index_fill_(0, zeros, False).view(shape)


def _bits(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    return unpack(packed, 1, math.prod(shape)).view(torch.bool).view(shape)


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > DEEPEST or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"{str(sizes)[:80]} is no shape")
    return tuple(sizes)


def _own(mapped: Tensor) -> Tensor:
    """A copy, because the file's own bytes may be unaligned, and may change."""
    return mapped.clone()
