"""Choosing weights by their layers' names and classes, as other libraries' recipes do."""

from __future__ import annotations

from collections.abc import Sequence, Set

from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Weights, is_matrix
from sparsefn.base.validation import format_names
from sparsefn.models.layer_patterns import LayerIndex, class_names, listed
from sparsefn.models.peft import adapter_parameters
from sparsefn.models.weights import all_weights, require_compressible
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

    Each entry is a class's name, or a glob or "re:" pattern for a leaf or any module around it. PEFT's
    adapters are taken only by an entry of `include` that matches nothing else. An entry that looks
    like a misspelling is an error, if the right spelling would change what is selected.

    Args:
        model: the module to select from.
        include: each entry must match something, unless the selector is `optional`.
        exclude: leaves to leave out. An entry may match nothing.
        within: a leaf must also match one of these.
        kinds: only the weights of layers whose class, or a base class, has one of these in its name.
        vectors: take biases and norms too.
        divisible: only weights whose outputs and inputs these two numbers divide.
        optional: if nothing is selected, the link is left out.

    Returns:
        A selector, as from `sf.weights`.
    """
    layouts, adapters = all_weights(model), adapter_parameters(model)
    index = LayerIndex(model)
    slots, kinds = index.slots, None if kinds is None else listed(kinds)

    def matched(
        entries: str | Sequence[str], strict: bool = False, last: Set[Tensor] = frozenset()
    ) -> set[Tensor]:
        found: set[Tensor] = set()
        for entry in listed(entries):
            matches = index.matched(entry)
            if strict and not matches:
                raise unknown_name("leaf or layer of this model", entry, index.names, None)
            found |= matches - last or matches
        return found

    def fits(name: str, leaf: Tensor) -> bool:
        is_stack = layouts.layout_of(name).stack_axis
        holders = [slot.layer for slot in slots[leaf] if "weight" in slot.key or is_stack]
        sizes = layouts.layout_of(name).features(leaf.shape) if leaf.ndim else ()
        return (
            (is_matrix(leaf) or (vectors and leaf.is_floating_point() and leaf.ndim > 0))
            and (
                kinds is None or any(k in c for k in kinds for m in holders for c in class_names(m))
            )
            and not any(size % unit for size, unit in zip(sizes, divisible or (), strict=False))
        )

    chosen = set(slots) - adapters if include is None else matched(include, not optional, adapters)
    chosen = chosen if within is None else chosen & matched(within)
    excluded = matched(exclude)
    eligible = {
        leaf: name
        for name, leaf in model.named_parameters()
        if leaf in slots and leaf not in excluded and fits(name, leaf)
    }
    found: dict[str, Layout] = {
        name: layouts.layout_of(name) for leaf, name in eligible.items() if leaf in chosen
    }
    for entries, at_stake, fate in (
        (listed(exclude), eligible.keys() & chosen, "compressed"),
        ([*listed(include), *listed(within)], eligible.keys() - chosen - adapters, "missed"),
    ):
        if problem := index.misspelling(entries, at_stake, fate):
            raise RecipeError(problem)
    if not found and optional:
        raise SkipLink("an optional selector chose nothing")
    if not found:
        raise ValueError(
            f"no weight is left of {format_names(include or ['the model'])}. Use the model that it is for."
        )
    require_compressible(model, found)
    return Weights(found)
