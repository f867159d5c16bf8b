"""Building a module for its code alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparsefn.base.chunking import CHUNK


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are built inside have parameters with no memory, and ordinary buffers."""

    def emptied(module: nn.Module, name: str, leaf: nn.Parameter) -> Any:
        return leaf if leaf.is_meta else nn.Parameter(leaf.to("meta"), leaf.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied), _NoLargeBlanks():
        yield


class _NoLargeBlanks(TorchFunctionMode):
    """A weight that is allocated and dropped at once still leaves a hole of its size in the heap."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.empty:
            blank = func(*args, **{**(kwargs or {}), "device": "meta"})
            if blank.numel() >= CHUNK:
                return blank
        return func(*args, **(kwargs or {}))
