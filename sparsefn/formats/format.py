"""Number formats. Training, calibration and files all go through one `encode` and `decode`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Block
from sparsefn.base.trees import Leaves
from sparsefn.formats.levels import LEVELS, Levels, codes_of, floor_power_of_two

Grid = Leaves
"""What places levels on the number line: `scale`, `zero_point` and `tensor_scale`, as needed."""
Shared: TypeAlias = "tuple[int | None, int | None] | Literal['tensor'] | None"

_SCALES = ("float", "power_of_two", "e8m0", "e4m3", "none")


@dataclass(frozen=True)
class Format:
    """A set of levels that holds zero, and how they are scaled. The functions below make one.

    Attributes:
        group, outputs: how many inputs and outputs share a scale. None is all of them.
        levels: "integer", or a key of `sparsefn.formats.levels.LEVELS`.
        scale: the numbers that a scale may be. An "e4m3" scale multiplies one for the whole tensor.
    """

    bits: int
    symmetric: bool = True
    group: int | None = None
    outputs: int | None = 1
    levels: str = "integer"
    scale: str = "float"

    def __post_init__(self) -> None:
        if self.levels == "integer":
            if type(self.bits) is not int or not 2 <= self.bits <= 8:
                raise ValueError(f"bits must be a whole number from 2 to 8, not {self.bits!r}")
        elif self.levels not in LEVELS or (self.bits, self.symmetric) != (self._levels.bits, True):
            raise ValueError(f"there are no {self.levels!r} levels of {self.bits} bits")
        if self.scale not in _SCALES:
            raise ValueError(f"scale must be one of {', '.join(_SCALES)}, not {self.scale!r}")
        for size in (self.group, self.outputs):
            if size is not None and (type(size) is not int or size < 1):
                raise ValueError(f"a group or block has positive whole sizes or None, not {size!r}")

    def __repr__(self) -> str:
        return f"Format({self.name})"

    @property
    def name(self) -> str:
        whole = f"{'int' if self.symmetric else 'uint'}{self.bits}"
        parts = [whole if self.levels == "integer" else self.levels]
        if self.outputs != 1:
            parts.append(f"block{self.outputs or 'all'}x{self.group or 'all'}")
        elif self.group:
            parts.append(f"group{self.group}")
        return "_".join(parts if self.scale in ("float", "none") else [*parts, self.scale])

    @property
    def block(self) -> Block:
        """The weights that share a scale."""
        return self.outputs, self.group, None

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest level."""
        if not self.symmetric:
            return 0, 2**self.bits - 1
        top = self._levels.top
        return -top - (self.levels == "integer"), top

    @property
    def code_dtype(self) -> torch.dtype:
        return self._levels.dtype if self.symmetric else torch.uint8

    @property
    def grid_keys(self) -> tuple[str, ...]:
        if self.scale == "none":
            return ()
        extra = ("tensor_scale",) if self.scale == "e4m3" else ()
        return ("scale", *extra) if self.symmetric else ("scale", "zero_point")

    @property
    def _levels(self) -> Levels:
        if self.levels != "integer":
            return LEVELS[self.levels]
        return Levels(self.bits, 2 ** (self.bits - 1) - 1, Tensor.round_, None, torch.int8)

    def cover(self, low: Tensor, high: Tensor) -> Grid:
        """The grid for values between `low` and `high`, and zero."""
        if self.scale == "none":
            return {}
        low, high, top = upcast(low), upcast(high), self.limits[1]
        if not self.symmetric:
            low, high = low.clamp(max=0), high.clamp(min=0)
            # Halved first, so that the widest finite range does not overflow.
            scale = self._allowed(_positive((high / 2 - low / 2) / (top / 2)))
            return {"scale": scale, "zero_point": (low / scale).abs().round().clamp(max=top)}
        size = high.maximum(-low)
        if self.scale == "e8m0":  # the MX specification lines up exponents, and may clip a little
            return {"scale": self._allowed(size / 2.0 ** (int(top).bit_length() - 1))}
        if self.scale == "e4m3":
            whole = _positive(size.amax() / (top * LEVELS["e4m3"].top))
            return {"scale": self._allowed(size / top / whole), "tensor_scale": whole}
        return {"scale": self._allowed(_positive(size / top))}

    def snap(self, grid: Grid) -> Grid:
        """A grid that was averaged or learned, as one that this format can hold."""
        if self.scale not in ("float", "none"):
            scale = grid["scale"]
            nudge = {"power_of_two": 0.5**0.5, "e8m0": 2**0.5, "e4m3": 1}[
                self.scale
            ]  # to the nearest
            grid = {
                **grid,
                "scale": self._allowed(scale.detach() * nudge) + (scale - scale.detach()),
            }
        return grid if self.symmetric else {**grid, "zero_point": grid["zero_point"].round()}

    def encode(self, values: Tensor, grid: Grid) -> Tensor:
        """The nearest levels. An integer halfway between two goes to the even multiple."""
        low, high = self.limits
        scaled = upcast(values) / step_size(grid)
        if self.symmetric:
            return self._levels.nearest(scaled.clamp_min_(low).clamp_max_(high))
        return scaled.round_().add_(grid["zero_point"]).clamp_min_(low).clamp_max_(high)

    def decode(self, levels: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        centred = levels if self.symmetric else levels - grid["zero_point"]
        return downcast(centred * step_size(grid), dtype)

    def round(self, values: Tensor, grid: Grid) -> Tensor:
        """`values` moved onto the grid."""
        return self.decode(self.encode(values, grid), grid, values.dtype)

    def to_codes(self, levels: Tensor) -> Tensor:
        """What is stored for each level: an integer itself, or the bits of a float."""
        table = self._levels.table
        return levels.to(self.code_dtype) if table is None else codes_of(levels, table)

    def from_codes(self, codes: Tensor) -> Tensor:
        if self._levels.table is None:
            return codes.float() if codes.is_floating_point() else codes
        table = torch.tensor(self._levels.table, dtype=torch.float32, device=codes.device)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)

    def _allowed(self, scale: Tensor) -> Tensor:
        if self.scale == "power_of_two":
            below = floor_power_of_two(scale).clamp(min=torch.finfo(scale.dtype).tiny)
            return torch.where(below < scale, 2 * below, below)
        if self.scale == "e8m0":
            return floor_power_of_two(scale).clamp(2.0**-126, 2.0**127)
        if self.scale == "e4m3":
            return LEVELS["e4m3"].nearest(scale.clamp(2.0**-6, LEVELS["e4m3"].top))
        return scale


def step_size(grid: Grid) -> Tensor | float:
    """The value of the level 1."""
    return (
        grid["scale"] * grid["tensor_scale"] if "tensor_scale" in grid else grid.get("scale", 1.0)
    )


def integer(
    bits: int,
    *,
    symmetric: bool = True,
    group: int | None = None,
    block: Shared = None,
    power_of_two: bool = False,
) -> Format:
    """Integers of 2 to 8 bits: signed, or if not `symmetric`, unsigned around a zero point.

    Args:
        group: a scale for this many inputs of each output, in place of one for the whole output.
        block: a scale for each `(outputs, inputs)`, where None is a whole axis, or for the "tensor".
        power_of_two: fixed point: each scale is a power of two.
    """
    scale = "power_of_two" if power_of_two else "float"
    return Format(bits, bool(symmetric), *_shared(group, block), "integer", scale)


def ternary(*, group: int | None = None, block: Shared = None) -> Format:
    """The levels -1, 0 and 1, in two bits."""
    return Format(2, True, *_shared(group, block), "ternary")


def fp8(
    kind: Literal["e4m3", "e5m2"] = "e4m3", *, group: int | None = None, block: Shared = None
) -> Format:
    """The Open Compute Project's 8-bit floats. Values past the largest saturate."""
    if kind not in ("e4m3", "e5m2"):
        raise ValueError(f"kind must be 'e4m3' or 'e5m2', not {kind!r}")
    return Format(8, True, *_shared(group, block), kind)


def nf4(*, group: int | None = 64) -> Format:
    """Sixteen quantiles of the normal distribution (Dettmers et al., 2023)."""
    return Format(4, group=group, levels="nf4")


def mxfp4() -> Format:
    """The Open Compute Project's MXFP4: 4-bit floats, with a power of two for each 32."""
    return Format(4, group=32, levels="e2m1", scale="e8m0")


def nvfp4() -> Format:
    """NVIDIA's NVFP4: 4-bit floats, with an 8-bit scale for each 16 and a float for the tensor."""
    return Format(4, group=16, levels="e2m1", scale="e4m3")


def bfloat16() -> Format:
    """Plain bfloat16, with no scale."""
    return Format(16, levels="bfloat16", scale="none")


def float16() -> Format:
    """Plain float16, with no scale. Values past the largest saturate."""
    return Format(16, levels="float16", scale="none")


def _shared(group: int | None, block: Shared) -> tuple[int | None, int | None]:
    if block is None:
        return group, 1
    if group is not None:
        raise ValueError(f"pass group= or block=, not both: group={group} is block=(1, {group})")
    if block == "tensor":
        return None, None
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise ValueError(f"block is (outputs, inputs) or 'tensor', not {block!r}")
    return block[1], block[0]


def _positive(scale: Tensor) -> Tensor:
    """A block of zeros takes the scale 1."""
    return scale.masked_fill_(scale == 0, 1)
