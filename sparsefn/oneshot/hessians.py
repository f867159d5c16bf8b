"""From the rows of a layer's input to the statistics that a solver takes."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import multiply, multiply_roughly
from sparsefn.models.layer_call import LayerCall
from sparsefn.oneshot.rows import rows_of
from sparsefn.solving.problem import Goal, Statistics

_BAND = 576  # rows of a Gram matrix that one product gives
_CAP = 10  # no row counts for more than this many typical ones


class HessianAccumulator:
    """Sums `X^T X` over the calls of one layer, whose stack of matrices is `weight`.

    Given the dense model's matching call, it also sums the drift `(Y_dense - Y)^T X`, which lets a
    solver make up for the error of earlier layers.
    """

    def __init__(self, weight: Tensor, *, evens_rows: bool, sizes: bool) -> None:
        stack, _, inputs = weight.shape
        self.evens_rows = evens_rows
        self.nonfinite_rows = 0
        self.gram, self.rows = weight.new_zeros(stack, inputs, inputs), weight.new_zeros(stack)
        self.sizes = weight.new_zeros(2, stack, inputs) if sizes else None
        self.input_drift: Tensor | None = None  # it serves every layer that reads this input
        self.output_drift: Tensor | None = None

    def add(self, goal: Goal, weight: Tensor, call: LayerCall, dense: LayerCall | None) -> None:
        shift = scale = None
        if dense is not None and call.residual is not None and dense.residual is not None:
            rows = call.input.numel() // weight.shape[2]
            if len(weight) == 1 and call.residual.numel() == rows * weight.shape[1]:
                scale = upcast(dense.residual).reshape(1, rows, -1)
                shift = scale - call.residual.reshape(1, rows, -1)
        dense_rows = None if dense is None else rows_of(dense, goal)
        for some, x in rows_of(call, goal):
            x, difference = (
                upcast(x),
                None if dense_rows is None else upcast(next(dense_rows)[1]) - x,
            )
            if x.numel() == 0:
                continue
            norms = torch.linalg.vector_norm(x, dim=2, keepdim=True)
            if not (
                finite := (
                    norms if difference is None else norms + difference.sum(2, True)
                ).isfinite()
            ).all():
                x, norms, difference, shift = x.where(finite, 0), norms.where(finite, 0), None, None
                self.rows[some] -= (~finite).sum((1, 2))
                self.nonfinite_rows += int((~finite).sum())
            counted = x * _row_weights(norms, scale) if self.evens_rows else x
            for start in range(0, x.shape[2], _BAND):  # the lower half mirrors the upper
                band = slice(start, start + _BAND)
                self.gram[some, band, start:] += multiply(
                    counted[:, :, band].mT, x[:, :, start:].contiguous()
                )
            self.rows[some] += x.shape[1]
            if self.sizes is not None:
                self.sizes[0, some] += x.abs().sum(1)
                self.sizes[1, some] = self.sizes[1, some].maximum(x.abs().amax(1))
            if difference is None:
                continue
            if shift is None and 2 * weight.shape[1] > weight.shape[2]:
                self.input_drift = _plus(self.input_drift, multiply_roughly(difference.mT, counted))
            else:
                missed = multiply_roughly(difference, weight.mT)
                missed = missed if shift is None else missed.add_(shift)
                self.output_drift = _plus(self.output_drift, multiply_roughly(missed.mT, counted))

    def statistics(self, weight: Tensor) -> Statistics:
        drift = self.output_drift
        if self.input_drift is not None:
            drift = _plus(multiply(weight, self.input_drift), drift)
        sizes = self.sizes
        if sizes is not None:
            sizes = torch.stack([sizes[0] / self.rows.clamp(min=1)[:, None], sizes[1]])
        return Statistics(self.gram.triu() + self.gram.triu(1).mT, self.rows, drift, sizes)


def _row_weights(norms: Tensor, residual: Tensor | None) -> Tensor:
    """How much each row counts. A few tokens of a language model are thousands of times the rest."""
    shares = 1 / (1 + _relative(norms).square() / _CAP)
    if residual is not None:  # the next norm will divide this row's error by as much
        stream = _relative(torch.linalg.vector_norm(residual, dim=2, keepdim=True))
        shares = shares.minimum(stream.clamp(min=0.5).pow(-2)).nan_to_num(0.0)
    return shares


def _relative(norms: Tensor) -> Tensor:
    return norms / norms.where(norms > 0, torch.nan).nanmedian(1, True).values.nan_to_num(1.0)


def _plus(total: Tensor | None, more: Tensor | None) -> Tensor | None:
    return more if total is None else total if more is None else total.add_(more)
