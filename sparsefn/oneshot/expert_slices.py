"""Solving many experts, or a large head, a slice at a time: a solver holds many copies of its input."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.trees import map_tensors
from sparsefn.solving.problem import Goal, Solution, Statistics

_MOST_VALUES = 2**20  # in the weights or the Hessians of one slice, on a CPU
_MOST_OF_A_HEAD = 2**23  # weights. Each slice factorises the same Hessian again
_ON_A_GPU = 64  # times as many
_OF_EACH_BLOCK = {"scale", "zero_point", "offset", "sub_scale", "sub_offset"}


def solved_in_slices(
    solve: Callable[[Tensor, Statistics, Goal], Solution],
    weight: Tensor,
    statistics: Statistics,
    goal: Goal,
) -> Solution:
    """`solve(weight, statistics, goal)`, which returns a solution that is shaped like its leaf."""
    stack, outputs, inputs = weight.shape
    room = 1 if weight.is_cpu else _ON_A_GPU
    size = max(room * _MOST_OF_A_HEAD // inputs, 2 * inputs)
    if outputs > 2 * size and statistics.output_hessian is None and _has_independent_rows(goal):
        parts = []
        for start in range(0, outputs, size):
            rows, drift = weight[:, start : start + size], statistics.drift
            own = statistics._replace(
                drift=None if drift is None else drift[:, start : start + size]
            )
            parts.append(solve(rows, own, replace(goal, shape=tuple(rows.shape[1:]))))
        return _joined(parts, 1)
    size = max(1, room * _MOST_VALUES // (inputs * max(inputs, outputs)))
    if size >= stack or not _are_independent(goal):
        return solve(weight, statistics, goal)
    parts = []
    for start in range(0, stack, size):
        experts = slice(start, start + size)
        own = map_tensors(operator.itemgetter(experts), statistics._replace(sizes=None))
        parts.append(solve(weight[experts], own, _goal_of(goal, experts)))
    return _joined(parts, 0)


def _joined(parts: list[Solution], grid_axis: int) -> Solution:
    first = parts[0]
    mask = None if first.mask is None else torch.cat([part.mask for part in parts])  # type: ignore[misc]
    grid = first.grid and {
        key: torch.cat([(part.grid or {})[key] for part in parts], grid_axis)
        if key in _OF_EACH_BLOCK
        else whole
        for key, whole in first.grid.items()
    }
    return Solution(torch.cat([part.weight for part in parts]), mask, grid)


def _has_independent_rows(goal: Goal) -> bool:
    """Whether it is a plain matrix that is only rounded, with a grid for each output."""
    is_plain = goal.layout == Layout() and len(goal.shape) == 2 and goal.pieces == 1
    if not is_plain or goal.pattern or goal.held is not None or goal.fixed or not goal.format:
        return False
    return goal.format.outputs == 1 and set(goal.format.grid_keys) <= _OF_EACH_BLOCK


def _are_independent(goal: Goal) -> bool:
    """Whether each expert has its own share of the zeros, and its own grid but for what is fixed."""
    shared = set(goal.format.grid_keys if goal.format else ()) - _OF_EACH_BLOCK
    keep = goal.pattern and goal.pattern.keep  # a whole N:M pattern leaves nothing to share out
    is_local = goal.pattern is None or bool(
        keep and math.isclose(goal.sparsity, 1 - keep[0] / keep[1])
    )
    is_stack = goal.layout.stack_axis and goal.pieces == goal.shape[0]
    return is_stack and is_local and shared <= set(goal.fixed or ())


def _goal_of(goal: Goal, experts: slice) -> Goal:
    count = len(range(goal.shape[0])[experts])
    fixed = goal.fixed and {
        key: part[experts] if key in _OF_EACH_BLOCK else part for key, part in goal.fixed.items()
    }
    return replace(
        goal,
        shape=(count, *goal.shape[1:]),
        layout=replace(goal.layout, stack=count),
        pieces=count,
        held=None if goal.held is None else goal.held[experts],
        fixed=fixed,
    )
