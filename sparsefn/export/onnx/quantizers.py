"""The rounding of an activation, as ONNX's operators take it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefn import formats
from sparsefn.export.integers import is_static_integer, static_range
from sparsefn.export.onnx.graphs import Builder, Value
from sparsefn.formats.activation import Activation, within_sample

_HEADROOM = 1.25  # a channel leaves its own calibrated range far more often than a tensor does
_ALIKE = 0.6  # if most channels need this share of the largest step, one step serves them all


class Quantizer(NamedTuple):
    """Rounds to `(code - zero) * scale * factors[channel]`, for codes from 0 to `top`.

    Runtimes are fast only with one scale, so the `factors` are folded into the layers on either side.
    """

    scale: float
    zero: int
    top: int = 255
    factors: tuple[float, ...] = ()

    @staticmethod
    def of(activation: Activation | None) -> Quantizer | None:
        """The quantizer of an activation that is rounded to static integers of at most 8 bits."""
        if activation is None or activation.format is None or not is_static_integer(activation):
            return None
        low, high = map(int, activation.format.limits)
        steps = activation.grid["scale"].flatten()
        zero = int(activation.grid.get("zero_point", 0)) - low
        factors = tuple((steps / steps.max()).tolist()) if len(steps) > 1 else ()
        return Quantizer(float(steps.max()), zero, high - low, factors)

    @staticmethod
    def covering(span: Tensor) -> Quantizer:
        """One scale for values whose least and greatest are the two rows of `span`."""
        low, high = min(float(span[0].min()), 0.0), max(float(span[1].max()), 0.0)
        scale = float(np.float32(max((high - low) / 255, 1e-12)))
        return Quantizer(scale, round(-low / scale))

    @staticmethod
    def covering_channels(span: Tensor, limits: tuple[float, float]) -> Quantizer:
        """A scale for each channel, around the one zero point that makes them the finest."""
        low, high = (_HEADROOM * span).clamp(*limits)
        low, high = low.clamp(max=0), high.clamp(min=0)
        zeros = torch.arange(256.0)[:, None]
        steps = torch.maximum((-low / zeros).nan_to_num(), (high / (255 - zeros)).nan_to_num())
        # A channel that was all but silent in calibration may yet speak.
        steps = steps.clamp(min=max(float((high - low).median()) / 255 / 4, 1e-12))
        zero = int(steps.log().sum(1).argmin())
        whole, scale = Quantizer.covering(span.clamp(*limits)), steps[zero].max()
        if steps[zero].median() >= _ALIKE * whole.scale:
            return whole
        return Quantizer(float(scale), zero, 255, tuple((steps[zero] / scale).tolist()))

    @property
    def steps(self) -> Tensor:
        return self.scale * torch.tensor(self.factors or (1.0,))

    @property
    def span(self) -> Tensor:
        """The lowest and the highest level of each channel, as two rows."""
        return torch.stack([-self.zero * self.steps, (self.top - self.zero) * self.steps])

    def within(self, low: float, high: float) -> Quantizer:
        """The same without the codes that no value from `low` to `high` takes.

        After a ReLU zero is then the lowest code, so that rounding does the work of the ReLU.
        """
        finest = float(self.steps.min())
        below = round(min(self.zero, max(-low, 0) / finest))
        above = round(min(self.top - self.zero, max(high, 0) / finest))
        return self._replace(zero=below, top=below + above)

    def clips_to(self, low: float, high: float) -> bool:
        """Whether clipping to this range first would change no code."""
        bottom, top = self.span
        slack = self.steps / 2
        return bool((bottom + slack >= low).all() and (top - slack <= high).all())


def has_onnx_rounding(activation: Activation) -> bool:
    """Whether `round_in_float` can round as this activation does. Others trace their own format."""
    format = activation.format
    if format is None or not format.integer_bits or not format.has_zero:
        return False
    if activation.dynamic is None and is_static_integer(activation):
        return True
    return format == formats.integer(format.bits, symmetric=format.symmetric)


def is_dynamic_int8(activation: Activation | None) -> bool:
    """Whether it rounds to 8 bits, with a scale for the whole tensor or for each row."""
    return (
        activation is not None
        and activation.dynamic in ((), (-1,))
        and has_onnx_rounding(activation)
        and activation.format is not None
        and activation.format.bits == 8
    )


def grid_in_graph(
    op: Builder, values: Value, activation: Activation, rank: int
) -> tuple[Value, Value]:
    """The scale and the zero point that `activation` rounds `values` with, both as floats."""
    format = activation.format
    assert format is not None
    if activation.dynamic is None:
        zero = torch.as_tensor(activation.grid.get("zero_point", 0))
        return op.constant(activation.grid["scale"].float()), op.constant(zero.float())
    axes = within_sample(activation.dynamic, rank)
    along = [np.array(axes)] if axes else []
    low = op("Min", op("ReduceMin", values, *along), 0.0)
    high = op("Max", op("ReduceMax", values, *along), 0.0)
    width = op("Max", op("Neg", low), high) if format.symmetric else op("Sub", high, low)
    scale = op("Max", op("Div", width, float(format.limits[1])), 1e-30)
    return scale, op.constant(0.0) if format.symmetric else op(
        "Round", op("Div", op("Neg", low), scale)
    )


def round_in_float(op: Builder, values: Value, activation: Activation, rank: int) -> Value:
    """Rounds by arithmetic, which no runtime takes for the input of an int8 kernel."""
    assert activation.format is not None
    scale, zero = grid_in_graph(op, values, activation, rank)
    levels = op("Add", op("Round", op("Div", values, scale)), zero)
    levels = op("Clip", levels, *map(float, activation.format.limits))
    return op("Mul", op("Sub", levels, zero), scale)


def clip_in_float(op: Builder, values: Value, activation: Activation) -> Value:
    """Clips as the activation's static grid does, and does not round."""
    assert activation.format is not None
    if activation.dynamic is not None:
        return values
    low, high = static_range(activation)
    if low.numel() == 1:
        return op("Clip", values, float(low), float(high))
    return op("Min", op("Max", values, low), high)
