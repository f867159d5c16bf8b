"""Building a module for its code alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparsefn.base.chunking import CHUNK


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """A context in which modules are built with no memory for their parameters.

    Parameters are on the meta device. Buffers are ordinary tensors, so those that no checkpoint holds,
    such as rotary frequencies, keep their values. Use it for a model that only supplies its code, as
    for `sf.oneshot_checkpoint`. Modules that other threads build meanwhile are not affected.

    Returns:
        A context manager.

    >>> with sf.without_weights():
    ...     model = torch.nn.BatchNorm1d(4)
    >>> model.weight.is_meta, model.running_mean.is_meta
    (True, False)
    """
    thread = threading.get_ident()

    def emptied(module: nn.Module, name: str, leaf: nn.Parameter) -> Any:
        if leaf.is_meta or threading.get_ident() != thread:  # torch's hook is global
            return leaf
        return nn.Parameter(leaf.to("meta"), leaf.requires_grad)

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
