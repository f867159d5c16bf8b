"""Leaving the constant part of a layer's output to its bias, so that the weight fits the rest."""

from __future__ import annotations

from torch import Tensor

from sparsefn.solving.problem import Statistics

_ROUNDING = 1e-3  # of an input's energy, which stays: the sums are not exact


def centered(statistics: Statistics) -> Statistics:
    """The statistics of the inputs and the drift about their means, if those were gathered."""
    if statistics.means is None:
        return statistics
    total, inputs, missed = statistics.means
    mean = inputs / total.clamp(min=1e-30)
    gram = statistics.gram - inputs.mT * mean
    gram.diagonal(dim1=1, dim2=2).add_(statistics.gram.diagonal(dim1=1, dim2=2), alpha=_ROUNDING)
    drift = None if statistics.drift is None else statistics.drift - missed.mT * mean
    return statistics._replace(gram=gram, drift=drift)


def bias_shift(weight: Tensor, solved: Tensor, statistics: Statistics) -> Tensor:
    """What the mean of each output lacks with `solved` in place of `weight`."""
    assert statistics.means is not None
    total, inputs, missed = statistics.means
    return ((missed + inputs @ (weight - solved).mT) / total.clamp(min=1e-30)).flatten()
