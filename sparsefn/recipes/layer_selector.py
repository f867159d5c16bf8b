"""Choosing weights by their layers' names and classes, as other libraries' recipes do."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, is_matrix
from sparsefn.base.validation import format_names
from sparsefn.models.weights import weights
from sparsefn.recipes.errors import RecipeError, unknown_name


class SkipLink(RecipeError):
    """Leaves a link out of the chain, as when its optional selector is empty."""


def layers(
    model: nn.Module,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    *,
    within: str | Sequence[str] | None = None,
    kinds: str | Sequence[str] | None = None,
    vectors: bool = False,
    divisible: Sequence[int] | None = None,
    optional: bool = False,
) -> Weights:
    """Selects weights by the names and classes of their layers.

    Each entry is a class's name, or a glob or "re:" pattern for a leaf or any module around it.

    Args:
        model: the module to select from.
        include: each entry must match something, unless the selector is `optional`.
        exclude: leaves to leave out. An entry may match nothing.
        within: a leaf must also match one of these.
        kinds: only the weights of layers whose class, or a base class, has one of these in its name.
        vectors: take biases and norms too.
        divisible: only weights whose outputs and inputs these two numbers divide.
        optional: if nothing is selected, the link is left out.
    """
    layouts = weights(model, include="*")
    modules = dict(model.named_modules(remove_duplicate=False))
    kinds = [kinds] if isinstance(kinds, str) else kinds
    aliases: dict[Any, list[str]] = {}
    for name, leaf in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(leaf, []).append(name)
    known: dict[str, set[Tensor]] = {}  # the leaves that each path and each class stands for
    classes: dict[str, set[Tensor]] = {}
    for leaf, names in aliases.items():
        for name in names:
            for path in _paths(name):
                known.setdefault(path, set()).add(leaf)
                for kind in _classes(modules[path]) if path in modules else ():
                    classes.setdefault(kind, set()).add(leaf)

    def matched(entries: str | Sequence[str], strict: bool = False) -> set[Tensor]:
        found: set[Tensor] = set()
        for entry in [entries] if isinstance(entries, str) else entries:
            if entry in known:
                own = [known[entry]]
            else:
                match = _compiled(entry).match
                own = [leaves for path, leaves in known.items() if match(path)]
            own += [classes[entry]] if entry in classes else []
            if strict and not own:
                raise unknown_name("leaf or layer of this model", entry, [*known, *classes], None)
            found.update(*own)
        return found

    def fits(name: str, leaf: Tensor) -> bool:
        holders = [
            modules[alias.rpartition(".")[0]]
            for alias in aliases[leaf]
            if "weight" in alias.rpartition(".")[2]
        ]
        sizes = layouts.layout_of(name).features(leaf.shape) if leaf.ndim else ()
        return (
            (is_matrix(leaf) or (vectors and leaf.is_floating_point() and leaf.ndim > 0))
            and (kinds is None or any(k in c for k in kinds for m in holders for c in _classes(m)))
            and not any(size % unit for size, unit in zip(sizes, divisible or (), strict=False))
        )

    chosen = set(aliases) if include is None else matched(include, strict=not optional)
    chosen = (chosen if within is None else chosen & matched(within)) - matched(exclude)
    found: dict[str, Layout] = {
        name: layouts.layout_of(name)
        for name, leaf in model.named_parameters()
        if leaf in chosen and fits(name, leaf)
    }
    if not found and optional:
        raise SkipLink("an optional selector chose nothing")
    if not found:
        raise ValueError(
            f"no weight is left of {format_names(include or ['the model'])}. Use the model that it is for."
        )
    return Weights(found)


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
    except re.error as error:
        raise ValueError(f"{entry!r} is not a valid regular expression: {error}") from None


def _paths(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)][::-1]


def _classes(module: nn.Module) -> list[str]:
    if type(module).__name__ == "Conv1D":  # GPT-2's, which is a linear layer
        return ["Conv1D", "Linear"]
    own = [kind.__name__ for kind in type(module).__mro__[:-2] if kind.__name__ != "Sequential"]
    return [*own, "Linear"] if isinstance(module, nn.MultiheadAttention) else own
