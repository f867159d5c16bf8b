"""The JSON Schema of our format, from the signatures of the functions that a recipe can name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sparsefn.recipes.recipe import VERSION
from sparsefn.recipes.signatures import REFERENCE, Stage, settings_of
from sparsefn.recipes.values import adapter
from sparsefn.recipes.vocabulary import Functions, vocabulary_with
from sparsefn.slimming.removal import Removal


def json_schema(functions: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the JSON Schema of our format, with which an editor completes and checks recipes.

    Args:
        functions: your own functions by name, as `sf.recipes.load` takes them.

    Returns:
        The schema as a dict, in draft 2020-12. `sparsefn recipe schema` prints it.

    >>> "chain" in sf.recipes.json_schema()["properties"]
    True
    """
    stage = _settings("stage", Stage)
    top = {
        "sparsefn": {"const": VERSION},
        "variables": {"type": ["object", "null"]},
        "optimizer": {REFERENCE: "optimizer"},
        "slim": _settings("slim", Removal),
        "stages": {"type": "array", "items": stage, "minItems": 1},
    }
    number = {"type": "number"}
    definitions = {
        "time": {"anyOf": [number, _record({"epochs": number, "steps": number})]},
        **{kind: _calls(kind, named) for kind, named in vocabulary_with(functions or {}).items()},
    }
    schema: dict[str, Any] = _finish({**_record(top | stage["properties"]), "$defs": definitions})
    schema["$defs"]["expression"] = {"type": "string", "pattern": "^="}
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, "title": "A sparsefn recipe", **schema}


def _calls(kind: str, functions: Functions) -> dict[str, Any]:
    calls = {
        name: {
            "description": (inspect.getdoc(function) or "").partition("\n")[0],
            "anyOf": [_settings(kind, function), {"type": "null"}],
        }
        for name, function in functions.items()
    }
    with_settings = {**_record(calls), "minProperties": 1, "maxProperties": 1}
    return {"anyOf": [{"enum": list(calls)}, with_settings]}


def _settings(kind: str, function: Callable[..., Any]) -> dict[str, Any]:
    settings = settings_of(kind, function)
    record = _record({key: adapter(one.type).json_schema() for key, one in settings.items()})
    required = [key for key, setting in settings.items() if setting.is_required]
    return {
        **record,
        "required": [key for key in required if key not in ("where", "learning_rate")],
    }


def _record(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _finish(node: Any) -> Any:
    """Writes out the references, and lets an expression stand for any value."""
    if isinstance(node, list):
        return [_finish(item) for item in node]
    if not isinstance(node, dict):
        return node
    finished = {key: _finish(value) for key, value in node.items()}
    if isinstance(node.get(REFERENCE), str):
        finished["$ref"] = f"#/$defs/{finished.pop(REFERENCE)}"
    if isinstance(node.get("type"), str | list) and node["type"] != "null" and "$defs" not in node:
        return {"anyOf": [finished, {"$ref": "#/$defs/expression"}]}
    return finished
