"""When masks are chosen, and how sparse they are then."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.schedules import Number, Schedule, as_float64
from sparsefn.base.validation import require_count, require_range, require_within
from sparsefn.pruning.ramps import Ramp
from sparsefn.torch_compat.tracing import is_traced

NEVER = -1


class Sparsity(NamedTuple):
    """A final sparsity, and the schedule that leads to it if the ramp does not."""

    final: Number
    schedule: Schedule | None = None

    @staticmethod
    def of(value: Number | Sparsity) -> Sparsity:
        return value if isinstance(value, Sparsity) else Sparsity(value)


@dataclass(frozen=True)
class Timeline:
    """A refresh is known by its tick: the number of updates done when it falls due."""

    start: int
    end: int
    every: int
    ramp: Ramp
    initial: Number | None
    phased: bool
    release: int | None

    @property
    def is_one_jump(self) -> bool:
        return self.start == self.end and self.release is None

    def tick(self, done: Tensor) -> Tensor:
        """The latest refresh that is due once `done` updates are."""
        periodic = self.start + (done - self.start) // self.every * self.every
        tick = torch.where(done >= self.end, self.end, periodic.where(done >= self.start, NEVER))
        return tick if self.release is None else tick.where(done < self.release, self.release)

    def next_tick(self, tick: int) -> float:
        """The refresh that follows the one at `tick`, or infinity after the last."""
        if tick < self.start:
            return self.start
        if tick < self.end:
            return min(tick + self.every - (tick - self.start) % self.every, self.end)
        return self.release if self.release is not None and tick < self.release else math.inf

    def level_after(self, target: Sparsity, done: Tensor) -> Tensor:
        """The sparsity once `done` updates are."""
        return self.level(self.tick(done), target)

    def progress(self, tick: Tensor) -> Tensor:
        return (as_float64(tick - self.start) / max(1, self.end - self.start)).clamp(0, 1)

    def level(self, tick: Tensor, target: Sparsity) -> Tensor:
        """The sparsity at `tick`. With no initial sparsity it is the target throughout."""
        level = final = as_float64(target.final)
        if target.schedule is not None:
            level = as_float64(target.schedule(tick.clamp(min=0))).clamp(0, 1)
        elif self.initial is not None:
            level = self.ramp(self.progress(tick), as_float64(self.initial).minimum(final), final)
        if self.phased:
            level = torch.where((tick - self.start) // self.every % 2 == 0, level, 0.0)
        level = torch.where(tick >= self.end, final, torch.where(tick == NEVER, 0.0, level))
        return level if self.release is None else torch.where(tick >= self.release, 0.0, level)

    def scheduled(self, schedule: Schedule) -> Sparsity:
        """`schedule` with its value at the end, checked at up to a hundred refreshes."""
        stride = self.every * (1 + (self.end - self.start) // (100 * self.every))
        for tick in (*range(self.start, self.end, stride), self.end):
            value = schedule(torch.tensor(tick))
            if not is_traced():
                value = float(value)
                require_within(f"the sparsity after {tick} updates", value, 0, 1)
        return Sparsity(value, schedule)


def timeline(
    start: int,
    end: int | None,
    every: int | None,
    ramp: Ramp,
    initial: Number | None,
    phased: bool,
    release: int | None,
) -> Timeline:
    """A checked `Timeline`, with defaults filled in."""
    require_range(start, end)
    last = start if end is None else end
    period = max(1, min(100, (last - start) // 20)) if every is None else every
    require_count("every", period, least=1)
    if initial is not None:
        require_within("initial", initial, 0, 1)
    if release is not None:
        require_count("release", release, least=max(last, 1) + 1)
    return Timeline(int(start), int(last), int(period), ramp, initial, phased, release)
