"""Keeping a compiled step's largest buffers from one call to the next.

glibc maps each block of 32 MB or more anew, and touching its pages can take longer than the arithmetic.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsefn.torch_compat.compiler import allocating_with
from sparsefn.torch_compat.memory import is_unused

_LARGE = 2**25
_in_use: contextvars.ContextVar[Workspace | None] = contextvars.ContextVar(
    "workspace", default=None
)


class Workspace:
    """Memory for what is as large as one of `leaves`, such as its gradient and its view."""

    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self.kept: dict[int, list[torch.UntypedStorage]] = {
            leaf.nbytes: [] for leaf in leaves if leaf.is_cpu and leaf.nbytes >= _LARGE
        }

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def adopting(self) -> contextlib.AbstractContextManager[None]:
        """Code that the compiler loads meanwhile will allocate from whichever workspace is in use."""
        return allocating_with(_empty) if self.kept else contextlib.nullcontext()


def _empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    workspace, size = _in_use.get(), math.prod(shape) * dtype.itemsize
    if workspace is None or size not in workspace.kept:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    for storage in workspace.kept[size]:
        if is_unused(storage):
            return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    fresh = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    workspace.kept[size].append(fresh.untyped_storage())
    return fresh
