"""Formats whose levels are listed in a table: NF4, and the user's own."""

from __future__ import annotations

import itertools
import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.formats.float_bits import codes_of, look_up
from sparsefn.formats.format import Format, Shared, block_fields

_GROUP = 64


def codebook(
    levels: Sequence[float],
    group: int | None = _GROUP,
    *,
    symmetric: bool = True,
    block: Shared = None,
) -> Format:
    """A format with any levels that you list. A value is `scale * level`.

    Each block takes the least scale at which nothing is clipped, so only the ratios of the levels
    matter. With only two levels, weights take a least-squares search instead. Zero need not be a
    level: exact zeros, such as pruned weights, stay zero anyway.

    Args:
        levels: 2 to 65536 different numbers in any order, as a list or a tensor. They must lie on
            both sides of zero, unless `symmetric` is False.
        group: a scale for this many inputs of each output. None is one for the whole output.
        symmetric: if False, a value is `scale * level + offset`, and the lowest and the highest
            level land on each block's extremes.
        block: in place of `group`, a scale for each `(outputs, inputs)`, where None is a whole
            axis, or one for the whole "tensor".

    Returns:
        A format of `ceil(log2(len(levels)))` bits.

    >>> tx = sf.quantize("*", sf.formats.codebook([-1, -0.25, 0.25, 1]))
    >>> w = torch.tensor([[4.0, 1.2, -0.5, -3.0]])
    >>> tx.view(w, tx.init(w))
    tensor([[ 4.,  1., -1., -4.]])
    """
    group = None if block is not None and group == _GROUP else group
    return Codebook(levels, symmetric=bool(symmetric), **block_fields(group, block))


def nf4(*, group: int | None = _GROUP) -> Format:
    """NormalFloat: 16 quantiles of the normal distribution (Dettmers et al., 2023, arXiv:2305.14314).

    Args:
        group: a scale for this many inputs of each output. None is one for the whole output.

    Returns:
        The format.

    >>> sf.formats.nf4()
    Format(nf4_group64)
    """
    return NormalFloat(_NF4, levels="nf4", group=group)


@dataclass(frozen=True)
class _TableFirst:
    """A dataclass takes the fields of its last base first, so this puts `table` before `group`."""

    table: Sequence[float]


@dataclass(frozen=True, repr=False)
class Codebook(Format, _TableFirst):
    """A format given by a table of levels. Extend it to write a format of your own.

    A subclass may override `span` (the range that a block's levels cover), `round_scale` (the
    numbers that a scale may be) and `nearest` (how a value picks its level). A file stores the
    table, so it opens without the subclass. As in `codebook`, the levels and the group come first
    and may be given by position.

    Attributes:
        table: the levels. They are kept in rising order as float32, and a code is an index.
        group: how many inputs share a scale. None is all of them.
        symmetric: if False, the levels are shifted by an offset as well as scaled.
        outputs: how many outputs share a scale. None is all of them.
        levels: the name of the table. By default it comes from the class's name and a checksum.
        scale: the name of the numbers that a scale may be, as in `Format`.

    >>> class ThreeSigma(sf.formats.Codebook):
    ...     def span(self, values, axes):
    ...         size = 3 * values.square().mean(axes, keepdim=True).sqrt()
    ...         return -size, size
    >>> ThreeSigma([-1, -0.3, 0.3, 1], group=32).bits
    2
    """

    group: int | None = _GROUP
    bits: int = field(init=False)
    levels: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        table = _checked_table(self.table)
        if self.symmetric and not table[0] < 0 < table[-1]:
            raise ValueError(
                f"the levels run from {table[0]:g} to {table[-1]:g}, so values of the other sign "
                "would be lost. List levels of both signs, or pass symmetric=False, which shifts "
                "the levels onto each block's range."
            )
        # The checksum keeps a state's scales from serving another table.
        checksum = zlib.crc32(struct.pack(f"<{len(table)}f", *table))
        stem = f"{type(self).__name__.lower()}{len(table)}_{checksum:08x}"
        object.__setattr__(self, "table", table)
        object.__setattr__(self, "bits", (len(table) - 1).bit_length())
        object.__setattr__(self, "levels", self.levels or stem + "_offset" * (not self.symmetric))

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        """Returns the call of `sf.formats.codebook` that makes it, or raises for a subclass."""
        if type(self) is not Codebook:
            raise ValueError(
                f"{self.name} is a class of your own, which cannot be written into a recipe for you. "
                "Use sf.formats.codebook(levels) here."
            )
        block = [self.outputs, self.group]
        return "codebook", {"levels": list(self.table), "symmetric": self.symmetric, "block": block}

    @property
    def limits(self) -> tuple[float, float]:
        """The first and the last entry of the table."""
        return self.table[0], self.table[-1]

    def nearest(self, scaled: Tensor) -> Tensor:
        """Returns the nearest level to each of `scaled`. Ties go to the lower level.

        Args:
            scaled: values that have been divided by their scale.
        """
        return look_up(self.table, self._index(scaled), scaled.dtype) + scaled * 0  # NaN stays NaN

    def _index(self, scaled: Tensor) -> Tensor:
        table = to_device(torch.tensor(self.table, dtype=scaled.dtype), scaled.device)
        midpoints = table[:-1] / 2 + table[1:] / 2
        midpoints = midpoints.where(midpoints < table[1:], table[:-1])  # adjacent floats have none
        return torch.bucketize(scaled.contiguous(), midpoints, out_int32=True)

    @property
    def has_zero(self) -> bool:
        """Whether zero is in the table, and no offset moves it."""
        return self.symmetric and 0.0 in self.table

    @property
    def grid_keys(self) -> tuple[str, ...]:
        """A scale, and an offset unless it is symmetric."""
        return ("scale",) if self.symmetric else ("scale", "offset")

    @property
    def needs_search(self) -> bool:
        """True for two levels, which at a block's extremes are further from most weights than zero."""
        return len(self.table) == 2 and not self.overrides("span")

    def _least_scale(self, low: Tensor, high: Tensor) -> Tensor:
        bottom, top = self.limits
        return (high / top).maximum(low / bottom)

    def to_codes(self, levels: Tensor) -> Tensor:
        """Returns the index of each level in the table.

        Args:
            levels: from `encode`.
        """
        codes = self._index(levels)
        own_rounding = self.overrides("nearest", "encode", of=Codebook)
        if own_rounding and not torch.equal(self.from_codes(codes), levels.float()):
            raise ValueError(
                f"{type(self).__name__} rounds to numbers that are not in its table, so they have "
                "no code. Make `nearest` return entries of `self.table`."
            )
        return codes.to(self.code_dtype)

    def from_codes(self, codes: Tensor) -> Tensor:
        """Returns the entry of the table at each code.

        Args:
            codes: from `to_codes`.
        """
        return look_up(self.table, codes)

    def unpack_codes(self, packed: Tensor, count: int) -> Tensor:
        """Returns the codes in `packed`, or raises a `ValueError` if one is past the table.

        Args:
            packed: from `pack_codes`.
            count: the number of codes that the file claims.
        """
        codes = super().unpack_codes(packed, count)
        if count and int(codes.max()) >= len(self.table):
            raise ValueError(f"a code is past the {len(self.table)} levels of {self.name}")
        return codes


def _checked_table(levels: Any) -> tuple[float, ...]:
    rule = "a codebook's levels are a flat list of 2 to 65536 different finite numbers"
    try:
        table = torch.as_tensor(levels, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{rule}, not {str(levels)[:80]}") from error
    fits = table.ndim == 1 and 2 <= len(table) <= 2**16 and table.isfinite().all()
    if not fits or len(table.unique()) < len(table):
        raise ValueError(f"{rule}, not {str(levels)[:80]}")
    return tuple((table.sort().values + 0.0).tolist())


# Quantiles of the normal distribution, as published with QLoRA (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_EDGES = (*((low + high) / 2 for low, high in itertools.pairwise(_NF4)), math.inf)
_CELLS = 16
_PASSED = tuple(sum(edge < cell / _CELLS - 1 for edge in _EDGES) for cell in range(2 * _CELLS + 1))


class NormalFloat(Codebook):
    """NF4, with faster lookups than a search of its table."""

    def recipe_call(self) -> tuple[str, dict[str, Any]]:
        return "nf4", {"group": self.group}

    def nearest(self, scaled: Tensor) -> Tensor:
        # Each cell of a fine grid holds at most one boundary: two lookups, where a search takes four.
        cell = ((scaled + 1) * _CELLS).nan_to_num_().int()
        passed = look_up(_PASSED, cell, torch.int32)
        above = scaled > look_up(_EDGES, passed, scaled.dtype)
        return look_up(_NF4, passed + above, scaled.dtype) + scaled.mul_(0)  # NaN stays NaN

    def to_codes(self, levels: Tensor) -> Tensor:
        return codes_of(levels, _NF4)
