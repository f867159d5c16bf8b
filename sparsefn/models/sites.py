"""The names of activations. A site belongs to a weight: its layer's, or the last one before it.

fc.weight                  the layer's input
fc.weight:output           its output
fc.weight:add0             the result of the first residual add after it
fc.weight:add0.left        and an operand of that; likewise matmul0, relu0 and batch_norm0
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from sparsefn.base.trees import Tree, named
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed


def site_name(weight: str, place: str) -> str:
    return weight if place == "input" else f"{weight}:{place}"


def split_site(site: str, weights: Container[str]) -> tuple[str, str]:
    """A site's weight, and its place there."""
    if site in weights:
        return site, "input"
    weight, _, place = site.rpartition(":")
    return weight, place


def with_activations(
    leaves: dict[str, Compressed], changes: dict[str, Activation]
) -> dict[str, Compressed]:
    """The leaves that own the sites in `changes`, with those added to what they already ship."""
    changed: dict[str, Compressed] = {}
    for site, change in changes.items():
        name, place = split_site(site, leaves)
        leaf = changed.get(name, leaves[name])
        before = vars(leaf.activations.get(place, change))
        parts = {k: v for k, v in vars(change).items() if v is not None}
        activations = {**leaf.activations, place: Activation(**{**before, **parts})}
        changed[name] = replace(leaf, activations=activations)
    return changed


def activation_hooks(tree: Tree) -> dict[str, Activation]:
    return {
        site_name(name, place): activation
        for name, leaf in named(tree).items()
        if isinstance(leaf, Compressed)
        for place, activation in leaf.activations.items()
    }
