"""Asking torch whether code is being traced, and telling its tracer what is constant."""

from __future__ import annotations

from typing import TypeVar

import torch

F = TypeVar("F")


def is_traced() -> bool:
    """Whether tensors are stand-ins of the compiler or of a `torch.func` transform."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def constant_when_traced(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without its second of importing dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def graph_break(reason: str) -> None:
    """Ends the graph that is being compiled, if one is."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break(reason)
