"""Which operations an int8 kernel runs together with each layer."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparsefn.models.graph import fused_chains, trace_operations


def fusions(model: nn.Module, example: Any) -> dict[str, tuple[str, ...]]:
    """For each layer and residual add, what an int8 kernel runs with it: "batch_norm", "relu".

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU())
    >>> sf.analysis.fusions(model, torch.randn(1, 1, 4, 4))
    {'0.weight': ('batch_norm', 'relu')}
    """
    return {
        site.removesuffix(":output"): tuple(operation.kind for operation in chain[1:])
        for site, chain in fused_chains(trace_operations(model, example)).items()
    }
