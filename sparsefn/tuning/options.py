"""What a layer may become, and the recipe for one choice of each."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsefn import formats
from sparsefn.base.layout import Layout
from sparsefn.export.integers import is_integer
from sparsefn.formats.format import Format
from sparsefn.formats.packing import bytes_for
from sparsefn.recipes.documents import call
from sparsefn.recipes.recipe import VERSION, Recipe

integer = formats.integer
FOR_SIZE = (
    integer(2, symmetric=False, group=64),
    *(integer(bits, group=group) for bits in (3, 4) for group in (None, 128, 64)),
    integer(5, group=128),
    integer(6),
    integer(8),
    None,
)
FOR_SPEED = (integer(4, group=64), integer(8), None)


class Option(NamedTuple):
    sparsity: float
    format: Format | None
    activations: Format | None = None

    @property
    def name(self) -> str:
        parts = [f"{self.sparsity:.0%} sparse"] * bool(self.sparsity)
        parts += [self.format.name if self.format else "float"]
        return ", ".join(parts + ([f"{self.activations.name} inputs"] if self.activations else []))

    def bytes(self, leaf: Tensor, layout: Layout) -> int:
        kept = leaf.numel() - round(self.sparsity * leaf.numel()) if self.sparsity else None
        return bytes_for(leaf.shape, leaf.dtype, kept, self.format, layout)

    def header(self, name: str) -> int:
        """About the bytes that it adds to a file's header, the recipe's included."""
        parts = bool(self.sparsity) + (len(self.format.grid_keys) if self.format else 0)
        settings = (100 + len(name)) * bool(self.sparsity) + (330 + len(name)) * bool(self.format)
        return settings + parts * (90 + 2 * len(name))


def options_of(
    sparsities: Sequence[float], choices: Sequence[Format | None], activations: Format | None
) -> list[Option]:
    """Inputs are rounded where an int8 kernel could then run the layer."""
    for format in filter(None, choices):
        format.recipe_call()  # which refuses a format that no recipe can name, before any trial

    def inputs(format: Format | None) -> Format | None:
        return activations if format and is_integer(format) and format.group is None else None

    return [Option(float(s), f, inputs(f)) for s, f in itertools.product(sparsities, choices)]


def recipe_for(chosen: Mapping[str, Option], tables: set[str], solver: Any) -> Recipe:
    """`tables` are embeddings, which no solver rounds, so their scales are searched for."""
    pruned, rounded = collections.defaultdict(list), collections.defaultdict(list)
    for name, option in chosen.items():
        if option.sparsity:
            pruned[option.sparsity].append(name)
        if option.format:
            rounded[
                option.format, None if name in tables else option.activations, name in tables
            ].append(name)
    links = [
        call("prune", where=call("weights", include=names), sparsity=s)
        for s, names in sorted(pruned.items())
    ]
    links += [
        call(
            "quantize",
            where=call("weights", include=names),
            format=_named(format),
            activations=inputs and _named(inputs),
            scales="least_squares" if table else None,
        )
        for (format, inputs, table), names in rounded.items()
    ]
    return Recipe({"sparsefn": VERSION, "solver": solver, "chain": links})


def _named(format: Format) -> Any:
    function, arguments = format.recipe_call()
    return call(function, **arguments) if arguments else function
