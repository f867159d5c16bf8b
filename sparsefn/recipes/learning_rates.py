"""A recipe's learning rates and weight decays: across stages, and into an optimizer."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsefn.base import schedules
from sparsefn.base.schedules import Schedule, as_float64, value_at
from sparsefn.base.selectors import Selector, Weights, partition, select
from sparsefn.base.trees import Leaves
from sparsefn.core.traits import OTHERS
from sparsefn.core.transform import Transform, from_links

ByGroup = dict[int | str, Schedule]


def across_stages(stages: Sequence[tuple[int, Any]]) -> ByGroup:
    """Joins each stage's `(offset, setting)`. A group that a stage does not set keeps its schedule."""
    stages = [
        (offset, x if isinstance(x, dict) else {OTHERS: x}) for offset, x in stages if x is not None
    ]
    keys = dict.fromkeys(key for _, given in stages for key in given)
    merged: ByGroup = {}
    for key in sorted(keys, key=lambda key: key == OTHERS):
        merged[key] = schedules.constant(math.nan)
        for offset, given in stages:
            if (own := given.get(key, given.get(OTHERS))) is not None:
                merged[key] = _filled(schedules.join([math.nan, own], [offset]), merged[key])
    return merged


def optimizer_for(
    make: Callable[..., Transform],
    learning_rate: Any,
    settings: Mapping[str, ByGroup],
    params: Leaves,
    param_groups: Sequence[Selector] | None,
) -> Transform:
    """`make(learning_rate, weight_decay=...)`, with the recipe's schedules where it has any."""
    numbers = [key for by_group in settings.values() for key in by_group if isinstance(key, int)]
    if numbers and max(numbers) >= len(param_groups or ()):

        def refuse(params: Leaves) -> NoReturn:  # later, as `sf.attach` has groups of its own
            raise ValueError(
                f"the recipe schedules the parameter group {max(numbers)}. Say which leaves each group "
                "holds: recipe.build(..., param_groups=[selector, ...])."
            )

        return from_links(
            {key: replace(link, init=refuse) for key, link in make(0.0).links.items()}
        )
    decay = inspect.signature(make).parameters.get("weight_decay")
    own = {"lr": learning_rate, "weight_decay": 0.0 if decay is None else decay.default}
    found = {
        key: _by_leaf(by_group, own[key], params, param_groups or ())
        for key, by_group in settings.items()
    }
    return make(found.pop("lr", learning_rate), **found)


def _by_leaf(by_group: ByGroup, own: Any, params: Leaves, param_groups: Sequence[Selector]) -> Any:
    fill = functools.partial(_filled, otherwise=own)
    rest = fill(by_group[OTHERS]) if OTHERS in by_group else own
    chosen = {
        Weights(select(param_groups[key] if isinstance(key, int) else key, params)): fill(schedule)
        for key, schedule in by_group.items()
        if key != OTHERS
    }
    taken = sum(len(leaves) for leaves, _ in partition(chosen, params, whole=False))
    return rest if not chosen else chosen if taken == len(params) else {**chosen, OTHERS: rest}


def _filled(schedule: Schedule, otherwise: Any) -> Schedule:
    """Returns `schedule`, with the value of `otherwise` wherever it gives NaN."""

    def filled(step: Tensor) -> Tensor:
        value = as_float64(schedule(step))
        return torch.where(value.isnan(), as_float64(value_at(otherwise, step)), value)

    return filled
