"""The straight-through estimator (Bengio et al., 2013)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsefn.torch_compat.tracing import is_traced


def straight_through(weight: Tensor, values: Tensor) -> Tensor:
    """`values` in the forward pass, whose gradient goes to `weight` unchanged."""
    if is_traced():
        return values + (weight - weight.detach())  # exact, unlike weight + (values - weight)
    return _PassGradient.apply(weight, values) if weight.requires_grad else values


class _PassGradient(torch.autograd.Function):
    """The eager estimator. It does no arithmetic on either tensor, but `torch.func` cannot transform it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
