"""Schedules: functions from the number of applied updates to a value.

They are tensor arithmetic in float64, so a moving value never recompiles a step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from sparsefn.base.validation import require_count, require_finite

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
    """The same value at every step.

    Args:
        value: the value.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.constant(0.1)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(2)]
    [0.1, 0.1]
    """
    return lambda step: as_float64(value)


def linear(
    start: Number, end: Number, steps: int, ramp: Callable[..., Tensor] | None = None
) -> Schedule:
    """A straight line from `start` to `end`: `start + (end - start) * min(step / steps, 1)`.

    Args:
        start: the value at step 0.
        end: the value at `steps` and after.
        steps: the updates that it takes.
        ramp: one of `sf.ramps`, to follow its curve in place of the straight line.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.linear(1.0, 0.0, steps=4)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(6)]
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    require_count("steps", steps, least=1)
    require_finite(start=start, end=end)
    if ramp is not None:
        return lambda step: ramp(_fraction(step, steps), as_float64(start), as_float64(end))
    return lambda step: _interpolate(start, end, _fraction(step, steps))


def cosine(start: Number, steps: int, end: Number = 0.0) -> Schedule:
    """Cosine decay from `start` to `end` (Loshchilov and Hutter, 2017, arXiv:1608.03983).

    The value is `end + (start - end) * (1 + cos(pi * min(step / steps, 1))) / 2`.

    Args:
        start: the value at step 0.
        steps: the updates that it takes.
        end: the value at `steps` and after.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.cosine(1.0, steps=3)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """
    require_count("steps", steps, least=1)
    require_finite(start=start, end=end)
    return lambda step: _interpolate(start, end, _cosine_ramp(_fraction(step, steps)))


def exponential(start: Number, factor: Number, every: int = 1) -> Schedule:
    """Smooth exponential decay: `start * factor ** (step / every)`.

    Args:
        start: the value at step 0.
        factor: what the value is multiplied by over `every` updates.
        every: the updates over which one `factor` is spread.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.exponential(1.0, 0.25, every=2)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(4)]
    [1.0, 0.5, 0.25, 0.125]
    """
    require_count("every", every, least=1)
    require_finite(start=start, factor=factor)
    return lambda step: start * factor ** (as_float64(step) / every)


def step(start: Number, every: int, factor: Number = 0.1) -> Schedule:
    """Decay in stairs, as `StepLR`: `start * factor ** (step // every)`.

    Args:
        start: the value at step 0.
        every: the updates from one drop to the next.
        factor: what each drop multiplies the value by.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.step(1.0, every=2)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [1.0, 1.0, 0.1, 0.1, 0.01]
    """
    require_count("every", every, least=1)
    require_finite(start=start, factor=factor)
    return lambda step: start * factor ** as_float64(step // every)


def multi_step(start: Number, milestones: Sequence[int], factor: Number = 0.1) -> Schedule:
    """Decay at given steps, as `MultiStepLR`.

    Args:
        start: the value before the first milestone.
        milestones: the numbers of applied updates at which the value drops.
        factor: what each drop multiplies the value by.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.multi_step(1.0, [1, 3])
    >>> [round(schedule(step).item(), 3) for step in torch.arange(4)]
    [1.0, 0.1, 0.1, 0.01]
    """
    require_finite(start=start, factor=factor)
    return lambda step: start * factor ** as_float64(sum(as_float64(step >= m) for m in milestones))


def warm_restarts(start: Number, period: int, *, growth: int = 1, end: Number = 0.0) -> Schedule:
    """Cosine decay with warm restarts (SGDR; Loshchilov and Hutter, 2017, arXiv:1608.03983).

    It equals `CosineAnnealingWarmRestarts`.

    Args:
        start: the value at the start of each cycle.
        period: the updates in the first cycle.
        growth: how many times longer each cycle is than the one before.
        end: the value that each cycle decays towards.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.warm_restarts(1.0, period=3)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [1.0, 0.75, 0.25, 1.0, 0.75]
    """
    require_count("period", period, least=1)
    require_count("growth", growth, least=1)
    require_finite(start=start, end=end)

    def restarting(step: Tensor) -> Tensor:
        if growth == 1:
            return _interpolate(start, end, _cosine_ramp(as_float64(step % period) / period))
        # Without the 1e-3, rounding could put the first step of a cycle in the previous one.
        scaled = (as_float64(step) + 1e-3) / period * (growth - 1) + 1
        length = period * growth ** (scaled.log() / math.log(growth)).floor()
        return _interpolate(
            start, end, _cosine_ramp((step - (length - period) / (growth - 1)) / length)
        )

    return restarting


def cyclic(low: Number, high: Number, up: int, down: int | None = None) -> Schedule:
    """A triangular wave, as `CyclicLR` (Smith, 2017, arXiv:1506.01186).

    Args:
        low: the value at the start of each cycle.
        high: the value at its peak.
        up: the updates from `low` to `high`.
        down: the updates back to `low`. By default, as many as `up`.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.cyclic(0.0, 1.0, up=2)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.5]
    """
    back = up if down is None else down
    require_count("up", up, least=1)
    require_count("down", back, least=1)
    require_finite(low=low, high=high)

    def cycling(step: Tensor) -> Tensor:
        position = as_float64(step % (up + back))
        return _interpolate(low, high, (position / up).minimum((up + back - position) / back))

    return cycling


def sawtooth(start: Number, end: Number, period: int, steps: int) -> Schedule:
    """A straight line from `start` to `end`, repeated every `period` updates.

    Args:
        start: the value at the first update of each period.
        end: the value at the last update of each period.
        period: the updates in each line.
        steps: the updates in all, after which the last value holds. If this cuts the last period
            short, its line is steeper.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.sawtooth(1.0, 0.0, period=3, steps=5)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(6)]
    [1.0, 0.5, 0.0, 1.0, 0.0, 0.0]
    """
    require_count("period", period, least=1)
    require_count("steps", steps, least=1)
    require_finite(start=start, end=end)

    def sawing(step: Tensor) -> Tensor:
        step = torch.as_tensor(step).clamp(max=steps - 1)
        length = (steps - step // period * period).clamp(max=period)
        return _interpolate(start, end, as_float64(step % period) / (length - 1).clamp(min=1))

    return sawing


def until(schedule: Schedule, steps: int) -> Schedule:
    """Follows a schedule for some updates, and then holds the last value that it gave.

    Args:
        schedule: the schedule to follow.
        steps: the updates to follow it for.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.until(sf.schedules.exponential(1.0, 0.5), steps=3)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [1.0, 0.5, 0.25, 0.25, 0.25]
    """
    require_count("steps", steps, least=1)
    return lambda step: value_at(schedule, torch.as_tensor(step).clamp(max=steps - 1))


def warmup(schedule: Number | Schedule, steps: int) -> Schedule:
    """A linear warm-up from zero, followed by a schedule.

    Args:
        schedule: a number, or a schedule whose step 0 comes at the end of the warm-up.
        steps: the updates that the warm-up takes.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.warmup(sf.schedules.linear(1.0, 0.0, 4), steps=2)
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [0.0, 0.5, 1.0, 0.75, 0.5]
    """
    require_count("steps", steps)

    def warmed(step: Tensor) -> Tensor:
        value = as_float64(value_at(schedule, (torch.as_tensor(step) - steps).clamp(min=0)))
        return value * _fraction(step, steps) if steps else value

    return warmed


def join(schedules: Sequence[Number | Schedule], boundaries: Sequence[int]) -> Schedule:
    """Runs schedules one after another. Each counts its steps from its own start.

    Args:
        schedules: the schedules or numbers, in order.
        boundaries: the step at which each one after the first takes over, in rising order.

    Returns:
        A schedule: a function from the number of applied updates, a tensor, to the value.

    >>> schedule = sf.schedules.join([1.0, sf.schedules.linear(0.5, 0.0, 2)], [2])
    >>> [round(schedule(step).item(), 3) for step in torch.arange(5)]
    [1.0, 1.0, 0.5, 0.25, 0.0]
    """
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
    """Whether `start <= step < end`, as a bool tensor. An `end` of None means no end."""
    return step >= start if end is None else (step >= start) & (step < end)


def as_float64(value: Number) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.float64)
    return torch.full((), value, dtype=torch.float64, device="cpu")


def materialize(*values: Tensor) -> tuple[Tensor, ...]:
    """Returns `values`, which have one shape, in a way that makes `torch.compile` store them.

    It would otherwise inline a scalar's arithmetic, and repeat it for each element that the scalar is
    applied to. It does store the result of a stack, but only of two or more tensors.
    """
    return torch.stack(values * 2 if len(values) == 1 else values).unbind()[: len(values)]


def _fraction(step: Tensor, steps: int) -> Tensor:
    return (as_float64(step) / steps).clamp(0, 1)


def _cosine_ramp(fraction: Tensor) -> Tensor:
    return (1 - (math.pi * fraction).cos()) / 2


def _interpolate(start: Number, end: Number, fraction: Tensor) -> Tensor:
    return start * (1 - fraction) + end * fraction
