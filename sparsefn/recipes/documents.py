"""YAML as plain data that remembers its lines. No tag builds anything, and every size has a limit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from sparsefn.recipes.errors import RecipeError, unknown_name

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**21, 32, 200_000

# PyYAML's own resolver follows YAML 1.1, where `2:4` is 124 and `1e-7` is a string.
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
_STRING_TAG = "tag:yaml.org,2002:str"
_PLAIN_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in "map seq int float bool null".split()]
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Map(dict[Any, Any]):
    """A mapping with its tag, its line, and the line of each key."""

    def __init__(self, items: Any = (), line: int | None = None, tag: str | None = None) -> None:
        super().__init__(items)
        self.line, self.tag = line, tag
        self.lines: dict[Any, int | None] = {}
        self.overwritten: list[tuple[Any, Any]] = []  # the earlier items of repeated keys
        self.aliased: set[Any] = set()  # of a whole document: the overrides that reached an alias


class Items(list[Any]):
    """A list with the line of each item."""

    def __init__(self, items: Any = (), lines: Any = ()) -> None:
        super().__init__(items)
        self.line, self.lines = None, dict(enumerate(lines))


def with_items(node: Any, items: Any) -> Map:
    """Returns a mapping of `items` with the tag and the lines of `node`."""
    mapping = Map(items, getattr(node, "line", None), getattr(node, "tag", None))
    mapping.lines = dict(getattr(node, "lines", {}))
    return mapping


def line_of(node: Any, key: Any = None) -> int | None:
    return node.lines.get(key, node.line) if isinstance(node, Map | Items) else None


def walk(node: Any) -> Iterator[Any]:
    """Yields `node` and every key and value inside it."""
    yield node
    if isinstance(node, dict | list):
        for child in [*node, *node.values()] if isinstance(node, dict) else node:
            yield from walk(child)


def require_keys(node: Any, known: Any, owner: str, line: int | None = None) -> None:
    if not isinstance(node, dict):
        raise RecipeError(f"{owner} must be a mapping of settings, not {str(node)[:60]!r}", line)
    for key in node:
        if key not in known:
            raise unknown_name(f"setting of {owner}", key, known, line_of(node, key) or line)


def require_unique_keys(document: Any, *, except_scalars: bool) -> None:
    """Refuses a key that is repeated with another value, as the earlier value would be lost."""
    for node in walk(document):
        for key, earlier in getattr(node, "overwritten", ()):
            if earlier != node[key] and (isinstance(earlier, dict | list) or not except_scalars):
                raise RecipeError(
                    f"the key {key!r} is repeated, which would drop its earlier value. "
                    "Merge the two, or remove one.",
                    line_of(node, key),
                )


def call(function: str, /, **settings: Any) -> Any:
    """Returns `{function: settings}`, without the settings that are None."""
    return {function: {key: value for key, value in settings.items() if value is not None}}


def plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    return [plain(item) for item in node] if isinstance(node, list | tuple) else node


def scalar(text: str) -> Any:
    """Returns the value that unquoted text stands for."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)


def parse(text: str, overrides: Mapping[str, Any] | None = None) -> Any:
    """Returns the one document in `text`. An alias of a variable in `overrides` gets the new value."""
    if len(text) > MAX_BYTES:
        raise RecipeError(f"it is longer than {MAX_BYTES:,} characters, the limit for a recipe")
    try:
        composer, reader, documents = _Composer(text), _Reader(overrides or {}), []
        while composer.check_node():
            if (document := reader.read(composer.get_node(), 0)) is not None:
                documents.append(document)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        if mark and (lines := text.split("\n")[mark.line :]) and lines[0]:
            problem = f"{problem}, in {lines[0][:60]!r}"  # which shows a tab or an invisible space
        raise RecipeError(f"this is not valid YAML: {problem}", mark and mark.line + 1) from None
    except UnicodeError:
        raise RecipeError("it is not text") from None
    if len(documents) > 1:
        raise RecipeError("it holds several YAML documents. Keep one.", line_of(documents[1]))
    if documents and isinstance(documents[0], Map):
        documents[0].aliased = reader.aliased
    return documents[0] if documents else None


def dump(data: Any) -> str:
    try:
        return yaml.dump(
            plain(data),
            Dumper=_Dumper,
            sort_keys=False,
            default_flow_style=None,
            width=100,
            allow_unicode=True,
        )
    except yaml.representer.RepresenterError as error:
        raise RecipeError(
            f"{error.args[-1]!r:.60} cannot be written as YAML. Give plain numbers, strings, lists "
            "and dicts, and name your own functions through functions=."
        ) from None


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_STRING_TAG, data, None if scalar(data) is data else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def _require_limits(values: int, depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise RecipeError(f"it nests deeper than {MAX_DEPTH} levels, the limit", line)
    if values > MAX_VALUES:
        raise RecipeError(f"with its aliases it holds over {MAX_VALUES:,} values, the limit", line)


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """PyYAML's composer, stopped at our limits. A node with no tag in the text has the tag ""."""

    def __init__(self, text: str) -> None:
        super().__init__()
        parser: Any = _PARSER(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event = parser.get_event
        self.values = self.depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        line = event.start_mark.line + 1
        _require_limits(self.values, self.depth, line)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be redefined
        elif event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
            raise RecipeError(f"the alias *{event.anchor} is not defined above it", line)
        self.values, self.depth = self.values + 1, self.depth + 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Reader:
    """Turns nodes into data. It copies each alias, and the copies count toward the limits."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides, self.values = overrides, 0
        self.overridden: dict[
            yaml.Node, Any
        ] = {}  # the name of the variable that each node defines
        self.aliased: set[Any] = set()

    def read(self, node: Any, depth: int) -> Any:
        line, is_scalar = node.start_mark.line + 1, isinstance(node, yaml.ScalarNode)
        self.values += 1 + (len(node.value) // 100 if is_scalar else 0)
        _require_limits(self.values, depth, line)
        if node in self.overridden:
            self.aliased.add(self.overridden[node])
            return self.overrides[self.overridden[node]]
        tag = "" if node.tag in _PLAIN_TAGS else node.tag
        if is_scalar and tag in ("", _STRING_TAG):
            return node.value if tag or node.style else scalar(node.value)
        is_mapping = isinstance(node, yaml.MappingNode) or node.value == ""
        if tag and not (is_mapping and re.fullmatch(r"![\w.]+", tag)):
            raise RecipeError(
                f"the tag {tag[:80]} is not allowed here: a recipe builds no Python objects", line
            )
        if is_mapping:
            return self._fill(Map((), line, tag[1:] or None), node.value, depth)
        lines = [child.start_mark.line + 1 for child in node.value]
        return Items([self.read(child, depth + 1) for child in node.value], lines)

    def _fill(self, mapping: Map, pairs: Any, depth: int) -> Map:
        merged: dict[Any, Any] = {}
        merged_twice: list[tuple[Any, Any]] = []
        for key_node, value_node in pairs:
            key, value = self.read(key_node, depth + 1), self.read(value_node, depth + 1)
            line = key_node.start_mark.line + 1
            if isinstance(key, dict | list):
                raise RecipeError("a key must be a name or a number", line)
            is_alias = value_node.start_mark.index < key_node.start_mark.index
            if depth <= 1 and key in self.overrides and not is_alias:
                self.overridden[value_node] = key
            if key == "<<":
                parts: dict[Any, Any] = {}
                for part in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(part, dict):
                        raise RecipeError("<< merges only mappings", line)
                    parts |= part
                merged_twice += [item for item in merged.items() if item[0] in parts]
                merged |= parts
                continue
            if key in mapping:
                mapping.overwritten.append((key, mapping[key]))
            mapping[key], mapping.lines[key] = value, line
        whole = with_items(mapping, merged | mapping)
        whole.overwritten = mapping.overwritten + [i for i in merged_twice if i[0] not in mapping]
        return whole
