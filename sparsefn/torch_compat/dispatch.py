"""torch's dispatcher: modes that see ATen operators, and the operators themselves.

Each function raises an ImportError or an AttributeError if torch renames what it reads.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import dynamo, which takes a second."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_mutating(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return bool(operator._schema.is_mutable)


@functools.cache
def argument_defaults(operator: Any) -> dict[str, Any]:
    """An ATen operator's arguments in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def grouped_mm_operator() -> Any:
    """The ATen operator that multiplies by a stack of experts."""
    return torch.ops.aten._grouped_mm


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares memory with `tensor` until either is written to."""
    return torch._lazy_clone(tensor)
