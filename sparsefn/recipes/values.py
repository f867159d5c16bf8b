"""The pydantic types of a recipe's plain values, and checking a value against one."""

from __future__ import annotations

import functools
from typing import Annotated, Any

from pydantic import AllowInfNan, BeforeValidator, Strict, TypeAdapter, ValidationError

from sparsefn.recipes.documents import line_of
from sparsefn.recipes.errors import RecipeError


def _whole_float_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Strict, so that True is no number. pydantic's own `bool` reads "off" and "false" as False.
Real = Annotated[float, Strict(), AllowInfNan(False)]
Whole = Annotated[int, Strict(), BeforeValidator(_whole_float_to_int)]

adapter = functools.cache(TypeAdapter)


def validate(
    expected: Any, settings: Any, key: Any, owner: str, line: int | None, context: Any = None
) -> Any:
    """Returns `settings[key]` as the type `expected`, or raises with its line and its name."""
    try:
        return adapter(expected).validate_python(settings[key], context=context)
    except ValidationError as failure:
        errors = failure.errors()
    # Each member of a union reports an error. Those that got furthest into the value explain it.
    paths = [_lines_along(settings[key], error["loc"]) for error in errors]
    longest = max(paths, key=len)
    closest = [error for error, path in zip(errors, paths, strict=True) if path == longest]
    wanted = dict.fromkeys(
        error["msg"]
        .removeprefix("Value error, ")
        .removeprefix("Input should be ")
        .split(", unable")[0]
        .replace("a valid integer", "an integer")
        .replace("a valid ", "a ")
        for error in closest
    )
    lines = [line, line_of(settings, key), *(line for _, line in longest)]
    raise RecipeError(
        f"{key} of {owner} has the wrong type or value: "
        f"{closest[0]['input']!r:.60} should be {' or '.join(filter(None, wanted)) or 'numbers'}.",
        next(filter(None, reversed(lines)), None),
    )


def _lines_along(node: Any, location: tuple[Any, ...]) -> list[tuple[Any, int | None]]:
    """The keys and indices in a pydantic error's location, each with its line."""
    path = []
    for part in location:
        if isinstance(node, dict | list) and part in (
            node if isinstance(node, dict) else range(len(node))
        ):
            path.append((part, line_of(node, part)))
            node = node[part]
    return path
