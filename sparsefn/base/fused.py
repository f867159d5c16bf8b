"""Which layers a server joins into one. They must have one format, and share a tensor scale."""

from __future__ import annotations

import collections
from collections.abc import Iterable

# Siblings that read one input, by the names under which vLLM joins them.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST = {name: names[0] for names in _JOINED for name in names}


def fused_groups(names: Iterable[str]) -> list[tuple[str, ...]]:
    """Those of the weights `names` that run as one layer, in groups of two or more.

    The stacked weights of one mixture's experts are a group too, as one kernel runs them all.
    """
    groups: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    for name in names:
        *parent, layer, key = "", *name.split(".")
        if layer == "experts":
            groups[*parent, layer].append(name)
        elif key == "weight" and layer in _FIRST:
            groups[*parent, _FIRST[layer]].append(name)
    return [tuple(group) for group in groups.values() if len(group) > 1]
