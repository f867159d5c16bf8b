"""Schedules: functions from the number of applied updates to a value.

They are tensor arithmetic in float64, so a moving value never recompiles a step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from sparsefn.base.validation import require_count

__all__ = [
    "Schedule",
    "constant",
    "cosine",
    "cyclic",
    "exponential",
    "join",
    "linear",
    "multi_step",
    "sawtooth",
    "step",
    "until",
    "warm_restarts",
    "warmup",
]

Number: TypeAlias = float | Tensor
Schedule: TypeAlias = Callable[[Tensor], Number]


def constant(value: Number) -> Schedule:
    """`value` at every step."""
    return lambda step: as_float64(value)


def linear(
    start: Number, end: Number, steps: int, ramp: Callable[..., Tensor] | None = None
) -> Schedule:
    """A straight line, or one of `sf.ramps`, from `start` to `end` over `steps` updates, then `end`."""
    require_count("steps", steps, least=1)
    if ramp is not None:
        return lambda step: ramp(_fraction(step, steps), as_float64(start), as_float64(end))
    return lambda step: _between(start, end, _fraction(step, steps))


def cosine(start: Number, steps: int, end: Number = 0.0) -> Schedule:
    """Half a cosine from `start` to `end` over `steps` updates, then `end`."""
    require_count("steps", steps, least=1)
    return lambda step: _between(start, end, _eased(_fraction(step, steps)))


def exponential(start: Number, factor: Number, every: int = 1) -> Schedule:
    """`start * factor ** (step / every)`, falling smoothly."""
    require_count("every", every, least=1)
    return lambda step: start * factor ** (as_float64(step) / every)


def step(start: Number, every: int, factor: Number = 0.1) -> Schedule:
    """`start`, multiplied by `factor` after each `every` updates."""
    require_count("every", every, least=1)
    return lambda step: start * factor ** as_float64(step // every)


def multi_step(start: Number, milestones: Sequence[int], factor: Number = 0.1) -> Schedule:
    """`start`, multiplied by `factor` at each milestone."""
    return lambda step: start * factor ** as_float64(sum(as_float64(step >= m) for m in milestones))


def warm_restarts(start: Number, period: int, *, growth: int = 1, end: Number = 0.0) -> Schedule:
    """Cosines from `start` to `end`, each `growth` times as long as the last (SGDR)."""
    require_count("period", period, least=1)
    require_count("growth", growth, least=1)

    def restarting(step: Tensor) -> Tensor:
        if growth == 1:
            return _between(start, end, _eased(as_float64(step % period) / period))
        # The small excess keeps a step on a restart from rounding into the cycle before.
        scaled = (as_float64(step) + 1e-3) / period * (growth - 1) + 1
        length = period * growth ** (scaled.log() / math.log(growth)).floor()
        return _between(start, end, _eased((step - (length - period) / (growth - 1)) / length))

    return restarting


def cyclic(low: Number, high: Number, up: int, down: int | None = None) -> Schedule:
    """Straight lines from `low` to `high` over `up` updates and back over `down` (Smith, 2017)."""
    back = up if down is None else down
    require_count("up", up, least=1)
    require_count("down", back, least=1)

    def cycling(step: Tensor) -> Tensor:
        place = as_float64(step % (up + back))
        return _between(low, high, (place / up).minimum((up + back - place) / back))

    return cycling


def sawtooth(start: Number, end: Number, period: int, steps: int) -> Schedule:
    """Lines from `start` to `end`, each of `period` updates, for `steps` in all. The last may be short."""
    require_count("period", period, least=1)
    require_count("steps", steps, least=1)

    def sawing(step: Tensor) -> Tensor:
        step = torch.as_tensor(step).clamp(max=steps - 1)
        length = (steps - step // period * period).clamp(max=period)
        return _between(start, end, as_float64(step % period) / (length - 1).clamp(min=1))

    return sawing


def until(schedule: Schedule, steps: int) -> Schedule:
    """`schedule` for `steps` updates, and from then on the last value that it gave."""
    require_count("steps", steps, least=1)
    return lambda step: value_at(schedule, torch.as_tensor(step).clamp(max=steps - 1))


def warmup(schedule: Number | Schedule, steps: int) -> Schedule:
    """A line from zero over `steps` updates to where `schedule` begins, then `schedule`."""
    require_count("steps", steps)

    def warmed(step: Tensor) -> Tensor:
        value = as_float64(value_at(schedule, (torch.as_tensor(step) - steps).clamp(min=0)))
        return value * _fraction(step, steps) if steps else value

    return warmed


def join(schedules: Sequence[Number | Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts its steps from its own boundary."""
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("join needs rising boundaries, one fewer than there are schedules")

    def joined(step: Tensor) -> Tensor:
        step = torch.as_tensor(step)
        value = as_float64(value_at(schedules[0], step))
        for schedule, boundary in zip(schedules[1:], boundaries, strict=True):
            later = as_float64(value_at(schedule, (step - boundary).clamp(min=0)))
            value = torch.where(step >= boundary, later, value)
        return value

    return joined


def value_at(value: Number | Schedule, step: Tensor) -> Number:
    """A hyperparameter's value once `step` updates are done."""
    return value(step) if callable(value) else value


def in_range(step: Tensor, start: int, end: int | None) -> Tensor:
    """Whether the update that follows `step` applied ones falls in the range."""
    return step >= start if end is None else (step >= start) & (step < end)


def as_float64(value: Number) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.float64)
    return torch.full((), value, dtype=torch.float64, device="cpu")


def materialize(*values: Tensor) -> tuple[Tensor, ...]:
    """`values`, which have one shape, kept in memory.

    The compiler otherwise repeats their arithmetic for every element that they are applied to.
    """
    return torch.stack(values * 2 if len(values) == 1 else values).unbind()[: len(values)]


def _fraction(step: Tensor, steps: int) -> Tensor:
    return (as_float64(step) / steps).clamp(0, 1)


def _eased(fraction: Tensor) -> Tensor:
    return (1 - (math.pi * fraction).cos()) / 2


def _between(start: Number, end: Number, fraction: Tensor) -> Tensor:
    return start * (1 - fraction) + end * fraction
