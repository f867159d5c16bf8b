"""The names of activations. A site belongs to a weight: its layer's, or the last one before it.

fc.weight                  the layer's input
fc.weight:output           its output
fc.weight:add0             the result of the first residual add after it
fc.weight:add0.left        and an operand of that; likewise matmul0, relu0 and batch_norm0
"""

from __future__ import annotations

from collections.abc import Container


def site_at(weight: str, place: str) -> str:
    return weight if place == "input" else f"{weight}:{place}"


def locate(site: str, weights: Container[str]) -> tuple[str, str]:
    """A site's weight, and its place there."""
    if site in weights:
        return site, "input"
    weight, _, place = site.rpartition(":")
    return weight, place
