"""The JSON Schema of our recipes, from the signatures of the functions that they name."""

from __future__ import annotations

import inspect
from typing import Any

from sparsefn.recipes.recipe import VERSION
from sparsefn.recipes.vocabulary import KIND_OF, KINDS, SUPPLIED, is_time, settings_of

_EXPRESSION = {"type": "string", "pattern": "^="}
_NULL, _NUMBER = {"type": "null"}, {"type": "number"}
_TYPES = {bool: "boolean", int: "number", float: "number"}


def json_schema() -> dict[str, Any]:
    """For editors to complete and check recipes with. `sparsefn recipe schema` prints it."""
    stage = {
        "name": {"type": ["string", "number"]},
        "unit": {"enum": ["steps", "epochs"]},
        "alongside": {"type": "boolean"},
        "length": _reference("time"),
        **{key: _choice("schedule") for key in ("learning_rate", "weight_decay")},
        "solver": _choice("solver"),
        "chain": {"type": "array", "items": _reference("link")},
    }
    top = {
        "sparsefn": {"const": VERSION},
        "variables": {"type": "object"},
        "optimizer": _reference("optimizer"),
        "stages": {"type": "array", "items": _record(stage), "minItems": 1},
    }
    amount = {"anyOf": [_NUMBER, _EXPRESSION]}
    time = {"anyOf": [amount, _NULL, _record({"epochs": amount, "steps": amount})]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A sparsefn recipe",
        **_record({**top, **stage}),
        "$defs": {"time": time, **{kind: _calls(kind) for kind in KINDS}},
    }


def _calls(kind: str) -> dict[str, Any]:
    functions = {}
    for name, function in KINDS[kind].items():
        settings = {k: p for k, p in settings_of(function).items() if k not in SUPPLIED}
        record = _record({key: _setting(kind, name, p) for key, p in settings.items()})
        record["required"] = [
            k
            for k, p in settings.items()
            if p.default is p.empty and k not in ("where", "learning_rate")
        ]
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        functions[name] = {"description": summary, "anyOf": [record, _NULL]}
    one = {**_record(functions), "minProperties": 1, "maxProperties": 1}
    return {"anyOf": [{"enum": list(functions)}, one, _EXPRESSION]}


def _setting(kind: str, function: str, setting: inspect.Parameter) -> dict[str, Any]:
    if is_time(kind, function, setting.name):
        return {"anyOf": [_reference("time"), {"type": "array", "items": _reference("time")}]}
    if setting.name in KIND_OF:
        return _choice(KIND_OF[setting.name])
    known = _TYPES.get(type(setting.default))
    return (
        {"anyOf": [{"type": [known, "null"]}, _EXPRESSION]} if known and kind != "schedule" else {}
    )


def _choice(kind: str) -> dict[str, Any]:
    if kind == "selector":
        return {"anyOf": [_reference(kind), {"type": ["string", "array"]}]}
    one: list[Any] = [_reference(kind), _NULL, *([_NUMBER] if kind == "schedule" else [])]
    many = {"type": ["object", "array"], "additionalProperties": {"anyOf": one}}
    return {"anyOf": [*one, many]}


def _record(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}
