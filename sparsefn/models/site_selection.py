"""From `where` and `at`, as users give them, to the sites of activations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector, partition, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.models.graph import Operation, fused_chains
from sparsefn.models.layer_call import factor_positions
from sparsefn.models.sites import split_site

Place = Literal["inputs", "outputs", "adds", "attention", "relus"]
At: TypeAlias = Place | Sequence[Place]
Survey: TypeAlias = Callable[[], list[Operation]]


@dataclass(frozen=True)
class SiteSelection:
    """The activations that a link works on, and the setting that each takes.

    Attributes:
        setting: one value, or a mapping from selector to value. None leaves a layer alone.
        fused: an output is taken after the BatchNorm and ReLU that fuse with it.
    """

    where: Selector
    at: tuple[Place, ...]
    setting: Any
    fused: bool = False

    def find(self, params: Leaves, survey: Survey) -> list[str]:
        layers = self._layers(params, None)
        sites = list(layers) if "inputs" in self.at else []
        if not self.fused and set(self.at) <= {"inputs", "outputs"}:
            sites += [f"{name}:output" for name in layers if "outputs" in self.at]
        elif self.at != ("inputs",):
            operations = survey()
            for place in self.at:
                found = [
                    s for s in self._sites(place, operations) if split_site(s, params)[0] in layers
                ]
                if not found:
                    raise ValueError(
                        f"{format_names(layers)} have no {place}. Leave that out of at=."
                    )
                sites += found
        if not sites:
            raise ValueError(
                "no selected layer has activations to work on: they are embeddings, or their "
                "setting is None. Select linear or convolution layers."
            )
        return list(dict.fromkeys(sites))

    def settings(self, params: Leaves, sites: Collection[str]) -> dict[str, Any]:
        owners = {site: split_site(site, params)[0] for site in sites}
        layers = self._layers(params, owners.values())
        return {site: layers[owner][0] for site, owner in owners.items()}

    def token_axes(self, params: Leaves, sites: Collection[str]) -> dict[str, tuple[int, ...]]:
        """The axes, from the end, that the next product sums over. The first holds the features."""
        located = {site: split_site(site, params) for site in sites}
        layers = self._layers(params, [owner for owner, _ in located.values()])
        return {
            site: (-2 if place.endswith("right") else -1,)
            if place.startswith("matmul")
            else tuple(range(1 + layers[owner][1].stack_axis - params[owner].ndim, 0))
            for site, (owner, place) in located.items()
        }

    def check(self, by_site: str, *others: str) -> Callable[[Leaves, State], str | None]:
        """The `check` of a link whose state has these keys."""
        keys = dict.fromkeys([by_site, *others])
        return lambda params, state: (
            describe_mismatch(state, keys) or self.problem(params, state[by_site])
        )

    def problem(self, params: Leaves, sites: Collection[str]) -> str | None:
        """Why a state with these sites is not this link's, in words that follow "it"."""
        located = [split_site(site, params) for site in sites]
        layers = self._layers(params, [owner for owner, _ in located])
        if strange := [owner for owner, _ in located if owner not in layers]:
            return f"has activations of the unexpected {format_names(strange)}"
        inputs = {owner: None for owner, place in located if place == "input"}
        return describe_mismatch(inputs, layers if "inputs" in self.at else {})

    def _layers(
        self, params: Leaves, earlier: Collection[str] | None
    ) -> dict[str, tuple[Any, Layout]]:
        layouts = select_weights(self.where, params, earlier)
        strict = earlier is None  # later, a function chooses only the layers that have sites
        parts = partition(self.setting, {name: params[name] for name in layouts}, strict=strict)
        chosen = {name: value for part, value in parts for name in part}
        return {
            name: (chosen[name], layout)
            for name, layout in layouts.items()
            if chosen[name] is not None and not layout.lookup
        }

    def _sites(self, place: Place, operations: list[Operation]) -> list[str]:
        chains = fused_chains(operations)
        sites = []
        for operation in operations:
            site, kind = operation.site or "", operation.kind
            result = chains[site][-1].site or "" if self.fused and site in chains else site
            sites += {
                ("inputs", "output"): [operation.weight],
                ("outputs", "output"): [result],
                ("adds", "add"): [f"{site}.left", f"{site}.right", result]
                if self.fused
                else [site],
                ("attention", "matmul"): [f"{site}.left", f"{site}.right"],
                ("relus", "relu"): [site],
            }.get((place, kind), [])
        return sites


def select_sites(where: Selector, at: At, setting: Any, *, fused: bool = False) -> SiteSelection:
    chosen = (at,) if isinstance(at, str) else tuple(at)
    if not chosen or any(place not in get_args(Place) for place in chosen):
        raise ValueError(
            f"at must be one or more of {format_names(get_args(Place), 9)}, not {at!r}"
        )
    return SiteSelection(where, chosen, setting, fused)


def shapes_of(operations: list[Operation]) -> dict[str, tuple[int, ...]]:
    """The shape of each site in the surveyed run."""
    shapes = {}
    for operation in operations:
        if operation.site is None:
            continue
        shapes[operation.site] = operation.shapes[-1]
        left, right = factor_positions(operation.name)
        if operation.kind == "output":
            weight_is_left = operation.operands[left] == operation.weight
            shapes[operation.weight] = operation.shapes[right if weight_is_left else left]
        else:
            shapes[f"{operation.site}.left"] = operation.shapes[left]
            shapes[f"{operation.site}.right"] = operation.shapes[right]
    return shapes


def require_seen(unseen: Sequence[str], weights: Container[str], fix: str) -> None:
    if unseen:
        raise ValueError(
            f"the activations of {format_names(unseen)} were never seen: those layers did not run, got "
            f"no rows or only NaN, or are no linear or convolution layers. {fix}, or leave them out with "
            f"sf.weights(model, exclude={split_site(unseen[0], weights)[0]!r})."
        )
