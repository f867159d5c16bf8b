"""From a function's signature to the settings that a recipe can give it, as pydantic types.

Validation and the JSON Schema both read these, so a signature is the only description of a call.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema
from torch import Tensor

from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Weights
from sparsefn.core.transform import Transform
from sparsefn.pruning.prune import prune
from sparsefn.recipes.documents import line_of, require_keys
from sparsefn.recipes.errors import RecipeError, unknown_name
from sparsefn.recipes.values import Real, Whole, validate
from sparsefn.recipes.vocabulary import (
    RESULTS,
    AnySelector,
    Functions,
    Vocabulary,
    kind_of,
    resolve_annotation,
)
from sparsefn.solving.solvers import Solver

SUPPLIED = ("model", "teacher", "example", "buffers")
"""Arguments that come from `Recipe.build`, never from the recipe."""
MOMENTS = ("start", "end", "release", "freeze", "to")
"""Settings of a link that count from the start of its stage."""
REFERENCE = "reference"
"""Stands for "$ref" in a JSON Schema, as pydantic refuses references to others' definitions."""

_TIMES = {
    "link": (*MOMENTS, "every"),
    "schedule": ("steps", "every", "period", "up", "down", "milestones", "boundaries"),
    "stage": ("length",),
}
# What a recipe can say beyond the annotation.
_EXTRA_TYPES: dict[str, Any] = {
    "where": Weights,
    "ramp": RESULTS["ramp"],
    "together": Literal["blocks"],
    "schedules": Sequence[Number | Schedule | None],
}


@dataclass(frozen=True)
class Stage:
    """The keys of a stage."""

    name: str | float | bool | None = None
    unit: Literal["steps", "epochs"] = "steps"
    alongside: bool = False
    length: int | None = None
    learning_rate: Schedule | Mapping[str | int, Schedule | None] | None = None
    weight_decay: Schedule | Mapping[str | int, Schedule | None] | None = None
    solver: Solver | None = None
    chain: Sequence[Transform] | None = None


@dataclass(frozen=True)
class Call:
    """A validated value that is still to be built: `name`, or `{name: settings}`."""

    kind: str
    node: Any


@dataclass(frozen=True)
class Time:
    """A validated time: a number in the stage's unit, or `{epochs: 2, steps: 1}`."""

    amount: float | dict[str, float]


class Setting(NamedTuple):
    type: Any
    annotation: Any
    parameter: inspect.Parameter

    @property
    def is_required(self) -> bool:
        return self.parameter.default is self.parameter.empty

    @property
    def takes_number(self) -> bool:
        """Whether it is one number or a schedule, unlike the levels of a codebook."""
        return float in _members(self.annotation) or get_origin(self.annotation) is Sequence


@functools.lru_cache(512)
def settings_of(kind: str, function: Callable[..., Any]) -> dict[str, Setting]:
    """Returns the arguments of `function` that a recipe can set."""
    parameters = inspect.signature(function).parameters
    settings: dict[str, Setting] = {}
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            if "sparsity" in parameters:  # a pruning method hands its other options to `prune`
                inherited = settings_of(kind, prune).items()
                settings = {k: s for k, s in inherited if not s.is_required} | settings
        elif name not in SUPPLIED:
            # `scale_loss` counts finite gradients, not time.
            is_time = name in _TIMES.get(kind, ()) and "backoff" not in parameters
            annotation = resolve_annotation(function, parameter.annotation)
            members = [_guess_type(parameter, is_time) if annotation is Any else annotation]
            if parameter.kind is parameter.VAR_POSITIONAL:
                members = [GenericAlias(list, members[0])]
            if name in _EXTRA_TYPES and members != [Any]:
                members += [_EXTRA_TYPES[name], *([AnySelector] if name == "where" else [])]
            if parameter.default is None or parameter.default is False or parameter.default == ():
                members.append(NoneType)
            settings[name] = Setting(_union(members, is_time), annotation, parameter)
    return settings


def split_call(
    vocabulary: Vocabulary, kind: str, node: Any, line: int | None
) -> tuple[str, Any, int | None]:
    """Returns a call's name, its settings and its line. Unknown names are refused."""
    if not isinstance(node, str) and not (isinstance(node, dict) and len(node) == 1):
        raise RecipeError(
            f"a {kind} is a name, with any settings indented under it, not {str(node)[:60]!r}",
            line_of(node) or line,
        )
    name, settings = (node, None) if isinstance(node, str) else next(iter(node.items()))
    line = line_of(node, name) or line
    if name not in vocabulary[kind]:
        error = unknown_name(kind, name, vocabulary[kind], None)
        raise RecipeError(f"{error} One of your own must be passed to load in functions=.", line)
    settings = {} if settings is None else settings
    require_keys(settings, settings_of(kind, vocabulary[kind][name]), name, line)
    return name, settings, line


def validate_settings(
    vocabulary: Vocabulary, expected: dict[str, Setting], given: Any, owner: str, line: int | None
) -> dict[str, Any]:
    """Returns `given` with each value checked and converted. A null stands for the default."""
    values = {
        key: validate(expected[key].type, given, key, owner, line, vocabulary) for key in given
    }
    return {
        key: value
        for key, value in values.items()
        if value is not None or expected[key].parameter.default not in (False, ())
    }


def _guess_type(parameter: inspect.Parameter, is_time: bool) -> Any:
    """For an argument with no annotation, goes by its name or its default."""
    if parameter.name == "where":
        return AnySelector
    if parameter.name in RESULTS:
        return RESULTS[parameter.name]
    default = type(parameter.default)
    if default in (bool, str) or kind_of(default):
        return default
    if is_time or default is float or parameter.name == "sparsity":
        return float
    return int | float if default is int else Any  # `scale=1` may well be given 0.5


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _members(argument)]
    return [annotation, float] if annotation == Schedule else [annotation]


def _union(annotations: Sequence[Any], is_time: bool) -> Any:
    """Returns the pydantic type for YAML that stands for a value of any of these annotations."""
    members = [member for annotation in annotations for member in _members(annotation)]
    if Any in members:
        return Any
    # Calls come first, as one also looks like a string or a mapping.
    members.sort(key=lambda member: kind_of(member) is None)
    types = [one for member in members if (one := _member_type(member, is_time)) is not None]
    return functools.reduce(operator.or_, types) if types else _PYTHON_ONLY


def _member_type(annotation: Any, is_time: bool) -> Any:
    """Returns the pydantic type for one member of a union, or None if YAML cannot express it."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind := kind_of(annotation):
        return call_type(kind)
    if annotation in (int, float):
        return _TIME if is_time else Whole if annotation is int else Real
    if annotation in (bool, str, NoneType) or origin is Literal:
        return annotation
    if annotation is Tensor:
        return _ARRAY
    if annotation is AnySelector:
        return _SELECTOR
    inner = tuple(_union([one], is_time) for one in arguments if one is not ...)
    if origin in (dict, Mapping):
        return GenericAlias(dict, inner or (Any, Any))
    if origin is tuple and inner and ... not in arguments:
        return GenericAlias(tuple, inner)
    if origin in (list, tuple, Sequence):
        return GenericAlias(list, inner or (Any,))
    return None


def _custom(validator: Callable[..., Any], schema: dict[str, Any]) -> Any:
    return Annotated[Any, PlainValidator(validator), WithJsonSchema(schema)]


@functools.cache
def call_type(kind: str) -> Any:
    def mark(node: Any, info: ValidationInfo) -> Call:
        assert info.context is not None
        if not _is_call(kind, info.context[kind], node):
            raise ValueError(f"a {kind}")
        return Call(kind, node)

    return _custom(mark, {REFERENCE: kind})


def _is_call(kind: str, functions: Functions, node: Any) -> bool:
    """Tells a call, even a misspelt one, from a glob and from a mapping of selectors to values."""
    if isinstance(node, str):
        return node in functions or (kind not in ("selector", "schedule") and node != "")
    if not isinstance(node, dict) or kind in ("link", "selector", "solver"):
        return isinstance(node, dict)
    if len(node) != 1:
        return False
    ((key, value),) = node.items()
    is_word = isinstance(key, str) and re.fullmatch(r"\w+", key) is not None
    has_settings = isinstance(value, dict) and not any(inner in functions for inner in value)
    return key in functions or (is_word and has_settings)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53


def _time(node: Any) -> Time:
    parts = node if isinstance(node, dict) else {"steps": node}
    if not parts or set(parts) - {"epochs", "steps"} or not all(map(_is_number, parts.values())):
        raise ValueError(
            "a time, but is no number of steps or epochs, nor like {epochs: 2, steps: 1}"
        )
    return Time(node)


@dataclass(frozen=True)
class Array:
    """Validated lists of numbers that are still to become a tensor."""

    values: list[Any]


def _array(node: Any) -> Array:
    if not isinstance(node, list):
        raise ValueError("")  # its union's other members say what is expected
    for item in node:
        if not _is_number(item):
            _array(item)
    return Array(node)


def _selector(node: Any) -> Any:
    if isinstance(node, list):
        return [_selector(item) for item in node]
    if not isinstance(node, str | dict):
        raise ValueError("a name or a pattern, in quotes if it looks like a number")
    return Call("selector", node) if isinstance(node, dict) else node


def _python_only(node: Any) -> NoReturn:
    raise ValueError("a Python object. Call it in a function that you pass to load in functions=")


_TIME = _custom(_time, {REFERENCE: "time"})
_ARRAY = _custom(_array, {"type": "array"})
_SELECTOR = _custom(_selector, {"anyOf": [{"type": ["string", "array"]}, {REFERENCE: "selector"}]})
_PYTHON_ONLY = _custom(_python_only, {"not": {}})
