"""SparseML's recipes, tagged or not, as ours. This file finds their variables, stages and modifiers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes import sparseml_rates, tagged, untagged
from sparsefn.recipes.arithmetic import SPARSEML, Variables
from sparsefn.recipes.documents import Map, RecipeError, holding, line_of, located, unknown
from sparsefn.recipes.modifiers import Modifier
from sparsefn.recipes.recipe import VERSION

_NOTES = ("version", "metadata", "__metadata__", "run_type", "args")


def translated(document: Map, overrides: Map) -> dict[str, Any]:
    if isinstance(grouped := document.get("stages"), Map):
        document = holding(document, {k: v for k, v in document.items() if k != "stages"} | grouped)
    stages = {
        key: value for key, value in document.items() if key not in _NOTES and _is_stage(value)
    }
    if any(_is_group(key, value) for key, value in document.items()):
        stages = {
            "": holding(document, {k: v for k, v in document.items() if k not in stages}),
            **stages,
        }
    if not stages:
        key = next(iter(document))
        raise unknown(
            "part of a recipe, which needs modifiers or a chain",
            key,
            ("modifiers", "chain", "pruning"),
            line_of(document, key),
        )
    scopes = {name: {**_variables(document), **_variables(stage)} for name, stage in stages.items()}
    declared = {name for scope in scopes.values() for name in scope}
    used = set(re.findall(r"\w+", " ".join(_expressions(document))))
    settings = {key: value for key, value in overrides.items() if key not in declared | used}

    found: list[Map] = []
    unused = set(settings)
    for name, stage in stages.items():
        # The later format may leave all of its variables to the caller.
        deferring = not declared and not any(
            node.tag for _, node, _ in _modifiers(stage) if isinstance(node, Map)
        )
        variables = Variables({**scopes[name], **overrides}, SPARSEML, deferring=deferring)
        modifiers = [
            _read(kind, variables.resolve(node, line), line)
            for kind, node, line in _modifiers(stage)
        ]
        for modifier in (m for m in modifiers if re.search("Pruning|KS|SparseGPT", m.name)):
            taken = {key: value for key, value in settings.items() if key in modifier.known}
            modifier.settings.update(variables.resolve(taken))
            unused -= set(taken)
        found.append(_stage(name, modifiers, bool(found), stage.get("run_type")))
    if unused:
        known = [*declared, *tagged.KNOWN["GMPruningModifier"].split()]
        raise unknown("variable, and no setting of a pruner", min(unused), [*map(str, known)], None)
    missing = used & set(
        re.findall(r"[A-Za-z_]\w*(?![\w(])", " ".join(_expressions(found, "=(.*)")))
    )
    waiting = (
        {"variables": {name: overrides.get(name) for name in sorted(missing)}} if missing else {}
    )
    return {
        "sparsefn": VERSION,
        **waiting,
        **(found[0] if list(stages) == [""] else {"stages": found}),
    }


def _stage(name: Any, modifiers: list[Modifier], follows: bool, run_type: Any) -> Map:
    old = [m for m in modifiers if m.settings.tag]
    new = [m for m in modifiers if not m.settings.tag]
    links = [*tagged.links(old), *untagged.links(new)]
    ends = [m.time(key, 0) for m in old for key in ("start_epoch", "end_epoch")]
    stage = {
        "name": name or None,
        "unit": "epochs",
        "alongside": True
        if follows and run_type is None
        else None,  # SparseML's epochs are absolute
        "length": max(ends, default=0) or None,
        **sparseml_rates.settings(old),
        "solver": untagged.solver(new, links),
        "chain": links,
    }
    return Map(
        {k: v for k, v in stage.items() if v is not None}, modifiers[0].line if modifiers else None
    )


def _read(kind: str, node: Any, line: int | None) -> Modifier:
    known = tagged.KNOWN if getattr(node, "tag", None) else untagged.KNOWN
    name = kind.removeprefix("pytorch.")
    name = tagged.OLDER.get(name, name)
    if name not in known:
        raise unknown("modifier that sparsefn has", kind, known, line)
    with located(line, name):
        return Modifier(name, node, known[name], line)


def _modifiers(stage: Map) -> Iterator[tuple[str, Any, int | None]]:
    for key, group in stage.items():
        if not _is_group(key, group):
            if any(
                isinstance(x, Map) and x.tag
                for x in (group if isinstance(group, list) else [group])
            ):
                raise RecipeError(
                    f"{key!r} holds modifiers, so its name must contain 'modifiers'",
                    line_of(stage, key),
                )
            continue
        for item in group if isinstance(group, list) else [group]:
            if not isinstance(item, Map):
                raise RecipeError(
                    f"{str(item)[:60]!r} in {key} is no modifier", line_of(stage, key)
                )
            if item.tag:
                yield item.tag, item, item.line
            else:
                yield from ((str(kind), node, line_of(item, kind)) for kind, node in item.items())


def _is_group(key: Any, value: Any) -> bool:
    return "modifiers" in str(key) and isinstance(value, list | dict)


def _is_stage(value: Any) -> bool:
    return isinstance(value, Map) and any(_is_group(key, inner) for key, inner in value.items())


def _variables(scope: Map) -> dict[str, Any]:
    return {
        k: v
        for k, v in scope.items()
        if k not in _NOTES and not _is_group(k, v) and not _is_stage(v)
    }


def _expressions(node: Any, syntax: Any = SPARSEML) -> Iterator[str]:
    if isinstance(node, dict | list):
        for child in [*node, *node.values()] if isinstance(node, dict) else node:
            yield from _expressions(child, syntax)
    elif isinstance(node, str) and (found := re.fullmatch(syntax, node)):
        yield found[1]
