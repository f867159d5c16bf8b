"""Which operations an int8 kernel runs together with each layer."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparsefn.models.batches import call_of
from sparsefn.models.graph import fused_chains, trace_operations


def fusions(model: nn.Module, example: Any) -> dict[str, tuple[str, ...]]:
    """Lists what an int8 kernel would fuse with each layer and each residual add.

    Args:
        model: the module, which runs once in eval mode.
        example: one batch, which may end with labels.

    Returns:
        For each layer's weight and each add, the operations that follow it in the same kernel, out of
        "batch_norm" and "relu".

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU())
    >>> sf.analysis.fusions(model, torch.randn(1, 1, 4, 4))
    {'0.weight': ('batch_norm', 'relu')}
    """
    args, kwargs = call_of(model, example)
    return {
        site.removesuffix(":output"): tuple(operation.kind for operation in chain[1:])
        for site, chain in fused_chains(trace_operations(model, kwargs or args)).items()
    }
