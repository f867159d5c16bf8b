"""Choosing leaves: by glob, regular expression, function, or the layers of a model."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves, Tree, named
from sparsefn.base.validation import format_names
from sparsefn.torch_compat.tracing import constant_when_traced


class Weights(Mapping[str, Layout]):
    """A selector that lists its leaves by name, each with its layout. It is a read-only mapping.

    `sf.weights(model)` makes one from a model's layers. Write your own for a layer that it does not
    know.

    Args:
        layouts: an `sf.Layout` for the exact name of each leaf.
        optional: names that a state may have been made without. If it has none of them, it goes on
            without them.

    >>> where = sf.Weights({"proj": sf.Layout(transposed=True)})
    >>> params, _ = sf.oneshot(sf.prune(where, 0.5), {"proj": torch.randn(4, 8)})
    >>> sf.sparsity(params, where)
    0.5
    """

    def __init__(self, layouts: Mapping[str, Layout], optional: Collection[str] = ()) -> None:
        self._layouts, self._optional = dict(layouts), tuple(optional)
        for name, layout in self._layouts.items():
            if not isinstance(layout, Layout):
                raise ValueError(
                    f"sf.Weights takes a layout for each name, and {name!r} has a "
                    f"{type(layout).__name__}. Give it sf.Layout(), or use sf.weights(model)."
                )

    def __getitem__(self, name: str) -> Layout:
        return self._layouts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def layout_of(self, name: str) -> Layout:
        """Looks up the layout of any leaf, selected or not.

        Args:
            name: the leaf's name.

        Returns:
            Its layout, or PyTorch's `[out, in, *kernel]` if it is not selected.
        """
        return self._layouts.get(name, Layout())

    def __hash__(self) -> int:
        return hash(frozenset(self._layouts))

    def __repr__(self) -> str:
        return f"Weights({format_names(self)})"


Selector: TypeAlias = "str | Weights | Callable[[str, Tensor], bool] | Sequence[Selector]"


@constant_when_traced
def matching_names(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """The names that equal `pattern`, or match it as a glob or after "re:" as a regular expression."""
    if not pattern.startswith("re:"):
        return tuple(n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern))
    try:
        return tuple(name for name in names if re.match(pattern[3:], name))
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from None


def is_matrix(leaf: Tensor) -> bool:
    return leaf.is_floating_point() and leaf.ndim >= 2


def select(
    where: Selector,
    leaves: Leaves,
    *,
    matrices: bool = False,
    earlier: Collection[str] | None = None,
) -> dict[str, Layout]:
    """The chosen leaves with their layouts, in the order of `leaves`.

    Args:
        where: the selector. It is an error if it chooses nothing.
        leaves: what it chooses from.
        matrices: patterns match only floating leaves of two or more dimensions.
        earlier: what was chosen at `init`. Functions are not asked again, because their answer
            may depend on values that training has changed.
    """
    found: dict[str, Layout] = {}
    if isinstance(where, Weights):
        found = where._layouts
        if (
            where._optional
            and earlier is not None
            and not any(n in earlier for n in where._optional)
        ):
            found = {name: layout for name, layout in found.items() if name not in where._optional}
        if missing := [name for name in found if name not in leaves]:
            raise ValueError(
                f"the selector names {format_names(missing)}, which the parameters lack"
                f"{_suggest_names(missing[0], leaves)}. Take sf.weights and sf.params from one model."
            )
    elif isinstance(where, str):
        names = matching_names(where, tuple(leaves))
        found = {name: Layout() for name in names if not matrices or is_matrix(leaves[name])}
        if names and not found:
            raise ValueError(
                f"{where!r} matches only {format_names(names)}, and only floating leaves of two or "
                "more dimensions can be selected by a pattern. Name a weight matrix."
            )
    elif isinstance(where, (list, tuple)):
        for part in where:
            layouts = select(part, leaves, matrices=matrices, earlier=earlier)
            found = {**found, **layouts} if isinstance(part, Weights) else {**layouts, **found}
    elif callable(where) and not isinstance(where, torch.nn.Module):
        found = {
            name: Layout()
            for name, leaf in leaves.items()
            if (where(name, leaf) if earlier is None else name in earlier)
        }
    else:
        raise TypeError(
            "a selector is sf.weights(model), a glob, a 're:' pattern, a function "
            f"(name, leaf) -> bool, or a list of these, not {type(where).__name__}"
        )
    if not found:
        hint = _suggest_names(where, leaves) if isinstance(where, str) else ""
        raise ValueError(
            f"the selector {where!r} matches no leaf{hint}. Choose among {format_names(leaves, 8)}."
        )
    return {name: found[name] for name in leaves if name in found}


def select_weights(
    where: Selector, leaves: Leaves, earlier: Collection[str] | None = None
) -> dict[str, Layout]:
    """The leaves that a pruner or a quantizer works on."""
    layouts = select(where, leaves, matrices=True, earlier=earlier)
    for name in layouts:
        if not leaves[name].is_floating_point() or leaves[name].numel() == 0:
            raise ValueError(
                f"{name!r} is a {leaves[name].dtype} leaf of shape {tuple(leaves[name].shape)}, "
                "with no floating weights to compress. Leave it out of the selector."
            )
    return layouts


def selected(where: Selector, params: Tree, earlier: Collection[str] | None = None) -> Weights:
    """Resolves any selector as `sf.prune` and `sf.quantize` do, for a link of your own.

    Args:
        where: `sf.weights(model)`, a glob, a "re:" pattern, a function `(name, leaf) -> bool`, or a
            list of these. It is an error if it selects nothing.
        params: the parameters, or the leaves that a `finalize` hook is given.
        earlier: the names that were selected at `init`. A function is then not asked again, since
            its answer may depend on values that training has changed.

    Returns:
        The layout of each selected weight, by name.

    >>> list(sf.selected("*", sf.params(torch.nn.Linear(4, 2))))
    ['weight']
    """
    leaves = {
        name: x if isinstance(x, Tensor) else torch.empty(x.shape, dtype=x.dtype, device="meta")
        for name, x in named(params).items()
        if isinstance(getattr(x, "dtype", None), torch.dtype)
    }
    return Weights(select_weights(where, leaves, earlier))


def setting_values(value: object) -> list[Any]:
    """The values of a mapping from selectors, or the one value that all leaves get."""
    return list(value.values()) if isinstance(value, Mapping) else [value]


def partition(
    value: object, leaves: Leaves, *, strict: bool = True, whole: bool = True
) -> list[tuple[Leaves, Any]]:
    """Splits `leaves` among the entries of a mapping from selectors, as `(leaves, value)` pairs.

    A leaf goes to the first entry that matches it. Any `value` that is not a mapping gets all leaves.
    If `strict`, an entry that gets no leaf is an error. If `whole`, so is a leaf that gets no value.
    """
    if not isinstance(value, Mapping):
        return [(leaves, value)]
    parts, remaining = [], leaves
    for where, choice in value.items():
        part = {
            name: leaves[name]
            for name in _names_matching(where, leaves, strict)
            if name in remaining
        }
        if strict and not part:
            raise ValueError(
                f"the entry {where!r} has no effect: earlier entries match all of its leaves, "
                "and the first match wins. Put it before them."
            )
        parts.append((part, choice))
        remaining = {name: leaf for name, leaf in remaining.items() if name not in part}
    if remaining and whole:
        raise ValueError(
            f"the mapping gives no value for {format_names(remaining)}. End it with a '*' entry, "
            "or leave those leaves out of the selector."
        )
    return parts


def _names_matching(where: Selector, leaves: Leaves, strict: bool) -> Collection[str]:
    if isinstance(where, Weights):  # it may name more than the link has selected
        return [name for name in leaves if name in where._layouts]
    if strict:
        return select(where, leaves)
    if isinstance(where, (list, tuple)):
        return [name for part in where for name in _names_matching(part, leaves, strict)]
    if isinstance(where, str):
        return matching_names(where, tuple(leaves))
    return [name for name, leaf in leaves.items() if callable(where) and where(name, leaf)]


def _suggest_names(name: str, leaves: Leaves) -> str:
    if torch.compiler.is_compiling():
        return ""
    close = difflib.get_close_matches(name.removeprefix("re:"), leaves, n=3, cutoff=0.4)
    return f" (the nearest names are {format_names(close)})" if close else ""
