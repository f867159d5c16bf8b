"""What importers share: reading one modifier's settings, and writing the calls that it becomes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from sparsefn.recipes.documents import Map, RecipeError, line_of, require_keys, scalar, unknown

T = TypeVar("T")
_REQUIRED: Any = object()


class Modifier:
    """The settings of one modifier or pruner, each of which is among `known`."""

    def __init__(self, name: str, settings: Any, known: str, line: int | None = None) -> None:
        settings = Map((), line) if settings is None else settings
        require_keys(settings, known.split(), name, line)
        self.name, self.settings, self.known = name, settings, known.split()
        self.line = line or line_of(settings)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.settings.get(key)
        if value is not None and value not in ("None", "null"):
            return value
        if default is _REQUIRED:
            raise RecipeError(f"{self.name} needs the setting {key!r}", self.line)
        return default

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        if isinstance(value, str) and type(scalar(value)) in (int, float):  # in quotes
            value = scalar(value)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
            unset = isinstance(value, str) and value.startswith("=")
            fix = "Pass its variables when you load the recipe" if unset else "Write a number"
            raise self.error(key, f"is {str(value)[:60]!r}. {fix}.")
        return value

    def time(self, key: str, default: Any = None) -> Any:
        """A moment or a period. A negative one is the default. An expression may wait for its variables."""
        if str(value := self.get(key, -1)).startswith("="):
            return value
        return default if self.number(key, -1) < 0 else self.number(key)

    def names(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        value = [value] if isinstance(value, str) else value
        if value is not None and not (
            isinstance(value, list) and all(type(x) in (str, int) for x in value)
        ):
            raise self.error(key, "must be a name or a list of names.")
        return value and [str(name) for name in value]

    def among(self, key: str, choices: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        value = self.get(key, default)
        if isinstance(value, list | dict) or value not in choices:
            raise unknown(
                f"{key} that sparsefn has", value, [*map(str, choices)], line_of(self.settings, key)
            )
        return choices[value]

    def error(self, key: str, problem: str) -> RecipeError:
        return RecipeError(
            f"{key} of {self.name} {problem}", line_of(self.settings, key) or self.line
        )

    def link(self, function: str, /, **settings: Any) -> Map:
        return Map(call(function, **settings), self.line)


def call(function: str, /, **settings: Any) -> Any:
    """`{function: settings}`, less those that are None."""
    return {function: {key: value for key, value in settings.items() if value is not None}}


def layers(include: Any = None, exclude: Any = None, **options: Any) -> Any:
    return call(
        "layers",
        include=include or None,
        exclude=exclude or None,
        **{k: v or None for k, v in options.items()},
    )


def after(epochs: Any) -> dict[str, Any]:
    """One update past a moment."""
    return {"epochs": epochs, "steps": 1}
