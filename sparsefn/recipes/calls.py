"""From a recipe's data to the values that it names: `{prune: {sparsity: 0.9}}` to `sf.prune(..., 0.9)`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sparsefn.base.schedules import value_at
from sparsefn.base.selectors import partition, select_weights
from sparsefn.core.transform import Transform, chain
from sparsefn.oneshot.outliers import block_of
from sparsefn.pruning.patterns import unstructured
from sparsefn.recipes.documents import RecipeError, holding, line_of, located, require_keys, unknown
from sparsefn.recipes.selecting import NothingSelected
from sparsefn.recipes.vocabulary import KIND_OF, KINDS, MOMENTS, SUPPLIED, is_time, settings_of

_LONGEST = 2**53


@dataclass
class Builder:
    """Builds one stage. With no `model` it only checks, and selects every leaf.

    Attributes:
        offset: the updates before the stage.
        latest: the last moment that a link has named, from the start of the stage.
    """

    unit: str
    steps_per_epoch: int | None
    model: nn.Module | None = None
    supplied: Mapping[str, Any] = field(default_factory=dict)
    offset: int = 0
    latest: int = 0

    def call(self, kind: str, node: Any, line: int | None, **given: Any) -> Any:
        """`name`, or `{name: {setting: value}}`."""
        name, settings, line = self.parts(kind, node, line)
        function, wanted = KINDS[kind][name], settings_of(KINDS[kind][name])
        if "where" in wanted and "where" not in settings:
            settings = holding(settings, {"where": "weights", **settings})
        with located(line, name):
            arguments = {
                key: self._setting(kind, name, key, value, line_of(settings, key) or line)
                for key, value in settings.items()
            }
            arguments = (
                self._placed({**arguments, **given}, wanted)
                if kind == "link"
                else {**arguments, **given}
            )
            required = [
                k
                for k, p in wanted.items()
                if p.default is p.empty and k not in (*arguments, *SUPPLIED)
            ]
            if required:
                raise RecipeError(f"{name} needs the setting {required[0]!r}")
            if "model" in wanted and self.model is None:
                return "*" if kind == "selector" else chain()
            if "teacher" in wanted and self.supplied.get("teacher") is False:
                return chain()
            return function(**self._completed(name, arguments, wanted))

    def link(self, node: Any, line: int | None) -> Transform:
        try:
            built: Transform = self.call("link", node, line)
        except NothingSelected:
            return chain()
        return built

    def parts(self, kind: str, node: Any, line: int | None) -> tuple[str, Any, int | None]:
        if not isinstance(node, str) and not (isinstance(node, dict) and len(node) == 1):
            raise RecipeError(
                f"a {kind} is a name, with any settings indented under it, not {str(node)[:60]!r}",
                line_of(node) or line,
            )
        name, settings = (node, None) if isinstance(node, str) else next(iter(node.items()))
        line = line_of(node, name) or line
        if name not in KINDS[kind]:
            raise unknown(kind, name, KINDS[kind], line)
        settings = {} if settings is None else settings
        require_keys(
            settings, [k for k in settings_of(KINDS[kind][name]) if k not in SUPPLIED], name, line
        )
        return name, settings, line

    def choice(self, kind: str, node: Any, line: int | None) -> Any:
        """A value of this kind, or a mapping from selectors to such values."""
        if kind == "selector" and not (isinstance(node, dict) or node in tuple(KINDS[kind])):
            return node
        if isinstance(node, dict) and not _is_call(kind, node):
            return {
                key: self.choice(kind, value, line_of(node, key) or line)
                for key, value in node.items()
            }
        if isinstance(node, str | dict):
            return self.call(kind, node, line)
        if isinstance(node, list) and kind == "schedule":
            return torch.tensor(node, dtype=torch.float64)
        return node

    def steps(self, time: Any) -> int:
        """A number in the stage's unit, or `{epochs: 2, steps: 1}`. A fraction of a step counts as one."""
        parts = time if isinstance(time, dict) else {self.unit: time}
        require_keys(parts, ("epochs", "steps"), "a time")
        if not all(type(part) in (int, float) and abs(part) < _LONGEST for part in parts.values()):
            raise ValueError(f"{str(time)[:60]!r} is no number of {self.unit}")
        if parts.get("epochs") and self.steps_per_epoch is None:
            raise ValueError("time is in epochs. Pass steps_per_epoch= to recipe.build.")
        steps = parts.get("epochs", 0) * (self.steps_per_epoch or 0) + parts.get("steps", 0)
        return min(math.ceil(steps - 1e-6), _LONGEST)

    def _setting(self, kind: str, function: str, key: str, node: Any, line: int | None) -> Any:
        with located(line, function):
            if node is not None and is_time(kind, function, key):
                return (
                    [self.steps(time) for time in node]
                    if isinstance(node, list)
                    else self.steps(node)
                )
            if key == "schedules":  # an empty one leaves the value to the optimizer
                return [
                    math.nan if item is None else self.choice("schedule", item, line)
                    for item in node
                ]
            if kind == "schedule" and isinstance(node, list):
                return torch.tensor(node, dtype=torch.float64)
            if key == "together" and node == "blocks":
                return block_of
            return self.choice(KIND_OF[key], node, line) if key in KIND_OF else node

    def _placed(self, arguments: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
        """A link's moments and schedules, counted from the start of the run."""
        moments = {key: arguments[key] for key in MOMENTS if isinstance(arguments.get(key), int)}
        self.latest = max(
            [self.latest, *(value for key, value in moments.items() if key != "release")]
        )
        if arguments.get("every") == 0:
            arguments["every"] = 1
        if not (offset := self.offset):
            return arguments
        moments = {"start": 0, **moments} if "start" in wanted else moments
        shifted = {
            key: lambda step, schedule=schedule: value_at(schedule, (step - offset).clamp(min=0))
            for key, schedule in arguments.items()
            if KIND_OF.get(key) == "schedule" and key != "value" and callable(schedule)
        }
        return {**arguments, **shifted, **{key: value + offset for key, value in moments.items()}}

    def _completed(
        self, name: str, arguments: dict[str, Any], wanted: Mapping[str, Any]
    ) -> dict[str, Any]:
        supplied = {"model": self.model, **self.supplied}
        for key in ("model", "teacher", "example"):
            if key in wanted and supplied.get(key) is None:
                skip = ", or teacher=False to go without" if key == "teacher" else ""
                raise RecipeError(f"{name} needs {key}= in recipe.build{skip}")
            arguments |= {key: supplied[key]} if key in wanted else {}
        if isinstance(sparsity := arguments.get("sparsity"), dict) and list(sparsity) == [
            "keeping"
        ]:
            arguments["sparsity"] = self._keeping(sparsity["keeping"], arguments)
        return arguments

    def _keeping(self, units: int, arguments: dict[str, Any]) -> float:
        """The sparsity that leaves this many of the first leaf's units."""
        if self.model is None:
            return 0 * units
        params: Any = dict(self.model.named_parameters())
        layouts = select_weights(arguments["where"], params)
        name = next(iter(layouts))
        ((_, pattern),) = [
            part
            for part in partition(
                arguments.get("pattern", unstructured()), {n: params[n] for n in layouts}
            )
            if name in part[0]
        ]
        return max(
            0.0, 1 - units / math.prod(pattern.on(name, params[name].shape, layouts[name]).grid)
        )


def _is_call(kind: str, node: dict[Any, Any]) -> bool:
    """As against a mapping from selectors. A lone word with settings under it is a call, misspelt or not."""
    if kind in ("link", "selector") or len(node) != 1:
        return kind in ("link", "selector")
    ((key, value),) = node.items()
    if key in KINDS[kind]:
        return True
    is_word = isinstance(key, str) and re.fullmatch(r"\w+", key)
    return (
        bool(is_word)
        and isinstance(value, dict)
        and not any(inner in KINDS[kind] for inner in value)
    )
