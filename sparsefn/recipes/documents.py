"""YAML as plain data that remembers its lines. No tag builds anything, and every size has a limit."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import yaml

MOST_BYTES, MOST_DEPTH, MOST_VALUES = 2**21, 32, 200_000

_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
_PLAIN_TAGS = (
    "!",
    *(f"tag:yaml.org,2002:{kind}" for kind in ("map", "seq", "int", "float", "bool", "null")),
)
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class RecipeError(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"line {line}: {problem}")
        self.line = line


class Map(dict[Any, Any]):
    """A mapping with its tag, its line, and the line of each key."""

    def __init__(self, items: Any = (), line: int | None = None, tag: str | None = None) -> None:
        super().__init__(items)
        self.line, self.tag = line, tag
        self.lines: dict[Any, int | None] = {}


def holding(node: Any, items: Any) -> Map:
    """Other items, from the same place as `node`."""
    found = Map(items, getattr(node, "line", None), getattr(node, "tag", None))
    found.lines = dict(getattr(node, "lines", {}))
    return found


def line_of(node: Any, key: Any = None) -> int | None:
    return node.lines.get(key, node.line) if isinstance(node, Map) else None


def unknown(what: str, name: Any, known: Collection[str], line: int | None) -> RecipeError:
    folded = {other.casefold(): other for other in known}
    close = difflib.get_close_matches(str(name)[:100].casefold(), folded, 1, 0.0)
    hint = f"The nearest name is {folded[close[0]]!r}." if close else "There are none."
    return RecipeError(f"{str(name)[:100]!r} is no {what}. {hint}", line)


def require_keys(node: Any, known: Collection[str], owner: str, line: int | None = None) -> None:
    if not isinstance(node, dict):
        raise RecipeError(f"{owner} must be a mapping of settings, not {str(node)[:60]!r}", line)
    for key in node:
        if key not in known:
            raise unknown(f"setting of {owner}", key, known, line_of(node, key) or line)


@contextlib.contextmanager
def located(line: int | None, owner: str) -> Iterator[None]:
    """Give a line to whatever a wrong value causes."""
    try:
        yield
    except RecipeError as error:
        if error.line is not None or line is None:
            raise
        raise type(error)(str(error), line) from None
    except ValueError as error:
        raise RecipeError(f"in {owner}, {error}", line) from error
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise RecipeError(
            f"a setting of {owner} has the wrong type or is missing ({error})", line
        ) from error


def parse(text: str, overrides: Mapping[str, Any] | None = None) -> Any:
    """The first document. A repeated key takes its last value, and `1e-7` is a number.

    An alias of a variable that is among `overrides` stands for its new value.
    """
    if len(text) > MOST_BYTES:
        raise RecipeError(f"it is longer than {MOST_BYTES:,} characters, the limit for a recipe")
    try:
        return _Reader(yaml.parse(text, _PARSER), overrides or {}).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise RecipeError(f"this is not valid YAML: {problem}", mark and mark.line + 1) from None
    except UnicodeError:
        raise RecipeError("it is not text") from None


def plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    return [plain(item) for item in node] if isinstance(node, list | tuple) else node


def dump(data: Any) -> str:
    return yaml.dump(
        plain(data),
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=None,
        width=100,
        allow_unicode=True,
    )


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, None if scalar(data) is data else "'"
        )


_Dumper.add_representer(str, _Dumper.represent_str)


def scalar(text: str) -> Any:
    """What unquoted text stands for."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)


class _Reader:
    def __init__(self, events: Iterator[Any], overrides: Mapping[str, Any]) -> None:
        self.events, self.overrides, self.values = events, overrides, 0
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # each with its size and depth
        self.deepest = 0

    def document(self) -> Any:
        found = [self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        found = [document for document in found if document is not None]
        if len(found) > 1:
            raise RecipeError("it holds several YAML documents. Keep one.", line_of(found[1]))
        return found[0] if found else None

    def node(self, event: Any, depth: int) -> Any:
        line, before = event.start_mark.line + 1, self.values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise RecipeError(f"the alias *{event.anchor} is not defined above it", line)
            value, size, height = self.anchors[event.anchor]
            self._count(size, depth + height, line)
            return value
        outer, self.deepest = self.deepest, depth
        self._count(1, depth, line)
        value = self._built(event, depth, line)
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before, self.deepest - depth
        self.deepest = max(outer, self.deepest)
        return value

    def _built(self, event: Any, depth: int, line: int) -> Any:
        tag = None if event.tag in _PLAIN_TAGS else event.tag
        if tag == "tag:yaml.org,2002:str" and isinstance(event, yaml.ScalarEvent):
            return event.value
        is_map = isinstance(event, yaml.MappingStartEvent)
        if tag and not (
            re.fullmatch(r"![\w.]+", tag) and (is_map or getattr(event, "value", 1) == "")
        ):
            raise RecipeError(
                f"the tag {tag[:80]} is not allowed here: a recipe builds no Python objects", line
            )
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value) // 100, depth, line)
            return (
                Map((), line, tag[1:])
                if tag
                else event.value
                if event.style
                else scalar(event.value)
            )
        if not is_map:
            return [self.node(child, depth + 1) for child in self._children()]
        found, merged = Map((), line, tag and tag[1:]), {}
        for child in self._children():
            key, value = self.node(child, depth + 1), self.node(at := next(self.events), depth + 1)
            if isinstance(key, dict | list):
                raise RecipeError("a key must be a name or a number", child.start_mark.line + 1)
            if (
                depth <= 1
                and key in self.overrides
                and not isinstance(at, yaml.AliasEvent)
                and at.anchor
            ):
                self.anchors[at.anchor] = self.overrides[key], *self.anchors[at.anchor][1:]
            if key == "<<":
                for part in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(part, dict):
                        raise RecipeError("<< merges only mappings", child.start_mark.line + 1)
                    merged.update(part)
            else:
                found[key], found.lines[key] = value, child.start_mark.line + 1
        return holding(found, {**merged, **found}) if merged else found

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _count(self, values: int, depth: int, line: int) -> None:
        self.values, self.deepest = self.values + values, max(self.deepest, depth)
        if depth > MOST_DEPTH:
            raise RecipeError(f"it nests deeper than {MOST_DEPTH} levels, the limit", line)
        if self.values > MOST_VALUES:
            raise RecipeError(
                f"with its aliases it holds over {MOST_VALUES:,} values, the limit", line
            )
