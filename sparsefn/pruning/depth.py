"""Removing whole layers."""

from __future__ import annotations

import copy
from typing import TypeVar

import torch
from torch import nn

from sparsefn.core.selectors import select

M = TypeVar("M", bound=nn.Module)


def drop_layers(model: M, layers: str | list[str]) -> M:
    """A copy of `model` without the submodules whose names match, as globs or "re:" patterns.

    Each must be an item of a `ModuleList` or a `Sequential`, and numbered ones close up. Take
    `sf.params` from the copy.

    >>> len(sf.drop_layers(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4))), "[13]"))
    2
    """
    smaller = copy.deepcopy(model)
    names = [name for name, _ in smaller.named_modules(remove_duplicate=False) if name]
    chosen = select(layers, dict.fromkeys(names, torch.empty(0)))
    outermost = [n for n in chosen if not any(n.startswith(f"{other}.") for other in chosen)]
    # From the last, so that closing up never renames a layer that is still to go.
    for name in reversed(outermost):
        path, _, key = name.rpartition(".")
        parent = smaller.get_submodule(path)
        if not isinstance(parent, nn.ModuleList | nn.Sequential):
            raise ValueError(
                f"{name!r} is called by name in {type(parent).__name__}, which cannot run without "
                "it. Drop the whole block that a ModuleList or a Sequential holds."
            )
        if all(child.isdigit() for child in parent._modules):
            del parent[list(parent._modules).index(key)]
        else:
            delattr(parent, key)
    return smaller
