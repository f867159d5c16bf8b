"""Patterns: which weights are removed together."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Block, Layout
from sparsefn.base.validation import require_count, takes_arguments

__all__ = [
    "Pattern",
    "block",
    "broadcast",
    "channels",
    "filters",
    "heads",
    "n_of_m",
    "unstructured",
]

Rank = Literal["mean", "l2", "max", "min"]
Shape = tuple[int, ...]
MaskFunction = Callable[[Tensor, Tensor], Tensor]
"""`(scores, sparsity) -> mask`, on one matrix of `[outputs, inputs]`."""


def _root_mean_square(tiles: Tensor, axes: Shape) -> Tensor:
    # Signed squares, so that a negative score still ranks below zero; scaled, or small ones vanish.
    sizes = tiles.abs()
    unit = sizes.amax().clamp(1e-30, 1e30)
    mean = ((tiles / unit) * (sizes / unit)).mean(axes, True)
    return mean.abs().sqrt().copysign(mean) * unit


# All are per weight, so that units of different sizes can share one ranking.
_RANKS: dict[str, Callable[[Tensor, Shape], Tensor]] = {
    "mean": lambda tiles, axes: tiles.mean(axes, True),
    "l2": _root_mean_square,
    "max": lambda tiles, axes: tiles.amax(axes, True),
    "min": lambda tiles, axes: tiles.amin(axes, True),
}


@dataclass(frozen=True)
class Pattern:
    """Which weights are removed together, as one unit, and limits on which units may go.

    The functions of this module make one. For a pattern of your own, pass `sf.prune` a plain
    function `(scores, sparsity) -> mask` instead.

    Attributes:
        cut: `(shape, layout) -> (tiled, grid)`. Reshaped to `tiled`, a leaf has one unit for each
            entry of `grid`, which broadcasts against it. It may return a string such as "has 5 rows"
            to say why the leaf does not fit. None makes each weight a unit.
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: the number of units that stay is a multiple of this.
        keep: `(n, m)`: the `n` best of each `m` consecutive inputs always stay.
        name: tells one `cut` from another, so that a state knows when its pattern has changed.
        padded: the block that `cut` makes, if the last along an axis may be short.
        by_run: with `keep`, a ramp prunes all the other weights of a run of `m` at once.
        function: the mask function that the pattern was made from, if any.

    >>> halves = sf.patterns.Pattern(lambda shape, layout: ((2, shape[0] * shape[1] // 2), (2, 1)))
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=halves), {"w": torch.tensor([[1.0, 4, 3, 3]])})[0]
    {'w': tensor([[0., 0., 3., 3.]])}
    """

    cut: Callable[[Shape, Layout], tuple[Shape, Shape] | str] | None = None
    rank: Rank = "mean"
    multiple: int = 1
    keep: tuple[int, int] | None = None
    name: str = ""
    padded: Block | None = None
    by_run: bool = False
    function: MaskFunction | None = None

    def __post_init__(self) -> None:
        if self.rank not in _RANKS:
            raise ValueError(f"rank must be one of {', '.join(_RANKS)}, not {self.rank!r}")
        require_count("multiple", self.multiple, least=1)

    def on(self, name: str, shape: Sequence[int], layout: Layout) -> Tiling:
        """Lays this pattern over one leaf, or raises a `ValueError` if it does not fit.

        Args:
            name: the leaf's name, for that error.
            shape: the leaf's shape.
            layout: which of its axes are outputs and inputs.

        Returns:
            The leaf's units, which can pool scores and spread a mask.
        """
        shape = tuple(shape)
        cut = (shape, shape) if self.cut is None else self.cut(shape, layout)
        if self.keep:
            cut = _undivided(shape, layout, (1, self.keep[1], 1)) or cut
        if not isinstance(cut, str) and math.prod(cut[1]) % self.multiple:
            cut = f"has {math.prod(cut[1])} units, which {self.multiple} does not divide"
        if isinstance(cut, str):
            raise ValueError(
                f"{name!r} {cut}, so the pattern does not fit it. "
                f"Leave it out: sf.weights(model, exclude={name!r})."
            )
        return Tiling(self, layout, shape, *cut)


@dataclass(frozen=True)
class Tiling:
    """A pattern on a leaf of a known shape."""

    pattern: Pattern
    layout: Layout
    shape: Shape
    tiled: Shape
    grid: Shape

    @property
    def within(self) -> Shape:
        """The axes of `tiled` that run inside a unit."""
        return tuple(axis for axis, size in enumerate(self.grid) if size != self.tiled[axis])

    def tiles(self, leaf: Tensor) -> Tensor:
        padded = self.pattern.padded
        return self.layout.tile(leaf, padded) if padded else leaf.reshape(self.tiled)

    def pool(self, scores: Tensor, rank: Rank | None = None, absolute: bool = False) -> Tensor:
        """One score for each unit, in the shape `grid`, from the scores or their absolute values."""
        tiles, rank, axes = self.tiles(scores), rank or self.pattern.rank, self.within
        if tiles.numel() > scores.numel():  # what pads a block takes its mean
            real, tiles = self.tiles(torch.ones_like(scores)), tiles.abs() if absolute else tiles
            tiles = tiles + (1 - real) * tiles.sum(axes, True) / real.sum(axes, True)
        if absolute and axes and rank == "l2":  # no signs to keep
            tiles, size = upcast(tiles), tiles.numel() // math.prod(self.grid)
            if math.prod(self.grid[axes[0] :]) > 1:  # torch's norm is slow across rows
                return (tiles.square().sum(axes, True) / size).sqrt()
            norms: Tensor = torch.linalg.vector_norm(tiles, dim=axes, keepdim=True)
            return norms / math.sqrt(size)
        tiles = tiles.abs() if absolute else tiles
        return _RANKS[rank](upcast(tiles), axes) if axes else tiles

    def spread(self, units: Tensor) -> Tensor:
        """Each unit's value at each of its weights."""
        tiles = units.reshape(self.grid).expand(self.tiled)
        if self.pattern.padded:
            tiles = self.layout.untile(tiles, self.shape)
        return tiles.reshape(self.shape).contiguous()


def unstructured() -> Pattern:
    """Prunes single weights, wherever they are. This is the default.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.unstructured()), {"w": w})[0]["w"].tolist()
    [[0.0, 5.0], [0.0, 3.0]]
    """
    return Pattern()


def n_of_m(n: int, m: int, *, by_run: bool = False) -> Pattern:
    """Keeps the `n` best of each run of `m` consecutive inputs (Mishra et al., 2021).

    The sparsity must be `1 - n / m`. In a convolution, runs follow the input channels.

    Args:
        n: the weights that stay in each run.
        m: the length of a run, which must divide the number of inputs.
        by_run: under a ramp, prune one whole run at a time. By default the weights outside the
            pattern go one by one, lowest first.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 2, 4, 3]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.n_of_m(1, 2)), {"w": w})[0]["w"].tolist()
    [[0.0, 2.0, 4.0, 0.0]]
    """
    require_count("n", n, least=1)
    require_count("m", m, least=n + 1)
    return Pattern(keep=(n, m), by_run=by_run)


def block(
    outputs: int, inputs: int, *, rank: Rank = "mean", multiple: int = 1, pad: bool = False
) -> Pattern:
    """Prunes blocks of `outputs` by `inputs` weights, at each position of a convolution's kernel.

    Args:
        outputs: the height of a block.
        inputs: the width of a block.
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: keep a multiple of this many units in each leaf.
        pad: let an axis that the block does not divide end in a shorter block, which counts as a
            whole one. By default such a leaf is an error.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 4, 3, 3]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.block(1, 2)), {"w": w})[0]["w"].tolist()
    [[0.0, 0.0, 3.0, 3.0]]
    """
    require_count("outputs", outputs, least=1)
    require_count("inputs", inputs, least=1)
    return _blocks((outputs, inputs, 1), rank, multiple, pad)


def filters(*, rank: Rank = "l2", multiple: int = 1) -> Pattern:
    """Prunes whole outputs: the rows of a linear layer, the filters of a convolution.

    Args:
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: keep a multiple of this many units in each leaf.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.filters()), {"w": w})[0]["w"].tolist()
    [[1.0, 5.0], [0.0, 0.0]]
    """
    return _blocks((1, None, None), rank, multiple)


def channels(*, rank: Rank = "l2", multiple: int = 1) -> Pattern:
    """Prunes whole inputs: the columns of a linear layer, the input channels of a convolution.

    Args:
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: keep a multiple of this many units in each leaf.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.channels()), {"w": w})[0]["w"].tolist()
    [[0.0, 5.0], [0.0, 3.0]]
    """
    return _blocks((None, 1, None), rank, multiple)


def heads(size: int, *, inputs: bool = False, rank: Rank = "l2", multiple: int = 1) -> Pattern:
    """Prunes attention heads. Pass `together=` to remove the same heads from each projection.

    Args:
        size: the number of features in one head.
        inputs: heads lie along the inputs, as in the output projection, and not along the outputs.
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: keep a multiple of this many units in each leaf.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.heads(2)), {"w": w})[0]["w"].tolist()
    [[0.0], [0.0], [3.0], [4.0]]
    """
    require_count("size", size, least=1)
    return _blocks((None, size, None) if inputs else (size, None, None), rank, multiple)


def broadcast(*shape: int, rank: Rank = "mean", multiple: int = 1) -> Pattern:
    """Prunes by a mask of `shape`, which is broadcast over the leaf as it is stored.

    For example, `broadcast(-1, -1, 1, 1)` removes whole kernels of a convolution.

    Args:
        *shape: for each axis, 1 to share the mask along it, or -1 to let it vary.
        rank: how the scores of a unit's weights become one: "mean", "l2", "max" or "min".
        multiple: keep a multiple of this many units in each leaf.

    Returns:
        A pattern for `sf.prune`.

    >>> w = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    >>> sf.oneshot(sf.prune("w", 0.5, pattern=sf.patterns.broadcast(1, -1)), {"w": w})[0]["w"].tolist()
    [[0.0, 5.0], [0.0, 3.0]]
    """

    def cut(leaf: Shape, layout: Layout) -> tuple[Shape, Shape] | str:
        sizes = (1,) * (len(leaf) - len(shape)) + shape
        if len(sizes) > len(leaf) or any(n not in (1, -1, leaf[i]) for i, n in enumerate(sizes)):
            return f"has shape {leaf}, to which {shape} does not broadcast"
        return leaf, tuple(1 if n == 1 else leaf[i] for i, n in enumerate(sizes))

    return Pattern(cut, rank, multiple, name=f"broadcast {shape}")


def require_pattern(given: Pattern | MaskFunction) -> Pattern:
    """Returns `given` as a `Pattern`, or raises if it is neither one nor a mask function."""
    if isinstance(given, Pattern):
        return given
    # One of this module's own functions is a pattern whose call was forgotten.
    is_ours = inspect.getmodule(given) is inspect.getmodule(Pattern)
    if is_ours or not callable(given) or not takes_arguments(given, 2):
        raise TypeError(
            "expected the result of calling one of sf.patterns, or a function "
            f"(scores, sparsity) -> mask, not {given!r}"
        )
    name = f"function {getattr(given, '__name__', type(given).__name__)}"
    return Pattern(lambda shape, layout: (shape, shape), name=name, function=given)


def _blocks(unit: Block, rank: Rank, multiple: int, pad: bool = False) -> Pattern:
    def cut(shape: Shape, layout: Layout) -> tuple[Shape, Shape] | str:
        misfit = _undivided(shape, layout, (None, None, None) if pad else unit)
        return misfit or (layout.tiled_shape(shape, unit), layout.block_grid(shape, unit))

    return Pattern(cut, rank, multiple, name=f"block {unit}", padded=unit if pad else None)


def _undivided(shape: Shape, layout: Layout, unit: Block) -> str | None:
    if not shape:
        return "is a scalar"
    for axis, length, size in zip(
        ("outputs", "inputs"), layout.features(shape), unit[:2], strict=True
    ):
        if size and length % size:
            return f"has {length} {axis}, which {size} does not divide"
    return None
