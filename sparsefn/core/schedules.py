"""Schedules: functions from the number of applied updates to a value.

They are tensor arithmetic in float64, so a moving value never recompiles a step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

__all__ = ["Schedule", "constant", "cosine", "join", "linear", "warmup"]

Number: TypeAlias = float | Tensor
Schedule: TypeAlias = Callable[[Tensor], Number]


def constant(value: Number) -> Schedule:
    """`value` at every step."""
    return lambda step: as_float64(value)


def linear(start: Number, end: Number, steps: int) -> Schedule:
    """A straight line from `start` to `end` over `steps` updates, then `end`."""
    require_count("steps", steps, least=1)
    return lambda step: _between(start, end, _fraction(step, steps))


def cosine(start: Number, steps: int, end: Number = 0.0) -> Schedule:
    """Half a cosine from `start` to `end` over `steps` updates, then `end`."""
    require_count("steps", steps, least=1)
    return lambda step: _between(start, end, (1 - (math.pi * _fraction(step, steps)).cos()) / 2)


def warmup(schedule: Number | Schedule, steps: int) -> Schedule:
    """A line from zero over `steps` updates to where `schedule` begins, then `schedule`."""
    require_count("steps", steps)

    def warmed(step: Tensor) -> Tensor:
        value = as_float64(at(schedule, (torch.as_tensor(step) - steps).clamp(min=0)))
        return value * _fraction(step, steps) if steps else value

    return warmed


def join(schedules: Sequence[Number | Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts its steps from its own boundary."""
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("join needs rising boundaries, one fewer than there are schedules")

    def joined(step: Tensor) -> Tensor:
        step = torch.as_tensor(step)
        value = as_float64(at(schedules[0], step))
        for schedule, boundary in zip(schedules[1:], boundaries, strict=True):
            later = as_float64(at(schedule, (step - boundary).clamp(min=0)))
            value = torch.where(step >= boundary, later, value)
        return value

    return joined


def at(value: Number | Schedule, step: Tensor) -> Number:
    """A hyperparameter's value once `step` updates are done."""
    return value(step) if callable(value) else value


def as_float64(value: Number) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.float64)
    return torch.full((), value, dtype=torch.float64, device="cpu")


def computed_once(*values: Tensor) -> tuple[Tensor, ...]:
    """`values`, which have one shape, kept in memory.

    The compiler otherwise repeats their arithmetic for every element that they are applied to.
    """
    return torch.stack(values * 2 if len(values) == 1 else values).unbind()[: len(values)]


def require_count(name: str, value: object, least: int = 0) -> None:
    if not hasattr(value, "__index__") or value < least:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def require_within(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Check a plain number. Tensors may be swept under `vmap`, and schedules have no one value."""
    if not (isinstance(value, Tensor) or callable(value) or low <= value <= high):  # type: ignore[operator]
        bound = f"from {low} to {high}" if high < math.inf else f"{low} or more"
        raise ValueError(f"{name} must be {bound}, not {value!r}")


def _fraction(step: Tensor, steps: int) -> Tensor:
    return (as_float64(step) / steps).clamp(0, 1)


def _between(start: Number, end: Number, fraction: Tensor) -> Tensor:
    return start * (1 - fraction) + end * fraction
