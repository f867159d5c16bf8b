"""What importers share: reading one modifier's settings by type, and writing the links it becomes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from sparsefn.recipes.documents import Map, call, line_of, require_keys, scalar
from sparsefn.recipes.errors import RecipeError, unknown_name
from sparsefn.recipes.values import Real, Whole, validate

T = TypeVar("T")
_REQUIRED: Any = object()


def _unquote(value: Any) -> Any:
    """Other libraries' files may put a number in quotes."""
    if not isinstance(value, str):
        return value
    if value.startswith("="):
        raise ValueError("known by now. Pass its variables when you load the recipe")
    return scalar(value) if type(scalar(value)) in (int, float) else value


def _as_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return [str(n) if type(n) is int else n for n in names] if isinstance(names, list) else names


Number = Annotated[Annotated[int, Field(strict=True)] | Real, BeforeValidator(_unquote)]
Integer = Annotated[Whole, BeforeValidator(_unquote)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Names = Annotated[list[str], BeforeValidator(_as_names)]


class Modifier:
    """The settings of one modifier or pruner. Each is among `known`, and is read as some type.

    Every reader takes a default for a setting that is absent or null. Without one, it is required.
    """

    def __init__(self, name: str, settings: Any, known: str, line: int | None = None) -> None:
        settings = Map((), line) if settings is None else settings
        require_keys(settings, known.split(), name, line)
        self.name, self.settings, self.known = name, settings, known.split()
        self.line = line or line_of(settings)

    def has(self, key: str) -> bool:
        return self.settings.get(key) not in (None, "None", "null")

    def get(self, key: str, expected: Any, default: Any = _REQUIRED) -> Any:
        if self.has(key):
            return validate(expected, self.settings, key, self.name, self.line)
        if default is _REQUIRED:
            raise RecipeError(f"{self.name} needs the setting {key!r}", self.line)
        return default

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, Number, default)

    def time(self, key: str, default: Any = None) -> Any:
        """Reads a moment or a period. A negative one stands for the default."""
        if str(self.settings.get(key)).startswith("="):  # it waits for the caller's variables
            return self.settings[key]
        return default if self.number(key, -1) < 0 else self.number(key)

    def names(self, key: str, default: Any = _REQUIRED) -> Any:
        """Reads a name or a list of names, which may be empty only if the default is."""
        names = self.get(key, Names, default)
        if names == [] and default != []:
            raise self.error(key, "is empty, so it selects nothing. Name what it is for.")
        return names

    def one_of(self, key: str, names: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, Any, default)
        if isinstance(value, list | dict) or value not in names:
            raise unknown_name(f"{key} that sparsefn has", value, names, self.line_of(key))
        return value

    def among(self, key: str, choices: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """Reads one of the keys of `choices`, and returns its value."""
        return choices[self.one_of(key, choices, default)]

    def part(self, key: str, known: str) -> Modifier:
        """Reads a setting that holds settings of its own."""
        return Modifier(key, self.get(key, Any, None), known, self.line_of(key))

    def refuse(self, keys: str, reason: str) -> None:
        """Refuses any of these settings that is switched on, as it would be ignored."""
        for key in keys.split():
            if self.has(key) and self.settings[key]:
                raise self.error(key, f"cannot be followed: {reason}")

    def line_of(self, key: str) -> int | None:
        return line_of(self.settings, key) or self.line

    def error(self, key: str, problem: str) -> RecipeError:
        return RecipeError(f"{key} of {self.name} {problem}", self.line_of(key))

    def link(self, function: str, /, **settings: Any) -> Map:
        return Map(call(function, **settings), self.line)


def layers(include: Any = None, exclude: Any = None, **options: Any) -> Any:
    """Writes a call of the `layers` selector, without the settings that are empty."""
    settings = {"include": include, "exclude": exclude, **options}
    return call("layers", **{key: value or None for key, value in settings.items()})


def after(epochs: Any) -> dict[str, Any]:
    """Returns the time that is one update past a moment."""
    return {"epochs": epochs, "steps": 1}
