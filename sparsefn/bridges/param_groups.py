"""What a chain writes into a torch.optim optimizer's parameter groups."""

from __future__ import annotations

import contextlib
import inspect
import math
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base.schedules import Schedule
from sparsefn.base.selectors import partition
from sparsefn.base.trees import Leaves
from sparsefn.core.traits import OTHERS, HostSettings


class Scheduled:
    """A recipe's learning rates and weight decays.

    Attributes:
        own: by setting, each group's value from before, which holds wherever the recipe is silent.
        rates: the learning rates that it wrote last.
        tolerated: the host has a scheduler that is known to be constant.
    """

    def __init__(
        self, hosted: HostSettings | None, model: nn.Module, optimizer: Optimizer, tolerated: bool
    ) -> None:
        self.model, self.optimizer, self.tolerated = model, optimizer, tolerated
        self.settings = hosted.schedules if hosted else {}
        if missing := [key for key in self.settings if key not in optimizer.param_groups[0]]:
            raise ValueError(
                f"the recipe sets {missing[0]}, which {type(optimizer).__name__} lacks"
            )
        self.schedules: dict[str, list[Schedule | None]] = {key: [] for key in self.settings}
        self.own: dict[str, list[float]] = {key: [] for key in self.settings}
        self.found_new_groups()
        self.rates: list[float] = []
        self.require_sole_say()

    def found_new_groups(self) -> bool:
        """Such as those that `add_param_group` has added, for which `write` then acts too."""
        groups = self.optimizer.param_groups
        new = [key for key, known in self.schedules.items() if len(known) < len(groups)]
        for key in new:
            self.schedules[key] = list(_by_group(self.settings[key], self.model, self.optimizer))
            self.own[key] += [float(group[key]) for group in groups[len(self.own[key]) :]]
        return bool(new)

    def write(self, step: Tensor | None) -> None:
        """The values for the update that follows `step` applied ones. None restores the host's."""
        for key, schedules in self.schedules.items():
            for group, schedule, own in zip(
                self.optimizer.param_groups, schedules, self.own[key], strict=False
            ):
                value = math.nan if schedule is None or step is None else float(schedule(step))
                value = own if math.isnan(value) else value
                group[key] = group[key].fill_(value) if isinstance(group[key], Tensor) else value
        self.rates = [float(group["lr"]) for group in self.optimizer.param_groups]

    def require_sole_say(self) -> None:
        if "lr" not in self.schedules or self.tolerated:
            return
        groups = self.optimizer.param_groups
        moved = any(
            float(group["lr"]) != rate for group, rate in zip(groups, self.rates, strict=False)
        )
        if moved or any("initial_lr" in group for group in groups):
            raise ValueError(
                "the learning rate is scheduled twice: by the recipe, and by the training loop. Drop the "
                "loop's scheduler (for Trainer, lr_scheduler_type='constant'), or the recipe's: "
                "recipe.build(..., schedules=False). To resume, also call handle.load_state_dict."
            )


def _by_group(
    schedules: Mapping[int | str, Schedule], model: nn.Module, optimizer: Optimizer
) -> Iterator[Schedule | None]:
    groups = optimizer.param_groups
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


@contextlib.contextmanager
def also_training(optimizer: Optimizer, learned: Leaves) -> Iterator[None]:
    """`learned` joins the last group, and stays out of the optimizer's own checkpoints."""
    extra = list(learned.values())

    def without(_: Optimizer, saved: dict[str, Any]) -> None:
        indices = saved["param_groups"][-1]["params"]
        for _ in extra:  # type: ignore[assignment]
            saved["state"].pop(indices.pop(), None)

    def along(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        *groups, last = saved["param_groups"]
        first = sum(len(group["params"]) for group in saved["param_groups"])
        own = {first + at: optimizer.state.get(leaf, {}) for at, leaf in enumerate(extra)}
        return {
            "state": {**saved["state"], **own},
            "param_groups": [*groups, {**last, "params": [*last["params"], *own]}],
        }

    optimizer.param_groups[-1]["params"].extend(extra)
    try:
        with (
            optimizer.register_state_dict_post_hook(without),
            optimizer.register_load_state_dict_pre_hook(along),
        ):
            yield
    finally:
        gone = set(extra)
        for group in optimizer.param_groups:
            group["params"] = [leaf for leaf in group["params"] if leaf not in gone]
        for leaf in extra:
            optimizer.state.pop(leaf, None)


def unscale(optimizer: Any) -> None:
    """`GradScaler` leaves that to a fused optimizer, but links read the gradients first."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        torch._foreach_div_(_gradients(optimizer), scale)
        optimizer.grad_scale = None


def is_idle(optimizer: Optimizer) -> bool:
    """Whether this step is no update.

    `GradScaler` has a fused optimizer skip one, and `get_state_dict` takes one to fill an empty state.
    """
    if getattr(optimizer, "found_inf", False):
        return True
    # Nothing but its caller tells that one from a real step at a rate of zero.
    callers = () if optimizer.state else traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in callers)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    leaves = (leaf for group in optimizer.param_groups for leaf in group["params"])
    return [leaf.grad for leaf in leaves if leaf.grad is not None]
