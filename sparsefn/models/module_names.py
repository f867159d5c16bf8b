"""Choosing a model's submodules by name, with the patterns that choose leaves."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from torch import nn

from sparsefn.base.selectors import matching_names
from sparsefn.base.validation import format_names


def select_modules(
    model: nn.Module, patterns: str | Sequence[str], *, outermost: bool = False
) -> list[str]:
    """The paths of the submodules that match, in the model's order. Each pattern must match one.

    A module that is registered twice answers to both names. With `outermost`, a match inside another
    match is left out.
    """
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    given = [patterns] if isinstance(patterns, str) else patterns
    if not given or not isinstance(given, Sequence) or not all(isinstance(p, str) for p in given):
        raise ValueError(
            f"layers are named by a glob, a 're:' pattern or a list of these, not {patterns!r}"
        )
    found: set[str] = set()
    for pattern in given:
        if not (matches := matching_names(pattern, tuple(paths))):
            close = difflib.get_close_matches(pattern.removeprefix("re:"), paths, cutoff=0.4)
            raise ValueError(
                f"{pattern!r} matches no submodule of {type(model).__name__}. "
                f"Choose among {format_names(close or paths, 8)}."
            )
        found.update(matches)
    inside = tuple(f"{path}." for path in found) if outermost else ()
    return [path for path in paths if path in found and not path.startswith(inside)]


def block_of(name: str) -> str:
    """A leaf's name up to its first number, such as "model.layers.3."."""
    found = re.match(r"(.*?\.)?\d+\.", name)
    return found[0] if found else name
