"""From the rows of a layer's input to the statistics that a solver takes."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import multiply, multiply_roughly
from sparsefn.models.layer_call import LayerCall
from sparsefn.oneshot.rows import rows_of
from sparsefn.solving.problem import Goal, Means, Statistics

_BAND = 576  # rows of a Gram matrix that one product gives
_MOST_MIRRORED = 2**22  # entries at a time, as a stack of experts' Hessians takes gigabytes
_CAP = 10  # no row counts for more than this many typical ones


class HessianAccumulator:
    """Sums `X^T X` over the calls of one layer, whose stack of matrices is `weight`.

    Given the dense model's matching call, it also sums the drift `(Y_dense - Y)^T X`, which lets a
    solver make up for the error of earlier layers.
    """

    def __init__(
        self, weight: Tensor, *, evens_rows: bool, sizes: bool, means: bool = False
    ) -> None:
        stack, _, inputs = weight.shape
        self.evens_rows = evens_rows
        self.nonfinite_rows = 0
        self.gram, self.rows = weight.new_zeros(stack, inputs, inputs), weight.new_zeros(stack)
        self.sizes = weight.new_zeros(2, stack, inputs) if sizes else None
        self.input_drift: Tensor | None = None  # it serves every layer that reads this input
        self.output_drift: Tensor | None = None
        self.means = _MeanAccumulator(weight) if means else None

    def add(self, goal: Goal, weight: Tensor, call: LayerCall, dense: LayerCall | None) -> None:
        """Takes in one call of the layer, and the dense model's matching one if there is any."""
        stream = stream_error = None  # the dense residual stream, and what this one lacks of it
        if dense is not None and call.residual is not None and dense.residual is not None:
            rows = call.input.numel() // weight.shape[2]
            if len(weight) == 1 and call.residual.numel() == rows * weight.shape[1]:
                stream = upcast(dense.residual).reshape(1, rows, -1)
                stream_error = stream - call.residual.reshape(1, rows, -1)
        shortfall = None if dense is None else _shortfall(call, dense, stream_error)
        dense_rows = None if dense is None or dense.wanted else rows_of(dense, goal)
        for matrices, x in rows_of(call, goal):
            x = upcast(x)
            error = None if dense_rows is None else upcast(next(dense_rows)[1]) - x
            if x.numel() == 0:
                continue
            missed = None
            if shortfall is not None:
                missed, shortfall = shortfall[:, : x.shape[1]], shortfall[:, x.shape[1] :]
            norms = _row_norms(x)
            finite = (norms if error is None else norms + error.sum(2, True)).isfinite()
            if not finite.all():
                x, norms, error = x.where(finite, 0), norms.where(finite, 0), None
                stream_error = None
                self.rows[matrices] -= (~finite).sum((1, 2))
                self.nonfinite_rows += int((~finite).sum())
            if (
                error is not None
            ):  # an outlier that was clipped here is still one in the dense model
                norms = norms.maximum(_row_norms(error))
            shares = row_weights(norms, stream) if self.evens_rows else torch.ones_like(norms)
            weighted = x * shares if self.evens_rows else x
            self._add_inputs(matrices, x, weighted)
            if self.means is not None:
                lacking = missed if error is None else stream_error
                self.means.add(matrices, shares * finite, x, error, lacking)
            if error is not None:
                self._add_drift(weight, error, stream_error, weighted)
            elif missed is not None:
                drift = multiply_roughly(missed.nan_to_num(0, 0, 0).mT, weighted)
                self.output_drift = _plus(self.output_drift, drift)

    def _add_inputs(self, matrices: slice, x: Tensor, weighted: Tensor) -> None:
        for start in range(0, x.shape[2], _BAND):  # the lower half mirrors the upper
            band, right = slice(start, start + _BAND), x[:, :, start:].contiguous()
            self.gram[matrices, band, start:] += multiply(weighted[:, :, band].mT, right)
        self.rows[matrices] += x.shape[1]
        if self.sizes is not None:
            self.sizes[0, matrices] += x.abs().sum(1)
            self.sizes[1, matrices] = self.sizes[1, matrices].maximum(x.abs().amax(1))

    def _add_drift(
        self, weight: Tensor, error: Tensor, stream_error: Tensor | None, weighted: Tensor
    ) -> None:
        """Sums the error of the inputs or that of the outputs, whichever costs less."""
        if stream_error is None and 2 * weight.shape[1] > weight.shape[2]:
            self.input_drift = _plus(self.input_drift, multiply_roughly(error.mT, weighted))
            return
        missed = multiply_roughly(error, weight.mT)
        missed = missed if stream_error is None else missed.add_(stream_error)
        self.output_drift = _plus(self.output_drift, multiply_roughly(missed.mT, weighted))

    def statistics(self, weight: Tensor) -> Statistics:
        drift = self.output_drift
        if self.input_drift is not None:
            drift = _plus(multiply(weight, self.input_drift), drift)
        sizes = self.sizes
        if sizes is not None:
            sizes = torch.stack([sizes[0] / self.rows.clamp(min=1)[:, None], sizes[1]])
        gram = self.gram.triu()
        for part in gram.split(max(1, _MOST_MIRRORED // gram[0].numel())):
            part += part.triu(1).mT
        means = None if self.means is None else self.means.of(weight)
        return Statistics(gram, self.rows, drift, sizes, means=means)


class _MeanAccumulator:
    """Sums the rows, and what they and the outputs lack of the dense model's."""

    def __init__(self, weight: Tensor) -> None:
        self.count = weight.new_zeros(len(weight), 1, 1)
        self.inputs, self.errors = weight.new_zeros(2, len(weight), 1, weight.shape[2])
        self.lacking: Tensor | None = None

    def add(
        self,
        matrices: slice,
        shares: Tensor,
        x: Tensor,
        error: Tensor | None,
        lacking: Tensor | None,
    ) -> None:
        self.count[matrices] += shares.sum(1, True)
        self.inputs[matrices] += shares.mT @ x
        if error is not None:
            self.errors[matrices] += shares.mT @ error
        if lacking is not None:
            self.lacking = _plus(self.lacking, shares.mT @ lacking.nan_to_num(0, 0, 0))

    def of(self, weight: Tensor) -> Means:
        missed = self.errors @ weight.mT + (0 if self.lacking is None else self.lacking)
        return Means(self.count, self.inputs, missed)


def _shortfall(call: LayerCall, original: LayerCall, stream_error: Tensor | None) -> Tensor | None:
    """What the output and the stream that it joins lack of those of a larger model, by row."""
    wanted = original.wanted() if original.wanted else None
    own = None if wanted is None else call.output_rows()
    if wanted is None or own is None or wanted.shape != own.shape:
        return None
    return _plus((upcast(wanted) - own)[None], stream_error)


def row_weights(norms: Tensor, residual: Tensor | None = None) -> Tensor:
    """How much each row counts. A few tokens of a language model are thousands of times the rest."""
    shares = 1 / (1 + _relative(norms).square() / _CAP)
    if residual is not None:  # the next norm will divide this row's error by as much
        stream = _relative(_row_norms(residual))
        shares = shares.minimum(stream.clamp(min=0.5).pow(-2)).nan_to_num(0.0)
    return shares


def _row_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=2, keepdim=True)
    return norms


def _relative(norms: Tensor) -> Tensor:
    """Each norm over the median of those that are not zero."""
    return norms / norms.where(norms > 0, torch.nan).nanmedian(1, True).values.nan_to_num(1.0)


def _plus(total: Tensor | None, more: Tensor | None) -> Tensor | None:
    return more if total is None else total if more is None else total.add_(more)
