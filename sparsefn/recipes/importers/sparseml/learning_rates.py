"""SparseML's learning-rate and weight-decay modifiers, as one schedule for each parameter group."""

from __future__ import annotations

from typing import Any

from sparsefn.core.traits import OTHERS
from sparsefn.recipes.documents import call
from sparsefn.recipes.errors import at_line
from sparsefn.recipes.importers.settings import Count, Modifier, Number, Positive


def settings(modifiers: list[Modifier]) -> dict[str, Any]:
    return {
        "learning_rate": _by_group([m for m in modifiers if "LearningRate" in m.name]),
        "weight_decay": _by_group([m for m in modifiers if "WeightDecay" in m.name]),
    }


def _by_group(modifiers: list[Modifier]) -> Any:
    """Whichever modifier has started last is in force."""
    pieces = []
    for modifier in sorted(modifiers, key=lambda m: m.time("start_epoch", 0)):
        with at_line(modifier.line, modifier.name):
            groups = modifier.get("param_groups", list[Count], [])
            pieces.append((groups, modifier.time("start_epoch", 0), _schedule(modifier)))

    def joined(group: int | None) -> Any:
        own = {
            start: schedule for groups, start, schedule in pieces if not groups or group in groups
        }
        starts = [start for start in own if start]
        schedules = [own.get(0), *(own[start] for start in starts)]
        return call("join", schedules=schedules, boundaries=starts) if starts else schedules[0]

    numbers = sorted({group for groups, _, _ in pieces for group in groups})
    if not numbers:
        return joined(None)
    return {**{group: joined(group) for group in numbers}, OTHERS: joined(None)}


def _schedule(modifier: Modifier) -> Any:
    if modifier.name.startswith("Set"):
        return modifier.number(
            "weight_decay" if "Decay" in modifier.name else "learning_rate", None
        )
    start, first = modifier.time("start_epoch", 0), modifier.number("init_lr")
    if modifier.name == "LearningRateFunctionModifier":
        names = {"linear": "linear", "cosine": "cosine", "cyclic_linear": "sawtooth"}
        function, length = modifier.among("lr_func", names), modifier.number("end_epoch") - start
        period = modifier.number("cycle_epochs", 1.0) if function == "sawtooth" else None
        return call(
            function, start=first, end=modifier.number("final_lr"), steps=length, period=period
        )
    classes = {
        "StepLR": "step_size gamma",
        "MultiStepLR": "milestones gamma",
        "ExponentialLR": "gamma step_size",
        "CosineAnnealingWarmRestarts": "lr_min cycle_epochs T_mult",
    }
    given = modifier.part("lr_kwargs", f"{modifier.among('lr_class', classes)} init_lr")
    kind = modifier.get("lr_class", str)
    factor = given.number("gamma") if kind == "ExponentialLR" else given.number("gamma", 0.1)
    if kind == "MultiStepLR":
        milestones = [epoch - start for epoch in given.get("milestones", list[Number])]
        schedule = call("multi_step", start=first, milestones=milestones, factor=factor)
    elif kind == "CosineAnnealingWarmRestarts":
        period, growth = given.number("cycle_epochs"), given.get("T_mult", Positive, None)
        schedule = call(
            "warm_restarts", start=first, period=period, end=given.number("lr_min"), growth=growth
        )
    else:
        every = given.number("step_size") if kind == "StepLR" else 1
        schedule = call("step", start=first, every=every, factor=factor)
    end = modifier.time("end_epoch")
    return schedule if end is None else call("until", schedule=schedule, steps=end - start)
