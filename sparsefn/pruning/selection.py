"""Exact selection: which scores to drop. Among equal scores the lower index goes first.

These are torch operators, so a compiled step calls them as they are and `vmap` loops over them.
They work through their input in pieces that fit the cache, and never copy it whole. On the CPU the
pieces are numpy arrays, whose comparisons are three times faster; the code is the same for both.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

_PIECE = 2**17
_SAMPLE = 2**16

Array = Any  # numpy's on the CPU, a tensor elsewhere


def keep_highest(
    scores: dict[str, Tensor],
    sparsity: Tensor,
    *,
    absolute: bool,
    sizes: Sequence[int] | None = None,
    limits: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """Masks that drop the lowest `sparsity` of all units, ranked together.

    Args:
        absolute: rank by absolute value.
        sizes: how many weights a unit of each leaf stands for.
        limits: the most units that each leaf may lose.
    """
    masks = torch.ops.sparsefn.keep_highest(
        [score.detach() for score in scores.values()],
        sparsity.detach(),
        list(sizes or [1] * len(scores)),
        list(limits or [score.numel() for score in scores.values()]),
        absolute,
        "\0".join(scores),
    )
    return dict(zip(scores, masks, strict=True))


def keep_n_of_m(name: str, scores: Tensor, n: int, m: int, stride: int, absolute: bool) -> Tensor:
    """A mask of the `n` highest in each run of `m` scores that lie `stride` apart."""
    operator = torch.ops.sparsefn.keep_n_of_m
    masks: list[Tensor] = operator([scores.detach()], n, m, stride, absolute, name)
    return masks[0]


def _keep_highest(
    scores: list[Tensor],
    sparsity: Tensor,
    sizes: list[int],
    limits: list[int],
    absolute: bool,
    names: str,
) -> list[Tensor]:
    leaves, flat = names.split("\0"), [score.reshape(-1) for score in scores]
    for name, values in zip(leaves, flat, strict=True):
        if values.max().isnan():
            refuse_nan(name)

    def drop(among: list[int], weights: list[int], goal: float) -> list[Tensor]:
        rivals = [flat[at] for at in among]
        if max(weights) == 1:
            return _drop_count(rivals, math.ceil(goal - 0.5), absolute)
        return _drop_weight(rivals, weights, goal, absolute)

    def lost(among: list[int], masks: list[Tensor]) -> list[int]:
        return [len(mask) - _count(_array(mask)) for mask in masks]

    masks = within_limits(leaves, [*map(len, flat)], sizes, limits, float(sparsity), drop, lost)
    return [mask.view(score.shape) for mask, score in zip(masks, scores, strict=True)]


def within_limits(
    names: list[str],
    lengths: list[int],
    sizes: list[int],
    limits: list[int],
    share: float,
    drop: Callable[[list[int], list[int], float], list[Tensor]],
    lost: Callable[[list[int], list[Tensor]], list[int]],
) -> list[Tensor]:
    """A leaf that would lose too much is settled at its limit, and the rest share what is left.

    Args:
        drop: `(leaves, the weight of a unit of each, the weight to lose) -> masks`.
        lost: `(leaves, masks) -> units` that each has lost.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"a sparsity must be from 0 to 1, but that of {names[-1]!r} is {share}")
    even = len(set(sizes)) == 1
    sizes = [1] * len(sizes) if even else sizes
    goal = share * sum(length * size for length, size in zip(lengths, sizes, strict=True))
    goal = round(goal) if even else goal
    masks: dict[int, Tensor] = {}
    while sharing := [at for at in range(len(names)) if at not in masks]:
        drawn = dict(zip(sharing, drop(sharing, [sizes[at] for at in sharing], goal), strict=True))
        capped = [at for at in sharing if limits[at] < lengths[at]]
        counts = lost(capped, [drawn[at] for at in capped]) if capped else []
        over = [at for at, count in zip(capped, counts, strict=True) if count > limits[at]]
        if not over:
            masks.update(drawn)
        del drawn
        for at in over:
            masks[at] = drop([at], [1], limits[at])[0]
            goal -= limits[at] * sizes[at]
        if len(masks) == len(names) and over and goal > (0 if even else max(sizes) / 2):
            raise ValueError(
                f"a sparsity of {share} is out of reach. Raise global_threshold(cap=...)."
            )
    return [masks[at] for at in range(len(names))]


def _drop_weight(flat: list[Tensor], sizes: list[int], goal: float, absolute: bool) -> list[Tensor]:
    """Drop the lowest units until they weigh nearest `goal`. Such units are few, so sort them."""
    scores = torch.as_tensor(_joined(_pieces(flat, absolute)))
    order = scores.argsort(stable=True)
    lengths = [len(values) for values in flat]
    weight = torch.tensor(sizes).repeat_interleave(torch.tensor(lengths)).to(order.device)[order]
    mask = torch.empty_like(order, dtype=torch.bool)
    mask[order] = 2 * weight.cumsum(0) - weight >= math.ceil(2 * goal)
    return [part.clone() for part in mask.split(lengths)]


def _drop_count(flat: list[Tensor], count: int, absolute: bool) -> list[Tensor]:
    units = sum(map(len, flat))
    if not 0 < count < units:
        return [torch.full_like(values, count <= 0, dtype=torch.bool) for values in flat]
    threshold, ties = _threshold(flat, count, absolute)
    masks = [torch.empty_like(values, dtype=torch.bool) for values in flat]
    targets = (piece for mask in masks for piece in _cut(mask, _PIECE))
    for piece, mask in zip(_pieces(flat, absolute), targets, strict=True):
        if ties is not None and ties <= 0:
            mask[:] = piece >= threshold
            continue
        mask[:] = piece > threshold
        if ties is not None:
            equal = piece == threshold
            here = _count(equal)
            if here > ties:
                mask[_library(equal).where(equal)[0][ties:]] = True
            ties -= here
    return masks


def _threshold(flat: list[Tensor], count: int, absolute: bool) -> tuple[float, int | None]:
    """The `count`-th lowest score, and how many scores equal to it go (None if all do).

    A random sample brackets it, and one pass collects the few scores inside the bracket. The sample
    decides only the speed: a bracket that misses is widened until it holds.
    """
    units = sum(map(len, flat))
    if units <= 4 * _SAMPLE:
        return _ranked(_joined(_pieces(flat, absolute)), count)
    sample = _joined(_pieces(_sample(flat, min(_SAMPLE, units // 64)), absolute))
    middle, margin = count / units * len(sample), 2 * math.sqrt(len(sample))
    while True:
        first, last = int(middle - margin), int(middle + margin) + 1
        low = _kth(sample, first) if first >= 1 else -math.inf
        high = _kth(sample, last) if last <= len(sample) else math.inf
        # Ties pile up on the bracket's ends, where they are counted and never collected.
        below_low = up_to_low = up_to_high = 0
        inside = []
        for piece in _pieces(flat, absolute):
            above = piece > low
            below_low += _count(piece < low)
            up_to_low += len(piece) - _count(above)
            up_to_high += _count(piece <= high)
            above &= piece < high
            inside.append(piece[_library(above).where(above)])
        candidates = _joined(inside)
        if below_low < count <= up_to_low:
            return low, count - below_low
        if up_to_low < count <= up_to_low + len(candidates):
            return _ranked(candidates, count - up_to_low)
        if up_to_low < count <= up_to_high:
            return high, count - up_to_low - len(candidates)
        margin *= 8


def _ranked(values: Array, count: int) -> tuple[float, int | None]:
    threshold = _kth(values, count)
    if _count(values <= threshold) == count:
        return threshold, None
    return threshold, count - _count(values < threshold)


def _kth(values: Array, k: int) -> float:
    return float(np.partition(torch.as_tensor(values).cpu().numpy(), k - 1)[k - 1])


def _sample(flat: list[Tensor], size: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    share = size / sum(map(len, flat))
    return [
        values[torch.randint(len(values), (round(share * len(values)),), generator=generator)]
        for values in flat
    ]


def _keep_n_of_m(
    scores: list[Tensor], n: int, m: int, stride: int, absolute: bool, name: str
) -> list[Tensor]:
    flat = scores[0].reshape(-1)
    if flat.max().isnan():
        refuse_nan(name)
    mask = torch.empty_like(flat, dtype=torch.bool)
    length = min(max(1, _PIECE // (m * stride)) * m * stride, len(flat))
    run = torch.arange(m, dtype=torch.int8 if m < 128 else torch.int32, device=flat.device)
    place = _array(run.repeat_interleave(stride).repeat(length // (m * stride)))
    has_partner = [place < m - gap for gap in range(m)]
    for piece, target in zip(_pieces([flat], absolute, length), _cut(mask, length), strict=True):
        # Each score starts ranked by its place in the run, and each inverted pair trades a rank.
        # Comparing the piece with itself, shifted, keeps every pass contiguous.
        rank = place[: len(piece)] + 0
        for gap in range(1, m):
            shift = gap * stride
            inverted = piece[:-shift] > piece[shift:]
            inverted &= has_partner[gap][: len(inverted)]
            trade = inverted.view(_library(inverted).int8)
            rank[:-shift] += trade
            rank[shift:] -= trade
        target[:] = rank >= m - n
    return [mask.view(scores[0].shape)]


def _pieces(flat: list[Tensor], absolute: bool, length: int = _PIECE) -> Iterator[Array]:
    """All scores in order, a piece at a time, in one dtype that holds each exactly."""
    dtype = functools.reduce(torch.promote_types, (v.dtype for v in flat), torch.float32)
    for values in flat:
        for piece in values.split(length):
            array = _array(piece.to(dtype))
            yield abs(array) if absolute else array


def _cut(mask: Tensor, length: int) -> Iterator[Array]:
    return map(_array, mask.split(length))


def _array(values: Tensor) -> Array:
    return values.numpy() if values.is_cpu else values


def _library(values: Array) -> Any:
    return torch if isinstance(values, Tensor) else np


def _count(flags: Array) -> int:
    return int(_library(flags).count_nonzero(flags))


def _joined(pieces: Iterable[Array]) -> Array:
    parts = list(pieces)
    return _library(parts[0]).concatenate(parts)


def refuse_nan(name: str) -> NoReturn:
    raise ValueError(
        f"{name!r} has NaN among its weights or scores, so it cannot be ranked. Training has "
        "diverged or the checkpoint is damaged: lower the learning rate, or go back to an earlier one."
    )


def _register(name: str, schema: str, implementation: Callable[..., list[Tensor]]) -> None:
    """Make an operator of a function from a list of scores to a list of masks."""

    def shapes_only(scores: list[Tensor], *_: Any) -> list[Tensor]:
        return [score.new_empty(score.shape, dtype=torch.bool) for score in scores]

    def member_by_member(info: Any, dims: Any, *args: Any) -> tuple[list[Tensor], list[int]]:
        def member(arg: Any, dim: Any, index: int) -> Any:
            if isinstance(dim, (list, tuple)):
                return [member(part, axis, index) for part, axis in zip(arg, dim, strict=True)]
            return arg if dim is None else arg.select(dim, index)

        operator = getattr(torch.ops.sparsefn, name)
        results = [operator(*member(args, dims, index)) for index in range(info.batch_size)]
        return [torch.stack(masks) for masks in zip(*results, strict=True)], [0] * len(args[0])

    torch.library.define(f"sparsefn::{name}", f"(Tensor[] scores, {schema}) -> Tensor[]")
    torch.library.impl(f"sparsefn::{name}", "default", implementation)
    torch.library.register_fake(f"sparsefn::{name}", shapes_only)
    torch.library.register_vmap(f"sparsefn::{name}", member_by_member)


_register(
    "keep_highest",
    "Tensor sparsity, int[] sizes, int[] limits, bool absolute, str names",
    _keep_highest,
)
_register("keep_n_of_m", "int n, int m, int stride, bool absolute, str name", _keep_n_of_m)
