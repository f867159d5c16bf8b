"""A compressed leaf as the blocks of bytes that a GGUF file holds, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format, Grid
from sparsefn.formats.gguf import GGUF, TYPES


class _Plane(NamedTuple):
    """`width` bits of each number of a `field`, from the bit `low` up.

    The first `run` numbers take the lowest bits of `run` bytes, the next ones the bits above those,
    and so on until those bytes are full.
    """

    field: str
    low: int = 0
    width: int = 8
    run: int = 1


_D, _M = _Plane("scale"), _Plane("offset")
_NIBBLES, _FIFTH_BITS = _Plane("codes", 0, 4, 16), _Plane("codes", 4, 1)
_SIX_BIT_PAIRS = _Plane("pairs")
_PLANES = {
    "Q4_0": (_D, _NIBBLES),
    "Q4_1": (_D, _M, _NIBBLES),
    "Q5_0": (_D, _FIFTH_BITS, _NIBBLES),
    "Q5_1": (_D, _M, _FIFTH_BITS, _NIBBLES),
    "Q8_0": (_D, _Plane("codes")),
    "Q2_K": (_Plane("pairs", 0, 4, 16), _Plane("codes", 0, 2, 32), _D, _M),
    "Q3_K": (
        *(_Plane("codes", 2, 1, 32), _Plane("codes", 0, 2, 32)),
        *(_Plane("sub_scale", 0, 4, 8), _Plane("sub_scale", 4, 2, 4), _D),
    ),
    "Q4_K": (_D, _M, _SIX_BIT_PAIRS, _Plane("codes", 0, 4, 32)),
    "Q5_K": (_D, _M, _SIX_BIT_PAIRS, _Plane("codes", 4, 1, 32), _Plane("codes", 0, 4, 32)),
    "Q6_K": (_Plane("codes", 0, 4, 64), _Plane("codes", 4, 2, 32), _Plane("sub_scale"), _D),
    "IQ4_NL": (_D, _NIBBLES),
    "IQ4_XS": (_D, _Plane("sub_scale", 4, 2), _Plane("sub_scale", 0, 4), _NIBBLES),
}


def to_blocks(leaf: Compressed) -> Tensor:
    """The bytes of a leaf in a GGUF format, as `[outputs, bytes]` or `[experts, outputs, bytes]`.

    Each row holds the blocks of one output, even if the leaf is stored transposed.
    """
    format = leaf.format
    if not isinstance(format, GGUF):
        raise ValueError(f"{leaf} is not in one of the formats of sf.formats.gguf")
    parts = {"codes": leaf.layout.tile(leaf.values, format.block), **leaf.grid}
    count = leaf.values.numel() // format.group
    fields = {}
    for key, part in parts.items():
        upright = part.permute(0, 3, 4, 1, 2, 5, 6) if leaf.layout.transposed else part
        fields[key] = _to_bytes(format, key, upright.detach().cpu().reshape(count, -1))
    if "sub_offset" in fields:
        pairs = torch.cat([fields["sub_scale"], fields["sub_offset"]], 1)
        fields["pairs"] = _folded(pairs) if _SIX_BIT_PAIRS in _PLANES[format.name] else pairs
    blocks = torch.cat([_joined(fields[plane.field], plane) for plane in _PLANES[format.name]], 1)
    row = leaf.layout.features(leaf.shape)[1] // format.group * format.block_bytes
    return blocks.view(*leaf.shape[: leaf.layout.stack_axis], -1, row)


def from_blocks(
    blocks: Tensor, name: str, layout: Layout | None = None, dtype: torch.dtype = torch.float32
) -> Compressed:
    """The inverse of `to_blocks`, for the GGUF type `name`.

    Args:
        layout: that of the leaf. By default it is a matrix, or with three axes a stack of them.
        dtype: what the leaf decodes to.
    """
    format = TYPES[name]
    is_bytes = blocks.dtype == torch.uint8 and blocks.ndim in (2, 3) and blocks.numel()
    if not is_bytes or blocks.shape[-1] % format.block_bytes:
        raise ValueError(f"{blocks.dtype} of shape {tuple(blocks.shape)} is no matrix of {name}")
    *stack, outputs, row = blocks.shape
    layout = layout or (Layout(stack=stack[0], stack_axis=True) if stack else Layout())
    inputs = row // format.block_bytes * format.group
    shape = (*stack, inputs, outputs) if layout.transposed else (*stack, outputs, inputs)
    shapes = {"codes": layout.tiled_shape(shape, format.block), **format.grid_shapes(shape, layout)}

    rest = blocks.reshape(-1, format.block_bytes)
    fields: Grid = {}
    pairs = 12 if _SIX_BIT_PAIRS in _PLANES[name] else 2 * format.sub_blocks
    counts = {"codes": format.group, "sub_scale": format.sub_blocks, "pairs": pairs}
    for plane in _PLANES[name]:
        size = counts.get(plane.field, 2) * plane.width // 8
        fields[plane.field] = _split(rest[:, :size], plane) | fields.get(plane.field, 0)
        rest = rest[:, size:]
    if (both := fields.pop("pairs", None)) is not None:
        both = _unfolded(both) if _SIX_BIT_PAIRS in _PLANES[name] else both
        fields["sub_scale"], fields["sub_offset"] = both.chunk(2, 1)

    parts = {}
    for key, tiled in shapes.items():
        part = _from_bytes(format, key, fields[key])
        if layout.transposed:
            part = part.reshape(tiled[0], outputs, -1).mT
        wide = torch.promote_types(dtype, torch.float32)
        parts[key] = (
            part.to(format.code_dtype if key == "codes" else wide).reshape(tiled).contiguous()
        )
    return Compressed(parts.pop("codes").view(shape), dtype, None, format, layout, parts)


def gguf_type(format: Format | None) -> GGUF | None:
    """The GGUF type that is `format`, or the smallest that holds its codes, or None.

    Integers fit one if their groups are multiples of 32. Their scales must then become float16.
    """
    if format is None or isinstance(format, GGUF):
        return format
    if not (format.integer_bits and format.has_zero) or (format.group or 0) % 32:
        return None
    names = ("Q4_0", "Q5_0", "Q8_0") if format.symmetric else ("Q4_1", "Q5_1", "Q8_0")
    # In Q8_0, unsigned codes lose their zero point, which takes one more bit.
    widths = (4, 5, 8 if format.symmetric else 7)
    return next((TYPES[n] for n, w in zip(names, widths, strict=True) if format.bits <= w), None)


def as_gguf(leaf: Compressed) -> Compressed | None:
    """The leaf with its own codes in the format that `gguf_type` gives, or None if none holds it.

    Scales and offsets are rounded to float16, so it is lossless just if `dense()` stays the same.
    Beside a rounded offset, zeros are only nearly zero, and the mask is dropped.
    """
    format, layout = gguf_type(leaf.format), leaf.layout
    if format is None or leaf.format is None or format.describe_misfit(leaf.shape, layout):
        return None
    if format == leaf.format:
        return leaf
    tiled = layout.tiled_shape(leaf.shape, leaf.format.block)

    def regrouped(part: Tensor) -> Tensor:
        each = layout.untile(part.expand(tiled), leaf.shape)
        return layout.tile(each, format.block)[:, :, :1, :, :1].contiguous()

    codes, grid = layout.tile(leaf.values, format.block), {"scale": regrouped(leaf.grid["scale"])}
    if "zero_point" in leaf.grid and format.symmetric:
        codes = codes - regrouped(leaf.grid["zero_point"])
    elif "zero_point" in leaf.grid:
        grid["offset"] = -regrouped(leaf.grid["zero_point"]) * format.snap(grid)["scale"]
    codes = layout.untile(codes.to(format.code_dtype), leaf.shape)
    mask = leaf.mask if format.has_zero else None
    return replace(leaf, values=codes, mask=mask, format=format, grid=format.snap(grid))


def _bias(format: GGUF, key: str) -> int:
    """What a file adds to signed integers. Whole bytes are two's complement."""
    bits = format.bits if key == "codes" else getattr(format, "sub_bits", 8)
    is_signed = format.has_zero if key == "codes" else format.symmetric
    return 2 ** (bits - 1) if is_signed and bits < 8 else 0


def _is_subtracted(format: GGUF, key: str) -> bool:
    return key == "offset" and format.sub_blocks > 1


def _to_bytes(format: GGUF, key: str, part: Tensor) -> Tensor:
    if key in ("scale", "offset"):
        halves = (-part if _is_subtracted(format, key) else part).half().flatten()
        return halves.view(torch.uint8).view(-1, 2)
    return (part.to(torch.int8) + _bias(format, key)).view(torch.uint8)


def _from_bytes(format: GGUF, key: str, field: Tensor) -> Tensor:
    if key in ("scale", "offset"):
        part = field.flatten().view(torch.float16)
        return -part if _is_subtracted(format, key) else part
    return field.view(torch.int8) - _bias(format, key)


def _joined(numbers: Tensor, plane: _Plane) -> Tensor:
    digits = (numbers >> plane.low) & ((1 << plane.width) - 1)
    places = digits.reshape(len(numbers), -1, 8 // plane.width, plane.run)
    return (places << _shifts(plane, numbers)).sum(2, dtype=torch.uint8).flatten(1)


def _split(joined: Tensor, plane: _Plane) -> Tensor:
    places = joined.reshape(len(joined), -1, 1, plane.run) >> _shifts(plane, joined)
    return (places & ((1 << plane.width) - 1)).flatten(1) << plane.low


def _shifts(plane: _Plane, like: Tensor) -> Tensor:
    return torch.arange(0, 8, plane.width, dtype=torch.uint8, device=like.device)[:, None]


def _folded(pairs: Tensor) -> Tensor:
    """Eight scales and eight offsets of six bits in 12 bytes. The last four of each fill the gaps."""
    first, last = pairs.view(-1, 2, 2, 4).unbind(2)
    nibbles = (last[:, 0] & 15) | (last[:, 1] << 4)
    return torch.cat([(first | (last >> 4 << 6)).flatten(1), nibbles], 1)


def _unfolded(folded: Tensor) -> Tensor:
    first, nibbles = folded[:, :8].reshape(-1, 2, 4), folded[:, 8:]
    last = torch.stack([nibbles & 15, nibbles >> 4], 1) | (first >> 6 << 4)
    return torch.stack([first & 63, last], 2).flatten(1)
