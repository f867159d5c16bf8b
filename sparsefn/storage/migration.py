"""Bringing a tree from an older file up to today's layout."""

from __future__ import annotations

from typing import Any

from sparsefn.base.trees import Tree, open_node

_QUANTIZER_WITH_INPUTS = {"step", "fixed", "weights", "inputs"}


def from_version_1(tree: Tree) -> Tree:
    """In version 1, `quantize` kept the ranges of inputs. Now a link of their own follows it."""
    if (node := open_node(tree)) is None:
        return tree
    children, rebuild = node
    tree = rebuild([from_version_1(child) for _, child in children])
    if type(tree) is not dict:
        return tree
    state: dict[Any, Any] = {}
    count = 0
    for key, own in tree.items():
        state[key] = own
        is_quantizer = str(key).startswith("quantize") and isinstance(own, dict)
        if is_quantizer and set(own) == _QUANTIZER_WITH_INPUTS:
            state[f"quantize_activations_{count}" if count else "quantize_activations"] = {
                "step": own["step"].clone(),
                "fixed": own["fixed"].clone(),
                "sites": own.pop("inputs"),
            }
            count += 1
    return state
