"""A backward pass through a model that need not fit in memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.models.idle_activations import SMALLEST_MOVED, move_to_file
from sparsefn.models.runner import Load


def reloading(load: Load, *, spills: bool) -> tuple[Load, torch.autograd.graph.saved_tensors_hooks]:
    """A loader, and a context in which autograd keeps none of its leaves but loads them again.

    If `spills`, the activations that the backward pass needs wait in temporary files.
    """
    origins = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, int]]()
    moved = weakref.WeakSet[torch.UntypedStorage]()

    def noted(name: str) -> Tensor:
        leaf = load(name)
        origins[leaf.untyped_storage()] = name, int(leaf.storage_offset())
        return leaf

    def view(name: str, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
        leaf = load(name)
        return leaf.as_strided(shape, strides, leaf.storage_offset() + offset)

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if saved.layout == torch.strided and (origin := origins.get(saved.untyped_storage())):
            offset = int(saved.storage_offset()) - origin[1]
            return functools.partial(view, origin[0], saved.shape, saved.stride(), offset)
        kept = saved.detach()
        if spills and kept.nbytes >= SMALLEST_MOVED:
            kept = kept.cpu()
            if (storage := kept.untyped_storage()) not in moved:
                move_to_file(storage)
                moved.add(storage)
        return functools.partial(kept.to, saved.device)

    return noted, torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
