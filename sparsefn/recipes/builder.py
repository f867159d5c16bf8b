"""From a recipe's data to the values that it names: `{prune: {sparsity: 0.9}}` to `sf.prune(..., 0.9)`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from sparsefn.base.schedules import Schedule, value_at
from sparsefn.base.selectors import Weights, partition, select, select_weights
from sparsefn.core.transform import Transform, chain
from sparsefn.models.module_names import block_of
from sparsefn.pruning.patterns import unstructured
from sparsefn.recipes.documents import line_of, with_items
from sparsefn.recipes.errors import RecipeError, at_line
from sparsefn.recipes.layer_selector import SkipLink
from sparsefn.recipes.signatures import (
    MOMENTS,
    Array,
    Call,
    Setting,
    Time,
    settings_of,
    split_call,
    validate_settings,
)
from sparsefn.recipes.vocabulary import BUILT_IN, Vocabulary, kind_of

# How to pass a function that is itself a value of this kind, and does not make one from settings.
_WRAPPED = {
    **dict.fromkeys(("pattern", "schedule", "ramp"), "lambda: fn"),
    "score": "sf.scores.Score(fn)",
    "solver": "sf.solvers.Solver(name, fn)",
}


@dataclass(frozen=True)
class Builder:
    """Builds the calls of one stage. With no model it only checks them, and selects every leaf.

    Attributes:
        vocabulary: the functions that can be named.
        unit: what a bare time counts.
        steps_per_epoch: None is fine as long as no time is in epochs.
        supplied: the model, the teacher and the example, for the functions that take them.
        offset: the number of updates before the stage.
        elementwise: whether a list may stand for a number, giving a value for each element.
        moments: collects the steps that links name, counted from the start of the stage.
    """

    vocabulary: Vocabulary
    unit: str = "steps"
    steps_per_epoch: int | None = None
    supplied: Mapping[str, Any] = field(default_factory=dict)
    offset: int = 0
    elementwise: bool = False
    moments: list[int] = field(default_factory=list)

    def link(self, call: Call, line: int | None) -> Transform:
        try:
            built: Transform = self.value(call, "chain", line)
        except SkipLink:
            return chain()
        return built

    def value(self, value: Any, setting: str, line: int | None) -> Any:
        """Builds the calls, times and arrays in the validated value of a setting."""
        match value:
            case Call("schedule", node) if self.offset:
                return _delayed(replace(self, offset=0).call("schedule", node, line), self.offset)
            case Call(kind, node):
                return self.call(kind, node, line)
            case Time(amount):
                with at_line(line, setting):
                    return self.steps(amount)
            case Array(numbers) if self.elementwise:
                return torch.tensor(numbers, dtype=torch.float64)
            case Array():
                raise RecipeError(f"{setting} has the wrong type: it cannot be a list.", line)
            case dict():
                return {key: self.value(item, setting, line) for key, item in value.items()}
            case list() | tuple():
                return type(value)(self.value(item, setting, line) for item in value)
        return value

    def steps(self, time: float | dict[str, float]) -> int:
        """Converts a time to steps. A fraction of a step counts as one."""
        parts = time if isinstance(time, dict) else {self.unit: time}
        if parts.get("epochs") and self.steps_per_epoch is None:
            raise ValueError("time is in epochs. Pass steps_per_epoch= to recipe.build.")
        steps = parts.get("epochs", 0) * (self.steps_per_epoch or 0) + parts.get("steps", 0)
        return min(math.ceil(steps - 1e-6), 2**53)

    def call(self, kind: str, node: Any, line: int | None) -> Any:
        """Validates `name` or `{name: settings}`, and returns what that function makes of them."""
        name, given, line = split_call(self.vocabulary, kind, node, line)
        function = self.vocabulary[kind][name]
        parameters = inspect.signature(function).parameters
        is_users = name not in BUILT_IN[kind]
        with at_line(line, name):
            arguments = self.arguments(kind, name, given, line)
            for key, setting in settings_of(kind, function).items():
                if setting.is_required and key not in arguments:
                    problem = f"{name} needs the setting {key!r}"
                    if is_users and not given and kind in _WRAPPED:
                        problem = (
                            f"{name} is called to make a {kind}, and so needs the setting {key!r}. "
                            f"If it is the {kind} itself, pass `{_WRAPPED[kind]}` in functions=."
                        )
                    raise RecipeError(problem)
            # A user's function may look into `where`, so it gets no stand-in for that.
            needs_model = "model" in parameters or (is_users and "where" in parameters)
            if needs_model and self.supplied.get("model") is None:
                if kind not in ("selector", "link"):
                    raise SkipLink(f"{name} takes the model, which a {kind} here cannot be given")
                return "*" if kind == "selector" else chain()
            if "teacher" in parameters and self.supplied.get("teacher") is False:
                return chain()
            result = _invoke(function, arguments | self._supplied_for(name, parameters))
            if is_users:
                _require_kind(kind, name, result)
            if is_users and kind == "link":
                _require_place(name, result, can_wait=not self.offset or "start" in arguments)
            return result

    def arguments(self, kind: str, name: str, given: Any, line: int | None) -> dict[str, Any]:
        """Validates and builds the settings of one call."""
        settings = settings_of(kind, self.vocabulary[kind][name])
        if "where" in settings and settings["where"].is_required and "where" not in given:
            given = with_items(given, {"where": "weights", **given})
        values = validate_settings(self.vocabulary, settings, given, name, line)
        if kind == "link":
            if name not in BUILT_IN[kind]:
                values = _default_moments(settings) | values
            values |= self._link_times(values, settings)
        arguments = {
            key: self._for_setting(kind, key, settings[key]).value(
                value, f"{key} of {name}", line_of(given, key) or line
            )
            for key, value in values.items()
        }
        if kind == "schedule" and "schedules" in arguments:  # NaN leaves the optimizer's own value
            arguments["schedules"] = [math.nan if s is None else s for s in arguments["schedules"]]
        if arguments.get("together") == "blocks":
            arguments["together"] = block_of
        model = self.supplied.get("model")
        if "where" in arguments and settings["where"].annotation is Weights and model is not None:
            leaves: Any = dict(model.named_parameters())
            arguments["where"] = Weights(select(arguments["where"], leaves, matrices=True))
        if isinstance(sparsity := arguments.get("sparsity"), dict) and set(sparsity) == {"keeping"}:
            arguments["sparsity"] = _sparsity_keeping(sparsity["keeping"], arguments, model)
        return arguments

    def _for_setting(self, kind: str, key: str, setting: Setting) -> Builder:
        """Returns the builder for the value of one setting."""
        is_assigned = (kind, key) == ("link", "value")
        # `assign` and `during` run these on a clock that begins at their own start.
        has_own_clock = is_assigned or (kind, key) == ("link", "tx")
        return replace(
            self,
            offset=0 if has_own_clock else self.offset,
            elementwise=self.elementwise or is_assigned or not setting.takes_number,
        )

    def _link_times(self, values: dict[str, Any], settings: dict[str, Setting]) -> dict[str, int]:
        """Returns a link's times in steps, with its moments counted from the start of the run."""
        times = {k: self.steps(v.amount) for k, v in values.items() if isinstance(v, Time)}
        if times.get("every") == 0:
            times["every"] = 1
        moments = {key: times[key] for key in MOMENTS if key in times}
        self.moments.extend(step for key, step in moments.items() if key != "release")
        if self.offset and "start" in settings and "start" not in moments:
            moments["start"] = 0
        return times | {key: step + self.offset for key, step in moments.items()}

    def _supplied_for(self, name: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
        supplied = {}
        for key in ("model", "teacher", "example"):
            if key in parameters and self.supplied.get(key) is not None:
                supplied[key] = self.supplied[key]
            elif key in parameters and parameters[key].default is inspect.Parameter.empty:
                skip = ", or teacher=False to go without" if key == "teacher" else ""
                raise RecipeError(f"{name} needs {key}= in recipe.build{skip}")
        return supplied


def _default_moments(settings: dict[str, Setting]) -> dict[str, Time]:
    """The defaults that name a step. They are in steps whatever the unit, as in a Python call."""
    defaults = {key: settings[key].parameter.default for key in MOMENTS if key in settings}
    return {
        key: Time({"steps": step})
        for key, step in defaults.items()
        if type(step) in (int, float) and step >= 0 and step % 1 == 0
    }


def _invoke(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls by keyword, except for what the signature only takes by position, such as `*shape`."""
    positional = []
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += arguments.pop(key)
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(arguments.pop(key, parameter.default))
    return function(*positional, **arguments)


def _require_kind(kind: str, name: str, result: Any) -> None:
    may_be_function = kind in ("schedule", "ramp", "pattern")
    is_right = kind_of(type(result)) == kind or (may_be_function and callable(result))
    if not is_right and kind != "selector":  # `select` checks selectors
        raise RecipeError(f"{name} is used as a {kind}, but it returns a {type(result).__name__}")


def _require_place(name: str, tx: Transform, can_wait: bool) -> None:
    """Refuses a user's link that would act at the wrong point of the chain or of the run."""
    for link in tx.links.values():
        if (link.masks or link.view or link.probes) and not can_wait:
            raise RecipeError(
                f"{name} is in a later stage, but would act from the first step. Give its function "
                "a `start` argument, the number of updates before it begins."
            )
        if link.stage == "any" and not (link.masks or link.needs_forward or link.oneshot):
            raise RecipeError(
                f"a recipe puts its links in order, and cannot tell where {name} belongs. Give its "
                'sf.Transform a stage, such as stage="gradient" for before the optimizer.'
            )


def _delayed(schedule: Schedule, offset: int) -> Schedule:
    return lambda step: value_at(schedule, (step - offset).clamp(min=0))


def _sparsity_keeping(units: float, arguments: dict[str, Any], model: nn.Module | None) -> float:
    """Returns the sparsity that leaves this many of the first selected leaf's units."""
    if units < 0 or units % 1:
        raise ValueError(f"keeping must be a whole number, 0 or more, not {units}")
    if model is None:
        return 0.0
    params: Any = dict(model.named_parameters())
    layouts = select_weights(arguments["where"], params)
    name = next(iter(layouts))
    parts = partition(arguments.get("pattern", unstructured()), {n: params[n] for n in layouts})
    pattern = next(pattern for leaves, pattern in parts if name in leaves)
    total = math.prod(pattern.on(name, params[name].shape, layouts[name]).grid)
    return max(0.0, 1 - units / total)
