"""Which leaves came from the frozen part of a module.

`sf.params` returns plain tensors, on which `requires_grad` would build a graph across steps. So a
frozen one carries a mark instead. `tx.init` reads the marks into the state, which is what gets saved.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from sparsefn.base.trees import Leaves, is_trainable

_MARK = "sparsefn_frozen"


def frozen_names(leaves: Leaves) -> list[str]:
    """The frozen leaves. If all are, the module was frozen only to run it, and none counts."""
    if torch.compiler.is_compiling():
        return []
    floats = {name: leaf for name, leaf in leaves.items() if is_trainable(leaf)}
    frozen = [
        name
        for name, leaf in floats.items()
        if (not leaf.requires_grad if isinstance(leaf, nn.Parameter) else hasattr(leaf, _MARK))
    ]
    return frozen if len(frozen) < len(floats) else []


def mark_frozen(leaves: Leaves, names: Iterable[str]) -> Leaves:
    """Marks the named ones of `leaves`, which must be new tensors, and returns `leaves`."""
    for name in names:
        setattr(leaves[name], _MARK, True)
    return leaves


def marked_like(leaves: Leaves, source: Leaves) -> Leaves:
    """Marks those of the new `leaves` whose namesakes in `source` are frozen, and returns `leaves`."""
    return mark_frozen(leaves, frozen_names(source))
