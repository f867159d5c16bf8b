"""Removing whole layers."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from sparsefn.core.selectors import select

M = TypeVar("M", bound=nn.Module)


class _PassThrough(nn.Module):
    def forward(self, first: Any, *args: Any, **kwargs: Any) -> Any:
        return first


def drop_layers(model: M, layers: str | list[str]) -> M:
    """A copy of `model` without the submodules whose names match, as globs or "re:" patterns.

    A layer in a `ModuleList` or a `Sequential` is deleted, and numbered ones close up. Any other is
    replaced by one that returns its first input. Take `sf.params` from the copy.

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
            setattr(parent, key, _PassThrough())
        elif all(child.isdigit() for child in parent._modules):
            del parent[list(parent._modules).index(key)]
        else:
            delattr(parent, key)
    return smaller
