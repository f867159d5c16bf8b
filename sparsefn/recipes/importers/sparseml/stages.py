"""Finds the variables, stages and modifiers of a SparseML or llm-compressor recipe."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes.documents import Map, line_of, walk, with_items
from sparsefn.recipes.errors import RecipeError, at_line, unknown_name
from sparsefn.recipes.expressions import OURS, SPARSEML, Variables, expressions_in, used_variables
from sparsefn.recipes.importers import llm_compressor
from sparsefn.recipes.importers.settings import Modifier
from sparsefn.recipes.importers.sparseml import learning_rates
from sparsefn.recipes.importers.sparseml import modifiers as tagged
from sparsefn.recipes.recipe import VERSION

_NOTES = ("version", "metadata", "__metadata__", "run_type", "args")


def translate(document: Map, overrides: Map) -> dict[str, Any]:
    """Returns the data of our recipe that does the same."""
    used = used_variables(document, SPARSEML)
    if isinstance(grouped := document.get("stages"), Map):
        document = with_items(
            document, {k: v for k, v in document.items() if k != "stages"} | grouped
        )
    stages = {
        key: value for key, value in document.items() if key not in _NOTES and _is_stage(value)
    }
    if any(_is_group(key, value) for key, value in document.items()):
        stages = {
            "": with_items(document, {k: v for k, v in document.items() if k not in stages}),
            **stages,
        }
    if not stages:
        key = next(iter(document))
        what = "part of a recipe, which needs modifiers or a chain"
        raise unknown_name(what, key, ("modifiers", "chain", "pruning"), line_of(document, key))
    for scope in (document, *stages.values()):
        _refuse_stray_modifiers(scope)
    scopes = {name: {**_variables(document), **_variables(stage)} for name, stage in stages.items()}
    declared = {name for scope in scopes.values() for name in scope}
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
        # An unused variable may be for the trainer, as num_epochs is, unless it is a setting's name.
        for modifier, key in itertools.product(
            modifiers, sorted(overrides.keys() & declared - used)
        ):
            if modifier.has(key) and modifier.settings[key] != overrides[key]:
                raise modifier.error(key, f"does not use the variable {key}. Write eval({key}).")
        for modifier in (m for m in modifiers if re.search("Pruning|KS|SparseGPT", m.name)):
            taken = {key: value for key, value in settings.items() if key in modifier.known}
            modifier.settings.update(variables.resolve(taken))
            unused -= set(taken)
        found.append(_stage(name, modifiers, bool(found), stage.get("run_type")))
    if unused:
        known = [*declared, *tagged.KNOWN["GMPruningModifier"].split()]
        raise unknown_name("variable, and no setting of a pruner", min(unused), known, None)
    deferred = " ".join(expressions_in(found, OURS))
    missing = used & set(re.findall(r"[A-Za-z_]\w*(?![\w(])", deferred))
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
    links = [*tagged.links(old), *llm_compressor.links(new)]
    ends = [m.time(key, 0) for m in old for key in ("start_epoch", "end_epoch")]
    stage = {
        "name": name or None,
        "unit": "epochs",
        "alongside": (follows and run_type is None) or None,  # SparseML's epochs are absolute
        "length": max(ends, default=0) or None,
        **learning_rates.settings(old),
        "solver": llm_compressor.solver(new, links),
        "chain": links,
    }
    return Map(
        {k: v for k, v in stage.items() if v is not None}, modifiers[0].line if modifiers else None
    )


def _read(kind: str, node: Any, line: int | None) -> Modifier:
    known = tagged.KNOWN if getattr(node, "tag", None) else llm_compressor.KNOWN
    name = kind.removeprefix("pytorch.")
    name = tagged.OLDER.get(name, name)
    if name not in known:
        raise unknown_name("modifier that sparsefn has", kind, known, line)
    with at_line(line, name):
        return Modifier(name, node, known[name], line)


def _modifiers(stage: Map) -> Iterator[tuple[str, Any, int | None]]:
    for key, group in stage.items():
        if not _is_group(key, group):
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


def _refuse_stray_modifiers(scope: Map) -> None:
    """Modifiers under a misspelt key would pass for a variable, and never run."""
    for key, value in _variables(scope).items():
        for node in walk({key: value}):
            names = [node.tag] if isinstance(node, Map) and node.tag else []
            names += node if isinstance(node, dict) else []
            if any(str(name).endswith("Modifier") for name in names):
                raise RecipeError(
                    f"{key!r} holds modifiers. Put them in a group whose name contains 'modifiers'.",
                    line_of(scope, key),
                )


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
