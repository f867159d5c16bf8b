"""The sparsities and formats that a layer may take, and the recipe for one choice per layer."""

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
from sparsefn.quantization.quantize import Dynamic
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
FOR_TARGET = (integer(8), None)
UINT8 = integer(8, symmetric=False)


class Option(NamedTuple):
    """A sparsity and formats for one layer. Its repr is part of a stored search's fingerprint."""

    sparsity: float
    format: Format | None
    activations: Format | None = None
    dynamic: Dynamic = None

    def __repr__(self) -> str:
        fields = [f"{key}={value!r}" for key, value in self._asdict().items()]
        return f"Option({', '.join(fields if self.dynamic else fields[:3])})"

    @property
    def with_float_input(self) -> Option:
        return Option(self.sparsity, self.format)

    def bytes(self, leaf: Tensor, layout: Layout) -> int:
        kept = leaf.numel() - round(self.sparsity * leaf.numel()) if self.sparsity else None
        return bytes_for(leaf.shape, leaf.dtype, kept, self.format, layout)

    def header(self, name: str) -> int:
        """Estimates the bytes that this option adds to the header of a file, recipe included."""
        parts = bool(self.sparsity) + (len(self.format.grid_keys) if self.format else 0)
        settings = (100 + len(name)) * bool(self.sparsity) + (330 + len(name)) * bool(self.format)
        return settings + parts * (90 + 2 * len(name))


def options_of(
    sparsities: Sequence[float],
    choices: Sequence[Format | None],
    activations: Sequence[Format | None],
    dynamic: Dynamic = None,
) -> list[Option]:
    """Returns every pair of a sparsity and a format, with each of `activations` where a kernel fits.

    With `dynamic`, inputs of up to 8 bits are offered with such scales too.
    """
    for format in filter(None, [*choices, *activations]):
        format.recipe_call()  # which refuses a format that no recipe can name, before any trial

    inputs: list[tuple[Format | None, Dynamic]] = [(format, None) for format in activations]
    inputs += [(format, dynamic) for format in activations if dynamic and is_integer(format)]
    return [
        Option(float(sparsity), format, *one)
        for sparsity, format in itertools.product(sparsities, choices)
        for one in (
            inputs if format and is_integer(format) and not format.group else [(None, None)]
        )
    ]


def recipe_for(
    chosen: Mapping[str, Option], embeddings: set[str], solver: Any, may_float: bool = True
) -> Recipe:
    """Writes one option per layer as a recipe. No solver rounds embeddings, so they search for scales."""
    pruned, rounded = collections.defaultdict(list), collections.defaultdict(list)
    for name, (sparsity, format, inputs, dynamic) in chosen.items():
        if sparsity:
            pruned[sparsity].append(name)
        if format:
            rounding = (None, None) if name in embeddings else (inputs, dynamic)
            rounded[format, *rounding, name in embeddings].append(name)
    if embeddings.issuperset(itertools.chain(*pruned.values(), *rounded.values())):
        solver = "nearest"  # any other would have nothing to solve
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
            dynamic=dynamic,
            scales="least_squares" if is_embedding else input_scales(inputs, may_float),
        )
        for (format, inputs, dynamic, is_embedding), names in rounded.items()
    ]
    named = {} if solver is None else {"solver": solver}
    return Recipe({"sparsefn": VERSION, **named, "chain": links})


def input_scales(inputs: Format | None, may_float: bool) -> str | None:
    """The scales to name, if any. With none, calibration may leave a few inputs in float."""
    if may_float or inputs is None:
        return None
    return "least_squares" if inputs.bits <= 8 else "min_max"


def _named(format: Format) -> Any:
    function, arguments = format.recipe_call()
    return call(function, **arguments) if arguments else function
