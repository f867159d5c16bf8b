"""What a chain writes into a torch.optim optimizer's parameter groups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base.schedules import Schedule
from sparsefn.base.selectors import partition
from sparsefn.core.traits import OTHERS, HostSettings


class ScheduledGroups:
    """A recipe's learning rates and weight decays. The groups of several optimizers count on.

    Attributes:
        own: by setting, each group's value from before, which holds wherever the recipe is silent.
        rates: the learning rates that it wrote last.
    """

    def __init__(
        self,
        settings: HostSettings | None,
        model: nn.Module,
        optimizers: list[Optimizer],
        constant_scheduler: bool,
    ) -> None:
        """`constant_scheduler` says that the host has a scheduler, which is known to be constant."""
        self._model, self._optimizers = model, optimizers
        self._constant_scheduler = constant_scheduler
        self._wanted = settings.schedules if settings else {}
        for optimizer in optimizers:
            if missing := [key for key in self._wanted if key not in optimizer.param_groups[0]]:
                raise ValueError(
                    f"the recipe sets {missing[0]}, which {type(optimizer).__name__} lacks"
                )
        self._schedules: dict[str, list[Schedule | None]] = {key: [] for key in self._wanted}
        self._step: Tensor | None = None
        self.own: dict[str, list[float]] = {key: [] for key in self._wanted}
        self.rates: list[float] = []
        self._adopt_new_groups()
        self._require_one_scheduler()

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def write(self, step: Tensor | None) -> None:
        """Sets the values for the update that follows `step` applied ones. None restores the host's."""
        self._step = step
        for key, schedules in self._schedules.items():
            for group, schedule, own in zip(self._groups, schedules, self.own[key], strict=False):
                value = math.nan if schedule is None or step is None else float(schedule(step))
                value = own if math.isnan(value) else value
                group[key] = group[key].fill_(value) if isinstance(group[key], Tensor) else value
        self.rates = [float(group["lr"]) for group in self._groups if "lr" in self._schedules]

    def before_step(self) -> None:
        self._require_one_scheduler()
        if self._adopt_new_groups() or self._constant_scheduler:
            self.write(self._step)

    def _adopt_new_groups(self) -> bool:
        """Takes in those that `add_param_group` has added, and returns whether there were any."""
        new = [key for key, known in self._schedules.items() if len(known) < len(self._groups)]
        for key in new:
            self._schedules[key] = list(_by_group(self._wanted[key], self._model, self._groups))
            self.own[key] += [float(group[key]) for group in self._groups[len(self.own[key]) :]]
        return bool(new)

    def _require_one_scheduler(self) -> None:
        if "lr" not in self._schedules or self._constant_scheduler:
            return
        written = zip(self._groups, self.rates, strict=False)
        moved = any(float(group["lr"]) != rate for group, rate in written)
        if moved or any("initial_lr" in group for group in self._groups):
            raise ValueError(
                "the learning rate is scheduled twice: by the recipe, and by the training loop. Drop the "
                "loop's scheduler (for Trainer, lr_scheduler_type='constant'), or the recipe's: "
                "recipe.build(..., schedules=False). To resume, also call handle.load_state_dict."
            )


def _by_group(
    schedules: Mapping[int | str, Schedule], model: nn.Module, groups: list[dict[str, Any]]
) -> Iterator[Schedule | None]:
    if beyond := [key for key in schedules if isinstance(key, int) and key >= len(groups)]:
        raise ValueError(
            f"the recipe schedules the parameter group {beyond[0]}, and the optimizer has {len(groups)}. "
            "Give it the groups that the recipe was written for."
        )
    named = {
        key: value for key, value in schedules.items() if isinstance(key, str) and key != OTHERS
    }
    parts = partition(named, dict(model.named_parameters()), whole=False)
    chosen = {leaf: schedule for leaves, schedule in parts for leaf in leaves.values()}
    for at, group in enumerate(groups):
        found = {chosen.get(leaf, schedules.get(OTHERS)) for leaf in group["params"]}
        if len(found) > 1 and at not in schedules:
            raise ValueError(
                f"the recipe gives several schedules to the optimizer's group {at}. Make a group for each."
            )
        yield schedules.get(at) or next(iter(found), None)
